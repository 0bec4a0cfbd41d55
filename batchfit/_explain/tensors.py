"""Carries the tensors of two small traced steps over to another batch size."""

import collections
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from batchfit._core.report import TensorInfo
from batchfit._trial.device import Trace, TracedTensor


@dataclass(frozen=True)
class Projected:
    info: TensorInfo
    traced: TracedTensor
    #: How many of its axes grow with the batch.
    growing_axes: int


def project(traces: Mapping[int, Trace], size: int) -> list[Projected]:
    """Each axis is taken to be a straight line in the batch size."""
    small, large = min(traces), max(traces)
    shapes_when_small = {tensor.key: tensor.shape for tensor in traces[small].tensors}
    projected = []
    for tensor in traces[large].tensors:
        before = shapes_when_small.get(tensor.key, ())
        axes = zip(before if len(before) == len(tensor.shape) else tensor.shape, tensor.shape, strict=True)
        slopes = [max(0, now - then) / max(1, large - small) for then, now in axes]
        shape = [max(0, round(now + slope * (size - large))) for now, slope in zip(tensor.shape, slopes, strict=True)]
        info = TensorInfo(tensor.where, tuple(shape), round(math.prod(shape) * tensor.itemsize))
        projected.append(Projected(info, tensor, sum(slope > 0 for slope in slopes)))
    return projected


def alive_at_peak(tensors: list[Projected]) -> list[Projected]:
    change_at: collections.Counter[float] = collections.Counter()
    for tensor in tensors:
        change_at[tensor.traced.born] += tensor.info.nbytes
        change_at[tensor.traced.died] -= tensor.info.nbytes
    ops = sorted(change_at)
    _, peak = max(zip(itertools.accumulate(change_at[op] for op in ops), ops, strict=True), default=(0, 0))
    return [tensor for tensor in tensors if tensor.traced.born <= peak < tensor.traced.died]
