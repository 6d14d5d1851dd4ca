"""Opens a run for training: locks its folder, finds out whether it starts, resumes or forks, and records its config.

This happens on the driver, before any worker starts, and needs no torch. The workers load the newest checkpoint.
"""

import dataclasses
import functools
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from raymoe.config import Config, ConfigError
from raymoe.config.keys import AUTO, Unset
from raymoe.config.yaml import to_yaml
from raymoe.data import Corpus, Stored, Tokenize
from raymoe.data.prepare import tokenizer_for
from raymoe.data.sources import names_conversations
from raymoe.data.tokenizer import TEMPLATE, Tokenizer, load_templates
from raymoe.hf.adoption import check_layout
from raymoe.hf.published import check_weights, describe
from raymoe.hf.shards import SINGLE, Shards
from raymoe.hf.source import KeptSource, Source
from raymoe.migrations import read_stored, write_stored
from raymoe.run import token_cache
from raymoe.run.derived_keys import derive_keys
from raymoe.run.fitting import for_conversations, schedule_notices, steps_for, with_length
from raymoe.run.fork import ForkPoint, find_fork_point
from raymoe.run.history import History
from raymoe.run.keys import (
    FROZEN_PRECISION,
    ROLES,
    as_begun,
    begun_run,
    changed_keys,
    changed_results,
    decides_result,
    fill_auto,
    folder_of,
    preview,
    resolve_auto,
    source_of,
    with_absolute_paths,
)
from raymoe.run.lock import RunLock, locked
from raymoe.run.saved import CARRIED, RECORD, SOURCE, SWEEP, TOKENIZER, SavedRun, find_run, keep_source, read_run
from raymoe.run.store import CheckpointStore
from raymoe.storage import StoragePath, node_scratch, reason
from raymoe.storage.buckets import has_keys_that_expire


@dataclasses.dataclass(frozen=True)
class Run:
    """A run that is open for training. Each worker gets a copy. `SavedRun` is for those that only read."""

    config: Config  # with absolute paths, and resolved
    lock: RunLock
    scratch: Path  # on the driver: the run's folder, or a local one for a run in S3
    id: str
    corpus: Corpus  # as the driver reads it
    finished: bool  # so nothing was written, and there is nothing to train
    changes: list[str]  # keys that differ from those that the run last had, or from a new fork's parent
    notices: list[str]
    source: KeptSource | None = None

    @property
    def dir(self) -> StoragePath:
        return self.lock.folder

    @property
    def history(self) -> History:
        return History(self.dir)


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
            run = _open(config.with_keys({"run.dir": str(folder)}), lock, tokenize)
        except OSError as error:
            raise ConfigError(f"run.dir={folder} cannot be written: {reason(error)}.") from error
        yield run
        if run.history.is_in_parts() and read_run(folder, patient=True).finished:
            run.history.join(lock.check)


class Preview(NamedTuple):
    """What a training would read."""

    config: Config  # resolved
    corpus: Corpus
    tokenizer: Tokenizer
    forked_at: int


@contextmanager
def previewed(config: Config) -> Iterator[Preview]:
    """It makes no run and reads no weights. A new run's tokens go to `data.cache`, or to a temporary folder."""
    config = Config.from_flat(with_absolute_paths(derive_keys(config.flat())))
    resumed, inherited = begun_run(config), _inherited(config, folder_of(config))
    source, config = source_of(config), config.with_keys({"run.dir": str(folder_of(config))})
    config = resolve_auto(config, resumed, resumed.reached if resumed else 0)
    fork = find_fork_point(config) if config.run.fork_from and not resumed else None
    config, tokenizer = _with_tokenizer(config, resumed or (fork.parent if fork else None))
    with tempfile.TemporaryDirectory(prefix="raymoe-data-") as scratch:
        cache = config.data.cache
        elsewhere = config if cache or resumed else config.with_keys({"data.cache": scratch})
        config, corpus = _with_corpus(elsewhere, resumed, fork, None, tokenizer, source, inherited)
        yield Preview(config.with_keys({"data.cache": cache}), corpus, tokenizer, _forked_at(resumed, fork))


def preview_with_data(config: Config) -> Config:
    """As `preview`, with the keys that the data decides. It reads the data only if one of them is open."""
    with suppress(ConfigError):
        if not begun_run(config):
            config = with_data_keys(config) if config.train.awaits_data or has_open_length(config) else config
            config = with_length(config, None)
    return preview(config)


def has_open_length(config: Config) -> bool:
    return isinstance(config.model.seq_len, Unset) and names_conversations(config.data)


def with_data_keys(config: Config) -> Config:
    with previewed(config) as found:
        names = ("model.seq_len", "train.steps", "data.isolate_documents", "data.packing")
        return config.with_keys({name: found.config.flat()[name] for name in names})


def check_finished(saved: SavedRun, step: int, config: Config) -> None:
    """A run that has no step left to take would show its old results under the new keys."""
    if saved.is_over(step, config) and (changed := changed_results(saved.config_at(step), config)):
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


