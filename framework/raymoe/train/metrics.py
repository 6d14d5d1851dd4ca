"""Turns what each worker saw into one record of metrics.jsonl."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from raymoe.config import ModelConfig
from raymoe.model.decoder import Output
from raymoe.moe.layer import MoEStats
from raymoe.parallel.mesh import Layout
from raymoe.parallel.meter import Meter


@dataclass
class StepResult:
    """One step on one worker. Nothing here is reduced or read from a GPU unless the step is logged."""

    tokens: int  # real ones, in the global batch
    scored: int  # those of them whose target counts in the loss
    grad_norm: float = 0.0
    lr: float = 0.0
    losses: list[Tensor] = field(default_factory=list)  # [cross-entropy, auxiliary] sums, for each micro-batch
    stats: list[dict[int, MoEStats]] = field(default_factory=list)

    def add(self, output: Output) -> None:
        assert output.loss is not None
        self.losses.append(torch.stack([output.loss.detach(), output.aux_loss.detach()]))
        self.stats.append(output.stats)


def mean_losses(result: StepResult, layout: Layout) -> list[float]:
    """The cross-entropy and the auxiliary loss of the global batch. Every worker calls this."""
    losses = layout.sum(torch.stack(result.losses).double().sum(0))
    return (losses / losses.new_tensor([result.scored, result.tokens]).clamp(min=1)).tolist()


def is_sane(loss: float | None, vocab: int) -> bool:
    """Weights that have blown up may still give a finite loss: a huge one, or a blind guess's if a norm overflows."""
    guess = math.log(vocab)
    return loss is not None and loss < 2 * guess and not math.isclose(loss, guess, rel_tol=1e-6)


def step_metrics(result: StepResult, model: ModelConfig, layout: Layout) -> dict[str, float]:
    """The losses, and each MoE layer's routing, over the global batch. Every worker calls this."""
    loss, aux_loss = mean_losses(result, layout)
    metrics = {"loss": loss, "aux_loss": aux_loss, "grad_norm": result.grad_norm, "lr": result.lr}
    layers = list(result.stats[0])
    counts = result.losses[0].new_zeros(len(layers), 4 + model.moe.experts, dtype=torch.float64)
    for by_layer in result.stats:
        for row, stats in zip(counts, by_layer.values(), strict=True):
            row[:3] += row.new_tensor([stats.positions, stats.tokens, stats.dropped])
            row[3] += stats.entropy
            row[4:] += stats.load
    for layer, (positions, routed, dropped, entropy, *load) in zip(layers, layout.sum(counts).tolist(), strict=True):
        requests = max(sum(load), 1)
        metrics |= {
            f"layer{layer}/pad_share": 1 - result.tokens / positions,
            f"layer{layer}/drop_rate": dropped / requests,
            f"layer{layer}/router_entropy": entropy / max(routed, 1),
            f"layer{layer}/max_load": max(load) * len(load) / requests,
            f"layer{layer}/dead_experts": load.count(0),
            **{f"layer{layer}/load/expert{expert}": taken / requests for expert, taken in enumerate(load)},
        }
        if model.depth.skip:
            metrics[f"layer{layer}/skip_share"] = (result.tokens - routed) / max(result.tokens, 1)
    return metrics


class Speed:
    """Time, traffic and waiting of the training steps since the last record. Validation and saving are left out."""

    def __init__(self, meter: Meter, layout: Layout, device: torch.device, flops_per_token: int, peak: float) -> None:
        self._meter, self._layout, self._device = meter, layout, device
        self._peak_tokens_per_s = peak * layout.workers / flops_per_token
        self._totals = [0.0] * 4
        self._steps, self._tokens, self._seconds = 0, 0, 0.0

    def add(self, tokens: int, seconds: float) -> None:
        self._steps, self._tokens, self._seconds = self._steps + 1, self._tokens + tokens, self._seconds + seconds
        self._totals = [total + more for total, more in zip(self._totals, self._meter.take(), strict=True)]

    def take(self) -> dict[str, float]:
        """Means for one step. Every worker calls this."""
        table = torch.zeros(self._layout.workers, 4, dtype=torch.float64, device=self._device)
        table[self._layout.rank] = table.new_tensor(self._totals) / self._steps
        token_bytes, gradient_bytes, routes, waits = self._layout.sum(table).T.tolist()
        rate = self._tokens / self._seconds
        metrics = {"tokens_per_s": rate, "step_s": self._seconds / self._steps, "mfu": rate / self._peak_tokens_per_s}
        if self._layout.workers > 1:
            metrics |= {"traffic/token_bytes": sum(token_bytes), "traffic/gradient_bytes": sum(gradient_bytes)}
            for rank, (computed, waited) in enumerate(zip(routes, waits, strict=True)):
                metrics |= {f"worker{rank}/token_share": computed / max(sum(routes), 1), f"worker{rank}/wait_s": waited}
        self._totals = [0.0] * 4
        self._steps, self._tokens, self._seconds = 0, 0, 0.0
        return metrics
