"""Runs independent jobs, such as experts, side by side on a CPU's threads.

One expert's matmuls and elementwise passes are too small to split well: threads would meet at a barrier after each,
and pass its rows between their caches. A lane takes whole jobs instead.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

import torch

T = TypeVar("T")

MOST_LANES = 8  # each sums into a buffer of its own
LEAST_WORK = 2**24  # multiply-adds in a lane, below which waking it costs more than it saves
MOST_SKEW = 1.15


def deal(sizes: list[int], unit_work: int, device: torch.device) -> list[list[int]]:
    """Each lane's jobs. This follows from the arguments and the thread count alone, so sums keep their order."""
    threads = torch.get_num_threads() if device.type == "cpu" else 1
    busiest_first = sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True)
    for lanes in range(min(threads, MOST_LANES, sum(sizes) * unit_work // LEAST_WORK), 1, -1):
        if threads % lanes == 0:
            jobs: list[list[int]] = [[] for _ in range(lanes)]
            loads = [0] * lanes
            for job in busiest_first:
                lightest = loads.index(min(loads))
                jobs[lightest].append(job)
                loads[lightest] += sizes[job]
            if max(loads) * lanes <= MOST_SKEW * sum(loads):
                return jobs
    return [list(range(len(sizes)))]


def keeps_threads_busy(lanes: list[list[int]]) -> bool:
    """Whether one thread in each lane, which is all that the C kernels use, leaves few enough idle."""
    return torch.get_num_threads() <= 2 * len(lanes)


def run_lanes(work: Callable[[list[int]], T], lanes: list[list[int]]) -> list[T]:
    """Calls `work(jobs)` for each lane, with no gradients."""
    if len(lanes) == 1:
        return [work(lanes[0])]
    inference = torch.is_inference_mode_enabled()

    def run(jobs: list[int]) -> T:
        with torch.inference_mode(inference), torch.no_grad():
            return work(jobs)

    threads = torch.get_num_threads() // len(lanes)
    futures = [_lane(os.getpid(), index, threads).submit(run, jobs) for index, jobs in enumerate(lanes)]
    wait(futures)
    return [future.result() for future in futures]


@functools.cache
def _lane(_process: int, _index: int, threads: int) -> ThreadPoolExecutor:
    """By process, since threads do not survive a fork."""
    before, lane = torch.get_num_threads(), ThreadPoolExecutor(1, "raymoe-lane")
    lane.submit(torch.get_num_threads).result()  # a thread's first call into torch would reset its count
    lane.submit(torch.set_num_threads, threads).result()
    torch.set_num_threads(before)  # the count is each thread's own, but the last one set is the default for new threads
    return lane
