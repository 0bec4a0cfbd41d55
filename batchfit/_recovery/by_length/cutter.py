"""Decides for each batch whether and where it is cut, and when the step is looked at again."""

import contextlib
import dataclasses
import logging
import math
import os
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from batchfit._core.options import Options
from batchfit._data import padding as paddings
from batchfit._data.nodes import Batch, arrays_in
from batchfit._data.padding import Padding, Shapes, shapes_of
from batchfit._plan.space import divisors
from batchfit._recovery.by_length import checking
from batchfit._recovery.by_length.knowledge import Knowledge, Step, probe_of
from batchfit._recovery.by_length.parts import Joined, Padded, Trimmed
from batchfit._recovery.merging import Rules
from batchfit._recovery.parts import Part, Slice
from batchfit._recovery.probe import CannotTellError, Seen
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
    if options.split_batch or not options.by_length:
        return None
    return Cutter(True, longest, options.max_batch_size, options.verbose) if stage == "training" else Cutter(False)


def _paddings_of(batch: Part) -> list[Padding]:
    """A single row may end in a repeated token."""
    return checking.looked_at(lambda: paddings.candidates(batch.batch, batch.rows)) if batch.rows > 1 else []


class Cut(NamedTuple):
    whole: Part
    parts: list[Trimmed]
    #: The limits that the parts keep to.
    way: Way
    seen: Seen


