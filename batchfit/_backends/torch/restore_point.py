"""What a forward pass can change beside the weights, noted cheaply enough to do so at every step.

Trials use a `Snapshot`, which goes further and costs far more.
"""

import collections
import contextlib
import functools
import operator
import random
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from batchfit._backends.torch import sharding
from batchfit._backends.torch.state import started_accelerators
from batchfit._core.attributes import declared
from batchfit._trial import objects
from batchfit._trial.closures import outer_variables
from batchfit._trial.frames import is_users_file
from batchfit._trial.objects import ATOMS, CONTAINERS, Undo

#: Of a larger tensor only the count of writes is noted.
_SMALL_BYTES = 1 << 20
#: Outside the model, a larger one is taken for data.
_SMALL_BYTES_OUTSIDE = 1 << 12
#: A longer container is taken for data or a log, and not looked into. Of one longer still, only the length is noted.
_FEW_ITEMS, _MOST_ITEMS = 256, 4096
_DEEPEST = 5
#: A metric of torchmetrics notes its calls in these, and counts its rows elsewhere.
_OF_THE_LATEST_CALL = frozenset({"_update_count", "_forward_cache", "_computed"})
_NOTHING: dict[Any, Any] = {}
_BOOKKEEPING = frozenset(vars(torch.nn.Module()))
_ATOM_TYPES = frozenset(ATOMS) | {torch.nn.Parameter, torch.dtype, torch.device}
_UNCHANGING_TYPES = _ATOM_TYPES | {tuple}


@functools.cache
def _holds_state(kind: Any) -> bool:
    return objects.is_stateful_class(kind) and not issubclass(kind, TorchDispatchMode | torch.optim.Optimizer)


def _has_tensor(value: Any) -> bool:
    if isinstance(value, (*CONTAINERS, tuple)) and len(value) <= _FEW_ITEMS:
        return any(map(_has_tensor_itself, value.values() if isinstance(value, dict) else value))
    return torch.is_tensor(value)


def _has_tensor_itself(value: Any) -> bool:
    return torch.is_tensor(value) or (isinstance(value, tuple) and _has_tensor(value))


def users_hooks(module: torch.nn.Module) -> list[Any]:
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return [hook for hook in hooks if not (getattr(hook, "__module__", None) or "").startswith(("torch.", "batchfit."))]


def switches_of(modules: Iterable[torch.nn.Module]) -> Hashable:
    """The attributes that may send a step down another path: flags, and numbers that may leave zero."""
    return tuple(bool(value) for module in modules for value in vars(module).values() if type(value) in (bool, float))


