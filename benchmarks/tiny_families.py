"""A tiny random checkpoint of each MoE family in the installed `transformers`."""

import inspect
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from raymoe.hf.shrink import shrink_config

# Where a family's default config is dense, incomplete, or leaves out what its published models have.
_GEMMA = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 12}
SETTINGS: dict[str, dict[str, Any]] = {
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"moe_top_k": 2}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 8, "num_experts_per_tok": 2},
    "gemma4": {"text_config": _GEMMA},
    "gemma4_text": _GEMMA | {"final_logit_softcapping": 3.0},
    "granitemoe": {"logits_scaling": 6.0, "tie_word_embeddings": True},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    "hunyuan_v1_moe": {"num_experts": 8, "moe_topk": 2, "head_dim": 8},
    "lfm2_moe": {"num_hidden_layers": 3, "layer_types": ["conv", "conv", "full_attention"], "num_dense_layers": 1},
}


def families() -> list[str]:
    """Each `model_type` that generates text from text, and whose code mentions routed experts."""
    found = []
    for family in sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}):
        folder = Path(inspect.getfile(transformers.CONFIG_MAPPING[family])).parent
        code = "".join(file.read_text() for file in folder.glob("modeling_*.py"))
        if "@use_experts_implementation" in code or (family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and ".top_k" in code and "expert" in code):
            found.append(family)
    return found


def tiny_config(family: str, **settings: Any) -> dict[str, Any]:
    config = transformers.AutoConfig.for_model(family, **SETTINGS.get(family, {}) | settings)
    written = json.loads(config.to_json_string(use_diff=False))
    small = shrink_config(written, top_k=2)
    for name, tower in small.items():
        if name.endswith("_config") and name != "text_config" and isinstance(tower, dict) and "text_config" in small:
            _shrink_tower(tower)
    return small


def publish(folder: Path, family: str, dtype: torch.dtype = torch.float32, **settings: Any) -> Path:
    """Every weight and routing bias is moved off its initial value, so that each matters."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(tiny_config(family, **settings)))
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = auto_class(config).from_config(config, dtype=torch.float32)
        for name, tensor in model.state_dict().items():
            if name.endswith("tid2eid"):
                tensor.copy_(torch.rand(len(tensor), 8).topk(tensor.shape[1]).indices)
            elif tensor.is_floating_point():
                tensor.add_(0.05 * torch.randn_like(tensor))
    model.to(dtype).save_pretrained(folder)
    return folder


def auto_class(config: Any) -> Any:
    multimodal = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM


def unmodified(folder: Path, dtype: torch.dtype = torch.float32) -> Any:
    """By its eager code. It must take every tensor of the folder, and lack none."""
    model, report = auto_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model.eval()


def _shrink_tower(tower: dict[str, Any]) -> None:
    """It only has to be built and saved."""
    for name, value in tower.items():
        if isinstance(value, dict):
            _shrink_tower(value)
        elif type(value) is int and name.endswith(("depth", "layers")):
            tower[name] = min(value, 1)
        elif type(value) is int and name.endswith("heads"):
            tower[name] = min(value, 2)
        elif type(value) is int and value > 64 and "token" not in name:
            tower[name] = 32
        elif isinstance(value, list) and name.endswith("types"):
            tower[name] = value[:1]
