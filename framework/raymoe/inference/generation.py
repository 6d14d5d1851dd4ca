"""Samples text, a token at a time."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from raymoe.config import ConfigError, RaymoeError
from raymoe.config.seeds import derive_seed
from raymoe.data.chat_template import ChatTemplate
from raymoe.data.conversations import MESSAGES, conversation_in
from raymoe.data.record import BadRecordError
from raymoe.data.tokenizer import Tokenizer
from raymoe.hf.settings import end_ids, exported_settings
from raymoe.inference.trained import TrainedModel
from raymoe.output import tell
from raymoe.run.fitting import context_length
from raymoe.run.saved import token_ids
from raymoe.train.loss import MicroBatch, autocast, predict

# cuDNN would plan anew for each length, and so for each token.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def generate(
    trained: TrainedModel,
    prompt: str = "",
    *,
    chat: str | list[dict[str, Any]] | None = None,
    tools: list[dict[str, Any]] | None = None,
    tokens: int = 256,
    temperature: float = 0.8,
    top_p: float = 0.95,
    seed: int = 0,
) -> Iterator[str]:
    """The text that follows `prompt`, or the answer to `chat`, in pieces: `tokens` tokens of it, or up to an end token.

    `chat` is a user's message, or a list of messages. It goes through the chat template, with any `tools`.
    """
    if tokens < 0 or not temperature >= 0 or not 0 < top_p <= 1:
        raise ConfigError(f"{tokens=} and {temperature=} must be at least 0, and {top_p=} above 0 and at most 1.")
    if (prompt and chat is not None) or (tools and chat is None):
        raise ConfigError("A prompt is plain text, so it goes with neither chat nor tools. Leave it, or them, out.")
    tokenizer, saved, seq_len = trained.tokenizer(), trained.saved, trained.config.model.seq_len
    ends: set[int | None] = {*end_ids(exported_settings(saved.source(), token_ids(saved, tokenizer))[1])}
    if chat is None:
        start, end = tokenizer.encode(prompt) or tokenizer.closing, None  # what comes before a document in training
    else:
        template = ChatTemplate(tokenizer, trained.config.data.chat_date)
        start, end = _chat_prompt(template, chat, tools), template.end
        ends.add(template.end_id)
        if trained.config.model.starts_pretrained:  # whose rows were fitted to its data, and may be far shorter
            seq_len = max(seq_len, min(len(start) + tokens, context_length(trained.config, saved.source()) or 0))
        if len(start) > seq_len:
            tell(f"The chat has {len(start):,} tokens, and the model sees only the last {seq_len:,}.")
    context, generator = Context(trained.model, seq_len), torch.Generator().manual_seed(derive_seed(seed, "generate"))

    def sampled(more: list[int]) -> Iterator[int]:
        while True:
            with autocast(trained.precision, trained.device), sdpa_kernel(WITHOUT_CUDNN):
                logits = context.extend(more)[: tokenizer.vocab]  # the embedding may have spare rows
            if not logits.isfinite().all():
                raise RaymoeError(
                    f"The model of step {trained.step} gives logits that are not finite. Try another step."
                )
            more = [sample(logits, temperature, top_p, generator)]
            if more[0] in ends:
                return
            yield more[0]

    pieces = stream_text(tokenizer, start, itertools.islice(sampled(start), tokens))
    return _up_to(end, pieces) if end and end not in tokenizer.added else pieces


def _chat_prompt(template: ChatTemplate, chat: str | list[dict[str, Any]], tools: list[Any] | None) -> list[int]:
    messages = [{"role": "user", "content": chat}] if isinstance(chat, str) else chat
    try:
        return template.prompt(conversation_in({MESSAGES: messages, "tools": tools}, MESSAGES))
    except BadRecordError as error:
        raise ConfigError(f"The chat cannot be answered: {error}.") from None


def _up_to(end: str, pieces: Iterable[str]) -> Iterator[str]:
    """For a turn that ends with text. What may be the start of it is held back."""
    held = ""
    for piece in pieces:
        held, found, _ = (held + piece).partition(end)
        if found:
            break
        safe = next(at for at in range(len(held) + 1) if end.startswith(held[at:]))
        yield held[:safe]
        held = held[safe:]
    yield held


class Context:
    """The tokens that the model sees: at most `seq_len`, from position 0, as in a row of training.

    When it is full it starts again from its newer half. Dropping only the oldest keys would not do, since the others,
    and the counts against capacity, were computed from them. A model with no cache computes all for each token.
    """

    def __init__(self, model: Any, seq_len: int) -> None:
        self.model, self.seq_len = model, seq_len
        self.cache = model.new_cache(seq_len) if hasattr(model, "new_cache") else []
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
