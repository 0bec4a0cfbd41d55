"""Cuts a module's inputs into pieces of a few rows, and joins its outputs."""

import copy
import dataclasses
from collections.abc import Callable, Hashable, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch

from batchfit._data.nodes import Node, node_of


class Call(NamedTuple):
    """The arguments of a call, or what it returns, as a flat list."""

    leaves: list[Any]
    rebuilt: Callable[[Sequence[Any]], Any]


def _node_with_tensors(value: Any) -> Node | None:
    node = None if isinstance(value, torch.Tensor) else node_of(value)
    has_tensors = node and any(torch.is_tensor(child) or _node_with_tensors(child) for child in node.children)
    return node if has_tensors else None


def flat(value: Any) -> Call:
    leaves: list[Any] = []
    return Call(leaves, _taken_apart(value, leaves))


def _taken_apart(value: Any, leaves: list[Any]) -> Callable[[Sequence[Any]], Any]:
    if (node := _node_with_tensors(value)) is None:
        place = len(leaves)
        leaves.append(value)
        return lambda new: new[place]
    if isinstance(value, MutableMapping) and not dataclasses.is_dataclass(value):  # the module may fill it
        node = node_of(copy.copy(value)) or node
    children, rebuilt = [_taken_apart(child, leaves) for child in node.children], node.rebuilt
    return lambda new: rebuilt([child(new) for child in children])


def kind_of(call: Call) -> Hashable:
    """Calls of one kind have their rows in the same places."""
    return tuple(leaf.ndim if isinstance(leaf, torch.Tensor) else leaf is True or leaf is None for leaf in call.leaves)


class Dropped:
    """Stands for an output that cannot be joined, such as a cache of keys and values. The step must not use it."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"batchfit ran a module by rows and dropped this output, so it has no {name!r}.")


#: This stands in place of an axis.
DROPPED = -1


class Layout(NamedTuple):
    """The axis of the rows in each input and in each output. None where there is none."""

    inputs: tuple[int | None, ...]
    outputs: tuple[int | None, ...] = ()
    #: The module adds its outputs to the dict that it is given, and returns that.
    fills_its_input: bool = False

    def rows_in(self, call: Call) -> int:
        """0 if the inputs disagree."""
        lengths = {leaf.shape[axis] for leaf, axis in zip(call.leaves, self.inputs, strict=True) if axis is not None}
        return lengths.pop() if len(lengths) == 1 else 0

    def values_in(self, call: Call) -> int:
        return sum(leaf.numel() for leaf, axis in zip(call.leaves, self.inputs, strict=True) if axis is not None)

    def cut(self, call: Call, sizes: Sequence[int]) -> list[list[Any]]:
        """The leaves of each piece. One split for all, since each slice would get a gradient as large as the input."""
        columns = [
            [leaf] * len(sizes) if axis is None else leaf.split([*sizes, leaf.shape[axis] - sum(sizes)], axis)[:-1]
            for leaf, axis in zip(call.leaves, self.inputs, strict=True)
        ]
        return [list(piece) for piece in zip(*columns, strict=True)]

    def spread(self, call: Call, count: int) -> Call:
        """Rows from all over the batch, which may be sorted by length."""
        rows = self.rows_in(call)
        places = torch.tensor([place * (rows - 1) // (count - 1) for place in range(count)], device="cpu")
        pairs = zip(call.leaves, self.inputs, strict=True)
        leaves = [leaf if axis is None else leaf.index_select(axis, places.to(leaf.device)) for leaf, axis in pairs]
        return Call(leaves, call.rebuilt)

    def without_dropped(self, output: Any) -> Call:
        piece = flat(output)
        pairs = zip(piece.leaves, self.outputs, strict=True)
        output = piece.rebuilt([Dropped() if axis == DROPPED else leaf for leaf, axis in pairs])
        return flat(output) if DROPPED in self.outputs else piece

    @property
    def joined_axes(self) -> list[int | None]:
        return [None if axis == DROPPED else axis for axis in self.outputs]

    def joined(self, pieces: Sequence[Call], given: Any = None) -> Any:
        """`given` is the first argument of the call on all rows."""
        columns = zip(self.joined_axes, zip(*(piece.leaves for piece in pieces), strict=True), strict=True)
        output = pieces[0].rebuilt([column[0] if axis is None else torch.cat(column, axis) for axis, column in columns])
        if self.fills_its_input and given is not None:
            given.clear()
            given.update(output)
            return given
        return output