class Cutter:
    """Cuts the batches of one step by length. `longest` has the shapes of the rows that a search has sized."""

    def __init__(
        self, trains: bool, longest: Shapes | None = None, most_rows: int | None = None, verbose: bool = False
    ) -> None:
        self._longest, self._most_rows = longest, most_rows
        self._announces = verbose and os.environ.get("RANK", "0") == "0"
        self._batches, self._interval, self._next_look = 0, _GROWTH, 1 if trains else _SHORT_EVALUATION + 1
        self._trains, self._is_refused, self._spent_checks, self._may_regroup = trains, False, 0, True
        self._known: Knowledge | None = None
        #: The padding that a batch was drawn with, and the size of the widest row that was searched for it.
        self._drawn_with: Padding | None = None
        self._widest_row = 0 if trains else math.inf
        #: Under a compiler: the rows of a batch, and those of each of its parts.
        self._equal_parts: tuple[int, int] | None = None

    def cut(
        self, batches: list[Batch], as_part: Callable[[Any], Part], work: Work, way: Way, rules: Rules
    ) -> Cut | None:
        """`batches` make one update, or a part of one. None if they are to run as they are."""
        self._batches += 1
        if self._is_refused or self._spent_checks > _SPARE_CHECKS + self._batches // _BATCHES_PER_CHECK:
            return None
        is_due = self._batches >= self._next_look
        if not (self._known or is_due or self._is_wider(batches[0])):
            return None
        if is_due and not self._known:
            self._wait()
        drawn = list(map(as_part, batches))
        if {type(one) for one in drawn} != {Slice} or sum(one.rows for one in drawn) < 2:
            return None
        try:
            return self._cut(drawn, work, way, rules, is_due)
        except (CannotTellError, DoesNotAddUpError) as reason:
            self._is_refused = isinstance(reason, DoesNotAddUpError)
            # As text, since a handler that keeps its records would keep the batch through the error's traceback.
            _LOG.info(
                "%s not cut by length, since %s", "Batches are" if self._is_refused else "A batch is", str(reason)
            )
            return None

    def _wait(self) -> None:
        self._next_look, self._interval = self._batches + self._interval, self._interval * _GROWTH

    def _is_wider(self, batch: Batch) -> bool:
        """A rare long row brings the first padding."""
        size = sum(map(sum, shapes_of(batch)))
        is_wider, self._widest_row = size > self._widest_row, max(size, self._widest_row)
        return is_wider

    def _cut(self, drawn: list[Part], work: Work, way: Way, rules: Rules, is_due: bool) -> Cut | None:
        self._is_wider(drawn[0].batch)
        all_shapes = [shapes_of(one.batch) for one in drawn]
        shapes = paddings.widest(all_shapes)
        if shapes is None or not all(paddings.is_dense(array) for one in drawn for array in arrays_in(one.batch)):
            return None
        if self._drawn_with is None and (found := next(filter(None, map(_paddings_of, drawn)), None)):
            self._drawn_with, self._known = found[0], None  # that was of padding which batchfit had added
        longest = self._longest if self._longest and paddings.widest([shapes, self._longest]) else shapes
        way = dataclasses.replace(way, rows=min(way.rows, drawn[0].rows)) if len(drawn) > 1 else way
        step, is_new = Step(work, way, rules, longest), self._known is None

        def as_one(padding: Padding | None) -> Part:
            return checking.looked_at(lambda: Joined(drawn, shapes, padding)) if len(drawn) > 1 else drawn[0]

        self._known = known = self._known or self._learnt(as_one(self._drawn_with), step)
        padding = known.trimming.padding
        if any(padding.widths(one) is None for one in (*all_shapes, shapes, longest)):
            return None
        if not all(padding.covers(one, shapes) for one in all_shapes):
            return None
        whole = as_one(padding)
        if not (parts := self._parts_that_gain(whole, known, step)):
            return None
        if not known.has_seen_widths_of(whole):
            self._spent_checks += 1
            known.check_again(whole, step)
        elif is_due and not is_new:
            self._wait()
            with contextlib.suppress(CannotTellError):
                known.check_again(whole, step)
        if not self._adds_up(whole, parts[0].source, step):
            return None
        if self._announces:
            self._announces = False
            print(_ANNOUNCEMENT, flush=True)
        return Cut(whole, parts, way, known.seen)

    def _learnt(self, whole: Part, step: Step) -> Knowledge:
        found = drawn_with = _paddings_of(whole)
        if not found and step.way != Way():  # short rows need not keep to the limits of the longest
            wide = checking.looked_at(lambda: paddings.widened(whole.batch, step.longest, None))
            found = _paddings_of(Slice(wide, whole.rows, 0, whole.rows))
        if not found:
            raise CannotTellError("the rows are of one length")
        probe = probe_of(step.work)
        if probe.is_compiled and not self._trains and self._batches <= _SHORT_COMPILED_EVALUATION:
            self._next_look = _SHORT_COMPILED_EVALUATION + 1
            raise CannotTellError("the evaluation may be short")
        try:
            return Knowledge.learnt(whole, found, probe, step)
        except DoesNotAddUpError as reason:
            raise reason if drawn_with else CannotTellError(str(reason)) from None

    def _parts_that_gain(self, whole: Part, known: Knowledge, step: Step) -> list[Trimmed]:
        costs, way, widths_of = known.costs, step.way, known.trimming.padding.widths
        as_drawn = (
            costs.as_drawn(one.rows, widths_of(shapes_of(one.batch)), way.parts_for(one), way) for one in whole.as_drawn
        )
        most = (1 - _LEAST_GAIN) * sum(as_drawn)
        if costs.of_a_pass > most:  # without waiting for the device
            return []
        if way.rows < math.inf:
            known.measure_memory(whole, step)
        least_load = way.rows / self._most_rows if self._most_rows and way.rows < math.inf else 0
        batch = checking.looked_at(lambda: Padded(whole, known.trimming, step.longest, least_load))
        if not known.trimming.rounds:
            cost, parts = costs.cheapest(batch, way)
            return parts if cost <= most else []
        rows, part_rows = self._equal_parts or (batch.rows, 0)
        if rows != batch.rows:
            return []
        cuts = (costs.in_equal_parts(batch, way, size) for size in ([part_rows] if part_rows else divisors(rows)))
        cost, parts = min(cuts, key=lambda cut: cut[0])
        if cost > most:
            return []
        self._equal_parts = rows, parts[0].rows
        return parts

    def _adds_up(self, whole: Part, batch: Padded, step: Step) -> bool:
        """The rows that are compared differ in length, or a count of tokens would seem to follow the rows."""
        work, order = step.work, batch.shortest_first
        sample = batch.part(list({order[0], order[max(1, batch.rows // 4)], order[batch.rows // 2]}))
        if step.way.parts_for(sample) > 1:
            sample = batch.part(order[:2])
        evidence, rows = work.evidence(sample, sample.rows), work.recipe_rows
        if reason := evidence.refusal or evidence.drawback:
            raise (DoesNotAddUpError if evidence.is_final else CannotTellError)(reason)
        self._may_regroup &= evidence.may_regroup  # later checks see sorted rows, which may be of one length
        has_even_weights = rows is None or (self._may_regroup and not any(one.rows % rows for one in whole.as_drawn))
        return evidence.is_promised or (has_even_weights and not work.goes_by_trust)

    def check_path(self, part: Trimmed, path: Hashable, work: Work, way: Way) -> None:
        """Checks a part that took a new path through the step. Raises `DoesNotAddUpError`."""
        assert self._known
        self._spent_checks += 1
        try:
            self._known.check_path(part, path, work, way)
        except CannotTellError as reason:
            if (part.widths < part.source.widths).any():
                raise DoesNotAddUpError(str(reason)) from None
        except DoesNotAddUpError:
            self._is_refused = True
            raise

    def note_failure(self, reason: Exception) -> None:
        """A cut has been taken back, which has cost as much as several checks."""
        _LOG.info("A batch is run again without a cut, since %s", str(reason))
        self._spent_checks += _BATCHES_PER_CHECK
