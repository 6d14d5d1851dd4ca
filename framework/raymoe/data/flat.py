"""Checks `.bin` files of tokens, and finds their documents."""

from collections.abc import Iterable, Iterator

import numpy as np

from raymoe.config import ConfigError
from raymoe.data.chunks import NONE, Chunk
from raymoe.data.megatron import Index
from raymoe.data.sources import unreadable
from raymoe.data.spans import Span
from raymoe.data.text import LFS_POINTER

TOKENS_AT_ONCE = 1 << 20
HEADERS = {
    b"\x93NUMPY": "NumPy",
    (20240520).to_bytes(4, "little"): "llm.c",
    (20240801).to_bytes(4, "little"): "llm.c",
    b"PK\x03\x04": "a zip archive, as torch.save writes",
    LFS_POINTER.encode(): "a Git LFS pointer",
}


def scan_flat(spans: Iterable[Span], dtype: np.dtype, eos: int | None) -> Iterator[Chunk]:
    """A document ends with each `eos`, and with each file."""
    for span in spans:
        for tokens, done in _blocks(span, dtype):
            if done == len(tokens):
                _check_width(span, tokens)
            ends = NONE if eos is None else np.flatnonzero(tokens == eos) + 1
            if done * dtype.itemsize == span.stop and tokens[-1] != eos:
                ends = np.append(ends, len(tokens))
            yield Chunk(tokens, ends, NONE, tokens.nbytes)


def scan_indexed(spans: Iterable[Span], dtype: np.dtype, indexes: Iterable[Index]) -> Iterator[Chunk]:
    for span, index in zip(spans, indexes, strict=True):
        for ends in index.ends(span.stop // dtype.itemsize):  # first, as it finds a mismatch soonest
            yield Chunk(np.zeros(0, dtype), ends, NONE, 0)
        for tokens, _ in _blocks(span, dtype):
            yield Chunk(tokens, NONE, NONE, tokens.nbytes)


def _blocks(span: Span, dtype: np.dtype) -> Iterator[tuple[np.ndarray, int]]:
    """Each with the number of tokens up to its end."""
    if span.stop % dtype.itemsize:
        raise ConfigError(
            f"{span.key}: {span.file} has {span.stop} bytes, which is no whole number of {dtype.name} tokens."
            " It is cut short, or data.bin_dtype is wrong."
        )
    try:
        with open(span.file, "rb") as stream:
            while content := stream.read(TOKENS_AT_ONCE * dtype.itemsize):
                tokens = np.frombuffer(content, dtype, len(content) // dtype.itemsize)
                if stream.tell() == len(content):
                    _check_header(span, content)
                if tokens.min(initial=0) < 0:
                    raise _wrong_type(span, dtype, f"has the negative id {tokens.min()}")
                yield tokens, stream.tell() // dtype.itemsize
    except OSError as error:
        raise unreadable(span.key, span.file, error.strerror) from error


def _check_header(span: Span, content: bytes) -> None:
    for magic, maker in HEADERS.items():
        if content.startswith(magic):
            raise ConfigError(
                f"{span.key}: {span.file} starts with the header of {maker}, but must hold tokens alone."
                " Write them with numpy's tofile."
            )


def _check_width(span: Span, tokens: np.ndarray) -> None:
    # Too narrow a type gives ids that are all in range, so nothing else would notice.
    for step in (2, 4):
        if len(tokens) >= 64 and tokens[step - 1 :: step].max() < 4 <= len(np.unique(tokens[::step])):
            raise _wrong_type(span, tokens.dtype, "has zeros at regular steps, as wider tokens would")


def _wrong_type(span: Span, dtype: np.dtype, sign: str) -> ConfigError:
    return ConfigError(f"{span.key}: read as {dtype.name}, {span.file} {sign}. Set data.bin_dtype to its real type.")
