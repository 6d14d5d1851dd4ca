"""Freezes parameters, holds frozen matrices in bf16, and adds LoRA's factors, a block at a time."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from raymoe.config import Config
from raymoe.config.lora import factor_names
from raymoe.config.seeds import derive_seed
from raymoe.config.tuning import Tuning, tuning_of
from raymoe.model.interface import adaptable_matrices
from raymoe.moe.experts import RoutedExperts, draw_
from raymoe.ops.linear import linear


def freeze(model: nn.Module, config: Config, dtype: torch.dtype) -> Callable[[nn.Module], None]:
    """Returns what to call with each block, once it has its values and before FSDP cuts it."""
    if not config.freezes:
        return lambda block: None
    shapes = {name: tuple(each.shape) for name, each in model.named_parameters()}
    tuning, paths = tuning_of(config, shapes, adaptable_matrices(model)), {m: name for name, m in model.named_modules()}
    for name in tuning.frozen & shapes.keys():
        model.get_parameter(name).requires_grad_(False)

    def finish(block: nn.Module) -> None:
        for module in block.modules():
            for local, parameter in list(module.named_parameters(recurse=False)):
                name = f"{paths[module]}.{local}"
                if name in tuning.adapted and not hasattr(module, factor_names(local)[0]):
                    _add_factors(module, name, tuning, config, dtype)
                if name in tuning.narrow:
                    parameter.data = parameter.data.bfloat16()

    return finish


def _add_factors(module: nn.Module, name: str, tuning: Tuning, config: Config, dtype: torch.dtype) -> None:
    """The second is zero, so the model starts as it was. The first is drawn as PEFT's, by each expert's own id."""
    device = module.get_parameter(name.rpartition(".")[2]).device
    a, b = (torch.zeros(tuning.factors[each], dtype=dtype, device=device) for each in factor_names(name))
    if isinstance(module, RoutedExperts):
        module.lora_scale = config.lora.scale
        for matrix, expert in zip(a, module.ids, strict=True):
            draw_(matrix, derive_seed(config.seed, name, "lora", expert))
    else:
        draw_(a, derive_seed(config.seed, name, "lora"))
        module.register_forward_hook(functools.partial(_add_update, config.lora.scale))
    for factor, values in zip(factor_names(name), (a, b), strict=True):
        module.register_parameter(factor.rpartition(".")[2], nn.Parameter(values, factor not in tuning.frozen))


def _add_update(scale: float, module: nn.Module, inputs: tuple[Tensor], y: Tensor) -> Tensor:
    a, b = (getattr(module, name) for name in factor_names("weight"))
    thin = linear(inputs[0], a).flatten(0, -2).to(y.dtype)
    with torch.autocast(y.device.type, enabled=False):
        return torch.addmm(y.flatten(0, -2), thin, b.to(y.dtype).T, alpha=scale).view(y.shape)
