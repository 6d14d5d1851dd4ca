"""Memory-mapped arrays that keep no page resident."""

import abc
import bisect
import functools
import itertools
import mmap
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

REGION = 2 << 20  # one fault also maps neighbouring pages, up to this aligned size
OPEN_FILES = 16  # for each source, which may have thousands of shards


class _Lookups(abc.ABC):
    @abc.abstractmethod
    def read(self, start: int, stop: int) -> np.ndarray: ...

    @abc.abstractmethod
    def count_up_to(self, value: int) -> int: ...

    def pick(self, indices: np.ndarray) -> np.ndarray:
        return np.array([self.read(at, at + 1)[0] for at in indices.ravel().tolist()], np.int64).reshape(indices.shape)

    def counts_up_to(self, values: np.ndarray) -> np.ndarray:
        return np.array([self.count_up_to(value) for value in values.tolist()], np.int64)


class MappedArray(_Lookups):
    """With `np.memmap`, every page that was ever read would count as this process's memory."""

    def __init__(self, file: Path, dtype: DTypeLike, offset: int = 0) -> None:
        with open(file, "rb") as stream:
            self._map = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        self._values, self._offset = np.frombuffer(self._map, dtype, offset=offset), offset

    def __len__(self) -> int:
        return len(self._values)

    def read(self, start: int, stop: int) -> np.ndarray:
        """An int64 copy of `[start:stop]`."""
        values = self._values[start:stop].astype(np.int64)
        first, last = ((self._offset + at * self._values.itemsize) // REGION for at in (start, stop))
        self._map.madvise(mmap.MADV_DONTNEED, first * REGION, (last - first + 1) * REGION)
        return values

    def read_inside(self, first: int, start: int, stop: int) -> np.ndarray:
        """Of rising positions from entry `first` on, at least all that are between `start` and `stop`."""
        return self.read(first, first + stop - start)

    def count_up_to(self, value: int) -> int:
        """How many entries of a sorted array are at most `value`."""
        count = int(self._values.searchsorted(value, side="right"))
        self._map.madvise(mmap.MADV_DONTNEED)
        return count


class JoinedArray:
    """Files, each with its length and the bytes of its header, read as if they lay end to end."""

    def __init__(self, files: Sequence[tuple[Path, int, int]], dtype: DTypeLike) -> None:
        self._bounds = [0, *itertools.accumulate(length for _, length, _ in files)]
        self._open = functools.lru_cache(OPEN_FILES)(lambda index: MappedArray(files[index][0], dtype, files[index][2]))
        self._open(0)

    def read(self, start: int, stop: int) -> np.ndarray:
        return _joined([self._open(file).read(at, to) for file, at, to in _overlaps(self._bounds, start, stop)])


class Stretches:
    """Some stretches of a source's tokens, read as if they lay end to end."""

    def __init__(self, tokens: JoinedArray, stretches: np.ndarray) -> None:
        self._tokens, self._starts = tokens, stretches[:, 0].tolist()
        self.bounds: list[int] = np.append(0, np.diff(stretches).cumsum()).tolist()

    def read(self, start: int, stop: int) -> np.ndarray:
        starts, overlaps = self._starts, _overlaps(self.bounds, start, stop)
        return _joined([self._tokens.read(starts[which] + at, starts[which] + to) for which, at, to in overlaps])


class StretchPositions(_Lookups):
    """One position for each document in `Stretches`, counted as there. A document ends where its stretch does."""

    def __init__(self, positions: MappedArray, ends: MappedArray, stretches: np.ndarray) -> None:
        first, last = ends.counts_up_to(stretches[:, 0]), ends.counts_up_to(stretches[:, 1] - 1)
        self._positions, self._first, self._starts = positions, first.tolist(), stretches[:, 0].tolist()
        self._documents = np.append(0, np.cumsum(last + 1 - first)).tolist()
        self._tokens = np.append(0, np.diff(stretches).cumsum()).tolist()

    def __len__(self) -> int:
        return int(self._documents[-1])

    def read(self, start: int, stop: int) -> np.ndarray:
        found = []
        for which, at, to in _overlaps(self._documents, start, stop):
            values = self._positions.read(self._first[which] + at, self._first[which] + to)
            values += self._tokens[which] - self._starts[which]
            values[-1] = min(values[-1], self._tokens[which + 1])
            found.append(values)
        return _joined(found)

    def read_inside(self, first: int, start: int, stop: int) -> np.ndarray:
        return self.read(first, min(first + stop - start, self._documents[bisect.bisect_left(self._tokens, stop)]))

    def count_up_to(self, value: int) -> int:
        which = bisect.bisect_right(self._tokens, value) - 1
        if not 0 <= which < len(self._starts):
            return self._documents[max(which, 0)]
        inside = self._positions.count_up_to(value - self._tokens[which] + self._starts[which])
        return self._documents[which] + inside - self._first[which]


Positions = MappedArray | StretchPositions


def _overlaps(bounds: list[int], start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Each part between `bounds` that `start` to `stop` meets, and from where to where in it."""
    for part in range(bisect.bisect_right(bounds, start) - 1, min(bisect.bisect_left(bounds, stop), len(bounds) - 1)):
        yield part, max(start - bounds[part], 0), min(stop, bounds[part + 1]) - bounds[part]


def _joined(arrays: list[np.ndarray]) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate([np.zeros(0, np.int64), *arrays])
