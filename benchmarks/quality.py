"""`model=shakespeare` against nanoGPT's CPU recipe, our dense model of its active size, and the other routers."""

import statistics
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.result import Plot, Result, Row, Target
from benchmarks.team import PROCESSES
from benchmarks.workloads import Options
from raymoe.config import Config
from raymoe.config.sizes import sizes
from raymoe.train import train
from raymoe.train.events import Event, Logged
from raymoe_launch.compose import compose

NANOGPT_TOKENS, NANOGPT_PARAMETERS, NANOGPT_LOSS = 2000 * 12 * 64, 804_096, 1.88
LOSS = "validation loss"
DENSE = "dense"
VARIANTS = {
    "softmax": "",
    DENSE: "model=dense",
    **{name: f"router={name}" for name in ("sigmoid", "loss_free", "global_batch", "shared", "deepseek", "grouped")},
    **{f"capacity {factor}": f"model.moe.capacity_factor={factor}" for factor in (1.0, 1.25)},
    **{name: f"router={name}" for name in ("by_score", "noisy", "dense_first")},
}


@dataclass(frozen=True)
class Outcome:
    """The routing is that of the last tenth of the steps."""

    loss: float
    drop_rate: float
    loads: list[float]  # of every expert of every layer, where 1 is an even share


def run(options: Options) -> Result:
    seeds = range(1 if options.quick else 3)
    base = [
        *("model=shakespeare", f"data.path={options.data}", f"data.cache={options.scratch / 'tokens'}"),
        *("cluster.device=cpu", "cluster.threads=1", "eval.every=1000000", "checkpoint.every=1000000"),
        *(["train.steps=2", "train.global_batch=2", "eval.sequences=4"] if options.quick else []),
    ]
    preset = compose(base)
    configs = {
        (name, seed): _variant(preset, keys, seed, options.scratch / f"{name} {seed}")
        for seed in seeds
        for name, keys in VARIANTS.items()
    }
    (shipped_name,) = (name for name in VARIANTS if configs[name, 0].model == preset.model)
    outcomes = {}
    with ProcessPoolExecutor(2, PROCESSES) as pool:
        for (name, seed), outcome in zip(configs, pool.map(_train, configs.values()), strict=True):
            print(f"{name}, seed {seed}: {outcome}", flush=True)
            outcomes[name, seed] = outcome
    rows = {name: _row(name, configs[name, 0], [outcomes[name, seed] for seed in seeds]) for name in VARIANTS}
    shipped, best = rows[shipped_name], min(row[LOSS] for row in rows.values())
    tokens = preset.train.steps * preset.train.global_batch * preset.model.seq_len
    notes = [
        f"{tokens:,} tokens of {Path(str(options.data)).name}, with the loss over the whole held-out tenth."
        f" nanoGPT reports {NANOGPT_LOSS} on Tiny Shakespeare. Drops and loads are from the last tenth of the steps."
        f" `model=shakespeare` is the row {shipped_name}."
    ]
    targets = [
        Target("Mean validation loss", shipped[LOSS], "at most", 1.65, ""),
        Target("Against the dense model's", shipped[LOSS] / rows[DENSE][LOSS], "below", 1),
        Target("Against the best row's", shipped[LOSS] / best, "at most", 1),
        Target("Dead experts", shipped["dead experts"], "at most", 0, ""),
        Target("Tokens against nanoGPT's", tokens / NANOGPT_TOKENS, "at most", 1),
        Target("Active parameters against nanoGPT's", shipped["active"] / NANOGPT_PARAMETERS, "at most", 1),
    ]
    return Result(notes, {"Quality": list(rows.values())}, targets, [Plot("bars", "Quality", "model", LOSS, "kind")])


def _variant(preset: Config, keys: str, seed: int, folder: Path) -> Config:
    """The preset with the routing of `keys`. A shared expert takes a routed one's place, to keep the active size."""
    routing, moe = compose(keys.split()).model, preset.model.moe
    top_k = moe.top_k + moe.shared - routing.moe.shared
    moe = replace(routing.moe, experts=moe.experts, hidden=moe.hidden, top_k=top_k)
    model = replace(preset.model, dense_layers=routing.dense_layers, moe=moe)
    return replace(preset, model=model, seed=seed, run=replace(preset.run, dir=str(folder)))


def _train(config: Config) -> Outcome:
    records = []

    def keep(event: Event) -> None:
        if isinstance(event, Logged) and event.record["step"] > 0.9 * config.train.steps:
            records.append(event.record)

    loss = train(config, keep)["val_loss"]
    means = {name: statistics.mean(record[name] for record in records) for name in records[0] if "layer" in name}
    drop_rates = [mean for name, mean in means.items() if name.endswith("/drop_rate")]
    loads = [mean * config.model.moe.experts for name, mean in means.items() if "/load/" in name]
    return Outcome(loss, statistics.mean(drop_rates or [0.0]), loads)


def _row(name: str, config: Config, by_seed: list[Outcome]) -> Row:
    loads = [load for outcome in by_seed for load in outcome.loads]
    return {
        "model": name,
        "kind": "MoE" if loads else "dense",
        "active": sizes(config.model).active,
        LOSS: statistics.mean(outcome.loss for outcome in by_seed),
        "by seed": [outcome.loss for outcome in by_seed],
        "% of routes dropped": 100 * statistics.mean(outcome.drop_rate for outcome in by_seed),
        "least and most load": [min(loads), max(loads)] if loads else None,
        "dead experts": sum(load < 0.05 for load in loads),  # nearly idle counts too
    }
