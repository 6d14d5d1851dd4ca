"""The actor. A thread does the work, while the main thread waits in the driver's `poll`.

An idle main thread would run Ray's own loop, which takes the GIL from the training a hundred times a second.
"""

import contextlib
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import ray

from raymoe.cluster import rendezvous
from raymoe.cluster.failures import Failure, Seat, describe
from raymoe.cluster.placement import Placement
from raymoe.signals import STOPS
from raymoe.train.events import Event

POLL_S = 1.0
# Set by `stop()`, and by long work, to show that this process has not hung. Each poll clears it.
progress = threading.Event()


@dataclass(frozen=True)
class Ended:
    outcome: Any  # the function's result, or a Failure


@dataclass(frozen=True)
class Status:
    news: list[Event | Ended]
    progressed: bool
    heeds_stop: bool  # a function that has never called `stop()` is not worth waiting for
    place: str
    signalled: int | None


class Worker:
    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._news: queue.SimpleQueue[Event | Ended] = queue.SimpleQueue()
        self._stopping = self._heeds_stop = False
        self._signalled: int | None = None
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPS)  # Ray's daemons may block them, and pass their mask on
        self._executor = ThreadPoolExecutor(1)
        self._thread = self._executor.submit(threading.get_ident).result()
        self._host = ray.util.get_node_ip_address()
        gpu = next(map(str, ray.get_gpu_ids()), None)
        log = ray._private.worker.global_worker.get_err_file_path()
        self._seat = Seat(ray.get_runtime_context().get_node_id(), pid=os.getpid(), gpu=gpu, log=log)

    def seat(self) -> Seat:
        return self._seat

    def prepare(self, environment: dict[str, str], node_gpus: list[str]) -> Failure | None:
        """A call of its own, so that a slow import does not count against `cluster.timeout_s`."""
        os.environ.update(environment, OMP_NUM_THREADS=str(self._placement.threads))
        error = self._executor.submit(self._load_torch, node_gpus).exception()
        return describe(error) if error else None

    def open_meeting_point(self, one_node: bool) -> rendezvous.Point:
        return rendezvous.open_meeting_point(self._host, ray.get_runtime_context().get_temp_dir(), one_node)

    def begin(self, function: Callable[..., Any], rank: int, point: rendezvous.Point, resumable: bool) -> None:
        """A `resumable` function is asked to stop by a signal to this process, which would otherwise end it."""
        for number in STOPS if resumable else ():
            signal.signal(number, self._note_signal)
        self._executor.submit(self._work, function, rank, point)

    def poll(self, stopping: bool) -> Status:
        """Returns as soon as there is news, and otherwise after POLL_S."""
        self._stopping = stopping
        news = []
        with contextlib.suppress(queue.Empty):
            news.append(self._news.get(timeout=POLL_S))
        news += [self._news.get() for _ in range(self._news.qsize())]
        frame = sys._current_frames()[self._thread]
        if progressed := progress.is_set():
            progress.clear()
        place = f"{frame.f_code.co_name} at {frame.f_code.co_filename}:{frame.f_lineno}"
        return Status(news, progressed, self._heeds_stop, place, self._signalled)

    def _note_signal(self, number: int, _: object) -> None:
        self._signalled = number

    def _load_torch(self, node_gpus: list[str]) -> None:
        """In the working thread, because torch keeps the thread count and the current GPU for each thread."""
        gpu = self._seat.gpu
        if gpu is not None:  # NCCL takes the direct path only to GPUs that the process can see
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(node_gpus)
        import torch

        torch.set_num_threads(self._placement.threads)
        self._device = torch.device("cpu") if gpu is None else torch.device("cuda", node_gpus.index(gpu))
        if gpu is not None:
            torch.cuda.set_device(self._device)

    def _work(self, function: Callable[..., Any], rank: int, point: rendezvous.Point) -> None:
        try:
            rendezvous.join(point, rank, self._placement, self._host)
            outcome = function(self._device, self._news.put if rank == 0 else lambda _: None, self._stop)
        except BaseException as error:  # torch's CheckpointException is no Exception
            outcome = describe(error)  # The process stays, so its peers go on waiting and this error is the first.
        self._news.put(Ended(outcome))

    def _stop(self) -> bool:
        self._heeds_stop = True
        progress.set()
        return self._stopping or self._signalled is not None
