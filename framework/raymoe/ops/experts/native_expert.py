"""The two functions of one_expert.py, by native/experts.c."""

from torch import Tensor

from raymoe.ops import library
from raymoe.ops.experts.one_expert import Expert, Gradients


def forward(expert: Expert, y: Tensor) -> None:
    library.call("expert_forward", len(expert.token), *expert.w_out.shape, *expert, _scratch(expert, 1), y)


def backward(expert: Expert, grad_y: Tensor, grads: Gradients) -> None:
    scratch = _scratch(expert, 1), _scratch(expert, 2)
    library.call("expert_backward", len(expert.token), *expert.w_out.shape, *expert, *scratch, grad_y, *grads)


def _scratch(expert: Expert, hiddens: int) -> Tensor:
    return expert.x.new_empty(len(expert.token), hiddens * expert.w_out.shape[1])
