"""Runs `launch` as a user does: in a process group of its own, with an empty home and no W&B key."""

import contextlib
import json
import os
import subprocess
import sys
import time

import psutil

from raymoe.cluster import head

SMALL = ["model.layers=2", "model.width=32", "model.seq_len=32", "model.moe.hidden=32", "model.moe.experts=4"]
TEXT = "".join(f"{number} bottles stand on the wall, and one of them falls down.\n" for number in range(400))
PATIENCE_S = 300


def environment(folder):
    (folder / "home").mkdir(exist_ok=True)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB_", "RAY_", "GLOO_"))}
    return inherited | {"HOME": str(folder / "home"), "NETRC": str(folder / "no-netrc"), "CUDA_VISIBLE_DEVICES": ""}


def command_of(process):
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:  # a compiler, or an idle worker of Ray's
        return []


class Launch:
    def __init__(self, folder, *arguments, program=(sys.executable, "-m", "raymoe_launch"), env=()):
        self.lines, self.descendants = [], set()
        self.process = subprocess.Popen(
            [*program, "train", *arguments],
            cwd=folder,
            env=environment(folder) | dict(env),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.__exit__(None, None, None)

    def read_until(self, text):
        for line in self.process.stdout:
            self.lines.append(line.rstrip())
            if text in line:
                self.note_descendants()
                return
        raise AssertionError(f"{text!r} never came:\n{self.output}")

    def note_descendants(self):
        self.descendants |= set(psutil.Process(self.process.pid).children(recursive=True))

    def heads(self):
        return [each for each in self.descendants if head.__file__ in command_of(each)]

    def send(self, number):
        os.killpg(self.process.pid, number)  # as a terminal does

    def send_to_all(self, number):
        """As Slurm and systemd do."""
        self.note_descendants()
        for process in [*self.descendants, self.process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def finish(self):
        if not self.process.stdout.closed:
            self.lines += self.process.stdout.read().splitlines()
        self.code = self.process.wait(PATIENCE_S)
        return self

    @property
    def output(self):
        return "\n".join(self.lines)

    def survivors(self):
        alive = []
        for process in self.descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process.name())
        return alive


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def read_wandb(run_dir):
    """The records of the one offline run in the folder, by type."""
    (file,) = run_dir.glob("wandb/offline-run-*/*.wandb")
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", str(file)]
    env = environment(run_dir) | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    records = {}
    for line in subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout.splitlines():
        record = json.loads(line)
        records.setdefault(record["type"], []).append(record[record["type"]])
    return records
