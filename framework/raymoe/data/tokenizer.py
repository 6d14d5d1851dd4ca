"""Text to ids and back: bytes, which need no library, or any Hugging Face tokenizer."""

import abc
import functools
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from raymoe.config import ConfigError
from raymoe.config.data import TEMPLATE_FILES

DOCUMENT_END = "\n\n"  # closes a document where the tokenizer has no token for that
LARGEST_TEMPLATE = 1 << 20  # bytes
LAST_IDS = 64  # in which a text's own EOS is looked for
TOKENIZER, SETTINGS, TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
# With any other class, `transformers` may build its own pipeline in place of the one in tokenizer.json.
AS_SAVED = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
# UTF-8 never has this byte. An export spells it so, and names it as the EOS and the pad that other tools ask for.
SPARE_BYTE, SPARE_TOKEN = "\xff", "<|0xFF|>"
SPECIALS, MODEL, MORE_TEMPLATES = "special_tokens_map.json", "config.json", "additional_chat_templates"
NAMES = (TOKENIZER, SETTINGS, SPECIALS, MODEL, TEMPLATE, f"{MORE_TEMPLATES}/*.jinja")
OLDER = ("tokenizer.model", "vocab.json", "merges.txt")
ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")
FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# Settings that name code or other files, or by which `transformers` would change the pipeline that we trained with.
NOT_PASSED_ON = re.compile(
    r"tokenizer_class|auto_map|backend|is_local|local_files_only|name_or_path|.*_files?"
    r"|added_tokens_decoder|add_(bos|eos)_token|add_prefix_space|legacy|from_slow|use_fast"
)


class Encoded(NamedTuple):
    ids: list[int]
    offsets: list[tuple[int, int]]  # each token's characters


class Tokenizer(abc.ABC):
    name = "bytes"
    vocab: int  # one more than the largest id
    eos: int | None
    opening: list[int]  # the ids before each document, such as BOS
    closing: list[int]  # and those after it
    digest: str  # of all that decides what the ids mean
    matches_specials = False  # otherwise, text that spells a special token stays text
    added: tuple[str, ...] = ()  # the spellings of the tokens that are matched whole
    longest_added = 0  # in characters
    new_tokens: tuple[str, ...] = ()  # the user's own, which match whatever `matches_specials` says

    def encode(self, text: str) -> list[int]:
        """The ids of a document that starts with `text`, as in training: with any BOS, and no EOS."""
        ids = self.encode_bare([text])[0]
        return [*self.opening_for(ids), *ids]

    def opening_for(self, ids: Sequence[int]) -> list[int]:
        """A template may have spelled it already."""
        return [] if self.matches_specials and ids[: len(self.opening)] == self.opening else self.opening

    def closing_for(self, ids: Sequence[int]) -> list[int]:
        """A template may have spelled it already, and have put a newline after it."""
        if self.matches_specials and self.eos is not None and self.eos in (last := list(ids[-LAST_IDS:])):
            after = last[len(last) - last[::-1].index(self.eos) :]
            if not self.decode(after).strip():
                return []
        return self.closing

    def special_in(self, text: str) -> str | None:
        """A special token that `text` spells."""
        return None

    @property
    def templates(self) -> dict[str, str]:
        """Its chat templates, by name."""
        return {}

    def with_templates(self, templates: dict[str, str]) -> "HubTokenizer":
        """A copy with these chat templates alone."""
        files = {name: content for name, content in self.files().items() if name != TEMPLATE}
        settings = {name: value for name, value in json.loads(files[SETTINGS]).items() if name != "chat_template"}
        files[SETTINGS] = json.dumps(settings)
        for name, text in templates.items():
            files[TEMPLATE if name == "default" else f"{MORE_TEMPLATES}/{name}.jinja"] = text
        return HubTokenizer(self.name, files, self.matches_specials, self.new_tokens)

    @abc.abstractmethod
    def encode_bare(self, texts: list[str]) -> Sequence[Sequence[int]]:
        """With nothing added."""

    @abc.abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens are spelled out, and ids that the tokenizer does not have give no text."""

    @abc.abstractmethod
    def files(self) -> dict[str, str]:
        """What `save` writes, by name."""

    def exported_files(self, defaults: dict[str, Any]) -> dict[str, str]:
        """With what other tools need, in any version of `transformers`. `load_tokenizer` gives the same one back."""
        files = self.files()
        settings, pipeline = defaults | json.loads(files[SETTINGS]), json.loads(files[TOKENIZER])
        inputs = settings.get("model_input_names") or ["input_ids", "attention_mask"]
        settings["model_input_names"] = [name for name in inputs if name != "token_type_ids"]  # `generate` refuses them
        if isinstance(settings.get("extra_special_tokens"), list):  # before version 5, that could only be a mapping
            more = [*(settings.get("additional_special_tokens") or ()), *settings.pop("extra_special_tokens")]
            settings["additional_special_tokens"] = list(dict.fromkeys(more))
        if self.eos is None and (model := pipeline["model"])["vocab"] == _byte_vocab():
            model["vocab"] = {SPARE_TOKEN if each == SPARE_BYTE else each: id_ for each, id_ in model["vocab"].items()}
            files[TOKENIZER] = json.dumps(pipeline) + "\n"
            settings |= {"eos_token": SPARE_TOKEN, "pad_token": settings.get("pad_token") or SPARE_TOKEN}
        return files | {SETTINGS: json.dumps(settings, indent=2) + "\n"}

    def save(self, folder: Path | str) -> None:
        """Writes files that `load_tokenizer` and `transformers.AutoTokenizer` both load."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name, content in self.files().items():
            Path(folder, name).write_text(content, encoding="utf-8")


