"""`launch train -m`: runs a sweep's trials on one cluster, as many at a time as fit, and shows how they ended."""

import contextlib
import hashlib
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from raymoe.cluster import Cluster, Interrupted
from raymoe.config import ClusterConfig, Config, ConfigError, RaymoeError, TrainingError
from raymoe.config.saving import check_location
from raymoe.output import printable
from raymoe.run.folder import Run
from raymoe.run.keys import find_default_folder
from raymoe.run.lock import locked
from raymoe.storage import StoragePath
from raymoe.train.events import Event, Logged, Report
from raymoe_launch.search import Point, Search, swept_values
from raymoe_launch.sweep_folder import SweepFolder, Trial, read_sweep, swept_keys
from raymoe_launch.tracking import Tracker
from raymoe_launch.train import RunView, Screen, advise

TICK_S = 0.2  # how soon a signal is noticed
PIPE_WIDTH = 10_000  # a file has no right edge


def run(overrides: Sequence[str], folder: Path | None, name: str | None) -> None:
    search = Search(overrides, folder, name)
    sweep_dir = sweep_dir_of(search)
    sweep_dir.check_reachable("run.dir")
    address = ClusterConfig(address=search.values["cluster.address"]).address
    with locked(sweep_dir) as lock, Cluster(address) as cluster:
        sweep_folder = SweepFolder(lock, search.fixed)
        grid = [swept_values(swept) for swept in search.grid()]
        # Optuna's sampler is seeded, so it asks for its earlier trials again.
        sweep_folder.check_finished(lambda each: each in grid if grid else [*each] == search.keys, search.config_of)
        sweep = Sweep(search, sweep_folder, cluster)
        if address:  # one that does not answer costs one timeout, and not one for each trial
            cluster.place(ClusterConfig(device="cpu", wait_s=1))
        sweep.run()


def sweep_dir_of(search: Search) -> StoragePath:
    """By default it follows from which keys are swept, and not from their values, so that a grid can grow."""
    given = search.values["run.dir"]
    check_location("run.dir", given)
    if given == "":
        raise ConfigError("run.dir is empty. Give it a value, or leave the key out.")

    def named(name: str) -> StoragePath:
        identity = " ".join([search.sweeper, *search.keys, name])
        return StoragePath(f"runs/sweep-{hashlib.sha256(identity.encode()).hexdigest()[:8]}")

    def stored(sweep_dir: StoragePath) -> Mapping[str, Any] | None:
        return sweep[0] if (sweep := read_sweep(sweep_dir)) else None

    return StoragePath(given) if given else find_default_folder(search.fixed, named, stored)


