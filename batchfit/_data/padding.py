"""Finds what looks like padding in a batch, and trims it or adds more. Only the step can show that it is padding."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchfit._data import batches
from batchfit._data.nodes import Batch, arrays_in, map_arrays, shape_of, with_arrays

Shapes = tuple[tuple[int, ...], ...]
#: Shorter rows, and less padding, leave too little to gain.
_LEAST_WIDTH, _LEAST_SHARE = 16, 0.1
#: Two arrays have the same length if they differ by no more than a start and an end token.
_SHIFT = 2
_IGNORED_LABEL = -100


@functools.singledispatch
def is_dense(array: Any) -> bool:
    return hasattr(array, "__array__") and hasattr(array, "dtype") and None not in (shape_of(array) or ())


@functools.singledispatch
def on_host(array: Any) -> Any:
    return np.asarray(array)


@functools.singledispatch
def is_content(array: Any, axis: int, filler: Any) -> Any:
    """For each row and each position along `axis`, whether anything there differs from the filler."""
    differs = np.asarray(array) != filler
    return differs.any(tuple(other for other in range(1, differs.ndim) if other != axis))


@functools.singledispatch
def filled(array: Any, axis: int, before: int, after: int, filler: Any) -> Any:
    array = np.asarray(array)
    return np.pad(
        array, [(before, after) if one == axis else (0, 0) for one in range(array.ndim)], constant_values=filler
    )


def shapes_of(batch: Batch) -> Shapes:
    """The shape of one row of each array."""
    return tuple(tuple(length or 0 for length in (shape_of(array) or ())[1:]) for array in arrays_in(batch))


class Axis(NamedTuple):
    #: The array's place in `arrays_in(batch)`.
    place: int
    axis: int
    #: None for an array that shows no padding and is trimmed with the others, as position ids are.
    filler: Any = None


@dataclasses.dataclass(frozen=True)
class Length:
    """Axes that are trimmed together, such as those of a source's tokens and its mask."""

    axes: tuple[Axis, ...]
    is_left_padded: bool = False
    #: The places of the arrays that give each row's length as a number.
    counts: tuple[int, ...] = ()

    def of_rows(self, arrays: Sequence[Any], width: int) -> Any:
        """Nothing but fillers lies beyond it, in any of the arrays."""
        contents = (is_content(arrays[one.place], one.axis, one.filler) for one in self.axes if one.filler is not None)
        found = [_extents(content, self.is_left_padded) for content in contents]
        longest = np.max([*found, *(on_host(arrays[place]) for place in self.counts)], axis=0)
        # A language model predicts the first token from the position before it.
        return np.clip(longest + self.is_left_padded, 1, width)


@dataclasses.dataclass(frozen=True)
class Padding:
    lengths: tuple[Length, ...]
    ranks: tuple[int, ...]

    def widths(self, shapes: Shapes) -> Any:
        """One for each length. None for a batch that is laid out in another way."""
        if tuple(map(len, shapes)) != self.ranks:
            return None
        found = [{shapes[one.place][one.axis - 1] for one in length.axes} for length in self.lengths]
        return np.array([max(widths) for widths in found]) if all(len(widths) == 1 for widths in found) else None

    def of_rows(self, batch: Batch) -> Any:
        """A row for each of the batch's, and a column for each length."""
        arrays, widths = arrays_in(batch), self.widths(shapes_of(batch))
        return np.stack([one.of_rows(arrays, width) for one, width in zip(self.lengths, widths, strict=True)], 1)

    def has_content(self, batch: Batch, rows: int) -> Any:
        """For each row, whether it has more than fillers in every array in which any row has."""
        arrays = arrays_in(batch)
        axes = [one for length in self.lengths for one in length.axes if one.filler is not None]
        by_axis = [is_content(arrays[one.place], one.axis, one.filler).any(1) for one in axes]
        in_use = [by_row for by_row in by_axis if by_row.any()]
        return np.all(in_use, axis=0) if in_use else np.full(rows, not axes)

    def trimmed(self, batch: Batch, rows: int, places: Sequence[int], widths: Sequence[int]) -> Any:
        """The rows at `places`, with only so many positions for each length."""
        arrays = arrays_in(batch)
        spans = {id(array): [slice(None)] * len(shape_of(array) or ()) for array in arrays}
        for length, width in zip(self.lengths, map(int, widths), strict=True):
            for one in length.axes:
                spans[id(arrays[one.place])][one.axis] = slice(-width, None) if length.is_left_padded else slice(width)
        return batches.picked(batch, rows, places, lambda array: array[tuple(spans[id(array)])])

    def covers(self, shapes: Shapes, wider: Shapes) -> bool:
        """Whether they differ only in what is trimmed."""
        trimmed = {(one.place, one.axis) for length in self.lengths for one in length.axes}
        return trimmed.issuperset(_differences(shapes, wider))


def _differences(shapes: Shapes, wider: Shapes) -> dict[tuple[int, int], int]:
    return {
        (place, axis): wide - narrow
        for place, pair in enumerate(zip(shapes, wider, strict=True))
        for axis, (narrow, wide) in enumerate(zip(*pair, strict=True), start=1)
        if wide > narrow
    }


def widest(all_shapes: Sequence[Shapes]) -> Shapes | None:
    """None if they are not those of the same arrays."""
    if len({tuple(map(len, shapes)) for shapes in all_shapes}) > 1:
        return None
    return tuple(tuple(map(max, zip(*same, strict=True))) for same in zip(*all_shapes, strict=True))


