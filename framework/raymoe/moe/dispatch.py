"""Dispatch and combine: tokens go to the workers that hold their experts, and the results come back.

A token goes once to each other worker that has a route for it, with the list of those routes. That worker sums its
experts' gated outputs and sends one row back. Tokens for a worker's own experts stay where they are.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.profiler import record_function

from raymoe.autodiff.recompute import once
from raymoe.config import ConfigError, TrainingError
from raymoe.moe.borrowing import PRICES, Loan, plan_loans, spare_slots, with_loans
from raymoe.moe.plan import plan_routes
from raymoe.ops.experts.routes import RoutingPlan, add_tokens, take_tokens
from raymoe.ops.gpu import to_device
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
        return expert_ids if self._slots is None else to_device(self._slots, expert_ids.device)[expert_ids]


class Routes(NamedTuple):
    """A kernel's input. The plan numbers the experts by this worker's slots."""

    rows: Tensor
    gates: Tensor
    plan: RoutingPlan
    counts: list[int]  # the plan's, on the host

    def of_slots(self, start: int, stop: int) -> tuple[Tensor, Tensor, RoutingPlan]:
        part, plan = slice(sum(self.counts[:start]), sum(self.counts[:stop])), self.plan
        return self.rows, self.gates[part], RoutingPlan(plan.token[part], plan.counts[start:stop], plan.fan_out)


class Sizes(NamedTuple):
    """What the host knows of one pass, by the other worker. This worker's own rows count as none."""

    routes_out: np.ndarray  # [workers, slots]
    routes_in: np.ndarray
    rows_out: list[int]
    rows_in: list[int]
    loans: list[Loan]


