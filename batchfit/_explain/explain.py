"""Gathers the evidence for a report from a few small trials."""

import dataclasses
import gc
import math
import re
from collections.abc import Callable, Sequence

from batchfit._core.errors import InputError
from batchfit._core.options import Options
from batchfit._core.progress import Progress
from batchfit._core.report import Finding, NothingFitsError, Report, TensorInfo
from batchfit._core.units import format_bytes, parse_bytes
from batchfit._data.batches import LARGEST_BATCH
from batchfit._data.data import Data
from batchfit._explain import findings, tensors
from batchfit._explain.kept import kept_by_validation
from batchfit._plan.rates import rule_for
from batchfit._plan.run import OptimizerFacts
from batchfit._plan.space import Space
from batchfit._trial import host_memory, meter
from batchfit._trial.device import Trace
from batchfit._trial.forecast import SURVEY_SIZES, Curve, Forecast, curve_of
from batchfit._trial.frames import place_of_error
from batchfit._trial.observation import Saving
from batchfit._trial.oom import Verdict, classify
from batchfit._trial.reading import DEVICE, MeasuredTrial
from batchfit._trial.runner import Runner, trials_on
from batchfit._trial.workload import Workload

#: Not among the survey's sizes, because a compiled step shows its tensors only when it is compiled.
_TRACED_SIZES = (3, 6)
_LARGEST_SMALL_SIZE = 32768
#: A kernel's scratch memory follows the first few hundred rows, and then stops growing. Tuned on a CPU.
_KERNEL_SCRATCH, _MANY_ROWS = 64 << 20, 512
_LEAK_STEPS = 4
_SMALLEST_LEAK = 1024
_LISTED_TENSORS = 20
_CURVE_SIZES = sorted({math.ceil(1.05**power) for power in range(int(math.log(LARGEST_BATCH, 1.05)))})


def report_on(
    workload: Workload, batch_size: int, options: Options, progress: Progress, is_recomputed: bool = False
) -> Report:
    """`is_recomputed` means that the run will recompute activations, which the trials here do not."""
    total = workload.device.total()
    limit = None if options.memory_limit is None else parse_bytes(options.memory_limit, total)
    if report := _hopeless(workload, batch_size, limit):
        return report
    # The limit may be that of a device which is not here, so trials are not held to it.
    with trials_on(workload, None, options, progress) as runner:
        try:
            _survey(runner.train, runner.training, workload.run.data)
        except Exception as error:
            if report := fixed_batch(runner, error, batch_size):
                return report
            if not workload.device.is_real and re.search(r"\bmeta\b", str(error), re.IGNORECASE):
                raise InputError(
                    f"The step needs what the meta device does not have: {error!s:.200} Leave out .item(), boolean "
                    "masks and tensors of other devices for the report, or put the model on a real device."
                ) from error
            raise
        if workload.run.validation and any(trial.fits for trial in runner.training):
            _survey(runner.validate, runner.validation, workload.run.validation)
        runner.limit = limit
        report = _with_validation(report_after(runner, batch_size, is_recomputed), runner.validation)
        if is_recomputed:
            report = _noted(report, "these figures are for the step as you wrote it, without recomputing")
        leak = _leak(runner, report) if workload.device.is_real and report.curve else None
        kept = kept_by_validation(runner, LARGEST_BATCH)
    return dataclasses.replace(
        report, findings=(*report.findings, *filter(None, (leak, kept.finding if kept else None)))
    )


def _survey(run: Callable[..., MeasuredTrial], log: Sequence[MeasuredTrial], data: Data) -> None:
    if data.fixed and data.batch_size:
        run(data.batch_size, 1, survey=True)
        return
    size = 2
    if not run(size, 1, survey=True).fits:
        run(1, 1, survey=True)
        return
    while size < _LARGEST_SMALL_SIZE and not _shows_the_slope(log):
        forecast = Forecast(log, size)
        size *= 2 if _rows_dominate(log) or (forecast.evidence and forecast.headroom < 16) else 4
        if size > forecast.limit or not run(size, 1, survey=True).fits:
            return


def _with_validation(report: Report, trials: Sequence[MeasuredTrial]) -> Report:
    if not trials:
        return report
    if (curve := curve_of(trials, DEVICE)) and len(curve.sizes) > 1:
        note = f"validation at this size peaks at about {format_bytes(peak := curve.peak(report.batch_size))}"
        if report.budget_bytes and peak > report.budget_bytes:
            note += f", which does not fit; about {curve.largest_within(report.budget_bytes):,} would"
    else:
        note = "fewer than two sizes of validation gave a reading, so its peak is not known"
    return _noted(report, note)


