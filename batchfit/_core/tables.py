"""Tables and summaries, as text and as HTML. Cells are never read as markup: they hold names from the user's model."""

import html
import io
from collections.abc import Sequence

from rich.console import Console
from rich.table import Column, Table

from batchfit._core.text import printable

#: A place in the user's code is not to be broken over lines.
_NEVER_WRAPS = 10_000


def table_lines(rows: Sequence[Sequence[str]], right_aligned: Sequence[int]) -> list[str]:
    columns = [Column(justify="right" if index in right_aligned else "left") for index in range(len(rows[0]))]
    table = Table(*columns, box=None, show_header=False, padding=(0, 0, 0, 2))
    for row in rows:
        table.add_row(*map(printable, row))
    text = io.StringIO()
    Console(file=text, width=_NEVER_WRAPS, markup=False, emoji=False, no_color=True, force_jupyter=False).print(table)
    return [line.rstrip() for line in text.getvalue().splitlines()]


def as_html(headline: str, *lines: str) -> str:
    body = html.escape("\n".join(lines))
    return f'<summary><b>{html.escape(headline)}</b></summary><pre style="white-space:pre-wrap">{body}</pre>'
