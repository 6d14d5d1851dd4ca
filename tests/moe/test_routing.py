"""Each routing option in one layer. tests/train/test_routing.py has layouts, memory modes and resuming."""

import copy
import functools
import math
import random

import pytest
import torch
from torch.testing import assert_close

from examples.cosine_router import CosineRouter
from raymoe import MoE, Router, gradients
from raymoe.config import ConfigError, MoEConfig
from raymoe.moe.router import build_router, named_router
from raymoe.testing.reference import reference_moe

EXACT = {"rtol": 1e-10, "atol": 1e-12}
EVERYTHING = {
    "scores": "sigmoid",
    "bias_rate": 0.1,
    "balance_over": "batch",
    "groups": 2,
    "shared": 1,
    "noise": 0.5,
    "truncate": "score",
}


def given_logits(experts, top_k, capacity=None, **options):
    """A layer whose logits are its input."""
    layer = MoE(experts, 3, experts, top_k, capacity, **options).double()
    layer.router.weight.detach().copy_(torch.eye(experts))
    return layer


def routed(layer, logits):
    logits = torch.as_tensor(logits, dtype=torch.float64)
    return layer.router(logits, torch.zeros(len(logits), dtype=torch.int64), 1)


def logits_of(*sigmoids):
    return torch.tensor([sigmoids], dtype=torch.float64).logit()


class Worst(Router):
    def select(self, scores):
        return scores.topk(self.config.top_k, largest=False).indices


@pytest.mark.parametrize("seed", range(60))
def test_any_mix_of_options_equals_the_reference(seed):
    rng = random.Random(seed)
    groups, size, width = rng.randint(1, 4), rng.randint(1, 4), rng.randint(2, 9)
    top_groups, experts = rng.randint(1, groups), groups * size
    router = rng.choice([Router, Router, CosineRouter, Worst if top_groups == groups else Router])
    layer = MoE(
        width,
        rng.randint(1, 9),
        experts,
        rng.randint(1, top_groups * size),
        rng.choice([None, 1, 3]),
        renormalize=rng.choice([None, False]),
        scores=rng.choice(["softmax", "sigmoid"]),
        balance_over=rng.choice(["sequence", "batch"]),
        bias_rate=rng.choice([0, 0.05]),
        groups=groups,
        top_groups=top_groups,
        group_scores=["auto", None, size if size > 1 and top_groups < groups else None][seed % 3],
        shared=rng.choice([0, 1, 2]),
        noise=rng.choice([0, 0.7]),
        truncate=rng.choice(["position", "score"]),
        router=router,
    ).double()
    for _ in range(3):
        layer.rebalance(torch.randint(1, 9, (experts,)))
    x = torch.randn(rng.randint(1, 4), rng.randint(1, 12), width, dtype=torch.float64, requires_grad=True)
    padding, config = torch.rand(x.shape[:2]) < rng.choice([0, 0.4]), layer.router.config
    noise = x.new_zeros(*x.shape[:2], experts)
    with torch.random.fork_rng():
        noise[~padding] = config.noise * torch.randn_like(noise[~padding])

    y, aux_loss, stats = layer(x, padding)
    weights = dict(layer.named_parameters()) | dict(layer.named_buffers())
    own = None if router is Router else router(width, config)
    expected = reference_moe(x, padding, weights, config, layer.capacity, own, noise)
    assert_close((y, aux_loss * stats.tokens), (expected.y, expected.aux_loss), **EXACT)
    assert (stats.load.tolist(), stats.dropped) == (expected.load, expected.dropped)
    weight, inputs = torch.randn_like(y), [x, *layer.parameters()]
    assert_close(
        torch.autograd.grad((y * weight).sum() + aux_loss * stats.tokens, inputs),
        torch.autograd.grad((expected.y * weight).sum() + expected.aux_loss, inputs),
        **EXACT,
    )


