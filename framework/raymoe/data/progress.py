"""Tells the user how far a long read has come, on stderr. A short one prints nothing."""

import sys
import threading
import time
from typing import Self

from raymoe.output import write

QUIET_S = 2.0
REDRAW_S, PIPED_S = 0.2, 30.0


def tell(text: str) -> None:
    write(sys.stderr, f"{text}\n")


class Progress:
    """One line that a terminal redraws, and that a pipe gets now and then."""

    def __init__(self, doing: str, total_bytes: int) -> None:
        self._doing, self._total, self._done = doing, total_bytes, 0
        self._started = time.monotonic()
        self._due, self._shown = self._started + QUIET_S, False
        # A trial of a sweep has its own thread, and shares the terminal with the sweep's display.
        self._live = bool(sys.stderr and sys.stderr.isatty()) and threading.current_thread() is threading.main_thread()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if self._shown and failure is None:
            self._show(f"{self._total / 1e6:,.0f} MB in {time.monotonic() - self._started:,.0f} s")
        if self._shown and self._live:
            tell("")

    def advance(self, size: int) -> None:
        self._done += size
        if (now := time.monotonic()) >= self._due and self._done:
            self._due = now + (REDRAW_S if self._live else PIPED_S)
            rate = self._done / (now - self._started)
            left = max(self._total - self._done, 0) / rate
            wait = f"{left:.0f} s" if left < 120 else f"{left / 60:,.0f} min"
            self._show(f"{self._done / 1e6:,.0f} of {self._total / 1e6:,.0f} MB, {rate / 1e6:,.1f} MB/s, {wait} left")

    def _show(self, state: str) -> None:
        line, self._shown = f"{self._doing}: {state}", True
        write(sys.stderr, f"\r{line}\x1b[K" if self._live else f"{line}\n")
