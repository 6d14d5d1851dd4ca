import json
import math
import shutil
import sys

import numpy as np
import pytest
import torch

from raymoe.config import ConfigError
from raymoe.inference import load_model
from raymoe.run.saved import read_run
from raymoe.testing.reference import reference_losses
from tests.inference.trained import launch, train_run, write_tokenizer

TIGHT = {"model.moe.capacity_factor": 0.5}
RUNS = {
    "coupled": TIGHT | {"model.stream": "coupled", "model.memory": "reversible", "model.dropout": 0.1},
    "branching": {"model.depth.skip": 0.4, "model.layer_drop": 0.3, "model.memory": "recompute", "data.packing": False},
    "router state": {"model.moe.bias_rate": 0.1, "model.moe.shared": 1, "model.moe.noise": 1.0},
    "bf16": {"train.precision": "bf16", "model.tie_embeddings": True, "data.isolate_documents": True},
    "dense": {"train.precision": "fp32", "model.dense_layers": 2},
}
OWN_ROUTER = """
import torch, raymoe

class Tilted(raymoe.Router):
    def __init__(self, width, config):
        super().__init__(width, config)
        self.register_buffer("tilt", torch.arange(config.experts) / 4, persistent=False)

    def logits(self, tokens):
        return super().logits(tokens) + self.tilt
"""


