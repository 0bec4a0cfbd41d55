"""Gives the trials the memory that accumulation takes, as soon as it is plain that the run will accumulate."""

from batchfit._core.options import Options
from batchfit._plan.space import Space
from batchfit._search.bracket import UNCERTAIN_EDGE, Found, search, surveying
from batchfit._trial.forecast import Forecast
from batchfit._trial.reading import MeasuredTrial
from batchfit._trial.runner import Runner

#: A forecast from small sizes alone has to be short of the effective batch by this factor.
_EARLY_DOUBT = 2


class _WillAccumulateError(Exception):
    """Ends a search whose answer would have to be found again."""


def search_with_room(runner: Runner, space: Space, options: Options) -> Found | None:
    workload, run = runner.workload, surveying(runner.train, options)
    # Unpadded rows are sized for a batch of the heaviest, so the user's own size may fit whatever the forecast says.
    can_tell = options.mode == "auto" and not workload.run.data.trial_rows.unpadded
    if workload.accumulates or not (workload.can_accumulate and space.divides and can_tell):
        return search(run, space, options)

    def passed() -> list[int]:
        return sorted({trial.batch_size for trial in runner.training if trial.fits})

    def watched(size: int, steps: int, *, confirming: bool) -> MeasuredTrial:
        doubt = UNCERTAIN_EDGE if confirming else _EARLY_DOUBT
        if len(passed()) > 1 and doubt * Forecast(runner.training, passed()[-1]).brim < (space.divides or 0):
            raise _WillAccumulateError
        return run(size, steps, confirming=confirming)

    try:
        return search(watched, space, options)
    except _WillAccumulateError:
        known_sizes = passed()  # their kernels and compiled programs are there already
    workload.accumulates = True
    runner.roll_back()
    runner.set_trials_aside()
    return search(surveying(runner.train, options), space, options, known_sizes)
