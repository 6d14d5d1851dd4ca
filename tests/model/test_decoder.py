import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from raymoe import gradients
from raymoe.config import ConfigError
from raymoe.config.sizes import sizes
from raymoe.model.decoder import Decoder
from raymoe.ops import loss as loss_module
from raymoe.ops.norm import RMSNorm
from raymoe.testing.reference import reference_losses
from tests.runs import drawn, outcome, small

VARIANTS = {
    "default": {},
    "capacity": {"model.moe.capacity_factor": 0.5},
    "grouped queries, tied": {"model.heads": 4, "model.kv_heads": 2, "model.head_dim": 6, "model.tie_embeddings": True},
    "full qk norm, raw gates": {"model.qk_norm": "full", "model.moe.renormalize": False},
    "dense": {"model.dense_layers": 2, "model.qk_norm": "none"},
    "depth routing": {"model.depth.skip": 0.4, "model.moe.capacity_factor": 0.5, "model.dense_layers": 1},
    "coupled": {"model.stream": "coupled", "model.memory": "reversible"},
    "layer drop": {"model.layers": 4, "model.layer_drop": 0.5},
}


def build(*changes, dtype=torch.float64):
    return drawn(Decoder(small(*changes).model, seed=0), dtype)


def batch(rows=3):
    inputs, targets = torch.randint(256, (2, rows, 16))
    return inputs, torch.rand(rows, 16) < 0.3, targets


@pytest.mark.parametrize("variant", VARIANTS)
def test_losses_and_raw_gradients_equal_the_reference(variant):
    model, (inputs, padding, targets) = build(VARIANTS[variant]), batch()
    for parameter in model.parameters():  # so that norms are not all ones
        parameter.detach().add_(0.1 * torch.randn_like(parameter))
    skipped = [layer for layer in range(model.config.layers) if not model.runs(layer, 1)]
    assert (0 < len(skipped) < 4) == (variant == "layer drop")
    output, tokens = outcome(model, inputs, padding, targets, step=1), (~padding).sum()
    expected = reference_losses(dict(model.named_parameters()), model.config, inputs, targets, padding, skipped)
    assert_close((output.loss / tokens, output.aux_loss / tokens), expected, rtol=1e-11, atol=1e-13)
    parameters = list(model.parameters())
    assert_close(
        torch.autograd.grad((output.loss + output.aux_loss) / tokens, parameters, materialize_grads=True),
        torch.autograd.grad(sum(expected), parameters, materialize_grads=True),
        rtol=1e-9,
        atol=1e-11,
    )


