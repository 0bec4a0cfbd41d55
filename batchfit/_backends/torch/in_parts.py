"""A torch step that can be run in parts, so that what it does beside computing gradients happens once."""

import abc
import contextlib
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from batchfit._backends import registry
from batchfit._backends.torch import tensors
from batchfit._backends.torch.anatomy import has_batch_norm
from batchfit._backends.torch.gradients import Gradients, requiring_gradients
from batchfit._backends.torch.peers import peers_of
from batchfit._backends.torch.state import TorchSaver
from batchfit._recovery.intact import fresh
from batchfit._recovery.merging import Path, Rules, numbers_in
from batchfit._recovery.parts import Part
from batchfit._recovery.work import Work
from batchfit._trial.oom import Verdict, classify
from batchfit._trial.snapshot import Snapshot

LOSS: Path = ("output", "loss")
#: They would blur the comparison of some rows with their pieces.
_NOISY_LAYERS = (torch.nn.modules.dropout._DropoutNd, torch.nn.modules.batchnorm._BatchNorm)


class Tracked:
    """A model, with what is noted of each step in case it fails."""

    def __init__(self, model: Any, unchanging: Iterable[Any] = ()) -> None:
        """`unchanging` is what a step can reach, and is too large to save for nothing."""
        self._unchanging = list(unchanging)
        self.model, self.gradients, self.peers = model, Gradients(), peers_of(model)
        self.metrics = [part for part in model.modules() if registry.is_instance(part, "torchmetrics", "Metric")]

    @contextlib.contextmanager
    def left_as_it_is(self, roots: Iterable[Any]) -> Iterator[None]:
        """But for weights and their gradients."""
        snapshot = Snapshot([TorchSaver()])
        for skipped in (*self.model.parameters(), *self.gradients.weights, *self._unchanging):
            snapshot.skip(skipped)
        with snapshot:
            for root in roots:
                snapshot.add(root, is_root=True)
            yield

    def close(self) -> None:
        self.gradients.close()
        self.peers.close()


class TorchWork(Work):
    """Subclasses call `begin` before `whole` runs the step, and set `has_run_forward` when its forward pass ends."""

    def __init__(self, tracked: Tracked, module: Any) -> None:
        """`module` is what the step may change: the model without DDP's wrapper, or a trainer that holds it."""
        self.tracked, self._module = tracked, module
        self.has_run_forward = False
        tracked.peers.begin_batch()

    def has_batch_norm(self) -> bool:
        return has_batch_norm(self.tracked.model)

    @abc.abstractmethod
    def forward(self, batch: Any) -> dict[str, Any]:
        """All that the step gives for a part. What it returns is under "output"."""

    def begin(self) -> None:
        self.has_run_forward = False
        self.tracked.gradients.finished.clear()
        self._updates = [metric.update_count for metric in self.tracked.metrics]

    def in_parts(self) -> contextlib.AbstractContextManager[object]:
        return self.tracked.peers.alone()

    @contextlib.contextmanager
    def without_trace(self) -> Iterator[None]:
        with self.tracked.left_as_it_is([self._module]):
            for layer in self.tracked.model.modules():
                if isinstance(layer, _NOISY_LAYERS):
                    layer.training = False
            yield

    def numbers(self, part: Part) -> Mapping[Path, float]:
        try:
            return self._numbers(part, with_gradients=False)
        except RuntimeError as error:
            if classify(error) is not Verdict.UNRELATED or not torch.is_grad_enabled():
                raise
        return self._numbers(part, with_gradients=True)  # as a gradient penalty needs

    def numbers_in(self, result: Any) -> Mapping[Path, float]:
        return dict(numbers_in(result))

    def _numbers(self, part: Part, with_gradients: bool) -> Mapping[Path, float]:
        with torch.set_grad_enabled(with_gradients):
            try:
                return dict(numbers_in(self.forward(fresh(part.batch))))
            finally:
                torch.clear_autocast_cache()  # it would serve weights that have no graph

    def run(self, part: Part, batch: Part, rules: Rules) -> Any:
        self.begin()
        self.tracked.peers.begin_part()
        return self.forward(fresh(part.batch))

    def after_error(self, error: Exception) -> contextlib.AbstractContextManager[object]:
        finished = list(self.tracked.gradients.finished)
        if self.has_run_forward:  # then statistics, metrics and lists have had all of these rows
            return self._redoing(finished, [self._module])
        failed_in = {id(frame.f_locals.get("self")) for frame, _ in traceback.walk_tb(error.__traceback__)}
        counts = zip(self.tracked.metrics, self._updates, strict=True)
        updated = [metric for metric, count in counts if metric.update_count != count and id(metric) not in failed_in]
        return self._redoing(finished, updated)

    @contextlib.contextmanager
    def _redoing(self, finished: list[Any], complete: list[Any]) -> Iterator[None]:
        unchanged = self.tracked.left_as_it_is(complete) if complete else contextlib.nullcontext()
        with unchanged, requiring_gradients(finished, False):
            yield


class GradientWork(TorchWork):
    """Adds a batch's gradients to those that the weights have."""

    loss = LOSS

    def __init__(self, tracked: Tracked, module: Any, backward: Callable[[Any], None], scaled: Callable[[Any], Any]):
        """`scaled` gives what `backward` is to be called on, for the loss of a whole batch."""
        super().__init__(tracked, module)
        self._backward, self._scaled = backward, scaled
        self._reached: set[Any] = set()

    def run(self, part: Part, batch: Part, rules: Rules) -> Any:
        results, gradients = super().run(part, batch, rules), self.tracked.gradients
        self.has_run_forward = True
        share = rules.share(LOSS, part, batch)
        loss = results["output"] and results["output"]["loss"]
        if loss is not None and loss.requires_grad and share:
            backward = gradients.add_unseen if self.tracked.peers.expects_gradients else self._backward
            try:
                backward(self._scaled(loss * share))
            finally:
                self._reached |= gradients.finished
        return tensors.detached(results)

    def stand_in(self, loss: Any) -> Any:
        """For the whole batch's loss, once its gradients are there."""
        self.tracked.gradients.watch(self.tracked.model.parameters())
        return self.tracked.peers.stand_in(loss, self._reached)
