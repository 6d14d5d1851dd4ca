"""What each source is read from, and what is held out. Only a copy is read through, so a mistake shows at once."""

import contextlib
import dataclasses
import filecmp
import itertools
import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from raymoe.config import ConfigError
from raymoe.config.data import BIN_DTYPES, HUB, SETS, DataConfig, Source
from raymoe.config.keys import AUTO
from raymoe.data.bin_files import Index, header_of, index_of
from raymoe.data.cache import start_digest
from raymoe.data.conversations import FORMS, field_among
from raymoe.data.files import (
    BIN,
    COMPANION,
    CSV,
    README,
    RECORDS,
    TEXT,
    check_formats,
    data_files,
    find_files,
    format_of,
    is_markup,
    refuse_tables,
    some,
    walk_files,
)
from raymoe.data.hub import hub_splits
from raymoe.data.json_records import looks_like_jsonl
from raymoe.data.records import first_fields
from raymoe.data.splits import Splits, find_splits

VALIDATION = "data.validation"


@dataclass(frozen=True)
class Listed:
    key: str  # names it in messages, and in a stored corpus
    source: Source
    files: list[Path]
    indexes: list[Index]  # one for each file, or none
    since: int  # the first version of the reader that took these files, and in this format
    validates: bool = False
    shared: bool = False  # a tenth of it is held out
    headers: tuple[int, ...] = ()  # the bytes before the ids, in each file of tokens

    @property
    def kind(self) -> str:
        return format_of(self.files[0])

    @property
    def bin_dtype(self) -> str | None:
        return self.indexes[0].dtype if self.indexes else self.source.bin_dtype


def list_sources(config: DataConfig, cache: Path, training: bool) -> tuple[list[Listed], list[str]]:
    """Those to validate on first, and the notices. Unless it is for `training`, one path may be both."""
    lister = _Lister(config, cache)
    sources = config.named_sources()
    named = lister.validation(VALIDATION, sources.pop(VALIDATION)) if VALIDATION in sources else None
    sets = [lister.validation(key, sources.pop(key)) for key in list(sources) if key.startswith(SETS)]
    trained, found = [], []
    for key, source in sources.items():
        if named and source.path == named.source.path and not training:
            trained.append(dataclasses.replace(named, key=key, validates=False))
            continue
        listed, held_out = lister.training(key, source, named, sets)
        trained.append(listed)
        found += [held_out] if held_out else []
    if not (named or config.validation_dataset) and len(trained) > 1:
        _refuse_overlaps(trained, found)
    held = [*sets, *([named] if named else found)]
    every = [*held, *(lister.without_copies(listed, held) if training else listed for listed in trained)]
    _refuse_idle_fields(every)
    if config.tokenizer is None:
        _refuse_text_beside_ids(every, bool(config.named_datasets()))
    return every, lister.notices


def names_conversations(config: DataConfig) -> bool:
    """Whether a source that trains has them. Whatever is wrong is reported on reading."""
    if config.path or config.sources:
        with contextlib.suppress(ConfigError):
            every, _ = list_sources(config, Path(config.cache or "tokens"), training=False)
            return any(listed.source.messages_field for listed in every if not listed.validates)
    return False


def indexed_dtype(path: str) -> str | None:
    """The type that an index or a header gives the first shard at `path`. Whatever is wrong is reported on reading."""
    with contextlib.suppress(ConfigError):
        for file in walk_files(path, Path("tokens")):
            if format_of(file) == BIN or file.suffix.lower() == ".idx":
                index = index_of("data.path", file) or header_of("data.path", file)
                return index.dtype if index and index.dtype in BIN_DTYPES else None
            if not COMPANION.fullmatch(file.name):
                break
    return None


