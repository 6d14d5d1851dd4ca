"""What a worker sent, and how long it waited."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class Meter:
    """Counts work as it really happens, so a recomputed block counts twice. It never feeds back into training."""

    def __init__(self) -> None:
        self.token_bytes = 0
        self.gradient_bytes = 0
        self.routes: Any = 0  # a tensor, where only a GPU knows the number
        self._waited_s = 0.0
        self._gpu_waits: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    @contextmanager
    def waiting(self, device: torch.device) -> Iterator[None]:
        if device.type != "cuda":
            start = time.perf_counter()
            yield
            self._waited_s += time.perf_counter() - start
            return
        # NCCL makes the stream wait, not the host, so the wait is timed on the stream.
        before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        before.record()
        yield
        after.record()
        self._gpu_waits.append((before, after))
        self._collect_gpu_waits()

    def _collect_gpu_waits(self) -> None:
        while self._gpu_waits and self._gpu_waits[0][1].query():
            before, after = self._gpu_waits.pop(0)
            self._waited_s += before.elapsed_time(after) / 1000

    def take(self) -> tuple[int, int, Any, float]:
        """Token bytes, gradient bytes, routes computed and seconds waited since the last call."""
        self._collect_gpu_waits()
        taken = self.token_bytes, self.gradient_bytes, self.routes, self._waited_s
        self.token_bytes, self.gradient_bytes, self.routes, self._waited_s = 0, 0, 0, 0.0
        return taken
