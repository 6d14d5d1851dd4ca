"""Makes one of our MoE layers from a family's router and experts: pads, capacity, balancing and the routing bias."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from raymoe.config import ConfigError, MoEConfig
from raymoe.hf.experts import AdaptedExperts
from raymoe.moe.experts import RoutedExperts
from raymoe.moe.layer import MoELayer
from raymoe.moe.plan import count
from raymoe.moe.router import Decision, Router, Routing


def is_routing_bias(name: str) -> bool:
    """By name, since `from_pretrained` makes even a frozen parameter require a gradient."""
    return bool(re.search(r"(correction|expert|balancing)_bias", name))


class Rows(NamedTuple):
    """What the experts are not told: how their tokens lie in the batch."""

    sequences: int = 1
    padding: Tensor | None = None  # [B, L]


@dataclass
class Call:
    """Shared by a model's layers."""

    rows: Rows = field(default_factory=Rows)
    padding: Tensor | None = None  # for the next forward, in place of an attention mask
    outer_padding: Tensor | None = None  # as the whole model's call had it


class GivenRouter(Router):
    """Prices the choices that the family's router has made, and moves its bias."""

    def __init__(self, config: MoEConfig, parent: nn.Module, bias: str | None) -> None:
        nn.Module.__init__(self)
        self.config, self._hold = config, Decision()
        self.habits: set[str] = set()  # what the family's router was seen to do
        self._bias = bias and (parent.get_submodule(bias.rpartition(".")[0]), bias.rpartition(".")[2])
        even = torch.full((config.experts,), 1 / config.experts, device=next(parent.parameters()).device)
        self.register_buffer("balance_bias", None)
        self.register_buffer("balance_share", even if config.balance_over == "batch" else None)

    @property
    def bias(self) -> Tensor | None:
        return getattr(*self._bias) if self._bias else None

    @property
    def has_state(self) -> bool:
        return self.balance_share is not None or bool(self._bias and self.config.bias_rate)

    def widen_bias(self) -> None:
        """In bf16, a step would round to nothing."""
        if (bias := self.bias) is not None:
            bias.requires_grad_(False).data = bias.data.to(torch.promote_types(bias.dtype, torch.float32))

    @torch.no_grad()
    def rebalance(self, load: Tensor) -> None:
        super().rebalance(load)
        self.widen_bias()
        if self.bias is not None:  # any further entries are for routes to no expert
            self.bias.view(-1)[: len(load)].add_((load.sum() - len(load) * load).sign(), alpha=self.config.bias_rate)

    def forward(self, tokens: Tensor, row: Tensor, rows: int, logits: Tensor, expert: Tensor, gates: Tensor) -> Routing:  # type: ignore[override]
        config, experts = self.config, self.config.experts
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if "gives probabilities" in self.habits:
            logits = logits.clamp(min=torch.finfo(logits.dtype).tiny).log()
        log_scores = F.logsigmoid(logits) if "sigmoid" in self.habits else logits
        log_chances = log_scores.log_softmax(-1)
        chances = log_chances.exp()
        skips = logits.shape[1] > experts or "topk" not in self.habits
        if skips:
            expert, gates = _distinct(expert, gates, experts)
        precedence = None
        if config.truncate == "score":
            scores = (log_scores if "sigmoid" in self.habits else log_chances).detach()
            asked = scores.gather(1, expert.clamp(max=experts - 1)).flatten()
            precedence = self._hold(asked.argsort(descending=True, stable=True))
        requests = count((row[:, None] * (experts + 1) + expert).flatten(), rows * (experts + 1))
        requests = requests.view(rows, experts + 1)[:, :experts]
        aux_loss = config.balance_weight * self._balance(chances[:, :experts], requests, row)
        if config.z_weight:
            aux_loss = aux_loss + config.z_weight * logits.logsumexp(-1).square().sum()
        return Routing(expert, gates, aux_loss, requests, -(chances * log_chances).detach().sum(), precedence, skips)


def _distinct(expert: Tensor, gates: Tensor, none: int) -> tuple[Tensor, Tensor]:
    """A gate of zero stands for no expert, and an expert that a token names twice gets the sum of its gates."""
    expert = expert.masked_fill(gates == 0, none)
    same = expert[:, :, None] == expert[:, None, :]
    return expert.masked_fill(same.tril(-1).any(-1), none), (same * gates[:, None, :]).sum(-1)


