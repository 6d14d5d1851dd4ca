"""The process that owns the embedded cluster. It prints the address, and ends the cluster when its stdin closes.

The kernel closes that pipe however the driver ends, so not even SIGKILL leaves a process or a folder behind.
"""

import ctypes
import importlib
import os
import shutil
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

import psutil

from raymoe.cluster.private import end_session
from raymoe.signals import STOPS

PR_SET_CHILD_SUBREAPER = 36


def start_node(cores: int, gpus: int, folder: str, **more: Any) -> Any:
    """`ray.init` would also start an autoscaler, a log monitor and a usage reporter, and has no way to omit them.

    With a `gcs_address` among `more` of Ray's parameters, the node joins that head.
    """
    sys.modules["ray.dashboard.optional_deps"] = None  # type: ignore[assignment]  # spares Ray a slow, unused import
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class BareNode(Node):
        def start_api_server(self, **_: Any) -> None:
            pass

        def start_ray_processes(self) -> None:
            replace_dashboard_agent(self.get_session_dir_path(), self.node_id)
            super().start_ray_processes()

    parameters = RayParams(
        num_cpus=cores,
        num_gpus=gpus,
        temp_dir=folder,
        object_store_memory=256 * 2**20,  # only arguments, events and results travel through Ray
        no_monitor=True,
        include_dashboard=False,
        include_log_monitor=False,  # type: ignore[arg-type]
        **more,
    )
    return BareNode(parameters, head="gcs_address" not in more, shutdown_at_exit=False)


def replace_dashboard_agent(session_dir: str, node_id: str) -> None:
    """The raylet insists on this agent, which has no work here, yet takes 2 s to start and then 1% of a core.

    In its place goes a process that waits for the raylet's pipe to close, and that has -1 (none) for each port.
    """
    raylet: Any = importlib.import_module("ray._raylet")
    services: Any = importlib.import_module("ray._private.services")
    for port in (
        raylet.METRICS_AGENT_PORT_NAME,
        raylet.METRICS_EXPORT_PORT_NAME,
        raylet.DASHBOARD_AGENT_LISTEN_PORT_NAME,
    ):
        raylet.persist_port(session_dir, node_id, port, -1)
    os.environ.update(RAY_enable_pipe_based_agent_to_parent_health_check="1")
    idle = [sys.executable, "-S", "-c", "import sys; sys.stdin.read()"]
    python_for = services._build_python_executable_command_memory_profileable
    services._build_python_executable_command_memory_profileable = lambda component, *args, **kwargs: (
        idle if component == "dashboard_agent" else python_for(component, *args, **kwargs)
    )


def clean_up_after_driver(folder: str) -> None:
    sys.stdin.read()
    end_session(os.getpid())
    psutil.wait_procs(psutil.Process().children(recursive=True), timeout=3)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def serve(start: Callable[[], Any], folder: str) -> None:
    if sys.platform == "linux":  # adopt orphans: in a container, process 1 may leave them as zombies for ever
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    answer = os.dup(1)
    os.dup2(2, 1)  # what Ray prints must not pass for the address
    cleaner = threading.Thread(target=clean_up_after_driver, args=(folder,))
    cleaner.start()
    try:
        node = start()
        os.write(answer, f"{node.gcs_address}\n".encode())
    except Exception:
        traceback.print_exc()
    os.close(answer)
    cleaner.join()


if __name__ == "__main__":
    # Slurm and systemd signal every process of a job, and Ray must outlive the save. Its daemons would replace an
    # ignored signal's handler, but they inherit this mask.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)
    cores, gpus, folder = sys.argv[1:]
    serve(lambda: start_node(int(cores), int(gpus), folder), folder)
