"""Everything but its arguments that decides what a function computes, recorded so that it can run the same again."""

import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any, TypeVar
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import _cur_sdpa_kernel_backends, sdpa_kernel
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

Function = TypeVar("Function", bound=Callable[..., Any])

_SMALL_BUFFER = 2**14  # elements; more than any norm's running statistics


def stateless(function: Function) -> Function:
    """Declares that a function changes no buffer or mode and runs no backward, so it goes unwatched and may compile."""
    vars(function)["_stateless"] = True
    return function


class Conditions:
    """Random state, autocast, attention kernels, and the mode and buffers of each module that is called or held."""

    def __init__(self, function: Callable[..., Any], arguments: Iterable[object] = ()) -> None:
        self.stateless = getattr(function, "_stateless", False)
        # No hook sees a module whose method is called directly.
        self._held = [] if self.stateless else [m for m in (*_holds(function), *arguments) if isinstance(m, nn.Module)]

    @contextmanager
    def recording(self) -> Iterator[None]:
        self._gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        self._random = torch.get_rng_state(), [torch.cuda.get_rng_state(gpu) for gpu in self._gpus]
        self._autocast, self._attention = _autocast_state(), _cur_sdpa_kernel_backends()
        self._modules: dict[nn.Module, tuple[bool, dict[str, Tensor]]] = {}
        thread = threading.get_ident()

        def note(module: nn.Module, _args: Any = None) -> None:
            if threading.get_ident() == thread and module not in self._modules:
                buffers = {
                    name: b.clone() for name, b in module.named_buffers(recurse=False) if not nn.parameter.is_lazy(b)
                }
                self._modules[module] = module.training, buffers

        for module in self._held:
            note(module)
        with uncached_autocast(), ExitStack() as stack:
            if not self.stateless:
                stack.enter_context(_uncompiled())
                stack.enter_context(register_module_forward_pre_hook(note))
            yield
        # A large constant is not worth a copy for each call. A small one may be statistics that a later call moves.
        for module, (_, buffers) in self._modules.items():
            for name, before in list(buffers.items()):
                if before.numel() > _SMALL_BUFFER and torch.equal(before, module.get_buffer(name)):
                    del buffers[name]

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """Restores what was recorded, and afterwards leaves no trace: running statistics move once."""
        with ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(self._gpus))
            torch.set_rng_state(self._random[0])
            for gpu, state in zip(self._gpus, self._random[1], strict=True):
                torch.cuda.set_rng_state(state, gpu)
            for device, (enabled, dtype) in self._autocast.items():
                stack.enter_context(torch.autocast(device, dtype, enabled, cache_enabled=False))
            if self._attention != _cur_sdpa_kernel_backends():
                stack.enter_context(sdpa_kernel(self._attention))
            for module, (training, buffers) in self._modules.items():
                stack.callback(setattr, module, "training", module.training)
                module.training = training
                for name, before in buffers.items():
                    stack.callback(setattr, module, name, module.get_buffer(name))
                    setattr(module, name, before.clone())
            if not self.stateless:
                stack.enter_context(_uncompiled())
                fused = any(map(_may_fuse, self._modules))
                stack.enter_context(_spare_statistics_without_a_mode() if fused else _SpareRunningStatistics())
            yield


def _holds(function: Callable[..., Any]) -> Iterator[object]:
    """What a function is bound to or closes over."""
    if isinstance(function, functools.partial):
        for part in function.func, *function.args, *function.keywords.values():
            yield from (part, *_holds(part))
    yield getattr(function, "__self__", None)
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # a variable that has no value yet
            yield cell.cell_contents


def _may_fuse(module: nn.Module) -> bool:
    """These leave their fused inference kernel, and so round differently, under any TorchFunctionMode."""
    return isinstance(module, nn.MultiheadAttention | nn.TransformerEncoderLayer) and not module.training


def _uncompiled() -> AbstractContextManager[Any]:
    """Being watched differently, the two runs would compile to graphs that save their tensors in different orders."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def _autocast_state() -> dict[str, tuple[bool, torch.dtype]]:
    devices = ["cpu", "cuda"] if torch.cuda.is_initialized() else ["cpu"]
    return {device: (torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in devices}


@contextmanager
def uncached_autocast() -> Iterator[None]:
    """With autocast's cache, a weight's cast would be part of whichever call happened to come first."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


class _SpareRunningStatistics(TorchFunctionMode):
    """Gives the functional norms copies of their running statistics, which may belong to no module."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.batch_norm or func is F.instance_norm:
            args = (args[0], *(None if statistic is None else statistic.clone() for statistic in args[1:3]), *args[3:])
            kwargs = kwargs | {
                name: kwargs[name].clone() for name in ("running_mean", "running_var") if kwargs.get(name) is not None
            }
        return func(*args, **kwargs)


@contextmanager
def _spare_statistics_without_a_mode() -> Iterator[None]:
    """The same, by wrapping the operators that the functional norms call. That reaches all threads, so it is rare."""
    threads = {threading.get_ident()}

    def spare(operator: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        if threading.get_ident() in threads:
            args = (
                *args[:3],
                *(None if statistic is None else statistic.clone() for statistic in args[3:5]),
                *args[5:],
            )
        return operator(*args, **kwargs)

    spared = {name: functools.partial(spare, getattr(torch, name)) for name in ("batch_norm", "instance_norm")}
    try:
        with mock.patch.multiple(torch, **spared):  # type: ignore[call-overload]
            yield
    finally:
        threads.clear()  # another thread may put this wrapper back
