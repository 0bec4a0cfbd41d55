"""For a single row that fits in no way: how long it could be."""

import math
from collections.abc import Callable

#: The length is found to this share of itself.
_CLOSELY = 1 / 8
#: If a row that is this many times shorter does not fit, length is not the cause.
_SHORT = 64


def longest_that_fits(length: int, fits: Callable[[int], bool]) -> int:
    """Bisects for the longest row below `length` that fits. 0 if a short one does not fit either."""
    low, high = max(1, length // _SHORT), length
    if not fits(low):
        return 0
    while high - low > max(1, _CLOSELY * low):
        middle = max(low + 1, math.isqrt(low * high))
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def on_a_long_row(row: str, length: int, fitting: int) -> str:
    would_fit = f" A length of {fitting:,} would fit: truncate or split longer rows." if fitting else ""
    return f"{row} has a length of {length:,}, and does not fit even by itself.{would_fit}"
