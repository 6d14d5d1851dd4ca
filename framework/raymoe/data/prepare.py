"""From the `data` keys to a corpus: finds each source's tokens in the cache, or builds them."""

import contextlib
import dataclasses
import functools
import itertools
import json
import math
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from raymoe.config import ConfigError
from raymoe.config.data import SETS, DataConfig
from raymoe.config.keys import AUTO
from raymoe.data.bin_files import scan_flat, scan_indexed
from raymoe.data.cache import Content, building, check_unaltered, digest_of, remember_unaltered, write_chunks
from raymoe.data.chat_template import ChatTemplate
from raymoe.data.corpus import (
    CONVERSATIONS,
    ENDS,
    LEARNED,
    READER,
    RESPONSES,
    SKIPPED,
    TOKENS,
    BrokenCacheError,
    Corpus,
    DatasetPart,
    Manifest,
    Part,
)
from raymoe.data.files import BIN, RECORDS, TEXT
from raymoe.data.holdout import Parent, fingerprints
from raymoe.data.records import BadRecords
from raymoe.data.sources import Listed, list_sources
from raymoe.data.tokenizer import Tokenizer, load_templates, load_tokenizer
from raymoe.data.tokenizing import Chunk, Job, Tokenize, special_at_the_start, tokenize_here
from raymoe.output import Progress, tell

_ONE_AT_A_TIME = threading.RLock()  # so that the trials of a sweep tokenise once
_BEARS_ON = {
    "data.documents": "plain text, and no source is that",
    "data.holdout": "a source that has no validation set, and each has one",
    "data.too_long": "conversations and pairs, and no source has them",
    "data.chat_date": "conversations whose template writes the date, and there are none",
}


class Stored(NamedTuple):
    """What a run that resumes, or a fork's parent, has read so far."""

    corpus: Corpus
    config: DataConfig


def prepare_corpus(
    config: DataConfig,
    cache: Path,
    check: Callable[[Corpus], None] = lambda corpus: None,
    *,
    vocab: int | None = None,
    tokenize: Tokenize | None = None,
    fetch: Callable[[str], None] = lambda folder: None,
    stored: Stored | None = None,
    parent: Stored | None = None,
    tokenizer: Tokenizer | None = None,
    inherited: Collection[str] = (),
    training: bool = False,
) -> Corpus:
    """Tokenises each source into a subfolder of `cache`, unless it is there. Ids must be below `vocab`.

    `check` may refuse the corpus by raising. Sources before the last are then kept, as they may have taken hours.
    `fetch` gets each subfolder's name before it is looked for, and may fill it from a cache elsewhere.
    With `stored`, the result has the same tokens and rows, or is refused. `tokenizer` stands in for the config's.
    A fork on any of its `parent`'s files takes the parent's `auto` keys, and holds out nothing that it trained on.
    A key that cannot take effect is refused, unless it is `inherited` from another run.
    Only for `training` is it a fault that `data.validation` is a source too.
    """
    cache = Path(cache).absolute()
    if stored:
        config, inherited = _with_stored_keys(config, stored.corpus), [*inherited, *_chosen(stored.corpus)]
    with _ONE_AT_A_TIME:
        try:
            every, notices = list_sources(config, cache, training)
        except ConfigError as error:
            cause = f"To train on other text, fork it with run.fork_from. Its sources cannot be read: {error}"
            if corpus := _as_stored(stored, config, cache, fetch, check, cause):
                return corpus
            raise
        reader = min([READER, *(part.manifest.reader for part in (stored.corpus.all_parts if stored else ()))])
        if misread := [listed.key for listed in every if listed.since > reader]:
            cause = (
                f"An earlier raymoe made them, which misread {misread[-1]}, or trained on its held-out files too."
                " To read it rightly, fork the run with run.fork_from."
            )
            if corpus := _as_stored(stored, config, cache, fetch, check, cause):
                return corpus
        if stored and not stored.corpus.has_chats and _has_chats(every):
            raise _other_text(stored.corpus)
        config = config.with_keys({"data.isolate_documents": True}) if _has_chats(every) else config
        tokenizer = tokenizer or tokenizer_for(config)
        builder = _Builder(config, cache, vocab, tokenize or tokenize_here, fetch, tokenizer)
        elder = Parent(*parent, cache) if parent and not stored else None
        if elder and (
            any(each.origin in elder.corpus.trained_on for each in _dataset_parts(config))
            or any(elder.sharing(each, builder.origin(each), fingerprints(each.key, each.files)) for each in every)
        ):
            taken = {name: value for name, value in _chosen(elder.corpus).items() if config.flat()[name] == AUTO}
            builder.config = config = config.with_keys(taken)
            inherited = [*inherited, *taken]
        template = builder.template if any(listed.source.messages_field for listed in every) else None
        keys = _resolved_keys(config, every, tokenizer, template, inherited)
        for notice in [*notices, *(template.notices() if template else ())]:
            tell(notice)
        datasets, held = _dataset_parts(config), sum(listed.validates for listed in every)
        mixed = [listed.source for listed in every[held:]]
        mixed += [config.named_datasets()[each.key] for each in datasets if not each.validates]
        weights = _whole_numbers(source.weight for source in mixed)
        if elder:
            elder.check_datasets(datasets)
        own = {part.key: part for part in stored.corpus.all_parts} if stored else {}
        parts: list[Part] = []

        def corpus_of(parts: list[Part]) -> Corpus:
            shown = stored.corpus.resolved_keys() if stored else keys
            named: dict[str, Any] = {name.removeprefix("data."): value for name, value in shown.items()}
            named["chat_date"] = template.date if template and template.date else named["chat_date"]
            trained, validation = tuple(parts[held:]), tuple(part for part in parts[:held] if not part.set_name)
            named["sets"] = tuple(part for part in parts if part.set_name)
            return Corpus(cache, trained, weights, validation, config.isolate_documents, datasets=datasets, **named)

        def accept(parts: list[Part]) -> None:
            if len(parts) == len(every):
                corpus = corpus_of(parts)
                if stored and corpus.digest != stored.corpus.digest:
                    raise _other_text(corpus)
                if training:
                    _refuse_copies(corpus, corpus.sets if stored else (*corpus.validation, *corpus.sets))
                check(corpus)

        accept(parts)  # where there are only datasets, that is all
        for listed in every:
            parts.append(builder.part(listed, own.get(listed.key), lambda part: accept([*parts, part])))
        if elder:
            parts = [elder.continued(*each, config.holdout != AUTO) for each in zip(parts, every, strict=True)]
            check(corpus_of(parts))
    return corpus_of(parts)


