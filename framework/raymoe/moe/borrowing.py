"""Who borrows which hot experts for one pass. Every worker derives the same loans from the same counts."""

from typing import NamedTuple

import numpy as np

# The routes that take as long to compute as an expert's weights take to go and its gradients to come back. Both grow
# with the expert's size, so this is a third of (FLOP/s over bytes/s), times the bytes of a weight.
PRICES = {"cpu": 128, "cuda": 1024}


class Loan(NamedTuple):
    expert: int  # its place when all are listed worker by worker
    borrower: int
    taken: np.ndarray  # [workers]: how many of each one's routes to it go to the borrower


def plan_loans(counts: np.ndarray, spare: int, price: int) -> list[Loan]:
    """`counts` are [workers, experts] routes. The busiest worker lends to the idlest for as long as that pays."""
    workers, held = len(counts), counts.shape[1] // len(counts)
    left, loads = counts.copy(), counts.sum(0).reshape(workers, held).sum(1)
    mean, borrowed, trips = -(-int(loads.sum()) // workers), np.zeros(workers, int), np.zeros(workers, int)
    loans: list[Loan] = []
    costs = [loads.max()]
    while len(free := np.flatnonzero(borrowed < spare)):
        owner, borrower = int(loads.argmax()), int(free[loads[free].argmin()])
        own = left[:, owner * held : (owner + 1) * held].sum(0)
        expert, amount = owner * held + int(own.argmax()), min(own.max(), loads[owner] - mean, mean - loads[borrower])
        if amount <= price:
            break
        # The borrower's own tokens first, which then need not travel, and the owner's last.
        order = [*(each % workers for each in range(borrower, borrower + workers) if each % workers != owner), owner]
        taken = np.zeros(workers, int)
        taken[order] = np.diff(np.minimum(left[order, expert].cumsum(), amount), prepend=0)
        loans.append(Loan(expert, borrower, taken))
        left[:, expert] -= taken
        loads[[owner, borrower]] += -amount, amount
        borrowed[borrower] += 1
        trips[[owner, borrower]] += 1
        costs.append((loads + price * trips).max())
    # As the weights arrive: by borrower, and then by owner.
    return sorted(loans[: int(np.argmin(costs))], key=lambda loan: (loan.borrower, loan.expert))


def with_loans(counts: np.ndarray, loans: list[Loan], spare: int) -> np.ndarray:
    """[senders, workers, slots] routes. A worker's slots are its own experts, and then those that it borrows."""
    workers, held = len(counts), counts.shape[1] // len(counts)
    table = np.pad(counts.reshape(workers, workers, held), ((0, 0), (0, 0), (0, spare)))
    for loan, slot in zip(loans, spare_slots(loans), strict=True):
        table[:, loan.expert // held, loan.expert % held] -= loan.taken
        table[:, loan.borrower, held + slot] = loan.taken
    return table


def spare_slots(loans: list[Loan]) -> list[int]:
    """For each loan, how many its borrower has before it."""
    borrowers = [loan.borrower for loan in loans]
    return [at - borrowers.index(borrower) for at, borrower in enumerate(borrowers)]
