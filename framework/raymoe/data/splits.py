"""Tells a dataset's training files from its validation and test files, by their names."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from raymoe.data.formats import COMPANION, TEXT, format_of, suffix_of

TRAIN, VALIDATION, TEST = "train", "validation", "test"
NAMES = {
    TRAIN: "train|training",
    VALIDATION: "val|valid|validation|dev",
    TEST: "test|testing|eval|evaluation|h[eo]ldout",
}
SPLIT = re.compile("(?:" + "|".join(f"(?P<{split}>{names})" for split, names in NAMES.items()) + ")(?:set|data)?")
WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
FILLERS = {"of", "part", "shard", "chunk", "split", "set", "data"}
# In a repository, `train.py`, `test_a.py` and `dev/` are no splits.
CODE = re.compile(
    r"\.(pyi?|pyx|ipynb|[cm]?[jt]sx?|[ch](pp|xx)?|cc|cuh?|cs|java|kt|scala|go|rs|rb|php|pl|lua|r|jl|m|swift|hs|ml|exs?"
    r"|dart|zig|sql|sh|bat|ps1|ya?ml|toml|ini|cfg|css|html?|vue|md|rst|tex)"
)


class Splits(NamedTuple):
    train: list[Path]
    validation: list[Path]
    test: list[Path]
    other: list[Path]  # beside a training split, in none

    @property
    def held_out(self) -> list[Path]:
        return self.validation or self.test


class _Mark(NamedTuple):
    split: str
    plain: bool  # the name says nothing else, as in `test-00001-of-00004`
    rest: tuple[str, ...]  # what else it says


def find_splits(files: list[Path]) -> Splits:
    """Only what tells the files apart counts, so a file or folder that the user names is never held out."""
    root = len(Path(os.path.commonpath([file.absolute() for file in files])).parts)
    names = {file: file.absolute().parts[root:] for file in files}
    code = {file for file in files if CODE.fullmatch(suffix_of(file)) and not file.name.lower().startswith("readme")}
    marks = {file: mark for file, name in names.items() if file not in code and (mark := _mark(name))}
    at_the_top = {mark.split for file, mark in marks.items() if len(names[file]) == 1}
    if not at_the_top > {TRAIN} and 2 * len(code) >= len(files) and 2 * _size(code) >= _size(files):
        marks = _marks_of_code(names)

    # A name with other words counts beside its twin, as `wiki.test.raw` does beside `wiki.train.raw`.
    twins = defaultdict(set)
    for mark in marks.values():
        twins[mark.rest].add(mark.split)
    sure = {file: mark for file, mark in marks.items() if mark.plain or len(twins[mark.rest]) > 1}
    # Among shards any mention of `train` does. Among texts it may be a title's.
    is_text = all(format_of(file) == TEXT for file in files)
    has_train = any(mark.split == TRAIN for mark in (sure if is_text else marks).values())
    found: dict[str | None, list[Path]] = defaultdict(list)
    for file in files:
        mark = (marks if has_train else sure).get(file)
        found[mark.split if mark else None if has_train else TRAIN].append(file)
    if len(found) == 1 or not (found[VALIDATION] or found[TEST]):
        return Splits(files, [], [], [])
    return Splits(found[TRAIN], found[VALIDATION], found[TEST], found[None])


def _size(files: Iterable[Path]) -> int:
    return sum(map(os.path.getsize, files))


def _marks_of_code(names: dict[Path, tuple[str, ...]]) -> dict[Path, _Mark]:
    """Code is split only by folders at the top, of which one is `train`, with nothing else beside them."""
    marks = {}
    for file, name in names.items():
        if len(name) > 1 and (mark := _mark(name[:1])) and mark.plain:
            marks[file] = mark
        elif len(name) > 1 or not COMPANION.fullmatch(file.name) or suffix_of(file) == ".py":
            return {}
    return marks if any(mark.split == TRAIN for mark in marks.values()) else {}


def _mark(name: tuple[str, ...]) -> _Mark | None:
    """By the outermost part of a path that is a split's name, or else by the outermost that has one in it."""
    marks = []
    for part in name:
        words = [word.lower() for word in WORD.findall(part)]
        if found := [(at, match.lastgroup) for at, word in enumerate(words) if (match := SPLIT.fullmatch(word))]:
            at, split = found[-1]
            stem = {word.lower() for word in WORD.findall(part.partition(".")[0])}
            marks.append(_Mark(str(split), stem - FILLERS == {words[at]}, (*words[:at], *words[at + 1 :])))
    return max(marks, key=lambda mark: mark.plain, default=None)
