"""torch runs each operation as it comes, so its own checkpoint serves."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from batchfit._backends.keras.primitives import Op, Pure

_scopes: list[int] = []


class _BackwardPassError(Exception):
    """Ends a step at its backward pass, for which nothing was kept."""


def checkpoint(function: Pure, values: Sequence[Any], inputs: Sequence[Any], piece: int = 0) -> list[Any]:
    # An early stop is an exception, which Keras's layers would catch to add their arguments to it.
    with torch.utils.checkpoint.set_checkpoint_early_stop(False):
        return torch.utils.checkpoint.checkpoint(
            lambda *given: function(values, given, piece), *inputs, use_reentrant=False
        )


def checkpoint_by_rows(function: Pure, values: Sequence[Any], inputs: Sequence[Any], rows: int) -> list[Any]:
    pieces = zip(*(tensor.tensor_split(math.ceil(len(tensor) / rows)) for tensor in inputs), strict=True)
    outputs = [checkpoint(function, values, piece, place) for place, piece in enumerate(pieces)]
    return [torch.cat(same) for same in zip(*outputs, strict=True)]


def is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


@contextlib.contextmanager
def scope(number: int) -> Iterator[None]:
    _scopes.append(number)
    try:
        yield
    finally:
        _scopes.pop()


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.ops: list[Op] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        returned = op(*args, **(kwargs or {}))
        inputs, outputs = (list(filter(is_dense, tree_leaves(group))) for group in ((args, kwargs), returned))
        nbytes = 0 if op.is_view or op._schema.is_mutable else sum(output.nbytes for output in outputs)
        # A number that is read may decide anything.
        sizes = [output.numel() for output in outputs] or [1]
        self.ops.append(Op(_scopes[-1] if _scopes else None, [tensor.numel() for tensor in inputs], sizes, nbytes))
        return returned


def ops_of(function: Callable[..., object], *arguments: Any) -> list[Op]:
    def stop(_: object) -> None:
        raise _BackwardPassError

    hooks = torch.autograd.graph.saved_tensors_hooks(lambda _: None, stop)
    with (
        contextlib.suppress(_BackwardPassError),
        torch.compiler.set_stance("force_eager"),
        hooks,
        _Recorder() as recorder,
    ):
        function(*arguments)
    return recorder.ops


def evaluator(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.no_grad()(function)
