"""The user's code that hears of a run's steps, validations and saves."""

import json
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from raymoe.config import Config, ConfigError
from raymoe.config.targets import Target
from raymoe.parallel.mesh import Layout
from raymoe.train.metrics import user_metric
from raymoe.train.trainer import Trainer


@dataclass
class TrainerState:
    """What a callback is given. `model` is this worker's part, and `metrics` are equal on all workers."""

    config: Config
    model: nn.Module  # this worker's part
    layout: Layout
    step: int = 0
    metrics: dict[str, float] = field(default_factory=dict)  # of this step's global batch, and equal on all workers
    logged: dict[str, float] = field(default_factory=dict)  # since the last record
    stopping: bool = False

    def log(self, name: str, value: float) -> None:
        """Adds to the next record. The first worker's value counts."""
        self.logged[name] = user_metric(name, value)

    def stop(self) -> None:
        """Ends the run, on all workers if any asks: it validates, saves, and counts as finished."""
        self.stopping = True


class Callback:
    """Every worker has its own, and calls it at the same points."""

    def on_step(self, state: TrainerState) -> None:
        """After each step, also one whose update was skipped."""

    def on_validation(self, state: TrainerState) -> None:
        """With `val_loss` among the metrics."""

    def on_save(self, state: TrainerState, folder: str) -> None:
        """Once the checkpoint in `folder` is committed."""

    def state_dict(self) -> dict[str, Any]:
        """Plain data. The first worker's is saved with each checkpoint."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """On every worker, when the run resumes."""


class Callbacks:
    """Every worker makes the same calls."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self.state = trainer, TrainerState(trainer.config, trainer.model, trainer.layout)
        self._callbacks: dict[str, Callback] = {}
        for target in Target.all_of("train.callbacks", trainer.config.train.callbacks):
            alike = sum(name.startswith(f"{target.name} ") for name in self._callbacks)
            name = f"{target.name} {alike}"  # so that its state is found though others come or go
            self._callbacks[name] = target.bind(base=Callback)()
            _check_hooks(target, self._callbacks[name])
            if saved := trainer.progress.callbacks.get(name):
                self._callbacks[name].load_state_dict(saved)
        self.keep_states()

    def want(self, event: str) -> bool:
        return any(getattr(type(each), event) is not getattr(Callback, event) for each in self._callbacks.values())

    def notify(self, event: str, metrics: dict[str, float], *arguments: object) -> None:
        state, trainer = self.state, self._trainer
        if self.want(event):
            state.step, state.metrics = trainer.progress.step, dict(metrics)
            for callback in self._callbacks.values():
                getattr(callback, event)(state, *arguments)
            state.stopping = bool(trainer.layout.sum(torch.tensor([+state.stopping], device=trainer.device)))

    def take_logged(self) -> dict[str, float]:
        logged, self.state.logged = self.state.logged, {}
        return logged

    def keep_states(self) -> None:
        """Puts them where the next save finds them."""
        states = {name: callback.state_dict() for name, callback in self._callbacks.items()}
        try:
            self._trainer.progress.callbacks = json.loads(json.dumps(states))
        except (TypeError, ValueError) as error:
            raise ConfigError(f"A callback's state_dict() must be plain data, as in JSON: {error}.") from None


def _check_hooks(target: Target, callback: Callback) -> None:
    """Other trainers have hooks such as `on_step_end`, which would silently never run here."""
    ours = [name for name in vars(Callback) if name.startswith("on_")]
    for name in dir(type(callback)):
        if name.startswith("on_") and name not in ours and callable(getattr(type(callback), name)):
            raise ConfigError(f"{target} has `{name}`, which is never called. The hooks are {', '.join(ours)}.")