@dataclass(frozen=True)
class Dispatched:
    """One worker's tokens, on their way."""

    staying: Routes
    sent_tokens: Tensor  # by worker, and in order within each. T stands for a row that no route uses
    sizes: Sizes
    transfer: AllToAll

    def wait(self, *, with_staying: bool = False) -> Routes:
        """The other workers' routes to this one's experts. `with_staying` puts its own tokens after their rows."""
        rows, gates, place = self.transfer.wait()
        (x, own_gates, own, own_counts), counts = self.staying, self.sizes.routes_in
        first_rows = np.cumsum(self.sizes.rows_in) - self.sizes.rows_in
        totals = counts.sum(0) + (own_counts if with_staying else 0)
        sizes, offsets, by_slot = _uploaded(rows.device, counts, first_rows, totals)
        cell = _spread(sizes, len(place))
        token, slot = place + offsets[cell // len(totals)], cell % len(totals)
        if with_staying:
            token = torch.cat([token, own.token + len(rows)])
            slot = torch.cat([slot, _spread(own.counts, len(own.token))])
            rows, gates = torch.cat([rows, x]), torch.cat([gates, own_gates])
        order = slot.argsort(stable=True)
        return Routes(
            rows, gates.index_select(0, order), RoutingPlan(token[order], by_slot, own.fan_out), totals.tolist()
        )


@dataclass(frozen=True)
class Dispatcher:
    """Each step only starts its transfer, so the caller can compute while it runs."""

    group: ProcessGroup
    table: ExpertTable
    meter: Meter
    layer: int  # the same on the workers that are at the same layer
    spare: int = 0  # how many experts a worker may borrow
    price: int | None = None  # of a loan, in routes

    def dispatch(
        self, x: Tensor, expert_ids: Tensor, gates: Tensor, served: Tensor | None = None, anchors: Sequence[Tensor] = ()
    ) -> Dispatched:
        """Takes what `Experts` does. `anchors` are as in `AllToAll`."""
        me, workers, tokens = self.group.rank(), self.group.size(), len(x)
        with record_function("raymoe.dispatch"):
            plan, request = plan_routes(self.table.slots(expert_ids), self.table.experts, served)
            worker = replace(plan, counts=plan.counts.view(workers, -1).sum(1)).experts()
            rows = self._rows(worker, plan.token, tokens)
            sizes = once(lambda: self._exchange_sizes(plan.counts, rows, tokens))
            by_worker = sizes.routes_out.sum(1)
            token, request, worker = (each[: by_worker.sum()] for each in (plan.token, request, worker))
            if sizes.loans:
                slot, order = self._slots_with_loans(sizes, x.device).sort(stable=True)
                token, request, worker = token[order], request[order], slot // sizes.routes_out.shape[1]
                rows = self._rows(worker, token, tokens)
            gates = gates.flatten().index_select(0, request)
            own = slice(int(by_worker[:me].sum()), int(by_worker[: me + 1].sum()))
            far_worker, far_token, far_gates = (
                torch.cat([t[: own.start], t[own.stop :]]) for t in (worker, token, gates)
            )
            rows_out, own_counts = np.array(sizes.rows_out), sizes.routes_out[me]
            most, first_rows, counts = _uploaded(x.device, rows_out, rows_out.cumsum() - rows_out, own_counts)
            # Each route's row in its message. A rerun that routes otherwise is refused later, and must stay in bounds.
            place = torch.minimum(rows.take(far_worker * tokens + far_token), most[far_worker]).sub_(1).clamp_(min=0)
            sent = token.new_full((sum(sizes.rows_out) + 1,), tokens).index_put_(
                (first_rows[far_worker] + place,), far_token
            )[:-1]

            by_worker[me], routes_in = 0, sizes.routes_in.sum(1).tolist()
            buffers = [
                SendBuffer(take_tokens(x, sent, workers - 1), sizes.rows_out, sizes.rows_in),
                SendBuffer(far_gates, by_worker.tolist(), routes_in),
                SendBuffer(place.int(), by_worker.tolist(), routes_in),
            ]
            transfer = AllToAll(buffers, self.group, self.meter, anchors)
        staying = Routes(x, gates[own], RoutingPlan(token[own], counts, plan.fan_out), own_counts.tolist())
        return Dispatched(staying, sent, sizes, transfer)

    def lent(self, loans: list[Loan]) -> list[int]:
        """Which of its own experts this worker sends, in order."""
        held = len(self.table.ids[0])
        return [loan.expert % held for loan in loans if loan.expert // held == self.group.rank()]

    def lend(self, loans: list[Loan], weights: Sequence[Tensor], learning: Sequence[bool]) -> AllToAll:
        """`weights` are the `lent` experts' parts of each stack. Those that are `learning` get gradients back."""
        me, workers, held = self.group.rank(), range(self.group.size()), len(self.table.ids[0])
        pairs = [(loan.expert // held, loan.borrower) for loan in loans]
        out, back = [pairs.count((me, other)) for other in workers], [pairs.count((other, me)) for other in workers]
        buffers = [SendBuffer(rows, out, back, learns) for rows, learns in zip(weights, learning, strict=True)]
        return AllToAll(buffers, self.group, self.meter)

    def combine(
        self, dispatched: Dispatched, results: Tensor, anchors: Sequence[Tensor] = ()
    ) -> Callable[[Tensor], Tensor]:
        """Sends back a result for each row that arrived. Returns what waits, and adds this worker's to a [T, D]."""
        buffer = SendBuffer(results, dispatched.sizes.rows_in, dispatched.sizes.rows_out)
        transfer = AllToAll([buffer], self.group, self.meter, anchors)

        def add_to(y: Tensor) -> Tensor:
            with record_function("raymoe.combine"):
                return add_tokens(y, dispatched.sent_tokens, transfer.wait()[0], self.group.size() - 1)

        return add_to

    def _rows(self, worker: Tensor, token: Tensor, tokens: int) -> Tensor:
        """[workers, T]: how many tokens, up to and with each, have a route to that worker."""
        wanted = token.new_zeros(self.group.size() + 1, tokens, dtype=torch.bool)  # one more for the plan's tail
        wanted.view(-1).index_fill_(0, worker * tokens + token, True)
        return wanted[:-1].cumsum(1, dtype=torch.int32)

    def _exchange_sizes(self, counts: Tensor, rows: Tensor, tokens: int) -> Sizes:
        """This is the layer's one host sync. To borrow, each worker must know all the others' counts."""
        me, workers, stamp = self.group.rank(), self.group.size(), 2 * self.layer + torch.is_grad_enabled()
        ours = torch.cat([counts.view(workers, -1), rows[:, -1:].sum(1, keepdim=True)], dim=1)
        if self.spare:
            ours = torch.cat([ours.flatten(), ours.new_full((1,), tokens)]).expand(workers, -1)
        ours = torch.cat([ours, ours.new_full((workers, 1), stamp)], dim=1)
        both = torch.stack([ours, ours])
        self.meter.token_bytes += (workers - 1) * ours[0].nbytes
        with self.meter.timing("all_to_all"):
            dist.all_to_all_single(both[1], ours, group=self.group)
        sent, received = both.cpu().numpy()
        for worker in np.flatnonzero(received[:, -1] != stamp):
            raise TrainingError(
                f"Workers {me} and {worker} of an expert group are not in step: they are in"
                " different MoE layers, or only one records gradients. Build the same layers on each,"
                " and choose a branch that holds a MoE with cond(..., group=)."
            )
        sent, received, loans = sent[:, :-1], received[:, :-1], []
        if self.spare:
            whole, lengths = received[:, :-1].reshape(workers, workers, -1), received[:, -1:]
            by_expert = whole[..., :-1].reshape(workers, -1)
            price = PRICES[counts.device.type] if self.price is None else self.price
            if loans := plan_loans(by_expert, self.spare, price):
                # Nobody knows how many rows the moved routes share, so a message has room for the most there can be.
                table, held = with_loans(by_expert, loans, 1 + max(spare_slots(loans))), whole.shape[2] - 1
                most = np.minimum(whole[..., -1] + table[..., held:].sum(2), np.minimum(table.sum(2), lengths))
                whole = np.concatenate([table, most[..., None]], axis=2)
            sent, received = whole[me].copy(), whole[:, me].copy()
        sent[me, -1], received[me] = 0, 0
        return Sizes(sent[:, :-1], received[:, :-1], sent[:, -1].tolist(), received[:, -1].tolist(), loans)

    def _slots_with_loans(self, sizes: Sizes, device: torch.device) -> Tensor:
        """For each route, in the order of the experts: its place when all slots are listed worker by worker."""
        held, slots = len(self.table.ids[0]), sizes.routes_out.shape[1]
        runs = [(expert, expert // held * slots + expert % held) for expert in range(self.table.experts)]
        runs += [
            (loan.expert, loan.borrower * slots + held + at)
            for loan, at in zip(sizes.loans, spare_slots(sizes.loans), strict=True)
        ]
        targets = np.array([slot for _, slot in sorted(runs)])
        places, lengths = _uploaded(device, targets, sizes.routes_out.flatten()[targets])
        return places[_spread(lengths, int(sizes.routes_out.sum()))]


def _uploaded(device: torch.device, *arrays: np.ndarray) -> tuple[Tensor, ...]:
    """Flattened, and in one copy."""
    joined = torch.from_numpy(np.concatenate([each.flatten() for each in arrays], dtype=np.int64))
    return to_device(joined, device).split([each.size for each in arrays])


def _spread(counts: Tensor, total: int) -> Tensor:
    """Each index i, `counts[i]` times."""
    return torch.repeat_interleave(counts, output_size=total)
