"""What a run reads, as plain data that it stores and sends to its workers: the token cache, and any datasets."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from raymoe.config import ConfigError
from raymoe.config.data import SETS
from raymoe.config.keys import AUTO
from raymoe.migrations import encode_stored, read_stored, typed
from raymoe.storage import StoragePath

READER = 2  # it goes up whenever the same files and keys come to give other tokens
MANIFEST, TOKENS, ENDS, RESPONSES = "manifest.json", "tokens.bin", "ends.bin", "responses.bin"
LEARNED, CONVERSATIONS, SKIPPED = "learned.bin", "conversations.bin", "skipped.txt"
POSITION = np.dtype("<i8")

Split = Literal["train", "validation"]


class Row(NamedTuple):
    """What a dataset gives the sampler: one row of a `Batch`, without its pads."""

    inputs: np.ndarray
    targets: np.ndarray
    unscored: np.ndarray
    documents: np.ndarray | int = 0
    extras: Mapping[str, np.ndarray] = {}


class BrokenCacheError(ConfigError):
    """A cache that is absent or damaged. Unlike one of a newer format, it may be built over."""


@dataclass(frozen=True)
class Manifest:
    dtype: str
    tokens: int
    documents: int
    largest_id: int
    tokens_digest: str  # SHA-256, as are the others
    ends_digest: str
    responses_digest: str | None  # only pairs and conversations have that file
    reader: int
    skipped: int = 0  # bad records
    conversations: int = 0  # each is one document, or one for each of several turns
    spelling: int = 0  # conversations whose messages spell a special token
    learned_digest: str | None = None
    conversations_digest: str | None = None

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return typed(cls, read_stored(StoragePath(folder / MANIFEST), "tokens"), MANIFEST)
        except ConfigError as error:
            raise ConfigError(f"data.cache: {error} Or use another data.cache.") from error
        except (OSError, ValueError) as error:
            raise _broken(folder, error) from error

    def write(self, folder: Path) -> None:
        (folder / MANIFEST).write_bytes(encode_stored("tokens", vars(self)))


@dataclass(frozen=True)
class Part:
    """The tokens of one source."""

    key: str  # the config key that names it
    folder: str  # relative to the corpus's root
    origin: str  # a digest of the files' content, and of the fields, type and tokenizer that they were read with
    manifest: Manifest
    shards: tuple[tuple[str, int, int], ...]  # in place of TOKENS: the user's files, their tokens and headers' bytes
    indexed: bool  # an index gave the shards' documents
    plain_text: bool  # `data.documents` gave its documents
    holdout: str | None  # which tenth of it is held out, if any
    kept: tuple[tuple[int, str | None], ...]  # in a fork: where each ancestor's tokens ended, and their `holdout`
    fingerprints: str = dataclasses.field(compare=False)  # by which a fork knows the files again

    @property
    def is_flat(self) -> bool:
        """Whether it is ids alone, whose documents are known only as far as the rows need them."""
        return bool(self.shards) and not self.indexed

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.manifest.dtype).newbyteorder("<")

    @property
    def has_pairs(self) -> bool:
        """Whether its documents start with a prompt, as conversations do too."""
        return self.manifest.responses_digest is not None

    @property
    def has_chats(self) -> bool:
        return self.manifest.learned_digest is not None

    @property
    def set_name(self) -> str | None:
        return self.key.removeprefix(SETS) if self.key.startswith(SETS) else None

    def token_files(self, root: Path) -> list[tuple[Path, int, int]]:
        shards = [(Path(file), tokens, header) for file, tokens, header in self.shards]
        return shards or [(root / self.folder / TOKENS, self.manifest.tokens, 0)]

    def files(self) -> dict[str, tuple[int, str]]:
        """The size and digest of each file in its folder, but for the manifest."""
        manifest, index = self.manifest, self.manifest.documents * POSITION.itemsize
        files = {} if self.shards else {TOKENS: (manifest.tokens * self.dtype.itemsize, manifest.tokens_digest)}
        files[ENDS] = index, manifest.ends_digest
        if manifest.learned_digest is not None:
            files[LEARNED] = manifest.tokens, manifest.learned_digest
            files[CONVERSATIONS] = manifest.conversations * POSITION.itemsize, manifest.conversations_digest or ""
        return files if manifest.responses_digest is None else files | {RESPONSES: (index, manifest.responses_digest)}

    def check(self, root: Path, *, contents: bool = False) -> None:
        """Checks the files' sizes, and with `contents` reads them, to find damage that keeps the sizes."""
        folder = root / self.folder
        try:
            for name, (expected, digest) in self.files().items():
                if (size := (folder / name).stat().st_size) != expected:
                    raise ValueError(f"{name} has {size} bytes, not {expected}")
                if contents and file_digest((folder / name, 0)) != digest:
                    raise ValueError(f"{name} was altered")
        except (OSError, ValueError, TypeError) as error:
            raise _broken(folder, error) from error
        for shard, tokens, header in self.shards:
            if not Path(shard).is_file() or Path(shard).stat().st_size != header + tokens * self.dtype.itemsize:
                raise ConfigError(
                    f"{self.key}: {shard} is gone, or has changed. A .bin file is read where it lies, so it must stay"
                    " there, and every worker must see it."
                )


