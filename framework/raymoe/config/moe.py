"""The keys that describe a MoE layer and its routing."""

from dataclasses import dataclass
from typing import Any, ClassVar

from raymoe.config.errors import ConfigError
from raymoe.config.keys import Role, Section, auto_key, key, target_key


@dataclass
class MoEConfig(Section):
    prefix: ClassVar[str] = "model.moe."
    role: ClassVar[Role] = Role.WEIGHTS

    experts: int = key(8, "Experts in each MoE block.", at_least=1, at_most=65_536)
    hidden: int = key(128, "Inner width of one SwiGLU expert.", at_least=1)
    top_k: int = key(2, "Experts that each token is routed to.", at_least=1)
    capacity_factor: float | None = key(
        None,
        "An expert takes `max(1, ceil(factor * top_k * seq_len / experts))` of a sequence's requests."
        " `null` is dropless.",
        above=0,
        at_most=10**6,
        role=Role.FIXED,
    )
    renormalize: bool | None = key(None, "Scales a token's gates to sum to 1. `null` does so when `top_k` is above 1.")
    balance_weight: float = auto_key(
        0.01,
        "Weight of each layer's balancing loss. `auto` is 0.01, or as strong as a published MoE's config says: for"
        " pretrained weights, 0 if it says nothing.",
        at_least=0,
        role=Role.FIXED,
    )
    z_weight: float = auto_key(
        0.001,
        "Weight of each layer's router z-loss. `auto` is 0.001, or for a pretrained MoE what its config says, or 0.",
        at_least=0,
        role=Role.FIXED,
    )
    kernel: str = key(
        "auto",
        "How experts are computed. `auto` chooses by the machine and the shapes: mostly `triton` on a GPU,"
        " and `native` on an x86 CPU.",
        choices=("auto", "native", "looped", "grouped", "triton"),
        role=Role.NEUTRAL,
    )
    scores: str = key("softmax", "How the router's logits become scores.", choices=("softmax", "sigmoid"))
    balance_over: str = key(
        "sequence",
        "The loads that the balancing loss evens out: each sequence's, or the global batch's at the step before.",
        choices=("sequence", "batch"),
        role=Role.FIXED,
    )
    bias_rate: float = key(
        0.0, "How far a step moves the bias that steers tokens to idle experts. 0 builds no bias.", at_least=0
    )
    groups: int = key(1, "Cuts the experts into this many groups of neighbours.", at_least=1)
    top_groups: int = key(1, "A token picks its experts from its best `top_groups` groups.", at_least=1)
    shared: int = key(0, "Further experts that every token goes through, with no gate and no capacity.", at_least=0)
    noise: float = key(
        0.0,
        "Standard deviation of normal noise on the logits in training. It depends on the layout.",
        at_least=0,
        role=Role.FIXED,
    )
    truncate: str = key(
        "position",
        "The requests of a sequence that a full expert keeps in training: the first, or the best. Evaluation keeps the"
        " first, so it is causal.",
        choices=("position", "score"),
        role=Role.FIXED,
    )
    router: dict[str, Any] | None = target_key(
        "Your own router: `_target_` names a subclass of `raymoe.Router`, and further keys are its arguments."
    )
    group_scores: int | None = auto_key(
        None,
        "A group is ranked by the sum of this many of its best scores. `null` is `top_k / top_groups`, as in"
        " Megatron-Core. `auto` is that but at least 2, or DeepSeek-V3's 2 with a bias or sigmoid scores.",
        at_least=1,
    )

    @property
    def active_hidden(self) -> int:
        """The inner width of all the experts that one token goes through."""
        return (self.top_k + self.shared) * self.hidden

    def defaults_here(self) -> dict[str, Any]:
        values = super().defaults_here()
        if self.top_groups < self.groups < self.experts:  # else no count could change a token's experts
            counted = 2 if self.bias_rate or self.scores == "sigmoid" else max(2, self.top_k // self.top_groups)
            values[f"{self.prefix}group_scores"] = min(counted, self.experts // self.groups)
        return values

    def check_together(self) -> None:
        if self.top_k > self.experts:
            raise ConfigError(
                f"model.moe.top_k={self.top_k} is above model.moe.experts={self.experts}. Lower top_k, or add experts."
            )
        if self.top_k == 1 and self.renormalize:
            raise ConfigError(
                "model.moe.renormalize=true with model.moe.top_k=1 makes every gate 1, so the router could not learn"
                " from the task. Leave renormalize out."
            )
        self._check_groups()
        if isinstance(self.group_scores, int):
            self._check_group_scores(self.group_scores)

    def _check_groups(self) -> None:
        if self.experts % self.groups:
            raise ConfigError(
                f"model.moe.experts={self.experts} does not divide by model.moe.groups={self.groups}."
                " Each group has the same number of experts."
            )
        if self.top_groups > self.groups:
            raise ConfigError(f"model.moe.top_groups={self.top_groups} is above model.moe.groups={self.groups}.")
        if self.top_k > (within_reach := self.top_groups * self.experts // self.groups):
            raise ConfigError(
                f"model.moe.top_k={self.top_k} is above the {within_reach} experts in"
                f" model.moe.top_groups={self.top_groups} of model.moe.groups={self.groups}."
                " Raise top_groups, or lower top_k."
            )

    def _check_group_scores(self, counted: int) -> None:
        setting, size = f"model.moe.group_scores={counted}", self.experts // self.groups
        limit = f"model.moe.top_groups={self.top_groups} of model.moe.groups={self.groups}"
        if self.top_groups == self.groups:
            raise ConfigError(f"{setting} ranks groups, but {limit} shuts none. Leave group_scores out, or add groups.")
        if counted > size:
            raise ConfigError(f"{setting} is above the {size} experts in each of model.moe.groups={self.groups}.")
        if counted == 1 and self.top_k <= self.top_groups:
            raise ConfigError(
                f"With {setting}, {limit} would change no token's experts: its best model.moe.top_k={self.top_k}"
                " are always in its best groups. Leave group_scores out, or lower top_groups."
            )
