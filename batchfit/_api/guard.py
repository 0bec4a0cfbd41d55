"""`Guard`, for a torch loop that is written by hand."""

from collections.abc import Callable
from typing import Any

from batchfit._backends import registry
from batchfit._core.errors import InputError
from batchfit._core.options import Options
from batchfit._core.recovery import Recovery
from batchfit._recovery.parts import SplitBatch, splitter_for
from batchfit._recovery.rescue import Rescue


class Guard:
    """Takes the place of the forward and backward pass in your loop, and outlives out-of-memory errors in them.

        guard = batchfit.Guard(model, lambda model, batch: loss_fn(model(batch[0]), batch[1]))
        for batch in loader:
            loss = guard.backward(batch)
            optimizer.step()
            optimizer.zero_grad()

    A batch that does not fit is run in parts, whose gradients add up to the whole batch's.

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
        verbose: bool = True,
    ) -> None:
        """Make it once, before the loop.

        Args:
            model: A `torch.nn.Module`, which may be compiled or wrapped for DDP.
            compute_loss: `compute_loss(model, batch)` returns the loss: a mean or a sum over the rows.
            scaler: The `GradScaler`, if the loop has one.
            split_batch: `split_batch(batch, rows)` returns parts of at most `rows` rows, for a batch that batchfit
                cannot split by itself.
            verbose: Warn when the first batch is split.
        """
        if not registry.is_instance(model, "torch.nn", "Module"):
            raise InputError(f"model={model!r:.80} is not a torch.nn.Module. For Keras, use batchfit.keras.BatchFit.")
        if not callable(compute_loss) or isinstance(compute_loss, type):
            raise InputError(f"compute_loss={compute_loss!r:.80} is no function. Pass compute_loss(model, batch).")
        if scaler is not None and not registry.is_instance(scaler, "torch.amp", "GradScaler"):
            raise InputError(f"scaler={scaler!r:.80} is not a torch.amp.GradScaler. Pass the loop's own, or None.")
        splitter = splitter_for(Options(split_batch=split_batch).split_batch)
        from batchfit._backends.torch.loop import Loop

        self.recoveries: list[Recovery] = []
        self._loop, self._steps = Loop(model, compute_loss, scaler), 0
        self._rescue = Rescue(self.recoveries, splitter, self._loop.devices, verbose=verbose)

    def backward(self, batch: Any, weight: float = 1.0) -> Any:
        """Add `weight` times the batch's gradients to each `.grad`, and return the batch's loss, detached.

        To accumulate over four batches, pass `weight=1 / 4`, unless accelerate accumulates and so divides already.
        """
        step, self._steps = self._steps, self._steps + 1
        with self._loop.backward.around():
            return self._rescue.run(batch, step, self._loop.work_on(batch, weight))
