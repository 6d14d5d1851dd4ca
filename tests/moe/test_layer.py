import copy
import math
import random

import pytest
import torch
from torch.testing import assert_close

from raymoe import MoE, gradients
from raymoe.config import ConfigError
from raymoe.testing.reference import reference_moe

EXACT = {"rtol": 1e-11, "atol": 1e-13}


def layer_and_input(capacity=None, top_k=2, **options):
    layer = MoE(6, 5, 4, top_k, capacity, **options).double()
    return layer, torch.randn(3, 7, 6, dtype=torch.float64, requires_grad=True)


def reference(layer, x, padding=None):
    return reference_moe(x, padding, dict(layer.named_parameters()), layer.router.config, layer.capacity)


@pytest.mark.parametrize("seed", range(25))
def test_outputs_losses_counts_and_gradients_equal_the_reference(seed):
    rng = random.Random(seed)
    experts, width = rng.randint(1, 9), rng.randint(1, 9)
    layer = MoE(
        width,
        rng.randint(1, 9),
        experts,
        rng.randint(1, experts),
        rng.choice([None, 1, 3, 100]),
        renormalize=rng.choice([None, False]),
    ).double()
    x = torch.randn(rng.randint(1, 4), rng.randint(1, 12), width, dtype=torch.float64, requires_grad=True)
    padding = rng.choice([None, torch.rand(x.shape[:2]) < 0.4])
    y, aux_loss, stats = layer(x, padding)
    expected = reference(layer, x, padding)
    assert_close(y, expected.y, **EXACT)
    assert_close(aux_loss * stats.tokens, expected.aux_loss, **EXACT)
    assert (stats.load.tolist(), stats.dropped) == (expected.load, expected.dropped)
    weight, inputs = torch.randn_like(y), [x, *layer.parameters()]
    assert_close(
        torch.autograd.grad((y * weight).sum() + aux_loss * stats.tokens, inputs),
        torch.autograd.grad((expected.y * weight).sum() + expected.aux_loss, inputs),
        **EXACT,
    )


def test_a_uniform_router_has_balance_one_and_the_largest_entropy():
    layer, x = layer_and_input(balance_weight=1.0, z_weight=10.0)
    layer.router.weight.detach().zero_()
    _, aux_loss, stats = layer(x)
    assert aux_loss.item() == pytest.approx(1 + 10 * math.log(4) ** 2)
    assert stats.entropy.item() / stats.tokens == pytest.approx(math.log(4))


@pytest.mark.parametrize(("left", "right"), [(0, 5), (4, 0), (2, 3)])
def test_more_padding_changes_nothing_even_when_it_is_nan(left, right):
    layer, x = layer_and_input(capacity=2)
    padded = torch.nn.functional.pad(x, (0, 0, left, right), value=torch.nan)
    (y, aux_loss, stats), (more_y, more_aux, more_stats) = layer(x), layer(padded, padded[..., 0].isnan())
    assert torch.equal(more_y, torch.nn.functional.pad(y, (0, 0, left, right)))
    assert more_aux == aux_loss
    assert more_stats.dropped == stats.dropped > 0
    assert torch.equal(more_stats.load, stats.load)
    inputs = [x, *layer.parameters()]
    assert_close(gradients([more_y, more_aux], inputs), gradients([y, aux_loss], inputs), **EXACT)


@pytest.mark.parametrize("shape", [(3, 7), (0, 7), (3, 0)])
def test_a_batch_with_no_real_token_gives_zeros(shape):
    layer, _ = layer_and_input(capacity=2)
    y, aux_loss, stats = layer(torch.full((*shape, 6), torch.nan).double(), torch.ones(shape, dtype=torch.bool))
    (y.sum() + aux_loss).backward()
    assert (y.abs().sum(), aux_loss, stats.tokens) == (0, 0, 0)
    assert all(parameter.grad.abs().sum() == 0 for parameter in layer.parameters())


def test_a_token_that_all_its_experts_drop_gets_zero():
    layer, x = layer_and_input(capacity=1)
    y, _, stats = layer(x[:, :1].expand(3, 7, 6))
    assert y[:, 0].abs().min() > 0
    assert y[:, 1:].abs().max() == 0
    assert stats.dropped == 3 * 6 * 2


