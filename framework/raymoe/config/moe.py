"""The keys that describe a MoE layer and its routing."""

import json
import os
import re
import sys
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import Any, ClassVar

from raymoe.config.errors import ConfigError
from raymoe.config.keys import Section, auto_key, key

TARGET = "_target_"


@dataclass
class MoEConfig(Section):
    prefix: ClassVar[str] = "model.moe."

    experts: int = key(8, "Experts in each MoE block.", at_least=1, at_most=65_536)
    hidden: int = key(128, "Inner width of one SwiGLU expert.", at_least=1)
    top_k: int = key(2, "Experts that each token is routed to.", at_least=1)
    capacity_factor: float | None = key(
        None,
        "An expert takes `max(1, ceil(factor * top_k * seq_len / experts))` of a sequence's requests."
        " `null` is dropless.",
        above=0,
        at_most=10**6,
    )
    renormalize: bool | None = key(None, "Scales a token's gates to sum to 1. `null` does so when `top_k` is above 1.")
    balance_weight: float = auto_key(
        0.01,
        "Weight of each layer's balancing loss. `auto` is 0.01, or as strong as a published MoE's config says.",
        at_least=0,
    )
    z_weight: float = key(0.001, "Weight of each layer's router z-loss.", at_least=0)
    kernel: str = key(
        "auto",
        "How experts are computed. `auto` is `grouped` for bf16 on CUDA, `native` for fp32 on an x86 CPU with a C"
        " compiler, and `looped` elsewhere.",
        choices=("auto", "native", "looped", "grouped", "triton"),
    )
    scores: str = key("softmax", "How the router's logits become scores.", choices=("softmax", "sigmoid"))
    balance_over: str = key(
        "sequence",
        "The loads that the balancing loss evens out: each sequence's, or the global batch's at the step before.",
        choices=("sequence", "batch"),
    )
    bias_rate: float = key(
        0.0, "How far a step moves the bias that steers tokens to idle experts. 0 builds no bias.", at_least=0
    )
    groups: int = key(1, "Cuts the experts into this many groups of neighbours.", at_least=1)
    top_groups: int = key(1, "A token picks its experts from its best `top_groups` groups.", at_least=1)
    shared: int = key(0, "Further experts that every token goes through, with no gate and no capacity.", at_least=0)
    noise: float = key(
        0.0, "Standard deviation of normal noise on the logits in training. It depends on the layout.", at_least=0
    )
    truncate: str = key(
        "position",
        "The requests of a sequence that a full expert keeps in training: the first, or the best. Evaluation keeps the"
        " first, so it is causal.",
        choices=("position", "score"),
    )
    router: dict[str, Any] | None = key(
        None, "Your own router: `_target_` names a subclass of `raymoe.Router`, and further keys are its arguments."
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
        if self.router is not None:
            _check_router(self.router)

    def check_router_is_here(self) -> None:
        """For a driver whose workers share its machine. It looks for the module, and imports nothing."""
        if self.router is not None:
            module = self.router[TARGET].partition(".")[0]
            if not (PathFinder.find_spec(module, [os.getcwd()]) or module in sys.modules or find_spec(module)):
                raise ConfigError(
                    f"model.moe.router.{TARGET}={self.router[TARGET]}: there is no module {module} in the working"
                    " folder, and none is installed."
                )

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


def _check_router(router: dict[str, Any]) -> None:
    """The form alone. Nothing is imported here, since reading a saved run's config must run no code."""
    target = router.get(TARGET)
    if target is None:
        raise ConfigError(f"model.moe.router={router} has no {TARGET}. Add model.moe.router.{TARGET}=module.Class.")
    if not isinstance(target, str) or not re.fullmatch(r"[^\W\d]\w*(\.[^\W\d]\w*)+", target):
        raise ConfigError(f"model.moe.router.{TARGET}={target} must be a dotted name, such as my_routers.Cosine.")
    for name, value in router.items():
        try:
            survives_saving = json.loads(json.dumps({name: value}, allow_nan=False)) == {name: value}
        except (TypeError, ValueError, RecursionError):
            survives_saving = False
        if not survives_saving:
            raise ConfigError(
                f"model.moe.router.{name} cannot be saved with the run. Use finite numbers, text, true, false, null,"
                " lists, and mappings whose keys are text."
            )
