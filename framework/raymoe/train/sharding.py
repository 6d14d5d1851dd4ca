"""Spreads a model's experts over the mesh, and cuts its weights by FSDP2."""

import itertools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from raymoe.config import ConfigError
from raymoe.config.lora import is_factor
from raymoe.model.interface import adaptable_matrices, blocks_of, branches_of, moe_layers
from raymoe.moe.experts import RoutedExperts
from raymoe.parallel.context import ContextSplit
from raymoe.parallel.mesh import Layout

MOST_COPIED = 0.1  # of a branch's weights that may stay whole, so that the rest can travel in bf16


def shard_model(
    model: nn.Module,
    layout: Layout,
    *,
    shard: bool = False,
    in_bf16: bool = False,
    fill: Callable[[Callable[[nn.Module], None]], None] | None = None,
) -> None:
    """Spreads each layer's experts over the mesh's expert axis, and with `shard`, applies FSDP2.

    `in_bf16` gathers the blocks' projections so. `fill` gives a model on the meta device its values, and calls its
    argument with each block, so that only one is ever whole.
    """
    shard = shard and layout.stage_workers > 1
    for layer in moe_layers(model):
        layer.experts.shard(layout.expert_group)
        if shard or layout.context > 1:
            layer.experts.collective_group = layout.stage_group
    if shard:
        _check_untied(model)
    names = [name for name, each in adaptable_matrices(model).items() if each.may_narrow] if shard and in_bf16 else []
    whole: set[Tensor] = set()

    def after_block(block: nn.Module) -> None:
        for branch in branches_of(block) if shard else ():  # each is gathered once for its backward, rerun or not
            _fully_shard(branch, layout, whole, {*map(model.get_parameter, names)}, reshard_after_forward=True)

    if fill:
        fill(after_block)
    for block in () if fill else dict.fromkeys(blocks_of(model)):
        after_block(block)
    if shard:  # the loss reads the head after the model has returned
        _fully_shard(model, layout, whole, set(), reshard_after_forward=False)


def split_positions(model: nn.Module, layout: Layout) -> None:
    """Gives the split to each module that has a place for it."""
    context = layout.context_group and ContextSplit(layout.context_group)
    for module in model.modules() if context else ():
        if getattr(module, "context", ...) is None:
            vars(module)["context"] = context


def prefetch(model: nn.Module) -> None:
    """Gathers each branch, with its experts, while the one before it computes. They must all run, and in order."""
    from torch.distributed.fsdp import FSDPModule

    branches = [branch for block in blocks_of(model) for branch in branches_of(block)]
    units: list[Any] = [[each for each in branch.modules() if isinstance(each, FSDPModule)] for branch in branches]
    for first, second in itertools.pairwise(units):
        first[0].set_modules_to_forward_prefetch(second)
        second[0].set_modules_to_backward_prefetch(first)


def _fully_shard(unit: nn.Module, layout: Layout, whole: set[Tensor], narrow: set[Tensor], **options: Any) -> None:
    """Adds to `whole` the parameters that it does not cut. Those in `narrow` may be gathered in bf16."""
    from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
    from torch.distributed.tensor import Shard

    assert layout.mesh is not None and layout.stage_group is not None
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")  # none is ever changed in place
    stacks = [each for each in unit.modules() if isinstance(each, RoutedExperts) and not isinstance(each, FSDPModule)]
    plain = {name: each for name, each in unit.named_parameters() if not hasattr(each, "to_local")}
    # Routers and norms must stay in fp32, and FSDP has one type for a unit.
    others = {each for each in plain.values() if each not in narrow}
    if sum(map(Tensor.numel, others)) < MOST_COPIED * sum(map(Tensor.numel, plain.values())):
        options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
        whole |= others
    whole |= {each for experts in stacks if layout.replicas == 1 for each in experts.parameters()}
    for name, each in plain.items():
        # FSDP takes no scalars, and a frozen vector may be a routing bias, which each worker moves.
        is_apart = sum(size > 1 for size in each.shape) <= 1 and not (each.dim() and each.requires_grad)
        if is_apart or (is_factor(name) and each.dim() == 3):  # the experts' factors are small, and need not divide
            whole.add(each)
    cuts = [each.shape[1] for experts in stacks for each in experts.parameters() if each not in whole]
    if uneven := [rows for rows in cuts if rows % layout.replicas]:
        raise ConfigError(f"An expert's {uneven[0]} rows cannot be sharded evenly over {layout.replicas} replicas.")
    options["ignored_params"] = whole
    for experts in stacks if layout.replicas > 1 else ():
        # Along each expert's rows, since a worker may hold fewer experts than there are replicas.
        cut: dict[str, Any] = options | {"reshard_after_forward": True, "shard_placement_fn": lambda _: Shard(1)}
        fully_shard(experts, mesh=layout.mesh["replica"], **cut)
    fully_shard(unit, mesh=DeviceMesh.from_group(layout.stage_group, layout.mesh.device_type), **options)


def _check_untied(model: nn.Module) -> None:
    """FSDP would make two weights of one that is in two of its units."""
    units = {branch: None for block in blocks_of(model) for branch in branches_of(block)}
    inside = {module for unit in units for module in unit.modules()}
    outer = {each for module in model.modules() if module not in inside for each in module.parameters(recurse=False)}
    held = [*outer, *(each for unit in units for each in unit.parameters())]
    if len(set(held)) < len(held):
        raise ConfigError("parallel.shard=true cannot cut a weight that a block shares with another part of the model.")