class _Lister:
    def __init__(self, config: DataConfig, cache: Path) -> None:
        self._cache, self._chose_text = cache, config.documents != AUTO
        self._splits = find_splits if config.splits else lambda files: Splits(files, [], [], [])
        self._has_splits, self._validates_on_files = config.splits, not config.validation_dataset
        self.notices: list[str] = []

    def validation(self, key: str, source: Source) -> Listed:
        found, files, splits = self._split_files(key, source)
        chosen = splits.held_out if (splits.train or splits.doubtful) and splits.held_out else files
        if chosen != files:
            self.notices.append(f"{key}: reads only the held-out split, {some(chosen)}.")
        return self._listed(key, source, chosen, found, chosen != files, validates=True)

    def training(
        self, key: str, source: Source, named: Listed | None, sets: list[Listed]
    ) -> tuple[Listed, Listed | None]:
        """The training split, and the source's own held-out split unless one is `named`."""
        found, files, splits = self._split_files(key, source)
        if splits.doubtful:
            raise ConfigError(
                f"{key}: {some(splits.doubtful)} is in no split, and may hold the text of {some(splits.held_out)}."
                " Choose the files with a glob, or with data.sources and data.validation. If the names mean no splits,"
                " set data.splits=false."
            )
        chosen = splits.train
        if not chosen:
            raise ConfigError(
                f"{key}={source.path} has only held-out splits: {some(files)}. To train on one, name it alone."
            )
        for other in [*sets, *([named] if named else [])]:
            taken = {os.path.realpath(file) for file in other.files}
            free = {file for file in files if os.path.realpath(file) not in taken}
            if not free.intersection(chosen):
                raise ConfigError(
                    f"{key}={source.path} has no file that is not in {other.key}, so validation would measure what was"
                    f" trained on. Separate the two, or leave {other.key} out to hold out a tenth."
                )
            if len(free) < len(files):
                self.notices.append(f"{key}: training leaves out the files of {other.key}.")
            files, chosen = [file for file in files if file in free], [file for file in chosen if file in free]
        holds_out = self._validates_on_files and not named
        held_out = splits.held_out if holds_out else []
        if held_out:
            self.notices.append(f"{key}: trains on {some(chosen)}, and validates on {some(held_out)}.")
        if unread := sorted(set(files) - {*chosen, *held_out}):
            self.notices.append(f"{key}: not read, as it is not in the training split: {some(unread)}.")
        listed = self._listed(key, source, chosen, found, chosen != files, shared=holds_out and not held_out)
        if not held_out:
            return listed, None
        return listed, self._listed(f"the held-out split of {key}", source, held_out, found, True, validates=True)

    def without_copies(self, listed: Listed, held_out: list[Listed]) -> Listed:
        """Less the files that are held out under another name."""
        held = defaultdict(list)
        for file in (file for each in held_out for file in each.files):
            held[os.path.getsize(file)].append(file)
        held.pop(0, None)
        alike = [file for file in listed.files if os.path.getsize(file) in held]
        starts = defaultdict(list)  # shards often have one size
        for file in (file for size in set(map(os.path.getsize, alike)) for file in held[size]):
            starts[start_digest(file, listed.key)].append(file)
        copies = {
            file
            for file in alike
            if any(filecmp.cmp(file, other, shallow=False) for other in starts[start_digest(file, listed.key)])
        }
        if not copies:
            return listed
        if not (files := [file for file in listed.files if file not in copies]):
            raise ConfigError(
                f"{listed.key} has only copies of held-out files, so validation would measure what was trained on."
                " Validate on other text."
            )
        self.notices.append(f"{listed.key}: not read, as it is a copy of a held-out file: {some(sorted(copies))}.")
        return self._listed(listed.key, listed.source, files, files, True, shared=listed.shared)

    def _split_files(self, key: str, source: Source) -> tuple[list[Path], list[Path], Splits]:
        if source.path and source.path.startswith(HUB):
            splits = hub_splits(key, source.path)
            splits = splits if self._has_splits else Splits(splits.train, [], [], [])
            return [], [*splits.train, *splits.held_out], splits
        found, files = self._files(key, source)
        return found, files, self._splits(files) if source.path else Splits(files, [], [], [])

    def _files(self, key: str, source: Source) -> tuple[list[Path], list[Path]]:
        """All that the path names, and the data among it."""
        found = find_files(source.path, self._cache, key)
        if source.path and not os.path.isfile(os.path.expanduser(source.path)):
            refuse_tables(key, found)
        if all(file.suffix.lower() == ".idx" and file.with_suffix(".bin").is_file() for file in found):
            found = [file.with_suffix(".bin") for file in found]
        files = data_files(found)
        if source.path and (ids := [file for file in files if format_of(file) == BIN]) and self._splits(ids).held_out:
            files = [file for file in files if format_of(file) != TEXT]  # nanoGPT leaves the text that it split
        shards = {file.with_suffix("") for file in files if format_of(file) == BIN}
        left_out = set(found) - set(files)
        if other := [file for file in left_out if file.suffix.lower() != ".idx" or file.with_suffix("") not in shards]:
            self.notices.append(f"{key}: not read, as it is not data: {some(sorted(other))}.")
        return found, files

    def _listed(
        self, key: str, source: Source, files: list[Path], found: list[Path], is_split: bool, **role: bool
    ) -> Listed:
        check_formats(key, source, files)
        kind = format_of(files[0])
        if kind == TEXT and not self._chose_text:
            _refuse_other_than_prose(key, files)
        if kind in RECORDS and source.fields == ("text",) and not source.messages_field:
            source = self._with_conversations(key, source, files)
        source, headers = _with_headers(key, source, files) if kind == BIN else (source, ())
        indexes = _indexes(key, source, files) if kind == BIN and not any(headers) else []
        since = 2 if is_split or indexes or any(format_of(file) == CSV for file in found) else 1
        return Listed(key, source, files, indexes, since, headers=headers, **role)

    def _with_conversations(self, key: str, source: Source, files: list[Path]) -> Source:
        present = first_fields(key, files, ("text", *FORMS, "output", "response"))
        field = field_among(present)
        if field and "text" in present:
            self.notices.append(
                f"{key}: learns all of each record's text. To learn only the answers, through the chat template, set"
                f" data.messages_field={field}."
            )
        return source if "text" in present else dataclasses.replace(source, messages_field=field)


