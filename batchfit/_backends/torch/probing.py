"""Finds out by running a module whether it keeps its rows apart."""

import contextlib
import gc
import random
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch

from batchfit._backends.torch import compiling
from batchfit._backends.torch.by_rows import DROPPED, Call, Layout, flat
from batchfit._backends.torch.gradients import drop_failed_graph
from batchfit._backends.torch.rehearsal import Made, WeightsKept, WithoutDropout, without_cached_casts
from batchfit._backends.torch.restore_point import RestorePoint
from batchfit._backends.torch.statistics import Statistics
from batchfit._trial.oom import Verdict, classify, poisons_the_device

#: A module is tried on the first of these pairs of pieces that fits, together and apart.
_PIECES = ((2, 3), (1, 2), (1, 1))
_SMALL_WEIGHT = 4096
#: Gradients are compared in float32, whatever they were computed in.
_FLOAT32 = 1e-5
_SETTINGS = (str, bytes, int, float, type(None), tuple, list, dict)


def _may_have_rows(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.ndim > 0 and not isinstance(leaf, torch.nn.Parameter)


def _candidates(call: Call) -> list[Layout]:
    """The rows are on the first axis, or on the second where time comes first."""
    tensors = [leaf for leaf in call.leaves if _may_have_rows(leaf)]
    if not tensors or any(tensor.is_nested or tensor.layout != torch.strided for tensor in tensors):
        return []

    def axis_in(leaf: Any, rows: int, axes: Sequence[int]) -> int | None:
        shape = leaf.shape if _may_have_rows(leaf) else ()
        return next((axis for axis in axes if axis < len(shape) and shape[axis] == rows), None)

    main = next((tensor for tensor in tensors if tensor.ndim > 1), tensors[0])
    found = [
        tuple(axis_in(leaf, rows, axes) for leaf in call.leaves)
        for axis, rows in enumerate(main.shape[:2])
        for axes in ([axis], [axis, 1 - axis])
        if rows > 1
    ]
    return [Layout(inputs) for inputs in dict.fromkeys(found)]


def _axis_of_rows(together: Any, apart: Sequence[Any], tolerance: float) -> int | None:
    """Raises if the pieces' outputs do not make the one of all their rows."""
    if not isinstance(together, torch.Tensor):
        if not isinstance(together, _SETTINGS):
            return DROPPED
        if any(output != together for output in apart):
            raise ValueError("an output is no tensor")
        return None
    (axis,) = (axis for axis, length in enumerate(together.shape) if length != apart[0].shape[axis])
    joined = torch.cat(list(apart), axis)
    if joined.shape != together.shape or not (torch.equal(joined, together) or _are_close(joined, together, tolerance)):
        raise ValueError("the rows depend on each other")
    return axis


def _are_close(one: Any, other: Any, tolerance: float) -> bool:
    """Compares against the output's spread, since a constant may dwarf what depends on the rows."""
    one, other = (tensor.float().nan_to_num(posinf=0, neginf=0) for tensor in (one, other))
    return bool((one - other).norm() <= tolerance * (other - other.mean()).norm())


class _Trial:
    """A module on a few rows, together and in pieces."""

    def __init__(self, forward: Callable[..., Any], call: Call, layout: Layout, sizes: Sequence[int]) -> None:
        self._forward, self._layout, self._sizes = forward, layout, sizes
        self._call = layout.spread(call, sum(sizes))
        self._quiet, self._fills = WithoutDropout(), True

    def run(self, leaves: list[Any], mode: Any = None) -> list[Any]:
        args, kwargs = self._call.rebuilt([leaf.clone() if torch.is_tensor(leaf) else leaf for leaf in leaves])
        before = flat((args, kwargs)).leaves
        versions = [leaf._version for leaf in filter(torch.is_tensor, before)]
        with self._quiet, mode or contextlib.nullcontext():
            output = self._forward(*args, **kwargs)
        self._fills &= bool(args) and output is args[0] and isinstance(output, MutableMapping)
        is_refilled = not self._fills and list(map(id, flat((args, kwargs)).leaves)) != list(map(id, before))
        if is_refilled or versions != [leaf._version for leaf in filter(torch.is_tensor, before)]:
            raise ValueError("it changes its arguments")
        return flat(output).leaves

    def _axes(self, together: list[Any], statistics: Sequence[Statistics]) -> tuple[int | None, ...]:
        apart = map(self.run, self._layout.cut(self._call, self._sizes), statistics)
        columns = zip(together, zip(*apart, strict=True), strict=True)
        return tuple(_axis_of_rows(output, pieces, self._quiet.tolerance) for output, pieces in columns)

    def layout(self, module: torch.nn.Module, notes: Sequence[Any]) -> Layout | None:
        generators = _generators()
        together = self.run(self._call.leaves, whole := Statistics())  # it also fills what the module caches
        pieces = [Statistics(whole, size / sum(self._sizes)) for size in self._sizes]
        point = RestorePoint([module], arguments=[*self._call.leaves, *notes])
        with Made() as made:
            outputs = self._axes(together, pieces)
        if made.are_alive():
            gc.collect(1)
        # What the module hands to the loss in another way than as an output would be that of the last piece alone.
        has_effects = made.are_alive() or point.has_changed() or self._quiet.most_drawn or generators != _generators()
        # Few rows need not reach a capacity, or differ in length.
        may_mix = any(piece.scans_the_rows for piece in pieces) or whole.leave_extents_open(pieces)
        found = Layout(self._layout.inputs, outputs, self._fills)
        return None if has_effects or may_mix or all(axis is None for axis in found.joined_axes) else found

    def has_the_same_gradients(self, module: torch.nn.Module, layout: Layout) -> bool:
        """Compares the small weights' gradients, since a gate that is still zero hides its branch from the outputs."""
        weights = [weight for weight in module.parameters() if weight.requires_grad and weight.numel() <= _SMALL_WEIGHT]

        def gradients(leaves: list[Any]) -> Any:
            pairs = zip(self.run(leaves), layout.joined_axes, strict=True)
            total = sum(output.sin().sum() for output, axis in pairs if axis is not None and output.requires_grad)
            with self._quiet:
                found = torch.autograd.grad(total, weights, allow_unused=True, materialize_grads=True)
            return torch.cat([gradient.flatten().float().cpu() for gradient in found])

        try:
            with (
                torch.enable_grad(),
                torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach),
            ):
                together = gradients(self._call.leaves)
                apart: Any = sum(map(gradients, layout.cut(self._call, self._sizes)))
        except Exception as error:  # no room, nothing to train, or a reentrant checkpoint: the outputs must do
            if poisons_the_device(error):
                raise
            drop_failed_graph()
            return True
        return bool((together - apart).norm() <= max(self._quiet.tolerance, _FLOAT32) * together.norm())


