"""`Guard`, for a torch loop that is written by hand."""

from collections.abc import Callable
from typing import Any

from batchfit._backends import private_names, registry
from batchfit._core.errors import InputError
from batchfit._core.options import LossReduction, Options
from batchfit._core.recovery import Recovery
from batchfit._data.nodes import Batch
from batchfit._recovery.by_length.cutter import cutter_for
from batchfit._recovery.executor import Executor
from batchfit._recovery.parts import SplitBatch


class Guard:
    """Takes the place of the forward and backward pass in your loop, and outlives out-of-memory errors in them.

        guard = batchfit.Guard(model, lambda model, batch: loss_fn(model(batch[0]), batch[1]))
        for batch in loader:
            loss = guard.backward(batch)
            optimizer.step()
            optimizer.zero_grad()

    A batch that does not fit gets its own gradients all the same: in parts where they are seen to add up, and
    otherwise with modules recomputed.

    Attributes:
        recoveries: The errors that were survived.
    """

    __module__ = "batchfit"

    def __init__(
        self,
        model: Any,
        compute_loss: Callable[[Any, Any], Any],
        *,
        scaler: Any = None,
        split_batch: SplitBatch | None = None,
        loss_reduction: LossReduction = "auto",
        by_length: bool = True,
        verbose: bool = True,
    ) -> None:
        """Make it once, before the loop.

        Args:
            model: A `torch.nn.Module`, which may be compiled or wrapped for DDP.
            compute_loss: `compute_loss(model, batch)` returns the loss.
            scaler: The `GradScaler`, if the loop has one.
            split_batch: `split_batch(batch, rows)` returns parts of at most `rows` rows, for a batch that batchfit
                cannot split by itself.
            loss_reduction: "mean", "sum" or a function that gives a batch's count is your word that the loss adds up
                so. Parts are then used with no check.
            by_length: Run padded rows of uneven length in sorted, trimmed parts, where that is faster and seen to
                give the same gradients. False runs a batch that fits whole.
            verbose: Warn at the first batch that does not fit, and say so when batches are first cut by length.
        """
        if not registry.is_instance(model, "torch.nn", "Module"):
            raise InputError(f"model={model!r:.80} is not a torch.nn.Module. For Keras, use batchfit.keras.BatchFit.")
        if not callable(compute_loss) or isinstance(compute_loss, type):
            raise InputError(f"compute_loss={compute_loss!r:.80} is no function. Pass compute_loss(model, batch).")
        if scaler is not None and not registry.is_instance(scaler, "torch.amp", "GradScaler"):
            raise InputError(f"scaler={scaler!r:.80} is not a torch.amp.GradScaler. Pass the loop's own, or None.")
        options = Options(split_batch=split_batch, loss_reduction=loss_reduction, by_length=by_length, verbose=verbose)
        private_names.require("torch")
        from batchfit._backends.torch import sharding
        from batchfit._backends.torch.loop import Loop

        if sharding.is_sharded(model):
            raise InputError(
                "Guard cannot run a sharded model's batch again after an error, since the other ranks have gone on. "
                "Size the batch with find_max_batch(), and call backward() yourself."
            )
        self.recoveries: list[Recovery] = []
        self._loop, self._steps = Loop(model, compute_loss, scaler, options.loss_reduction), 0
        self._executor = Executor(
            self.recoveries,
            options.split_batch,
            self._loop.devices,
            verbose=verbose,
            cutter=cutter_for(options, "training"),
        )

    def backward(self, batch: Batch, weight: float = 1.0) -> Any:
        """Add `weight` times the batch's gradients to each `.grad`, and return the batch's loss, detached.

        To accumulate over four batches, pass `weight=1 / 4`, unless accelerate accumulates and so divides already.
        """
        step, self._steps = self._steps, self._steps + 1
        with self._loop.backward.around():
            return self._executor.run(batch, step, self._loop.work_on(batch, weight))
