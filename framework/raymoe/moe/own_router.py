"""Finds the router that a config names, and builds it alike on every worker."""

from collections.abc import Callable
from typing import Any

import torch

from raymoe.config import ConfigError, MoEConfig
from raymoe.config.targets import Target
from raymoe.moe.router import Router

MakeRouter = Callable[[int, MoEConfig], Router]


def named_router(named: dict[str, Any] | None) -> MakeRouter:
    """Imports what `model.moe.router` names. Nothing but a subclass of `Router` is ever called."""
    return Target(f"{MoEConfig.prefix}router", named).bind("width", "config", base=Router) if named else Router


def build_router(make: MakeRouter, width: int, config: MoEConfig, seed: int) -> Router:
    """On the CPU and from `seed` alone, so that its weights are the same on any device and layout."""
    if isinstance(make, torch.nn.Module) or not callable(make):
        raise ConfigError("router must be a subclass of raymoe.Router or a partial of one, not an instance or a name.")
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        router = make(width, config.resolved())
    if not isinstance(router, Router):
        raise ConfigError(f"router={make!r} must give a raymoe.Router, not {type(router).__name__}.")
    if "balance_bias" not in getattr(router, "_buffers", ()):
        raise ConfigError(f"{type(router).__qualname__}.__init__ must call super().__init__(width, config).")
    return router
