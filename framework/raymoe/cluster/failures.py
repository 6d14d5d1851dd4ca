"""Finds the cause among the failures of a group: when one worker fails, the others fail in their next collective."""

import re
import traceback
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from raymoe.config import ConfigError, RaymoeError, TrainingError

# gloo raises a plain RuntimeError, and torch's checkpoints wrap what they catch, so only the text gives these away.
_COLLECTIVE = re.compile(r"gloo/transport|Application timeout caused|torch\.distributed\.Dist\w*Error")
_GPU_ERROR = re.compile(r"^\S+: (?:Triton Error \[CUDA\]|CUDA (?:driver )?error|cuDNN error): (.*)", re.MULTILINE)
# These come from the program or its installation, so they would come again. NCCL may be the one that reports them.
_GPU_MISTAKE = re.compile(
    r"(?:CUDA (?:driver )?error|\[CUDA\]|cuDNN error|Cuda failure)\b.*?(out of memory|ALLOC_FAILED|device-side assert"
    r"|no kernel image|invalid (?:argument|configuration|device)|INVALID_VALUE|BAD_PARAM|too many resources"
    r"|not.supported|unsupported|driver version is insufficient|not permitted)",
    re.IGNORECASE,
)
MOST_NAMED = 4


class WorkerLost(TrainingError):
    """A failure of the machines and not of the code, so a restart may mend it. The first line says it in short."""


@dataclass(frozen=True)
class WorkerInfo:
    """Where a worker runs."""

    node: str
    node_name: str | None = None  # None on the private cluster, which has only the one
    pid: int | None = None  # this and the rest are known once the worker has started
    gpu: str | None = None
    log: str = ""

    def name(self, rank: int) -> str:
        known = {"pid": self.pid, "on": self.node_name}
        where = " ".join(f"{word} {value}" for word, value in known.items() if value)
        return f"Worker {rank} ({where})" if where else f"Worker {rank}"


@dataclass(frozen=True)
class Failure:
    """A worker's end, as text: the exception itself may not pickle, or may need torch to unpickle."""

    kind: Literal["config", "explained", "raised", "hardware", "collective", "died"]
    text: str

    @property
    def is_own(self) -> bool:
        return self.kind not in ("collective", "died")


def describe(error: BaseException) -> Failure:
    trace = "".join(traceback.format_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next))
    if _GPU_MISTAKE.search(trace):
        return Failure("raised", trace.rstrip())
    if fault := _GPU_ERROR.search(trace):  # with a cause that may be either, a restart tells
        return Failure("hardware", f"{fault[1].rstrip('. ')}.\n{trace.rstrip()}")
    if _COLLECTIVE.search(trace):
        return Failure("collective", trace.rstrip())
    if isinstance(error, RaymoeError):
        return Failure("config" if isinstance(error, ConfigError) else "explained", str(error))
    return Failure("raised", trace.rstrip())


def diagnose(
    failures: Mapping[int, Failure],
    stuck: Mapping[int, str],
    workers: Sequence[WorkerInfo],
    nodes: Collection[str],
    timeout_s: float,
) -> RaymoeError:
    """`failures` is by rank, in order of arrival. `stuck` says what each worker that has not ended is doing.

    A death comes first: a worker that raises keeps its process, so it causes none. `nodes` are those still alive.
    """
    dead = [rank for rank, failure in failures.items() if failure.kind == "died"]
    for rank, worker in enumerate(workers):
        if worker.node not in nodes:
            return WorkerLost(f"{worker.name(rank)} was lost with its node.")
    for rank in dead:
        name, last_words = workers[rank].name(rank), _stderr_tail(workers[rank].log)
        # NCCL's watchdog may be the first to see a mistake, and then aborts the process.
        if mistakes := [line for line in last_words if "what():" in line and _GPU_MISTAKE.search(line)]:
            return TrainingError(f"{name} failed:\n{mistakes[0]}")
        return WorkerLost("\n".join([f"{name} died: {failures[rank].text}", *last_words[-20:]]))
    for rank, failure in failures.items():
        if failure.kind == "config":  # one that names a worker may have been passed on by another
            is_placed = failure.text.startswith("Worker ") or not workers[rank].node_name
            return ConfigError(failure.text if is_placed else f"On {workers[rank].node_name}: {failure.text}")
        if failure.kind == "explained":
            return TrainingError(failure.text)
        if failure.kind == "raised":
            return TrainingError(f"{workers[rank].name(rank)} failed:\n{failure.text}")
    for rank, failure in failures.items():
        if failure.kind == "hardware":
            return WorkerLost(f"{workers[rank].name(rank)} had a fault on GPU {workers[rank].gpu}: {failure.text}")
    if stuck:
        named = [f"{workers[rank].name(rank)} hung: it {doing}." for rank, doing in stuck.items()]
        more = [f"So did {len(named) - MOST_NAMED} more."] * (len(named) > MOST_NAMED)
        advice = f"\nIf it was only slow, raise cluster.timeout_s={timeout_s:g}."
        return WorkerLost(" ".join(named[:MOST_NAMED] + more) + advice)
    rank, failure = next(iter(failures.items()))
    return WorkerLost(
        f"{workers[rank].name(rank)} lost touch with the others (cluster.timeout_s={timeout_s:g}).\n{failure.text}"
    )


def _stderr_tail(log: str) -> list[str]:
    """The end of a worker's stderr, where the driver can read it. Lines such as `:job_id:` are Ray's markers."""
    try:
        lines = Path(log).read_text(errors="replace").splitlines()
    except OSError:
        return []
    return [f"  {line}" for line in lines if line and not line.startswith(":")][-100:]