@dataclass(frozen=True)
class DatasetPart:
    """A user's dataset, as far as it is known without importing it."""

    key: str
    origin: str  # a digest of its `_target_` and arguments
    validates: bool
    holdout: str | None


@dataclass(frozen=True)
class Corpus:
    """Describes the tokens of all sources and holds none of them, so it is cheap to send to a worker."""

    root: Path
    parts: tuple[Part, ...]
    weights: tuple[int, ...]  # of the parts, and then of the datasets that train, with no common factor
    validation: tuple[Part, ...]  # held out whole, beside the parts' own tenths
    isolate_documents: bool
    documents: str  # these four as `resolved_keys` gives them
    holdout: str
    too_long: str
    chat_date: str = AUTO
    sets: tuple[Part, ...] = ()  # each measured on its own. They may change when a run resumes
    datasets: tuple[DatasetPart, ...] = ()
    opened: tuple[Any, ...] = dataclasses.field(default=(), compare=False)  # on a worker, an `OwnDataset` for each

    def resolved_keys(self) -> dict[str, str]:
        """What the `auto` keys came to. One stays `auto` where the sources differ, or where it has no bearing."""
        return {f"data.{name}": getattr(self, name) for name in ("documents", "holdout", "too_long", "chat_date")}

    def idle_keys(self) -> list[str]:
        """Those of `resolved_keys` that have no bearing. A run may have inherited a value for one."""
        bearing = {
            "data.documents": any(part.plain_text for part in self.all_parts),
            "data.holdout": any(part.holdout for part in self.parts) or any(each.holdout for each in self.datasets),
            "data.too_long": any(part.has_pairs for part in self.all_parts),
            "data.chat_date": self.chat_date != AUTO and any(part.has_chats for part in self.all_parts),
        }
        return [name for name, bears in bearing.items() if not bears]

    @property
    def all_parts(self) -> tuple[Part, ...]:
        return (*self.parts, *self.validation, *self.sets)

    @property
    def has_chats(self) -> bool:
        """Beside those of the `sets`, which have no say in training."""
        return any(part.has_chats for part in (*self.parts, *self.validation))

    @property
    def digest(self) -> str:
        """Of the tokens, their splits and their mix. Neither the files' names nor how they were saved count."""
        manifests = [part.manifest for part in (*self.parts, *self.validation)]
        tokens = [
            (each.dtype, each.tokens_digest, each.ends_digest, each.responses_digest, each.learned_digest)
            for each in manifests
        ]
        too_long = any(each.responses_digest for each in manifests) and self.too_long
        rules = [[(part.holdout, part.kept) for part in self.parts], self.weights, self.isolate_documents, too_long]
        datasets = [(each.origin, each.validates, each.holdout) for each in self.datasets]
        return hashlib.sha256(json.dumps([tokens, *rules, *datasets]).encode()).hexdigest()

    @property
    def trained_on(self) -> set[str]:
        """A digest of each source that training reads."""
        own = {each.origin for each in self.datasets if not each.validates}
        return own | {part.manifest.tokens_digest for part in self.parts}

    def files(self) -> list[str]:
        """The cache's files, relative to `root`. A copy that is made in this order never looks whole too soon."""
        names = [f"{part.folder}/{name}" for part in self.all_parts for name in part.files()]
        return list(dict.fromkeys(names + [f"{part.folder}/{MANIFEST}" for part in self.all_parts]))

    def at(self, root: Path) -> Self:
        return dataclasses.replace(self, root=Path(root))

    def record(self) -> dict[str, Any]:
        """All but the root, as JSON's types."""
        fields = dataclasses.asdict(dataclasses.replace(self, opened=()))
        del fields["root"], fields["opened"]
        return json.loads(json.dumps(fields))

    @classmethod
    def from_record(cls, record: dict[str, Any], root: Path) -> Self:
        try:
            corpus = typed(cls, record | {"root": Path(root), "opened": ()}, "corpus")
            for part in corpus.all_parts:
                if not part.folder.isalnum():
                    raise ValueError(f"{part.folder!r} is not the name of a cache folder")
                if part.holdout not in (None, "tail", "spread"):
                    raise ValueError(f"holdout cannot be {part.holdout!r}")
        except ValueError as error:
            raise ConfigError(f"The run's record of its token cache is damaged ({error}).") from error
        return corpus


def _broken(folder: Path, cause: Exception) -> BrokenCacheError:
    return BrokenCacheError(
        f"data.cache: {folder} is not a whole token cache ({cause})."
        " Train again to rebuild it, in a folder that every worker can read."
    )


def file_digest(*files: tuple[Path, int]) -> str:
    """Of their bytes, end to end, each from its given place on."""
    digest = hashlib.sha256()
    for file, start in files:
        with open(file, "rb") as stream:
            stream.seek(start)
            hashlib.file_digest(stream, lambda: digest)
    return digest.hexdigest()
