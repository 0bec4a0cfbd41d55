"""torch runs each operation as it comes, so its own checkpoint serves."""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch.utils.checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

from batchfit._backends.keras.primitives import Op, Pure
from batchfit._backends.torch.rehearsal import tensors_in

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


def _scope() -> int | None:
    return _scopes[-1] if _scopes else None


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.ops: list[Op] = []
        self._kept: weakref.WeakSet[Any] = weakref.WeakSet()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        returned = op(*args, **(kwargs or {}))
        inputs, outputs = (list(filter(is_dense, tensors_in(group))) for group in ((args, kwargs), returned))
        # A number that is read may decide anything.
        sizes = [output.numel() for output in outputs] or [1]
        self.ops.append(Op(str(op), _scope(), [tensor.numel() for tensor in inputs], sizes, 0))
        return returned

    def note_kept(self, tensor: Any) -> None:
        if is_dense(tensor) and not tensor.is_leaf and (storage := tensor.untyped_storage()) not in self._kept:
            self._kept.add(storage)
            self.ops.append(Op("kept", _scope(), [], [], storage.nbytes()))


def ops_of(function: Callable[..., object], *arguments: Any) -> list[Op]:
    def stop(_: object) -> None:
        raise _BackwardPassError

    def apply_custom(kind: Any, *args: Any, **kwargs: Any) -> Any:
        recorder.ops.append(Op("CustomGradient", _scope(), [one.numel() for one in args if is_dense(one)], [], 0))
        return apply(kind, *args, **kwargs)

    recorder, apply = _Recorder(), torch.autograd.Function.apply.__func__
    with (
        contextlib.suppress(_BackwardPassError),
        torch.compiler.set_stance("force_eager"),
        torch.autograd.graph.saved_tensors_hooks(recorder.note_kept, stop),
        mock.patch.object(torch.autograd.Function, "apply", classmethod(apply_custom)),
        recorder,
    ):
        function(*arguments)
    return recorder.ops


def evaluator(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.no_grad()(function)