@pytest.mark.parametrize(("experts", "top_k"), [(8, 2), (16, 4), (32, 8)])
def test_the_picks_and_gates_are_those_of_transformers_deepseek_v3(experts, top_k):
    transformers = pytest.importorskip("transformers")
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE

    sizes = {"hidden_size": 16, "moe_intermediate_size": 8, "n_routed_experts": experts, "num_experts_per_tok": top_k}
    peer = DeepseekV3MoE(
        transformers.DeepseekV3Config(**sizes, n_group=4, topk_group=2, n_shared_experts=2, routed_scaling_factor=1.0)
    )
    layer = MoE(16, 8, experts, top_k, scores="sigmoid", bias_rate=0.1, groups=4, top_groups=2, shared=2)
    layer.router.balance_bias.uniform_(0, 0.2)
    gate, up = layer.shared.up.weight.chunk(2)
    peer.load_state_dict(
        {
            "gate.weight": layer.router.weight,
            "gate.e_score_correction_bias": layer.router.balance_bias,
            "experts.gate_up_proj": layer.experts.w_in,
            "experts.down_proj": layer.experts.w_out,
            "shared_experts.gate_proj.weight": gate,
            "shared_experts.up_proj.weight": up,
            "shared_experts.down_proj.weight": layer.shared.out.weight,
        }
    )
    x = torch.randn(3, 40, 16)
    assert_close(layer(x)[0], peer(x))


def test_the_bias_picks_but_does_not_weigh():
    layer = given_logits(3, 2, scores="sigmoid", bias_rate=0.1)
    layer.router.balance_bias[2] = 0.5
    routing = routed(layer, logits_of(0.6, 0.3, 0.2))
    assert routing.expert.tolist() == [[2, 0]]
    assert routing.gates[0].tolist() == pytest.approx([0.25, 0.75])


def test_groups_are_ranked_by_their_best_scores_together():
    layer = given_logits(4, 2, scores="sigmoid", groups=2)
    assert routed(layer, logits_of(0.9, 0.1, 0.6, 0.5)).expert.tolist() == [[2, 3]]


