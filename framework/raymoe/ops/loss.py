"""The output projection and cross-entropy together, a few rows at a time, so that all logits never exist at once."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from raymoe.config.hardware import LOGITS_PER_CHUNK
from raymoe.ops import backward_through, gpu
from raymoe.ops.linear import as_operand, input_type, matmul, rounds

VOCAB_MULTIPLE = 64  # a GPU's fastest products need aligned rows of logits


def summed_cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """The loss of `hidden [T, D] @ weight [V, D].T` against `targets [T]`, summed in fp32 or better."""
    dtype, in_bf16 = input_type(hidden), rounds(hidden)
    with torch.autocast(hidden.device.type, enabled=False):
        return _ChunkedLoss.apply(hidden, weight, targets, dtype, in_bf16, torch.is_grad_enabled())


def plain_cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(hidden @ weight.T, targets, reduction="sum")


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradients while its logits are at hand. Backward only scales them."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, dtype: torch.dtype, in_bf16: bool, train: bool
    ) -> Tensor:
        wide, vocab = torch.promote_types(dtype, torch.float32), len(weight)
        x, w = hidden.to(dtype), as_operand(weight, dtype).to(dtype)
        if x.is_cuda and vocab % VOCAB_MULTIPLE:
            w = F.pad(w, (0, 0, 0, -vocab % VOCAB_MULTIPLE))
        total, grad_w = hidden.new_zeros((), dtype=wide), None
        if train:
            grad_x = torch.empty_like(x)
            grad_w = w.new_zeros(w.shape, dtype=wide) if ctx.needs_input_grad[1] else None
            ctx.save_for_backward(hidden, weight, targets, grad_x, grad_w)
        rows = max(1, LOGITS_PER_CHUNK[hidden.device.type] // len(w))
        for part in (slice(start, start + rows) for start in range(0, len(x), rows)):
            softmax = _fused_softmax if gpu.fuses(x) else _softmax
            loss, grad_logits = softmax(matmul(x[part], w.T, in_bf16=in_bf16), targets[part], vocab, train)
            total += loss
            if train:
                grad_x[part] = matmul(grad_logits, w, in_bf16=in_bf16)
            if grad_w is not None and dtype == wide:
                matmul(grad_logits.T, x[part], in_bf16=in_bf16, add_to=grad_w)
            elif grad_w is not None and x.is_cuda:
                torch.addmm(grad_w, grad_logits.T, x[part], out_dtype=wide, out=grad_w)
            elif grad_w is not None:
                grad_w += grad_logits.T @ x[part]
            del grad_logits  # before the next chunk's are made
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, grad_x, grad_w = ctx.saved_tensors
        if torch.is_grad_enabled():
            grads = backward_through(lambda x, w: plain_cross_entropy(x, w, targets), (hidden, weight), grad)
            return *grads, None, None, None, None
        grad_w = None if grad_w is None else grad_w[: len(weight)] * grad
        return grad_x.to(hidden.dtype) * grad, grad_w, None, None, None, None


def _softmax(logits: Tensor, targets: Tensor, vocab: int, train: bool) -> tuple[Tensor, Tensor]:
    """The summed loss, and in training the gradient of the logits. It may overwrite them."""
    dtype = logits.dtype
    logits[:, vocab:] = -torch.inf
    logits = logits.log_softmax(-1, dtype=torch.promote_types(dtype, torch.float32))
    loss = -logits.gather(1, targets[:, None]).sum()
    if train:
        logits = logits.exp_().scatter_add_(1, targets[:, None], loss.new_full((len(logits), 1), -1)).to(dtype)
    return loss, logits


def _fused_softmax(logits: Tensor, targets: Tensor, vocab: int, train: bool) -> tuple[Tensor, Tensor]:
    from raymoe.ops.triton_rows import cross_entropy_kernel

    losses, sizes = logits.new_empty(len(logits), dtype=torch.float32), (vocab, logits.shape[1], train, 4096)
    gpu.launch(cross_entropy_kernel, len(logits), logits, targets.contiguous(), losses, *sizes, num_warps=8)
    return losses.sum(), logits