def _open(config: Config, lock: RunLock, tokenize: Tokenize | None) -> Run:
    folder, store = lock.folder, CheckpointStore(lock.folder)
    saved = find_run(folder)
    if saved is None:
        _check_unused(folder, config)
    resumed = saved if saved and saved.has_begun else None  # one that has neither logged nor saved a step is new
    config = as_begun(config, resumed) if resumed else config
    infos, notices = store.infos(), []
    if has_keys_that_expire(folder.scheme):
        notices.append("AWS_SESSION_TOKEN cannot be renewed. Once it expires, each node needs a profile or a role.")
    is_last = functools.partial(saved.is_over, config=config) if saved else lambda step: False
    # Workers check a checkpoint before they load it. None starts for a finished run, so its last one is checked here.
    usable = (each.step for each in reversed(infos) if not (is_last(each.step) and store.damage(each.step)))
    reached = next(usable, 0)
    finished = is_last(reached)
    inherited = _inherited(config, folder)

    # Resume, fork or start.
    may_widen = config.train.frozen_precision == AUTO and not resumed
    config = resolve_auto(config, resumed, reached)
    if resumed:
        config = _check_resumable(config, resumed)
        check_finished(resumed, reached, config)
        if not store.steps():
            notices.append(_check_may_start_again(resumed))
    fork = find_fork_point(config) if config.run.fork_from and not (resumed and store.steps()) else None
    # Only a start from published weights needs their source: otherwise the run that has the weights has kept it.
    elder = (resumed if infos else None) or (fork.parent if fork else None)
    config, tokenizer = _with_tokenizer(config, elder)
    source = elder.source() if elder else _new_source(config)
    if may_widen and source and not source.record.get("in_bf16", True):  # whatever its config says
        config = config.with_keys({FROZEN_PRECISION: "full"})
    if source and fork and not fork.parent.keeps_its_base:
        source.record["base_changed"] = True
    check_layout(config, source)
    if config.lora.rank and not (resumed or fork or config.model.starts_pretrained or config.model.custom):
        notices.append("lora.rank freezes weights that were drawn at random. Set model.init_from or run.fork_from.")
    unfitted = config.model.seq_len
    config, corpus = _with_corpus(config, resumed, fork, tokenize, tokenizer, source, inherited)
    notices += _source_notices(config, source) if source and not (resumed or fork) else []
    notices += _length_notices(config, unfitted) if not resumed else []

    # Nothing was refused, so the folder may now be written.
    run_id = saved.id if saved else secrets.token_hex(6)
    if not finished:
        lock = lock.with_new_fencing_token()
        record = {"id": run_id, "corpus": corpus.record(), "earlier": _earlier_keys(resumed, reached, config)}
        _record(config, folder, record | {"forked_at": _forked_at(resumed, fork)}, source, tokenizer)
        if source and source.record.get("carried") and not (resumed and infos):
            _keep_carried(source, fork, folder / CARRIED / SINGLE)
        token_cache.publish(corpus, token_cache.shared_cache(config))
    before = resumed.config if resumed else config
    if fork:
        fork.copy_into(store, corpus)
        before = dataclasses.replace(fork.parent.config_at(fork.step), run=config.run)
        notices += fork.notices
    notices += [*config.idle_notices(), *schedule_notices(config, before, fork.step if fork else reached)]
    changes = [text for name, text in changed_keys(before, config).items() if not (finished and decides_result(name))]
    return Run(config, lock, _scratch(folder, run_id), run_id, corpus, finished, changes, notices, source)


def _inherited(config: Config, folder: StoragePath) -> list[str]:
    """The data's keys that need not take effect, since the user did not choose them for this data."""
    values, shared = config.flat(), {}
    with suppress(OSError, ValueError, KeyError):  # a sweep's keys serve trials on any data, once one has taken them
        sweep = read_stored(folder.parent / SWEEP, "sweep")
        shared = {"data.chat_date": config.data.chat_date} | sweep["auto"]
        shared |= {name: AUTO for trial in sweep["trials"] for name in trial["overrides"]}
    return [name for name in config.data.auto_keys() if values[name] in (AUTO, shared.get(name))]


def _forked_at(resumed: SavedRun | None, fork: ForkPoint | None) -> int:
    return fork.step if fork else resumed.forked_at if resumed else 0


def _check_unused(folder: StoragePath, config: Config) -> None:
    """A new run overwrites nothing of a sweep's or of another program's."""
    if (folder / SWEEP).exists():
        raise ConfigError(f"run.dir={folder} is a sweep. Add -m, or name the folder of one of its trials.")
    names = ["config.yaml", "metrics.jsonl", "checkpoints", SOURCE, CARRIED]
    names += [TOKENIZER] if _copies_tokenizer(config, folder) else []
    if taken := [name for name in names if (folder / name).exists()]:
        raise ConfigError(f"run.dir={folder} is not a raymoe run, yet holds {taken[0]}. Use another run.dir.")