@pytest.mark.parametrize(
    ("top_k", "options", "group"),
    [
        (1, {"group_scores": None}, 0),
        (1, {}, 1),
        (1, {"group_scores": 3}, 2),
        (3, {}, 2),
        (3, {"bias_rate": 0.1}, 1),
        (3, {"scores": "sigmoid"}, 1),
        (3, {"scores": "sigmoid", "group_scores": None}, 2),
        (3, {"group_scores": 1}, 0),
    ],
)
def test_how_many_scores_rank_a_group(top_k, options, group):
    """The first group has the best score, the second the best two, and the third the best three."""
    scores = torch.tensor([[0.5, 0.01, 0.01, 0.4, 0.4, 0.01, 0.3, 0.3, 0.3]])
    logits = scores.logit() if "scores" in options else scores.log()
    assert (routed(given_logits(9, top_k, groups=3, **options), logits).expert // 3).tolist() == [[group] * top_k]


def test_a_router_works_from_a_config_that_still_says_auto():
    class Reading(Router):
        def __init__(self, width, config):
            super().__init__(width, config)
            self.seen = config.balance_weight, config.group_scores

    config, tokens = MoEConfig(groups=4, top_groups=2), torch.randn(9, 6)
    assert build_router(Reading, 6, config, seed=0).seen == (0.01, 2)
    router, layer = Router(6, config), MoE(6, 5, 8, 2, groups=4, top_groups=2)
    router.load_state_dict(layer.router.state_dict())
    assert_close(router(tokens, torch.zeros(9, dtype=torch.int64), 1).aux_loss / 9, layer(tokens[None])[1])


@pytest.mark.parametrize("scores", ["softmax", "sigmoid"])
def test_gates_stay_finite_when_the_bias_picks_scores_that_underflow(scores):
    layer = given_logits(3, 2, scores=scores, bias_rate=0.1)
    layer.router.balance_bias[1:] = 2
    routing = routed(layer, [[0, -2000, -2000]])
    assert routing.gates.tolist() == [[0.5, 0.5]]
    assert math.isfinite(routing.aux_loss.item() + routing.entropy.item())


def test_the_state_moves_by_the_load_and_stays_with_none():
    layer = given_logits(4, 2, bias_rate=0.25, balance_over="batch")
    for load in ([5, 2, 1, 0], [0, 0, 0, 0]):
        layer.rebalance(torch.tensor(load))
        assert layer.state_dict()["router.balance_bias"].tolist() == [-0.25, 0, 0.25, 0.25]
        assert layer.state_dict()["router.balance_share"].tolist() == [0.625, 0.25, 0.125, 0]
    with pytest.raises(ValueError, match=r"\(4,\), not \(2, 4\)"):
        layer.rebalance(torch.ones(2, 4))


def test_the_bias_alone_evens_out_a_lopsided_router():
    layer = given_logits(4, 1, scores="sigmoid", bias_rate=0.01)
    x, busiest = torch.randn(1, 400, 4).double() + torch.tensor([2, 0, 0, -2]), []
    for _ in range(100):
        load = layer(x)[2].load
        layer.rebalance(load)
        busiest.append(load.max().item() / 100)
    assert busiest[0] > 3 > 1.2 > busiest[-1]


def test_a_bf16_layer_keeps_its_state_in_fp32():
    layer = MoE(8, 4, 2, 1, bias_rate=0.001, balance_over="batch")
    layer.router.balance_bias.fill_(1.001)
    layer.bfloat16().rebalance(torch.tensor([1, 2]))
    assert layer.router.balance_bias.tolist() == pytest.approx([1.002, 1.0])
    assert layer.router.balance_share.tolist() == pytest.approx([1 / 3, 2 / 3])


def test_truncation_by_score_keeps_each_sequences_best_and_then_its_first():
    x = torch.tensor([[1, 3, 2, 3, 3], [0.1, 0.2, 0.3, 0.4, 0.5]]).double()[..., None] * torch.tensor([1, 0])
    y = given_logits(2, 1, 2, truncate="score")(x)[0]
    assert y.any(-1).int().tolist() == [[0, 1, 0, 1, 0], [0, 0, 0, 1, 1]]


def test_earlier_requests_count_against_capacity():
    layer, x = MoE(6, 5, 4, 2, 3).double(), torch.randn(3, 9, 6).double()
    first, _, stats = layer(x[:, :5])
    rest, _, more = layer(x[:, 5:], taken=stats.requests)
    assert more.dropped > layer(x[:, 5:])[2].dropped
    assert_close(torch.cat([first, rest], 1), layer(x)[0], **EXACT)
    with pytest.raises(ConfigError, match="not causal"):
        MoE(6, 5, 4, 2, 3, truncate="score").double()(x, taken=stats.requests)


def test_noise_is_for_training_only_and_forward_moves_no_state():
    layer, x = MoE(6, 5, 4, 2, 3, **EVERYTHING), torch.randn(3, 7, 6)
    before = copy.deepcopy(layer.state_dict())
    assert not torch.equal(layer(x)[0], layer(x)[0])
    assert torch.equal(layer.eval()(x)[0], layer(x)[0])
    assert_close(layer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("router", [Router, CosineRouter])
def test_pads_never_matter_even_when_they_are_nan(router):
    layer, x = MoE(6, 5, 4, 2, 2, router=router, **EVERYTHING).double(), torch.randn(3, 7, 6).double().requires_grad_()
    padded = torch.nn.functional.pad(x, (0, 0, 2, 3), value=torch.nan)
    with torch.random.fork_rng():
        y, aux_loss, _ = layer(x)
    more_y, more_aux, _ = layer(padded, padded[..., 0].isnan())
    assert torch.equal(more_y, torch.nn.functional.pad(y, (0, 0, 2, 3)))
    inputs = [x, *layer.parameters()]
    assert_close(gradients([more_y, more_aux], inputs), gradients([y, aux_loss], inputs), **EXACT)
    nothing, no_loss, _ = layer(padded, torch.ones(3, 12))
    assert (nothing.abs().sum(), no_loss) == (0, 0)


def test_under_autocast_shared_experts_run_in_bf16_and_an_own_router_does_not():
    layer, x = MoE(32, 16, 8, 2, shared=1, router=CosineRouter), torch.randn(2, 50, 32)
    with torch.autocast("cpu", torch.bfloat16):
        y, aux_loss, _ = layer(x)
    assert y.dtype == torch.bfloat16
    assert torch.equal(aux_loss, layer(x)[1])
    assert layer.bfloat16()(x.bfloat16())[1].dtype == torch.float32


@pytest.mark.parametrize("scores", ["softmax", "sigmoid"])
def test_an_own_router_may_mask_experts_with_minus_infinity(scores):
    class Masked(Router):
        def logits(self, tokens):
            return super().logits(tokens) + torch.tensor([0, 0, 0, -torch.inf])

    layer = MoE(6, 5, 4, 2, scores=scores, router=Masked)
    y, aux_loss, stats = layer(torch.randn(2, 7, 6))
    (y.sum() + aux_loss).backward()
    assert stats.load[3] == 0
    assert 0 < stats.entropy < 14 * math.log(3)
    assert layer.router.weight.grad.isfinite().all()


def test_an_own_routers_weights_follow_from_the_seed_and_its_init():
    make, state = functools.partial(CosineRouter, rank=3, temperature=2.0), torch.get_rng_state()
    first, again, other = (MoE(6, 5, 4, 2, router=make, seed=seed).router for seed in (1, 1, 2))
    assert_close(first.state_dict(), again.state_dict(), rtol=0, atol=0)
    assert not torch.equal(first.project.weight, other.project.weight)
    assert first.log_temperature.item() == pytest.approx(math.log(2))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        ("logits", lambda x: x, r"Mine.logits must return .* = \(7, 4\), not torch.float32 of shape \(7, 6\)"),
        ("logits", lambda x: x[:, :4].long(), "floats of shape"),
        ("logits", lambda x: None, "not NoneType"),
        ("select", lambda scores: scores.topk(2), r"Mine.select must return int64 ids .* not topk"),
        ("select", lambda scores: scores.argmax(1), r"= \(7, 2\), not torch.int64 of shape \(7,\)"),
        ("select", lambda scores: torch.tensor([[1, 1]] * 7), r"different ids from 0 to 3 for a token, not \[1, 1\]"),
        ("select", lambda scores: torch.tensor([[0, 4]] * 7), r"not \[0, 4\]"),
        ("select", lambda scores: torch.tensor([[-1, 2]] * 7), r"not \[-1, 2\]"),
    ],
)
def test_a_bad_result_of_an_own_router_is_named(method, result, message):
    with pytest.raises(ConfigError, match=message):
        MoE(6, 5, 4, 2, router=type("Mine", (Router,), {method: staticmethod(result)}))(torch.randn(1, 7, 6))


