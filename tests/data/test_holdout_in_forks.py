"""A fork holds out nothing that its parent trained on."""

import dataclasses
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from raymoe.config import ConfigError, DataConfig
from raymoe.data import Corpus, Sampler, Stored, prepare_corpus
from tests.data import samples


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("set").mkdir()


def append(name, start, stop):
    lines = [f"<{number}>" for number in range(start, stop)]
    records = samples.jsonl({"text": line, "question": "q", "answer": line} for line in lines)
    with open(Path("set", name), "ab") as file:
        file.write(records if name.endswith(".jsonl") else "".join(f"{line}\n\n" for line in lines).encode())


def run(parent=None, stored=None, path="set", **keys):
    config = DataConfig(path=path, **keys)
    corpus = prepare_corpus(config, Path("cache"), parent=parent, stored=stored, training=True)
    return Stored(Corpus.from_record(corpus.record(), corpus.root), config)


def numbers(run):
    """Those that are trained on, and those that are validated on."""
    found = []
    for split in ("train", "validation"):
        rows = Sampler(
            run.corpus, split=split, seq_len=8000 if run.corpus.parts[0].manifest.documents < 9 else 16, packing=False
        )
        batch = rows.take(np.arange(len(rows)))
        found.append({int(each) for each in re.findall(rb"<(\d+)>", batch.inputs.astype(np.uint8).tobytes())})
    return found


@pytest.mark.parametrize(
    ("names", "keys"),
    [
        ("a.jsonl b.jsonl b.jsonl", {}),
        ("a.jsonl a.jsonl c.jsonl", samples.PAIRS),
        ("a.jsonl b.jsonl c.jsonl", samples.PAIRS | {"holdout": "tail"}),
        ("a.txt a.txt b.txt", {}),
        ("a.txt b.txt c.txt", {"holdout": "spread"}),
        ("a.bin b.bin c.bin", {"bin_dtype": "uint8", "holdout": "spread"}),
    ],
)
def test_a_source_that_grows_keeps_its_split_in_each_fork_and_resume(names, keys):
    parent, trained, held = None, set(), set()
    for generation, name in enumerate(names.split()):
        append(name, 300 * generation, 300 * (generation + 1))
        parent = run(parent, **keys)
        now_trained, now_held = numbers(parent)
        assert trained <= now_trained and held <= now_held and not now_trained & now_held
        assert 20 <= len(now_held - held) <= 40 and len(now_trained - trained) >= 250
        trained, held = now_trained, now_held
    assert numbers(run(stored=parent, **keys)) == numbers(run(parent, **keys)) == [trained, held]


@pytest.mark.parametrize("change", ["file before", "edit", "fewer", "moved and reordered", "holdout", "trained whole"])
def test_a_tenth_that_cannot_be_the_parents_is_refused(change):
    for name, start in (("b.jsonl", 0), ("c.jsonl", 100), ("../held.jsonl", 200)):
        append(name, start, start + 100)
    parent = run(validation="held.jsonl" if change == "trained whole" else None)
    keys = {"fewer": {"path": "set/c.jsonl"}, "holdout": {"holdout": "tail"}}.get(change, {})
    if change == "file before":
        append("a.jsonl", 300, 400)
        assert not numbers(run(parent, path="set/a.jsonl"))[1] & numbers(parent)[0]
    elif change == "edit":
        for file in Path("set").iterdir():
            file.write_bytes(file.read_bytes().partition(b"\n")[2])
    elif change == "moved and reordered":
        Path("set/b.jsonl").rename("set/d.jsonl")
        keys = {"path": shutil.move("set", "other")}
    with pytest.raises(ConfigError, match=r"data\.path has files that the parent .* Set data\.validation"):
        run(parent, **keys)
    run(parent, path=keys.get("path", "set"), validation="held.jsonl")


@pytest.mark.parametrize(("name", "keys"), [("a.jsonl", {"holdout": "tail"}), ("a.txt", {"packing": False})])
def test_a_fork_knows_its_parents_files_under_another_path(name, keys, capsys):
    append(name, 0, 100)
    corpus, config = run(**keys)
    bare = tuple(dataclasses.replace(part, fingerprints="") for part in corpus.parts)  # as format 1 has them
    shutil.move("set", "copy")
    fork = run(Stored(dataclasses.replace(corpus, parts=bare), config), path="copy")
    assert fork.corpus.digest == corpus.digest and fork.corpus.resolved_keys() == corpus.resolved_keys()
    Path("set").mkdir()
    append(f"new-{name}", 100, 200)
    run(fork, validation="copy")
    assert "data.validation: the parent trained on some of its files" in capsys.readouterr().err
