"""The Triton kernels with no GPU: their logic in the interpreter, and their code as the compiler emits it."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode

from raymoe.config import ConfigError
from tests.ops.experts import cases
from tests.ops.experts.cases import CASES, INPUTS, SPARSE, Case
from tests.ops.experts.interpreter import start_interpreter

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")]

KIB = 1024


def process(initializer=None):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer) as pool:
        yield lambda function, *args, **kwargs: pool.submit(function, *args, **kwargs).result()


@pytest.fixture(scope="module")
def interpreted():
    yield from process(start_interpreter)


@pytest.fixture(scope="module")
def compiled():
    yield from process()


def triton_experts(**arguments):
    from raymoe.ops.experts import fused  # not before the process has chosen between interpreter and compiler

    return fused.triton_experts(**arguments)


def compile_launches(*args, **kwargs):
    from tests.ops.experts import ahead_of_time

    return ahead_of_time.compile_launches(*args, **kwargs)


def compile_rows(architecture):
    from tests.ops.experts import ahead_of_time

    return ahead_of_time.compile_rows(architecture)


def test_the_norms_and_the_loss_compile_with_no_spill(compiled):
    binaries = compiled(compile_rows, 90)
    assert len(binaries) == 7 and not any(binary.spilled_bytes for binary in binaries)


def check(case, dtype, tiles, needs=INPUTS):
    from raymoe.ops.experts import fused

    smallest = fused.Tiles(*[fused.Tile(16, 16, 16, warps=1, stages=1, sweep=2)] * 4)
    with mock.patch.object(fused, "tiles_for", lambda _: smallest if tiles == "smallest" else fused.TILES[tiles]):
        cases.check_against_reference(triton_experts, *case.draw(dtype), needs)


def check_broadcast_gradient():
    inputs, plan, d_y = SPARSE.draw(torch.float32)
    cases.check_against_reference(triton_experts, inputs, plan, d_y[0, 0].expand_as(d_y))


def forward(dtype):
    inputs, plan, _ = SPARSE.draw(dtype)
    triton_experts(plan=plan, **inputs)


def fake_output_shape():
    inputs, plan, _ = SPARSE.draw(torch.float32)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        return triton_experts(plan=plan, **{name: mode.from_tensor(t) for name, t in inputs.items()}).shape


@pytest.mark.parametrize("case", CASES)
def test_output_and_gradients_match_the_reference(interpreted, case):
    interpreted(check, CASES[case], torch.float32, "sm_90")


@pytest.mark.parametrize("case", ["whole tiles", "odd width and hidden", "empty experts and unrouted tokens"])
def test_half_precision_on_the_portable_tiles_matches_the_reference(interpreted, case):
    interpreted(check, CASES[case], torch.float16, "portable")


def test_a_clamp_and_biases_match_the_reference(interpreted):
    interpreted(cases.check_with_clamp_and_biases, triton_experts, CASES["odd width and hidden"])


def test_the_clamp_compiles_within_the_shared_memory_of_an_h100(compiled):
    clamp = cases.CLAMP._replace(interleaved=True)
    binaries = compiled(compile_launches, 90, torch.bfloat16, width=2880, hidden=2880, experts=32, clamp=clamp)
    assert len(binaries) == 8 and all(binary.shared_bytes <= 227 * KIB for binary in binaries)


def test_the_fp32_tiles_match_the_reference(interpreted):
    interpreted(check, CASES["odd width and hidden"], torch.float32, "fp32")


@pytest.mark.parametrize("counts", [(16, 16, 32), (15, 17, 1, 0, 31), (0, 0, 0, 0, 33), (1,) * 4], ids=str)
def test_every_route_is_covered_wherever_experts_meet_the_tiles(interpreted, counts):
    interpreted(check, Case(tokens=33, width=20, hidden=20, counts=counts), torch.float32, "smallest")


def test_several_programs_can_each_sweep_several_tiles(interpreted):
    interpreted(check, Case(tokens=17, width=52, hidden=20, counts=(17, 3)), torch.float32, "smallest")


@pytest.mark.parametrize("name", INPUTS)
def test_one_input_alone_can_need_a_gradient(interpreted, name):
    interpreted(check, SPARSE, torch.float32, "fp32", needs=(name,))


def test_the_incoming_gradient_can_be_a_broadcast(interpreted):
    interpreted(check_broadcast_gradient)


def test_nan_in_unrouted_tokens_and_idle_experts_changes_nothing(interpreted):
    interpreted(cases.check_unrouted_nan_stays_out, triton_experts)


def test_backward_keeps_only_the_inputs_and_the_up_projection(interpreted):
    interpreted(cases.check_saves_only_the_up_projection, triton_experts)


def test_fake_tensors_get_a_shape_and_launch_nothing(interpreted):
    assert interpreted(fake_output_shape) == (SPARSE.tokens, SPARSE.width)


def test_second_derivatives_match_the_reference(interpreted):
    interpreted(cases.check_second_derivatives, triton_experts)


@pytest.mark.parametrize(("dtype", "reason"), [(torch.float64, "no fp64"), (torch.bfloat16, "wrong results")], ids=str)
def test_a_type_that_cannot_run_is_refused(interpreted, dtype, reason):
    with pytest.raises(ConfigError, match=reason):
        interpreted(forward, dtype)


def test_a_cpu_without_the_interpreter_is_refused(compiled):
    with pytest.raises(ConfigError, match="needs a GPU"):
        compiled(forward, torch.float32)


def test_an_expert_too_large_for_32_bit_offsets_is_refused(compiled):
    with pytest.raises(ConfigError, match=r"fewer than 2\^31"):
        compiled(compile_launches, 90, torch.bfloat16, width=2**15, hidden=2**15)


@pytest.mark.parametrize(
    ("architecture", "product", "shared_bytes"),
    [(90, "wgmma.mma_async", 227 * KIB), (80, "mma.sync", 99 * KIB)],
)
def test_bf16_compiles_to_pipelined_tensor_core_code_that_fits(compiled, architecture, product, shared_bytes):
    binaries = compiled(compile_launches, architecture, torch.bfloat16)
    assert len(binaries) == 8
    for binary in binaries:
        assert binary.shared_bytes <= shared_bytes, binary.name
        assert binary.spilled_bytes <= (64 if binary.name == "up_gradient_kernel" else 0), binary.name
        assert not re.search(r"(ld|st)\.global\.b16", binary.ptx), f"{binary.name} moves one value at a time"
        assert not re.search(r"\b(atom|red)\.", binary.ptx), f"{binary.name} has an atomic"
        if binary.name != "combine_kernel":
            assert product in binary.ptx and "cp.async.cg" in binary.ptx, binary.name


def test_two_up_gradient_programs_fit_on_one_multiprocessor_of_an_h100(compiled):
    binaries = {binary.name: binary for binary in compiled(compile_launches, 90, torch.bfloat16)}
    assert 2 * binaries["up_gradient_kernel"].registers <= 65_536
    assert 2 * (binaries["up_gradient_kernel"].shared_bytes + KIB) <= 228 * KIB


def test_a_width_that_does_not_align_still_fits_in_shared_memory(compiled):
    binaries = compiled(compile_launches, 90, torch.bfloat16, width=13, hidden=16)
    assert max(binary.shared_bytes for binary in binaries) <= 227 * KIB


def test_other_numbers_of_routes_and_other_addresses_compile_nothing_new(compiled):
    first, *others = (
        [binary.hash for binary in compiled(compile_launches, 90, torch.bfloat16, **change)]
        for change in ({}, {"tokens": 1}, {"tokens": 1001}, {"tokens": 2**21}, {"offset": 1})
    )
    assert others == [first] * 4
