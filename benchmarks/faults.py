"""Strikes a running `launch train` with one fault at a time, and raises unless it strikes and is met as documented."""

import contextlib
import ctypes
import errno
import os
import queue
import random
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from benchmarks.result import Row
from benchmarks.workloads import Keys
from raymoe.run.store import CheckpointStore
from raymoe.storage import StoragePath
from tests.cluster.nodes import Nodes
from tests.s3 import LOSSES

PATIENCE_S = 300
OUTAGE_S = 28  # longer than a request's tries last
CLONE_NEWNS = 0x20000
STARTED = "active, in|^Going on from|^Starting again"
# What is lost. Every save makes each of the first requests, and every start each of the second.
OF_A_SAVE = ("PUT .*distcp", "PUT .*manifest", "PUT .*index", "PUT .*metrics", "lease", "turn", "prefix=", "DELETE ")
OF_A_START = ("prefix=", "run.json", "tokens", "GET .*manifest", "GET .*index", "GET .*distcp", "GET .*metrics")


@dataclass(frozen=True)
class Fault:
    name: str  # of a method of Striker
    moment: Literal["step", "save", "start"]  # the last is within the recovery from the fault before
    step: int  # it comes once this one is logged
    seed: int


class Driver:
    """`launch train`, with the time at which each of its lines came."""

    def __init__(self, nodes: Nodes, keys: Keys, environment: dict[str, str]) -> None:
        self.nodes, self.folder = nodes, StoragePath(keys["run.dir"])
        self.step = self.furthest = 0
        self.lines: list[str] = []
        self._command = [sys.executable, "-u", "-m", "raymoe_launch", "train", *arguments(keys)]
        self._environment = os.environ | nodes.credentials | environment
        self.start()

    def __enter__(self) -> "Driver":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.process.kill()
        self.process.wait()
        if error:
            error.add_note("\n".join(["The driver's last lines:", *self.lines[-60:]]))

    def start(self) -> None:
        self.process = subprocess.Popen(
            self._command,
            cwd=self.nodes.desk,
            env=self._environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # which `nohup` would have it ignore
        )
        self._arrivals: queue.SimpleQueue[tuple[float, str | None]] = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=(self.process.stdout, self._arrivals), daemon=True).start()

    def read_until(self, pattern: str) -> float:
        while self._read() is not None:
            if re.search(pattern, self.lines[-1]):
                return self._came
        raise AssertionError(f"The command ended, with {self.process.wait()}, before {pattern!r}.")

    def read_what_came(self) -> None:
        while not self._arrivals.empty():
            self.read_until("")

    def ends(self, codes: tuple[int, ...], pattern: str) -> None:
        first = len(self.lines)
        while self._read() is not None:
            pass
        said = "\n".join(self.lines[first:])
        if (code := self.process.wait()) not in codes or not re.search(pattern, said, re.MULTILINE):
            raise AssertionError(f"The command ended with {code}, and not with one of {codes} after {pattern!r}.")

    def _read(self) -> str | None:
        self._came, line = self._arrivals.get(timeout=PATIENCE_S)
        if line is not None:
            self.lines.append(line)
            if logged := re.match(r"step +(\d+)/", line):
                self.step = int(logged[1])
                self.furthest = max(self.furthest, self.step)
        return line

    @staticmethod
    def _listen(stream, arrivals) -> None:
        with stream:
            for line in stream:
                arrivals.put((time.perf_counter(), line.rstrip()))
        arrivals.put((time.perf_counter(), None))


