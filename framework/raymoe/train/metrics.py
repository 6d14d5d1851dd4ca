"""Turns what each worker saw into one record of metrics.jsonl."""

import functools
import operator
import re
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from raymoe.config import Config, ConfigError
from raymoe.model.interface import moe_layers
from raymoe.moe.layer import MoELayer, MoEStats
from raymoe.parallel.mesh import Layout
from raymoe.parallel.meter import PAUSES, WAITS, WORK, Meter
from raymoe.parallel.pipeline import stages_holding
from raymoe.train.loss import Sums

_OURS = (
    r"step|loss|aux_loss|val_loss|objective|grad_norm|lr|tokens_per_s|step_s|mfu"
    r"|(layer\d+|worker\d+|traffic|step_s|pause_s)/.*"
)
TIMES = {part: f"step_s/{part}" for part in (*WORK, *WAITS)} | {part: f"pause_s/{part}" for part in PAUSES}
MOST_NAMED_EXPERTS = 2048  # in all layers. Beyond this, a key for each would take most of a record


@dataclass
class StepResult:
    """One step on one worker. Nothing here is reduced or read from a GPU unless the step is logged."""

    positions: int  # these four are of the global batch
    tokens: int  # the positions that are not pads
    scored: int  # the tokens whose target is learned
    count: float  # what the loss counts
    grad_norm: float = 0.0
    lr: float = 0.0
    layers: dict[MoELayer, int] = field(default_factory=dict)  # those that the step did not drop, with their numbers
    losses: list[Tensor] = field(default_factory=list)  # [cross-entropy, auxiliary, loss] sums, for each micro-batch
    extras: list[tuple[str, Tensor]] = field(default_factory=list)
    stats: list[tuple[MoELayer, MoEStats]] = field(default_factory=list)

    def means(self, sums: Sums) -> tuple[Tensor, Tensor]:
        """A micro-batch's part of the loss and of the auxiliary loss."""
        return sums.loss / (self.count or 1), sums.aux_loss / (self.tokens or 1)

    def add(self, sums: Sums) -> None:
        self.losses.append(torch.stack([each.detach() for each in (sums.cross_entropy, sums.aux_loss, sums.loss)]))
        self.extras += [(name, torch.as_tensor(value).detach()) for name, value in sums.extras.items()]
        self.stats += sums.stats


def mean_losses(result: StepResult, layout: Layout) -> list[float]:
    """The cross-entropy, the auxiliary loss and the loss of the global batch. Every worker calls this."""
    losses = layout.sum(torch.stack(result.losses).double().sum(0)).tolist()
    return [
        loss / (count or 1) for loss, count in zip(losses, (result.scored, result.tokens, result.count), strict=True)
    ]


def user_metric(name: object, value: Any) -> float:
    if not isinstance(name, str) or re.fullmatch(_OURS, name):
        raise ConfigError(f"A loss or a callback logs {name!r}, which is not text or is one of raymoe's own metrics.")
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise ConfigError(f"A loss or a callback logs {name}, which must be one number.") from None


def step_metrics(result: StepResult, config: Config, layout: Layout) -> dict[str, Any]:
    """The losses, and each MoE layer's routing, over the global batch. Every worker calls this."""
    loss, aux_loss, objective = mean_losses(result, layout)
    metrics = {"loss": loss, "aux_loss": aux_loss, "grad_norm": result.grad_norm, "lr": result.lr}
    if config.train.loss:
        metrics |= {"objective": objective} | _extras(result, layout)
    sizes = [3 + layer.router.config.experts for layer in result.layers]
    counts = result.losses[0].new_zeros(sum(sizes), dtype=torch.float64)
    for layer, row in zip(result.layers, counts.split(sizes), strict=True):
        if own := [stats for each, stats in result.stats if each is layer]:
            row[0].add_(sum(stats.tokens for stats in own))
            row[1].add_(sum(stats.drops for stats in own))
            row[2].add_(torch.stack([stats.entropy for stats in own]).double().sum())
            row[3:].add_(torch.stack([stats.load for stats in own]).sum(0))
    # The config counts the layers that this step dropped too, and only the layers know a model of the user's own.
    experts = sum(layer.router.config.experts for layer in result.layers)
    experts = experts if config.model.custom else config.model.moe_layers * config.model.moe.experts
    routing: dict[str, Any] = {}
    for at, row in zip(result.layers.values(), layout.sum_in_stage(counts).cpu().split(sizes), strict=True):
        routed, dropped, entropy, *load = row.tolist()
        requests = max(sum(load), 1)
        routing |= {
            f"layer{at}/pad_share": 1 - result.tokens / result.positions,
            f"layer{at}/drop_rate": dropped / requests,
            f"layer{at}/router_entropy": entropy / max(routed, 1),
            f"layer{at}/max_load": max(load) * len(load) / requests,
            f"layer{at}/dead_experts": load.count(0),
            **_named_loads(at, load, compact=experts > MOST_NAMED_EXPERTS),
        }
        if config.model.depth.skip:
            routing[f"layer{at}/skip_share"] = (result.tokens - routed) / max(result.tokens, 1)
    by_stage = [routing] * layout.pipeline
    if layout.pipeline_group:
        dist.all_gather_object(by_stage, routing, layout.pipeline_group)
    return functools.reduce(operator.or_, by_stage, metrics)


