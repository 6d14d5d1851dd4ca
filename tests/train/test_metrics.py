"""Where a step's time goes, on clocks that move only when a test says so."""

import copy
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from raymoe.parallel import meter
from raymoe.run.checkpoint import Checkpoints
from raymoe.run.history import HistoryWriter
from raymoe.train import train
from raymoe.train.optimizer import ShardedOptimizer
from raymoe.train.trainer import Trainer
from tests.runs import small

SECONDS = {
    (Trainer, "micro_batches"): 1,
    (Trainer, "forward"): 10,
    (torch.Tensor, "backward"): 20,
    (ShardedOptimizer, "step"): 3,
    (Trainer, "seed_randomness"): 0.5,
    (Trainer, "validate"): 100,
    (Checkpoints, "save"): 7,
    (HistoryWriter, "append"): 4,
}
WORK = {"step_s/data": 1, "step_s/forward": 20, "step_s/backward": 40, "step_s/update": 3, "step_s/other": 0.5}


def timed_run(text, folder, keys, seconds):
    """The record of steps 3 and 4, of two micro-batches each, if only the calls in `seconds` take time."""
    clock = [0.0]

    def slowed(function, cost):
        def call(*arguments, **options):
            clock[0] += 0 if options.get("async_op") else cost
            return function(*arguments, **options)

        return call

    keys = keys | {"train.steps": 4, "train.log_every": 2, "train.global_batch": 4, "eval.sequences": 2}
    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(meter, "time", SimpleNamespace(perf_counter=lambda: clock[0])))
        for (holder, name), cost in seconds.items():
            patches.enter_context(mock.patch.object(holder, name, slowed(getattr(holder, name), cost)))
        return train(small({"data.path": str(text), "run.dir": str(folder)}, keys), lambda event: None)


def times(record):
    return {name: value for name, value in record.items() if name.startswith(("step_s", "pause_s")) and value}


def test_each_part_has_its_own_time_and_a_step_is_their_sum(text, tmp_path):
    record = timed_run(text, tmp_path, {"train.micro_batch": 2}, SECONDS)
    assert times(record) == WORK | {"step_s": 64.5, "pause_s/validation": 50, "pause_s/saving": 7, "pause_s/logging": 2}
    assert record["tokens_per_s"] == 4 * 16 / 64.5 and "step_s/barrier" not in record


def where_one_waits(text, folder, keys, call):
    return timed_run(text, folder, keys, SECONDS | {(dist, call): 1000 * dist.get_rank()})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "call", "part", "calls"),
    [
        (
            {"parallel.expert": 2, "train.micro_batch": 1, "model.layers": 1},
            "all_to_all_single",
            "step_s/all_to_all",
            2,
        ),
        ({"parallel.pipeline": 2, "train.micro_batch": 2}, "recv", "step_s/pipeline", 2),
    ],
)
def test_waits_leave_the_pass_that_they_are_in_but_not_a_validation(keys, call, part, calls, workers, text, tmp_path):
    record = workers(2).run(where_one_waits, text, tmp_path, keys | {"cluster.workers": 2}, call)[0]
    of_a_step = {name: value for name, value in times(record).items() if name.startswith("step_s")}
    assert of_a_step == WORK | {part: 500 * calls, "step_s": 64.5 + 500 * calls}
    assert (record["worker0/wait_s"], record["worker1/wait_s"]) == (0, 1000 * calls)
    assert record["pause_s/validation"] == (100 + 1000 / 2) / 2


class Stream:
    """A GPU that gets to its work only when the host waits for it."""

    def __init__(self):
        self.queued, self.reached, self.waits = 0.0, -1.0, 0

    def event(self, enable_timing):
        def synchronize():
            self.reached, self.waits = event.at, self.waits + 1

        def elapsed_time(end):
            assert end.query()
            return 1000 * (end.at - event.at)

        event = SimpleNamespace(synchronize=synchronize, elapsed_time=elapsed_time)
        event.record, event.query = lambda: setattr(event, "at", self.queued), lambda: event.at <= self.reached
        return event


def test_on_a_gpu_the_times_are_the_streams_and_only_taking_them_waits(monkeypatch):
    stream, clock = Stream(), meter.Meter()
    monkeypatch.setattr(torch.cuda, "Event", stream.event)
    clock.start_clock(torch.device("cuda"))
    for _ in range(2):
        with clock.timing("backward"):
            stream.queued += 2
            with clock.timing("gradient_sync"):
                stream.queued += 5
        with clock.timing("update"):
            stream.queued += 1
    assert not stream.waits and not any(copy.deepcopy(clock).take_seconds().values())
    assert clock.take_seconds() == {"backward": 4, "gradient_sync": 10, "update": 2, "other": 0} and stream.waits == 1
