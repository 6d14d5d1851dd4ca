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
from functools import cached_property
from pathlib import Path

from raymoe.cluster import head
from raymoe.cluster.placement import Machine
from raymoe.config import TrainingError
from raymoe.signals import STOPS

LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
# With these hidden from its daemons, Ray runs as after a plain `pip install ray`. It then opens no port for `ray://`
# clients, jobs or metrics, and starts in half the time.
EXTRAS, HIDING = ("aiohttp", "grpc"), "without-extras"
HEAD_OPTIONS = (
    *("--head", "--include-dashboard=false", "--include-log-monitor=false", "--no-monitor"),
    *("--port=0", "--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"),
    f"--object-store-memory={256 << 20}",  # only arguments, events and results travel through Ray
)


class PrivateRay:
    """Starts the head in the background. Reading `address` waits until it is up."""

    def __init__(self, machine: Machine) -> None:
        self.credentials = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        # Ray's sockets lie 65 characters deep in this folder, and a socket's path may have about 100.
        self.folder = Path(tempfile.mkdtemp(prefix="raymoe-", dir="/tmp" if len(tempfile.gettempdir()) > 20 else None))
        options = [f"--num-cpus={machine.cores}", f"--num-gpus={machine.gpus}", *HEAD_OPTIONS]
        # Slurm and systemd signal every process of a job, and Ray must outlive the save. Its daemons would replace an
        # ignored signal's handler, but they inherit this mask.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)
        try:
            with open(self.folder / "head.log", "w") as log:
                self._head = subprocess.Popen(
                    [sys.executable, "-P", head.__file__, *options, self.folder],
                    env=node_environment(self.folder) | self.credentials,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    text=True,
                    start_new_session=True,  # a terminal's Ctrl-C then reaches only the driver, and the workers save
                )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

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
                head.end_session(self._head.pid)
                shutil.rmtree(self.folder, ignore_errors=True)


def node_environment(home: Path) -> dict[str, str]:
    """For Ray's daemons: on loopback only, and with `home` as their scratch HOME."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # without it, Ray asks which cloud it is on
    (hiding := home / HIDING).mkdir(exist_ok=True)
    for name in EXTRAS:
        (hiding / f"{name}.py").write_text("raise ModuleNotFoundError(__name__)")
    inherited = {name: value for name, value in os.environ.items() if name not in _OTHER_CLUSTERS}
    private = {
        "HOME": str(home),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this is what makes Ray bind to loopback
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",  # or `ray start` reports that the reports are off
        "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE,
        "NCCL_SOCKET_IFNAME": LOOPBACK_INTERFACE,
        # Workers import what the driver does, though their HOME is another when Python starts.
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, [str(hiding), *sys.path])),
        "PYTHONUSERBASE": site.getuserbase(),
    }
    return _LEAN | _LIKE_A_PLAIN_PROCESS | inherited | private


def unhide_extras() -> None:
    """For a worker, which has its daemon's path, and whose own code may need them."""
    for hiding in [folder for folder in sys.path if os.path.basename(folder) == HIDING]:
        sys.path.remove(hiding)
        os.environ["PYTHONPATH"] = os.environ["PYTHONPATH"].replace(hiding + os.pathsep, "")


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
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "0",  # Ray starts that process even with no dashboard. Do not wait for it.
}
