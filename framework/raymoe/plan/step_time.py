"""What one worker sends in a step, and how long the step takes at the assumed shares of the hardware's peak."""

import math
from typing import NamedTuple

from raymoe.config.hardware import MUON_BATCH
from raymoe.plan.config import PlanConfig
from raymoe.plan.workload import Workload

SYNC_LATENCIES = 15  # a GPU idles for this many launches, from a host sync until the all-to-all is queued


class Transfer(NamedTuple):
    purpose: str  # tokens, all_reduce, gather or reduce_scatter
    bytes: float
    calls: float
    workers: int  # in the group
    stride: int = 1  # between the ranks of the group
    is_exposed: bool = False  # whether no compute can hide it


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
    weights: float  # all that memory bandwidth bounds: norms, gathers, sums of gradients, casts, clipping and Adam
    tokens: float  # with the host's waits for their numbers
    sync: float  # all-reduce, or FSDP
    bubble: float = 0.0  # while a pipeline fills and drains

    @property
    def total(self) -> float:
        return sum(self)


def transfers(work: Workload) -> list[Transfer]:
    config, size = work.config, work.tuned
    found = [_tokens(work)] if config.parallel.expert > 1 and work.moe_layers else []
    found += _across_axes(work) + _of_muon(work)
    times = work.micro_batches
    # What stays whole so that the rest can be gathered in bf16: routers and norms.
    parts = work.architecture.branches.values() if work.gathers_narrow else ()
    copied = sum(
        part.dense_size - sum(math.prod(part.matrices.get(each, [0])) for each in part.adaptable) for part in parts
    )
    for (parameters, trained, narrow), apart, kept, units, workers, stride in zip(
        zip(size.held, size.trained, size.narrow, strict=True),
        (copied, 0),
        (work.architecture.outer.dense_size, 0),
        (len(work.branches) + 1, work.moe_layers),
        (config.stage_workers, config.replicas),
        (1, config.parallel.expert),
        strict=True,
    ):
        whole = max(trained - apart, 0) * work.wide / stride
        weights = ((parameters - apart - kept - narrow) * work.sent + narrow * 2 + kept * work.wide) / stride
        lap = whole * (workers - 1) / workers  # a ring gathers or reduces in one lap, and all-reduces in two
        if (
            weights and workers > 1 and config.parallel.shard
        ):  # for each micro-batch: gather for forward, gather for backward, reduce
            gathers = times * (2 * units - bool(kept))  # what lies outside the blocks stays gathered for backward
            gathered = (2 * weights - kept * work.wide) * (workers - 1) / workers
            found.append(Transfer("gather", times * gathered, gathers, workers, stride))
            found.append(Transfer("reduce_scatter", times * lap, times * units, workers, stride))
            found += [Transfer("all_reduce", 2 * apart * work.wide * (workers - 1) / workers, 2, workers)] * bool(apart)
        elif lap:
            buckets = min(2 * units, 1 + whole // (config.parallel.bucket_mb * 2**20))  # a matrix is never cut
            found.append(Transfer("all_reduce", 2 * lap, 2 * buckets, workers, stride))
    return found


def _across_axes(work: Workload) -> list[Transfer]:
    config, model, found = work.config, work.config.model, []
    context, stages, times = config.parallel.context, config.parallel.pipeline, work.micro_batches
    if context > 1:
        swaps = [
            (each.delivered, 2 + (each.rerun and not model.keep_delivered))
            for each in work.branches
            if not each.experts
        ]
        sent = sum(size * passes for size, passes in swaps) * (context - 1) / context
        calls = sum(2 * passes for size, passes in swaps if size) + work.moe_layers
        found.append(Transfer("tokens", times * sent, times * calls, context, is_exposed=True))
    if stages > 1:
        links, stride = (work.stage > 0) + (work.stages_ahead > 0), config.stage_workers
        found.append(
            Transfer("tokens", times * links * work.tokens * model.width * work.wide, times * links, 2, stride, True)
        )
        norm = model.width * work.wide / (stride if work.is_sharded else 1)  # the last one, which every stage holds
        found.append(Transfer("all_reduce", 2 * norm * (stages - 1) / stages, 2, stages, stride, True))
        if model.tie_embeddings and links == 1:
            tied = work.tuned.tables * work.wide / (stride if work.is_sharded else 1)
            found.append(Transfer("all_reduce", tied, 2, 2, stride * (stages - 1), True))
    return found


def _of_muon(work: Workload) -> list[Transfer]:
    """Those who hold a matrix share out its orthogonalisation, for which FSDP's parts are gathered first."""
    config, found = work.config, []
    groups = (config.stage_workers, 1), (config.replicas, config.parallel.expert)
    for size, (workers, stride) in zip(work.muon, groups, strict=True):
        if lap := size / stride * (work.sent if work.device == "cuda" else work.wide) * (workers - 1) / workers:
            purposes = ["all_reduce", "gather"] if work.is_sharded else ["all_reduce"]
            found += [Transfer(each, lap, 2 * len(work.branches), workers, stride, True) for each in purposes]
    return found


def _muon_flops(work: Workload) -> float:
    """Five iterations of three products, shared by as many workers as a batch has matrices."""
    config, total = work.config, 0.0
    for part in work.architecture.branches.values() if any(work.muon) and not config.lora.rank else ():
        stacks = [(1, *shape, config.stage_workers) for shape in part.matrices.values()]
        held = part.expert_size // (config.parallel.expert * config.model.width * config.model.moe.hidden)
        for count, *sides, workers in [*stacks, (held, config.model.width, config.model.moe.hidden, config.replicas)]:
            rows, columns = sorted(sides)
            sharing = min(workers, max(count, 1, MUON_BATCH // (rows * columns)))
            total += count * 10 * rows**2 * (2 * columns + rows) / sharing
    return total


def _tokens(work: Workload) -> Transfer:
    model, workers, moe = work.config.model, work.config.parallel.expert, work.moe
    backward = moe.delivered + work.remote_routes * work.wide  # rows there and back, and each route's gate
    counts = (workers - 1) * (model.moe.experts // workers + 2) * 8
    forward = backward + work.remote_routes * 4  # with each route's row, as an int32
    forwards = 2 if moe.rerun and not model.keep_delivered else 1
    visits = work.micro_batches * work.moe_layers
    return Transfer("tokens", visits * (counts + forwards * forward + backward), visits * (forwards * 4 + 4), workers)


def step_time(work: Workload, transfers: list[Transfer], held_bytes: float, plan: PlanConfig) -> StepTime:
    config, model, chain = work.config, work.config.model, work.branches
    rate = plan.efficiency * plan.peak_flops(work.precision)
    loss_flops = 6 * work.tokens * work.architecture.outer.matrix_size
    micro_batch_s = (loss_flops + sum((3 + branch.rerun) * branch.flops for branch in chain)) / rate
    learning = work.tuned.flops_per_token / work.architecture.sizes.flops_per_token
    micro_batch_s -= (1 - learning) * (loss_flops + sum(3 * branch.flops for branch in chain)) / rate
    backward_s = sum((2 + branch.rerun) * branch.flops for branch in chain) / rate

    # A rerun moves a third again. The loss rewrites its logits, and zeroes, scales and adds the head's gradient.
    head = work.architecture.outer.matrix_size * ("head" in work.tuned.kinds)
    moved = sum(branch.moved * (1 + branch.rerun / 3) for branch in chain)
    moved += 2 * work.tokens * model.vocab * work.narrow + 6 * head * work.wide
    # The norm reads 1, clipping reads and writes 2, Adam reads 4 and writes 3, and the cast reads 1 and writes a half.
    update = 11.5 * held_bytes * sum(work.tuned.trained) / sum(work.tuned.held)
    weights_s = (work.micro_batches * moved + update) / (plan.bandwidth_efficiency * plan.memory_bytes_per_s)

    def seconds(*purposes: str, exposed: bool = False) -> float:
        return sum(
            _seconds(each, plan) for each in transfers if each.purpose in purposes and each.is_exposed == exposed
        )

    waits_s = (
        work.micro_batches * work.moe_layers * (config.parallel.expert > 1) * SYNC_LATENCIES * plan.latency_us / 1e6
    )
    tokens_s, all_reduce_s = seconds("tokens"), seconds("all_reduce")
    if config.parallel.overlap:
        resends = work.moe.rerun and not model.keep_delivered
        moe_s = work.micro_batches * work.moe_layers * (3 + resends) * work.moe.flops / rate
        tokens_s = max(0, tokens_s - moe_s / config.parallel.expert)  # behind the routes that stay on this worker
        all_reduce_s = max(0, all_reduce_s - backward_s)  # behind the last micro-batch's backward
    hidden_s = work.micro_batches * micro_batch_s / 2 if work.gathers_narrow else 0  # FSDP prefetches one branch
    sync_s = all_reduce_s + seconds("reduce_scatter") + max(0, seconds("gather") - hidden_s)
    compute_s = work.micro_batches * micro_batch_s + _muon_flops(work) / rate
    tokens_s += waits_s + seconds("tokens", exposed=True)
    return StepTime(compute_s, weights_s, tokens_s, sync_s + seconds("all_reduce", "gather", exposed=True))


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
