"""The fast kernels. Each stands beside its `plain_` twin in ordinary operators, and a test holds the two equal.

A twin runs where its kernel cannot, and gives second derivatives where the kernel's own backward has none.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def backward_through(plain: Callable[..., Tensor], inputs: Sequence[Any], grad: Tensor) -> list[Tensor | None]:
    """The gradients of `plain(*inputs)`, with a graph. A backward calls this when autograd is recording it."""
    # Aliases, or one input's gradient would include paths via another.
    aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
    needs = [alias is not None and alias.requires_grad for alias in aliases]
    wanted: list[Any] = list(itertools.compress(aliases, needs))
    with torch.autocast(grad.device.type, enabled=False):
        grads = iter(torch.autograd.grad(plain(*aliases), wanted, grad, create_graph=True, materialize_grads=True))
    return [next(grads) if needed else None for needed in needs]
