"""Ways to compute the experts that one worker holds. All give, for each token t,

    y[t] = sum over its routes r, to expert e, of gates[r] * (silu(a) * b) @ w_out[e].T,  [a, b] = x[t] @ w_in[e].T

from x [T, D], gates [R], a plan, w_in [E, 2H, D] and w_out [E, D, H], and all are deterministic.
With a `Clamp`, a and b are those of `sides`. Any more of `Stacks` are given by name.
"""

import os
from collections.abc import Callable, Mapping
from importlib.util import find_spec

import torch
from torch import Tensor

from raymoe.config import ConfigError
from raymoe.ops import gpu, library
from raymoe.ops.experts.grouped import MAX_CUDA_EXPERTS, grouped_experts
from raymoe.ops.experts.looped import looped_experts, native_experts
from raymoe.ops.linear import WIDE_OR_NARROW, as_operand

COARSE = 512  # an expert this wide gains little from the C kernel's fused gather and activation

Kernel = Callable[..., Tensor]  # of x, gates, plan, w_in, w_out, and perhaps clamp and more stacks


def choose_kernel(
    name: str, device: torch.device, dtype: torch.dtype, stacks: Mapping[str, Tensor] | None = None
) -> Kernel:
    """By the machine and the shapes, and never by a timing, so that a run resumes with the same bits."""
    suits_native = device.type == "cpu" and dtype in WIDE_OR_NARROW
    if name == "auto":
        w_out = stacks["w_out"] if stacks else torch.empty(1, 1, 1, device="meta")
        if suits_native and library.available():
            is_coarse = w_out.shape[2] >= COARSE and dtype == w_out.dtype == torch.float32
            return looped_experts if is_coarse and library.blas_is_faster() else native_experts
        if dtype != torch.float64 and gpu.has_triton(device) and not {"a_in", "a_out"} & set(stacks or ()):
            name = "triton"
        elif device.type == "cuda" and dtype == torch.bfloat16 and len(w_out) <= MAX_CUDA_EXPERTS:
            name = "grouped"
    if name == "native":
        if isinstance(obstacle := library.build() if suits_native else "it is for fp32 and bf16 on a CPU", str):
            raise ConfigError(f"model.moe.kernel=native cannot run: {obstacle}. Use model.moe.kernel=auto.")
        library.available()  # which checks the bf16 instructions
        return native_experts
    if name == "triton":
        if find_spec("triton") is None or not (device.type == "cuda" or os.environ.get("TRITON_INTERPRET")):
            raise ConfigError("model.moe.kernel=triton needs a GPU, and Triton. Use model.moe.kernel=auto.")
        from raymoe.ops.experts.fused import triton_experts

        return triton_experts
    return grouped_experts if name == "grouped" else looped_experts


def as_operands(kernel: Kernel, stacks: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    """The C kernel rounds or widens the matrices as it reads them."""
    uncast = ("w_in", "w_out") if kernel is native_experts else ()

    def operand(name: str, stack: Tensor) -> Tensor:
        if name in uncast and stack.dtype in WIDE_OR_NARROW:
            return stack
        return as_operand(stack, dtype) if name.startswith("w_") else stack.to(dtype)

    return {name: operand(name, stack) for name, stack in stacks.items()}
