"""`launch eval`."""

import dataclasses
import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from raymoe.config import ConfigError, DataConfig
from raymoe.data import Corpus, prepare_corpus
from raymoe.train.saved import SavedRun, read_run
from raymoe.train.settle import with_index_types
from raymoe_launch.loading import RunOptions, note
from raymoe_launch.options import parse_options

OTHER_TEXT = ("data.path", "data.field", "data.prompt_field", "data.response_field", "data.bin_dtype")


@dataclass
class EvalOptions(RunOptions):
    """Measures a run's loss and perplexity. With only run.dir, the loss is the val_loss that training logged."""

    borrowed: ClassVar[dict[str, str]] = {
        "eval.sequences": "",
        **dict.fromkeys(OTHER_TEXT, ""),
        "data.path": "Other text to measure, all of it: a file, folder or glob, in any format that training reads.",
        "train.micro_batch": "Sequences in one pass.",
        **RunOptions.borrowed,
    }


def main(arguments: Sequence[str]) -> None:
    options = parse_options(EvalOptions, "eval", arguments)
    data = {name.removeprefix("data."): options.changes.pop(name) for name in OTHER_TEXT if name in options.changes}
    if data and not data.get("path"):
        raise ConfigError(
            f"data.{next(iter(data))} is for other text than the run's. Give its data.path, or leave it out."
        )
    saved = read_run(options.location)
    with tempfile.TemporaryDirectory(prefix="raymoe-eval-") as scratch:
        corpus = _other_text(saved, options, data, Path(scratch)) if data else saved.corpus()
        trained = options.load(saved, {"eval.sequences": options.changes.get("eval.sequences")} if data else None)
        loss, tokens = trained.evaluate(corpus)
        rows, limit = len(trained.held_out(corpus)), trained.config.eval.sequences
    perplexity = math.inf if loss > 700 else math.exp(loss)
    print(
        f"step        {trained.step}\ntokens      {tokens}\nloss        {loss:.6f}\nperplexity  {perplexity:.6g}",
        flush=True,
    )
    if limit is not None and limit < rows:
        note(f"That is on {limit:,} of {rows:,} sequences. eval.sequences=null takes them all.")
    from raymoe.inference.generation import is_causal

    if not is_causal(trained.config.model):
        note("model.moe.truncate=score lets later tokens in. For a causal loss, add model.moe.capacity_factor=null.")


def _other_text(saved: SavedRun, options: EvalOptions, keys: dict[str, Any], scratch: Path) -> Corpus:
    """All of it held out, and cut by the tokenizer that the run keeps, since the one it names may have changed."""
    as_trained = {name: getattr(saved.config.data, name) for name in ("isolate_documents", "special_tokens")}
    data = DataConfig(**keys, **as_trained, validation=keys["path"])
    data = DataConfig.from_flat(with_index_types(data.flat()))
    if options.has_tokenizer(saved) or not data.bin_dtype:
        options.tokenizer(saved).save(scratch / "tokenizer")
        data = dataclasses.replace(data, tokenizer=str(scratch / "tokenizer"))
    try:
        return prepare_corpus(data, scratch / "tokens", vocab=saved.config.model.vocab)
    except ConfigError as error:
        raise ConfigError(str(error).replace("data.validation", "data.path")) from None
