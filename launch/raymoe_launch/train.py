"""`launch train`."""

import contextlib
from collections.abc import Iterator

from raymoe.cluster import train_on_ray
from raymoe.config import Config
from raymoe.run.folder import Run
from raymoe.train.events import Event, Notice, Report
from raymoe_launch.terminal import Terminal
from raymoe_launch.tracking import Tracker


def run(config: Config) -> None:
    train_on_ray(config, watch)


@contextlib.contextmanager
def watch(run: Run) -> Iterator[Report]:
    with Terminal(run) as terminal, Tracker(run, terminal.show) as tracker:

        def report(event: Event) -> None:
            tracker.log(event)
            terminal.show(event)

        advise(run, terminal.show)
        yield report


def advise(run: Run, report: Report) -> None:
    if run.finished and (changes := [change for change in run.changes if not change.startswith("cluster.")]):
        report(Notice(f"It is not trained again, though this command changes {', '.join(changes)}."))
