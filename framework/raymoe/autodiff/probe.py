"""Runs a function on fake tensors, which have shapes but no data, and leaves the real ones as they were."""

import contextlib
import logging
import random
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, is_fake
from torch.nn.modules import module as module_hooks
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

UNKNOWN = object()
_PROBING = threading.RLock()  # a probe borrows process-wide settings, which two threads would hand back out of order


def probe(branch: Callable[[], object]) -> object:
    """What `branch` would return, or `UNKNOWN` if fake tensors cannot follow it."""
    with (
        contextlib.suppress(Exception),
        _PROBING,
        _quiet(),
        _disable_current_modes(),  # FLOP counters and selective checkpoints must not see these operators
        _random_state_restored(),
        _global_hooks_muted(),
        _modules_restored(),
        _optimizers_refused(),
        torch.compiler.set_stance("force_eager"),  # compiled kernels would go around the fake tensors
        # Only the innermost hooks apply, so these keep the probe out of an enclosing checkpoint.
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
        _Sandbox() as sandbox,
        _StandIns(sandbox) as stand_ins,
    ):
        result = branch()
        if not stand_ins.failed:  # else the branch caught our failure, and took a path that real tensors would not
            return result
    return UNKNOWN


class _Sandbox(FakeTensorMode):
    """Fake tensors, without the ways in which they still reach real memory or other workers."""

    def __init__(self) -> None:
        super().__init__(allow_fallback_kernels=False)
        self._allow_unsafe_data_ptr_access = False  # a hand-written kernel would be launched on a null pointer

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> object:
        if "c10d" in func.namespace:
            raise RuntimeError("a probe enters no collective")
        # TorchScript goes around _StandIns, and fake mode really runs `add_` and its kin on real tensors.
        if func._schema.is_mutable and isinstance(args[0], Tensor) and not isinstance(args[0], FakeTensor):
            raise RuntimeError("a probe writes to no real tensor")
        return super().dispatch(func, types, args, kwargs)


class _StandIns(TorchFunctionMode):
    """Swaps real tensors for fakes before autograd and autocast see them.

    Fake mode alone acts below those two, so a real tensor would still get a new version or history from an
    in-place operator, and a fake copy in autocast's weight cache.
    """

    def __init__(self, sandbox: _Sandbox) -> None:
        self.sandbox = sandbox
        self.failed = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            if func in (Tensor.backward, torch.autograd.backward, torch.autograd.grad):
                raise RuntimeError("a probe runs no backward: a custom Function can link it to the real graph")
            args, kwargs = tree_map_only(Tensor, self._fake, (args, kwargs or {}))
            return func(*args, **kwargs)
        except Exception:
            self.failed = True
            raise

    def _fake(self, tensor: Tensor) -> Tensor:
        if nn.parameter.is_lazy(tensor):
            raise RuntimeError("a probe initialises no lazy module")
        return tensor if is_fake(tensor) else self.sandbox.from_tensor(tensor)


@contextlib.contextmanager
def _global_hooks_muted() -> Iterator[None]:
    """Hides the probe from those who watch every module call, as `recompute_grad` does to copy buffers."""
    thread = threading.get_ident()

    def muted(hook: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: None if threading.get_ident() == thread else hook(*args)

    registries = module_hooks._global_forward_pre_hooks, module_hooks._global_forward_hooks
    saved = [(registry, key, hook) for registry in registries for key, hook in list(registry.items())]
    for registry, key, hook in saved:
        registry[key] = muted(hook)
    try:
        yield
    finally:
        for registry, key, hook in saved:
            if key in registry:
                registry[key] = hook


@contextlib.contextmanager
def _modules_restored() -> Iterator[None]:
    """Undoes `eval()`, `to(...)`, `self.cache[key] = ...` and the like on every module that this thread touches.

    No hook fires before all of those, so attribute access itself is watched, as torch.fx does while it traces.
    """
    thread = threading.get_ident()
    saved: dict[int, tuple[Any, Any]] = {}

    def remember_then_get(module: nn.Module, name: str) -> Any:
        attributes = object.__getattribute__(module, "__dict__")
        if id(attributes) not in saved and threading.get_ident() == thread:
            for box in attributes, *attributes.values():  # buffers and parameters live in dicts too
                if isinstance(box, dict | list):
                    saved.setdefault(id(box), (box, box.copy()))
        return object.__getattribute__(module, name)

    def identities(box: Any) -> list[Any]:
        return [(key, id(item)) for key, item in (box.items() if isinstance(box, dict) else enumerate(box))]

    try:
        with mock.patch.object(nn.Module, "__getattribute__", remember_then_get):
            yield
    finally:
        for box, before in saved.values():
            if identities(box) != identities(before):  # the caller may be iterating over one that did not change
                box.clear()
                (box.update if isinstance(box, dict) else box.extend)(before)


@contextlib.contextmanager
def _optimizers_refused() -> Iterator[None]:
    thread = threading.get_ident()

    def refuse(*_: object) -> None:
        if threading.get_ident() == thread:
            raise RuntimeError("a probe steps no optimizer or scheduler, whose state would really change")

    def refuse_or_set(scheduler: LRScheduler, name: str, value: object) -> None:
        refuse()
        object.__setattr__(scheduler, name, value)

    # Schedulers have no hook and many a `step` of their own, but each counts its steps before it sets a rate.
    with register_optimizer_step_pre_hook(refuse), mock.patch.object(LRScheduler, "__setattr__", refuse_or_set):
        yield


@contextlib.contextmanager
def _random_state_restored() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Fake tensors log a traceback for each operator that fails, which in a probe is no news."""
    logger = logging.getLogger(FakeTensorMode.__module__)
    disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.disabled = disabled