def _named_loads(layer: int, load: list[float], compact: bool) -> dict[str, Any]:
    """Each expert's share, or else one list of whole percents of an even share, where only a dead expert has 0."""
    requests = max(sum(load), 1)
    if compact:
        return {f"layer{layer}/load": [max(round(100 * len(load) * taken / requests), +(taken > 0)) for taken in load]}
    return {f"layer{layer}/load/expert{expert}": taken / requests for expert, taken in enumerate(load)}


def _extras(result: StepResult, layout: Layout) -> dict[str, float]:
    """As objects, since a loss need not return the same names on every worker."""
    everyone = [[(name, user_metric(name, value)) for name, value in result.extras]] * layout.workers
    if layout.world_group:
        dist.all_gather_object(everyone, everyone[0], layout.world_group)
    totals: dict[str, float] = {}
    for name, value in (pair for pairs in everyone for pair in pairs):
        totals[name] = totals.get(name, 0.0) + value / (result.count or 1)
    return totals


def count_parameters(model: nn.Module, layout: Layout | None = None) -> tuple[int, int, int]:
    """Of all workers' parts: the parameters, those that one token uses, and those of them that are in matmuls."""
    sizes: dict[Tensor, float] = {
        each: each.numel() / stages_holding(model, name) for name, each in model.named_parameters()
    }
    total = active = sum(sizes.values())
    for layer in moe_layers(model):
        config, held = layer.router.config, sum(each.numel() for each in layer.experts.parameters())
        one = held // len(layer.experts.ids)
        total, active = total - held + config.experts * one, active - held + config.top_k * one
    looked_up = {each.weight for each in model.modules() if isinstance(each, nn.Embedding)}
    counts = [total, active, active - sum(sizes.get(each, 0) for each in looked_up)]
    if layout and layout.pipeline > 1:
        counts = [each / layout.stage_workers for each in layout.sum_on_host(counts)]
    return round(counts[0]), round(counts[1]), round(counts[2])


class Speed:
    """Time, traffic and waiting since the last record. What lies between the steps is counted apart."""

    def __init__(self, meter: Meter, layout: Layout, device: torch.device, flops_per_token: int, peak: float) -> None:
        self._meter, self._layout, self._device = meter, layout, device
        self._peak_tokens_per_s = peak * layout.workers / max(flops_per_token, 1)
        self._steps, self._tokens, self._totals = 0, 0, [0.0] * 3
        meter.start_clock(device)

    def begin_step(self) -> None:
        self._meter.take()  # drops what validation sent
        self._meter.switch("other")

    def end_step(self, tokens: int) -> None:
        self._steps, self._tokens = self._steps + 1, self._tokens + tokens
        self._totals = [total + more for total, more in zip(self._totals, self._meter.take(), strict=True)]
        self._meter.switch("logging")

    def take(self) -> dict[str, float]:
        """Means for one step. Every worker calls this."""
        workers, own, parts = self._layout.workers, self._meter.take_seconds(), (*WORK, *WAITS, *PAUSES)
        if workers == 1:  # which passes the places where others would wait
            own["other"] += sum(own.pop(part, 0.0) for part in WAITS)
        table = torch.zeros(workers, 3 + len(parts), dtype=torch.float64, device=self._device)
        for cell, total in zip(table[self._layout.rank], [*self._totals, *(own[part] for part in parts)], strict=True):
            cell.add_(total)
        token_bytes, gradient_bytes, routes, *columns = (self._layout.sum(table).T / self._steps).tolist()
        seconds = dict(zip(parts, columns, strict=True))
        means = {part: sum(column) / workers for part, column in seconds.items()}
        step_s = sum(means[part] for part in (*WORK, *WAITS))
        rate = self._tokens / self._steps / step_s
        metrics = {"tokens_per_s": rate, "step_s": step_s, "mfu": rate / self._peak_tokens_per_s}
        metrics |= {name: means[part] for part, name in TIMES.items() if workers > 1 or part not in WAITS}
        if workers > 1:
            metrics |= {"traffic/token_bytes": sum(token_bytes), "traffic/gradient_bytes": sum(gradient_bytes)}
            for rank, computed in enumerate(routes):
                metrics[f"worker{rank}/token_share"] = computed / (sum(routes) or 1)
                metrics[f"worker{rank}/wait_s"] = sum(seconds[part][rank] for part in WAITS)
        self._steps, self._tokens, self._totals = 0, 0, [0.0] * 3
        return metrics
