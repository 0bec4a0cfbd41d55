"""What is raised or reported where no batch size can help."""

import dataclasses
import re

from batchfit._core.options import Options
from batchfit._core.report import NothingFitsError, Report
from batchfit._core.units import format_bytes
from batchfit._explain import findings
from batchfit._explain.reports import noted, report_after, savings_in, static_report
from batchfit._plan.space import Space
from batchfit._trial import host_memory
from batchfit._trial.frames import place_of_error
from batchfit._trial.oom import Verdict, classify
from batchfit._trial.runner import Runner
from batchfit._trial.workload import Workload


def if_hopeless(workload: Workload, batch_size: int, limit: int | None) -> Report | None:
    """A report, if even the smallest step would get the process killed."""
    if not (workload.device.on_host and workload.device.is_real and (room := host_memory.room()).fatal):
        return None
    report = static_report(workload, batch_size, workload.run.notes)
    available = room.nbytes + (report.weights_bytes or 0) + (workload.anatomy().optimizer_bytes or 0)
    if report.fixed_bytes <= available:
        return None
    report = dataclasses.replace(report, budget_bytes=limit or available)
    finding = findings.model_too_large(report, workload.anatomy().weights, savings_in(workload), nothing_ran=False)
    note = f"no step was run: the host has {format_bytes(available)} for it, so activations are not known"
    return noted(dataclasses.replace(report, findings=(finding,) if finding else ()), note)


def refuse_if_hopeless(workload: Workload, options: Options, limit: int | None) -> None:
    if report := if_hopeless(workload, options.min_batch_size, limit):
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
        static_report(runner.workload, size, runner.notes, stepped=trial.fits),
        peak_bytes=trial.peak_bytes,
        peak_is_measured=runner.device.is_real,
        sizes_tried=(size,) if trial.readings else (),
        findings=(findings.fixed_batch(size, tried, place, error, trial.fits),),
    )
