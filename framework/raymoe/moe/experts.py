"""The routed experts, in stacked weights on any number of workers, and the shared ones."""

import copy
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.profiler import record_function

from raymoe.config import ConfigError, MoEConfig
from raymoe.config.lora import factor_names
from raymoe.config.seeds import derive_seed
from raymoe.moe.dispatch import Dispatched, Dispatcher, ExpertTable
from raymoe.moe.plan import plan_routes
from raymoe.ops.experts import Kernel, as_operands, choose_kernel
from raymoe.ops.experts.routes import RoutingPlan, without_tail
from raymoe.ops.linear import Linear, as_operand, compute_type, input_type, linear
from raymoe.parallel.mesh import ExpertShard
from raymoe.parallel.meter import Meter

# Workers build a group's layers in one order, so a layer's ordinal tells whether they are at the same one.
_LAYERS_BUILT: dict[str, Iterator[int]] = defaultdict(itertools.count)


def _under_present_autocast(function: Callable[[], Tensor], device: str, dtype: torch.dtype) -> Callable[[], Tensor]:
    enabled = torch.is_autocast_enabled(device)

    def call() -> Tensor:
        with torch.autocast(device, enabled=enabled):  # as a decorator, it would stop torch.compile
            return function().to(dtype)

    return call


class Computation(NamedTuple):
    """How one call computes the experts that this worker holds."""

    kernel: Kernel  # of the rows, the gates, the plan, and the stacks by name
    stacks: dict[str, Tensor]
    takes_parts: bool = True  # whether it can be given only some of the experts, as slices of the stacks


