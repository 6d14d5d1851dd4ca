"""Builds `transformers`' own model for a config.json, on the meta device, and finds its parts by their structure."""

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

from raymoe.config import ConfigError
from raymoe.hf.source import CONFIG

MOST_LAYERS, MOST_EXPERTS = 1024, 65_536
# These name code or kernels to fetch, or describe weights that we read in another way.
_NOT_PASSED_ON = re.compile(
    r"_?(attn|experts)_implementation.*|auto_map|use_kernels|quantization_config|(torch_)?dtype"
)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """`transformers` advises on generation settings and on kernels that a probe or a skeleton does not use."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def read_config(written: dict[str, Any]) -> Any:
    family = written.get("model_type")
    if isinstance(family, str) and family not in transformers.CONFIG_MAPPING:  # as Kimi K2, which is a DeepSeek-V3
        classes = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()
        family = next((each for each, name in classes if written.get("architectures") == [name]), family)
    if not isinstance(family, str) or family not in transformers.CONFIG_MAPPING:
        raise ConfigError(
            f"Its config.json has model_type={json.dumps(family)[:200]}, which transformers {transformers.__version__}"
            " does not have. A newer one may. Code that comes with a model is never run."
        )
    with _blaming_the_config(), tempfile.TemporaryDirectory() as folder:
        Path(folder, CONFIG).write_text(json.dumps(_cleaned(written) | {"model_type": family}))
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def skeleton(written: dict[str, Any], **options: Any) -> Any:
    """In fp32. Of a multimodal model, only the language model is left, under the names that it has in the whole."""
    os.environ.setdefault("USE_HUB_KERNELS", "0")  # they are code from the hub
    config = read_config(written)
    multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if not (multimodal or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        raise ConfigError(f"Its config.json has model_type={config.model_type}, which is no causal language model.")
    auto = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
    with _blaming_the_config(), torch.device("meta"):
        model = auto.from_config(config, dtype=torch.float32, trust_remote_code=False, **options)
    if multimodal and find_experts(model):
        embedding = next(name for name, module in model.named_modules() if module is model.get_input_embeddings())
        kept = {model.get_submodule(embedding.rpartition(".")[0]), find_head(model)}
        whole = [each for _, each in model.named_parameters(remove_duplicate=False)]
        _drop_towers(model, kept)
        left = [each for _, each in model.named_parameters(remove_duplicate=False)]
        if sum(map({*left}.__contains__, whole)) > len(left):
            raise ConfigError(f"{type(model).__name__} runs its language model twice, and is no causal one.")
    return model


def with_vocab(written: dict[str, Any], vocab: int) -> dict[str, Any]:
    """With room for new tokens in each table that has a row for every token."""
    before = read_config(written).get_text_config().vocab_size
    if vocab <= before:
        return written

    def grown(config: dict[str, Any]) -> dict[str, Any]:
        inner = {name: grown(value) for name, value in config.items() if name == "text_config" and value}
        sizes = {name: vocab for name, value in config.items() if "vocab_size" in name and value == before}
        return config | inner | sizes | ({} if inner else {"vocab_size": vocab})

    return grown(written)


def find_experts(model: nn.Module) -> dict[str, nn.Module]:
    """Each layer's routed experts: a module of that name, whose parameters are stacks."""
    return {
        name: module
        for name, module in model.named_modules()
        if hasattr(module, "is_transposed") or (name.endswith(".experts") and hasattr(module, "num_experts"))
    }


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The outermost list of modules that holds any routed experts."""
    experts, known = list(find_experts(model)), vars(model).get("blocks")  # a stage may have none of the experts
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and (
            [*module] == known if known else all(each.startswith(f"{name}.") for each in experts)
        ):
            return {f"{name}.{index}": block for index, block in enumerate(module)}
    raise ConfigError(f"{type(model).__name__} does not keep its routed experts in one list of blocks.")


def find_decoder(model: nn.Module) -> nn.Module:
    """The module that runs the blocks."""
    path = next(iter(find_blocks(model))).split(".")[:-2]
    return model.get_submodule(".".join(path))


def find_head(model: nn.Module) -> Any:
    """A multimodal model may leave it to the language model within it. None if there is none."""
    models = (module for module in model.modules() if isinstance(module, transformers.PreTrainedModel))
    return next(filter(None, (each.get_output_embeddings() for each in models)), None)


def setting(config: Any, name: str) -> Any:
    """None if it is absent, or differs from layer to layer."""
    with contextlib.suppress(Exception):  # the latter has an error of its own
        return getattr(config, name)


def _drop_towers(module: Any, kept: set[nn.Module]) -> None:
    vars(module)["_is_hf_initialized"] = True  # or the family's rules would look for what is gone
    for name, child in list(module.named_children()):
        if child not in kept and not kept.isdisjoint(child.modules()):
            _drop_towers(child, kept)
        elif child not in kept and child.state_dict():
            setattr(module, name, None)
    for name, _ in list(module.named_parameters(recurse=False)):
        setattr(module, name, None)


def _cleaned(written: dict[str, Any]) -> dict[str, Any]:
    cleaned = {}
    for name, value in written.items():
        most = MOST_LAYERS if re.fullmatch(r"n(um)?_\w*layers", name) else MOST_EXPERTS if "experts" in name else None
        if most and isinstance(value, int) and value > most:
            raise ConfigError(f"Its config.json has {name}={value}, which must be at most {most:,}.")
        if not _NOT_PASSED_ON.fullmatch(name):
            cleaned[name] = _cleaned(value) if isinstance(value, dict) else value
    return cleaned


@contextlib.contextmanager
def _blaming_the_config() -> Iterator[None]:
    try:
        with quietly():
            yield
    except ConfigError:
        raise
    except Exception as error:  # each family checks in its own way, or just fails
        cause = " ".join(str(error).split())[:600]
        raise ConfigError(f"transformers cannot build it from its config.json: {cause}") from None
