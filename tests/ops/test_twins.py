"""The norm, the rotation and the loss against their plain twins: values, and first and second derivatives."""

import functools

import pytest
import torch
from torch.testing import assert_close

from raymoe.config.hardware import LOGITS_PER_CHUNK
from raymoe.ops import library
from raymoe.ops.loss import plain_cross_entropy, summed_cross_entropy
from raymoe.ops.norm import plain_rms_norm, rms_norm
from raymoe.ops.rotary import plain_rotate, rotary_tables, rotate

TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 2**-5}  # as a share of the largest value
each_type = pytest.mark.parametrize("dtype", TOLERANCE, ids=str)


def derivatives(function, inputs):
    """The first derivative twice, since a kernel's backward is another one when autograd records it."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    y = function(*inputs)
    total = (y * torch.linspace(0.5, 2, y.numel()).view_as(y)).square().sum()
    fast = torch.autograd.grad(total, inputs, retain_graph=True)
    recorded = torch.autograd.grad(total, inputs, create_graph=True)
    return y, *fast, *recorded, *torch.autograd.grad(sum(grad.square().sum() for grad in recorded), inputs)


def assert_twins(kernel, plain, *inputs):
    for got, wanted in zip(derivatives(kernel, inputs), derivatives(plain, inputs), strict=True):
        assert_close(got, wanted, rtol=0, atol=TOLERANCE[inputs[0].dtype] * wanted.abs().max().item())


@each_type
@pytest.mark.parametrize("scale", [1e-3, 1, 100])
def test_the_norm_equals_its_twin(dtype, scale):
    x = (scale * torch.randn(5, 3, 12) + scale).to(dtype).transpose(0, 1)
    weight = torch.rand(12, dtype=torch.promote_types(dtype, torch.float32)) + 0.5
    assert_twins(functools.partial(rms_norm, eps=1e-6), functools.partial(plain_rms_norm, eps=1e-6), x, weight)


@each_type
def test_the_rotation_equals_its_twin(dtype):
    x = torch.randn(2, 7, 3, 10).to(dtype)
    rotary = rotary_tables(7, 10, 100.0, x.to(torch.promote_types(dtype, torch.float32)))
    assert_twins(functools.partial(rotate, rotary=rotary), functools.partial(plain_rotate, rotary=rotary), x)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize("rows", [1, 17, 1000], ids="{} rows in a chunk".format)
def test_the_loss_equals_its_twin(dtype, rows, monkeypatch):
    monkeypatch.setitem(LOGITS_PER_CHUNK, "cpu", rows * 30)
    targets = torch.randint(30, (40,))
    kernel, plain = (functools.partial(loss, targets=targets) for loss in (summed_cross_entropy, plain_cross_entropy))
    assert_twins(kernel, plain, torch.randn(40, 20, dtype=dtype), torch.randn(30, 20, dtype=dtype) / 4)


@pytest.mark.parametrize("has_kernels", [False, True])
def test_under_autocast_the_loss_multiplies_in_bf16_and_sums_in_fp32(has_kernels, compiler, monkeypatch):
    """The C kernel keeps its products in fp32, where PyTorch's rounds them."""
    monkeypatch.setattr(library, "available", lambda: has_kernels)
    hidden, weight = torch.randn(40, 20).bfloat16().float().requires_grad_(), torch.randn(30, 20, requires_grad=True)
    inputs, targets = (hidden, weight), torch.randint(30, (40,))
    with torch.autocast("cpu", torch.bfloat16):
        got, wanted = summed_cross_entropy(*inputs, targets), plain_cross_entropy(*inputs, targets)
    wanted = plain_cross_entropy(hidden, weight.bfloat16().float(), targets) if has_kernels else wanted
    assert_close(got, wanted)
    assert_close(torch.autograd.grad(got, inputs), torch.autograd.grad(wanted, inputs), rtol=2**-6, atol=2**-5)
