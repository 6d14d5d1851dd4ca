"""A tiny random checkpoint of each MoE family in the installed `transformers`."""

import contextlib
import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from raymoe.hf.shrink import shrink_config
from raymoe.hf.skeleton import quietly

# Where a family's default config is dense, incomplete, or leaves out what its published models have.
_GEMMA = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 12}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [22, 22, 20]}
_QWEN4 = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 2048}
_QWEN4 |= {"indexer_compress_ratio": 4, "ple_layer_ids": [1], "eos_token_id": 1}
SETTINGS: dict[str, dict[str, Any]] = {
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"moe_top_k": 2}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "deepseek_ocr2": {
        "text_config": {"num_hidden_layers": 2, "mlp_layer_types": ["dense", "sparse"], "num_experts_per_tok": 2}
    },
    "diffusion_gemma": {"text_config": {"num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 12}},
    "doge": {"is_moe": True, "num_experts": 16, "num_experts_per_tok": 2},
    "ernie4_5_vl_moe": {"text_config": {"rope_parameters": _MROPE}},
    "glm4v_moe": {"text_config": {"rope_parameters": _MROPE | {"partial_rotary_factor": 0.5}}},
    "qwen4_exp": {"text_config": _QWEN4},
    "qwen4_exp_text": _QWEN4,
    "step3p7": {"text_config": {"sliding_window": 512}},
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
    every = sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES})
    with quietly():
        return [family for family in every if any(map(_has_experts, _config_classes(family)))]


def _config_classes(family: str) -> Iterator[type]:
    """A multimodal model may take its language model from another family."""
    yield transformers.CONFIG_MAPPING[family]
    if family in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        with contextlib.suppress(ImportError, ValueError, TypeError, OSError):
            yield type(transformers.AutoConfig.for_model(family).get_text_config())


def _has_experts(config_class: type) -> bool:
    code = "".join(file.read_text() for file in Path(inspect.getfile(config_class)).parent.glob("modeling_*.py"))
    return "@use_experts_implementation" in code or (".top_k" in code and "num_experts" in code)


def default_config(family: str, **settings: Any) -> dict[str, Any]:
    config = transformers.AutoConfig.for_model(family, **SETTINGS.get(family, {}) | settings)
    return json.loads(config.to_json_string(use_diff=False))


def tiny_config(family: str, **settings: Any) -> dict[str, Any]:
    small = shrink_config(default_config(family, **settings))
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
        for name, tensor in model.state_dict(keep_vars=True).items():
            if name.endswith("tid2eid"):
                tensor.copy_(torch.rand(len(tensor), 8).topk(tensor.shape[1]).indices)
            elif isinstance(tensor, torch.nn.Parameter) or "bias" in name:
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
    return model.to(dtype).eval()  # it keeps some weights in fp32


def _shrink_tower(tower: dict[str, Any]) -> None:
    """It only has to be built and saved."""
    layers = tower.get("num_hidden_layers")
    for name, value in tower.items():
        if name == "per_layer_config":
            tower[name] = {}
        elif isinstance(value, dict):
            _shrink_tower(value)
        elif type(value) is int and name.endswith(("depth", "layers")):
            tower[name] = min(value, 1)
        elif type(value) is int and name.endswith("heads"):
            tower[name] = min(value, 2)
        elif type(value) is int and value > 64 and "token" not in name:
            tower[name] = 32
        elif isinstance(value, list) and (name.endswith("types") or len(value) == layers):
            tower[name] = value[:1]
