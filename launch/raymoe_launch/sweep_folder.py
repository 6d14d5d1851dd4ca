"""A sweep's folder: one run folder for each trial, sweep.json, which lists them, and results.csv."""

import csv
import dataclasses
import hashlib
import io
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from raymoe.config import Config, ConfigError, TrainingError
from raymoe.config.keys import AUTO, Role
from raymoe.config.overrides import spelled
from raymoe.migrations import read_stored, typed, write_stored
from raymoe.run.folder import check_finished
from raymoe.run.keys import as_begun, changed_keys, decides_result, fill_auto, resolve_auto, with_absolute_paths
from raymoe.run.lock import RunLock
from raymoe.run.saved import SWEEP, SavedRun, find_run
from raymoe.storage import StoragePath
from raymoe_launch.search import label

ConfigOf = Callable[[Mapping[str, str]], Config]  # what this command makes of a trial's overrides
ROLES = Config.roles()
MAX_NAME = 120


@dataclasses.dataclass
class Trial:
    folder: str  # inside the sweep's
    overrides: dict[str, str]  # of the swept keys
    status: str = "running"  # or finished, stopped, failed
    step: int | None = None
    val_loss: float | None = None
    error: str | None = None
    differs: dict[str, str] = dataclasses.field(default_factory=dict)  # from the newest command, in other keys

    @property
    def label(self) -> str:
        return label(self.overrides) or self.folder


class SweepFolder:
    def __init__(self, lock: RunLock, fixed: Mapping[str, Any]) -> None:
        """`fixed` are the keys that this command gives all of its trials."""
        self.dir, self._lock, self._saved = lock.folder, lock, False
        auto, earlier = read_sweep(self.dir) or ({}, None)
        taken = [name for name in ("run.json", "results.csv") if (self.dir / name).exists()]
        if earlier is None and taken:
            raise ConfigError(f"run.dir={self.dir} is not a sweep's folder, yet holds {taken[0]}. Use another run.dir.")
        # A trial that never got a folder has left nothing to come back to.
        self._trials = {trial.folder: trial for trial in earlier or () if trial.step is not None}
        for trial in self._trials.values():
            trial.status = "stopped" if trial.status == "running" else trial.status
        given = [name for name in Config.auto_keys() if fixed.get(name, AUTO) != AUTO and decides_result(name)]
        self._auto = auto | {name: fixed[name] for name in given}
        self._earlier = {folder: saved for folder in self._trials if (saved := self._run(folder))}
        self._claimed: set[str] = set()

    def check_finished(self, is_asked_for: Callable[[dict[str, str]], bool], config_of: ConfigOf) -> None:
        """Refuses a command that asks for a trial that trains no further, with keys that its results would not show."""
        for folder, saved in self._earlier.items():
            if is_asked_for(self._trials[folder].overrides):
                try:
                    config = config_of(self._trials[folder].overrides)
                except ConfigError:
                    continue
                step = saved.reached
                config = Config.from_stored(with_absolute_paths(config.flat()))
                check_finished(saved, step, resolve_auto(config, saved, step))

    def claim(self, overrides: dict[str, str], config: Config | None) -> Trial:
        """The trial with these overrides. One with the same results is the same, as when `k=1` has become `k=1,2`."""
        free = [trial for trial in self._trials.values() if trial.folder not in self._claimed]
        same = [trial for trial in free if trial.overrides == overrides]
        if config and not same and (others := [each for each in free if each.overrides.keys() != overrides.keys()]):
            with suppress(ConfigError):
                wanted = self._resolved(config)
                same = [each for each in others if self._is_trained_with(each, wanted, overrides)]
        trial = same[0] if same else self._trials.get(folder_name(overrides))
        if trial is None or not same:
            name = folder_name(overrides, hashed=trial is not None)
            trial = self._trials[name] = Trial(name, overrides)
        trial.overrides = dict(sorted((trial.overrides | overrides).items()))
        trial.status, trial.error = "running", None
        self._claimed.add(trial.folder)
        return trial

    def for_trial(self, trial: Trial, config: Config) -> Config:
        """A new trial takes for `auto` what the sweep's others took. One that has begun has values of its own."""
        if trial.folder in self._earlier:
            return config
        other = next(filter(None, (self._run(folder, begun=False) for folder in self._trials)), None)
        return fill_auto(config, ({"data.chat_date": other.config.data.chat_date} if other else {}) | self._auto)

    def mark_differences(self, config_of: ConfigOf) -> None:
        """So that the table shows no earlier command's trial as if this one's keys had trained it."""
        for folder in self._earlier:
            trial, saved = self._trials[folder], self._run(folder)
            with suppress(ConfigError):
                stored = saved.config.flat() if saved else {}
                names = _differences(saved, self._resolved(config_of(trial.overrides))) if saved else []
                shown = [name for name in names if ROLES[name] is not Role.NEUTRAL]
                trial.differs = {name: spelled(stored[name]) for name in shown if name != "train.steps"}

    def _resolved(self, config: Config) -> Config:
        return resolve_auto(Config.from_stored(with_absolute_paths(fill_auto(config, self._auto).flat())), None)

    def _is_trained_with(self, trial: Trial, config: Config, overrides: dict[str, str]) -> bool:
        saved, swept = self._earlier.get(trial.folder), trial.overrides | overrides
        return saved is not None and all(
            ROLES[name] is Role.NEUTRAL and name not in swept for name in _differences(saved, config)
        )

    def _run(self, folder: str, begun: bool = True) -> SavedRun | None:
        with suppress(ConfigError):  # the trial says so, if it is trained
            if (saved := find_run(self.dir / folder)) and (not begun or saved.has_begun):
                return saved
        return None

    def ranked(self) -> list[Trial]:
        return _shown(self._trials.values())

    def check_held(self) -> None:
        """The lock stays with a folder that is moved."""
        with suppress(FileNotFoundError, ValueError):
            if not self._saved or read_stored(self.dir / SWEEP, "sweep")["token"] == self._lock.owner:
                return
        raise TrainingError(f"run.dir={self.dir} was removed, moved or taken over, so this sweep stops.")

    def save(self) -> None:
        self.check_held()
        trials = [vars(trial) for trial in _ranked(self._trials.values())]
        write_stored(self.dir / SWEEP, "sweep", {"token": self._lock.owner, "auto": self._auto, "trials": trials})
        self._saved = True

    def save_table(self) -> None:
        trials, text = self.ranked(), io.StringIO()
        keys = swept_keys(trials)
        rows: list[list[object]] = [["rank", "val_loss", "step", "status", *keys, "folder", "error"]]
        for rank, trial in enumerate(trials, 1):
            position = rank if trial.status == "finished" else None
            values = [trial.overrides.get(key) for key in keys]
            rows.append([position, trial.val_loss, trial.step, trial.status, *values, trial.folder, trial.error])
        csv.writer(text).writerows([_no_formula(cell) for cell in row] for row in rows)
        (self.dir / "results.csv").write_bytes(text.getvalue().encode(errors="backslashreplace"))


