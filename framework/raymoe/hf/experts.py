"""Puts a family's stacked experts on our dispatcher and kernels. The module keeps its class and its parameters."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from raymoe.config import ConfigError
from raymoe.moe.experts import Computation, RoutedExperts
from raymoe.ops.experts import as_operands, choose_kernel
from raymoe.ops.experts.clamp import Clamp, sides
from raymoe.ops.experts.plain import project
from raymoe.ops.experts.routes import RoutingPlan, add_rows_, take_rows, without_tail
from raymoe.ops.experts.stacks import Stacks, with_output_bias

NO_LIMIT = 1e30


class AdaptedExperts(RoutedExperts):
    """Comes before the family's own class. The flags are those of `transformers`' `use_experts_implementation`."""

    layer: nn.Module  # routes what the model gives to `forward`
    is_tuned: bool  # whether our kernels compute it
    clamp: Clamp | None
    has_gate: bool
    has_bias: bool
    has_post_expert_norm: bool
    is_concatenated: bool  # or else the gate's and the up's columns take turns

    def forward(self, tokens: Tensor, expert_ids: Tensor, gates: Tensor) -> Tensor:  # type: ignore[override]
        if hasattr(self, "parametrizations"):  # its factors would be taken for dense weights, and summed
            raise ConfigError("PEFT cannot adapt raymoe's experts. Leave them out of its targets, or use lora.rank.")
        return self.layer.for_the_model(tokens, expert_ids, gates)  # type: ignore[operator]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _new_adapted, (type(self).__bases__[1],), vars(self)

    @property
    def hidden(self) -> int:
        return self.matrices()[1].shape[2]

    def matrices(self) -> tuple[Tensor, Tensor]:
        """As [E, outputs, inputs]."""
        if not hasattr(self, "down_proj"):  # three flat stacks, as in DBRX
            gate, up, down = (each.unflatten(0, (len(self.ids), -1)) for each in self.parameters())
            return torch.cat([gate, up], dim=1), down.mT
        w_in, w_out = self._weight(), self.get_parameter("down_proj")
        return (w_in.mT, w_out.mT) if self.is_transposed else (w_in, w_out)

    def biases(self) -> tuple[Tensor, ...]:
        return (self._weight("_bias"), self.get_parameter("down_proj_bias")) if self.has_bias else ()

    def _weight(self, suffix: str = "") -> Tensor:
        return self.get_parameter(("gate_up_proj" if self.has_gate else "up_proj") + suffix)

    def activate(self, up: Tensor) -> Tensor:
        own: Any = self
        if self.has_gate and hasattr(self, "_apply_gate"):
            return own._apply_gate(up)
        function = own.act_fn if hasattr(self, "act_fn") else own.mlp.activation_fn
        return function(up.chunk(2, -1)[0]) * up.chunk(2, -1)[1] if self.has_gate else function(up)

    def computation(self, device: torch.device, dtype: torch.dtype) -> Computation:
        stacks = dict(zip(("w_in", "w_out", "bias_in", "bias_out"), self.matrices() + self.biases(), strict=False))
        stacks |= self.factors()
        kernel = choose_kernel(self.kernel if self.is_tuned else "looped", device, dtype, stacks)
        flipped = ("w_in", "w_out") if self.is_transposed else ()
        stacks |= {name: self.get_parameter(self.projections[name[2:]]) for name in flipped}  # whose casts are kept
        stacks = {
            name: each.mT if name in flipped else each for name, each in as_operands(kernel, stacks, dtype).items()
        }
        if not self.is_tuned:  # the norms are among the stacks only so that backward waits for them too
            norms = {name: each for name, each in self.named_parameters() if each.dim() < 3}
            return Computation(self._one_by_one, norms | stacks, takes_parts=False)
        kernel = functools.partial(kernel, clamp=self.clamp)
        return Computation(functools.partial(with_output_bias, kernel) if self.has_bias else kernel, stacks)

    def _one_by_one(self, x: Tensor, gates: Tensor, plan: RoutingPlan, **named: Tensor) -> Tensor:
        """Any expert, by the family's own functions and autograd."""
        gates, plan = without_tail(gates, plan)
        experts = Stacks(**{name: each for name, each in named.items() if name in Stacks._fields}).by_expert()
        biases, outputs = named["bias_out"].unbind() if self.has_bias else [None] * len(experts), []
        for rows, one, bias in zip(take_rows(x, plan.token).split(plan.counts.tolist()), experts, biases, strict=True):
            outputs.append(project(self.activate(project(rows, one.up, one.bias_in)).to(x.dtype), one.down, bias))
        y = torch.cat(outputs)
        if self.has_post_expert_norm:
            y = self._apply_post_expert_norm(y, torch.repeat_interleave(plan.counts))  # type: ignore[operator]
        return add_rows_(torch.zeros_like(x, dtype=gates.dtype), plan.token, y * gates[:, None]).to(x.dtype)


