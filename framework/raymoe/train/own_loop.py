"""What a training loop of your own calls, on a `transformers` model or on one that is built from `raymoe.MoE`."""

import contextlib
import os
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from raymoe.config import ConfigError, MoEConfig, RaymoeError
from raymoe.model.interface import moe_layers
from raymoe.moe.layer import Collected, MoELayer, check_capacity, collecting, rebalance_layers
from raymoe.parallel.mesh import Layout
from raymoe.run.checkpoint import model_tensors
from raymoe.train.sharding import shard_model

BIAS_RATE = 1e-3  # DeepSeek-V3's


class _Calls:
    """Of one model. They are kept beside it, so that copying the model copies no graph."""

    def __init__(self) -> None:
        self.running = contextlib.ExitStack()
        self.newest: Collected | None = None
        self.recorded = False  # whether autograd was on at the newest
        self.loads: dict[MoELayer, Tensor] = {}  # of the calls in training since the last `rebalance`


_CALLS: weakref.WeakKeyDictionary[nn.Module, _Calls] = weakref.WeakKeyDictionary()


def parallelize(model: nn.Module, layout: Layout, *, shard: bool = False, **routing: Any) -> nn.Module:
    """Spreads the experts over the mesh's expert axis, in place. Parameters keep their names.

    With `shard`, FSDP2 also cuts dense weights over all workers, and experts over their replicas. A `transformers`
    model gets our kernels, and takes `capacity`, `balance_weight`, `z_weight`, `bias_rate` and `kernel` as `MoE` does.
    """
    if any("_raymoe_watched" in vars(module) for module in model.modules()):
        raise ConfigError("This model is parallelized already.")
    if layout.context > 1 or layout.pipeline > 1:
        raise ConfigError(
            "A layout's context and pipeline need raymoe's trainer, which cuts batches and orders passes."
        )
    watched = model
    theirs = sys.modules["transformers"].PreTrainedModel if "transformers" in sys.modules else ()
    inner = next((module for module in model.modules() if isinstance(module, theirs)), None)
    if inner is not None and inner is not model and not moe_layers(model):
        raise ConfigError(
            f"{type(model).__name__} wraps a transformers model. Parallelize that first, and then wrap it."
        )
    if inner is model:
        watched = _adapt(model, **routing)
        if layout.expert > 1 or (shard and layout.workers > 1):
            vars(model)["save_pretrained"] = _refuse_to_save
    elif routing:
        raise ConfigError(f"{next(iter(routing))} is for a transformers model. Give it to each MoE as you build it.")
    shard_model(model, layout, shard=shard)
    vars(model)["_raymoe_watched"] = [watched]
    watched.register_forward_pre_hook(_begin)
    watched.register_forward_hook(_end, always_call=True)
    return model


def aux_loss(model: nn.Module) -> Tensor:
    """The balancing loss and z-loss of the model's newest call: a mean over its real tokens, summed over the layers."""
    calls = _calls_of(model)
    if calls.newest is None:
        raise ConfigError("aux_loss gives the loss of the model's newest call, and it has had none.")
    tokens = max((stats.tokens for _, stats in calls.newest.stats), default=0)
    loss = sum(calls.newest.aux_losses, torch.zeros(())) / max(tokens, 1)
    learns = any(each.requires_grad for layer, _ in calls.newest.stats for each in layer.chooser.parameters())
    if calls.recorded and learns and not loss.requires_grad:
        raise ConfigError(
            "The routers ran with no gradient, as under reentrant checkpointing. Use use_reentrant=False."
        )
    return loss


def rebalance(model: nn.Module, layout: Layout) -> None:
    """After each update, on every worker. It moves the routers' biases by the loads since it was last called."""
    calls = _calls_of(model)
    loads, calls.loads = calls.loads, {}
    rebalance_layers(moe_layers(model), loads.items(), next(model.parameters()).device, layout.sum)


