"""Gives the trials the memory that accumulation takes, as soon as it is plain that the run will accumulate."""

from batchfit._core.options import Options
from batchfit._plan.space import Space
from batchfit._search.bracket import UNCERTAIN_EDGE, Found, search, surveying
from batchfit._trial.forecast import Forecast
from batchfit._trial.reading import MeasuredTrial
from batchfit._trial.runner import Runner


class _WillAccumulateError(Exception):
    """Ends a search whose answer would have to be found again."""


def search_with_room(runner: Runner, space: Space, options: Options) -> Found | None:
    workload, run = runner.workload, surveying(runner.train, options)
    if workload.accumulates or not (workload.can_accumulate and space.divides and options.mode == "auto"):
        return search(run, space, options)

    def watched(size: int, steps: int, *, confirming: bool) -> MeasuredTrial:
        trial = run(size, steps, confirming=confirming)
        if trial.fits and UNCERTAIN_EDGE * Forecast(runner.training, size).limit < (space.divides or 0):
            raise _WillAccumulateError
        return trial

    try:
        return search(watched, space, options)
    except _WillAccumulateError:
        # Their kernels and compiled programs are there already.
        small_sizes = sorted({trial.batch_size for trial in runner.training if trial.fits})[:2]
    workload.accumulates = True
    runner.roll_back()
    runner.set_trials_aside()
    return search(surveying(runner.train, options), space, options, small_sizes)
