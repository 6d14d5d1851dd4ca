"""The one device mesh: which workers form a stage, share a copy of the experts, or share their sequences."""

import functools
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from raymoe.config import ConfigError


class Layout:
    """Arranges the world as a `mesh` of `replicas` rows (data parallel) of `expert` neighbours (expert parallel).

    A `pipeline` has one such grid for each stage, along a first axis. Within a stage, each run of `context` neighbours
    reads the same sequences, wherever the experts are.

    `rank` and `workers` are the world's. `expert_group` holds one copy of the experts, and `replica_group` joins the
    workers that have the same experts.

    Every worker must build it, since it makes process groups. A world of one has no mesh, and a group of one is None.
    """

    def __init__(
        self,
        expert: int = 1,
        *,
        context: int = 1,
        pipeline: int = 1,
        timeout: timedelta | None = None,
        device_type: str | None = None,
    ) -> None:
        self.rank, self.workers = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        if pipeline < 1 or self.workers % pipeline:
            raise ConfigError(f"{self.workers} workers do not divide into {pipeline} stages.")
        self.stage_workers = self.workers // pipeline
        for kind, size in ("expert", expert), ("context", context):
            if size < 1 or self.stage_workers % size:
                raise ConfigError(f"{self.stage_workers} workers do not divide into {kind} groups of {size}.")
        self.expert, self.context, self.pipeline = expert, context, pipeline
        self.replicas = self.stage_workers // expert
        self.stage, within = divmod(self.rank, self.stage_workers)
        self.data_rank, self.data_workers = within // context, self.stage_workers // context
        self.mesh: DeviceMesh | None = None
        self._timeout = timeout
        ranks = torch.arange(self.workers, device="cpu").view(pipeline, self.replicas, expert)
        if self.workers > 1:
            # `init_device_mesh` would reuse the world group, where tokens would queue behind the gradients.
            axes = {"stage": 0} if pipeline > 1 else {}
            axes |= {"replica": 1, "expert": 2}
            groups = [self._own_of(ranks.movedim(axis, 2).flatten(0, 1)) for axis in axes.values()]
            device_type = device_type or ("cuda" if "nccl" in dist.get_backend() else "cpu")
            self.mesh = DeviceMesh.from_group(groups, device_type, ranks.squeeze(0), mesh_dim_names=tuple(axes))  # type: ignore[arg-type]
        self.context_group = self._own_of(ranks.view(-1, context)) if context > 1 else None
        self.stage_group = self.world_group
        self.ends_group: ProcessGroup | None = None  # a worker of the first stage, and its like in the last
        self.links: list[list[ProcessGroup]] = [[], []]  # to the stage before and after: for tokens, and for gradients
        if pipeline > 1:
            self._join_stages(ranks.flatten(1))

    def _join_stages(self, by_stage: Tensor) -> None:
        self.stage_group = self._own_of(by_stage) if self.stage_workers > 1 else None
        self.ends_group = self._own_of(by_stage[[0, -1]].T)
        for parity in range(min(2, self.pipeline - 1)):  # no worker may be in two groups of one call
            pairs = torch.cat([by_stage[at : at + 2].T for at in range(parity, self.pipeline - 1, 2)])
            self.links[self.stage % 2 == parity] += filter(None, [self._own_of(pairs), self._own_of(pairs)])
        # NCCL connects at the first transfer, and waits for the peer to do so: better now than amid a schedule.
        assert self.mesh is not None
        for side, groups in enumerate(self.links):
            for way, group in enumerate(groups):
                probe, peer = torch.zeros(1, device=self.mesh.device_type), 1 - group.rank()
                if side == way:
                    dist.recv(probe, group=group, group_src=peer)
                else:
                    dist.send(probe, group=group, group_dst=peer)

    def _own_of(self, groups: Tensor) -> ProcessGroup | None:
        return dist.new_subgroups_by_enumeration(groups.tolist(), self._timeout)[0]

    @property
    def world_group(self) -> ProcessGroup | None:
        return dist.group.WORLD if self.mesh else None

    @property
    def expert_group(self) -> ProcessGroup | None:
        return self.mesh.get_group("expert") if self.mesh and self.expert > 1 else None

    @property
    def replica_group(self) -> ProcessGroup | None:
        return self.mesh.get_group("replica") if self.mesh and self.replicas > 1 else None

    @property
    def pipeline_group(self) -> ProcessGroup | None:
        return self.mesh.get_group("stage") if self.mesh and self.pipeline > 1 else None

    @property
    def is_last_stage(self) -> bool:
        """The one that has the loss, and so counts the tokens."""
        return self.stage == self.pipeline - 1

    def sum(self, tensor: Tensor) -> Tensor:
        """Sums `tensor` over all workers, in place."""
        if self.world_group is not None:
            dist.all_reduce(tensor, group=self.world_group)
        return tensor

    def sum_in_stage(self, tensor: Tensor) -> Tensor:
        if self.stage_group is not None:
            dist.all_reduce(tensor, group=self.stage_group)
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


def part_like(whole: Tensor, like: Any) -> Tensor:
    """The part of `whole` that this worker would hold if it were cut as `like` is. Nothing is sent."""
    if not hasattr(like, "to_local"):
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None).to_local()


def sharded_like(part: Tensor, like: Any) -> Any:
    """The inverse of `local_part`, for a tensor that is cut as `like` is."""
    if not hasattr(like, "to_local"):
        return part
    return type(like).from_local(part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())
