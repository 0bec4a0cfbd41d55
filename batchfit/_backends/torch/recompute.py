"""Makes modules keep no activations for the length of one step. The model is not changed beyond that."""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from batchfit._backends.torch.by_rows import Call, Layout, flat, kind_of
from batchfit._backends.torch.ddp import forward_replaced
from batchfit._backends.torch.probing import layout_of
from batchfit._backends.torch.restore_point import RestorePoint, back_at, switches_of
from batchfit._recovery.way import Recomputed


class _Block:
    """Recomputed modules. The second pass finds the state and generators as the first did, and leaves no trace."""

    def __init__(self, modules: Sequence[torch.nn.Module]) -> None:
        self._modules = modules
        self._calls: list[list[Any]] = []

    def begin_step(self) -> None:
        """Called before each step."""

    def end_step(self) -> None:
        """An argument that has been given an output refers to its own graph, in a cycle that no collector sees."""
        while self._calls:
            self._calls.pop().clear()

    def __call__(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._checkpointed(forward, args, kwargs)

    def _checkpointed(self, forward: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        # Tensors go through `checkpoint`, which notices if one is written to, and lets an outer block drop it.
        values, names, count = [*args, *kwargs.values()], list(kwargs), len(args)
        places = [place for place, value in enumerate(values) if isinstance(value, torch.Tensor)]
        call: list[Any] = [[None if place in places else value for place, value in enumerate(values)]]

        def run(*tensors: Any) -> Any:
            others, *first_pass = call
            given = list(others)
            for place, tensor in zip(places, tensors, strict=False):
                given[place] = tensor
            args, kwargs = given[:count], dict(zip(names, given[count:], strict=True))
            if torch.compiler.is_compiling():  # the compiler makes both passes of one trace
                return forward(*args, **kwargs)
            now = RestorePoint(self._modules, arguments=others)
            if first_pass:
                with back_at(first_pass[0], now):
                    return forward(*args, **kwargs)
            call.append(now)
            self._calls.append(call)
            return forward(*args, **kwargs)

        nested = filter(torch.is_tensor, flat(call[0]).leaves)
        return checkpoint(run, *(values[place] for place in places), *nested, use_reentrant=False)


class _ByRows(_Block):
    """A call that is not seen to keep its rows apart runs as a block."""

    def __init__(self, module: torch.nn.Module, plan: Recomputed) -> None:
        super().__init__([module])
        self._plan, self._steps = plan, 0
        self._layouts: dict[Hashable, Layout | None] = {}
        self._settings: Hashable = None

    def begin_step(self) -> None:
        """What was seen is seen again at growing intervals, and whenever one of the module's switches is thrown."""
        self._steps += 1
        settings = switches_of(self._modules[0].modules())
        if self._steps.bit_count() == 1 == self._steps.bit_length() % 2 or settings != self._settings:
            self._layouts.clear()
        self._settings = settings

    @torch.compiler.disable
    def _layout(self, forward: Callable[..., Any], call: Call, is_in_doubt: bool = False) -> Layout | None:
        if (kind := (kind_of(call), self._modules[0].training)) not in self._layouts or is_in_doubt:
            self._layouts[kind] = layout_of(self._modules[0], forward, call)
        return self._layouts[kind]

    def __call__(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = flat((args, kwargs))
        layout = self._layout(forward, call) if any(map(torch.is_tensor, call.leaves)) else None
        if not (layout and (rows := layout.rows_in(call))):
            return self._checkpointed(forward, args, kwargs)
        fitting = (self._plan.values or 1) * rows // max(1, layout.values_in(call))
        count = math.ceil(rows / max(1, min(self._plan.rows or rows, fitting)))
        sizes = [(rows + place) // count for place in reversed(range(count))]
        point = None if torch.compiler.is_compiling() else RestorePoint(self._modules)
        pieces = [self._piece(forward, layout, *call.rebuilt(leaves)) for leaves in layout.cut(call, sizes)]
        # It may have filled a cache, or begun to hand something to the loss on the side.
        if point and point.changes() and not self._layout(forward, call, is_in_doubt=True):
            del pieces
            point.rewind()
            return self._checkpointed(forward, args, kwargs)
        return layout.joined(pieces, args[0] if args else None)

    def _piece(self, forward: Callable[..., Any], layout: Layout, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        output = layout.without_dropped(self._checkpointed(forward, args, kwargs))
        if layout.fills_its_input:  # or it would hold every output until the second pass, which gets it back as it was
            args[0].clear()
        return output


def _in_order(layers: Sequence[torch.nn.Module], value: Any) -> Any:
    for layer in layers:
        value = layer(value)
    return value


class Recomputing:
    """The same wrappers serve every step, so that a compiled model is compiled for them once."""

    def __init__(self, model: torch.nn.Module, modules: Sequence[Recomputed]) -> None:
        self.modules = tuple(modules)
        whole = ((model.get_submodule(plan.name), plan) for plan in modules if not plan.layers)
        self._wrappers = {module: _ByRows(module, plan) if plan.rows else _Block([module]) for module, plan in whole}
        self._blocks = list(self._wrappers.values())
        steps: dict[Any, list[Any]] = {}
        for name, (start, stop) in sorted(((plan.name, plan.layers) for plan in modules if plan.layers), reverse=True):
            layers = steps.setdefault(sequence := model.get_submodule(name), list(sequence))
            self._blocks.append(block := _Block(layers[start:stop]))
            layers[start:stop] = [functools.partial(block, functools.partial(_in_order, layers[start:stop]))]
        self._sequences = {sequence: functools.partial(_in_order, layers) for sequence, layers in steps.items()}
        self._forwards: dict[Any, Any] = {}

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """`forward` is wrapped, so the module's own hooks, and those of FSDP, see one call."""
        with contextlib.ExitStack() as stack:
            for block in self._blocks:
                block.begin_step()
                stack.callback(block.end_step)
            for sequence, forward in self._sequences.items():
                stack.enter_context(forward_replaced(sequence, forward))
            for module, wrapper in self._wrappers.items():
                stack.enter_context(forward_replaced(module, self._forward_of(module, wrapper)))
            yield

    def _forward_of(self, module: torch.nn.Module, wrapper: _Block) -> Callable[..., Any]:
        if module not in self._forwards or self._forwards[module].__wrapped__ != module.forward:
            self._forwards[module] = wrapping(module.forward, wrapper)
        return self._forwards[module]


def wrapping(forward: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """Libraries read a `forward`'s signature to choose its arguments."""

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(forward, *args, **kwargs)

    vars(wrapped)["__wrapped__"] = forward
    return wrapped