@pytest.mark.parametrize(
    ("router", "message"),
    [
        ({"rank": 3}, "has no _target_"),
        ({"_target_": "examples/cosine_router.py"}, "must be a dotted name"),
        ({"_target_": 3}, "must be a dotted name"),
        ({"_target_": "examples.cosine_router.CosineRouter", "rank": math.nan}, "router.rank cannot be saved"),
        ({"_target_": "no_such_module.Mine"}, "No module named 'no_such_module'.*working folder"),
        ({"_target_": "examples.cosine_router.Cosine"}, "no attribute 'Cosine'"),
        ({"_target_": "torch.nn.Linear"}, "not a subclass of raymoe.Router"),
        ({"_target_": "math.sqrt"}, "not a subclass of raymoe.Router"),
        ({"_target_": "examples.cosine_router.CosineRouter", "rnak": 3}, "'rnak'.*rank, temperature"),
    ],
)
def test_a_bad_target_is_named(router, message):
    with pytest.raises(ConfigError, match=message):
        named_router(MoEConfig(router=router).router)


def test_a_config_finds_a_routers_module_in_the_working_folder_and_imports_nothing(tmp_path, monkeypatch):
    (target,) = MoEConfig(router={"_target_": "untrusted.Mine"}).own_code()
    with pytest.raises(ConfigError, match="there is no module untrusted in the working folder"):
        target.check_is_here()
    (tmp_path / "untrusted.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)
    target.check_is_here()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"groups": 3}, "^experts=4 does not divide by groups=3"),
        ({"top_groups": 2}, "^top_groups=2 is above groups=1"),
        ({"groups": 4}, "^top_k=2 is above the 1 experts"),
        ({"group_scores": 2}, "^group_scores=2 ranks groups, but top_groups=1 of groups=1 shuts none"),
        ({"groups": 2, "group_scores": 3}, "^group_scores=3 is above the 2 experts"),
        ({"groups": 4, "top_groups": 2, "group_scores": 1}, "group_scores=1, .* would change no token's experts"),
        ({"scores": "tanh"}, "one of softmax, sigmoid"),
        ({"router": lambda *_: torch.nn.Linear(6, 4)}, "must give a raymoe.Router, not Linear"),
        ({"router": "my.Router"}, "must be a subclass of raymoe.Router"),
        ({"router": Router(6, MoEConfig(4))}, "not an instance"),
        ({"router": type("Mine", (Router,), {"__init__": lambda *_: None})}, r"must call super\(\).__init__"),
    ],
)
def test_bad_arguments_are_refused_by_name(arguments, message):
    with pytest.raises(ConfigError, match=message):
        MoE(6, 5, 4, 2, **arguments)