def read_trials(sweep_dir: StoragePath) -> list[Trial] | None:
    """A sweep's trials as its table shows them, best first, or None if the folder is not a sweep's."""
    return _shown(sweep[1]) if (sweep := read_sweep(sweep_dir)) else None


def read_sweep(sweep_dir: StoragePath) -> tuple[dict[str, Any], list[Trial]] | None:
    """What `auto` stands for in it, and its trials."""
    file = sweep_dir / SWEEP
    if not file.exists():
        return None
    try:
        record = read_stored(file, "sweep")
        trials = typed(list[Trial], record["trials"], "trials")
        if stray := [trial.folder for trial in trials if not re.fullmatch(r"\w[\w.,=+-]*", trial.folder)]:
            raise ValueError(f"{stray[0]!r} is not a trial's folder")
        return dict(record["auto"]), _ranked(trials)
    except ConfigError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ConfigError(f"{file} is damaged, or is not raymoe's ({error}).") from error


def folder_name(overrides: dict[str, str], hashed: bool = False) -> str:
    """Readable, and safe in a shell, a URL and a file system that ignores case. A hash makes up for what is lost."""
    pairs = sorted(overrides.items())
    exact = ",".join(f"{key}={value}" for key, value in pairs) or "default"
    safe = ",".join("=".join(re.sub(r"[^a-z0-9._+-]", "_", text.lower()) for text in pair) for pair in pairs)
    safe = (safe or exact)[:MAX_NAME].rstrip(".")
    if safe == exact and not hashed:
        return safe
    return f"{safe}-{hashlib.sha256(json.dumps(pairs).encode()).hexdigest()[:8]}"


def swept_keys(trials: Iterable[Trial]) -> list[str]:
    return sorted({key for trial in trials for key in trial.overrides})


def _ranked(trials: Iterable[Trial]) -> list[Trial]:
    def order(trial: Trial) -> tuple[bool, bool, float, str]:
        loss = math.inf if trial.val_loss is None else float(trial.val_loss)
        return trial.status == "failed", trial.status != "finished", loss, trial.label

    return sorted(trials, key=order)


def _shown(trials: Iterable[Trial]) -> list[Trial]:
    return [dataclasses.replace(trial, overrides=trial.overrides | trial.differs) for trial in _ranked(trials)]


def _differences(saved: SavedRun, config: Config) -> list[str]:
    """A key that waits for the data to be read is taken to be the same."""
    config = as_begun(config, saved)
    values = config.flat()
    return [
        name for name in changed_keys(saved.config, config) if name not in Config.auto_keys() or values[name] != AUTO
    ]


def _no_formula(cell: object) -> object:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    if isinstance(cell, str) and re.match(r"\s*[=+@-]|[\t\r]", cell) and not re.fullmatch(r"-[\d.]+(e[+-]\d+)?", cell):
        return f"'{cell}"
    return cell
