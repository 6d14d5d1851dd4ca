"""The keys that describe the data."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from raymoe.config.errors import ConfigError
from raymoe.config.keys import AUTO, Role, Section, auto_key, key, target_key
from raymoe.config.saving import check_location
from raymoe.config.targets import Target

BIN_DTYPES = ("uint8", "uint16", "uint32", "int32", "int64")
MOST_SOURCES = 1000
_FIELDS = ("field", "prompt_field", "response_field")
_READING = (*_FIELDS, "bin_dtype")
_VALIDATING = ("data.validation", "data.validation_dataset")


@dataclass
class Source(Section):
    """A set of files and how to read it, or a dataset: an entry of `data.sources`, or what one key names."""

    path: str | None = key(None, "A file, a folder or a glob.")
    weight: float = key(1.0, "Its share of the training rows, against the sum of all weights.", at_least=0)
    field: str = key("text", "As `data.field`.")
    prompt_field: str | None = key(None, "As `data.prompt_field`.")
    response_field: str | None = key(None, "As `data.response_field`.")
    bin_dtype: str | None = key(None, "As `data.bin_dtype`.", choices=BIN_DTYPES)
    dataset: dict[str, Any] | None = target_key("As `data.dataset`.")

    @property
    def fields(self) -> tuple[str, ...]:
        """What is read from each record: its text, or its prompt and its response."""
        return (self.prompt_field, self.response_field) if self.prompt_field and self.response_field else (self.field,)

    def check_together(self) -> None:
        for name in ("path", *_READING) if self.dataset else ():
            if getattr(self, name) != getattr(Source, name):
                raise ConfigError(f"{name} is for files, and has no effect beside dataset. Leave it out.")
        if (self.prompt_field is None) != (self.response_field is None):
            raise ConfigError("prompt_field and response_field go together. Set both, or neither.")
        if self.prompt_field is not None and self.prompt_field == self.response_field:
            raise ConfigError(f"prompt_field and response_field are both {self.prompt_field}. Name two fields.")
        if self.prompt_field is not None and self.field != "text":
            raise ConfigError(f"field={self.field} is not read beside prompt_field and response_field. Leave it out.")


@dataclass
class DataConfig(Section):
    prefix: ClassVar[str] = "data."
    role: ClassVar[Role] = Role.DATA

    path: str | None = key(
        None,
        "A file, folder or glob of text, JSONL, Parquet, CSV or `.bin` tokens. `null` is Python's standard library.",
    )
    dataset: dict[str, Any] | None = target_key(
        "Your own rows, in place of `path`: `_target_` names a class or function that gives a map-style torch"
        " `Dataset`, and further keys are its arguments."
    )
    sources: list[Any] | None = key(
        None,
        "Several sources, in place of `path`, as in `[{path: a.jsonl, weight: 3}, {path: b.txt}]`. An entry may also"
        " set `field`, `prompt_field`, `response_field` and `bin_dtype`, or have a `dataset` in place of a path.",
    )
    validation: str | None = key(
        None, "A file, folder or glob to validate on. `null` is a source's own held-out split, or else a tenth of it."
    )
    validation_dataset: dict[str, Any] | None = target_key("As `dataset`, to validate on, in place of `validation`.")
    splits: bool = key(True, "Holds out files that are named as a validation or test split. `false` ignores names.")
    field: str = key("text", "The JSONL field, or the Parquet or CSV column, that holds the text.")
    prompt_field: str | None = key(None, "With `response_field`, reads pairs. The prompt is seen but not learned.")
    response_field: str | None = key(None, "The field of a pair that is learned.")
    bin_dtype: str | None = key(
        None, "The integer type of `.bin` files, little-endian. Megatron's `.idx` says it.", choices=BIN_DTYPES
    )
    packing: bool = key(
        True, "`true` packs documents end to end. `false` gives one padded document per row.", role=Role.FIXED
    )
    isolate_documents: bool = key(
        False, "Keeps attention, and the scored targets, within each packed document.", role=Role.FIXED
    )
    cache: str | None = key(
        None,
        "Folder or `s3://` URL for the token cache, which runs can share. `null` is `tokens/` in the run.",
        role=Role.NEUTRAL,
    )
    tokenizer: str | None = key(
        None,
        "A Hugging Face tokenizer, by folder or id, or `bytes`. `null` is that of `model.init_from`, or else `bytes`.",
    )
    special_tokens: bool = key(
        False, "Text that spells a special token, as a chat template does, becomes that token. `false` keeps it text."
    )
    new_tokens: list[Any] | None = key(
        None,
        "Special tokens to add to the tokenizer, as in `['<think>', '</think>']`. They match in any text, and"
        " `model.vocab` grows to hold them.",
        role=Role.WEIGHTS,
    )
    documents: str = auto_key(
        AUTO,
        "What a document is in plain text. `auto` is `file`, or `paragraph` where rows need documents and the tokenizer"
        " has no EOS.",
        choices=(AUTO, "file", "paragraph", "line"),
    )
    holdout: str = auto_key(
        AUTO,
        "Which tenth of a source is held out, where it has no validation set. `auto` is `spread`, or `tail` for one"
        " file of text or of flat ids.",
        choices=(AUTO, "tail", "spread"),
    )
    too_long: str = auto_key(
        AUTO,
        "For a pair that is longer than a row. `cut`, as `auto`, keeps the prompt's end and the response's start."
        " `split` goes on in further rows, which do not see the prompt.",
        choices=(AUTO, "cut", "drop", "split"),
    )

    def __post_init__(self) -> None:
        self.new_tokens = _listed(self.new_tokens)
        super().__post_init__()

    @property
    def needs_documents(self) -> bool:
        """Whether the rows depend on where documents end."""
        return self.isolate_documents or not self.packing

    @property
    def lacks_tokenizer(self) -> bool:
        """Whether it reads ids, and does not name the tokenizer that made them."""
        return self.tokenizer is None and is_pretokenised(self.flat())

    def named_sources(self) -> dict[str, Source]:
        """All the files that are read, by the key that names them in messages. Validation comes first."""
        return {name: source for name, source in self._all_sources().items() if not source.dataset}

    def named_datasets(self) -> dict[str, Source]:
        """Likewise, the user's own datasets."""
        return {name: source for name, source in self._all_sources().items() if source.dataset}

    def own_code(self) -> list[Target]:
        return [Target(name, source.dataset or {}) for name, source in self.named_datasets().items()]

    def _all_sources(self) -> dict[str, Source]:
        shared = {name: getattr(self, name) for name in _READING}
        try:
            plain = Source(self.path, **shared)
        except ConfigError as error:
            raise ConfigError(f"data.{error}") from None
        found = {"data.validation": dataclasses.replace(plain, path=self.validation)} if self.validation else {}
        if self.validation_dataset:
            found["data.validation_dataset"] = Source(dataset=self.validation_dataset)
        if self.sources is None:
            return found | ({"data.dataset": Source(dataset=self.dataset)} if self.dataset else {"data.path": plain})
        for index, entry in enumerate(self.sources):
            name = f"data.sources[{index}]"
            if not isinstance(entry, dict) or (entry.get("path") is None and entry.get("dataset") is None):
                raise ConfigError(
                    f"{name} must be a mapping with a path, as in {{path: a.jsonl, weight: 2}}, or with a dataset."
                )
            inherited = {"bin_dtype": self.bin_dtype} if entry.keys() & set(_FIELDS) else shared
            given = {str(inner): value for inner, value in entry.items()}
            try:
                source = Source.from_flat(given if entry.get("dataset") else inherited | given)
            except ConfigError as error:
                raise ConfigError(f"{name}: {error}") from None
            if source.weight:
                found[f"{name}.dataset" if source.dataset else name] = source
        return found

    def absolute(self) -> Self:
        """The same sources and tokenizer, named so that they are found from any working folder."""
        is_folder = self.tokenizer not in (None, "bytes") and os.path.isdir(os.path.expanduser(self.tokenizer or ""))
        return dataclasses.replace(
            self,
            path=_absolute(self.path),
            validation=_absolute(self.validation),
            sources=self.sources
            and [each | {"path": _absolute(each["path"])} if "path" in each else each for each in self.sources],
            tokenizer=_absolute(self.tokenizer) if is_folder else self.tokenizer,
        )

    def check_together(self) -> None:
        check_location("data.cache", self.cache)
        for token in self.new_tokens or ():
            if not (isinstance(token, str) and token.strip() and token.isprintable()):
                raise ConfigError(f"data.new_tokens has {token!r}, but must be a list of texts. Put each in quotes.")
        if self.new_tokens and self.lacks_tokenizer:
            raise ConfigError("data.new_tokens has no tokenizer to add to, as the data holds ids. Set data.tokenizer.")
        if len(given := [name for name in ("path", "dataset", "sources") if getattr(self, name) is not None]) > 1:
            raise ConfigError(
                f"data.{given[0]} and data.{given[1]} are both set. Make the {given[0]} an entry of data.sources."
            )
        if self.validation and self.validation_dataset:
            raise ConfigError("data.validation and data.validation_dataset are both set. Leave one of them out.")
        if len(self.sources or ()) > MOST_SOURCES:
            raise ConfigError(f"data.sources has more than {MOST_SOURCES} entries. Join files by a folder or a glob.")
        sources = self._all_sources()
        if not sources.keys() - _VALIDATING:
            raise ConfigError("data.sources has no entry with a weight above 0. Add one, or use data.path.")
        for name, source in sources.items():
            if "://" in (source.path or ""):  # not shown, as a URL may hold a password
                raise ConfigError(f"{name} is a URL, but must be a path on a file system. Download or mount the data.")
            if source.dataset and source.dataset == self.validation_dataset and name not in _VALIDATING:
                raise ConfigError(
                    f"data.validation_dataset is the same as {name}, so validation would measure what was trained on."
                    " Leave it out to hold out a tenth."
                )
        if not self.named_sources():
            for name in (*_READING, "splits", "packing", "isolate_documents"):
                if getattr(self, name) != getattr(DataConfig, name):
                    raise ConfigError(f"data.{name} is for files, and has no effect on a dataset's rows. Leave it out.")


def is_pretokenised(values: Mapping[str, Any]) -> bool:
    """Whether the data holds ids, which may come from a tokenizer that the config does not name."""
    sources = values.get("data.sources")
    entries = [entry for entry in sources if isinstance(entry, dict)] if isinstance(sources, list) else []
    named = any(values.get(f"data.{name}") for name in ("bin_dtype", "dataset", "validation_dataset"))
    return named or any(entry.get("bin_dtype") or entry.get("dataset") for entry in entries)


def _listed(value: Any) -> Any:
    """One entry needs no brackets."""
    return [value] if isinstance(value, str) else None if value == [] else value


def _absolute(path: str | None) -> str | None:
    return path and os.path.abspath(os.path.expanduser(path))
