"""Starts a run from a copy of another's checkpoint. From then on it is an ordinary run, and needs no parent."""

import json
from dataclasses import dataclass

from raymoe.config import Config, ConfigError
from raymoe.config.keys import Role
from raymoe.data import Corpus
from raymoe.data.tokenizer import load_tokenizer
from raymoe.migrations import read_index, write_stored
from raymoe.run.keys import ROLES, changed_keys
from raymoe.run.saved import SavedRun, parse_fork_from, read_run
from raymoe.run.store import INDEX, CheckpointInfo, CheckpointStore, checksum
from raymoe.storage import reason

KEY = "run.fork_from"


@dataclass(frozen=True)
class ForkPoint:
    """The checkpoint that a fork starts from."""

    parent: SavedRun
    step: int
    notices: list[str]

    def copy_into(self, store: CheckpointStore, corpus: Corpus) -> None:
        """Commits a copy as the fork's first checkpoint. `corpus` is the fork's."""
        source = CheckpointStore(self.parent.dir)
        for step in store.steps():  # a copy that was cut short
            store.remove(step)
        try:
            manifest = source.manifest(self.step)
            for name in manifest["files"]:
                (source.folder(self.step) / name).copy_to(store.folder(self.step) / name)
            frozen = manifest["frozen"]
            for name in frozen["files"] if frozen else ():
                (source.frozen / frozen["name"] / name).copy_to(store.frozen / frozen["name"] / name)
            write_stored(index := store.folder(self.step) / INDEX, "index", read_index(index))
            progress = manifest["progress"] | {"skipped_in_a_row": 0, "stopped": False, "callbacks": {}}
            if not corpus.trained_on & self.parent.corpus_handle().trained_on:
                progress["position"] = 0  # so that it meets each new row once first
            store.commit(CheckpointInfo(self.step), progress, manifest["files"] | {INDEX: checksum(index)}, frozen)
        except (OSError, ValueError) as error:
            raise ConfigError(f"Could not copy {source.folder(self.step)} to {store.root}: {reason(error)}.") from error


def find_fork_point(config: Config) -> ForkPoint:
    """The checkpoint that `run.fork_from` names, if it is whole and this config can go on from it."""
    folder, named = parse_fork_from(config.run.fork_from or "")
    if str(folder) == config.run.dir:
        raise ConfigError(f"{KEY}={config.run.fork_from} is in run.dir itself. Give the fork a run.dir of its own.")
    parent, store = read_run(folder, KEY), CheckpointStore(folder)
    _check_compatible(parent, config)
    newest = parent.step("last" if named is None else named)
    faults = []
    for step in [newest] if named is not None else [step for step in store.steps() if step <= newest]:
        if fault := store.damage(step):
            faults.append(f"{store.folder(step)} is damaged: {fault}.")
            continue
        if config.train.steps <= step and not config.train.awaits_data:
            raise ConfigError(
                f"train.steps={config.train.steps} leaves nothing to do, since a fork counts on from its parent's step"
                f" {step}. For N more steps, set train.steps to {step} + N."
            )
        return ForkPoint(parent, step, [*faults, f"Forked from {store.folder(step)}, with its weights and moments."])
    raise ConfigError(f"{KEY}: {faults[0]}")


def incompatible_keys(parent: Config, fork: Config) -> list[str]:
    """The keys by which the parent's weights would not fit the fork, or would compute something else in it."""
    old, new = parent.model, fork.model
    harmless = {
        "model.kv_heads": old.key_value_heads == new.key_value_heads,
        "model.head_dim": old.head_width == new.head_width,
        "model.dense_hidden": not old.dense_layers or old.mlp_hidden == new.mlp_hidden,
        "model.rope_theta": new.seq_len > old.seq_len,
        "model.depth.skip": bool(old.depth.skip and new.depth.skip),
        # A new bias starts at zero, but a learned one cannot be dropped. A published family always has its own.
        "model.moe.bias_rate": new.moe.bias_rate > 0 or new.implementation == "transformers",
    }
    harmless |= dict.fromkeys(fork.lora.flat(), not parent.lora.rank)  # likewise for LoRA's updates
    return [name for name in changed_keys(parent, fork) if ROLES[name] is Role.WEIGHTS and not harmless.get(name)]


def _check_compatible(parent: SavedRun, config: Config) -> None:
    differing, old = incompatible_keys(parent.config, config), parent.config.flat()
    unknown = parent.config.data.lacks_tokenizer or config.data.lacks_tokenizer
    same = config.data.tokenizer == parent.config.data.tokenizer  # so the fork takes the parent's copy
    name, new_tokens = config.data.tokenizer, parent.config.data.new_tokens
    if not (unknown or same) and parent.tokenizer().digest != load_tokenizer(name, True, new_tokens).digest:
        differing.append("data.tokenizer")
    if differing:
        needed = " ".join(
            f"{name}={old[name] if isinstance(old[name], str) else json.dumps(old[name])}" for name in differing
        )
        raise ConfigError(
            f"{KEY}={config.run.fork_from} is another model. These keys cannot differ from the parent's,"
            f" so repeat them: {needed}"
        )