class RestorePoint:
    """Saves the attributes, buffers and random generators behind `roots`, and the variables that `functions` use.

    Any object among `arguments` is looked into, as a cache of keys and values must be. Elsewhere only the user's are.
    """

    def __init__(
        self,
        roots: Iterable[Any],
        functions: Iterable[Any] = (),
        arguments: Iterable[Any] = (),
        skipped: Iterable[Any] = (),
    ) -> None:
        self._seen = set(map(id, skipped))
        self._functions, self._is_outside = list(functions), False
        #: Each container, a shallow copy of it, and whether it lies outside the model.
        self._containers: list[tuple[Any, Any, bool]] = []
        self._variables: list[tuple[Any, Any]] = []
        self._small: dict[Hashable, list[Any]] = collections.defaultdict(list)
        self._large: list[tuple[Any, int]] = []
        self._lengths: list[tuple[Any, int]] = []
        self._users_functions: list[Any] = []
        #: NumPy's, which are not saved.
        self.arrays: list[Any] = []
        self._undo = _generators()
        for root in roots:
            self._visit(root if isinstance(root, torch.nn.Module) else vars(root), 0, is_argument=False)
        for argument in arguments:
            self._visit(argument, 0, is_argument=True)
        self._is_outside = True
        for function in self._functions:
            self._visit_function(function, 0)
        self._versions = self._small_versions()
        self._shapes = [[tensor.shape for tensor in kind] for kind in self._small.values()]
        with torch.no_grad():  # one kernel for each kind of tensor
            self._values = [_joined(kind) for kind in self._small.values()]

    def _visit(self, value: Any, depth: int, is_argument: bool) -> None:
        if type(value) in _ATOM_TYPES or id(value) in self._seen or depth > _DEEPEST:
            return
        self._seen.add(id(value))
        if isinstance(value, torch.Tensor):
            if not is_argument:
                self._note_tensor(value)
        elif isinstance(value, torch.nn.Module):
            self._visit_module(value)
        elif isinstance(value, (*CONTAINERS, tuple)):
            self._visit_container(value, depth, is_argument)
        elif isinstance(value, np.ndarray):
            self.arrays.append(value)
        elif isinstance(value, torch.Generator):
            self._undo.append(functools.partial(value.set_state, value.get_state()))
        elif undo := objects.generator_restorer(value):
            self._undo.append(undo)
        elif is_argument or _holds_state(value.__class__):
            self._visit(getattr(value, "__dict__", None), depth, is_argument)

    def _visit_module(self, module: torch.nn.Module) -> None:
        if isinstance(module, torch.jit.ScriptModule):
            for buffer in module.buffers():
                self._visit(buffer, 0, is_argument=False)
            return
        attributes = vars(module)
        self._seen.add(id(attributes))
        self._containers.append((attributes, attributes.copy(), False))
        if module._forward_pre_hooks or module._forward_hooks:
            self._functions += users_hooks(module)
        was_outside, self._is_outside = self._is_outside, False
        parameters, buffers = attributes["_parameters"], attributes["_buffers"]
        self._containers += (parameters, parameters.copy(), False), (buffers, buffers.copy(), False)
        # A library may install hooks at the first pass, and note that in an attribute. Both must go back together.
        if not isinstance(module, torch.nn.modules.lazy.LazyModuleMixin):
            for hooks in (attributes["_forward_hooks"], attributes["_forward_pre_hooks"]):
                self._containers.append((hooks, dict(hooks) if hooks else _NOTHING, False))
        for buffer in buffers.values():
            if buffer is not None and id(buffer) not in self._seen:
                self._seen.add(id(buffer))
                self._note_tensor(buffer)
        for name in attributes.keys() - _BOOKKEEPING:
            if type(value := attributes[name]) not in _UNCHANGING_TYPES:
                self._visit(value, 1, is_argument=False)
        for child in attributes["_modules"].values():
            if child is not None and id(child) not in self._seen:
                self._seen.add(id(child))
                self._visit_module(child)
        self._is_outside = was_outside

    def _visit_container(self, container: Any, depth: int, is_argument: bool) -> None:
        if len(container) > _MOST_ITEMS:
            self._lengths.append((container, len(container)))
            if isinstance(container, list):
                self._undo.append(functools.partial(container.__delitem__, slice(len(container), None)))
            return
        items = dict(container) if isinstance(container, dict) else list(container)
        if not isinstance(container, tuple):
            self._containers.append((container, items, self._is_outside))
        # A list holds batches, outputs or data, which a step adds to and does not write to.
        if len(items) <= _FEW_ITEMS and (is_argument or isinstance(items, dict)):
            for item in items.values() if isinstance(items, dict) else items:
                self._visit(item, depth + 1, is_argument)

    def _visit_function(self, function: Any, depth: int) -> None:
        if id(function) in self._seen:
            return
        self._visit(getattr(function, "__self__", function), 1, is_argument=False)
        self._seen.add(id(function))
        code = getattr(getattr(function, "func", function), "__code__", None)
        if not (code and is_users_file(code.co_filename)):
            return
        variables = list(outer_variables(function))
        self._users_functions.append(function)
        self._variables += variables
        for value, _ in variables:
            if declared(value, "__code__") and depth < 2:
                self._visit_function(value, depth + 1)
            else:
                self._visit(value, 2, is_argument=False)

    def _note_tensor(self, tensor: torch.Tensor) -> None:
        is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_quantized
        is_fixed = is_plain and tensor.is_inference() and not torch.is_inference_mode_enabled()
        if not is_plain or tensor.requires_grad or is_fixed or tensor.is_nested or tensor.is_meta:
            return
        if isinstance(tensor._base, torch.nn.Parameter) or sharding.is_freed(tensor):  # a frozen weight under FSDP
            return
        if self._is_outside and tensor.nbytes > _SMALL_BYTES_OUTSIDE:
            return
        if tensor.nbytes < _SMALL_BYTES and 0 not in tensor.stride():
            self._small[tensor.device, tensor.dtype].append(tensor)
        elif not tensor.is_inference():
            self._large.append((tensor, tensor._version))

    @property
    def is_complete(self) -> bool:
        """False if a tensor has been written to that was too large to copy."""
        return all(tensor._version == version for tensor, version in self._large)

    def _small_versions(self) -> list[int]:
        return [0 if one.is_inference() else one._version for kind in self._small.values() for one in kind]

    def changes(self) -> tuple[int, ...]:
        """The places of the model's containers and small tensors that have changed since. It does not wait."""
        containers = (not (is_outside or _holds(container, items)) for container, items, is_outside in self._containers)
        tensors = map(operator.ne, self._small_versions(), self._versions)
        return tuple(place for place, has_changed in enumerate([*containers, *tensors]) if has_changed)

    def outside(self) -> Iterator[tuple[Hashable, Any]]:
        """The variables and entries outside the model, under keys that are the same at a later point."""
        yield from enumerate(value for value, _ in self._variables)
        for container, items, is_outside in self._containers:
            if is_outside and isinstance(items, dict):
                yield from (((id(container), key), value) for key, value in items.items())

    def _saved_tensors(self) -> Iterator[tuple[Any, Any]]:
        for kind, shapes, values in zip(self._small.values(), self._shapes, self._values, strict=True):
            saved = values.split([shape.numel() for shape in shapes])
            yield from ((tensor, one.view(shape)) for tensor, shape, one in zip(kind, shapes, saved, strict=True))

    def rewind(self, keeps_notes: bool = False, keeps_wrappers: bool = False) -> None:
        """With `keeps_notes`, plain values outside the model stay as they are: they may be a log of what happened.

        A library may wrap a module's `forward` for one pass, and leave it so when the pass fails. With
        `keeps_wrappers` that is not undone.
        """
        for container, items, is_outside in self._containers:
            if not (keeps_notes and is_outside) or _has_tensor(container) or _has_tensor(items):
                _refill(container, items, keeps_wrappers)
        for value, rebind in self._variables:
            if not keeps_notes or value is None or _has_tensor_itself(value) or type(value) in (int, float):
                rebind(value)
        for tensor, saved in self._saved_tensors():
            if tensor.shape == saved.shape:
                tensor.data.copy_(saved)  # through `data`, or autograd would refuse what it has saved
            else:
                tensor.data = saved.clone()
        for undo in self._undo:
            undo()

    @property
    def small_tensors(self) -> list[Any]:
        return [tensor for kind in self._small.values() for tensor in kind]

    def effects(self, waits: bool) -> dict[Hashable, Any]:
        """The new value of all that has changed since, by its place. None for a container with other entries.

        Only if it `waits` for the device does it see a write under inference mode.
        """
        found: dict[Hashable, Any] = {("long", id(one)): None for one, length in self._lengths if len(one) != length}
        for place, (container, items, _) in enumerate(self._containers):
            if _holds(container, items):
                continue
            if isinstance(items, dict) and items.keys() == container.keys():
                changed = (name for name, value in items.items() if container[name] is not value)
                found |= {(place, name): container[name] for name in changed if name not in _OF_THE_LATEST_CALL}
            else:
                found[place, None] = None
        now = (value for function in self._users_functions for value, _ in outer_variables(function))
        pairs = enumerate(zip(now, self._variables, strict=False))
        found |= {("variable", place): value for place, (value, (earlier, _)) in pairs if value is not earlier}
        for place, (tensor, saved) in enumerate(self._saved_tensors()):
            was_written = not tensor.is_inference() and tensor._version != self._versions[place]
            if was_written or (waits and not torch.equal(tensor, saved)):
                found["tensor", place] = tensor.clone()
        return found if self.is_complete else {**found, "large": None}

    def has_changed(self) -> bool:
        """Whether an attribute, a buffer or an argument has. It waits for the device."""
        if self.changes():
            return True
        now = map(_joined, self._small.values())
        pairs = zip(now, self._values, strict=True)
        return not (self.is_complete and all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in pairs))


