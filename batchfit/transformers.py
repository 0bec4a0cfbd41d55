"""Hugging Face's `Trainer`, and its subclasses."""

from typing import Any

from batchfit._core.errors import InputError, needs_extra

with needs_extra("batchfit.transformers", "transformers", "transformers"):
    import transformers

from batchfit._core.options import TRAINER_OPTIONS
from batchfit._trainers.transformers.finder import Finder, is_attached

__all__ = ["Finder", "attach"]


@TRAINER_OPTIONS.shown_by
def attach(trainer: Any, *, sample: Any = None, **options: Any) -> Finder:
    """Make `trainer.train()` fit, at the largest per-device batch size, with accumulation making up the rest.

        finder = attach(trainer)
        trainer.train()

    By default the effective batch, the rate and the schedule stay yours. Give an `objective` or another
    `effective_batch_size`, and the rate and the schedule follow. A batch that runs out of memory all the same is run in
    parts, in `evaluate` and `predict` too. Nothing is searched until `train` is called.

    Args:
        trainer: A `transformers.Trainer`, or a subclass such as `Seq2SeqTrainer` or TRL's `SFTTrainer`.
        sample: A batch of the longest rows, if you know them. It spares the scan of the data.
    """
    if not isinstance(trainer, transformers.Trainer):
        raise InputError(f"trainer={trainer!r:.80} is not a transformers.Trainer. Make the trainer first, and pass it.")
    if is_attached(trainer):
        raise InputError("batchfit is already attached to this trainer. Call detach() on what attach() returned.")
    if options.get("objective", "auto") != "auto":
        options = {"effective_batch_size": None, **options}
    settings = TRAINER_OPTIONS.read(options, attach)
    return Finder(trainer, settings, sample)
