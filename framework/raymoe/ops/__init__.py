"""The fast kernels. Each stands beside its `plain_` twin in ordinary operators, and a test holds the two equal.

A twin runs where its kernel cannot, and gives second derivatives where the kernel's own backward has none.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def backward_through(plain: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor) -> list[Tensor | None]:
    """The gradients of `plain(*inputs)`, with a graph. A backward calls this when autograd is recording it."""
    aliases = [tensor.view_as(tensor) for tensor in inputs]  # or one input's gradient would include paths via another
    wanted = [alias for alias in aliases if alias.requires_grad]
    with torch.autocast(grad.device.type, enabled=False):
        grads = iter(torch.autograd.grad(plain(*aliases), wanted, grad, create_graph=True, materialize_grads=True))
    return [next(grads) if alias.requires_grad else None for alias in aliases]