def _shows_the_slope(trials: Sequence[MeasuredTrial]) -> bool:
    """With peaks alone, it takes two sizes at which the rows outweigh the step's fixed temporaries."""
    if len(trials) < SURVEY_SIZES:
        return False
    last = trials[-1].readings.get(DEVICE)
    return last is None or bool(last.peak_by_op) or _rows_dominate(trials[:-1])


def _rows_dominate(trials: Sequence[MeasuredTrial]) -> bool:
    first, last = (trial.readings.get(DEVICE) for trial in (trials[0], trials[-1]))
    if first is None or last is None or last.peak_by_op:
        return False
    least = _KERNEL_SCRATCH if trials[-1].batch_size < _MANY_ROWS else 1 << 20
    return last.peak - first.peak > max(6 * (first.peak - first.resident), 16 * first.noise, least)


def _slots(optimizer: OptimizerFacts) -> int | None:
    """Copies of the weights that an optimizer keeps."""
    names = " ".join(optimizer.lineage).lower()
    if rule_for(optimizer) == "linear":
        return int(optimizer.has_momentum)
    if re.search("adam|adadelta|lamb", names):
        return 2
    return 1 + optimizer.has_momentum if re.search("rmsprop|adagrad|lion", names) else None


def _static_report(workload: Workload, batch_size: int, earlier_notes: Sequence[str], stepped: bool = False) -> Report:
    """What can be said without a step."""
    anatomy, optimizer, training = workload.anatomy(), workload.run.optimizer, workload.trains
    weights, notes = anatomy.weights, list(earlier_notes)
    if not weights:
        notes.append("no model was found in state=, so weights, gradients and optimizer state are not known")
        return Report(batch_size, None, None, None, notes=tuple(notes))
    gradients = sum(weight.nbytes for weight in weights if weight.trainable) if training else 0
    state = anatomy.optimizer_bytes if training else 0
    if training and not stepped and optimizer and (slots := _slots(optimizer)) is not None:
        state = slots * gradients
        notes.append(f"no step ran, so the optimizer's state is reckoned as {slots} times the gradients")
    elif state is None:
        notes.append("the optimizer's state could not be told apart from the rest")
    largest = _largest([TensorInfo(weight.where, weight.shape, weight.nbytes) for weight in weights])
    total = sum(weight.nbytes for weight in weights)
    return Report(batch_size, total, gradients, state, largest=largest, notes=tuple(notes))


def _largest(candidates: Sequence[TensorInfo]) -> tuple[TensorInfo, ...]:
    return tuple(sorted(candidates, key=lambda tensor: -tensor.nbytes)[:_LISTED_TENSORS])


def _noted(report: Report, *notes: str) -> Report:
    return dataclasses.replace(report, notes=(*report.notes, *notes))


def _hopeless(workload: Workload, batch_size: int, limit: int | None) -> Report | None:
    """A report, if even the smallest step would get the process killed."""
    if not (workload.device.on_host and workload.device.is_real and (room := host_memory.room()).fatal):
        return None
    report = _static_report(workload, batch_size, workload.run.notes)
    available = room.nbytes + (report.weights_bytes or 0) + (workload.anatomy().optimizer_bytes or 0)
    if report.fixed_bytes <= available:
        return None
    report = dataclasses.replace(report, budget_bytes=limit or available)
    finding = findings.model_too_large(report, workload.anatomy().weights, _savings_in(workload), nothing_ran=False)
    note = f"no step was run: the host has {format_bytes(available)} for it, so activations are not known"
    return _noted(dataclasses.replace(report, findings=(finding,) if finding else ()), note)


def refuse_if_hopeless(workload: Workload, options: Options, limit: int | None) -> None:
    if report := _hopeless(workload, options.min_batch_size, limit):
        cause = report.findings[0].message if report.findings else report.notes[-1]
        raise NothingFitsError(f"Nothing fits. {cause}", report)