class AdaptedLayer(MoELayer):
    """A child of the experts, so that they keep their names. It holds no parameter."""

    router: GivenRouter

    def __init__(
        self, parent: nn.Module, experts: AdaptedExperts, config: MoEConfig, capacity: int | None, call: Call
    ) -> None:
        super().__init__()
        chooser = getattr(parent, "router", None) or getattr(parent, "gate", None)
        if not isinstance(chooser, nn.Module):
            raise ConfigError(f"{type(parent).__name__} has no module named router or gate beside its experts.")
        vars(self).update(experts=experts, _chooser=chooser)  # not as children, which they would be twice
        self.width, self.capacity, self.call, self.shared = experts.matrices()[0].shape[2], capacity, call, None
        tensors = [name for name, _ in (*parent.named_parameters(), *parent.named_buffers())]
        bias = next(filter(is_routing_bias, tensors), None)
        top_k = _top_k(chooser, parent)
        config = replace(config, experts=len(experts.ids), top_k=top_k, hidden=experts.hidden)
        self.router = GivenRouter(config.resolved(), parent, bias)
        self.router.widen_bias()
        self.logits: Tensor | None = None
        chooser.forward = functools.partial(self._choose, chooser.forward)

    @property
    def chooser(self) -> nn.Module:
        return vars(self)["_chooser"]

    def _choose(self, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Outside autocast, as our own router: bf16 would tie scores that differ."""
        first = arguments[0]
        if torch.is_autocast_enabled(first.device.type):
            arguments = first.to(next(self.chooser.parameters()).dtype), *arguments[1:]
        with torch.autocast(first.device.type, enabled=False):
            if self.router.habits:
                result = forward(*arguments, **options)
            else:
                with _Watching() as watching:
                    result = forward(*arguments, **options)
        logits = next(each for each in (result if isinstance(result, tuple) else [result]) if each.is_floating_point())
        if not self.router.habits:
            self.router.habits = watching.habits(logits)
        self.logits = logits
        return result

    def for_the_model(self, tokens: Tensor, expert_ids: Tensor, gates: Tensor) -> Tensor:
        logits, self.logits = self.logits, None
        if logits is None:
            raise ConfigError("These experts need their router to have run just before them.")
        rows, padding = self.call.rows
        x, *given = (each.reshape(rows, -1, each.shape[-1]) for each in (tokens, logits, expert_ids, gates))
        if padding is not None and padding.shape[1] != x.shape[1]:  # the mask covers a cache too
            padding = padding[:, -x.shape[1] :]
        return self(x, padding, *given)[0].view(tokens.shape).to(tokens.dtype)

    def _run_experts(self, *arguments: Any) -> Tensor:
        return RoutedExperts.forward(self.experts, *arguments)


def scale_inputs(block: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """The forward of a block whose gate scales an expert's input, as in Llama 4. Its own runs every expert on all."""
    x = x.flatten(0, -2)
    scores, logits = block.router(x)
    expert, block.experts.layer.logits = logits.topk(1).indices, logits
    gate = logits.gather(1, expert).float().sigmoid().to(scores.dtype)
    return block.shared_expert(x) + block.experts(x * gate, expert, torch.ones_like(gate)), logits


def _top_k(*modules: nn.Module) -> int:
    for holder in (*modules, *(getattr(module, "config", None) for module in modules)):
        for name in ("top_k", "top_k_experts", "num_experts_per_tok"):
            if isinstance(top_k := getattr(holder, name, None), int):
                return top_k
    raise ConfigError(f"{type(modules[0]).__name__} does not say how many experts a token has.")


class _Watching(TorchFunctionMode):
    """No config key says in all families how a router makes its scores, but its operators do."""

    def __init__(self) -> None:
        super().__init__()
        self._results: list[tuple[str, Any]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._results.append((getattr(func, "__name__", ""), result))
        return result

    def habits(self, logits: Tensor) -> set[str]:
        called = {name for name, _ in self._results}
        probabilities = any(name == "softmax" and result is logits for name, result in self._results)
        habits = {"ran"} | called & {"topk"} | ({"gives probabilities"} if probabilities else set())
        return habits | ({"sigmoid"} if "sigmoid" in called and "softmax" not in called else set())
