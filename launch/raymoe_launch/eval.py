"""`launch eval`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from raymoe.config.memory import Need, memory_bytes
from raymoe.output import tell
from raymoe.run.saved import read_run
from raymoe_launch.cli import parse_options
from raymoe_launch.loading import RunOptions

FIELDS = ("data.field", "data.prompt_field", "data.response_field", "data.messages_field")
OTHER_TEXT = ("data.path", *FIELDS, "data.bin_dtype", "data.max_bad_records")


@dataclass
class EvalOptions(RunOptions):
    """Measures a run's loss and perplexity. With only run.dir, the loss is the val_loss that training logged."""

    borrowed: ClassVar[dict[str, str]] = {
        "eval.sequences": "",
        **dict.fromkeys(OTHER_TEXT, ""),
        "data.path": "Other text to measure, all of it: a file, folder or glob, in any format that training reads.",
        "model.seq_len": "Another length of a row, as for conversations that are longer than training's.",
        "train.micro_batch": "Sequences in one pass.",
        **RunOptions.borrowed,
    }


def main(arguments: Sequence[str]) -> None:
    options = parse_options(EvalOptions, "eval", arguments)
    trained = options.load(read_run(options.location))
    config, model = trained.config, trained.config.model
    per_token = 24 + 4 * model.width * (trained.device.type == "cpu")  # a batch's three arrays, and the embeddings
    advice = f"Lower train.micro_batch={config.micro_batch} or model.seq_len={model.seq_len}."
    Need(config.micro_batch * model.seq_len * per_token, advice).check(memory_bytes(), "this machine")
    loss, tokens = trained.evaluate()
    rows, limit = len(trained.held_out()), trained.config.eval.sequences
    perplexity = math.inf if loss > 700 else math.exp(loss)
    print(
        f"step        {trained.step}\ntokens      {tokens}\nloss        {loss:.6f}\nperplexity  {perplexity:.6g}",
        flush=True,
    )
    for name, each in ({} if trained.other else trained.evaluate_sets()).items():
        print(f"loss/{name:<6} {each.loss:.6f}", flush=True)
    if limit is not None and limit < rows:
        tell(f"That is on {limit:,} of {rows:,} sequences. eval.sequences=null takes them all.")
