"""What a worker sent, and where its time went."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

WORK = ("data", "forward", "backward", "update", "other")
WAITS = ("all_to_all", "gradient_sync", "pipeline", "barrier")  # for other workers
PAUSES = ("validation", "saving", "logging")  # between steps


class Meter:
    """Counts work as it really happens, so a recomputed block counts twice. It never feeds back into training.

    Its clock is always on one part, so the parts add up to the time that has passed. A GPU runs behind its host, and
    NCCL makes the stream wait, not the host. So there the clock is the stream's, read once the GPU has caught up.
    """

    def __init__(self) -> None:
        self.token_bytes = 0
        self.gradient_bytes = 0
        self.routes: Any = 0  # a tensor, where only a GPU knows the number
        self.start_clock(torch.device("cpu"))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a model counts afresh. A GPU's events cannot be copied."""
        return Meter, ()

    def take(self) -> tuple[int, int, Any]:
        """Token bytes, gradient bytes and routes computed since the last call."""
        taken = self.token_bytes, self.gradient_bytes, self.routes
        self.token_bytes, self.gradient_bytes, self.routes = 0, 0, 0
        return taken

    def start_clock(self, device: torch.device) -> None:
        self._on_gpu, self._part = device.type == "cuda", "other"
        self._seconds: dict[str, float] = defaultdict(float)
        self._marks: deque[tuple[str, Any]] = deque()  # each part that is not counted yet, and when it began

    def switch(self, part: str) -> None:
        now: Any = torch.cuda.Event(enable_timing=True) if self._on_gpu else time.perf_counter()
        if self._on_gpu:
            now.record()
        self._part = part
        self._marks.append((part, now))
        self._count_marks()

    @contextmanager
    def timing(self, part: str) -> Iterator[None]:
        """Takes this time from the part around it. A pause keeps its own waits."""
        outer = self._part
        self.switch(outer if outer in PAUSES and part not in PAUSES else part)
        yield
        self.switch(outer)

    def take_seconds(self) -> dict[str, float]:
        """Of each part, since the last call. This alone waits for a GPU."""
        self.switch(self._part)
        if len(self._marks) > 1:
            self._marks[-1][1].synchronize()
            self._count_marks()
        seconds, self._seconds = self._seconds, defaultdict(float)
        return seconds

    def _count_marks(self) -> None:
        while len(self._marks) > 1 and (not self._on_gpu or self._marks[1][1].query()):
            (part, start), end = self._marks.popleft(), self._marks[0][1]
            self._seconds[part] += start.elapsed_time(end) / 1000 if self._on_gpu else end - start
