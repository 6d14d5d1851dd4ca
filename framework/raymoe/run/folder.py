"""A run's folder: claims it, checks that it belongs to this config, and records the config. It needs no torch."""

import dataclasses
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from raymoe.config import Config, ConfigError
from raymoe.config.keys import AUTO
from raymoe.config.yaml import to_yaml
from raymoe.data import Corpus, Stored, Tokenize, make_sampler
from raymoe.data.tokenizer import TEMPLATE, Tokenizer, load_tokenizer
from raymoe.migrations import read_stored, write_stored
from raymoe.pretrained.kept import KeptSource
from raymoe.run import token_cache
from raymoe.run.derived_keys import check_weights, derive_keys
from raymoe.run.fork import ForkPoint, find_fork_point
from raymoe.run.history import History
from raymoe.run.keys import (
    ROLES,
    changed_keys,
    changed_results,
    decides_result,
    fill_auto,
    folder_of,
    resolve_auto,
    with_absolute_paths,
)
from raymoe.run.lock import RunLock, locked
from raymoe.run.saved import RECORD, SOURCE, SWEEP, TOKENIZER, SavedRun, find_run, keep_source
from raymoe.run.store import CheckpointStore
from raymoe.storage import StoragePath, node_scratch, reason

__all__ = ["Run", "check_finished", "open_run", "rewind_keys"]


@dataclasses.dataclass(frozen=True)
class Run:
    config: Config  # with absolute paths, and resolved
    lock: RunLock
    scratch: Path  # on the driver: the run's folder, or a local one for a run in S3
    id: str
    corpus: Corpus  # as the driver reads it
    finished: bool
    changes: list[str]  # keys that differ from those that the run last had, or from a new fork's parent
    notices: list[str]

    @property
    def dir(self) -> StoragePath:
        return self.lock.folder

    def records(self) -> list[dict[str, Any]]:
        return History(self.dir).records()


@contextmanager
def open_run(config: Config, tokenize: Tokenize | None = None) -> Iterator[Run]:
    """Holds the folder's lock until the block ends. Whatever is refused is refused before anything is overwritten."""
    config = Config.from_flat(with_absolute_paths(derive_keys(config.flat())))
    folder = folder_of(config)
    if str(folder) == config.data.path:
        raise ConfigError(f"run.dir={folder} is data.path too. Give the run a folder of its own.")
    folder.check_reachable("run.dir")
    if config.data.cache:
        StoragePath(config.data.cache).check_reachable("data.cache")
    with locked(folder) as lock:
        try:
            run = _claim(config.with_keys({"run.dir": str(folder)}), lock, tokenize)
        except OSError as error:
            raise ConfigError(f"run.dir={folder} cannot be written: {reason(error)}.") from error
        yield run


def check_finished(saved: SavedRun, step: int, config: Config) -> None:
    """A run that has no step left to take would show its old results under the new keys."""
    if step >= config.train.steps and (changed := changed_results(saved.config_at(step), config)):
        raise ConfigError(
            f"run.dir={saved.dir} has already reached step {step}, so its results would not show this command's change"
            f" of {', '.join(changed.values())}. To train from the start, use another run.dir. To go on from its"
            f" weights, also add run.fork_from={saved.dir} and a train.steps above {step}."
            + (" `launch eval` measures it again." if "eval.sequences" in changed else "")
        )


def rewind_keys(run: Run, step: int) -> None:
    """For a run that goes on from an older checkpoint than its newest: this command's keys train the steps after it."""
    if not run.finished and (saved := find_run(run.dir)) and any(each["step"] > step for each in saved.earlier):
        run.lock.check()
        record = read_stored(run.dir / RECORD, "run")
        write_stored(run.dir / RECORD, "run", record | {"earlier": _earlier_keys(saved, step, saved.config)})


def _claim(config: Config, lock: RunLock, tokenize: Tokenize | None) -> Run:
    folder, store = lock.folder, CheckpointStore(lock.folder)
    earlier = _earlier_run(config, folder)
    labels, steps = store.infos(), store.steps()
    begun = earlier if earlier and earlier.has_begun else None
    whole = (each.step for each in reversed(labels) if each.step < config.train.steps or not store.damage(each.step))
    reached = next(whole, 0)
    finished = reached >= config.train.steps
    in_a_sweep = (folder.parent / SWEEP).exists()  # whose keys serve trials on any data
    inherited = [name for name in config.data.auto_keys() if in_a_sweep or config.flat()[name] == AUTO]
    config = resolve_auto(config, begun, reached)
    if begun:
        config = _resumable(config, begun)
        check_finished(begun, reached, config)
    forgotten = _steps_to_forget(begun) if begun and not steps else 0
    fork = find_fork_point(config) if not (begun and steps) and config.run.fork_from else None
    source, tokenizer = _source_and_tokenizer(config, begun if labels else None, fork)
    corpus = _corpus(config, begun, fork, tokenize, tokenizer, inherited)
    config = fill_auto(config, corpus.resolved_keys())
    run_id = earlier.id if earlier else secrets.token_hex(6)
    if not finished:
        lock = lock.with_new_fencing_token()
        record = {"id": run_id, "corpus": corpus.record(), "earlier": _earlier_keys(begun, reached, config)}
        _record(config, folder, record, source, tokenizer)
        token_cache.publish(corpus, token_cache.shared_cache(config))
    before, notices = begun.config if begun else config, []
    if fork:
        fork.copy_into(store, corpus)
        before, notices = dataclasses.replace(fork.parent.config_at(fork.step), run=config.run), fork.notices
    if forgotten:
        notices = [
            f"There is no checkpoint, so the run starts again, and forgets its steps up to {forgotten}.",
            *notices,
        ]
    changed = [text for name, text in changed_keys(before, config).items() if not (finished and decides_result(name))]
    return Run(config, lock, _scratch(folder, run_id), run_id, corpus, finished, changed, notices)


