"""Makes names from the user's model safe to show."""

from collections.abc import Sequence

_MOST_NAMES = 3


def printable(text: str) -> str:
    """A terminal would obey an escape in a layer's name, so control characters are spelt out."""
    return "".join(letter if letter.isprintable() or letter == "\n" else repr(letter)[1:-1] for letter in text)


def in_one_line(error: BaseException) -> str:
    """The error's message on one line, without the bold type that Keras puts in it."""
    return " ".join(str(error).replace("\x1b[1m", "").replace("\x1b[0m", "").split())


def listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMES
    *first, last = [*names[:_MOST_NAMES], f"{more:,} more"] if more > 1 else names
    return f"{', '.join(first)} and {last}" if first else last
