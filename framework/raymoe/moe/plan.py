"""The routing plan: which token goes to which expert, decided once and then only carried out.

Shapes are written with B sequences, L positions, T real tokens, D width, E experts, K top-k, H hidden, R routes.
"""

import torch
from torch import Tensor

from raymoe.ops.experts.routes import RoutingPlan, add_rows_, take_rows, without_tail
from raymoe.ops.gpu import on_host, to_device


def count(index: Tensor, bins: int) -> Tensor:
    """`torch.bincount` for a known number of bins, which spares a GPU the host sync."""
    return index.new_zeros(bins).scatter_add_(0, index, torch.ones_like(index))


def place_in_group(group: Tensor, groups: int) -> Tensor:
    """For sorted group ids, each entry's position within its group."""
    sizes = count(group, groups)
    return torch.arange(len(group), device=group.device) - (sizes.cumsum(0) - sizes)[group]


def within_capacity(
    expert: Tensor,
    row: Tensor,
    *,
    rows: int,
    experts: int,
    capacity: int,
    precedence: Tensor | None = None,
    taken: Tensor | None = None,
) -> Tensor:
    """True at the first `capacity` requests that each row makes of each expert.

    Request i is of sequence `row[i]`, for `expert[i]`. They are served in order, or as `precedence` lists them, after
    the [B, E] that are `taken` already.
    """
    queue = expert * rows + row
    queue, request = (queue if precedence is None else queue[precedence]).sort(stable=True)
    request = request if precedence is None else precedence[request]
    place = torch.empty_like(request).index_copy_(0, request, place_in_group(queue, experts * rows))
    return (place if taken is None else place + taken[row, expert]) < capacity


def plan_routes(expert_ids: Tensor, experts: int, served: Tensor | None = None) -> tuple[RoutingPlan, Tensor]:
    """Sorts the [T, K] requests by expert: all, or with a tail of those where `served` is false.

    Returns the plan, and the flat index of the request behind each of its routes.
    """
    wanted, top_k = expert_ids.flatten(), expert_ids.shape[1]
    wanted = wanted if served is None else wanted.masked_fill(~served.flatten(), experts)
    narrow = torch.int16 if experts < 2**15 else torch.int32  # fewer passes of a radix sort
    request = wanted.to(narrow).argsort(stable=True)
    return RoutingPlan(request // top_k, count(wanted, experts + 1)[:-1], top_k, served is not None), request


def embedding_to_padding(x: Tensor) -> Tensor:
    """1.0 where a vector along the last axis is all zeros, and 0.0 elsewhere."""
    return (x == 0).all(-1).to(x.dtype if x.is_floating_point() else torch.get_default_dtype())


class PadRemover:
    """Drops the rows that `mask` marks as pads, by index, so that not even a NaN in them is ever read.

    The mask is non-zero or true at pads. It covers the leading axes of the tensors, which `remove` flattens to one.
    """

    def __init__(self, mask: Tensor) -> None:
        mask = torch.as_tensor(mask)
        self._shape = mask.shape
        self._real = to_device((on_host(mask).reshape(-1) == 0).nonzero().squeeze(1), mask.device)

    def remove(self, x: Tensor) -> Tensor:
        """[*mask.shape, ...] to [real rows, ...], in order."""
        if x.shape[: len(self._shape)] != self._shape:
            raise ValueError(f"A tensor of shape {tuple(x.shape)} does not start with the mask's {tuple(self._shape)}.")
        return x.flatten(0, len(self._shape) - 1).index_select(0, self._real.to(x.device))

    def restore(self, y: Tensor) -> Tensor:
        """[real rows, ...] to [*mask.shape, ...], with zeros at the pads."""
        if y.shape[:1] != self._real.shape:
            raise ValueError(f"The mask has {len(self._real)} real rows, but the tensor has shape {tuple(y.shape)}.")
        padded = y.new_zeros(self._shape.numel(), *y.shape[1:]).index_copy_(0, self._real.to(y.device), y)
        return padded.unflatten(0, self._shape)


class TruncatingDispatcher:
    """A view of the plan with slots. In each sequence, an expert takes its first `capacity` requests by position.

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
        served = torch.zeros_like(requests, dtype=torch.bool)
        served[row, position, expert] = within_capacity(expert, row, rows=batch, experts=experts, capacity=capacity)
        every_expert = torch.arange(experts, device=requests.device).expand(batch * length, experts)
        plan, request = plan_routes(every_expert, experts, served)
        request, plan = without_tail(request, plan)
        row, expert = plan.token // length, request % experts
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