@pytest.fixture(scope="module")
def run(text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train_run(folder, text, TIGHT, {"eval.every": 2, "checkpoint.every": 2})
    return folder


def evaluated(capsys, folder, *arguments):
    code, out, err = launch(capsys, "eval", f"run.dir={folder}", *arguments)
    assert code == 0, err
    return {name: float(value) for name, value in map(str.split, out.splitlines())}


def naive_loss(trained, text):
    """Of every byte after the first, by the fp64 reference."""
    ids = torch.tensor(list(text))
    rows = [ids[start : start + 17] for start in range(0, len(ids) - 1, 16)]
    weights, total = trained.model.state_dict(), 0
    for row in rows:
        inputs, targets = row[None, :-1], row[None, 1:]
        total += (
            inputs.numel() * reference_losses(weights, trained.config.model, inputs, targets, inputs < 0, [])[0].item()
        )
    return total / (len(ids) - 1)


@pytest.mark.parametrize("kind", RUNS)
def test_it_gives_the_runs_own_validation_loss(kind, text, tmp_path):
    last = train_run(tmp_path, text, RUNS[kind])
    assert load_model(str(tmp_path)).evaluate().loss == last["val_loss"]


@pytest.mark.parametrize("layout", [{"parallel.expert": 2}, {"parallel.shard": True}], ids=str)
def test_one_process_measures_what_two_workers_did(layout, workers, text, tmp_path):
    last = workers(2).run(train_run, tmp_path, text, RUNS["router state"], TIGHT, layout, {"cluster.workers": 2})[0]
    assert load_model(str(tmp_path)).evaluate().loss == pytest.approx(last["val_loss"], abs=1e-12)


def test_it_needs_neither_the_text_nor_the_tokenizer_that_the_run_names(text, tmp_path, capsys):
    shutil.copy(text, tmp_path / "words.txt")
    pieces = write_tokenizer(tmp_path / "pieces", ["the", "king"])
    last = train_run(tmp_path / "run", tmp_path / "words.txt", {"data.tokenizer": str(pieces)})
    shutil.rmtree(pieces)
    (tmp_path / "words.txt").unlink()
    moved = (tmp_path / "run").rename(tmp_path / "moved, [1]")
    assert evaluated(capsys, moved)["loss"] == pytest.approx(last["val_loss"], abs=1e-6)
    (tmp_path / "other.jsonl").write_text('{"body": "the king the king"}\n')
    assert evaluated(capsys, moved, f"data.path={tmp_path / 'other.jsonl'}", "data.field=body")["tokens"] == 5


def test_other_text_is_read_by_its_own_keys_and_not_by_the_runs(tmp_path, capsys):
    (tmp_path / "pairs.jsonl").write_text('{"q": "the king", "a": " rides"}\n' * 50)
    train_run(tmp_path / "run", tmp_path / "pairs.jsonl", {"data.prompt_field": "q", "data.response_field": "a"})
    (tmp_path / "other.txt").write_text("a ship")
    assert evaluated(capsys, tmp_path / "run", f"data.path={tmp_path / 'other.txt'}")["tokens"] == len(" ship")


def test_ids_of_an_unnamed_tokenizer_are_never_taken_for_bytes(run, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tokenizer(tmp_path / "pieces", ["the", "king"])
    write_tokenizer(tmp_path / "more", ["the", "king", "rides"])
    np.tile([259, 260], 500).astype("<u2").tofile("ids.bin")
    (tmp_path / "other.txt").write_text("the king")
    train_run(tmp_path / "run", "ids.bin", {"data.bin_dtype": "uint16", "model.vocab": 261})
    for *arguments, message in [
        ("generate", "run.dir=run", "Set data.tokenizer"),
        ("eval", "run.dir=run", "data.path=other.txt", "Set data.tokenizer"),
        ("eval", "run.dir=run", "data.path=other.txt", "data.bin_dtype=uint16", "Set data.tokenizer"),
        ("eval", "run.dir=run", "model.moe.capacity_factor=1e30", "must be at most"),
        ("generate", "run.dir=run", "data.tokenizer=more", "262 ids, but the model has only 261"),
        ("generate", f"run.dir={run}", "data.tokenizer=pieces", "has its own"),
    ]:
        code, out, err = launch(capsys, *arguments)
        assert (code, out) == (2, "") and message in err
    assert evaluated(capsys, "run", "data.path=ids.bin", "data.bin_dtype=uint16")["tokens"] == 999
    assert evaluated(capsys, "run", "data.path=other.txt", "data.tokenizer=pieces")["tokens"] == 3
    long = "prompt=the" + " king" * 20
    code, _, err = launch(capsys, "generate", "run.dir=run", "data.tokenizer=pieces", "tokens=3", long)
    assert code == 0 and "The prompt has 22 tokens" in err
    for arguments, chips in ([], ["#259", "#260"]), (["data.tokenizer=pieces"], ["␣the", "␣king"]):
        assert launch(capsys, "report", "run.dir=run", *arguments)[0] == 0
        assert any(f">{chip}</kbd>" in (tmp_path / "run/report.html").read_text() for chip in chips)


def test_the_command_prints_loss_and_perplexity_of_a_chosen_step(run, capsys):
    losses = {record["step"]: record["val_loss"] for record in read_run(str(run)).records() if "val_loss" in record}
    for argument, step in {"step=last": 4, "step=2": 2, "step=best": min(losses, key=losses.get)}.items():
        expected = {"step": step, "tokens": 11 * 16, "loss": losses[step], "perplexity": math.exp(losses[step])}
        assert evaluated(capsys, run, argument) == pytest.approx(expected, rel=1e-5)


def test_all_sequences_are_the_last_tenth(run, text, capsys):
    held_out = text.read_bytes()[-(len(text.read_bytes()) // 10) :]
    assert evaluated(capsys, run, "eval.sequences=null")["tokens"] == pytest.approx(len(held_out), abs=2)


@pytest.mark.parametrize("factor", [0.5, None])
def test_other_text_is_measured_whole(run, factor, tmp_path, capsys):
    (tmp_path / "other.txt").write_bytes(other := b"his sister rides a ship, and the king sails. " * 5)
    arguments = f"data.path={tmp_path / 'other.txt'}", f"model.moe.capacity_factor={json.dumps(factor)}"
    result = evaluated(capsys, run, *arguments)
    expected = naive_loss(load_model(str(run), changes={"model.moe.capacity_factor": factor}), other)
    assert (result["tokens"], result["loss"]) == pytest.approx((len(other) - 1, expected), abs=1e-6)


def test_a_router_that_a_run_names_is_imported_only_if_the_user_names_it_too(text, tmp_path, capsys, monkeypatch):
    (tmp_path / "tilted.py").write_text(OWN_ROUTER)
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        last = train_run(tmp_path / "run", text, {"model.moe.router": {"_target_": "tilted.Tilted"}})
    del sys.modules["tilted"]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    for command, *more in (["eval"], ["generate"], ["eval", "model.moe.router._target_=tilted.Other"]):
        code, _, err = launch(capsys, command, "run.dir=run", *more)
        assert code == 2 and "model.moe.router._target_" in err and "tilted.Tilted" in err
    assert launch(capsys, "report", "run.dir=run")[0] == 0
    assert "tilted" not in sys.modules
    sys.path.remove(str(tmp_path))
    loss = evaluated(capsys, "run", "model.moe.router._target_=tilted.Tilted")["loss"]
    assert loss == pytest.approx(last["val_loss"], abs=1e-6)
    del sys.modules["tilted"]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("step=3", "3"),
        ("run.dir=nowhere", "nowhere"),
        ("data.path=absent.txt", "data.path"),
        ("data.field=body", "Give its data.path"),
        ("eval.sequences=0", "eval.sequences=0 must be at least 1"),
        ("model.layers=3", "Unknown key model.layers"),
        ("model.moe.router._target_=a.B", "has the built-in router"),
    ],
)
def test_a_mistake_is_named(run, argument, message, capsys):
    code, out, err = launch(capsys, "eval", f"run.dir={run}", argument)
    assert (code, out) == (2, "") and message in err


def test_load_model_measures_the_text_that_its_changes_name(run, tmp_path, capsys):
    (tmp_path / "other.txt").write_text("his sister rides a ship, and the king sails. " * 5)
    printed = evaluated(capsys, run, f"data.path={tmp_path / 'other.txt'}")
    for key in ("data.path", "data.validation"):
        measured = load_model(str(run), changes={key: str(tmp_path / "other.txt")}).evaluate()
        assert tuple(measured) == pytest.approx((printed["loss"], printed["tokens"]), abs=1e-6)
    for key, value in {"data.path": "absent.txt", "data.field": "body", "data.holdout": "spread"}.items():
        with pytest.raises(ConfigError, match=key):
            load_model(str(run), changes={key: value})
