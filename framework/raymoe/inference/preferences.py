"""Which tokens each expert is asked for, seen in a forward pass over held-out text."""

import functools
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch

from raymoe.config import RaymoeError
from raymoe.data import Batch
from raymoe.data.tokenizer import ByteTokenizer, Tokenizer
from raymoe.inference.generation import text_after
from raymoe.inference.trained import TrainedModel
from raymoe.model.interface import moe_layers
from raymoe.moe.layer import MoELayer
from raymoe.moe.router import Routing
from raymoe.train.loss import evaluate, validation_batches

SURE = 3.0  # standard errors. An expert has thousands of tokens that chance could favour


class Requests(NamedTuple):
    ids: np.ndarray  # [V] the tokens that the text has
    counts: dict[int, np.ndarray]  # by layer, [V, E] how often each chose each expert, before any drop
    tokens: int


class Favourite(NamedTuple):
    row: int  # of the counts
    chose: int  # this expert
    occurred: int


@torch.no_grad()
def count_requests(trained: TrainedModel, tokens: int) -> Requests:
    config = trained.config.model
    batches = list(validation_batches(trained.held_out(), -(-tokens // config.seq_len), trained.config.micro_batch))
    real = np.concatenate([batch.inputs[~batch.padding] for batch in batches])
    ids = np.unique(real)
    layers = {layer: moe for moe, layer in moe_layers(trained.model).items()}
    counts = {layer: np.zeros((len(ids), moe.router.config.experts), np.int32) for layer, moe in layers.items()}
    entering: list[np.ndarray] = []

    def enter(batch: Batch, _: MoELayer, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        given = dict(zip(("x", "padding"), arguments, strict=False)) | named
        if given["x"].shape[:2] != batch.inputs.shape:
            raise RaymoeError("A MoE of this model is not given one vector for each token, so it prefers no tokens.")
        left_out = given.get("padding")  # pads, and what the depth gate skips
        entering.append(
            np.where(batch.padding, -1, batch.inputs)[... if left_out is None else ~left_out.cpu().numpy()].ravel()
        )

    def routed(layer: int, _: Any, __: Any, routing: Routing) -> None:
        real = (entered := entering.pop()) >= 0  # the user's own model may route its pads
        chosen = routing.expert.cpu().numpy()[real]
        token, place = np.nonzero(chosen < counts[layer].shape[1])  # a route may be to no expert
        np.add.at(counts[layer], (ids.searchsorted(entered[real])[token], chosen[token, place]), 1)

    for batch in batches:
        with ExitStack() as hooks:
            for layer, moe in layers.items():
                hooks.enter_context(moe.register_forward_pre_hook(functools.partial(enter, batch), with_kwargs=True))
                hooks.enter_context(moe.router.register_forward_hook(functools.partial(routed, layer)))
            loss = evaluate(trained.model, [batch], trained.precision, trained.device)
        if loss.tokens and not np.isfinite(loss.loss):
            raise RaymoeError(f"The model of step {trained.step} gives a loss that is not finite. Try another step.")
    return Requests(ids, counts, len(real))


def favourites(counts: np.ndarray, top_k: int, limit: int) -> list[list[Favourite]]:
    """For each expert, the tokens that surely choose it more often than tokens at large do, the most loyal first.

    Raw counts would give every expert the commonest tokens, and raw shares those seen once. So the rank is the lower
    end of Wilson's interval for the share of a token's occurrences that chose the expert.
    """
    occurred = np.maximum(counts.sum(1) // top_k, counts.max(1))  # some routes may have been to no expert
    n = np.maximum(occurred, 1)
    result = []
    for chose in counts.T:
        spread = SURE * np.sqrt(chose * (1 - chose / n) + SURE**2 / 4)
        at_least = (chose + SURE**2 / 2 - spread) / (n + SURE**2)
        (rows,) = np.nonzero((at_least > chose.sum() / max(occurred.sum(), 1)) & (chose > 0))
        best = rows[np.argsort(-at_least[rows], kind="stable")[:limit]]
        result.append([Favourite(int(row), int(chose[row]), int(occurred[row])) for row in best])
    return result


def token_text(tokenizer: Tokenizer | None, token: int) -> str:
    """As it reads within a text. A part of a character has no text, and goes by its id."""
    text = tokenizer and text_after(tokenizer, tokenizer.encode("a"), [token])
    if text and "\N{REPLACEMENT CHARACTER}" not in text:
        return text
    return f"\\x{token:02x}" if isinstance(tokenizer, ByteTokenizer) else f"#{token}"
