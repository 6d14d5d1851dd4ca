"""Turns the signals that would end a process into a request that the workers can honour at the end of a step."""

import _thread
import atexit
import contextlib
import signal
import sys
import threading
import time
from collections.abc import Collection, Iterator
from typing import Any, Self

# A closing terminal and a scheduler send these more than once, and a repeat does not mean "at once".
WARNINGS = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
STOPS = (*KEYBOARD, signal.SIGTERM, *WARNINGS)
# Wrappers such as `timeout` and `uv run` deliver one request twice: to their child, and to its process group.
ECHO_S = 0.3
RETRY_S = 0.02


class Interrupted(KeyboardInterrupt, SystemExit):
    """A signal ended the work. With `orderly`, the workers saw `stop()` and returned; otherwise they were killed.

    A program that does not catch it exits with 128 + `number`.
    """

    def __init__(self, number: int, orderly: bool = False) -> None:
        super().__init__(number, orderly)
        self.number, self.orderly, self.code = number, orderly, 128 + number


class Signals:
    """While entered in the main thread, records the signals, and raises Interrupted unless some thread defers them.

    The user insists by a further Ctrl-C, or by sending SIGTERM twice. One of `urgent` is then deferred no longer.
    """

    def __init__(self, urgent: Collection[int] = ()) -> None:
        self.number: int | None = None
        self._urgent, self._first = urgent, 0.0
        self._insisted = self._lost = self._heard = False
        self._handlers: dict[int, Any] = {}
        self._deferring: list[None] = []  # a counter that needs no lock, which a handler could not take
        self._retry = threading.Timer(0, lambda: None)

    def __enter__(self) -> Self:
        self.number, self._insisted, self._heard = None, False, False
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._record) for number in STOPS if _is_ours(number)}
            self._other_hook, sys.unraisablehook = sys.unraisablehook, self._raise_again
        return self

    def __exit__(self, *_: object) -> None:
        self._retry.cancel()
        if self._handlers:
            sys.unraisablehook = self._other_hook
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self.number and self.number not in KEYBOARD:  # a late repeat must not cut the process's exit short
            atexit.register(signal.signal, self.number, signal.SIG_IGN)

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        self._deferring.append(None)
        try:
            self.check()
            yield
        finally:
            self._deferring.pop()

    def check(self, orderly: bool = False) -> None:
        if self.number is not None:
            self._retry.cancel()
            raise Interrupted(self.number, orderly) from None

    def out_of_patience(self, seconds: float) -> bool:
        return self.number is not None and (self._insisted or time.monotonic() - self._first > seconds)

    def note(self, number: int) -> None:
        """As if the signal had come while deferred."""
        if self.number is None:
            self._first, self.number = time.monotonic(), number

    def _record(self, number: int, _: object) -> None:
        is_new, self._lost = self.number is None or self._lost, False
        self.note(number)
        # The SIGTERM that follows a drain, which was only noted, is the first.
        may_insist = number in KEYBOARD or (self._heard and number == self.number == signal.SIGTERM)
        if not (self._heard or may_insist):
            self._first = time.monotonic()
        self._heard = True
        insists = may_insist and time.monotonic() - self._first > ECHO_S
        self._insisted |= insists
        if (insists and number in self._urgent) if self._deferring else (is_new or insists):
            raise Interrupted(self.number or number)

    def _raise_again(self, lost: "sys.UnraisableHookArgs") -> None:
        """A handler may run inside a finalizer, where Python would print its exception and go on."""
        if isinstance(lost.exc_value, Interrupted):
            self._lost = True
            self._retry = threading.Timer(RETRY_S, _thread.interrupt_main, [lost.exc_value.number])
            self._retry.start()
        else:
            self._other_hook(lost)


def _is_ours(number: int) -> bool:
    """`nohup` ignores SIGHUP, and a program may have its own use for SIGUSR1."""
    handler = signal.getsignal(number)
    is_free = handler == signal.SIG_DFL or isinstance(getattr(handler, "__self__", None), Signals)
    return is_free or number in (signal.SIGINT, signal.SIGTERM)
