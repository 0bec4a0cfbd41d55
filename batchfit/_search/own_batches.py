"""Decides when a run keeps the user's own batches, whatever memory would allow."""

from batchfit._core.errors import BatchFitError
from batchfit._core.options import Options
from batchfit._core.text import in_one_line
from batchfit._data.data import Harm, Mismatch
from batchfit._data.rows import LIKELY_TURNS
from batchfit._search.bracket import runs
from batchfit._trial.forecast import Forecast
from batchfit._trial.oom import Verdict, classify, poisons_the_device
from batchfit._trial.runner import Runner


def own_size_runs(runner: Runner, options: Options) -> bool:
    """On the batches that the user's run would draw."""
    run = runner.workload.run
    assert run.batch_size
    if run.data.trial_rows.unpadded:
        runner.turns = LIKELY_TURNS
    return runs(runner.train, runner.training, run.batch_size, options)


def is_safe_to_try(runner: Runner, size: int) -> bool:
    """Past the host's memory there is no error to catch."""
    passed = [trial.batch_size for trial in runner.training if trial.fits]
    return not passed or size <= max(*passed, Forecast(runner.training, max(passed)).safe)


def mismatch_at(runner: Runner, size: int) -> Mismatch | None:
    """What would not be the user's run at `size`, in the data or in the step."""
    run = runner.workload.run
    if run.data.fixed:
        return Mismatch(run.data.fixed, Harm.FAILURE)
    if run.batch_size in (None, size):
        return None
    return run.data.check(size * run.devices, False) or _constant_in_the_step(runner)


def _constant_in_the_step(runner: Runner) -> Mismatch | None:
    run = runner.workload.run
    passed = {trial.batch_size for trial in runner.training if trial.fits}
    sizes = sorted(passed, key=lambda size: (size == run.batch_size, size))  # the own size tells least
    if len(sizes) < 2 or not runner.workload.trains or len(seen := runner.workload.layer_inputs(sizes)) < 2:
        return None
    unchanged = {(layer, shape) for layer, shape in seen[0] & seen[1] if shape and None not in shape}
    if any(shape[0] == run.batch_size and len(shape) > 1 for _, shape in unchanged):
        return Mismatch(f"the step gives a layer {run.batch_size:,} rows whatever the batch has")
    if run.data.is_regrouped and unchanged and unchanged == seen[0] == seen[1]:
        return Mismatch("the step does not use the first axis of a batch as its rows")
    return None


def reason_from(error: Exception, runner: Runner, options: Options) -> str | None:
    """If a trial raised `error` for its size, and the user's own size does not raise it."""
    run, tried = runner.workload.run, runner.last_size
    if not may_be_for_the_size(error, tried, run.batch_size):
        return None
    # A call is asked for advice, and its user is there to read the error. A fit has to go on.
    if (run.length is None and runner.training) or not is_safe_to_try(runner, run.batch_size or 0):
        return None
    runner.roll_back()
    try:
        runner.look_at(tried, 0)
    except Exception:
        runner.roll_back()
    else:
        return None  # it was not the size
    try:
        own_size_runs(runner, options)
    except Exception:
        return None
    return failure_in_words(error, tried)


def may_be_for_the_size(error: Exception, tried: int, own: int | None) -> bool:
    is_the_steps = not isinstance(error, BatchFitError) and classify(error) is Verdict.UNRELATED
    return is_the_steps and not poisons_the_device(error) and own not in (None, tried)


def failure_in_words(error: Exception, tried: int) -> str:
    said = in_one_line(error)
    return f"the step fails at batch size {tried:,} ({type(error).__name__}{': ' if said else ''}{said[:160]})"
