"""Ways to stand between a step and the other ranks: answer for them, refuse, or be told of each collective."""

import contextlib
import functools
import re
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from optree import tree_leaves
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass_type

from batchfit._recovery.work import CannotRecoverError

_NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")
_NO_COLLECTIVES = ("wait_tensor", "_wrap_tensor_autograd", "check_for_nan")
#: The first would unpickle memory that nobody has filled, and the second would wait for the other ranks.
_STAND_INS = {"broadcast_object_list": lambda *_, **__: None, "new_group": lambda *_, **__: dist.group.WORLD}
_METHODS = re.compile("gather|reduce|broadcast|scatter|all_?to_?all|barrier|send|recv")
_fake_backends: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _fake_backend(group: Any) -> Any:
    """Always the same one, since a group that is bound to a card refuses a second."""
    if group not in _fake_backends:
        kind = torch._C._distributed_c10d.FakeProcessGroup
        _fake_backends[group] = getattr(kind, "_create_internal", kind)(group.rank(), group.size())
    return _fake_backends[group]


@contextlib.contextmanager
def answered_locally() -> Iterator[None]:
    """Inside, the collectives of every process group return at once, with tensors of the real shapes.

    Each group's backend is swapped, and not the group, since FSDP, tensor parallelism and SyncBatchNorm hold their own.
    """
    kinds = dist.ProcessGroup.BackendType
    with contextlib.ExitStack() as stack:
        for group in list(dist.distributed_c10d._world.pg_map):
            for device in group._device_types:
                real = group._get_backend(device)
                kind = dist.Backend.backend_type_map.get(real.name(), kinds.CUSTOM)
                stack.callback(group._register_backend, device, kind, real)
                # A group keeps one backend of each kind, and no real one is of this kind.
                group._register_backend(device, kinds.UNDEFINED, _fake_backend(group))
        for name, stand_in in _STAND_INS.items():
            stack.callback(setattr, dist, name, getattr(dist, name))
            setattr(dist, name, stand_in)
        yield


class TalksToRanksError(CannotRecoverError):
    def __init__(self, collective: str) -> None:
        super().__init__(
            f"The step talks to the other ranks ({collective}), as SyncBatchNorm and all_gather do, "
            "and they would wait for ever. Use a smaller batch, or a larger margin."
        )


def is_collective(operation: Any) -> bool:
    return operation.namespace in _NAMESPACES and not operation.__name__.startswith(_NO_COLLECTIVES)


def _refuse(name: str, *_: object, **__: object) -> None:
    raise TalksToRanksError(name)


@contextlib.contextmanager
def refused() -> Iterator[None]:
    """Inside, a collective raises. Not a dispatch mode, which would slow every op and keep code from being compiled."""
    with contextlib.ExitStack() as stack:
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            for name in filter(_METHODS.search, list(vars(dist.ProcessGroup))):
                stack.callback(setattr, dist.ProcessGroup, name, vars(dist.ProcessGroup)[name])
                setattr(dist.ProcessGroup, name, functools.partial(_refuse, name))
        yield


def are_refused() -> bool:
    return dist.is_available() and isinstance(vars(dist.ProcessGroup)["allreduce"], functools.partial)


class Announced(TorchDispatchMode):
    """Calls `announce` before each collective, with its name and shapes, and waits for the collective to end."""

    supports_higher_order_operators = True
    #: It stays set if a collective fails. Other ranks may then still be inside it.
    is_in_a_collective = False

    def __init__(self, announce: Callable[[object], None]) -> None:
        super().__init__()
        self._announce = announce

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # compiled code stays compiled

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(is_traceable_wrapper_subclass_type, types)):
            return NotImplemented  # a DTensor then turns the op into plain ones and collectives, which come here
        if not is_collective(operation):
            return operation(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        # gloo works on a copy. If there is no room for one, that must show before the others are inside.
        torch.empty(sum(tensor.nbytes for tensor in tensors if tensor.is_cpu), dtype=torch.uint8, device="cpu")
        self._announce((operation.__name__, [tuple(tensor.shape) for tensor in tensors]))
        self.is_in_a_collective = True
        output = operation(*args, **(kwargs or {}))
        for part in tree_leaves(output):
            if isinstance(part, torch.ScriptObject):
                dist.Work.unbox(part).wait()
            elif isinstance(part, torch.Tensor) and operation.namespace != "c10d":
                torch.ops._c10d_functional.wait_tensor(part)
        self.is_in_a_collective = False
        return output
