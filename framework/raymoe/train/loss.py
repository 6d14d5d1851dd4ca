"""From a batch to its loss, as training, validation and `launch eval` all go."""

import inspect
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.profiler import record_function

from raymoe.autodiff.recompute import recompute_grad
from raymoe.config import Config, ConfigError
from raymoe.config.hardware import LOGITS_PER_CHUNK
from raymoe.config.targets import Target
from raymoe.data import Batch, Sampler, validation_order
from raymoe.model.interface import ModelOutput
from raymoe.moe.layer import MoELayer, MoEStats, collecting
from raymoe.ops.gpu import on_host, to_device
from raymoe.ops.loss import summed_cross_entropy
from raymoe.parallel.mesh import Layout
from raymoe.parallel.pipeline import stage_of


@dataclass(frozen=True)
class MicroBatch:
    """What a loss is given of the data, on the device. All but `extras` and the counts is [batch, length].

    `targets` has the id after each of the `inputs`, and `scored` is true where it is learned. `padding` is true at
    pads, and `documents` numbers those that are isolated; either may be None. `extras` has a dataset's other fields.
    """

    inputs: Tensor  # [B, L] ids
    targets: Tensor  # [B, L] the id after each input
    scored: Tensor  # [B, L] true where the target is learned
    padding: Tensor | None  # [B, L] true at pads, if there are any
    documents: Tensor | None  # [B, L] an input may attend only to those of its own number
    extras: dict[str, Tensor]  # the other fields of a dataset's rows
    tokens: int  # that are not pads
    scored_tokens: int

    @classmethod
    def of(cls, batch: Batch, device: torch.device, layout: Layout | None = None) -> Self:
        if layout and layout.context > 1:
            batch = _own_positions(batch, layout.rank % layout.context, layout.context)

        def moved(array: np.ndarray) -> Tensor:
            return to_device(torch.from_numpy(array), device)

        scored = ~batch.padding if batch.unscored is None else ~(batch.padding | batch.unscored)
        return cls(
            moved(batch.inputs),
            moved(batch.targets),
            moved(scored),
            moved(batch.padding) if batch.padding.any() else None,
            None if batch.documents is None else moved(batch.documents),
            {name: moved(array) for name, array in batch.extras.items()},
            *batch.counts,
        )


def _own_positions(batch: Batch, rank: int, workers: int) -> Batch:
    """With the real tokens first, where causality hides the pads. The documents stay whole, for attention."""
    order = batch.padding.argsort(axis=1, kind="stable")
    own = np.split(order, workers, axis=1)[rank]
    places = dict.fromkeys(("inputs", "targets", "padding", "unscored"), own) | {"documents": order}
    arrays = {name: (array, at) for name, at in places.items() if (array := getattr(batch, name)) is not None}
    return Batch(**{name: np.take_along_axis(*each, axis=1) for name, each in arrays.items()})  # type: ignore[arg-type]


class Loss(nn.Module):
    """The cross-entropy. For your own, override `forward`, and `count` unless it is a mean over the scored tokens."""

    def count(self, batch: MicroBatch) -> float:
        """This micro-batch's part of the divisor. It is asked before any forward."""
        return batch.scored_tokens

    def forward(self, output: ModelOutput, batch: MicroBatch) -> Tensor | tuple[Tensor, dict[str, Tensor]]:
        """A sum over the micro-batch, and perhaps more sums to log. Each is divided once, by the global count."""
        return cross_entropy(output, batch)


def cross_entropy(output: ModelOutput, batch: MicroBatch) -> Tensor:
    """In nats, summed over the scored targets."""
    hidden, targets = output.hidden.flatten(0, 1), batch.targets.flatten()
    if batch.scored_tokens < len(targets):
        scored = to_device(on_host(batch.scored).flatten().nonzero().squeeze(1), targets.device)
        hidden, targets = hidden.index_select(0, scored), targets[scored]
    if (weight := output.head_weight) is not None:
        return summed_cross_entropy(hidden, weight, targets)

    def of_rows(rows: Tensor, targets: Tensor) -> Tensor:
        logits = output._replace(hidden=rows).logits
        return F.cross_entropy(logits.to(torch.promote_types(logits.dtype, torch.float32)), targets, reduction="sum")

    with torch.no_grad():
        vocab = output._replace(hidden=hidden.new_zeros(1, hidden.shape[1])).logits.shape[1]
    size = max(1, LOGITS_PER_CHUNK[hidden.device.type] // vocab)
    if output.head is None or len(hidden) <= size:
        return of_rows(hidden, targets)
    chunks = zip(hidden.split(size), targets.split(size), strict=True)
    return torch.stack([recompute_grad(of_rows)(*chunk) for chunk in chunks]).sum()


def build_loss(config: Config, device: torch.device, dtype: torch.dtype) -> Loss:
    if config.train.loss is None:
        return Loss()
    target = Target("train.loss", config.train.loss)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)  # so that all workers build the same
        loss = target.bind(base=Loss)()
    if learning := [name for name, parameter in loss.named_parameters() if parameter.requires_grad]:
        raise ConfigError(
            f"{target} has the parameter {learning[0]}, which would not be trained or saved. Move it into the model, or"
            " freeze it with requires_grad_(False)."
        )
    return loss.to(device, dtype)


