"""Chooses a sweep's trials, from a grid or by Optuna, and hands each batch to whoever runs them."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import hydra
from hydra.core.override_parser.types import IntervalSweep, RangeSweep
from omegaconf import DictConfig, OmegaConf

from raymoe.config import Config, ConfigError
from raymoe.config.overrides import spelled, typed
from raymoe_launch.compose import MAX_TRIALS, NO_STORAGE, ONE_FOR_A_SWEEP, Composer, Override
from raymoe_launch.yaml_files import KEYS, users_mistakes

if TYPE_CHECKING:
    import optuna

Point = Mapping[str, Any]  # one trial's value of each swept key
RunBatch = Callable[[Sequence[Point]], list[float]]  # gives each trial's loss


class Search:
    """The command line of a sweep. Building it checks all that can be checked without choosing a trial."""

    def __init__(self, arguments: Sequence[str], folder: Path | None = None, name: str | None = None) -> None:
        self._composer = composer = Composer(folder, name)
        given = [composer.read(argument, sweeping=True) for argument in arguments]
        with users_mistakes():
            params = dict(composer.tree([each for each in given if not each.is_swept]).hydra.sweeper.params or {})
        every = [*(composer.read(f"{key}={value}", sweeping=True) for key, value in params.items()), *given]
        self._overrides = list({each.name: each for each in every}.values())  # the last of each key wins
        self._swept = {each.name: each.value for each in self._overrides if each.is_swept}
        fixed = [each for each in self._overrides if not each.is_swept]
        self.keys = sorted(self._swept)
        self._varying = [*self.keys, *composer.of_presets(self.keys)]
        self.values = composer.values(fixed, complete=False)  # which the swept keys are still to override
        self.fixed = {key: value for key, value in self.values.items() if key not in self.keys}
        self._refuse_swept_places(composer.written(fixed))
        own = composer.tree(fixed).hydra
        self._settings, self.sweeper = own.sweeper, own.runtime.choices["hydra/sweeper"]
        if self.sweeper == "basic":
            with users_mistakes():
                size = own.sweeper.max_batch_size
            if not isinstance(size, int | None) or (size is not None and size < 1):
                raise ConfigError(f"hydra.sweeper.max_batch_size={size} must be at least 1, or null.")
            self.trials = self.at_once = math.prod(len(_listed(*swept)) for swept in self._swept.items())
        elif "optuna" in own.sweeper._target_:
            with users_mistakes():
                _check_optuna(own.sweeper, self._swept)
            self.trials, self.at_once = own.sweeper.n_trials, min(own.sweeper.n_trials, own.sweeper.n_jobs)
        else:
            raise ConfigError(f"hydra/sweeper={self.sweeper} is not supported. The sweepers are: basic, optuna.")
        if self.trials > MAX_TRIALS:
            raise ConfigError(f"This sweep has more than {MAX_TRIALS:,} trials, which is the limit. Split it up.")

    def config(self, point: Point) -> Config:
        return self._composer.config(self._at(point), self._varying)

    def config_of(self, values: Mapping[str, str]) -> Config:
        """For a trial's `swept_values`, which may be from an earlier command."""
        earlier = [self._composer.read(f"{key}={value}") for key, value in values.items()]
        fixed = [each for each in self._at({}) if each.name not in values]
        return self._composer.config([*fixed, *earlier], self._varying)

    def variants(self) -> Iterator[dict[str, Any]]:
        """The flat values with each listed value of each swept key in turn, to see all that a trial may name."""
        yield self.values
        for key, values in self._swept.items():
            for value in values if isinstance(values, tuple) else ():
                yield self._composer.values(self._at({key: value}), complete=False)

    def grid(self) -> list[Point]:
        """Optuna chooses its trials only as it goes, so it has none."""
        if self.sweeper != "basic":
            return []
        axes = [_listed(*swept) for swept in self._swept.items()]
        return [dict(zip(self._swept, values, strict=True)) for values in itertools.product(*axes)]

    def run(self, run_batch: RunBatch) -> bytes | None:
        """Returns Optuna's optimization_results.yaml."""
        if self.sweeper != "basic":
            return self._optimize(run_batch)
        grid, size = self.grid(), self._settings.max_batch_size or self.trials
        for start in range(0, len(grid), size):
            run_batch(grid[start : start + size])
        return None

    def check_some_trial(self) -> None:
        """Refuses a grid in which no trial has a valid config."""
        refusals = []
        for point in self.grid():
            try:
                self.config(point)
                return
            except ConfigError as error:
                refusals.append(f"No trial can run. With {label(swept_values(point))}: {error}")
        if refusals:
            raise ConfigError(refusals[0])

    def _at(self, point: Point) -> list[Override]:
        """In the command's order, without the swept keys that the point lacks."""
        overrides = (each._replace(value=point.get(each.name, each.value)) for each in self._overrides)
        return [each for each in overrides if not each.is_swept]

    def _optimize(self, run_batch: RunBatch) -> bytes:
        """Hydra's plugin gives the settings. Its loop is not used, since it takes only an installed launcher."""
        import optuna

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        settings = self._settings
        with users_mistakes():
            # Seeded, a rerun asks for the same trials, and finds them finished.
            seed = {"seed": 0} if "seed" in settings.sampler and settings.sampler.seed is None else {}
            sampler = hydra.utils.instantiate(settings.sampler, **seed)
        study = optuna.create_study(study_name=settings.study_name, sampler=sampler)
        points: list[Point] = []
        while count := min(settings.n_jobs, self.trials - len(points)):
            trials = [study.ask() for _ in range(count)]
            batch = [{key: _suggest(trial, key, values) for key, values in self._swept.items()} for trial in trials]
            for trial, loss in zip(trials, run_batch(batch), strict=True):
                study.tell(trial, loss)
            points += batch
        best = {"name": "optuna", "best_params": points[study.best_trial.number], "best_value": study.best_value}
        return OmegaConf.to_yaml(best).encode()

    def _refuse_swept_places(self, written: Mapping[str, Any]) -> None:
        for place, key in itertools.product(ONE_FOR_A_SWEEP, self.keys):
            if f"${{{key}}}" in str(written[place]):
                raise ConfigError(
                    f"{place}={written[place]} depends on the swept key {key}, and a sweep has one {place}."
                    " Each trial gets its own folder inside run.dir."
                )


