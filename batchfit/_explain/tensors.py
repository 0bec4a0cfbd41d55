"""Carries the tensors of two small traced steps over to another batch size."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from batchfit._core.report import TensorInfo
from batchfit._trial.workload import Made, Trace


@dataclass(frozen=True)
class Projected:
    info: TensorInfo
    made: Made
    #: How many of its axes grow with the batch.
    growing_axes: int


def project(traces: Mapping[int, Trace], size: int) -> list[Projected]:
    """Each axis is taken to be a straight line in the batch size."""
    small, large = min(traces), max(traces)
    shapes_when_small = {made.key: made.shape for made in traces[small].tensors}
    projected = []
    for made in traces[large].tensors:
        before = shapes_when_small.get(made.key, made.shape)
        before = before if len(before) == len(made.shape) else made.shape
        slopes = [max(0, now - then) / max(1, large - small) for then, now in zip(before, made.shape, strict=True)]
        shape = tuple(
            max(0, round(now + slope * (size - large))) for now, slope in zip(made.shape, slopes, strict=True)
        )
        info = TensorInfo(made.where, shape, round(math.prod(shape) * made.itemsize))
        projected.append(Projected(info, made, sum(slope > 0 for slope in slopes)))
    return projected


def alive_at_peak(tensors: list[Projected]) -> list[Projected]:
    changes: dict[float, int] = collections.defaultdict(int)
    for each in tensors:
        changes[each.made.born] += each.info.nbytes
        changes[math.inf if each.made.died is None else each.made.died] -= each.info.nbytes
    moments = sorted(changes)
    _, peak = max(zip(itertools.accumulate(changes[each] for each in moments), moments, strict=True), default=(0, 0))
    return [each for each in tensors if each.made.born <= peak and (each.made.died is None or each.made.died > peak)]
