"""`run.fork_from`."""

import os
import shutil

import pytest

from raymoe.config import ConfigError
from raymoe.run.fork import incompatible_keys
from raymoe.run.keys import default_name
from tests.runs import small, write_text
from tests.whole_runs import (
    Crash,
    assert_same_bits,
    checkpoint,
    curve,
    flip_a_bit,
    notices,
    run,
    saved_tensors,
    snapshot,
    started_at,
)

STEADY = {"optim.schedule": "wsd", "optim.decay_share": 0.2, "train.steps": 20, "checkpoint.keep": None}


@pytest.fixture(scope="module")
def parent(text, tmp_path_factory):
    """Stopped at step 9 of a long run, with checkpoints of steps 4, 5 (the best) and 8."""
    folder = tmp_path_factory.mktemp("parent") / "run"
    with pytest.raises(Crash):
        run(text, folder, STEADY, crash_at=9)
    return folder


@pytest.mark.slow
def test_a_cooldown_on_another_layout_is_the_run_that_had_that_schedule_all_along(workers, text, parent, tmp_path):
    short, before = STEADY | {"train.steps": 10}, snapshot(parent)
    run(text, tmp_path / "straight", short)
    fork = short | {"run.fork_from": str(checkpoint(parent, 4)), "cluster.workers": 2, "parallel.expert": 2}
    events = workers(2).run(run, text, tmp_path / "fork", fork)[0]
    assert "train.steps from 20 to 10" in notices(events)
    assert curve(tmp_path / "fork") == [pytest.approx(each, rel=1e-8) for each in curve(tmp_path / "straight")[4:]]
    assert snapshot(parent) == before


def test_a_fork_on_new_data_resumes_when_its_parent_is_gone(parent, tmp_path):
    other, lent = write_text(tmp_path / "other.txt", 300), shutil.copytree(parent, tmp_path / "parent")
    keys = {"run.fork_from": str(lent), "train.steps": 11, "train.global_batch": 4, "model.seq_len": 8, "seed": 3}
    keys |= {"model.dropout": 0.1, "model.moe.capacity_factor": None, "model.moe.bias_rate": 0.01}
    assert started_at(run(other, tmp_path / "whole", keys)) == 8
    assert_same_bits(saved_tensors(tmp_path / "whole", 8), saved_tensors(parent, 8))
    with pytest.raises(Crash):
        run(other, tmp_path / "broken", keys, crash_at=9)
    shutil.rmtree(lent)
    assert started_at(run(other, tmp_path / "broken", keys)) == 8
    assert curve(tmp_path / "broken") == curve(tmp_path / "whole")
    assert_same_bits(saved_tensors(tmp_path / "broken", 11), saved_tensors(tmp_path / "whole", 11))
    assert started_at(run(other, tmp_path / "broken", keys | {"run.fork_from": None, "train.steps": 12})) == 11


def test_a_fork_whose_copy_was_cut_short_copies_again(text, parent, tmp_path):
    keys = {"run.fork_from": str(parent / "checkpoints/best"), "train.steps": 6}
    run(text, tmp_path, keys)
    expected = curve(tmp_path)
    shutil.rmtree(checkpoint(tmp_path, 6))
    for file in (tmp_path / "metrics.jsonl", checkpoint(tmp_path, 5) / "manifest.json"):
        file.unlink()
    assert started_at(run(text, tmp_path, keys)) == 5
    assert curve(tmp_path) == expected


def test_a_damaged_checkpoint_is_passed_over_unless_it_was_asked_for(text, parent, tmp_path):
    lent = shutil.copytree(parent, tmp_path / "parent")
    flip_a_bit(checkpoint(lent, 8) / "__0_0.distcp")
    before = snapshot(lent)
    with pytest.raises(ConfigError, match="step-00000008 is damaged"):
        run(text, tmp_path / "fork", {"run.fork_from": str(checkpoint(lent, 8))})
    events = run(text, tmp_path / "fork", {"run.fork_from": str(lent), "train.steps": 6})
    assert (started_at(events), "step-00000008 is damaged" in notices(events)) == (5, True)
    assert snapshot(lent) == before


@pytest.mark.parametrize(
    ("inside", "keys", "message"),
    [
        ("", {"model.width": 32, "model.moe.top_k": 1}, "repeat them: model.width=16 model.moe.top_k=2"),
        ("", {"train.steps": 8}, "counts on from its parent's step 8"),
        ("checkpoints/step-7", {}, "no checkpoint of step 7. It has steps 4, 5, 8"),
        ("tokens", {}, "run.fork_from=.* is not a run"),
        ("run.json", {}, "run.fork_from=.* is not a run"),
    ],
)
def test_a_bad_fork_is_refused_and_leaves_no_folder(text, parent, tmp_path, inside, keys, message):
    with pytest.raises(ConfigError, match=message):
        run(text, tmp_path / "fork", keys | {"run.fork_from": str(parent / inside)})
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    ("old", "new", "barred"),
    [
        ({}, {"model.kv_heads": 2, "model.head_dim": 8, "model.dense_hidden": 3, "model.memory": "recompute"}, []),
        ({}, {"model.kv_heads": 1}, ["model.kv_heads"]),
        ({}, {"model.rope_theta": 1e6, "model.seq_len": 64}, []),
        ({"model.rope_theta": 1e6}, {}, ["model.rope_theta"]),
        ({"model.moe.bias_rate": 0.1}, {}, ["model.moe.bias_rate"]),
        ({}, {"model.depth.skip": 0.5}, ["model.depth.skip"]),
        ({}, {"model.moe.scores": "sigmoid"}, ["model.moe.scores"]),
    ],
)
def test_a_fork_may_change_how_weights_train_but_not_what_they_compute(old, new, barred):
    assert incompatible_keys(small(old), small().with_keys(new)) == barred


def test_forks_of_two_parents_get_two_default_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = [default_name({"run.fork_from": each}) for each in (None, "a", "b", str(tmp_path / "b"))]
    assert len(set(names)) == 3 and names[2] == names[3]


def test_a_fork_with_another_batch_reads_on_where_its_parent_stopped(text, tmp_path):
    """With a rate of 0, a step's loss depends only on its rows, which are all full."""
    still = {"optim.lr": 0.0, "data.packing": True, "model.moe.capacity_factor": None}
    run(text, tmp_path / "rows", still | {"train.global_batch": 2, "train.steps": 8})
    run(text, tmp_path / "parent", still | {"train.global_batch": 4, "train.steps": 2})
    pairs = [record["loss"] for record in curve(tmp_path / "rows")]
    for batch in (2, 8):
        keys = still | {"train.global_batch": batch, "train.steps": 3, "run.fork_from": str(tmp_path / "parent")}
        run(text, tmp_path / str(batch), keys)
        assert curve(tmp_path / str(batch))[0]["loss"] == pytest.approx(
            sum(pairs[4 : 4 + batch // 2]) * 2 / batch, 1e-12
        )

    with pytest.raises(ConfigError, match="its tenth cannot be the parent's"):
        run(text, tmp_path / "mixed", keys | {"data.holdout": "spread"})
    other = write_text(tmp_path / "other.txt", 300)
    run(other, tmp_path / "fresh", still | {"train.steps": 1})
    run(other, tmp_path / "anew", still | {"train.steps": 3, "run.fork_from": str(tmp_path / "parent")})
    assert curve(tmp_path / "anew")[0]["loss"] == curve(tmp_path / "fresh")[0]["loss"]
