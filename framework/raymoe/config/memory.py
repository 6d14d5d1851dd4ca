"""The least memory that a worker needs, and the keys that lower it. `raymoe.plan` predicts the likely amount."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from raymoe.config.errors import ConfigError, TrainingError
from raymoe.config.run import Config
from raymoe.config.sizes import Architecture, Part

GIB = 2**30
# Of Python, numpy, C++, PyTorch's allocators, CUDA's libraries, and of a worker that was killed.
_RAN_OUT = re.compile(r"MemoryError|bad_alloc|ALLOC_FAILED|(can't allocate|not enough|out of|lack of) memory")


class Need(NamedTuple):
    """Bytes, and a way out."""

    total: int
    advice: str

    def check(self, available: int, where: str) -> None:
        if self.total > available:
            raise ConfigError(
                f"This needs at least {self.total / GIB:,.1f} GiB of memory, and {where} has"
                f" {available / GIB:,.1f} GiB. {self.advice}"
            )


def least_need(config: Config, architecture: Architecture | None) -> Need:
    """A bound from below, so that nothing is refused that could run. The user's own model has no `architecture`."""
    rows, length = config.train.global_batch // config.data_workers, config.model.seq_len
    ways = f"Lower train.global_batch={config.train.global_batch} or model.seq_len={length}."
    parts = [(16 * rows * (length // config.parallel.context), "A step's ids", ways)]
    if architecture:
        parts.append((_state(config, architecture), "Weights, gradients and moments", _for_weights(config)))
        parts.append((_activations(config, architecture), "Activations", _for_activations(config)))
    total = sum(size for size, *_ in parts)
    large = [each for each in sorted(parts, reverse=True) if each[0] >= min(total / 10, 100 * GIB)]
    return Need(total, " ".join(f"{what} take {size / GIB:,.1f} GiB. {ways}" for size, what, ways in large))


def _state(config: Config, architecture: Architecture) -> int:
    tuned = architecture.tuned(Config() if config.model.own_code() else config)
    parallel, workers, wide = config.parallel, config.cluster.workers, 8 if config.train.precision == "fp64" else 4
    copies = 1 if config.optim.custom else 2 if config.optim.algorithm == "muon" else 3  # with the gradient
    return sum(
        each
        * (
            sum(size) // workers
            if parallel.shard
            else (size.dense + size.experts // parallel.expert) // parallel.pipeline
        )
        for size, each in ((tuned.held, wide), (tuned.trained, copies * wide), (tuned.narrow, 2 - wide))
    )


def _activations(config: Config, architecture: Architecture) -> int:
    """Each matrix's outputs, in bf16. Pads and dropped routes never reach an expert."""
    model = config.model
    is_full = config.data.packing and not (config.data.own_code() or model.capacity or model.depth.skip)

    def outputs(part: Part) -> int:
        routed = part.expert_size * architecture.top_k // (2 * architecture.experts * model.width)
        return sum(shape[0] for shape in part.matrices.values() if len(shape) == 2) + routed * is_full

    each = [outputs(part) for part in architecture.branches.values()]
    keeps_all = model.memory == "store" and not (config.train.freeze or model.layer_drop)
    values = sum(each) // config.parallel.pipeline if keeps_all else max(each)
    return 2 * values * config.micro_batch * (model.seq_len // config.parallel.context)


def _for_activations(config: Config) -> str:
    ways = {
        f"a train.micro_batch below {config.micro_batch}": config.micro_batch > 1,
        "model.memory=recompute": config.model.memory == "store",
        "model.recompute=both": config.model.recompute != "both",
        f"a model.seq_len below {config.model.seq_len}": True,
        "more workers with parallel.context": config.micro_batch == 1 and not config.model.custom,
    }
    return _any_of(ways)


def _for_weights(config: Config) -> str:
    model, parallel = config.model, config.parallel
    usual = Config().flat() | {"model.seq_len": model.seq_len}
    sizes = [f"{name}={size}" for name, size in model.flat().items() if type(size) is int and size != usual[name]]
    ways = {
        f"a model smaller than {' '.join(sizes)}": sizes and not model.init_from,
        "lora.rank=8": model.starts_pretrained and not config.lora.rank,
        "parallel.shard=true": config.cluster.workers > 1 and not parallel.shard,
        f"more cluster.workers with a parallel.expert above {parallel.expert}": model.moe_layers,
        "more cluster.workers with parallel.shard=true": config.cluster.workers == 1 or parallel.shard,
    }
    return _any_of(ways)


def _any_of(ways: Mapping[str, object]) -> str:
    return f"Try {', or '.join(way for way, applies in ways.items() if applies)}."


@contextlib.contextmanager
def advising_on_memory(config: Config) -> Iterator[None]:
    """Adds the keys that would help to an error that may be from a lack of memory. It keeps its type."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if _RAN_OUT.search(f"{type(error).__name__}: {error}"):
            saves = "\nCheckpoints: checkpoint.background=false needs no copy in host memory."
            advice = (
                f"To need less memory (`launch plan` predicts it):\nActivations: {_for_activations(config)}"
                f"\nWeights: {_for_weights(config)}{saves * config.checkpoint.background}"
            )
            if isinstance(error, TrainingError):
                error.args = (f"{error}\n{advice}",)
            else:
                error.add_note(advice)
        raise


def memory_bytes() -> int:
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *cgroup_limit("memory.max")])


def cgroup_limit(name: str) -> list[int]:
    """A container sees the host's cores and memory, and may use only this much of them."""
    try:
        return [int(word) for word in Path("/sys/fs/cgroup", name).read_text().split()]
    except (OSError, ValueError):  # no cgroup, or "max"
        return []
