"""The keys that say how a model and its batches are shared out."""

import itertools
from dataclasses import dataclass
from typing import Any, ClassVar

from raymoe.config.errors import ConfigError
from raymoe.config.keys import Section, key


@dataclass
class ParallelConfig(Section):
    prefix: ClassVar[str] = "parallel."

    expert: int = key(1, "How many workers share one copy of the experts.", at_least=1)
    context: int = key(1, "How many workers share the positions of each sequence.", at_least=1)
    pipeline: int = key(1, "How many stages the blocks are cut into. Each has its own workers.", at_least=1)
    stage_layers: list[Any] | None = key(
        None, "How many blocks each stage has, as in `[3, 5, 4]`. `null` is even, with any extra ones early."
    )
    shard: bool = key(
        False,
        "Shards weights, gradients and optimizer state by FSDP2: dense ones over all workers of a stage, experts'"
        " over their replicas.",
    )
    spare_experts: int = key(
        0,
        "How many hot experts a worker may borrow in one layer's pass, to take a share of their tokens.",
        at_least=0,
        at_most=1024,
    )
    loan_price: int | None = key(
        None,
        "The routes that a loan must save, to pay for moving the weights. `null` is 128 on CPUs and 1,024 on GPUs.",
        at_least=0,
    )
    overlap: bool = key(True, "Computes while tokens and gradients travel.")
    bucket_mb: float = key(25.0, "Size of one gradient all-reduce, in MiB.", above=0)

    def check_together(self) -> None:
        counts = self.stage_layers
        if counts is not None and (len(counts) != self.pipeline or any(type(n) is not int or n < 1 for n in counts)):
            raise ConfigError(
                f"parallel.stage_layers={counts} must have a whole number from 1 up for each of the"
                f" parallel.pipeline={self.pipeline} stages."
            )

    def stages(self, layers: int) -> list[range]:
        """The blocks of each."""
        if self.pipeline > layers:
            raise ConfigError(
                f"The model's {layers} blocks do not divide into parallel.pipeline={self.pipeline} stages."
            )
        counts = self.stage_layers or [len(range(at, layers, self.pipeline)) for at in range(self.pipeline)]
        if sum(counts) != layers:
            raise ConfigError(f"parallel.stage_layers={counts} must add up to the model's {layers} blocks.")
        return [range(*ends) for ends in itertools.pairwise(itertools.accumulate(counts, initial=0))]
