"""Gradients of DTensors, whether FSDP made them or the user did. Only a model that has some imports this."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Partial, Replicate

from raymoe.config import ConfigError, TrainingError
from raymoe.parallel.mesh import Layout


def parts_and_copies(held: list[tuple[DTensor, int]], layout: Layout) -> list[tuple[Tensor, float]]:
    """This worker's part of each gradient, with no sum pending, and how many workers have each of its values.

    A gradient comes with the number of workers that would hold it if it were a plain tensor.
    """
    inside = [float(grad.device_mesh.get_coordinate() is not None) for grad, _ in held]
    shares = [1.0] * len(held)
    if any(grad.device_mesh.size() < holders for grad, holders in held):
        # The workers beyond a small mesh may have one like it, or hold nothing.
        counts = layout.sum(torch.tensor(inside, device=held[0][0].device)).tolist()
        shares = [count / layout.workers for count in counts]
    found = []
    for (grad, holders), share in zip(held, shares, strict=True):
        summed = tuple(Replicate() if each.is_partial() else each for each in grad.placements)
        pieces = math.prod(grad.device_mesh.size(axis) for axis, each in enumerate(summed) if not each.is_replicate())
        grad = grad if summed == grad.placements else grad.redistribute(placements=summed)
        found.append((grad.to_local(), holders * share / pieces))
    return found


class MeshSync:
    """Finishes what `GradientSync` promises for the DTensors among a model's parameters."""

    def __init__(self, model: nn.Module, experts: set[Tensor], layout: Layout) -> None:
        units = [module for module in model.modules() if isinstance(module, FSDPModule)]
        for unit in units:  # FSDP would average
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
        self._of_fsdp = {parameter for unit in units for parameter in unit.parameters()}
        self._parameters = [
            (name, parameter, _across_meshes(name, parameter, parameter in experts, layout))
            for name, parameter in model.named_parameters()
            if isinstance(parameter, DTensor) and parameter.requires_grad
        ]

    @torch.no_grad()
    def finish(self) -> None:
        for name, parameter, group in self._parameters:
            grad: Any = parameter.grad
            if parameter not in self._of_fsdp:
                grad = _pending_zeros(parameter) if grad is None else grad
                _check_replicas(name, grad)
            if grad is None:
                grad = torch.zeros_like(parameter)
            elif grad.placements != parameter.placements:
                grad = grad.redistribute(placements=parameter.placements)
            if group is not None:
                dist.all_reduce(grad.to_local(), group=group)
            parameter.grad = grad


def _across_meshes(name: str, parameter: DTensor, is_expert: bool, layout: Layout) -> ProcessGroup | None:
    """The workers that hold the same part of the parameter on other meshes, if there are any."""
    ranks, workers = sorted(parameter.device_mesh.mesh.flatten().tolist()), layout.world_group
    choices = [(workers, None), (layout.expert_group, layout.replica_group)]
    choices += [(layout.replica_group, layout.expert_group), (None, workers)]
    if is_expert:
        choices = [(layout.replica_group, None), (None, layout.replica_group)]
    for within, across in choices:
        if ranks == ([layout.rank] if within is None else dist.get_process_group_ranks(within)):
            return across
    allowed = "layout.replica_group" if is_expert else "all workers, layout.expert_group or layout.replica_group"
    raise ConfigError(f"{name} is a DTensor on ranks {ranks}, so its gradient cannot be summed. Put it on {allowed}.")


def _pending_zeros(parameter: DTensor) -> DTensor:
    """For a worker that did not use the parameter, while others may have."""
    placements = [Partial() if each.is_replicate() else each for each in parameter.placements]
    zeros = torch.zeros_like(parameter.to_local())
    return DTensor.from_local(
        zeros, parameter.device_mesh, placements, shape=parameter.shape, stride=parameter.stride()
    )


def _check_replicas(name: str, grad: DTensor) -> None:
    """`to_local()` calls each worker's own gradient a replica. Summing a true replica would count it many times."""
    for axis, placement in enumerate(grad.placements):
        if placement.is_replicate():
            ours, total = grad.to_local(), grad.to_local().clone(memory_format=torch.contiguous_format)
            dist.all_reduce(total, group=grad.device_mesh.get_group(axis))
            if (total / grad.device_mesh.size(axis) - ours).norm() > torch.finfo(ours.dtype).eps ** 0.5 * ours.norm():
                raise TrainingError(
                    f"The gradient of {name} says that it is replicated, but it differs between workers."
                    " Read the parameter with to_local(grad_placements=[Partial()])."
                )
