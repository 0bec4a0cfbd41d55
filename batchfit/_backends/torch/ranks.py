"""The ranks of a `torch.distributed` job."""

import contextlib
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from batchfit._backends.torch import collectives, ddp, sharding
from batchfit._backends.torch.devices import main_device
from batchfit._backends.torch.state import reachable
from batchfit._core.errors import BatchFitError, InputError
from batchfit._trial import host_memory
from batchfit._trial.oom import is_oom
from batchfit._trial.ranks import Joint, Needs, Ranks

_ALONE = "this is for one rank alone; pass the wrapped or sharded model on every rank, and they will agree"


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def _node() -> tuple[str, str | None]:
    """Containers of several nodes may have one name, and their launcher tells them apart."""
    return socket.gethostname(), os.environ.get("GROUP_RANK", os.environ.get("NODE_RANK"))


class _GivenUpError(BatchFitError):
    """Ends a step that cannot go on, since another rank's has not."""


class TorchRanks(Ranks):
    def __init__(self, models: Sequence[torch.nn.Module], data_parallel: int, group: Any = None) -> None:
        """`models` are in their wrappers. Without a `group`, all processes of the job take part."""
        self._models, self._group, self.data_parallel = models, group, data_parallel
        self._count = group.size() if group else world_size()
        self.index = 0 if self._count == 1 else dist.get_rank(group)
        self.is_first = self.index == 0
        self.share_the_model = self._count > 1 and any(map(sharding.is_sharded, models))
        self._are_in_lockstep = False
        device = main_device(models) if self._count > 1 else torch.device("cpu")
        self._card = device if device.type == "cuda" else -1

    def _exchange(self, value: Any) -> list[Any]:
        values = [value] * self._count
        if self._count > 1:
            # NCCL sends objects from the current card, which a script with plain DDP need never have set.
            with torch.cuda.device(self._card):
                dist.all_gather_object(values, value, self._group)
        return values

    @contextlib.contextmanager
    def searching(self) -> Iterator[None]:
        with host_memory.shared_by(self.gather(_node()).count(_node())), contextlib.ExitStack() as stack:
            for wrapper in ddp.wrappers_in(self._models):
                stack.enter_context(ddp.kept_out_of_steps(wrapper))
            for model in self._models:
                stack.enter_context(sharding.padded_with_ones(model))
            yield

    def alone(self) -> contextlib.AbstractContextManager[None]:
        is_needed = self._count > 1 and not self._are_in_lockstep
        return collectives.answered_locally() if is_needed else contextlib.nullcontext()

    def in_lockstep(self, work: Callable[[], object]) -> Joint:
        """The ranks meet before each collective, so that none enters one that another will not reach."""
        given_up: list[Joint] = []

        def meet(state: object) -> None:
            if not given_up and (states := self.gather(state)).count(state) < len(states):
                given_up.append(Joint.OUT_OF_MEMORY if Joint.OUT_OF_MEMORY in states else Joint.DIVERGED)

        def announce(collective: object) -> None:
            meet(collective)
            if given_up:
                raise _GivenUpError

        announced, ending = collectives.Announced(announce), Joint.RAN
        self._are_in_lockstep = True
        try:
            with announced:
                work()
        except Exception as error:
            self._have_parted |= announced.is_in_a_collective
            if self._have_parted or not (given_up or is_oom(error)):
                raise
            ending = Joint.OUT_OF_MEMORY
        finally:
            self._are_in_lockstep = False
        meet(ending)
        return given_up[0] if given_up else ending


class _OneOfSeveral(TorchRanks):
    """A rank that does not meet the others, since they may not have made the call."""

    def __init__(self, models: Sequence[torch.nn.Module], data_parallel: int = 1, notes: tuple[str, ...] = ()) -> None:
        super().__init__(models, data_parallel)
        self.is_first, self.share_the_model, self.notes = True, False, notes

    def _exchange(self, value: Any) -> list[Any]:
        return [value]


def ranks_behind(state: Sequence[Any], needs: Needs) -> Ranks | None:
    """The ranks of a `find_max_batch()`. They meet only where one of them alone could never have made the call."""
    models = [root for root in state if isinstance(root, torch.nn.Module)]
    _refuse_unsupported(state, models)
    if not (dist.is_available() and dist.is_initialized()):
        return None
    reached = list(reachable(state))
    models = _outermost([value for value in reached if isinstance(value, torch.nn.Module)])
    if sharded := next(filter(sharding.is_sharded, models), None):
        count = sharding.data_parallel_ranks(sharded)
        return _OneOfSeveral(models, count) if needs is Needs.REPORT else TorchRanks(models, count)
    if (wrappers := ddp.wrappers_in(models)) and needs is Needs.TRAINING:
        return TorchRanks(models, wrappers[0].process_group.size(), wrappers[0].process_group)
    wrappers = ddp.wrappers_around(value for value in reached if isinstance(value, torch.nn.Parameter))
    notes = (_ALONE,) if needs is Needs.TRAINING and models and world_size() > 1 else ()
    return _OneOfSeveral([*wrappers, *models], notes=notes) if wrappers else Ranks(notes)


def _outermost(modules: list[torch.nn.Module]) -> list[Any]:
    inner = {id(child) for module in modules for child in module.children()}
    return [module for module in modules if id(module) not in inner]


def _refuse_unsupported(state: Sequence[Any], models: Sequence[torch.nn.Module]) -> None:
    packages = [f"{kind.__module__}." for root in state for kind in type(root).__mro__]
    if any(package.startswith("deepspeed.") for package in packages):
        raise InputError("batchfit does not support DeepSpeed, which owns the batch size and the step. Use FSDP.")
    spans = [sharding.ranks_spanned(model) for model in models if sharding.is_sharded(model)]
    is_a_stage = any(span < world_size() for span in spans)
    if is_a_stage or any(package.startswith("torch.distributed.pipelining.") for package in packages):
        raise InputError(
            "batchfit does not support pipeline parallelism, or a sharded model that spans only some of the job's "
            "ranks: no stage can run a trial without the others. Shard the whole model over all ranks."
        )
    if spans and any(weight.is_meta for model in models for weight in model.parameters()):
        raise InputError("FSDP cannot run a model that is on the meta device. Call to_empty() and fill it first.")
    if any(weight.device.type == "xla" for model in models for weight in model.parameters()):
        raise InputError("batchfit does not support TPUs or torch's other XLA devices. Set the batch size yourself.")
