"""Whether a step gives the same on sorted, trimmed parts as on padded rows. A near miss is a miss."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from batchfit._data.nodes import is_array, leaves, node_of, shape_of
from batchfit._recovery.by_length.parts import Padded, Trimmed
from batchfit._recovery.merging import Rules, numbers_in
from batchfit._recovery.probe import CannotTellError, Probe
from batchfit._recovery.way import Way
from batchfit._recovery.work import CannotRecoverError, DoesNotAddUpError
from batchfit._trial.oom import Verdict, classify, drop_tracebacks, poisons_the_device

Value = TypeVar("Value")
_MOST_COMPARED_ROWS, _MOST_TRIED_ROWS = 8, 4
#: A mean rounds less than a gradient does. With this power of the tolerance it may be off by 1e-5 in float32.
_OF_ONE_NUMBER = 1.8


class NoRoomError(CannotTellError):
    """The rows that were to be compared do not fit."""


def looked_at(look: Callable[[], Value]) -> Value:
    """Any error of the step becomes `DoesNotAddUpError` or `CannotTellError`, and lets go of its memory."""
    callers_error = sys.exception()
    try:
        return look()
    except Exception as error:
        if poisons_the_device(error):
            raise
        drop_tracebacks(error, ignoring=callers_error)
        kind: type[Exception] = DoesNotAddUpError
        if classify(error, ignoring=callers_error) is not Verdict.UNRELATED:
            kind = NoRoomError
        elif isinstance(error, CannotTellError | CannotRecoverError):
            kind = CannotTellError
        reason = str(error)
    raise kind(reason)


def rows_that_fit(batch: Padded, widths: Any, way: Way, most: int) -> int:
    rows = min(most, batch.rows)
    return max(1, rows // way.parts_for(batch.part(range(rows), widths)))


def _at_a_width_that_fits(compare: Callable[[Any], None], tight: Any, widths: Any) -> None:
    if not (widths > tight).any():
        raise CannotTellError("the rows have no padding")
    while True:
        try:
            return looked_at(lambda: compare(widths))
        except NoRoomError:
            if not ((widths := np.maximum(tight, widths // 2)) > tight).any():
                raise


def _require_same_gradient(batch: Padded, place: int, probe: Probe) -> Any:
    """Compares a row with all of its padding, with none, and with the little a step may need. Returns its lengths."""
    tight, places = batch.lengths[place], [place]

    def compare(widths: Any) -> None:
        narrower = {tuple(tight), tuple(np.minimum(widths, batch.widths_for(tight)))} - {tuple(widths)}
        trimmed = [batch.part(places, np.array(one)).batch for one in sorted(narrower)]
        probe.require_same_gradient(batch.part(places, widths).batch, trimmed)

    _at_a_width_that_fits(compare, tight, batch.widths)
    return tight


def _rows_with_content(batch: Padded) -> Any:
    """Shortest first. The mean of an array that is all padding is the same at any width, even without a mask."""
    has_content = batch.trimming.padding.has_content(batch.batch, batch.rows)
    if not has_content.any():
        raise CannotTellError("each row has an array that is all padding")
    return batch.shortest_first[has_content[batch.shortest_first]]


def on_a_telling_row(batch: Padded, first: int, probe: Probe) -> Any:
    """Compares the gradient of `first`, or of other rows if that cannot tell. Returns the row's lengths."""
    order = _rows_with_content(batch)
    others = order[np.linspace(0, len(order) - 1, _MOST_TRIED_ROWS, endpoint=False).astype(int)]
    tried = [first, *others] if first in order else others
    *places, last = list(dict.fromkeys(tried))[: 2 if probe.is_compiled else None]
    for place in places:
        with contextlib.suppress(CannotTellError):
            return _require_same_gradient(batch, place, probe)
    return _require_same_gradient(batch, last, probe)