class Losses:
    """Decides what the proxy before the store loses."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.arm("", LOSSES[0], 0)

    def arm(self, pattern: str, loss: str, count: int | None) -> None:
        """The next `count` requests that match. With None, the first that does and all after it."""
        with self._lock:
            self._pattern, self._loss, self._count, self.lost = pattern, loss, count, 0

    def __call__(self, request: bytes) -> str | None:
        with self._lock:
            is_down = self._count is None and self.lost
            if not is_down and (self.lost == self._count or not re.search(self._pattern, _first_line(request))):
                return None
            self.lost += 1
            return self._loss


class Striker:
    """A fault's method returns once the recovery has begun, and says whether that takes new workers."""

    def __init__(self, driver: Driver, losses: Losses) -> None:
        self._driver, self._nodes, self._losses = driver, driver.nodes, losses
        self._store = CheckpointStore(driver.folder)
        self._workers: list[psutil.Process] = []
        self._booting: list[str] = []
        self._start_s = 1.0  # as last seen

    def strike(self, fault: Fault, recover: bool) -> Row:
        """Without `recover`, the next fault comes as the workers start."""
        driver, self._fault, self._rng = self._driver, fault, random.Random(fault.seed)
        self._detail = ""
        if fault.moment != "start":
            self._reach(max(fault.step, driver.furthest + 1))
            self._workers = []
        first = len(driver.lines)
        _wait(lambda: len({*self._nodes.workers()} - {*self._workers}) == 2, "Two new workers")
        self._workers = [each for each in self._nodes.workers() if each not in self._workers]
        self._victim = self._rng.choice(self._workers)
        restarts = getattr(self, fault.name)()
        seconds = self._recover(restarts) if recover else None
        told = [line for line in driver.lines[first:] if not line.startswith("step")]
        if any("Traceback" in line for line in told):
            raise AssertionError("A fault of the machines was told by a traceback.")
        return {
            "fault": fault.name,
            "during": self._during,
            "detail": self._detail,
            "restarts": sum("Restarting (" in line for line in told),
            "seconds": seconds,
        }

    def kill_worker(self) -> bool:
        self._at_the_moment(self._victim.kill)
        self._driver.read_until(r"died.* Restarting")
        return True

    def kill_node(self) -> bool:
        self._await_spare()
        node = self._nodes.holding(self._victim.pid)
        self._at_the_moment(lambda: self._nodes.kill(node))
        self._booting.append(self._nodes.add(node, wait=False))  # as the next spare
        self._driver.read_until("Restarting")
        return True

    def kill_driver(self) -> bool:
        self._at_the_moment(self._driver.process.kill)
        self._driver.ends((-signal.SIGKILL,), "")
        return self._run_again()

    def sighup_worker(self) -> bool:
        self._at_the_moment(lambda: self._victim.send_signal(signal.SIGHUP))
        self._driver.read_until(f"pid {self._victim.pid} .*got SIGHUP" + "|died" * (self._fault.moment == "start"))
        _wait(lambda: self._victim not in self._nodes.workers(), "The worker's end")  # it may have a step to take first
        self._driver.read_what_came()
        return True

    def sighup_driver(self) -> bool:
        self._at_the_moment(lambda: self._driver.process.send_signal(signal.SIGHUP))
        self._driver.ends((128 + signal.SIGHUP,), "^Stopped" + ", and saved" * (self._fault.moment != "start"))
        return self._run_again()

    def stall(self) -> bool:
        """The worker wakes once it has been given up, if it is still there."""
        self._at_the_moment(self._victim.suspend, thaw=False)
        self._driver.read_until(f"pid {self._victim.pid} .*hung.* Restarting")
        with contextlib.suppress(psutil.NoSuchProcess):
            self._victim.resume()
        return True

    def pause(self) -> bool:
        """A stall that ends within the timeout."""
        self._at_the_moment(self._victim.suspend, thaw=False)
        time.sleep(seconds := self._rng.uniform(0.5, 3))
        if self._victim.status() != psutil.STATUS_STOPPED:
            raise AssertionError("The worker did not stand still.")
        self._victim.resume()
        self._detail, self._since = f"{seconds:.1f} s", time.perf_counter()
        return False

    def full_disk(self) -> bool:
        """It is kept full, but for less room than a checkpoint needs, until the command has ended."""
        ballast, room = Path(self._driver.folder.parent / "ballast"), 4096 * self._rng.choice([0, 0, 1, 4, 16])
        self._at_the_moment(lambda: _fill(ballast, room))
        _wait(lambda: _fill(ballast, room) or self._has_ended(), "The command's end")
        self._driver.ends((1, 2), f"^Error: .*{os.strerror(errno.ENOSPC)}")
        ballast.unlink()
        self._detail, self._since = f"{room} bytes left", time.perf_counter()
        return self._run_again()

    def lose_requests(self) -> bool:
        """Fewer in a row than a request has tries."""
        loss, count = self._rng.choice(LOSSES), self._rng.randint(1, 6)
        pattern = self._arm(loss, count)
        _wait(lambda: self._losses.lost == count or self._has_ended(), "The requests", every_s=0.005)
        self._detail, self._since = f"{loss} of {count} x {pattern}", time.perf_counter()
        return False

    def outage(self) -> bool:
        pattern = self._arm("request", None)
        _wait(lambda: self._losses.lost, "The request")
        time.sleep(OUTAGE_S)
        self._detail, self._since = f"{self._losses.lost} requests, from {pattern}", time.perf_counter()
        self._losses.arm("", "request", 0)
        newest = self._newest()
        _wait(lambda: self._newest() > newest or self._has_ended(), "A save, or the end")
        if not self._has_ended():
            return False
        self._driver.ends((1, 2), "^Error: .*NETWORK_CONNECTION")
        return self._run_again()

    def finish(self) -> None:
        self._driver.ends((0,), "^Finished")
        self._await_spare()

    def _await_spare(self) -> None:
        while self._booting:
            self._nodes.wait_for(self._booting.pop())

    def _arm(self, loss: str, count: int | None) -> str:
        self._during, patterns = ("a start", OF_A_START) if self._fault.moment == "start" else ("a save", OF_A_SAVE)
        pattern = self._rng.choice(patterns)
        self._losses.arm(pattern, loss, count)
        return pattern

    def _at_the_moment(self, action: Callable[[], object], thaw: bool = True) -> None:
        lines, first, starting = self._driver.lines, len(self._driver.lines), self._fault.moment == "start"
        time.sleep(self._rng.uniform(0, self._start_s if starting else 0.03))

        def try_now() -> bool:
            with _frozen(self._workers) as frozen:  # so that the save cannot end between the look and the strike
                saving = any(not self._store.is_committed(step) for step in self._store.steps()[:1])
                if not saving and self._fault.moment == "save":
                    return False
                self._driver.read_what_came()
                began = not starting or any(line.startswith("step") for line in lines[first:])
                self._during = "a start" if not began else "a save" if saving else "a step"
                self._since = time.perf_counter()
                action()
                if not thaw:
                    frozen.remove(self._victim)
                return True

        _wait(try_now, "A save under way", every_s=0.001)

    def _run_again(self) -> bool:
        self._driver.start()
        self._driver.read_until("^Run folder")
        return True

    def _reach(self, step: int) -> None:
        while self._driver.step < step:
            self._driver.read_until("^step")

    def _recover(self, restarts: bool) -> float:
        """Seconds from the fault, or from its end if it lasts, to the next step."""
        driver, began = self._driver, time.perf_counter()
        if not restarts:
            while (came := driver.read_until("^step")) < self._since:
                pass
            newest = self._newest()  # a save that the fault has spoilt would end the command before the next
            _wait(lambda: self._newest() > newest or self._has_ended(), "The next save", every_s=0.03)
            driver.read_what_came()
            return came - self._since
        self._start_s, last = 0.8 * (driver.read_until(STARTED) - began), driver.step
        seconds = driver.read_until("^step") - self._since
        if self._fault.name.startswith("sighup") and self._fault.moment != "start" and driver.step != last + 1:
            raise AssertionError(f"It stopped at step {last}, and went on with {driver.step}.")
        if lingering := {*self._workers} & {*self._nodes.workers()}:
            raise AssertionError(f"Workers outlived their replacements' start: {lingering}")
        return seconds

    def _has_ended(self) -> bool:
        return self._driver.process.poll() is not None

    def _newest(self) -> int:
        return next(filter(self._store.is_committed, self._store.steps()), 0)


