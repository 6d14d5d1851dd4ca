"""SwiGLU experts on our Triton kernels. Backward keeps only the input and the up-projection.

Gates are applied before the down-projection, so their gradient needs no saved output.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, knobs

from raymoe.config import ConfigError
from raymoe.ops.experts import routes
from raymoe.ops.experts import triton_kernels as kernels
from raymoe.ops.experts.clamp import Clamp
from raymoe.ops.experts.plain import differentiable_backward
from raymoe.ops.experts.routes import RoutingPlan
from raymoe.ops.experts.stacks import Stacks
from raymoe.ops.gpu import generation, launch


@dataclass(frozen=True)
class Tile:
    """A program makes [rows, columns] of a product, and takes `depth` of the inner dimension at a time."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    registers: int | None = None  # a limit for each thread, so that two programs fit on one multiprocessor
    sweep: int = 1  # `project` only: a program makes up to this many tiles, side by side


@dataclass(frozen=True)
class Tiles:
    up: Tile  # its columns are shared between the two sides of the SwiGLU
    project: Tile
    up_gradient: Tile
    weight_gradient: Tile  # its loads wait on an index, so it takes twice the stages to run equally far ahead
    combine: Tile = Tile(8, 256, 8, warps=8, stages=1)  # a warp for each token; the inner dimension is its routes


# Never autotuned, since a tile's shape decides the order of sums. They are chosen by the compiler's shared memory and
# registers, which tests/ops/experts/test_triton.py checks. `python -m benchmarks.gpu --only experts` times each kernel.
TILES = {
    "sm_90": Tiles(
        up=Tile(128, 256, 64, warps=8, stages=4),
        project=Tile(128, 256, 64, warps=8, stages=3, sweep=6),
        up_gradient=Tile(128, 128, 64, warps=8, stages=3, registers=128),  # one multiplies while the other stores
        weight_gradient=Tile(128, 256, 64, warps=8, stages=7),
    ),
    # Within the 99 KiB of shared memory that every GPU since sm_80 has.
    "portable": Tiles(
        up=Tile(128, 128, 64, warps=8, stages=3),
        project=Tile(128, 128, 64, warps=8, stages=3),
        up_gradient=Tile(128, 128, 64, warps=8, stages=3),
        weight_gradient=Tile(128, 128, 64, warps=8, stages=5),
    ),
    # True fp32 has no tensor cores, and keeps its operands in registers.
    "fp32": Tiles(
        up=Tile(64, 64, 16, warps=4, stages=2),
        project=Tile(64, 64, 16, warps=4, stages=2),
        up_gradient=Tile(64, 64, 16, warps=4, stages=2),
        weight_gradient=Tile(64, 64, 16, warps=4, stages=3),
    ),
}


def tiles_for(w_out: Tensor) -> Tiles:
    if w_out.dtype == torch.float32:
        return TILES["fp32"]
    # An operand with unaligned rows is not pipelined. The other then gets every stage, too many for the large tiles.
    regular = w_out.shape[1] % 16 == w_out.shape[2] % 16 == 0
    return TILES["sm_90" if regular and generation(w_out.device) == 9 else "portable"]


def triton_experts(
    x: Tensor, gates: Tensor, plan: RoutingPlan, w_in: Tensor, w_out: Tensor, clamp: Clamp | None = None, **more: Tensor
) -> Tensor:
    if more.keys() - {"bias_in"}:
        raise ConfigError("model.moe.kernel=triton has no LoRA. Use model.moe.kernel=auto.")
    routes.refuse_fp64(x, "triton")
    if x.is_cpu and not knobs.runtime.interpret:
        raise ConfigError("model.moe.kernel=triton needs a GPU. On a CPU, use model.moe.kernel=looped.")
    if x.dtype == torch.bfloat16 and knobs.runtime.interpret:
        raise ConfigError("Triton's interpreter gives wrong results in bf16. Use fp32, or unset TRITON_INTERPRET.")
    if w_in.shape[1:].numel() >= 2**31:  # offsets are 64-bit across experts, routes and tokens, but not within a matrix
        raise ConfigError(
            f"model.moe.kernel=triton needs fewer than 2^31 weights in an expert's matrix, not {list(w_in.shape[1:])}."
            " Use model.moe.kernel=grouped."
        )
    if not len(gates):
        return routes.without_routes(x, gates, w_in, w_out, *more.values())
    w_in, w_out = (routes.aligned_matrices(stack.to(x.dtype)) for stack in (w_in, w_out))
    bias = routes.aligned(more["bias_in"]) if more else None
    return _FusedExperts.apply(plan, clamp, routes.aligned(x), gates.contiguous(), w_in, w_out, bias)