def _earlier_run(config: Config, folder: StoragePath) -> SavedRun | None:
    if earlier := find_run(folder):
        return earlier
    if (folder / SWEEP).exists():
        raise ConfigError(f"run.dir={folder} is a sweep. Add -m, or name the folder of one of its trials.")
    names = ["config.yaml", "metrics.jsonl", "checkpoints", SOURCE]
    names += [TOKENIZER] if _copies_tokenizer(config, folder) else []
    if taken := [name for name in names if (folder / name).exists()]:
        raise ConfigError(f"run.dir={folder} is not a raymoe run, yet holds {taken[0]}. Use another run.dir.")
    return None


def _resumable(config: Config, begun: SavedRun) -> Config:
    if config.run.fork_from is None:  # a fork need not name its parent again
        config = dataclasses.replace(config, run=begun.config.run)
    if fixed := [text for name, text in changed_keys(begun.config, config).items() if ROLES[name].is_fixed]:
        raise ConfigError(
            f"run.dir={begun.dir} holds a different run: this command changes {', '.join(fixed)}. Use another run.dir."
        )
    return config


def _steps_to_forget(begun: SavedRun) -> int:
    """Of a run with no checkpoint. One that finished or passed two saves had some. Unless it diverged and set them
    aside, they were removed on purpose."""
    last, every = begun.records()[-1]["step"], begun.config.checkpoint.every
    had_some = last > every and (last > 2 * every or last >= begun.config.train.steps)
    if had_some and not CheckpointStore(begun.dir).none_healthy.exists():
        raise ConfigError(
            f"run.dir={begun.dir} has metrics up to step {last}, but its checkpoints are gone. Put them back, or use"
            " another run.dir. To start again here, remove metrics.jsonl."
        )
    return last


def _source_and_tokenizer(
    config: Config, resumed: SavedRun | None, fork: ForkPoint | None
) -> tuple[KeptSource | None, Tokenizer]:
    """From the run that the weights come from, so that only a start from published weights needs their source."""
    data, holder = config.data, resumed or (fork.parent if fork else None)
    if holder and data.tokenizer == holder.config.data.tokenizer:
        tokenizer = holder.as_published(holder.tokenizer(data.special_tokens))
    else:
        tokenizer = load_tokenizer(data.tokenizer, data.special_tokens)
    if holder:
        return holder.source(), tokenizer
    tensors = check_weights(config.model)
    return keep_source(config.model.init_from, tensors) if config.model.init_from else None, tokenizer


def _corpus(
    config: Config,
    begun: SavedRun | None,
    fork: ForkPoint | None,
    tokenize: Tokenize | None,
    tokenizer: Tokenizer,
    inherited: list[str],
) -> Corpus:
    def check(corpus: Corpus) -> None:
        for split in ("train", "validation"):
            make_sampler(config, corpus, split)

    runs = begun, fork.parent if fork else None
    stored, parent = (Stored(run.corpus_handle(), run.config.data) if run else None for run in runs)
    return token_cache.prepare(config, check, tokenize, stored, tokenizer, inherited, parent)


def _earlier_keys(begun: SavedRun | None, reached: int, config: Config) -> list[dict[str, Any]]:
    """As in a SavedRun, for one that goes on from the step that it `reached`. Later steps are trained again."""
    if not (begun and reached):
        return []
    then = begun.config_at(reached)
    old, before = then.flat(), [each for each in begun.earlier if each["step"] < reached]
    changed = {name: old[name] for name in changed_results(then, config)}
    return [*before, {"step": reached, "keys": changed}] if changed else before


def _record(
    config: Config, folder: StoragePath, record: dict[str, Any], source: KeptSource | None, tokenizer: Tokenizer
) -> None:
    write_stored(folder / RECORD, "run", record | {"config": config.flat()})
    idle = Corpus.from_record(record["corpus"], Path()).idle_keys()  # a new run from this file would refuse them
    (folder / "config.yaml").write_bytes(to_yaml(config.with_keys(dict.fromkeys(idle, AUTO))).encode())
    if _copies_tokenizer(config, folder):
        files = tokenizer.files()
        for name, content in files.items():
            (folder / TOKENIZER / name).write_bytes(content.encode())
        if TEMPLATE not in files:  # an earlier one would hide those in the settings
            (folder / TOKENIZER / TEMPLATE).remove()
    if source:
        write_stored(folder / SOURCE, "source", source.record)
    else:  # of a start that came to nothing
        (folder / SOURCE).remove()


def _copies_tokenizer(config: Config, folder: StoragePath) -> bool:
    return config.data.tokenizer not in (None, "bytes", str(folder / TOKENIZER))


def _scratch(folder: StoragePath, run_id: str) -> Path:
    scratch = node_scratch() / "runs" / run_id if folder.remote else Path(folder)
    scratch.mkdir(parents=True, exist_ok=True)
    return scratch
