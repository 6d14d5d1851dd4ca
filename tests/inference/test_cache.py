import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from raymoe.config import ConfigError
from raymoe.data import Batch
from raymoe.inference.generation import Context
from raymoe.model.decoder import Decoder
from raymoe.train.loss import autocast, evaluate
from tests.runs import CPU, drawn, outcome, small

TIGHT = {"model.moe.capacity_factor": 0.5}
BY_SCORE = TIGHT | {"model.moe.truncate": "score"}
VARIANTS = {
    "default": {},
    "capacity": TIGHT,
    "coupled": TIGHT | {"model.stream": "coupled", "model.memory": "reversible"},
    "recomputed, with dropout": {"model.memory": "recompute", "model.dropout": 0.5, "model.layer_drop": 0.5},
    "depth routing": {"model.depth.skip": 0.4, "model.moe.capacity_factor": 0.25},
    "a dense layer": TIGHT | {"model.dense_layers": 1, "model.qk_norm": "none"},
    "dense": {"model.dense_layers": 2, "model.tie_embeddings": True},
    "grouped queries": {"model.heads": 4, "model.kv_heads": 2, "model.head_dim": 6},
    "full qk norm": {"model.qk_norm": "full", "model.kv_heads": 1},
    "sigmoid and bias": TIGHT | {"model.moe.scores": "sigmoid", "model.moe.bias_rate": 0.1},
    "groups and shared": TIGHT | {"model.moe.groups": 2, "model.moe.top_groups": 1, "model.moe.shared": 1},
    "noise, global balance": TIGHT | {"model.moe.noise": 1.0, "model.moe.balance_over": "batch"},
    "by score": BY_SCORE,
    "own router": TIGHT | {"model.moe.router": {"_target_": "examples.cosine_router.CosineRouter"}},
}


def build(changes, dtype=torch.float64):
    model = drawn(Decoder(small(changes).model, seed=0), dtype).eval().requires_grad_(False)
    for tensor in model.state_dict().values():  # so that norms are not all ones, nor biases zeros
        tensor.add_(0.1 * torch.randn_like(tensor))
    return model


@pytest.mark.parametrize("variant", VARIANTS)
def test_cached_logits_equal_uncached_however_the_text_is_cut(variant):
    model, inputs, rng = build(VARIANTS[variant]), torch.randint(256, (3, 16)), random.Random(variant)
    whole, cache = model(inputs), model.new_cache()
    assert any(stats.dropped for stats in outcome(model, inputs).stats.values()) == (model.config.capacity is not None)
    for ends in (range(5, 17), range(1, 17), [*sorted(rng.sample(range(1, 16), 4)), 16]):
        cache.clear()
        for start, end in itertools.pairwise([0, *ends]):
            assert_close(model.next_logits(inputs[:, start:end], cache), whole.logits[:, end - 1], rtol=0, atol=1e-11)


@pytest.mark.parametrize(("precision", "limit"), [("fp32", 1e-5), ("bf16", 0.05)])
def test_they_agree_to_rounding_in_narrow_types(precision, limit):
    model, inputs = build({"model.moe.top_k": 4}, torch.float32), torch.randint(256, (2, 16))  # no choice to flip
    cache = model.new_cache()
    with autocast(precision, CPU):
        cached = torch.stack([model.next_logits(inputs[:, at, None], cache) for at in range(16)], dim=1)
        assert_close(cached, model(inputs).logits, rtol=0, atol=limit)


def test_the_cache_is_made_once_and_refuses_more_than_it_holds():
    model, token = build({}), torch.tensor([[7]])
    cache, places = model.new_cache(), set()
    for _ in range(16):
        model.next_logits(token, cache)
        places.add(cache.layers[1].attention.room.data_ptr())
    assert len(places) == 1
    with pytest.raises(ValueError, match=r"16 of model\.seq_len=16"):
        model.next_logits(token, cache)


@pytest.mark.parametrize("changes", [TIGHT, BY_SCORE], ids=["by position", "by score"])
@pytest.mark.parametrize(("prompt", "seen"), [(14, [14, 15, 16, *range(8, 17), 8]), (40, [16, 8, 9])])
def test_a_full_context_starts_again_from_its_newer_half(changes, prompt, seen):
    model, text = build(changes), torch.randint(256, (60,)).tolist()
    context = Context(model, model.config.seq_len)
    for end, length in enumerate(seen, prompt):
        logits = context.extend(text[:end] if end == prompt else text[end - 1 : end])
        assert_close(logits, model(torch.tensor([text[end - length : end]])).logits[0, -1], rtol=0, atol=1e-11)


def test_a_context_of_one_position_still_moves_on():
    model = build({"model.seq_len": 1})
    context = Context(model, model.config.seq_len)
    for token in (3, 4, 5):
        assert_close(context.extend([token]), model(torch.tensor([[token]])).logits[0, -1])


def test_validation_is_causal_where_training_truncates_by_score():
    model, ids = build(BY_SCORE).train(), torch.randint(256, (3, 17))
    inputs, targets = ids[:, :-1], ids[:, 1:]
    loss = evaluate(model, [Batch(inputs.numpy(), targets.numpy(), np.zeros((3, 16), bool))], "fp64", CPU).loss
    in_training = outcome(model, inputs, None, targets).loss.item() / 48
    from_the_past = torch.stack([model.eval()(inputs[:, :end]).logits[:, -1] for end in range(1, 17)], dim=-1)
    assert loss == pytest.approx(F.cross_entropy(from_the_past, targets).item(), abs=1e-11)
    assert loss != pytest.approx(in_training, abs=1e-4)


def test_truncation_by_score_is_never_cached_in_training():
    model, inputs = build(BY_SCORE).train(), torch.randint(256, (1, 4))
    cache = model.new_cache()
    model.next_logits(inputs, cache)
    with pytest.raises(ConfigError, match="not causal"):
        model.next_logits(inputs, cache)
