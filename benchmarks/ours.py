"""raymoe's layer and training step, as the benchmarks call them on a worker."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from benchmarks.timing import CPU
from benchmarks.workloads import Keys, LayerShape
from raymoe.config import Config
from raymoe.data import Corpus, prepare_corpus
from raymoe.model.decoder import Decoder
from raymoe.moe.layer import MoE
from raymoe.parallel.meter import WAITS
from raymoe.train.standalone import launched_workers
from raymoe.train.trainer import Trainer

SEQUENCES = 16


class Stepped(NamedTuple):
    """What one worker saw in one step."""

    loss: float  # its part of the global batch's mean cross-entropy
    grad_norm: float
    token_bytes: int = 0
    gradient_bytes: int = 0
    routes: int = 0
    waited_s: float = 0.0
    drop_rate: float = 0.0


def our_layer(shape: LayerShape, group: ProcessGroup | None = None) -> MoE:
    return MoE(shape.width, shape.hidden, shape.experts, shape.top_k, group=group, seed=0)


def layer_pass(
    layer: nn.Module, shape: LayerShape, *more_inputs: Tensor, seed: int = 0
) -> Callable[[], tuple[Tensor, ...]]:
    """Forward and backward on random rows. Returns the output, and then the gradients of the input and weights."""
    size = 2, SEQUENCES, shape.tokens // SEQUENCES, shape.width
    x, grad_y = torch.randn(size, generator=torch.Generator().manual_seed(seed))
    x = x.clone().requires_grad_()
    weights = sorted(layer.parameters(), key=torch.numel)  # an order that does not depend on their names

    def run() -> tuple[Tensor, ...]:
        y = layer(x, *more_inputs)
        y = y[0] if isinstance(y, tuple) else y
        return y.detach(), *torch.autograd.grad(y, [x, *weights], grad_y)

    return run


def without_result(function: Callable[[], object]) -> Callable[[], None]:
    """So that sending tensors to the driver is not timed."""

    def run() -> None:
        function()

    return run


def load(keys: Keys) -> tuple[Config, Corpus]:
    config = Config.from_flat(keys | {"cluster.workers": launched_workers()}).resolved()
    return config, prepare_corpus(config.data, Path(keys["data.cache"]))


def our_trainer(keys: Keys) -> Trainer:
    return Trainer(*load(keys), CPU)


@torch.no_grad()
def balance_(model: Decoder) -> None:
    """Makes an untrained model spread random text evenly over the experts, as a trained one does with real text.

    At first attention adds nearly one vector to every token, which sways all routers. A large embedding drowns it.
    """
    for weight in model.embedding.parameters():  # a later stage has none
        weight.mul_(30)


def our_step(keys: Keys, *, balanced: bool = True) -> Callable[[], Stepped]:
    trainer = our_trainer(keys)
    if balanced:
        balance_(trainer.model)
    return stepping(trainer)


def stepping(trainer: Trainer) -> Callable[[], Stepped]:
    trainer.meter.start_clock(trainer.device)

    def step() -> Stepped:
        result = trainer.step()
        loss = sum(float(losses[0]) for losses in result.losses) / result.tokens
        seconds = trainer.meter.take_seconds()
        return Stepped(loss, result.grad_norm, *trainer.meter.take(), sum(seconds[part] for part in WAITS))

    return step


def check_steps_agree(steps: Mapping[str, list[Stepped]], *, grad_tolerance: float = 1e-4) -> None:
    """Given each contender's step on the same batch, by rank, holds them to the first contender's."""
    figures = {name: (sum(part.loss for part in parts), parts[0].grad_norm) for name, parts in steps.items()}
    first_loss, first_norm = next(iter(figures.values()))
    for loss, norm in figures.values():
        if not (
            math.isclose(loss, first_loss, rel_tol=1e-4) and math.isclose(norm, first_norm, rel_tol=grad_tolerance)
        ):
            raise AssertionError(f"The contenders' losses and gradient norms differ: {figures}")
