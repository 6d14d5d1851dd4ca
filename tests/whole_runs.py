"""Trains small runs through the Python entry point, and reads what they leave."""

import json
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from raymoe.storage import StoragePath
from raymoe.train import train
from raymoe.train.events import Logged, Notice, Started
from tests.runs import small

RESULT = ("step", "loss", "aux_loss", "grad_norm", "lr", "val_loss")


class Crash(BaseException):
    """Ends a run at once, where an Exception in `report` would make it save."""


def run(text, folder, changes=(), crash_at=None):
    events = []

    def report(event):
        events.append(event)
        if isinstance(event, Logged) and event.record["step"] == crash_at:
            raise Crash

    defaults = {"data.path": str(text), "run.dir": str(folder), "checkpoint.every": 4, "eval.every": 5}
    train(small(defaults, {"data.packing": False, "model.moe.capacity_factor": 1.0}, dict(changes)), report)
    return events


def curve(folder):
    lines = (StoragePath(folder) / "metrics.jsonl").read_bytes().splitlines()
    return [{name: value for name, value in json.loads(line).items() if name in RESULT} for line in lines]


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def started_at(events):
    return next(event.step for event in events if isinstance(event, Started))


def notices(events):
    return " ".join(event.text for event in events if isinstance(event, Notice))


def checkpoint(folder, step):
    return Path(folder, "checkpoints", f"step-{step:08d}")


def saved_steps(folder):
    return [int(each.name.removeprefix("step-")) for each in (StoragePath(folder) / "checkpoints").children()]


def saved_tensors(folder, step):
    """As PyTorch's own reader finds them."""
    reader = dcp.FileSystemReader(checkpoint(folder, step))
    described = reader.read_metadata().state_dict_metadata
    state = {name: torch.empty(each.size, dtype=each.properties.dtype) for name, each in described.items()}
    with warnings.catch_warnings(action="ignore"):
        dcp.load(state, storage_reader=reader, no_dist=True)
    return state


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
