"""An eager `cond`: one branch computes, and the other is probed to see what it would return."""

import contextlib
import dataclasses
import random
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from raymoe import torch_private

Branch = Callable[[], Any] | None

_UNKNOWN = object()
_PROBING = threading.RLock()  # a probe borrows process-wide settings, which two threads would hand back out of order


def cond(
    pred: Tensor | bool,
    true_fn: Branch = None,
    false_fn: Branch = None,
    name: str | None = None,
    *,
    check: bool = True,
    group: "dist.ProcessGroup | None" = None,
) -> Any:
    """Returns `true_fn()` if `pred` holds, else `false_fn()`. A branch of `None` returns `None`.

    With `check`, the other branch's Python also runs, on tensors without data, and `ValueError` is raised if it
    returns another nest. With `group`, `pred` holds on every worker if it holds on any. `name` labels that error.
    """
    for key, branch in ("true_fn", true_fn), ("false_fn", false_fn):
        if branch is not None and not callable(branch):
            raise TypeError(f"cond: {key} must be callable or None, not {type(branch).__name__}; wrap it in a lambda")
    if name is not None and not isinstance(name, str):
        raise TypeError(f"cond: name must be a string or None, not {type(name).__name__}")

    holds = _decide(pred, group)
    taken, other = (true_fn, false_fn) if holds else (false_fn, true_fn)
    result = None if taken is None else taken()

    # A cond that is itself being probed is checked when it really runs.
    if check and not torch.compiler.is_compiling() and not torch_private.in_fake_mode():
        ours, theirs = _nest(result), None if other is None else _probe(lambda: _nest(other()))
        if theirs is not _UNKNOWN and ours != theirs:
            if_true, if_false = (ours, theirs) if holds else (theirs, ours)
            raise ValueError(
                f"{name or 'cond'}: the return values of true_fn and false_fn are incompatible: {if_true} against "
                f"{if_false}. Return the same nest from both, or pass check=False"
            )
    return result


def _decide(pred: object, group: "dist.ProcessGroup | None") -> bool:
    if not isinstance(pred, bool | np.bool_):
        if not isinstance(pred, Tensor) or pred.dtype != torch.bool:
            kind = pred.dtype if isinstance(pred, Tensor) else type(pred).__name__
            raise TypeError(f"cond: pred must be a bool or a boolean tensor, not {kind}")
        if pred.numel() != 1:
            raise ValueError(f"cond: pred must have one element, not shape {tuple(pred.shape)}; try any() or all()")
    if group is None:
        return bool(pred)
    # The backend picks the device: if pred did, workers could post their votes to different backends.
    devices = [pair.split(":")[0] for pair in dist.get_backend_config(group).split(",")]
    votes = torch.as_tensor(pred).to("cpu" if "cpu" in devices else devices[0], torch.int32).reshape(1)
    dist.all_reduce(votes, group=group)
    return bool(votes)


def _nest(value: object) -> object:
    """The outline of a result. Shapes and types may differ between branches, so every leaf looks the same."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: _nest(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_nest(item) for item in value]
    return None if value is None else "value"


def _probe(branch: Callable[[], object]) -> object:
    """What `branch` returns on fake tensors, or `_UNKNOWN` if they cannot follow it. Real ones stay as they were."""
    with (
        contextlib.suppress(Exception),
        _PROBING,
        warnings.catch_warnings(action="ignore"),
        torch_private.dispatch_modes_disabled(),  # FLOP counters and selective checkpoints must not see the probe
        torch_private.global_module_hooks_muted(),  # nor may `recompute_grad`, which copies the buffers that it sees
        _random_state_restored(),
        _modules_restored(),
        _optimizers_refused(),
        torch.compiler.set_stance("force_eager"),  # compiled kernels would go around the fake tensors
        # Only the innermost hooks apply, so these keep the probe out of an enclosing checkpoint.
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
        torch_private.fake_tensors() as make_fake,
        _StandIns(make_fake) as stand_ins,
    ):
        result = branch()
        if not stand_ins.failed:  # else the branch caught our failure, and took a path that real tensors would not
            return result
    return _UNKNOWN


class _StandIns(TorchFunctionMode):
    """Swaps real tensors for fakes before autograd and autocast see them.

    Fake mode alone acts below those two, so a real tensor would still get a new version or history from an
    in-place operator, and a fake copy in autocast's weight cache.
    """

    def __init__(self, make_fake: Callable[[Tensor], Tensor]) -> None:
        self.make_fake = make_fake
        self.failed = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            if func in (Tensor.backward, torch.autograd.backward, torch.autograd.grad):
                raise RuntimeError("a probe runs no backward: a custom Function can link it to the real graph")
            args, kwargs = torch_private.pytree.tree_map_only(Tensor, self._fake, (args, kwargs or {}))
            return func(*args, **kwargs)
        except Exception:
            self.failed = True
            raise

    def _fake(self, tensor: Tensor) -> Tensor:
        if nn.parameter.is_lazy(tensor):
            raise RuntimeError("a probe initialises no lazy module")
        return self.make_fake(tensor)


@contextlib.contextmanager
def _modules_restored() -> Iterator[None]:
    """Undoes `eval()`, `to(...)`, `self.cache[key] = ...` and the like on every module that this thread touches."""
    saved: dict[int, tuple[Any, Any]] = {}

    def remember(module: nn.Module) -> None:
        attributes = object.__getattribute__(module, "__dict__")
        if id(attributes) not in saved:
            for box in attributes, *attributes.values():  # buffers and parameters live in dicts too
                if isinstance(box, dict | list):
                    saved.setdefault(id(box), (box, box.copy()))

    def identities(box: Any) -> list[Any]:
        return [(key, id(item)) for key, item in (box.items() if isinstance(box, dict) else enumerate(box))]

    try:
        with torch_private.attribute_hook(nn.Module, "__getattribute__", remember):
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

    # Schedulers have no hook and many a `step` of their own, but each counts its steps before it sets a rate.
    with register_optimizer_step_pre_hook(refuse), torch_private.attribute_hook(LRScheduler, "__setattr__", refuse):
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
