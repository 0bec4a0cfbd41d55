"""Rehearses a torch step on padded and on trimmed rows."""

import contextlib
import functools
import math
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch

from batchfit._backends.torch import collectives, compiling, tensors
from batchfit._backends.torch.comparison import HALF_PRECISION_SCALE, add_up
from batchfit._backends.torch.observing import folded
from batchfit._backends.torch.rehearsal import EagerMode, WithoutDropout, tensors_in
from batchfit._backends.torch.state import started_accelerators
from batchfit._backends.torch.structure import Node, copy_of_graph
from batchfit._recovery.probe import CannotTellError, Probe
from batchfit._recovery.way import Way
from batchfit._recovery.work import DoesNotAddUpError

_WRITES_FOR_ITSELF = re.compile(r"importlib|logging|warnings")


class _WritesError(BaseException):
    """No handler of the step's is to catch it."""


def _stop_writes(frame: FrameType, event: str, function: Any) -> None:
    if event == "c_call" and function.__name__.startswith(("write", "print", "tofile")):
        callers: Any = frame
        while callers and not _WRITES_FOR_ITSELF.search(callers.f_globals.get("__name__") or ""):
            callers = callers.f_back
        if callers is None:
            raise _WritesError


@contextlib.contextmanager
def _without_writes() -> Iterator[None]:
    """Lines in a file could not be taken back, and parts would write them in another order."""
    if sys.getprofile():
        raise CannotTellError("a profiler is running")
    sys.setprofile(_stop_writes)
    try:
        yield
    except _WritesError:
        raise DoesNotAddUpError("the step writes to a file") from None
    finally:
        sys.setprofile(None)


class _BytesMade(EagerMode):
    nbytes = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = operation(*args, **(kwargs or {}))
        if not getattr(operation, "is_view", False):
            self.nbytes += sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(output))
        return output


class StepProbe(Probe):
    """For a `TorchWork`, which has no backward pass."""

    def __init__(self, work: Any, functions: Sequence[Any]) -> None:
        self._work, self._quiet = work, WithoutDropout()
        self.is_compiled = compiling.tunes_each_shape(work.tracked.model, functions)

    def looking(self) -> Any:
        return self._work.left_as_it_is()

    @contextlib.contextmanager
    def _rehearsal(self, is_timed: bool = False) -> Iterator[None]:
        with self._work.tracked.peers.kept_out(), self._work.left_as_it_is():
            yield

    @contextlib.contextmanager
    def _comparing(self) -> Iterator[None]:
        with collectives.refused(), self._rehearsal(), _without_writes():
            yield
        self.tolerance = self._quiet.tolerance
        if self._quiet.most_drawn > 1:  # one number may only decide whether to drop a layer
            raise DoesNotAddUpError("the step draws random numbers for each position")

    def outputs(self, together: Any, pieces: Sequence[Any]) -> tuple[Any, list[Any]]:
        work = self._work

        def outputs_of(batch: Any) -> Any:
            with self._quiet, torch.no_grad():
                return tensors.detached(work.outputs_of(batch))

        with self._comparing():
            start, found = work.restore_point(), list(map(outputs_of, pieces))
            if len({tuple(one.shape[1:] for one in tensors_in(output) if one.ndim > 1) for output in found[1:]}) > 1:
                raise DoesNotAddUpError("an output has an entry for each position")
            after_pieces = work.restore_point()
            start.rewind()
            expected = outputs_of(together)
            if not work.restore_point().is_like(after_pieces, self._quiet.tolerance, work.logs_each_pass):
                raise DoesNotAddUpError("the step keeps something of each pass")
        return expected, found

    @contextlib.contextmanager
    def timing(self, way: Way) -> Iterator[Callable[[Any], None]]:
        def run(batch: Any) -> None:
            self._work.begin()
            self._pass(batch)
            for accelerator in started_accelerators():
                accelerator.synchronize()

        with self._work.recomputing(way), self._rehearsal(is_timed=True):
            yield run

    def _pass(self, batch: Any) -> None:
        self._work.forward(batch)

    def bytes_of(self, batch: Any) -> float:
        with self._rehearsal(), torch.no_grad(), _BytesMade() as made:
            self._work.forward(batch)
        return made.nbytes


class _Pass(NamedTuple):
    loss: float
    gradients: dict[Any, Any]
    divisors: set[float]


def _divisors_in(graph: Node) -> set[float]:
    seen, pending = {graph}, [graph]
    while pending:
        pending += (children := {child for child in pending.pop().children if child} - seen)
        seen |= children
    return {float(f"{node.divisor:.4g}") for node in seen if node.divisor and math.isfinite(node.divisor)}


class GradientProbe(StepProbe):
    """For a `CheckedWork`."""

    has_gradients = True

    def _rehearsal(self, is_timed: bool = False) -> Any:
        return self._work.rehearsal(watches_weights=not is_timed)

    def _pass(self, batch: Any) -> None:
        with self._work.noting_lines():
            loss = self._work.loss_of(batch)
        loss.backward()

    def _gradients(self, batch: Any) -> _Pass:
        with self._quiet:
            if (loss := self._work.loss_of(batch)) is None or loss.grad_fn is None:
                raise CannotTellError("the rows gave no loss")
            divisors = _divisors_in(copy_of_graph(loss))
            (loss * HALF_PRECISION_SCALE if self._quiet.has_float16 else loss).backward()
        gradients = {one: folded(one.grad) for one in self._work.tracked.gradients.weights if one.grad is not None}
        for weight in gradients:
            weight.grad = None
        return _Pass(float(loss.detach()), gradients, divisors)

    def require_same_gradient(self, padded: Any, trimmed: Sequence[Any]) -> None:
        with self._comparing():
            start, passes = self._work.restore_point(), []
            for batch in (*trimmed, padded):
                passes.append(self._gradients(batch))
                start.rewind()
        *others, own = passes
        if not 0 < sum(float(gradient.norm()) for gradient in own.gradients.values()) < math.inf:
            raise CannotTellError("the rows gave no gradient")
        is_close = functools.partial(math.isclose, own.loss, rel_tol=self.tolerance**1.5)
        for other in others:
            # A mean over all positions shows in its divisor, however small its term still is.
            is_same = is_close(other.loss) and other.divisors == own.divisors
            if not (is_same and add_up(own.gradients, [other.gradients], [1], self.tolerance)):
                raise DoesNotAddUpError("the gradient depends on the padding")
