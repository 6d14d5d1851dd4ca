"""A differentiable all-to-all with uneven splits, in two halves so that other work can run between them.

Autograd runs nodes in the reverse of their order in forward. So gradients set off where the tensors arrived, and
are awaited where the tensors set off: whatever hid the transfer in forward hides it in backward too.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from raymoe.parallel.meter import Meter

_KEPT: ContextVar[Iterator[list[Tensor]] | None] = ContextVar("kept receive buffers", default=None)


class SendBuffer(NamedTuple):
    rows: Tensor
    send_splits: list[int]  # rows for each worker of the group
    receive_splits: list[int]  # rows from each
    learns: bool = True  # or else no gradient travels back. All workers must agree


class AllToAll:
    """Starts to send the buffers; `wait` returns what arrived. Gradients of float buffers travel the other way.

    Every worker enters the backward transfer even if its own buffers need no gradient, as long as its backward is
    after any of `anchors` or after all leaves.
    """

    def __init__(
        self, buffers: Sequence[SendBuffer], group: ProcessGroup, meter: Meter, anchors: Sequence[Tensor] = ()
    ) -> None:
        self._transfer = _Transfer(buffers, group, meter)
        self._kept = next(kept) if (kept := _KEPT.get()) else None
        if self._kept:
            self._transfer.arriving = [rows.detach() for rows in self._kept]
        leaf = buffers[0].rows.new_empty(0, dtype=torch.float32).requires_grad_()
        self._ticket = _Send.apply(self._transfer, *(buffer.rows for buffer in buffers), leaf, *anchors)

    def wait(self) -> tuple[Tensor, ...]:
        arrived = _Receive.apply(self._transfer, self._ticket)
        if self._kept is not None:
            self._kept[:] = [rows.detach() for rows in arrived]
        return arrived


def sending_once(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps what the all-to-alls in `function` receive. A second call on the same input gets that, unsent."""
    return functools.update_wrapper(functools.partial(_call_keeping, defaultdict(list), function), function)


def _call_keeping(kept: dict[int, list[Tensor]], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    before = _KEPT.set(kept[place] for place in itertools.count())
    try:
        return function(*args, **kwargs)
    finally:
        _KEPT.reset(before)


class _Transfer:
    """What the two halves share. It outlives forward, so it holds tensors only while they travel."""

    def __init__(self, buffers: Sequence[SendBuffer], group: ProcessGroup, meter: Meter) -> None:
        self.splits = [(buffer.send_splits, buffer.receive_splits) for buffer in buffers]
        self.floating = [buffer.learns and buffer.rows.is_floating_point() for buffer in buffers]
        self.group, self.meter = group, meter
        self.arriving: list[Tensor] = []
        self.pending: list[dist.Work] = []
        self.returning: AllToAll | None = None

    def send(self, tensors: Sequence[Tensor]) -> None:
        for rows, (sent, received) in zip(tensors, self.splits, strict=False):  # anchors follow the buffers
            into = rows.new_empty(sum(received), *rows.shape[1:])
            work = dist.all_to_all_single(into, rows.contiguous(), received, sent, group=self.group, async_op=True)
            self.arriving.append(into)
            self.pending.append(work)
            leaving = sum(sent) - sent[self.group.rank()]
            self.meter.token_bytes += leaving * math.prod(rows.shape[1:]) * rows.element_size()

    def receive(self) -> tuple[Tensor, ...]:
        with self.meter.timing("all_to_all"):
            for work in self.pending:
                work.wait()
        arrived = tuple(self.arriving)
        self.arriving, self.pending = [], []
        return arrived


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transfer: _Transfer, *tensors: Tensor) -> Tensor:
        ctx.transfer = transfer
        if not transfer.arriving:
            transfer.send(tensors)
        return tensors[0].new_empty(0, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _ticket: Tensor) -> tuple[Tensor | None, ...]:
        transfer = ctx.transfer
        returned, transfer.returning = iter(transfer.returning.wait()), None
        grads = [next(returned) if floating else None for floating in transfer.floating]
        return None, *grads, *[None] * (len(ctx.needs_input_grad) - 1 - len(grads))


class _Receive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transfer: _Transfer, _ticket: Tensor) -> tuple[Tensor, ...]:
        ctx.transfer, arrived = transfer, transfer.receive()
        ctx.mark_non_differentiable(
            *(rows for rows, floating in zip(arrived, transfer.floating, strict=True) if not floating)
        )
        return arrived

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor]:
        transfer = ctx.transfer
        buffers = [
            SendBuffer(grad, received, sent)
            for grad, (sent, received), floating in zip(grads, transfer.splits, transfer.floating, strict=True)
            if floating
        ]
        transfer.returning = AllToAll(buffers, transfer.group, transfer.meter)
        return None, grads[0].new_empty(0, dtype=torch.float32)