class ByteTokenizer(Tokenizer):
    def __init__(self, matches_specials: bool = False) -> None:
        self.matches_specials = matches_specials
        self.vocab, self.eos, self.digest = 256, None, "bytes"
        self.opening, self.closing = [], list(DOCUMENT_END.encode())

    def encode_bare(self, texts: list[str]) -> list[bytes]:
        return [text.encode() for text in texts]

    def decode(self, ids: Iterable[int]) -> str:
        return bytes(int(id_) for id_ in ids if id_ < self.vocab).decode(errors="replace")

    def files(self) -> dict[str, str]:
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        pipeline: dict[str, Any] = {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": _byte_vocab(), "merges": []},
        }
        return {TOKENIZER: json.dumps(pipeline) + "\n", SETTINGS: json.dumps(AS_SAVED, indent=2) + "\n"}


def _byte_vocab() -> dict[str, int]:
    """The byte-level format spells a visible Latin-1 byte as itself, and the others, in order, from U+0100 on."""
    hidden = [byte for byte in range(256) if not chr(byte).isprintable() or byte == ord(" ")]
    return {chr(256 + hidden.index(byte) if byte in hidden else byte): byte for byte in range(256)}


class HubTokenizer(Tokenizer):
    """Through `tokenizers` alone, so that the ids are those of tokenizer.json, on which stored runs depend.

    Even the plainest loader of `transformers` adds the tokens that its settings name, and edits the pipeline.
    """

    def __init__(self, name: str, files: dict[str, str], matches_specials: bool, new_tokens: Iterable[str]) -> None:
        self.name, self._given, self.matches_specials = name, files, matches_specials
        self.new_tokens = tuple(new_tokens)
        try:
            self._load(*(json.loads(files.get(file, "{}")) for file in (SETTINGS, SPECIALS, MODEL)))
        except Exception as error:  # `tokenizers` raises nothing narrower
            raise ConfigError(f"data.tokenizer={name} is damaged, or is not a tokenizer: {error}.") from error

    def __reduce__(self) -> tuple[Any, ...]:
        # The backend's own pickle forgets `encode_special_tokens`.
        return HubTokenizer, (self.name, self._given, self.matches_specials, self.new_tokens)

    def _load(self, settings: dict[str, Any], specials: dict[str, Any], model: dict[str, Any]) -> None:
        import tokenizers

        backend = self._backend = tokenizers.Tokenizer.from_str(self._given[TOKENIZER])
        backend.no_truncation()
        backend.no_padding()
        if getattr(backend.model, "dropout", None):
            backend.model.dropout = None
        for _, added in sorted(settings.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0])):
            if backend.token_to_id(added["content"]) is None:  # some publishers list a token only here
                flags = {flag: added[flag] for flag in FLAGS if flag in added}
                backend.add_tokens([tokenizers.AddedToken(added["content"], **flags)])
        known = {token.content for token in backend.get_added_tokens_decoder().values()}
        backend.add_special_tokens([token for token in self.new_tokens if token not in known])
        self._encoder = backend if self.matches_specials else _blind_to_specials(backend, self.new_tokens)
        self.vocab = max(backend.get_vocab().values()) + 1
        self.added = tuple(token.content for token in backend.get_added_tokens_decoder().values())
        self.specials = tuple(token.content for token in backend.get_added_tokens_decoder().values() if token.special)
        self.longest_added = max(map(len, self.added), default=0)

        probe = backend.encode("a 0")
        text = [at for at, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        self.opening, after = (probe.ids[: text[0]], probe.ids[text[-1] + 1 :]) if text else (probe.ids, [])
        roles = {role: self._find(role, settings, specials, model) for role in ROLES}
        if roles["eos_token"] is None and after:
            roles["eos_token"] = after[-1]
        self.eos = roles["eos_token"]
        if self.eos is None:
            self.closing = self.encode_bare([DOCUMENT_END])[0]
        else:
            self.closing = after if self.eos in after else [*after, self.eos]
        given = (specials | settings).items()
        self._settings = {name: _plain(value) for name, value in given if not NOT_PASSED_ON.fullmatch(name)}
        self._settings = {name: value for name, value in self._settings.items() if self._adds_no_token(name, value)}
        self._settings |= {role: backend.id_to_token(id_) for role, id_ in roles.items() if id_ is not None}
        self.digest = hashlib.sha256(f"{self.opening}{self.closing}{backend.to_str()}".encode()).hexdigest()

    def _adds_no_token(self, setting: str, value: Any) -> bool:
        """`transformers` would give an unknown one a new id, which the model may not have."""
        tokens = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
        named = [token for token in tokens if isinstance(token, str) and setting.endswith(("_token", "_tokens"))]
        return all(self._backend.token_to_id(token) is not None for token in named)

    def _find(self, role: str, settings: dict[str, Any], specials: dict[str, Any], model: dict[str, Any]) -> int | None:
        if token := settings.get(role) or specials.get(role):
            return self._backend.token_to_id(token["content"] if isinstance(token, dict) else token)
        id_ = model.get(f"{role}_id")  # GPT-2 names its EOS nowhere else
        id_ = id_[0] if isinstance(id_, list) and id_ else id_
        return id_ if isinstance(id_, int) and id_ in self._backend.get_added_tokens_decoder() else None

    def encode_bare(self, texts: list[str]) -> list[list[int]]:
        return [each.ids for each in self._encoded(self._encoder.encode_batch_fast, texts)]

    def special_in(self, text: str) -> str | None:
        return next((token for token in self.specials if token in text and token not in self.new_tokens), None)

    def encode_with_offsets(self, texts: list[str]) -> list[Encoded]:
        return [Encoded(each.ids, each.offsets) for each in self._encoded(self._encoder.encode_batch, texts)]

    def _encoded(self, encode: Callable[..., list[Any]], texts: list[str]) -> list[Any]:
        try:
            return encode(texts, add_special_tokens=False)
        except Exception as error:
            raise ConfigError(f"data.tokenizer={self.name} cannot encode the text: {error}.") from error

    def id_of(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def matching_specials(self) -> "HubTokenizer":
        return self if self.matches_specials else HubTokenizer(self.name, self._given, True, self.new_tokens)

    @property
    def named_tokens(self) -> dict[str, str]:
        """Such as `eos_token`, which a chat template may ask for."""
        extra = self._settings.get("extra_special_tokens")
        named = self._settings | (extra if isinstance(extra, dict) else {})
        return {name: token for name, token in named.items() if name.endswith("_token") and isinstance(token, str)}

    @property
    def templates(self) -> dict[str, str]:
        return _templates_in(self.name, self._given, self._settings)

    def decode(self, ids: Iterable[int]) -> str:
        return self._backend.decode([int(id_) for id_ in ids], skip_special_tokens=False)

    def files(self) -> dict[str, str]:
        files, settings = {TOKENIZER: self._backend.to_str()}, AS_SAVED | self._settings
        templates = _templates_in(self.name, self._given, {})
        if templates.keys() - {"default"}:  # the form that needs no subfolder
            settings["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
        elif templates:
            files[TEMPLATE] = templates["default"]
        return files | {SETTINGS: json.dumps(settings, indent=2) + "\n"}


def load_tokenizer(
    name: str | None, matches_specials: bool = False, new_tokens: Sequence[str] | None = None
) -> Tokenizer:
    """`None` and `bytes` give one id for each byte. Any other name is a folder or a Hugging Face id."""
    plain = ByteTokenizer(matches_specials)
    files = plain.files() if name is None or name == "bytes" else _read_files(name)
    if files[TOKENIZER].count(spare := json.dumps(SPARE_TOKEN)) == 1:  # an export, whose model never learned that EOS
        files[TOKENIZER] = files[TOKENIZER].replace(spare, json.dumps(SPARE_BYTE))
    if files[TOKENIZER] == plain.files()[TOKENIZER] and not new_tokens and not _has_templates(files):
        return plain
    return HubTokenizer(name or "bytes", files, matches_specials, new_tokens or ())


def load_templates(given: str) -> dict[str, str]:
    """From what `data.chat_template` says: a template, its file, or another tokenizer."""
    file = Path(os.path.expanduser(given))
    if "{{" in given or "{%" in given:
        return {"default": given}
    try:
        if not (file.is_file() or given.lower().endswith(TEMPLATE_FILES)):
            templates = load_tokenizer(given).templates
        elif file.stat().st_size > LARGEST_TEMPLATE:
            raise ValueError(f"it is over the limit of {LARGEST_TEMPLATE:,} bytes")
        elif file.suffix.lower() == ".json":
            templates = _templates_in(given, {}, json.loads(file.read_text("utf-8-sig")))
        else:
            templates = {"default": file.read_text("utf-8-sig")}
    except ConfigError as error:
        raise ConfigError(str(error).replace("data.tokenizer", "data.chat_template", 1)) from error
    except (OSError, ValueError, AttributeError, LookupError, TypeError) as error:
        raise ConfigError(f"data.chat_template={given} cannot be read: {error}.") from error
    if not templates:
        raise ConfigError(f"data.chat_template={given} has no chat template. Name a .jinja file, or a chat model.")
    return templates


def _templates_in(tokenizer: str, files: dict[str, str], settings: dict[str, Any]) -> dict[str, str]:
    """As in `transformers`, files hide those in the settings."""
    own = {name: text for name, text in files.items() if name.endswith(".jinja")}
    if own or not (given := settings.get("chat_template")):
        return {"default" if name == TEMPLATE else Path(name).stem: text for name, text in own.items()}
    if isinstance(given, list) and all(isinstance(each, dict) and "name" in each for each in given):
        given = {str(each["name"]): each.get("template") for each in given}
    templates = given if isinstance(given, dict) else {"default": given}
    if not all(isinstance(text, str) for text in templates.values()):
        raise ConfigError(
            f"data.tokenizer={tokenizer} has a chat_template that is neither text nor a list of named templates."
            " Set data.chat_template to a .jinja file."
        )
    return templates


def _has_templates(files: dict[str, str]) -> bool:
    return TEMPLATE in files or '"chat_template"' in files.get(SETTINGS, "")


def _read_files(name: str) -> dict[str, str]:
    """The files that describe the tokenizer, from a folder or else from the hub."""
    folder = Path(os.path.expanduser(name))
    if os.path.isfile(folder):
        raise ConfigError(f"data.tokenizer={name} is a file. Give the folder that holds {TOKENIZER}.")
    if not os.path.isdir(folder):
        folder = _download(name)
    try:
        found = sorted(file for pattern in NAMES for file in folder.glob(pattern))
        files = {file.relative_to(folder).as_posix(): file.read_text("utf-8-sig") for file in found}
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"data.tokenizer={name} cannot be read: {error}.") from error
    if TOKENIZER not in files:
        files[TOKENIZER] = _converted(name, folder)
    return files


def _converted(name: str, folder: Path) -> str:
    """From the older files, such as SentencePiece's, as `transformers` reads them."""
    cause = "it has no older files either"
    if any((folder / file).is_file() for file in OLDER):
        try:
            from transformers import AutoTokenizer

            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer.to_str()
        except Exception as error:  # each tokenizer's class fails in its own way
            cause = f"transformers cannot make one: {' '.join(str(error).split())[:300]}"
    raise ConfigError(
        f"data.tokenizer={name} has no {TOKENIZER}, and {cause}. Name another, or set data.tokenizer=bytes."
    )


def _download(name: str) -> Path:
    import huggingface_hub
    from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    if "://" in name:
        raise ConfigError("data.tokenizer is a URL, but must be a folder or a Hugging Face id.")
    was_quiet = are_progress_bars_disabled()
    disable_progress_bars()
    try:
        repository, _, revision = name.partition("@")
        download = functools.partial(huggingface_hub.snapshot_download, repository, revision=revision or None)
        folder = Path(download(allow_patterns=list(NAMES)))
        return folder if (folder / TOKENIZER).is_file() else Path(download(allow_patterns=list(OLDER)))
    except Exception as error:  # the hub's client lets the errors of its HTTP library through
        reason = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"data.tokenizer={name} is not a folder, and the Hugging Face hub did not give it: {reason}"
        ) from error
    finally:
        if not was_quiet:
            enable_progress_bars()


def _plain(value: Any) -> Any:
    """A token may be written with its flags, which tokenizer.json holds too."""
    if isinstance(value, list):
        return list(map(_plain, value))
    return value["content"] if isinstance(value, dict) and "content" in value else value


def _blind_to_specials(backend: Any, but_for: tuple[str, ...]) -> Any:
    """A tokenizer to which the spelling of a special token is ordinary text."""
    is_unigram = type(backend.model).__name__ == "Unigram"  # its model would find them among its own pieces
    if is_unigram or but_for:
        pipeline = json.loads(backend.to_str())
        for added in pipeline["added_tokens"]:
            added["special"] &= added["content"] not in but_for
            if is_unigram and added["special"] and added["id"] < len(pipeline["model"]["vocab"]):
                added["content"] = pipeline["model"]["vocab"][added["id"]][0] = f"\uffff{added['id']}\uffff"
        backend = type(backend).from_str(json.dumps(pipeline))
    backend.encode_special_tokens = True
    return backend