def _check_resumable(config: Config, resumed: SavedRun) -> Config:
    """Returns the config with the run's parent, which a fork need not name again."""
    if config.run.fork_from is None:
        config = dataclasses.replace(config, run=resumed.config.run)
    if fixed := [text for name, text in changed_keys(resumed.config, config).items() if ROLES[name].is_fixed]:
        raise ConfigError(
            f"run.dir={resumed.dir} holds a different run: this command changes {', '.join(fixed)}."
            " Use another run.dir."
        )
    return config


def _check_may_start_again(resumed: SavedRun) -> str:
    """Returns the notice for a run that has metrics and no checkpoint.

    One that finished or passed two saves had some. Unless it diverged and set them aside, they were removed on purpose.
    """
    last, every = History(resumed.dir).last()["step"], resumed.config.checkpoint.every
    had_some = last > every and (last > 2 * every or last >= resumed.config.train.steps)
    if had_some and not CheckpointStore(resumed.dir).none_healthy.exists():
        raise ConfigError(
            f"run.dir={resumed.dir} has metrics up to step {last}, but its checkpoints are gone. Put them back, or use"
            " another run.dir. To start again here, remove metrics.jsonl."
        )
    return f"There is no checkpoint, so the run starts again, and forgets its steps up to {last}."


def _with_tokenizer(config: Config, elder: SavedRun | None) -> tuple[Config, Tokenizer]:
    """The run that the weights come from has kept its tokenizer, and the chat template that they were trained with."""
    data = config.data
    if not elder or data.tokenizer != elder.config.data.tokenizer:
        return config, tokenizer_for(data)
    tokenizer, kept = elder.as_published(elder.tokenizer(data.special_tokens)), elder.config.data.chat_template
    if data.chat_template and (data.chat_template != kept or os.path.exists(data.chat_template)):
        return config, tokenizer.with_templates(load_templates(data.chat_template))
    return config.with_keys({"data.chat_template": kept}), tokenizer


def _new_source(config: Config) -> KeptSource | None:
    source = keep_source(config.model.init_from, config.data.new_tokens) if config.model.init_from else None
    if source and config.model.pretrained:
        source.record |= check_weights(config.model)
    return source


def _length_notices(config: Config, unfitted: int) -> list[str]:
    train, notices = config.train, []
    if isinstance(unfitted, Unset) and not isinstance(config.model.seq_len, Unset):
        notices.append(f"model.seq_len={config.model.seq_len} was chosen to fit the conversations.")
    if train.epochs or train.tokens:
        given = f"train.epochs={train.epochs:g}" if train.epochs else f"train.tokens={train.tokens}"
        notices.append(f"{given} ends the run at step {train.steps:,}.")
    return notices


def _source_notices(config: Config, source: KeptSource) -> list[str]:
    notices, published = [], describe(source)
    if not config.model.is_decoder and config.data.isolate_documents and not published.isolates:
        notices.append(f"{published.family} cannot keep packed documents apart, so each gets its own row.")
    if (weight := config.model.moe.balance_weight) == published.balance_weight and weight * config.model.moe_layers > 1:
        notices.append(
            f"The source's config gives model.moe.balance_weight={weight:.3g}, for a balancing loss of about"
            f" {weight * config.model.moe_layers:.1f}. That is strong: most use under 0.1. Set the key for less."
        )
    if carried := source.record.get("carried"):
        notices.append(
            f"The model lacks {len(carried):,} of the source's tensors, such as {carried[0]}."
            " Exports get them unchanged."
        )
    return notices


def _keep_carried(source: KeptSource, fork: ForkPoint | None, file: StoragePath) -> None:
    if fork:
        (fork.parent.dir / CARRIED / SINGLE).copy_to(file)
    else:
        Shards(Source(source.pinned)).copy(source.record["carried"], file)


def _with_corpus(
    config: Config,
    resumed: SavedRun | None,
    fork: ForkPoint | None,
    tokenize: Tokenize | None,
    tokenizer: Tokenizer,
    source: Source | None,
    inherited: list[str],
) -> tuple[Config, Corpus]:
    runs = resumed, fork.parent if fork else None
    stored, parent = (Stored(run.corpus_handle(), run.config.data) if run else None for run in runs)
    fit = functools.partial(for_conversations, config, source=source)
    corpus = token_cache.prepare(config, tokenize, stored, tokenizer, inherited, parent, fit)
    config = fill_auto(fit(corpus), corpus.resolved_keys())
    counted = not resumed and (config.train.epochs or config.train.tokens)
    return with_length(config, steps_for(config, corpus, _forked_at(None, fork)) if counted else None), corpus


def _earlier_keys(resumed: SavedRun | None, reached: int, config: Config) -> list[dict[str, Any]]:
    """`SavedRun.earlier`, for a run that goes on from the step that it `reached`. Later steps are trained again."""
    if not (resumed and reached):
        return []
    then = resumed.config_at(reached)
    old, before = then.flat(), [each for each in resumed.earlier if each["step"] < reached]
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
    return bool(config.data.chat_template) or config.data.tokenizer not in (None, "bytes", str(folder / TOKENIZER))


def _scratch(folder: StoragePath, run_id: str) -> Path:
    scratch = node_scratch() / "runs" / run_id if folder.remote else Path(folder)
    scratch.mkdir(parents=True, exist_ok=True)
    return scratch
