"""A run loses nothing: not to a divergence, a resume, a bad read or another command in its folder."""

import json
import shutil

import pytest

from raymoe.config import ConfigError, TrainingError
from raymoe.run.saved import read_run
from raymoe.train import train
from raymoe.train.events import Logged
from tests.runs import small
from tests.whole_runs import (
    Crash,
    checkpoint,
    curve,
    flip_a_bit,
    notices,
    run,
    saved_steps,
    snapshot,
    started_at,
)

EACH_STEP = {"optim.warmup": 0, "checkpoint.every": 1, "train.precision": "fp32", "eval.every": 1000}


def diverge_and_recover(text, folder, keys, steps):
    run(text, folder, keys | {"train.steps": 2})
    with pytest.raises(TrainingError, match=r"not finite.*healthy checkpoint of step 2"):
        run(text, folder, keys | {"train.steps": steps, "optim.lr": 1e30})
    assert saved_steps(folder)[-1] == 2 and any((folder / "set-aside").iterdir())
    return run(text, folder, keys | {"train.steps": 4, "optim.lr": 1e-4})


@pytest.mark.parametrize(
    ("size", "keep", "steps"), [(1, 3, 40), (1, 1, 8), pytest.param(2, 1, 40, marks=pytest.mark.slow)]
)
def test_a_healthy_checkpoint_outlives_a_divergence_and_the_run_goes_on_from_it(
    workers, text, tmp_path, size, keep, steps
):
    keys = EACH_STEP | {"checkpoint.keep": keep, "checkpoint.keep_best": False, "cluster.workers": size}
    arguments = text, tmp_path, keys, steps
    events = workers(2).run(diverge_and_recover, *arguments)[0] if size > 1 else diverge_and_recover(*arguments)
    assert started_at(events) == 2
    assert [record["step"] for record in curve(tmp_path)] == [1, 2, 3, 4]
    assert curve(tmp_path)[-1]["val_loss"] < curve(tmp_path)[1]["val_loss"]
    assert len(saved_steps(tmp_path)) == keep
    assert read_run(tmp_path).earlier == [{"step": 2, "keys": {"optim.lr": 3e-3, "train.steps": 2}}]


@pytest.mark.parametrize(("rate", "precision"), [(1e30, "fp32"), (1e30, "fp64"), (1e3, "fp32")])
def test_a_last_update_that_blows_the_weights_up_fails_the_run(text, tmp_path, rate, precision):
    keys = EACH_STEP | {"train.precision": precision}
    run(text, tmp_path, keys | {"train.steps": 2})
    with pytest.raises(TrainingError, match=r"diverged in the last update.*healthy checkpoint of step 2"):
        run(text, tmp_path, keys | {"train.steps": 3, "optim.lr": rate})
    assert saved_steps(tmp_path) == [1, 2]


def test_a_run_that_only_ends_poorly_is_saved_with_a_notice(text, tmp_path):
    (tmp_path / "other.txt").write_text("0123456789" * 9)
    keys = EACH_STEP | {"train.steps": 4, "optim.lr": 1.0, "data.validation": str(tmp_path / "other.txt")}
    assert "no better than a blind guess, which scores 5.545" in notices(run(text, tmp_path / "run", keys))
    assert read_run(tmp_path / "run").finished


def test_a_run_that_diverges_from_its_first_step_starts_again(text, tmp_path):
    with pytest.raises(TrainingError, match="starts again"):
        run(text, tmp_path, EACH_STEP | {"optim.lr": 1e30, "train.steps": 40})
    assert started_at(run(text, tmp_path, EACH_STEP | {"optim.lr": 1e-4, "train.steps": 3})) == 0
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(ConfigError, match="its checkpoints are gone"):
        run(text, tmp_path, EACH_STEP | {"train.steps": 3})


def test_a_fork_takes_the_rate_that_trained_its_checkpoint_and_says_if_that_cannot_train(text, tmp_path):
    run(text, tmp_path / "parent", EACH_STEP | {"train.steps": 2, "optim.lr": 0.01})
    with pytest.raises(Crash):
        run(text, tmp_path / "parent", EACH_STEP | {"train.steps": 9, "optim.lr": 1e30}, crash_at=4)
    keys = EACH_STEP | {"train.steps": 20, "run.fork_from": str(tmp_path / "parent")}
    with pytest.raises(TrainingError, match="Fork an earlier checkpoint"):
        run(text, tmp_path / "dead", keys | {"optim.lr": 1e-4})
    run(text, tmp_path / "fork", keys | {"train.steps": 3, "run.fork_from": str(checkpoint(tmp_path / "parent", 2))})
    assert read_run(tmp_path / "fork").config.optim.lr == 0.01


