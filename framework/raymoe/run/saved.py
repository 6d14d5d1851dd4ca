"""Reads a run that may still be training. It takes no lock, writes nothing there, and needs no torch."""

import re
import tempfile
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from raymoe.config import Config, ConfigError
from raymoe.config.saving import check_location
from raymoe.data import Corpus
from raymoe.data.chat_template import ChatTemplate
from raymoe.data.tokenizer import Tokenizer, load_tokenizer
from raymoe.hf.adoption import adopt
from raymoe.hf.published import describe
from raymoe.hf.settings import TokenIds
from raymoe.hf.source import CONFIG, GENERATION, PROCESSORS, KeptSource, Source
from raymoe.migrations import read_stored, typed
from raymoe.run import token_cache
from raymoe.run.history import History
from raymoe.run.store import CheckpointStore, best
from raymoe.storage import StoragePath, reason

RECORD, SOURCE, TOKENIZER, SWEEP = "run.json", "source.json", "tokenizer", "sweep.json"
CARRIED = "carried"  # the folder of the source's tensors that the model does not have


@dataclass(frozen=True)
class SavedRun:
    """A run as its folder describes it."""

    config: Config  # as last trained, with run.dir where the folder is now
    dir: StoragePath
    id: str
    corpus_record: dict[str, Any]
    earlier: list[dict[str, Any]]  # oldest first: a `step` after which a command changed `keys`, with their old values
    forked_at: int = 0  # the parent's step

    def config_at(self, step: int) -> Config:
        """With the keys that trained that step."""
        values = self.config.flat()
        for each in reversed(self.earlier):
            values |= each["keys"] if each["step"] >= step else {}
        return Config.from_stored(values)

    @property
    def has_begun(self) -> bool:
        """Whether it has logged or saved a step."""
        store = CheckpointStore(self.dir)
        return any(map(store.is_committed, store.steps())) or not History(self.dir).is_empty()

    @property
    def reached(self) -> int:
        """The step of the newest checkpoint, or 0."""
        return max((info.step for info in CheckpointStore(self.dir).infos()), default=0)

    @property
    def keeps_its_base(self) -> bool:
        """Whether nothing but LoRA's factors has trained since the weights were published."""
        config, source = self.config, self.source()
        only_factors = config.lora.rank and not (config.lora.unfrozen or config.data.new_tokens)
        return bool(only_factors and config.model.pretrained and source and not source.record.get("base_changed"))

    def records(self) -> list[dict[str, Any]]:
        return list(History(self.dir).records())

    @property
    def finished(self) -> bool:
        return self.is_over(self.reached, self.config)

    def is_over(self, step: int, config: Config) -> bool:
        """Whether `config` has no step to take after that checkpoint. Other callbacks or steps lift a stop."""
        if step >= config.train.steps:
            return True
        if not (step and config.train.callbacks):
            return False
        then = self.config_at(step).train
        unchanged = (then.steps, then.callbacks) == (config.train.steps, config.train.callbacks)
        return unchanged and CheckpointStore(self.dir).manifest(step)["progress"]["stopped"]

    def step(self, which: str | int = "last") -> int:
        """The step of a committed checkpoint: `last`, `best` or a number."""
        infos = CheckpointStore(self.dir).infos()
        steps = [info.step for info in infos]
        if not steps:
            raise ConfigError(f"{self.dir} has no checkpoint yet.")
        if which == "last":
            return steps[-1]
        if which == "best" and (lowest := best(infos)):
            return lowest.step
        if isinstance(which, int) and which in steps:
            return which
        lacking = "no checkpoint with a val_loss" if which == "best" else f"no checkpoint of step {which}"
        raise ConfigError(f"{self.dir} has {lacking}. It has steps {', '.join(map(str, steps))}.")

    def tokenizer(self, special_tokens: bool | None = None) -> Tokenizer:
        """From the run's own copy."""
        data = self.config.data
        specials = data.special_tokens if special_tokens is None else special_tokens
        if data.tokenizer in (None, "bytes") and not data.chat_template:
            return load_tokenizer(None, specials, data.new_tokens)
        if not (files := (self.dir / TOKENIZER).children()):
            raise ConfigError(f"{self.dir / TOKENIZER} is missing. Put {data.tokenizer}'s files there.")
        if not self.dir.remote:
            return load_tokenizer(str(self.dir / TOKENIZER), specials, data.new_tokens)
        with tempfile.TemporaryDirectory() as folder:
            for file in files:
                file.copy_to(StoragePath(folder) / file.name)
            return load_tokenizer(folder, specials, data.new_tokens)

    def as_published(self, tokenizer: Tokenizer) -> Tokenizer:
        """Until the run has kept its source, the same tokenizer there may have settings that the run's copy lacks."""
        if self.config.model.init_from and not (self.dir / SOURCE).exists():
            with suppress(ConfigError):
                published = load_tokenizer(self.config.model.init_from, tokenizer.matches_specials)
                return published if published.digest == tokenizer.digest else tokenizer
        return tokenizer

    def source(self) -> KeptSource | None:
        """The published model that the weights started from. A run that has not kept it yet asks the source."""
        try:
            return KeptSource(read_stored(self.dir / SOURCE, "source"))
        except FileNotFoundError:
            pass
        except ConfigError:
            raise
        except (OSError, ValueError, KeyError) as error:
            raise ConfigError(f"{self.dir / SOURCE} is damaged, or cannot be read ({reason(error)}).") from error
        if name := self.config.model.init_from:
            with suppress(ConfigError):
                source, keys = keep_source(name), self.config.model.flat()
                return source if adopt(source, keys) == keys else None  # another model may lie there by now
        return None

    def corpus(self) -> Corpus:
        """From the token cache, with no need for the text."""
        return token_cache.fetch(self.corpus_handle(), token_cache.shared_cache(self.config))

    def corpus_handle(self) -> Corpus:
        """Describes the corpus, and touches no file."""
        return Corpus.from_record(self.corpus_record, Path())


