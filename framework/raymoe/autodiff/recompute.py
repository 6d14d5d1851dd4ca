"""Activation checkpointing: an ordinary autograd graph without its saved tensors, which backward makes again.

The graph is the one that stored activations would give, node for node. So gradients are summed in the same order
and come out with the same bits, closed-over parameters and side outputs need no special care, and hooks fire once.
"""

import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from raymoe.config import TrainingError
from raymoe.torch_private import base, compiler_is_imported, in_fake_mode, innermost_function_mode, pytree, version

P = ParamSpec("P")
T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])

_SMALL_BUFFER = 2**14  # elements; more than any norm's running statistics
# A float is cut into integers narrower than the sums, or two flipped signs would wrap around and cancel.
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int32}
_ANSWERS: ContextVar[Callable[[Callable[[], Any]], Any] | None] = ContextVar("what a rerun is told", default=None)
_CHECKS: ContextVar[list[tuple[Tensor, str]] | None] = ContextVar("checks of reruns", default=None)


def recompute_grad(fn: Callable[P, T]) -> Callable[P, T]:
    """Makes `fn` keep only its inputs for backward. Its outputs and gradients stay the same, bit for bit."""
    if not callable(fn):
        raise TypeError(f"recompute_grad needs a callable, not {type(fn).__name__}.")

    @functools.wraps(fn, updated=())
    def recomputed(*args: P.args, **kwargs: P.kwargs) -> T:
        if not torch.is_grad_enabled():
            return fn(*args, **kwargs)
        leaves, nest = pytree.tree_flatten((args, kwargs))
        # Autograd cannot save a tensor from inference mode, so such a one stays among the leaves.
        places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and not leaf.is_inference()]
        inputs = _Inputs.apply(torch.empty(0, requires_grad=True), *(leaves[place] for place in places))
        for place in places:
            leaves[place] = None
        rerun = Rerun(getattr(fn, "__name__", type(fn).__name__), fn, leaves)

        def run_again() -> None:
            filled = list(leaves)
            for place, tensor in zip(places, inputs.grad_fn.saved_tensors, strict=True):
                filled[place] = tensor
            same_args, same_kwargs = pytree.tree_unflatten(filled, nest)
            again = _fingerprints(rerun.again(lambda: fn(*same_args, **same_kwargs)))
            if len(again) != len(first):
                raise rerun.differs()
            for pair in zip(again, first, strict=True):
                rerun.expect_equal(*pair)

        result = rerun.first(lambda: fn(*args, **kwargs), run_again)
        first = _fingerprints(result)
        return result

    return recomputed


def stateless(function: Function) -> Function:
    """Declares that a function changes no buffer or mode and runs no backward, so it goes unwatched and may compile."""
    vars(function)["_stateless"] = True
    return function


def once(ask: Callable[[], T]) -> T:
    """A rerun gets what the first run got, and does not `ask`: for what would make the host wait for a GPU."""
    answer = _ANSWERS.get()
    return ask() if answer is None or in_fake_mode() else answer(ask)


@contextmanager
def checking_later() -> Iterator[Callable[[], None]]:
    """Reruns on a GPU do not wait for their checks. Call the result after the block, and after any host sync."""
    checks: list[tuple[Tensor, str]] = []
    outcomes: list[Tensor] = []

    def check() -> None:
        for same, (_, name) in zip(outcomes[0].tolist() if checks else (), checks, strict=True):
            if not same:
                raise _differs(name)

    with _set(_CHECKS, checks):
        yield check
    outcomes += [torch.stack([same for same, _ in checks]).to("cpu", non_blocking=True)] if checks else []


@contextmanager
def _set(variable: ContextVar[Any], value: object) -> Iterator[None]:
    before = variable.set(value)
    try:
        yield
    finally:
        variable.reset(before)


def fingerprint(tensor: Tensor) -> Tensor:
    """Wrapping sums of the bits along rows and along columns, weighted by place, so that moved values show too."""
    tensor = tensor.detach().to_dense()
    tensor = torch.atleast_2d(torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor)
    if tensor.is_floating_point():
        tensor = tensor.unsqueeze(-1).view(_INTEGERS[tensor.element_size()]).flatten(-2)
    bits = tensor.flatten(0, -2).long()
    sums = torch.cat([bits.sum(0), bits.sum(1)])
    return (sums * torch.arange(1, 2 * len(sums) + 1, 2, device=sums.device)).sum()


