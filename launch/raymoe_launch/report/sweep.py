"""The page of a sweep: its settings ranked by their mean over the seeds, their curves, and the trials."""

import dataclasses
import functools
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from raymoe.config import ConfigError
from raymoe.run.history import History
from raymoe.run.saved import SavedRun, read_run
from raymoe.storage import StoragePath
from raymoe_launch.report.charts import COLOURS, Line, Markup, chart, legend, loss_text, section, table, tag
from raymoe_launch.report.metrics import Curve, read_metrics
from raymoe_launch.search import label
from raymoe_launch.sweep_folder import Trial, swept_keys

SEED = "seed"
CHARTS = {"val_loss": "Validation loss", "loss": "Training loss", "grad_norm": "Gradient norm"}


@dataclasses.dataclass
class Setting:
    """The trials that differ only in their seed, best first."""

    keys: dict[str, str]
    trials: list[Trial]

    @property
    def losses(self) -> list[float]:
        return [trial.val_loss for trial in self.trials if trial.status == "finished" and trial.val_loss is not None]

    @property
    def furthest(self) -> list[Trial]:
        """Those that stand for it: the finished ones, or else the unfinished, or else the failed."""
        for statuses in (("finished",), ("running", "stopped")):
            if trials := [trial for trial in self.trials if trial.status in statuses]:
                return trials
        return self.trials


class SweepPage:
    def __init__(self, folder: StoragePath, trials: list[Trial]) -> None:
        """`trials` are in the order of their rank."""
        self._folder, self._run = folder, functools.cache(functools.partial(_run_in, folder))
        self._trials = [self._up_to_date(trial) for trial in trials]
        settings = _by_setting(part for each in _by_setting(self._trials) for part in self._with_lengths(each.trials))
        self._settings = sorted(settings, key=lambda each: statistics.fmean(each.losses or [np.inf]))
        self._has_seeds = len(self._settings) < len(trials)
        self._colours: dict[str, str] = {}  # of the trials that are drawn, by folder
        self.best: tuple[str, SavedRun] | None = None  # a title and a run: the best trial of the first curve
        self._curves = self._draw()

    def parts(self) -> list[Markup]:
        about = f"A sweep of {len(self._trials):,} trial{'s' * (len(self._trials) != 1)}: {_statuses(self._trials)}"
        return [
            tag("header", tag("h1", self._folder.name), tag("p.about", about)),
            self._settings_table() if self._has_seeds else self._trials_table(),
            self._curves,
            self._trials_table() if self._has_seeds else Markup(),
        ]

    def _up_to_date(self, trial: Trial) -> Trial:
        """sweep.json is written only when a trial starts or ends."""
        last = History(self._folder / trial.folder).last() if trial.status == "running" else {}
        return dataclasses.replace(trial, step=last["step"]) if last else trial

    def _with_lengths(self, trials: list[Trial]) -> list[Trial]:
        """An earlier command may have given some seeds another `train.steps`, which sweep.json does not tell."""
        if len({trial.step for trial in trials}) == 1:
            return trials
        lengths = {each.folder: saved.config.train.steps for each in trials if (saved := self._run(each.folder))}
        if len(set(lengths.values())) <= 1:
            return trials
        marks = [{"train.steps": str(lengths.get(each.folder, max(lengths.values())))} for each in trials]
        return [
            dataclasses.replace(each, overrides=each.overrides | mark) for each, mark in zip(trials, marks, strict=True)
        ]

    def _draw(self) -> Markup:
        lines: dict[str, list[Line]] = {name: [] for name in CHARTS}
        drawn, starts = lines["loss"], []
        for rank, setting in enumerate(self._settings, 1):
            if len(drawn) == len(COLOURS):
                break
            runs = [(trial, saved) for trial in setting.furthest if (saved := self._run(trial.folder))]
            read = [(*run, metrics) for run in runs if (metrics := read_metrics(History(run[1].dir), samples=2)).step]
            if not read:
                continue
            colour, (best, saved, _) = COLOURS[len(drawn)], read[0]
            name = label({key: _rounded(value) for key, value in setting.keys.items()}) or "all seeds"
            name = f"{rank}. {name}" if setting.losses else f"{name} ({best.status})"
            for key, each in lines.items():
                each.append(over_seeds(name, [metrics.curves[key] for *_, metrics in read], colour))
            starts += [metrics.start(each.config) for _, each, metrics in read]
            self._colours |= {trial.folder: colour for trial, *_ in read}
            title = "Best seed of the best setting" if self._has_seeds else "Best trial"
            self.best = self.best or (f"{title if setting.losses else 'Unfinished trial'}: {best.label}", saved)
        about = (
            "A line is the mean over the seeds, and its band goes from the lowest to the highest. " * self._has_seeds
        )
        if len(drawn) == len(COLOURS) < len(self._settings):
            about += f"The best {len(drawn)} of {len(self._settings):,} are drawn."
        start = min(starts, default=0)
        charts = [chart(title, lines[name], start=start, named=False) for name, title in CHARTS.items()]
        charts.insert(1, _second_half(lines["val_loss"], start))
        return section("Curves", about.strip(), legend(drawn), tag("div.charts.wide.tall", *charts))

    def _settings_table(self) -> Markup:
        keys, rows = sorted({key for setting in self._settings for key in setting.keys}), []
        for rank, setting in enumerate(self._settings, 1):
            losses, trials = setting.losses, setting.trials
            figures = [statistics.fmean(losses), min(losses), max(losses)] if losses else [None] * 3
            mean, lowest, highest = map(_loss, figures)
            deviation = _loss(statistics.stdev(losses) if len(losses) > 1 else None)
            place, values = self._rank(rank if losses else None, setting.furthest), _values(setting.keys, keys)
            seeds = tag("span.status" + ".alarm" * any(trial.error for trial in trials), _statuses(trials))
            rows.append((place, mean, deviation, *values, seeds, lowest, highest))
        heads = ("Rank", "Mean loss", "Deviation", *keys, "Seeds", "Lowest", "Highest")
        about = "The last validation loss of each setting's finished seeds, and their sample standard deviation."
        return section("Over the seeds", about, table(heads, rows, numeric=(*heads[1:3], *heads[-2:])))

    def _trials_table(self) -> Markup:
        keys = swept_keys(self._trials)
        rows = [
            (
                self._rank(rank if trial.status == "finished" else None, [trial]),
                _loss(trial.val_loss),
                *_values(trial.overrides, keys),
                "-" if trial.step is None else f"{trial.step:,}",
                tag("span.alarm" if trial.error else "span", trial.status, tag("small.error", _cause(trial))),
                tag("small", "" if trial.step is None else trial.folder),
            )
            for rank, trial in enumerate(self._trials, 1)
        ]
        heads = ("Rank", "Validation loss", *keys, "Step", "Status", "Folder")
        return section("Trials", "", table(heads, rows, numeric=("Validation loss", "Step")))

    def _rank(self, rank: int | None, trials: list[Trial]) -> Markup:
        colour = next(filter(None, (self._colours.get(trial.folder) for trial in trials)), "none")
        return tag("span.swatch", str(rank or "-"), style=f"--c:{colour}")


