"""Runs independent jobs, such as experts, side by side on a pool of threads.

One expert's matmuls and elementwise passes are too small to split well: threads would meet at a barrier after each,
and pass its rows between their caches. Each thread of the pool takes a share of whole jobs instead.
"""

import functools
import os
from collections.abc import Callable, Sized
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

import torch

T = TypeVar("T")
Jobs = TypeVar("Jobs")

MOST_SHARES = 8  # each sums into a buffer of its own
LEAST_WORK = 2**24  # multiply-adds in a share, below which waking a thread costs more than it saves
MOST_SKEW = 1.15


def split_jobs(sizes: list[int], unit_work: int, device: torch.device) -> list[list[int]]:
    """Each share's jobs. This follows from the arguments and the thread count alone, so sums keep their order."""
    threads = torch.get_num_threads() if device.type == "cpu" else 1
    busiest_first = sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True)
    for count in range(min(threads, MOST_SHARES, sum(sizes) * unit_work // LEAST_WORK), 1, -1):
        if threads % count == 0:
            shares: list[list[int]] = [[] for _ in range(count)]
            loads = [0] * count
            for job in busiest_first:
                lightest = loads.index(min(loads))
                shares[lightest].append(job)
                loads[lightest] += sizes[job]
            if max(loads) * count <= MOST_SKEW * sum(loads):
                return shares
    return [list(range(len(sizes)))]


def row_bands(rows: int, unit_work: int) -> list[slice]:
    """Equal shares of a matrix's rows."""
    count = len(
        split_jobs([-(-rows // torch.get_num_threads())] * torch.get_num_threads(), unit_work, torch.device("cpu"))
    )
    return [slice(rows * band // count, rows * (band + 1) // count) for band in range(count)]


def keeps_threads_busy(shares: Sized) -> bool:
    """Whether one thread for each share, which is all that the C kernels use, leaves few enough idle."""
    return torch.get_num_threads() <= 2 * len(shares)


def run_shares(work: Callable[[Jobs], T], shares: list[Jobs]) -> list[T]:
    """Calls `work(jobs)` for each share, with no gradients. PyTorch's own threads are divided between the calls."""
    if len(shares) == 1:
        return [work(shares[0])]
    inference = torch.is_inference_mode_enabled()

    def run(jobs: Jobs) -> T:
        with torch.inference_mode(inference), torch.no_grad():
            return work(jobs)

    threads = torch.get_num_threads() // len(shares)
    futures = [_executor(os.getpid(), index, threads).submit(run, jobs) for index, jobs in enumerate(shares)]
    wait(futures)
    return [future.result() for future in futures]


@functools.cache
def _executor(_process: int, _index: int, threads: int) -> ThreadPoolExecutor:
    """By process, since threads do not survive a fork."""
    before, executor = torch.get_num_threads(), ThreadPoolExecutor(1, "raymoe-ops")
    executor.submit(torch.get_num_threads).result()  # a thread's first call into torch would reset its count
    executor.submit(torch.set_num_threads, threads).result()
    torch.set_num_threads(before)  # the count is each thread's own, but the last one set is the default for new threads
    return executor
