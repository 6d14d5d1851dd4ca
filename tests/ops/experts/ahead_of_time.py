"""Compiles exactly what `triton_experts` would launch on a given GPU, with no GPU. For a process of its own."""

import contextlib
import functools
import re
import subprocess
import tempfile
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from raymoe.config.hardware import LOGITS_PER_CHUNK
from raymoe.ops import gpu
from raymoe.ops.attention import Heads, prepare
from raymoe.ops.experts import fused
from raymoe.ops.experts.routes import RoutingPlan
from raymoe.ops.loss import summed_cross_entropy
from raymoe.ops.norm import rms_norm
from raymoe.ops.rotary import rotary_tables
from tests.ops.experts.cases import differentiate


@dataclass(frozen=True)
class Binary:
    name: str
    hash: str
    ptx: str
    shared_bytes: int
    registers: int  # of the whole program
    spilled_bytes: int


def _compiling(architecture):
    """What stands in for a launch, and the list that it fills."""
    driver = SimpleNamespace(
        get_current_device=lambda: architecture,  # Triton keeps a target and a cache for each device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(driver)
    compiled = []

    def launch(kernel, programs, *arguments, **options):
        compiled.append(kernel.warmup(*arguments, grid=(programs,), **options))

    return launch, compiled


def compile_rows(architecture):
    """The norms, the rotation and the loss of `model=7b`, with a vocabulary that does not align."""
    launch, compiled = _compiling(architecture)
    with (
        torch.device("meta"),
        mock.patch.object(gpu, "launch", launch),
        mock.patch.object(gpu, "fuses", lambda x: True),
        mock.patch.object(torch, "is_autocast_enabled", lambda device: False),
        mock.patch.dict(LOGITS_PER_CHUNK, meta=2**28),
        mock.patch.object(torch, "autocast", lambda *_, **__: contextlib.nullcontext()),
    ):
        x, weight = torch.empty(2, 4096, 2048, requires_grad=True), torch.empty(2048)
        qkv = rms_norm(x, weight, 1e-6, torch.bfloat16).repeat(1, 1, 3)
        q, k, _ = prepare(Heads(16, 16, 128, 1e-6), rotary_tables(4096, 128, 1e4, x), qkv, weight, weight[:128])
        head, targets = torch.empty(50_257, 2048, dtype=torch.bfloat16), torch.empty(2, dtype=torch.int64)
        summed_cross_entropy((q + k)[:, 0].flatten(1), head, targets).backward()
    return [_describe(kernel) for kernel in compiled]


def compile_launches(
    architecture, dtype, *, tokens=24_576, width=1536, experts=128, hidden=256, top_k=8, offset=0, clamp=None
):
    launch, compiled = _compiling(architecture)
    with (
        torch.device("meta"),
        mock.patch.object(fused, "launch", launch),
        mock.patch.object(fused, "generation", lambda device: architecture // 10),
    ):
        inputs = {
            "x": torch.empty(tokens, width, dtype=dtype),
            "gates": torch.empty(tokens * top_k),
            "w_in": torch.empty(experts, 2 * hidden, width, dtype=dtype),
            "w_out": torch.empty(experts, width, hidden, dtype=dtype),
        }
        inputs = {name: t.new_empty(offset + t.numel())[offset:].view_as(t) for name, t in inputs.items()}
        if clamp:  # as gpt-oss
            inputs |= {name: inputs[name].mT.contiguous().mT for name in ("w_in", "w_out")}
            inputs["bias_in"] = torch.empty(experts, 2 * hidden, dtype=dtype)
        token, counts = (torch.empty(size, dtype=torch.int64) for size in (tokens * top_k, experts))
        differentiate(
            functools.partial(fused.triton_experts, clamp=clamp), inputs, RoutingPlan(token, counts, top_k), inputs["x"]
        )
    return [_describe(kernel) for kernel in compiled]


def _describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    threads = 32 * kernel.metadata.num_warps
    return Binary(kernel.name, kernel.hash, kernel.asm["ptx"], kernel.metadata.shared, registers * threads, stack)
