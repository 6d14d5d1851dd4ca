"""`python head.py OPTION... FOLDER` runs `ray start`, prints the address, and ends Ray when its stdin closes.

The kernel closes that pipe however the driver ends, so not even SIGKILL leaves a process or the folder behind. This
file imports nothing of raymoe, which would delay Ray's start.
"""

import contextlib
import ctypes
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable
from importlib.metadata import distribution
from pathlib import Path

import psutil

PR_SET_CHILD_SUBREAPER = 36


def start_ray(folder: str, options: list[str]) -> str:
    sys.argv = ["ray", "start", f"--temp-dir={folder}", *options]
    try:
        distribution("ray").entry_points["ray"].load()()
    except SystemExit as ending:
        if ending.code:
            raise
    return Path(folder, "ray_current_cluster").read_text()


def serve(start: Callable[[], str], folder: str) -> None:
    """Prints what `start` returns. It runs beside the wait, so the driver may end at any moment."""
    if sys.platform == "linux":  # adopt orphans: in a container, process 1 may leave them as zombies for ever
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with open(os.dup(1), "w") as answer:
        os.dup2(2, 1)  # what Ray prints must not pass for the answer
        threading.Thread(target=_clean_up_after_driver, args=(folder,)).start()
        print(start(), file=answer)


def end_session(session: int) -> None:
    """Kills the other processes of a session. Ray's workers leave their parent's process group, but not its session."""
    deadline = time.monotonic() + 10
    while time.monotonic() < deadline:
        found = False
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                if pid != os.getpid() and os.getsid(pid) == session and psutil.Process(pid).status() != "zombie":
                    os.kill(pid, signal.SIGKILL)
                    found = True
        if not found:
            return
        time.sleep(0.02)


def _clean_up_after_driver(folder: str) -> None:
    sys.stdin.read()
    end_session(os.getpid())
    psutil.wait_procs(psutil.Process().children(recursive=True), timeout=3)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    *options, folder = sys.argv[1:]
    serve(lambda: start_ray(folder, options), folder)