def over_seeds(name: str, curves: list[Curve], colour: str) -> Line:
    """At the steps that all have logged: a mean would jump where one of them ends."""
    if len(curves) == 1:
        return Line(name, curves[0], colour)
    steps = functools.reduce(np.intersect1d, [curve.steps for curve in curves])
    values = np.stack([curve.values[curve.steps.searchsorted(steps)] for curve in curves])
    return Line(name, Curve(steps, (values / len(curves)).sum(0)), colour, (values.min(0), values.max(0)))


def _second_half(lines: list[Line], start: int) -> Markup:
    """The best settings lie too close together for an axis that shows the first steps' losses."""
    middle, cut = (start + max([start, *(int(step) for line in lines for step in line.curve.steps[-1:])])) // 2, []
    for name, curve, colour, band in lines:
        kept = curve.steps >= middle
        cut.append(Line(name, Curve(curve.steps[kept], curve.values[kept]), colour, tuple(each[kept] for each in band)))
    return chart("Validation loss, second half", cut, start=middle, named=False)


def _by_setting(trials: Iterable[Trial]) -> list[Setting]:
    groups: dict[tuple[tuple[str, str], ...], list[Trial]] = defaultdict(list)
    for trial in trials:
        groups[tuple(sorted(pair for pair in trial.overrides.items() if pair[0] != SEED))].append(trial)
    return [Setting(dict(keys), group) for keys, group in groups.items()]


def _run_in(folder: StoragePath, name: str) -> SavedRun | None:
    with suppress(ConfigError):  # it has not started, or failed to
        return read_run(str(folder / name))
    return None


def _rounded(value: str) -> str:
    """Optuna draws all of a float's digits."""
    return f"{float(value):.3g}" if re.fullmatch(r"-?\d+\.\d{8,}(e-?\d+)?", value) else value


def _values(overrides: dict[str, str], keys: list[str]) -> list[Markup]:
    return [tag("code", _rounded(overrides.get(key, "-")), title=overrides.get(key)) for key in keys]


def _loss(value: float | None) -> str:
    return "-" if value is None else loss_text(value)


def _statuses(trials: list[Trial]) -> str:
    return ", ".join(f"{count:,} {status}" for status, count in Counter(trial.status for trial in trials).items())


def _cause(trial: Trial) -> str:
    """A traceback ends with it."""
    lines = (trial.error or "").splitlines()
    return " ... ".join(lines[:1] + lines[1:][-1:])
