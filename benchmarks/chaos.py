"""Kills a worker, a node or the driver at seeded moments, and compares the weights with those of an unbroken run."""

import contextlib
import os
import queue
import random
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from benchmarks.result import Result, Row, Target
from benchmarks.workloads import Keys, Options
from raymoe.inference import load_model
from raymoe.run.saved import read_run
from raymoe.run.store import CheckpointStore
from tests.cluster.nodes import Nodes

KINDS = ("worker", "node", "driver")
KEYS: Keys = {
    "cluster.workers": 2,
    "cluster.threads": 1,
    "cluster.device": "cpu",
    "parallel.expert": 2,
    "model.layers": 2,
    "model.width": 32,
    "model.seq_len": 32,
    "model.moe.experts": 4,
    "model.moe.hidden": 32,
    "model.moe.bias_rate": 0.001,  # state beside the weights and moments
    "model.dropout": 0.1,
    "train.global_batch": 8,
    "train.log_every": 1,
    "train.peak_tflops": 1,
    "checkpoint.every": 5,
    "eval.every": 50,
    "eval.sequences": 8,
    "wandb.mode": "offline",
}
STEPS_APART, STEPS_AFTER = 20, 80
PATIENCE_S = 300


@dataclass(frozen=True)
class Moment:
    kind: str
    step: int  # the kill comes after this one is logged
    delay_s: float
    during_save: bool
    victim: int


def run(options: Options) -> Result:
    kills = 3 if options.quick else 30
    with Nodes() as nodes:
        rows = compare(moments(kills), options.scratch, nodes)
    seconds = {kind: [row["seconds"] for row in rows if row["killed"] == kind] for kind in KINDS}
    by_kind: list[Row] = [
        {"killed": kind, "times": len(each), "median s": statistics.median(each), "worst s": max(each)}
        for kind, each in seconds.items()
    ]
    targets = [
        Target(f"From a killed {kind} to the next step, at worst", max(seconds[kind]), "at most", 15, " s")
        for kind in ("worker", "node")
    ]
    notes = [
        f"A head and three one-core nodes, of which one is spare, with `{' '.join(_arguments(KEYS))}`. Of {kills}"
        f" SIGKILLs, {sum(row['during a save'] for row in rows)} came while a checkpoint had a folder and no manifest."
        " After a killed driver, the same command is run again. The last weights and each step's loss equal those of"
        " an unbroken run, bit for bit."
    ]
    return Result(notes, {"From the kill to the next step": by_kind, "Each kill": rows}, targets)


def moments(kills: int, seed: int = 0) -> list[Moment]:
    """The kinds come equally often, and two in five of each kind come during a save."""
    rng = random.Random(seed)
    plan = [(KINDS[index % 3], index % 5 < 2) for index in range(kills)]
    rng.shuffle(plan)
    return [
        Moment(kind, index * STEPS_APART + rng.randint(1, STEPS_APART), rng.uniform(0, 0.03), saving, rng.randrange(2))
        for index, (kind, saving) in enumerate(plan)
    ]


def compare(plan: list[Moment], folder: Path, nodes: Nodes) -> list[Row]:
    """Trains `folder`/unbroken and `folder`/broken, and raises unless they end alike. Returns a row for each kill."""
    steps = plan[-1].step + STEPS_AFTER
    (folder / "text").write_text("".join(f"{number} times 7 is {7 * number}.\n" for number in range(3000)))
    keys = KEYS | {"cluster.address": nodes.address, "data.path": folder / "text", "train.steps": steps}
    with Driver(nodes, folder / "unbroken", keys | {"wandb.mode": "disabled"}) as driver:
        driver.finish()
    nodes.add("spare")
    try:
        with Driver(nodes, folder / "broken", keys) as driver:
            rows = [_strike(moment, driver, nodes) for moment in plan]
            driver.finish()
    finally:
        nodes.kill("spare")
    runs = [read_run(folder / name) for name in ("unbroken", "broken")]
    curves = [[(each["step"], each["loss"], each.get("val_loss")) for each in saved.records()] for saved in runs]
    if curves[0] != curves[1] or [point[0] for point in curves[1]] != list(range(1, steps + 1)):
        raise AssertionError("metrics.jsonl does not hold the unbroken run's steps, each once.")
    expected, found = (load_model(saved).model.state_dict() for saved in runs)
    if unequal := [name for name in expected if not torch.equal(expected[name], found[name])]:
        raise AssertionError(f"These differ from the unbroken run's: {unequal}")
    return rows


