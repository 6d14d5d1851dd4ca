"""Predicts a run's memory, traffic and step time from its config alone. docs/plan.md has the assumptions."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import fmean

from raymoe.config import Config, ConfigError, ModelConfig
from raymoe.config.sizes import Architecture, Tuned
from raymoe.hf.adoption import check_axes
from raymoe.hf.published import architecture_of
from raymoe.hf.source import Source
from raymoe.plan.config import PlanConfig
from raymoe.plan.memory import Memory, peak_memory
from raymoe.plan.step_time import StepTime, Traffic, step_time, transfers
from raymoe.plan.workload import Workload, check_can_plan


@dataclass(frozen=True)
class Prediction:
    """In one step: the fullest worker's memory, the mean worker's traffic, and the slowest stage's time."""

    config: Config
    precision: str
    memory: Memory
    fits: bool
    traffic: Traffic
    time: StepTime
    tokens_per_s: float
    mfu: float


class _Stages:
    """Each stage's shapes and counts, which are worked out once for all the layouts that are tried."""

    def __init__(self, config: Config, architecture: Architecture | None) -> None:
        check_can_plan(config)
        self.architecture = architecture or architecture_of(config.model)
        self._config = Config() if config.model.own_code() else config
        self._model, self._tuning = config.model, self.architecture.tuning(self._config)
        self.of = functools.cache(self._of)
        self.flops_per_token = self.of(range(len(self.architecture.blocks)))[1].flops_per_token

    def _of(self, own: range) -> tuple[Architecture, Tuned]:
        stage = self.architecture.stage(own, self._model)
        return stage, stage.tuned(self._config, self._tuning)


def predict(config: Config, plan: PlanConfig, architecture: Architecture | None = None) -> Prediction:
    """`cluster.device=auto` is taken to be `cuda`. For `cpu`, only the memory and the traffic mean anything."""
    return _predict(config, plan, _Stages(config, architecture))


def _predict(config: Config, plan: PlanConfig, stages: _Stages) -> Prediction:
    costs: dict[object, tuple[Memory, Traffic, StepTime]] = {}
    by_stage = []
    for at, own in enumerate(config.parallel.stages(len(stages.architecture.blocks))):
        architecture, tuned = stages.of(own)
        kind = tuned.held, tuned.trained, at == 0, at == config.parallel.pipeline - 1
        if kind not in costs:  # of stages that are alike, the earliest holds the most
            work = Workload.of(config, at, architecture, tuned)
            memory, sent = peak_memory(work), transfers(work)
            costs[kind] = memory, Traffic.of(sent), step_time(work, sent, memory.weights, plan)
        by_stage.append(costs[kind])
    memories, traffics, times = zip(*by_stage, strict=True)
    memory, time = max(memories, key=sum), max(times, key=sum)
    passes = [(each.total - each.sync) / work.micro_batches for each in times]
    time = time._replace(bubble=sum(passes) - passes[times.index(time)])  # one micro-batch through the other stages
    rate = config.train.global_batch * config.model.seq_len / time.total
    mfu = rate * stages.flops_per_token / (config.cluster.workers * plan.peak_flops(work.precision))
    traffic = Traffic(*map(fmean, zip(*traffics, strict=True)))
    return Prediction(config, work.precision, memory, memory.total <= plan.usable_bytes, traffic, time, rate, mfu)


def rank_layouts(
    config: Config, plan: PlanConfig, architecture: Architecture | None = None, *, workers: int = 0, batch: int = 0
) -> list[Prediction]:
    """Ways to run this training: those that fit, fastest first, then the rest, smallest first.

    `workers` and `batch` take the place of its own.
    """
    workers, batch = workers or config.cluster.workers, batch or config.train.global_batch
    stages, modes, found = _Stages(config, architecture), _memory_modes(config.model), []
    for layout in _layouts(config, stages.architecture, workers, batch):
        is_plain = layout.parallel.pipeline == layout.parallel.context == 1
        # Sequences are cut only where one alone is too much.
        sizes = [1] if layout.parallel.context > 1 else _divisors(batch // layout.data_workers)
        for mode in modes:
            for size in sizes:
                candidate = replace(layout, model=mode, train=replace(layout.train, micro_batch=size))
                found.append(_predict(candidate, plan, stages))
                if not (is_plain or found[-1].fits):  # nor will a larger one
                    break
            state = found[-1].memory.weights + found[-1].memory.optimizer
            if not is_plain and (found[-1].fits or state > plan.usable_bytes):  # no other mode can help
                break
    return sorted(found, key=lambda each: (0, each.time.total) if each.fits else (1, each.memory.total))


def _layouts(config: Config, architecture: Architecture, workers: int, batch: int) -> Iterator[Config]:
    """Simplest first, which settles ties."""
    model, train = config.model, replace(config.train, global_batch=batch, micro_batch=1)
    cluster = replace(config.cluster, workers=workers)
    source = Source(model.init_from) if model.init_from else None
    for pipeline in _divisors(workers):
        stage = workers // pipeline
        experts = _divisors(math.gcd(stage, model.moe.experts)) if model.moe_layers else [1]
        for context in _divisors(math.gcd(stage, architecture.heads.queries)):
            for expert, shard in itertools.product(experts, [False, True] if stage > 1 else [False]):
                given = config.parallel.stage_layers if pipeline == config.parallel.pipeline else None
                axes = {
                    "pipeline": pipeline,
                    "context": context,
                    "expert": expert,
                    "shard": shard,
                    "stage_layers": given,
                }
                axes |= {} if expert > 1 else {"spare_experts": 0, "loan_price": None}
                try:
                    layout = replace(config, cluster=cluster, parallel=replace(config.parallel, **axes), train=train)  # type: ignore[arg-type]
                    check_axes(layout, source)
                except ConfigError:  # it does not divide, or this model cannot be cut so
                    continue
                yield layout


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
