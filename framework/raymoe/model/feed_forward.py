"""The second branch of a block: a MoE, or a dense SwiGLU."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from raymoe.autodiff.branching import cond
from raymoe.config import ModelConfig
from raymoe.model.depth import DepthGate
from raymoe.moe.dispatch import Deliveries
from raymoe.moe.layer import MoE, MoEStats
from raymoe.moe.own_router import named_router
from raymoe.ops.linear import Linear, compute_type
from raymoe.ops.norm import RMSNorm


class DenseBranch(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.dropout = config.dropout
        self.norm = RMSNorm(config.width, config.norm_eps)
        self.up = Linear(config.width, 2 * config.mlp_hidden)  # the gate's rows, then the up's
        self.out = Linear(config.mlp_hidden, config.width)

    def forward(self, x: Tensor) -> Tensor:
        a, b = self.up(self.norm(x)).chunk(2, dim=-1)
        return F.dropout(self.out(F.silu(a) * b), self.dropout, self.training)


class MoEBranch(nn.Module):
    def __init__(
        self, config: ModelConfig, expert_group: ProcessGroup | None, vote_group: ProcessGroup | None, overlap: bool
    ) -> None:
        super().__init__()
        moe = config.moe
        self.dropout, self.vote_group = config.dropout, vote_group
        self.norm = RMSNorm(config.width, config.norm_eps)
        self.gate = DepthGate(config.width, config.depth) if config.depth.skip else None
        self.moe = MoE(
            config.width,
            moe.hidden,
            moe.experts,
            moe.top_k,
            config.capacity,
            group=expert_group,
            renormalize=moe.renormalize,
            balance_weight=moe.balance_weight,
            z_weight=moe.z_weight,
            scores=moe.scores,
            balance_over=moe.balance_over,
            bias_rate=moe.bias_rate,
            groups=moe.groups,
            top_groups=moe.top_groups,
            group_scores=moe.group_scores,
            shared=moe.shared,
            noise=moe.noise,
            truncate=moe.truncate,
            router=named_router(moe.router),
            kernel=moe.kernel,
            overlap=overlap,
            seed=0,
        )

    def forward(
        self, x: Tensor, padding: Tensor | None, kept: Deliveries | None, taken: Tensor | None = None
    ) -> tuple[Tensor, Tensor, MoEStats]:
        """The update, the auxiliary loss summed over the real tokens, and the stats.

        `taken` [B, E] are the requests of each row's earlier tokens, which count against its capacity.
        """
        x = self.norm(x)
        if self.gate is None:
            y, aux_loss, stats = self._run(x, padding, kept, taken)
        else:
            gating = self.gate(x, padding)
            y, aux_loss, stats = cond(
                ~gating.skipped.all(),
                lambda: self._run(x, gating.skipped, kept, taken),
                lambda: self._idle(x),
                check=False,
                group=self.vote_group,
            )
            y, aux_loss = y * gating.scale, aux_loss + gating.aux_loss
        return F.dropout(y, self.dropout, self.training), aux_loss, stats

    def _run(
        self, x: Tensor, padding: Tensor | None, kept: Deliveries | None, taken: Tensor | None
    ) -> tuple[Tensor, Tensor, MoEStats]:
        y, aux_loss, stats = self.moe(x, padding, _kept=kept, _taken=taken)
        return y, aux_loss * stats.tokens, stats

    def _idle(self, x: Tensor) -> tuple[Tensor, Tensor, MoEStats]:
        requests = x.new_zeros(len(x), self.moe.router.config.experts, dtype=torch.int64)
        stats = MoEStats(x.shape[:2].numel(), 0, 0, requests.sum(0), x.new_zeros(()), requests)
        return torch.zeros_like(x, dtype=compute_type(x)), x.new_zeros(()), stats
