"""The machine under a worker: its allocator, and its peak rate."""

import ctypes
import functools
import platform
import time

import torch

from raymoe.config.hardware import gpu_named
from raymoe.ops import library
from raymoe.ops.linear import matmul

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -2, -3, -4


def tune_allocator(sharded: bool) -> None:
    """For speed, unless weights are sharded: FSDP's buffers fragment a heap until sharding saves nothing."""
    if not sharded:
        keep_freed_memory()
    elif platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**20)


def keep_freed_memory() -> None:
    """By default glibc returns each large tensor to the kernel, and a CPU step then spends its time on page faults."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        libc.mallopt(_M_TOP_PAD, 2**26)  # other threads' arenas come in heaps of this size, and only this keeps them


def peak_flops(device: torch.device, precision: str) -> float:
    """The maker's bf16 figure for a known GPU. Otherwise the best of a few dense matmuls."""
    if device.type == "cuda" and precision == "bf16" and (gpu := gpu_named(torch.cuda.get_device_name(device))):
        return gpu.tflops * 1e12
    size, wide = 4096 if device.type == "cuda" else 768, torch.float64 if precision == "fp64" else torch.float32
    a, b = torch.randn(2, size, size, generator=torch.Generator(device).manual_seed(0), dtype=wide, device=device)
    products = [functools.partial(torch.mm, a, b), functools.partial(matmul, a, b, in_bf16=precision == "bf16")]
    if precision == "bf16" and (device.type == "cuda" or library.has_bf16()):
        products.append(functools.partial(torch.mm, a.bfloat16(), b.bfloat16()))
    seconds = []
    for product in 4 * products:
        start = time.perf_counter()
        with torch.no_grad():
            product()[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)
