"""How the Triton kernels cut their work. Never autotuned, since a tile's shape decides the order of sums."""

from dataclasses import dataclass

import torch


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


def tiles_for(w_out: torch.Tensor) -> Tiles:
    if w_out.dtype == torch.float32:
        return TILES["fp32"]
    # An operand with unaligned rows is not pipelined. The other then gets every stage, too many for the large tiles.
    regular = w_out.shape[1] % 16 == w_out.shape[2] % 16 == 0
    return TILES["sm_90" if regular and generation(w_out.device) == 9 else "portable"]


def generation(device: torch.device) -> int | None:
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else None
