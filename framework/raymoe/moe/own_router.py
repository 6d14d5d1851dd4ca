"""Finds the router that a config names, and builds it alike on every worker."""

import copy
import functools
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

import torch

from raymoe.config import ConfigError, MoEConfig
from raymoe.config.moe import TARGET
from raymoe.moe.router import Router

MakeRouter = Callable[[int, MoEConfig], Router]


def named_router(named: Mapping[str, Any] | None) -> MakeRouter:
    """Imports what `model.moe.router` names. Nothing but a subclass of `Router` is ever called."""
    if named is None:
        return Router
    arguments = {name: value for name, value in named.items() if name != TARGET}
    setting = f"{MoEConfig.prefix}router.{TARGET}={named[TARGET]}"
    try:
        found = _resolve(named[TARGET])
    except (ImportError, AttributeError, SyntaxError) as error:
        raise ConfigError(
            f"{setting} cannot be imported: {error}. Its module must be in the working folder or installed, on every"
            " node."
        ) from None
    if not (isinstance(found, type) and issubclass(found, Router)):
        raise ConfigError(f"{setting} is not a subclass of raymoe.Router.")
    try:
        inspect.signature(found).bind("width", "config", **arguments)
    except TypeError as error:
        takes = ", ".join(inspect.signature(found).parameters)
        raise ConfigError(
            f"{setting} cannot be built: {error}. It takes ({takes}), and is given (width, config) and the other keys"
            f" of {MoEConfig.prefix}router."
        ) from None
    return functools.partial(found, **copy.deepcopy(arguments))


def _resolve(target: str) -> object:
    """With a colon, since a dotted name would hide an error that its innermost module raises on import."""
    module, _, name = target.rpartition(".")
    return pkgutil.resolve_name(f"{module}:{name}")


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
