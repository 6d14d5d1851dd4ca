"""Makes one worker's part of the model: drawn or loaded block by block, sharded and compiled as the config says."""

import warnings
from typing import Any, cast

import torch
from torch import nn

from raymoe.config import Config
from raymoe.model.attention import Attention
from raymoe.model.block import Block
from raymoe.model.decoder import Decoder
from raymoe.model.feed_forward import DenseBranch
from raymoe.moe.experts import Experts
from raymoe.parallel.mesh import Layout
from raymoe.pretrained.load import Loader


def build_model(
    config: Config, layout: Layout, device: torch.device, dtype: torch.dtype, pretrained: bool = True
) -> Decoder:
    """Without `pretrained`, `model.init_from` is not read: a checkpoint is about to replace the weights."""
    model = Decoder(config.model, config.seed, layout, config.parallel)
    loader = Loader(model, config.model.init_from) if pretrained and config.model.init_from else None
    shard = config.parallel.shard and layout.workers > 1

    def finish(block: nn.Module) -> None:
        if loader:
            loader.load_block(cast(Block, block))
        if shard:
            _shard_block(block, layout, device)

    model.materialize(device, dtype, finish)
    if loader:
        loader.load_outer()
    if shard:
        _shard(model, layout.world_group, device, ignored_params=_whole_experts(model, layout))
    if config.train.compile:
        torch._dynamo.config.recompile_limit += 4  # the limit is for the process, which may train many models
        # Only parts whose shapes never change. The forward and not the module, so that FSDP's hooks stay outside.
        for module in model.modules():
            if isinstance(module, Attention | DenseBranch):
                module.forward = torch.compile(module.forward, fullgraph=True, dynamic=False)  # type: ignore[method-assign]
    return model


def _shard_block(block: nn.Module, layout: Layout, device: torch.device) -> None:
    """Each branch is its own unit, gathered once for its backward, whether or not that starts by running it again."""
    from torch.distributed.tensor import Shard

    for module in block.modules():
        if isinstance(module, Experts) and layout.replica_group is not None:
            # Along each expert's rows, since a worker may hold fewer experts than there are replicas.
            _shard(module, layout.replica_group, device, shard_placement_fn=lambda _: Shard(1))
    for branch in block.children():
        _shard(branch, layout.world_group, device, ignored_params=_whole_experts(branch, layout))


def _whole_experts(model: nn.Module, layout: Layout) -> set[nn.Parameter]:
    """Experts that have no replica to be sharded over."""
    experts = [module for module in model.modules() if isinstance(module, Experts) and layout.replica_group is None]
    return {parameter for module in experts for parameter in module.parameters()}


def _shard(module: Any, group: Any, device: torch.device, **options: Any) -> None:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")  # none is ever changed in place
    fully_shard(module, mesh=DeviceMesh.from_group(group, device.type), reshard_after_forward=True, **options)
    module.set_gradient_divide_factor(1.0)  # the loss is already divided by the global count
    module.set_force_sum_reduction_for_comms(True)
