"""Makes one batch's numbers and outputs out of those of its parts.

Whether a number is a mean or a sum is seen: some rows are run together and in pieces, and every way that gets from
the pieces to the whole is kept. Rows without padding, or with a loss of 0, leave several. Where those would give a
later batch different results, more rows are compared.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import itertools
import math
import numbers
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchfit._core.errors import BatchFitError
from batchfit._data.array_ops import concatenate
from batchfit._data.nodes import arrays_in, node_of, shape_of
from batchfit._recovery.parts import Part

#: Where in a nested value a number is.
Path = tuple[Hashable, ...]
#: The label that losses leave out, and the value that masks and most vocabularies pad with.
_PADDING = (-100, 0)
#: A count of tokens is taken for the divisor only if it explains the whole this many times better than the rows do.
_CLEARLY = 20
#: Results that are this near to each other are the same but for rounding.
_ROUNDING = 1e-5
_LENGTH = object()


class CannotJoinError(BatchFitError):
    """The parts of a batch gave outputs that do not make one."""


class Rule(enum.Enum):
    MEAN = enum.auto()
    SUM = enum.auto()
    MAX = enum.auto()
    MIN = enum.auto()


def numbers_in(value: Any, path: Path = ()) -> Iterator[tuple[Path, float]]:
    """An array gives its total and the length of each axis, and a list its length. One that sums is joined."""
    if (shape := shape_of(value)) is not None:
        yield from (((*path, (_LENGTH, axis)), length or math.nan) for axis, length in enumerate(shape))
        with contextlib.suppress(TypeError, ValueError, NotImplementedError):  # text, or a ragged array
            yield path, _total(value)
    elif _is_number(value):
        yield path, float(value)
    elif node := node_of(value):
        yield (*path, _LENGTH), len(node.children)
        for name, child in zip(node.names or range(len(node.children)), node.children, strict=True):
            yield from numbers_in(child, (*path, name))


def _total(array: Any) -> float:
    return float((array.detach() if hasattr(array, "detach") else np.asarray(array)).sum())


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _tokens_in(arrays: Sequence[Any], place: int, padding: int, first: int) -> Any:
    """It stays on the arrays' device, so that nothing waits for it."""
    return ((arrays[place][:, first:] if first else arrays[place]) != padding).sum()


def _token_counts(part: Part) -> dict[Any, float]:
    """What a mean over padded rows may divide by. A language model leaves out the first token of each row."""
    counts, arrays = {}, _plain_arrays(part)
    for place, array in enumerate(arrays):
        shape, kind = shape_of(array) or (), str(getattr(array, "dtype", ""))
        if None in shape or not ("int" in kind or "bool" in kind):
            continue
        with contextlib.suppress(TypeError, AttributeError, NotImplementedError):  # a sparse array has no padding
            for divisor in itertools.product([place], _PADDING, range(2 if len(shape) == 2 else 1)):
                counts[divisor] = float(_tokens_in(arrays, *divisor))
    return counts


def _plain_arrays(part: Part) -> list[Any]:
    """TensorFlow's tensors have no `sum`."""
    arrays = arrays_in(part.batch)
    return [
        array if hasattr(array, "sum") or not hasattr(array, "__array__") else np.asarray(array) for array in arrays
    ]


class _Piece(NamedTuple):
    rows: int
    token_counts: Mapping[Any, float]
    numbers: Mapping[Path, float]


class _Way(NamedTuple):
    rule: Rule
    #: The count of tokens that a mean is over, if not over the rows.
    divisor: tuple[int, int, int] | None = None

    def result(self, path: Path, pieces: Sequence[_Piece]) -> float:
        values = [piece.numbers.get(path, math.nan) for piece in pieces]
        if self.rule is not Rule.MEAN:
            return sum(values) if self.rule is Rule.SUM else max(values) if self.rule is Rule.MAX else min(values)
        return _mean(
            values, [piece.token_counts.get(self.divisor, 0) if self.divisor else piece.rows for piece in pieces]
        )


_OVER_ROWS = _Way(Rule.MEAN)
#: Parts, each with the numbers that it gave.
Measured = Sequence[tuple[Part, Mapping[Path, float]]]


def _pieces(measured: Measured) -> list[_Piece]:
    return [_Piece(part.rows, _token_counts(part), numbers) for part, numbers in measured]


def _is_length(path: Path) -> bool:
    return any(last is _LENGTH or (isinstance(last, tuple) and _LENGTH in last) for last in path[-1:])


def _axes_in(numbers: Mapping[Path, float], path: Path) -> int:
    return next(axis for axis in itertools.count() if (*path, (_LENGTH, axis)) not in numbers)


