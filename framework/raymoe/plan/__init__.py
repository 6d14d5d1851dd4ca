"""Predicts a run's memory, traffic and step time from its config alone. docs/plan.md has the formulas."""

import itertools
import math
from dataclasses import dataclass, replace

from raymoe.config import Config, ConfigError, ModelConfig
from raymoe.config.sizes import Architecture
from raymoe.hf.published import architecture_of
from raymoe.plan.config import PlanConfig
from raymoe.plan.memory import Memory, peak_memory
from raymoe.plan.step_time import StepTime, Traffic, step_time, transfers
from raymoe.plan.workload import Workload


@dataclass(frozen=True)
class Prediction:
    """Memory, traffic and time are one worker's, in one step."""

    config: Config
    precision: str
    memory: Memory
    fits: bool
    traffic: Traffic
    time: StepTime
    tokens_per_s: float
    mfu: float


def predict(config: Config, plan: PlanConfig, architecture: Architecture | None = None) -> Prediction:
    """`cluster.device=auto` is taken to be `cuda`. For `cpu`, only the memory and the traffic mean anything."""
    work = Workload.of(config, architecture)
    memory, sent = peak_memory(work), transfers(work)
    time = step_time(work, sent, memory.weights, plan)
    rate = config.train.global_batch * config.model.seq_len / time.total
    peak = config.cluster.workers * plan.peak_flops(work.precision)
    mfu = rate * work.tuned.flops_per_token / peak
    fits = memory.total <= plan.usable_bytes
    return Prediction(config, work.precision, memory, fits, Traffic.of(sent), time, rate, mfu)


def rank_layouts(config: Config, plan: PlanConfig, architecture: Architecture | None = None) -> list[Prediction]:
    """Every way to run this training on its workers: those that fit, fastest first, then the rest, smallest first."""
    model, workers = config.model, config.cluster.workers
    experts = _divisors(math.gcd(workers, model.moe.experts)) if model.moe_layers else [1]
    shards = [False, True] if workers > 1 else [False]
    micro_batches = _divisors(config.train.global_batch // workers)
    found, architecture = [], architecture or architecture_of(model)
    for mode, expert, shard, micro_batch in itertools.product(_memory_modes(model), experts, shards, micro_batches):
        parallel = replace(config.parallel, expert=expert, shard=shard)
        train = replace(config.train, micro_batch=micro_batch)
        try:
            candidate = replace(config, model=mode, parallel=parallel, train=train)
        except ConfigError:  # experts that cannot be cut evenly over their replicas
            continue
        found.append(predict(candidate, plan, architecture))
    return sorted(found, key=lambda each: (0, each.time.total) if each.fits else (1, each.memory.total))


def _memory_modes(model: ModelConfig) -> list[ModelConfig]:
    """Simplest first, which settles ties. The stream stays, since another one would be another model."""
    modes = [("store", "both", False)]
    modes += [("recompute", part, False) for part in ("attention", "experts", "both")]
    modes += [("recompute", part, True) for part in ("experts", "both")]
    modes = [mode for mode in modes if model.is_decoder or mode[1] == "both"]
    modes += [("reversible", "both", False)] if model.stream == "coupled" else []
    return [replace(model, memory=memory, recompute=part, keep_delivered=keep) for memory, part, keep in modes]


def _divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})
