"""Finds out whether a step is one for which a larger batch with a scaled rate is the same recipe.

The rules for the rate assume a loss that is a mean over rows, and one update for each batch, by the optimizers whose
rate is scaled. So the step runs on some rows and on the same rows given twice, and its updates are compared.
"""

import dataclasses
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from batchfit._core.options import Options
from batchfit._core.text import in_one_line
from batchfit._data.rows import TWICE
from batchfit._plan.history import Request
from batchfit._plan.rates import rule_for
from batchfit._plan.run import ASSIGNS_RATE, Gradient, StepFacts
from batchfit._plan.space import Space, training_space
from batchfit._search.bracket import Found, runs, search
from batchfit._trial.observation import Observer, StepSeen, joined
from batchfit._trial.oom import drop_tracebacks, is_oom, poisons_the_device
from batchfit._trial.runner import Runner

_MOST_ROWS = 16
#: A step that draws random numbers runs this often on each batch, and then more often if it cannot be told yet.
#: Its means may differ by so many standard errors.
_NOISY_PASSES, _STANDARD_ERRORS = (6, 24, 72), 4
#: What half precision alone can do to a loss and to a gradient, when the shape of their batch changes.
_LOSS_ROUNDING, _GRADIENT_ROUNDING = 0.01, 0.03
_DEPENDS = "the loss depends on the size of its batch"
NOT_SHRUNK = f'{_DEPENDS} (objective="memory" accepts a smaller one)'
_UNKNOWN = "batchfit could not see whether the loss depends on the size of its batch"
_TOO_NOISY = StepFacts(f"{_UNKNOWN} (the step is too noisy)")


class _Measure(NamedTuple):
    """A loss or a gradient: a row for each pass on the rows as they are, and for each on the rows given twice."""

    once: Any
    twice: Any
    rounding: float

    def may_have(self, ratio: float) -> bool:
        slack = self.rounding * ratio * np.linalg.norm(self.once.mean(0)) + _noise_between(
            ratio * self.once, self.twice
        )
        return bool(np.linalg.norm(self.twice.mean(0) - ratio * self.once.mean(0)) <= slack)

    def _growth_in_length(self) -> tuple[float, float]:
        """Bounds on the growth, as logarithms, since the lengths of noisy gradients have long tails."""
        once, twice = (np.log(np.linalg.norm(side, axis=1, keepdims=True)) for side in (self.once, self.twice))
        growth, slack = twice.mean() - once.mean(), self.rounding + _noise_between(once, twice)
        return growth - slack, growth + slack

    @property
    def grows(self) -> bool:
        return self._growth_in_length()[0] > 0

    @property
    def is_no_sum(self) -> bool:
        """Whether the gradient grows too little for a sum. Even a sum of noise grows by the root of two."""
        return self._growth_in_length()[1] < math.log(2) / 2


def _noise_between(*sides: Any) -> float:
    """How far their means may differ by chance."""
    return _STANDARD_ERRORS * math.sqrt(sum(side.var(0, ddof=1).sum() / len(side) for side in sides if len(side) > 1))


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
    has_zeros = not all(side.any(1).all() for gradient in gradients for side in (gradient.once, gradient.twice))
    if has_zeros or not all(np.isfinite(joined(measure[:2])).all() for measure in measures):
        return StepFacts(f"{_UNKNOWN} (its gradient is zero, or not finite)")
    # Clipping can hide a sum from the gradient, and the logs can hide it from the loss.
    losses_double = losses and all(loss.may_have(2) and not loss.may_have(1) for loss in losses)
    gradients_double = all(gradient.grows and gradient.may_have(2) for gradient in gradients)
    has_other_loss = not all(loss.may_have(1) or loss.may_have(2) for loss in losses)
    if (losses_double and not once[0].are_logged) or (gradients_double and not has_other_loss):
        return StepFacts("the loss is a sum over the rows", Gradient.SUM)
    if any(gradient.grows for gradient in gradients):
        return StepFacts(_DEPENDS, Gradient.GROWS, loss_needs_its_batch=True)
    losses_tell = len(losses) >= len(gradients) and not (once[0].are_logged or any(loss.may_have(2) for loss in losses))
    if not (losses_tell or all(gradient.is_no_sum for gradient in gradients)):
        return _TOO_NOISY
    is_mean = all(measure.may_have(1) for measure in measures)
    return StepFacts() if is_mean else StepFacts(_DEPENDS, loss_needs_its_batch=True)


def _of_the_updates(passes: Sequence[StepSeen], scaled: Sequence[Any]) -> StepFacts | None:
    stepped = [[id(optimizer) for optimizer, _ in seen.updates] for seen in passes]
    for optimizer, _ in (update for seen in passes for update in seen.updates):
        if not any(optimizer is known for known in scaled):
            return StepFacts(f"the step uses an optimizer ({type(optimizer).__name__}) that batchfit cannot scale")
    if not stepped[0] or any(updated != stepped[0] or len(set(updated)) < len(updated) for updated in stepped):
        return StepFacts("the step does not make one update for each batch", updates_each_batch=False)
    if id(scaled[0]) not in stepped[0]:
        return StepFacts(f"the step does not use the first optimizer ({type(scaled[0]).__name__}) at each batch")
    if any(seen.assigns_rate for seen in passes):
        return ASSIGNS_RATE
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
    return (
        dataclasses.replace(facts, obstacle=of_updates.obstacle, updates_each_batch=of_updates.updates_each_batch)
        if of_updates
        else facts
    )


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


def _step_facts(runner: Runner, fitting_size: int) -> StepFacts:
    """Every rank gets the same answer. `fitting_size` has run."""
    workload = runner.workload
    facts = _tried(runner, min(_MOST_ROWS, max(1, fitting_size // 2)))
    runner.roll_back()
    return next((found for found in workload.ranks.gather(facts) if found.obstacle), facts)


def changes_the_recipe(runner: Runner, space: Space, found: Found | None, request: Request) -> bool:
    """Whether the size found changes the recipe in a way for which the step has to be looked at."""
    workload, run, options = runner.workload, runner.workload.run, request.options
    if not (found and run.optimizer and workload.scaled_optimizers()) or request.history.restores_rate:
        return False
    if not (workload.has_executor or options.guards_quality or rule_for(run.optimizer) == "linear"):
        return False  # a call's answer would be the same
    if space.user_size and found.size > space.user_size and options.guards_quality:
        return True
    return request.base_for(sizes := space.sizes_at(found.size, run), run) not in (None, sizes.effective_batch_size)


def shrinks_into_another_loss(runner: Runner, found: Found | None, options: Options) -> bool:
    """Whether an unasked smaller size would change the loss, where the executor could make the user's size fit."""
    run = runner.workload.run
    is_shrunk = found is not None and found.limited_by == "memory" and found.size < (run.batch_size or 0)
    return is_shrunk and run.step.loss_needs_its_batch and options.guards_quality and runner.workload.has_executor


def as_far_as_the_step_allows(runner: Runner, found: Found | None, options: Options) -> Found | None:
    workload = runner.workload
    facts = _step_facts(runner, found.size if found else 1)
    facts = dataclasses.replace(facts, obstacle=workload.run.step.obstacle or facts.obstacle)
    workload.run = dataclasses.replace(workload.run, step=facts)
    space = training_space(options, workload.run)
    if found is None or found.size <= space.maximum or workload.run.data.fixed:
        return found
    size = space.at_most(space.maximum)
    if size and runs(runner.train, runner.training, size, options):
        return dataclasses.replace(found, size=size, limited_by="quality")
    return search(runner.train, space, options)
