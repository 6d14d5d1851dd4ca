"""Builds csrc/ for this processor, once for each user, and calls them. A call releases the GIL."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from raymoe.config import ConfigError
from raymoe.storage import StoragePath, node_scratch

SOURCES = Path(__file__).parent / "csrc"
FLAGS = "-O3 -march=native -ffp-contract=fast -fno-trapping-math -fno-math-errno -fopenmp-simd -shared -fPIC"


@functools.cache
def build(flags: str = FLAGS) -> ctypes.CDLL | str:
    """The library, or the reason why there is none."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return "it needs an x86 processor with AVX2"
    compiler = [*shlex.split(os.environ.get("CC") or "cc"), *flags.split()]
    try:
        with tempfile.TemporaryDirectory(prefix="raymoe-") as folder:
            library = (_cache() or StoragePath(folder)) / f"{_digest(compiler)}.so"
            if not library.exists():
                built, sources = Path(folder, "native.so"), sorted(SOURCES.glob("*.c"))
                subprocess.run([*compiler, *sources, "-lm", "-o", built], check=True, capture_output=True)
                library.write_bytes(built.read_bytes())
            return ctypes.CDLL(str(library))
    except (OSError, subprocess.CalledProcessError) as error:
        return f"it needs a C compiler ({error})"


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
    return not isinstance(build(), str)


def call(name: str, *arguments: int | float | Tensor | None) -> None:
    """Passes an int as int64_t, a float as float, a tensor as the address of its data, and None as NULL."""
    getattr(build(), name)(*map(_to_c, arguments))


def _to_c(value: int | float | Tensor | None) -> object:
    if isinstance(value, Tensor):
        return ctypes.c_void_p(value.data_ptr())
    if isinstance(value, int):
        return ctypes.c_int64(value)
    return None if value is None else ctypes.c_float(value)
