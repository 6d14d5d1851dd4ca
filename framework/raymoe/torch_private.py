"""Every use of what PyTorch keeps private, each for a guarantee that its public API cannot give.

tests/test_torch_private.py fails when one moves. Most are looked up only when called, so that a move in a later
PyTorch breaks one feature and not the import. The one other is `Router._apply`, an override that torch's RNNs use too.
"""

import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

pytree = _pytree  # the only walk of nests that knows the containers which other libraries register


def version(tensor: Tensor) -> int:
    """Counts changes in place. Autograd leaves checking it to whoever hooks its saved tensors."""
    return tensor._version


def base(tensor: Tensor) -> Tensor:
    """What a view is a view of, or else the tensor itself."""
    return tensor if tensor._base is None else tensor._base


def backward_retains_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def compiler_is_imported() -> bool:
    """Until then nothing is compiled, and `set_stance` would spend seconds on the import."""
    return "torch._dynamo" in sys.modules


def place_in_file(name: str, offset: int, length: int) -> object:
    """What `dcp.load` needs in a checkpoint's `.metadata`. raymoe itself reads index.json."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(name, offset, length)


def innermost_function_mode() -> object:
    return torch.overrides._get_current_function_mode()


# The rest is for the probe of `cond`.


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def in_fake_mode() -> bool:
    return torch._guards.active_fake_mode() is not None


def dispatch_modes_disabled() -> AbstractContextManager[Any]:
    return torch.utils._python_dispatch._disable_current_modes()


@contextmanager
def fake_tensors() -> Iterator[Callable[[Tensor], Tensor]]:
    """Fake mode, without the ways in which it still reaches real memory or other ranks. Yields a maker of fakes."""
    fakes = torch._subclasses.fake_tensor

    class Sandbox(fakes.FakeTensorMode):
        def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> object:
            if "c10d" in func.namespace:
                raise RuntimeError("a probe enters no collective")
            # TorchScript goes around function modes, and fake mode really runs `add_` and its kin on real tensors.
            if func._schema.is_mutable and isinstance(args[0], Tensor) and not is_fake(args[0]):
                raise RuntimeError("a probe writes to no real tensor")
            return super().dispatch(func, types, args, kwargs)

    sandbox = Sandbox(allow_fallback_kernels=False)
    sandbox._allow_unsafe_data_ptr_access = False  # a hand-written kernel would be launched on a null pointer
    logger = logging.getLogger(fakes.__name__)  # it logs a traceback for each operator that fails
    disabled, logger.disabled = logger.disabled, True
    try:
        with sandbox:
            yield lambda tensor: tensor if fakes.is_fake(tensor) else sandbox.from_tensor(tensor)
    finally:
        logger.disabled = disabled


@contextmanager
def global_module_hooks_muted() -> Iterator[None]:
    """In this thread, and only those that are registered by now."""
    thread, hooks = threading.get_ident(), torch.nn.modules.module

    def muted(hook: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: None if threading.get_ident() == thread else hook(*args)

    registries = hooks._global_forward_pre_hooks, hooks._global_forward_hooks
    saved = [(registry, key, hook) for registry in registries for key, hook in list(registry.items())]
    for registry, key, hook in saved:
        registry[key] = muted(hook)
    try:
        yield
    finally:
        for registry, key, hook in saved:
            if key in registry:
                registry[key] = hook


@contextmanager
def attribute_hook(cls: type, method: str, hook: Callable[[Any], None]) -> Iterator[None]:
    """Calls `hook(instance)` before this thread's `__getattribute__` or `__setattr__` on any instance of `cls`.

    This is the one patch. PyTorch has no hook for a change to a module or a scheduler, and torch.fx does the same.
    """
    thread, own, original = threading.get_ident(), method in vars(cls), getattr(cls, method)

    def hooked(instance: object, *args: object) -> object:
        if threading.get_ident() == thread:
            hook(instance)
        return original(instance, *args)

    setattr(cls, method, hooked)
    try:
        yield
    finally:
        if own:  # a probe within a probe
            setattr(cls, method, original)
        else:
            delattr(cls, method)
