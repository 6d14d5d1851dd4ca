"""Reads the `.idx` file that Megatron writes beside a `.bin`: the type of the ids, and where the documents end."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from raymoe.config import ConfigError
from raymoe.data.sources import unreadable

MAGIC, OLDER_MAGIC = b"MMIDIDX\0\0", b"TNTIDX\0\0"
# After it: each sequence's length (int32), each one's byte offset (int64), and each document's first sequence (int64).
HEADER = struct.Struct("<9sQBQQ")  # the magic, version, type, sequences, and documents plus one
DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
AT_ONCE = 1 << 16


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
        for at in range(0, self.documents, AT_ONCE):
            firsts = self._read(offsets + 8 * self.sequences, "<i8", at, min(at + AT_ONCE, self.documents))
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
        for at in range(0, self.sequences, AT_ONCE):
            stop = min(at + AT_ONCE, self.sequences)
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
