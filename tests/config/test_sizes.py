"""The description of the parameters, held to the real modules."""

import random

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from raymoe.config import Config
from raymoe.config.sizes import describe, sizes
from raymoe.model.decoder import Decoder
from tests.runs import drawn


def random_model(seed, **changes):
    """Its sizes are unlike each other, so that one in the place of another shows."""
    rng = random.Random(seed)
    layers, kv_heads, experts = rng.randint(1, 4), rng.randint(1, 3), rng.randint(2, 7)
    heads, dense_layers = kv_heads * rng.randint(1, 3), rng.randint(0, layers)
    keys = {
        "layers": layers,
        "dense_layers": dense_layers,
        "width": 2 * heads * rng.randint(1, 5),
        "heads": heads,
        "kv_heads": rng.choice([None, kv_heads]),
        "head_dim": rng.choice([None, 14]),
        "seq_len": 6,
        "vocab": rng.randint(101, 120),
        "tie_embeddings": rng.random() < 0.5,
        "qk_norm": rng.choice(["head", "full", "none"]),
        "dense_hidden": rng.choice([None, 19 if dense_layers else None]),
        "stream": rng.choice(["single", "coupled"]),
        "depth.skip": rng.choice([0.0, 0.3]) if dense_layers < layers else 0.0,
        "moe.experts": experts,
        "moe.hidden": rng.choice([11, 13]),
        "moe.top_k": rng.randint(1, experts),
        "moe.shared": rng.randint(0, 2),
        "moe.bias_rate": rng.choice([0.0, 0.01]),
    }
    return Config.from_flat({f"model.{name}": value for name, value in (keys | changes).items()}).model


@pytest.mark.parametrize("seed", range(40))
def test_the_names_shapes_and_sizes_are_those_of_the_real_parameters(seed):
    config = random_model(seed)
    real = dict(Decoder(config, seed=0).named_parameters())
    assert describe(config).shapes() == {name: tuple(parameter.shape) for name, parameter in real.items()}

    stacks = [parameter for name, parameter in real.items() if ".experts." in name]
    size, total = sizes(config), sum(parameter.numel() for parameter in real.values())
    assert (size.total, size.experts) == (total, sum(stack.numel() for stack in stacks))
    assert size.active == total - sum(stack[config.moe.top_k :].numel() for stack in stacks)


@pytest.mark.parametrize("seed", range(8))
def test_the_flops_are_those_that_pytorch_counts(seed):
    config = random_model(seed, **{"depth.skip": 0.0})
    model = drawn(Decoder(config, seed=0))
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, config.seq_len, dtype=torch.int64)).logits.sum()
    counts = counter.get_flop_counts()["Global"]
    forward = counter.get_total_flops() - counts[torch.ops.aten.bmm] // 2  # it counts attention's masked half too
    assert sizes(config).flops_per_token * config.seq_len == 3 * forward
