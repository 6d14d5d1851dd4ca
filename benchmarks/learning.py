"""What the coupled stream, depth routing and layer drop do to the loss, and the time that skipping saves."""

import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.ours import Stepped, our_trainer, stepping
from benchmarks.result import Plot, Result, Row, Target
from benchmarks.team import PROCESSES, Team
from benchmarks.timing import interleave
from benchmarks.workloads import Keys, Options
from raymoe.config import Config
from raymoe.run.checkpoint import Checkpoints
from raymoe.train import train

STREAMS = ("single", "coupled")
SKIPPING = (("model.depth.skip", 0.25), ("model.depth.skip", 0.5), ("model.layer_drop", 0.25))
LOSS = "validation loss"


def run(options: Options) -> Result:
    steps = options.steps or (3 if options.quick else 400)
    seeds = range(1 if options.quick else 3)
    base = {
        "data.path": str(options.data),
        "data.cache": str(options.scratch / "tokens"),
        "cluster.device": "cpu",
        "cluster.threads": 1,
        "train.steps": steps,
        "eval.every": steps,
        "eval.sequences": None,
        "checkpoint.every": steps,
    }
    if options.quick:
        base |= {"model.layers": 2, "model.width": 32, "model.seq_len": 16, "eval.sequences": 16}
    changes = {f"{stream} {seed}": {"model.stream": stream, "seed": seed} for stream in STREAMS for seed in seeds}
    skipping = {f"{name}={value}": {name: value} for name, value in SKIPPING}
    runs = {name: base | keys | {"run.dir": str(options.scratch / name)} for name, keys in (changes | skipping).items()}
    with ProcessPoolExecutor(2, PROCESSES) as pool:
        losses = dict(zip(runs, pool.map(_validation_loss, runs.values()), strict=True))

    by_seed = [{"stream": name, "seed": seed, LOSS: losses[f"{name} {seed}"]} for name in STREAMS for seed in seeds]
    means = {stream: statistics.mean(losses[f"{stream} {seed}"] for seed in seeds) for stream in STREAMS}
    timed = {"default": "single 0"} | {name: name for name in skipping}
    speeds = _speeds({label: runs[name] for label, name in timed.items()}, options)
    tables = {
        "Streams": by_seed,
        "Streams, mean over the seeds": [{"stream": stream, LOSS: mean} for stream, mean in means.items()],
        "Skipping, seed 0": [{"model": label, LOSS: losses[name]} | speeds[label] for label, name in timed.items()],
    }
    notes = [
        f"The default model after {steps} steps on {Path(str(options.data)).name}, with the loss over the whole"
        " held-out tenth. Step times and shares come from further steps of the trained models, which take turns on one"
        " thread. Depth routing skips a block's MoE, and layer drop skips its attention too."
    ]
    target = Target("Coupled stream's loss against the single's", means["coupled"] / means["single"], "at most", 1.02)
    return Result(notes, tables, [target], [Plot("lines", "Streams", "seed", LOSS, "stream")])


def _validation_loss(keys: Keys) -> float:
    return train(Config.from_flat(keys), report=lambda event: None)["val_loss"]


def _speeds(runs: dict[str, Keys], options: Options) -> dict[str, Row]:
    with Team() as team:
        steps = {name: team.build(_trained_step, keys) for name, keys in runs.items()}
        # Several steps in a sample, since layer drop makes each one's cost a matter of chance.
        timings = interleave(steps, turns=options.turns(9), warmup=1, calls=1 if options.quick else 8)
    routes = {name: sum(stepped.routes for (stepped,) in step.results) for name, step in steps.items()}
    return {
        name: {
            "% skipped": 100 * (1 - routes[name] / routes["default"]),
            "step": timing,
            "time against default": timing.median / timings["default"].median,
        }
        for name, timing in timings.items()
    }


def _trained_step(keys: Keys) -> Callable[[], Stepped]:
    trainer = our_trainer(keys | {"optim.lr": 0.0})  # the same work, on weights that stay as they were evaluated
    Checkpoints(trainer, Path(keys["run.dir"])).load_newest()
    assert trainer.progress.step == keys["train.steps"], "The run's last checkpoint did not load."
    return stepping(trainer)
