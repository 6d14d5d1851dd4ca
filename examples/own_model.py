"""A model of another shape: causal convolutions in place of attention, each followed by a MoE.

launch train model.custom._target_=examples.own_model.ConvMoE model.custom.window=4 model.layers=2
"""

import torch.nn.functional as F
from torch import Tensor, nn

from raymoe import ModelOutput, MoE
from raymoe.config import MoEConfig


class ConvBlock(nn.Module):
    def __init__(self, width: int, moe: MoEConfig, capacity: int | None, window: int) -> None:
        super().__init__()
        self.conv_norm, self.moe_norm = nn.RMSNorm(width, eps=1e-6), nn.RMSNorm(width, eps=1e-6)
        self.conv = nn.Conv1d(width, width, window)
        self.moe = MoE.from_config(width, moe, capacity)

    def forward(self, x: Tensor, padding: Tensor | None) -> Tensor:
        earlier = F.pad(self.conv_norm(x).transpose(1, 2), (self.conv.kernel_size[0] - 1, 0))
        x = x + self.conv(earlier).transpose(1, 2)
        y, _aux_loss, _stats = self.moe(self.moe_norm(x), padding)  # the trainer collects those two itself
        return x + y


class ConvMoE(nn.Module):
    """All arguments but `window` come from the `model` keys of the same names."""

    def __init__(
        self, vocab: int, width: int, layers: int, moe: MoEConfig, capacity: int | None, window: int = 4
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab, width)
        self.blocks = nn.ModuleList(ConvBlock(width, moe, capacity, window) for _ in range(layers))
        self.norm, self.head = nn.RMSNorm(width, eps=1e-6), nn.Linear(width, vocab, bias=False)

    def forward(self, inputs: Tensor, padding: Tensor | None = None) -> ModelOutput:
        x = self.embedding(inputs)
        for block in self.blocks:
            x = block(x, padding)
        return ModelOutput(self.norm(x), self.head)
