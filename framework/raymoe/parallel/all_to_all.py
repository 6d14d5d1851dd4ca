"""A differentiable all-to-all with uneven splits, in two halves so that other work can run between them.

Autograd runs nodes in the reverse of their order in forward. So gradients set off where the tensors arrived, and
are awaited where the tensors set off: whatever hid the transfer in forward hides it in backward too.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from raymoe.parallel.meter import Meter


class Parcel(NamedTuple):
    rows: Tensor
    sent: list[int]  # rows for each worker of the group
    received: list[int]  # rows from each


class AllToAll:
    """Sends the parcels at once; `wait` returns what arrived. Gradients of float parcels travel the other way.

    Every worker enters the backward transfer even if its own parcels need no gradient, as long as its backward is
    after any of `anchors` or after all leaves. `kept` receives what arrives; if it is already filled, it is
    delivered again and nothing is sent.
    """

    def __init__(
        self,
        parcels: Sequence[Parcel],
        group: ProcessGroup,
        meter: Meter,
        anchors: Sequence[Tensor] = (),
        kept: list[Tensor] | None = None,
    ) -> None:
        self._wire = _Wire(parcels, group, meter)
        self._kept = kept
        if kept:
            self._wire.arriving = [rows.detach() for rows in kept]
        leaf = parcels[0].rows.new_empty(0, dtype=torch.float32).requires_grad_()
        self._ticket = _Send.apply(self._wire, *(parcel.rows for parcel in parcels), leaf, *anchors)

    def wait(self) -> tuple[Tensor, ...]:
        arrived = _Receive.apply(self._wire, self._ticket)
        if self._kept is not None:
            self._kept[:] = [rows.detach() for rows in arrived]
        return arrived


class _Wire:
    """What the two halves share. It outlives forward, so it holds tensors only while they travel."""

    def __init__(self, parcels: Sequence[Parcel], group: ProcessGroup, meter: Meter) -> None:
        self.splits = [(parcel.sent, parcel.received) for parcel in parcels]
        self.floating = [parcel.rows.is_floating_point() for parcel in parcels]
        self.group, self.meter = group, meter
        self.arriving: list[Tensor] = []
        self.pending: list[dist.Work] = []
        self.returning: AllToAll | None = None

    def send(self, tensors: Sequence[Tensor]) -> None:
        for rows, (sent, received) in zip(tensors, self.splits, strict=False):  # anchors follow the parcels
            buffer = rows.new_empty(sum(received), *rows.shape[1:])
            work = dist.all_to_all_single(buffer, rows.contiguous(), received, sent, group=self.group, async_op=True)
            self.arriving.append(buffer)
            self.pending.append(work)
            leaving = sum(sent) - sent[self.group.rank()]
            self.meter.token_bytes += leaving * math.prod(rows.shape[1:]) * rows.element_size()

    def receive(self) -> tuple[Tensor, ...]:
        with self.meter.waiting(self.arriving[0].device):
            for work in self.pending:
                work.wait()
        arrived = tuple(self.arriving)
        self.arriving, self.pending = [], []
        return arrived


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, wire: _Wire, *tensors: Tensor) -> Tensor:
        ctx.wire = wire
        if not wire.arriving:
            wire.send(tensors)
        return tensors[0].new_empty(0, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _ticket: Tensor) -> tuple[Tensor | None, ...]:
        wire = ctx.wire
        returned, wire.returning = iter(wire.returning.wait()), None
        grads = [next(returned) if floating else None for floating in wire.floating]
        return None, *grads, *[None] * (len(ctx.needs_input_grad) - 1 - len(grads))


class _Receive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, wire: _Wire, _ticket: Tensor) -> tuple[Tensor, ...]:
        ctx.wire = wire
        return wire.receive()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor]:
        wire = ctx.wire
        parcels = [
            Parcel(grad, received, sent)
            for grad, (sent, received), floating in zip(grads, wire.splits, wire.floating, strict=True)
            if floating
        ]
        wire.returning = AllToAll(parcels, wire.group, wire.meter)
        return None, grads[0].new_empty(0, dtype=torch.float32)
