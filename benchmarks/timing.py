"""How every benchmark is timed: contenders take turns, so that a drift in the machine falls on all alike."""

import functools
import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from raymoe.ops import library
from raymoe.ops.linear import matmul

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Timing:
    """Seconds for one call."""

    median: float
    spread: float  # the interquartile range, as a share of the median
    samples: tuple[float, ...]

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Timing":
        low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
        return cls(median, (high - low) / median, tuple(samples))


def interleave(
    contenders: Mapping[str, Callable[[], object]],
    *,
    turns: int,
    warmup: int = 2,
    calls: int = 1,
    device: torch.device = CPU,
) -> dict[str, Timing]:
    """Times at least 2 turns, after `warmup` untimed ones. In a turn, each contender makes `calls` calls in a row.

    Several calls let the host run ahead of a GPU, as it does in training.
    """
    names = list(contenders)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(warmup + turns):
        first = turn % len(names)  # nobody always goes first
        for name in names[first:] + names[:first]:
            start = _clock(device)
            for _ in range(calls):
                contenders[name]()
            samples[name].append((_clock(device) - start) / calls)
    return {name: Timing.of(seconds[warmup:]) for name, seconds in samples.items()}


def dense_rate(size: int, dtype: torch.dtype, device: torch.device = CPU, *, turns: int = 9, calls: int = 1) -> float:
    """FLOP/s of a square matmul. Its values are random, because a GPU multiplies zeros at a higher clock."""
    a, b, out = torch.randn(3, size, size, dtype=dtype, device=device)
    timings = interleave({"dense": lambda: torch.mm(a, b, out=out)}, turns=turns, calls=calls, device=device)
    return 2 * size**3 / timings["dense"].median


def best_cpu_rate(in_bf16: bool = False, quick: bool = False) -> float:
    """FLOP/s of the fastest square matmul that any library here reaches: MKL, oneDNN, OpenBLAS or our own."""
    rates = []
    for size in (128,) if quick else (768, 1536):
        a, b = torch.randn(2, size, size)
        products = {
            "mkl": functools.partial(torch.mm, a, b),
            "onednn": functools.partial(torch.nn.functional.linear, a.to_mkldnn(), b.to_mkldnn()),
            "ours": functools.partial(matmul, a, b, in_bf16=in_bf16),
        }
        if in_bf16 and library.has_bf16():
            products["bf16"] = functools.partial(torch.mm, a.bfloat16(), b.bfloat16())
        if torch.get_num_threads() == os.cpu_count():  # OpenBLAS takes every core
            products["openblas"] = functools.partial(np.matmul, a.numpy(), b.numpy())
        with torch.no_grad():
            rates += [2 * size**3 / interleave({name: each}, turns=7)[name].median for name, each in products.items()]
    return max(rates)


def markdown_table(rows: Sequence[Mapping[str, object]]) -> str:
    """The first row's keys are the columns."""
    columns = list(rows[0])
    lines = [columns, ["---"] * len(columns), *([str(row[column]) for column in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
