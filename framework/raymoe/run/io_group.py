"""A gloo process group for file work, apart from training's, so that a thread can save while training goes on."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from raymoe.config import RaymoeError, TrainingError
from raymoe.storage import reason

T = TypeVar("T")


class FileError(OSError, TrainingError):
    """A failure of the disk or the store. If no caller explains it better, it is shown with no traceback."""

    def __str__(self) -> str:
        where = f" ({self.filename})" if self.filename else ""
        return f"Could not use the run's files{where}: {self.strerror}. The same command goes on."


def in_background(action: Callable[[], T]) -> Future[T]:
    """In a daemon thread: an executor's would keep a failed process from exiting while it waits for a peer."""
    future: Future[T] = Future()

    def work() -> None:
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, name="raymoe-files", daemon=True).start()
    return future


class IOGroup:
    """Every worker makes the same calls, from one thread at a time. `alive` tells a watchdog that work goes on."""

    def __init__(self, timeout_s: float, alive: Callable[[], object] = lambda: None) -> None:
        self.rank, self.world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self._timeout_s, self.alive = timeout_s, alive
        self._group = (
            dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout_s)) if self.world_size > 1 else None
        )

    def close(self) -> None:
        if self._group is not None:
            dist.destroy_process_group(self._group)

    def agree(self, action: Callable[[], T]) -> T:
        """Runs `action` on every worker. Each gets its own result, or all get the first one's failure."""
        failure: Exception | None = None
        try:
            result = action()
        except RaymoeError as error:
            failure = error
        except OSError as error:
            failure = FileError(error.errno, reason(error), error.filename)
        for each in self.all_gather(failure):
            if each is not None:
                raise each
        return result

    def agree_patiently(self, action: Callable[[], T]) -> T:
        """For work that may take one node far longer than the timeout. The workers keep showing that they live."""
        future = in_background(action)
        while not all(self.all_gather(bool(wait([future], min(1.0, self._timeout_s / 4)).done))):
            self.alive()
        return self.agree(future.result)

    def on_rank_zero(self, action: Callable[[], Any]) -> Any:
        """Runs `action` on the first worker, and gives all of them its result or failure."""
        return self.all_gather(self.agree(action if self.rank == 0 else lambda: None))[0]

    def all_gather(self, value: T) -> list[T]:
        values = [value] * self.world_size
        if self._group is not None:
            dist.all_gather_object(values, value, self._group)
        return values

    def gather(self, value: T) -> list[T]:
        """Only the first worker's result means anything."""
        values = [value] * self.world_size
        if self._group is not None:
            dist.gather_object(value, values if self.rank == 0 else None, dst=0, group=self._group)
        return values

    def scatter(self, values: list[T]) -> T:
        """Each worker's item of the first worker's list."""
        own = values[:1]
        if self._group is not None:
            dist.scatter_object_list(own, values if self.rank == 0 else None, src=0, group=self._group)
        return own[0]
