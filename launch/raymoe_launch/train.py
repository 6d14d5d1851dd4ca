"""`launch train`, and how it shows a run: a progress bar on a terminal, and elsewhere a line for each logged step."""

import contextlib
import datetime
import time
from collections.abc import Iterator
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, TextColumn
from rich.table import Column
from rich.text import Text

from raymoe.cluster import Interrupted, train_on_ray
from raymoe.config import Config
from raymoe.output import escaped
from raymoe.run.folder import Run
from raymoe.train.events import Event, Logged, Notice, Report, Started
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


class _Console(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(escaped(text), **options)


class Screen:
    """What the runs of one command share. Any thread may write to it."""

    def __init__(self, labelled: bool = False) -> None:
        # Paths and messages hold users' text, in which brackets and colons are not rich's markup.
        self.console = _Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        self.live = self.console.is_interactive
        # Short of the edge, where the terminal's echo of ^C would wrap and leave a stale bar behind.
        spare = self.console.width - 68
        label = TextColumn(
            "{task.fields[label]}", markup=False, table_column=Column(no_wrap=True, max_width=max(8, spare - 9))
        )
        columns: list[ProgressColumn] = [label, BarColumn(8)] if labelled else [BarColumn(min(40, max(8, spare)))]
        self.progress = Progress(
            *columns,
            TextColumn("{task.description}", markup=False),
            console=self.console,
            refresh_per_second=2,
            transient=True,
            disable=not self.live,
        )

    def stop(self) -> None:
        if self.live:
            self.progress.stop()


class RunView:
    """One run on a screen. `label` starts each of its lines."""

    def __init__(self, run: Run, screen: Screen, label: str = "") -> None:
        self._run, self._screen, self._steps = run, screen, run.config.train.steps
        self._prefix = f"{label}: " if label else ""
        self._task = screen.progress.add_task("starting the workers", total=None, label=label)
        self._began, self._first_step = time.monotonic(), 0
        self._shape = ""
        self.last: dict[str, Any] = {}

    def show(self, event: Event) -> None:
        match event:
            case Started():
                self._start(event)
            case Logged(record):
                self._log(record)
            case Notice(text):
                self._say(text, style="yellow" if self._screen.live else None)

    def close(self) -> None:
        self._screen.progress.remove_task(self._task)

    def _say(self, text: str, style: str | None = None) -> None:
        self._screen.console.print(self._prefix + text, style=style)

    def _start(self, event: Started) -> None:
        workers = event.workers
        cuts = {"the blocks": event.pipeline, "each sequence": event.context, "the experts": event.expert}
        split = " and ".join(f"{what} split {ways} ways" for what, ways in cuts.items() if ways > 1)
        shape = (
            f"{_count(event.parameters)} parameters, {_count(event.active_parameters)} active, in {event.precision}"
            f" on {workers} {event.device.partition(':')[0]} worker{'s' * (workers > 1)}"
        ) + (f", with {split}." if split else ".")
        if shape != self._shape:
            self._say(shape)
        if event.step:
            self._say(f"Going on from the checkpoint of step {event.step}.")
        elif self._shape:
            self._say("Starting again from the first step: there is no checkpoint yet.")
        self._shape, self._began, self._first_step = shape, time.monotonic(), event.step
        description = f"step {event.step}/{self._steps}"
        self._screen.progress.update(self._task, total=self._steps, completed=event.step, description=description)

    def _log(self, record: dict[str, Any]) -> None:
        self.last, step = record, record["step"]
        seconds = (time.monotonic() - self._began) / max(1, step - self._first_step) * (self._steps - step)
        position = f"step {step:>{len(str(self._steps))}}/{self._steps}"
        speed = (
            f"{_number(record.get('tokens_per_s'), ',.0f')} tokens/s  {datetime.timedelta(seconds=round(seconds))} left"
        )
        if not self._screen.live:
            self._say(f"{position}  {_losses(record)}  {speed}")
            return
        description = f"{position}  loss {_number(record.get('loss'), '.4f')}  {speed}"
        self._screen.progress.update(self._task, completed=step, description=description)
        if "val_loss" in record:
            self._say(f"{position}  {_losses(record)}")


class Terminal(RunView):
    """A run that has the screen to itself."""

    def __init__(self, run: Run) -> None:
        super().__init__(run, Screen())

    def __enter__(self) -> Self:
        if not self._run.finished:
            self._say(f"Run folder: {self._run.dir}")
            self._screen.progress.start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._screen.stop()
        folder = self._run.dir
        if error is None:
            last = self.last if self.last.get("step") == self._steps else self._run.history.last()
            done = "This run is already finished" if self._run.finished else "Finished"
            self._say(f"{done}: step {last.get('step')}  {_losses(last)}", style="bold")
            if last.get("step", self._steps) < self._steps:
                self._say(f"A callback stopped it before train.steps={self._steps}.")
            self._say(f"Results are in {folder}: metrics.jsonl, checkpoints/ and config.yaml.")
            if self._run.finished:
                self._say("To train again from the start, give another run.dir.")
        elif isinstance(error, Interrupted) and error.orderly:
            self._say(f"Stopped, and saved in {folder}. The same command goes on from there.")
        elif isinstance(error, KeyboardInterrupt):
            self._say(f"Stopped without saving. The same command goes on from the newest checkpoint in {folder}.")


def _losses(record: dict[str, Any]) -> str:
    names = sorted(name for name in record if name == "loss" or name.partition("/")[0] == "val_loss")
    return "  ".join(f"{name} {_number(record[name], '.4f')}" for name in names)


def _number(value: float | None, layout: str) -> str:
    return "nan" if value is None else format(value, layout)


def _count(parameters: int) -> str:
    return f"{parameters / 1e9:.2f}B" if parameters >= 1e9 else f"{parameters / 1e6:.2f}M"
