"""Chooses each size to try. Pure arithmetic on the trials so far.

A bracket [largest that fits, smallest that fails] narrows until it is within the tolerance. Bisection is
the guarantee; in `auto` mode a forecast from measured memory picks better sizes while it keeps being right, and
takes the shortcuts that spare the trials at the boundary.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from batchfit._core.errors import InputError
from batchfit._core.options import Options
from batchfit._core.result import LimitedBy
from batchfit._core.trial import Outcome
from batchfit._data.batches import LARGEST_BATCH
from batchfit._plan.space import Space
from batchfit._search import shortcuts
from batchfit._trial.forecast import SURVEY_SIZES, Forecast
from batchfit._trial.reading import MeasuredTrial

#: A search may stop this far short of the boundary, so a size within it may yet fit. Tuned on a CPU.
UNCERTAIN_EDGE = 1.15
#: How fast the size grows while memory does not. Tuned on a CPU.
_BLIND_GROWTH = 8
#: A forecast is checked at a quarter of its limit, unless a trial has already come this near. Tuned on a CPU.
_NEAR_ENOUGH = 12
#: How far a trial may go past what is sure to fit; less far where an overshoot would end in an error. Tuned on a CPU.
_LEAP, _CAUTIOUS_LEAP = 2, 1.3
#: Trials that the forecast may choose after one has failed. Bisection does the rest. Tuned on a CPU.
_SECOND_CHANCES = 3
#: After this many foreseen answers that their trials show to be off target, the boundary is searched for.
_FORESEEN_ANSWERS = 2


@dataclass(frozen=True)
class Move:
    size: int
    #: Set when this size is the answer, provided that it runs.
    limited_by: LimitedBy | None = None
    #: Set when the answer comes from the forecast: the boundary that it predicts.
    foreseen_limit: int = 0
    #: It goes past what the forecast can vouch for, so a failure says little of where the boundary is.
    is_a_leap: bool = False


@dataclass(frozen=True)
class Found:
    size: int
    limited_by: LimitedBy
    #: The largest size that ran, and the largest that is thought to fit. No size need have run near the second.
    max_fit: int
    limit: int
    notes: tuple[str, ...] = ()
    #: The rank that found it, if this one could have taken more.
    by_rank: int | None = None


class TrySize(Protocol):
    def __call__(self, size: int, steps: int, *, confirming: bool) -> MeasuredTrial:
        """A `confirming` trial may be the last one, so it starts as the real run will."""


def search(
    run: TrySize, space: Space, options: Options, opening: Sequence[int] = (), outlives_errors: bool = False
) -> Found | None:
    """Try sizes until there is an answer, those in `opening` first. None means that no allowed size fits."""
    trials = _open_with(opening, run)
    top, misses = space.at_most(space.maximum), 0
    # Bisecting down from a failed leap would meet more errors, so it counts only once the search comes near it again.
    failed_leap: MeasuredTrial | None = None
    while move := _next_move(trials, space, options, may_leap=not failed_leap, may_foresee=misses < _FORESEEN_ANSWERS):
        if failed_leap and failed_leap.batch_size <= max(move.size, move.foreseen_limit):
            trials.append(failed_leap)
            failed_leap = None
            continue
        confirming = move.limited_by is not None or move.size == top
        steps = options.steps_per_trial if confirming else 1
        if not any(trial.confirms(move.size, steps) for trial in trials):
            trials.append(run(move.size, steps, confirming=confirming))
            if not trials[-1].fits:
                failed_leap = trials.pop() if move.is_a_leap else failed_leap
                continue
        max_fit, _ = _bracket(trials)
        if move.foreseen_limit:
            forecast = Forecast(trials, max_fit)
            if not shortcuts.is_off_target(move.size, forecast, space, options, outlives_errors):
                return Found(move.size, "memory", max_fit, forecast.limit)
            misses += 1
        elif move.limited_by and not _lacks_room(move.size, trials, space, options):
            return Found(move.size, move.limited_by, max_fit, max_fit)
    return None


def _lacks_room(size: int, trials: Sequence[MeasuredTrial], space: Space, options: Options) -> bool:
    """The answer's own trial is the first to run as a loop, so it may show that the allocator needs more room."""
    forecast = Forecast(trials, _bracket(trials)[0])
    answer = _answer(trials, forecast, space, options)
    return size > forecast.roomy * (1 + options.tolerance) and answer is not None and answer.size < size


