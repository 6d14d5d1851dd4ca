"""Writes to a terminal, pipe or log that may be gone or full. Losing the text must not cost the run."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any, TextIO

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
