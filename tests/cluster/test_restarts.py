"""The rules for restarts and for diagnosing a failure, which are ordinary code."""

import contextlib
import dataclasses
import os
import signal
import sys
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

from raymoe.cluster import Interrupted, probes
from raymoe.cluster.doctor import Row, note_exchange
from raymoe.cluster.failures import Failure, WorkerInfo, WorkerLost, describe, diagnose
from raymoe.cluster.training import train_to_the_end
from raymoe.config import ConfigError, TrainingError
from raymoe.run.folder import open_run
from raymoe.signals import Signals
from raymoe.train.events import Logged, Notice, Started
from tests.runs import CPU, small
from tests.whole_runs import snapshot

WORKERS = [WorkerInfo("a", "node-a", 10), WorkerInfo("b", "node-b", 11)]


@pytest.fixture
def train(text, tmp_path):
    def train(lives, max_restarts, signals=None, on_notice=lambda: None):
        """Each life logs a step, and is then lost, unless that was the last. Returns the notices."""
        notices, lives = [], iter(lives)

        @contextlib.contextmanager
        def new_group(report):
            def life(_work, paced):
                report(Logged({"step": (step := next(lives))}))
                if step < 10:
                    raise WorkerLost(f"Lost at {step}.\nIts last words.")
                return [{"step": step}]

            with (signals or Signals()).deferred():
                yield SimpleNamespace(placement=SimpleNamespace(workers=1), run=life)

        def note(event):
            if isinstance(event, Notice):
                notices.append(event.text)
                on_notice()

        keys = {"data.path": str(text), "run.dir": str(tmp_path), "cluster.max_restarts": max_restarts}
        with open_run(small(keys)) as run:
            assert train_to_the_end(run, new_group, signals or Signals(), note) == {"step": 10}
        return notices

    return train


def test_a_run_that_gets_further_may_restart_any_number_of_times(train):
    counts = zip([1, 1, 2, 1, 3], [1, 2, 1, 2, 1], strict=True)
    assert train([1, 1, 2, 1, 3, 10], 2) == [f"Lost at {step}. Restarting ({count} of 2)." for step, count in counts]


@pytest.mark.parametrize(("lives", "limit"), [([5, 5, 5, 10], 2), ([5, 3, 4, 10], 2), ([5, 10], 0)])
def test_a_run_that_gets_no_further_ends_at_the_limit_with_the_whole_cause(train, lives, limit):
    with pytest.raises(TrainingError, match=rf"^Lost at {lives[-2]}.\nIts last words.\n.*max_restarts={limit}\."):
        train(lives, limit)


@pytest.mark.parametrize("log_every", [1, 1000])
def test_a_worker_that_wakes_after_it_was_replaced_neither_logs_nor_saves(text, tmp_path, log_every):
    keys = {"data.path": str(text), "run.dir": str(tmp_path), "train.log_every": log_every, "checkpoint.every": 2}
    left = []

    def train_with(report):
        def life(work, paced):
            return [work(CPU, report, bool)]

        group = SimpleNamespace(placement=SimpleNamespace(workers=1), run=life)
        train_to_the_end(run, lambda _: contextlib.nullcontext(group), Signals(), print)

    def freeze_until_its_replacement_has_finished(event):
        if isinstance(event, Started):
            train_with(lambda _: None)
            left.append(snapshot(tmp_path))

    with open_run(small(keys)) as run, pytest.raises(TrainingError, match="taken over"):
        train_with(freeze_until_its_replacement_has_finished)
    assert left == [snapshot(tmp_path)]


def test_a_signal_during_a_restart_ends_the_run(train):
    with Signals() as signals, signals.deferred(), pytest.raises(Interrupted) as caught:
        train([1, 10], 2, signals, lambda: signal.raise_signal(signal.SIGTERM))
    assert (caught.value.number, caught.value.orderly) == (signal.SIGTERM, False)


def test_a_signal_that_nobody_defers_raises_at_once():
    with Signals(), pytest.raises(Interrupted):
        signal.raise_signal(signal.SIGINT)


def described(error, cause=None):
    try:
        raise error from cause
    except BaseException as raised:
        return describe(raised).kind


def test_a_failed_collective_is_known_through_what_wraps_it():
    closed = RuntimeError("[../third_party/gloo/gloo/" + "transport/tcp/pair.cc:547] Connection closed by peer")
    assert described(closed) == described(TrainingError("Could not save."), closed) == "collective"
    assert described(dist.DistNetworkError("reset")) == "collective"
    assert described(CheckpointException("write", {0: (closed, [])})) == "collective"
    kinds = [described(error) for error in (RuntimeError("mine"), ConfigError("key"), TrainingError("full"))]
    assert kinds == ["raised", "config", "explained"]


