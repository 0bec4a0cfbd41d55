"""Decides for each batch whether and where it is cut, and when the step is looked at again."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from batchfit._core.options import Options
from batchfit._data import padding as paddings
from batchfit._data.nodes import arrays_in
from batchfit._data.padding import Padding, Shapes, shapes_of
from batchfit._plan.space import divisors
from batchfit._recovery.by_length import checking, measuring
from batchfit._recovery.by_length.costs import Costs
from batchfit._recovery.by_length.parts import Joined, Padded, Trimmed, Trimming
from batchfit._recovery.merging import Rules
from batchfit._recovery.parts import Part, Slice
from batchfit._recovery.probe import CannotTellError, Probe, Seen
from batchfit._recovery.way import Way
from batchfit._recovery.work import DoesNotAddUpError, Work

_LOG = logging.getLogger("batchfit")
#: A batch is left as it is unless a cut is predicted to save this share of its time.
_LEAST_GAIN = 0.1
#: Each interval between looks is this many times the one before.
_GROWTH = 4
#: An evaluation of no more batches would not earn back its checks, or its compilations.
_SHORT_EVALUATION, _SHORT_COMPILED_EVALUATION = 8, 64
#: Checks out of turn are limited to so many, and one more for every so many batches. Past that, nothing is cut.
_SPARE_CHECKS, _BATCHES_PER_CHECK = 24, 8
_ANNOUNCEMENT = "batchfit: each batch is sorted by length, and runs in trimmed parts (by_length=False stops that)"


def cutter_for(options: Options, stage: str, longest: Shapes | None = None) -> "Cutter | None":
    trains = stage == "training"
    return Cutter(trains, longest if trains else None, options.verbose) if options.by_length else None


def _paddings_of(batch: Part) -> list[Padding]:
    """A single row may end in a repeated token."""
    return checking.looked_at(lambda: paddings.candidates(batch.batch, batch.rows)) if batch.rows > 1 else []


@contextlib.contextmanager
def _looking(probe: Probe) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        checking.looked_at(lambda: stack.enter_context(probe.looking()))  # there may be no room for what it saves
        yield


class Cut(NamedTuple):
    whole: Part
    parts: list[Trimmed]
    #: The limits that the parts keep to.
    way: Way


class Cutter:
    """For the batches of one step. `longest` has the shapes of the rows that a search has sized."""

    def __init__(self, trains: bool, longest: Shapes | None = None, verbose: bool = False) -> None:
        self._longest, self._announces = longest, verbose and trains and os.environ.get("RANK", "0") == "0"
        self._batches, self._interval, self._next_look = 0, _GROWTH, 1 if trains else _SHORT_EVALUATION + 1
        self._trains, self._is_refused, self._spent_checks = trains, False, 0
        #: The padding that a batch was drawn with, and the most values in a row that was searched for it.
        self._drawn_with: Padding | None = None
        self._most_values = 0 if trains else float("inf")
        self._trimming: Trimming | None = None
        self._costs: Costs | None = None
        self.seen, self._may_regroup = Seen(), True
        self._paths: set[Hashable] = set()
        #: Under a compiler: the rows of a batch, and those of each of its parts.
        self._equal_parts: tuple[int, int] | None = None

    def cut(self, batches: list[Any], as_part: Callable[[Any], Part], work: Work, way: Way, rules: Rules) -> Cut | None:
        """`batches` make one update, or a part of one. None if they are to run as they are."""
        self._batches += 1
        if self._is_refused or self._spent_checks > _SPARE_CHECKS + self._batches // _BATCHES_PER_CHECK:
            return None
        is_due = self._batches >= self._next_look
        if not (self._trimming or is_due or self._is_wider(batches[0])):
            return None
        if is_due and not self._trimming:
            self._wait()
        drawn = list(map(as_part, batches))
        if {type(one) for one in drawn} != {Slice} or sum(one.rows for one in drawn) < 2:
            return None
        try:
            return self._cut(drawn, work, way, rules, is_due)
        except (CannotTellError, DoesNotAddUpError) as reason:
            self._is_refused = isinstance(reason, DoesNotAddUpError)
            _LOG.info("%s not cut by length, since %s", "Batches are" if self._is_refused else "A batch is", reason)
            return None

    def _wait(self) -> None:
        self._next_look, self._interval = self._batches + self._interval, self._interval * _GROWTH

    def _is_wider(self, batch: Any) -> bool:
        """A rare long row brings the first padding."""
        values = sum(map(sum, shapes_of(batch)))
        is_wider, self._most_values = values > self._most_values, max(values, self._most_values)
        return is_wider

    def _cut(self, drawn: list[Part], work: Work, way: Way, rules: Rules, is_due: bool) -> Cut | None:
        self._is_wider(drawn[0].batch)
        all_shapes = [shapes_of(one.batch) for one in drawn]
        shapes = paddings.widest(all_shapes)
        if shapes is None or not all(paddings.is_dense(array) for one in drawn for array in arrays_in(one.batch)):
            return None
        if self._drawn_with is None and (found := next(filter(None, map(_paddings_of, drawn)), None)):
            self._drawn_with, self._trimming = found[0], None  # any earlier one was for padding that batchfit added
        longest = self._longest if self._longest and paddings.widest([shapes, self._longest]) else shapes
        if len(drawn) > 1:
            way = dataclasses.replace(way, rows=min(way.rows, drawn[0].rows))

        def as_one(padding: Padding | None) -> Part:
            return checking.looked_at(lambda: Joined(drawn, shapes, padding)) if len(drawn) > 1 else drawn[0]

        if not (is_known := self._trimming is not None):
            self._learn(as_one(self._drawn_with), longest, work, way, rules)
        assert self._trimming
        padding = self._trimming.padding
        if any(padding.widths(one) is None or not padding.covers(one, shapes) for one in (*all_shapes, shapes)):
            return None
        whole = as_one(padding)
        if (parts := self._parts_that_gain(whole, longest, work, way)) is None:
            return None
        if is_known:
            self._check_again(whole, longest, work, way, rules, is_due)
        return Cut(whole, parts, way) if self._adds_up(whole, parts[0].source, work, way) else None

    def _check_again(self, whole: Part, longest: Shapes, work: Work, way: Way, rules: Rules, is_due: bool) -> None:
        """A step may change with training, and past some length, as one does that rescales its positions."""
        assert self._trimming
        is_wider = (self._trimming.padding.widths(shapes_of(whole.batch)) > self._trimming.widest).any()
        if is_due:
            self._wait()
        if is_due or is_wider:
            self._spent_checks += not is_due
            earlier, probe = self._trimming, self._probe(work)
            with contextlib.suppress(*([] if is_wider else [CannotTellError])), _looking(probe):
                seen = self._checked(self._widened(whole, longest, earlier), probe, work, way, rules)
                narrowest, widest = (
                    np.minimum(seen.narrowest, earlier.narrowest),
                    np.maximum(seen.widest, earlier.widest),
                )
                self._trimming = dataclasses.replace(earlier, narrowest=narrowest, widest=widest)

    def _checked(self, batch: Padded, probe: Probe, work: Work, way: Way, rules: Rules) -> Trimming:
        probe.seen = Seen()
        with work.recomputing(way):
            narrowest = checking.narrowest_seen(batch, way, probe, rules)
        self.seen.add(probe.seen)
        return dataclasses.replace(batch.trimming, narrowest=narrowest, widest=batch.widths)

    def _probe(self, work: Work) -> Probe:
        if (probe := work.probe()) is None:
            raise DoesNotAddUpError("the step cannot be run in parts")
        return probe

    def _widened(self, whole: Part, longest: Shapes, trimming: Trimming) -> Padded:
        """What is seen at the longest rows' widths holds for every batch."""
        shapes = paddings.widest([shapes_of(whole.batch), longest]) or longest
        batch = checking.looked_at(lambda: paddings.widened(whole.batch, shapes, trimming.padding))
        if trimming.padding.widths(shapes) is None:
            raise DoesNotAddUpError("these axes are of one width only by chance")
        return Padded(Slice(batch, whole.rows, 0, whole.rows), trimming, shapes)

    def _learn(self, whole: Part, longest: Shapes, work: Work, way: Way, rules: Rules) -> None:
        """Finds the padding that makes no difference, and what a pass costs."""
        found = _paddings_of(whole)
        is_drawn = bool(found)
        if not found and way != Way():  # short rows need not keep to the limits of the longest
            wide = checking.looked_at(lambda: paddings.widened(whole.batch, longest, None))
            found = _paddings_of(Slice(wide, whole.rows, 0, whole.rows))
        if not found:
            raise CannotTellError("the rows are of one length")
        probe = self._probe(work)
        if probe.is_compiled and not self._trains and self._batches <= _SHORT_COMPILED_EVALUATION:
            self._next_look = _SHORT_COMPILED_EVALUATION + 1
            raise CannotTellError("the evaluation may be short")
        reasons = []
        with _looking(probe):
            for padding in found:
                try:
                    batch = self._widened(whole, longest, Trimming(padding, rounds=probe.is_compiled))
                    batch.trimming = self._checked(batch, probe, work, way, rules)
                except DoesNotAddUpError as reason:
                    reasons.append(str(reason))
                    continue
                self._costs, self._trimming = measuring.costs_of(batch, way, probe), batch.trimming
                return
        raise (DoesNotAddUpError if is_drawn else CannotTellError)(reasons[0])

    def _parts_that_gain(self, whole: Part, longest: Shapes, work: Work, way: Way) -> list[Trimmed] | None:
        trimming, costs = self._trimming, self._costs
        assert trimming
        assert costs
        as_drawn = sum(
            costs.as_drawn(one.rows, trimming.padding.widths(shapes_of(one.batch)), way.parts_for(one), way)
            for one in whole.as_drawn
        )
        most = (1 - _LEAST_GAIN) * as_drawn
        if costs.of_a_pass > most or trimming.padding.widths(longest) is None:  # without waiting for the device
            return None
        if way.rows < float("inf") and trimming.memory is None:
            with _looking(probe := self._probe(work)):
                memory = measuring.row_memory_of(self._widened(whole, longest, trimming), probe)
            self._trimming = trimming = dataclasses.replace(trimming, memory=memory)
        batch = checking.looked_at(lambda: Padded(whole, trimming, longest))
        if not trimming.rounds:
            cost, parts = costs.cheapest(batch, way)
            return parts if cost <= most else None
        rows, part_rows = self._equal_parts or (batch.rows, 0)
        if rows != batch.rows:
            return None
        cuts = (costs.in_equal_parts(batch, way, size) for size in ([part_rows] if part_rows else divisors(rows)))
        cost, parts = min(cuts, key=lambda cut: cut[0])
        self._equal_parts = (rows, parts[0].rows) if cost <= most else self._equal_parts
        return parts if cost <= most else None

    def _adds_up(self, whole: Part, batch: Padded, work: Work, way: Way) -> bool:
        """The rows that are compared differ in length, or a count of tokens would seem to follow the rows."""
        order = batch.shortest_first
        sample = batch.part(sorted({order[0], order[batch.rows // 4], order[batch.rows // 2], order[1]})[:3])
        if way.parts_for(sample) > 1:
            sample = batch.part(order[:2])
        evidence, rows = work.evidence(sample, sample.rows), work.recipe_rows
        if reason := evidence.refusal or evidence.drawback:
            raise (DoesNotAddUpError if evidence.is_final else CannotTellError)(reason)
        self._may_regroup &= evidence.may_regroup  # later checks see sorted rows, which may be of one length
        has_even_weights = rows is None or (self._may_regroup and not any(one.rows % rows for one in whole.as_drawn))
        if not (evidence.is_promised or (has_even_weights and not work.goes_by_trust)):
            return False
        if self._announces:
            self._announces = False
            print(_ANNOUNCEMENT, flush=True)
        return True

    def check_path(self, part: Trimmed, path: Hashable, work: Work, way: Way) -> None:
        """For a part that took a new path through the step. Raises `DoesNotAddUpError`."""
        self._spent_checks += 1
        if path in self._paths:
            return
        batch = part.source
        shortest = next(place for place in batch.shortest_first if place in part.places)
        try:
            with work.recomputing(way):
                checking.on_a_telling_row(batch, shortest, self._probe(work))
        except CannotTellError as reason:
            if (part.widths < batch.widths).any():
                raise DoesNotAddUpError(str(reason)) from None
        except DoesNotAddUpError:
            self._is_refused = True
            raise
        else:
            self._paths.add(path)

    def note_failure(self, reason: Exception) -> None:
        """A cut has been taken back, which has cost as much as several checks."""
        _LOG.info("A batch is run again without a cut, since %s", reason)
        self._spent_checks += _BATCHES_PER_CHECK
