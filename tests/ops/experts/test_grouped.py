import pytest
import torch

from raymoe.config import ConfigError
from raymoe.ops.experts.grouped import grouped_experts
from tests.ops.experts import cases
from tests.ops.experts.cases import CASES, INPUTS, SPARSE, check_against_reference


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_output_and_gradients_match_the_reference(case, dtype):
    check_against_reference(grouped_experts, *CASES[case].draw(dtype))


@pytest.mark.parametrize("name", INPUTS)
def test_one_input_alone_can_need_a_gradient(name):
    check_against_reference(grouped_experts, *SPARSE.draw(torch.float32), needs=(name,))


def test_the_incoming_gradient_can_be_a_broadcast():
    inputs, plan, d_y = SPARSE.draw(torch.float32)
    check_against_reference(grouped_experts, inputs, plan, d_y[0, 0].expand_as(d_y))


def test_every_operand_has_the_address_that_cuda_demands(monkeypatch):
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


def test_nan_in_unrouted_tokens_and_idle_experts_changes_nothing():
    cases.check_unrouted_nan_stays_out(grouped_experts)


def test_backward_keeps_only_the_inputs_and_the_up_projection():
    cases.check_saves_only_the_up_projection(grouped_experts)


def test_second_derivatives_match_the_reference():
    cases.check_second_derivatives(grouped_experts)


def test_fp64_is_refused_with_a_way_out():
    inputs, plan, _ = SPARSE.draw(torch.float64)
    with pytest.raises(ConfigError, match="kernel=looped"):
        grouped_experts(plan=plan, **inputs)
