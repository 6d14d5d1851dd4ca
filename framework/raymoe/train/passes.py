"""Forward passes over batches, as training, validation and `launch eval` all make them."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from raymoe.data import Batch, Sampler, validation_order
from raymoe.model.decoder import Decoder, Output
from raymoe.parallel.mesh import Layout


class Evaluation(NamedTuple):
    loss: float  # nats per scored token
    tokens: int


def chosen_precision(precision: str, device: torch.device) -> str:
    return precision if precision != "auto" else "bf16" if device.type == "cuda" else "fp32"


def autocast(precision: str, device: torch.device) -> torch.autocast:
    # The cache would hold a bf16 copy of every weight until the pass ends, in every memory mode.
    return torch.autocast(device.type, torch.bfloat16, precision == "bf16", cache_enabled=False)


def forward(model: Decoder, batch: Batch, step: int | None, precision: str, device: torch.device) -> Output:
    padding = batch.padding if batch.padding.any() else None
    inputs, pads, targets, documents, unscored = (
        None if array is None else torch.from_numpy(array).to(device)
        for array in (batch.inputs, padding, batch.targets, batch.documents, batch.unscored)
    )
    with autocast(precision, device):
        return model(inputs, pads, targets, step, documents=documents, unscored=unscored)


def validation_batches(
    rows: Sampler, sequences: int | None, size: int, layout: Layout | None = None
) -> Iterable[Batch]:
    """This worker's share. Rows of padding keep a worker that has run out in step with the rest."""
    rank, workers = (layout.rank, layout.workers) if layout else (0, 1)
    order = validation_order(len(rows), sequences)
    order = np.pad(order, (0, -len(order) % (workers * size)), constant_values=-1)
    return map(rows.take, order.reshape(-1, workers, size)[:, rank])


@torch.no_grad()
def evaluate(
    model: Decoder, batches: Iterable[Batch], precision: str, device: torch.device, layout: Layout | None = None
) -> Evaluation:
    """Over all workers' batches."""
    totals, training = torch.zeros(2, dtype=torch.float64, device=device), model.training
    model.eval()
    for batch in batches:
        output = forward(model, batch, None, precision, device)
        assert output.loss is not None
        totals[0] += output.loss
        totals[1] += batch.counts[1]
    model.train(training)
    loss, tokens = (layout.sum(totals) if layout else totals).tolist()
    return Evaluation(loss / tokens if tokens else math.nan, int(tokens))
