"""Kills a run at each change that it makes to its folder, and resumes it.

Each victim is forked from the caller, which is far quicker than to import torch again.
"""

import itertools
import os
import signal
import sys

import torch

from raymoe.run.store import CheckpointStore
from tests.whole_runs import assert_same_bits, curve, run, saved_steps, saved_tensors, started_at

KEYS = {"model.layers": 1, "train.steps": 3, "checkpoint.every": 2, "checkpoint.keep": 1, "eval.sequences": 2}
KEYS |= {"model.moe.bias_rate": 0.01, "model.dropout": 0.1}


def survives(text, folder, moment):
    if (victim := os.fork()) == 0:
        moments = itertools.count()

        def kill_in_time(event, _):
            if event in ("os.rename", "os.remove", "os.rmdir") and (folder / "checkpoints").exists():  # noqa: SIM102
                if next(moments) == moment:
                    os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(kill_in_time)
        run(text, folder, KEYS)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(victim, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status == 0


def kill_at_every_moment(text, root):
    """Returns the steps from which the victims went on. The caller must be safe to fork."""
    torch.set_num_threads(1)
    run(text, root / "whole", KEYS)
    starts = set()
    for moment in itertools.count():
        if survives(text, folder := root / str(moment), moment):
            break
        committed = [info.step for info in CheckpointStore(folder).infos()]
        assert set(committed) <= {record["step"] for record in curve(folder)}, "a checkpoint is ahead of the metrics"
        assert started_at(run(text, folder, KEYS)) == max(committed, default=0)
        assert curve(folder) == curve(root / "whole")
        assert_same_bits(saved_tensors(folder, 3), saved_tensors(root / "whole", 3))
        assert saved_steps(folder) in ([3], [2, 3])
        starts.add(max(committed, default=0))
    return sorted(starts)
