"""A callback of your own: it ends the run once the validation loss has stopped falling.

launch train 'train.callbacks=[{_target_: examples.early_stopping.EarlyStopping, patience: 2}]' eval.every=20
"""

from typing import Any

from raymoe import Callback, TrainerState


class EarlyStopping(Callback):
    def __init__(self, patience: int = 3, min_gain: float = 0.0) -> None:
        self.patience, self.min_gain = patience, min_gain
        self.best: float | None = None
        self.waited = 0

    def on_validation(self, state: TrainerState) -> None:
        loss = state.metrics["val_loss"]
        if self.best is None or loss < self.best - self.min_gain:
            self.best, self.waited = loss, 0
        else:
            self.waited += 1
        state.log("validations_without_gain", self.waited)
        if self.waited >= self.patience:
            state.stop()

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "waited": self.waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self.waited = state["best"], state["waited"]