class Sweep:
    """The main thread composes and starts the trials, in order. Each then has a thread that waits on its workers."""

    def __init__(self, search: Search, folder: SweepFolder, cluster: Cluster) -> None:
        self._search, self._folder, self._cluster = search, folder, cluster
        self._screen = Screen(labelled=True)
        self._changed = threading.Condition()  # guards all that follows, and the folder
        self._trials: dict[str, Trial] = {}  # this command's
        self._shares: dict[str, Fraction] = {}  # of the cluster, by the running trial's folder
        self._opening: Trial | None = None  # which is reading its data, and has no workers yet
        self._begun = False  # until a trial is accepted, a failure may be a mistake of the whole command

    def run(self) -> None:
        try:
            if results := self._search.run(self._run_batch):
                self._keep_results(results)
        except Interrupted:
            self._await_saves()
            if self._begun:
                self._conclude("Stopped. The same command skips the finished trials, and goes on with the others.")
            raise
        finally:
            self._screen.stop()
        failed = [trial for trial in self._trials.values() if trial.status == "failed"]
        if not self._begun:
            same = len({trial.error for trial in failed}) == 1
            raise ConfigError(f"{'' if same else f'No trial can run. With {failed[0].label}: '}{failed[0].error}")
        self._conclude(f"Results are in {self._folder.dir}: results.csv, and a folder for each trial.")
        if failed:
            raise TrainingError(f"{len(failed)} of {len(self._trials)} trials failed. The same command retries them.")

    def _run_batch(self, batch: Sequence[Point]) -> list[float]:
        trials = [self._start(swept) for swept in batch]
        self._wait_until(lambda: not self._shares)
        # Optuna learns nothing from a failure, but it does learn to keep away from an infinite loss.
        return [math.inf if t.status == "failed" or t.val_loss is None else t.val_loss for t in trials]

    def _start(self, swept: Point) -> Trial:
        overrides = swept_values(swept)
        if known := self._trials.get(str(overrides)):  # Optuna may draw a point again
            return known
        config, share, refusal = None, Fraction(0), None
        try:
            config = self._search.config(swept)
            threads, share = self._portion(config)
        except ConfigError as error:
            refusal = error
        self._wait_until(lambda: self._opening is None and sum(self._shares.values()) + share <= 1)
        with self._changed:
            self._folder.check_held()
            trial = self._trials[str(overrides)] = self._folder.claim(overrides, config)
            if refusal or not config:
                self._end(trial, refusal)
            else:
                arguments = (trial, self._in_the_sweep(config, trial, threads))
                self._shares[trial.folder], self._opening = share, trial
                threading.Thread(target=self._train, args=arguments, daemon=True).start()
        return trial

    def _portion(self, config: Config) -> tuple[int | None, Fraction]:
        """Each worker's threads, and the trial's share of the cluster. Few trials on many cores get more threads."""
        threads, room = config.cluster.threads, self._cluster.fits(config)
        if threads:
            return threads, Fraction(1, room)
        wanted, threads = min(room, self._search.at_once), 1
        if wanted == 1:
            return None, Fraction(1)
        with contextlib.suppress(ConfigError):
            while self._cluster.fits(config.with_keys({"cluster.threads": threads + 1})) >= wanted:
                threads += 1
        return threads, Fraction(1, wanted)

    def _in_the_sweep(self, config: Config, trial: Trial, threads: int | None) -> Config:
        sweep_dir, wandb = self._folder.dir, config.wandb
        own = {
            "run.dir": str(sweep_dir / trial.folder),
            "data.cache": config.data.cache or str(sweep_dir / "tokens"),
            "cluster.threads": threads,
            "wandb.group": wandb.group or sweep_dir.name,
            "wandb.name": f"{wandb.name} {trial.label}" if wandb.name else trial.label,
        }
        return self._folder.for_trial(trial, config.with_keys(own))

    def _train(self, trial: Trial, config: Config) -> None:
        earlier: list[Run] = []
        try:
            record = self._cluster.train(config, partial(self._watch, trial, earlier))
            trial.step, trial.val_loss = record.get("step"), record.get("val_loss")
            if trial.val_loss is None:
                raise TrainingError("Its validation loss is not finite.")
        except BaseException as error:  # of any kind, or the main thread would wait for ever
            self._end(trial, error)
        else:
            self._end(trial, None, bool(earlier))

    @contextlib.contextmanager
    def _watch(self, trial: Trial, earlier: list[Run], run: Run) -> Iterator[Report]:
        if self._cluster.stopping:
            raise Interrupted(self._cluster.stopping)
        if run.finished:
            earlier.append(run)
        self._begin(trial)
        view = RunView(run, self._screen, printable(trial.label))
        advise(run, view.show)

        def report(event: Event) -> None:
            if isinstance(event, Logged):
                trial.step, trial.val_loss = event.record["step"], event.record.get("val_loss", trial.val_loss)
            tracker.log(event)
            view.show(event)

        with contextlib.closing(view), Tracker(run, view.show) as tracker:
            with self._changed:
                self._opening = None
                self._changed.notify_all()
            yield report

    def _begin(self, trial: Trial) -> None:
        with self._changed:
            if not self._begun:
                self._begun, count = True, self._search.trials
                self._screen.console.print(f"Sweep of {count} trial{'s' * (count > 1)} in {self._folder.dir}")
                for refused in self._trials.values():
                    if refused.status == "failed":
                        show_outcome(self._screen.console, refused)
                self._screen.progress.start()
            trial.step = trial.step or 0
            self._folder.save()

    def _end(self, trial: Trial, error: BaseException | None, earlier: bool = False) -> None:
        with self._changed:
            self._shares.pop(trial.folder, None)
            self._opening = None if self._opening is trial else self._opening
            self._changed.notify_all()
            trial.status = "stopped" if isinstance(error, Interrupted) else "failed" if error else "finished"
            if trial.status == "failed":
                trial.error = str(error) if isinstance(error, RaymoeError) else f"{type(error).__name__}: {error}"
            if self._begun:
                show_outcome(self._screen.console, trial, earlier, isinstance(error, Interrupted) and error.orderly)
                with contextlib.suppress(
                    OSError, TrainingError
                ):  # the end of the sweep saves again, and reports a failure
                    self._folder.save()

    def _wait_until(self, ready: Callable[[], bool]) -> None:
        with self._changed:
            while not ready() and not self._cluster.stopping:
                self._changed.wait(TICK_S)
        if self._cluster.stopping:
            raise Interrupted(self._cluster.stopping)

    def _await_saves(self) -> None:
        """A trial that is still tokenising has nothing to save, and is not waited for."""
        with self._changed:
            self._changed.wait_for(lambda: len(self._shares) == (self._opening is not None))
            if self._opening:
                self._opening.status = "stopped"

    def _keep_results(self, results: bytes) -> None:
        if any(trial.status == "finished" for trial in self._trials.values()):
            (self._folder.dir / "optimization_results.yaml").write_bytes(results)

    def _conclude(self, farewell: str) -> None:
        self._screen.stop()
        with self._changed:
            self._folder.mark_differences(self._search.config_of)
            self._folder.save()
            self._folder.save_table()
            show_ranking(self._screen.console, self._folder.ranked())
        self._screen.console.print(farewell)