def _fingerprints(result: Any) -> list[Tensor]:
    return [fingerprint(tensor) for tensor in _tensors(result) if tensor.requires_grad]


def _tensors(nest: Any) -> Iterator[Tensor]:
    for leaf in pytree.tree_leaves(nest):
        if isinstance(leaf, Tensor):
            yield leaf
        elif dataclasses.is_dataclass(leaf):
            yield from _tensors([getattr(leaf, field.name, None) for field in dataclasses.fields(leaf)])


class _Inputs(torch.autograd.Function):
    """Saves tensors as autograd does, so that a change in place is caught, and an enclosing rerun can drop them."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return torch.empty_like(leaf)


class Rerun:
    """One call of a function, in forward and again in backward."""

    def __init__(self, name: str, function: Callable[..., Any], arguments: Iterable[object] = ()) -> None:
        self.name = name
        self._conditions = _Conditions(function, arguments)
        self._expected: list[tuple[torch.Size, torch.dtype, int | None]] = []
        self._remade: dict[int, tuple[Tensor, int]] = {}
        self._answers: list[Any] = []
        self._checks = _CHECKS.get()

    def first(self, call: Callable[[], Any], on_missing: Callable[[], None]) -> Any:
        """Runs `call`. When backward needs one of its tensors, `on_missing` must bring about `again`."""
        during_call: list[tuple[Tensor, int]] = []  # for a backward that `call` runs itself

        def pack(tensor: Tensor) -> int:
            if not self._conditions.stateless:
                during_call.append((tensor.detach(), version(tensor)))
            self._expected.append(_describe(tensor))
            return len(self._expected) - 1

        def unpack(index: int) -> Tensor:
            if not during_call and index not in self._remade:
                on_missing()
            tensor, saved_version = during_call[index] if during_call else self._remade.pop(index)
            if version(tensor) != saved_version:
                raise TrainingError(f"{self.name} changes in place a tensor that its own backward needs.")
            return tensor

        outer = _ANSWERS.get()

        def answer(ask: Callable[[], Any]) -> Any:
            self._answers.append(outer(ask) if outer else ask())
            return self._answers[-1]

        try:
            with self._conditions.recording(), saved_tensors_hooks(pack, unpack), _set(_ANSWERS, answer):
                return call()
        finally:
            during_call.clear()

    def again(self, call: Callable[[], Any]) -> Any:
        """Runs `call` as it ran the first time, and keeps its tensors until backward takes them."""
        remade: list[tuple[Tensor, int]] = []
        found: list[tuple[torch.Size, torch.dtype, int | None]] = []

        def pack(tensor: Tensor) -> int:
            remade.append((tensor.detach(), version(tensor)))
            found.append(_describe(tensor))
            return len(remade) - 1

        answers = iter(self._answers)

        def answer(_ask: Callable[[], Any]) -> Any:
            for each in answers:
                return each
            raise self.differs()

        hooks = saved_tensors_hooks(pack, lambda at: remade[at][0])
        with torch.enable_grad(), self._conditions.replaying(), hooks, _set(_ANSWERS, answer):
            result = call()
        if [entry[:2] for entry in found] != [entry[:2] for entry in self._expected]:
            raise self.differs()
        if found != self._expected:
            raise TrainingError(f"A parameter of {self.name} was changed in place between forward and backward.")
        self._remade = dict(enumerate(remade))
        remade.clear()  # the second graph may outlive this call, and must not hold the tensors
        return result

    def release(self) -> None:
        self._remade = {}

    def expect_equal(self, again: Tensor, first: Tensor) -> None:
        """Of two fingerprints."""
        if self._checks is not None and again.is_cuda:
            self._checks.append((again == first, self.name))
        elif not torch.equal(again, first):
            raise self.differs()

    def differs(self) -> TrainingError:
        return _differs(self.name)


def _differs(name: str) -> TrainingError:
    return TrainingError(
        f"{name} gave a different result when it ran again in backward, so its gradients would be wrong."
        " It must be deterministic, and draw random numbers only from torch's default generators."
    )


def _describe(tensor: Tensor) -> tuple[torch.Size, torch.dtype, int | None]:
    return tensor.shape, tensor.dtype, version(tensor) if isinstance(base(tensor), nn.Parameter) else None


class _Conditions:
    """All but its arguments that decides what a function computes, recorded so that it can run the same again.

    That is random state, autocast, attention kernels, and the mode and buffers of each module that is called or held.
    """

    def __init__(self, function: Callable[..., Any], arguments: Iterable[object] = ()) -> None:
        self.stateless = getattr(function, "_stateless", False)
        # No hook sees a module whose method is called directly.
        self._held = [] if self.stateless else [m for m in (*_holds(function), *arguments) if isinstance(m, nn.Module)]

    @contextmanager
    def recording(self) -> Iterator[None]:
        self._gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        self._random = torch.get_rng_state(), [torch.cuda.get_rng_state(gpu) for gpu in self._gpus]
        self._autocast, self._attention = _autocast_state(), _attention_backends()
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
        # On a GPU, finding out would cost more.
        for module, (_, buffers) in self._modules.items():
            for name, before in list(buffers.items()):
                if (
                    before.numel() > _SMALL_BUFFER
                    and not before.is_cuda
                    and torch.equal(before, module.get_buffer(name))
                ):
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
            if self._attention != _attention_backends():
                stack.enter_context(sdpa_kernel(self._attention))
            for module, (training, buffers) in self._modules.items():
                stack.callback(setattr, module, "training", module.training)
                module.training = training
                for name, before in buffers.items():
                    stack.callback(setattr, module, name, module.get_buffer(name))
                    setattr(module, name, before.clone())
            if not self.stateless:
                stack.enter_context(_uncompiled())
                stack.enter_context(_running_statistics_spared())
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


def _uncompiled() -> AbstractContextManager[Any]:
    """Being watched differently, the two runs would compile to graphs that save their tensors in different orders."""
    return torch.compiler.set_stance("force_eager") if compiler_is_imported() else nullcontext()


def _autocast_state() -> dict[str, tuple[bool, torch.dtype]]:
    devices = ["cpu", "cuda"] if torch.cuda.is_initialized() else ["cpu"]
    return {device: (torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in devices}


def _attention_backends() -> list[SDPBackend]:
    flags = torch.backends.cuda  # they hold for the CPU too
    enabled = {
        SDPBackend.CUDNN_ATTENTION: flags.cudnn_sdp_enabled(),
        SDPBackend.FLASH_ATTENTION: flags.flash_sdp_enabled(),
        SDPBackend.EFFICIENT_ATTENTION: flags.mem_efficient_sdp_enabled(),
        SDPBackend.MATH: flags.math_sdp_enabled(),
    }
    return [backend for backend, on in enabled.items() if on]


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
def _running_statistics_spared() -> Iterator[None]:
    """The mode steps aside in PyTorch's transformer layers, which under any mode leave their fused inference kernel."""
    thread = threading.get_ident()
    left: list[int] = []  # for each such call in progress, how many modes it left

    def may_fuse(module: nn.Module) -> bool:
        layer = isinstance(module, nn.MultiheadAttention | nn.TransformerEncoderLayer | nn.TransformerEncoder)
        return layer and not module.training and threading.get_ident() == thread

    def leave(module: nn.Module, *_: object) -> None:
        if may_fuse(module):
            left.append(0)
            while isinstance(mode := innermost_function_mode(), _SpareRunningStatistics):
                mode.__exit__(None, None, None)
                left[-1] += 1

    def come_back(module: nn.Module, *_: object) -> None:
        if may_fuse(module):
            for _mode in range(left.pop()):
                _SpareRunningStatistics().__enter__()

    with (
        _SpareRunningStatistics(),
        register_module_forward_pre_hook(leave),
        register_module_forward_hook(come_back, always_call=True),
    ):
        yield