def test_steps_that_are_trained_again_are_not_put_down_to_the_keys_that_they_had(text, tmp_path):
    run(text, tmp_path, {"train.steps": 2, "checkpoint.every": 1})
    flip_a_bit(checkpoint(tmp_path, 2) / "__0_0.distcp")
    run(text, tmp_path, {"train.steps": 3, "optim.lr": 1e-4})
    assert [read_run(tmp_path).config_at(step).optim.lr for step in (1, 2)] == [3e-3, 1e-4]


def test_an_older_checkpoint_goes_once_the_newer_has_trained_a_step(text, tmp_path):
    with pytest.raises(Crash):
        run(text, tmp_path, {"checkpoint.keep": 1, "checkpoint.keep_best": False}, crash_at=9)
    assert saved_steps(tmp_path) == [8]


def test_kept_checkpoints_stay_until_the_user_asks_for_fewer(text, tmp_path):
    keys = {"checkpoint.every": 1, "checkpoint.keep_best": False}
    run(text, tmp_path, keys | {"checkpoint.keep": None, "train.steps": 6})
    run(text, tmp_path, keys | {"train.steps": 7})
    assert saved_steps(tmp_path) == [1, 2, 3, 4, 5, 6, 7]
    run(text, tmp_path, keys | {"train.steps": 8, "checkpoint.keep": 2})
    assert saved_steps(tmp_path) == [7, 8]


def test_a_checkpoint_that_fails_its_checksum_is_set_aside_each_time(text, tmp_path):
    keys = {"train.steps": 2, "checkpoint.every": 1}
    run(text, tmp_path, keys)
    for name in ("step-00000002", "step-00000002-2"):
        flip_a_bit(checkpoint(tmp_path, 2) / "__0_0.distcp")
        damaged = {file.name: file.read_bytes() for file in checkpoint(tmp_path, 2).iterdir()}
        assert f"set aside as {tmp_path}/set-aside/{name}." in notices(run(text, tmp_path, keys))
        assert {file.name: file.read_bytes() for file in (tmp_path / "set-aside" / name).iterdir()} == damaged


@pytest.mark.parametrize("second", [False, True])
@pytest.mark.parametrize("clear", [shutil.rmtree, lambda folder: folder.rename(folder.with_name("moved"))])
def test_a_run_whose_folder_is_taken_away_stops_and_writes_nothing_there(text, tmp_path, clear, second):
    folder, left = tmp_path / "run", []

    def report(event):
        if isinstance(event, Logged) and event.record["step"] == 2:
            clear(folder)
            if second:
                run(text, folder, {"train.steps": 1})
            left.append(snapshot(tmp_path))

    with pytest.raises(TrainingError, match="removed or moved"):
        train(small({"data.path": str(text), "run.dir": str(folder), "checkpoint.every": 2}), report)
    assert [snapshot(tmp_path)] == left


@pytest.mark.parametrize("change", [{"optim.lr": 1e-4}, {"train.steps": 1}, {"eval.sequences": 3}, {"optim.clip": 2.0}])
def test_a_finished_run_refuses_a_key_that_its_results_would_not_show(text, tmp_path, change):
    run(text, tmp_path, {"train.steps": 2})
    before = snapshot(tmp_path)
    with pytest.raises(ConfigError, match=rf"change of {next(iter(change))} from .* run\.fork_from={tmp_path}"):
        run(text, tmp_path, {"train.steps": 2} | change)
    assert snapshot(tmp_path) == before


def test_a_finished_run_is_known_by_the_keys_that_trained_it_and_not_by_a_later_attempt(text, tmp_path):
    run(text, tmp_path, {"train.steps": 2, "optim.lr": 0.01})
    with pytest.raises(Crash):
        run(text, tmp_path, {"train.steps": 9, "optim.lr": 0.02}, crash_at=3)
    with pytest.raises(ConfigError, match=r"optim\.lr from 0\.01 to 0\.02"):
        run(text, tmp_path, {"train.steps": 2, "optim.lr": 0.02})
    assert started_at(run(text, tmp_path, {"train.steps": 2, "optim.lr": 0.01})) == 2


def test_auto_takes_the_runs_own_value_and_then_its_parents(text, tmp_path):
    chosen = {"optim.lr": 0.01, "optim.weight_decay": 0.3, "model.moe.balance_weight": 0.5}
    run(text, tmp_path / "parent", chosen | {"train.steps": 1, "checkpoint.keep": 1})
    run(text, tmp_path / "parent", {"train.steps": 2})
    run(text, tmp_path / "fork", {"train.steps": 3, "run.fork_from": str(tmp_path / "parent"), "optim.lr": 0.02})
    parent, fork = (json.loads((tmp_path / name / "run.json").read_text())["config"] for name in ("parent", "fork"))
    assert [parent[name] for name in (*chosen, "checkpoint.keep")] == [0.01, 0.3, 0.5, 1]
    assert [fork[name] for name in (*chosen, "checkpoint.keep")] == [0.02, 0.3, 0.5, 3]
