"""Text to ids and back: bytes, which need no library, or any Hugging Face tokenizer."""

import abc
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

DOCUMENT_END = "\n\n"  # closes a document where the tokenizer has no token for that
LAST_IDS = 64  # in which a text's own EOS is looked for
TOKENIZER, SETTINGS, TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
# With any other class, `transformers` may build its own pipeline in place of the one in tokenizer.json.
AS_SAVED = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}


class Tokenizer(abc.ABC):
    vocab: int  # one more than the largest id
    eos: int | None
    opening: list[int]  # the ids before each document, such as BOS
    closing: list[int]  # and those after it
    digest: str  # of all that decides what the ids mean
    matches_specials = False  # otherwise, text that spells a special token stays text
    added: tuple[str, ...] = ()  # the spellings of the tokens that are matched whole
    longest_added = 0  # in characters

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

    @abc.abstractmethod
    def encode_bare(self, texts: list[str]) -> Sequence[Sequence[int]]:
        """With nothing added."""

    @abc.abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens are spelled out, and ids that the tokenizer does not have give no text."""

    @abc.abstractmethod
    def files(self) -> dict[str, str]:
        """What `save` writes, by name."""

    def save(self, folder: Path | str) -> None:
        """Writes files that `load_tokenizer` and `transformers.AutoTokenizer` both load."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name, content in self.files().items():
            Path(folder, name).write_text(content, encoding="utf-8")


class ByteTokenizer(Tokenizer):
    def __init__(self) -> None:
        self.vocab, self.eos, self.digest = 256, None, "bytes"
        self.opening, self.closing = [], list(DOCUMENT_END.encode())

    def encode_bare(self, texts: list[str]) -> list[bytes]:
        return [text.encode() for text in texts]

    def decode(self, ids: Iterable[int]) -> str:
        return bytes(int(id_) for id_ in ids if id_ < self.vocab).decode(errors="replace")

    def files(self) -> dict[str, str]:
        # The byte-level format spells a visible Latin-1 byte as itself, and the others, in order, from U+0100 on.
        hidden = [byte for byte in range(256) if not chr(byte).isprintable() or byte == ord(" ")]
        vocab = {chr(256 + hidden.index(byte) if byte in hidden else byte): byte for byte in range(256)}
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        pipeline: dict[str, Any] = {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": vocab, "merges": []},
        }
        return {TOKENIZER: json.dumps(pipeline) + "\n", SETTINGS: json.dumps(AS_SAVED, indent=2) + "\n"}


def load_tokenizer(name: str | None, matches_specials: bool = False) -> Tokenizer:
    """`None` and `bytes` give one id for each byte. Any other name is a folder or a Hugging Face id."""
    if name is None or name == "bytes":
        return ByteTokenizer()
    from raymoe.data.hub_tokenizer import HubTokenizer, fetch

    files = fetch(name)
    is_bytes = files[TOKENIZER] == ByteTokenizer().files()[TOKENIZER]
    return ByteTokenizer() if is_bytes else HubTokenizer(name, files, matches_specials)
