"""Reversible residual layers (Gomez et al., 2017), made exact by holding the two streams as integers."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from raymoe import torch_private
from raymoe.autodiff.recompute import Rerun, fingerprint, uncached_autocast

Branch = Callable[..., Tensor]

_LARGEST = 2.0**62  # the sum of two values below this cannot wrap


def rev_block(
    x1: Tensor,
    x2: Tensor,
    f: Branch | Sequence[Branch],
    g: Branch | Sequence[Branch],
    num_layers: int = 1,
    f_side_input: Sequence[Tensor] | None = None,
    g_side_input: Sequence[Tensor] | None = None,
    is_training: bool = True,
) -> tuple[Tensor, Tensor]:
    """Applies `y1 = x1 + f(x2)`, then `y2 = x2 + g(y1)`, `num_layers` times, and keeps no layer's activations.

    `f` and `g` are callables, or lists with one for each layer. With side inputs the call is `f(x, side_inputs)`.
    `is_training=False` computes the same under ordinary autograd, and gives the same bits. If a stream meets a NaN,
    an infinity or a value beyond its range (2^30; 2^18 in fp64), both outputs and their gradients are NaN.
    """
    if num_layers < 0:
        raise ValueError(f"num_layers={num_layers} must be at least 0.")
    if not (x1.is_floating_point() and x2.is_floating_point()):
        raise TypeError(f"x1 and x2 must be float tensors, not {x1.dtype} and {x2.dtype}.")
    pairs = zip(_branches("f", f, num_layers, f_side_input), _branches("g", g, num_layers, g_side_input), strict=True)
    streams = _Stream(x1), _Stream(x2)
    tape = _Tape(streams) if is_training and torch.is_grad_enabled() else None
    with uncached_autocast():
        for layer, pair in enumerate(pairs):
            for side, branch in enumerate(pair):
                name, target, source = f"{'fg'[side]} of layer {layer}", streams[side], streams[1 - side].value
                version = _version(source)
                update = tape.record(name, branch, source) if tape else branch(source)
                if _version(source) != version:
                    raise ValueError(f"{name} changed its input in place. That is the other stream: clone it first.")
                if not isinstance(update, Tensor):
                    raise TypeError(f"{name} must return a tensor, not {type(update).__name__}.")
                if not _broadcasts(update.shape, target.value.shape):
                    raise ValueError(
                        f"{name} returned shape {tuple(update.shape)}, but x{side + 1} has {tuple(target.value.shape)}."
                    )
                target.add(update)
    loud = torch.where(streams[0].in_range & streams[1].in_range, 1.0, torch.nan)
    return streams[0].value * loud, streams[1].value * loud


def _branches(name: str, given: Any, layers: int, side_input: Sequence[Tensor] | None) -> list[Branch]:
    branches = list(given) if isinstance(given, Sequence | nn.ModuleList) else [given] * layers
    if len(branches) != layers:
        raise ValueError(f"{name} has {len(branches)} entries, but num_layers={layers}.")
    if not all(map(callable, branches)):
        raise TypeError(f"{name} must be a callable, or a list of them.")
    if side_input is None or len(side_input) == 0:
        return branches
    return [functools.partial(_with_side_input, branch, tuple(side_input)) for branch in branches]


def _with_side_input(branch: Branch, side_input: Sequence[Tensor], x: Tensor) -> Tensor:
    return branch(x, list(side_input))


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else torch_private.version(tensor)


def _broadcasts(shape: torch.Size, onto: torch.Size) -> bool:
    return len(shape) <= len(onto) and all(a in (1, b) for a, b in zip(shape[::-1], onto[::-1], strict=False))


class _Grid:
    """The values that a stream of one float type can take."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        # A constant of the type: fine enough for inputs of scale 0.02, and in fp64 for finite differences.
        self._step = 2.0**-44 if dtype == torch.float64 else 2.0**-32
        self._wide = torch.promote_types(dtype, torch.float32)

    def round(self, x: Tensor) -> Tensor:
        return (x.detach().to(self._wide) * (1 / self._step)).round_().to(torch.int64)

    def decode(self, integers: Tensor) -> Tensor:
        return integers.to(self._wide).mul_(self._step).to(self.dtype)

    def holds(self, x: Tensor) -> Tensor:
        """False for a NaN, an infinity or too large a value, which the integers would hide."""
        if not x.numel():
            return x.new_ones((), dtype=torch.bool)
        low, high = x.detach().aminmax()
        return torch.maximum(-low, high).to(self._wide) < _LARGEST * self._step