@contextlib.contextmanager
def small_disk(folder: Path, mib: int) -> Iterator[Path]:
    """A tmpfs, which only this thread and the processes that it starts from now on can see."""
    if ctypes.CDLL(None).unshare(CLONE_NEWNS):
        raise PermissionError("A disk to fill needs a mount namespace. Run this as root, or under `unshare -r`.")
    folder.mkdir()
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={mib}m", "tmpfs", folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def arguments(keys: Keys) -> list[str]:
    return [f"{name}={value}" for name, value in keys.items()]


def _fill(ballast: Path, room: int) -> None:
    disk = os.statvfs(ballast.parent)
    with contextlib.suppress(OSError), open(ballast, "ab") as stream:  # the run may take some of it first
        stream.write(bytes(max(disk.f_bavail * disk.f_frsize - room, 0)))


def _first_line(request: bytes) -> str:
    return request.partition(b"\r\n")[0].decode()


def _wait(condition: Callable[[], object], what: str, every_s: float = 0.1) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"{what} did not come in {PATIENCE_S} s.")
        time.sleep(every_s)


@contextlib.contextmanager
def _frozen(processes: list[psutil.Process]) -> Iterator[list[psutil.Process]]:
    """Those that are still in the list go on afterwards."""
    for process in (frozen := [*processes]):
        process.suspend()
    _wait(lambda: all(each.status() == psutil.STATUS_STOPPED for each in frozen), "The workers' halt", every_s=0.0005)
    try:
        yield frozen
    finally:
        for process in frozen:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()
