"""A block: its two residual branches, and how each is run under the memory mode."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.profiler import record_function

from raymoe.autodiff.recompute import recompute_grad, stateless
from raymoe.config import ModelConfig
from raymoe.model.attention import Attention
from raymoe.model.cache import Cache
from raymoe.model.feed_forward import DenseBranch, MoEBranch
from raymoe.moe.dispatch import Deliveries
from raymoe.moe.layer import MoEStats
from raymoe.ops.rotary import Rotary

Branch = Callable[[Tensor], Tensor]


@dataclass
class Pass:
    """What the blocks of one forward share, and what they report by layer."""

    rotary: Rotary
    padding: Tensor | None
    visible: Tensor | None = None
    cache: Cache | None = None
    reports: dict[int, tuple[Tensor, MoEStats]] | None = field(default_factory=dict)

    def close(self) -> dict[int, tuple[Tensor, MoEStats]]:
        """Hands the reports over. A branch that runs again in backward then reports nothing, so each counts once."""
        reports, self.reports = self.reports or {}, None
        return reports


class Block(nn.Module):
    def __init__(
        self,
        config: ModelConfig,
        layer: int,
        expert_group: ProcessGroup | None,
        vote_group: ProcessGroup | None,
        overlap: bool,
    ) -> None:
        super().__init__()
        self.config, self.layer = config, layer
        self.attention = Attention(config)
        dense = layer < config.dense_layers
        self.mlp = DenseBranch(config) if dense else MoEBranch(config, expert_group, vote_group, overlap)

    def branches(self, this_pass: Pass) -> tuple[Branch, Branch]:
        kept = Deliveries() if self.config.keep_delivered else None
        past, taken = None, None
        if this_pass.cache is not None:
            past, taken = this_pass.cache.attention[self.layer], this_pass.cache.taken.get(self.layer)

        @stateless
        def attention(x: Tensor) -> Tensor:
            with record_function("raymoe.attention"):
                return self.attention(x, this_pass.rotary, this_pass.visible, past)

        @stateless
        def mlp(x: Tensor) -> Tensor:
            with record_function("raymoe.mlp"):
                if isinstance(self.mlp, DenseBranch):
                    return self.mlp(x)
                y, aux_loss, stats = self.mlp(x, this_pass.padding, kept, taken)
            if this_pass.reports is not None:
                this_pass.reports[self.layer] = aux_loss, stats
            return y

        recomputed = self.config.recompute if self.config.memory == "recompute" else None
        return (
            recompute_grad(attention) if recomputed in ("both", "attention") else attention,
            recompute_grad(mlp) if recomputed in ("both", "experts") else mlp,
        )
