"""The MoE layer: remove pads, route, truncate, run the experts, restore pads."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.profiler import record_function

from raymoe.config import ConfigError, MoEConfig
from raymoe.config.seeds import derive_seed
from raymoe.moe.experts import Experts, RoutedExperts, SharedExperts
from raymoe.moe.plan import PadRemover, within_capacity
from raymoe.moe.router import MakeRouter, Router, build_router, named_router, sequence_counts


@dataclass(frozen=True)
class MoEStats:
    """Counts from one call on one worker. They add up over micro-batches and workers."""

    positions: int  # batch * length
    tokens: int  # the positions that are not pads
    drops: Tensor | int  # requests that found their expert full
    load: Tensor  # [experts] int64 requests, dropped ones included
    entropy: Tensor  # of the router's scores in nats, summed over the tokens
    requests: Tensor  # [batch, experts] int64: the load by sequence

    @property
    def dropped(self) -> int:
        """As a number, for which the host waits on a GPU."""
        return int(self.drops)


class MoELayer(nn.Module):
    """What our own layer and that of a `transformers` model share: all but how tokens choose their experts."""

    width: int
    capacity: int | None
    router: Router
    experts: RoutedExperts
    shared: SharedExperts | None

    @property
    def collective_group(self) -> ProcessGroup | None:
        """The workers that must all call this layer, or all skip it: the `group` of a `cond` around it."""
        return self.experts.collective_group

    @property
    def chooser(self) -> nn.Module:
        """The module whose parameters choose the experts."""
        return self.router

    def rebalance(self, load: Tensor) -> None:
        """Call after each update, with `stats.load` summed over the step's micro-batches and workers."""
        experts = self.router.config.experts
        if load.shape != (experts,):
            raise ValueError(f"load must be [experts] = ({experts},), not {tuple(load.shape)}.")
        weights = list(self.chooser.parameters())
        if not weights or any(each.requires_grad for each in weights):
            self.router.rebalance(load)
        else:  # a frozen router keeps its choices
            self.router.note_shares(load)

    def forward(
        self, x: Tensor, padding: Tensor | None = None, *given: Tensor, taken: Tensor | None = None
    ) -> tuple[Tensor, Tensor, MoEStats]:
        """Maps [batch, length, width] to the same shape, with zeros where `padding` is true.

        Also returns the weighted balancing loss plus z-loss, as a mean over this call's real tokens, and the stats.
        `taken` [batch, experts] are the requests of each row's earlier tokens, which count against its capacity.
        `given` are [batch, length, ...] results of a router that has run already.
        """
        if x.dim() != 3 or x.shape[2] != self.width:
            raise ValueError(f"x must be [batch, length, {self.width}], not {tuple(x.shape)}.")
        if padding is not None and padding.shape != x.shape[:2]:
            raise ValueError(f"padding must be [batch, length] = {tuple(x.shape[:2])}, not {tuple(padding.shape)}.")
        # A later token's score can take an earlier one's slot, so evaluation serves requests by position.
        by_score = self.training and self.capacity is not None and self.router.config.truncate == "score"
        if by_score and taken is not None:
            raise ConfigError("model.moe.truncate=score is not causal in training, so a cache needs eval mode.")
        batch, length, _ = x.shape
        experts, top_k = self.router.config.experts, self.router.config.top_k
        with record_function("raymoe.route"):
            row = torch.arange(batch, device=x.device)[:, None].expand(batch, length)
            pads = None if padding is None else PadRemover(padding)
            tokens, row, *routed = (pads.remove(each) if pads else each.flatten(0, 1) for each in (x, row, *given))
            routing = self.router(tokens, row, batch, *routed)
            served = None
            if self.capacity is not None:
                if self.router.context:
                    taken = sequence_counts(F.pad(routing.requests, (0, int(routing.skips))), self.router.context)[1]
                served = within_capacity(
                    routing.expert.flatten(),
                    row[:, None].expand(-1, top_k).flatten(),
                    rows=batch,
                    experts=experts + routing.skips,
                    capacity=self.capacity,
                    precedence=routing.precedence if by_score else None,
                    taken=taken,
                )
            if routing.skips:
                real = routing.expert.flatten() < experts
                served = real if served is None else served & real
        shared = None if self.shared is None else functools.partial(self.shared, tokens)
        y = self._run_experts(tokens, routing.expert, routing.gates, served, shared)
        requests = routing.requests
        dropped = 0 if served is None else requests.sum() - served.sum()
        stats = MoEStats(batch * length, len(tokens), dropped, requests.sum(0), routing.entropy, requests)
        return pads.restore(y) if pads else y.view(x.shape), routing.aux_loss / max(len(tokens), 1), stats

    def _run_experts(self, *arguments: Any) -> Tensor:
        return self.experts(*arguments)


