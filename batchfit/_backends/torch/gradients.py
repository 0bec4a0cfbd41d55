"""Knows which gradients a backward pass had finished when it failed.

Such a gradient is right for the whole batch, and cannot be told from what earlier batches added to it. So it stays,
and the batch's parts are run for the other weights only.
"""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch


class Gradients:
    def __init__(self) -> None:
        #: The weights that have got their gradient since it was last cleared.
        self.finished: set[Any] = set()
        # Not weak references, with which torch refuses to swap a weight.
        self._hooks: dict[Any, Any] = {}
        self.close = weakref.finalize(self, _remove, self._hooks)

    @property
    def weights(self) -> list[Any]:
        return [weight for weight in self._hooks if weight.requires_grad]

    def watch(self, weights: Iterable[Any]) -> None:
        """Frozen ones too, since they may thaw."""
        for weight in weights:
            can_train = weight.is_floating_point() or weight.is_complex()
            if weight in self._hooks or not can_train or weight.is_inference() or torch.nn.parameter.is_lazy(weight):
                continue
            with requiring_gradients([weight], True):
                self._hooks[weight] = weight.register_post_accumulate_grad_hook(self.finished.add)

    def watch_only(self, weights: Iterable[Any]) -> None:
        """Lets go of those that have been replaced."""
        kept = dict.fromkeys(weights)
        for weight in self._hooks.keys() - kept.keys():
            self._hooks.pop(weight).remove()
        self.watch(kept)

    def add_unseen(self, loss: Any) -> None:
        """As `loss.backward()`, but without the hooks through which DDP takes a gradient for complete."""
        weights = self.weights
        gradients = list(torch.autograd.grad(loss, weights, allow_unused=True))
        for weight in reversed(weights):
            if (gradient := gradients.pop()) is not None:
                # Autograd may hand one tensor to several weights, so each gets a copy.
                weight.grad = _laid_out_as(weight, gradient) if weight.grad is None else weight.grad.add_(gradient)
                self.finished.add(weight)


def _laid_out_as(weight: Any, gradient: Any) -> Any:
    return gradient.clone() if gradient.is_sparse else torch.empty_like(weight).copy_(gradient)


def _remove(hooks: dict[Any, Any]) -> None:
    for hook in hooks.values():
        hook.remove()


@contextlib.contextmanager
def requiring_gradients(weights: Iterable[Any], are_required: bool) -> Iterator[None]:
    changed = [weight for weight in weights if weight.requires_grad != are_required]
    for weight in changed:
        weight.requires_grad_(are_required)
    try:
        yield
    finally:
        for weight in changed:
            weight.requires_grad_(not are_required)


def leaves_of(loss: Any) -> list[Any]:
    """Every tensor that `loss.backward()` gives a gradient, whether it is in the model or not."""
    seen, pending = set(), [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]
