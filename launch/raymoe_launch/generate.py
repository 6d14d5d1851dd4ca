"""`launch generate`."""

import io
import itertools
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from raymoe.config import ConfigError
from raymoe.config.keys import key
from raymoe.data.chat_template import ChatTemplate
from raymoe.output import escaped, tell
from raymoe.run.saved import SavedRun, read_run
from raymoe_launch.cli import parse_options
from raymoe_launch.loading import RunOptions

TEXTS = ("prompt", "chat", "system")


@dataclass
class GenerateOptions(RunOptions):
    """Prints the prompt, and then the text that a run's model samples after it. For a chat, prints the answer."""

    prompt: str | None = key(None, "The text to go on from, taken exactly as it is. Without one, a document starts.")
    chat: str | None = key(None, "In place of `prompt`: a user's message, which goes through the chat template.")
    system: str | None = key(None, "A system message before `chat`.")
    tokens: int = key(
        256, "Tokens to sample. Any of the model's end tokens stops it sooner.", at_least=0, at_most=10**9
    )
    temperature: float = key(0.8, "Divides the logits. 0 always takes the likeliest token.", at_least=0)
    top_p: float = key(0.95, "Samples from the fewest tokens that hold this much probability.", above=0, at_most=1)
    seed: int = key(0, "The same seed gives the same text.", at_least=0)


def main(arguments: Sequence[str]) -> None:
    # Past Hydra's grammar, to which quotes, `null` and nothing at all are not text.
    typed = [word for word in arguments if "=" in word and word.lstrip("+").partition("=")[0] in TEXTS]
    texts = {name: text for name, _, text in (word.lstrip("+").partition("=") for word in typed)}
    options = parse_options(GenerateOptions, "generate", [word for word in arguments if word not in typed])
    prompt, chat = texts.get("prompt", ""), _messages(texts)
    saved = read_run(options.location)
    tokenizer = options.tokenizer(saved)
    if chat:
        ChatTemplate(tokenizer)  # refuses a run that has none, before its weights are read
    length, trained = len(tokenizer.encode(prompt)), options.load(saved)
    from raymoe.inference.generation import generate

    model = trained.config.model
    if length > model.seq_len:
        tell(f"The prompt has {length:,} tokens, and the model sees only the last model.seq_len={model.seq_len}.")
    if not (prompt or chat or _learned_to_start(saved, opened=length > 0)):
        tell("This run never trained on the first token of a document, so it may start badly. Give a prompt or a chat.")
    sampling = {name: getattr(options, name) for name in ("tokens", "temperature", "top_p", "seed")}
    pieces = generate(trained, prompt, chat=chat, **sampling)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        for piece in itertools.chain([prompt], pieces):
            print(escaped(piece) if sys.stdout.isatty() else piece, end="", flush=True)
    finally:
        print()


def _messages(texts: dict[str, str]) -> list[dict[str, str]] | None:
    for name, text in texts.items():
        try:
            text.encode()
        except UnicodeError:
            raise ConfigError(f"{name} is not valid UTF-8. Convert it, for example with iconv.") from None
    if texts.keys() >= {"prompt", "chat"}:
        raise ConfigError("prompt and chat are both set. A prompt is plain text, and a chat goes through the template.")
    if "system" in texts and "chat" not in texts:
        raise ConfigError("system is a message before chat. Set chat too, or leave it out.")
    roles = {"system": "system", "chat": "user"}
    return [{"role": role, "content": texts[name]} for name, role in roles.items() if name in texts] or None


def _learned_to_start(saved: SavedRun, opened: bool) -> bool:
    """That token is a target only after a BOS, or after the document before it in a row. A prompt is never one."""
    data, whole = saved.config.data, any(not part.has_pairs for part in saved.corpus_handle().parts)
    return whole and (opened or (data.packing and not data.isolate_documents))