def _with_headers(key: str, source: Source, files: list[Path]) -> tuple[Source, tuple[int, ...]]:
    """The source with the type that its files' headers give, and their sizes."""
    headers = [header_of(key, file) for file in files]
    dtype = source.bin_dtype or (headers[0].dtype if headers[0] and all(headers) else None)
    for file, header in zip(files, headers, strict=True):
        if header and dtype not in (None, header.dtype):
            raise ConfigError(
                f"{key}: the header of {file} says that its ids are {header.dtype}, not {dtype}. Leave data.bin_dtype"
                " out, and list each type's files in data.sources."
            )
    if dtype is None and any(headers):
        raise ConfigError(
            f"{key}: {files[headers.index(None)]} has no header, unlike others. List each in data.sources."
        )
    return dataclasses.replace(source, bin_dtype=dtype), tuple(header.size if header else 0 for header in headers)


def _indexes(key: str, source: Source, files: list[Path]) -> list[Index]:
    found = {file: index_of(key, file) for file in files}
    indexes, flat = [index for index in found.values() if index], [file for file in files if not found[file]]
    if indexes and flat:
        raise ConfigError(
            f"{key}: {flat[0]} has no index, unlike {indexes[0].file}. Fetch it, or list each in data.sources."
        )
    if flat and source.bin_dtype is None:
        raise ConfigError(
            f"{key}: {flat[0]} does not say what type its tokens have."
            f" Set data.bin_dtype to one of {', '.join(BIN_DTYPES)}."
        )
    if len({index.dtype for index in indexes}) > 1:
        types = " and ".join(sorted({index.dtype for index in indexes}))
        raise ConfigError(f"{key}={source.path} holds ids of {types}. List each type's files in data.sources.")
    if indexes and source.bin_dtype not in (None, indexes[0].dtype):
        raise ConfigError(
            f"{key}: data.bin_dtype={source.bin_dtype}, but {indexes[0].file} says that its ids are"
            f" {indexes[0].dtype}. Leave the key out."
        )
    return indexes


def _refuse_other_than_prose(key: str, files: list[Path]) -> None:
    """Files that read as text without an error, though their syntax is seldom what the user wants to learn."""
    as_written = "To learn it as it is written, set data.documents=file."
    others = [file for file in files if not is_markup(file)]
    if len(others) < len(files) and all(README.fullmatch(file.name) for file in others):
        example = next(filter(is_markup, files))
        raise ConfigError(f"{key}: {example} is markup, and raymoe does not extract its text. {as_written}")
    if looks_like_jsonl(key, files[0]):
        raise ConfigError(f"{key}: {files[0]} holds JSON records, but is not named .jsonl. Rename it. {as_written}")


def _refuse_overlaps(trained: list[Listed], held_out: list[Listed]) -> None:
    """One source must not train on what another holds out. Only the same files and fields give the same tenth."""
    readers: dict[tuple[object, ...], Listed] = {}
    for listed in (*trained, *held_out):
        fields = listed.source.fields if listed.kind in RECORDS else ("",)
        for file, field in itertools.product(listed.files, fields):
            other = readers.setdefault((os.path.realpath(file), field.casefold()), listed)
            if other is listed or (listed.validates == other.validates and not (listed.shared or other.shared)):
                continue
            same_fields = listed.kind not in RECORDS or fields == other.source.fields
            if listed.shared and other.shared and listed.files == other.files and same_fields:
                break
            raise ConfigError(
                f"{file} is in both {other.key} and {listed.key}, so one would train on what the other holds out."
                f" Separate the two, or set {VALIDATION}."
            )


def _refuse_idle_fields(every: list[Listed]) -> None:
    if not any(listed.kind in RECORDS for listed in every):
        for listed in every:
            if listed.source.field != "text":
                raise ConfigError(
                    f"{listed.key}: {listed.files[0]} has no fields, so it has no {listed.source.field}. Only files"
                    " named .jsonl, .parquet, .arrow, .csv or .tsv have them. Rename it, or leave the field out."
                )


def _refuse_text_beside_ids(every: list[Listed], has_datasets: bool) -> None:
    """Its bytes would pass for the ids of a tokenizer that nothing names."""
    text = [listed for listed in every if listed.kind != BIN]
    if text and (has_datasets or any(listed.bin_dtype for listed in every)):
        sign = "a dataset gives" if has_datasets else "bin_dtype says that the model reads"
        raise ConfigError(
            f"{text[0].key}: {text[0].files[0]} is text, but {sign} ids of some tokenizer."
            " Set data.tokenizer to the one that made them, or to bytes."
        )
