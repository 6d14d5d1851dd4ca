"""Causal grouped-query attention, as a residual branch."""

import torch.nn.functional as F
from torch import Tensor, nn

from raymoe.config import ModelConfig
from raymoe.ops.attention import Heads, KeysAndValues, attend
from raymoe.ops.linear import Linear
from raymoe.ops.norm import RMSNorm
from raymoe.ops.rotary import Rotary


class Attention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.heads = Heads(config.heads, config.key_value_heads, config.head_width, config.norm_eps)
        self.qk_norm, self.dropout = config.qk_norm, config.dropout
        queries, keys = config.heads * config.head_width, config.key_value_heads * config.head_width
        self.norm = RMSNorm(config.width, config.norm_eps)
        self.qkv = Linear(config.width, queries + 2 * keys)
        if self.qk_norm != "none":
            self.q_norm = RMSNorm(queries if self.qk_norm == "full" else config.head_width, config.norm_eps)
            self.k_norm = RMSNorm(keys if self.qk_norm == "full" else config.head_width, config.norm_eps)
        self.out = Linear(queries, config.width)

    def forward(
        self, x: Tensor, rotary: Rotary, mask: Tensor | None = None, past: KeysAndValues | None = None
    ) -> Tensor:
        """Pads must come after the real tokens of their row. Causality then hides them, with no mask.

        `mask` [B, 1, L, L] says which keys each query sees, where that is less than all earlier ones.
        """
        qkv = self.qkv(self.norm(x))
        weights = () if self.qk_norm == "none" else (self.q_norm.weight, self.k_norm.weight)
        mixed = attend(self.heads, rotary, qkv, *weights, mask=mask, past=past)
        return F.dropout(self.out(mixed), self.dropout, self.training)
