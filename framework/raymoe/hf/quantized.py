"""Block-FP8 and MXFP4 weights as fp32. `transformers` 5.27 misreads a matrix whose last block is partial."""

from typing import Any

import torch
from torch import Tensor

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the magnitudes of a 4-bit float. Its highest bit is the sign
MX_BLOCK = 32


def dequantize(values: Tensor, scales: Tensor, settings: dict[str, Any]) -> Tensor:
    """[..., rows, columns], with a scale for each block, or one for each matrix."""
    packed = values.dtype in (torch.int8, torch.uint8)
    values, scales = _four_bit(values) if packed else values.float(), _factors(scales)
    if scales.dim() < values.dim():
        scales = scales.reshape(*scales.shape, *[1] * (values.dim() - scales.dim()))
    block = (1, MX_BLOCK) if packed else settings.get("weight_block_size") or values.shape[-2:]
    for axis, size in zip((-2, -1), block, strict=True):
        length, blocks = values.shape[axis], scales.shape[axis]
        if blocks not in (1, length, -(-length // size)):
            raise ValueError(f"scales of shape {list(scales.shape)}, which are not for blocks of {list(block)}")
        if blocks not in (1, length):
            scales = scales.repeat_interleave(size, dim=axis).narrow(axis, 0, length)
    return values.mul_(scales)


def unpack_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """[E, outputs, groups, bytes] and [E, outputs, groups] to [E, inputs, outputs]."""
    if blocks.shape[:-1] != scales.shape:
        raise ValueError(f"scales of shape {list(scales.shape)} for blocks of shape {list(blocks.shape)}")
    return _four_bit(blocks).mul_(_factors(scales)[..., None]).flatten(-2).mT


def _four_bit(pairs: Tensor) -> Tensor:
    """The lower half of each byte comes first."""
    table = torch.tensor([*_E2M1, *(-each for each in _E2M1)])
    by_byte = torch.stack([table.repeat(16), table.repeat_interleave(16)], dim=1)
    return by_byte[pairs.view(torch.uint8).int()].flatten(-2)


def _factors(scales: Tensor) -> Tensor:
    """A byte is a biased exponent."""
    return (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
