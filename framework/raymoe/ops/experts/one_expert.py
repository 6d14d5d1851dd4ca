"""One expert's forward and backward in PyTorch operators, for any device and type.

Gates are applied before the down-projection, so their gradient needs no saved output.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Expert(NamedTuple):
    """One expert's part of a call, with M routes. All are contiguous."""

    token: Tensor  # [M]
    gate: Tensor  # [M]
    x: Tensor  # [T, D]
    w_in: Tensor  # [2H, D]
    w_out: Tensor  # [D, H]
    up: Tensor  # [M, 2H], which forward fills and backward reads


class Gradients(NamedTuple):
    """Where backward writes, or None for one that is not wanted. It adds to `x`, and fills the others."""

    gate: Tensor
    x: Tensor | None
    w_in: Tensor | None
    w_out: Tensor | None


def forward(expert: Expert, y: Tensor) -> None:
    token, gate, x, w_in, w_out, up = expert
    a, b = torch.mm(x.index_select(0, token), w_in.T, out=up).chunk(2, dim=1)
    hidden = F.silu(a).mul_(b).mul_(gate[:, None])
    y.index_add_(0, token, torch.mm(hidden, w_out.T).to(y.dtype))


def backward(expert: Expert, grad_y: Tensor, grads: Gradients) -> None:
    token, gate, x, w_in, w_out, up = expert
    a, b = up.chunk(2, dim=1)
    grad_rows = grad_y.index_select(0, token)
    grad_hidden = torch.mm(grad_rows, w_out)
    activated = F.silu(a)
    hidden = activated * b
    torch.sum(grad_hidden * hidden, dim=1, dtype=gate.dtype, out=grads.gate)
    if grads.w_out is not None:
        torch.mm(grad_rows.T, hidden.mul_(gate[:, None]), out=grads.w_out)
    grad_hidden.mul_(gate[:, None])
    grad_up = torch.empty_like(up)
    grad_a, grad_b = grad_up.chunk(2, dim=1)
    torch.mul(grad_hidden, activated, out=grad_b)
    torch.ops.aten.silu_backward.grad_input(grad_hidden.mul_(b), a, grad_input=grad_a)
    if grads.w_in is not None:
        torch.mm(grad_up.T, x.index_select(0, token), out=grads.w_in)
    if grads.x is not None:
        grads.x.index_add_(0, token, torch.mm(grad_up, w_in).to(grads.x.dtype))