def tokenizer_for(config: DataConfig) -> Tokenizer:
    tokenizer = load_tokenizer(config.tokenizer, config.special_tokens, config.new_tokens)
    return tokenizer.with_templates(load_templates(config.chat_template)) if config.chat_template else tokenizer


def _has_chats(every: list[Listed]) -> bool:
    return any(listed.source.messages_field for listed in every if not listed.key.startswith(SETS))


def _chosen(corpus: Corpus) -> dict[str, str]:
    return {name: value for name, value in corpus.resolved_keys().items() if value != AUTO}


def _with_stored_keys(config: DataConfig, corpus: Corpus) -> DataConfig:
    for name, value in _chosen(corpus).items():
        if (given := config.flat()[name]) not in (AUTO, value):
            raise ConfigError(
                f"{name}={given}, but the run was trained with {value}. Use another run.dir, with run.fork_from to keep"
                " the weights."
            )
    return config.with_keys(_chosen(corpus))


def _as_stored(
    stored: Stored | None,
    config: DataConfig,
    cache: Path,
    fetch: Callable[[str], None],
    check: Callable[[Corpus], None],
    cause: str,
) -> Corpus | None:
    """The run's own tokens, where the files cannot vouch for them, if the keys are the same and the tokens whole."""

    def reading(data: DataConfig) -> tuple[object, ...]:
        sources = data.named_sources(), data.named_datasets()
        return sources, data.splits, data.tokenizer, data.special_tokens, data.isolate_documents, data.chat_template

    if stored is None or reading(stored.config) != reading(config):
        return None
    corpus = stored.corpus.at(cache)
    for part in corpus.all_parts:
        fetch(part.folder)
        try:
            check_unaltered(part, cache, shards=True)
        except ConfigError:
            return None
    check(corpus)
    tell(f"The run goes on with the tokens that it stored. {cause}")
    return corpus


def _other_text(corpus: Corpus) -> ConfigError:
    other = "other text, or a dataset with other arguments," if corpus.datasets else "other text"
    return ConfigError(
        f"The run in run.dir was trained on {other} than the data keys now give. Use another run.dir, with"
        " run.fork_from to keep the weights."
    )


def _refuse_copies(corpus: Corpus, held_out: Iterable[Part]) -> None:
    for held in held_out:
        for part in corpus.parts:
            if part.manifest.tokens_digest == held.manifest.tokens_digest:
                raise ConfigError(
                    f"{part.key} has the same tokens as {held.key}, so validation would measure what was trained on."
                    " Validate on other text."
                )


def _documents(config: DataConfig, listed: Listed, tokenizer: Tokenizer) -> str | None:
    if listed.kind != TEXT:
        return None
    usual = "paragraph" if config.needs_documents and tokenizer.eos is None else "file"
    return usual if config.documents == AUTO else config.documents