def adapt_experts(module: Any, name: str, kernel: str) -> AdaptedExperts:
    if "forward" in vars(module):
        raise ConfigError(
            f"{name} has a hook of accelerate's, which would go round our kernels. Load with no device_map."
        )
    shapes = [each.shape for each in module.parameters()]
    flat = len(shapes) == 3 and len(set(shapes)) == 1 and len(shapes[0]) == 2
    if not (flat or hasattr(module, "down_proj")) or any(not each.is_floating_point() for each in module.parameters()):
        raise ConfigError(f"{name} does not keep its experts as stacks of gate, up and down matrices, in floats.")
    count = module.num_experts if flat else len(module.down_proj)
    if not flat and any(shape[:1] != (count,) for shape in shapes):
        raise ConfigError(f"{name} has a parameter that its experts share, so they cannot be split.")
    flags = {"has_gate": True, "has_bias": False, "has_post_expert_norm": False, "is_concatenated": True}
    for flag, value in (flags | {"is_transposed": not flat}).items():  # for the two forms that set none
        vars(module).setdefault(flag, value)
    module.__class__ = _adapted_class(module.__class__)
    module.hold(count, kernel)
    module.projections = {} if flat else {"in": "gate_up_proj" if module.has_gate else "up_proj", "out": "down_proj"}
    module.clamp, module.is_tuned = _fit_gate(module)
    if kernel not in ("auto", "looped") and not module.is_tuned:
        raise ConfigError(f"model.moe.kernel={kernel} is for SwiGLU experts, and {name} has others. Leave it out.")
    return module


@functools.cache
def _adapted_class(own: type) -> type:
    return type(own.__name__, (AdaptedExperts, own), {"__module__": own.__module__})


def _new_adapted(own: type) -> Any:
    return object.__new__(_adapted_class(own))


@torch.no_grad()
def _fit_gate(experts: AdaptedExperts) -> tuple[Clamp | None, bool]:
    """Reads a clamp's three numbers off the family's function, and says whether that then explains all of it."""
    if not experts.has_gate or experts.has_post_expert_norm:
        return None, False

    def theirs(a: Tensor | float, b: Tensor | float) -> Tensor:
        pairs = torch.stack([torch.as_tensor(each, dtype=torch.float64, device="cpu") for each in (a, b)], dim=-1)
        return experts.activate(pairs.view(-1, 2)).double().flatten()

    slope, saturated = float(theirs(1.0, 1.0) - theirs(1.0, 0.0)), float(theirs(1.0, NO_LIMIT) - theirs(1.0, 0.0))
    if not 0.5 < slope < 1:
        return None, False
    found = saturated / slope, float(torch.tensor(slope, dtype=torch.float64).logit()), float(theirs(1.0, 0.0)) / slope
    limit, alpha, offset = (float(f"{number:.5g}") for number in found)
    in_turns = not experts.is_concatenated
    grid = torch.linspace(-3, 3, 41, dtype=torch.float64, device="cpu").sinh() ** 3
    pairs = torch.cartesian_prod(grid, grid)
    for candidate in (Clamp(NO_LIMIT, interleaved=True) if in_turns else None, Clamp(limit, alpha, offset, in_turns)):
        a, b = sides(pairs, candidate)
        if torch.allclose((nn.functional.silu(a) * b).flatten(), theirs(*pairs.T), rtol=1e-6, atol=1e-9):
            return candidate, True
    return None, False
