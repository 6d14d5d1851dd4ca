"""The keys that describe the data."""

import dataclasses
import datetime
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from raymoe.config.errors import ConfigError
from raymoe.config.keys import AUTO, Role, Section, auto_key, key, target_key
from raymoe.config.saving import check_location
from raymoe.config.targets import Target

BIN_DTYPES = ("uint8", "uint16", "uint32", "uint64", "int16", "int32", "int64")
MOST_SOURCES = 1000
HUB, SETS = "hf:", "data.validation_sets."  # how a Hugging Face dataset's path starts, and a validation set's key
TEMPLATE_FILES = (".jinja", ".jinja2", ".j2")
_FIELDS = ("field", "prompt_field", "response_field", "messages_field")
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
    messages_field: str | None = key(None, "As `data.messages_field`.")
    bin_dtype: str | None = key(None, "As `data.bin_dtype`.", choices=BIN_DTYPES)
    dataset: dict[str, Any] | None = target_key("As `data.dataset`.")

    @property
    def fields(self) -> tuple[str, ...]:
        """What is read from each record: its text, its prompt and its response, or its conversation."""
        if self.messages_field:
            return (self.messages_field,)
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
        if self.messages_field and (self.prompt_field or self.field != "text"):
            other = "prompt_field" if self.prompt_field else "field"
            raise ConfigError(f"messages_field and {other} both say what to read. Leave one out.")


