"""Does for a plain process or for torchrun what the Ray driver does: opens the run, and joins the workers."""

import dataclasses
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from raymoe.config import Config, ConfigError, RaymoeError, TrainingError
from raymoe.config.hardware import prefer_expandable_segments
from raymoe.config.memory import advising_on_memory
from raymoe.config.run import launched_workers
from raymoe.output import escaped, write
from raymoe.run.folder import Run, open_run
from raymoe.signals import KEYBOARD, Interrupted, Signals
from raymoe.train.events import Event, GuardedReport, Logged, Notice, Report, Started
from raymoe.train.loop import run_worker
from raymoe.train.own_code import check_own_code

_NEED_LAUNCH = ("wandb.", "cluster.address", "cluster.min_workers", "cluster.max_restarts", "cluster.wait_s")


def train_standalone(config: Config, report: Report | None) -> dict[str, Any]:
    workers = launched_workers()
    if config.cluster.workers not in (1, workers):
        raise ConfigError(
            f"cluster.workers={config.cluster.workers}, but {workers} started. Use `launch train`,"
            f" or `torchrun --nproc-per-node={config.cluster.workers}`."
        )
    config = dataclasses.replace(config, cluster=dataclasses.replace(config.cluster, workers=workers))
    device = _device(config.cluster.device)
    check_own_code(config)
    if config.cluster.threads:
        torch.set_num_threads(config.cluster.threads)
    # A second SIGTERM is not urgent: a scheduler sends one to each process, and torchrun passes its own on.
    with Signals(urgent=KEYBOARD) as signals, _process_group(config, device), ExitStack() as stack:
        # Tokenising a large corpus may take longer than any step should.
        patient = dist.new_group(backend="gloo", timeout=timedelta(days=1)) if workers > 1 else None
        opened: list[Any] = [None]
        if workers == 1 or dist.get_rank() == 0:
            try:
                opened[0] = stack.enter_context(open_run(config))
            except RaymoeError as error:  # the others must hear of it, or they would wait
                opened[0] = error
        if workers > 1:
            dist.broadcast_object_list(opened, src=0, group=patient)
        (run,) = opened
        if isinstance(run, RaymoeError):
            raise run
        with signals.deferred(), advising_on_memory(run.config):
            record, ending = _train(run, device, GuardedReport(report or print_event), signals)
    if ending is not None:
        raise ending
    signals.check(orderly=True)  # one that came after the processes had compared theirs
    return record


def _train(
    run: Run, device: torch.device, report: GuardedReport, signals: Signals
) -> tuple[dict[str, Any], BaseException | None]:
    """The last record, and what stopped the run. All the processes hear of that, whichever of them it reached."""

    def stop() -> bool:
        if signals.number is not None and _is_first(run):
            report(Notice("Stopping at the end of this step. Press Ctrl-C again to end at once."))
        return signals.number is not None or report.error is not None

    usual, values = Config().flat() | {"wandb.mode": run.config.wandb.mode}, run.config.flat()
    idle = [name for name in values if name.startswith(_NEED_LAUNCH) and values[name] != usual[name]]
    run.notices.extend(f"{name}={values[name]} has no effect without `launch train`." for name in idle)
    record = run_worker(run, device, report, stop)
    causes = [(signals.number, report.error is not None)] * run.config.cluster.workers
    if len(causes) > 1:
        dist.all_gather_object(causes, causes[0])
    if any(failed for _, failed in causes):
        return record, report.error or TrainingError(f"`report` failed on worker 0. The run is saved in {run.dir}.")
    if numbers := [number for number, _ in causes if number is not None]:
        if _is_first(run):
            report(Notice(f"Stopped, and saved in {run.dir}. The same command goes on from there."))
        return record, Interrupted(numbers[0], orderly=True)
    return record, None


def _is_first(run: Run) -> bool:
    return run.config.cluster.workers == 1 or dist.get_rank() == 0


def _device(choice: str) -> torch.device:
    if choice != "cpu" and torch.backends.cuda.is_built():
        prefer_expandable_segments()
    if choice == "cpu" or (choice == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index, gpus = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if index >= gpus:
        raise ConfigError(f"{index + 1} or more workers on this machine need a GPU each, but it has {gpus}.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


@contextmanager
def _process_group(config: Config, device: torch.device) -> Iterator[None]:
    if config.cluster.workers == 1 or dist.is_initialized():
        yield
        return
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=timedelta(seconds=config.cluster.timeout_s))
    yield
    dist.destroy_process_group()  # not after an error: it could wait for a collective that will never end


def print_event(event: Event) -> None:
    match event:
        case Started():
            line = f"{event.parameters:,} parameters on {event.device} in {event.precision}, after step {event.step}"
        case Logged(record):
            names = "loss", *(name for name in record if name.partition("/")[0] == "val_loss"), "tokens_per_s"
            shown = [name for name in names if record.get(name) is not None]
            line = "  ".join([f"step {record['step']}", *(f"{name} {record[name]:.6g}" for name in shown)])
        case Notice(text):
            line = text
    write(sys.stdout, f"{escaped(line)}\n")
