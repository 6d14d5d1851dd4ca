"""Dispatch and combine: tokens go to the workers that hold their experts, and the results come back.

A token goes once to each other worker that has a route for it, with the list of those routes. That worker sums its
experts' gated outputs and sends one row back. Tokens for a worker's own experts stay where they are.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.profiler import record_function

from raymoe.config import ConfigError, TrainingError
from raymoe.moe.plan import count, plan_routes
from raymoe.ops.experts.routes import RoutingPlan, add_rows_, take_rows
from raymoe.parallel.all_to_all import AllToAll, SendBuffer
from raymoe.parallel.meter import Meter


class ExpertTable:
    """Where each expert lives: worker w of the group holds `ids[w]`, in that order. All hold equally many."""

    def __init__(self, ids: Sequence[Sequence[int]]) -> None:
        self.ids = ids
        flat = [expert for held in ids for expert in held]
        self.experts = len(flat)
        self._slots = None if flat == sorted(flat) else torch.tensor(flat, device="cpu").argsort()

    @classmethod
    def contiguous(cls, experts: int, workers: int) -> Self:
        if experts % workers:
            raise ConfigError(f"experts={experts} does not divide by the group's {workers} workers.")
        held = experts // workers
        return cls([range(first, first + held) for first in range(0, experts, held)])

    def slots(self, expert_ids: Tensor) -> Tensor:
        """Each expert's place when all are listed worker by worker."""
        return expert_ids if self._slots is None else self._slots.to(expert_ids.device)[expert_ids]


class Routes(NamedTuple):
    """A kernel's input. The plan numbers the experts as this worker holds them."""

    rows: Tensor
    gates: Tensor
    plan: RoutingPlan


@dataclass(frozen=True)
class Dispatched:
    """One worker's tokens, on their way."""

    staying: Routes  # to this worker's own experts
    staying_counts: list[int]  # by expert
    sent_tokens: Tensor  # by worker, and in order within each
    rows_out: list[int]
    rows_in: list[int]
    incoming: Tensor  # [workers, held + 1]: each sender's routes to each expert, and then its rows
    transfer: AllToAll

    def stays(self, start: int, stop: int) -> Routes:
        """The routes that stay here, to the experts from `start` up to `stop`."""
        (x, gates, plan), part = self.staying, slice(*(sum(self.staying_counts[:end]) for end in (start, stop)))
        return Routes(x, gates[part], RoutingPlan(plan.token[part], plan.counts[start:stop], plan.fan_out))

    def wait(self, *, with_staying: bool = False) -> Routes:
        """The other workers' routes to this one's experts. `with_staying` puts its own tokens after their rows."""
        rows, gates, place = self.transfer.wait()
        x, own_gates, own = self.staying
        counts, sizes, held = self.incoming[:, :-1], self.incoming[:, -1], len(own.counts)
        cell = _spread(counts.flatten(), len(place))
        token, expert = place + (sizes.cumsum(0) - sizes)[cell // held], cell % held
        if with_staying:
            token = torch.cat([token, own.token + len(rows)])
            expert = torch.cat([expert, _spread(own.counts, len(own.token))])
            rows, gates = torch.cat([rows, x]), torch.cat([gates, own_gates])
        order = expert.argsort(stable=True)
        return Routes(rows, gates.index_select(0, order), RoutingPlan(token[order], count(expert, held), own.fan_out))


@dataclass(frozen=True)
class Dispatcher:
    """Both steps only start their transfer, so the caller can compute while it runs."""

    group: ProcessGroup
    table: ExpertTable
    meter: Meter
    layer: int  # the same on the workers that are at the same layer

    def dispatch(
        self, x: Tensor, expert_ids: Tensor, gates: Tensor, served: Tensor | None = None, anchors: Sequence[Tensor] = ()
    ) -> Dispatched:
        """Takes what `Experts` does. `anchors` are as in `AllToAll`."""
        me, workers = self.group.rank(), self.group.size()
        with record_function("raymoe.dispatch"):
            plan, request = plan_routes(self.table.slots(expert_ids), self.table.experts, served)
            gates, counts = gates.flatten().index_select(0, request), plan.counts.view(workers, -1)
            cell = _spread(counts.sum(1), len(plan.token)) * len(x) + plan.token
            wanted = x.new_zeros(workers * len(x), dtype=torch.bool).index_fill_(0, cell, True).view(workers, len(x))
            wanted[me].zero_()
            ours, theirs, incoming = self._exchange_sizes(counts, wanted.sum(1))
            own_counts, first = ours[me][:-1], sum(sum(sizes[:-1]) for sizes in ours[:me])
            own = slice(first, first + sum(own_counts))
            ours[me] = [0]
            rows_out, rows_in = ([sizes[-1] for sizes in side] for side in (ours, theirs))
            routes_out, routes_in = ([sum(sizes[:-1]) for sizes in side] for side in (ours, theirs))

            sent = wanted.nonzero_static(size=sum(rows_out))[:, 1]
            place = (wanted.cumsum(1, dtype=torch.int32) - 1).take(cell)  # each route's row in its message
            buffers = [
                SendBuffer(take_rows(x, sent), rows_out, rows_in),
                SendBuffer(torch.cat([gates[: own.start], gates[own.stop :]]), routes_out, routes_in),
                SendBuffer(torch.cat([place[: own.start], place[own.stop :]]), routes_out, routes_in),
            ]
            transfer = AllToAll(buffers, self.group, self.meter, anchors)
        staying = Routes(x, gates[own], RoutingPlan(plan.token[own], counts[me], plan.fan_out))
        return Dispatched(staying, own_counts, sent, rows_out, rows_in, incoming, transfer)

    def combine(self, dispatched: Dispatched, results: Tensor) -> Callable[[Tensor], Tensor]:
        """Sends back a result for each row that arrived. Returns what waits, and adds this worker's to a [T, D]."""
        transfer = AllToAll([SendBuffer(results, dispatched.rows_in, dispatched.rows_out)], self.group, self.meter)

        def add_to(y: Tensor) -> Tensor:
            with record_function("raymoe.combine"):
                return add_rows_(y, dispatched.sent_tokens, transfer.wait()[0])

        return add_to

    def _exchange_sizes(self, counts: Tensor, rows: Tensor) -> tuple[list[list[int]], list[list[int]], Tensor]:
        """For each worker, the routes to each expert and then the rows: those we have for it, and those it sends us.

        The latter also come as a tensor. This is the layer's one host sync, unless it has pads or capacity.
        """
        stamp = 2 * self.layer + torch.is_grad_enabled()
        ours = torch.cat([counts, rows[:, None], torch.full_like(rows, stamp)[:, None]], dim=1)
        ones = [1] * len(ours)
        (theirs,) = AllToAll([SendBuffer(ours, ones, ones)], self.group, self.meter).wait()
        theirs = theirs.clone()
        theirs[self.group.rank(), :-1].zero_()
        sent, received = torch.stack([ours, theirs]).tolist()
        for worker, sizes in enumerate(received):
            if sizes[-1] != stamp:
                raise TrainingError(
                    f"Workers {self.group.rank()} and {worker} of an expert group are not in step: they are in"
                    " different MoE layers, or only one records gradients. Build the same layers on each,"
                    " and choose a branch that holds a MoE with cond(..., group=)."
                )
        return [sizes[:-1] for sizes in sent], [sizes[:-1] for sizes in received], theirs[:, :-1]


def _spread(counts: Tensor, total: int) -> Tensor:
    """Each index i, `counts[i]` times."""
    return torch.repeat_interleave(counts, output_size=total)
