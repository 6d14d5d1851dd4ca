"""Context and pipeline parallelism: what they hold, what a step takes, and a run on 8 workers that loses one."""

import contextlib
import gc
import os
import signal
from collections.abc import Callable
from pathlib import Path

import psutil
import torch

from benchmarks.memory import activation_bytes
from benchmarks.ours import our_step
from benchmarks.plan import Watcher
from benchmarks.result import MIB, Result, Row, Target
from benchmarks.team import Team
from benchmarks.timing import interleave
from benchmarks.workloads import Keys, Options, describe
from raymoe.cluster import train_on_ray
from raymoe.config import Config
from raymoe.run.saved import read_run
from raymoe.train import train
from raymoe.train.events import Event, Logged, Notice

ACTIVATIONS = "activations, MiB"
ALL_THREE = {"cluster.workers": 8, "parallel.pipeline": 2, "parallel.context": 2, "parallel.expert": 2}
STEPS, KILLED_AFTER = 20, 8


def run(options: Options) -> Result:
    shape = options.step_shape()
    by_context, by_count, times = _context_memory(shape), _pipeline_memory(shape), _pipeline_time(shape, options)
    error, restarts = _losing_a_worker(Path(str(options.data)), options.scratch)
    targets = [
        Target(
            "Activations at 4 workers against one", max(row["against one"] for row in by_context[2::3]), "at most", 0.3
        ),
        Target(
            "A stage's activations, 16 micro-batches against 4",
            by_count[-1][ACTIVATIONS] / by_count[0][ACTIVATIONS],
            "at most",
            1.05,
        ),
        Target("A step on 2 stages against its theory", times[-1]["against theory"], "at most", 1.1),
        Target("The 8 workers' losses against one's, in 1e-15", error * 1e15, "at most", 1e7, ""),
    ]
    notes = [
        f"{describe(shape)}. The context has 8 experts, and 8 sequences 4 times as long. The theory is"
        " (n + 1) / n times what two workers take that each run half of the blocks on the same n micro-batches,"
        " and never communicate.",
        f"The default model in fp64 took {STEPS} steps on Ray with {ALL_THREE}. One worker was killed after step"
        f" {KILLED_AFTER}, and the run said: {' '.join(restarts)}",
    ]
    tables = {"Context": by_context, "A pipeline's first stage": by_count, "A step on 2 stages": times}
    return Result(notes, tables, targets)


def _growth(function: Callable[[], object]) -> int:
    """The allocator's own count would miss what gloo's threads free."""
    gc.collect()
    existing = [each for each in gc.get_objects() if type(each) is torch.nn.Parameter and not each.is_meta]
    existing += [each.grad for each in existing if each.grad is not None]
    with Watcher(existing) as watcher:
        function()
    return watcher.peak - sum(each.nbytes() for each in {tensor.untyped_storage() for tensor in existing})


def _context_memory(shape: Keys) -> list[Row]:
    """With few weights and many tokens, since the temporaries include weights' gradients, which no axis cuts."""
    long = shape | {"model.seq_len": 4 * shape["model.seq_len"], "train.global_batch": 8, "model.moe.experts": 8}
    long |= {"parallel.overlap": False, "parallel.bucket_mb": 1}
    modes = {"store": {}, "recompute": {}, "reversible": {"model.stream": "coupled"}}
    sizes = {}
    for workers in 1, 2, 4:
        with Team(workers) as team:
            for mode, more in modes.items():
                keys = long | more | {"model.memory": mode, "parallel.context": workers}
                sizes[mode, workers] = max(team.run(activation_bytes, _growth, keys))
    return [
        {"mode": mode, "workers": workers, ACTIVATIONS: size / MIB, "against one": size / sizes[mode, 1]}
        for mode in modes
        for workers in (1, 2, 4)
        for size in [sizes[mode, workers]]
    ]


def _pipeline_memory(shape: Keys) -> list[Row]:
    rows = []
    with Team(2) as team:
        for count in 4, 8, 16:
            keys = shape | {"parallel.pipeline": 2, "train.micro_batch": 2, "train.global_batch": 2 * count}
            rows.append({"micro-batches": count, ACTIVATIONS: team.run(activation_bytes, _growth, keys)[0] / MIB})
    return rows


def _pipeline_time(shape: Keys, options: Options) -> list[Row]:
    rows = []
    with Team(2) as staged, Team(2, linked=False) as apart:
        for count in 4, 8:
            keys = shape | {"train.micro_batch": 4, "train.global_batch": 4 * count}
            half = keys | {"model.layers": shape["model.layers"] // 2}
            steps = {
                "staged": staged.build(our_step, keys | {"parallel.pipeline": 2}),
                "apart": apart.build(our_step, half),
            }
            timings = interleave(steps, turns=options.turns(11))
            theory = timings["apart"].median * (count + 1) / count
            row = {"micro-batches": count, "step": timings["staged"], "a stage alone": timings["apart"]}
            rows.append(row | {"against theory": timings["staged"].median / theory})
    return rows


def _losing_a_worker(data: Path, scratch: Path) -> tuple[float, list[str]]:
    """The largest relative difference from one worker's losses, and what the run said of its restarts."""
    keys = {"data.path": data, "data.cache": scratch / "tokens", "train.steps": STEPS, "train.precision": "fp64"}
    keys |= {
        "train.log_every": 1,
        "checkpoint.every": 5,
        "optim.warmup": 5,
        "eval.sequences": 16,
        "train.peak_tflops": 1,
    }
    train(Config.from_flat(keys | {"run.dir": scratch / "one"}), lambda _: None)
    restarts: list[str] = []

    def follow(event: Event) -> None:
        if isinstance(event, Notice) and "Restarting" in event.text:
            restarts.append(event.text)
        if isinstance(event, Logged) and event.record["step"] == KILLED_AFTER and not restarts:
            ours = psutil.Process().children(recursive=True)
            os.kill([each for each in ours if each.name().startswith("ray::Worker")][5].pid, signal.SIGKILL)

    config = Config.from_flat(keys | ALL_THREE | {"run.dir": scratch / "eight"})
    train_on_ray(config, lambda _: contextlib.nullcontext(follow))
    curves = [
        [(each["loss"], each.get("val_loss", 1)) for each in read_run(scratch / name).records()]
        for name in ("one", "eight")
    ]
    if len(restarts) != 1 or len(curves[1]) != STEPS:
        raise AssertionError(f"The run logged {len(curves[1])} steps, and restarted {len(restarts)} times.")
    pairs = (pair for points in zip(*curves, strict=True) for pair in zip(*points, strict=True))
    return max(abs(found / expected - 1) for expected, found in pairs), restarts
