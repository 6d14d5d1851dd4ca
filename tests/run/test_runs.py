"""Whole runs through the Python entry point: the folder, checkpoints and resuming."""

import dataclasses
import json
import os
import pickle
import resource
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed import run as torchrun

from raymoe.config import ConfigError, TrainingError
from raymoe.run.checkpoint import Checkpoints
from raymoe.run.folder import open_run
from raymoe.run.lock import RunLock
from raymoe.run.saved import read_run
from raymoe.run.store import CheckpointInfo, CheckpointStore, checksum
from raymoe.storage import StoragePath
from raymoe.train.events import Logged, Notice
from raymoe.train.loop import run_worker
from raymoe.train.trainer import Trainer
from tests.runs import CPU, SMALL, small, whole
from tests.whole_runs import Crash, checkpoint, curve, flip_a_bit, notices, run, saved_steps, snapshot, started_at

BRIEF = {"train.steps": 4, "checkpoint.every": 2}


@pytest.fixture(scope="module")
def finished(text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished") / "run"
    run(text, folder)
    return folder


@pytest.fixture(scope="module")
def brief(text, tmp_path_factory):
    """The curve of one process, for runs whose every step waits for other processes."""
    run(text, folder := tmp_path_factory.mktemp("brief"), BRIEF)
    return [pytest.approx(record, rel=1e-8) for record in curve(folder)]


@pytest.fixture
def copied(finished, tmp_path):
    return Path(shutil.copytree(finished, tmp_path / "run"))


@pytest.mark.slow
def test_a_run_learns_and_logs_evaluates_and_saves_its_last_step(text, tmp_path):
    changes = {"train.steps": 45, "train.log_every": 20, "eval.every": 30, "optim.lr": 0.02, "checkpoint.keep": 2}
    run(text, tmp_path, changes | {"train.profile_step": 2})
    records = curve(tmp_path)
    assert [(r["step"], "val_loss" in r) for r in records] == [(20, False), (30, True), (40, False), (45, True)]
    assert records[-1]["val_loss"] < 2
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["step-00000044", "step-00000045"]
    ranges = {
        event.get("name") for event in json.loads((tmp_path / "traces/step-2-worker-0.json").read_text())["traceEvents"]
    }
    assert {"raymoe.attention", "raymoe.route", "raymoe.experts", "raymoe.backward", "raymoe.update"} <= ranges


def test_resuming_after_a_crash_gives_the_unbroken_curve_exactly(text, tmp_path):
    changes = {"model.dropout": 0.1, "model.layer_drop": 0.2, "model.moe.noise": 0.1, "model.moe.bias_rate": 0.01}
    changes |= {"model.moe.balance_over": "batch"}
    run(text, tmp_path / "whole", changes)
    with pytest.raises(Crash):
        run(text, tmp_path / "broken", changes, crash_at=7)
    with open(tmp_path / "broken/metrics.jsonl", "a") as metrics:
        metrics.write('{"step": 8, "lo')
    checkpoint(tmp_path / "broken", 6).mkdir()
    (checkpoint(tmp_path / "broken", 6) / "__0_0.distcp").write_text("cut off")
    events = run(text, tmp_path / "broken", changes)
    assert "a save is cut short. Going on from step 5." in notices(events)
    assert curve(tmp_path / "broken") == curve(tmp_path / "whole")


@pytest.mark.parametrize(
    ("saving", "resuming"),
    [
        ((2, 2, False), (1, 1, False)),
        pytest.param((2, 2, False), (4, 2, True), marks=pytest.mark.slow),
        pytest.param((4, 2, True), (2, 2, False), marks=pytest.mark.slow),
        pytest.param((2, 1, True), (4, 4, False), marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_a_checkpoint_resumes_on_another_layout(workers, text, brief, tmp_path, saving, resuming):
    def run_on(size, expert, shard):
        changes = BRIEF | {"cluster.workers": size, "parallel.expert": expert, "parallel.shard": shard}
        return workers(size).run(run, text, tmp_path, changes)[0] if size > 1 else run(text, tmp_path, changes)

    run_on(*saving)
    shutil.rmtree(checkpoint(tmp_path, 4))
    notice, started = run_on(*resuming)[:2]
    assert f"cluster.workers from {saving[0]} to {resuming[0]}" in notice.text
    assert started.step == 2
    assert curve(tmp_path) == brief


def save_with_an_idle_expert(corpus, folder):
    config = small({"cluster.workers": 2, "parallel.expert": 2, "model.moe.top_k": 1})
    trainer = Trainer(config, corpus, CPU)
    moe = trainer.model.blocks[0].mlp.moe
    moe.router.choose.register_forward_hook(lambda module, args, chosen: chosen.clamp(max=2))
    trainer.step()
    Checkpoints(trainer, folder).save(final=True)
    return whole(moe.experts.w_in), trainer.tensors()["adam1.blocks.0.mlp.moe.experts.w_in"].to_local()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_experts_and_their_moments_are_saved_under_global_ids(workers, corpus, tmp_path):
    weights, moments = (
        torch.cat(parts) for parts in zip(*workers(2).run(save_with_an_idle_expert, corpus, tmp_path), strict=True)
    )
    state = {f"{kind}.blocks.0.mlp.moe.experts.w_in": torch.ones_like(weights) for kind in ("model", "adam1")}
    dcp.load(state, checkpoint_id=checkpoint(tmp_path, 1))
    torch.testing.assert_close(list(state.values()), [weights, moments], rtol=0, atol=0)
    assert moments.flatten(1).any(1).tolist() == [True, True, True, False]


@pytest.mark.parametrize("name", ["__0_0.distcp", "index.json", "manifest.json"])
@pytest.mark.parametrize("harm", [flip_a_bit, Path.unlink, lambda file: os.truncate(file, 20)])
def test_a_damaged_checkpoint_is_passed_over_with_a_warning(text, finished, copied, name, harm):
    harm(checkpoint(copied, 10) / name)
    events = run(text, copied)
    assert "step-00000010 is damaged" in events[0].text
    assert started_at(events) == 8
    assert curve(copied) == curve(finished)


@pytest.mark.parametrize(("name", "harm"), [(".metadata", flip_a_bit), ("manifest.json", Path.unlink)])
def test_a_run_with_no_whole_checkpoint_is_not_started_over(text, finished, copied, name, harm):
    for file in copied.glob(f"checkpoints/*/{name}"):
        harm(file)
    with pytest.raises(TrainingError, match="No checkpoint is whole"):
        run(text, copied)
    assert curve(copied) == curve(finished)


@pytest.mark.parametrize(("room", "message"), [(100_000, "Could not save step 12"), (8000, r"write .*metrics\.jsonl")])
def test_a_full_disk_names_itself_and_spares_the_last_checkpoint(text, copied, room, message):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(TrainingError, match=message):
            run(text, copied, {"train.steps": 12})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert saved_steps(copied) == [4, 8, 10]
    assert run(text, copied, {"train.steps": 12})[0].step == 10


def test_a_checkpoint_with_a_file_on_another_disk_is_not_committed(copied):
    store = CheckpointStore(copied)
    with pytest.raises(FileNotFoundError, match="a disk that the first worker does not see"):
        store.commit(CheckpointInfo(11), {"step": 11}, {"__1_0.distcp": 0})
    assert store.steps() == [10, 8, 4]


def test_a_read_error_does_not_roll_the_run_back(text, copied):
    file = checkpoint(copied, 10) / ".metadata"
    file.unlink()
    file.symlink_to(file)
    with pytest.raises(ConfigError, match="Cannot read the checkpoint"):
        run(text, copied)
    assert CheckpointStore(copied).steps() == [10, 8, 4]


def test_metrics_with_no_checkpoint_are_not_overwritten_by_another_model(text, finished, copied):
    shutil.rmtree(copied / "checkpoints")
    with pytest.raises(ConfigError, match="holds a different run"):
        run(text, copied, {"model.width": 32})
    assert curve(copied) == curve(finished)


def test_loading_never_reads_the_pickled_index(text, copied, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    store = CheckpointStore(copied)
    manifest, index = store.manifest(10), store.folder(10) / ".metadata"
    index.write_bytes(pickle.dumps(Payload()))
    store.commit(CheckpointInfo(10), manifest["progress"], manifest["files"] | {".metadata": checksum(index)})
    assert started_at(run(text, copied, {"train.steps": 11})) == 10
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("file", ["run.json", "checkpoints/step-00000010/manifest.json"])
def test_a_newer_format_is_refused_and_left_alone(text, copied, file):
    (copied / file).write_text(json.dumps(json.loads((copied / file).read_text()) | {"format": 3}))
    before = snapshot(copied)
    for steps in (10, 12):
        with pytest.raises(ConfigError, match="has format 3"):
            run(text, copied, {"train.steps": steps})
    assert snapshot(copied) == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.width": 32}, "model.width from 16 to 32"),
        ({"seed": 1}, "seed from 0 to 1"),
        ({"run.fork_from": "/another"}, "run.fork_from from None to /another"),
        ({"train.global_batch": 4}, "train.global_batch from 8 to 4"),
        ({"data.path": __file__}, "trained on other text"),
        ({"data.path": "missing.txt"}, "matches no file"),
    ],
)
def test_another_runs_folder_is_refused_untouched(text, copied, changes, message):
    before = snapshot(copied)
    with pytest.raises(ConfigError, match=message):
        run(text, copied, changes)
    assert snapshot(copied) == before


def test_a_folder_in_use_or_of_another_program_is_refused(text, tmp_path):
    with (
        open_run(small({"data.path": str(text), "run.dir": str(tmp_path / "a")})),
        pytest.raises(ConfigError, match="in use"),
    ):
        run(text, tmp_path / "a")
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(ConfigError, match="not a raymoe run"):
        run(text, tmp_path)
    assert (tmp_path / "config.yaml").read_text() == "mine"
    (tmp_path / "sweep.json").write_text("{}")
    for use in (read_run, lambda folder: run(text, folder)):
        with pytest.raises(ConfigError, match="is a sweep"):
            use(tmp_path)


def test_only_the_workers_with_the_newest_fencing_token_may_write(text, tmp_path):
    with open_run(small({"data.path": str(text), "run.dir": str(tmp_path)})) as opened:
        opened.lock.with_new_fencing_token().check()
        before = snapshot(tmp_path)
        with pytest.raises(TrainingError, match="Newer workers have taken over"):
            run_worker(opened, CPU, print)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(("content", "message"), [("", "empty"), ("to be", "too short")])
def test_a_bad_corpus_leaves_no_folder(tmp_path, content, message):
    (tmp_path / "text").write_text(content)
    with pytest.raises(ConfigError, match=message):
        run(tmp_path / "text", tmp_path / "runs/a")
    assert os.listdir(tmp_path) == ["text"]


def test_a_finished_run_is_left_as_it_is(text, copied):
    before = snapshot(copied)
    assert not [event for event in run(text, copied) if isinstance(event, Logged | Notice)]
    assert snapshot(copied) == before


def test_a_runs_own_tokenizer_and_tokens_outlive_their_sources(text, tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    own = tokenizers.ByteLevelBPETokenizer()
    own.train([str(text)], vocab_size=280, show_progress=False)
    (tmp_path / "sources").mkdir()
    own.save(str(tmp_path / "sources/tokenizer.json"))
    source = shutil.copy(text, tmp_path / "sources")
    run(source, tmp_path / "run", {"train.steps": 1, "data.tokenizer": str(tmp_path / "sources")})
    shutil.rmtree(tmp_path / "sources")
    saved = read_run((tmp_path / "run").rename(tmp_path / "moved"))
    assert saved.tokenizer().encode("the king sails") == own.encode("the king sails").ids
    assert saved.corpus().files()  # which checks their digests
    with pytest.raises(ConfigError, match=r"repeat them: .*data\.tokenizer="):
        run(text, tmp_path / "fork", {"run.fork_from": str(saved.dir), "model.vocab": saved.config.model.vocab})


def arrive_without(opened, rank, lacking):
    """A node with a disk of its own is one where the driver's path leads nowhere."""
    if torch.distributed.get_rank() == rank:
        elsewhere = StoragePath(opened.dir.parent / "absent")
        if lacking == "run.dir":
            opened = dataclasses.replace(opened, lock=RunLock(elsewhere))
        else:
            opened.config.data.cache = str(elsewhere)
    with pytest.raises(ConfigError) as refusal:
        run_worker(opened, CPU, print)
    return str(refusal.value)


@pytest.mark.parametrize("lacking", ["run.dir", "the data"])
def test_a_node_that_does_not_see_the_run_is_named_on_all_workers(workers, text, tmp_path, lacking):
    with open_run(small({"data.path": str(text), "run.dir": str(tmp_path / "run"), "cluster.workers": 2})) as opened:
        first, second = workers(2).run(arrive_without, opened, 1, lacking)
    assert first == second
    assert first.startswith(f"Worker 1 on {socket.gethostname()} does not see {lacking}")
    assert "a disk that all nodes share" in first and "s3://" in first


def test_a_corpus_inside_the_run_folder_resumes(text, tmp_path):
    inside = shutil.copy(text, tmp_path)
    run(inside, tmp_path, {"train.steps": 1})
    assert run(inside, tmp_path, {"train.steps": 2})[-1].record["step"] == 2


def test_the_default_folder_follows_the_keys_that_decide_the_result(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def folder(changes):
        with open_run(small({"data.path": str(text)}, changes)) as opened:
            return opened.dir

    assert folder({}) == folder({"cluster.workers": 2, "model.memory": "recompute"}) != folder({"optim.lr": 0.1})
    assert folder({}) == folder({"optim.lr": 3e-3})
    assert folder({}).parent == StoragePath(tmp_path / "runs")


@pytest.mark.slow
def test_torchrun_gives_the_curve_of_one_process(text, brief, tmp_path, monkeypatch):
    values = SMALL | BRIEF | {"data.path": text, "run.dir": tmp_path, "parallel.expert": 2}
    values |= {"data.packing": False, "model.moe.capacity_factor": 1.0}
    options = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = ["-m", "raymoe.train", *(f"{name}={value}" for name, value in values.items())]
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # or torchrun would set it here for good
    with ThreadPoolExecutor(1) as thread:  # in the main thread, it would take this process's signals
        thread.submit(torchrun.main, [*options, *command]).result()
    assert curve(tmp_path) == brief
    last = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["worker0/token_share"] + last["worker1/token_share"] == pytest.approx(1)
    assert min(last[name] for name in ("traffic/token_bytes", "traffic/gradient_bytes", "worker1/wait_s", "mfu")) > 0


def test_metrics_outlive_removed_checkpoints(text, copied):
    shutil.rmtree(copied / "checkpoints")
    before = snapshot(copied)
    with pytest.raises(ConfigError, match="its checkpoints are gone"):
        run(text, copied)
    assert snapshot(copied) == before


def test_a_run_that_crashed_before_any_save_says_what_it_forgets(text, tmp_path):
    keys = {"eval.every": 100, "checkpoint.every": 100}
    with pytest.raises(Crash):
        run(text, tmp_path, keys, crash_at=3)
    assert "forgets its steps up to 3" in notices(run(text, tmp_path, keys))