def _ways_to(value: float, path: Path, pieces: Sequence[_Piece], ways: Sequence[_Way]) -> list[_Way]:
    """The `ways` that cannot be told from the best, in their order."""
    results = {way: result for way in ways if math.isfinite(result := way.result(path, pieces))}
    # Under noise a count or an extreme may be nearest by chance, so they have to be much nearer.
    results = {
        way: result
        for way, result in results.items()
        if way.rule in (Rule.MEAN, Rule.SUM) or math.isclose(result, value, rel_tol=_ROUNDING)
    }
    if not results:
        return list(ways[:1])
    best = results[min(results, key=lambda way: abs(results[way] - value) * (_CLEARLY if way.divisor else 1))]
    noise = max(_ROUNDING * abs(value), abs(best - value))
    return [way for way, result in results.items() if abs(result - best) <= noise]


def _disagree(ways: Sequence[_Way], path: Path, pieces: Sequence[_Piece]) -> bool:
    results = [way.result(path, pieces) for way in ways]
    return not np.allclose(results, results[0], rtol=_ROUNDING, atol=0, equal_nan=True)


class Rules:
    """How each number of a step follows from those of its parts. One that was not seen is a mean over the rows."""

    def __init__(self, are_predictions: bool = False) -> None:
        self._are_predictions = are_predictions
        #: The first of each is the one in use.
        self._ways: dict[Path, list[_Way]] = {}
        self._axes: dict[Path, int] = {}

    def learn(self, whole: Mapping[Path, float], measured: Measured) -> None:
        pieces = _pieces(measured)
        means = [_OVER_ROWS, *(_Way(Rule.MEAN, name) for name in pieces[0].token_counts)]
        every_way = [*means, _Way(Rule.SUM), _Way(Rule.MAX), _Way(Rule.MIN)]
        self._axes |= {path: _axes_in(whole, path) for path in whole}
        for path, value in whole.items():
            is_squeezed = (
                _is_length(path) and len({_axes_in(found, path[:-1]) for _, found in [*measured, (0, whole)]}) > 1
            )
            if math.isfinite(value) and not is_squeezed:
                self._ways[path] = _ways_to(value, path, pieces, self._ways.get(path, every_way))

    def is_in_doubt(self, measured: Measured) -> bool:
        """Whether these parts have a number that was never compared, or for which the remaining ways disagree."""
        paths = {path for _, numbers in measured for path, value in numbers.items() if math.isfinite(value)}
        paths = {path for path in paths if not (_is_length(path) or self._is_in_joined_list(path))}
        if not paths <= self._ways.keys():
            return True
        open_paths = [path for path in paths if len(self._ways[path]) > 1]
        pieces = _pieces(measured) if open_paths else []
        return any(_disagree(self._ways[path], path, pieces) for path in open_paths)

    def shares_are_in_doubt(self, path: Path, parts: Sequence[Part]) -> bool:
        """Whether the remaining ways would weigh these parts' losses differently. No part need have run."""
        ways = [way for way in self._ways.get(path, ()) if way.rule in (Rule.MEAN, Rule.SUM)]
        if len(ways) < 2:
            return path not in self._ways
        # Any losses that differ will do to tell the ways apart.
        return _disagree(ways, path, _pieces([(part, {path: math.sqrt(place)}) for place, part in enumerate(parts)]))

    def _is_in_joined_list(self, path: Path) -> bool:
        return any(self.sums((*path[:end], _LENGTH)) for end in range(len(path)))

    def assume(self, path: Path, rule: Rule) -> None:
        """Prefers `rule` for the value at `path`, unless it has been ruled out."""
        self._ways.setdefault(path, [_Way(rule)]).sort(key=lambda way: way.rule is not rule)

    def sums(self, path: Path) -> bool:
        return self._way(path).rule is Rule.SUM

    def _way(self, path: Path) -> _Way:
        return self._ways.get(path, [_OVER_ROWS])[0]

    def amount(self, path: Path, part: Part) -> Any:
        """What the number at `path` is a mean over."""
        return _tokens_in(_plain_arrays(part), *divisor) if (divisor := self._way(path).divisor) else part.rows

    def share(self, path: Path, part: Part, batch: Part) -> float:
        """What a part's loss counts for in its batch's."""
        return 1 if self.sums(path) else float(self.amount(path, part)) / (float(self.amount(path, batch)) or 1)

    def merged(self, parts: Sequence[Part], values: Sequence[Any], path: Path = ()) -> Any:
        """`values` has what each part gave. What has an entry for each row is joined."""
        kept = [(part, value) for part, value in zip(parts, values, strict=True) if value is not None]
        if len(kept) < 2:
            return kept[0][1] if kept else None
        parts, values = zip(*kept, strict=True)
        axes = max(self._axes.get(path, 0), *(len(shape_of(value) or ()) for value in values))
        if self._are_predictions and path not in self._ways and all(part.rows == 1 for part in parts):
            # No two rows fit, and predictions are not to be averaged.
            has_rows_axis = 1 in (shape_of(values[0]) or ())
            axes = axes if has_rows_axis else axes + 1
        values = [_unsqueezed(value, axes) if part.rows == 1 else value for part, value in kept]
        if shape_of(first := values[0]):
            return self._merged_arrays(parts, values, path)
        if _is_number(first) or shape_of(first) == ():
            return self._merged_number(parts, values, path)
        if (node := node_of(first)) is None:
            return first
        nodes = [found for found in map(node_of, values) if found]
        lengths = [len(found.children) for found in nodes]
        if node.names is None and self._grows_with_rows((*path, _LENGTH), parts, lengths):
            children = [child for found in nodes for child in found.children]
            return node.rebuilt([children[place] for place in _batch_order(parts, lengths) or range(len(children))])
        named = [dict(zip(found.names or range(lengths[0]), found.children, strict=True)) for found in nodes]
        return node.rebuilt(
            [self.merged(parts, [of_part.get(name) for of_part in named], (*path, name)) for name in named[0]]
        )

    def _grows_with_rows(self, path: Path, parts: Sequence[Part], lengths: Sequence[int]) -> bool:
        if path in self._ways and len(set(lengths)) == 1:
            return self.sums(path)
        return len(set(lengths)) > 1 or all(length == part.rows for part, length in zip(parts, lengths, strict=True))

    def _merged_arrays(self, parts: Sequence[Part], arrays: Sequence[Any], path: Path) -> Any:
        shapes = [shape_of(array) or () for array in arrays]
        if len(set(map(len, shapes))) > 1:
            raise _cannot_join(shapes)
        by_axis = list(zip(*shapes, strict=True))
        axes = [
            axis for axis, seen in enumerate(by_axis) if self._grows_with_rows((*path, (_LENGTH, axis)), parts, seen)
        ]
        if not axes:  # as a confusion matrix
            return self._merged_number(parts, arrays, path)
        if any(len(set(by_axis[axis])) > 1 or self.sums((*path, (_LENGTH, axis))) for axis in axes[1:]):
            raise _cannot_join(shapes)
        together, order = concatenate(arrays[0], arrays[1:], axes[0]), _batch_order(parts, by_axis[axes[0]])
        return together[(*[slice(None)] * axes[0], order)] if order else together

    def _merged_number(self, parts: Sequence[Part], values: Sequence[Any], path: Path) -> Any:
        kind = str(getattr(values[0], "dtype", type(values[0]).__name__))
        is_unseen_count = path not in self._ways and "int" in kind and len(set(map(_total, values))) > 1
        rule = Rule.SUM if is_unseen_count else self._way(path).rule
        if rule is Rule.SUM:
            return sum(values)
        if rule is not Rule.MEAN:
            if not hasattr(values[0], "clip"):
                return (max if rule is Rule.MAX else min)(values)
            bound = "min" if rule is Rule.MAX else "max"
            return functools.reduce(lambda extreme, value: extreme.clip(**{bound: value}), values)
        if "float" not in kind and len(set(map(str, values))) == 1:  # an index or a setting
            return values[0]
        return _mean(values, [self.amount(path, part) for part in parts])


