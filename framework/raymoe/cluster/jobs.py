"""Sends commands to a running cluster, and follows them, through Ray's Jobs API. Importing this loads Ray."""

import asyncio
import contextlib
import logging
import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
from ray.exceptions import AuthenticationError, RayError
from ray.job_submission import JobDetails, JobSubmissionClient

from raymoe.cluster import ray_internals
from raymoe.cluster.connection import is_loopback, ray_environment, split_address
from raymoe.config import ConfigError, RaymoeError

ADDRESS_VARIABLES = ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS")
CONNECT_TIMEOUT_S = 10
ANSWER_TIMEOUT_S = 120
SECRET = re.compile("KEY|TOKEN|SECRET")  # in the name of a variable
REDACTING_RAY = (2, 61)  # earlier ones log a job's whole environment

Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Job:
    """What may be shown of a job. Ray's own record also holds its environment, keys and all."""

    id: str
    state: str  # pending, running, stopped, succeeded or failed
    began: float
    ended: float | None
    labels: Mapping[str, str]
    complaint: str  # why Ray could not run it, which the job's log does not tell

    @property
    def is_active(self) -> bool:
        return self.state in ("pending", "running")


class Jobs:
    """The jobs of the cluster at `address`: a dashboard's URL, a head's host:port, or `auto`. None is RAY_ADDRESS."""

    def __init__(self, address: str | None) -> None:
        sources = {"cluster.address": address} | {name: os.environ.get(name) for name in ADDRESS_VARIABLES}
        if not (given := [name for name, value in sources.items() if value]):
            raise ConfigError("Name the cluster, with cluster.address=http://HEAD:8265 or in RAY_ADDRESS.")
        source = next((name for name in given if sources[name] != "auto"), given[0])  # `auto` defers, as in Ray
        address = str(sources[source])
        if "@" in address:
            raise ConfigError(f"{source} holds a user or a password. Put the cluster's token in RAY_AUTH_TOKEN.")
        self._name = f"{source}={address}"
        for handler in logging.getLogger("ray").handlers:
            handler.setLevel(logging.ERROR)
        # Ray's client lets these variables overrule the address that it is given.
        with self._explained(ConfigError), ray_environment(dict.fromkeys(ADDRESS_VARIABLES, "")):
            self._client = self._connect(ray_internals.local_head() if address == "auto" else address)

    def submit(
        self, entrypoint: str, files: Path | None, environment: Mapping[str, str], labels: dict[str, str], grace_s: int
    ) -> str:
        """`entrypoint` runs in a shell on the head, in a scratch copy of `files`, which workers can import from.

        When it is stopped, it has `grace_s` between SIGTERM and SIGKILL. Ray's own 3 s would not see a save through.
        """
        for name, value in environment.items():
            if "${" in value or os.path.expandvars(value) != value:
                raise ConfigError(f"Ray would expand the $ in {name}. Unset it here, and set it on the nodes.")
        secret = [name for name, value in environment.items() if value and SECRET.search(name)]
        if secret and ray_internals.server_version(self._client) < REDACTING_RAY:
            raise ConfigError(
                f"The cluster's Ray is older than {'.'.join(map(str, REDACTING_RAY))}, and would write"
                f" {' and '.join(secret)} to its logs. Unset that here and set it on the nodes, or upgrade Ray there."
            )
        runtime: dict[str, Any] = {"env_vars": {**environment, "RAY_JOB_STOP_WAIT_TIME_S": str(grace_s)}}
        if files:
            runtime["working_dir"] = str(files)
        options = {"submission_id": f"raymoe-{secrets.token_hex(3)}", "runtime_env": runtime, "metadata": labels}
        return self._call(self._client.submit_job, entrypoint=entrypoint, **options)

    def all(self) -> list[Job]:
        """Every submitted job that the head remembers, oldest first."""
        found = [_shown(details) for details in self._call(self._client.list_jobs) if details.submission_id]
        return sorted(found, key=lambda job: job.began)

    def get(self, job: Job) -> Job:
        return _shown(self._call(self._client.get_job_info, job.id))

    def log(self, job: Job) -> str:
        return self._call(self._client.get_job_logs, job.id)

    def follow(self, job: Job, show: Callable[[str], None]) -> Job:
        """Shows the log from its start, and returns the job once it has ended."""

        async def tail() -> None:
            async for text in self._client.tail_job_logs(job.id):
                show(text)

        with self._explained():
            asyncio.run(tail())
        if (job := self.get(job)).is_active:
            raise RaymoeError(f"The cluster broke off the log of {job.id}, which is still {job.state}.")
        return job

    def stop(self, job: Job) -> Job:
        """Has Ray send SIGTERM, and returns the job once it has ended."""
        self._call(self._client.stop_job, job.id)
        while (job := self.get(job)).is_active:
            time.sleep(0.3)
        return job

    def _connect(self, address: str) -> JobSubmissionClient:
        if re.match("https?://", address):
            return _within(CONNECT_TIMEOUT_S, JobSubmissionClient, address)
        if not (endpoint := split_address(address)):
            raise ConfigError(f"{self._name} must be the dashboard's URL, as http://HEAD:8265, or HEAD:6379, or auto.")
        with socket.create_connection(endpoint, CONNECT_TIMEOUT_S) as probe:
            peer = probe.getpeername()[0]
            is_here = peer == probe.getsockname()[0] or is_loopback(peer)
        with contextlib.suppress(ConnectionError):  # the head's own port speaks gRPC, and hangs up
            return self._connect(f"http://{address}")
        if not (dashboard := ray_internals.dashboard_of(address, CONNECT_TIMEOUT_S)):
            raise ConfigError(f"The head at {self._name} has no dashboard. Start it with --include-dashboard=true.")
        if is_loopback(dashboard.lstrip("[")) and not is_here:  # here, that port is someone else's
            raise ConfigError(
                f"The dashboard of {self._name} listens only on the head's own {dashboard}."
                " Forward that port with `ssh -L` and give its URL, or start the head with --dashboard-host=0.0.0.0."
            )
        return self._connect(f"http://{dashboard}")

    def _call(self, method: Callable[..., Answer], *arguments: Any, **options: Any) -> Answer:
        with self._explained():
            return _within(ANSWER_TIMEOUT_S, method, *arguments, **options)

    @contextlib.contextmanager
    def _explained(self, kind: type[RaymoeError] = RaymoeError) -> Iterator[None]:
        try:
            yield
        except (RaymoeError, BrokenPipeError):
            raise
        except AuthenticationError:
            raise ConfigError(
                f"The cluster at {self._name} needs its token, in RAY_AUTH_TOKEN or the file RAY_AUTH_TOKEN_PATH, and"
                " this one is missing or wrong. For a cluster that has none, set RAY_AUTH_MODE=disabled."
            ) from None
        except (OSError, ValueError, KeyError, RuntimeError, RayError, aiohttp.ClientError) as error:
            while cause := error.__cause__ or error.__context__:
                error = cause  # type: ignore[assignment]
            reason = str(error).strip().partition("\n")[0][:300].rstrip(".")
            raise kind(f"No answer from Ray Jobs at {self._name} ({reason}). Its usual port is 8265.") from None


def _within(seconds: float, function: Callable[..., Answer], *arguments: Any, **options: Any) -> Answer:
    """Ray's client takes no timeout, and would wait for an answer for ever."""
    answer: Future[Answer] = Future()

    def call() -> None:
        try:
            answer.set_result(function(*arguments, **options))
        except Exception as error:
            answer.set_exception(error)

    thread = threading.Thread(target=call, daemon=True)
    thread.start()
    thread.join(seconds)
    if not answer.done():
        raise TimeoutError(f"silent for {seconds:g} s")
    return answer.result()


def _shown(details: JobDetails) -> Job:
    state = details.status.value.lower()
    never_ran = state == "failed" and details.driver_exit_code is None
    return Job(
        id=str(details.submission_id),
        state=state,
        began=(details.start_time or 0) / 1000,
        ended=details.end_time / 1000 if details.end_time else None,
        labels=details.metadata or {},
        complaint=_without_keys(details) if never_ran else "",
    )


def _without_keys(details: JobDetails) -> str:
    message = details.message or ""
    for name, value in (details.runtime_env or {}).get("env_vars", {}).items():
        if value and SECRET.search(name):
            message = message.replace(value, "***")
    return message
