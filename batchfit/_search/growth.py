"""Finds out whether a step is one for which a larger batch with a scaled rate is the same recipe.

The rules for the rate assume a loss that is a mean over rows, and one update for each batch, by the optimizers whose
rate is scaled. So the step runs on some rows and on the same rows given twice, and its updates are compared.
"""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from batchfit._core.text import in_one_line
from batchfit._data.rows import TWICE
from batchfit._plan.run import Gradient, StepFacts
from batchfit._trial.observation import Observer, StepSeen, joined
from batchfit._trial.oom import drop_tracebacks, is_oom, poisons_the_device
from batchfit._trial.runner import Runner

_MOST_ROWS = 16
#: A step that draws random numbers runs this often on each batch, and then more often if it cannot be told yet.
#: Its means may differ by so many standard errors.
_NOISY_PASSES, _STANDARD_ERRORS = (6, 24), 4
#: What half precision alone can do to a loss and to a gradient, when the shape of their batch changes.
_LOSS_ROUNDING, _GRADIENT_ROUNDING = 0.01, 0.03
_DEPENDS = "the loss depends on the size of its batch"
_UNKNOWN = "batchfit could not see whether the loss depends on the size of its batch"
_TOO_NOISY = StepFacts(f"{_UNKNOWN} (the step is too noisy)")


class _Measure(NamedTuple):
    """A loss or a gradient: a row for each pass on the rows as they are, and for each on the rows given twice."""

    once: Any
    twice: Any
    rounding: float

    def _slack(self, ratio: float) -> float:
        sides = (ratio * self.once, self.twice)
        variance = sum(side.var(0, ddof=1).sum() / len(side) for side in sides if len(side) > 1)
        return self.rounding * ratio * np.linalg.norm(self.once.mean(0)) + _STANDARD_ERRORS * variance**0.5

    def may_have(self, ratio: float) -> bool:
        return bool(np.linalg.norm(self.twice.mean(0) - ratio * self.once.mean(0)) <= self._slack(ratio))

    @property
    def grows(self) -> bool:
        return bool(np.linalg.norm(self.twice.mean(0)) > np.linalg.norm(self.once.mean(0)) + self._slack(1))


def _measures(once: Sequence[StepSeen], twice: Sequence[StepSeen]) -> tuple[list[_Measure], list[_Measure]]:
    """The losses and the gradients. Raises `ValueError` if the passes do not have the same ones."""
    losses = [[np.reshape(seen.losses, (-1, 1)) for seen in side] for side in (once, twice)]
    gradients = [[[gradient for _, gradient in seen.updates] for seen in side] for side in (once, twice)]

    def of(sides: list[list[Any]], rounding: float) -> list[_Measure]:
        by_place = zip(*sides[0], *sides[1], strict=True)
        return [_Measure(passes[: len(once)], passes[len(once) :], rounding) for passes in map(np.stack, by_place)]

    return of(losses, _LOSS_ROUNDING), of(gradients, _GRADIENT_ROUNDING)


def _of_the_loss(once: Sequence[StepSeen], twice: Sequence[StepSeen]) -> StepFacts:
    try:
        losses, gradients = _measures(once, twice)
    except ValueError:
        return StepFacts(f"{_UNKNOWN} (other weights get a gradient at each step)")
    measures = [*losses, *gradients]
    if not all(np.isfinite(joined(measure[:2])).all() for measure in measures):
        return StepFacts(f"{_UNKNOWN} (its gradient is not finite)")
    if all(measure.may_have(1) for measure in measures):
        return _TOO_NOISY if all(measure.may_have(2) for measure in measures) else StepFacts()
    if all(measure.may_have(2) for measure in measures):
        return StepFacts("the loss is a sum over the rows", Gradient.SUM)
    return StepFacts(_DEPENDS, Gradient.GROWS if any(measure.grows for measure in gradients) else Gradient.MEAN)


def _of_the_updates(passes: Sequence[StepSeen], scaled: Sequence[Any]) -> StepFacts | None:
    stepped = [[id(optimizer) for optimizer, _ in seen.updates] for seen in passes]
    for optimizer, _ in (update for seen in passes for update in seen.updates):
        if not any(optimizer is known for known in scaled):
            return StepFacts(f"the step uses an optimizer ({type(optimizer).__name__}) that batchfit cannot scale")
    if not stepped[0] or any(own != stepped[0] or len(set(own)) < len(own) for own in stepped):
        return StepFacts("the step does not make one update for each batch", updates_each_batch=False)
    if id(scaled[0]) not in stepped[0]:
        return StepFacts(f"the step does not use the first optimizer ({type(scaled[0]).__name__}) at each batch")
    if any(seen.assigns_rate for seen in passes):
        return StepFacts("your code assigns the learning rate, which would undo its scaling")
    return None


def _observed(observe: Observer, rows: int, scaled: Sequence[Any]) -> StepFacts:
    once, twice = [observe(rows, 0)], [observe(2 * rows, TWICE)]
    once.append(observe(rows, 0))
    of_updates = _of_the_updates([*once, *twice], scaled)
    if of_updates and not of_updates.updates_each_batch:
        return of_updates
    first, again = (joined([seen.losses, *(gradient for _, gradient in seen.updates)]) for seen in once)
    is_noisy = first.shape != again.shape or np.linalg.norm(first - again) > _LOSS_ROUNDING**2 * np.linalg.norm(first)
    for passes in _NOISY_PASSES if is_noisy else [1]:
        once += [observe(rows, 0) for _ in range(passes - len(once))]
        twice += [observe(2 * rows, TWICE) for _ in range(passes - len(twice))]
        if (facts := _of_the_loss(once, twice)) is not _TOO_NOISY:
            break
    of_updates = _of_the_updates([*once, *twice], scaled)
    return dataclasses.replace(of_updates, gradient=facts.gradient) if of_updates else facts


def _tried(runner: Runner, rows: int) -> StepFacts:
    workload, callers_error = runner.workload, sys.exception()
    runner.roll_back()
    try:
        with runner.device.trial(survey=True):
            return _observed(workload.step_seen, rows, workload.scaled_optimizers())
    except Exception as error:
        if poisons_the_device(error):
            raise
        drop_tracebacks(error, ignoring=callers_error)
        if rows == 1 or not is_oom(error):
            return StepFacts(f"{_UNKNOWN} ({type(error).__name__}: {in_one_line(error):.100})")
    return _tried(runner, rows // 2)


def step_facts(runner: Runner, fitting_size: int) -> StepFacts:
    """Every rank gets the same answer. `fitting_size` has run."""
    workload, turn = runner.workload, runner.workload.turn
    facts = _tried(runner, min(_MOST_ROWS, max(1, fitting_size // 2)))
    runner.roll_back()
    workload.turn = turn
    return next((found for found in workload.ranks.gather(facts) if found.obstacle), facts)
