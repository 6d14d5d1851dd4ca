"""Keeps all writers but one out of a run's folder.

A command takes the lock: `flock` on a disk, and in a bucket a lease that it keeps renewing. Each group of workers
that it starts then gets a higher fencing token, and checks before a write that no later one was given out.
"""

import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from raymoe.config import ConfigError, TrainingError
from raymoe.migrations import read_stored, typed, write_stored
from raymoe.storage import StoragePath, lock_folder, reason

LEASE, FENCE = "lease.json", "turn.json"
RENEW_S = 2.0
EXPIRE_S = 10.0  # as watched by whoever wants the lease, so no two clocks have to agree
CONTEST_S = 0.3


@dataclass(frozen=True)
class RunLock:
    """The right to write a folder. Workers get a copy."""

    folder: StoragePath
    owner: str = field(default_factory=lambda: secrets.token_hex(8))  # the command's id, which the files call `token`
    fencing_token: int | None = None  # of the workers that have this copy. The file calls it `turn`

    def with_new_fencing_token(self) -> "RunLock":
        """For a new group of workers. One that was given up for lost may wake, and must then write nothing."""
        try:
            owner, newest = _read_fence(self.folder)
            if self.fencing_token:
                self._check_owner(owner, newest)
            write_stored(self.folder / FENCE, "turn", {"turn": newest + 1, "token": self.owner})
        except OSError as error:
            raise TrainingError(f"Could not write {self.folder / FENCE}: {reason(error)}.") from error
        return replace(self, fencing_token=newest + 1)

    def check(self) -> None:
        """Raises TrainingError if the right to write is gone.

        An `flock` stays with a folder that is moved, and a driver that was frozen or cut off can lose its lease.
        """
        if self.fencing_token:
            owner, newest = _read_fence(self.folder)
            self._check_owner(owner, newest)
            if newest > self.fencing_token:
                raise TrainingError(f"Newer workers have taken over run.dir={self.folder}, so these stop.")
        reads = (_read_lease(self.folder) or {} for _ in range(2))  # one may collide with a renewal
        if self.folder.remote and not any(lease.get("token") == self.owner for lease in reads):
            raise TrainingError(f"Another command has taken over run.dir={self.folder}, so this one stops.")

    def _check_owner(self, owner: str | None, newest: int) -> None:
        if not newest:
            raise TrainingError(f"run.dir={self.folder} or its {FENCE} was removed or moved, so this run stops.")
        if owner != self.owner:
            raise TrainingError(
                f"Another command has taken over run.dir={self.folder}, or has begun there after the folder was"
                " removed or moved, so this one stops."
            )


@contextmanager
def locked(folder: StoragePath) -> Iterator[RunLock]:
    """Raises ConfigError if the folder is in use. A folder that stays empty is not left behind."""
    if folder.remote:
        with _leased(folder) as lock:
            yield lock
    else:
        with lock_folder(Path(folder), "run.dir", refusal=str(_in_use(folder))):
            yield RunLock(folder)


@contextmanager
def _leased(folder: StoragePath) -> Iterator[RunLock]:
    lock, ending = RunLock(folder), threading.Event()
    lease = {"token": lock.owner, "host": socket.gethostname(), "pid": os.getpid()}
    # The heartbeat has a fixed width, since a reader asks for the file's size first and for its bytes later.
    lease |= {"pid_space": _pid_space(), "beat": secrets.token_hex(8)}
    try:
        _wait_for_lease(folder)
        write_stored(folder / LEASE, "lease", lease)
        time.sleep(CONTEST_S)  # of two commands that start together, the one that wrote last goes on
        lock.check()
    except TrainingError:
        raise _in_use(folder) from None
    except OSError as error:
        raise ConfigError(f"run.dir={folder} cannot be written: {reason(error)}.") from error

    def renew() -> None:
        with suppress(TrainingError):
            while not ending.wait(RENEW_S):
                with suppress(OSError):  # the store may come back
                    lock.check()
                    write_stored(folder / LEASE, "lease", lease | {"beat": secrets.token_hex(8)})

    renewer = threading.Thread(target=renew, name="raymoe-lease", daemon=True)
    renewer.start()
    try:
        yield lock
    finally:
        ending.set()
        renewer.join()
        with suppress(OSError, TrainingError):
            lock.check()
            (folder / LEASE).remove()


def _wait_for_lease(folder: StoragePath) -> None:
    """Returns once the lease is free, or its holder is dead or silent."""
    seen, deadline = _read_lease(folder) or _read_lease(folder), time.monotonic() + EXPIRE_S
    while seen is not None and not _is_dead(seen) and time.monotonic() < deadline:
        time.sleep(RENEW_S / 10)
        now = _read_lease(folder) or _read_lease(folder)  # in GCS, a read that meets a renewal finds no file
        if now is not None and now != seen:
            raise _in_use(folder, f" (pid {now.get('pid')} on {now.get('host')})")
        seen = now


def _read_lease(folder: StoragePath) -> dict[str, Any] | None:
    try:
        return read_stored(folder / LEASE, "lease")
    except ConfigError:
        raise
    except FileNotFoundError:
        return None
    except ValueError:  # damaged, so it expires like any that is not renewed
        return {}


def _read_fence(folder: StoragePath) -> tuple[str | None, int]:
    """The command that gave out the newest fencing token, and that token, which is 0 if there is none."""
    try:
        content = read_stored(folder / FENCE, "turn")
        return content["token"], typed(int, content["turn"], "turn")
    except (FileNotFoundError, NotADirectoryError, KeyError, ValueError):
        return None, 0


def _is_dead(lease: dict[str, Any]) -> bool:
    if (lease.get("host"), lease.get("pid_space")) != (socket.gethostname(), _pid_space()):
        return False
    try:
        os.kill(typed(int, lease.get("pid"), "pid"), 0)  # sends nothing
    except (OSError, ValueError, OverflowError) as error:
        return isinstance(error, ProcessLookupError)
    return False


def _pid_space() -> str | None:
    """Containers and machines may share a host name, and not their processes."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    return None


def _in_use(folder: StoragePath, holder: str = "") -> ConfigError:
    return ConfigError(f"run.dir={folder} is in use by another run{holder}. Wait for it, or use another.")