def save_pretrained(model: Any, folder: str | os.PathLike[str]) -> None:
    """Every worker calls this. The first writes all of a `transformers` model into a new or empty folder."""
    from raymoe.hf.conversion import as_published
    from raymoe.hf.skeleton import find_blocks
    from raymoe.hf.write import new_folder, write_tensors

    if not hasattr(model, "save_pretrained"):
        raise ConfigError("save_pretrained is for a transformers model. Save any other by its state_dict().")
    state, blocks = model_tensors(model), [f"{name}." for name in find_blocks(model)]
    parts: dict[str, list[str]] = {}
    for name in state:
        parts.setdefault(next((block for block in blocks if name.startswith(block)), ""), []).append(name)

    def gathered() -> Iterator[dict[str, Tensor]]:
        for names in parts.values():
            yield {name: getattr(state[name], "full_tensor", state[name].detach)() for name in names}

    rank, each_part, failure = dist.get_rank() if dist.is_initialized() else 0, gathered(), [None]
    try:
        if rank == 0:
            with new_folder(os.fspath(folder)) as staging:
                write_tensors((each for part in each_part for each in as_published(model, part).items()), staging)
                model.generation_config.save_pretrained(staging)
                model.config.dtype = model.get_input_embeddings().weight.dtype
                model.config.architectures = [type(model).__name__.removeprefix("FSDP")]
                model.config.save_pretrained(staging)
    except (RaymoeError, OSError, ValueError) as error:
        failure = [error]  # type: ignore[list-item]
    for _ in each_part:  # the others, and a first worker that has failed, still take part in each gather
        pass
    if dist.is_initialized():
        dist.broadcast_object_list(failure, src=0)
    if failure[0] is not None:
        raise failure[0]


def _adapt(model: Any, capacity: int | None = None, **keys: Any) -> nn.Module:
    from raymoe.hf.causal_lm import adapt, balance_weight, z_weight
    from raymoe.hf.skeleton import find_decoder

    if unknown := keys.keys() - {"balance_weight", "z_weight", "bias_rate", "kernel"}:
        raise TypeError(f"parallelize() got an unexpected keyword argument {min(unknown)!r}")
    check_capacity(capacity)
    layers = moe_layers(adapt(model, MoEConfig(**keys), capacity))
    if keys.get("bias_rate") and all(layer.router.bias is None for layer in layers):
        raise ConfigError(
            f"bias_rate={keys['bias_rate']} cannot take effect: {type(model).__name__} has no routing bias."
        )
    usual = {"balance_weight": balance_weight(model) or 0.0, "z_weight": z_weight(model), "bias_rate": BIAS_RATE}
    for layer in layers:
        layer.router.config = layer.router.config.with_keys(
            {MoEConfig.prefix + name: value for name, value in usual.items() if name not in keys}
        )
    return find_decoder(model)  # which a loss that takes hidden states calls directly


def _refuse_to_save(*_: object, **__: object) -> None:
    raise ConfigError(
        "This worker holds only a part of the model. Call raymoe.save_pretrained(model, folder) on every worker."
    )


def _calls_of(model: nn.Module) -> _Calls:
    for module in model.modules():  # it may be within a wrapper, such as torch.compile's
        for watched in vars(module).get("_raymoe_watched", ()):
            return _CALLS.setdefault(watched, _Calls())
    raise ConfigError("Give the model to raymoe.parallelize first.")


def _begin(module: nn.Module, _: object) -> None:
    calls = _CALLS.setdefault(module, _Calls())
    calls.newest, calls.recorded = calls.running.enter_context(collecting(module)), torch.is_grad_enabled()


def _end(module: nn.Module, *_: object) -> None:
    calls = _CALLS.setdefault(module, _Calls())
    calls.running.close()
    for layer, stats in calls.newest.stats if calls.newest and module.training else ():
        calls.loads[layer] = calls.loads.get(layer, 0) + stats.load