class Sums(NamedTuple):
    """Of one micro-batch."""

    loss: Tensor
    cross_entropy: Tensor
    aux_loss: Tensor
    extras: dict[str, Tensor]
    stats: list[tuple[MoELayer, MoEStats]]


def forward(model: nn.Module, loss: Loss, batch: MicroBatch, precision: str, step: int | None = None) -> Sums:
    with autocast(precision, batch.inputs.device):
        with collecting(model) as collected:
            output = predict(model, batch, step)
        if step and any(stats.tokens == batch.inputs.numel() > batch.tokens for _, stats in collected.stats):
            raise ConfigError(
                f"{type(model).__name__} routes its pads, which would swell the auxiliary loss. Give its forward a"
                " `padding`, and pass that to each MoE."
            )
        sends = (stage := stage_of(model)) is not None and stage.ahead > 0
        with record_function("raymoe.loss"):
            result = stage.take_ticket() if stage and sends else loss(output, batch)
        total, extras = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if not (isinstance(total, Tensor) and total.dim() == 0 and isinstance(extras, dict)):
            raise ConfigError(f"{type(loss).__name__}.forward must return a scalar tensor, or that and a dict of them.")
        with torch.no_grad():
            plain = total.detach() if sends or type(loss) is Loss else cross_entropy(output, batch)
    if not torch.is_grad_enabled() and hasattr(model, "reshard"):  # FSDP would do so in backward
        model.reshard()  # type: ignore[operator]
    aux_loss = sum((each.to(plain.device) for each in collected.aux_losses), plain.new_zeros(()))
    return Sums(total, plain, aux_loss, extras, collected.stats)


def predict(model: nn.Module, batch: MicroBatch, step: int | None = None) -> ModelOutput:
    """Calls the model with the inputs, and with those other parts of the batch that it names."""
    adapted = vars(model).get("predict")  # what stands for the forward of a `transformers` model
    named, owner = inspect.signature(adapted or model.forward).parameters, f"{type(model).__name__}.forward"
    if batch.documents is not None and "documents" not in named:
        raise ConfigError(f"data.isolate_documents=true would have no effect: {owner} takes no `documents`.")
    offered = batch.extras | {"padding": batch.padding, "documents": batch.documents, "step": step}
    result = (adapted or model)(batch.inputs, **{name: value for name, value in offered.items() if name in named})
    output = result if isinstance(result, ModelOutput) else ModelOutput(getattr(result, "logits", result))
    if not isinstance(output.hidden, Tensor) or output.hidden.shape[:-1] != batch.inputs.shape:
        raise ConfigError(f"{owner} must return logits of shape [batch, length, vocab], or a raymoe.ModelOutput.")
    return output


def chosen_precision(precision: str, device: torch.device) -> str:
    return precision if precision != "auto" else "bf16" if device.type == "cuda" else "fp32"


def autocast(precision: str, device: torch.device) -> torch.autocast:
    # Its cache would last for one pass, and cannot serve a rerun. `casting_once` lasts for the step.
    return torch.autocast(device.type, torch.bfloat16, precision == "bf16", cache_enabled=False)


def validation_batches(
    rows: Sampler, sequences: int | None, size: int, layout: Layout | None = None
) -> Iterable[Batch]:
    """This worker's share. Rows of padding keep a worker that has run out in step with the rest."""
    rank, workers = (layout.data_rank, layout.data_workers) if layout else (0, 1)
    order = validation_order(len(rows), sequences)
    order = np.pad(order, (0, -len(order) % (workers * size)), constant_values=-1)
    return map(rows.take, order.reshape(-1, workers, size)[:, rank])


class Evaluation(NamedTuple):
    loss: float  # nats per scored token
    tokens: int


@torch.no_grad()
def evaluate(
    model: nn.Module, batches: Iterable[Batch], precision: str, device: torch.device, layout: Layout | None = None
) -> Evaluation:
    """The cross-entropy over all workers' batches."""
    totals = torch.zeros(2, dtype=torch.float64, device=device)
    modes = {each: each.training for each in model.modules()}
    model.eval()
    for batch in batches:
        own = MicroBatch.of(batch, device, layout)
        totals[0] += forward(model, Loss(), own, precision).cross_entropy
        totals[1] += own.scored_tokens * (layout is None or layout.is_last_stage)
    if stage := stage_of(model):
        stage.flush()
    for module, training in modes.items():
        module.training = training
    loss, tokens = (layout.sum(totals) if layout else totals).tolist()
    return Evaluation(loss / tokens if tokens else math.nan, int(tokens))
