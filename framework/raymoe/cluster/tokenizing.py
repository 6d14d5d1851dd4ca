"""Tokenises a large source on all the nodes of a cluster, with Ray Data. The driver alone writes the cache."""

import dataclasses
import functools
import logging
import os
import pickle
from collections.abc import Iterator
from typing import Any

from raymoe.config import ConfigError, TrainingError
from raymoe.data.text import Extent
from raymoe.data.tokenizing import Chunk, Job, split_extent, tokenize_here
from raymoe.output import tell

WORTH_SPREADING = 256 << 20  # bytes of files
SHARE = 16 << 20  # bytes of files for one task
BLOCK = 16 << 20  # bytes of tokens that a task hands over at once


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


def _results(job: Job, shares: list[tuple[Extent, ...]]) -> Iterator[Chunk | ConfigError | tuple[Extent, ...]]:
    import ray.data  # it brings pandas, which small corpora need not wait for

    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    sizes = {extent.file: extent.stop for extent in job.extents}
    # Ray Data would make columns of any other value, and types of its own choice.
    tasks = [{"task": pickle.dumps((share, [sizes[extent.file] for extent in share]))} for share in shares]
    dataset = ray.data.from_items(tasks, override_num_blocks=len(tasks))
    context = dataset.context
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    context.target_max_block_size = BLOCK
    work = functools.partial(_work, dataclasses.replace(job, extents=()))
    try:
        for batch in dataset.flat_map(work).iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            yield from (pickle.loads(result.as_py()) for result in batch["result"])
    except ray.exceptions.RayError as error:
        reason = str(error).strip().rpartition("\n")[2]
        raise TrainingError(f"Tokenising {job.extents[0].key} failed on the cluster: {reason}") from error


def _work(job: Job, row: dict[str, Any]) -> Iterator[dict[str, bytes]]:
    """Gives a bad record as a result, so that the user hears of the first one, as on one machine."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Ray already runs a task on each core
    extents, sizes = pickle.loads(row["task"])
    if [extent.file.stat().st_size if os.path.isfile(extent.file) else None for extent in extents] != sizes:
        yield {"result": pickle.dumps(extents)}
        return
    try:
        for chunk in tokenize_here(dataclasses.replace(job, extents=extents)):
            yield {"result": pickle.dumps(chunk)}
    except ConfigError as error:
        yield {"result": pickle.dumps(error)}
