"""The experts' kernels that run on a CPU, and their plain twin, against one naive reference."""

import functools
import itertools

import pytest
import torch

from raymoe import MoE
from raymoe.config import ConfigError
from raymoe.ops import library, thread_pool
from raymoe.ops.experts import choose_kernel
from raymoe.ops.experts.grouped import grouped_experts
from raymoe.ops.experts.looped import looped_experts, native_experts
from raymoe.ops.experts.plain import plain_experts
from raymoe.ops.experts.stacks import Stacks
from tests.ops.experts import cases
from tests.ops.experts.cases import CASES, INPUTS, SPARSE, Case, check_against_reference, differentiate

CPU = torch.device("cpu")
EVEN = Case(tokens=200, width=40, hidden=24, counts=(150, 0, 140, 145, 151, 3))
WIDE = Case(tokens=600, width=530, hidden=270, counts=(515, 7))  # several blocks of the C matmul along every axis


@pytest.fixture(params=["looped", "native", "grouped"])
def kernel(request):
    if request.param == "native":
        request.getfixturevalue("compiler")
    return choose_kernel(request.param, CPU, torch.float32)


@pytest.mark.parametrize("case", [*CASES.values(), WIDE], ids=[*CASES, "wide"])
def test_output_and_gradients_match_the_reference(kernel, case):
    check_against_reference(kernel, *case.draw(torch.float32))


@pytest.mark.parametrize("case", CASES)
def test_the_plain_twin_matches_the_reference(case):
    def plain(x, gates, plan, clamp=None, **stacks):
        return plain_experts(x, gates, Stacks(**stacks), plan.token, plan.counts.tolist(), clamp)

    check_against_reference(plain, *CASES[case].draw(torch.float32))
    cases.check_with_clamp_and_biases(plain, CASES[case])
    cases.check_lora(plain, CASES[case])


@pytest.mark.parametrize("case", CASES)
def test_a_clamp_and_biases_match_the_reference(kernel, case):
    cases.check_with_clamp_and_biases(kernel, CASES[case])


@pytest.mark.parametrize("case", [*CASES.values(), WIDE], ids=[*CASES, "wide"])
def test_lora_on_a_base_in_bf16_matches_the_merged_weights(kernel, case):
    cases.check_lora(kernel, case)


def test_random_sizes_match_the_reference(kernel):
    for width, hidden, *counts in torch.randint(1, 70, (20, 5)).tolist():
        check_against_reference(kernel, *Case(70, width, hidden, tuple(counts)).draw(torch.float32))


@pytest.mark.parametrize("case", [*CASES.values(), EVEN], ids=[*CASES, "even"])
def test_bf16_matches_the_reference(kernel, case):
    check_against_reference(kernel, *case.draw(torch.bfloat16))


@pytest.mark.slow
def test_the_tiles_for_the_other_vector_width_match_the_reference(compiler, monkeypatch):
    floats = 8 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 16
    flags = f"{library.FLAGS} -DFLOATS={floats} -DPAIRS_IN_C -O1"
    monkeypatch.setattr(library, "build", functools.partial(library.build, flags))
    assert library.has_bf16() == (floats == 16)  # the packing for AMX and AVX-512 BF16, with their product in plain C
    for case, dtype in itertools.product((*CASES.values(), WIDE), (torch.float32, torch.bfloat16)):
        check_against_reference(native_experts, *case.draw(dtype))


@pytest.mark.parametrize("name", INPUTS)
def test_one_input_alone_can_need_a_gradient(kernel, name):
    check_against_reference(kernel, *SPARSE.draw(torch.float32), needs=(name,))


def test_operands_need_not_be_contiguous(kernel):
    inputs, plan, d_y = SPARSE.draw(torch.float32)
    strided = {name: torch.stack([tensor, tensor], -1)[..., 0] for name, tensor in inputs.items()}
    check_against_reference(kernel, strided, plan, d_y[0, 0].expand_as(d_y))


def test_large_values_saturate_and_nan_spreads(kernel):
    inputs, plan, d_y = SPARSE.draw(torch.float32)
    inputs["x"] *= 200
    check_against_reference(kernel, inputs, plan, d_y)
    inputs["x"][plan.token[0], 0] = torch.nan
    assert kernel(plan=plan, **inputs)[plan.token[0]].isnan().all()


@pytest.mark.parametrize(
    "check",
    [cases.check_unrouted_nan_stays_out, cases.check_saves_only_the_up_projection, cases.check_second_derivatives],
)
def test_what_every_kernel_promises(kernel, check):
    check(kernel)


def test_two_threads_match_the_reference_and_repeat_their_bits(kernel, monkeypatch):
    monkeypatch.setattr(thread_pool, "LEAST_WORK", 1)
    torch.set_num_threads(2)
    inputs, plan, d_y = EVEN.draw(torch.float32)
    assert len(thread_pool.split_jobs(EVEN.counts, 1, CPU)) == 2
    check_against_reference(kernel, inputs, plan, d_y)
    first, second = (differentiate(kernel, inputs, plan, d_y) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    with torch.inference_mode():
        assert torch.equal(kernel(plan=plan, **inputs), first["y"])


def test_without_a_compiler_auto_uses_pytorch_and_native_says_why(compiler, monkeypatch):
    assert choose_kernel("auto", CPU, torch.float32) is native_experts
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(library, "build", library.build.__wrapped__)
    with pytest.warns(UserWarning, match="kernels are off.*no-such-compiler") as told:
        assert [choose_kernel("auto", CPU, torch.float32) for _ in range(2)] == [looped_experts] * 2
    assert len(told) == 1
    with pytest.raises(ConfigError, match="needs a C compiler"):
        choose_kernel("native", CPU, torch.float32)


@pytest.mark.parametrize(
    ("is_intel", "hidden", "native"), [(True, 128, True), (True, 1024, False), (False, 1024, True)]
)
def test_auto_goes_by_the_vendor_and_the_shape(is_intel, hidden, native, compiler, monkeypatch):
    monkeypatch.setattr(library, "blas_is_faster", lambda: is_intel)
    stacks = {"w_out": torch.empty(8, 512, hidden, device="meta")}
    assert (choose_kernel("auto", CPU, torch.float32, stacks) is native_experts) == native
    assert choose_kernel("auto", CPU, torch.bfloat16, stacks) is native_experts


def test_weights_of_the_wrong_shape_never_reach_the_c_code(compiler):
    layer = MoE(8, 4, 2, 1)
    layer.experts.w_in = torch.nn.Parameter(torch.ones(2, 6, 8))
    with pytest.raises(ValueError, match="fit w_out"):
        layer(torch.ones(1, 3, 8))


def test_every_grouped_operand_has_the_address_that_cuda_demands(monkeypatch):
    inputs, plan, d_y = SPARSE.draw(torch.bfloat16)
    for name, tensor in inputs.items():
        inputs[name] = torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor)
    grouped_mm, remainders = torch.nn.functional.grouped_mm, []

    def watched(a, b, *, offs):
        remainders.extend([a.data_ptr() % 16, b.data_ptr() % 16])
        return grouped_mm(a, b, offs=offs)

    monkeypatch.setattr(torch.nn.functional, "grouped_mm", watched)
    check_against_reference(grouped_experts, inputs, plan, d_y)
    assert set(remainders) == {0}


def test_the_grouped_kernel_refuses_fp64_with_a_way_out():
    inputs, plan, _ = SPARSE.draw(torch.float64)
    with pytest.raises(ConfigError, match="kernel=looped"):
        grouped_experts(plan=plan, **inputs)