def tokenizer_of(saved: SavedRun, named: str | None, special_tokens: bool | None = None) -> Tokenizer:
    """A run's own, or the one that is `named` for a run on ids, which are not taken for bytes."""
    data, vocab = saved.config.data, saved.config.model.vocab
    if not data.lacks_tokenizer:
        if named not in (None, data.tokenizer):
            raise ConfigError(f"data.tokenizer={named}, but run.dir={saved.dir} has its own. Leave the key out.")
        return saved.tokenizer(special_tokens)
    if named is None:
        raise ConfigError(
            f"run.dir={saved.dir} read ids, and has no tokenizer. Set data.tokenizer to the folder or id of the"
            " one that made them, or to bytes."
        )
    specials = data.special_tokens if special_tokens is None else special_tokens
    if (tokenizer := load_tokenizer(named, specials)).vocab > vocab:
        raise ConfigError(f"data.tokenizer={named} has {tokenizer.vocab:,} ids, but the model has only {vocab:,}.")
    return tokenizer


def token_ids(saved: SavedRun, tokenizer: Tokenizer) -> TokenIds:
    learned_turns = any(part.has_chats for part in saved.corpus_handle().parts)
    end_of_turn = ChatTemplate(tokenizer).end_id if learned_turns else None
    return TokenIds(tokenizer.digest, next(iter(tokenizer.opening), None), tokenizer.eos, end_of_turn)


def keep_source(name: str, new_tokens: list[str] | None = None) -> KeptSource:
    """From the source itself. New tokens move no id, so its tokenizer is still its own with them."""
    source, digest = Source(name), None
    with suppress(ConfigError):  # it need not have a tokenizer
        digest = load_tokenizer(source.name, True, new_tokens).digest
    files = {file: content for file in (CONFIG, GENERATION, *PROCESSORS) if (content := source.read_json(file))}
    kept = {"name": source.name, "pinned": source.pinned, "files": files, "tokenizer": digest}
    return KeptSource(kept | {"published": asdict(describe(source))})


def parse_fork_from(fork_from: str) -> tuple[StoragePath, str | int | None]:
    """The parent's folder, and the checkpoint that `run.fork_from` names in it, if any."""
    path = StoragePath(fork_from)
    named = path.parent.name == "checkpoints" and re.fullmatch(r"best|step-([0-9]{1,18})", path.name)
    return (path.parent.parent, int(named[1]) if named[1] else "best") if named else (path, None)


def read_run(location: str | Path | StoragePath, key: str = "run.dir", *, patient: bool = False) -> SavedRun:
    """`key` is what the user called the location, for messages."""
    check_location(key, str(location))
    folder = StoragePath(location)
    folder.check_reachable(key, patient=patient)
    if (saved := find_run(folder)) is None:
        if (folder / SWEEP).exists():
            raise ConfigError(f"{key}={folder} is a sweep. Name the folder of one of its trials.")
        raise ConfigError(f"{key}={folder} is not a run: it has no {RECORD}.")
    return saved


def find_run(folder: StoragePath) -> SavedRun | None:
    try:
        record = read_stored(folder / RECORD, "run")
        config = Config.from_stored(_moved(typed(dict[str, Any], record["config"], "config"), folder))
        if not re.fullmatch(r"\w+", record["id"]):  # it names local folders
            raise ValueError("its id is not a word")
        earlier = [
            {"step": typed(int, each["step"], "step"), "keys": typed(dict[str, Any], each["keys"], "keys")}
            for each in record["earlier"]
        ]
        forked_at = typed(int, record["forked_at"], "forked_at")
        return SavedRun(config, folder, record["id"], dict(record["corpus"]), earlier, forked_at)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise ConfigError(f"Cannot read {folder / RECORD}: {reason(error)}.") from error
    except ConfigError as error:
        raise ConfigError(f"{folder} cannot be opened: {error}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise ConfigError(f"{folder / RECORD} is damaged, or is not raymoe's ({error}).") from error


def _moved(values: dict[str, Any], folder: StoragePath) -> dict[str, Any]:
    """A sweep's trials share a cache beside them, which moves when the sweep does."""
    was, cache = StoragePath(values["run.dir"]), values["data.cache"]
    if was != folder and cache == str(was.parent / "tokens") and (folder.parent / SWEEP).exists():
        cache = str(folder.parent / "tokens")
    return values | {"run.dir": str(folder), "data.cache": cache}