def test_a_top_1_router_learns_from_the_task():
    layer, x = layer_and_input(top_k=1)
    layer(x)[0].square().sum().backward()
    assert layer.router.weight.grad.abs().max() > 1e-4


def test_second_derivatives_equal_the_references():
    layer, x = layer_and_input(capacity=3)
    inputs = [x, *layer.parameters()]

    def second(y):
        return gradients([grad.square() for grad in gradients([y], inputs)], inputs)

    assert_close(second(layer(x)[0]), second(reference(layer, x).y), **EXACT)


@pytest.mark.parametrize("frozen", ["router.weight", "experts.w_in", "experts.w_out"])
def test_freezing_one_weight_leaves_the_others_gradients(frozen):
    layer, x = layer_and_input()
    layer.get_parameter(frozen).requires_grad_(False)
    free = [parameter for parameter in layer.parameters() if parameter.requires_grad]
    x = x.detach()
    assert_close(torch.autograd.grad(layer(x)[0].sum(), free), torch.autograd.grad(reference(layer, x).y.sum(), free))


def test_under_autocast_experts_run_in_bf16_and_the_router_does_not():
    layer, x = MoE(32, 16, 8, 2), torch.randn(4, 300, 32)
    full, full_aux, full_stats = layer(x)
    with torch.autocast("cpu", torch.bfloat16):
        y, aux_loss, stats = layer(x)
    y.float().sum().backward()
    assert y.dtype == torch.bfloat16
    assert (y - full).norm() < 0.02 * full.norm()
    assert torch.equal(aux_loss, full_aux)
    assert torch.equal(stats.load, full_stats.load)
    assert stats.load.sum() == 2400
    assert {parameter.grad.dtype for parameter in layer.parameters()} == {torch.float32}


def test_a_bf16_layer_still_routes_in_fp32():
    layer, x = MoE(32, 16, 8, 2).bfloat16(), torch.randn(4, 30, 32).bfloat16()
    y, aux_loss, _ = layer(x)
    assert y.dtype == torch.bfloat16
    assert torch.equal(aux_loss, copy.deepcopy(layer).float()(x.float())[1])


@pytest.mark.parametrize("shared", [0, 1])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.float64, 1e-12)])
def test_an_fp32_layer_computes_in_the_type_of_its_input(shared, dtype, tolerance):
    layer, x = MoE(6, 5, 4, 2, shared=shared), torch.randn(3, 7, 6).to(dtype)
    y, expected = layer(x)[0], reference(copy.deepcopy(layer).double(), x.double()).y
    assert y.dtype == dtype
    assert (y - expected).norm() <= tolerance * expected.norm()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("shared", [0, 1])
@pytest.mark.slow
def test_a_compiled_layer_equals_the_reference(shared):
    layer, x = layer_and_input(3, shared=shared)
    y, expected = torch.compile(layer, backend="aot_eager")(x)[0], reference(layer, x).y
    leaves = [x, *layer.parameters()]
    assert_close(y, expected, **EXACT)
    assert_close(torch.autograd.grad(y.sum(), leaves), torch.autograd.grad(expected.sum(), leaves), **EXACT)


def test_forward_changes_no_state():
    layer, x = layer_and_input(capacity=2)
    before, random_state = copy.deepcopy(layer.state_dict()), torch.get_rng_state()
    assert torch.equal(layer(x)[0], layer(x)[0])
    assert_close(layer.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"top_k": 5}, "^top_k=5 is above experts=4"),
        ({"capacity": 0}, "capacity=0"),
        ({"capacity": 1.25}, "whole number of slots"),
        ({"top_k": 1, "renormalize": True}, "could not learn"),
        ({"kernel": "fast"}, "one of auto"),
    ],
)
def test_bad_arguments_are_refused_by_name(arguments, message):
    with pytest.raises(ConfigError, match=message):
        MoE(**{"width": 6, "hidden": 5, "experts": 4, "top_k": 2} | arguments)


def test_bad_shapes_are_refused():
    layer, x = layer_and_input()
    with pytest.raises(ValueError, match=r"\[batch, length, 6\], not \(7, 6\)"):
        layer(x[0])
    with pytest.raises(ValueError, match=r"\(3, 7\), not \(7, 3\)"):
        layer(x, torch.zeros(7, 3))
