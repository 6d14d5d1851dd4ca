"""What the commands that read a run share: which run, which step, and what may differ from training."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, Self

from raymoe.config import Config, ConfigError, ModelConfig
from raymoe.config.keys import Section, key
from raymoe.config.targets import TARGET
from raymoe.data.tokenizer import Tokenizer
from raymoe.run.saved import SavedRun, tokenizer_of

if TYPE_CHECKING:
    from raymoe.inference import TrainedModel

DATASET, TOKENIZER = f"data.dataset.{TARGET}", "data.tokenizer"
TRUSTED = [f"{name}.{TARGET}" for name in ModelConfig.target_keys()]


@dataclass
class _Named(Section):
    dir: str | None = key(None, "The run's folder, or its s3:// address. Required.")
    target: str | None = key(None, "Repeat this for a run that names code of your own here. Only then is it imported.")
    dataset: str | None = key(None, "Likewise, to read the run's own dataset. Join several names by commas.")
    tokenizer: str | None = key(None, "For a run that read ids and named no tokenizer: the one that made them.")


@dataclass
class RunOptions(Section):
    # Training's keys that the command takes too, with any help of their own.
    borrowed: ClassVar[dict[str, str]] = {
        "model.moe.capacity_factor": "Another capacity than training's. `null` is dropless.",
        "train.precision": "The type to compute in.",
        "cluster.device": "",
    }

    step: str = key("last", "The checkpoint: `last`, `best` or a step's number.")
    changes: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def location(self) -> str:
        return self.changes["run.dir"]

    @classmethod
    def declared_keys(cls) -> Iterator[tuple[str, dataclasses.Field[Any]]]:
        named, training = dict(_Named.declared_keys()), dict(Config.declared_keys())
        yield "run.dir", named["dir"]
        yield from ((name, field) for name, field in super().declared_keys() if name != "changes")
        yield from ((name, named["target"]) for name in TRUSTED)
        yield DATASET, named["dataset"]
        yield TOKENIZER, named["tokenizer"]
        for name, doc in cls.borrowed.items():
            field = copy.copy(training[name])
            if not name.startswith(("cluster.", "data.")):  # these are about this machine, and about other text
                field.default = "(the run's)"
            field.metadata = MappingProxyType({**field.metadata, "doc": doc or field.metadata["doc"]})
            yield name, field

    @classmethod
    def from_flat(cls, values: Mapping[str, Any]) -> Self:
        own = {field.name: values[field.name] for field in dataclasses.fields(cls) if field.name in values}
        return cls(**own, changes={name: value for name, value in values.items() if name not in own})

    def check_together(self) -> None:
        if not self.changes.get("run.dir"):
            raise ConfigError("run.dir is required: the folder that `launch train` wrote.")
        if self.step not in ("last", "best") and not (self.step.isdecimal() and len(self.step) < 20):
            raise ConfigError(f"step={self.step} must be last, best or a step's number.")

    def step_of(self, saved: SavedRun) -> int:
        return saved.step(int(self.step) if self.step.isdecimal() else self.step)

    def has_tokenizer(self, saved: SavedRun) -> bool:
        return not saved.config.data.lacks_tokenizer or bool(self.changes.get(TOKENIZER))

    def tokenizer(self, saved: SavedRun) -> Tokenizer:
        return tokenizer_of(saved, self.changes.get(TOKENIZER))

    def load(self, saved: SavedRun) -> "TrainedModel":
        step = self.step_of(saved)
        from raymoe.inference import load_model  # only now, so that a mistake is reported before torch has loaded

        changes = {name: value for name, value in self.changes.items() if name != "run.dir"}
        return load_model(saved, step, changes, compact=True)