def nothing_fits(
    runner: Runner, space: Space, on_recomputing: str = "", on_a_row: str | None = None
) -> NothingFitsError:
    smallest = space.at_least(1) or 1
    report = report_after(runner, smallest, has_recomputed=bool(on_recomputing))
    if on_a_row:
        return NothingFitsError(f"{on_a_row} {on_recomputing}".strip(), report)
    causes = [*filter(None, [on_recomputing]), *(finding.message for finding in report.findings)]
    if fitting := [trial.batch_size for trial in runner.training if trial.fits]:
        causes.append(f"{max(fitting):,} does fit: relax multiple_of, mode or effective_batch_size to allow it.")
    elif smallest > 2:
        causes.append("Lower min_batch_size, or call batchfit.explain() to see where the memory goes.")
    return NothingFitsError(" ".join([f"Not even batch size {smallest:,} fits.", *causes]), report)


def report_after(runner: Runner, batch_size: int, has_recomputed: bool = False) -> Report:
    """A report from the trials so far, and two traced steps if any size has completed."""
    workload = runner.workload
    completed = [trial for trial in runner.training if trial.fits or trial.readings]
    traces = _traces(runner, completed)
    report = _static_report(workload, batch_size, runner.notes, stepped=bool(traces))
    made = tensors.project(traces, batch_size) if traces else []
    # Kernels round their workspace, which looks like a bend. A real one has a square tensor behind it.
    curve = curve_of(completed, DEVICE, may_bend=not made or any(tensor.growing_axes >= 2 for tensor in made))
    budget = meter.budget_of(completed[-1].readings, runner.device) if completed else None
    budget = runner.limit or budget or _budget_without_a_step(runner, report)
    report = dataclasses.replace(report, budget_bytes=budget, sizes_tried=tuple(curve.sizes) if curve else ())
    report = _with_peaks(report, curve)
    if runner.device.is_real:
        report = dataclasses.replace(report, peak_is_measured=batch_size in report.sizes_tried)
    else:
        note = "the meta device runs no kernels: their workspace, what a fused LSTM keeps, and autocast are not seen"
        report = _noted(report, note)
    unfused = [tensor for tensor in made if not tensor.traced.fused]
    if traces:
        report = _with_tensors(report, unfused, traces[max(traces)])
    nothing_ran = not any(trial.fits for trial in runner.training) and runner.training[-1].batch_size <= 2
    in_use = _savings_in(workload).union(*(call.savings for call in runner.first_calls(runner.last_size)))
    in_use |= {Saving.CHECKPOINTING} if has_recomputed else set()
    found = (
        findings.model_too_large(report, workload.anatomy().weights, in_use, nothing_ran),
        findings.quadratic(report, made if _bends(curve) else unfused),
    )
    report = dataclasses.replace(report, findings=tuple(filter(None, found)))
    if not report.findings and budget and report.curve and (report.peak_bytes or 0) > budget:
        fits = int(report.max_batch(budget))
        cost = "the activations kept for the backward pass" if workload.trains else "the activations"
        remedies = findings.remedies(report, workload.anatomy().weights, in_use, fits)
        note = f"this size does not fit, and about {fits:,} would. The cost is {cost}. To keep the size: {remedies}"
        report = _noted(report, note)
    return report


def _savings_in(workload: Workload) -> set[Saving]:
    savings, run = set(workload.anatomy().savings), workload.run
    if run.accumulation > 1:
        savings.add(Saving.ACCUMULATION)
    if run.optimizer and (_slots(run.optimizer) == 0 or "adafactor" in " ".join(run.optimizer.lineage).lower()):
        savings.add(Saving.LIGHT_OPTIMIZER)
    return savings


def _bends(curve: Curve | None) -> bool:
    return curve is not None and curve.due_to_batch(1 << 21) > 3 * curve.due_to_batch(1 << 20)


def _budget_without_a_step(runner: Runner, report: Report) -> int | None:
    if runner.device.on_host and runner.device.is_real and not (room := host_memory.room()).fatal:
        return room.nbytes + (report.weights_bytes or 0)
    return runner.device.total()


