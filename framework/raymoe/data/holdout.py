"""Which of a source's tokens are held out. It depends on the tokens' documents alone: not on the seed, nor on the rows.

Stored runs depend on these rules to the token, so another rule needs another name.
"""

import hashlib
from typing import NamedTuple

import numpy as np

from raymoe.data.corpus import Part
from raymoe.data.mapped import MappedArray, Positions, StretchPositions

HELD_OUT = 10  # one token in this many
MOST_RUNS = 256  # of consecutive documents
DRAWS = 32


class HeldOut(NamedTuple):
    edges: np.ndarray  # sorted positions: the tokens from each even one to the next are held out
    cuts: np.ndarray  # those of the edges that may lie inside a document


def held_out(part: Part, ends: MappedArray) -> HeldOut:
    """The tokens that a fork's ancestors had keep their split, and those that came after them have their own."""
    none = np.zeros(0, np.int64)
    edges, cuts, start = [none], [none], 0
    for stop, rule in (*part.kept, (part.manifest.tokens, part.holdout)):
        size, inside = stop - start, StretchPositions(ends, ends, np.array([[start, stop]]))
        if rule == "tail":
            found = HeldOut(*[np.array([tail_start(size, inside, pairs=part.has_pairs), size])] * 2)
        else:
            found = (
                spread(size, None if part.is_flat else inside, pairs=part.has_pairs) if rule else HeldOut(none, none)
            )
        edges.append(start + found.edges)
        cuts.append(start + np.append(found.cuts, size))
        start = stop
    return HeldOut(np.concatenate(edges), np.concatenate(cuts))


def tail_start(total: int, ends: Positions, *, pairs: bool) -> int:
    cut = total - total // HELD_OUT
    if not pairs:
        return cut
    before = ends.count_up_to(min(cut, total - 1))  # a response stays with its prompt
    return int(ends.read(before - 1, before)[0]) if before else 0


def spread(total: int, ends: Positions | None, *, pairs: bool) -> HeldOut:
    """Whole documents from all over the source, and stretches of those that are too large a part of it to go whole."""
    if ends is None:
        return HeldOut(*[_stretches(0, total)] * 2)
    large = np.zeros(0, np.int64) if pairs else _large_documents(total, ends)
    extents = _starts(ends, np.column_stack([large, large + 1]))
    cuts = np.concatenate([large[:0], *(_stretches(start, stop) for start, stop in extents.tolist())])
    whole = _whole_documents(ends, large, (total - int(np.diff(extents).sum())) / HELD_OUT)
    return HeldOut(np.sort(np.concatenate([whole, cuts])), cuts)


def _large_documents(total: int, ends: Positions) -> np.ndarray:
    """Those of over a tenth of the source. In a tiny one, whose stretches would be scraps, it takes a fifth."""
    longest = max(total // HELD_OUT, min(total // 5, 1000), 2 * HELD_OUT - 1)
    met = np.unique(ends.counts_up_to(np.arange(0, total, longest)))
    return met[_starts(ends, met + 1) - _starts(ends, met) > longest]


def _stretches(start: int, stop: int) -> np.ndarray:
    """Up to 8 of at least 32 tokens, or up to 64 of at least 4,096: a row ends at each, so they must be few."""
    held = (stop - start) // HELD_OUT
    return start + _runs(stop - start, held, max(1, min(held // 32, 8), min(held // 4096, 64)), f"tokens {start}")


def _whole_documents(ends: Positions, large: np.ndarray, goal: float) -> np.ndarray:
    """A tenth of the documents. Where they are uneven, the first draw that also has about `goal` tokens."""
    count = min(max((len(ends) + HELD_OUT // 2) // HELD_OUT, 0 if len(large) else 1), len(ends) - 1)
    draws = []
    for draw in range(DRAWS if count else 0):
        runs = _runs(len(ends), count, min(count, MOST_RUNS), f"documents {draw}")
        inside = large[runs.searchsorted(large, side="right") % 2 == 1]
        edges = _starts(ends, np.sort(np.concatenate([runs, inside, inside + 1])))
        draws.append((abs(int(np.diff(edges)[::2].sum()) - goal), draw, edges))
        if draws[-1][0] <= goal / 10:
            break
    return min(draws)[2] if draws else large[:0]


def _runs(size: int, count: int, runs: int, label: str) -> np.ndarray:
    """The edges of runs that cover `count` of `size` items: one in each equal part, at a place that a hash picks."""
    parts, lengths = np.arange(runs + 1) * size // runs, np.diff(np.arange(runs + 1) * count // runs)
    hashes = np.frombuffer(hashlib.shake_128(label.encode()).digest(8 * runs), "<i8")
    starts = parts[:-1] + hashes % (np.diff(parts) - lengths + 1)
    return np.column_stack([starts, starts + lengths]).ravel()


def _starts(ends: Positions, documents: np.ndarray) -> np.ndarray:
    return np.where(documents > 0, ends.pick(np.maximum(documents - 1, 0)), 0)
