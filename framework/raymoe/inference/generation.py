"""Samples text, a token at a time."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from raymoe.config import ConfigError, RaymoeError
from raymoe.config.seeds import derive_seed
from raymoe.data.tokenizer import Tokenizer
from raymoe.inference.trained import TrainedModel
from raymoe.moe.experts import RoutedExperts
from raymoe.train.loss import MicroBatch, autocast, predict


def generate(
    trained: TrainedModel,
    prompt: str = "",
    *,
    tokens: int = 256,
    temperature: float = 0.8,
    top_p: float = 0.95,
    seed: int = 0,
) -> Iterator[str]:
    """The text that follows `prompt`, in pieces: `tokens` tokens of it, or up to the tokenizer's end of text."""
    if tokens < 0 or not temperature >= 0 or not 0 < top_p <= 1:
        raise ConfigError(f"{tokens=} and {temperature=} must be at least 0, and {top_p=} above 0 and at most 1.")
    tokenizer = trained.tokenizer()
    start = tokenizer.encode(prompt) or tokenizer.closing  # what comes before a document in training
    context, generator = (
        Context(trained.model, trained.config.model.seq_len),
        torch.Generator().manual_seed(derive_seed(seed, "generate")),
    )

    def sampled(more: list[int]) -> Iterator[int]:
        while True:
            with autocast(trained.precision, trained.device):
                logits = context.extend(more)[: tokenizer.vocab]  # the embedding may have spare rows
            if not logits.isfinite().all():
                raise RaymoeError(
                    f"The model of step {trained.step} gives logits that are not finite. Try another step."
                )
            more = [sample(logits, temperature, top_p, generator)]
            if more == [tokenizer.eos]:
                return
            yield more[0]

    return stream_text(tokenizer, start, itertools.islice(sampled(start), tokens))


def narrow_experts(trained: TrainedModel) -> None:
    """Under bf16, casts the experts once. A pass would cast all of them, to the same values, for each token."""
    for module in trained.model.modules():
        if isinstance(module, RoutedExperts) and trained.precision == "bf16":
            for stack in (each for each in module.parameters() if each.dim() == 3):
                stack.data = stack.data.bfloat16()


class Context:
    """The tokens that the model sees: at most `seq_len`, from position 0, as in a row of training.

    When it is full it starts again from its newer half. Dropping only the oldest keys would not do, since the others,
    and the counts against capacity, were computed from them. A model with no cache computes all for each token.
    """

    def __init__(self, model: Any, seq_len: int) -> None:
        self.model, self.seq_len = model, seq_len
        self.cache = model.new_cache() if hasattr(model, "new_cache") else []
        self.tokens: list[int] = []

    @torch.no_grad()
    def extend(self, more: list[int]) -> Tensor:
        """The logits of the token after `more`."""
        self.tokens += more
        if len(self.tokens) > self.seq_len:
            self.tokens = self.tokens[-min(max(len(more), (self.seq_len + 1) // 2), self.seq_len) :]
            self.cache.clear()
        inputs = torch.tensor([self.tokens[len(self.cache) :]], device=next(self.model.parameters()).device)
        if hasattr(self.model, "new_cache"):
            return self.model.next_logits(inputs, self.cache)[0]
        output = predict(self.model, MicroBatch(inputs, inputs, inputs < 0, None, None, {}, inputs.numel(), 0))
        return output._replace(hidden=output.hidden[0, -1]).logits


def sample(logits: Tensor, temperature: float, top_p: float, generator: torch.Generator) -> int:
    """Draws from the fewest likeliest tokens that hold `top_p` of the probability (Holtzman et al., 2020)."""
    if temperature == 0:
        return int(logits.argmax())
    logits, order = logits.double().sort(descending=True, stable=True)
    so_far = ((logits - logits[0]) / temperature).softmax(0).cumsum(0)
    total = so_far[torch.searchsorted(so_far, top_p * so_far[-1])]
    draw = torch.rand((), dtype=torch.float64, generator=generator).item()  # on the CPU, whatever the model is on
    return int(order[torch.searchsorted(so_far, draw * total)])


def stream_text(tokenizer: Tokenizer, before: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
    """Holds tokens back until they end a character. Each is decoded after some others, which may decide its spacing."""
    shown, pending = list(before), []
    for token in tokens:
        pending.append(token)
        if (text := text_after(tokenizer, shown, pending)) and not text.endswith("\N{REPLACEMENT CHARACTER}"):
            yield text
            shown, pending = pending, []
    if text := text_after(tokenizer, shown, pending).rstrip("\N{REPLACEMENT CHARACTER}"):
        yield text


def text_after(tokenizer: Tokenizer, before: list[int], tokens: list[int]) -> str:
    return tokenizer.decode(before + tokens)[len(tokenizer.decode(before)) :]
