"""All that raymoe needs of Ray and that has no public API. tests/cluster/test_ray_internals.py holds each in place."""

import contextlib
import importlib
from collections.abc import Iterator

from ray._private import ray_constants, services, state, worker
from ray._raylet import AuthenticationTokenLoader, Config, GcsClient  # type: ignore[attr-defined]
from ray.job_submission import JobSubmissionClient


def reread_environment() -> None:
    """Ray reads its RAY_* variables once in a process, which may use one cluster after another, each with a token."""
    importlib.reload(ray_constants)
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


@contextlib.contextmanager
def muted_errors() -> Iterator[None]:
    """Ray prints its own long account of a dead worker, whatever `log_to_driver` says."""
    before, worker._worker_logs_enabled = worker._worker_logs_enabled, False
    try:
        yield
    finally:
        worker._worker_logs_enabled = before


def free_resources() -> dict[str, dict[str, float]]:
    """By node id. `ray.available_resources` gives only the sum."""
    return state.available_resources_per_node()


def draining_nodes() -> set[str]:
    """The ids of those that are about to end: `ray start` got SIGTERM, or an autoscaler was told of a preemption."""
    return set(state.state.get_draining_nodes())


def server_version(client: JobSubmissionClient) -> tuple[int, ...]:
    """The major and minor number of the cluster's Ray. The client's `get_version` is that of the API."""
    return tuple(map(int, str(client._server_ray_version).split(".")[:2]))


def local_head() -> str:
    """The host:port that `auto` stands for."""
    return services.canonicalize_bootstrap_address_or_die("auto")


def dashboard_of(head: str, timeout_s: float) -> str | None:
    """Its host:port. `JobSubmissionClient` finds it too, but sends the token there before anyone can check it."""
    key, namespace = ray_constants.DASHBOARD_ADDRESS.encode(), ray_constants.KV_NAMESPACE_DASHBOARD
    found = GcsClient(address=head).internal_kv_get(key, namespace, timeout_s)
    return found.decode() if found else None
