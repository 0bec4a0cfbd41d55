"""Rehearses a torch step on padded and on trimmed rows."""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from batchfit._backends.torch import branches, collectives, compiling, effects, loss_graph, tensors
from batchfit._backends.torch.comparison import add_up, gradients_of
from batchfit._backends.torch.gradients import nodes_of
from batchfit._backends.torch.rehearsal import EagerMode, WithoutDropout, tensors_in
from batchfit._backends.torch.restore_point import RestorePoint
from batchfit._backends.torch.state import started_accelerators
from batchfit._data.nodes import Batch, arrays_in
from batchfit._recovery.parts import Part
from batchfit._recovery.probe import CannotTellError, Probe
from batchfit._recovery.way import Way
from batchfit._recovery.work import DoesNotAddUpError

#: These pass no gradient on while their weight is zero, as a new LoRA adapter's is.
_WITH_A_WEIGHT = re.compile("(Mm|Addmm|Bmm|Convolution)Backward")


class _BytesMade(EagerMode):
    nbytes = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = operation(*args, **(kwargs or {}))
        if not getattr(operation, "is_view", False):
            self.nbytes += sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(output))
        return output


class StepProbe(Probe):
    """Runs the checks' passes for a `TorchWork`, which has no backward pass."""

    def __init__(self, work: Any) -> None:
        super().__init__()
        self._work, self._quiet = work, WithoutDropout()
        self.is_compiled = compiling.tunes_each_shape(work.tracked.model, work.code_of_the_step())

    def looking(self) -> Any:
        return self._work.left_as_it_is()

    @contextlib.contextmanager
    def _rehearsal(self, is_timed: bool = False) -> Iterator[None]:
        with self._work.tracked.peers.kept_out(), self._work.left_as_it_is():
            yield

    @contextlib.contextmanager
    def _as_a_cut(self, is_timed: bool = False) -> Iterator[RestorePoint]:
        work = self._work
        with self._rehearsal(is_timed):
            start, was_cut, work.is_cut = work.wider_restore_point(), work.is_cut, True
            try:
                yield start
            finally:
                work.is_cut = was_cut
                start.rewind()

    @contextlib.contextmanager
    def _comparing(self) -> Iterator[RestorePoint]:
        if not branches.can_be_seen():
            raise CannotTellError("a debugger is running")
        with collectives.refused(), self._as_a_cut() as start:
            yield start
        self.tolerance = self._quiet.tolerance
        if self._quiet.most_drawn > 1:  # one number may only decide whether to drop a layer
            raise DoesNotAddUpError("the step draws random numbers for each position")

    def _forward(self, batch: Batch, start: RestorePoint) -> dict[str, Any]:
        names = set(batch) if isinstance(batch, Mapping) else None
        with self._quiet, effects.without_lasting_writes(start), branches.lines_run() as lines:
            results = self._work.forward(batch)
        if names is not None and not names.issuperset(batch):
            raise DoesNotAddUpError("the step adds to its batch")
        self.seen.lines |= lines
        return results

    def outputs(self, together: Part, pieces: Sequence[Part]) -> tuple[Any, list[Any]]:
        def outputs_of(part: Part) -> Any:
            with torch.no_grad():
                results = self._forward(part.batch, start)
            self.seen.outlines.add(effects.outline_of(results, part.rows))
            return tensors.detached(self._work.outputs_in(results))

        with self._comparing() as start:
            found = list(map(outputs_of, pieces))
            row_shapes = {tuple(one.shape[1:] for one in arrays_in(output) if one.shape[1:]) for output in found[1:]}
            if len(row_shapes) > 1:
                raise DoesNotAddUpError("an output has an entry for each position")
            of_pieces = start.effects(waits=True)
            start.rewind()
            expected = outputs_of(together)
            if not effects.are_same_totals(start.effects(waits=True), of_pieces, self._quiet.tolerance):
                raise CannotTellError("the step keeps something of each pass")  # maybe only at its first call
        self.seen.effects |= of_pieces.keys()
        return expected, found

    @contextlib.contextmanager
    def timing(self, way: Way) -> Iterator[Callable[[Any], None]]:
        def run(batch: Batch) -> None:
            self._work.begin()
            self._pass(batch)
            for accelerator in started_accelerators():
                accelerator.synchronize()

        with self._work.recomputing(way), self._as_a_cut(is_timed=True):
            yield run

    def _pass(self, batch: Batch) -> None:
        with branches.lines_run():
            self._work.forward(batch)

    def bytes_of(self, batch: Batch) -> float:
        with self._as_a_cut(), torch.no_grad(), _BytesMade() as made:
            self._work.forward(batch)
        return made.nbytes


class _Pass(NamedTuple):
    loss: float
    gradients: dict[Any, Any]
    divisors: set[float]


def _divisors_in(nodes: set[Any]) -> set[float]:
    divisors = (float(divisor) for divisor in map(loss_graph.divisor_of, nodes) if divisor is not None)
    return {float(f"{divisor:.4g}") for divisor in divisors if math.isfinite(divisor)}


def _note_dead_ends(dead_ends: list[Any], passed_on: Sequence[Any], received: Sequence[Any]) -> None:
    """A node's hook. A term that this row's content turns off ends at a node that passes on only zeros."""
    received, passed_on = (
        [one for one in side if one is not None and not one.is_sparse] for side in (received, passed_on)
    )
    if received and passed_on:
        dead_ends.append(received[0].any() & ~torch.stack([one.any() for one in passed_on]).any())


class GradientProbe(StepProbe):
    """Runs the checks' passes, with gradients, for a `CheckedWork`."""

    has_gradients = True

    def _rehearsal(self, is_timed: bool = False) -> Any:
        return self._work.rehearsal(watches_weights=not is_timed)

    def _pass(self, batch: Batch) -> None:
        with branches.lines_run():
            loss = self._work.loss_of(batch)
        loss.backward()

    def _gradients(self, batch: Batch, start: RestorePoint) -> _Pass:
        output = self._forward(batch, start)["output"]
        if (loss := output and output["loss"]) is None or loss.grad_fn is None:
            raise CannotTellError("the row gave no loss")
        nodes, dead_ends = nodes_of(loss), list[Any]()
        divisors = _divisors_in(nodes)
        for node in nodes:
            if not (_WITH_A_WEIGHT.match(node.name()) or hasattr(node, "variable")):
                node.register_hook(functools.partial(_note_dead_ends, dead_ends))
        gradients = gradients_of(loss, self._work.tracked.gradients.weights, self._quiet)
        if any(dead_ends):
            raise CannotTellError("a term of the loss is 0 for this row, and may count the padding of others")
        return _Pass(float(loss.detach()), gradients, divisors)

    def require_same_gradient(self, padded: Any, trimmed: Sequence[Any]) -> None:
        with self._comparing() as start:
            passes = []
            for batch in (*trimmed, padded):
                passes.append(self._gradients(batch, start))
                start.rewind()
        *others, last = passes
        if not 0 < sum(float(gradient.norm()) for gradient in last.gradients.values()) < math.inf:
            raise CannotTellError("the rows gave no gradient")
        is_close = functools.partial(math.isclose, last.loss, rel_tol=self.tolerance**1.5)
        for other in others:
            # A mean over all positions shows in its divisor, however small its term still is.
            is_same = is_close(other.loss) and other.divisors == last.divisors
            if not (is_same and add_up(last.gradients, [other.gradients], [1], self.tolerance)):
                raise DoesNotAddUpError("the gradient depends on the padding")
