"""A run that resumes reads the tokens that it stored."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

from raymoe.config import Config, ConfigError
from raymoe.data import Sampler
from raymoe.run.folder import open_run
from raymoe.run.saved import read_run
from tests.data import samples
from tests.data.test_bin_files import IDS, write_megatron

TEXT = b"".join(b"paragraph %d\n\n" % number for number in range(30))
RECORDS = samples.jsonl({"text": each} for each in TEXT.decode().strip().split("\n\n"))
NEWER_KEYS = ("data.documents", "data.holdout", "data.too_long")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("set").mkdir()


def opened(**keys):
    """The corpus of a run that has taken a step."""
    values = {"run.dir": "run", "model.seq_len": 8, "model.moe.group_scores": None, "data.path": "set"}
    values |= {f"data.{k}": v for k, v in keys.items()}
    with open_run(Config.from_flat(values)) as run:
        Path("run/metrics.jsonl").write_text('{"step": 1}\n')
        return run.corpus


def trained_on(corpus):
    rows = Sampler(corpus, split="train", seq_len=8, packing=True)
    return bytes(rows.take(np.arange(len(rows))).inputs.ravel().tolist())


def store_in_format_1(tokens, folder="0" * 32, shards=(), **keys):
    """A run as format 1 has it, with these tokens as one document."""
    sha = lambda raw: hashlib.sha256(raw).hexdigest()  # noqa: E731
    content, ends = np.array(list(tokens), keys.get("bin_dtype", "uint8")), len(tokens).to_bytes(8, "little")
    manifest = {"dtype": content.dtype.name, "tokens": len(tokens), "documents": 1, "largest_id": max(tokens)}
    manifest |= {"tokens_digest": sha(content), "ends_digest": sha(ends), "responses_digest": None}
    (cache := Path("run/tokens", folder)).mkdir(parents=True)
    (cache / "manifest.json").write_text(json.dumps({"format": 1, **manifest}))
    (cache / "ends.bin").write_bytes(ends)
    if not shards:
        content.tofile(cache / "tokens.bin")
    part = {"key": "data.path", "folder": folder, "manifest": manifest, "shards": shards}
    corpus = {"format": 1, "parts": [part], "weights": [1], "validation": None, "isolate_documents": False}
    values = {"run.dir": str(Path("run").absolute()), "model.seq_len": 8, "data.path": str(Path("set").absolute())}
    config = Config.from_flat(values | {f"data.{k}": v for k, v in keys.items()}).resolved().flat()
    config = {name: value for name, value in config.items() if name not in (*NEWER_KEYS, "data.splits")}
    Path("run/run.json").write_text(json.dumps({"format": 1, "id": "a1", "corpus": corpus, "config": config}))
    Path("run/metrics.jsonl").write_text('{"step": 1}\n')


@pytest.mark.parametrize(
    "files", [["a.csv"], ["train.jsonl", "test.jsonl"], ["a.parquet", "_delta_log/0.json"], ["m.bin"]], ids=str
)
def test_a_run_on_files_that_format_1_misread_goes_on_and_is_told_to_fork(files, capsys):
    keys, shards = (
        ({"bin_dtype": "uint16"}, [[str(Path("set/m.bin").absolute()), 200]]) if "m.bin" in files else ({}, [])
    )
    for name in files:
        Path("set", name).parent.mkdir(exist_ok=True)
        Path("set", name).write_bytes(RECORDS)
    if shards:
        write_megatron(Path("set/m"), [[IDS[:90]], [IDS[90:]]], "uint16")
    store_in_format_1(IDS.tolist(), shards=shards, **keys)
    for _ in range(2):
        assert trained_on(opened(**keys)) == bytes(IDS[:176].tolist())
        assert "fork" in capsys.readouterr().err
    if shards:
        IDS[::-1].astype("<u2").tofile("set/m.bin")
    else:
        shutil.rmtree("run/tokens")
    with pytest.raises(ConfigError):
        opened(**keys)


def test_a_run_of_format_1_is_known_by_its_files_and_keeps_its_rules(capsys):
    raw = samples.jsonl([{"text": "x" * 98}])
    Path("set/a.jsonl").write_bytes(raw)
    content = hashlib.sha256(json.dumps([["JSONL", None, hashlib.sha256(raw).hexdigest()]]).encode()).hexdigest()
    folder = hashlib.sha256(json.dumps([content, ["text"], "bytes", False]).encode()).hexdigest()[:32]
    store_in_format_1(b"an earlier reader's tokens", folder)
    corpus = opened(documents="paragraph", holdout="tail")
    assert (trained_on(corpus), capsys.readouterr().err) == (b"an earlier reade", "")
    assert [corpus.resolved_keys()[key] for key in NEWER_KEYS] == ["paragraph", "tail", "split"]
    written = yaml.safe_load(Path("run/config.yaml").read_text())["data"]
    assert [written[name] for name in ("documents", "holdout", "too_long")] == ["auto", "tail", "auto"]
    shutil.rmtree("run/tokens")
    with pytest.raises(ConfigError, match=r"tokens in .* are lost, and this raymoe makes others"):
        opened()
    assert not Path("run/tokens", folder).exists()


def test_a_run_goes_on_while_its_files_give_the_same_tokens_or_are_gone(capsys):
    Path("set/a.txt").write_bytes(TEXT)
    first = opened(documents="line", holdout="spread")
    shutil.rmtree("run/tokens")
    assert opened() == first
    Path("set/a.txt").write_bytes(TEXT.replace(b"\n", b"\r\n"))
    assert opened().digest == first.digest
    for keys, message in [({"holdout": "tail"}, "trained with spread"), ({"documents": "file"}, "trained with line")]:
        with pytest.raises(ConfigError, match=message):
            opened(**keys)
    Path("set/a.txt").write_bytes(TEXT.upper())
    with pytest.raises(ConfigError, match="trained on other text"):
        opened()
    shutil.rmtree("set")
    assert trained_on(opened()) == trained_on(first)
    assert "goes on with the tokens that it stored" in capsys.readouterr().err
    with pytest.raises(ConfigError, match="matches no file"):
        opened(path="elsewhere")
    stored = read_run("run").corpus()
    (stored.root / stored.files()[0]).write_bytes(TEXT.upper())
    with pytest.raises(ConfigError, match="matches no file"):
        opened()
    with pytest.raises(ConfigError, match=r"tokens\.bin was altered"):
        read_run("run").corpus()
