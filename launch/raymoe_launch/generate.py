"""`launch generate`."""

import io
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from raymoe.config import ConfigError, DataConfig
from raymoe.config.keys import key
from raymoe.run.saved import read_run
from raymoe_launch.cli import parse_options
from raymoe_launch.loading import RunOptions, note


@dataclass
class GenerateOptions(RunOptions):
    """Prints the prompt, and then the text that a run's model samples after it."""

    prompt: str | None = key(None, "The text to go on from, taken exactly as it is. Without one, a document starts.")
    tokens: int = key(256, "Tokens to sample. The tokenizer's end of text stops it sooner.", at_least=0, at_most=10**9)
    temperature: float = key(0.8, "Divides the logits. 0 always takes the likeliest token.", at_least=0)
    top_p: float = key(0.95, "Samples from the fewest tokens that hold this much probability.", above=0, at_most=1)
    seed: int = key(0, "The same seed gives the same text.", at_least=0)


def main(arguments: Sequence[str]) -> None:
    # Past Hydra's grammar, to which quotes, `null` and nothing at all are not text.
    prompts = [word for word in arguments if word.lstrip("+").startswith("prompt=")]
    prompt = prompts[-1].partition("=")[2] if prompts else ""
    options = parse_options(GenerateOptions, "generate", [word for word in arguments if word not in prompts])
    try:
        prompt.encode()
    except UnicodeError:
        raise ConfigError("prompt is not valid UTF-8. Convert it, for example with iconv.") from None
    saved = read_run(options.location)
    length, trained = len(options.tokenizer(saved).encode(prompt)), options.load(saved)
    from raymoe.inference.generation import generate, narrow_experts

    model = trained.config.model
    if length > model.seq_len:
        note(f"The prompt has {length:,} tokens, and the model sees only the last model.seq_len={model.seq_len}.")
    if not prompt and not _learned_to_start(trained.config.data, opened=length > 0):
        note("This run never trained on the first token of a document, so it may start badly. Give a prompt.")
    narrow_experts(trained)
    pieces = generate(
        trained, prompt, tokens=options.tokens, temperature=options.temperature, top_p=options.top_p, seed=options.seed
    )
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    print(prompt, end="", flush=True)
    try:
        for piece in pieces:
            print(piece, end="", flush=True)
    finally:
        print()


def _learned_to_start(data: DataConfig, opened: bool) -> bool:
    """That token is a target only after a BOS, or after the document before it in a row. A prompt is never one."""
    whole = any(not source.prompt_field for source in data.named_sources().values())
    return whole and (opened or (data.packing and not data.isolate_documents))
