"""Tells a dataset's training files from its validation and test files, by their names.

A word of NAMES may be part of a title, as in `dog_training.jsonl`. It names a split where:

1. every file of a folder has such a word, and one is for training;
2. the name says nothing else, as `test-00001.jsonl`;
3. it has a twin in another split, as `wiki.train.raw` and `wiki.test.raw`;
4. it has a twin with no such word, which is then the training split; or
5. it lies beside a training split.

Among texts, the last two need such a word in one name of 20. Among source code, only the first counts.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from raymoe.data.files import README, TEXT, format_of, suffix_of

TRAIN, VALIDATION, TEST = "train", "validation", "test"
NAMES = {
    TRAIN: "train|training",
    VALIDATION: "val|valid|validation|(?:news)?dev",
    TEST: "(?:news|dev)?test[abs]?|tst|testing|evals?|evaluation|h[eo]ldout",
}
SPLIT = re.compile("(?:" + "|".join(f"(?P<{split}>{names})" for split, names in NAMES.items()) + ")(?:set|data)?")
WORD = re.compile(r"(?i:h[eo]ld[-_ ]?out)|[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
FILLERS = {"of", "part", "shard", "chunk", "split", "splits", "set", "data", "dataset", "processed"}
UNSPLIT = {"all", "full", "whole", "complete", "combined", "merged", "raw", "original"}
# In a repository, `train.py`, `test_a.py` and `dev/` are no splits.
CODE = re.compile(
    r"\.(pyi?|pyx|ipynb|[cm]?[jt]sx?|[ch](pp|xx)?|cc|cuh?|cs|java|kt|scala|go|rs|rb|php|pl|lua|r|jl|m|swift|hs|ml|exs?"
    r"|dart|zig|sql|sh|bat|ps1|ya?ml|toml|ini|cfg|css|html?|vue|md|rst|tex)"
)
SCRIPTS, PROSE = {".py", ".sh"}, {".md", ".rst", ".tex"}

Name = tuple[str, ...]  # the parts of a path, below the folder that all the files share


class Splits(NamedTuple):
    train: list[Path]
    validation: list[Path]
    test: list[Path]
    doubtful: list[Path]  # in no split, and perhaps what the splits were cut from

    @property
    def held_out(self) -> list[Path]:
        return self.validation or self.test


class _Mark(NamedTuple):
    split: str
    plain: bool  # the name says nothing else, as in `test-00001-of-00004`
    rest: Name  # what else it says
    folder: Name  # in which that name lies


def find_splits(files: list[Path]) -> Splits:
    """Only what tells the files apart counts, so a file or folder that the user names is never held out."""
    root = len(Path(os.path.commonpath([file.absolute() for file in files])).parts)
    names = {file: file.absolute().parts[root:] for file in files}
    marks = {
        file: mark for file, name in names.items() if (mark := _mark(name[:-1] if suffix_of(file) in SCRIPTS else name))
    }
    kinds = set(map(suffix_of, marks))
    aside = {file for file in names.keys() - marks if README.fullmatch(file.name) or suffix_of(file) in SCRIPTS - kinds}
    marks = _meant({file: name for file, name in names.items() if file not in aside}, marks)
    if all(mark.split == TRAIN for mark in marks.values()) or (
        len(marks) == len(files) and len({mark.split for mark in marks.values()}) == 1
    ):
        return Splits(files, [], [], [])

    # For each folder that is split, what the splits' paths all say, as in `c4/c4-train`. Outer folders share it.
    titles: dict[Name, frozenset[str]] = {}
    for file, mark in marks.items():
        words = _title(names[file][: len(mark.folder) + 1])
        titles[mark.folder] = titles.get(mark.folder, words) & words
    inside = defaultdict(set)
    for folder, title in titles.items():
        for outer in _folders((*folder, "")):
            inside[outer].add(title)
    has_train = any(mark.split == TRAIN for mark in marks.values())

    def is_beside(name: Name) -> bool:
        return has_train and bool(inside[name[:-1]] & {frozenset(), _title(name)})

    def is_unsplit(name: Name) -> bool:
        folders = [name[:depth] for depth, part in enumerate(name) if _stem(part) and _stem(part) <= UNSPLIT]
        return any(title <= _title(name) or not _title(name) for folder in folders for title in inside[folder])

    held = {mark.split for mark in marks.values() if mark.plain} - {TRAIN}
    found: dict[str | None, list[Path]] = defaultdict(list)
    for file, name in names.items():
        if mark := marks.get(file):  # `train_val` beside `val` is both
            found[None if mark.split in held and TRAIN in mark.rest else mark.split].append(file)
        elif not (file in aside and (is_beside(name) or (has_train and name[:-1] in titles))):
            other_kind = CODE.fullmatch(suffix_of(file)) and suffix_of(file) not in kinds
            found[None if (is_beside(name) or is_unsplit(name)) and not other_kind else TRAIN].append(file)
    return Splits(found[TRAIN], found[VALIDATION], found[TEST], found[None])


def _meant(names: dict[Path, Name], marks: dict[Path, _Mark]) -> dict[Path, _Mark]:
    """Those that name a split, unlike the titles `dog_training` and `web_dev`, and the twins that have no mark."""
    code = {file for file in names if CODE.fullmatch(suffix_of(file))}
    at_the_top = {mark.split for file, mark in marks.items() if len(names[file]) == 1 and file not in code}
    is_repository = not at_the_top > {TRAIN} and 2 * len(code) >= len(names) and 2 * _size(code) >= _size(names)
    prose = [mark.split for file, mark in marks.items() if mark.plain and suffix_of(file) in PROSE]
    is_repository &= not (TRAIN in prose and 2 * len(prose) > len(names))
    is_text = all(format_of(file) == TEXT for file in names)
    below, marked = _count(names.values()), _count(names[file] for file in marks)
    # Among many texts, a few titles have such words by chance.
    telling = {folder for folder in marked if not is_text or 20 * marked[folder] >= below[folder]}

    twins = defaultdict(set)
    for mark in marks.values():
        twins[mark.rest].add(mark.split)
    lone = {(mark.folder, mark.rest) for mark in marks.values() if not mark.plain and TRAIN not in twins[mark.rest]}
    marks = dict(marks)
    for file, name in names.items():
        if file not in marks and (file not in code or suffix_of(file) in PROSE):
            for folder in telling.intersection(_folders(name)):
                if (folder, rest := _words(name[len(folder)])) in lone:  # `corpus` beside `corpus_test`
                    marks[file] = _Mark(TRAIN, False, rest, folder)
                    twins[rest].add(TRAIN)

    marked, trained = _count(names[file] for file in marks), {f for f, mark in marks.items() if mark.split == TRAIN}
    all_marked = {folder for folder in _count(names[file] for file in trained) if marked[folder] == below[folder]}
    meant = {file for file, mark in marks.items() if all_marked.intersection(_folders((*mark.folder, "")))}
    if not is_repository:
        sure = {file for file, mark in marks.items() if mark.plain or len(twins[mark.rest]) > 1}
        split = telling & {marks[file].folder for file in sure & trained}
        meant |= sure | {file for file, mark in marks.items() if mark.folder in split}
    return {file: mark for file, mark in marks.items() if file in meant}


def _size(files: Iterable[Path]) -> int:
    return sum(map(os.path.getsize, files))


def _folders(name: Name) -> list[Name]:
    return [name[:depth] for depth in range(len(name))]


def _count(names: Iterable[Name]) -> Counter[Name]:
    """How many lie below each folder."""
    return Counter(folder for name in names for folder in _folders(name))


def _words(part: str) -> Name:
    return tuple(re.sub(r"[-_ ]", "", word.lower()) for word in WORD.findall(part))


def _stem(part: str) -> set[str]:
    return set(_words(part.partition(".")[0])) - FILLERS


def _title(name: Name) -> frozenset[str]:
    return frozenset(word for part in name for word in _stem(part) - UNSPLIT if not SPLIT.fullmatch(word))


def _mark(name: Name) -> _Mark | None:
    """By the outermost part of a path that is a split's name, or else by the outermost that has one in it."""
    marks = []
    for depth, part in enumerate(name):
        words = _words(part)
        if found := [(at, match.lastgroup) for at, word in enumerate(words) if (match := SPLIT.fullmatch(word))]:
            at, split = max(reversed(found), key=lambda each: each[1] != TRAIN)  # as in `val_from_train`
            marks.append(_Mark(str(split), _stem(part) == {words[at]}, words[:at] + words[at + 1 :], name[:depth]))
    return max(marks, key=lambda mark: mark.plain, default=None)
