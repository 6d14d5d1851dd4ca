"""Which workers share a copy of the experts, and which hold the same ones."""

from datetime import timedelta

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from raymoe.config import ConfigError


class Layout:
    """Arranges the default process group as `replicas` rows of `expert` neighbouring ranks.

    Every worker must build it, since it makes process groups. A group of one worker is None, and without
    `torch.distributed` the layout is that of a single worker.
    """

    def __init__(self, expert: int = 1, *, timeout: timedelta | None = None) -> None:
        self.rank, self.workers = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        if expert < 1 or self.workers % expert:
            raise ConfigError(f"{self.workers} workers do not divide into expert groups of {expert}.")
        self.expert, self.replicas = expert, self.workers // expert
        ranks = list(range(self.workers))
        self.world_group: ProcessGroup | None = dist.group.WORLD if self.workers > 1 else None
        # Never the world group itself: tokens would queue behind the gradients that travel there.
        self.expert_group = _own_group([ranks[first : first + expert] for first in ranks[::expert]], timeout)
        self.replica_group = _own_group([ranks[first::expert] for first in range(expert)], timeout)

    def sum(self, tensor: Tensor) -> Tensor:
        """Sums `tensor` over all workers, in place."""
        if self.world_group is not None:
            dist.all_reduce(tensor, group=self.world_group)
        return tensor


def _own_group(partition: list[list[int]], timeout: timedelta | None) -> ProcessGroup | None:
    return dist.new_subgroups_by_enumeration(partition, timeout=timeout)[0] if len(partition[0]) > 1 else None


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
