"""A `transformers` MoE in a loop of your own, with its experts split over the processes.

torchrun --nproc-per-node=2 examples/transformers_torchrun.py ibm-granite/granite-3.1-1b-a400m-instruct input.txt tuned
"""

import math
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

import raymoe

BATCH, LENGTH = 8, 64


def fit(source: str, text: str, folder: str, steps: int = 20, lr: float = 5e-5) -> list[float]:
    layout = raymoe.Layout(expert=dist.get_world_size() if dist.is_initialized() else 1)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32")
    model = raymoe.parallelize(model, layout).train()
    sync = raymoe.GradientSync(model, layout)
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, weight_decay=0.0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    rows = torch.tensor(tokenizer(Path(text).read_text(encoding="utf-8-sig"))["input_ids"]).unfold(0, LENGTH, LENGTH)
    order, losses = torch.Generator().manual_seed(0), []  # alike on every worker
    for _ in range(steps):
        ids = rows[torch.randint(len(rows), (BATCH,), generator=order)].chunk(layout.workers)[layout.rank]
        # Both are means over this worker's tokens, and the sync adds the workers' gradients up.
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss / layout.workers
        sync.backward(loss + raymoe.aux_loss(model) / layout.workers)
        if math.isfinite(raymoe.clip_grad_norm(model, 1.0, layout)):
            optimizer.step()
            raymoe.rebalance(model, layout)
        optimizer.zero_grad()
        losses.append(layout.sum(loss.detach()).item())
    raymoe.save_pretrained(model, folder)
    if layout.rank == 0:
        tokenizer.save_pretrained(folder)
    return losses


if __name__ == "__main__":
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group("gloo")
    curve = fit(*sys.argv[1:4])
    print(f"loss {curve[0]:.3f} -> {curve[-1]:.3f}")
    if dist.is_initialized():
        dist.destroy_process_group()