class _Stream:
    """A residual stream as integers, so that `(x + f) - f` is exactly x. Floats of its values carry the gradient."""

    def __init__(self, x: Tensor) -> None:
        self.grid = _Grid(x.dtype)
        self.integers = self.grid.round(x)
        self.value: Tensor = _StraightThrough.apply(self, x)
        self.in_range = self.grid.holds(x)

    def add(self, update: Tensor) -> None:
        self.integers += self.grid.round(update)
        self.value = _StraightThrough.apply(self, self.value, update)
        self.in_range = self.in_range & self.grid.holds(update) & self.grid.holds(self.value)


class _StraightThrough(torch.autograd.Function):
    """The stream's value, with the gradient of the plain sum of `terms`."""

    @staticmethod
    def forward(ctx: Any, stream: _Stream, *terms: Tensor) -> Tensor:
        return stream.grid.decode(stream.integers)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *[grad] * (len(ctx.needs_input_grad) - 1)


@dataclass(frozen=True)
class _Step:
    branch: Branch
    rerun: Rerun
    source_needs_grad: bool
    before: Tensor  # the fingerprint of the stream that the step added to


class _Tape:
    """The steps of one forward, and the integers that it ended with. Backward undoes the steps, last first."""

    def __init__(self, streams: tuple[_Stream, _Stream]) -> None:
        self._grids = [stream.grid for stream in streams]
        self._final = [stream.integers for stream in streams]  # forward goes on adding to these in place
        self._steps: list[_Step] = []
        self._undone: int | None = None  # `_integers` are the streams before this step
        self._integers: list[Tensor] = []

    def record(self, name: str, branch: Branch, source: Tensor) -> Tensor:
        index, rerun = len(self._steps), Rerun(name, branch)
        self._steps.append(_Step(branch, rerun, source.requires_grad, fingerprint(self._final[index % 2])))
        update = rerun.first(lambda: branch(source), lambda: self._rewind(index))
        if isinstance(update, Tensor) and update.grad_fn is not None and update is not source:
            self._rewind_before(update, index)
        return update

    def _rewind_before(self, update: Tensor, index: int) -> None:
        """A branch may hold collectives, so every worker must rerun it at the same point: just before its backward."""

        def rewind(_grad: Tensor) -> None:
            # A branch that stores a loss closes a cycle through the graph, where the collector cannot see it.
            if not torch_private.backward_retains_graph():
                hook.remove()
            if self._undone != index:
                self._rewind(index)

        hook = update.register_hook(rewind)

    def _rewind(self, index: int) -> None:
        if self._undone is None or self._undone <= index:
            self._undone, self._integers = len(self._steps), list(self._final)
        while self._undone > index:
            if self._undone < len(self._steps):
                self._steps[self._undone].rerun.release()
            self._undo(self._undone - 1)
            self._undone -= 1
        if index == 0:
            self._integers = []

    def _undo(self, index: int) -> None:
        step, side = self._steps[index], index % 2
        source = self._grids[1 - side].decode(self._integers[1 - side]).requires_grad_(step.source_needs_grad)
        update = step.rerun.again(lambda: step.branch(source))
        rebuilt = self._integers[side] - self._grids[side].round(update)
        step.rerun.expect_equal(fingerprint(rebuilt), step.before)
        self._integers[side] = rebuilt
