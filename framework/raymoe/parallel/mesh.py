"""The one device mesh: which workers share a copy of the experts, and which hold the same ones."""

import functools
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from raymoe.config import ConfigError


class Layout:
    """Arranges the world as a `mesh` of `replicas` rows (data parallel) of `expert` neighbours (expert parallel).

    Every worker must build it, since it makes process groups. A world of one has no mesh, and a group of one is None.
    """

    def __init__(self, expert: int = 1, *, timeout: timedelta | None = None, device_type: str | None = None) -> None:
        self.rank, self.workers = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        if expert < 1 or self.workers % expert:
            raise ConfigError(f"{self.workers} workers do not divide into expert groups of {expert}.")
        self.expert, self.replicas = expert, self.workers // expert
        self.mesh: DeviceMesh | None = None
        self._timeout = timeout
        if self.workers > 1:
            ranks = torch.arange(self.workers, device="cpu").view(self.replicas, expert)
            # `init_device_mesh` would reuse the world group, where tokens would queue behind the gradients.
            groups = [dist.new_subgroups_by_enumeration(rows.tolist(), timeout)[0] for rows in (ranks.T, ranks)]
            device_type = device_type or ("cuda" if "nccl" in dist.get_backend() else "cpu")
            self.mesh = DeviceMesh.from_group(groups, device_type, ranks, mesh_dim_names=("replica", "expert"))

    @property
    def world_group(self) -> ProcessGroup | None:
        return dist.group.WORLD if self.mesh else None

    @property
    def expert_group(self) -> ProcessGroup | None:
        return self.mesh.get_group("expert") if self.mesh and self.expert > 1 else None

    @property
    def replica_group(self) -> ProcessGroup | None:
        return self.mesh.get_group("replica") if self.mesh and self.replicas > 1 else None

    def sum(self, tensor: Tensor) -> Tensor:
        """Sums `tensor` over all workers, in place."""
        if self.world_group is not None:
            dist.all_reduce(tensor, group=self.world_group)
        return tensor

    def sum_on_host(self, numbers: Sequence[float]) -> list[float]:
        """Over all workers, and never through a GPU, for which the host would wait."""
        tensor = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        if self.world_group is not None:
            dist.all_reduce(tensor, group=self._host_group)
        return tensor.tolist()

    @functools.cached_property
    def _host_group(self) -> ProcessGroup | None:
        return dist.new_group(backend="gloo", timeout=self._timeout) if "nccl" in dist.get_backend() else None


class ExpertShard(nn.Module):
    """A module whose parameters are one worker's rows of a stack that is spread over `group`."""

    group: ProcessGroup | None


def expert_parameters(model: nn.Module, layout: Layout) -> set[Tensor]:
    """The parameters that differ between the workers of an expert group."""
    shards = [module for module in model.modules() if isinstance(module, ExpertShard) and module.group is not None]
    for shard in shards:
        assert shard.group is not None
        first = layout.rank - layout.rank % layout.expert
        if (ranks := dist.get_process_group_ranks(shard.group)) != list(range(first, first + layout.expert)):
            raise ConfigError(
                f"A MoE is sharded over ranks {ranks}, but the layout has expert={layout.expert}."
                " Build it with group=layout.expert_group."
            )
        for parameter in shard.parameters():
            check_apart(parameter, shard.group)
    return {parameter for shard in shards for parameter in shard.parameters()}


def check_apart(experts: Tensor, group: ProcessGroup) -> None:
    """Refuses a mesh that joins workers with different experts, whose pieces FSDP would gather into one."""
    if hasattr(experts, "device_mesh"):
        ranks = experts.device_mesh.mesh.flatten().tolist()
        if len(set(ranks) & set(dist.get_process_group_ranks(group))) > 1:
            raise ConfigError(
                f"A MoE's experts are a DTensor on ranks {ranks}, which hold different experts. Shard them over"
                " layout.replica_group, or give them to fully_shard as ignored_params."
            )


def local_part(tensor: Tensor) -> Tensor:
    """The part of a tensor that this worker holds: all of it, unless it is a DTensor."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
