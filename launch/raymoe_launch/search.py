"""Lets Hydra's sweepers choose a sweep's trials, and hands each batch to whoever runs them."""

import importlib
import itertools
import json
import logging
import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override, RangeSweep
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from raymoe.config import Config, ConfigError
from raymoe_launch.compose import Composer, flat_values, users_mistakes
from raymoe_launch.overrides import KEYS, MAPPINGS, ONE_FOR_A_SWEEP, checked, parsed, typed

MAX_TRIALS = 1000
RunBatch = Callable[[Sequence[Sequence[str]]], list[float]]  # from each trial's overrides to its loss


class BatchLauncher(Launcher):
    """Its task function takes a whole batch, so that the trials can run side by side.

    It is handed to the sweeper, and not installed in `hydra_plugins`, where every other Hydra app would load it.
    """

    def setup(self, *, hydra_context: HydraContext, task_function: Any, config: DictConfig) -> None:
        self._run_batch: RunBatch = task_function

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        return [
            JobReturn(overrides=overrides, status=JobStatus.COMPLETED, _return_value=loss)
            for overrides, loss in zip(job_overrides, self._run_batch(job_overrides), strict=True)
        ]


class Search:
    """The command line of a sweep. Building it checks all that can be checked without choosing a trial."""

    def __init__(self, overrides: Sequence[str], folder: Path | None = None, name: str | None = None) -> None:
        self._composer = composer = Composer(folder, name)
        given = [parsed(checked(override, composer.presets, sweeping=True)) for override in overrides]
        params = composer.load(_lines(given, swept=False)).hydra.sweeper.get("params") or {}
        with users_mistakes():
            from_file = [f"{key}={value}" for key, value in params.items()]
        every = [*(parsed(checked(line, composer.presets, sweeping=True)) for line in from_file), *given]
        chosen = {override.key_or_group: override for override in every}  # the last of each key wins
        self._fixed, self._swept = _lines(chosen.values(), swept=False), _lines(chosen.values(), swept=True)
        self._tree = composer.load(self._fixed)
        self._trees: dict[tuple[str | None, ...], DictConfig] = {}
        self.keys = sorted(key for key, override in chosen.items() if override.is_sweep_override())
        self.values = flat_values(self._tree, complete=False)  # which the swept keys are still to override
        self.fixed = {key: value for key, value in self.values.items() if key not in self.keys}
        self._refuse_swept_places()
        sweeper = self._tree.hydra.sweeper
        self.sweeper: str = self._tree.hydra.runtime.choices["hydra/sweeper"]
        if self.sweeper == "basic":
            if not isinstance(size := sweeper.max_batch_size, int | None) or (size is not None and size < 1):
                raise ConfigError(f"hydra.sweeper.max_batch_size={size} must be at least 1, or null.")
            self.trials = self.at_once = math.prod(_count(chosen[key]) for key in self.keys)
        elif "optuna" in sweeper._target_:
            with users_mistakes():
                _prepare_optuna(sweeper, bool(self.keys))
            self.trials, self.at_once = sweeper.n_trials, min(sweeper.n_trials, sweeper.n_jobs)
        else:
            raise ConfigError(f"hydra/sweeper={self.sweeper} is not supported. The sweepers are: basic, optuna.")
        if self.trials > MAX_TRIALS:
            raise ConfigError(f"This sweep has more than {MAX_TRIALS:,} trials, which is the limit. Split it up.")

    def config(self, swept: Sequence[str]) -> Config:
        """Composing is slow, so trials that differ only in plain keys share a tree."""
        overrides = [parsed(line) for line in swept]
        plain = {o.key_or_group: o.value() for o in overrides if o.key_or_group in KEYS.keys() - MAPPINGS}
        others = tuple(o.key_or_group if o.key_or_group in plain else o.input_line for o in overrides)
        if others not in self._trees:
            self._trees[others] = self._composer.load([*self._fixed, *swept])
            OmegaConf.copy_cache(self._tree, self._trees[others])  # ${now:...} is one moment for the whole sweep
        with users_mistakes():
            for key, value in plain.items():
                OmegaConf.update(self._trees[others], key, value, merge=False)
        return self._composer.config(self._trees[others])

    def config_of(self, values: Mapping[str, str]) -> Config:
        """For a trial's `swept_values`, which may be from an earlier command."""
        return self.config([checked(f"{key}={value}", self._composer.presets) for key, value in values.items()])

    def run(self, run_batch: RunBatch) -> bytes | None:
        """Returns Optuna's optimization_results.yaml. Whatever else the sweeper writes is thrown away."""
        with tempfile.TemporaryDirectory(prefix="raymoe-hydra-") as scratch:
            self._tree.hydra.sweep.dir = scratch
            self._tree.hydra.sweeper.params = {}  # they are among the arguments now
            context = HydraContext(config_loader=None, callbacks=None)  # type: ignore[arg-type]
            setting: dict[str, Any] = {"hydra_context": context, "task_function": run_batch, "config": self._tree}
            with users_mistakes():
                sweeper: Any = Plugins.instance().instantiate_sweeper(**setting)
                if self.sweeper != "basic":
                    sweeper = sweeper.sweeper  # the plugin only wraps it
                    self._check_distributions()
            sweeper.launcher = BatchLauncher()
            sweeper.launcher.setup(**setting)
            sweeper.validate_batch_is_legal = lambda _: None  # an invalid trial fails alone
            logging.getLogger("optuna").setLevel(logging.WARNING)
            sweeper.sweep(self._swept)
            results = Path(scratch, "optimization_results.yaml")
            return results.read_bytes() if results.exists() else None

    def grid(self) -> list[Sequence[str]]:
        """Each trial's overrides. Optuna chooses its trials only as it goes, so it has none."""
        grid: list[Sequence[str]] = []

        def collect(batch: Sequence[Sequence[str]]) -> list[float]:
            grid.extend(batch)
            return [math.inf] * len(batch)

        if self.sweeper == "basic":
            self.run(collect)
        return grid

    def check_some_trial(self) -> None:
        """Refuses a grid in which no trial has a valid config."""
        if not (grid := self.grid()):
            return
        refusals = []
        for swept in grid:
            try:
                self.config(swept)
                return
            except ConfigError as error:
                refusals.append(f"No trial can run. With {' '.join(swept)}: {error}")
        raise ConfigError(refusals[0])

    def _check_distributions(self) -> None:
        sweeper = importlib.import_module("hydra_plugins.hydra_optuna_sweeper._impl")
        for line in self._swept:
            try:
                sweeper.create_params_from_overrides([line])
            except ValueError as error:
                raise ConfigError(f"Optuna cannot search {line}: {error}") from None

    def _refuse_swept_places(self) -> None:
        for place in ONE_FOR_A_SWEEP:
            section, name = place.split(".")
            written: Any = OmegaConf.to_container(self._tree[section])
            for key in self.keys:
                if f"${{{key}}}" in str(written[name]):
                    raise ConfigError(
                        f"{place}={written[name]} depends on the swept key {key}, and a sweep has one {place}."
                        " Each trial gets its own folder inside run.dir."
                    )


