"""Where each row lies among the tokens `start` to `stop` of one source. No token is a target in two rows."""

import bisect
import functools
import itertools
from collections.abc import Sequence

import numpy as np

from raymoe.data.mapped import Positions

BLOCK = 1024  # documents that share one entry in memory
RECENT_BLOCKS = 128  # kept at 16 KiB each, since a block of a small source lies in many stretches


class Windows:
    """Consecutive windows, which start afresh at each of `bounds`. A row's last target is the next row's first input.

    With the `isolated` documents' ends, there is no row whose every target starts a document, as none would be scored.
    """

    def __init__(self, bounds: Sequence[int], seq_len: int, *, keep_tail: bool, isolated: Positions | None) -> None:
        self._bounds, self._seq_len = bounds, seq_len
        self._first_rows = [0]
        unscored: list[int] = []
        for start, stop in itertools.pairwise(bounds):
            full, tail = divmod(max(stop - start - 1, 0), seq_len)
            first, rows = self._first_rows[-1], full + (keep_tail and tail > 0)
            if isolated is not None:
                unscored += (first + row for row in _only_starts(isolated, start, stop, seq_len) if row < rows)
            self._first_rows.append(first + rows)
        self._skips = [row - before for before, row in enumerate(unscored)]
        self.rows = self._first_rows[-1] - len(unscored)

    def span(self, row: int) -> tuple[int, int]:
        part, row = locate(self._first_rows, row + bisect.bisect_right(self._skips, row))
        first = self._bounds[part] + row * self._seq_len
        return first, min(first + self._seq_len + 1, self._bounds[part + 1])


def _only_starts(ends: Positions, start: int, stop: int, seq_len: int) -> list[int]:
    """The windows of `start` to `stop` in which each target starts a document."""
    rows, step = [], max(4 * BLOCK, seq_len)
    for at in range(ends.count_up_to(start), ends.count_up_to(stop - 1), step):
        starts = ends.read(at, at + step + seq_len)
        first = np.flatnonzero(((starts[:step] - start - 1) % seq_len == 0) & (starts[:step] < stop))
        more = np.minimum(seq_len, stop - starts[first]) - 1
        full = starts[np.minimum(first + more, len(starts) - 1)] == starts[first] + more
        rows += np.unique((starts[first[full]] - start - 1) // seq_len).tolist()
    return rows


class Documents:
    """Each document starts a row, and takes as many as it needs. With `share`, one that fits joins the row before.

    Where a row lies depends on `seq_len`, so the cache cannot say. Memory holds the first row of each block of
    documents, and a look-up counts through that one block.
    """

    def __init__(self, start: int, stop: int, seq_len: int, ends: Positions, *, share: bool) -> None:
        self._start, self._stop, self._seq_len, self._ends, self._share = start, stop, seq_len, ends, share
        self._blocks = range(ends.count_up_to(start) // BLOCK, ends.count_up_to(stop - 1) // BLOCK + 1)
        self._block_rows = np.cumsum([0, *(self._groups(block, first=True)[1][-1] for block in self._blocks)])
        self.rows = int(self._block_rows[-1])
        self._recent_groups = functools.lru_cache(RECENT_BLOCKS)(self._groups)

    def span(self, row: int) -> tuple[int, int]:
        block, row = locate(self._block_rows, row)
        bounds, group_rows = self._recent_groups(self._blocks[block])
        group, row = locate(group_rows, row)
        return self._window(int(bounds[group]), int(bounds[group + 1]), row)

    def _window(self, start: int, stop: int, row: int) -> tuple[int, int]:
        first = start + row * self._seq_len
        return first, min(first + self._seq_len + 1, stop)

    def _groups(self, block: int, first: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """The first token and the first row of each document in the block that starts a row, and of the one after."""
        documents = self._ends.read(max(block * BLOCK - 1, 0), (block + 1) * BLOCK)
        if block == 0:
            documents = np.append(0, documents)
        if block in (self._blocks[0], self._blocks[-1]):
            documents = documents.clip(self._start, self._stop)  # documents of the other split become empty
        bounds = documents
        if self._share:
            reach = (bounds.searchsorted(bounds + self._seq_len + 1, side="right") - 1).tolist()
            starts = [0]
            while starts[-1] < len(bounds) - 1:
                starts.append(max(reach[starts[-1]], starts[-1] + 1))
            bounds = bounds[starts]
        first_rows = np.zeros(len(bounds), np.int64)
        self._rows_of(block, documents, bounds, first).cumsum(out=first_rows[1:])
        return bounds, first_rows

    def _rows_of(self, block: int, documents: np.ndarray, groups: np.ndarray, first: bool) -> np.ndarray:
        return (np.maximum(groups[1:] - groups[:-1], 1) + (self._seq_len - 2)) // self._seq_len


class Pairs(Documents):
    """A pair never takes a second row, which would not see its prompt: a long one is cut, or is dropped."""

    def __init__(
        self, start: int, stop: int, seq_len: int, ends: Positions, responses: Positions, *, share: bool, drop: bool
    ) -> None:
        self._responses, self._drop = responses, drop
        self._sparse: set[int] = set()  # the rare blocks in which some group has targets, yet none to score
        super().__init__(start, stop, seq_len, ends, share=share)

    def _window(self, start: int, stop: int, row: int) -> tuple[int, int]:
        width = self._seq_len + 1
        if stop - start <= width:
            return start, stop
        pair = self._ends.count_up_to(start)
        response = int(self._responses.read(pair, pair + 1)[0])
        first = response - int(prompt_kept(response - start, stop - response, self._seq_len))
        return first, first + width

    def _rows_of(self, block: int, documents: np.ndarray, groups: np.ndarray, first: bool) -> np.ndarray:
        sizes = groups[1:] - groups[:-1]
        has_row = (sizes > 1) & (sizes <= self._seq_len + 1) if self._drop else sizes > 1
        if first or block in self._sparse:
            responses = self._responses.read(block * BLOCK, (block + 1) * BLOCK)
            scored_ends = documents[1:][documents[1:] > np.maximum(responses, documents[:-1] + 1)]
            scored = np.diff(scored_ends.searchsorted(groups, side="right")) > 0
            if (has_row & ~scored).any():
                self._sparse.add(block)
            has_row &= scored
        return has_row


def prompt_kept(prompt: np.ndarray | int, response: np.ndarray | int, seq_len: int) -> np.ndarray:
    """How many of a long pair's last prompt tokens stay: all that the response leaves room for, or half of the row."""
    return np.minimum(prompt, np.maximum(seq_len + 1 - response, (seq_len + 1) // 2))


def locate(first_rows: np.ndarray | list[int], row: int) -> tuple[int, int]:
    """Which part holds `row`, and its position in that part."""
    part = bisect.bisect_right(first_rows, row) - 1
    return part, row - int(first_rows[part])
