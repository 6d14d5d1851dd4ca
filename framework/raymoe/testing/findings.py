"""What a gradient check found, and how close is close enough. docs/gradcheck.md derives the tolerances."""

from dataclasses import dataclass, field

from raymoe.config import Config

DELTAS = (2e-5, 2e-6, 2e-7, 2e-8)  # how far a finite difference moves each weight: the first that serves
TRUNCATION = 1e-9  # of the fourth-order difference at that distance, relative to the gradient
LOOSEST = 1e-4  # a gradient so small that its tolerance is above this has not been checked


def resolution(config: Config) -> float:
    """The rounding of the residual stream: a step of the fixed-point grid, or a few of fp64's last bits."""
    return 2.0**-44 if config.model.stream == "coupled" else 2.0**-50


def has_pairs(config: Config) -> bool:
    return any(source.prompt_field or source.messages_field for source in config.data.named_sources().values())


@dataclass(frozen=True)
class Coverage:
    """What happened in the step that was checked, over all workers."""

    step: int
    skipped_layers: tuple[int, ...]
    tokens: int
    pads: int
    unscored: int  # real tokens whose target is left out of the loss
    routed: int  # tokens that entered a MoE, summed over the layers
    gated_out: int  # and those that a depth gate sent past it
    dropped: int  # routes that found their expert full

    def exercises(self, config: Config) -> bool:
        model = config.model
        wanted = [
            (not config.data.packing, self.pads),
            (has_pairs(config) or (config.data.isolate_documents and config.data.packing), self.unscored),
            (model.moe_layers and model.capacity, self.dropped),
            (model.depth.skip, self.routed and self.gated_out),
        ]
        return all(happened for is_on, happened in wanted if is_on)


@dataclass(frozen=True)
class Comparison:
    """Both figures are relative to the size of what was compared."""

    error: float
    tolerance: float

    @property
    def agrees(self) -> bool:
        return self.error <= self.tolerance <= LOOSEST  # false for a NaN


@dataclass(frozen=True)
class Group:
    name: str
    parameters: int
    norm: float  # of the real gradient
    differences: Comparison
    reference: Comparison
    symptom: str  # empty if it passed

    @property
    def passed(self) -> bool:
        return self.differences.agrees and self.reference.agrees


@dataclass(frozen=True)
class Findings:
    coverage: Coverage
    losses: dict[str, Comparison]  # the forward against the reference's
    groups: list[Group]
    causes: list[str] = field(default_factory=list)

    @property
    def failed(self) -> list[str]:
        losses = [name for name, comparison in self.losses.items() if not comparison.agrees]
        return losses + [group.name for group in self.groups if not group.passed]