class RoutedExperts(ExpertShard):
    """All of a layer's routed experts, or after `shard` one worker's. Each parameter stacks them on its first axis."""

    projections: dict[str, str]  # the names of the stacks of matrices, by their side: "in" and "out"
    is_transposed = False  # whether they are stored as [E, inputs, outputs]
    lora_scale: float
    spare = 0  # how many of the others' experts this worker may borrow for a pass
    loan_price: int | None = None

    def hold(self, experts: int, kernel: str, overlap: bool = True) -> None:
        """Not in `__init__`, since a module that exists already may become one of these."""
        self.kernel, self.overlap, self.meter = kernel, overlap, Meter()
        self.table, self.ids = ExpertTable.contiguous(experts, 1), range(experts)
        self.group = None
        self.collective_group: ProcessGroup | None = None  # all the workers that a forward may wait for

    def computation(self, device: torch.device, dtype: torch.dtype) -> Computation:
        raise NotImplementedError

    def factors(self) -> dict[str, Tensor]:
        """LoRA's, as a kernel names them."""
        found: dict[str, Tensor] = {}
        for side, name in self.projections.items():
            a, b = (getattr(self, each, None) for each in factor_names(name))
            if a is not None and b is not None:
                found |= {f"a_{side}": a, f"b_{side}": b * self.lora_scale}
        return found

    def shard(self, group: ProcessGroup | None) -> None:
        """Keeps only this worker's share of the experts."""
        if self.group is not None:
            raise ConfigError(
                "These experts are sharded already. Build the MoE with no group, and parallelize it once."
            )
        self._place(group)
        if self.group is None:
            return
        for path, stack in list(self.named_parameters()):
            owner, _, name = path.rpartition(".")
            own = stack.detach().chunk(self.group.size())[self.group.rank()].clone()
            setattr(self.get_submodule(owner), name, nn.Parameter(own, stack.requires_grad))

    def _place(self, group: ProcessGroup | None) -> None:
        if group is not None and group.size() > 1:
            from raymoe.parallel.dtensors import spread_state

            self.table = ExpertTable.contiguous(self.table.experts, group.size())
            self.ids = cast(range, self.table.ids[group.rank()])
            self.group = self.collective_group = group
            self._ordinal = next(_LAYERS_BUILT[group.group_name])
            spread_state(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy is in the same process groups."""
        memo |= {id(group): group for group in (self.group, self.collective_group)}
        memo[id(self)] = copied = type(self).__new__(type(self))
        vars(copied).update(copy.deepcopy(vars(self), memo))
        if self.group is not None:
            from raymoe.parallel.dtensors import spread_moments

            spread_moments(copied)
        return copied

    def forward(
        self,
        tokens: Tensor,
        expert_ids: Tensor,
        gates: Tensor,
        served: Tensor | None = None,
        meanwhile: Callable[[], Tensor] | None = None,
    ) -> Tensor:
        """For each of [T, D] tokens, the sum of the outputs of its [T, K] different experts, times its [T, K] gates.

        `served` is true at the requests that capacity has left. `meanwhile` gives [T, D] more to add, and runs while
        the tokens travel.
        """
        if expert_ids.dim() != 2 or expert_ids.shape != gates.shape or tokens.shape[:-1] != expert_ids.shape[:1]:
            shapes = ", ".join(str(tuple(each.shape)) for each in (tokens, expert_ids, gates))
            raise ValueError(f"tokens, expert_ids and gates must be [T, width], [T, K] and [T, K], not {shapes}.")
        dtype = compute_type(tokens)
        meanwhile = _under_present_autocast(meanwhile, tokens.device.type, dtype) if meanwhile else None

        def compute(x: Tensor, gates: Tensor, plan: RoutingPlan, *weights: Tensor) -> Tensor:
            self.meter.routes += plan.counts.sum() if plan.has_tail else len(gates)
            return kernel(x, gates, plan, **dict(zip(named, weights, strict=True)))

        with torch.autocast(tokens.device.type, enabled=False), record_function("raymoe.experts"):
            x = tokens.to(dtype).contiguous()
            kernel, named, takes_parts = self.computation(tokens.device, dtype)
            gates, stacks = gates.to(torch.promote_types(dtype, torch.float32)), list(named.values())
            if self.group is not None:
                dispatcher = Dispatcher(self.group, self.table, self.meter, self._ordinal, self.spare, self.loan_price)
                sent = dispatcher.dispatch(x, expert_ids, gates, served, anchors=stacks)
                return self._together(dispatcher, sent, compute, stacks, self.overlap and takes_parts, meanwhile)
            plan, request = plan_routes(expert_ids, len(self.ids), served)
            if not x.is_cuda:
                request, plan = without_tail(request, plan)
            gates = gates.masked_fill(~served.view_as(gates), 0) if served is not None and plan.has_tail else gates
            y = compute(x, gates.flatten().index_select(0, request), plan, *stacks)
            return y + meanwhile() if meanwhile else y

    def _together(
        self,
        dispatcher: Dispatcher,
        sent: Dispatched,
        compute: Callable[..., Tensor],
        stacks: list[Tensor],
        overlap: bool,
        meanwhile: Callable[[], Tensor] | None,
    ) -> Tensor:
        """With `overlap`, half of the routes that stay here hide the journey out, and the other half the journey back.

        Without, there is one pass over the experts, with matmuls as large as they can be.
        """
        held, loans = len(self.ids), sent.sizes.loans
        # Among many workers, so few routes stay that halving them would cost more in sums than it hides.
        half, lent = held if dispatcher.group.size() > 4 else (held + 1) // 2, dispatcher.lent(loans)
        whole, early, late, leaving = zip(*(_WholeAndParts.apply(stack, half, lent) for stack in stacks), strict=True)
        lending = dispatcher.lend(loans, leaving, [stack.requires_grad for stack in stacks]) if loans else None
        parts = [compute(*sent.staying.of_slots(0, half), *early)] if overlap else []
        parts += [meanwhile()] if meanwhile else []
        arrived, borrowed = sent.wait(with_staying=not overlap), lending.wait() if lending else ()
        slots = held + (len(borrowed[0]) if borrowed else 0)
        results = compute(*arrived.of_slots(0, held), *whole)
        if any(arrived.counts[held:]):
            results = results + compute(*arrived.of_slots(held, slots), *borrowed)
        if not overlap:
            results, own = results.split([sum(sent.sizes.rows_in), len(sent.staying.rows)])
            parts.append(own)
        add_results = dispatcher.combine(sent, results, anchors=borrowed)
        if overlap and half < held:
            parts.append(compute(*sent.staying.of_slots(half, held), *late))
        if overlap and any(sent.staying.counts[held:]):
            parts.append(compute(*sent.staying.of_slots(held, slots), *borrowed))
        return add_results(functools.reduce(torch.add, parts))


class Experts(RoutedExperts):
    """SwiGLU experts."""

    def __init__(self, width: int, config: MoEConfig, overlap: bool = True, group: ProcessGroup | None = None) -> None:
        super().__init__()
        self.hold(config.experts, config.kernel, overlap)
        self._place(group)
        self.projections = {"in": "w_in", "out": "w_out"}
        self.w_in = nn.Parameter(torch.empty(len(self.ids), 2 * config.hidden, width))  # the gate's rows, then the up's
        self.w_out = nn.Parameter(torch.empty(len(self.ids), width, config.hidden))

    def initialize(self, seed: int, output_gain: float) -> None:
        for slot, expert in enumerate(self.ids):
            draw_(self.w_in.detach()[slot], derive_seed(seed, "in", expert))
            draw_(self.w_out.detach()[slot], derive_seed(seed, "out", expert), output_gain)

    def computation(self, device: torch.device, dtype: torch.dtype) -> Computation:
        stacks = {"w_in": self.w_in, "w_out": self.w_out} | self.factors()
        kernel = choose_kernel(self.kernel, device, dtype, stacks)
        return Computation(kernel, as_operands(kernel, stacks, dtype))


class _WholeAndParts(torch.autograd.Function):
    """A stack, its two halves and copies of some experts. Their gradients are added into that of the whole."""

    @staticmethod
    def forward(ctx: Any, stack: Tensor, cut: int, some: list[int]) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.cut, ctx.some, ctx.shape = cut, some, stack.shape
        copies = torch.stack([stack[each] for each in some]) if some else stack.new_empty(0, *stack.shape[1:])
        return stack.view_as(stack), stack[:cut], stack[cut:], copies

    @staticmethod
    def backward(ctx: Any, whole: Tensor | None, *parts: Tensor | None) -> tuple[Tensor | None, ...]:
        *halves, copies = parts
        pairs: list[Any] = [*zip((slice(ctx.cut), slice(ctx.cut, None)), halves, strict=True)]
        pairs += zip(ctx.some, () if copies is None else copies, strict=False)
        whole = whole.clone() if whole is not None and torch.is_grad_enabled() else whole
        for where, part in pairs:
            if part is not None:
                whole = part.new_zeros(ctx.shape) if whole is None else whole
                whole[where].add_(part)
        return whole, None, None


class _Projection(Linear):
    """Computes in the type of its input, as the routed experts do."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, as_operand(self.weight, input_type(x)))


class SharedExperts(nn.Module):
    """Ungated experts add up to one wider SwiGLU. Its weights are dense ones: no expert group splits them."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.up = _Projection(width, hidden, hidden)  # the gate, and the up
        self.out = _Projection(hidden, width)

    def initialize(self, seed: int, output_gain: float) -> None:
        draw_(self.up.weight, derive_seed(seed, "up"))
        draw_(self.out.weight, derive_seed(seed, "out"), output_gain)

    def forward(self, tokens: Tensor) -> Tensor:
        a, b = self.up(tokens).chunk(2, dim=-1)
        return self.out(F.silu(a) * b)


@torch.no_grad()
def draw_(weight: Tensor, seed: int, gain: float = 1.0) -> None:
    """Fills an [outputs, inputs] matrix with normal values of the variance that `nn.Linear` starts with.

    They are drawn on the CPU from a seed of their own, so that they are the same on any device and layout.
    """
    if not weight.is_meta:
        values = torch.randn(
            weight.shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu"
        )
        weight.copy_(values.mul_(gain * (3 * weight.shape[-1]) ** -0.5))
