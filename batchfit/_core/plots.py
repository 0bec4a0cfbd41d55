"""Pictures of a search and of a report."""

from collections.abc import Mapping, Sequence

from batchfit._core.errors import needs_extra
from batchfit._core.trial import Trial
from batchfit._core.units import format_bytes

with needs_extra("plot()", "matplotlib", "plot"):
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes

_BLUE, _RED, _GREEN, _GREY = "#0072B2", "#D55E00", "#009E73", "#555555"
_BUDGET_LINE = {"color": _RED, "linestyle": "--", "linewidth": 1}


def _unit(largest: float) -> tuple[int, str]:
    return (1 << 30, "GiB") if largest >= 2 << 30 else (1 << 20, "MiB")


def _drawn_budget(budget: int | None, highest: int) -> int:
    """0 for one that is so far above everything else that it would flatten the picture."""
    return budget if budget and budget < 4 * highest else 0


def plot_search(
    ax: Axes | None,
    trials: Sequence[Trial],
    budget: int | None,
    answer: int,
    limited_by: str,
    throughput: Sequence[tuple[int, float]],
) -> Axes:
    ax = ax or plt.subplots(figsize=(6.4, 4), layout="constrained")[1]
    measured = sorted((trial.batch_size, trial.peak_bytes, trial.fits) for trial in trials if trial.peak_bytes)
    highest = max((peak for _, peak, _ in measured), default=0)
    drawn_budget = _drawn_budget(budget, highest)
    scale, unit = _unit(max(highest, drawn_budget))
    for fits, style, color, label in ((True, "o-", _BLUE, "ran"), (False, "x", _RED, "over the budget")):
        if points := [(size, peak / scale) for size, peak, ran in measured if ran is fits]:
            ax.plot(*zip(*points, strict=True), style, color=color, label=label)
    for fits, style, color, label in ((True, "o", _BLUE, "ran, no reading"), (False, "x", _RED, "failed")):
        if sizes := [trial.batch_size for trial in trials if not trial.peak_bytes and trial.fits is fits]:
            heights = [0.03 if fits else 0.97] * len(sizes)
            ax.plot(sizes, heights, style, color=color, label=label, transform=ax.get_xaxis_transform())
    if drawn_budget:
        ax.axhline(drawn_budget / scale, label=f"budget, {format_bytes(budget)}", **_BUDGET_LINE)
    elif budget:
        ax.plot([], [], " ", label=f"budget, {format_bytes(budget)}, is off the chart")
    ax.axvline(answer, color=_GREY, linestyle=":", label=f"answer, {answer:,}")
    ax.set(xlabel="batch size", ylabel=f"peak memory ({unit})", xlim=(0, None))
    ax.set_ylim(0, 1.12 * max(highest, drawn_budget, 1) / scale)
    if not measured:
        ax.set(yticks=[], ylabel="no memory was measured")
    ax.set_title(f"Batch size {answer:,}, limited by {limited_by}")
    handles, front = ax.get_legend_handles_labels()[0], ax
    if throughput:
        front = ax.twinx()
        handles += front.plot(*zip(*throughput, strict=True), "s-", color=_GREEN, label="throughput")
        front.set(ylabel="samples per second", ylim=(0, None))
    front.legend(handles=handles, loc="lower right", framealpha=1)
    return ax


def plot_parts(ax: Axes | None, parts: Mapping[str, int | None], budget: int | None, batch_size: int) -> Axes:
    ax = ax or plt.subplots(figsize=(6.4, 3.2), layout="constrained")[1]
    highest = max(filter(None, parts.values()), default=1)
    scale, unit = _unit(highest)
    colors = [_GREY if name == "peak" else _BLUE for name in parts]
    bars = ax.barh(list(parts), [(size or 0) / scale for size in parts.values()], color=colors)
    ax.bar_label(bars, list(map(format_bytes, parts.values())), padding=4)
    if drawn_budget := _drawn_budget(budget, highest):
        ax.axvline(drawn_budget / scale, label=f"available, {format_bytes(budget)}", **_BUDGET_LINE)
        ax.legend(loc="upper right", framealpha=1)
    ax.invert_yaxis()
    ax.set(xlabel=f"memory ({unit})", xlim=(0, 1.2 * max(highest, drawn_budget) / scale))
    ax.set_title(f"Where the memory goes at batch size {batch_size:,}")
    return ax
