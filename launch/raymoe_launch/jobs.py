"""`launch status`, `logs` and `stop`."""

import datetime
import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, TypeVar

from raymoe.config import ConfigError, RaymoeError
from raymoe.config.keys import Section, key
from raymoe.output import printable
from raymoe_launch.cli import parse_options

if TYPE_CHECKING:
    from raymoe.cluster.jobs import Job, Jobs

COMMAND_LABEL = "raymoe.command"  # marks a job as ours, and holds what the user typed
LAST_LINES = 8


@dataclass
class Head(Section):
    prefix: ClassVar[str] = "cluster."

    address: str | None = key(None, "The dashboard's URL, the head's host:port, or `auto`. `null` is RAY_ADDRESS.")


@dataclass
class JobOptions(Section):
    job: str | None = key(None, "The id that `launch submit` printed. `job=` may be left off.")
    cluster: Head = field(default_factory=Head)


Options = TypeVar("Options", bound=JobOptions)


def parse(schema: type[Options], command: str, arguments: Sequence[str]) -> Options:
    ids = [word for word in arguments if "=" not in word and not word.startswith("-")]
    if len(ids) > 1:
        raise ConfigError(f"`launch {command}` takes one job, and {' and '.join(ids)} are {len(ids)}.")
    return parse_options(schema, command, [f"job={word}" if word in ids else word for word in arguments])


def connect(address: str | None) -> "Jobs":
    from raymoe.cluster.jobs import Jobs  # late, so that --help and mistakes do not wait for Ray

    return Jobs(address)


def ours(jobs: "Jobs") -> list["Job"]:
    return [job for job in jobs.all() if COMMAND_LABEL in job.labels]


def find(jobs: "Jobs", name: str | None) -> "Job":
    """With no name, the newest that `launch submit` sent. A name may be any Ray job's, such as KubeRay's."""
    known = ours(jobs) if name is None else [job for job in jobs.all() if job.id == name]
    if not known:
        problem = "Nothing has been submitted to this cluster" if name is None else f"This cluster has no job {name}"
        raise ConfigError(f"{problem}. `launch status` lists the jobs since its head started.")
    return known[-1]


def command_line(command: str, name: str, address: str | None, *more: str) -> str:
    return shlex.join(["launch", command, name, *([f"cluster.address={address}"] if address else []), *more])


@dataclass
class StatusOptions(JobOptions):
    """Lists the jobs that `launch submit` sent to a cluster. Given a job, shows it with the end of its output."""


def status(arguments: Sequence[str]) -> None:
    options = parse(StatusOptions, "status", arguments)
    jobs = connect(options.cluster.address)
    if options.job is None:
        found = ours(jobs)
        print(table(found) if found else "Nothing has been submitted to this cluster since its head started.")
        return
    job = find(jobs, options.job)
    print(table([job]), "", *jobs.log(job).splitlines()[-LAST_LINES:], *job.complaint.splitlines(), sep="\n")


def table(jobs: Sequence["Job"]) -> str:
    rows = [("job", "state", "submitted", "time", "command"), *map(_row, jobs)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _row(job: "Job") -> tuple[str, str, str, str, str]:
    took = datetime.timedelta(seconds=max(0, round((job.ended or time.time()) - job.began)))
    command = printable(job.labels.get(COMMAND_LABEL, ""))
    return job.id, job.state, time.strftime("%Y-%m-%d %H:%M", time.localtime(job.began)), str(took), command


@dataclass
class LogsOptions(JobOptions):
    """Prints a submitted job's output. With no job, that of the newest."""

    follow: bool = key(False, "Also -f or --follow. Prints until the job ends, and exits with 0 only if it succeeded.")


def logs(arguments: Sequence[str]) -> None:
    options = parse(LogsOptions, "logs", ["follow=true" if word in ("-f", "--follow") else word for word in arguments])
    jobs = connect(options.cluster.address)
    job = find(jobs, options.job)
    if not options.follow:
        print(jobs.log(job) + job.complaint, end="\n" if job.complaint else "")
        return
    job = jobs.follow(job, lambda text: print(text, end="", flush=True))
    if job.state != "succeeded":
        raise RaymoeError(f"{job.id} {job.state}. {job.complaint}".strip())


@dataclass
class StopOptions(JobOptions):
    """Stops a submitted job, and waits while it ends its step and saves. Submitting it again goes on from there."""


def stop(arguments: Sequence[str]) -> None:
    options = parse(StopOptions, "stop", arguments)
    jobs = connect(options.cluster.address)
    if options.job is None:  # even the only one may be a colleague's
        active = [job for job in ours(jobs) if job.is_active]
        raise ConfigError(f"Name the job to stop:\n{table(active)}" if active else "No submitted job is running.")
    job = find(jobs, options.job)
    if not job.is_active:
        print(f"{job.id} has already {job.state}.")
        return
    print(f"Stopping {job.id}, which saves first.", flush=True)
    seen = len(jobs.log(job))
    job = jobs.stop(job)
    print(f"{jobs.log(job)[seen:]}{job.id} {job.state}.")
