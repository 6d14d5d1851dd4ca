"""The MoE layer, router included, against the same layer in `transformers`."""

import time
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from benchmarks.ours import layer_pass, our_layer, without_result
from benchmarks.peers import TRANSFORMERS_SETTINGS, transformers_layer
from benchmarks.result import Plot, Result, Row, Target, pick
from benchmarks.team import ALLOCATORS, Team
from benchmarks.timing import best_cpu_rate, interleave
from benchmarks.workloads import LayerShape, Options

OURS, PLAIN = "raymoe", "raymoe looped"
LEAD = "lead over the best peer"
TARGETS = {("fine", "default"): 2.0, ("fine", "tuned"): 1.25, ("coarse", "default"): 1.15, ("coarse", "tuned"): 1.15}
TURNS_BY_THREADS = {2: 9, 1: 4}


def run(options: Options) -> Result:
    shapes = {"fine": options.fine, "coarse": options.coarse}
    rows: list[Row] = []
    dense_rates = []
    with Team(threads=2, allocator="default") as default, Team(threads=2, allocator="tuned") as tuned:
        for shape in shapes.values():
            tuned.run(_check_agreement, shape)
        for threads, turns in TURNS_BY_THREADS.items():
            for team in (default, tuned):
                team.run(torch.set_num_threads, threads)
            (dense,) = tuned.run(best_cpu_rate, False, options.quick)
            dense_rates.append({"threads": threads, "GFLOP/s": dense / 1e9})
            for name, shape in shapes.items():
                measured = _measure([default, tuned], shape, dense, options.turns(turns))
                rows += [{"shape": name, "threads": threads} | row for row in measured]

    ours = [row for row in rows if row["layer"] == OURS and row["threads"] == 2]
    targets = [
        Target(
            f"{shape.capitalize()} shape against the best peer, {allocator} allocator, 2 threads",
            pick(ours, LEAD, shape=shape, allocator=allocator),
            "at least",
            bound,
        )
        for (shape, allocator), bound in TARGETS.items()
    ]
    for shape in shapes:
        tuned_rows = [row for row in rows if (row["shape"], row["allocator"]) == (shape, "tuned")]
        for threads in TURNS_BY_THREADS:
            share = pick(tuned_rows, "% of dense", layer=OURS, threads=threads)
            plain = pick(tuned_rows, "% of dense", layer=PLAIN, threads=threads)
            where = f"{shape.capitalize()} shape on {threads} thread{'s' * (threads > 1)}"
            targets.append(Target(f"{where}, against the best matmul rate", share, "at least", 85, "%"))
            targets.append(Target(f"{where}, against our plain kernel", share / plain, "at least", 1.0))
    tables = {
        f"{name.capitalize()} shape, {threads} thread{'s' * (threads > 1)}": [
            row for row in rows if (row["shape"], row["threads"]) == (name, threads)
        ]
        for threads in TURNS_BY_THREADS
        for name in shapes
    }
    plots = [Plot("bars", title, "layer", "GFLOP/s", "allocator") for title in tables]
    notes = [
        f"Forward and backward in fp32, on equal weights and routes. Fine: {options.fine}. Coarse: {options.coarse}.",
        "The tuned allocator keeps freed memory, as raymoe's workers do. Of the other `transformers` settings,"
        " `batched_mm` copies an expert for each route (26 GB or more), `auto` picks it or `grouped_mm`, and the rest"
        " need a GPU.",
    ]
    return Result(notes, tables | {"The best matmul rate": dense_rates}, targets, plots)


def _measure(teams: list[Team], shape: LayerShape, dense: float, turns: int) -> list[Row]:
    names = (OURS, PLAIN, *TRANSFORMERS_SETTINGS)
    contenders: dict[str, Callable[[], None]] = {}
    for team in teams:
        contenders |= {f"{team.allocator} {name}": team.build(_timed, name, shape) for name in names}
        # Its threads spin for some milliseconds before they sleep, which would slow the other team's first call.
        contenders[f"{team.allocator} rest"] = partial(time.sleep, 0.05)
    timings = interleave(contenders, turns=turns, warmup=1)
    rows = []
    for allocator in ALLOCATORS:
        best = min(timings[f"{allocator} {setting}"].median for setting in TRANSFORMERS_SETTINGS)
        for name in names:
            timing = timings[f"{allocator} {name}"]
            rate = shape.flops / timing.median
            rows.append(
                {
                    "allocator": allocator,
                    "layer": name if name in (OURS, PLAIN) else f"transformers {name}",
                    "time": timing,
                    "GFLOP/s": rate / 1e9,
                    "% of dense": 100 * rate / dense,
                    LEAD: best / timing.median if name == OURS else None,
                }
            )
    return rows


def _build(name: str, shape: LayerShape) -> nn.Module:
    ours = our_layer(shape)
    if name in (OURS, PLAIN):
        ours.experts.kernel = "auto" if name == OURS else "looped"
        return ours
    peer = transformers_layer(ours.experts.w_in, ours.experts.w_out, top_k=shape.top_k, setting=name)
    peer.gate.weight = ours.router.weight
    return peer


def _timed(name: str, shape: LayerShape) -> Callable[[], None]:
    return without_result(layer_pass(_build(name, shape), shape))


def _check_agreement(shape: LayerShape) -> None:
    expected = layer_pass(_build(OURS, shape), shape)()
    for setting in TRANSFORMERS_SETTINGS:
        for theirs, ours in zip(layer_pass(_build(setting, shape), shape)(), expected, strict=True):
            torch.testing.assert_close(theirs, ours, rtol=0, atol=1e-4 * float(ours.abs().max()))
