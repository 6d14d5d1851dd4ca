"""Checks files of tokens, reads their headers, and finds their documents: by EOS, or by Megatron's `.idx`."""

import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from raymoe.config import ConfigError
from raymoe.config.data import BIN_DTYPES
from raymoe.data.files import unreadable
from raymoe.data.text import LFS_POINTER, Extent
from raymoe.data.tokenizing import NONE, Chunk

MAGIC, OLDER_MAGIC = b"MMIDIDX\0\0", b"TNTIDX\0\0"
# After it: each sequence's length (int32), each one's byte offset (int64), and each document's first sequence (int64).
HEADER = struct.Struct("<9sQBQQ")  # the magic, version, type, sequences, and documents plus one
DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
SEQUENCES_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class Index:
    key: str
    file: Path
    dtype: str
    sequences: int
    documents: int

    def ends(self, tokens: int) -> Iterator[np.ndarray]:
        """In blocks, for a `.bin` of so many tokens. A document with no token has no end."""
        offsets, last = HEADER.size + 4 * self.sequences, 0
        self._check_sequences(offsets, tokens)
        for at in range(0, self.documents, SEQUENCES_AT_ONCE):
            firsts = self._read(offsets + 8 * self.sequences, "<i8", at, min(at + SEQUENCES_AT_ONCE, self.documents))
            if firsts[0] < 0 or firsts[-1] > self.sequences or (np.diff(firsts) < 0).any():
                raise self._mismatch("its documents are out of order")
            inner = firsts[firsts < self.sequences]
            if len(inner):
                ends = self._read(offsets, "<i8", inner[0], inner[-1] + 1)[inner - inner[0]]
                ends = np.unique(ends // np.dtype(self.dtype).itemsize)
                yield (ends := ends[(ends > last) & (ends < tokens)])
                last = int(ends.max(initial=last))
        yield np.array([tokens] if tokens else [], np.int64)

    def _check_sequences(self, offsets: int, tokens: int) -> None:
        before, width = 0, np.dtype(self.dtype).itemsize
        for at in range(0, self.sequences, SEQUENCES_AT_ONCE):
            stop = min(at + SEQUENCES_AT_ONCE, self.sequences)
            bounds = before + np.append(0, self._read(HEADER.size, "<i4", at, stop).cumsum(dtype=np.int64))
            if (self._read(offsets, "<i8", at, stop) != bounds[:-1] * width).any():
                raise self._mismatch("its sequences do not lie end to end")
            before = int(bounds[-1])
        if before != tokens:
            raise self._mismatch(f"it lists {before:,} ids, and the .bin has {tokens:,}")

    def _read(self, offset: int, dtype: str, start: int, stop: int) -> np.ndarray:
        return np.fromfile(self.file, dtype, stop - start, offset=offset + start * np.dtype(dtype).itemsize)

    def _mismatch(self, cause: str) -> ConfigError:
        return ConfigError(f"{self.key}: {self.file} does not describe its .bin file: {cause}. Fetch both again.")


def index_of(key: str, shard: Path) -> Index | None:
    """None if no index of Megatron's lies beside `shard`."""
    file = next((file for suffix in (".idx", ".IDX") if (file := shard.with_suffix(suffix)).is_file()), None)
    if file is None:
        return None
    try:
        with open(file, "rb") as stream:
            start, size = stream.read(HEADER.size), file.stat().st_size
    except OSError as error:
        raise unreadable(key, file, error.strerror) from error
    if not start.startswith((MAGIC, OLDER_MAGIC)):
        return None
    magic, version, code, sequences, documents = HEADER.unpack(start.ljust(HEADER.size, b"\xff"))
    spare = size - HEADER.size - 12 * sequences - 8 * documents  # a multimodal index adds a byte for each sequence
    if (magic, version) != (MAGIC, 1) or code not in DTYPES or spare not in (0, sequences):
        raise ConfigError(
            f"{key}: {file} is cut short, or is not an index of integer ids in Megatron's mmap format."
            " Fetch it again, or write it with Megatron's preprocess_data.py."
        )
    return Index(key, file, DTYPES[code], sequences, documents)


LLMC_HEADER = struct.Struct("<iiI1012x")  # the magic, version and tokens
LLMC_DTYPES = {(20240520, 1): "uint16", (20240801, 7): "uint32"}


class Header(NamedTuple):
    dtype: str
    size: int  # in bytes


def header_of(key: str, shard: Path) -> Header | None:
    """NumPy's or llm.c's. The content decides, since OLMo names bare ids `.npy`."""
    try:
        with open(shard, "rb") as stream:
            if not (found := _read_header(stream)):
                return None
            (dtype, tokens), size = found, stream.tell()
        if (left := shard.stat().st_size - size) != tokens * dtype.itemsize:
            raise ValueError(f"its header lists {tokens:,} ids, and {left // dtype.itemsize:,} follow. Fetch it again")
    except OSError as error:
        raise unreadable(key, shard, error.strerror) from error
    except Exception as error:  # NumPy parses its header as Python, and lets the parser's errors through
        raise ConfigError(f"{key}: {shard} cannot be read as tokens: {str(error)[:300]}.") from error
    return Header(dtype.name, size)


def _read_header(stream: BinaryIO) -> tuple[np.dtype, int] | None:
    start, npy = stream.read(LLMC_HEADER.size), np.lib.format
    if start.startswith(npy.MAGIC_PREFIX):
        stream.seek(0)
        read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read(stream)
        if dtype.name not in BIN_DTYPES or dtype != dtype.newbyteorder("<"):
            raise ValueError(f"its type is {dtype}. Save it as one of {', '.join(BIN_DTYPES)}, little-endian")
        if len(shape) != 1:  # its rows may be padded, and nothing says with what
            raise ValueError(f"its shape is {shape}. Save the ids in one dimension, with no pads")
        return dtype, shape[0]
    magic, version, tokens = LLMC_HEADER.unpack(start.ljust(LLMC_HEADER.size, b"\0"))
    if (magic, version) in LLMC_DTYPES:
        return np.dtype(LLMC_DTYPES[magic, version]), tokens
    if any(magic == known for known, _ in LLMC_DTYPES):
        raise ValueError(f"it is llm.c's version {version}, which raymoe does not know")
    return None


TOKENS_AT_ONCE = 1 << 20
HEADERS = {
    b"PK\x03\x04": "a zip archive, as torch.save writes",
    LFS_POINTER.encode(): "a Git LFS pointer",
}


def scan_flat(extents: Iterable[Extent], dtype: np.dtype, eos: int | None) -> Iterator[Chunk]:
    """A document ends with each `eos`, and with each file."""
    for extent in extents:
        for tokens, done in _blocks(extent, dtype):
            if done == len(tokens) and not extent.start:
                _check_width(extent, tokens)
            ends = NONE if eos is None else np.flatnonzero(tokens == eos) + 1
            if extent.start + done * dtype.itemsize == extent.stop and tokens[-1] != eos:
                ends = np.append(ends, len(tokens))
            yield Chunk(tokens, ends, NONE, tokens.nbytes)


def scan_indexed(extents: Iterable[Extent], dtype: np.dtype, indexes: Iterable[Index]) -> Iterator[Chunk]:
    for extent, index in zip(extents, indexes, strict=True):
        for ends in index.ends(extent.stop // dtype.itemsize):  # first, as it finds a mismatch soonest
            yield Chunk(np.zeros(0, dtype), ends, NONE, 0)
        for tokens, _ in _blocks(extent, dtype):
            yield Chunk(tokens, NONE, NONE, tokens.nbytes)


def _blocks(extent: Extent, dtype: np.dtype) -> Iterator[tuple[np.ndarray, int]]:
    """Each with the number of tokens up to its end."""
    if (extent.stop - extent.start) % dtype.itemsize:
        raise ConfigError(
            f"{extent.key}: {extent.file} has {extent.stop} bytes, which is no whole number of {dtype.name} tokens."
            " It is cut short, or data.bin_dtype is wrong."
        )
    try:
        with open(extent.file, "rb") as stream:
            stream.seek(extent.start)
            while content := stream.read(TOKENS_AT_ONCE * dtype.itemsize):
                tokens = np.frombuffer(content, dtype, len(content) // dtype.itemsize)
                if stream.tell() == len(content):
                    _check_header(extent, content)
                if tokens.min(initial=0) < 0:
                    raise _wrong_type(extent, dtype, f"has the negative id {tokens.min()}")
                yield tokens, (stream.tell() - extent.start) // dtype.itemsize
    except OSError as error:
        raise unreadable(extent.key, extent.file, error.strerror) from error


def _check_header(extent: Extent, content: bytes) -> None:
    for magic, maker in HEADERS.items():
        if content.startswith(magic):
            raise ConfigError(
                f"{extent.key}: {extent.file} starts with the header of {maker}, but must hold tokens alone."
                " Write them with numpy.save."
            )


def _check_width(extent: Extent, tokens: np.ndarray) -> None:
    # Too narrow a type gives ids that are all in range, so nothing else would notice.
    for step in (2, 4):
        if len(tokens) >= 64 and tokens[step - 1 :: step].max() < 4 <= len(np.unique(tokens[::step])):
            raise _wrong_type(extent, tokens.dtype, "has zeros at regular steps, as wider tokens would")


def _wrong_type(extent: Extent, dtype: np.dtype, sign: str) -> ConfigError:
    return ConfigError(
        f"{extent.key}: read as {dtype.name}, {extent.file} {sign}. Set data.bin_dtype to its real type."
    )
