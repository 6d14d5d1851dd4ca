"""`launch train` from end to end. One run is interrupted, killed and finished, since each start of Ray is slow."""

import contextlib
import json
import os
import re
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from raymoe_launch.compose import compose
from tests.launch.commands import SMALL, TEXT, Launch, eventually, read_wandb

pytestmark = pytest.mark.slow
STEPS = 60
RUN = "my [red] run, 1"


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    folder = tmp_path_factory.mktemp("story")
    (folder / "some text.txt").write_text(TEXT)
    arguments = [*SMALL, "data.path=some text.txt", f"run.dir={RUN}", "cluster.workers=2", "parallel.expert=2"]
    arguments += ["train.log_every=1", "checkpoint.every=1000000", "eval.every=1000000", "eval.sequences=16"]
    arguments += ["optim.lr=1e-2", "optim.warmup=5", "train.peak_tflops=1"]
    endless = [*arguments, "train.steps=1000000"]  # so that no signal can come too late

    def logged():
        return len((folder / RUN / "metrics.jsonl").read_text().splitlines())

    with Launch(folder, *endless) as interrupted:
        interrupted.read_until("tokens/s")
        interrupted.process.stdout.close()
        lost_at = logged()
        interrupted.went_on = eventually(lambda: logged() > lost_at + 10)
        interrupted.send_to_all(signal.SIGHUP)
        while interrupted.process.poll() is None:
            interrupted.process.send_signal(signal.SIGHUP)
            time.sleep(0.1)
        interrupted.left = interrupted.finish().survivors()
    saved = logged()

    with Launch(folder, *endless) as killed:
        killed.read_until("W&B is offline")
        killed.read_until("tokens/s")
        (head,) = killed.heads()
        killed.scratch = Path(head.cmdline()[-1])
        killed.token = head.environ()["RAY_AUTH_TOKEN"]
        killed.send(signal.SIGKILL)
        killed.gone = eventually(lambda: not killed.survivors())

    arguments.append(f"train.steps={saved + STEPS}")
    with Launch(folder, *arguments) as finished:
        finished.read_until("tokens/s")
        finished.left = finished.finish().survivors()
    assert finished.code == 0, finished.output
    records = [json.loads(line) for line in (folder / RUN / "metrics.jsonl").read_text().splitlines()]
    run_dir = folder / RUN
    return SimpleNamespace(**locals())


def test_two_workers_with_split_experts_learn_the_text(story):
    assert "on 2 cpu workers, with the experts split 2 ways" in story.finished.output
    assert story.records[0]["loss"] > 5
    assert story.records[-1]["val_loss"] < 1


def test_a_run_outlives_its_log_and_sighup_to_every_process_saves_the_step_and_leaves_none(story):
    assert (story.interrupted.went_on, story.interrupted.code) == (True, 129)
    assert f"Going on from the checkpoint of step {story.saved}." in story.killed.lines
    assert len(story.interrupted.descendants) >= 5
    assert story.interrupted.left == story.finished.left == []


def test_killing_the_driver_leaves_no_process_and_no_scratch_folder(story):
    assert story.killed.gone, story.killed.survivors()
    assert not story.killed.scratch.exists()


def test_metrics_and_one_wandb_run_hold_each_step_once(story):
    wandb = read_wandb(story.run_dir)
    history = [entry["item"] for entry in wandb["history"]]
    assert [record["step"] for record in story.records] == list(range(1, story.saved + STEPS + 1))
    assert [entry["_step"] for entry in history] == [record["step"] for record in story.records]
    assert [{name: entry[name] for name in record} for entry, record in zip(history, story.records, strict=True)] == (
        story.records
    )
    assert {"layer1/load/expert3", "layer1/drop_rate", "layer1/pad_share", "layer1/router_entropy"} <= set(history[0])
    assert wandb["run"][0]["config"]["update"]["parallel"]["expert"] == 2
    assert wandb["run"][0]["run_id"] == json.loads((story.run_dir / "run.json").read_text())["id"]
    assert f"wandb sync '{story.run_dir}/wandb'" in story.finished.output


def test_piped_output_is_plain_lines_of_ours_that_end_with_the_results(story):
    ours = r"Run folder|This command changes|2 threads share|\S+ parameters|Going on|W&B is offline|Finished|Results"
    step = r"step +\d+/\d+  loss \d\.\d{4}(  val_loss \S+)?  [\d,]+ tokens/s  \d+:\d\d:\d\d left$"
    assert [line for line in story.finished.lines if not re.match(f"{ours}|{step}", line)] == []
    assert story.finished.lines[-1].startswith(f"Results are in {story.run_dir}:")


def test_nothing_is_written_outside_the_run_folder_and_no_token_inside(story):
    assert {path.name for path in story.folder.iterdir()} == {"some text.txt", "home", RUN}
    assert list((story.folder / "home").iterdir()) == []
    files = [path for path in story.run_dir.rglob("*") if path.is_file()]
    assert [path for path in files if story.killed.token.encode() in path.read_bytes()] == []


def test_the_saved_config_repeats_the_command_and_finds_the_run_finished(story):
    assert compose([], story.run_dir, "config").data.path == str(story.folder / "some text.txt")
    with Launch(story.folder, "--config-name", f"{RUN}/config.yaml") as again:
        assert again.finish().code == 0
    assert again.lines[0].startswith(f"This run is already finished: step {story.saved + STEPS} ")


def test_sigterm_while_ray_starts_leaves_no_process(tmp_path):
    (tmp_path / "text").write_text(TEXT)
    with Launch(tmp_path, *SMALL, "data.path=text", "train.steps=1000000") as launch:
        launch.read_until("Run folder")
        (head,) = psutil.Process(launch.process.pid).children()
        assert eventually(head.children)
        launch.send(signal.SIGTERM)
        launch.finish()
    assert launch.code == 143
    assert "Traceback" not in launch.output
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.NoSuchProcess):
            assert os.getsid(process.pid) != head.pid or process.status() == psutil.STATUS_ZOMBIE
