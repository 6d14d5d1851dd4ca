"""Ways to compute the experts that one worker holds. All give, for each token t,

    y[t] = sum over its routes r, to expert e, of gates[r] * (silu(a) * b) @ w_out[e].T,  [a, b] = x[t] @ w_in[e].T

from x [T, D], gates [R], a plan, w_in [E, 2H, D] and w_out [E, D, H], and all are deterministic.
With a `Clamp`, a and b are those of `sides`. Any more of `Stacks` are given by name.
"""

import os
from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch import Tensor

from raymoe.config import ConfigError
from raymoe.ops import library
from raymoe.ops.experts.grouped import MAX_CUDA_EXPERTS, grouped_experts
from raymoe.ops.experts.looped import looped_experts, native_experts

Kernel = Callable[..., Tensor]  # of x, gates, plan, w_in, w_out, and perhaps clamp and more stacks


def choose_kernel(name: str, device: torch.device, dtype: torch.dtype, experts: int = 1) -> Kernel:
    suits_native = device.type == "cpu" and dtype == torch.float32
    if name == "auto":
        if device.type == "cuda" and dtype == torch.bfloat16 and experts <= MAX_CUDA_EXPERTS:
            return grouped_experts
        return native_experts if suits_native and library.available() else looped_experts
    if name == "native":
        if isinstance(obstacle := library.build() if suits_native else "it is for fp32 on a CPU", str):
            raise ConfigError(f"model.moe.kernel=native cannot run: {obstacle}. Use model.moe.kernel=auto.")
        return native_experts
    if name == "triton":
        if find_spec("triton") is None or not (device.type == "cuda" or os.environ.get("TRITON_INTERPRET")):
            raise ConfigError("model.moe.kernel=triton needs a GPU, and Triton. Use model.moe.kernel=auto.")
        from raymoe.ops.experts.fused import triton_experts

        return triton_experts
    return grouped_experts if name == "grouped" else looped_experts
