"""The actor. A thread does the work, while the main thread waits in the driver's `poll`.

An idle main thread would run Ray's own loop, which takes the GIL from the training a hundred times a second.
"""

import contextlib
import datetime
import gc
import ipaddress
import os
import queue
import signal
import socket
import sys
import threading
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import ray

from raymoe.cluster.environment import adopt
from raymoe.cluster.failures import Failure, WorkerInfo, describe
from raymoe.cluster.placement import Placement
from raymoe.cluster.private import unhide_extras
from raymoe.config.hardware import prefer_expandable_segments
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


@dataclass(frozen=True)
class FileRendezvous:
    path: str


@dataclass(frozen=True)
class TCPRendezvous:
    host: str
    port: int
    descriptor: int  # in rank 0, which holds the port from the moment that it is chosen, so nobody else can take it


Rendezvous = FileRendezvous | TCPRendezvous


class Worker:
    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._news: queue.SimpleQueue[Event | Ended] = queue.SimpleQueue()
        self._stopping = self._heeds_stop = False
        self._signalled: int | None = None
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPS)  # Ray's daemons may block them, and pass their mask on
        unhide_extras()
        self._executor = ThreadPoolExecutor(1)
        self._thread = self._executor.submit(threading.get_ident).result()
        self._host = ray.util.get_node_ip_address()
        gpu = next(map(str, ray.get_gpu_ids()), None)
        context = ray.get_runtime_context()
        logs = Path(context.get_temp_dir(), context.get_session_name(), "logs")
        log = logs / f"worker-{context.get_worker_id()}-{context.get_job_id()}-{os.getpid()}.err"
        self._info = WorkerInfo(context.get_node_id(), pid=os.getpid(), gpu=gpu, log=str(log))

    def info(self) -> WorkerInfo:
        return self._info

    def prepare(self, environment: dict[str, str], node_gpus: list[str]) -> Failure | None:
        """A call of its own, so that a slow import does not count against `cluster.timeout_s`."""
        adopt(environment | {"OMP_NUM_THREADS": str(self._placement.threads)})
        error = self._executor.submit(self._load_torch, node_gpus).exception()
        return describe(error) if error else None

    def open_rendezvous(self, one_node: bool) -> Rendezvous:
        return open_rendezvous(self._host, ray.get_runtime_context().get_temp_dir(), one_node)

    def begin(self, function: Callable[..., Any], rank: int, point: Rendezvous, resumable: bool) -> None:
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
        gpu = self._info.gpu
        if gpu is not None:  # NCCL takes the direct path only to GPUs that the process can see
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(node_gpus)
            prefer_expandable_segments()
        with importing():
            import torch

        torch.set_num_threads(self._placement.threads)
        self._device = torch.device("cpu") if gpu is None else torch.device("cuda", node_gpus.index(gpu))
        if gpu is not None:
            torch.cuda.set_device(self._device)

    def _work(self, function: Callable[..., Any], rank: int, point: Rendezvous) -> None:
        try:
            init_process_group(point, rank, self._placement, self._host)
            outcome = function(self._device, self._news.put if rank == 0 else lambda _: None, self._stop)
        except BaseException as error:  # torch's CheckpointException is no Exception
            outcome = describe(error)  # The process stays, so its peers go on waiting and this error is the first.
        self._news.put(Ended(outcome))

    def _stop(self) -> bool:
        self._heeds_stop = True
        progress.set()
        return self._stopping or self._signalled is not None


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """While torch loads, the cycle collector would pass again and again over modules that stay to the end."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def open_rendezvous(host: str, folder: str, one_node: bool) -> Rendezvous:
    """Called on rank 0. On one node a file serves, which opens no port and looks up no names."""
    if one_node:
        return FileRendezvous(os.path.join(folder, f"rendezvous-{uuid.uuid4().hex}"))
    family = socket.AF_INET6 if ipaddress.ip_address(host).version == 6 else socket.AF_INET
    listener = socket.create_server((host, 0), family=family)
    return TCPRendezvous(host, listener.getsockname()[1], listener.detach())


def init_process_group(point: Rendezvous, rank: int, placement: Placement, host: str) -> None:
    import torch
    import torch.distributed as dist

    # Left alone, gloo binds to what the host name resolves to, which is often an address that no peer can reach,
    # and NCCL takes the first interface that it finds, which may be a container bridge or a VPN.
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == host for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")  # without the =, eth1 would match eth10
    timeout = datetime.timedelta(seconds=placement.timeout_s)
    store: dist.Store
    if isinstance(point, FileRendezvous):
        store = dist.FileStore(point.path, placement.workers)
        store.set_timeout(timeout)
    else:
        descriptor = point.descriptor if rank == 0 else None
        store = dist.TCPStore(
            point.host, point.port, placement.workers, rank == 0, timeout, master_listen_fd=descriptor
        )
    gpu = torch.device("cuda", torch.cuda.current_device()) if placement.device == "cuda" else None
    backend = "nccl" if gpu else "gloo"
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=placement.workers, timeout=timeout, device_id=gpu
    )