def _open_with(sizes: Sequence[int], run: TrySize) -> list[MeasuredTrial]:
    """Tries these sizes in order, as long as they stay far from the limit."""
    trials: list[MeasuredTrial] = []
    for size in sizes:
        if trials and not (trials[-1].fits and 2 * size <= Forecast(trials, trials[-1].batch_size).limit):
            break
        trials.append(run(size, 1, confirming=False))
    return trials


def surveying(run: Callable[..., MeasuredTrial], options: Options) -> TrySize:
    """Marks the first few trials of a search as a survey, unless one of them may be the answer."""
    passed: list[int] = []

    def try_size(size: int, steps: int, *, confirming: bool) -> MeasuredTrial:
        is_early = options.mode == "auto" and len(passed) < SURVEY_SIZES
        trial = run(size, steps, survey=is_early and not confirming, confirming=confirming)
        if trial.fits or not confirming:  # a failed leap takes no survey's place
            passed.append(size)
        return trial

    return try_size


def runs(run: TrySize, log: Sequence[MeasuredTrial], size: int, options: Options) -> bool:
    steps = options.steps_per_trial
    return any(trial.confirms(size, steps) for trial in log) or run(size, steps, confirming=True).fits


def _bracket(trials: Sequence[MeasuredTrial]) -> tuple[int, int]:
    """A failure outranks a pass at a larger size: on a noisy device the pass was luck."""
    high = min((trial.batch_size for trial in trials if not trial.fits), default=LARGEST_BATCH + 1)
    return max((trial.batch_size for trial in trials if trial.fits and trial.batch_size < high), default=0), high


def first_size(space: Space) -> int:
    """BatchNorm refuses a single row, so 1 is the last resort."""
    return min(space.at_most(space.maximum) or 0, (space.powers_only and space.at_least(2)) or max(2, space.minimum))


def _next_move(
    trials: Sequence[MeasuredTrial], space: Space, options: Options, may_leap: bool, may_foresee: bool
) -> Move | None:
    low, high = _bracket(trials)
    top = space.at_most(space.maximum) or 0
    if not low:
        return next((Move(size) for size in (first_size(space), 1) if space.minimum <= size < high), None)
    if low >= top and space.capped_by is None:
        raise InputError(
            f"The step still ran at batch size {low:,}, so its memory does not follow the size that it is "
            "given. Build the batch from that argument. If it slices a data set, pass max_batch_size=len(data)."
        )
    forecast = Forecast(trials, low)
    cap = min(top, high - 1, forecast.safe)
    if options.tolerance and _room_binds(forecast, options):  # then the boundary need not be found
        cap = min(cap, forecast.roomy if forecast.roomy > low * (1 + options.tolerance) else low)
    is_steered = options.mode == "auto" and high > LARGEST_BATCH
    if is_steered and may_leap and (size := shortcuts.towards_the_expected(low, forecast, space)) and size <= cap:
        return Move(size, is_a_leap=size == top)
    size = _next_probe(trials, forecast, cap, options)
    if is_steered and may_foresee and size and (move := _instead_of(size, low, forecast, space, options)):
        return move
    return Move(size) if size else _answer(trials, forecast, space, options)


