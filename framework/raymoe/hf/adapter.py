"""LoRA's factors in the files that PEFT loads."""

import os
from typing import Any

from torch import Tensor

from raymoe.config import LoraConfig
from raymoe.hf.source import Source


def as_peft(
    pairs: dict[str, tuple[Tensor, Tensor]], lora: LoraConfig, source: Source | None, stored: dict[str, str]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """`pairs` are the two factors of each matrix, by its name in `transformers`' model, in the model's order.

    PEFT renames an adapter's tensors as if they were a checkpoint's. Where that spoils a name, it is the `stored` one.
    """
    tensors, stacks = {}, [name for name, (a, _) in pairs.items() if a.dim() == 3]
    for name, (a, b) in pairs.items():
        owner, module = (each.rpartition(".")[0] for each in (name, stored.get(name, name)))
        if name in stacks:  # PEFT wraps the module once more for each of its stacks
            module += ".base_layer" * sum(each.startswith(f"{owner}.") for each in stacks[stacks.index(name) + 1 :])
            a, b = a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)
        for side, factor in ("A", a), ("B", b):
            tensors[f"base_model.model.{module}.lora_{side}.weight"] = factor.contiguous().clone()
    modules = [name.rpartition(".")[0] for name in pairs if name not in stacks]
    repository, _, revision = (
        source.pinned.rpartition("@") if source and not os.path.isabs(source.pinned) else ("",) * 3
    )
    return tensors, {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": repository or (source and source.name),
        "revision": revision or None,
        "r": lora.rank,
        "lora_alpha": lora.scale * lora.rank,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
        "target_modules": modules,
        "target_parameters": stacks or None,
    }
