"""Runs the few small trials behind `explain()`."""

import dataclasses
import gc
import re
from collections.abc import Callable, Sequence

from batchfit._core.errors import InputError
from batchfit._core.options import Options
from batchfit._core.progress import Progress
from batchfit._core.report import Finding, Report
from batchfit._core.units import format_bytes, parse_bytes
from batchfit._data.batches import LARGEST_BATCH
from batchfit._data.data import Data
from batchfit._explain import findings
from batchfit._explain.growth import kept_by
from batchfit._explain.kept import kept_by_validation
from batchfit._explain.nothing_fits import fixed_batch, if_hopeless
from batchfit._explain.reports import noted, report_after
from batchfit._trial import host_memory
from batchfit._trial.forecast import SURVEY_SIZES, Forecast, curve_of
from batchfit._trial.reading import DEVICE, MeasuredTrial
from batchfit._trial.runner import Runner, trials_on
from batchfit._trial.workload import Workload

_LARGEST_SMALL_SIZE = 32768
#: A kernel's scratch memory follows the first few hundred rows, and then stops growing. Tuned on a CPU.
_KERNEL_SCRATCH, _MANY_ROWS = 64 << 20, 512
_LEAK_STEPS = 4
_SMALLEST_LEAK = 1024


def report_on(
    workload: Workload, batch_size: int, options: Options, progress: Progress, is_recomputed: bool = False
) -> Report:
    """`is_recomputed` means that the run will recompute activations, which the trials here do not."""
    total = workload.device.total()
    limit = None if options.memory_limit is None else parse_bytes(options.memory_limit, total)
    if report := if_hopeless(workload, batch_size, limit):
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
            report = noted(report, "these figures are for the step as you wrote it, without recomputing")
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
    return noted(report, note)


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


def _leak(runner: Runner, report: Report) -> Finding | None:
    device = runner.device

    def growth_per_step(size: int) -> float:
        def steps() -> None:
            for _ in range(_LEAK_STEPS):
                device.wait(runner.workload.train_once(size, runner.draw))

        with device.trial(survey=True):
            device.wait(runner.workload.train_once(size, runner.draw))  # it may free what a larger batch has left
            gc.collect()
            host_memory.trim()
            pools = [(device.held, 1), (host_memory.resident, host_memory.NOISE)]
            counted, process = kept_by(steps, device, pools, repeats=2)
        escapes_the_count = device.on_host and process > 2 * counted + host_memory.NOISE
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
