"""What a fork's data has in common with its parent's, so that it holds out nothing that the parent trained on."""

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from raymoe.config import ConfigError
from raymoe.config.data import DataConfig
from raymoe.data.content import digest_of, start_digest
from raymoe.data.corpus import ENDS, POSITION, Corpus, Part
from raymoe.data.formats import README, RECORDS
from raymoe.data.listing import Listed
from raymoe.data.mapped import JoinedArray, MappedArray, StretchPositions
from raymoe.data.progress import tell
from raymoe.data.sources import find_files

DIGITS = 12
TELLING = 1 << 10  # bytes. Unrelated folders often have smaller files in common
AT_ONCE = 1 << 18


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
        for part in self.corpus.all_parts:
            source, theirs = self._sources.get(part.key), part.fingerprints
            if source and not theirs:  # unrecorded, so the files that lie there now stand in
                with contextlib.suppress(ConfigError, OSError):
                    theirs = fingerprints(part.key, find_files(source.path, self._cache, part.key))
            apart = source and listed.kind in RECORDS and not set(source.fields) & set(listed.source.fields)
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
    for start in range(0, count, AT_ONCE):
        digest.update(read(start, min(start + AT_ONCE, count)).astype(dtype).data)
    return digest.hexdigest()
