"""What the GPU paths share: when Triton's kernels can run, and copies for which the host need not wait."""

import functools
import os
import shutil
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from raymoe.torch_private import is_fake, version


def generation(device: torch.device) -> int:
    """8 for Ampere, 9 for Hopper, and 0 for what is no GPU."""
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0


@functools.cache
def has_triton(device: torch.device) -> bool:
    """It builds its launchers with a C compiler."""
    compilers = filter(None, (os.environ.get("CC"), "gcc", "clang"))
    return generation(device) >= 8 and bool(find_spec("triton")) and any(map(shutil.which, compilers))


def fuses(x: Tensor) -> bool:
    return not torch.compiler.is_compiling() and x.is_cuda and x.dtype != torch.float64 and has_triton(x.device)


def launch(kernel: Any, programs: int, first: Tensor, /, *rest: object, **options: int | None) -> None:
    if programs and not is_fake(first):  # `cond` probes a branch for its shapes, with no memory behind them
        with torch.cuda.device_of(first):  # Triton launches on the current device, wherever the tensors are
            kernel[(programs,)](first, *rest, **options)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """From the host. `on_host` gives the original back."""
    if device.type != "cuda":
        return tensor.to(device)
    return _remember(tensor.pin_memory().to(device, non_blocking=True), tensor)


def on_host(tensor: Tensor) -> Tensor:
    """This waits for the GPU, but only once for a tensor, and never for one from `to_device`."""
    if not tensor.is_cuda:
        return tensor
    known, original = vars(tensor).get("_on_host", (None, None))
    if original is None or known != version(tensor):
        _remember(tensor, original := tensor.cpu())
    return original


def _remember(tensor: Tensor, original: Tensor) -> Tensor:
    if not tensor.is_inference():  # which has no version, to show a change
        vars(tensor)["_on_host"] = version(tensor), original
    return tensor