def _instead_of(probe: int, low: int, forecast: Forecast, space: Space, options: Options) -> Move | None:
    """A probe as large as the answer costs as much, so the answer is tried in its place."""
    wanted = shortcuts.with_margin(forecast, options)
    if not shortcuts.may_be_foreseen(forecast, options) or probe < int(wanted):
        return None
    size = space.at_most(max(wanted, 2))
    if size is None or size == space.at_most(space.maximum) or probe == space.user_size:
        return None
    if shortcuts.is_supported(low, forecast, options):
        return Move(size, "memory", foreseen_limit=forecast.limit)
    return Move(min(probe, max(low + 1, forecast.limit // 2)))


def _room_binds(forecast: Forecast, options: Options) -> bool:
    """Whether the allocator needs more room than the margin would leave it."""
    return options.margin > 0 and forecast.roomy < forecast.limit * (1 - options.margin)


def _next_probe(trials: Sequence[MeasuredTrial], forecast: Forecast, cap: int, options: Options) -> int | None:
    """The next size to learn from, no larger than `cap`; None when the boundary is known."""
    low, high = _bracket(trials)
    if options.mode == "power":
        return 2 * low if 2 * low <= cap else None
    steered = options.mode == "auto" and forecast.evidence > 0
    predicted, blur = (forecast.limit, forecast.blur) if steered and options.tolerance else (forecast.safe, 0)
    # A forecast already keeps clear of the blurred edge, so it is held to half of the blur.
    failed_nearby = high <= low * (1 + max(options.tolerance, blur))
    if low >= cap or failed_nearby or predicted <= low * (1 + max(options.tolerance, blur / 2)):
        return None
    if high > LARGEST_BATCH:
        size = _grow(trials, forecast, cap, options.tolerance) if steered else 2 * low
    else:
        size = math.isqrt(low * high) if high > 4 * low else (low + high) // 2
        size = (steered and _narrow(trials, forecast, options.tolerance)) or size
    return min(max(size, low + 1), cap)


def _grow(trials: Sequence[MeasuredTrial], forecast: Forecast, cap: int, tolerance: float) -> int:
    low, _ = _bracket(trials)
    room_for_a_parabola = math.sqrt(max(1.0, forecast.headroom))
    if cap <= min(low * room_for_a_parabola, forecast.limit):
        return cap
    target = shortcuts.just_under(forecast.limit, tolerance)
    if forecast.evidence < SURVEY_SIZES:
        if forecast.evidence == 1:
            target = int(low * forecast.headroom)
        # Peaks by op are exact at any size. Whole peaks show no slope until the rows outweigh fixed temporaries.
        return min(target, int(low * max(room_for_a_parabola / (8 if forecast.has_peaks_by_op else 4), 2)))
    if forecast.limit == LARGEST_BATCH:
        target = _BLIND_GROWTH * low
    elif target > _NEAR_ENOUGH * low:
        target //= 4
    if target > (_CAUTIOUS_LEAP if forecast.blur else _LEAP) * forecast.reach:
        target = min(target, max(int(forecast.reach), 2 * low))
    if target > _LEAP * low:
        target = min(target, max(forecast.longest_leap, _LEAP * low))
    # A forecast that keeps promising a little more gets longer strides, or it could creep for ever.
    creeping = len({trial.batch_size for trial in trials if low / 1.25 < trial.batch_size < low})
    return max(target, low + int(max(1, low * tolerance) * 2**creeping) if creeping else 0)


def _narrow(trials: Sequence[MeasuredTrial], forecast: Forecast, tolerance: float) -> int | None:
    """A better guess than the middle of the bracket, if there is one."""
    low, high = _bracket(trials)
    since_failure = len(trials) - next(index for index, trial in enumerate(trials) if not trial.fits)
    if since_failure > _SECOND_CHANCES or forecast.evidence < 2:
        return None
    if forecast.limit < high:
        return shortcuts.just_under(forecast.limit, tolerance)
    # Failing just short of the forecast is fragmentation, and the boundary is near.
    retreat = math.ceil(high / (1 + max(0.04, forecast.blur) * 2 ** (since_failure - 1)))
    return retreat if high >= 0.75 * forecast.limit and 2 * retreat > low + high else None


def _answer(trials: Sequence[MeasuredTrial], forecast: Forecast, space: Space, options: Options) -> Move | None:
    low, high = _bracket(trials)
    at_top = low == space.at_most(space.maximum)
    if at_top and low == space.user_size:  # it needs no margin, being no riskier than without batchfit
        return Move(low, space.capped_by)
    limited_by: LimitedBy = "memory"
    if at_top or space.powers_only or (_room_binds(forecast, options) and high > LARGEST_BATCH):
        # The boundary was not located, so only the forecast can tell whether the margin is there.
        wanted = min(low, forecast.limit * (1 - options.margin))
    else:
        wanted = low * (1 - options.margin)
    if any(trial.batch_size == high and trial.outcome == Outcome.KERNEL_LIMIT for trial in trials):
        limited_by, wanted = "kernel_limit", min(low, forecast.limit * (1 - options.margin))
    if options.margin:
        wanted = min(wanted, forecast.roomy)
    size = space.at_most(max(wanted, min(low, 2))) or space.at_least(1)
    if size is None or size >= high or size > max(low, forecast.safe):
        return None
    return Move(size, space.capped_by if at_top and size == low and space.capped_by else limited_by)
