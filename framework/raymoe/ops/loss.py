"""The output projection and cross-entropy together, a few rows at a time, so that all logits never exist at once."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from raymoe.config.hardware import LOGITS_PER_CHUNK
from raymoe.ops import backward_through
from raymoe.ops.linear import compute_type, matmul


def summed_cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """The loss of `hidden [T, D] @ weight [V, D].T` against `targets [T]`, summed in fp32 or better."""
    dtype = compute_type(hidden)
    with torch.autocast(hidden.device.type, enabled=False):
        return _ChunkedLoss.apply(hidden, weight, targets, dtype, torch.is_grad_enabled())


def plain_cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(hidden @ weight.T, targets, reduction="sum")


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradients while its logits are at hand. Backward only scales them."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, dtype: torch.dtype, train: bool) -> Tensor:
        wide = torch.promote_types(dtype, torch.float32)
        x, w = hidden.to(dtype), weight.to(dtype)
        total = hidden.new_zeros((), dtype=wide)
        if train:
            grad_x = torch.empty_like(x)
            grad_w = torch.zeros_like(weight, dtype=wide) if ctx.needs_input_grad[1] else None
            ctx.save_for_backward(hidden, weight, targets, grad_x, grad_w)
        rows = max(1, LOGITS_PER_CHUNK[hidden.device.type] // len(weight))
        for start in range(0, len(x), rows):
            chunk, target = x[start : start + rows], targets[start : start + rows, None]
            log_probs = matmul(chunk, w.T).log_softmax(-1, dtype=wide)
            total -= log_probs.gather(1, target).sum()
            if train:
                grad_logits = log_probs.exp_().scatter_add_(1, target, total.new_full(target.shape, -1)).to(dtype)
                grad_x[start : start + rows] = matmul(grad_logits, w)
                if grad_w is not None and dtype == wide:
                    grad_w.addmm_(grad_logits.T, chunk)
                elif grad_w is not None:
                    grad_w += grad_logits.T @ chunk
                del grad_logits
            del log_probs  # before the next chunk's are made
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, grad_x, grad_w = ctx.saved_tensors
        if torch.is_grad_enabled():
            grads = backward_through(lambda x, w: plain_cross_entropy(x, w, targets), (hidden, weight), grad)
            return *grads, None, None, None
        return grad_x.to(hidden.dtype) * grad, None if grad_w is None else grad_w * grad, None, None, None
