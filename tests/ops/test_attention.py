import functools
import random
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from raymoe.ops import thread_pool
from raymoe.ops.attention import Heads, KeysAndValues, attend, plain_attend
from raymoe.ops.rotary import Rotary, rotary_tables

pytestmark = pytest.mark.usefixtures("compiler")


def outputs(function, heads, inputs, grad):
    inputs = [tensor.to(grad.dtype).requires_grad_() for tensor in inputs]
    y = function(heads, rotary_tables(grad.shape[1], heads.width, 1e4, grad), *inputs)
    return y, *torch.autograd.grad(y, inputs, grad)


def native(*arguments):
    with mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", None):  # so the twin cannot stand in
        return attend(*arguments)


@pytest.mark.parametrize("seed", range(16))
def test_values_and_gradients_equal_the_plain_twins_in_fp64(seed, monkeypatch):
    monkeypatch.setattr(thread_pool, "LEAST_WORK", 1)
    torch.set_num_threads(1 + seed // 4 % 2)
    rng = random.Random(seed)
    length, shared = [1, 5, 63, 64, 65, 130, 300, 17][seed % 8], rng.randint(1, 2)
    heads = Heads(shared * rng.randint(1, 3), shared, rng.choice([4, 6, 32, 70]), 1e-6)
    inputs = [rng.choice([0.1, 1]) * torch.randn(2, length, (heads.queries + 2 * shared) * heads.width)]
    inputs += [torch.rand(heads.width) + 0.5 for _ in range(2 * (seed // 8))]
    grad = torch.randn(2, length, heads.queries * heads.width)
    for got, exact in zip(
        outputs(native, heads, inputs, grad), outputs(plain_attend, heads, inputs, grad.double()), strict=True
    ):
        assert (got - exact).abs().max() <= 1e-5 * max(exact.abs().max(), 1)


def test_huge_scores_do_not_overflow_and_later_tokens_move_no_bit():
    heads, qkv = Heads(2, 1, 8, 1e-6), 100 * torch.randn(1, 100, 32)
    run = functools.partial(native, heads, rotary_tables(100, 8, 1e4, qkv))
    before = run(qkv)
    qkv[:, 70:] = torch.randn(30, 32)
    assert before.isfinite().all()
    assert torch.equal(run(qkv)[:, :70], before[:, :70])


def test_pieces_through_a_cache_equal_the_whole():
    heads, qkv, past = Heads(2, 1, 8, 1e-6), torch.randn(2, 9, 32), KeysAndValues(9)
    rotary, pieces = rotary_tables(9, 8, 1e4, qkv), (slice(0, 4), slice(4, 5), slice(5, 9))
    mixed = [attend(heads, Rotary(rotary.cos[at], rotary.sin[at]), qkv[:, at], past=past) for at in pieces]
    torch.testing.assert_close(torch.cat(mixed, 1), native(heads, rotary, qkv))


def test_a_second_derivative_is_the_plain_twins():
    qkv = torch.randn(1, 4, 32, requires_grad=True)

    def second(function):
        y = function(Heads(2, 1, 8, 1e-6), rotary_tables(4, 8, 1e4, qkv), qkv)
        (first,) = torch.autograd.grad(y.sin().sum(), qkv, create_graph=True)
        return torch.autograd.grad(first.square().sum(), qkv)

    with sdpa_kernel(SDPBackend.MATH):
        torch.testing.assert_close(second(native), second(plain_attend), rtol=1e-4, atol=1e-4)
    with pytest.raises(RuntimeError, match="not implemented"):  # PyTorch's fused kernel has none
        second(native)