def _batch_order(parts: Sequence[Part], lengths: Sequence[int | None]) -> list[int] | None:
    """Where each row of the batch is among the joined entries. None if they are in order."""
    if parts[0].places is None:
        return None
    if any(length != part.rows for part, length in zip(parts, lengths, strict=True)):
        raise CannotJoinError("batchfit cannot put an output back in the batch's order. Pass by_length=False.")
    return np.argsort([place for part in parts for place in part.places or ()]).tolist()


def _unsqueezed(value: Any, axes: int) -> Any:
    """`squeeze()` in a step also takes the rows' axis from a part that has one row."""
    shape = shape_of(value)
    return value[None] if shape is not None and len(shape) == axes - 1 else value


def _cannot_join(shapes: Sequence[tuple[int | None, ...]]) -> CannotJoinError:
    return CannotJoinError(
        f"batchfit ran a batch in parts, and cannot join their outputs of shapes {shapes[:2]}. "
        "Pad the outputs to one length, or return a list with an item for each row."
    )


def _mean(values: Sequence[Any], amounts: Sequence[Any]) -> Any:
    """A part that has nothing to average over gives NaN, and is left out."""
    if hasattr(amounts[0], "where") and hasattr(values[0], "where"):  # torch's, which are not waited for
        shares = [amount.to(values[0].dtype) / sum(amounts) for amount in amounts]
        return sum((value * share).where(share != 0, 0) for value, share in zip(values, shares, strict=True))
    if not (total := float(sum(amounts))):
        return values[0] * math.nan
    return sum(value * (float(amount) / total) for value, amount in zip(values, amounts, strict=True) if amount)
