"""torch's optimizers: what they are, and making their state appear."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from batchfit._backends.torch.schedules import with_parts
from batchfit._backends.torch.wrappers import bare
from batchfit._core.errors import InputError
from batchfit._plan.run import OptimizerFacts


def facts(optimizer: torch.optim.Optimizer, schedulers: Iterable[Any] = ()) -> OptimizerFacts:
    group = optimizer.param_groups[0] if optimizer.param_groups else {}
    peaks = [part.max_lrs[0] for part in with_parts(schedulers) if hasattr(part, "max_lrs")]
    rate = next(iter(peaks), group.get("max_lr", group.get("initial_lr", group.get("lr"))))
    lineage = tuple(kind.__name__ for kind in type(bare(optimizer)).__mro__)
    has_momentum = bool(group.get("momentum"))
    return OptimizerFacts(lineage, None if rate is None else float(rate), has_momentum, group.get("lr") is None)


def reset_loss_scale(scaler: Any) -> None:
    """A scaler starts so high that its first steps overflow and are skipped; a trial needs a real update."""
    scaler._init_scale = 1.0
    if scaler._scale is not None:
        scaler._scale.fill_(1.0)


@contextlib.contextmanager
def _inference_mode_named() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        lacks_gradients = torch.is_inference_mode_enabled() and "require grad" in str(error)
        if not (lacks_gradients or "inference tensor" in str(error).lower()):
            raise
        raise InputError(
            "A train step needs gradients, and torch.inference_mode() is on, or made the model or the data. "
            "Make them and search outside that block, or pass training=False to size inference."
        ) from error


@contextlib.contextmanager
def ensuring_state(optimizers: Sequence[torch.optim.Optimizer]) -> Iterator[None]:
    """After a step that skipped an optimizer (overflow, accumulation, taking turns), update it all the same."""
    waiting = {id(optimizer): optimizer for optimizer in map(bare, optimizers) if not optimizer.state}
    with _inference_mode_named(), contextlib.ExitStack() as hooks:
        for optimizer in waiting.values():
            hooks.enter_context(optimizer.register_step_post_hook(lambda stepped, *_: waiting.pop(id(stepped), None)))
        yield
    for optimizer in waiting.values():
        weights = [weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad]
        gradients = [weight.grad for weight in weights]
        nothing_yet = all(gradient is None for gradient in gradients)
        for weight in weights:
            if nothing_yet:
                weight.grad = torch.zeros_like(weight)
            elif weight.grad is not None:
                weight.grad.zero_()
        if weights and not isinstance(optimizer, torch.optim.LBFGS | torch.optim.SparseAdam):
            with warnings.catch_warnings(action="ignore"):
                optimizer.step()
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
