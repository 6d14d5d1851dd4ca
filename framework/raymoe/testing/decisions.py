"""Holds a model's discrete choices fixed, which makes its loss a smooth function of the weights."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from raymoe.model.interface import moe_layers
from raymoe.moe.router import Decision


@contextmanager
def recording(model: nn.Module) -> Iterator[list[Tensor]]:
    """Collects the routes, their precedence and the depth gates that are chosen inside the block. Drops follow."""
    choices: list[Tensor] = []
    with _hooked(model, choices.append):
        yield choices


@contextmanager
def replaying(model: nn.Module, choices: list[Tensor]) -> Iterator[None]:
    """Makes the same forwards choose as they did when recorded, whatever the weights are now."""
    remaining = iter(choices)
    with _hooked(model, lambda _: next(remaining)):
        yield


@contextmanager
def _hooked(model: nn.Module, on_choice: Callable[[Tensor], Tensor | None]) -> Iterator[None]:
    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, Decision):
                hooks.enter_context(module.register_forward_hook(lambda _module, _args, choice: on_choice(choice)))
        if any(layer.chooser is not layer.router for layer in moe_layers(model)):
            hooks.enter_context(_EachTopK(on_choice))
        yield


class _EachTopK(TorchFunctionMode):
    """For `transformers`' code, which has no `Decision` modules."""

    def __init__(self, on_choice: Callable[[Tensor], Tensor | None]) -> None:
        super().__init__()
        self._on_choice = on_choice

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, Tensor.topk) or (held := self._on_choice(result.indices)) is None:
            return result
        return type(result)((args[0].gather(args[2] if len(args) > 2 else (kwargs or {}).get("dim", -1), held), held))
