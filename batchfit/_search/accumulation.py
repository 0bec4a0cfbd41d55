"""Gives the trials the memory that accumulation takes, as soon as it is plain that the run will accumulate."""

from batchfit._core.options import Options
from batchfit._plan.space import Space
from batchfit._search.bracket import UNCERTAIN_EDGE, TrySize, surveying
from batchfit._trial.forecast import Forecast
from batchfit._trial.reading import MeasuredTrial
from batchfit._trial.runner import Runner

#: A forecast from small sizes alone has to be short of the effective batch by this factor.
_EARLY_DOUBT = 2


class WillAccumulateError(Exception):
    """Ends a search whose answer would have to be found again."""


def sizes_passed(runner: Runner) -> list[int]:
    return sorted({trial.batch_size for trial in runner.training if trial.fits})


def watched_trials(runner: Runner, space: Space, options: Options) -> TrySize:
    """They raise `WillAccumulateError`."""
    workload, run = runner.workload, surveying(runner.train, options)
    # Unpadded rows are sized for a batch of the heaviest, so the user's own size may fit whatever the forecast says.
    can_tell = options.mode == "auto" and not workload.run.data.trial_rows.unpadded
    if workload.accumulates or not (workload.can_accumulate and space.divides and can_tell):
        return run

    def watched(size: int, steps: int, *, confirming: bool) -> MeasuredTrial:
        doubt, passed = UNCERTAIN_EDGE if confirming else _EARLY_DOUBT, sizes_passed(runner)
        if len(passed) > 1 and doubt * Forecast(runner.training, passed[-1]).brim < (space.divides or 0):
            raise WillAccumulateError
        return run(size, steps, confirming=confirming)

    return watched


def lacks_room(runner: Runner, adds_up: bool) -> bool:
    """Whether some rank will add gradients up, and some rank's trials have not allowed for that."""
    gathered = runner.workload.ranks.gather((adds_up, runner.workload.accumulates))
    needs_it, have_it = zip(*gathered, strict=True)
    return runner.workload.can_accumulate and any(needs_it) and not all(have_it)


def make_room(runner: Runner) -> None:
    runner.workload.accumulates = True
    runner.roll_back()
    runner.set_trials_aside()
