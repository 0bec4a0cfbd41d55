"""torch's schedulers, and anything that steps like one: finding them, running them ahead, and scaling torch's own."""

import contextlib
import gc
import io
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from batchfit._backends.torch.state import TorchSaver, reachable
from batchfit._trial.snapshot import Snapshot

_GROUP_RATES = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr")
#: The rates from which torch's schedulers work out the next one.
SETTINGS = ("base_lrs", "max_lrs", "min_lrs", "eta_min")


def _chained_by(scheduler: Any) -> Sequence[Any]:
    chains = torch.optim.lr_scheduler.SequentialLR | torch.optim.lr_scheduler.ChainedScheduler
    return scheduler._schedulers if isinstance(scheduler, chains) else ()


def with_parts(schedulers: Iterable[Any]) -> list[Any]:
    """Schedulers, and those that they chain."""
    found = [part for scheduler in schedulers for part in (scheduler, *with_parts(_chained_by(scheduler)))]
    return list({id(part): part for part in found}.values())


def outermost(schedulers: Sequence[Any]) -> list[Any]:
    parts = {id(part) for scheduler in schedulers for part in with_parts([scheduler])[1:]}
    return list({id(scheduler): scheduler for scheduler in schedulers if id(scheduler) not in parts}.values())


def _steps_like_a_scheduler(kind: type) -> bool:
    names = {name for base in kind.__mro__ for name in vars(base)}
    return names >= {"step", "state_dict"} and "zero_grad" not in names


def schedulers_of(optimizer: torch.optim.Optimizer, among: Sequence[Any] | None = None) -> list[Any]:
    """An optimizer does not know its schedulers. They are told by its groups, which its wrappers share."""
    if among is None:
        # The search takes a moment, and each scheduler leaves this mark.
        among = gc.get_objects() if "initial_lr" in optimizer.param_groups[0] else []
    kinds = set(filter(_steps_like_a_scheduler, set(map(type, among))))
    return [
        candidate
        for candidate in among
        if type(candidate) in kinds
        and getattr(getattr(candidate, "optimizer", None), "param_groups", None) is optimizer.param_groups
    ]


def _rates_of(optimizers: Iterable[torch.optim.Optimizer]) -> list[float]:
    return [float(group.get("lr") or 0) for optimizer in optimizers for group in optimizer.param_groups]


def live_rate(optimizer: torch.optim.Optimizer) -> float:
    return _rates_of([optimizer])[0]


class Ramp:
    """Lowers rates for one update of a warm-up. In between they are whole, so no scheduler or checkpoint sees it."""

    def __init__(self, spans_user_code: bool) -> None:
        """Without `spans_user_code`, only the optimizer's step runs between `lower` and `lift`."""
        self._spans_user_code = spans_user_code
        self._lowered: dict[Any, list[tuple[dict[str, Any], Any, Any]]] = {}

    def lower(self, optimizer: torch.optim.Optimizer, share: float) -> None:
        self.lift(optimizer)
        groups = [group for group in optimizer.param_groups if group.get("lr") is not None]
        self._lowered[optimizer] = [(group, group["lr"], group["lr"] * share) for group in groups]
        for group, _, lowered in self._lowered[optimizer]:
            group["lr"] = lowered

    def lift(self, only: torch.optim.Optimizer | None = None) -> tuple[float, float] | None:
        """A rate that the user's code has set meanwhile stays. It is returned, with the one that it replaced."""
        replaced = None
        for optimizer in list(self._lowered) if only is None else [only]:
            for group, whole, lowered in self._lowered.pop(optimizer, ()):
                if group["lr"] is lowered or not self._spans_user_code:
                    group["lr"] = whole
                else:
                    replaced = replaced or (float(group["lr"]), float(lowered))
        return replaced


def multiply(holder: dict[str, Any], names: Iterable[str], factor: float) -> None:
    for name in names:
        if (value := holder.get(name)) is not None and factor != 1:
            holder[name] = [rate * factor for rate in value] if isinstance(value, list) else value * factor


def scale(optimizer: torch.optim.Optimizer, schedulers: Iterable[Any], factor: float) -> None:
    """Multiply every group's rate, now and at each later step of a schedule that keeps its rates as torch's do."""
    for group in optimizer.param_groups:
        multiply(group, _GROUP_RATES, factor)
    for scheduler in with_parts(schedulers):
        multiply(vars(scheduler), (*SETTINGS, "_last_lr"), factor)


def saved_but_for_weights(*roots: object) -> Snapshot:
    """Enough to undo building or stepping a scheduler, without the cost of copying a model."""
    snapshot = Snapshot([TorchSaver()])
    for value in reachable(roots):
        if torch.is_tensor(value) and (torch.nn.parameter.is_lazy(value) or value.numel() > 1):  # type: ignore[attr-defined]
            snapshot.skip(value)
    for root in roots:
        snapshot.add(root, is_root=True)
    return snapshot


def preview(
    optimizers: Sequence[torch.optim.Optimizer],
    schedulers: Sequence[Any],
    advance: Callable[[int], object],
    count: int,
    factor: float = 1.0,
    also_changed: Iterable[Any] = (),
) -> list[list[float]] | None:
    """The next `count` rates, after `scale`, with `advance(steps so far)` between them. None if that fails."""
    with (
        saved_but_for_weights(*optimizers, *schedulers, *also_changed),
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        for optimizer in optimizers:
            scale(optimizer, schedulers_of(optimizer, schedulers), factor)
        seen = [_rates_of(optimizers)]
        try:
            for done in range(1, count):
                advance(done)
                seen.append(_rates_of(optimizers))
        except Exception:  # it needs a metric or an argument, or has run past its end
            return None
    return seen
