"""Each way to mix, against one masked softmax in fp64."""

import random
from unittest import mock

import pytest
import torch

from raymoe.ops.mixing import Documents, Rules, mix, plain_mix


def naive(q, k, v, numbers, rules):
    k, v = (each.repeat_interleave(q.shape[2] // each.shape[2], dim=2) for each in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (rules.scale or q.shape[3] ** -0.5)
    scores = rules.softcap * (scores / rules.softcap).tanh() if rules.softcap else scores
    back = torch.arange(q.shape[1], device=q.device)[:, None] - torch.arange(q.shape[1], device=q.device)
    seen = (back >= 0) & (back < (rules.window or 10**9)) & (numbers[:, None, :, None] == numbers[:, None, None, :])
    shares = scores.exp() * seen
    sinks = 0 if rules.sinks is None else rules.sinks.exp()[:, None, None]
    return torch.einsum("bhqk,bkhd->bqhd", shares / (shares.sum(-1, keepdim=True) + sinks), v)


def check(function, seed, tolerance, dtype=torch.float32, device="cpu", **settings):
    draw = random.Random(seed)
    length, shared, width = draw.choice([1, 7, 64, 150, 260]), draw.randint(1, 2), draw.choice([8, 40])
    heads, numbers = shared * draw.randint(1, 3), (torch.rand(2, length) < draw.choice([0, 0.01, 0.3])).cumsum(1)
    sizes = (heads, width), (shared, width), (shared, draw.choice([width, 6]))
    inputs = [torch.randn(2, count, length, size).to(device, dtype).transpose(1, 2) for count, size in sizes]
    sinks = torch.randn(heads, device=device) if settings.pop("sinks", False) else None
    rules = Rules(draw.choice([None, 0.2]), draw.choice([None, 3, 100]), sinks, **settings)
    grad, results = torch.randn(2, length, heads, sizes[2][1], device=device), []
    for each, kind, packing in (function, dtype, Documents(numbers)), (naive, torch.float64, numbers.to(device)):
        leaves = [tensor.to(kind).requires_grad_() for tensor in inputs]
        y = each(*leaves, packing, rules)
        results.append([y, *torch.autograd.grad(y, leaves, grad.to(y.dtype))])
    for got, exact in zip(*results, strict=True):
        assert (got - exact).abs().max() <= tolerance * max(exact.abs().max(), 1)


@pytest.mark.parametrize("seed", range(24))
def test_the_c_kernel_keeps_documents_apart_and_slides(seed, compiler):
    with mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", None):
        check(mix, seed, 1e-5)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("settings", [{}, {"sinks": True}, {"softcap": 2.0}], ids=str)
def test_the_plain_twin_does_too_and_has_sinks_and_a_soft_cap(seed, settings):
    check(plain_mix, seed, 1e-5, **settings)
