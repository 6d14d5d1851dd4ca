from dataclasses import replace

import pytest
import torch

from raymoe import MoE
from raymoe.config.hardware import LOGITS_PER_CHUNK
from raymoe.ops import gpu
from raymoe.ops.attention import Heads, prepare
from raymoe.ops.experts import choose_kernel
from raymoe.ops.experts.routes import RoutingPlan
from raymoe.ops.loss import summed_cross_entropy
from raymoe.ops.mixing import mix
from raymoe.ops.norm import rms_norm
from raymoe.ops.rotary import rotary_tables
from tests.ops import test_mixing
from tests.ops.experts.cases import (
    CASES,
    TOLERANCE,
    Case,
    check_against_reference,
    check_lora,
    check_with_clamp_and_biases,
    differentiate,
    naive_experts,
)

# Loops long enough to fill every stage of the pipelines, which the interpreter does not have.
LONG = Case(tokens=3000, width=1536, hidden=256, counts=(3000, 0, 1537, 1, 64, 2048, 127, 700))


@pytest.mark.parametrize("case", CASES)
def test_half_precision_matches_the_reference(device, half, kernel, case):
    check_against_reference(choose_kernel(kernel, device, half), *CASES[case].draw(half, device))


@pytest.mark.parametrize("case", ["odd width and hidden", "empty experts and unrouted tokens"])
def test_fp32_matches_the_reference(device, kernel, case):
    check_against_reference(choose_kernel(kernel, device, torch.float32), *CASES[case].draw(torch.float32, device))


def test_a_clamp_and_biases_match_the_reference(device, kernel):
    check_with_clamp_and_biases(choose_kernel(kernel, device, torch.float32), CASES["odd width and hidden"], device)


def test_long_loops_match_the_reference(device, half, kernel):
    case = LONG if device.type == "cuda" else replace(LONG, tokens=70, width=80, hidden=16, counts=(70, 0, 1))
    check_against_reference(choose_kernel(kernel, device, half), *case.draw(half, device))


def test_rows_beyond_32_bit_offsets_match_the_reference(device, half, kernel):
    if device.type == "cuda" and torch.cuda.get_device_properties(device).total_memory < 60 * 2**30:
        pytest.skip("needs 60 GiB on the GPU")
    width, ahead = (4096, 2**19) if device.type == "cuda" else (32, 8)
    inputs, plan, d_y = Case(tokens=64, width=width, hidden=16, counts=(0, 64)).draw(half, device)
    exact = differentiate(naive_experts, {name: t.double() for name, t in inputs.items()}, plan, d_y.double())

    # The same routes, behind 2^31 elements of zeros that go to the first expert.
    inputs["x"], inputs["gates"], d_y = (
        torch.cat([t.new_zeros(ahead, *t.shape[1:]), t]) for t in (inputs["x"], inputs["gates"], d_y)
    )
    plan = RoutingPlan(torch.arange(ahead + 64, device=device), plan.counts.new_tensor([ahead, 64]), fan_out=1)
    for name, result in differentiate(choose_kernel(kernel, device, half), inputs, plan, d_y).items():
        error = result[-len(exact[name]) :] - exact[name]
        assert error.abs().max() <= TOLERANCE[half] * exact[name].abs().max(), name


@pytest.fixture
def layer_step(device, half, kernel):
    """Forward and backward of the public layer under autocast. Returns the output and every gradient."""
    width, hidden, experts, top_k, length = (1536, 256, 8, 4, 1000) if device.type == "cuda" else (32, 16, 4, 3, 10)
    layer = MoE(width=width, hidden=hidden, experts=experts, top_k=top_k, capacity=None, kernel=kernel).to(device)
    x = torch.randn(3, length, width, device=device, requires_grad=True)

    def step():
        with torch.autocast(device.type, half):
            y, aux, _ = layer(x)
        return y, *torch.autograd.grad(y.float().square().sum() + aux, [x, *layer.parameters()])

    return step


def test_the_layer_gives_the_same_bits_every_time(layer_step):
    first = layer_step()
    for _ in range(3):
        assert all(torch.equal(a, b) for a, b in zip(first, layer_step(), strict=True))


def test_the_layer_never_makes_the_host_wait(device, kernel, layer_step):
    if device.type != "cuda":
        pytest.skip("a CPU has nothing to wait for")
    if kernel == "grouped" and torch.cuda.get_device_capability(device)[0] not in (9, 10):
        pytest.skip("PyTorch's grouped matmul reads the counts on this GPU")
    layer_step()  # compiles
    torch.cuda.set_sync_debug_mode("error")
    try:
        layer_step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_lora_matches_the_merged_weights(device):
    check_lora(choose_kernel("grouped", device, torch.float32), CASES["odd width and hidden"], device)


@pytest.mark.parametrize("seed", range(8))
def test_packed_documents_match_one_masked_softmax(device, half, seed):
    test_mixing.check(mix, seed, TOLERANCE[half], half, device)


@pytest.mark.parametrize("norm", [0, 64, None], ids=["no norm", "by head", "over all heads"])
def test_the_fused_norm_and_rotation_match_their_twins(device, half, norm, monkeypatch):
    monkeypatch.setattr(gpu, "fuses", lambda x: x.dtype != torch.float64)
    heads, x = Heads(3, 1, 64, 1e-6), torch.randn(2, 37, 5 * 64, device=device)
    weights = [torch.rand(norm or size, device=device) + 0.5 for size in ((192, 64) if norm != 0 else ())]

    def prepared(x, outer, *weights):
        qkv = rms_norm(x, outer, 1e-6, half if x.dtype == torch.float32 else None)
        return torch.cat(prepare(heads, rotary_tables(37, 64, 1e4, x), qkv, *weights), dim=2)

    assert_near_fp64(prepared, [x, torch.rand(320, device=device) + 0.5, *weights], TOLERANCE[half])


def test_the_fused_loss_matches_its_twin_at_a_vocabulary_that_does_not_align(device, half, monkeypatch):
    monkeypatch.setattr(gpu, "fuses", lambda x: x.dtype != torch.float64)
    monkeypatch.setitem(LOGITS_PER_CHUNK, device.type, 20 * 5003)
    targets = torch.randint(5003, (50,), device=device)

    def loss(hidden, weight):
        with torch.autocast(device.type, half):
            return summed_cross_entropy(hidden, weight, targets)

    assert_near_fp64(
        loss, [torch.randn(50, 64, device=device), torch.randn(5003, 64, device=device) / 8], TOLERANCE[half]
    )


def assert_near_fp64(function, inputs, tolerance):
    results = []
    for dtype in torch.float32, torch.float64:
        y = function(*(leaves := [each.to(dtype).requires_grad_() for each in inputs]))
        results.append([y, *torch.autograd.grad(y, leaves, torch.linspace(0.5, 2, y.numel()).view_as(y).to(y))])
    for got, exact in zip(*results, strict=True):
        assert (got - exact).abs().max() <= tolerance * exact.abs().max()
