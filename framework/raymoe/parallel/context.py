"""Context parallelism (Ulysses): a worker holds some positions of each sequence, and in attention some heads of all."""

import math

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from raymoe.config import ConfigError
from raymoe.parallel.all_to_all import AllToAll, SendBuffer
from raymoe.parallel.meter import Meter


class ContextSplit:
    """Worker i of the group has the i-th of equal runs of positions. All of them make the same calls."""

    def __init__(self, group: ProcessGroup) -> None:
        self.group, self.size, self.rank, self.meter = group, group.size(), group.rank(), Meter()

    def own(self, whole: Tensor, dim: int = 0) -> Tensor:
        return whole.chunk(self.size, dim)[self.rank]

    def key_heads(self, queries: int, keys: int) -> int:
        """How many a worker gets. Where there are too few to share out, some are repeated."""
        if queries % self.size:
            raise ConfigError(f"An attention's {queries} heads do not divide by parallel.context={self.size}.")
        return math.lcm(keys, self.size) // self.size

    def to_heads(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Three of [B, own positions, heads, width] to [B, L, features]: the own heads of q, then of k, then of v."""
        copies = self.key_heads(q.shape[2], k.shape[2]) * self.size // k.shape[2]
        k, v = (each.repeat_interleave(copies, dim=2) if copies > 1 else each for each in (k, v))
        by_worker = [each.unflatten(2, (self.size, -1)).flatten(3).movedim(2, 0) for each in (q, k, v)]
        return self._swap(torch.cat(by_worker, dim=3)).transpose(0, 1).flatten(1, 2)

    def to_positions(self, mixed: Tensor) -> Tensor:
        """[B, L, the own heads' features] to [B, own positions, features]."""
        return self._swap(mixed.unflatten(1, (self.size, -1)).transpose(0, 1)).movedim(0, 2).flatten(2)

    def counts(self, own: Tensor) -> tuple[Tensor, Tensor]:
        """Of integers: their sum over the whole sequence, and that over the positions before this worker's."""
        everyone = own.new_empty(self.size * len(own), *own.shape[1:])
        dist.all_gather(list(everyone.chunk(self.size)), own.contiguous(), self.group)
        by_worker = everyone.unflatten(0, (self.size, -1))
        return by_worker.sum(0), by_worker[: self.rank].sum(0)

    def _swap(self, by_worker: Tensor) -> Tensor:
        ones = [1] * self.size
        return AllToAll([SendBuffer(by_worker, ones, ones)], self.group, self.meter).wait()[0]