@contextlib.contextmanager
def back_at(earlier: RestorePoint, now: RestorePoint) -> Iterator[None]:
    earlier.rewind(keeps_wrappers=True)  # or those that collect outputs would collect the second pass's too
    try:
        yield
    finally:
        now.rewind(keeps_wrappers=True)


def _joined(tensors: list[torch.Tensor]) -> Any:
    return torch.cat([tensor if tensor.ndim == 1 else tensor.reshape(-1) for tensor in tensors])


def _holds(container: Any, items: Any) -> bool:
    if len(container) != len(items) or not items:
        return len(container) == len(items)
    if isinstance(items, dict):
        return list(container) == list(items) and all(map(operator.is_, dict.values(container), items.values()))
    return all(map(operator.is_, container, items))


def _is_batchfits(forward: Any) -> bool:
    return (getattr(getattr(forward, "func", forward), "__module__", None) or "").startswith("batchfit.")


def _refill(container: Any, items: Any, keeps_wrappers: bool) -> None:
    forwards = [one.get("forward") for one in (items, container) if isinstance(items, dict) and "_modules" in items]
    # The context that put one of batchfit's own wrappers there also removes it.
    if forwards and forwards[0] is not forwards[1] and (keeps_wrappers or any(map(_is_batchfits, forwards))):
        items = {name: value for name, value in items.items() if name != "forward"}
        items |= {"forward": container["forward"]} if "forward" in container else {}
    if not _holds(container, items):
        objects.fill(container, items)


def _generators() -> list[Undo]:
    undo: list[Undo] = [
        functools.partial(random.setstate, random.getstate()),
        functools.partial(np.random.set_state, np.random.get_state(legacy=False)),
        functools.partial(torch.set_rng_state, torch.get_rng_state()),
    ]
    return undo + [functools.partial(module.set_rng_state, module.get_rng_state()) for module in started_accelerators()]
