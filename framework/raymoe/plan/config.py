"""The keys that describe the hardware, and how much of its peak a run is assumed to get."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar

from raymoe.config import ConfigError
from raymoe.config.hardware import GPUS, LINKS
from raymoe.config.keys import Section, did_you_mean, key


@dataclass
class PlanConfig(Section):
    prefix: ClassVar[str] = "plan."

    gpu: str = key("H100", f"One of {', '.join(GPUS)}.")
    link: str = key("IB400", f"Between nodes, one for each GPU. One of {', '.join(LINKS)}.")
    node_link: str | None = key(None, "Between the GPUs of a node. `null` is the GPU's own.")
    node_gpus: int = key(8, "GPUs in one node.", at_least=1)
    tflops: float | None = key(None, "Replaces the GPU's peak rate, at the run's precision.", above=0)
    memory_gib: float | None = key(None, "Replaces the GPU's memory.", above=0)
    memory_gb_per_s: float | None = key(None, "Replaces the GPU's memory bandwidth.", above=0)
    link_gb_per_s: float | None = key(None, "Replaces what one GPU can send to other nodes.", above=0)
    node_link_gb_per_s: float | None = key(None, "Replaces what one GPU can send within its node.", above=0)
    efficiency: float = key(0.42, "Assumed share of the peak rate in the matmuls and attention.", above=0, at_most=1)
    bandwidth_efficiency: float = key(0.7, "Assumed share of a link's or the memory's bandwidth.", above=0, at_most=1)
    latency_us: float = key(20.0, "Assumed time for one round of a collective, whatever its size.", at_least=0)
    reserve: float = key(
        0.15, "Share of the memory left free, for CUDA, NCCL, fragmentation and an uneven load.", at_least=0, below=1
    )

    def check_together(self) -> None:
        self.gpu = _named("gpu", self.gpu, GPUS, "tflops, plan.memory_gib and plan.memory_gb_per_s")
        self.link = _named("link", self.link, LINKS, "link_gb_per_s")
        if self.node_link is not None:
            self.node_link = _named("node_link", self.node_link, LINKS, "node_link_gb_per_s")

    def peak_flops(self, precision: str) -> float:
        gpu = GPUS[self.gpu]
        return 1e12 * (self.tflops or {"bf16": gpu.tflops, "fp32": gpu.fp32_tflops, "fp64": gpu.fp64_tflops}[precision])

    @property
    def usable_bytes(self) -> float:
        return (1 - self.reserve) * 2**30 * (self.memory_gib or GPUS[self.gpu].memory_gib)

    @property
    def memory_bytes_per_s(self) -> float:
        return 1e9 * (self.memory_gb_per_s or GPUS[self.gpu].memory_gb_per_s)

    @property
    def node_bytes_per_s(self) -> float:
        return 1e9 * (self.node_link_gb_per_s or LINKS[self.node_link or GPUS[self.gpu].link])

    @property
    def network_bytes_per_s(self) -> float:
        return 1e9 * (self.link_gb_per_s or LINKS[self.link])


def _named(leaf: str, given: str, known: Collection[str], figures: str) -> str:
    """The known name, in its own letter case."""
    names = {name.lower(): name for name in known}
    if given.lower() in names:
        return names[given.lower()]
    raise ConfigError(
        f"Unknown plan.{leaf}={given}.{did_you_mean(given, known)} The names are {', '.join(known)}."
        f" For other hardware, set plan.{figures}."
    )