def swept_values(point: Point) -> dict[str, str]:
    """One trial's values as text, spelled one way: 1e-3 and 0.001 are the same trial."""
    return {key: spelled(typed(key, point[key], KEYS)) for key in sorted(point)}


def label(values: Mapping[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items())


def _listed(key: str, values: Any) -> tuple[Any, ...]:
    """A grid's values of one key, no further than the limit."""
    if isinstance(values, IntervalSweep):
        raise ConfigError(f"{key} is given a continuous range, which a grid cannot cover. Add hydra/sweeper=optuna.")
    if isinstance(values, RangeSweep):
        values = tuple(itertools.islice(values.range() if values.step else (), MAX_TRIALS + 1))
    if not values:
        raise ConfigError(f"The range of {key} gives no values.")
    return values


def _suggest(trial: "optuna.Trial", key: str, values: Any) -> Any:
    low: Any
    high: Any
    options: dict[str, Any]
    if isinstance(values, IntervalSweep):
        low, high, options = values.start, values.end, {"log": "log" in values.tags}
    elif isinstance(values, RangeSweep):
        low, high, options = values.start, values.stop, {"step": values.step}
    else:  # by position, since Optuna takes no list or mapping as a choice
        values = _listed(key, values)
        return values[trial.suggest_categorical(key, range(len(values)))]
    whole = not any(isinstance(number, float) for number in (low, high, *options.values()))
    try:
        return (trial.suggest_int if whole else trial.suggest_float)(key, low, high, **options)
    except (ValueError, ArithmeticError) as error:
        raise ConfigError(f"Optuna cannot search {key}: {error}") from None


def _check_optuna(settings: DictConfig, swept: Mapping[str, Any]) -> None:
    if not swept:
        raise ConfigError("Optuna has nothing to search. Give it a key, as in 'optim.lr=tag(log,interval(1e-4,1e-2))'.")
    for name in ("n_trials", "n_jobs"):
        if settings[name] < 1:
            raise ConfigError(f"hydra.sweeper.{name}={settings[name]} must be at least 1.")
    if getattr(settings.direction, "name", settings.direction) != "minimize":
        raise ConfigError("A trial returns its validation loss, so hydra.sweeper.direction must be minimize.")
    if settings.storage is not None:
        raise ConfigError(NO_STORAGE)
    for name in ("search_space", "custom_search_space"):
        if settings.get(name):
            raise ConfigError(f"hydra.sweeper.{name} is not supported. Name the keys in hydra.sweeper.params.")
