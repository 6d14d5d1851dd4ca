"""These tests need a GPU. With RAYMOE_REHEARSE=1 they run on the CPU, which shows only that the tests themselves work.

A rehearsal needs a process of its own, because it puts Triton into its interpreter.
"""

import os

import pytest
import torch

from tests.ops.experts.interpreter import start_interpreter

REHEARSAL = os.environ.get("RAYMOE_REHEARSE") == "1"
if REHEARSAL:
    start_interpreter()


@pytest.fixture
def device():
    if not REHEARSAL and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device("cpu" if REHEARSAL else "cuda")


@pytest.fixture
def half(device):
    """The interpreter has no working bf16."""
    return torch.bfloat16 if device.type == "cuda" else torch.float16


@pytest.fixture(params=["grouped", "triton"])
def kernel(request, device):
    if request.param == "triton":
        pytest.importorskip("triton")
    return request.param
