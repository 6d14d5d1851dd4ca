"""What Ray costs: `launch train` against the same loop under torchrun, and the wait for the first step."""

import re
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from benchmarks.result import Plot, Result, Row, Target
from benchmarks.timing import Timing
from benchmarks.workloads import Keys, Options
from raymoe.run.history import History

RAY, TORCHRUN = "launch train", "torchrun"
COMMANDS = {
    RAY: "-m raymoe_launch train",
    TORCHRUN: "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2 -m raymoe.train",
}
KEYS = {
    "cluster.workers": 2,
    "cluster.threads": 1,
    "cluster.device": "cpu",
    "parallel.expert": 2,
    "eval.sequences": 16,
    "wandb.mode": "offline",
}


def run(options: Options) -> Result:
    rounds, starts, steps, window = (1, 1, 5, 1) if options.quick else (4, 3, 80, 10)
    keys = KEYS | ({"model.layers": 1, "model.seq_len": 8} if options.quick else {})
    rows: list[Row] = []
    windows: dict[str, list[float]] = {name: [] for name in COMMANDS}
    for turn in range(rounds):
        for name in list(COMMANDS)[:: -1 if turn % 2 else 1]:
            lines, loss = _launch(name, keys | {"train.steps": steps, "train.log_every": window}, options.scratch)
            # Start-up comes before the first line, and validation before the last.
            seconds = [(later - earlier) / window for earlier, later in pairwise(lines[:-1])]
            windows[name] += seconds
            step = Timing.of(seconds)
            rows.append({"launch": turn + 1, "command": name, "step": step, "ms": 1000 * step.median, "loss": loss})
    if len({row["loss"] for row in rows}) > 1:
        raise AssertionError(f"The launches ended with different losses: {rows}")
    waits = [
        _launch(RAY, keys | {"train.steps": 2, "train.log_every": 1}, options.scratch)[0][0] for _ in range(starts)
    ]

    pooled = {name: Timing.of(seconds) for name, seconds in windows.items()}
    targets = [
        Target("Step time on Ray against torchrun", pooled[RAY].median / pooled[TORCHRUN].median, "at most", 1.02),
        Target("From the command to its first step", statistics.median(waits), "at most", 15, " s"),
    ]
    tables = {
        "All launches": [{"command": name, "step": timing} for name, timing in pooled.items()],
        "Step time in each launch": rows,
        "From the command to its first step": [{"launch": n, "seconds": wait} for n, wait in enumerate(waits, 1)],
    }
    notes = [
        f"The default model and text, with `{' '.join(_arguments(keys))}`, for {steps} steps. Times are taken from"
        f" outside, between the lines printed every {window} steps, so they include logging and the driver. Every"
        " launch ends with the same loss, bit for bit, and builds its own token cache."
    ]
    return Result(notes, tables, targets, [Plot("lines", "Step time in each launch", "launch", "ms", "command")])


def _arguments(keys: Keys) -> list[str]:
    return [f"{name}={value}" for name, value in keys.items()]


def _launch(name: str, keys: Keys, scratch: Path) -> tuple[list[float], float]:
    """The seconds from the start to each logged step's line, and the last loss."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        command = [sys.executable, "-u", *COMMANDS[name].split(), *_arguments(keys | {"run.dir": folder})]
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
            lines = [(time.perf_counter() - start, line) for line in process.stdout or ()]
        if process.returncode:
            raise RuntimeError(f"{name} failed:\n{''.join(line for _, line in lines)}")
        loss = History(Path(folder)).last()["loss"]
    return [seconds for seconds, line in lines if re.match(r"step +\d", line)], loss
