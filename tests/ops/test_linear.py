import itertools
import random

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from raymoe.ops import library
from raymoe.ops.linear import linear, matmul

LAYOUTS = {
    "rows": lambda m: m,
    "columns": lambda m: m.T.contiguous().T,
    "part of a wider one": lambda m: torch.cat([m, m], 1)[:, : m.shape[1]],
    "every other element": lambda m: torch.stack([m, m], -1)[..., 0],
    "one row repeated": lambda m: m[0].expand_as(m),
    "negated view": torch._neg_view,
}


@pytest.fixture
def calls(compiler, monkeypatch):
    names, call = [], library.call
    monkeypatch.setattr(library, "blas_is_faster", lambda: False)
    monkeypatch.setattr(library, "call", lambda name, *rest: (names.append(name), call(name, *rest)))
    return names


def assert_near(got, wanted):
    assert (got - wanted).abs().max() <= 2e-6 * wanted.abs().max()


@torch.no_grad()
def test_any_shape_and_layout_matches_fp64(calls):
    sizes = random.Random(0)
    for first, second in itertools.product(LAYOUTS.values(), repeat=2):
        m, k, n = (sizes.choice([sizes.randint(16, 70), sizes.randint(250, 320)]) for _ in range(3))
        a, b = first(torch.randn(m, k)), second(torch.randn(k, n))
        assert_near(matmul(a, b), a.double() @ b.double())
        narrow = second(torch.randn(k, n).bfloat16())
        assert_near(matmul(a, narrow), a.double() @ narrow.double())
    assert len(calls) == 2 * len(LAYOUTS) ** 2


@torch.no_grad()
def test_two_threads_give_the_bits_of_one(calls):
    a, b = torch.randn(701, 300), torch.randn(300, 257)
    alone = matmul(a, b)
    torch.set_num_threads(2)
    assert torch.equal(matmul(a, b), alone)
    assert len(calls) == 3


@pytest.mark.parametrize("rows", [0, 1, 25])
def test_first_and_second_derivatives_match_fp64(calls, rows):
    def derivatives(function, x, weight):
        y = function(x, weight).mul_(2)
        first = torch.autograd.grad(y.sin().sum(), (x, weight), retain_graph=True)
        (again,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        return y, *first, *torch.autograd.grad(again.square().sum(), (x, weight))

    inputs = torch.randn(2, rows, 40), torch.randn(24, 40) / 40
    got = derivatives(linear, *(each.clone().requires_grad_() for each in inputs))
    wanted = derivatives(lambda x, w: x @ w.T, *(each.double().requires_grad_() for each in inputs))
    torch.testing.assert_close([each.double() for each in got], list(wanted), rtol=1e-5, atol=1e-5)
    assert bool(calls) == (rows == 25)


def test_what_the_c_code_cannot_read_goes_to_pytorch(calls):
    with FakeTensorMode():
        assert linear(torch.ones(32, 32), torch.ones(48, 32)).shape == (32, 48)
    with torch.autocast("cpu", torch.float16):
        assert linear(torch.ones(32, 32), torch.ones(48, 32)).dtype == torch.float16
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        linear(torch.ones(32, 32), torch.ones(48, 33))
    assert not calls
