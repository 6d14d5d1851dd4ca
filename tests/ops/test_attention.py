import functools
import random

import pytest
import torch

from raymoe.model.attention import Attention
from raymoe.ops import lanes
from raymoe.ops.attention import Heads, NativeMix, mix
from raymoe.ops.rotary import rotary_tables
from raymoe.testing.reference import reference_losses
from tests.model.test_decoder import batch, build
from tests.runs import small

pytestmark = pytest.mark.usefixtures("compiler")


def outputs(function, heads, inputs, grad):
    inputs = [tensor.to(grad.dtype).requires_grad_() for tensor in inputs]
    y = function(heads, rotary_tables(grad.shape[1], heads.width, 1e4, grad), *inputs)
    return y, *torch.autograd.grad(y, inputs, grad)


def native(heads, rotary, qkv, *weights):
    return NativeMix.apply(None, heads, rotary, [list(range(len(qkv)))], qkv, *weights)


@pytest.mark.parametrize("seed", range(16))
def test_values_and_gradients_equal_pytorchs_in_fp64(seed):
    rng = random.Random(seed)
    length, shared = [1, 5, 63, 64, 65, 130, 300, 17][seed % 8], rng.randint(1, 2)
    heads = Heads(shared * rng.randint(1, 3), shared, rng.choice([4, 6, 32, 70]), 1e-6)
    inputs = [rng.choice([0.1, 1]) * torch.randn(2, length, (heads.queries + 2 * shared) * heads.width)]
    inputs += [torch.rand(heads.width) + 0.5 for _ in range(2 * (seed // 8))]
    grad = torch.randn(2, length, heads.queries * heads.width)
    for got, exact in zip(
        outputs(native, heads, inputs, grad), outputs(mix, heads, inputs, grad.double()), strict=True
    ):
        assert (got - exact).abs().max() <= 1e-5 * max(exact.abs().max(), 1)


def test_huge_scores_do_not_overflow_and_later_tokens_move_no_bit():
    heads, qkv = Heads(2, 1, 8, 1e-6), 100 * torch.randn(1, 100, 32)
    run = functools.partial(native, heads, rotary_tables(100, 8, 1e4, qkv))
    before = run(qkv)
    qkv[:, 70:] = torch.randn(30, 32)
    assert before.isfinite().all()
    assert torch.equal(run(qkv)[:, :70], before[:, :70])


@pytest.mark.parametrize("threads", [1, 2])
def test_the_fp32_model_takes_the_c_path_and_has_the_references_gradients(threads, monkeypatch):
    monkeypatch.setattr(lanes, "LEAST_WORK", 1)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", None)
    torch.set_num_threads(threads)
    model, (inputs, padding, targets) = build({"model.kv_heads": 1}, dtype=torch.float32), batch(4)
    weights, output = dict(model.named_parameters()), model(inputs, padding, targets)
    got = torch.autograd.grad((output.loss + output.aux_loss) / (~padding).sum(), list(weights.values()))
    expected = sum(reference_losses(weights, model.config, inputs, targets, padding))
    for ours, exact in zip(got, torch.autograd.grad(expected, list(weights.values())), strict=True):
        assert (ours - exact).norm() <= 1e-5 * exact.norm()


def test_a_second_derivative_raises():
    x = torch.randn(1, 4, 16, requires_grad=True)
    (first,) = torch.autograd.grad(Attention(small().model)(x, rotary_tables(4, 8, 1e4, x)).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="not implemented"):
        first.square().sum().backward()
