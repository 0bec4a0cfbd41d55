"""How the number of steps in a run changes with its batch."""

import math
from dataclasses import dataclass

from batchfit._plan.run import Length

#: Below this speed, a schedule that is sized for the new batch cannot be told from one that is sized for the old.
MUCH_FASTER = 1.3


@dataclass(frozen=True)
class Pace:
    """Infinity stands for a length that is not known, or a bound that is not set."""

    #: Steps per epoch at the user's own size, and at the new one.
    before: float
    now: float
    #: Samples per step, now over before.
    growth: float
    epochs: float = math.inf
    max_steps: float = math.inf

    @property
    def keeps_its_steps(self) -> bool:
        return self.max_steps < math.inf and self.max_steps <= self.epochs * self.before

    @property
    def user_steps(self) -> float:
        return min(self.epochs * self.before, self.max_steps)

    @property
    def steps(self) -> float:
        return min(self.epochs * self.now, self.max_steps)

    def sure_steps(self, length: Length | None) -> float:
        """The steps that a run takes in any case, even if it may end early."""
        return min(self.steps, self.now * length.epochs) if length and length.epochs else self.steps

    @property
    def epoch_stretch(self) -> float:
        """Steps per epoch, now over before."""
        return 1 / self.growth if math.inf in (self.before, self.now) else self.now / self.before

    @property
    def stretch(self) -> float:
        """The factor for a schedule's lengths that makes it end on the run's last step."""
        if 0 < self.max_steps < math.inf and self.max_steps in (self.steps, self.user_steps):
            return self.steps / self.user_steps
        return self.epoch_stretch

    @property
    def notes(self) -> list[str]:
        if self.keeps_its_steps and self.growth != 1:
            data = self.growth * self.stretch
            return [f"max_steps={self.max_steps:,} is kept, so the run sees {data:.3g} times as much data"]
        return []