def _generators() -> object:
    state = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2]


def layout_of(
    module: torch.nn.Module, forward: Callable[..., Any], call: Call, notes: Sequence[Any] = ()
) -> Layout | None:
    """None unless the module is seen to keep the rows of this call apart, and to do nothing but return its output.

    `notes` are containers that would show another effect, such as logging.
    """
    if any(getattr(layer, "scale_grad_by_freq", False) for layer in module.modules()):
        return None
    has_backward_pass = torch.is_grad_enabled()
    with compiling.compiled_apart(eagerly=True), torch.no_grad(), without_cached_casts():
        for layout in _candidates(call):
            for sizes in (sizes for sizes in _PIECES if sum(sizes) <= layout.rows_in(call)):
                point = RestorePoint([module], arguments=[*call.leaves, *notes])
                weights = WeightsKept([*module.parameters(), *module.buffers()])
                try:
                    with weights:
                        found = _Trial(forward, call, layout, sizes).layout(module, notes)
                        if found and not weights.were_written:
                            pair = _Trial(forward, call, layout, _PIECES[-1])
                            if not has_backward_pass or pair.has_the_same_gradients(module, found):
                                return found
                except Exception as error:
                    if poisons_the_device(error):
                        raise
                    if classify(error) is not Verdict.UNRELATED:
                        continue
                finally:
                    weights.put_back()
                    point.rewind()
                break
    return None
