"""Makes one batch's numbers and outputs out of those of its parts.

Whether a number is a mean or a sum is seen, once: some rows are run together and in pieces, and the rule that gets
from the pieces to the whole is kept.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import math
import numbers
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from batchfit._core.errors import BatchFitError
from batchfit._data.nodes import arrays_in, node_of, shape_of
from batchfit._recovery.parts import Part

#: Where in a nested value a number is.
Path = tuple[Hashable, ...]
#: The label that losses leave out, and the value that masks and most vocabularies pad with.
_PADDING = (-100, 0)
#: A count of tokens is taken for the divisor only if it explains the whole this many times better than the rows do.
_CLEARLY = 20
_LENGTH = object()


class CannotJoinError(BatchFitError):
    """The parts of a batch gave outputs that do not make one."""


class Rule(enum.Enum):
    MEAN = enum.auto()
    SUM = enum.auto()
    MAX = enum.auto()
    MIN = enum.auto()


@functools.singledispatch
def joined(array: Any, others: Sequence[Any], axis: int) -> Any:
    """Frameworks register their types."""
    return np.concatenate([array, *others], axis)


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


def _token_counts(part: Part) -> dict[Hashable, float]:
    """What a loss on padded rows may divide by. A language model leaves out the first token of each row."""
    counts: dict[Hashable, float] = {}
    for place, array in enumerate(arrays_in(part.batch)):
        shape, kind = shape_of(array) or (), str(getattr(array, "dtype", ""))
        if None in shape or not ("int" in kind or "bool" in kind):
            continue
        with contextlib.suppress(TypeError, AttributeError, NotImplementedError):  # a sparse array has no padding
            for padding in _PADDING:
                counts[place, padding, 0] = _total(array != padding)
                if len(shape) == 2:
                    counts[place, padding, 1] = _total(array[:, 1:] != padding)
    return counts


class Rules:
    """How each number of a step follows from those of its parts. One that was not seen is a mean over the rows."""

    def __init__(self) -> None:
        self._rules: dict[Path, Rule] = {}
        self._divisors: dict[Path, Hashable] = {}

    def learn(self, whole: Mapping[Path, float], pieces: Sequence[tuple[Part, Mapping[Path, float]]]) -> None:
        rows, counts = [part.rows for part, _ in pieces], [_token_counts(part) for part, _ in pieces]
        for path, value in whole.items():
            values = [found.get(path, math.nan) for _, found in pieces]
            if not (math.isfinite(value) and any(values)):
                continue
            if abs(value - _mean(values, rows)) <= 1e-5 * abs(value):
                self._rules[path] = Rule.MEAN
                continue
            misses: dict[tuple[Rule, Hashable], float] = {
                (Rule.MEAN, None): abs(value - _mean(values, rows)),
                (Rule.SUM, None): abs(value - sum(values)),
            }
            # Under noise any of these may be nearest by chance, so they have to be much nearer.
            misses |= {(rule, None): 0 for rule, pick in ((Rule.MAX, max), (Rule.MIN, min)) if value == pick(values)}
            for name in counts[0]:
                misses[Rule.MEAN, name] = _CLEARLY * abs(value - _mean(values, [own.get(name, 0) for own in counts]))
            if finite := {way: miss for way, miss in misses.items() if math.isfinite(miss)}:
                self._rules[path], divisor = min(finite, key=finite.__getitem__)
                self._divisors.update({path: divisor} if divisor else {})

    def assume(self, path: Path, rule: Rule) -> None:
        """Unless another has been seen."""
        self._rules.setdefault(path, rule)

    def knows(self, path: Path) -> bool:
        return path in self._rules

    def sums(self, path: Path) -> bool:
        return self._rules.get(path) is Rule.SUM

    def amount(self, path: Path, part: Part) -> float:
        """What the number at `path` is a mean over."""
        return _token_counts(part).get(self._divisors[path], 0) if path in self._divisors else part.rows

    def merged(self, parts: Sequence[Part], values: Sequence[Any], path: Path = ()) -> Any:
        """`values` has what each part gave. What has an entry for each row is joined."""
        kept = [(part, value) for part, value in zip(parts, values, strict=True) if value is not None]
        if len(kept) < 2:
            return kept[0][1] if kept else None
        parts, values = zip(*kept, strict=True)
        if shape_of(first := values[0]):
            return self._merged_arrays(parts, values, path)
        if _is_number(first) or shape_of(first) == ():
            return self._merged_number(parts, values, path)
        if (node := node_of(first)) is None:
            return first
        nodes = [found for found in map(node_of, values) if found]
        lengths = [len(found.children) for found in nodes]
        if node.names is None and self._grows_with_rows((*path, _LENGTH), parts, lengths):
            return node.rebuilt([child for found in nodes for child in found.children])
        named = [dict(zip(found.names or range(lengths[0]), found.children, strict=True)) for found in nodes]
        return node.rebuilt([self.merged(parts, [own.get(name) for own in named], (*path, name)) for name in named[0]])

    def _grows_with_rows(self, path: Path, parts: Sequence[Part], lengths: Sequence[int]) -> bool:
        if path in self._rules and len(set(lengths)) == 1:
            return self.sums(path)
        return len(set(lengths)) > 1 or all(length == part.rows for part, length in zip(parts, lengths, strict=True))

    def _merged_arrays(self, parts: Sequence[Part], arrays: Sequence[Any], path: Path) -> Any:
        shapes = [shape_of(array) or () for array in arrays]
        by_axis = list(zip(*shapes, strict=True))
        axes = [
            axis for axis, seen in enumerate(by_axis) if self._grows_with_rows((*path, (_LENGTH, axis)), parts, seen)
        ]
        if not axes:  # as a confusion matrix
            return self._merged_number(parts, arrays, path)
        if any(len(set(by_axis[axis])) > 1 or self.sums((*path, (_LENGTH, axis))) for axis in axes[1:]):
            raise CannotJoinError(
                f"batchfit ran a batch in parts, and cannot join their outputs of shapes {shapes[:2]}. "
                "Pad the outputs to one length, or return a list with an item for each row."
            )
        return joined(arrays[0], arrays[1:], axes[0])

    def _merged_number(self, parts: Sequence[Part], values: Sequence[Any], path: Path) -> Any:
        kind = str(getattr(values[0], "dtype", type(values[0]).__name__))
        is_count = "int" in kind
        rule = self._rules.get(path, Rule.SUM if is_count and len(set(map(_total, values))) > 1 else Rule.MEAN)
        if rule is Rule.SUM:
            return sum(values)
        if rule is not Rule.MEAN:
            return (max if rule is Rule.MAX else min)(values, key=_total)
        if "float" not in kind and len(set(map(str, values))) == 1:  # an index or a setting
            return values[0]
        return _mean(values, [self.amount(path, part) for part in parts])


def _mean(values: Sequence[Any], amounts: Sequence[float]) -> Any:
    """A part that has nothing to average over gives NaN, and is left out."""
    total = sum(amounts)
    return sum(value * (amount / total) for value, amount in zip(values, amounts, strict=True) if amount)
