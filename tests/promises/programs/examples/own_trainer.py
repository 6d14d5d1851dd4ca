"""raymoe's layer in a trainer of your own.

python examples/own_trainer.py                              one process
torchrun --nproc-per-node=2 examples/own_trainer.py         each process holds half of the experts
"""

import math
import os

import torch
import torch.distributed as dist

from raymoe import GradientSync, Layout, MoE, clip_grad_norm

BATCH, LENGTH, WIDTH = 8, 16, 32


def fit(steps: int = 60) -> list[float]:
    layout = Layout(expert=dist.get_world_size() if dist.is_initialized() else 1)
    torch.manual_seed(0)  # alike on every worker: the routers are then equal, and the experts still differ
    layer = MoE(width=WIDTH, hidden=32, experts=8, top_k=2, bias_rate=0.001, group=layout.expert_group)
    sync = GradientSync(layer, layout)
    optimizer = torch.optim.AdamW(layer.parameters(), lr=1e-2)
    losses = []
    for _ in range(steps):
        batch = torch.randn(BATCH, LENGTH, WIDTH)
        x = batch.chunk(layout.workers)[layout.rank]
        y, aux_loss, stats = layer(x)
        # Sums over this worker's tokens, divided by the tokens of all workers, because the sync adds gradients up.
        error = (y - x.abs()).square().mean(-1).sum() / (BATCH * LENGTH)
        sync.backward(error + aux_loss * stats.tokens / (BATCH * LENGTH))
        if math.isfinite(clip_grad_norm(layer, 1.0, layout)):
            optimizer.step()
            layer.rebalance(layout.sum(stats.load))  # moves the bias
        optimizer.zero_grad()
        losses.append(layout.sum(error.detach()).item())
    return losses


if __name__ == "__main__":
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group("gloo")
    curve = fit()
    print(f"loss {curve[0]:.3f} -> {curve[-1]:.3f}")
    if dist.is_initialized():
        dist.destroy_process_group()
