"""A real Ray cluster of several nodes on this machine: on loopback only, behind a token, and on free ports.

    with Nodes() as nodes:
        Launch(nodes.desk, f"cluster.address={nodes.address}", env=nodes.credentials)

The head has no cores, as on most clusters. Each node has its own home, working and temporary folders. Where mount
namespaces work (`nodes.isolated`), the nodes find an empty disk of their own in place of `nodes.desk`. Ray's health
checks keep their stock periods. A node ends when the process that started it does.
"""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from raymoe.cluster.head import end_session, serve
from raymoe.cluster.private import node_environment, unhide_extras

HIDING = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"']


class Nodes:
    """`cores` has a number for each node, and these are named node-1, node-2 and so on.

    With `dashboard`, the head serves Ray Jobs at `dashboard_url`.
    """

    def __init__(self, cores=(1, 1), head_cores=0, dashboard=False):
        self.credentials = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self.root = Path(tempfile.mkdtemp(prefix="nodes-", dir="/tmp"))  # short, since it holds Ray's sockets
        self.desk, self.shared = self.root / "desk", self.root / "shared"
        self.desk.mkdir()
        self.shared.mkdir()
        self.isolated = (
            bool(shutil.which("unshare"))
            and subprocess.run([*HIDING, self.desk, "true"], capture_output=True).returncode == 0
        )
        self.processes = {}
        port = _free_port() if dashboard else None
        self.dashboard_url = port and f"http://127.0.0.1:{port}"
        try:
            env = {"DASHBOARD_METRIC_PORT": str(_free_port()), "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "300"} if port else {}
            self._spawn("head", {"cores": head_cores, "dashboard_port": port}, [], env)
            self.address = self.wait_for("head")
            for name in [self.add(f"node-{number}", each, wait=False) for number, each in enumerate(cores, 1)]:
                self.wait_for(name)
        except BaseException:
            self.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    @property
    def keys(self):
        return {"cluster.address": self.address, "cluster.device": "cpu"}

    def add(self, name, cores=1, gpus=0, env=(), wait=True):
        """Starts a node, or one that was killed. Its `gpus` are only a number that Ray believes."""
        prefix = [*HIDING, self.desk] if self.isolated else []
        self._spawn(name, {"cores": cores, "gpus": gpus, "gcs_address": self.address}, prefix, dict(env))
        if wait:
            self.wait_for(name)
        return name

    def wait_for(self, name):
        address = self.processes[name].stdout.readline().strip()
        assert address, f"{name} did not start:\n{(self.root / name / 'node.log').read_text()}"
        return address

    def kill(self, name):
        """SIGKILL to all of the node's processes, so that it cannot take leave of the head."""
        with self.processes.pop(name) as process:
            end_session(process.pid)

    @contextlib.contextmanager
    def restoring(self, name):
        """Afterwards the node is a fresh one, whatever was done to it."""
        try:
            yield
        finally:
            if name in self.processes:
                self.kill(name)
            self.add(name)

    def holding(self, pid):
        """The name of the node on which a process runs, or None."""
        session = os.getsid(pid)
        return next((name for name, process in self.processes.items() if process.pid == session), None)

    def workers(self):
        """The processes of the live training workers, in the order of their nodes' names."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if (name := self.holding(process.pid)) and "".join(process.cmdline()).startswith("ray::Worker"):
                    found.append((name, process.pid, process))
        return [process for _, _, process in sorted(found)]

    def close(self):
        for name in list(self.processes):
            self.kill(name)
        shutil.rmtree(self.root, ignore_errors=True)

    def _spawn(self, name, parameters, prefix, env):
        folder = self.root / name
        (folder / "tmp").mkdir(parents=True, exist_ok=True)
        inherited = {key: value for key, value in node_environment(folder).items() if not key.startswith("AWS_")}
        own = {"TMPDIR": str(folder / "tmp"), "XDG_CACHE_HOME": str(folder / "cache"), "CUDA_VISIBLE_DEVICES": ""}
        if parameters.get("gpus"):
            del own["CUDA_VISIBLE_DEVICES"]
        parameters = {"gpus": 0, "folder": str(folder), "node_name": name} | parameters
        with open(folder / "node.log", "a") as log:
            self.processes[name] = subprocess.Popen(
                [*prefix, sys.executable, "-P", __file__, json.dumps(parameters)],
                cwd=folder,
                env=inherited | own | self.credentials | env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _start(cores, gpus, folder, dashboard_port=None, **more):
    """As `ray start` does, which would not let a second node join on loopback."""
    if dashboard_port:
        unhide_extras()
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    parameters = RayParams(
        num_cpus=cores,
        num_gpus=gpus,
        temp_dir=folder,
        object_store_memory=256 * 2**20,
        no_monitor=True,
        include_log_monitor=False,
        include_dashboard=dashboard_port is not None,
        dashboard_port=dashboard_port,
        dashboard_agent_listen_port=0,
        **more,
    )
    address = Node(parameters, head="gcs_address" not in more, shutdown_at_exit=False).gcs_address
    Path(folder, "ray_current_cluster").write_text(address)  # or a job gets whichever head Ray finds on this machine
    return address


if __name__ == "__main__":
    arguments = json.loads(sys.argv[1])
    serve(lambda: _start(**arguments), arguments["folder"])