def _holdout(config: DataConfig, listed: Listed) -> str | None:
    if not listed.shared:
        return None
    usual = "spread" if listed.kind in RECORDS or listed.indexes or len(listed.files) > 1 else "tail"
    return usual if config.holdout == AUTO else config.holdout


def _dataset_parts(config: DataConfig) -> tuple[DatasetPart, ...]:
    usual = "spread" if config.holdout == AUTO else config.holdout
    holdout = None if config.validation or config.validation_dataset else usual
    return tuple(
        DatasetPart(key, digest_of(json.dumps(each.dataset, sort_keys=True)), key == "data.validation_dataset", holdout)
        for key, each in config.named_datasets().items()
    )


def _resolved_keys(
    config: DataConfig,
    every: list[Listed],
    tokenizer: Tokenizer,
    template: ChatTemplate | None,
    inherited: Collection[str],
) -> dict[str, str]:
    too_long = "cut" if config.too_long == AUTO else config.too_long
    if template and too_long == "split" and "data.too_long" not in inherited:
        raise ConfigError("data.too_long=split is for pairs, and a conversation is never split. Use cut or drop.")
    found: dict[str, set[str | None]] = {
        "data.documents": {_documents(config, listed, tokenizer) for listed in every},
        "data.holdout": {_holdout(config, listed) for listed in every}
        | {each.holdout for each in _dataset_parts(config)},
        "data.too_long": {too_long for listed in every if listed.source.prompt_field or listed.source.messages_field},
        "data.chat_date": {template.date if template else None},
    }
    keys = {}
    for name, each in found.items():
        values = [value for value in each if value]
        if not values and (given := config.flat()[name]) != AUTO and name not in inherited:
            raise ConfigError(f"{name}={given} has no effect: it is for {_BEARS_ON[name]}. Set it to auto.")
        keys[name] = values[0] if len(values) == 1 else AUTO
    return keys


def _whole_numbers(weights: Iterable[float]) -> tuple[int, ...]:
    """The mix is exact, and the same for 0.3 to 0.7 as for 3 to 7."""
    exact = [Fraction(str(weight)) for weight in weights]
    shares = [weight / sum(exact) for weight in exact]
    scale = math.lcm(*(share.denominator for share in shares))
    return tuple(int(share * scale) for share in shares)


