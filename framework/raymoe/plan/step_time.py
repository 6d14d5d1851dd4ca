"""What one worker sends in a step, and how long the step takes at the assumed shares of the hardware's peak."""

import math
from typing import NamedTuple

from raymoe.plan.config import PlanConfig
from raymoe.plan.workload import Workload


class Transfer(NamedTuple):
    purpose: str  # tokens, all_reduce, gather or reduce_scatter
    bytes: float
    calls: float
    workers: int  # in the group
    stride: int = 1  # between the ranks of the group


class Traffic(NamedTuple):
    """Bytes."""

    tokens: float
    all_reduce: float
    gather: float
    reduce_scatter: float

    @classmethod
    def of(cls, transfers: list[Transfer]) -> "Traffic":
        return cls(*(sum(each.bytes for each in transfers if each.purpose == name) for name in cls._fields))


class StepTime(NamedTuple):
    """Seconds. Those of traffic are the part that no compute hides."""

    compute: float
    weights: float  # casting them, adding up their gradients, clipping and Adam, all bound by memory bandwidth
    tokens: float
    sync: float  # all-reduce, or FSDP

    @property
    def total(self) -> float:
        return sum(self)


def transfers(work: Workload) -> list[Transfer]:
    config, model, size = work.config, work.config.model, work.tuned
    found = [_tokens(work)] if config.parallel.expert > 1 and model.moe_layers else []
    times = work.micro_batches
    for (parameters, trained, narrow), kept, units, workers, stride in zip(
        zip(size.held, size.trained, size.narrow, strict=True),
        (work.architecture.outer.dense_size, 0),
        (len(work.branches) + 1, model.moe_layers),
        (config.cluster.workers, config.replicas),
        (1, config.parallel.expert),
        strict=True,
    ):
        whole, weights = trained * work.wide / stride, (parameters * work.wide - narrow * (work.wide - 2)) / stride
        lap = whole * (workers - 1) / workers  # a ring gathers or reduces in one lap, and all-reduces in two
        if (
            weights and workers > 1 and config.parallel.shard
        ):  # for each micro-batch: gather for forward, gather for backward, reduce
            gathers = times * (2 * units - bool(kept))  # what lies outside the blocks stays gathered for backward
            gathered = (2 * weights - kept * work.wide) * (workers - 1) / workers
            found.append(Transfer("gather", times * gathered, gathers, workers, stride))
            found.append(Transfer("reduce_scatter", times * lap, times * units, workers, stride))
        elif lap:
            buckets = min(2 * units, 1 + whole // (config.parallel.bucket_mb * 2**20))  # a matrix is never cut
            found.append(Transfer("all_reduce", 2 * lap, 2 * buckets, workers, stride))
    return found


def _tokens(work: Workload) -> Transfer:
    model, workers, moe = work.config.model, work.config.parallel.expert, work.moe
    backward = moe.delivered + work.remote_routes * work.wide  # rows there and back, and each route's gate
    counts = (workers - 1) * (model.moe.experts // workers + 2) * 8
    forward = backward + work.remote_routes * 4 + counts  # with each route's row, as an int32
    forwards = 2 if moe.rerun and not model.keep_delivered else 1
    visits = work.micro_batches * model.moe_layers
    return Transfer("tokens", visits * (forwards * forward + backward), visits * (forwards * 5 + 3), workers)


def step_time(work: Workload, transfers: list[Transfer], held_bytes: float, plan: PlanConfig) -> StepTime:
    config, model, chain = work.config, work.config.model, work.branches
    rate = plan.efficiency * plan.peak_flops(work.precision)
    loss_flops = 6 * work.tokens * work.architecture.outer.matrix_size
    micro_batch_s = (loss_flops + sum((3 + branch.rerun) * branch.flops for branch in chain)) / rate
    learning = work.tuned.flops_per_token / work.architecture.sizes.flops_per_token
    micro_batch_s -= (1 - learning) * (loss_flops + sum(3 * branch.flops for branch in chain)) / rate
    backward_s = sum((2 + branch.rerun) * branch.flops for branch in chain) / rate

    # A cast reads and writes each value: once for each forward, and once for the gradient. A sum touches it 3 times.
    casting = work.wide + work.cast if work.cast else 0
    moved = sum((branch.dense + branch.experts) * ((2 + branch.rerun) * casting + 3 * work.wide) for branch in chain)
    update = 10 * held_bytes  # the norm reads 1, clipping reads and writes 2, Adam reads 4 and writes 3
    share = sum(work.tuned.trained) / sum(work.tuned.held)
    weights_s = share * (work.micro_batches * moved + update) / (plan.bandwidth_efficiency * plan.memory_bytes_per_s)

    def seconds(*purposes: str) -> float:
        return sum(_seconds(transfer, plan) for transfer in transfers if transfer.purpose in purposes)

    tokens_s, all_reduce_s = seconds("tokens"), seconds("all_reduce")
    if config.parallel.overlap:
        resends = work.moe.rerun and not model.keep_delivered
        moe_s = work.micro_batches * model.moe_layers * (3 + resends) * work.moe.flops / rate
        tokens_s = max(0, tokens_s - moe_s / config.parallel.expert)  # behind the routes that stay on this worker
        all_reduce_s = max(0, all_reduce_s - backward_s)  # behind the last micro-batch's backward
    # FSDP works one unit ahead, and the experts' neighbour is the router, which is too small to hide them.
    sync_s = all_reduce_s + seconds("gather", "reduce_scatter")
    return StepTime(work.micro_batches * micro_batch_s, weights_s, tokens_s, sync_s)


def _seconds(transfer: Transfer, plan: PlanConfig) -> float:
    """The two links work at once, so the slower decides. Ranks fill one node after another."""
    workers = transfer.workers
    together = min(workers, max(1, plan.node_gpus // transfer.stride))  # of the group, in one node
    if transfer.purpose == "tokens":
        leaving, rounds = (workers - together) / (workers - 1), 1
    else:  # a ring leaves a node once, and NCCL spreads its rings over the node's links
        leaving, rounds = 1 / together if together < workers else 0, math.ceil(math.log2(workers))
    per_byte = max(leaving / plan.network_bytes_per_s, (1 - leaving) / plan.node_bytes_per_s)
    return transfer.bytes * per_byte / plan.bandwidth_efficiency + transfer.calls * rounds * plan.latency_us / 1e6
