"""Muon against AdamW: the loss with fewer tokens, and the time of a step."""

import statistics
from concurrent.futures import ProcessPoolExecutor

from benchmarks.ours import our_step
from benchmarks.result import Result, Row, Target
from benchmarks.team import PROCESSES, Team
from benchmarks.timing import interleave
from benchmarks.workloads import Keys, Options, describe
from raymoe.config import Config
from raymoe.train import train

RATES = {"adamw": (1.5e-3, 3e-3, 6e-3), "muon": (3e-3, 6e-3, 1.2e-2)}
SHARE = {"adamw": 1.0, "muon": 0.8}  # of the tokens
LOSS = "validation loss"


def run(options: Options) -> Result:
    steps = options.steps or (40 if options.quick else 400)
    base = {
        "data.path": options.data,
        "data.cache": options.scratch / "tokens",
        "cluster.device": "cpu",
        "cluster.threads": 1,
    }
    base |= {"eval.every": 10**6, "checkpoint.every": 10**6, "eval.sequences": 4 if options.quick else None}
    losses: dict[tuple[str, float, int], float] = {}

    def run_all(trials: list[tuple[str, float, int]]) -> None:
        keys = [
            base
            | {"optim.algorithm": name, "optim.lr": rate, "seed": seed, "train.steps": round(steps * SHARE[name])}
            | {"run.dir": options.scratch / f"{name} {rate} {seed}"}
            for name, rate, seed in trials
        ]
        with ProcessPoolExecutor(2, PROCESSES) as pool:
            for trial, loss in zip(trials, pool.map(_final_loss, keys), strict=True):
                print(trial, loss, flush=True)
                losses[trial] = loss

    def best(name: str) -> float:
        return min((rate for each, rate, _ in losses if each == name), key=lambda rate: losses[name, rate, 0])

    run_all([(name, rate, 0) for name, rates in RATES.items() for rate in rates])
    while edges := [
        (name, best(name) * factor, 0)
        for name in RATES
        for factor in (0.5, 2)
        if (name, best(name) * factor, 0) not in losses and not options.quick
    ]:
        run_all(edges)
    run_all([(name, best(name), seed) for seed in (1, 2) for name in RATES])
    tuning = [
        {"optimizer": name, "rate": rate, LOSS: loss} for (name, rate, seed), loss in sorted(losses.items()) if not seed
    ]
    by_seed = {name: [losses[name, best(name), seed] for seed in range(3)] for name in RATES}
    rows = [
        {
            "optimizer": name,
            "rate": best(name),
            "% of tokens": 100 * SHARE[name],
            LOSS: statistics.mean(each),
            "by seed": each,
        }
        for name, each in by_seed.items()
    ]
    shape = options.step_shape()
    shape |= {
        "train.global_batch": 8 * shape["train.global_batch"],
        "train.micro_batch": shape["train.global_batch"] // 2,
    }
    times = _times(shape, options)
    targets = [
        Target("Muon's loss with 80% of the tokens, against AdamW's", rows[1][LOSS] / rows[0][LOSS], "at most", 1),
        Target("Its step against AdamW's, at worst", max(row["ratio"] for row in times), "below", 1.1),
    ]
    notes = [
        f"The default model, with {steps} steps for AdamW. Each rate is tuned on seed 0, in factors of 2, until both"
        f" neighbours are worse. The loss is over the whole held-out tenth. The times are of {describe(shape)}."
    ]
    return Result(notes, {"Loss": rows, "Tuning": tuning, "Step on 2 workers": times}, targets)


def _final_loss(keys: Keys) -> float:
    return train(Config.from_flat(keys), lambda _: None)["val_loss"]


def _times(shape: Keys, options: Options) -> list[Row]:
    with Team(2) as team:
        steps = {name: team.build(our_step, shape | {"parallel.expert": 2, "optim.algorithm": name}) for name in RATES}
        timings = interleave(steps, turns=options.turns(7), warmup=1)
    return [timings | {"ratio": timings["muon"].median / timings["adamw"].median}]