@dataclasses.dataclass
class _Builder:
    config: DataConfig
    cache: Path
    vocab: int | None
    tokenize: Tokenize
    fetch: Callable[[str], None]
    tokenizer: Tokenizer
    _read: dict[str, list[Content]] = dataclasses.field(default_factory=dict)
    _templates: dict[str, ChatTemplate] = dataclasses.field(default_factory=dict)
    _reported: set[Path] = dataclasses.field(default_factory=set)  # folders, which several sources may share

    @property
    def template(self) -> ChatTemplate:
        if (date := self.config.chat_date) not in self._templates:
            self._templates[date] = ChatTemplate(self.tokenizer, date)
        return self._templates[date]

    @functools.cached_property
    def _bad(self) -> BadRecords:
        return BadRecords(self.config.max_bad_records)

    def contents(self, listed: Listed) -> list[Content]:
        """Of its files, and of any indexes. Each is hashed once."""
        if listed.key not in self._read:
            groups = listed.files, [each.file for each in listed.indexes]
            self._read[listed.key] = [Content(listed.key, files, self.cache) for files in groups if files]
        return self._read[listed.key]

    def origin(self, listed: Listed) -> str:
        fields = () if listed.kind == TEXT else listed.source.fields
        reading: list[object] = [fields, self.tokenizer.digest, self.tokenizer.matches_specials]
        reading += self.tokenizer.new_tokens
        if listed.source.messages_field:
            reading = [fields, self.tokenizer.digest, self.template.digest]
        if listed.kind == BIN:
            reading = [listed.bin_dtype, self._eos(listed)]
        return digest_of([*(each.digest for each in self.contents(listed)), *reading])[:32]

    def part(self, listed: Listed, own: Part | None, accept: Callable[[Part], None]) -> Part:
        """`own` is the part that a run has stored for this source."""
        key, kind, tokenizer = listed.key, listed.kind, self.tokenizer
        eos, origin, contents = self._eos(listed), self.origin(listed), self.contents(listed)
        content, documents = contents[0], _documents(self.config, listed, tokenizer)
        fields, template = listed.source.fields, self.template if listed.source.messages_field else None
        job = Job(content.extents, () if kind == TEXT else fields, tokenizer, documents, self._bad.limit, template)
        dtype = np.dtype(listed.bin_dtype).newbyteorder("<") if kind == BIN else job.dtype
        ids = [dataclasses.replace(each, start=at) for each, at in zip(content.extents, listed.headers, strict=False)]
        shards = tuple((str(s.file), (s.stop - s.start) // dtype.itemsize, s.start) for s in ids if s.stop > s.start)
        holdout = (
            own.holdout if own and listed.shared and self.config.holdout == AUTO else _holdout(self.config, listed)
        )
        kept = own.kept if own and holdout else ()
        if own and own.origin != origin:
            own = None
        prints = (own and own.fingerprints) or fingerprints(key, listed.files)
        # The same files and keys: the run keeps the tokens that it has, whichever reader made them.
        folder = self.cache / (own.folder if own else digest_of([origin, READER, documents])[:32])

        def part_of(manifest: Manifest) -> Part:
            if own and dataclasses.replace(manifest, reader=own.manifest.reader) != own.manifest:
                raise BrokenCacheError(
                    f"{key}: the run's tokens in {folder} are lost, and this raymoe makes others of the same files."
                    " Put them back, or use another run.dir, with run.fork_from to keep the weights."
                )
            return Part(
                key, folder.name, origin, manifest, shards, bool(listed.indexes), kind == TEXT, holdout, kept, prints
            )

        more = [RESPONSES, LEARNED, CONVERSATIONS] if template else [RESPONSES] * bool(listed.source.prompt_field)
        names = [ENDS] if kind == BIN else [TOKENS, ENDS, *more]
        self.fetch(folder.name)
        part = None
        with contextlib.suppress(BrokenCacheError):
            found = part_of(Manifest.read(folder))
            check_unaltered(found, self.cache)
            part = found if found.files().keys() >= set(names) else None
        if part:
            self._report_again(part, folder)
            self._check_ids(part, listed)
            accept(part)
        else:
            if listed.indexes:
                chunks = scan_indexed(content.extents, dtype, listed.indexes)
            else:
                chunks = scan_flat(ids, dtype, eos) if kind == BIN else self._reporting(self.tokenize(job), folder)
            with building(folder) as staging:
                with Progress(f"{'Checking' if kind == BIN else 'Tokenising'} {key}", content.size) as progress:
                    part = part_of(write_chunks(chunks, staging, dtype, names, progress))
                for each in contents:
                    each.confirm()
                self._check_ids(part, listed)
                accept(dataclasses.replace(part, folder=str(staging)))
            remember_unaltered(part, self.cache)
        if kind != BIN and (special := special_at_the_start(job)):
            tell(f"{key}: {special!r} is read as plain text. For a chat template, set data.special_tokens=true.")
        for each in contents:
            each.remember()
        return part

    def _reporting(self, chunks: Iterable[Chunk], folder: Path) -> Iterator[Chunk]:
        self._reported.add(folder)
        for chunk in chunks:
            self._report(chunk.skipped)
            yield chunk

    def _report_again(self, part: Part, folder: Path) -> None:
        """The limit holds for tokens from the cache too. A copy of the cache has the count, and not the reports."""
        if part.manifest.skipped and folder not in self._reported:
            self._reported.add(folder)
            file, unknown = folder / SKIPPED, itertools.repeat(f"{part.key}: a record was bad when it was tokenised.")
            reports = file.read_text("utf-8", "replace").splitlines() if file.is_file() else []
            self._report(itertools.islice(itertools.chain(reports, unknown), part.manifest.skipped))

    def _report(self, reports: Iterable[str]) -> None:
        for report in reports:
            self._bad.add(report)
            tell(f"Skipped {self._bad.take()[0]}")

    def _eos(self, listed: Listed) -> int | None:
        """The id at which flat ids are cut into documents, where the rows need them."""
        if listed.kind != BIN or listed.indexes or not self.config.needs_documents:
            return None
        if self.tokenizer.eos is None:
            raise ConfigError(
                f"{listed.key}: data.packing=false and data.isolate_documents=true must know where documents end, which"
                f" in {listed.files[0]} only an EOS token can say. Set data.tokenizer to the one that made the file."
            )
        return self.tokenizer.eos

    def _check_ids(self, part: Part, listed: Listed) -> None:
        source, largest = listed.source, part.manifest.largest_id
        named = f"{part.key}={source.path}"
        if not part.manifest.tokens:
            what = "bad records" if part.manifest.skipped else "blank lines or records"
            raise ConfigError(f"{named} is empty: it has nothing but {what}. Point it at some text.")
        if self.vocab is not None and largest >= self.vocab:
            other_way = (
                f", or check data.bin_dtype={source.bin_dtype}" if part.is_flat and not any(listed.headers) else ""
            )
            raise ConfigError(
                f"{named} has the token id {largest}, but model.vocab={self.vocab}."
                f" Set model.vocab to at least {largest + 1}{other_way}."
            )
