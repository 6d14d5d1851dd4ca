"""Builds the model, and from outside makes it one worker's part: sharded, recomputed and compiled."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.compiler.config
from torch import nn

from raymoe.autodiff.recompute import recompute_grad
from raymoe.config import Config, ConfigError, ModelConfig
from raymoe.config.seeds import derive_seed
from raymoe.config.targets import Target
from raymoe.hf.adoption import check_axes
from raymoe.hf.published import describe
from raymoe.hf.source import Source
from raymoe.model.decoder import Block, Decoder
from raymoe.model.initialize import materialize
from raymoe.model.interface import blocks_of, branches_of, moe_layers
from raymoe.model.stages import cut, is_hollow, zero_absent_tables
from raymoe.moe.layer import AuxLoss, MoELayer
from raymoe.parallel.all_to_all import sending_once
from raymoe.parallel.mesh import Layout
from raymoe.train.lora import freeze
from raymoe.train.loss import chosen_precision
from raymoe.train.sharding import prefetch, shard_model, split_positions

if TYPE_CHECKING:  # it imports transformers
    from raymoe.hf.load import Loader

_APPLIED_FROM_OUTSIDE = ("custom", "vocab", "seq_len", "memory", "recompute", "keep_delivered")


def new_model(config: Config, source: Source | None = None) -> nn.Module:
    """Whole, and the same on every worker: on the meta device, or on the CPU if the user's constructor leaves it there.

    `source` stands in for `model.init_from`.
    """
    if config.model.custom:
        return _own_model(config)
    if config.model.is_decoder:
        return Decoder(config.model, config.seed)
    return _transformers_model(config, source or Source(config.model.init_from or ""))


def _transformers_model(config: Config, source: Source) -> nn.Module:
    from raymoe.hf.causal_lm import adapt
    from raymoe.hf.skeleton import skeleton, with_vocab

    if config.data.isolate_documents and config.data.packing and not describe(source).isolates:
        raise source.refusal("cannot keep packed documents apart. With data.isolate_documents, set data.packing=false.")
    whole = skeleton(with_vocab(source.config(), config.model.vocab))
    vars(whole)["reads_weights"] = describe(source).reads_weights
    options = {"precise": config.train.precision == "fp64", "our_attention": describe(source).takes_our_attention}
    return adapt(whole, config.model.moe, config.model.capacity, **options)


def _own_model(config: Config) -> nn.Module:
    target = Target("model.custom", config.model.custom or {})
    make = target.bind(**_asked_for(target, config))
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(derive_seed(config.seed, "model"))
        model = make()
    if not isinstance(model, nn.Module):
        raise ConfigError(f"{target} must give a torch.nn.Module, not {type(model).__name__}.")
    if len({each.is_meta for each in model.parameters() if each.numel()}) != 1:
        raise ConfigError(f"{target} must have parameters, and either all or none of them on the meta device.")
    return model


def _asked_for(target: Target, config: Config) -> dict[str, Any]:
    model = config.model
    offered = vars(model) | {"config": model, "capacity": model.capacity, "seed": config.seed}
    named = inspect.signature(target.load()).parameters
    return {name: offered[name] for name in named if name in offered and name not in target.arguments}


def check_model_keys(config: Config) -> None:
    """Refuses a `model.*` key that the user's own model would never see."""
    for target in Target.all_of("model.custom", config.model.custom):
        if config.train.compile and config.model.memory == "recompute":
            raise ConfigError(f"train.compile=true would have no effect on {target}, whose blocks rerun uncompiled.")
        target.bind(**_asked_for(target, config))
        seen, defaults = {*_asked_for(target, config), *_APPLIED_FROM_OUTSIDE}, ModelConfig().resolved().flat()
        if config.model.memory == "reversible" and not {"memory", "config"} & {*_asked_for(target, config)}:
            seen.remove("memory")  # only the model itself can reverse its blocks
        for key, value in config.model.resolved().flat().items():
            argument = "capacity" if key == "model.moe.capacity_factor" else key.split(".")[1]
            if value != defaults[key] and not seen & {argument, "config"}:
                raise ConfigError(f"{key}={value} would have no effect: {target} is given no `{argument}`.")


