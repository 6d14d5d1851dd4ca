"""The keys that describe the workers."""

from dataclasses import dataclass
from typing import ClassVar

from raymoe.config.errors import ConfigError
from raymoe.config.keys import Section, key


@dataclass
class ClusterConfig(Section):
    prefix: ClassVar[str] = "cluster."

    address: str | None = key(None, "A running Ray cluster. `null` starts a private one.")
    workers: int = key(1, "Ray actors: one for each GPU, or share of the CPUs.", at_least=1, at_most=10**6)
    min_workers: int | None = key(
        None, "Training goes on with as few as these, and grows when nodes return. `null` is `workers`.", at_least=1
    )
    device: str = key("auto", "`auto` is `cuda` where there are GPUs.", choices=("auto", "cpu", "cuda"))
    threads: int | None = key(
        None, "CPU threads for each worker. `null` shares the cores out evenly.", at_least=1, at_most=4096
    )
    timeout_s: float = key(
        300.0,
        "A worker that makes no progress for this long has hung. Also limits the save after a signal.",
        above=0,
        at_most=10**9,
    )
    max_restarts: int = key(
        3, "Restarts after a lost or hung worker. The count starts again when the run gets further.", at_least=0
    )
    wait_s: float | None = key(
        None,
        "How long to wait for nodes, or for other jobs. `null` is 600, but refuses at once a cluster that is too small"
        " and has no autoscaler.",
        at_least=0,
    )

    def check_together(self) -> None:
        if (self.min_workers or 0) > self.workers:
            raise ConfigError(
                f"cluster.min_workers={self.min_workers} is above cluster.workers={self.workers}, which is the most."
            )
