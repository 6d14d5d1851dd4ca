"""The keys of LoRA (Hu et al., 2021), and the names of its factors."""

from dataclasses import dataclass
from typing import Any, ClassVar

from raymoe.config.errors import ConfigError
from raymoe.config.keys import Role, Section, key

KINDS = ("attention", "mlp", "experts")


def factor_names(matrix: str) -> tuple[str, str]:
    """Of its [rank, inputs] and its [outputs, rank] factor, which are parameters of the same module."""
    return f"{matrix}_lora_a", f"{matrix}_lora_b"


def is_factor(name: str) -> bool:
    return name.endswith(factor_names(""))


def globs(name: str, value: Any) -> list[str] | None:
    """One needs no brackets."""
    listed = [value] if isinstance(value, str) else value
    if odd := [each for each in listed if not isinstance(each, str)] if isinstance(listed, list) else []:
        raise ConfigError(f"{name} must be a list of globs, and {odd[0]!r} is none. Put each in quotes.")
    return listed


@dataclass
class LoraConfig(Section):
    prefix: ClassVar[str] = "lora."
    role: ClassVar[Role] = Role.WEIGHTS

    rank: int = key(0, "Freezes the model, and trains updates of this rank. 0 is off.", at_least=0, at_most=4096)
    alpha: float | None = key(None, "An update is scaled by `alpha / rank`. `null` is twice the rank.", above=0)
    targets: list[Any] | None = key(
        None,
        "The matrices that get an update: `attention`, `mlp`, `experts`, or globs over the ends of their names, as in"
        " `[q_proj, v_proj]`. `null` is all three kinds.",
    )
    unfrozen: list[Any] | None = key(
        None,
        "Globs over the parameters that train in full beside the updates. An upcycled model's new ones always do.",
        role=Role.FIXED,
    )

    def __post_init__(self) -> None:
        self.targets, self.unfrozen = globs("lora.targets", self.targets), globs("lora.unfrozen", self.unfrozen)
        super().__post_init__()

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha else 2.0

    def check_together(self) -> None:
        for name in ("alpha", "targets", "unfrozen"):
            if getattr(self, name) is not None and not self.rank:
                raise ConfigError(f"lora.{name} has no effect while lora.rank=0. Set a rank, such as 8.")
        if self.targets == []:
            raise ConfigError("lora.targets is empty. Name some, or leave the key out.")
