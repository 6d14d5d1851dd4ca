"""Saving in the background, what stays, and what a crash or a failed save leaves."""

import errno
import multiprocessing
import random
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from raymoe.config import CheckpointConfig, ConfigError, TrainingError
from raymoe.inference import load_model
from raymoe.run import checkpoint as checkpoint_module
from raymoe.run.saved import read_run
from raymoe.run.store import CheckpointInfo, CheckpointStore, best, to_keep
from raymoe.storage import StoragePath
from raymoe.train import train
from raymoe.train.events import Logged
from raymoe.train.trainer import Trainer
from tests.run.kills import kill_at_every_moment
from tests.runs import small
from tests.whole_runs import (
    Crash,
    assert_same_bits,
    checkpoint,
    curve,
    flip_a_bit,
    run,
    saved_steps,
    saved_tensors,
    started_at,
)

PATIENCE_S = 60
BUFFERED = {"model.moe.bias_rate": 0.01, "model.moe.balance_over": "batch"}


@contextmanager
def disk_that(hinder):
    """Calls `hinder` with each file of tensors, before it is written."""
    writing = StoragePath.writing

    def hindered(path):
        if path.name.endswith(".distcp"):
            hinder(path)
        return writing(path)

    with mock.patch.object(StoragePath, "writing", hindered):
        yield


def test_training_goes_on_during_a_save_which_holds_the_step_at_which_it_began(text, tmp_path):
    keys = BUFFERED | {"data.path": str(text), "train.steps": 6, "checkpoint.every": 2, "checkpoint.keep": None}
    train(small(keys, {"run.dir": str(tmp_path / "waiting"), "checkpoint.background": False}), lambda event: None)
    reached = {step: threading.Event() for step in range(1, 7)}

    def hold_for_two_steps(file):
        assert reached[min(int(file.parent.name.removeprefix("step-")) + 2, 6)].wait(PATIENCE_S)

    with disk_that(hold_for_two_steps):
        train(
            small(keys, {"run.dir": str(tmp_path / "behind")}),
            lambda event: isinstance(event, Logged) and reached[event.record["step"]].set(),
        )
    for step in (2, 4, 6):
        assert_same_bits(saved_tensors(tmp_path / "behind", step), saved_tensors(tmp_path / "waiting", step))


@pytest.mark.slow
def test_a_kill_at_any_moment_of_saving_or_pruning_loses_no_bit(text, tmp_path):
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        starts = pool.submit(kill_at_every_moment, text, tmp_path).result()
    assert starts == [0, 2, 3]  # before the first commit, between the two, and in the last pruning


def fill_the_second_disk(text, folder):
    def hinder(file):
        if str(file).endswith("step-00000004/__1_0.distcp"):
            raise OSError(errno.ENOSPC, "No space left on device")

    keys = {"train.steps": 10_000, "checkpoint.every": 2, "eval.every": 10_000}
    with disk_that(hinder), pytest.raises(TrainingError) as failure:
        run(text, folder, keys)
    return str(failure.value)


def test_a_failed_background_save_stops_all_workers_with_its_cause(workers, text, tmp_path):
    first, second = workers(2).run(fill_the_second_disk, text, tmp_path)
    assert first == second
    assert "Could not save step 4" in first and "No space left on device" in first
    assert saved_steps(tmp_path) == [2]
    assert curve(tmp_path)[-1]["step"] <= 6


def test_frozen_matrices_of_a_save_that_failed_take_no_room_from_the_next(text, tmp_path):
    def fill_after_them(file):
        assert len(list((tmp_path / "frozen").glob("*"))) <= (file.parent.parent.name == "checkpoints")
        if file.parent.parent.name == "checkpoints":
            raise OSError(errno.ENOSPC, "No space left on device")

    for _ in range(2):
        with disk_that(fill_after_them), pytest.raises(TrainingError, match="No space left"):
            run(text, tmp_path, {"lora.rank": 2, "train.steps": 1})


