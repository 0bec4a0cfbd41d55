"""Measures what each module keeps for the backward pass, in one forward pass that keeps nothing.

A module that keeps its rows apart runs on a few of them, and its output is repeated. So the pass fits wherever some way
of recomputing does, and its values mean nothing.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from batchfit._backends import registry
from batchfit._backends.torch import sharding
from batchfit._backends.torch.anatomy import has_batch_norm
from batchfit._backends.torch.by_rows import DROPPED, Call, Layout, flat
from batchfit._backends.torch.ddp import forward_replaced
from batchfit._backends.torch.frozen import has_plain_storage
from batchfit._backends.torch.probing import layout_of
from batchfit._backends.torch.recompute import wrapping
from batchfit._backends.torch.rehearsal import WeightsKept
from batchfit._backends.torch.restore_point import RestorePoint, users_hooks
from batchfit._recovery.activations import Activations
from batchfit._trial.oom import Verdict, classify

#: Enough distinct rows for the modules that follow to be tried on.
_MEASURED_ROWS = 5


def _involves_other_ranks(module: torch.nn.Module) -> bool:
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    is_wrapper = isinstance(module, torch.nn.parallel.DistributedDataParallel) or sharding.is_older_wrapper(module)
    return is_wrapper or any(
        (getattr(hook, "__module__", None) or "").startswith("torch.distributed") for hook in hooks
    )


def _is_sequence(module: torch.nn.Module) -> bool:
    is_plain = isinstance(module, torch.nn.Sequential) and type(module).forward is torch.nn.Sequential.forward
    return is_plain and "forward" not in vars(module)


def _count_of_writes(tensor: torch.Tensor) -> Callable[[], bool]:
    """Whether it has been written to since. The twin shares its count of writes, and not its memory."""
    twin, version = tensor.detach(), tensor._version
    twin.data = tensor.new_empty(0)
    return lambda: twin._version != version


class Survey:
    """`through_hooks` admits modules whose children have hooks of the user's, which would then see more calls.

    `may_drop` admits those with an output that cannot be joined. The pass then fails if the step uses it.
    """

    def __init__(self, model: torch.nn.Module, through_hooks: bool, may_drop: bool, notes: Sequence[Any]) -> None:
        self._may_drop, self.has_dropped_outputs = may_drop, False
        self._through_hooks, self._notes = through_hooks, notes
        self._names = {module: name for name, module in model.named_modules()}
        self._sequences = set(filter(_is_sequence, self._names))
        self.step = Activations("")
        self._open = [self.step]
        self._records: dict[tuple[int, Any], Activations] = {}
        state = filter(has_plain_storage, (*model.parameters(), *model.buffers()))
        self._counted = weakref.WeakSet(tensor.untyped_storage() for tensor in state)
        self._kept, self._scale = 0.0, 1.0
        self._is_by_rows = self._is_trying = False
        self._inputs: list[tuple[Activations, Callable[[], bool]]] = []
        self._bars: dict[Any, bool] = {}

    @property
    def has_met_hooks(self) -> bool:
        return any(map(users_hooks, self._names))

    @contextlib.contextmanager
    def measuring(self, weights: WeightsKept) -> Iterator[None]:
        self._weights = weights
        with contextlib.ExitStack() as stack:
            for module in self._names:
                if not (isinstance(module, torch.jit.ScriptModule) or sharding.is_older_wrapper(module)):
                    wrapped = wrapping(module.forward, functools.partial(self._call, module))
                    stack.enter_context(forward_replaced(module, wrapped))
            with torch.autograd.graph.saved_tensors_hooks(self._count, lambda make: make()):
                yield
        self.step.kept = self._kept
        for record, was_written in self._inputs:
            record.writes_input |= was_written()

    def _count(self, tensor: torch.Tensor) -> Callable[[], Any]:
        """A step that differentiates inside its forward pass gets zeros."""
        if not has_plain_storage(tensor) or tensor.is_nested:
            return tensor.detach().detach
        if (storage := tensor.untyped_storage()) not in self._counted:
            self._counted.add(storage)
            self._kept += storage.nbytes() * self._scale
        return functools.partial(torch.zeros, tensor.shape, dtype=tensor.dtype, device=tensor.device)

    def _bars_its_parents(self, module: torch.nn.Module) -> bool:
        if module not in self._bars:
            is_watched = bool(users_hooks(module)) and not self._through_hooks
            is_barred = (
                is_watched or _involves_other_ranks(module) or registry.is_instance(module, "torchmetrics", "Metric")
            )
            self._bars[module] = is_barred or any(map(self._bars_its_parents, module.children()))
        return self._bars[module]

    def _record_of(self, module: torch.nn.Module) -> Activations:
        parent = self._open[-1]
        if (key := (id(parent), module)) not in self._records:
            self._records[key] = record = Activations(self._names[module], is_sequence=module in self._sequences)
            parent.children.append(record)
        return self._records[key]

    def _call(self, module: torch.nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_trying:
            return forward(*args, **kwargs)
        record, call, before = self._record_of(module), flat((args, kwargs)), self._kept
        tensors = [
            leaf for leaf in call.leaves if has_plain_storage(leaf) and not leaf.is_nested and not leaf.is_inference()
        ]
        self._inputs += [(record, _count_of_writes(tensor)) for tensor in tensors]
        record.may_recompute &= not any(map(self._bars_its_parents, module.children()))
        layout = self._layout(module, forward, call) if record.may_recompute and not self._is_by_rows else None
        point, stamp = RestorePoint([module]), self._weights.stamp(module.parameters())
        self._open.append(record)
        try:
            output = self._on_few_rows(forward, call, layout, args) if layout else forward(*args, **kwargs)
        finally:
            self._open.pop()
        record.may_recompute &= point.is_complete and self._weights.stamp(module.parameters()) == stamp
        record.is_watched = self._bars_its_parents(module)
        record.is_sequence = record.is_sequence and len(record.children) == len(module)
        record.calls += 1
        record.kept += self._kept - before
        record.inputs += (
            torch.is_grad_enabled() * self._scale * sum(t.nbytes for t in tensors if t.grad_fn or not t.requires_grad)
        )
        if self._kept - before >= record.peak:
            record.peak = self._kept - before
            record.rows, record.values = (layout.rows_in(call), layout.values_in(call)) if layout else (0, 0)
        return output

    def _layout(self, module: torch.nn.Module, forward: Callable[..., Any], call: Call) -> Layout | None:
        if has_batch_norm(module):
            return None
        self._is_trying = True
        try:
            layout = layout_of(module, forward, call, self._notes)
            if layout and DROPPED in layout.outputs:
                self.has_dropped_outputs |= self._may_drop
                return layout if self._may_drop else None
            return layout
        finally:
            self._is_trying = False

    def _on_few_rows(self, forward: Callable[..., Any], call: Call, layout: Layout, args: Sequence[Any]) -> Any:
        rows, before = layout.rows_in(call), self._kept
        for few in (min(rows, _MEASURED_ROWS), 1):
            self._is_by_rows, self._scale, self._kept = True, rows / few, before
            try:
                # Copies, or the storage of all rows would be counted for the few.
                leaves = [
                    leaf.clone() if axis is not None else leaf
                    for leaf, axis in zip(layout.cut(call, [few])[0], layout.inputs, strict=True)
                ]
                few_args, few_kwargs = call.rebuilt(leaves)
                output = layout.without_dropped(forward(*few_args, **few_kwargs))
                break
            except Exception as error:
                if few == 1 or classify(error) is Verdict.UNRELATED:
                    raise
            finally:
                self._is_by_rows, self._scale = False, 1.0
        pairs = zip(output.leaves, layout.joined_axes, strict=True)
        repeated = [
            leaf
            if axis is None
            else leaf.index_select(
                axis, torch.arange(leaf.shape[axis] * rows // few, device=leaf.device) % leaf.shape[axis]
            )
            for leaf, axis in pairs
        ]
        return layout.joined([Call(repeated, output.rebuilt)], args[0] if args else None)