def _with_peaks(report: Report, curve: Curve | None) -> Report:
    if curve and len(curve.sizes) > 1:
        notes = []
        if report.batch_size not in curve.sizes:
            notes.append(f"estimated from steps at sizes {', '.join(f'{size:,}' for size in curve.sizes)}")
        if curve.latest.noise == host_memory.NOISE:
            notes.append("the framework keeps no count on this device, so peaks are those of the process's memory")
        return dataclasses.replace(
            report,
            peak_bytes=curve.peak(report.batch_size),
            activations_bytes=curve.due_to_batch(report.batch_size),
            curve=tuple((size, curve.peak(size)) for size in _CURVE_SIZES),
            notes=(*report.notes, *notes),
        )
    peak = curve.peak(report.batch_size) if curve and report.batch_size in curve.sizes else None
    note = "fewer than two sizes gave a reading, so activations are not known"
    return _noted(dataclasses.replace(report, peak_bytes=peak), note)


def _with_tensors(report: Report, made: list[tensors.Projected], trace: Trace) -> Report:
    listed = tensors.alive_at_peak(made) if trace.has_lifetimes else made
    report = dataclasses.replace(report, largest=_largest([*report.largest, *(tensor.info for tensor in listed)]))
    return _noted(report, trace.caveat) if trace.caveat else report


def _traces(runner: Runner, completed: Sequence[MeasuredTrial]) -> dict[int, Trace]:
    ran = sorted({trial.batch_size for trial in completed})
    sizes = _TRACED_SIZES if ran and ran[0] <= _TRACED_SIZES[0] and ran[-1] >= _TRACED_SIZES[-1] else ran[:2]
    traces = {}
    for size in sizes:
        try:
            with runner.device.trial(survey=True):
                traces[size] = _trace(runner, size)
        except Exception as error:
            if classify(error) is Verdict.UNRELATED:
                raise
            break
    return traces


def _trace(runner: Runner, size: int) -> Trace:
    def step() -> object:
        return runner.workload.train_once(size)

    try:
        return runner.device.trace(step, runner.workload.anatomy().layers)
    except Exception as error:
        if classify(error) is not Verdict.UNRELATED:
            raise
        caveat = f"this step cannot be followed op by op ({type(error).__name__}), so its tensors are not listed"
    runner.roll_back()
    runner.device.wait(step())  # raises, if the step itself is at fault
    return Trace([], caveat=caveat)


def _leak(runner: Runner, report: Report) -> Finding | None:
    def growth_per_step(size: int) -> float:
        """The slower of two stretches, after one for warm-up."""
        marks = []
        with runner.device.trial(survey=True):
            for _ in range(3):
                for _ in range(_LEAK_STEPS):
                    runner.device.wait(runner.workload.train_once(size))
                gc.collect()
                host_memory.trim()
                marks.append((runner.device.held() or 0, host_memory.resident()))
        counted, process = (min(second - first, third - second) for first, second, third in zip(*marks, strict=True))
        escapes_the_count = runner.device.on_host and process > 2 * counted + host_memory.NOISE
        return (process if escapes_the_count else counted) / _LEAK_STEPS

    small = min(8, max(report.sizes_tried))
    if (growth := growth_per_step(small)) <= 0:
        return None
    # What is kept usually has a row axis, so it is measured again nearer to the size asked about.
    large = min(report.batch_size, 64 * small, int(report.max_batch(report.budget_bytes or 1 << 60)) // 4)
    if large > small:
        growth += (growth_per_step(large) - growth) * (report.batch_size - small) / (large - small)
    if growth < _SMALLEST_LEAK:
        return None
    return findings.leak(growth, report.budget_bytes and report.budget_bytes - (report.peak_bytes or 0))


def fixed_batch(runner: Runner, error: Exception, asked_about: int | None = None) -> Report | None:
    """A report, if the first trial failed with `error` only because the model accepts one size."""
    if runner.training or classify(error) is not Verdict.UNRELATED:
        return None
    tried, run = runner.last_size, runner.workload.run
    candidates = (run.batch_size, run.data.sample_rows, asked_about)
    # The error must speak of the size: one that is too large is not tried on a mere hunch.
    named = (size for size in candidates if size and size != tried and re.search(rf"\b{size}\b", str(error)))
    if (size := next(named, None)) is None:
        return None
    place = place_of_error(error, runner.workload.anatomy().layers)
    runner.roll_back()
    try:
        trial = runner.train(size, 1, survey=True)
    except Exception:
        return None
    return dataclasses.replace(
        _static_report(runner.workload, size, runner.notes, stepped=trial.fits),
        peak_bytes=trial.peak_bytes,
        peak_is_measured=runner.device.is_real,
        sizes_tried=(size,) if trial.readings else (),
        findings=(findings.fixed_batch(size, tried, place, error, trial.fits),),
    )