def fail_while_a_peer_is_stuck_in_its_save(text, folder):
    freed, step = threading.Event(), Trainer.step

    def fail_at_five(trainer):
        if trainer.progress.step == 4:
            raise Crash
        return step(trainer)

    with (
        disk_that(lambda file: dist.get_rank() == 0 or freed.wait(PATIENCE_S)),
        mock.patch.object(Trainer, "step", fail_at_five),
        mock.patch.object(checkpoint_module, "GRACE_S", 0.1),
        pytest.raises(Crash),
    ):
        run(text, folder)
    savers = [thread for thread in threading.enumerate() if thread.name == "raymoe-files"]
    dist.barrier()
    freed.set()
    for saver in savers:
        saver.join()
    return [saver.daemon for saver in savers]


def test_a_save_that_waits_for_a_peer_holds_back_no_error_and_is_never_committed_later(workers, text, tmp_path):
    assert workers(2).run(fail_while_a_peer_is_stuck_in_its_save, text, tmp_path) == [[True], [True]]
    assert CheckpointStore(tmp_path).infos() == []


@pytest.mark.parametrize(("keep_best", "expected"), [(True, [3, 8, 10]), (False, [8, 10])])
def test_the_lowest_validation_stays_though_no_checkpoint_was_due_there(text, tmp_path, keep_best, expected):
    losses = {1: 5.0, 2: float("nan"), 3: 2.0, 4: 3.0, 7: 2.0}
    keys = {"eval.every": 1, "checkpoint.keep": 2, "checkpoint.keep_best": keep_best}
    with mock.patch.object(Trainer, "validate", lambda trainer: losses.get(trainer.progress.step, 2.5)):
        with pytest.raises(Crash):
            run(text, tmp_path, keys, crash_at=6)
        assert started_at(run(text, tmp_path, keys)) == 4
    assert saved_steps(tmp_path) == expected
    saved = read_run(tmp_path)
    assert (saved.step("best"), saved.step("last"), saved.step(8), saved.finished) == (expected[0], 10, 8, True)
    with pytest.raises(ConfigError, match="no checkpoint of step 4"):
        saved.step(4)


@pytest.mark.parametrize("seed", range(20))
def test_pruning_after_each_save_leaves_the_last_n_and_the_best_of_all(seed):
    rng = random.Random(seed)
    config, kept, every = CheckpointConfig(keep=rng.choice([1, 2, 5, None])), [], []
    for step in range(1, 40):
        every.append(CheckpointInfo(step, step == 39 or rng.random() < 0.3, rng.choice([None, rng.random()])))
        kept = to_keep([*kept, every[-1]], config)
    due = [info.step for info in every if info.scheduled][::-1][: config.keep]
    lowest = min((info.val_loss, info.step) for info in every if info.val_loss is not None)[1]
    assert [info.step for info in kept] == sorted({*due, lowest})


def test_losses_on_other_validation_rows_do_not_compete_and_each_keeps_its_best():
    infos = [CheckpointInfo(1, False, 1.0, 8), CheckpointInfo(2, False, 2.0, 256), CheckpointInfo(3, True, 3.0, 256)]
    assert (best(infos), to_keep(infos, CheckpointConfig(keep=1))) == (infos[1], infos)


def test_one_process_loads_the_weights_and_buffers_of_a_sharded_run(workers, text, corpus, tmp_path):
    keys = BUFFERED | {"train.steps": 3, "checkpoint.every": 2}
    workers(2).run(run, text, tmp_path / "sharded", keys | {"parallel.shard": True})
    run(text, tmp_path / "alone", keys)
    model = load_model(str(tmp_path / "sharded"), 2).model
    expected = {name[6:]: each for name, each in saved_tensors(tmp_path / "alone", 2).items() if name[:6] == "model."}
    torch.testing.assert_close(dict(model.state_dict()), expected, rtol=1e-8, atol=1e-10)
    assert expected["blocks.0.mlp.moe.router.balance_bias"].any()

    flip_a_bit(checkpoint(tmp_path / "sharded", 2) / "__1_0.distcp")
    with pytest.raises(ConfigError, match=r"__1_0\.distcp was cut or altered\. Other steps: 3"):
        load_model(str(tmp_path / "sharded"), 2)
