"""Clipping by the norm of the whole model's gradient, wherever its parts live."""

import math
from typing import Any

import torch
from torch import nn

from raymoe.parallel.mesh import Layout, expert_parameters, local_part


@torch.no_grad()
def clip_grad_norm(model: nn.Module, max_norm: float | None, layout: Layout) -> float:
    """Scales synced gradients down to `max_norm`, and returns their norm before that, equal on every worker.

    A norm that is not finite leaves the gradients alone: skip the update. `max_norm=None` only measures.
    """
    experts = expert_parameters(model, layout)
    held: list[tuple[Any, int]] = [
        (parameter.grad, layout.replicas if parameter in experts else layout.workers)
        for parameter in model.parameters()
        if parameter.grad is not None
    ]
    parts: list[tuple[torch.Tensor, float]] = [each for each in held if not hasattr(each[0], "to_local")]
    if spread := [each for each in held if hasattr(each[0], "to_local")]:
        from raymoe.parallel.dtensors import parts_and_copies

        parts += parts_and_copies(spread, layout)
    squares = torch.zeros((), dtype=torch.float64, device=next(model.parameters()).device)
    if parts:
        norms = torch.stack([_norm(part) for part, _ in parts]).double()
        squares += (norms.square() / norms.new_tensor([copies for _, copies in parts])).sum()
    norm = math.sqrt(layout.sum(squares).item())
    if max_norm is not None and max_norm < norm < math.inf:
        for grad, _ in held:
            local_part(grad).mul_(max_norm / norm)
    return norm


def _norm(grad: torch.Tensor) -> torch.Tensor:
    # Row by row first: one long fp32 sum on a CPU loses percents over 10^8 elements.
    rows = torch.linalg.vector_norm(
        torch.atleast_1d(grad), dim=-1, dtype=torch.promote_types(grad.dtype, torch.float32)
    )
    return torch.linalg.vector_norm(rows, dtype=torch.float64)
