"""What is known of one step on padded rows: how far they may be trimmed, and what a pass costs."""

import contextlib
import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from batchfit._data import padding as paddings
from batchfit._data.padding import Padding, Shapes, shapes_of
from batchfit._recovery.by_length import checking, measuring
from batchfit._recovery.by_length.costs import Costs
from batchfit._recovery.by_length.parts import Padded, Trimmed, Trimming
from batchfit._recovery.merging import Rules
from batchfit._recovery.parts import Part, Slice
from batchfit._recovery.probe import Probe, Seen
from batchfit._recovery.way import Way
from batchfit._recovery.work import DoesNotAddUpError, Work


class Step(NamedTuple):
    """The present batch's."""

    work: Work
    way: Way
    rules: Rules
    #: The shapes of the rows that the way's limits are for.
    longest: Shapes


def probe_of(work: Work) -> Probe:
    if (probe := work.probe()) is None:
        raise DoesNotAddUpError("the step cannot be run in parts")
    return probe


@contextlib.contextmanager
def _looking(probe: Probe) -> Iterator[Probe]:
    with contextlib.ExitStack() as stack:
        checking.looked_at(lambda: stack.enter_context(probe.looking()))  # there may be no room for what it saves
        yield probe


def _widened(whole: Part, longest: Shapes, trimming: Trimming) -> Padded:
    """What is seen at the longest rows' widths holds for every batch."""
    shapes = paddings.widest([shapes_of(whole.batch), longest]) or longest
    if trimming.padding.widths(shapes) is None:
        raise DoesNotAddUpError("these axes are of one width only by chance")
    batch = checking.looked_at(lambda: paddings.widened(whole.batch, shapes, trimming.padding))
    return Padded(Slice(batch, whole.rows, 0, whole.rows), trimming, shapes)


def _checked(batch: Padded, probe: Probe, step: Step) -> Trimming:
    probe.seen = Seen()
    with step.work.recomputing(step.way):
        narrowest = checking.narrowest_seen(batch, step.way, probe, step.rules)
    return dataclasses.replace(batch.trimming, narrowest=narrowest, widest=batch.widths)


@dataclasses.dataclass
class Knowledge:
    """What is known of a step's padding. Checks raise `DoesNotAddUpError` if it matters, or `CannotTellError`."""

    trimming: Trimming
    costs: Costs
    seen: Seen
    _paths: set[Hashable] = dataclasses.field(default_factory=set)

    @classmethod
    def learnt(cls, whole: Part, candidates: Sequence[Padding], probe: Probe, step: Step) -> "Knowledge":
        """Tries these paddings, and keeps the first that makes no difference to the step."""
        reasons = []
        with _looking(probe):
            for padding in candidates:
                try:
                    batch = _widened(whole, step.longest, Trimming(padding, rounds=probe.is_compiled))
                    batch.trimming = _checked(batch, probe, step)
                except DoesNotAddUpError as reason:
                    reasons.append(str(reason))
                else:
                    return cls(batch.trimming, measuring.costs_of(batch, step.way, probe), probe.seen)
        raise DoesNotAddUpError(reasons[0])

    def has_seen_widths_of(self, whole: Part) -> bool:
        """A step may change past some length, as one does that rescales its positions."""
        return bool((self.trimming.padding.widths(shapes_of(whole.batch)) <= self.trimming.widest).all())

    def check_again(self, whole: Part, step: Step) -> None:
        earlier = self.trimming
        with _looking(probe_of(step.work)) as probe:
            now = _checked(_widened(whole, step.longest, earlier), probe, step)
        narrowest, widest = np.minimum(now.narrowest, earlier.narrowest), np.maximum(now.widest, earlier.widest)
        self.trimming = dataclasses.replace(earlier, narrowest=narrowest, widest=widest)
        self.seen.add(probe.seen)

    def measure_memory(self, whole: Part, step: Step) -> None:
        if self.trimming.memory is None:
            with _looking(probe_of(step.work)) as probe:
                memory = measuring.row_memory_of(_widened(whole, step.longest, self.trimming), probe)
            self.trimming = dataclasses.replace(self.trimming, memory=memory)

    def check_path(self, part: Trimmed, path: Hashable, work: Work, way: Way) -> None:
        if path not in self._paths:
            shortest = next(place for place in part.source.shortest_first if place in part.places)
            with work.recomputing(way):
                checking.on_a_telling_row(part.source, shortest, probe_of(work))
            self._paths.add(path)
