"""What a run that is continued must know of its first search, to keep the size and scale the rate once."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

from batchfit._core.result import Result


@dataclass(frozen=True)
class Record:
    """Each integration stores it where its framework's saved files have room."""

    batch_size: int
    effective_batch_size: int
    accumulation_steps: int
    base_batch_size: int | None = None
    lr_factor: float = 1.0
    warmup_steps: int = 0

    @classmethod
    def of(cls, result: Result, warmup_steps: int, **more: Any) -> Self:
        sizes = (result.batch_size, result.effective_batch_size, result.accumulation_steps, result.base_batch_size)
        return cls(*sizes, result.lr_factor, warmup_steps, **more)
