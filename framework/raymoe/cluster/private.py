"""The embedded cluster: on loopback only, behind a fresh token, in a scratch folder, and gone when the driver is."""

import contextlib
import os
import secrets
import shutil
import signal
import site
import subprocess
import sys
import tempfile
import time
from functools import cached_property
from pathlib import Path

import psutil

from raymoe.cluster.placement import Machine
from raymoe.config import TrainingError

LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


class PrivateRay:
    """Starts the head in the background. Reading `address` waits until it is up."""

    def __init__(self, machine: Machine) -> None:
        self.credentials = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        # Ray's sockets lie 65 characters deep in this folder, and a socket's path may have about 100.
        self.folder = Path(tempfile.mkdtemp(prefix="raymoe-", dir="/tmp" if len(tempfile.gettempdir()) > 20 else None))
        with open(self.folder / "head.log", "w") as log:
            self._head = subprocess.Popen(
                [sys.executable, "-P", "-m", "raymoe.cluster.head", str(machine.cores), str(machine.gpus), self.folder],
                env=node_environment(self.folder) | self.credentials,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,  # a terminal's Ctrl-C then reaches only the driver, and the workers can save
            )

    @cached_property
    def address(self) -> str:
        assert self._head.stdout
        if address := self._head.stdout.readline().strip():
            return address
        raise TrainingError(f"Ray did not start:\n{(self.folder / 'head.log').read_text()[-2000:]}")

    def close(self) -> None:
        with self._head, contextlib.suppress(subprocess.TimeoutExpired):
            assert self._head.stdin
            self._head.stdin.close()  # the head cleans up, just as when the driver is killed
            try:
                self._head.wait(5)
            finally:
                end_session(self._head.pid)
                shutil.rmtree(self.folder, ignore_errors=True)


def node_environment(home: Path) -> dict[str, str]:
    """For Ray's daemons: on loopback only, and with `home` as their scratch HOME."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # without it, Ray asks which cloud it is on
    inherited = {name: value for name, value in os.environ.items() if name not in _OTHER_CLUSTERS}
    private = {
        "HOME": str(home),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this is what makes Ray bind to loopback
        "RAY_USAGE_STATS_ENABLED": "0",
        "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE,
        "NCCL_SOCKET_IFNAME": LOOPBACK_INTERFACE,
        # Workers import what the driver does, though their HOME is another when Python starts.
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "PYTHONUSERBASE": site.getuserbase(),
    }
    return _LEAN | _LIKE_A_PLAIN_PROCESS | inherited | private


_OTHER_CLUSTERS = ("RAY_ADDRESS", "RAY_REDIS_ADDRESS", "RAY_GCS_SERVER_PORT", "RAY_AUTH_TOKEN_PATH")

# Ray lowers its workers' priority. And to a thread other than the main one, glibc would give a heap that
# returns large freed tensors to the kernel, whatever mallopt says.
_LIKE_A_PLAIN_PROCESS = {"RAY_worker_niceness": "0", "MALLOC_ARENA_MAX": "1"}

# Ray's upkeep competes with the workers for the cores, and most of it serves a dashboard and an autoscaler.
_LEAN = {
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_gpu_metrics_collection": "0",
    "RAY_enable_timeline": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "10000",
    "RAY_local_fs_monitor_interval_ms": "10000",
    "RAY_memory_monitor_refresh_ms": "1000",
    "RAY_kill_idle_workers_interval_ms": "2000",
    "RAY_raylet_check_gc_period_milliseconds": "5000",
    "RAY_object_manager_timer_freq_ms": "1000",
    "RAY_debug_dump_period_milliseconds": "0",
}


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
