"""Reads from a loss's autograd graph how it is made of its rows, whatever their values and its coefficients are.

A loss adds up over parts of its batch if each reduction over the rows reaches it linearly, and all of them divide by
counts that grow with the rows, or none does. The graph of some rows is compared with those of their pieces to see that.
"""

import dataclasses
import enum
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from batchfit._backends.torch.loss_graph import Path, divisor_of, single_factor
from batchfit._recovery.work import DoesNotAddUpError

_LINEAR = re.compile(
    "(Add|Sub|Rsub|Neg|Mul|Div|Sum|Mean|View|UnsafeView|ReshapeAlias|Squeeze|Unsqueeze|ToCopy|Clone|Alias|Stack|Cat|"
    "Expand|Select|Slice|Unbind|T|Transpose|Permute)Backward"
)
_PLAIN_REDUCTIONS = ("SumBackward", "MeanBackward", "DotBackward")


@dataclasses.dataclass(eq=False)
class Node:
    """A node's facts, which outlive the graph."""

    name: str
    shapes: tuple[tuple[int, ...], ...]
    divisor: float | None
    divides_on_host: bool
    is_loss: bool
    #: It multiplies by a tensor that is zero now, which hides what lies behind it.
    is_dormant: bool
    children: list["Node | None"] = dataclasses.field(default_factory=list)


def copy_of_graph(loss: Any) -> Node:
    def facts(node: Any) -> Node:
        divisor = divisor_of(node)
        factor = single_factor(node) if node.name().startswith("MulBackward") else None
        return Node(
            node.name(),
            tuple(() if output.is_nested_tensor else tuple(output.shape) for output in node._input_metadata),
            None if divisor is None else float(divisor),
            not torch.is_tensor(divisor),
            hasattr(node, "_saved_reduction"),
            isinstance(factor, torch.Tensor) and not factor.item(),
        )

    copies, pending = {loss.grad_fn: facts(loss.grad_fn)}, [loss.grad_fn]
    while pending:
        node = pending.pop()
        for child, _ in node.next_functions:
            if child is not None and child not in copies:
                copies[child] = facts(child)
                pending.append(child)
            copies[node].children.append(copies.get(child))
    return copies[loss.grad_fn]


class Count(NamedTuple):
    """A divisor that adds up over the pieces."""

    path: Path
    name: str
    on_host: bool
    #: Over the rows that were compared, and whether each piece had as much for each of its rows.
    per_row: float
    follows_rows: bool


class _Depends(enum.Enum):
    ON_NO_ROW = enum.auto()
    ON_EACH_ROW = enum.auto()
    #: A statistic of the batch.
    ON_ALL_ROWS = enum.auto()


@dataclasses.dataclass
class Structure:
    counts: list[Count] = dataclasses.field(default_factory=list)
    #: Some reduction is the user's own function, and may divide by anything.
    has_unknown_reduction: bool = False
    divides_by_one: bool = False
    has_dormant_term: bool = False


def structure_of(whole: Node, pieces: Sequence[Node], rows: Sequence[int], tolerance: float) -> Structure:
    """Raises `DoesNotAddUpError`. Where the graphs differ, as under a loop over the rows, it does not look further."""
    structure = Structure()
    #: For each node, what it depends on, and how many counts lie on each of its paths from the rows.
    found: dict[Node, tuple[_Depends, frozenset[int]]] = {}
    pending: list[tuple[Node, Sequence[Node | None], Path, bool]] = [(whole, pieces, (), False)]
    while pending:
        node, twins, path, has_children_done = pending.pop()
        if node in found:
            continue
        alike = [twin for twin in twins if twin and (twin.name, len(twin.children)) == (node.name, len(node.children))]
        if len(alike) < len(twins):
            found[node] = _Depends.ON_EACH_ROW, frozenset([0])
        elif has_children_done:
            children = [found[child] for child in node.children if child]
            found[node] = _judged(node, alike, children, path, rows, tolerance, structure)
        else:
            pending.append((node, twins, path, True))
            edges = ((edge, child) for edge, child in enumerate(node.children) if child)
            pending += [(child, [twin.children[edge] for twin in alike], (*path, edge), False) for edge, child in edges]
    if len(found[whole][1]) > 1 or max(found[whole][1], default=0) > 1:
        raise DoesNotAddUpError("the loss mixes terms that are summed over the rows with terms that are not")
    return structure


def _judged(
    node: Node,
    twins: Sequence[Node],
    children: Sequence[tuple[_Depends, frozenset[int]]],
    path: Path,
    rows: Sequence[int],
    tolerance: float,
    structure: Structure,
) -> tuple[_Depends, frozenset[int]]:
    kinds, operation = [kind for kind, _ in children], node.name.partition("Backward")[0]
    has_rows = any(twin.shapes != node.shapes for twin in twins) or 0 in node.shapes[0]
    if not has_rows and set(kinds) <= {_Depends.ON_NO_ROW}:
        return _Depends.ON_NO_ROW, frozenset()
    structure.has_dormant_term |= node.is_dormant
    counts_before = frozenset().union(*(counts for _, counts in children)) or frozenset([0])
    if has_rows:
        if _Depends.ON_ALL_ROWS in kinds:
            raise DoesNotAddUpError(f"each row gets a statistic of the whole batch ({operation})")
        lengths = zip(node.shapes[0], *(twin.shapes[0] for twin in twins), strict=False)
        if sum(length == sum(apart) for length, *apart in lengths if length) > 1:
            raise DoesNotAddUpError(f"the step compares the rows of a batch with each other ({operation})")
    elif _Depends.ON_ALL_ROWS in kinds:
        is_product = node.name.startswith(("MulBackward", "DivBackward"))
        if not _LINEAR.match(node.name) or (
            is_product and (len(kinds) > 1 or (operation == "Div" and not node.children[0]))
        ):
            raise DoesNotAddUpError(f"the loss is not linear in a statistic of the whole batch ({operation})")
        if _Depends.ON_NO_ROW in kinds:  # a penalty on the weights counts once for the batch, as a mean does
            counts_before |= {1}
        structure.divides_by_one |= node.divides_on_host and node.divisor == 1 and operation == "Div"
    else:
        structure.has_unknown_reduction |= not (node.is_loss or node.name.startswith(_PLAIN_REDUCTIONS))
    depends = _Depends.ON_EACH_ROW if has_rows else _Depends.ON_ALL_ROWS
    apart = [twin.divisor or 0 for twin in twins]
    if node.divisor is None or all(divisor == node.divisor for divisor in apart):
        return depends, counts_before
    if not math.isclose(sum(apart), node.divisor, rel_tol=tolerance):
        raise DoesNotAddUpError(f"the loss divides by a number that depends on which rows share a batch ({operation})")
    per_row = node.divisor / sum(rows)
    follows_rows = all(
        math.isclose(divisor, per_row * count, rel_tol=1e-6) for divisor, count in zip(apart, rows, strict=True)
    )
    structure.counts.append(Count(path, node.name, node.divides_on_host, per_row, follows_rows))
    return depends, frozenset(count + 1 for count in counts_before)