@pytest.mark.parametrize(
    ("error", "restarts"),
    [
        (torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered\nFor debugging consider..."), True),
        (torch.AcceleratorError("CUDA error: uncorrectable NVLink error detected during the execution"), True),
        (torch.AcceleratorError("CUDA error: unspecified launch failure"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx`"), True),
        (RuntimeError("Triton Error [CUDA]: an illegal instruction was encountered"), True),
        (torch.AcceleratorError("CUDA error: device-side assert triggered"), False),
        (torch.AcceleratorError("CUDA error: out of memory"), False),
        (torch.AcceleratorError("CUDA error: no kernel image is available for execution on the device"), False),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"), False),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), False),
        (dist.DistBackendError("NCCL error: unhandled cuda error\nLast error:\nCuda failure 2 'out of memory'"), False),
    ],
)
def test_a_gpus_fault_restarts_and_a_mistake_on_it_does_not(error, restarts):
    failures = {0: Failure("collective", "timed out"), 1: describe(error)}
    found = diagnose(failures, {}, [dataclasses.replace(each, gpu="3") for each in WORKERS], {"a", "b"}, 1)
    assert isinstance(found, WorkerLost) == restarts and str(error) in str(found)
    assert str(found).startswith(f"Worker 1 (pid 11 on node-b) {'had a fault on GPU 3: ' if restarts else 'failed'}")


def test_an_assert_that_made_nccls_watchdog_abort_does_not_restart(tmp_path):
    said = (
        "  what():  Process group watchdog thread terminated with exception: CUDA error: device-side assert triggered"
    )
    (tmp_path / "log").write_text("\n".join([said, *["frame"] * 30]))
    found = diagnose({0: Failure("died", "")}, {}, [WorkerInfo("a", log=str(tmp_path / "log"))], {"a"}, 1)
    assert not isinstance(found, WorkerLost) and "device-side assert" in str(found)


def test_the_transport_is_read_from_nccls_log(tmp_path, monkeypatch):
    paths = [
        "[send] via NET/IB/0/GDRDMA",
        "via P2P/CUMEM",
        "[receive] via NET/Socket/0",
        "via NET/IB/1(0)/GDRDMA/Shared",
    ]
    log = tmp_path / f"{probes.NCCL_LOG}-{os.getpid()}"
    log.write_text("".join(f"n:1:2 [0] NCCL INFO Channel 00/0 : 0[0] -> 8[0] {path}\n" for path in paths))
    monkeypatch.setenv("NCCL_DEBUG_FILE", str(tmp_path / f"{probes.NCCL_LOG}-%p"))
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "=eth0")
    assert probes.transport("nccl") == ["nccl on eth0", "NET/IB/GDRDMA", "NET/Socket", "P2P"] and not log.exists()


def test_the_sigterm_after_a_drain_does_not_cut_the_save_short(monkeypatch):
    monkeypatch.setattr("raymoe.signals.ECHO_S", -1)
    with Signals() as signals, signals.deferred():
        signals.note(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
        assert not signals.out_of_patience(1000)
        signal.raise_signal(signal.SIGTERM)
        assert signals.out_of_patience(1000)


def test_an_error_that_follows_from_a_death_is_not_taken_for_the_users():
    failures = {0: Failure("raised", "EOFError"), 1: Failure("died", "it crashed.")}
    assert repr(diagnose(failures, {}, WORKERS, {"a", "b"}, 1)) == repr(
        WorkerLost("Worker 1 (pid 11 on node-b) died: it crashed.")
    )
    assert str(diagnose(failures, {}, WORKERS, {"a"}, 1)) == "Worker 1 (pid 11 on node-b) was lost with its node."


def test_a_mistake_that_only_one_node_finds_names_that_node():
    error = diagnose({1: Failure("config", "No such module.")}, {0: "waits"}, WORKERS, {"a", "b"}, 1)
    assert repr(error) == repr(ConfigError("On node-b: No such module."))
    here = [dataclasses.replace(worker, node_name=None) for worker in WORKERS]
    assert str(diagnose({1: Failure("config", "No such module.")}, {}, here, {"a", "b"}, 1)) == "No such module."


def exchange_with_a_flipped_bit():
    import sys
    from unittest import mock

    real = dist.all_to_all_single

    def faulty(received, sent):
        real(received, sent)
        if dist.get_rank() == 0:
            received[1, -1] ^= 1 << 40

    ray = SimpleNamespace(get_runtime_context=lambda: SimpleNamespace(get_node_id=lambda: "ab"[dist.get_rank()]))
    with mock.patch.object(dist, "all_to_all_single", faulty), mock.patch.dict(sys.modules, ray=ray):
        return probes.exchange(CPU, None, bool)


@pytest.mark.slow
def test_the_doctors_all_to_all_finds_one_flipped_bit_and_names_both_ends(workers):
    rows = {"a": Row("node-a"), "b": Row("node-b")}
    note_exchange(rows, workers(2).run(exchange_with_a_flipped_bit))
    assert (rows["a"].faults, rows["b"].faults) == (["it received wrong numbers from node-b."], [])


def test_a_signal_that_lands_in_a_finalizer_still_interrupts(monkeypatch):
    class Signalled:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    printed = []
    monkeypatch.setattr(sys, "unraisablehook", printed.append)
    with pytest.raises(Interrupted) as caught, Signals():
        Signalled()
        for _ in range(3000):
            time.sleep(0.01)
    assert (caught.value.number, printed, sys.unraisablehook) == (signal.SIGTERM, [], printed.append)
