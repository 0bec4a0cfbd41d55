"""Makes a report out of the model's weights and the trials that have run."""

import dataclasses
import math
import re
from collections.abc import Sequence

from batchfit._core.report import Report, TensorInfo
from batchfit._data.batches import LARGEST_BATCH
from batchfit._explain import findings, tensors
from batchfit._plan.rates import rule_for
from batchfit._plan.run import OptimizerFacts
from batchfit._trial import host_memory, meter
from batchfit._trial.device import Trace
from batchfit._trial.forecast import Curve, curve_of
from batchfit._trial.observation import Saving
from batchfit._trial.oom import Verdict, classify
from batchfit._trial.reading import DEVICE, MeasuredTrial
from batchfit._trial.runner import Runner
from batchfit._trial.workload import Workload

#: These differ from the survey's sizes, because a compiled step shows its tensors only when it is compiled.
_TRACED_SIZES = (3, 6)
_LISTED_TENSORS = 20
_CURVE_SIZES = sorted({math.ceil(1.05**power) for power in range(int(math.log(LARGEST_BATCH, 1.05)))})


def _slots(optimizer: OptimizerFacts) -> int | None:
    """Copies of the weights that an optimizer keeps."""
    names = " ".join(optimizer.lineage).lower()
    if rule_for(optimizer) == "linear":
        return int(optimizer.has_momentum)
    if re.search("adam|adadelta|lamb", names):
        return 2
    return 1 + optimizer.has_momentum if re.search("rmsprop|adagrad|lion", names) else None


def static_report(workload: Workload, batch_size: int, earlier_notes: Sequence[str], stepped: bool = False) -> Report:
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


def noted(report: Report, *notes: str) -> Report:
    return dataclasses.replace(report, notes=(*report.notes, *notes))


def report_after(runner: Runner, batch_size: int, has_recomputed: bool = False) -> Report:
    """A report from the trials so far, and two traced steps if any size has completed."""
    workload = runner.workload
    completed = [trial for trial in runner.training if trial.fits or trial.readings]
    traces = _traces(runner, completed)
    report = static_report(workload, batch_size, runner.notes, stepped=bool(traces))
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
        report = noted(report, note)
    unfused = [tensor for tensor in made if not tensor.traced.fused]
    if traces:
        report = _with_tensors(report, unfused, traces[max(traces)])
    nothing_ran = not any(trial.fits for trial in runner.training) and runner.training[-1].batch_size <= 2
    in_use = savings_in(workload).union(*(call.savings for call in runner.first_calls(runner.last_size)))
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
        report = noted(report, note)
    return report


def savings_in(workload: Workload) -> set[Saving]:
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
    return noted(dataclasses.replace(report, peak_bytes=peak), note)


def _with_tensors(report: Report, made: list[tensors.Projected], trace: Trace) -> Report:
    listed = tensors.alive_at_peak(made) if trace.has_lifetimes else made
    report = dataclasses.replace(report, largest=_largest([*report.largest, *(tensor.info for tensor in listed)]))
    return noted(report, trace.caveat) if trace.caveat else report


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
        return runner.workload.train_once(size, runner.draw)

    try:
        return runner.device.trace(step, runner.workload.anatomy().layers)
    except Exception as error:
        if classify(error) is not Verdict.UNRELATED:
            raise
        caveat = f"this step cannot be followed op by op ({type(error).__name__}), so its tensors are not listed"
    runner.roll_back()
    runner.device.wait(step())  # raises, if the step itself is at fault
    return Trace([], caveat=caveat)
