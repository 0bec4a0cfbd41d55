"""Amounts, as people write and read them."""

import math
import numbers
import re

from batchfit._core.errors import InputError

_AMOUNT = re.compile(r"(\d+\.?\d*(?:e\d+)?|\.\d+)\s*(%|[kmgt]i?b?|b|bytes|)")
_SMALLEST_BUDGET = 1024


def parse_bytes(amount: object, total: int | None, name: str = "memory_limit") -> int:
    """Bytes from a number or from text. A percentage is a share of `total`."""

    def refuse(cause: str) -> InputError:
        return InputError(f'{name}={amount!r} {cause}. Give bytes, or text such as "24GiB", "16 gb" or "80%".')

    if isinstance(amount, numbers.Real) and not isinstance(amount, bool) and math.isfinite(amount):
        count = float(amount)
    elif isinstance(amount, str) and (match := _AMOUNT.fullmatch(amount.strip().lower())):
        count, unit = float(match[1]), match[2]
        if unit == "%":
            if not 0 < count <= 100:
                raise refuse("is not a share between 0 and 100%")
            if total is None:
                raise refuse("is a share of a device whose size is not known")
            count *= total / 100
        elif unit[:1] in ("k", "m", "g", "t"):
            count *= (1024 if "i" in unit else 1000) ** ("kmgt".index(unit[0]) + 1)
    else:
        raise refuse("is not an amount of memory")
    if count < _SMALLEST_BUDGET:
        raise refuse("is less than 1 KiB, so its unit is probably missing")
    return int(count)


def format_bytes(count: float | None) -> str:
    if count is None:
        return "not known"
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        scaled = count / 1024**power
        if abs(scaled) >= 1:
            return f"{scaled:,.0f} {unit}" if abs(scaled) >= 100 else f"{scaled:.3g} {unit}"
    return f"{count:.0f} B"


def counted(count: float, noun: str) -> str:
    number = f"{count:,}" if isinstance(count, int) else f"{count:.3g}"
    return f"{number} {noun}" if count == 1 else f"{number} {noun}s"
