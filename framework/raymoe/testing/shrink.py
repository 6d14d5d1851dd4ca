"""Makes a config small enough for a gradient check, while it takes the same paths through the code."""

import math
import re
from typing import Any

from raymoe.config import Config, ModelConfig

_ANY_CODE = ("model.seq_len", "model.vocab", "model.moe.kernel", "model.moe.capacity_factor")


def shrink(config: Config) -> Config:
    """The same layout and options at a toy size, in fp64. Shrinking the result changes nothing."""
    model = config.model
    parts = config.replicas if config.parallel.shard else 1  # FSDP cuts each expert into this many
    micro_batch = min(config.micro_batch, 2)
    context, pipeline = config.parallel.context, config.parallel.pipeline
    passes = min(config.micro_batches, pipeline + 1)
    # The sizes differ from one another, so that a transposed matrix cannot fit by chance.
    small = {
        "model.width": math.lcm(16, parts, 2 * math.lcm(4, context)),
        "model.moe.hidden": math.lcm(12, parts),
        "model.dense_hidden": model.dense_hidden and 20,
        "model.seq_len": context * math.ceil(14 / context),
        "model.vocab": max(model.vocab, 256) if config.train.loss else 256,  # it may have a teacher of that size
        "model.init_from": None,  # its weights have other shapes
        "model.pretrained": True,
        "data.tokenizer": config.data.tokenizer and "bytes",
        **_layers(model, pipeline),
        **_heads(model, context),
        **_routing(config),
        "model.dropout": _noticeable(model.dropout),
        "model.layer_drop": _noticeable(model.layer_drop),
        "model.moe.kernel": "looped" if model.moe.kernel == "looped" else "auto",  # the others have no fp64
        "parallel.bucket_mb": min(config.parallel.bucket_mb, 0.02),  # so that there are still several buckets
        "parallel.loan_price": 0 if config.parallel.spare_experts else None,  # so that a few tokens are worth a loan
        "parallel.stage_layers": None,
        "train.global_batch": config.data_workers * micro_batch * passes,
        "train.micro_batch": micro_batch if config.train.micro_batch or pipeline > 1 else None,
        "train.precision": "fp64",
        "train.compile": False,
        "train.callbacks": None,
        "train.freeze": None,
        "train.frozen_precision": "full",  # finite differences move all weights as one vector
        "lora.rank": min(config.lora.rank, 3),
        "lora.alpha": config.lora.alpha and config.lora.scale * min(config.lora.rank, 3),
        "lora.targets": _in_any_layer(config.lora.targets),
        "lora.unfrozen": _in_any_layer(config.lora.unfrozen),
        "optim.custom": None,
    }
    if model.implementation == "transformers":
        small = {name: value for name, value in small.items() if not name.startswith("model.") or name in _ANY_CODE}
        small |= _of_a_source(config)
    if reads_datasets(config):
        del small["model.seq_len"], small["model.vocab"], small["data.tokenizer"]
    return Config.from_flat(config.flat() | small)


def _in_any_layer(globs: list[str] | None) -> list[str] | None:
    """Only the first few layers stay."""
    return globs and [re.sub(r"(?<![^.*])[][\d?-]+\.", "*.", each) for each in globs]


def _of_a_source(config: Config) -> dict[str, Any]:
    """The worker shrinks the source's config.json to these, and to as few layers as have every kind of block."""
    moe, step = config.model.moe, math.lcm(config.parallel.expert, 2)
    experts = step * math.ceil(max(8, 2 * config.parallel.expert) / step)
    by_position = config.data.isolate_documents and config.data.packing  # the reference sees one document at a time
    return {
        "model.pretrained": False,
        "model.width": 32,
        "model.moe.hidden": 12,
        "model.moe.experts": experts,
        "model.moe.top_k": min(moe.top_k, 3),
        "model.moe.truncate": "position" if by_position else moe.truncate,
    }


def reads_datasets(config: Config) -> bool:
    """The user's model or loss may need fields that only the user's rows have."""
    return bool(config.data.named_datasets() and (config.model.custom or config.train.loss))


def changes(before: Config, after: Config) -> dict[str, tuple[Any, Any]]:
    """The old and the new value of each key that differs."""
    old = before.flat()
    return {name: (old[name], value) for name, value in after.flat().items() if value != old[name]}


def _layers(model: ModelConfig, stages: int) -> dict[str, Any]:
    """Two blocks, so that a gradient crosses a whole one, and a third for layer drop to skip."""
    blocks = max(3 if model.layer_drop else 2, stages)
    if not model.moe_layers:
        return {"model.layers": blocks, "model.dense_layers": blocks}
    dense = min(model.dense_layers, 1)
    return {"model.layers": dense + blocks, "model.dense_layers": dense}


def _heads(model: ModelConfig, context: int) -> dict[str, Any]:
    heads = math.lcm(4, context)
    shared = heads if model.key_value_heads == model.heads else min(model.key_value_heads, 2)
    return {"model.heads": heads, "model.kv_heads": model.kv_heads and shared, "model.head_dim": model.head_dim and 6}


def _routing(config: Config) -> dict[str, Any]:
    moe, group = config.model.moe, config.parallel.expert
    held = min(max(moe.experts // group, 1), max(math.ceil(6 / group), 2))
    experts = held * group
    top_k = experts if moe.top_k == moe.experts else min(moe.top_k, 3)
    groups = top_groups = 1
    counted = moe.group_scores
    if moe.top_groups < moe.groups:  # one group stays shut, and the open ones still leave a choice
        top_groups, top_k = min(moe.top_groups, 2), min(moe.top_k, 4)
        groups = top_groups + 1
        step = math.lcm(group, groups)
        experts = step * math.ceil(max(groups * (top_k // top_groups + 1), 2 * group, 6) / step)
        if isinstance(counted, int):
            counted = min(counted, experts // groups)
    # Pads and the depth gate each take about half of the tokens. The slots hold three quarters of the rest.
    tight = 0.75 * (1 if config.data.packing else 0.5) * (0.5 if config.model.depth.skip else 1)
    return {
        "model.moe.experts": experts,
        "model.moe.top_k": top_k,
        "model.moe.groups": groups,
        "model.moe.top_groups": top_groups,
        "model.moe.group_scores": counted,
        "model.moe.shared": min(moe.shared, 2),
        "model.moe.capacity_factor": moe.capacity_factor and min(moe.capacity_factor, tight),
    }


def _noticeable(chance: float) -> float:
    """A chance at which both outcomes turn up in a few draws. Zero stays zero."""
    return chance and min(max(chance, 0.1), 0.5)
