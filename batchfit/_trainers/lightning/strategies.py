"""What a trainer's strategy means for a search."""

import sys
import traceback
from typing import Any

from batchfit._core.errors import InputError
from batchfit._trainers.lightning.base import Trainer


def _is_any_of(trainer: Trainer, *names: str) -> bool:
    lineage = " ".join(kind.__name__ for kind in type(trainer.strategy).__mro__)
    return any(name in lineage for name in names)


def shards_the_model(trainer: Trainer) -> bool:
    return _is_any_of(trainer, "FSDP", "DeepSpeed", "ModelParallel")


def runs_on_xla(trainer: Trainer) -> bool:
    return _is_any_of(trainer, "XLA")


def data_parallel_ranks(trainer: Trainer) -> int:
    """The number of ranks with different rows. Under tensor parallelism several get the same."""
    return (getattr(trainer.strategy, "distributed_sampler_kwargs", None) or {}).get("num_replicas", trainer.world_size)


def refuse_unsupported(trainer: Trainer) -> None:
    if _is_any_of(trainer, "DeepSpeed"):
        raise InputError("batchfit does not support DeepSpeed, which owns the batch size and the step. Use FSDP.")
    if runs_on_xla(trainer):
        raise InputError("batchfit does not support TPUs or other XLA devices. Set the batch size yourself.")


def starts_processes_in_fit(trainer: Trainer) -> bool:
    return "MultiProcessing" in type(trainer.strategy.launcher).__name__


def path_of_late_checkpoint(trainer: Trainer) -> Any:
    """The checkpoint that a strategy loads only once the optimizers are there. The trainer does not hold it yet."""
    if not trainer.strategy.restore_checkpoint_after_setup:
        return None
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "_run")
    return next(frame.f_locals["ckpt_path"] for frame in frames if frame.f_locals.get("self") is trainer)
