"""How torch's tensors are measured, cut, copied and joined, nested and sparse ones too."""

from collections.abc import Sequence
from typing import Any

import torch

from batchfit._data import array_ops, nodes, padding
from batchfit._recovery import intact


@nodes.shape_of.register(torch.Tensor)
def _shape_of(tensor: torch.Tensor) -> tuple[int | None, ...]:
    return (tensor.size(0), *[None] * (tensor.dim() - 1)) if tensor.is_nested else tuple(tensor.shape)


@array_ops.values_in.register(torch.Tensor)
def _values_in(tensor: torch.Tensor) -> int:
    return tensor.numel()


@array_ops.take.register(torch.Tensor)
def _take(tensor: torch.Tensor, indices: Any) -> Any:
    return tensor.detach().index_select(0, torch.from_numpy(indices).to(tensor.device))


@array_ops.sliced.register(torch.Tensor)
def _sliced(tensor: torch.Tensor, start: int, stop: int) -> Any:
    if tensor.is_nested:
        return torch.nested.as_nested_tensor(tensor.unbind()[start:stop], layout=tensor.layout)
    if tensor.layout != torch.strided:
        return tensor.to_sparse_coo().narrow_copy(0, start, stop - start).to_sparse(layout=tensor.layout)
    return tensor[start:stop]


@padding.is_dense.register(torch.Tensor)
def _is_dense(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    return is_plain and not (tensor.is_nested or tensor.is_meta or tensor.requires_grad)


@padding.on_host.register(torch.Tensor)
def _on_host(tensor: torch.Tensor) -> Any:
    return (tensor.cpu().double() if tensor.is_floating_point() else tensor).numpy(force=True)


@padding.is_content.register(torch.Tensor)
def _is_content(tensor: torch.Tensor, axis: int, filler: Any) -> Any:
    differs = (tensor != filler).movedim(axis, 1)
    return (differs.flatten(2).any(2) if differs.ndim > 2 else differs).numpy(force=True)


@padding.filled.register(torch.Tensor)
def _filled(tensor: torch.Tensor, axis: int, before: int, after: int, filler: Any) -> Any:
    return torch.nn.functional.pad(tensor, [0, 0] * (tensor.ndim - 1 - axis) + [before, after], value=filler)


@array_ops.concatenate.register(torch.Tensor)
def _concatenate(tensor: torch.Tensor, others: Sequence[Any], axis: int = 0) -> Any:
    if tensor.is_nested:
        rows = [row for part in (tensor, *others) for row in part.unbind()]
        return torch.nested.as_nested_tensor(rows, layout=tensor.layout)
    return torch.cat([tensor, *others], axis)


@intact.copied.register(torch.Tensor)
def _copied(tensor: torch.Tensor) -> Any:
    return tensor.clone() if tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta) else tensor


@intact.writes_to.register(torch.Tensor)
def _writes_to(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


@intact.write.register(torch.Tensor)
def _write(tensor: torch.Tensor, values: Any) -> None:
    tensor.detach().copy_(values.detach())


def detached(value: Any) -> Any:
    """Detaches each tensor, so that what a part returns does not keep its graph."""
    return nodes.map_leaves(
        lambda leaf: leaf.detach() if torch.is_tensor(leaf) else leaf, value, is_leaf=nodes.is_array_or_column
    )
