"""Decides what each worker gets, and refuses a group that cannot fit, for which Ray would wait for ever."""

import contextlib
import ctypes
import importlib.util
import itertools
import math
import os
import runpy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from raymoe.config import ClusterConfig, Config, ConfigError
from raymoe.config.memory import cgroup_limit

# Sharing cores is slow, but it lets a laptop debug the layout of a cluster.
THREADS_PER_CORE = 4
# An idle worker, with Ray and torch loaded.
WORKER_BYTES = 400 * 2**20
WAIT_S = 600.0


@dataclass(frozen=True)
class Machine:
    cores: int
    gpus: int


def this_machine() -> Machine:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    match cgroup_limit("cpu.max"):
        case [quota, period]:
            cores = min(cores, max(1, quota // period))
    return Machine(cores, _gpus())


def _gpus() -> int:
    """The driver's own count, which honours CUDA_VISIBLE_DEVICES. A CPU build of torch can use none."""
    torch = importlib.util.find_spec("torch")
    if not (torch and torch.origin and runpy.run_path(str(Path(torch.origin).with_name("version.py"))).get("cuda")):
        return 0
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value


@dataclass(frozen=True)
class Placement:
    workers: int
    device: str
    threads: int
    cpus: float  # what each worker reserves from Ray: less than `threads` where cores are shared
    timeout_s: float
    wait_s: float
    expert: int = 1  # so many neighbouring ranks exchange tokens, and so belong on one node
    spread: bool = False  # over as many nodes as possible, and not as few

    def room(self, node: Machine) -> int:
        """How many such workers a node holds."""
        by_cores = math.floor(node.cores / self.cpus + 1e-6)
        return min(by_cores, node.gpus) if self.device == "cuda" else by_cores

    def together(self, nodes: Sequence[Machine]) -> int | None:
        """The largest share of an expert group that can be kept on one node, or None if the workers do not fit."""
        shares = (share for share in range(self.expert, 0, -1) if self.expert % share == 0)
        rooms = [self.room(node) for node in nodes]
        return next((share for share in shares if sum(room // share for room in rooms) * share >= self.workers), None)

    def __str__(self) -> str:
        gpu = " and 1 GPU" if self.device == "cuda" else ""
        return f"{counted(self.workers, 'worker')} with {counted(self.cpus, 'core')}{gpu}{' each' * (self.workers > 1)}"


def counted(number: float, noun: str) -> str:
    return f"{number:g} {noun}{'s' * (number != 1)}"


def place_here(config: ClusterConfig, machine: Machine, memory: int, needed: int, advice: str = "") -> Placement:
    """On the private cluster. `needed` is the bytes of tensors that each worker holds on its device."""
    workers, cores = config.workers, machine.cores
    device = _device(config, machine.gpus)
    if device == "cuda" and workers > machine.gpus:
        raise _too_few_gpus(config, machine.gpus, "this machine")
    threads = config.threads or max(1, cores // (machine.gpus if device == "cuda" else workers))
    if workers * threads > cores * THREADS_PER_CORE:
        each = f" with cluster.threads={threads}" if config.threads else ""
        raise ConfigError(
            f"cluster.workers={workers}{each} is more than fit: this machine has {cores} cores, which take at most"
            f" {cores * THREADS_PER_CORE} threads. Ask for fewer, or give a cluster.address."
        )
    total = host_bytes(workers, device, needed)
    if total > memory:
        raise ConfigError(
            f"This training on cluster.workers={workers} needs at least {total / 2**30:,.1f} GiB of memory, and this"
            f" machine has {memory / 2**30:,.1f} GiB. Use fewer workers, or give a cluster.address. {advice}".rstrip()
        )
    share = math.floor(100 * cores / workers) / 100  # rounded down, so that the shares add up within Ray's precision
    cpus = min(threads, math.floor(share)) if share >= 1 else share
    return _placement(config, device, threads, cpus)


def host_bytes(workers: int, device: str, needed: int) -> int:
    return workers * (WORKER_BYTES + (needed if device == "cpu" else 0))


def place_on(
    config: ClusterConfig, nodes: Sequence[Machine], autoscaled: bool = False, fewest: int | None = None
) -> Placement:
    """On a running cluster, whose cores may serve others too and so are never shared.

    It is accepted if `fewest` of the workers fit now, or if more nodes are to be expected.
    """
    gpus, fewest = sum(node.gpus for node in nodes), fewest or config.workers
    device = _device(config, gpus)
    if device == "cuda":
        nodes = [node for node in nodes if node.gpus]

    def room(threads: int) -> int:
        return sum(map(_placement(config, device, threads, threads).room, nodes))

    least = config.threads or 1
    too_small = room(least) < fewest
    if too_small and not (autoscaled or config.wait_s):
        if device == "cuda" and fewest > gpus:
            raise _too_few_gpus(config, gpus, "the cluster", " If nodes are still joining, set cluster.wait_s.")
        each = f" with cluster.threads={least}" if config.threads else ""
        raise ConfigError(
            f"cluster.workers={config.workers}{each} is more than fit: the cluster has"
            f" {sum(node.cores for node in nodes)} cores, with room for {room(least)}"
            f"{f', and the run needs at least {fewest}' * (fewest < config.workers)}."
            " Ask for fewer, or add nodes. If they are still joining, set cluster.wait_s."
        )
    if config.device == "auto" and not gpus and (autoscaled or config.wait_s):
        raise ConfigError(
            "cluster.device=auto cannot decide: the cluster has no GPU now, but more nodes may come."
            " Set cluster.device=cuda to wait for GPUs, or cluster.device=cpu."
        )
    # A GPU worker takes only its GPU's share of the cores, so that the other GPUs stay usable.
    most = max((node.cores // (node.gpus if device == "cuda" else 1) for node in nodes), default=1)
    enough = min(config.workers, room(1))
    threads = config.threads or next((count for count in range(most, 0, -1) if room(count) >= enough), 1)
    return _placement(config, device, threads, threads)


def rank_order(nodes: Sequence[str], expert: int) -> list[int]:
    """Given each worker's node, the workers by rank: first the expert groups that lie within a node, then the rest."""
    whole: list[int] = []
    rest: list[int] = []
    by_node: dict[str, list[int]] = {}
    for worker, node in enumerate(nodes):
        by_node.setdefault(node, []).append(worker)
    for workers in by_node.values():
        cut = len(workers) - len(workers) % expert
        whole += workers[:cut]
        rest += workers[cut:]
    return whole + rest


def _placement(config: ClusterConfig, device: str, threads: int, cpus: float) -> Placement:
    wait_s = WAIT_S if config.wait_s is None else config.wait_s
    return Placement(config.workers, device, threads, cpus, config.timeout_s, wait_s)


def _device(config: ClusterConfig, gpus: int) -> str:
    return "cpu" if config.device == "cpu" or (config.device == "auto" and not gpus) else "cuda"


def _too_few_gpus(config: ClusterConfig, gpus: int, where: str, more: str = "") -> ConfigError:
    return ConfigError(
        f"cluster.workers={config.workers} needs one GPU for each worker, and {where} has {gpus} that torch can"
        f" use. Ask for fewer workers, or set cluster.device=cpu.{more}"
    )


def layouts(config: Config) -> list[Config]:
    """The config itself, and then one for each smaller number of workers that can share its batch, largest first."""
    most = config.cluster.workers
    counts = range(most - 1, (config.cluster.min_workers or most) - 1, -1)
    return [config, *filter(None, (next(_on(config, workers), None) for workers in counts))]


def _on(config: Config, workers: int) -> Iterator[Config]:
    """Each axis stays as large as it can, and a pass never grows, so that a worker needs the least memory."""
    parallel, batch = config.parallel, config.train.global_batch
    for pipeline, context in itertools.product(range(parallel.pipeline, 0, -1), range(parallel.context, 0, -1)):
        readers, left = divmod(workers, pipeline * context)
        if left or batch % readers or parallel.context % context:
            continue
        values = config.flat() | {
            "cluster.workers": workers,
            "parallel.pipeline": pipeline,
            "parallel.stage_layers": parallel.stage_layers if pipeline == parallel.pipeline else None,
            "parallel.context": context,
            "train.micro_batch": next(
                size for size in range(config.micro_batch, 0, -1) if batch // readers % size == 0
            ),
        }
        for expert in range(min(parallel.expert, workers // pipeline), 0, -1):
            if config.model.custom and parallel.expert % expert:  # its experts are known to divide by no other
                continue
            with contextlib.suppress(ConfigError):
                yield Config.from_flat(values | {"parallel.expert": expert})
