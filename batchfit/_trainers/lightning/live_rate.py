"""Ramps the rate of live optimizers, without their schedulers or checkpoints seeing it, and checks it."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

from batchfit._backends.torch import schedules
from batchfit._plan.plan import Plan
from batchfit._plan.rates import report_other_rate
from batchfit._trainers.lightning import internals
from batchfit._trainers.lightning.base import Trainer

#: After its first updates a run is checked this seldom, since a rate may be a tensor on the device.
_UPDATES_BETWEEN_CHECKS = 16
Checker = Callable[[float, int], float | None]


class LiveRate:
    """Lowers the rate during the warm-up, from the start of each batch to its optimizer step, and checks it."""

    def __init__(self, trainer: Trainer, plan: Plan, promised_instead: Checker | None) -> None:
        """`promised_instead(rate, update)` is None for a rate that is as the summary said."""
        self._trainer, self._warm_up, self._promised_instead = trainer, plan.warm_up, promised_instead
        self._is_assigned = plan.rule.is_assigned
        self._ramp = schedules.Ramp(spans_user_code=True)
        self._warned = False
        self._hooks: contextlib.ExitStack | None = None

    def before_batch(self, batch_idx: int) -> None:
        done = internals.updates_done(self._trainer)
        self._lift()
        is_due = done < _UPDATES_BETWEEN_CHECKS or batch_idx % _UPDATES_BETWEEN_CHECKS == 0
        if self._promised_instead and is_due and not self._warned:
            rate = schedules.live_rate(self._trainer.optimizers[0])
            if (promised := self._promised_instead(rate, done)) is not None:
                self._warn(rate, promised)
        # Without a ramp the first update is still watched, in case the step itself replaces the rate.
        if done >= max(self._warm_up.updates, self._warm_up.factor != 1):
            self.close()
            return
        if self._hooks is None:
            self._hooks = contextlib.ExitStack()
            # The first is for modules that step their schedulers themselves, the second for skipped steps.
            for optimizer in self._trainer.optimizers:
                self._hooks.enter_context(optimizer.register_step_post_hook(lambda stepped, *_: self._lift(stepped)))
            self._hooks.callback(internals.before_schedulers_step(self._trainer, self._lift).undo)
        for optimizer in self._trainer.optimizers:
            self._ramp.lower(optimizer, self._warm_up.share(done))

    def _lift(self, only: Any = None) -> None:
        if (replaced := self._ramp.lift(only)) and not self._warned:
            self._warn(*replaced)

    def _warn(self, rate: float, promised: float) -> None:
        self._warned = True
        # Without a curve, the change may be the step of a scheduler.
        done = internals.updates_done(self._trainer) if self._promised_instead else math.inf
        report_other_rate(rate, promised, self._warm_up.factor, done, self._is_assigned)

    def close(self) -> None:
        self._lift()
        if self._hooks:
            self._hooks.close()
