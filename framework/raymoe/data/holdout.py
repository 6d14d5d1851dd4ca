"""Which of a source's tokens are held out, also in a fork, whose tenth has nothing that its parent trained on.

It depends on the documents alone: not on the seed, nor on the rows. Stored runs depend on these rules to the token, so
another rule needs another name.
"""

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from raymoe.config import ConfigError
from raymoe.config.data import DataConfig
from raymoe.data.cache import digest_of, start_digest
from raymoe.data.corpus import ENDS, POSITION, Corpus, DatasetPart, Part
from raymoe.data.files import README, RECORDS, find_files
from raymoe.data.mapped_arrays import JoinedArray, MappedArray, Positions, StretchPositions
from raymoe.data.sources import Listed
from raymoe.output import tell

HELD_OUT = 10  # one token in this many
MOST_RUNS = 256  # of consecutive documents
DRAWS = 32


class HeldOut(NamedTuple):
    edges: np.ndarray  # sorted positions: the tokens from each even one to the next are held out
    cuts: np.ndarray  # those of the edges that may lie inside a document


def held_out(part: Part, ends: MappedArray) -> HeldOut:
    """The tokens that a fork's ancestors had keep their split, and those that came after them have their own.

    `ends` are those of what is held out whole: documents, or conversations.
    """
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


DIGITS = 12
TELLING = 1 << 10  # bytes. Unrelated folders often have smaller files in common
HASHED_AT_ONCE = 1 << 18


def fingerprints(key: str, files: list[Path]) -> str:
    """Short digests of each file's place and of its start: one of them outlasts a move, the other an edit."""
    places = {digest_of(os.path.realpath(file)) for file in files}
    telling = [file for file in files if os.path.getsize(file) >= TELLING and not README.fullmatch(file.name)]
    return " ".join(sorted(each[:DIGITS] for each in places | {start_digest(file, key) for file in telling}))


class Parent:
    def __init__(self, corpus: Corpus, config: DataConfig, cache: Path) -> None:
        self.corpus, self._cache = corpus, cache
        self._sources = config.named_sources()

    def sharing(self, listed: Listed, origin: str, prints: str) -> list[Part]:
        """The parent's parts that have any of this source's files and fields."""
        mine, found = set(prints.split()), []
        for part in (*self.corpus.parts, *self.corpus.validation):
            source, theirs = self._sources.get(part.key), part.fingerprints
            if source and not theirs:  # unrecorded, so the files that lie there now stand in
                with contextlib.suppress(ConfigError, OSError):
                    theirs = fingerprints(part.key, find_files(source.path, self._cache, part.key))
            apart = source and listed.kind in RECORDS and not set(source.fields) & set(listed.source.fields)
            apart = apart and not (part.has_chats and listed.source.messages_field)  # whose field needs no key
            if part.origin == origin or (mine.intersection(theirs.split()) and (part.plain_text or not apart)):
                found.append(part)
        return found

    def continued(self, part: Part, listed: Listed, chose_holdout: bool) -> Part:
        """`part`, with the parent's split for the tokens that the two share. Refuses what cannot keep it."""
        shared = [each for each in self.sharing(listed, part.origin, part.fingerprints) if each in self.corpus.parts]
        if listed.validates and shared:
            tell(f"{part.key}: the parent trained on some of its files, so val_loss may be too low.")
        if not part.holdout:
            return part
        starts = [each for each in self.corpus.parts if self._starts_with(part, each)]
        if len({(each.manifest.tokens, each.holdout, each.kept) for each in starts}) <= 1 and {*shared} <= {*starts}:
            if not starts:
                return part
            old = starts[0]
            if old.manifest.tokens < part.manifest.tokens:
                return dataclasses.replace(part, kept=(*old.kept, (old.manifest.tokens, old.holdout)))
            if old.holdout == part.holdout or (old.holdout and not chose_holdout):
                return dataclasses.replace(part, kept=old.kept, holdout=old.holdout)
        raise ConfigError(
            f"{part.key} has files that the parent of run.fork_from trained on, but its tenth cannot be the parent's,"
            " so validation would measure what was trained on. Set data.validation to other text. Or read the parent's"
            " files with the parent's data keys, and give new text another path, in data.sources."
        )

    def check_datasets(self, datasets: tuple[DatasetPart, ...]) -> None:
        """One with the parent's `_target_` and arguments is taken to have the parent's rows."""
        trained = {each.origin: each.holdout for each in self.corpus.datasets if not each.validates}
        for each in (each for each in datasets if each.origin in trained):
            if each.validates:
                tell(f"{each.key}: the parent trained on it, so val_loss may be too low.")
            elif each.holdout not in (None, trained[each.origin]):
                raise ConfigError(
                    f"{each.key}: the parent of run.fork_from trained on rows that data.holdout={each.holdout} would"
                    " hold out. Keep the parent's data.holdout and validation, or set data.validation_dataset."
                )

    def _starts_with(self, part: Part, old: Part) -> bool:
        """Whether `old`'s rule gives the same split of the start of `part` as it gave of `old`."""
        total, folder = old.manifest.tokens, self._cache / part.folder
        if total > part.manifest.tokens or (old.dtype, old.has_pairs) != (part.dtype, part.has_pairs):
            return False
        if old.manifest.tokens_digest != part.manifest.tokens_digest:
            tokens = JoinedArray(part.token_files(self._cache), part.dtype)
            if _digest(tokens.read, total, part.dtype) != old.manifest.tokens_digest:
                return False
        if not old.has_pairs and "spread" not in (old.holdout, *(rule for _, rule in old.kept)):
            return True
        if old.is_flat or part.is_flat or old.manifest.ends_digest == part.manifest.ends_digest:
            return old.is_flat == part.is_flat
        ends = MappedArray(folder / ENDS, POSITION)
        inside = StretchPositions(ends, ends, np.array([[0, total]]))
        return _digest(inside.read, len(inside), POSITION) == old.manifest.ends_digest


def _digest(read: Callable[[int, int], np.ndarray], count: int, dtype: DTypeLike) -> str:
    digest = hashlib.sha256()
    for start in range(0, count, HASHED_AT_ONCE):
        digest.update(read(start, min(start + HASHED_AT_ONCE, count)).astype(dtype).data)
    return digest.hexdigest()
