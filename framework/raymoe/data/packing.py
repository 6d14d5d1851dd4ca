"""Packs whole conversations into rows, and counts how they fit."""

import bisect
import functools
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from raymoe.data.corpus import ENDS, POSITION, RESPONSES, Part
from raymoe.data.mapped_arrays import MappedArray, Positions

BLOCK = 1024  # conversations that are packed together, and share one entry in memory
RECENT_BLOCKS = 64  # kept at 24 KiB each
AT_ONCE = 1 << 16


class Conversations:
    """Best fit, longest first, within each block. One that has nothing to learn in a row is left out."""

    def __init__(
        self, start: int, stop: int, seq_len: int, ends: Positions, responses: Positions, *, share: bool, drop: bool
    ) -> None:
        self._width, self._ends, self._responses, self._share, self._drop = seq_len + 1, ends, responses, share, drop
        self._blocks = range(ends.count_up_to(start), ends.count_up_to(stop), BLOCK)
        self._block_rows = np.cumsum([0, *(len(self._packed(first)[1]) - 1 for first in self._blocks)])
        self.rows = int(self._block_rows[-1])
        self._recent = functools.lru_cache(RECENT_BLOCKS)(self._packed)

    def pieces(self, row: int) -> list[list[int]]:
        """The first token of each conversation in the row, and the one past its last."""
        block = bisect.bisect_right(self._block_rows, row) - 1
        (pieces, firsts), row = self._recent(self._blocks[block]), row - self._block_rows[block]
        return pieces[firsts[row] : firsts[row + 1]].tolist()

    def _packed(self, first: int) -> tuple[np.ndarray, np.ndarray]:
        """The pieces of a block, row by row, and the place among them at which each row starts."""
        starts, sizes, prompts = _read(self._ends, self._responses, first, min(first + BLOCK, self._blocks.stop))
        kept = np.minimum(sizes, self._width)
        chosen = (prompts < kept) & (kept == sizes if self._drop else True)
        starts, kept = starts[chosen], kept[chosen]
        rows = _best_fit(kept, self._width) if self._share else np.arange(len(kept))
        pieces = np.column_stack([starts, starts + kept])[np.argsort(rows, kind="stable")]
        return pieces, np.append(0, np.bincount(rows).cumsum())


def _best_fit(sizes: np.ndarray, width: int) -> np.ndarray:
    """Each one's row. Stored runs depend on this rule."""
    rows, order = np.zeros(len(sizes), np.int64), np.argsort(-sizes, kind="stable")
    room: list[tuple[int, int]] = []  # what each row has left, and its number, sorted
    for at, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        place = bisect.bisect_left(room, (size, 0))
        left, row = room.pop(place) if place < len(room) else (width, len(room))
        bisect.insort(room, (left - size, row))
        rows[at] = row
    return rows


def _read(ends: Positions, responses: Positions, first: int, last: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each document's start, its size, and the size of what comes before its first learned token."""
    bounds = ends.read(first - 1, last) if first else np.append(0, ends.read(0, last))
    return bounds[:-1], np.diff(bounds), responses.read(first, last) - bounds[:-1]


def sizes_of(part: Part, root: Path) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Of its documents and of their prompts, in blocks."""
    ends = MappedArray(root / part.folder / ENDS, POSITION)
    responses = MappedArray(root / part.folder / RESPONSES, POSITION) if part.has_pairs else ends
    for first in range(0, len(ends), AT_ONCE):
        yield _read(ends, responses, first, min(first + AT_ONCE, len(ends)))[1:]


def percentiles(parts: Iterable[Part], root: Path, percents: Iterable[int]) -> list[int]:
    """For each percentage, the fewest tokens that so many of the documents do not exceed."""
    counts: Counter[int] = Counter()
    for part in parts:
        for sizes, _ in sizes_of(part, root):
            counts.update(sizes.tolist())
    lengths = sorted(counts)
    so_far = np.cumsum([counts[length] for length in lengths])
    return [lengths[(100 * so_far).searchsorted(percent * so_far[-1])] for percent in percents]


def chat_notices(part: Part, root: Path, seq_len: int, too_long: str) -> Iterator[str]:
    long = unanswered = cut_off = longest = 0
    for sizes, prompts in sizes_of(part, root):
        long, unanswered = long + int((sizes > seq_len + 1).sum()), unanswered + int((prompts == sizes).sum())
        cut_off += int(((prompts > seq_len) & (prompts < sizes)).sum())
        longest = max(longest, int(sizes.max()) - 1)
    manifest = part.manifest
    of_all = (
        f"of {manifest.documents:,} {'samples' if manifest.documents > manifest.conversations else 'conversations'}"
    )
    if manifest.documents > manifest.conversations:
        yield (
            f"{part.key}: the chat template rewrites earlier turns, so the {manifest.conversations:,} conversations"
            f" give {manifest.documents:,} samples. Each turn is learned once, after its own prompt."
        )
    if long:
        fate = "They are cut to fit" + (f", which leaves {cut_off:,} with no answer to learn" if cut_off else "")
        yield (
            f"{part.key}: {long:,} {of_all} are longer than model.seq_len={seq_len}."
            f" {'They are dropped' if too_long == 'drop' else fate}. All fit in {longest}."
        )
    if unanswered:
        yield f"{part.key}: {unanswered:,} {of_all} have no assistant's turn to learn, and are left out."
    if manifest.spelling:
        yield (
            f"{part.key}: {manifest.spelling:,} of {manifest.conversations:,} conversations spell a special token in a"
            " message. It becomes that token, as it does in apply_chat_template."
        )