@dataclass
class DataConfig(Section):
    prefix: ClassVar[str] = "data."
    role: ClassVar[Role] = Role.DATA

    path: str | None = key(
        None,
        "A file, folder or glob of text, JSON, Parquet, Arrow, CSV or tokens, or a Hugging Face dataset as"
        " `hf:OWNER/NAME@REVISION`. `null` is Python's standard library.",
    )
    dataset: dict[str, Any] | None = target_key(
        "Your own rows, in place of `path`: `_target_` names a class or function that gives a map-style torch"
        " `Dataset`, and further keys are its arguments."
    )
    sources: list[Any] | None = key(
        None,
        "Several sources, in place of `path`, as in `[{path: a.jsonl, weight: 3}, {path: b.txt}]`. An entry may also"
        " set its own fields and `bin_dtype`, or have a `dataset` in place of a path.",
    )
    validation: str | None = key(
        None, "A file, folder or glob to validate on. `null` is a source's own held-out split, or else a tenth of it."
    )
    validation_dataset: dict[str, Any] | None = target_key("As `dataset`, to validate on, in place of `validation`.")
    validation_sets: dict[str, Any] | None = key(
        None,
        "More to validate on, by name, as in `{code: a.jsonl, math: {path: b.csv, field: body}}`. Each is logged as"
        " `val_loss/NAME`.",
        role=Role.MEASURE,
    )
    splits: bool = key(True, "Holds out files that are named as a validation or test split. `false` ignores names.")
    field: str = key("text", "The field or column that holds the text. `a.b` and `a.0` reach into nested ones.")
    prompt_field: str | None = key(None, "With `response_field`, reads pairs. The prompt is seen but not learned.")
    response_field: str | None = key(None, "The field of a pair that is learned.")
    messages_field: str | None = key(
        None,
        "The field that holds a conversation. `null` finds `messages`, `conversations` or Alpaca's `instruction` in"
        " records that have no `text`.",
    )
    chat_template: str | None = key(
        None,
        "A `.jinja` file, a template's own text, or the folder or id of a tokenizer whose template to take. `null` is"
        " that of `tokenizer`.",
    )
    chat_date: str = auto_key(
        AUTO, "What a chat template takes for today, as YYYY-MM-DD. `auto` is the day on which the run starts."
    )
    max_bad_records: int = key(
        0,
        "How many bad records are skipped, over all sources. Each is reported.",
        at_least=0,
        at_most=10**6,
        role=Role.NEUTRAL,
    )
    bin_dtype: str | None = key(
        None, "The integer type of ids that have no header and no index, little-endian.", choices=BIN_DTYPES
    )
    packing: bool = key(
        True, "`true` packs documents end to end. `false` gives one padded document per row.", role=Role.FIXED
    )
    isolate_documents: bool = key(
        False,
        "Keeps attention, and the scored targets, within each packed document. Conversations turn it on.",
        role=Role.FIXED,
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
        "For a conversation or pair that is longer than a row. `cut`, as `auto`, keeps a conversation's start, or the"
        " prompt's end and the response's start. With `split`, a pair goes on in rows that do not see the prompt.",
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
        for name, entry in (self.validation_sets or {}).items():
            found[f"{SETS}{name}"] = self._validation_set(str(name), entry)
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
            if (source := self._entry(name, entry)).weight:
                found[f"{name}.dataset" if source.dataset else name] = source
        return found

    def _validation_set(self, name: str, entry: Any) -> Source:
        if not re.fullmatch(r"[\w-]{1,64}", name):
            raise ConfigError(f"data.validation_sets has the name {name!r}. Use up to 64 letters, digits, _ and -.")
        entry = entry if isinstance(entry, dict) else {"path": entry}
        if entry.get("path") is None or "weight" in entry:
            raise ConfigError(f"{SETS}{name} must be a path, or a mapping of a path and its fields.")
        return self._entry(SETS + name, entry)

    def _entry(self, name: str, entry: dict[Any, Any]) -> Source:
        inherited = () if entry.get("dataset") else ("bin_dtype",) if entry.keys() & set(_FIELDS) else _READING
        given = {str(inner): value for inner, value in entry.items()}
        try:
            return Source.from_flat({inner: getattr(self, inner) for inner in inherited} | given)
        except ConfigError as error:
            raise ConfigError(f"{name}: {error}") from None

    def absolute(self) -> Self:
        """The same sources and tokenizer, named so that they are found from any working folder."""
        is_folder = self.tokenizer not in (None, "bytes") and os.path.isdir(os.path.expanduser(self.tokenizer or ""))
        template, sets = self.chat_template or "", self.validation_sets
        is_path = template.lower().endswith(TEMPLATE_FILES) or os.path.exists(os.path.expanduser(template))
        return dataclasses.replace(
            self,
            chat_template=_absolute(template) if is_path else self.chat_template,
            validation_sets=sets and {name: _with_absolute_path(each) for name, each in sets.items()},
            path=_absolute(self.path),
            validation=_absolute(self.validation),
            sources=self.sources and list(map(_with_absolute_path, self.sources)),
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
        if self.chat_date != AUTO:
            try:
                datetime.datetime.strptime(self.chat_date, "%Y-%m-%d")
            except ValueError:
                raise ConfigError(f"data.chat_date={self.chat_date} must be a date, as in 2025-01-31.") from None
        sources = self._all_sources()
        if all(name in _VALIDATING or name.startswith(SETS) for name in sources):
            raise ConfigError("data.sources has no entry with a weight above 0. Add one, or use data.path.")
        for name, source in sources.items():
            if "://" in (source.path or ""):  # not shown, as a URL may hold a password
                raise ConfigError(
                    f"{name} is a URL, but must be a path on a file system. Download or mount the data, or name a"
                    f" Hugging Face dataset as {HUB}OWNER/NAME@REVISION."
                )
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


def _with_absolute_path(entry: Any) -> Any:
    if isinstance(entry, str):
        return _absolute(entry)
    return entry | {"path": _absolute(entry["path"])} if "path" in entry else entry


def _absolute(path: str | None) -> str | None:
    if path and path.startswith(HUB):  # a folder in place of an id starts with one of these signs
        return HUB + (_absolute(name) or "") if (name := path.removeprefix(HUB)).startswith((".", "~")) else path
    return path and os.path.abspath(os.path.expanduser(path))
