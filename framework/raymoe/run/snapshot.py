"""A copy of tensors in host memory, which a thread can write while training changes the originals."""

from collections.abc import Iterator

import torch
from torch import Tensor


class Snapshot:
    """Its memory is taken once, and used again for tensors of the same shapes."""

    def __init__(self, device: torch.device) -> None:
        self._arrival = torch.cuda.Event(blocking=True) if device.type == "cuda" else None
        self._copies: list[Tensor] = []

    def take(self, tensors: list[Tensor]) -> None:
        """From a GPU, this only queues the copies: on the training's stream, so ahead of the next update."""
        pinned = self._arrival is not None
        self._copies = self._copies or [torch.empty(t.shape, dtype=t.dtype, pin_memory=pinned) for t in tensors]
        for copy, tensor in zip(self._copies, tensors, strict=True):
            copy.copy_(tensor, non_blocking=True)
        if self._arrival is not None:
            self._arrival.record()

    def __iter__(self) -> Iterator[Tensor]:
        if self._arrival is not None:
            self._arrival.synchronize()
        return iter(self._copies)
