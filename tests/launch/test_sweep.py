"""`launch train -m` from end to end. One sweep is interrupted, widened and repeated, since each trial starts slowly."""

import csv
import json
import re
import shutil
import signal
from types import SimpleNamespace

import pytest

from raymoe.cluster.placement import this_machine
from raymoe.run.saved import read_run
from tests.launch.commands import SMALL, TEXT, Launch, read_wandb

pytestmark = pytest.mark.slow
SWEEP = "my [red] sweep, 1"
FINISHED = ["optim.lr=0.01,train.global_batch=8", "optim.lr=0.001,train.global_batch=8"]
DIVERGED = "optim.lr=1e+30,train.global_batch=8"


def records(run_dir):
    return [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]


def table(sweep_dir):
    with open(sweep_dir / "results.csv", newline="") as stream:
        return list(csv.DictReader(stream))


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    if this_machine().cores < 2:
        pytest.skip("two trials at once need two cores")
    folder = tmp_path_factory.mktemp("sweep")
    sweep_dir = folder / SWEEP
    (folder / "some text.txt").write_text(TEXT)
    common = ["-m", *SMALL, "data.path=some text.txt", f"run.dir={SWEEP}", "train.log_every=1", "cluster.device=cpu"]
    common += ["train.micro_batch=8", "train.global_batch=3,8", "eval.sequences=8", "checkpoint.every=1000000"]
    common += ["train.peak_tflops=1"]

    with Launch(folder, *common, "optim.lr=1e-3,1e-2", "train.steps=1000000") as interrupted:
        while len({line.partition(":")[0] for line in interrupted.lines if "tokens/s" in line}) < 2:
            interrupted.read_until("tokens/s")
        heads = interrupted.heads()
        with Launch(folder, *common, "optim.lr=5,6") as second:
            second.finish()
        interrupted.send_to_all(signal.SIGTERM)
        interrupted.left = interrupted.finish().survivors()
    stopped = table(sweep_dir)
    saved = {name: len(records(sweep_dir / name)) for name in FINISHED}

    steps = max(saved.values()) + 5
    common.append(f"train.steps={steps}")
    with Launch(folder, *common, "optim.lr=1e30,0.01,0.001") as widened:
        widened.finish()
    ranking = table(sweep_dir)

    before = {name: (sweep_dir / name / "metrics.jsonl").stat().st_mtime_ns for name in FINISHED}
    with Launch(folder, *common, "optim.lr=0.01,0.001", "train.global_batch=8,8") as repeated:
        repeated.finish()
    return SimpleNamespace(**locals())


def test_trials_run_side_by_side_on_one_ray_and_sigterm_to_every_process_saves_them_all(story):
    assert "SIGTERM received" not in story.interrupted.output  # by Ray's handler, which aborts a slow save
    assert (story.interrupted.code, len(story.heads), story.interrupted.left) == (143, 1, [])
    assert sorted(row["status"] for row in story.stopped) == ["failed", "failed", "stopped", "stopped"]
    for name, step in story.saved.items():
        label = name.replace(",", " ")
        assert f"{label}: Stopped, and saved." in story.interrupted.lines
        assert f"{label}: Going on from the checkpoint of step {step}." in story.widened.lines


def test_a_sweep_that_is_running_turns_a_second_one_away(story):
    assert story.second.code == 2
    assert re.fullmatch("Error: .* in use .*", story.second.output)


def test_failed_trials_show_their_causes_make_room_and_set_the_exit_status(story):
    assert story.widened.code == 1
    assert story.widened.lines[-1].startswith("Error: 4 of 6 trials failed.")
    errors = {row["folder"]: row["error"] for row in story.ranking if row["status"] == "failed"}
    assert "finite" in errors.pop(DIVERGED)
    assert [error[:36] for error in errors.values()] == ["train.global_batch=3 does not divide"] * 3
    assert "optim.lr=0.01 train.global_batch=3 failed: train.global_batch=3 does not" in story.widened.output
    assert "Traceback" not in story.widened.output


def test_the_table_ranks_the_trials_by_their_last_validation_loss(story):
    losses = sorted((records(story.sweep_dir / name)[-1]["val_loss"], name) for name in FINISHED)
    assert [(float(row["val_loss"]), row["folder"]) for row in story.ranking[:2]] == losses
    for row in story.ranking[:2]:
        cells = [row["rank"], f"{float(row['val_loss']):.4f}", str(story.steps), "finished", row["optim.lr"], "8"]
        assert cells in [line.split() for line in story.widened.lines]


def test_each_trial_has_one_whole_wandb_run_named_by_its_overrides_in_one_group(story):
    ids = set()
    for name in FINISHED:
        wandb, logged = read_wandb(story.sweep_dir / name), records(story.sweep_dir / name)
        assert (wandb["run"][0]["display_name"], wandb["run"][0]["run_group"]) == (name.replace(",", " "), SWEEP)
        history = [(entry["item"]["_step"], entry["item"]["loss"]) for entry in wandb["history"]]
        assert history == [(step, record["loss"]) for step, record in enumerate(logged, 1)]
        ids.add(wandb["run"][0]["run_id"])
    assert len(ids) == 2


def test_running_it_again_trains_nothing(story):
    assert story.repeated.code == 0
    assert story.repeated.output.count("Already finished") == 2
    assert {name: (story.sweep_dir / name / "metrics.jsonl").stat().st_mtime_ns for name in FINISHED} == story.before


def test_only_our_files_are_written_with_one_token_cache(story):
    assert {path.name for path in story.folder.iterdir()} == {"some text.txt", "home", SWEEP}
    assert list((story.folder / "home").iterdir()) == []
    names = {path.name for path in story.sweep_dir.iterdir() if not path.name.startswith(".")}
    assert names == {"sweep.json", "results.csv", "tokens", DIVERGED, *FINISHED}
    assert list(story.sweep_dir.glob("*/tokens")) == []


def test_the_trials_of_a_copied_sweep_read_the_copied_tokens(story, tmp_path):
    copy = shutil.copytree(story.sweep_dir, tmp_path / "copy", symlinks=True)
    assert read_run(copy / FINISHED[0]).corpus().root == copy / "tokens"
