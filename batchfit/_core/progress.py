"""Shows the search: one live line in a terminal or a notebook. A log gets plain lines, if the search is slow."""

from __future__ import annotations

import time
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.text import Text

from batchfit._core.trial import Trial
from batchfit._core.units import format_bytes

_SECONDS_BETWEEN_UPDATES = 1.0
#: A log that stays silent for longer looks as if the job hangs.
_SLOW_SECONDS = 15.0


class Progress:
    def __init__(self, verbose: bool) -> None:
        self._verbose = verbose
        self._console = Console()
        self._live: Live | None = None
        self._notebook_cell: Any = None
        self._last_trial = ""
        self._started = self._last_update = self._last_logged = time.monotonic()
        self._held_back: list[str] = []
        #: Those that were not seen to start over. Only their replay has the rows that the scan drew.
        self.streams_drawn_from = 0

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._live:
            self._live.stop()
        if self._notebook_cell:
            self._notebook_cell.update({"text/plain": ""}, raw=True)
        self._live = self._notebook_cell = None

    def trying(self, label: str, size: int) -> None:
        self._show_live(f"trying {label} {size:,}{self._last_trial}")

    def tried(self, label: str, trial: Trial) -> None:
        peak = "" if trial.peak_bytes is None else f", peak {format_bytes(trial.peak_bytes)}"
        line = f"{label} {trial.batch_size:,}: {trial.outcome}{peak}, {trial.seconds:.1f} s"
        self._last_trial = f"  (last: {line})"
        if not self._show_live(line):
            self._log(line)

    def busy(self, doing: str) -> None:
        """Shows `doing` now and then, so a long loop may call it on every pass."""
        if time.monotonic() - self._last_update >= _SECONDS_BETWEEN_UPDATES:
            self._last_update = time.monotonic()
            if not self._show_live(doing) and self._last_update - self._last_logged >= _SLOW_SECONDS:
                self._log(doing)

    def _log(self, line: str) -> None:
        self._held_back.append(f"batchfit: {line}")
        if time.monotonic() - self._started >= _SLOW_SECONDS:
            self.say("\n".join(self._held_back))
            self._held_back, self._last_logged = [], time.monotonic()

    def say(self, text: str) -> None:
        if self._verbose:
            self.close()
            print(text, flush=True)

    def _show_live(self, doing: str) -> bool:
        if not self._verbose:
            return True
        line = f"batchfit: {doing}"
        if self._console.is_jupyter:
            from IPython.display import display

            self._notebook_cell = self._notebook_cell or display({"text/plain": ""}, raw=True, display_id=True)
            self._notebook_cell.update({"text/plain": line}, raw=True)
        elif self._console.is_terminal and not self._console.is_dumb_terminal:
            if self._live is None:
                # No refresh thread: it would need memory at the very moment when there is none.
                self._live = Live(console=self._console, transient=True, auto_refresh=False)
                with self._console:  # in one write: nothing would show the cursor again after SIGTERM
                    self._live.start()
                    self._console.show_cursor()
            self._live.update(Text(line), refresh=True)
        else:
            return False
        return True
