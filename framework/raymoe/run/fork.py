"""Starts a run from a copy of another's checkpoint. From then on it is an ordinary run, and needs no parent."""

import json
from dataclasses import dataclass

from raymoe.config import Config, ConfigError
from raymoe.data import Corpus
from raymoe.data.tokenizer import load_tokenizer
from raymoe.migrations import read_index, write_stored
from raymoe.run.derived_keys import is_pretokenised
from raymoe.run.keys import incompatible_keys
from raymoe.run.saved import SavedRun, parse_fork_from, read_run
from raymoe.run.store import INDEX, CheckpointInfo, CheckpointStore, checksum
from raymoe.storage import reason

KEY = "run.fork_from"


@dataclass(frozen=True)
class ForkPoint:
    parent: SavedRun
    step: int
    notices: list[str]

    def copy_into(self, store: CheckpointStore, corpus: Corpus) -> None:
        source = CheckpointStore(self.parent.dir)
        for step in store.steps():  # a copy that was cut short
            store.remove(step)
        try:
            manifest = source.manifest(self.step)
            for name in manifest["files"]:
                (source.folder(self.step) / name).copy_to(store.folder(self.step) / name)
            write_stored(index := store.folder(self.step) / INDEX, "index", read_index(index))
            progress = manifest["progress"] | {"skipped_in_a_row": 0}
            if not _tokens(corpus) & _tokens(self.parent.corpus_handle()):  # so that it meets each new row once first
                progress["position"] = 0
            store.commit(CheckpointInfo(self.step), progress, manifest["files"] | {INDEX: checksum(index)})
        except (OSError, ValueError) as error:
            raise ConfigError(f"Could not copy {source.folder(self.step)} to {store.root}: {reason(error)}.") from error


def _tokens(corpus: Corpus) -> set[str]:
    return {part.manifest.tokens_digest for part in corpus.parts}


def find_fork_point(config: Config) -> ForkPoint:
    """The checkpoint that `run.fork_from` names, if it is whole and this config can go on from it."""
    folder, named = parse_fork_from(config.run.fork_from or "")
    if str(folder) == config.run.dir:
        raise ConfigError(f"{KEY}={config.run.fork_from} is in run.dir itself. Give the fork a run.dir of its own.")
    parent, store = read_run(folder, KEY), CheckpointStore(folder)
    _check_fit(parent, config)
    newest = parent.step("last" if named is None else named)
    faults = []
    for step in [newest] if named is not None else [step for step in store.steps() if step <= newest]:
        if fault := store.damage(step):
            faults.append(f"{store.folder(step)} is damaged: {fault}.")
            continue
        if config.train.steps <= step:
            raise ConfigError(
                f"train.steps={config.train.steps} leaves nothing to do, since a fork counts on from its parent's step"
                f" {step}. For N more steps, set train.steps to {step} + N."
            )
        return ForkPoint(parent, step, [*faults, f"Forked from {store.folder(step)}, with its weights and moments."])
    raise ConfigError(f"{KEY}: {faults[0]}")


def _check_fit(parent: SavedRun, config: Config) -> None:
    barred, old = incompatible_keys(parent.config, config), parent.config.flat()
    unknown = any(each.data.tokenizer is None and is_pretokenised(each.flat()) for each in (parent.config, config))
    same = config.data.tokenizer == parent.config.data.tokenizer  # so the fork takes the parent's copy
    if not (unknown or same) and parent.tokenizer().digest != load_tokenizer(config.data.tokenizer).digest:
        barred.append("data.tokenizer")
    if barred:
        needed = " ".join(
            f"{name}={old[name] if isinstance(old[name], str) else json.dumps(old[name])}" for name in barred
        )
        raise ConfigError(
            f"{KEY}={config.run.fork_from} is another model. These keys cannot differ from the parent's,"
            f" so repeat them: {needed}"
        )
