"""Chooses the modules to recompute, from the bytes that each keeps for the backward pass."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from batchfit._recovery.way import Recomputed

#: The bounds on what a second pass may hold that are compared, as shares of all activations.
_BOUNDS = [2 ** (-power / 2) for power in range(1, 33)]
#: Each piece launches all of its module's kernels. This rough share of a pass only keeps pieces from being tiny.
_COST_OF_A_PIECE = 0.05
#: From this share down, modules that keep nothing are run by rows too.
_SEVERE = 0.25


@dataclasses.dataclass
class Activations:
    """What a module kept in one forward pass of a step, in bytes."""

    name: str
    calls: int = 0
    #: Over all of its calls, with its children. Its inputs stay even if it is recomputed.
    kept: float = 0
    inputs: float = 0
    #: What its largest call kept, and where it keeps rows apart, the rows and the values of that call's inputs.
    peak: float = 0
    rows: int = 0
    values: int = 0
    may_recompute: bool = True
    #: It has hooks, which would see a second pass of any block that it is in.
    is_watched: bool = False
    children: list[Activations] = dataclasses.field(default_factory=list)
    #: Each child gets the output of the one before, so consecutive ones can be recomputed as one block.
    is_sequence: bool = False
    #: It changes its input, and so cannot be where a block starts.
    writes_input: bool = False
    #: Where it is a run of nodes in the graph that has its name: their start and stop.
    layers: tuple[int, int] | None = None


class _Choice(NamedTuple):
    modules: tuple[Recomputed, ...]
    saved: float
    #: What its second pass holds, and what that computes again.
    peak: float
    cost: float


def _together(choices: Sequence[_Choice]) -> _Choice:
    modules = {
        (module.name, module.layers, bool(module.rows)): module for choice in choices for module in choice.modules
    }
    peak = max((choice.peak for choice in choices), default=0)
    return _Choice(tuple(modules.values()), sum(c.saved for c in choices), peak, sum(c.cost for c in choices))


def _by_rows(module: Activations, bound: float, most_rows: float = math.inf) -> _Choice:
    rows = int(min(most_rows, max(1, bound * module.rows // max(1, module.peak))))
    rows = math.ceil(module.rows / math.ceil(module.rows / rows))
    share = rows / module.rows
    # Where one row is over the bound, blocks inside the module are recomputed too.
    inner = _together(list(_choices(module, bound / share, by_rows=False)) if module.peak * share > bound else [])
    recomputed = Recomputed(module.name, module.layers, rows, math.ceil(module.values * share))
    peak = (module.peak - inner.saved / module.calls + inner.peak) * share
    cost = (module.kept + inner.cost) * (1 + _COST_OF_A_PIECE * (1 / share - 1))
    return _Choice((recomputed, *inner.modules), module.kept - module.inputs, peak, cost)


def _blocks_of(sequence: Activations, bound: float) -> Iterator[tuple[int, int]]:
    """Runs of layers within the bound. A layer that is over it, or cannot be recomputed, is a run by itself."""
    layers, start = sequence.children, 0
    for stop in range(1, len(layers) + 1):
        longer = layers[start : stop + 1]
        may_grow = not longer[0].writes_input and all(one.may_recompute and not one.is_watched for one in longer)
        must_grow = stop < len(layers) and layers[stop].writes_input and not layers[stop].children
        if stop == len(layers) or not (may_grow and (must_grow or sum(layer.peak for layer in longer) <= bound)):
            yield start, stop
            start = stop


def _choices(parent: Activations, bound: float, by_rows: bool) -> Iterator[_Choice]:
    """The outermost modules whose second pass stays within the bound, in the order of the forward pass."""
    runs = _blocks_of(parent, bound) if parent.is_sequence else itertools.pairwise(range(len(parent.children) + 1))
    for start, stop in runs:
        first, *others = layers = parent.children[start:stop]
        kept, peak = sum(layer.kept for layer in layers), sum(layer.peak for layer in layers)
        if kept <= first.inputs:
            continue
        may_recompute = first.may_recompute and not first.writes_input
        if others or (may_recompute and peak <= bound):
            block = Recomputed(parent.name, (start, stop)) if others else Recomputed(first.name)
            if first.layers and layers[-1].layers:
                block = Recomputed(first.name, (first.layers[0], layers[-1].layers[1]))
            yield _Choice((block,), kept - first.inputs, peak, kept)
        elif may_recompute and by_rows and first.rows:
            yield _by_rows(first, bound)
        else:
            yield from _choices(first, bound, by_rows)


def _enough(choices: Sequence[_Choice], to_save: float) -> _Choice:
    """The fewest that will do, or else all."""
    ranked = sorted(range(len(choices)), key=lambda place: -choices[place].saved)
    saved = itertools.accumulate(choices[place].saved for place in ranked)
    peaks = itertools.accumulate((choices[place].peak for place in ranked), max)
    net = (total - peak for total, peak in zip(saved, peaks, strict=True))
    count = next((count for count, gain in enumerate(net, 1) if gain >= to_save), len(ranked))
    return _together([choices[place] for place in sorted(ranked[:count])])


def within_share(step: Activations, share: float) -> tuple[tuple[Recomputed, ...], float]:
    """The cheapest modules that leave `share` of the activations, or else the least, and the share that they leave."""
    total = max(1, step.kept)
    plans = [
        _enough(list(_choices(step, bound * total, by_rows)), (1 - share) * total)
        for by_rows in (False, True)
        for bound in _BOUNDS
    ]

    def left_by(plan: _Choice) -> float:
        return 1 - (plan.saved - plan.peak) / total

    enough = [plan for plan in plans if left_by(plan) <= share]
    best = min(enough, key=lambda plan: (round(plan.cost / total, 1), len(plan.modules)), default=None)
    best = best or min([_together([]), *plans], key=left_by)
    passing = _keeping_nothing(step, share, {module.name for module in best.modules}) if share <= _SEVERE else ()
    return (*best.modules, *passing), left_by(best)


def _keeping_nothing(parent: Activations, share: float, chosen: set[str]) -> Iterator[Recomputed]:
    """A frozen teacher keeps no activations, but takes memory while it runs. By rows it takes less, at no cost."""
    for module in parent.children:
        if module.name in chosen:
            continue
        if module.kept or not (module.rows and module.children and module.may_recompute):
            yield from _keeping_nothing(module, share, chosen)
        else:
            yield from _by_rows(module, module.rows, max(1, share * module.rows)).modules


def within_rows(parent: Activations, rows: int, for_all_layers: bool = True) -> tuple[Recomputed, ...] | None:
    """The outermost modules that take at most `rows` rows at a time. None if some layer has to see them all."""
    chosen: list[Recomputed] = []
    for module in parent.children:
        if module.rows and module.may_recompute and not module.writes_input:
            chosen += _by_rows(module, max(1, module.peak), rows).modules
        elif (inner := within_rows(module, rows, for_all_layers)) is None or (
            for_all_layers and not (module.children or module.may_recompute)
        ):
            return None
        else:
            chosen += inner
    return tuple(chosen)