class MoE(MoELayer):
    """A top-k mixture of SwiGLU experts, each of inner width `hidden`. docs/layer.md shows it in your own trainer.

    `layer(x, padding=None)` takes [batch, length, width], and returns `(y, aux_loss, stats)`. `capacity` is an expert's
    slots for each sequence, and `group` the workers to spread the experts over. `router` is a subclass of `Router`, or
    a partial of one. `seed=None` draws a seed from torch's generator. The rest are as the keys of those names.
    """

    experts: Experts

    def __init__(
        self,
        width: int,
        hidden: int,
        experts: int,
        top_k: int,
        capacity: int | None = None,
        *,
        group: ProcessGroup | None = None,
        renormalize: bool | None = None,
        balance_weight: float = MoEConfig.balance_weight,
        z_weight: float = MoEConfig.z_weight,
        scores: str = MoEConfig.scores,
        balance_over: str = MoEConfig.balance_over,
        bias_rate: float = MoEConfig.bias_rate,
        groups: int = MoEConfig.groups,
        top_groups: int = MoEConfig.top_groups,
        group_scores: int | None = MoEConfig.group_scores,
        shared: int = MoEConfig.shared,
        noise: float = MoEConfig.noise,
        truncate: str = MoEConfig.truncate,
        router: MakeRouter = Router,
        kernel: str = "auto",
        overlap: bool = True,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        try:
            config = MoEConfig(
                experts,
                hidden,
                top_k,
                renormalize=renormalize,
                balance_weight=balance_weight,
                z_weight=z_weight,
                kernel=kernel,
                scores=scores,
                balance_over=balance_over,
                bias_rate=bias_rate,
                groups=groups,
                top_groups=top_groups,
                group_scores=group_scores,
                shared=shared,
                noise=noise,
                truncate=truncate,
            ).resolved()
        except ConfigError as error:
            raise ConfigError(str(error).replace(MoEConfig.prefix, "")) from None
        if width < 1:
            raise ConfigError(f"width={width} must be at least 1.")
        check_capacity(capacity)
        self.width, self.capacity = width, capacity
        self._make_router = router
        self.router = build_router(router, width, config, seed=0).to(torch.empty(0).device)
        self.experts = Experts(width, config, overlap, group)
        self.shared = SharedExperts(width, shared * hidden) if shared else None
        self.initialize(int(torch.randint(2**62, (), device="cpu")) if seed is None else seed)

    @classmethod
    def from_config(cls, width: int, config: MoEConfig, capacity: int | None = None, seed: int | None = None) -> Self:
        """The layer that the `model.moe` keys describe. `capacity` is what `capacity_factor` comes to."""
        keys: dict[str, Any] = vars(config) | {"router": named_router(config.router)}
        if keys.pop("capacity_factor") and capacity is None:
            raise ConfigError(f"model.moe.capacity_factor={config.capacity_factor} needs from_config's `capacity`.")
        return cls(width, **keys, capacity=capacity, seed=seed)

    def initialize(self, seed: int, output_gain: float = 1.0) -> None:
        """Draws the weights. An expert's depend on the seed and its global id, and not on where it lives."""
        fresh = build_router(self._make_router, self.width, self.router.config, derive_seed(seed, "router"))
        values = dict([*fresh.named_parameters(), *fresh.named_buffers()])
        for name, tensor in [*self.router.named_parameters(), *self.router.named_buffers()]:
            if name not in values:
                raise ConfigError(
                    f"Nothing initialises router.{name}. Make it in the __init__ of a subclass of Router."
                )
            tensor.detach().copy_(values[name].detach())
        self.experts.initialize(derive_seed(seed, "experts"), output_gain)
        if self.shared is not None:
            self.shared.initialize(derive_seed(seed, "shared"), output_gain)


def rebalance_layers(
    layers: Iterable[MoELayer],
    loads: Iterable[tuple[MoELayer, Tensor]],
    device: torch.device,
    sum_over_workers: Callable[[Tensor], object],
) -> None:
    """Moves the routers' state by all workers' loads, which take one collective together."""
    if layers := [layer for layer in layers if layer.router.has_state]:
        sizes = [layer.router.config.experts for layer in layers]
        total = torch.zeros(sum(sizes), dtype=torch.int64, device=device)
        by_layer = dict(zip(layers, total.split(sizes), strict=True))
        for layer, load in loads:
            if layer in by_layer:
                by_layer[layer] += load
        sum_over_workers(total)
        for layer, load in by_layer.items():
            layer.rebalance(load)


def check_capacity(capacity: int | None) -> None:
    if capacity is not None and (capacity < 1 or capacity != int(capacity)):
        raise ConfigError(f"capacity={capacity} must be a whole number of slots, at least 1, or None for dropless.")


class AuxLoss(nn.Module):
    """Call it with a further loss, summed over the real tokens, and the trainer adds that to the layers' own."""

    def forward(self, loss: Tensor) -> Tensor:
        return loss


@dataclass
class Collected:
    aux_losses: list[Tensor] = field(default_factory=list)  # each summed over its real tokens
    stats: list[tuple[MoELayer, MoEStats]] = field(default_factory=list)


@contextmanager
def collecting(model: nn.Module) -> Iterator[Collected]:
    """What the model's layers return inside the block. A rerun comes later, in backward, so each counts once."""
    collected = Collected()

    def collect(module: nn.Module, _: object, result: Any) -> None:
        loss = result[1] * result[2].tokens if isinstance(module, MoELayer) else result
        if type(loss) is Tensor:  # and not a fake one, from a branch that `cond` only probes
            collected.aux_losses.append(loss)
            collected.stats += [(module, result[2])] if isinstance(module, MoELayer) else []

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, MoELayer | AuxLoss):
                hooks.enter_context(module.register_forward_hook(collect))
        yield collected
