"""Keeps a training going: starts its workers again when they are lost, and when there is room for more."""

import dataclasses
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

from raymoe.cluster.failures import WorkerLost
from raymoe.cluster.placement import counted, layouts
from raymoe.config import Config, TrainingError
from raymoe.config.memory import Need, least_need
from raymoe.run.folder import Run
from raymoe.run.keys import architecture
from raymoe.run.saved import read_run
from raymoe.signals import Signals
from raymoe.train.events import Event, Logged, Notice, Report, Started

if TYPE_CHECKING:
    import torch

    from raymoe.cluster.supervisor import Supervisor

Watch = Callable[[Run], AbstractContextManager[Report]]
NewGroup = Callable[[Report], AbstractContextManager["Supervisor"]]


def unwatched(_: Run) -> AbstractContextManager[Report]:
    return nullcontext(lambda _: None)


def train_to_the_end(run: Run, new_group: NewGroup, signals: Signals, report: Report) -> dict[str, Any]:
    config, limit = run.config, run.config.cluster.max_restarts
    by_size = {layout.cluster.workers: layout for layout in layouts(config)}
    size, restarts, furthest = config.cluster.workers, 0, 0

    def follow(event: Event) -> None:
        """Only new ground starts the count again, so a crash that comes back at the same step ends the run."""
        nonlocal restarts, furthest, run
        if isinstance(event, Started):
            run = dataclasses.replace(run, changes=[], notices=[])  # they have been told
        step = event.step if isinstance(event, Started) else event.record["step"] if isinstance(event, Logged) else 0
        if step > furthest:
            restarts, furthest = 0, step
        report(event)

    while True:
        try:
            with new_group(follow) as group:
                layout = by_size[group.placement.workers]
                if layout.cluster.workers != size:
                    size = layout.cluster.workers
                    report(_resized(layout, config))
                work = partial(
                    _work, dataclasses.replace(run, config=layout, lock=run.lock.with_new_fencing_token()), os.getcwd()
                )
                record = group.run(work, paced=True)[0]
            # A callback may end it early.
            if record.get("step", 0) >= config.train.steps or read_run(run.dir, patient=True).finished:
                return record
        except WorkerLost as loss:
            signals.check()
            restarts += 1
            if restarts > limit:
                raise TrainingError(
                    f"{loss}\nGave up at cluster.max_restarts={limit}. The same command goes on from the newest"
                    " checkpoint."
                ) from None
            cause = str(loss).partition("\n")[0]
            report(Notice(f"{cause} Restarting ({restarts} of {limit})."))


def least_memory(config: Config) -> Need:
    return least_need(config, None if config.model.custom else architecture(config))


def _resized(layout: Config, full: Config) -> Notice:
    axes = [name for name in ("parallel.pipeline", "parallel.context") if full.flat()[name] > 1]
    more = "".join(f" {name}={layout.flat()[name]}," for name in axes)
    return Notice(
        f"Training on {layout.cluster.workers} of {counted(full.cluster.workers, 'worker')}, with{more}"
        f" parallel.expert={layout.parallel.expert} and train.micro_batch={layout.micro_batch}."
    )


def _work(run: Run, folder: str, device: "torch.device", report: Report, stop: Callable[[], bool]) -> dict[str, Any]:
    from raymoe.cluster.worker import importing, progress

    with importing():
        from raymoe.train.loop import run_worker  # here, so that only the workers import torch

    if run.config.own_code():  # the user's own code may lie in the driver's working folder
        sys.path.append(folder)
    return run_worker(run, device, report, stop, progress.set)