class Adapter(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.project = nn.Embedding(3, 4), nn.Linear(4, 4)
        self.register_buffer("order", torch.arange(5), persistent=False)

    def reset_parameters(self):
        self.order = torch.arange(5)
        nn.init.zeros_(self.project.weight)


def extended(place, name, addition, seed=0):
    model = Decoder(small({"model.moe.shared": 1}).model, seed)
    setattr(model.get_submodule(place), name, addition)
    return drawn(model, torch.float64)


@pytest.mark.parametrize("place", ["", "blocks.1", "blocks.1.mlp.moe"])
def test_a_module_that_we_do_not_know_initialises_itself_from_the_seed_alone(place):
    adapters = [Adapter() for _ in range(3)]
    random_state = torch.get_rng_state()
    model = extended(place, "adapter", adapters[0])
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.manual_seed(1)
    extended(place, "adapter", adapters[1])
    extended(place, "adapter", adapters[2], seed=1)
    first, again, other = adapters
    assert_close(first.state_dict(), again.state_dict(), rtol=0, atol=0)
    assert not torch.equal(first.table.weight, other.table.weight)
    assert first.order.tolist() == [0, 1, 2, 3, 4]
    assert not first.project.weight.any()
    assert 0 < first.project.bias.abs().max() <= 0.5
    ours = {name: weight for name, weight in model.state_dict().items() if "adapter" not in name}
    assert_close(ours, build({"model.moe.shared": 1}).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "place", ["", "blocks.0", "norm", "blocks.0.attention.qkv", "blocks.1.mlp.moe.experts", "blocks.1.mlp.moe.router"]
)
@pytest.mark.parametrize("addition", [nn.Parameter(torch.ones(2)), nn.Buffer(torch.ones(2, dtype=torch.bool))])
def test_a_tensor_that_nothing_initialises_is_refused_by_name(place, addition):
    name = "router.scale" if "router" in place else f"{place}.scale".lstrip(".")
    with pytest.raises(ConfigError, match=f"Nothing initialises {name}"):
        extended(place, "scale", copy.deepcopy(addition))


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_counted_size_is_the_models(variant):
    model = Decoder(small(VARIANTS[variant]).model, seed=0)
    assert sizes(model.config).total == sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize("variant", ["capacity", "depth routing"])
def test_logits_ignore_later_tokens_and_other_sequences(variant):
    model, (inputs, _, other) = build(VARIANTS[variant]), batch()
    other[0, :9] = inputs[0, :9]
    before, after = model(inputs), model(other)
    assert sum(stats.dropped for stats in outcome(model, inputs).stats.values()) > 0
    assert_close(after.logits[0, :9], before.logits[0, :9], rtol=0, atol=1e-13)
    assert_close(model(inputs[:1, :9]).logits[0], before.logits[0, :9], rtol=0, atol=1e-13)
    assert not torch.allclose(after.logits[0, 9], before.logits[0, 9])


@pytest.mark.parametrize(("left", "right"), [(0, 4), (5, 0), (2, 2)])
@pytest.mark.parametrize("variant", ["capacity", "depth routing"])
def test_more_padding_on_either_side_changes_nothing(variant, left, right):
    model, (inputs, _, targets) = build(VARIANTS[variant]), batch()
    wide_inputs, wide_targets = (F.pad(ids, (left, right), value=-100) for ids in (inputs, targets))
    plain, padded = outcome(model, inputs, None, targets), outcome(model, wide_inputs, wide_inputs < 0, wide_targets)
    assert_close((padded.loss, padded.aux_loss), (plain.loss, plain.aux_loss), rtol=1e-13, atol=0)
    assert padded.stats[1].dropped == plain.stats[1].dropped
    assert torch.equal(padded.stats[1].load, plain.stats[1].load)
    assert_close(model(wide_inputs, wide_inputs < 0).logits[:, left : left + 16], model(inputs).logits)


def test_layer_drop_skips_the_asked_share_and_never_in_validation():
    model = build({"model.layer_drop": 0.25})
    assert sum(not model.runs(layer, step) for layer in range(2) for step in range(2000)) == pytest.approx(1000, abs=90)
    step = next(step for step in range(99) if model.runs(0, step) and not model.runs(1, step))
    calls = []
    for branch in model.blocks[1].children():
        branch.register_forward_hook(lambda *_: calls.append(1))
    assert (list(outcome(model, batch()[0], step=step).stats), calls) == ([0], [])
    assert list(outcome(model, batch()[0]).stats) == [0, 1]


def test_the_chunked_loss_never_holds_all_logits(monkeypatch):
    monkeypatch.setitem(loss_module.LOGITS_PER_CHUNK, "cpu", 7 * 1000)
    hidden, weight = (torch.randn(rows, 4, dtype=torch.float64, requires_grad=True) for rows in (100, 1000))
    targets = torch.randint(1000, (100,))
    with torch.profiler.profile(profile_memory=True) as profile:
        loss = loss_module.summed_cross_entropy(hidden, weight, targets)
        grads = torch.autograd.grad(3 * loss, [hidden, weight])
    assert max(event.self_cpu_memory_usage for event in profile.events()) == 7 * 1000 * 8
    expected = F.cross_entropy(hidden @ weight.T, targets, reduction="sum")
    assert_close((loss, grads), (expected, torch.autograd.grad(3 * expected, [hidden, weight])))


def test_the_norm_and_the_loss_have_second_derivatives():
    norm, targets = RMSNorm(4, 1e-6).double(), torch.randint(9, (5,))
    x, weight = (torch.randn(rows, 4, dtype=torch.float64, requires_grad=True) for rows in (5, 9))
    leaves = [x, weight, norm.weight]
    ours = loss_module.summed_cross_entropy(norm(x), weight, targets)
    plain = F.cross_entropy(F.rms_norm(x, [4], norm.weight, 1e-6) @ weight.T, targets, reduction="sum")
    assert_close(*(gradients([g.square() for g in gradients([loss], leaves)], leaves) for loss in (ours, plain)))


@pytest.mark.parametrize(
    ("family", "changes", "settings"),
    [
        ("Mixtral", {"model.qk_norm": "none"}, {"num_local_experts": 4, "intermediate_size": 8}),
        ("Qwen3Moe", {}, {"num_experts": 4, "moe_intermediate_size": 8, "norm_topk_prob": True, "head_dim": 4}),
        ("Olmoe", VARIANTS["full qk norm, raw gates"], {"num_experts": 4, "intermediate_size": 8, "eos_token_id": 0}),
    ],
)
def test_the_same_weights_give_the_logits_of_transformers(family, changes, settings):
    transformers = pytest.importorskip("transformers")
    model = build(changes, {"model.heads": 4, "model.kv_heads": 2}, dtype=torch.float32)
    config = getattr(transformers, f"{family}Config")(
        vocab_size=256,
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts_per_tok=2,
        rms_norm_eps=1e-6,
        rope_parameters={"rope_type": "default", "rope_theta": 10_000.0},
        **settings,
    )
    renamed = {
        "blocks": "model.layers",
        "attention.norm": "input_layernorm",
        "mlp.norm": "post_attention_layernorm",
        "attention.out": "self_attn.o_proj",
        ".attention.": ".self_attn.",
        "moe.router": "gate",
        "moe.experts.w_in": "experts.gate_up_proj",
        "moe.experts.w_out": "experts.down_proj",
        "embedding": "model.embed_tokens",
        "head": "lm_head",
    }
    weights = {}
    for name, weight in model.state_dict().items():
        weight.add_(0.1 * torch.randn_like(weight))
        for ours, theirs in renamed.items():
            name = name.replace(ours, theirs)
        if "qkv" in name:
            weights |= {
                name.replace("qkv", f"{k}_proj"): w for k, w in zip("qkv", weight.split([16, 8, 8]), strict=True)
            }
        else:
            weights["model.norm.weight" if name == "norm.weight" else name] = weight
    peer, inputs = transformers.AutoModelForCausalLM.from_config(config), batch()[0]
    peer.load_state_dict(weights)
    assert_close(model(inputs).logits, peer(inputs).logits, rtol=1e-5, atol=1e-5)
