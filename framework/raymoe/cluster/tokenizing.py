"""Tokenises a large source on all the nodes of a cluster, as Ray tasks. The driver alone writes the cache."""

import collections
import dataclasses
import os
from collections.abc import Iterator
from typing import Any

from raymoe.config import ConfigError, TrainingError
from raymoe.data.text import Extent
from raymoe.data.tokenizing import Chunk, Job, split_extent, tokenize_here
from raymoe.output import tell

WORTH_SPREADING = 256 << 20  # bytes of files
SHARE = 16 << 20  # bytes of files for one task
EXPANSION = 8  # bytes of tokens for a byte of a file, which may be compressed

Result = Chunk | ConfigError | tuple[Extent, ...]


def tokenize_on_ray(job: Job) -> Iterator[Chunk]:
    """The chunks of `tokenize_here`, from the cluster that this process is connected to."""
    shares = list(_shares(job)) if job.size >= WORTH_SPREADING and job.tokenizer.digest != "bytes" else []
    if len(shares) < 2:
        yield from tokenize_here(job)
        return
    warned = False
    for result in _results(job, shares):
        if isinstance(result, ConfigError):
            raise result
        if isinstance(result, Chunk):
            yield result
            continue
        if not warned:
            tell(f"{result[0].key}: a node does not see {result[0].file}, so its work falls to this machine.")
            warned = True
        yield from tokenize_here(dataclasses.replace(job, extents=result))


def _shares(job: Job) -> Iterator[tuple[Extent, ...]]:
    share: list[Extent] = []
    size = 0
    for extent in (part for whole in job.extents for part in split_extent(whole, SHARE, job.documents, job.tokenizer)):
        share.append(extent)
        size += extent.stop - extent.start
        if size >= SHARE:
            yield tuple(share)
            share, size = [], 0
    if share:
        yield tuple(share)


def _results(job: Job, shares: list[tuple[Extent, ...]]) -> Iterator[Result]:
    """In order. Tasks run ahead of the reader as far as the cores and Ray's object store allow."""
    import ray

    resources, sizes = ray.cluster_resources(), {extent.file: extent.stop for extent in job.extents}
    largest = max(sum(extent.stop - extent.start for extent in share) for share in shares)
    ahead = min(2 * resources.get("CPU", 1), resources["object_store_memory"] // (EXPANSION * largest))
    task: Any = ray.remote(_work)
    stored_job = ray.put(dataclasses.replace(job, extents=()))
    running: collections.deque[Any] = collections.deque()
    try:
        for count, share in enumerate(shares, 1):
            running.append(task.remote(stored_job, share, [sizes[extent.file] for extent in share]))
            while running and (len(running) >= ahead or count == len(shares)):
                yield from map(ray.get, running[0])
                running.popleft()
    except ray.exceptions.RayError as error:
        reason = str(error).strip().rpartition("\n")[2]
        raise TrainingError(f"Tokenising {job.extents[0].key} failed on the cluster: {reason}") from error
    finally:
        for results in running if ray.is_initialized() else ():
            ray.cancel(results)


def _work(job: Job, extents: tuple[Extent, ...], sizes: list[int]) -> Iterator[Result]:
    """Gives a bad record as a result, so that the user hears of the first one, as on one machine."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Ray already runs a task on each core
    if [extent.file.stat().st_size if os.path.isfile(extent.file) else None for extent in extents] != sizes:
        yield extents
        return
    try:
        yield from tokenize_here(dataclasses.replace(job, extents=extents))
    except ConfigError as error:
        yield error
