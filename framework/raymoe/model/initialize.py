"""Gives a model that was built on the meta device its initial values."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from raymoe.config import ConfigError
from raymoe.config.seeds import derive_seed
from raymoe.model.decoder import DepthGate
from raymoe.model.interface import blocks_of
from raymoe.model.stages import is_hollow
from raymoe.moe.experts import draw_
from raymoe.moe.layer import MoE
from raymoe.ops.norm import RMSNorm


def materialize(
    model: nn.Module,
    seed: int,
    device: torch.device,
    dtype: torch.dtype,
    after_block: Callable[[nn.Module], None] = lambda block: None,
) -> None:
    """Draws each weight from (seed, its name). `after_block` can shard a block before the next one exists.

    A tensor that is not of our own modules must be set by a `reset_parameters` within its block, or is refused.
    """
    blocks = blocks_of(model)
    output_gain = (2 * max(len(blocks), 1)) ** -0.5  # so that the stream's scale does not grow with depth
    owned = [each for module in model.modules() for each in module.parameters(recurse=False)]
    if len(set(owned)) < len(owned):
        raise ConfigError("Two modules share a weight, and the meta device would lose that. Use one module twice.")

    def visit(part: nn.Module, name: str) -> None:
        whole = part in blocks or not (part is model or any(inner in blocks for inner in part.modules()))
        _initialize(part, name, seed, output_gain, device, recurse=whole)
        for local, child in () if whole else part.named_children():
            visit(child, f"{name}.{local}".lstrip("."))
        if part in blocks and not is_hollow(part):
            after_block(part)

    visit(model.to(dtype), "")


def _initialize(
    part: nn.Module, prefix: str, seed: int, output_gain: float, device: torch.device, recurse: bool
) -> None:
    """Draws each tensor from (seed, its module's name): by our rules, or else by a `reset_parameters` above it."""
    modules = dict(_children_first(part, prefix)) if recurse else {prefix: part}
    ours = {f"{name}.{local}" for name, module in modules.items() for local in _known(module)}
    others = [name for name in _tensors(part, prefix, recurse) if name not in ours]
    resetting = [
        module
        for name, module in modules.items()
        if hasattr(module, "reset_parameters")
        and (not isinstance(module, nn.Linear) or any(each.startswith(f"{name}.") for each in others))
    ]

    def draw() -> None:
        for name, module in modules.items():
            if module in resetting:
                with torch.random.fork_rng(devices=[]), torch.device("cpu"):
                    torch.default_generator.manual_seed(derive_seed(seed, name, "reset"))
                    module.reset_parameters()  # type: ignore[operator]
            _draw_known(module, derive_seed(seed, name), output_gain, name.endswith(".out"))

    if not (others or resetting):
        part.to_empty(device=device, recurse=recurse)
        draw()
        return
    part.to_empty(device="cpu", recurse=recurse)  # each kind of device would draw other numbers
    outcomes = []
    for before in (0, 1):  # whatever is left unset keeps what the memory held, and so comes out in two ways
        for tensor in _tensors(part, prefix, recurse).values():
            tensor.detach().fill_(before)
        draw()
        tensors = _tensors(part, prefix, recurse)
        outcomes.append([tensors[name].detach().clone() for name in others])
    for name, first, second in zip(others, *outcomes, strict=True):
        if not torch.equal(first, second):
            owner = type(modules.get(name.rpartition(".")[0], part)).__name__
            raise ConfigError(
                f"Nothing initialises {name}. Give {owner} a reset_parameters() that sets all of it, and takes any"
                " random numbers from torch's default generator."
            )
    for tensor in _tensors(part, prefix, recurse).values():  # `part.to` would move its children too
        tensor.data = tensor.data.to(device)


def _children_first(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    """The order of constructors, in which a module has the last word on its children. A MoE draws its own parts."""
    for local, child in module.named_children():
        if not (isinstance(module, MoE) and child in (module.router, module.shared)):
            yield from _children_first(child, f"{name}.{local}")
    yield name, module


def _tensors(part: nn.Module, prefix: str, recurse: bool) -> dict[str, Tensor]:
    return dict([*part.named_parameters(prefix, recurse), *part.named_buffers(prefix, recurse)])


def _known(module: nn.Module) -> list[str]:
    """What `_draw_known` sets."""
    if isinstance(module, MoE):
        experts = "experts.w_in", "experts.w_out", "shared.up.weight", "shared.out.weight"
        return [*_tensors(module.router, "router", recurse=True), *experts]
    if isinstance(module, DepthGate):
        return ["weight", "bias"]
    return ["weight"] if isinstance(module, nn.Linear | RMSNorm) else []


def _draw_known(module: nn.Module, seed: int, output_gain: float, is_output: bool) -> None:
    if isinstance(module, MoE):
        module.initialize(seed, output_gain)
    elif isinstance(module, nn.Linear | DepthGate):
        draw_(module.weight, seed, output_gain if is_output else 1.0)
    if isinstance(module, RMSNorm):
        nn.init.ones_(module.weight)
    elif isinstance(module, DepthGate):
        nn.init.zeros_(module.bias)
