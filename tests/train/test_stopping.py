"""Training with no Ray saves however it is stopped, and does not need its output."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from raymoe.config import TrainingError
from raymoe.output import tell
from raymoe.signals import ECHO_S, STOPS
from raymoe.train import Interrupted, train
from raymoe.train.events import Logged
from tests.launch.commands import eventually
from tests.runs import SMALL, small
from tests.whole_runs import curve, saved_steps

RARELY = {"train.steps": 1000, "checkpoint.every": 10**6, "eval.every": 10**6}


def train_until(text, folder, action, steps=1000):
    def report(event):
        if isinstance(event, Logged) and event.record["step"] == 2:
            action()

    return train(small(RARELY, {"data.path": str(text), "run.dir": str(folder), "train.steps": steps}), report)


def send(*numbers):
    for index, number in enumerate(numbers):
        time.sleep(ECHO_S + 0.01 if index else 0)
        signal.raise_signal(number)


@pytest.fixture(autouse=True)
def _default_handlers():
    """A shell ignores SIGQUIT for a command in the background."""
    before = {number: signal.signal(number, signal.SIG_DFL) for number in STOPS}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("names", ["INT", "QUIT", "USR2", "XCPU", "HUP HUP", "USR1 TERM", "TERM TERM"])
def test_a_signal_saves_and_the_callers_handlers_come_back(text, tmp_path, names):
    numbers = [signal.Signals[f"SIG{name}"] for name in names.split()]
    signal.signal(signal.SIGTERM, print)
    with pytest.raises(Interrupted) as caught:
        train_until(text, tmp_path, lambda: send(*numbers))
    assert (caught.value.code, caught.value.orderly, saved_steps(tmp_path)) == (128 + numbers[0], True, [3])
    assert [signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGHUP)] == [print, signal.SIG_DFL]


def test_a_second_ctrl_c_ends_at_once(text, tmp_path):
    with pytest.raises(Interrupted) as caught:
        train_until(text, tmp_path, lambda: send(signal.SIGINT, signal.SIGINT))
    assert (caught.value.orderly, len(curve(tmp_path))) == (False, 2)


def test_nohup_and_a_programs_own_use_of_a_signal_are_left_alone(text, tmp_path):
    heard = []
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGUSR1, lambda number, _: heard.append(number))
    record = train_until(text, tmp_path, lambda: send(signal.SIGHUP) or send(signal.SIGUSR1), steps=4)
    assert (record["step"], heard) == (4, [signal.SIGUSR1])


def lose_the_log():
    raise BrokenPipeError


@pytest.mark.parametrize(("fail", "error"), [(lose_the_log, BrokenPipeError), (lambda: {}["loss"], KeyError)])
def test_an_error_in_report_comes_after_a_save_also_off_the_main_thread(text, tmp_path, fail, error):
    with ThreadPoolExecutor(1) as pool, pytest.raises(error):
        pool.submit(train_until, text, tmp_path, fail).result()
    assert saved_steps(tmp_path) == [3]


def stopped_on_the_first(text, folder, by_signal):
    try:
        train_until(text, folder, lambda: send(signal.SIGTERM) if by_signal else lose_the_log())
    except (Interrupted, TrainingError, BrokenPipeError) as error:
        dist.barrier()
        return getattr(error, "code", type(error))


@pytest.mark.parametrize(("by_signal", "ends"), [(True, [143, 143]), (False, [BrokenPipeError, TrainingError])])
def test_what_stops_one_process_saves_and_is_raised_in_all(workers, text, tmp_path, by_signal, ends):
    assert workers(2).run(stopped_on_the_first, text, tmp_path, by_signal) == ends
    assert saved_steps(tmp_path) == [3]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="it stands for a full disk")
def test_lost_output_neither_stops_the_function_nor_stays_to_fail_later(text, tmp_path, monkeypatch):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:  # closing it would raise for unwritten text
        patch.setattr(sys, "stdout", full)
        patch.setattr(sys, "stderr", full)
        tell("as the tokeniser does")
        assert train(small({"data.path": str(text), "run.dir": str(tmp_path), "train.steps": 2}))["step"] == 2


@pytest.mark.slow
def test_the_command_outlives_its_log_and_saves_on_sigterm(text, tmp_path):
    keys = SMALL | RARELY | {"data.path": text, "run.dir": tmp_path, "train.steps": 10**6}
    command = [sys.executable, "-m", "raymoe.train", *(f"{name}={value}" for name, value in keys.items())]
    with subprocess.Popen(["sh", "-c", 'exec "$@" 2>&-', "sh", *command], stdout=subprocess.PIPE) as process:
        try:
            assert b"parameters" in process.stdout.readline()
            process.stdout.close()
            assert eventually((tmp_path / "metrics.jsonl").exists)
            lost_at = len(curve(tmp_path))
            assert eventually(lambda: len(curve(tmp_path)) > lost_at + 3)
            process.terminate()
            assert process.wait(60) == 143
        finally:
            process.kill()
    assert saved_steps(tmp_path) == [curve(tmp_path)[-1]["step"]]
