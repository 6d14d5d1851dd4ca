"""In state dicts, a worker's experts are a DTensor: its rows of the stack of all experts.

`torch.distributed.checkpoint` takes plain tensors under one key for copies, and would keep one worker's. The live
parameters and moments stay as they are, so a step pays nothing.
"""

import functools
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from raymoe.config import ConfigError
from raymoe.parallel.mesh import ExpertShard, check_apart, local_part

AXIS = "raymoe_experts"  # the first of the mesh. FSDP's follow it

_SHARDS: weakref.WeakSet[ExpertShard] = weakref.WeakSet()
_OPTIMIZERS: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def spread_state(shard: ExpertShard) -> None:
    """Applies to the state dict of `shard`, and to that of any optimizer of its parameters."""
    shard.register_state_dict_post_hook(_save_weights)
    shard.register_load_state_dict_pre_hook(_load_weights)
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
