"""Reads a loss's autograd graph: its divisors, and its outline. Only what is asked for waits for the device."""

import collections
import math
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch

#: The edges that lead from the loss to a node.
Path = tuple[int, ...]
_MEAN = 1
#: So many nodes next to the loss are read at each step.
_HEAD = 64


def saved(node: Any, name: str) -> Any:
    """None if it is not there, or if reading it would run a checkpoint's second pass."""
    raw = getattr(node, f"_raw_saved_{name}", None)
    return None if getattr(raw, "unpack_hook", None) else getattr(node, f"_saved_{name}", None)


def _as_number(value: Any) -> Any:
    """Autograd saves a Python number as a tensor, which still gives way to any other in type promotion."""
    if not (isinstance(value, torch.Tensor) and value.is_cpu and value.ndim == 0):
        return value
    narrow = {torch.float64: torch.float16, torch.int64: torch.uint8}.get(value.dtype)
    is_number = narrow is not None and torch.result_type(value, torch.empty((), dtype=narrow, device="cpu")) is narrow
    return value.tolist() if is_number else value


def _size(node: Any, output: int = 0) -> int:
    return math.prod(node._input_metadata[output].shape)


def single_factor(node: Any) -> Any:
    """What a product or a quotient has beside its one operand with a gradient, if that is a single number."""
    constant = [name for name, (edge, _) in zip(("self", "other"), node.next_functions, strict=False) if edge is None]
    value = saved(node, constant[0] if constant else "other") if constant or len(node.next_functions) == 1 else None
    return _as_number(value) if not isinstance(value, torch.Tensor) or value.numel() == 1 else None


def divisor_of(node: Any) -> Any:
    """A Python number, or a tensor that may be on the device. None if the node divides by no single number."""
    name = node.name()
    if name.startswith("MeanBackward"):
        return math.prod(node._saved_self_sym_sizes) / max(1, _size(node))
    if name.startswith("DivBackward"):
        return single_factor(node) if node.next_functions[0][0] is not None else None
    if getattr(node, "_saved_reduction", None) != _MEAN:
        return None
    if name.startswith("NllLoss"):
        return math.nan if (total := saved(node, "total_weight")) is None else total
    return _size(*next(edge for edge in node.next_functions if edge[0] is not None))


def _past_ddp(node: Any, output: int) -> Any:
    return node.next_functions[output][0] if node is not None and node.name() == "_DDPSinkBackward" else node


def node_at(loss: Any, path: Path, name: str) -> Any:
    """None if this graph has no such node there."""
    node = _past_ddp(loss.grad_fn, loss.output_nr)
    for edge in path:
        if node is None or edge >= len(node.next_functions):
            return None
        node = _past_ddp(*node.next_functions[edge])
    return node if node is not None and node.name() == name else None


def _is_scalar(node: Any) -> bool:
    outputs = node._input_metadata
    return len(outputs) == 1 and not (outputs[0].is_nested_tensor or outputs[0].shape or hasattr(node, "variable"))


def head_of(loss: Any, only_scalars: bool = False) -> Iterator[tuple[Path, Any]]:
    """The nodes that are nearest to the loss."""
    pending: collections.deque[tuple[Path, Any]] = collections.deque([((), _past_ddp(loss.grad_fn, loss.output_nr))])
    seen: set[Any] = set()
    while pending and len(seen) < _HEAD:
        path, node = pending.popleft()
        if node is not None and node not in seen and (not only_scalars or _is_scalar(node)):
            seen.add(node)
            yield path, node
            pending += [((*path, place), _past_ddp(*edge)) for place, edge in enumerate(node.next_functions)]


def is_compiled(loss: Any) -> bool:
    return any(node.name() == "CompiledFunctionBackward" for _, node in head_of(loss))


class Outline(NamedTuple):
    """What can be read of a loss at each step without waiting for the device."""

    #: The operations on single numbers that end in the loss.
    terms: tuple[str, ...]
    #: The order of magnitude of each coefficient near it.
    coefficients: tuple[Hashable, ...]


def outline_of(loss: Any) -> Outline:
    nodes = [node for _, node in head_of(loss)]
    factors = (single_factor(node) for node in nodes if node.name().startswith("MulBackward"))
    numbers = [factor for factor in factors if isinstance(factor, int | float)]
    terms = tuple(node.name() for _, node in head_of(loss, only_scalars=True))
    return Outline(terms, tuple(math.frexp(number)[1] // 2 if number else None for number in numbers))


def ends_in_division_by(loss: Any, count: Any) -> bool:
    """Whether nothing but constant factors comes after it."""
    node = loss.grad_fn
    while node is not None and node.name().startswith(("MulBackward", "DivBackward", "ToCopyBackward")):
        if (divisor := divisor_of(node)) is not None and float(divisor) == float(count):
            return True
        edges = [edge for edge, _ in node.next_functions if edge is not None]
        node = edges[0] if len(edges) == 1 else None
    return False