def swept_values(swept: Sequence[str]) -> dict[str, str]:
    """One trial's values as text, spelled one way: 1e-3 and 0.001 are the same trial."""
    values = {override.key_or_group: override.value() for override in map(parsed, swept)}
    values = {key: typed(key, values[key]) for key in sorted(values)}
    return {key: spelled(value) for key, value in values.items()}


def spelled(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _lines(overrides: Any, swept: bool) -> list[str]:
    return [override.input_line for override in overrides if override.is_sweep_override() == swept]


def _count(override: Override) -> int:
    """How many values a grid's key takes, counted no further than the limit."""
    line, sweep = override.input_line, override.value()
    if override.is_interval_sweep():
        raise ConfigError(f"{line} is a continuous range, which a grid cannot cover. Add hydra/sweeper=optuna.")
    values = iter(sweep.range() if sweep.step else ()) if isinstance(sweep, RangeSweep) else override.sweep_iterator()
    if count := len(list(itertools.islice(values, MAX_TRIALS + 1))):
        return count
    raise ConfigError(f"{line} gives no values.")


def _prepare_optuna(sweeper: DictConfig, searching: bool) -> None:
    if not searching:
        raise ConfigError("Optuna has nothing to search. Give it a key, as in 'optim.lr=tag(log,interval(1e-4,1e-2))'.")
    for name in ("n_trials", "n_jobs"):
        if sweeper[name] < 1:
            raise ConfigError(f"hydra.sweeper.{name}={sweeper[name]} must be at least 1.")
    if getattr(sweeper.direction, "name", sweeper.direction) != "minimize":
        raise ConfigError("A trial returns its validation loss, so hydra.sweeper.direction must be minimize.")
    if sweeper.storage is not None:
        raise ConfigError(
            "Leave hydra.sweeper.storage out: the sweep's folder keeps the study. Run the same command again to go"
            " on, with a larger hydra.sweeper.n_trials for more trials."
        )
    # A rerun then asks for the same trials, and finds them finished.
    if "seed" in sweeper.sampler and sweeper.sampler.seed is None:
        sweeper.sampler.seed = 0
