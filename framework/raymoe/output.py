"""Writes to a terminal, pipe or log that may be gone or full. Losing the text must not cost the run."""

import contextlib
import importlib.util
import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, Self, TextIO

QUIET_S, PIPED_S = 2.0, 30.0  # before progress shows, and between its lines in a pipe
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_dropping = threading.RLock()


def write(stream: TextIO | None, text: str) -> OSError | None:
    """Returns what kept the text from being written. Later text is tried again, as a disk may have room by then."""
    if stream is None or stream.closed:
        return None
    try:
        stream.write(text)
        stream.flush()
    except OSError as error:
        _drop_unwritten(stream)
        return error
    return None


def tell(text: str) -> None:
    write(sys.stderr, f"{escaped(text)}\n")


def escaped(text: str) -> str:
    """Users' text, with nothing in it that a terminal would obey. Lines and tabs stay."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def printable(text: str) -> str:
    """Likewise for a cell of a table, which has one line."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


@contextlib.contextmanager
def escaping_stdout() -> Iterator[None]:
    """For a command that prints plain text. A pipe gets it as it is."""
    guarded: Any = _Escaping(sys.stdout) if sys.stdout and sys.stdout.isatty() else sys.stdout
    with contextlib.redirect_stdout(guarded):
        yield


class _Escaping:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._stream.write(escaped(text))
        return len(text)


class Progress:
    """How far a long read has come, on stderr: rich's bar on a terminal, and elsewhere a line now and then."""

    def __init__(self, doing: str, total_bytes: int) -> None:
        self._doing, self._total, self._done = doing, total_bytes, 0
        self._started = time.monotonic()
        self._due, self._told = self._started + QUIET_S, False
        self._bar: Any = None
        # A trial of a sweep has its own thread, and shares the terminal with the sweep's display.
        self._live = sys.stderr and sys.stderr.isatty() and threading.current_thread() is threading.main_thread()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if self._bar:
            self._bar.stop()
        if (self._bar or self._told) and failure is None:
            tell(f"{self._doing}: {self._total / 1e6:,.0f} MB in {time.monotonic() - self._started:,.0f} s")

    def advance(self, size: int) -> None:
        self._done += size
        if self._bar:
            self._bar.advance(self._bar.task_ids[0], size)
        elif (now := time.monotonic()) >= self._due and self._done and not self._start_bar():
            self._due, self._told, rate = now + PIPED_S, True, self._done / (now - self._started)
            left = max(self._total - self._done, 0) / rate
            wait = f"{left:.0f} s" if left < 120 else f"{left / 60:,.0f} min"
            amount = f"{self._done / 1e6:,.0f} of {self._total / 1e6:,.0f} MB"
            tell(f"{self._doing}: {amount}, {rate / 1e6:,.1f} MB/s, {wait} left")

    def _start_bar(self) -> bool:
        if not (self._live and importlib.util.find_spec("rich")):
            return False
        from rich import console, progress

        columns = progress.DownloadColumn(), progress.TransferSpeedColumn(), progress.TimeRemainingColumn()
        title, terminal = progress.TextColumn("{task.description}", markup=False), console.Console(stderr=True)
        if not terminal.is_interactive:  # TERM=dumb, where rich would show nothing until the end
            return False
        self._bar = progress.Progress(
            title, progress.BarColumn(), *columns, console=terminal, transient=True, redirect_stdout=False
        )
        self._bar.add_task(self._doing, total=self._total, completed=self._done)
        self._bar.start()
        return True


@contextlib.contextmanager
def expendable_output() -> Iterator[None]:
    """For a command that trains: whoever writes to stdout or stderr, libraries included, meets no error."""
    for descriptor in range(3):  # a closed one would be given to the next file that is opened, and the log with it
        try:
            os.fstat(descriptor)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    with open(os.devnull, "w") as nowhere:
        out: Any = _Expendable(sys.stdout or nowhere)
        err: Any = _Expendable(sys.stderr or nowhere)
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            yield


class _Expendable:
    def __init__(self, stream: TextIO) -> None:
        self._stream, self._told = stream, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if (error := write(self._stream, text)) and not self._told:
            self._told = True
            write(sys.stderr, f"Output is being lost ({error.strerror}). metrics.jsonl has every logged step.\n")
        return len(text)

    def flush(self) -> None:
        self.write("")


def _drop_unwritten(stream: TextIO) -> None:
    """Python would try the buffer again as it exits, and then change the exit code to 120."""
    with _dropping, contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:
        descriptor = stream.fileno()
        kept = os.dup(descriptor)
        try:
            os.dup2(nowhere.fileno(), descriptor)
            stream.flush()
        finally:
            os.dup2(kept, descriptor)
            os.close(kept)