def widened(batch: Batch, shapes: Shapes, padding: Padding | None) -> Any:
    """Pads the batch to `shapes`. Where `padding` does not say how, it appends zeros, or the ignored label."""
    batch = map_arrays(lambda array: array[:], batch)  # views, since the tokens and the labels may be one array
    arrays = arrays_in(batch)
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    lengths = padding.lengths if padding else ()
    known = {(one.place, one.axis): (one.filler, length.is_left_padded) for length in lengths for one in length.axes}
    wide = list(arrays)
    for (place, axis), more in _differences(shapes_of(batch), shapes).items():
        filler, is_left = known.get((place, axis), (None, False))
        if filler is None:
            filler = _IGNORED_LABEL if arrays[place] is labels else 0
        wide[place] = filled(wide[place], axis, more if is_left else 0, 0 if is_left else more, filler)
    return with_arrays(batch, wide)


def _extents(content: Any, is_left_padded: bool) -> Any:
    from_the_padding = content if is_left_padded else content[:, ::-1]
    return np.where(content.any(1), content.shape[1] - from_the_padding.argmax(1), 0)


class _Run(NamedTuple):
    """An axis along which the rows end in a run of one value."""

    axis: Axis
    extents: Any
    #: The value hardly occurs inside the rows, as with a mask or a pad token, and unlike a one-hot vector.
    is_telling: bool


def _run_along(array: Any, place: int, axis: int, is_left: bool) -> _Run | None:
    rank, width = len(array.shape), array.shape[axis]
    corner = [slice(None), *(0 if is_left or other != axis else -1 for other in range(1, rank))]
    values, counts = np.unique(on_host(array[tuple(corner)]), return_counts=True)
    runs = []
    for filler in values[np.argsort(-counts, kind="stable")[:2]].tolist():
        content = is_content(array, axis, filler)
        extents = _extents(content, is_left)
        is_telling = extents.min() > 0 and content.sum() >= (1 - _LEAST_SHARE) * extents.sum()
        if extents.mean() <= (1 - _LEAST_SHARE) * width:
            runs.append(_Run(Axis(place, axis, filler), extents, bool(is_telling)))
    return max(runs, key=lambda run: (run.is_telling, -run.extents.sum()), default=None)


def _is_numeric(array: Any, *kinds: str) -> bool:
    return any(kind in str(array.dtype) for kind in kinds or ("int", "float", "bool"))


def _lengths_of_width(arrays: Sequence[Any], rows: int, width: int) -> list[Length]:
    """Each has those axes that show its padding. The first also has the others of that width."""
    axes = [
        Axis(place, axis)
        for place, array in enumerate(arrays)
        for axis in range(1, len(array.shape))
        if array.shape[axis] == width
    ]
    # Arrays with more axes are images or videos, whose black borders are no padding.
    readable = [one for one in axes if (array := arrays[one.place]).shape[0] == rows and len(array.shape) <= 3]
    readable = [one for one in readable if _is_numeric(arrays[one.place])]
    sides = {
        is_left: [run for one in readable if (run := _run_along(arrays[one.place], one.place, one.axis, is_left))]
        for is_left in (False, True)
    }
    # A mask alone may be read from either side.
    is_left = max(sides, key=lambda side: sum(1 + (run.axis.filler == 0) / 2 for run in sides[side] if run.is_telling))
    groups: list[list[_Run]] = []
    for run in sorted(sides[is_left], key=lambda run: not run.is_telling):
        alike = [group for group in groups if abs(group[0].extents - run.extents).max() <= _SHIFT]
        if alike or (groups and not run.is_telling):
            (alike or groups)[0].append(run)
        elif run.is_telling:
            groups.append([run])
    numbers = {
        place: values
        for place, array in enumerate(arrays)
        if tuple(array.shape) == (rows,) and _is_numeric(array, "int")
        if (values := on_host(array)).min() > 0
        and values.max() <= width
        and values.mean() <= (1 - _LEAST_SHARE) * width
    }
    lengths = [
        Length(
            tuple(run.axis for run in group),
            is_left,
            tuple(place for place, values in numbers.items() if (values >= group[0].extents - _SHIFT).all()),
        )
        for group in groups
    ]
    if not lengths and (counts := tuple(place for place, values in numbers.items() if values.max() == width)):
        lengths = [Length((), counts=counts)]
    padded = {one.place for length in lengths for one in length.axes}
    others = tuple(one for one in axes if one.place not in padded)
    return [dataclasses.replace(first, axes=first.axes + others) for first in lengths[:1]] + lengths[1:]


def _as_one(lengths: Sequence[Length]) -> Length:
    axes, counts = (tuple(itertools.chain(*(getattr(one, name) for one in lengths))) for name in ("axes", "counts"))
    return Length(axes, lengths[0].is_left_padded, counts)


def candidates(batch: Batch, rows: int) -> list[Padding]:
    """The ways to read the batch's padding. The one that would trim most comes first."""
    arrays, shapes = arrays_in(batch), shapes_of(batch)
    if not all(map(is_dense, arrays)):
        return []
    widths = sorted({width for shape in shapes for width in shape if width >= _LEAST_WIDTH}, reverse=True)
    by_width = [lengths for width in widths if (lengths := _lengths_of_width(arrays, rows, width))]
    merged = list(map(_as_one, by_width))
    # An axis may have that width by chance.
    bare = [dataclasses.replace(one, axes=tuple(a for a in one.axes if a.filler is not None)) for one in merged]
    readings = [list(itertools.chain(*by_width)), merged, [one for one in bare if one.axes], *([one] for one in merged)]
    ranks = tuple(map(len, shapes))
    return list(dict.fromkeys(Padding(tuple(lengths), ranks) for lengths in readings if lengths))
