"""Decides when a run keeps the user's own batches, whatever memory would allow."""

from batchfit._core.errors import BatchFitError
from batchfit._core.options import Options
from batchfit._core.text import in_one_line
from batchfit._data.data import Harm, Mismatch
from batchfit._data.rows import LIKELY_DRAWS
from batchfit._search.bracket import runs
from batchfit._trial.forecast import Forecast
from batchfit._trial.oom import Verdict, classify, poisons_the_device
from batchfit._trial.runner import Runner
from batchfit._trial.workload import LayerInputs


def user_size_runs(runner: Runner, options: Options) -> bool:
    """Whether the user's size runs on the batches that their run would draw."""
    run = runner.workload.run
    assert run.batch_size
    if run.data.trial_rows.unpadded:
        runner.draws = LIKELY_DRAWS
    return runs(runner.train, runner.training, run.batch_size, options)


def is_safe_to_try(runner: Runner, size: int) -> bool:
    """Past the host's memory there is no error to catch."""
    passed = [trial.batch_size for trial in runner.training if trial.fits]
    return not passed or size <= max(*passed, Forecast(runner.training, max(passed)).safe)


def mismatch_at(runner: Runner, size: int, is_exact: bool = False) -> Mismatch | None:
    """What would not be the user's run at `size`, in the data or in the step."""
    run = runner.workload.run
    if run.data.fixed:
        return Mismatch(run.data.fixed, Harm.FAILURE, run.forbids_parts)
    if run.batch_size in (None, size):
        return None
    mismatch = run.data.check(size * run.devices, False) or (is_exact and run.data.check(size * run.devices, True))
    return mismatch or _constant_in_the_step(runner)


def _constant_in_the_step(runner: Runner) -> Mismatch | None:
    run = runner.workload.run
    passed = {trial.batch_size for trial in runner.training if trial.fits}
    sizes = sorted(passed, key=lambda size: (size == run.batch_size, size))  # the own size tells least
    if (
        len(sizes) < 2
        or not runner.workload.trains
        or len(seen := runner.workload.layer_inputs(sizes, runner.draw)) < 2
    ):
        return None
    if seen[0] and seen[0] == seen[1] and all(None not in shape for _, shape in seen[0]):
        return Mismatch("the step does not use the first axis of a batch as its rows", forbids_parts=True)
    user_size = run.batch_size or 0
    if _mixes_in_a_constant(seen[0], seen[1], user_size) or _joins_a_constant(seen[0], user_size, sizes):
        return Mismatch(f"the step gives a layer {user_size:,} rows whatever the batch has", forbids_parts=True)
    return None


def _mixes_in_a_constant(one: LayerInputs, other: LayerInputs, user_size: int) -> bool:
    """Whether a layer gets `user_size` rows at both sizes, beside rows of the batch, as a GAN's critic does.

    Learned queries or positions may happen to be as many, but those have layers of their own.
    """
    constant = {
        (layer, shape) for layer, shape in one.keys() & other.keys() if len(shape) > 1 and shape[0] == user_size
    }
    sees_the_batch = {(layer, shape[1:]) for layer, shape in one.keys() ^ other.keys()}
    return any((layer, shape[1:]) in sees_the_batch for layer, shape in constant)


def _joins_a_constant(seen: LayerInputs, user_size: int, sizes: list[int]) -> bool:
    """Whether a layer gets the batch joined to `user_size` more rows, as a critic gets real and fake ones."""
    rows = {shape[0] for _, shape in seen if len(shape) > 1}
    return user_size in rows and any(user_size + size in rows for size in sizes if size != user_size)


def reason_from(error: Exception, runner: Runner, options: Options) -> str | None:
    """The reason to keep the user's size, if a trial raised `error` for another and theirs does not raise it."""
    run, tried = runner.workload.run, runner.last_size
    earlier = [trial.batch_size for trial in runner.training if trial.fits]
    if not may_be_for_the_size(error, tried, run.batch_size):
        return None
    # A call is asked for advice, and its user is there to read the error. A fit has to go on.
    if (run.length is None and runner.training) or not is_safe_to_try(runner, run.batch_size or 0):
        return None
    # A step that carries a state to the next fails only after a batch of another size.
    if not any(_fail_in_sequence(runner, sizes) for sizes in ([tried], [*earlier[-1:], tried])):
        return None  # it was not the size
    try:
        user_size_runs(runner, options)
    except Exception:
        return None
    return failure_in_words(error, tried)


def _fail_in_sequence(runner: Runner, sizes: list[int]) -> bool:
    runner.roll_back()
    try:
        for size in sizes:
            runner.look_at(size, 0)
    except Exception:
        runner.roll_back()
        return True
    return False


def may_be_for_the_size(error: Exception, tried: int, user_size: int | None) -> bool:
    is_the_steps = not isinstance(error, BatchFitError) and classify(error) is Verdict.UNRELATED
    return is_the_steps and not poisons_the_device(error) and user_size not in (None, tried)


def failure_in_words(error: Exception, tried: int) -> str:
    said = in_one_line(error)
    return f"the step fails at batch size {tried:,} ({type(error).__name__}{': ' if said else ''}{said[:160]})"
