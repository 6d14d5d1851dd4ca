"""The keys that describe the data."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from raymoe.config.errors import ConfigError
from raymoe.config.keys import AUTO, Role, Section, auto_key, key
from raymoe.config.saving import check_location

BIN_DTYPES = ("uint8", "uint16", "uint32", "int32", "int64")
MOST_SOURCES = 1000
_FIELDS = ("field", "prompt_field", "response_field")


@dataclass
class Source(Section):
    """One set of files, and how to read it: an entry of `data.sources`, `data.path` or `data.validation`."""

    path: str | None = key(None, "A file, a folder or a glob.")
    weight: float = key(1.0, "Its share of the training rows, against the sum of all weights.", at_least=0)
    field: str = key("text", "As `data.field`.")
    prompt_field: str | None = key(None, "As `data.prompt_field`.")
    response_field: str | None = key(None, "As `data.response_field`.")
    bin_dtype: str | None = key(None, "As `data.bin_dtype`.", choices=BIN_DTYPES)

    @property
    def fields(self) -> tuple[str, ...]:
        """What is read from each record: its text, or its prompt and its response."""
        return (self.prompt_field, self.response_field) if self.prompt_field and self.response_field else (self.field,)

    def check_together(self) -> None:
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
    sources: list[Any] | None = key(
        None,
        "Several sources, in place of `path`, as in `[{path: a.jsonl, weight: 3}, {path: b.txt}]`. An entry may also"
        " set `field`, `prompt_field`, `response_field` and `bin_dtype`.",
    )
    validation: str | None = key(
        None, "A file, folder or glob to validate on. `null` is a source's own held-out split, or else a tenth of it."
    )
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

    @property
    def needs_documents(self) -> bool:
        """Whether the rows depend on where documents end."""
        return self.isolate_documents or not self.packing

    @property
    def lacks_tokenizer(self) -> bool:
        """Whether it reads ids, and does not name the tokenizer that made them."""
        return self.tokenizer is None and is_pretokenised(self.flat())

    def named_sources(self) -> dict[str, Source]:
        """All that is read, by the key that names it in messages. Validation comes first."""
        shared = {name: getattr(self, name) for name in (*_FIELDS, "bin_dtype")}
        try:
            plain = Source(self.path, **shared)
        except ConfigError as error:
            raise ConfigError(f"data.{error}") from None
        found = {"data.validation": dataclasses.replace(plain, path=self.validation)} if self.validation else {}
        if self.sources is None:
            return found | {"data.path": plain}
        for index, entry in enumerate(self.sources):
            name = f"data.sources[{index}]"
            if not isinstance(entry, dict) or entry.get("path") is None:
                raise ConfigError(f"{name} must be a mapping with a path, as in {{path: a.jsonl, weight: 2}}.")
            inherited = {"bin_dtype": self.bin_dtype} if entry.keys() & set(_FIELDS) else shared
            try:
                source = Source.from_flat(inherited | {str(inner): value for inner, value in entry.items()})
            except ConfigError as error:
                raise ConfigError(f"{name}: {error}") from None
            if source.weight:
                found[name] = source
        return found

    def absolute(self) -> Self:
        """The same sources and tokenizer, named so that they are found from any working folder."""
        is_folder = self.tokenizer not in (None, "bytes") and os.path.isdir(os.path.expanduser(self.tokenizer or ""))
        return dataclasses.replace(
            self,
            path=_absolute(self.path),
            validation=_absolute(self.validation),
            sources=self.sources and [entry | {"path": _absolute(entry["path"])} for entry in self.sources],
            tokenizer=_absolute(self.tokenizer) if is_folder else self.tokenizer,
        )

    def check_together(self) -> None:
        check_location("data.cache", self.cache)
        if self.sources is not None and self.path is not None:
            raise ConfigError("data.path and data.sources are both set. Make the path an entry of data.sources.")
        if len(self.sources or ()) > MOST_SOURCES:
            raise ConfigError(f"data.sources has more than {MOST_SOURCES} entries. Join files by a folder or a glob.")
        sources = self.named_sources()
        if not sources.keys() - {"data.validation"}:
            raise ConfigError("data.sources has no entry with a weight above 0. Add one, or use data.path.")
        for name, source in sources.items():
            if "://" in (source.path or ""):  # not shown, as a URL may hold a password
                raise ConfigError(f"{name} is a URL, but must be a path on a file system. Download or mount the data.")


def is_pretokenised(values: Mapping[str, Any]) -> bool:
    """Whether the data holds ids, which may come from a tokenizer that the config does not name."""
    sources = values.get("data.sources")
    entries = [entry for entry in sources if isinstance(entry, dict)] if isinstance(sources, list) else []
    return bool(values.get("data.bin_dtype")) or any(entry.get("bin_dtype") for entry in entries)


def _absolute(path: str | None) -> str | None:
    return path and os.path.abspath(os.path.expanduser(path))