def narrowest_seen(batch: Padded, way: Way, probe: Probe, rules: Rules) -> Any:
    """The widths down to which padding makes no difference. Raises as `looked_at` does."""
    order = batch.shortest_first
    narrowest = on_a_telling_row(batch, order[0], probe) if probe.has_gradients else batch.lengths[order[0]]
    if probe.has_outputs:
        try:
            _on_some_rows(batch, max(2, rows_that_fit(batch, batch.widths, way, _MOST_COMPARED_ROWS)), probe, rules)
        except NoRoomError:
            _on_some_rows(batch, 2, probe, rules)
    return narrowest


def _on_some_rows(batch: Padded, rows: int, probe: Probe, rules: Rules) -> None:
    """Compares outputs on some rows other than the longest, which may have no padding and no room beside another."""
    places = batch.shortest_first[np.linspace(0, max(rows - 1, (batch.rows - 1) * 3 // 4), rows).astype(int)]
    if not np.isin(places, with_content := _rows_with_content(batch)).any():
        places[-1] = with_content[0]
    pieces = [batch.part(some, batch.lengths[some].max(0)) for some in _unevenly(places)]

    def compare(widths: Any) -> None:
        _require_same_outputs(batch.part(places, widths), pieces, probe, rules)

    # Where the gradient has been seen at the full width, any padding will do.
    widths = np.minimum(batch.widths, 2 * batch.lengths[places].max(0)) if probe.has_gradients else batch.widths
    _at_a_width_that_fits(compare, pieces[0].widths, widths)


def _unevenly(places: Any) -> Iterator[Any]:
    """The first is a single row, whose axis a step may squeeze away."""
    return (some for some in np.split(places, [1, 1 + len(places) // 3]) if len(some))


def _require_same_outputs(together: Trimmed, pieces: Sequence[Trimmed], probe: Probe, rules: Rules) -> None:
    together = Trimmed(together.source, together.places, np.max([p.widths for p in (together, *pieces)], 0))
    expected, found = probe.outputs(together, pieces)
    measured = [(piece, dict(numbers_in(output))) for piece, output in zip(pieces, found, strict=True)]
    rules.learn(dict(numbers_in(expected)), measured)
    of_whole, merged = (leaves(output, is_array) for output in (expected, rules.merged(pieces, found)))
    for one, other in zip(of_whole, merged, strict=True):
        if not _is_same(one, other, probe.tolerance):
            raise DoesNotAddUpError("an output or a log depends on the padding, or on which rows share a pass")
    if not (probe.has_gradients or any(map(_is_float, of_whole))):
        raise DoesNotAddUpError("the step gives only classes or tokens, which hide a small effect of the padding")
    for values in zip(*(_numbers(output) for output in (expected, *found)), strict=True):
        _require_telling(values, probe.tolerance**_OF_ONE_NUMBER)


def _numbers(output: Any) -> list[Any]:
    """The numbers of an output, except in lists, which may have an entry for each row."""
    if (shape := shape_of(output)) is not None or isinstance(output, int | float):
        return [] if shape else [output]
    node = None if isinstance(output, list) else node_of(output)
    return [number for child in node.children for number in _numbers(child)] if node else []


def _require_telling(values: Sequence[Any], rounding: float) -> None:
    """Any function looks linear over a short stretch, and an accuracy that is still 0 shows nothing."""
    least, most = min(map(float, values)), max(map(float, values))
    if least == most and most in (0, 1):
        raise CannotTellError("a log is 0 or 1 for all rows")
    if _is_float(values[0]) and 0 < most - least < math.sqrt(10 * rounding) * max(most, -least):
        raise CannotTellError("a log is nearly the same for all rows")


def _is_float(value: Any) -> bool:
    return "float" in str(getattr(value, "dtype", type(value).__name__))


def _is_same(of_whole: Any, merged: Any, tolerance: float) -> bool:
    if (shape_of(of_whole) or ()) != (shape_of(merged) or ()):
        return False
    if not _is_float(of_whole):
        is_equal = of_whole == merged
        return bool(is_equal.all() if shape_of(of_whole) else is_equal)
    if not shape_of(of_whole):
        return abs(float(of_whole) - float(merged)) <= tolerance**_OF_ONE_NUMBER * abs(float(of_whole))
    return float(abs(of_whole - merged).max()) <= tolerance * float(abs(of_whole).max())
