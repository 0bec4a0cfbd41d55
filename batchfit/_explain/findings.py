"""The diagnoses, in words: the numbers, the place and what to do."""

import math
from collections.abc import Collection, Sequence

from batchfit._core.report import Finding, Report
from batchfit._core.text import in_one_line
from batchfit._core.units import format_bytes
from batchfit._explain.tensors import Projected
from batchfit._trial.observation import Saving
from batchfit._trial.workload import Weight

#: A square tensor below this share of the activations, or below this size, is nobody's problem yet.
_QUADRATIC_SHARE, _QUADRATIC_BYTES = 0.05, 1 << 20


def remedies(
    report: Report, weights: Sequence[Weight], in_use: Collection[Saving], smaller_batch: int | None = None
) -> str:
    """What would save memory, the largest saving first."""
    activations, trains = report.activations_bytes or 0, report.gradients_bytes != 0
    savings = {}
    if Saving.LIGHT_OPTIMIZER not in in_use:
        savings["a lighter optimizer, such as Adafactor or SGD without momentum"] = report.optimizer_bytes or 0
    if not 0 < sum(weight.nbytes for weight in weights) < 3 * sum(math.prod(weight.shape) for weight in weights):
        if Saving.HALF_PRECISION in in_use:
            savings["storing the weights in 16 bits too"] = report.fixed_bytes // 2
        else:
            savings["16-bit precision throughout"] = (report.fixed_bytes + activations) // 2
    if trains and Saving.CHECKPOINTING not in in_use:
        savings["activation checkpointing"] = activations * 2 // 3
    if smaller_batch:
        way = "more accumulation steps, with" if Saving.ACCUMULATION in in_use else "gradient accumulation over"
        saved = activations - activations * smaller_batch // report.batch_size
        savings[f"{way if trains else 'running it in'} batches of {smaller_batch:,}"] = saved
    worthwhile = [remedy for remedy, saving in savings.items() if saving > 0.02 * max(savings.values())]
    ranked = sorted(worthwhile, key=savings.__getitem__, reverse=True)
    return "; ".join(f"{remedy} (up to {format_bytes(savings[remedy])})" for remedy in ranked)


def model_too_large(
    report: Report, weights: Sequence[Weight], in_use: Collection[Saving], nothing_ran: bool
) -> Finding | None:
    least = max(report.fixed_bytes, report.curve[0][1] if report.curve else 0)
    if not nothing_ran and least <= (report.budget_bytes or least):
        return None
    available = f"{format_bytes(report.budget_bytes)} is available" if report.budget_bytes else "the device ran out"
    message = "No batch size helps."
    if weights:
        message += (
            f" The weights take {format_bytes(report.weights_bytes or 0)}, and "
            f"{format_bytes(report.fixed_bytes)} with their gradients and the optimizer's state;"
        )
    if least > 1.05 * report.fixed_bytes:
        message += f" a step on a single row peaks at {format_bytes(least)};"
    message += f" {available}."
    if weights and report.fixed_bytes > 0.25 * max(least, report.budget_bytes or 0):
        heaviest = max(weights, key=lambda weight: weight.nbytes)
        message += (
            f" The largest weight is {heaviest.where}, {list(heaviest.shape)}: {format_bytes(heaviest.nbytes)}, "
            "which its gradient and each optimizer slot ask for again. Shrink that layer"
        )
    else:
        message += " The weights are not the cost, so make each row smaller (shorter clips, smaller images)"
    savings = remedies(report, weights, in_use)
    return Finding("model_too_large", f"{message}, or save with: {savings}." if savings else f"{message}.")


def quadratic(report: Report, tensors: Sequence[Projected]) -> Finding | None:
    squares = [tensor.info for tensor in tensors if tensor.growing_axes >= 2]
    worst = max(squares, key=lambda square: square.nbytes, default=None)
    if worst is None or worst.nbytes < max(_QUADRATIC_BYTES, _QUADRATIC_SHARE * (report.activations_bytes or 0)):
        return None
    return Finding(
        "quadratic",
        f"Memory grows with the square of the batch size: {worst.where} makes a tensor of shape {list(worst.shape)}, "
        f"{format_bytes(worst.nbytes)}. The likely cause is broadcasting, as when [n] meets [n, 1]: give both sides "
        "the same shape, which also corrects the result. If a pairwise loss is meant, compute it in chunks; "
        "half the batch needs a quarter of this, but gradient accumulation would change the loss.",
    )


def leak(bytes_per_step: float, room: int | None) -> Finding:
    left = "" if room is None else f", so it runs out in about {max(0, int(room / bytes_per_step)):,} steps"
    return Finding(
        "leak",
        f"Memory grows by {format_bytes(bytes_per_step)} per step{left}. A smaller batch only delays that. Look for "
        "tensors that each step adds to a list, a running total or a metric, and keep plain numbers instead; "
        "or for models and compiled functions that are made anew in the loop.",
    )


def fixed_batch(size: int, tried: int, place: str, error: BaseException, fits: bool) -> Finding:
    said = in_one_line(error)
    return Finding(
        "fixed_batch",
        f"{place or 'The model'} has the batch size {size:,} built in: size {tried} fails on its shape, not for lack "
        f"of memory ({said[:300]}). Take the size from the input instead (no batch_shape, stateful=True or constant "
        f"in a reshape)" + (f", or keep {size:,}, which fits." if fits else f"; {size:,} itself does not fit."),
    )