def show_outcome(console: Console, trial: Trial, earlier: bool = False, saved: bool = False) -> None:
    if trial.status == "failed":
        outcome = f"Failed: {trial.error}"
    elif trial.status == "finished":
        outcome = f"{'Already finished' if earlier else 'Finished'}: step {trial.step}  val_loss {_loss(trial)}"
    else:
        outcome = "Stopped, and saved." if saved else "Stopped without saving."
    console.print(f"{printable(trial.label)}: {outcome}", style="red" if trial.status == "failed" else "bold")


def show_ranking(console: Console, trials: Sequence[Trial]) -> None:
    keys = swept_keys(trials)
    numbers = [Column(name, justify="right", no_wrap=True) for name in ("rank", "val_loss", "step")]
    texts = [Column(printable(key), overflow="fold") for key in keys]
    table = Table(*numbers, Column("status", no_wrap=True), *texts, box=None, pad_edge=False)
    for rank, trial in enumerate(trials, 1):
        position = str(rank) if trial.status == "finished" else "-"
        values = [printable(trial.overrides.get(key, "-")) for key in keys]
        table.add_row(position, _loss(trial), str(trial.step or "-"), trial.status, *values)
    wide = Console(markup=False, emoji=False, highlight=False, width=None if console.is_terminal else PIPE_WIDTH)
    wide.print("", table, "", sep="\n")
    for trial in trials:
        if trial.error:
            first, *rest = trial.error.splitlines()  # a traceback was shown when it happened, and ends with the cause
            console.print(f"{printable(trial.label)} failed: {' ... '.join([first, *rest[-1:]])}")


def _loss(trial: Trial) -> str:
    return "-" if trial.val_loss is None else f"{trial.val_loss:.4f}"