class Driver:
    """`launch train`, with the time at which each of its lines came."""

    def __init__(self, nodes: Nodes, run_dir: Path, keys: Keys) -> None:
        self.run_dir, self.step, self.lines = run_dir, 0, []
        self._command = [sys.executable, "-u", "-m", "raymoe_launch", "train", *_arguments(keys), f"run.dir={run_dir}"]
        self._nodes = nodes
        self.start()

    def __enter__(self) -> "Driver":
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def start(self) -> None:
        self._process = subprocess.Popen(
            self._command,
            cwd=self._nodes.desk,
            env=os.environ | self._nodes.credentials,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._arrivals: queue.SimpleQueue[tuple[float, str | None]] = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=(self._process.stdout, self._arrivals), daemon=True).start()

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def read_until(self, pattern: str) -> float:
        while True:
            came, line = self._arrivals.get(timeout=PATIENCE_S)
            if line is None:
                raise RuntimeError("\n".join([f"The driver ended before {pattern!r}:", *self.lines[-40:]]))
            self.lines.append(line)
            if logged := re.match(r"step +(\d+)/", line):
                self.step = int(logged[1])
            if re.search(pattern, line):
                return came

    def finish(self) -> None:
        self.read_until("^Finished")
        if code := self._process.wait(PATIENCE_S):
            raise RuntimeError(f"The driver finished, and then exited with {code}.")

    @staticmethod
    def _listen(stream, arrivals) -> None:
        with stream:
            for line in stream:
                arrivals.put((time.perf_counter(), line.rstrip()))
        arrivals.put((time.perf_counter(), None))


def _strike(moment: Moment, driver: Driver, nodes: Nodes) -> Row:
    while driver.step < moment.step:
        driver.read_until("^step")
    time.sleep(moment.delay_s)
    workers, store = nodes.workers(), CheckpointStore(driver.run_dir)
    victim = workers[moment.victim]
    node = nodes.holding(victim.pid)
    deadline = time.monotonic() + PATIENCE_S
    while time.monotonic() < deadline:
        with _frozen(workers):  # so that the save cannot end between the look and the kill
            saving = any(not store.is_committed(step) for step in store.steps()[:1])
            if saving or not moment.during_save:
                killed = time.perf_counter()
                {"worker": victim.kill, "node": lambda: nodes.kill(node), "driver": driver.kill}[moment.kind]()
                break
        time.sleep(0.001)
    else:
        raise RuntimeError("No save was seen under way.")
    if moment.kind == "driver":
        driver.start()
    driver.read_until("^Run folder" if moment.kind == "driver" else "Restarting")
    seconds = driver.read_until("^step") - killed
    row = {"killed": moment.kind, "during a save": saving, "went on with step": driver.step, "seconds": seconds}
    if lingering := {*workers} & {*nodes.workers()}:
        raise AssertionError(f"Workers outlived a killed {moment.kind}: {lingering}")
    if moment.kind == "node":
        with _frozen(nodes.workers()):  # or the training would run past the next moments
            nodes.add(node)
    return row


@contextlib.contextmanager
def _frozen(processes: list[psutil.Process]) -> Iterator[None]:
    for process in processes:
        process.suspend()
    while any(process.status() != psutil.STATUS_STOPPED for process in processes):
        time.sleep(0.0002)
    try:
        yield
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


def _arguments(keys: Keys) -> list[str]:
    return [f"{name}={value}" for name, value in keys.items()]
