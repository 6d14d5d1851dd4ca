"""What concerns DTensors, which are slow to import: their gradients, and sharded experts in state dicts.

`torch.distributed.checkpoint` takes plain tensors under one key for copies, and would keep one worker's. So in a state
dict, a worker's experts are its rows of a DTensor of all experts. The live tensors stay plain, and a step pays nothing.
"""

import functools
import math
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from raymoe.config import ConfigError, TrainingError
from raymoe.parallel.mesh import ExpertShard, Layout, check_apart, local_part


def parts_and_copies(held: list[tuple[DTensor, int]], layout: Layout) -> list[tuple[Tensor, float]]:
    """This worker's part of each gradient, with no sum pending, and how many workers have each of its values.

    A gradient comes with the number of workers that would hold it if it were a plain tensor.
    """
    inside = [float(grad.device_mesh.get_coordinate() is not None) for grad, _ in held]
    shares = [1.0] * len(held)
    if layout.pipeline == 1 and any(grad.device_mesh.size() < holders for grad, holders in held):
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
    ranks, workers = sorted(parameter.device_mesh.mesh.flatten().tolist()), layout.stage_group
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


AXIS = "raymoe_experts"  # the first of the mesh. FSDP's follow it

_SHARDS: weakref.WeakSet[ExpertShard] = weakref.WeakSet()
_OPTIMIZERS: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def spread_state(shard: ExpertShard) -> None:
    """Applies to the state dict of `shard`, and to that of any optimizer of its parameters."""
    shard.register_state_dict_post_hook(_save_weights)
    shard.register_load_state_dict_pre_hook(_load_weights)
    spread_moments(shard)


def spread_moments(shard: ExpertShard) -> None:
    """The optimizers' half alone, for a copy of a module, which has the hooks of its original."""
    _SHARDS.add(shard)
    _watch_optimizers()


def _spread(tensor: Tensor, group: ProcessGroup) -> DTensor:
    """A view. It makes no process group and enters no collective."""
    check_apart(tensor, group)
    ranks, groups, placements = torch.tensor(dist.get_process_group_ranks(group), device="cpu"), [group], []
    if isinstance(tensor, DTensor):  # the group's other workers have meshes like this one, as far off as they are
        inner, placements = tensor.device_mesh, list(tensor.placements)
        ranks = torch.stack([inner.mesh + (rank - dist.get_rank()) for rank in ranks])
        groups += inner.get_all_groups()
    names = (AXIS, *(f"replicas_{axis}" for axis in range(len(placements))))
    mesh = DeviceMesh.from_group(groups, tensor.device.type, ranks, mesh_dim_names=names)
    return _as_part(tensor, mesh, [Shard(0), *placements], len(tensor) * group.size())


def _as_part(tensor: Tensor, mesh: DeviceMesh, placements: Any, rows: int) -> DTensor:
    whole = torch.empty(rows, *tensor.shape[1:], device="meta")
    return DTensor.from_local(local_part(tensor), mesh, placements, shape=whole.shape, stride=whole.stride())


def _own_rows(name: str, value: Any, parameter: Tensor, group: ProcessGroup) -> Any:
    """This worker's part of a spread or a whole stack. Anything else, such as that part itself, stays as it is."""
    held = len(parameter)
    if isinstance(value, DTensor) and AXIS in (value.device_mesh.mesh_dim_names or ()):
        found, wanted = _place(value), _place(_spread(parameter.detach(), group))
        if found != wanted:
            raise ConfigError(
                f"{name} holds part {found}, but this worker has part {wanted}. Load each worker's own file on the"
                " layout that saved it, or save with torch.distributed.checkpoint, which loads on any."
            )
        if isinstance(parameter, DTensor):
            return _as_part(value, parameter.device_mesh, value.placements[1:], len(value) // group.size())
        return value.to_local()
    if isinstance(value, Tensor) and value.dim() == parameter.dim() and len(value) == held * group.size():
        whole = value.full_tensor() if isinstance(value, DTensor) else value
        rows = whole[group.rank() * held :][:held].clone()
        if isinstance(parameter, DTensor):
            return distribute_tensor(rows, parameter.device_mesh, parameter.placements, src_data_rank=None)
        return rows
    return value


def _place(tensor: DTensor) -> str:
    mesh = tensor.device_mesh
    return f"{list(mesh.get_coordinate() or ())} of {list(mesh.shape)}"


def _save_weights(shard: Any, state: dict[str, Any], prefix: str, _metadata: object) -> None:
    for name, _ in shard.named_parameters():
        state[prefix + name] = _spread(state[prefix + name], shard.group)


def _load_weights(shard: Any, state: dict[str, Any], prefix: str, *_: object) -> None:
    shard.state_dict()  # makes FSDP put its shards back, if it still holds the parameters gathered
    for name, parameter in shard.named_parameters(prefix.removesuffix(".")):
        if name in state:
            state[name] = _own_rows(name, state[name], parameter, shard.group)


@functools.cache
def _watch_optimizers() -> None:
    """A module cannot know its optimizer, and torch's only hook on all optimizers is at their step."""
    register_optimizer_step_pre_hook(_adopt)


def _adopt(optimizer: Optimizer, *_: object) -> None:
    if optimizer not in _OPTIMIZERS:
        _load_moments(optimizer)  # it may have been loaded before its first step
        _OPTIMIZERS.add(optimizer)
        optimizer.register_state_dict_post_hook(_save_moments)
        optimizer.register_load_state_dict_post_hook(_load_moments)


def _save_moments(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    groups, state = _groups(), saved["state"]
    for live, numbered in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        for parameter, number in zip(live["params"], numbered["params"], strict=True):
            if parameter in groups and number in state:
                state[number] = {  # a new dict, since the one there is the optimizer's own
                    name: _spread(value, groups[parameter]) if isinstance(value, Tensor) and value.dim() else value
                    for name, value in state[number].items()
                }


def _load_moments(optimizer: Optimizer) -> None:
    for parameter, group in _groups().items():
        moments = optimizer.state.get(parameter, {})
        for name, value in moments.items():
            moments[name] = _own_rows(f"The optimizer's {name}", value, parameter, group)


def _groups() -> dict[Tensor, ProcessGroup]:
    return {parameter: shard.group for shard in _SHARDS if shard.group for parameter in shard.parameters()}
