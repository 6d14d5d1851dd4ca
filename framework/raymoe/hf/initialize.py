"""Gives a `transformers` model on the meta device its values, a block at a time."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from raymoe.config import ConfigError
from raymoe.config.seeds import derive_seed
from raymoe.hf.experts import AdaptedExperts
from raymoe.hf.routing import AdaptedLayer, GivenRouter
from raymoe.hf.skeleton import find_blocks
from raymoe.model.stages import is_hollow

Fill = Callable[[str, dict[str, Tensor]], None]  # a block's name, or "" for all else, and its tensors by their names


def materialize(
    model: Any,
    seed: int,
    device: torch.device,
    dtype: torch.dtype,
    after_block: Callable[[nn.Module], None] = lambda block: None,
    fill: Fill | None = None,
) -> None:
    """Without `fill`, the family's own rules draw each module from (seed, its name), and each expert from its id too.

    With it, they only compute the buffers, which a checkpoint need not hold.
    """
    blocks, owners = find_blocks(model), dict(_owners(model, model))
    inner = {module for block in blocks.values() for module in block.modules()}
    parts = {name: dict(block.named_modules(prefix=name)) for name, block in blocks.items() if not is_hollow(block)}
    parts[""] = {name: module for name, module in model.named_modules() if module not in inner}

    def initialize(modules: dict[str, nn.Module], *labels: int) -> None:
        for name, module in reversed(modules.items()):  # a module has the last word on its children
            with torch.random.fork_rng(devices=[]), torch.no_grad():
                torch.default_generator.manual_seed(derive_seed(seed, name, *labels))
                if not getattr(module, "_is_hf_initialized", False):
                    owners[module]._init_weights(module)  # the method that each family overrides
            if isinstance(module, GivenRouter) and module.balance_share is not None:
                module.balance_share.fill_(1 / module.config.experts)

    for part, modules in parts.items():
        tensors = _allocate(modules, dtype, nn.Module.named_buffers)
        if fill:
            initialize(modules)
            tensors |= _allocate(modules, dtype, nn.Module.named_parameters, 0.0)
            fill(part, tensors)
        else:
            tensors |= _allocate(modules, dtype, nn.Module.named_parameters, torch.nan)
            _draw(modules, initialize)
            for name, module in modules.items():
                if isinstance(module, AdaptedLayer):
                    _draw_hash_routes(module, derive_seed(seed, name, "table"))
            if unset := [name for name, tensor in tensors.items() if tensor.isnan().any()]:
                raise ConfigError(
                    f"transformers does not initialise {unset[0]}, so model.pretrained=false cannot work."
                )
        for tensor in tensors.values():
            tensor.data = tensor.data.to(device)
        if part:
            after_block(blocks[part])


def _owners(module: nn.Module, owner: Any) -> Iterator[tuple[nn.Module, Any]]:
    owner = module if isinstance(module, transformers.PreTrainedModel) else owner
    yield module, owner
    for child in module.children():
        yield from _owners(child, owner)


def _allocate(
    modules: dict[str, nn.Module], dtype: torch.dtype, which: Callable[..., Any], value: float = 0.0
) -> dict[str, Tensor]:
    """On the CPU, where any device would draw the same numbers. Tied weights stay tied."""
    made: dict[Tensor, Tensor] = {}
    tensors = {}
    for path, module in modules.items():
        for name, old in list(which(module, recurse=False, remove_duplicate=False)):
            if old not in made:
                floats = old.is_floating_point()
                new = torch.full(old.shape, value if floats else 0, dtype=dtype if floats else old.dtype, device="cpu")
                made[old] = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
            setattr(module, name, made[old])
            tensors[f"{path}.{name}".lstrip(".")] = made[old]
    return tensors


def _draw(modules: dict[str, nn.Module], initialize: Callable[..., None]) -> None:
    stacks = {name: module for name, module in modules.items() if isinstance(module, AdaptedExperts)}
    for name, experts in stacks.items():
        parent = name.rpartition(".")[0]  # which may be the one that draws them
        around = {each: module for each, module in modules.items() if each == parent or each.startswith(name)}
        for slot, expert in enumerate(experts.ids):
            with _showing(experts, slot):
                initialize(around, expert)
    with contextlib.ExitStack() as stack:
        for experts in stacks.values():
            stack.enter_context(_showing(experts, None))
        initialize(modules)


@contextlib.contextmanager
def _showing(experts: AdaptedExperts, slot: int | None) -> Iterator[None]:
    """Within the block, the module holds that one expert, or else a scratch one."""
    whole = {parameter: parameter.data for parameter in experts.parameters()}
    for parameter, data in whole.items():
        one = data.chunk(len(experts.ids))[slot or 0]
        parameter.data = one.clone() if slot is None else one
    try:
        yield
    finally:
        for parameter, data in whole.items():
            parameter.data = data


def _draw_hash_routes(layer: AdaptedLayer, seed: int) -> None:
    """A table of each token's experts starts as zeros in `transformers`, which would send every token to the first."""
    config, generator = layer.router.config, torch.Generator().manual_seed(seed)
    for table in layer.chooser.buffers():
        if not table.is_floating_point() and table.shape[1:] == (config.top_k,):
            table.copy_(torch.rand(len(table), config.experts, generator=generator).topk(config.top_k).indices)
