"""A view of the routing plan with one slot for each sequence, expert and unit of capacity."""

import torch
from torch import Tensor

from raymoe.moe.plan import place_in_group, plan_routes
from raymoe.ops.experts.routes import add_rows_, take_rows


class TruncatingDispatcher:
    """In each sequence, an expert takes its first `capacity` requests by position.

    `requests` is [batch, length, experts], and non-zero where a token asks for an expert.
    """

    def __init__(self, requests: Tensor, capacity: int) -> None:
        requests = torch.as_tensor(requests)
        if requests.dim() != 3:
            raise ValueError(f"requests must be [batch, length, experts], not {tuple(requests.shape)}.")
        if capacity < 1 or capacity != int(capacity):
            raise ValueError(f"capacity={capacity} must be a whole number, at least 1.")
        batch, length, experts = requests.shape
        capacity = int(capacity)
        row, position, expert = requests.nonzero(as_tuple=True)
        plan, request = plan_routes(
            row * length + position, expert, row, rows=batch, experts=experts, fan_out=experts, capacity=capacity
        )
        row, expert = row[request], expert[request]
        self._token, self._expert = plan.token, expert
        self._slot = (row * experts + expert) * capacity + place_in_group(expert * batch + row, experts * batch)
        self._tokens, self._slots = torch.Size((batch, length)), torch.Size((batch, experts, capacity))
        self._dtype = requests.dtype if requests.is_floating_point() else torch.get_default_dtype()

    def dispatch(self, x: Tensor) -> Tensor:
        """[batch, length, ...] to [batch, experts, capacity, ...]. An empty slot holds its sequence's position 0."""
        _expect("x", x, self._tokens)
        batch, length = self._tokens
        if not length:  # there is no position 0
            return x.sum(1)[:, None, None].expand(*self._slots, *x.shape[2:]).to(x.dtype, copy=True)
        first = torch.arange(batch, device=self._token.device) * length
        source = first.repeat_interleave(self._slots[1:].numel()).index_copy_(0, self._slot, self._token)
        return take_rows(x.flatten(0, 1), source).unflatten(0, self._slots)

    def combine(self, y: Tensor) -> Tensor:
        """[batch, experts, capacity, ...] to [batch, length, ...]: each token's slots, summed."""
        _expect("y", y, self._slots)
        total = y.new_zeros(self._tokens.numel(), *y.shape[3:])
        return add_rows_(total, self._token, take_rows(y.flatten(0, 2), self._slot)).unflatten(0, self._tokens)

    def nonpadding(self) -> Tensor:
        """[batch, experts, capacity]: 1 at the slots that hold a token."""
        return self._ones_at(self._slot, self._slots)

    def gates(self) -> Tensor:
        """[batch, length, experts]: 1 at the requests that were granted."""
        experts = self._slots[1]
        return self._ones_at(self._token * experts + self._expert, torch.Size((*self._tokens, experts)))

    def _ones_at(self, index: Tensor, shape: torch.Size) -> Tensor:
        return index.new_zeros(shape.numel(), dtype=self._dtype).index_fill_(0, index, 1).view(shape)


def _expect(name: str, tensor: Tensor, leading: torch.Size) -> None:
    if tensor.shape[: len(leading)] != leading:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, which does not start with {tuple(leading)}.")
