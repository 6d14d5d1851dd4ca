"""Small configs and corpora for the tests of training."""

import random
from types import SimpleNamespace

import torch

from raymoe.config import Config
from raymoe.model.initialize import materialize
from raymoe.model.interface import moe_layers
from raymoe.train.loss import Loss, MicroBatch, forward

SMALL = {
    "model.layers": 2,
    "model.width": 16,
    "model.heads": 2,
    "model.seq_len": 16,
    "model.moe.experts": 4,
    "model.moe.hidden": 8,
    "train.steps": 10,
    "train.global_batch": 8,
    "train.log_every": 1,
    "train.precision": "fp64",
    "train.peak_tflops": 1.0,
    "cluster.device": "cpu",
    "optim.warmup": 2,
    "eval.sequences": 11,
}
CPU = torch.device("cpu")


def small(*changes):
    values = dict(SMALL)
    for change in changes:
        values |= change
    return Config.from_flat(values)


def drawn(model, dtype=torch.float64):
    materialize(model, model.seed, CPU, dtype)
    return model


def outcome(model, inputs, padding=None, targets=None, step=None):
    """The summed losses of a forward, and the stats by layer."""
    scored = torch.ones_like(inputs, dtype=torch.bool) if padding is None else ~padding
    batch = MicroBatch(
        inputs, inputs if targets is None else targets, scored, padding, None, {}, *[int(scored.sum())] * 2
    )
    sums, numbers = forward(model, Loss(), batch, "fp32", step), moe_layers(model)
    return SimpleNamespace(
        loss=sums.loss, aux_loss=sums.aux_loss, stats={numbers[moe]: each for moe, each in sums.stats}
    )


def write_text(path, documents=400):
    """Documents of 1 to 6 words, so that unpacked rows are padded unevenly."""
    rng = random.Random(0)
    words = ["the", "king", "rides", "north", "and", "his", "sister", "sails", "a", "ship"]
    path.write_text("\n\n".join(" ".join(rng.choices(words, k=rng.randint(1, 6))) for _ in range(documents)))
    return path


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def join_experts(by_rank, expert):
    """One dict for the whole model, from each worker's. Also checks that replicas are equal."""
    joined = {}
    for name in by_rank[0]:
        group = expert if ".experts." in name else 1
        for rank, tensors in enumerate(by_rank):
            assert torch.equal(tensors[name], by_rank[rank % group][name]), f"replicas of {name} differ"
        joined[name] = torch.cat([tensors[name] for tensors in by_rank[:group]])
    return joined
