"""Knows which gradients a backward pass had added to when it failed.

What it added is right for the whole batch, and cannot be told from what earlier batches added. So it stays, and those
weights get nothing more when the batch is run again. A normal step then needs no copy of the gradients.
"""

import collections
import contextlib
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch


class Gradients:
    def __init__(self) -> None:
        #: How often each weight's gradient was added to since `begin`. Reentrant checkpoints may do so several times.
        self.added: collections.Counter[Any] = collections.Counter()
        self._at_begin: dict[Any, tuple[weakref.ref[Any], int]] = {}
        self._muted: collections.Counter[Any] = collections.Counter()
        # Not weak references, with which torch refuses to swap a weight.
        self._hooks: dict[Any, Any] = {}
        #: Those that had no shape yet at `begin`, and so could not be watched.
        self.lazy: list[Any] = []
        self._count = _Count(self.added)
        self.close = weakref.finalize(self, _remove, self._hooks)

    @property
    def weights(self) -> list[Any]:
        return [weight for weight in self._hooks if weight.requires_grad]

    def watch(self, weights: Iterable[Any]) -> None:
        """Frozen ones too, since they may thaw."""
        for weight in weights:
            can_train = weight.is_floating_point() or weight.is_complex()
            if is_lazy := torch.nn.parameter.is_lazy(weight):
                self.lazy.append(weight)
            if is_lazy or weight in self._hooks or not can_train or weight.is_inference():
                continue
            with requiring_gradients([weight], True):
                self._hooks[weight] = weight.register_post_accumulate_grad_hook(self._count)

    def watch_only(self, weights: Iterable[Any]) -> None:
        """Lets go of those that have been replaced."""
        kept = dict.fromkeys(weights)
        for weight in self._hooks.keys() - kept.keys():
            self._hooks.pop(weight).remove()
        self.watch(kept)

    def watch_new_weights(self) -> None:
        lazy, self.lazy = self.lazy, []
        self.watch(lazy)

    def begin(self) -> None:
        self.added.clear()
        self.watch_new_weights()
        gradients = ((weight, weight.grad) for weight in self._hooks)
        self._at_begin = {weight: (weakref.ref(grad), grad._version) for weight, grad in gradients if grad is not None}

    def take_back(self, step_clears_them: bool) -> dict[Any, int]:
        """Drops the gradients that a failed pass has made. Returns how often it added to those that were there."""
        remaining = {}
        for weight, count in self.added.items():
            earlier, version = self._at_begin.get(weight, (None, 0))
            if weight.grad is None or earlier is None or not (earlier() is weight.grad or weight.grad.requires_grad):
                weight.grad = None
            elif not (step_clears_them and weight.grad._version > version + count):
                remaining[weight] = count
        return remaining

    @contextlib.contextmanager
    def muted(self, counts: Mapping[Any, int]) -> Iterator[None]:
        """Inside, each backward pass adds nothing to these weights the first so many times. The graph is the same."""
        before = self._muted.copy()
        with contextlib.ExitStack() as hooks:
            for weight in counts.keys() - before.keys():
                hooks.enter_context(weight.register_hook(lambda gradient, weight=weight: self._mute(weight, gradient)))
            self._muted |= collections.Counter(counts)
            try:
                yield
            finally:
                self._muted = before

    def _mute(self, weight: Any, gradient: Any) -> Any:
        return torch.zeros_like(gradient) if self.added[weight] < self._muted[weight] else None

    def have_update_hooks(self) -> bool:
        """Whether a hook runs once a gradient is complete, as for an optimizer that steps in the backward pass."""
        hooks = (hook for weight in self.weights for hook in (weight._post_accumulate_grad_hooks or {}).values())
        return not all(isinstance(hook, _Count) for hook in hooks)

    def have_gradient_hooks(self) -> bool:
        """Whether a weight has a gradient hook. One that clips would clip each part's gradient by itself."""
        return any(len(weight._backward_hooks or ()) > (weight in self._muted) for weight in self.weights)

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[dict[Any, Any]]:
        """Inside, no weight has a gradient. Those that it yields are put back as they then are."""
        earlier = {weight: weight.grad for weight in self.weights}
        for weight in earlier:
            weight.grad = None
        try:
            yield earlier
        finally:
            for weight, gradient in earlier.items():
                weight.grad = gradient

    @contextlib.contextmanager
    def unmuted(self) -> Iterator[None]:
        muted, self._muted = self._muted, collections.Counter(dict.fromkeys(self._muted, 0))
        try:
            yield
        finally:
            self._muted = muted

    def add_unseen(self, loss: Any) -> None:
        """Does `loss.backward()` without the hooks through which DDP takes a gradient for complete."""
        # DDP may be reducing the gradient of a muted weight, so not even zeros are added to that.
        weights = [weight for weight in self.weights if not self._muted[weight]]
        gradients = list(torch.autograd.grad(loss, weights, allow_unused=True)) if weights else []
        for weight in reversed(weights):
            if (gradient := gradients.pop()) is not None:
                # Autograd may hand one tensor to several weights, so each gets a copy.
                weight.grad = _laid_out_as(weight, gradient) if weight.grad is None else weight.grad.add_(gradient)
                self.added[weight] += 1


class _Count:
    """A hook. It does not refer to its `Gradients`, which could then never be dropped."""

    def __init__(self, added: collections.Counter[Any]) -> None:
        self._added = added

    def __call__(self, weight: Any) -> None:
        self._added[weight] += 1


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


def nodes_of(loss: Any) -> set[Any]:
    seen, pending = set(), [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return seen


def leaves_of(loss: Any) -> list[Any]:
    """Every tensor that `loss.backward()` gives a gradient, whether it is in the model or not."""
    return [node.variable for node in nodes_of(loss) if hasattr(node, "variable")]


def drop_failed_graph() -> None:
    """On a CPU, what a failed backward pass had left to do stays queued, with its activations, until the next one."""
    with torch.inference_mode(False), torch.enable_grad():
        nothing = torch.empty(0, device="cpu", requires_grad=True)
        torch.autograd.grad(nothing.view(0), nothing, nothing.detach())
