"""Pipeline parallelism: a stage's links to its neighbours, and the 1F1B order of its passes.

The links are nodes of autograd. So a stage's backward starts from a scalar like any other, to which its own auxiliary
losses are added. `torch.distributed.pipelining` would give a loss to the last stage alone.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from raymoe.parallel.mesh import Layout, local_part
from raymoe.parallel.meter import Meter


def one_forward_one_backward(micro_batches: int, stages_ahead: int) -> Iterator[tuple[bool, int]]:
    """Whether each pass is a forward, and its micro-batch. At most `stages_ahead` + 1 await their backward."""
    for turn in range(micro_batches + stages_ahead):
        if turn < micro_batches:
            yield True, turn
        if turn >= stages_ahead:
            yield False, turn - stages_ahead


class _Link:
    """One way between two workers, in a group of its own: NCCL would queue the two ways behind each other."""

    def __init__(self, group: ProcessGroup) -> None:
        self._group, self._peer = group, 1 - group.rank()
        self._sending: list[tuple[Any, Tensor]] = []

    def send(self, tensor: Tensor, meter: Meter, most_pending: int) -> None:
        """Waits only for the oldest, which the schedule has had the peer take."""
        self.wait(meter, most_pending - 1)
        tensor = tensor.contiguous()
        self._sending.append((dist.isend(tensor, group=self._group, group_dst=self._peer), tensor))
        meter.token_bytes += tensor.nbytes

    def receive(self, into: Tensor, meter: Meter) -> Tensor:
        with meter.timing("pipeline"):
            dist.recv(into, group=self._group, group_src=self._peer)
        return into

    def wait(self, meter: Meter, left: int = 0) -> None:
        while len(self._sending) > left:
            with meter.timing("pipeline"):
                self._sending.pop(0)[0].wait()


class Stage:
    """One worker's place in the pipeline. `shared` has the group of each parameter that other stages hold too."""

    def __init__(self, layout: Layout) -> None:
        self.ahead, self.meter = layout.pipeline - 1 - layout.stage, Meter()
        self._before, self._after = ([_Link(group) for group in groups] for groups in layout.links)
        self.shared: Mapping[str, ProcessGroup] = {}
        self.ticket: Tensor | None = None  # a zero from the newest forward, whose backward fetches the gradient

    def receive(self, like: Tensor) -> Tensor:
        return _Arrive.apply(self, _widened(like.detach()), _anchor(like)).to(like.dtype)

    def send(self, stream: Tensor) -> None:
        self.ticket = _Leave.apply(self, _widened(stream), _anchor(stream))

    def take_ticket(self) -> Tensor:
        ticket, self.ticket = self.ticket, None
        assert ticket is not None
        return ticket

    def flush(self) -> None:
        for link in (*self._before, *self._after):
            link.wait(self.meter)

    @torch.no_grad()
    def sum_shared_gradients(self, model: nn.Module) -> None:
        """After each stage has summed its own. FSDP cuts a parameter alike in all stages."""
        for name, group in self.shared.items():
            if (grad := model.get_parameter(name).grad) is not None:
                with self.meter.timing("pipeline"):
                    dist.all_reduce(local_part(grad), group=group)
                self.meter.gradient_bytes += 2 * local_part(grad).nbytes * (group.size() - 1) // group.size()


def stage_of(model: nn.Module) -> Stage | None:
    return vars(model).get("pipeline_stage")


def stages_holding(model: nn.Module, name: str) -> int:
    stage = stage_of(model)
    return stage.shared[name].size() if stage and name in stage.shared else 1


def _widened(stream: Tensor) -> Tensor:
    """Both ends must know its type, which autocast may have changed on the way."""
    return stream.to(torch.promote_types(stream.dtype, torch.float32))


def _anchor(like: Tensor) -> Tensor:
    """Keeps a link in the graph, though all before it be frozen: its peer cannot know that."""
    return like.new_empty(0).requires_grad_()


class _Arrive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stage: Stage, like: Tensor, _anchor: Tensor) -> Tensor:
        ctx.stage = stage
        return stage._before[0].receive(like.new_empty(like.shape), stage.meter)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        ctx.stage._before[1].send(grad, ctx.stage.meter, 1)
        return None, None, None


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stage: Stage, stream: Tensor, _anchor: Tensor) -> Tensor:
        ctx.stage, ctx.shape = stage, stream.shape
        stage._after[0].send(stream.detach(), stage.meter, 2)
        return stream.new_zeros(())

    @staticmethod
    def backward(ctx: Any, ticket: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.stage._after[1].receive(ticket.new_empty(ctx.shape), ctx.stage.meter), None
