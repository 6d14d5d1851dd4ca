"""The routing plan: which token goes to which expert, decided once and then only carried out.

Shapes are written with B sequences, L positions, T real tokens, D width, E experts, K top-k, H hidden, R routes.
"""

import torch
from torch import Tensor

from raymoe.ops.experts.routes import RoutingPlan


def count(index: Tensor, bins: int) -> Tensor:
    """`torch.bincount` for a known number of bins, which spares a GPU the host sync."""
    return index.new_zeros(bins).scatter_add_(0, index, torch.ones_like(index))


def place_in_group(group: Tensor, groups: int) -> Tensor:
    """For sorted group ids, each entry's position within its group."""
    sizes = count(group, groups)
    return torch.arange(len(group), device=group.device) - (sizes.cumsum(0) - sizes)[group]


def plan_routes(
    token: Tensor,
    expert: Tensor,
    row: Tensor,
    *,
    rows: int,
    experts: int,
    fan_out: int,
    capacity: int | None,
    precedence: Tensor | None = None,
    taken: Tensor | None = None,
) -> tuple[RoutingPlan, Tensor]:
    """Sorts requests by expert, and keeps the first `capacity` that each row makes of each expert.

    Request i asks that `token[i]`, of sequence `row[i]`, go to `expert[i]`; requests come in the order of their
    tokens. They are served in that order, or as `precedence` lists them, after the [B, E] that are `taken` already.
    Returns the plan, and the index of the request behind each of its routes.
    """
    ordered, request = expert.sort(stable=True)
    if capacity is not None:
        if precedence is None:
            place = place_in_group(ordered * rows + row[request], experts * rows)
        else:
            queue, served = (expert * rows + row)[precedence].sort(stable=True)
            place = torch.empty_like(request).index_copy_(0, precedence[served], place_in_group(queue, experts * rows))
            place = place[request]
        kept = (place if taken is None else place + taken[row[request], ordered]) < capacity
        ordered, request = ordered[kept], request[kept]
    return RoutingPlan(token[request], count(ordered, experts), fan_out), request