class _FusedExperts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: RoutingPlan, clamp: Clamp | None, x: Tensor, gates: Tensor, *given: Tensor) -> Tensor:
        stacks = Stacks(*given)
        token, bounds, tiles = plan.token.contiguous(), routes.expert_bounds(plan), tiles_for(stacks.w_out)
        up, hidden = _up(tiles.up, x, stacks, gates, token, bounds, clamp)
        outputs = _project(tiles.project, hidden, stacks.w_out.mT, bounds)
        del hidden
        order, token_bounds = routes.routes_by_token(plan, len(x))  # last: the host queues it while the GPU is busy
        ctx.fan_out, ctx.clamp = plan.fan_out, clamp
        ctx.save_for_backward(x, gates, up, token, bounds, order, token_bounds, *given)
        return _combine(tiles.combine, outputs, order, token_bounds, plan.fan_out)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, gates, up, token, bounds, order, token_bounds, w_in, w_out, bias = ctx.saved_tensors
        if torch.is_grad_enabled():
            stacks, counts = Stacks(w_in, w_out, bias), bounds.diff().tolist()
            return None, None, *differentiable_backward(x, gates, stacks, token, counts, ctx.clamp, d_y)[:5]
        needs_x, needs_gates, needs_w_in, needs_w_out, needs_bias = ctx.needs_input_grad[2:]
        d_y, tiles = routes.aligned(d_y), tiles_for(w_out)
        d_up, d_gates, hidden = _up_gradient(tiles.up_gradient, d_y, w_out, up, gates, token, bounds, ctx.clamp)
        d_x = d_w_in = d_w_out = None
        if needs_x:  # first, so that its [R, D] temporary is gone before the weights' gradients exist
            d_x = _combine(tiles.combine, _project(tiles.project, d_up, w_in, bounds), order, token_bounds, ctx.fan_out)
        if needs_w_in:
            d_w_in = _weight_gradient(tiles.weight_gradient, d_up, x, token, bounds, gather_outputs=False)
        if needs_w_out:
            d_w_out = _weight_gradient(tiles.weight_gradient, d_y, hidden, token, bounds, gather_outputs=True)
        d_bias = None
        if needs_bias:  # the gradient of a weight whose input is always 1
            d_bias = _weight_gradient(tiles.weight_gradient, d_up, x.new_ones(len(x), 16), token, bounds, False)[..., 0]
        return None, None, d_x, d_gates.sum(1) if needs_gates else None, d_w_in, d_w_out, d_bias


def _up(
    tile: Tile, x: Tensor, stacks: Stacks, gates: Tensor, token: Tensor, bounds: Tensor, clamp: Clamp | None
) -> tuple[Tensor, Tensor]:
    R, (E, D, H) = len(token), stacks.w_out.shape
    up, hidden = x.new_empty(R, 2 * H), x.new_empty(R, H)
    programs = (R // tile.rows + E) * cdiv(2 * H, tile.columns)
    tensors = (x, stacks.w_in, stacks.bias_in, gates, token, bounds, up, hidden)
    sizes = (E, D, H, *stacks.w_in.stride()[1:])
    launch(kernels.up_kernel, programs, *tensors, *sizes, *_constants(clamp), **_options(tile))
    return up, hidden


def _project(tile: Tile, rows: Tensor, weight: Tensor, bounds: Tensor) -> Tensor:
    R, (E, K, N) = len(rows), weight.shape
    out, across = rows.new_empty(R, N), cdiv(N, tile.columns)
    sweep = math.gcd(across, tile.sweep)
    programs = (R // tile.rows + E) * across // sweep
    sizes = (E, K, N, *weight.stride()[1:], sweep)
    launch(kernels.project_kernel, programs, rows, weight, bounds, out, *sizes, **_options(tile))
    return out


def _combine(tile: Tile, rows: Tensor, order: Tensor, token_bounds: Tensor, fan_out: int) -> Tensor:
    T, D = len(token_bounds) - 1, rows.shape[1]
    out, programs = rows.new_empty(T, D), cdiv(T, tile.rows) * cdiv(D, tile.columns)
    launch(kernels.combine_kernel, programs, rows, order, token_bounds, out, T, D, fan_out, **_options(tile))
    return out


def _up_gradient(
    tile: Tile,
    d_y: Tensor,
    w_out: Tensor,
    up: Tensor,
    gates: Tensor,
    token: Tensor,
    bounds: Tensor,
    clamp: Clamp | None,
) -> tuple[Tensor, Tensor, Tensor]:
    R, (E, D, H) = len(token), w_out.shape
    across = cdiv(H, tile.columns)
    d_up, d_gates, hidden = up.new_empty(R, 2 * H), gates.new_empty(R, across), up.new_empty(R, H)
    tensors = (d_y, w_out, up, gates, token, bounds, d_up, d_gates, hidden)
    launch(
        kernels.up_gradient_kernel,
        (R // tile.rows + E) * across,
        *tensors,
        *(E, D, H, *w_out.stride()[1:]),
        *_constants(clamp),
        **_options(tile),
    )
    return d_up, d_gates, hidden


def _weight_gradient(
    tile: Tile, d_outputs: Tensor, inputs: Tensor, token: Tensor, bounds: Tensor, gather_outputs: bool
) -> Tensor:
    E, M, N = len(bounds) - 1, d_outputs.shape[1], inputs.shape[1]
    out, programs = inputs.new_empty(E, M, N), E * cdiv(M, tile.rows) * cdiv(N, tile.columns)
    tensors = (d_outputs, inputs, token, bounds, out)
    launch(kernels.weight_gradient_kernel, programs, *tensors, M, N, gather_outputs, **_options(tile))
    return out


def _constants(clamp: Clamp | None) -> tuple[float, ...]:
    *numbers, interleaved = clamp or Clamp(limit=0)
    return *map(float, numbers), interleaved


def _options(tile: Tile) -> dict[str, int | None]:
    shape = {"ROWS": tile.rows, "COLUMNS": tile.columns, "DEPTH": tile.depth}
    return shape | {"num_warps": tile.warps, "num_stages": tile.stages, "maxnreg": tile.registers}


def sum_by_token(rows: Tensor, token: Tensor, tokens: int, fan_out: int) -> Tensor:
    """[N, D] to [tokens, D], in a fixed order. Rows of a token beyond the last are left out."""
    return _combine(TILES["portable"].combine, routes.aligned(rows), *routes.by_token(token, tokens), fan_out)
