"""Carries out a routing plan whose experts are spread over a group of workers.

A token goes once to each other worker that has a route for it, with the list of those routes. That worker sums its
experts' gated outputs and sends one row back. Tokens for a worker's own experts stay where they are.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.profiler import record_function

from raymoe.config import TrainingError
from raymoe.moe.plan import count
from raymoe.ops.experts import Kernel
from raymoe.ops.experts.routes import RoutingPlan, add_rows_, take_rows
from raymoe.parallel.all_to_all import AllToAll, Parcel
from raymoe.parallel.meter import Meter


@dataclass
class Deliveries:
    """What one forward received. A second forward on the same input that is given this sends nothing."""

    sizes: list[Tensor] = field(default_factory=list)
    tokens: list[Tensor] = field(default_factory=list)
    results: list[Tensor] = field(default_factory=list)


@dataclass(frozen=True)
class Dispatcher:
    group: ProcessGroup
    meter: Meter
    kernel: Kernel
    overlap: bool
    layer: int  # the same on the workers that are at the same layer

    def __call__(
        self,
        x: Tensor,
        gates: Tensor,
        plan: RoutingPlan,
        w_in: Tensor,
        w_out: Tensor,
        kept: Deliveries | None,
        meanwhile: Callable[[], Tensor] | None = None,
    ) -> Tensor:
        me, workers, held = self.group.rank(), self.group.size(), len(w_in)
        with record_function("raymoe.dispatch"):
            counts = plan.counts.view(workers, held)
            owner = _spread(counts.sum(1), len(plan.token))
            cell = owner * len(x) + plan.token
            wanted = x.new_zeros(workers * len(x), dtype=torch.bool).index_fill_(0, cell, True).view(workers, len(x))
            wanted[me].zero_()
            ours, theirs, incoming = self._exchange_sizes(counts, wanted.sum(1), kept)
            own_counts = ours[me][:held]
            first = sum(sum(sizes[:held]) for sizes in ours[:me])
            own = slice(first, first + sum(own_counts))
            ours[me] = [0] * (held + 1)
            rows_out, rows_in = ([sizes[held] for sizes in side] for side in (ours, theirs))
            routes_out, routes_in = ([sum(sizes[:held]) for sizes in side] for side in (ours, theirs))

            travelling = wanted.nonzero_static(size=sum(rows_out))[:, 1]  # by worker, and in order within each
            place = (wanted.cumsum(1, dtype=torch.int32) - 1).take(cell)  # each route's row in its message
            outward = AllToAll(
                [
                    Parcel(take_rows(x, travelling), rows_out, rows_in),
                    Parcel(torch.cat([gates[: own.start], gates[own.stop :]]), routes_out, routes_in),
                    Parcel(torch.cat([place[: own.start], place[own.stop :]]), routes_out, routes_in),
                ],
                self.group,
                self.meter,
                anchors=(w_in, w_out),
                kept=kept.tokens if kept else None,
            )

        # Half of the routes that stay here hide the journey out, and the other half the journey back.
        early = (held + 1) // 2 if self.overlap else 0
        middle = own.start + sum(own_counts[:early])
        if self.overlap:
            w_in, w_in_early, w_in_late = _WholeAndParts.apply(w_in, early)
            w_out, w_out_early, w_out_late = _WholeAndParts.apply(w_out, early)
            part = RoutingPlan(plan.token[own.start : middle], counts[me, :early], plan.fan_out)
            y = self._compute(x, gates[own.start : middle], part, w_in_early, w_out_early)

        more = meanwhile() if meanwhile else None

        rows, row_gates, place = outward.wait()
        token, expert = _arrived_routes(place, incoming)
        if not self.overlap:  # one pass over the experts, with matmuls as large as they can be
            token = torch.cat([token, plan.token[own] + len(rows)])
            expert = torch.cat([expert, _spread(counts[me], own.stop - own.start)])
            rows, row_gates = torch.cat([rows, x]), torch.cat([row_gates, gates[own]])
        order = expert.argsort(stable=True)
        part = RoutingPlan(token[order], count(expert, held), plan.fan_out)
        results = self._compute(rows, row_gates.index_select(0, order), part, w_in, w_out)
        if not self.overlap:
            results, y = results.split([sum(rows_in), len(x)])
        homeward = AllToAll(
            [Parcel(results, rows_in, rows_out)], self.group, self.meter, kept=kept.results if kept else None
        )

        if 0 < early < held:
            part = RoutingPlan(plan.token[middle : own.stop], counts[me, early:], plan.fan_out)
            y = y + self._compute(x, gates[middle : own.stop], part, w_in_late, w_out_late)
        else:
            y = y.clone()
        if more is not None:
            y += more
        with record_function("raymoe.combine"):
            return add_rows_(y, travelling, homeward.wait()[0])

    def _compute(self, x: Tensor, gates: Tensor, plan: RoutingPlan, w_in: Tensor, w_out: Tensor) -> Tensor:
        self.meter.routes += len(plan.token)
        return self.kernel(x, gates, plan, w_in, w_out)

    def _exchange_sizes(
        self, counts: Tensor, rows: Tensor, kept: Deliveries | None
    ) -> tuple[list[list[int]], list[list[int]], Tensor]:
        """For each worker, the routes to each expert and then the rows: those we have for it, and those it sends us.

        The latter also come as a tensor. This is the layer's one host sync, unless it has pads or capacity.
        """
        stamp = 2 * self.layer + torch.is_grad_enabled()
        ours = torch.cat([counts, rows[:, None], torch.full_like(rows, stamp)[:, None]], dim=1)
        ones = [1] * len(ours)
        (theirs,) = AllToAll(
            [Parcel(ours, ones, ones)], self.group, self.meter, kept=kept.sizes if kept else None
        ).wait()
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


class _WholeAndParts(torch.autograd.Function):
    """A stack, and its two parts. Their gradients are added into the kernel's fresh one for the whole, with no copy."""

    @staticmethod
    def forward(ctx: Any, stack: Tensor, cut: int) -> tuple[Tensor, ...]:
        return stack.view_as(stack), stack[:cut], stack[cut:]

    @staticmethod
    def backward(ctx: Any, whole: Tensor, first: Tensor, second: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled():
            return whole + torch.cat([first, second]), None
        whole[: len(first)] += first
        whole[len(first) :] += second
        return whole, None


def _spread(counts: Tensor, total: int) -> Tensor:
    """Each index i, `counts[i]` times."""
    return torch.repeat_interleave(counts, output_size=total)


def _arrived_routes(place: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """The row and the expert of each route that arrived, given each sender's [routes for each expert, rows]."""
    counts, rows = sizes[:, :-1], sizes[:, -1]
    cell = _spread(counts.flatten(), len(place))
    sender, expert = cell // counts.shape[1], cell % counts.shape[1]
    return place + (rows.cumsum(0) - rows)[sender], expert
