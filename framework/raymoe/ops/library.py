"""Builds csrc/ for this processor, once for each user, and calls them. A call releases the GIL."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from raymoe.config import ConfigError
from raymoe.storage import StoragePath, node_scratch

SOURCES = Path(__file__).parent / "csrc"
FLAGS = "-O3 -march=native -ffp-contract=fast -fno-trapping-math -fno-math-errno -fopenmp-simd -shared -fPIC"
NOT_X86 = "it needs an x86 processor with AVX2"

_told: set[str] = set()


@functools.cache
def build(flags: str = FLAGS) -> ctypes.CDLL | str:
    """The library, or the reason why there is none."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return NOT_X86
    compiler = [*shlex.split(os.environ.get("CC") or "cc"), *flags.split()]
    try:
        with tempfile.TemporaryDirectory(prefix="raymoe-") as folder:
            library = (_cache() or StoragePath(folder)) / f"{_digest(compiler)}.so"
            if not library.exists():
                built, sources = Path(folder, "native.so"), sorted(SOURCES.glob("*.c"))
                subprocess.run([*compiler, *sources, "-lm", "-o", built], check=True, capture_output=True)
                library.write_bytes(built.read_bytes())
            return ctypes.CDLL(str(library))
    except OSError as error:
        return f"it needs a C compiler ({error})"
    except subprocess.CalledProcessError as error:
        said = error.stderr.decode(errors="replace").splitlines()
        cause = next((line for line in said if "error" in line), said[-1] if said else f"exit code {error.returncode}")
        return f"it needs a C compiler, and {compiler[0]} failed ({cause.strip()[:300]})"


def _cache() -> StoragePath | None:
    """None where another user could have put code there. Each process then builds its own."""
    try:
        scratch = node_scratch()
    except ConfigError:
        return None
    return None if scratch.stat().st_mode & 0o022 else StoragePath(scratch / "kernels")


def _digest(compiler: list[str]) -> str:
    """The compiler's macros name its version and the processor's instructions, so machines may share a TMPDIR."""
    macros = subprocess.run([*compiler, "-dM", "-E", "-x", "c", os.devnull], check=True, capture_output=True).stdout
    sources = [path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]"))]
    inputs = compiler, sorted(macros.splitlines()), platform.libc_ver(), sources
    return hashlib.sha256(repr(inputs).encode()).hexdigest()


def available() -> bool:
    if notice := complaint():
        warnings.warn(notice, stacklevel=2)
    return not isinstance(build(), str)


def complaint() -> str | None:
    """What went wrong with the build, the first time that it is asked."""
    built = build()
    if isinstance(built, str) and built != NOT_X86:
        text = f"The fast CPU kernels are off, and PyTorch's operators stand in: building them failed, as {built}."
    elif not isinstance(built, str) and _bf16_kind(built) < 0:
        text = "This CPU's bf16 instructions failed raymoe's check, so products in bf16 run at the speed of fp32."
    else:
        return None
    known = text in _told
    _told.add(text)
    return None if known else text


@functools.cache
def _bf16_kind(built: ctypes.CDLL) -> int:
    return built.choose_bf16()


def has_bf16() -> bool:
    return not isinstance(built := build(), str) and _bf16_kind(built) > 0


def blas_is_faster() -> bool:
    """For large fp32 products. PyTorch's BLAS is Intel's, which takes its fastest code only on their processors."""
    return isinstance(built := build(), str) or bool(built.is_intel())


def reads(*tensors: Tensor, types: tuple[torch.dtype, ...] = (torch.float32,)) -> bool:
    """By exact class, since a fake or sharded tensor has no memory of its own to point at."""
    if torch.compiler.is_compiling():
        return False
    return all(type(t) in (Tensor, nn.Parameter) and t.is_cpu and t.dtype in types for t in tensors) and available()


def call(name: str, *arguments: int | float | Tensor | None) -> None:
    """Passes an int as int64_t, a float as float, a tensor as the address of its data, and None as NULL."""
    getattr(build(), name)(*map(_to_c, arguments))


def _to_c(value: int | float | Tensor | None) -> object:
    if isinstance(value, Tensor):
        return ctypes.c_void_p(value.data_ptr())
    if isinstance(value, int):
        return ctypes.c_int64(value)
    return None if value is None else ctypes.c_float(value)
