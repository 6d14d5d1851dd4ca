"""`launch data`."""

import io
import itertools
import sys
from collections.abc import Iterator

import numpy as np
from rich.console import Console
from rich.text import Text

from raymoe.config import Config, ConfigError
from raymoe.data import Batch, Corpus, Sampler, make_sampler, set_samplers, validation_order
from raymoe.data.chat_template import shared_length
from raymoe.data.corpus import Part
from raymoe.data.own_dataset import open_datasets
from raymoe.data.packing import percentiles
from raymoe.data.sampler import MEASURED
from raymoe.data.tokenizer import Tokenizer
from raymoe.output import escaped
from raymoe.run.folder import Preview, previewed

OPEN, CLOSE = "⟦", "⟧"
MOST_ROWS = 1000


def run(config: Config, rows: int) -> None:
    if not 0 <= rows <= MOST_ROWS:
        raise ConfigError(f"--rows {rows} must be 0 to {MOST_ROWS:,}.")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    with previewed(config) as found:
        config, corpus = found.config, open_datasets(found.config, found.corpus)
        training = make_sampler(config, corpus, "train")
        held_out = {"validation": make_sampler(config, corpus, "validation")}
        held_out |= {f"validation/{name}": each for name, each in set_samplers(config, corpus).items()}
        _show_rows(found, training, rows)
        for part in corpus.all_parts:
            print(_described(part, corpus))
        print(f"\n{'':<24}{'rows':>12}{'tokens':>18}{'learned':>18}{'padding':>9}")
        for name, sampler in ({"training": training} | held_out).items():
            print(f"{name:<24}{_counts(sampler)}")
        print(f"\n{_length(found, training)}")


def _show_rows(found: Preview, training: Sampler, rows: int) -> None:
    """Those that a new run starts with."""
    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    tokenizer = None if found.config.data.lacks_tokenizer else found.tokenizer
    for number, index in enumerate(training.order(found.config.seed, 0, rows)[:, None], 1):
        batch = training.take(index)
        tokens, learned = batch.counts
        legend = f" What is learned is in {OPEN} {CLOSE}." * (number == 1)
        title = f"Row {number}: {tokens:,} tokens, {learned:,} learned, {training.seq_len - tokens:,} pads.{legend}"
        console.print(title, style="bold")
        for document in _documents(batch, tokenizer):
            console.print(document, end="\n\n")


def _documents(batch: Batch, tokenizer: Tokenizer | None) -> Iterator[Text]:
    """Those of a row that do not see each other."""
    if not (size := batch.counts[0]):
        return
    scored = np.ones(size, bool) if batch.unscored is None else ~batch.unscored[0, :size]
    ids, learned = np.append(batch.inputs[0, :size], batch.targets[0, size - 1]), np.append(False, scored)
    starts = [] if batch.documents is None else (np.flatnonzero(np.diff(batch.documents[0, :size])) + 1).tolist()
    for start, stop in itertools.pairwise([0, *starts, size + 1]):
        text, shown = Text(), ""
        changes = (start + np.flatnonzero(np.diff(learned[start:stop])) + 1).tolist()
        for at, to in itertools.pairwise([start, *changes, stop]):
            so_far = tokenizer.decode(ids[start:to]) if tokenizer else " ".join(map(str, ids[start:to]))
            piece = escaped(so_far[shared_length(shown, so_far) :])
            piece, shown = piece.replace(OPEN, ascii(OPEN)[1:-1]).replace(CLOSE, ascii(CLOSE)[1:-1]), so_far
            text.append(f"{OPEN}{piece}{CLOSE}" if learned[at] else piece, style="green" if learned[at] else None)
        yield text


def _described(part: Part, corpus: Corpus) -> str:
    manifest, skipped = part.manifest, part.manifest.skipped
    counts = f"{manifest.documents:,} {'pairs' if part.has_pairs else 'documents'}"
    if part.has_chats:
        samples = f" in {manifest.documents:,} samples" * (manifest.documents > manifest.conversations)
        counts = f"{manifest.conversations:,} conversations{samples}"
    least, median, most_of, longest = percentiles([part], corpus.root, [0, 50, 99, 100])
    return (
        f"{part.key}: {counts}, {manifest.tokens:,} tokens{f', {skipped:,} bad records skipped' * bool(skipped)}.\n"
        f"  Lengths: shortest {least:,}, median {median:,}, 99% up to {most_of:,}, longest {longest:,}."
    )


def _counts(sampler: Sampler) -> str:
    """Of many rows, they are estimated from some that are evenly spread."""
    rows = validation_order(len(sampler), MEASURED)
    tokens, learned = np.mean([sampler.take(index).counts for index in rows[:, None]], axis=0)
    totals = [f"{'about ' * (len(rows) < len(sampler))}{each * len(sampler):,.0f}" for each in (tokens, learned)]
    return f"{len(sampler):>12,}{totals[0]:>18}{totals[1]:>18}{1 - tokens / sampler.seq_len:>9.1%}"


def _length(found: Preview, training: Sampler) -> str:
    config, corpus = found.config, found.corpus
    steps, batch = config.train.steps - found.forked_at, config.train.global_batch
    keys = [part.key for part in corpus.parts] + [each.key for each in corpus.datasets if not each.validates]
    epochs = (
        f"{steps * batch * share / rows:,.2f} epochs of {key}"
        for key, (rows, share) in zip(keys, training.shares, strict=True)
    )
    return f"{steps:,} steps of {batch:,} rows, with model.seq_len={config.model.seq_len}, make {', '.join(epochs)}."
