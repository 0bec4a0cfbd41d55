"""The helpers that apply a result, and the leak watch."""

from typing import Any, Literal, TypeVar

from batchfit._backends import registry
from batchfit._core.errors import InputError, warn
from batchfit._core.options import Options, Scaling, as_count
from batchfit._core.result import Result
from batchfit._data.data import Data
from batchfit._data.views import detached
from batchfit._explain.leaks import Watcher
from batchfit._plan.rates import RateRule, rule_for

Source = TypeVar("Source")


def scale_learning_rate(
    optimizer: Any,
    result: Result | None = None,
    *,
    base_batch_size: int | None = None,
    effective_batch_size: int | Literal["keep"] | None = None,
    lr_scaling: Scaling = "auto",
    max_lr_factor: float | None = None,
) -> float:
    """Scale a torch or Keras optimizer's rate in place, in every group and along its schedules.

    Pass a `result`, or both batch sizes. Keywords given beside a result replace what it holds.
    Returns the factor, which is 1 for `effective_batch_size="keep"`. Schedules keep their lengths.

    Args:
        optimizer: A torch or Keras optimizer.
        result: What `find_max_batch` returned.
        base_batch_size: The effective batch that the rate was tuned for.
        effective_batch_size: The samples per update that the run will have.
        lr_scaling: As in `find_max_batch`.
        max_lr_factor: A ceiling on the factor. Without one, only the result's applies.
    """
    if result is not None and not isinstance(result, Result):
        raise InputError(f"result={result!r} is not what find_max_batch() returns. Name the batch sizes as keywords.")
    if result is None and not (base_batch_size and effective_batch_size) and effective_batch_size != "keep":
        raise InputError("Pass a result, or both base_batch_size= and effective_batch_size=.")
    given = Options(
        base_batch_size=base_batch_size,
        effective_batch_size=effective_batch_size,
        lr_scaling=lr_scaling,
        max_lr_factor=max_lr_factor,
    )
    for framework in registry.loaded():
        if facts := framework.optimizer_facts(optimizer):
            break
    else:
        raise InputError(
            f"{type(optimizer).__name__} is not a torch or Keras optimizer. Multiply its rate by lr_factor."
        )
    if given.effective_batch_size == "keep":
        return 1.0
    overrides = base_batch_size or effective_batch_size or max_lr_factor or lr_scaling != "auto"
    if result is not None and not overrides and not result.lr_rule_is_open:
        factor = result.lr_factor
    else:
        base = given.base_batch_size or (result.base_batch_size if result else None)
        effective = given.effective_batch_size or (result.effective_batch_size if result else 0)
        ceiling = max_lr_factor or (result.max_lr_factor if result else None)
        factor, reason = RateRule(base, lr_scaling, facts, ceiling).change(effective)
        if base is None or (lr_scaling == "auto" and rule_for(facts) is None):
            warn(f"The learning rate is unchanged: {reason}.")
    framework.scale(optimizer, factor)
    return factor


def rebatch(data: Source, batch_size: int | Result) -> Source:
    """The same `DataLoader`, `tf.data.Dataset` or `PyDataset` at another batch size. The original is kept."""
    size = as_count("batch_size", batch_size.batch_size if isinstance(batch_size, Result) else batch_size)
    known = registry.batched(data)
    if known and (known.fixed or known.resized):
        return _checked_copy(known, size, type(data).__name__.lstrip("_"))
    raise InputError(
        f"{type(data).__name__} has no batches to resize. rebatch() takes a DataLoader, a tf.data.Dataset or a "
        "PyDataset; with arrays, pass the size to whatever batches them."
    )


def _checked_copy(known: Data, size: int, kind: str) -> Any:
    reason = known.fixed
    if not reason and size != known.batch_size and (mismatch := known.check(size, False)):
        reason = mismatch.reason
    if reason or not known.resized:
        raise InputError(f"This {kind} cannot be resized: {reason}. Make it anew at batch size {size:,}.")
    return detached(known.resized(size))


def watch() -> Watcher:
    """Watch a hand-written loop for leaks: `with batchfit.watch() as watcher:`, then `watcher.step()` each step.

    It warns once, with `MemoryLeakWarning`, and never waits for the device.
    """
    return Watcher(registry.devices_in_use)