def build_model(
    config: Config,
    layout: Layout | None,
    device: torch.device,
    dtype: torch.dtype,
    pretrained: bool = True,
    source: Source | None = None,
) -> nn.Module:
    """With no `layout`, it is whole. Without `pretrained`, no weights are read: a checkpoint will follow."""
    check_axes(config, source)
    model, loader = new_model(config, source), None
    if pretrained and config.model.starts_pretrained:
        from raymoe.hf.load import Loader

        share = (layout.rank % layout.expert, layout.expert) if layout else (0, 1)
        loader = Loader(source or Source(config.model.init_from or ""), config.model, share)
    fill = functools.partial(give_values, model, config, device, dtype, loader, pretrained, layout=layout)
    for layer in moe_layers(model):
        layer.experts.overlap &= config.parallel.overlap
        layer.experts.spare, layer.experts.loan_price = config.parallel.spare_experts, config.parallel.loan_price
    if layout is None:
        fill(lambda block: None)
        return model
    split_positions(model, layout)
    in_bf16 = chosen_precision(config.train.precision, device) == "bf16"
    shard_model(model, layout, shard=config.parallel.shard, in_bf16=in_bf16, fill=fill)
    may_skip = config.model.layer_drop or config.model.depth.skip or config.model.custom
    if (
        config.parallel.shard
        and layout.stage_workers > 1
        and in_bf16
        and not (may_skip or config.model.memory == "reversible")
    ):
        prefetch(model)
    if config.train.compile:
        _compile(model, whole_graphs=isinstance(model, Decoder) and not config.data.isolate_documents)
    if config.model.memory == "recompute":
        _recompute(model, config.model.recompute, config.model.keep_delivered)
    return model


def give_values(
    model: nn.Module,
    config: Config,
    device: torch.device,
    dtype: torch.dtype,
    loader: "Loader | None",
    draw: bool,
    then: Callable[[nn.Module], None],
    layout: Layout | None = None,
) -> None:
    """A block at a time. Without a `loader` and without `draw`, a checkpoint must follow."""
    tune = freeze(model, config, dtype)  # while every name that a pattern may mean is there
    if layout and layout.pipeline > 1:
        cut(model, layout, config.parallel.stages(len(blocks_of(model)))[layout.stage])

    def after_block(block: nn.Module) -> None:
        tune(block)
        then(block)

    if not next(model.parameters()).is_meta:
        model.to(device, dtype)
        for block in dict.fromkeys(blocks_of(model)):
            after_block(block)
    elif config.model.implementation == "transformers":
        from raymoe.hf import initialize

        fill = functools.partial(loader.fill, model) if loader else None if draw else lambda *_: None
        initialize.materialize(model, config.seed, device, dtype, after_block, fill)
    elif loader:

        def load(block: nn.Module) -> None:
            loader.fill_decoder(cast(Decoder, model), cast(Block, block).layer)
            after_block(block)

        materialize(model, config.seed, device, dtype, load)
        loader.fill_decoder(cast(Decoder, model), None)
    else:
        materialize(model, config.seed, device, dtype, after_block)
    zero_absent_tables(model, device, dtype)


def _recompute(model: nn.Module, which: str, keep_delivered: bool) -> None:
    """Activation checkpointing. It wraps the forward and not the module, so names stay and FSDP's hooks are outside."""
    blocks = [branches_of(block) for block in dict.fromkeys(blocks_of(model)) if not is_hollow(block)]
    if not blocks:
        raise ConfigError("model.memory=recompute needs a model that has `blocks`.")
    if which != "both" and any(len(branches) != 2 for branches in blocks):
        raise ConfigError(
            f"model.recompute={which} needs blocks that name two `branches`: attention, and then the MLP."
        )
    chosen = {"both": slice(None), "attention": slice(1), "experts": slice(1, 2)}[which]
    for branch in (branch for branches in blocks for branch in branches[chosen]):
        branch.forward = functools.partial(_recomputed, branch.forward, keep_delivered)


def _recomputed(forward: Callable[..., Any], keep_delivered: bool, /, *args: Any, **kwargs: Any) -> Any:
    return recompute_grad(sending_once(forward) if keep_delivered else forward)(*args, **kwargs)


def _compile(model: nn.Module, whole_graphs: bool) -> None:
    """Only the parts of blocks whose shapes never change."""
    parts = [
        part
        for block in dict.fromkeys(blocks_of(model))
        for part in block.children()
        if any(True for _ in part.parameters())
        and not any(isinstance(each, MoELayer | AuxLoss) for each in part.modules())
    ]
    if not parts:
        raise ConfigError("train.compile=true compiles the parts of a model's `blocks` that hold no MoE. It has none.")
    torch.compiler.config.recompile_limit += 4  # the limit is for the process, which may train many models
    for part in parts:
        part.forward = torch.compile(part.forward, fullgraph=whole_graphs, dynamic=False)
