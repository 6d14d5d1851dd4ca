"""What a checkpoint costs the training, written in the background and not."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.ours import our_trainer
from benchmarks.result import MIB, Result, Row, Target
from benchmarks.team import Team
from benchmarks.timing import interleave
from benchmarks.workloads import Keys, Options, describe
from raymoe.config import Config
from raymoe.config.sizes import sizes
from raymoe.run.checkpoint import Checkpoints

SAVE_EVERY = 50
COST = f"of a step, at one save in {SAVE_EVERY}, %"
NONE, BACKGROUND, WAITING = "no save", "checkpoint.background=true", "checkpoint.background=false"


def run(options: Options) -> Result:
    shape, steps = options.step_shape(), 2 if options.quick else 5
    default = {name: value for name, value in shape.items() if not name.startswith(("model.", "train."))}
    models = {"small": shape} if options.quick else {"default": default, "wider": shape}
    rows: list[Row] = []
    for model, keys in models.items():
        for workers in (2,) if options.quick else (1, 2):
            layout = {"cluster.workers": workers, "parallel.expert": workers}
            folder = options.scratch / f"saving-{model}-{workers}"
            rows += [
                {"model": model, "workers": workers} | row for row in _measure(keys | layout, folder, steps, options)
            ]
    worst = max(row[COST] for row in rows if row["saving"] == BACKGROUND)
    notes = [
        f"The default model, and a wider one: {describe(shape)}. Each worker has one thread. The stall is the time"
        f" until `save` returns. The cost is how much longer a save and the next {steps} steps take, up to the commit,"
        f" than {steps} steps alone, so it includes the cores and the GIL that the writing takes from training."
    ]
    target = Target(
        f"Worst cost of saving in the background, at one save in {SAVE_EVERY} steps", worst, "below", 5, "%"
    )
    return Result(notes, {"Saving a checkpoint": rows}, [target])


def _measure(keys: Keys, folder: Path, steps: int, options: Options) -> list[Row]:
    with Team(keys["cluster.workers"]) as team:
        contenders = {
            name: team.build(
                _stretch, keys | {"checkpoint.background": name == BACKGROUND}, name != NONE, steps, folder / name
            )
            for name in (NONE, BACKGROUND, WAITING)
        }
        timings = interleave(contenders, turns=options.turns(15), warmup=1)
    step_s = timings[NONE].median / steps
    rows: list[Row] = []
    for name in (BACKGROUND, WAITING):
        stall = statistics.median(max(by_rank) for by_rank in contenders[name].results[1:])
        cost = max(stall, timings[name].median - timings[NONE].median)
        rows.append(
            {
                "saving": name,
                "size, MiB": 12 * sizes(Config.from_flat(keys).model).total / MIB,
                "step, ms": 1000 * step_s,
                "stall, ms": 1000 * stall,
                "cost, ms": 1000 * cost,
                COST: 100 * cost / (SAVE_EVERY * step_s),
            }
        )
    return rows


def _stretch(keys: Keys, saves: bool, steps: int, folder: Path) -> Callable[[], float]:
    trainer = our_trainer(keys)
    checkpoints = Checkpoints(trainer, folder)

    def stretch() -> float:
        start = time.perf_counter()
        if saves:
            checkpoints.save()
        stall = time.perf_counter() - start
        for _ in range(steps):
            trainer.step()
        checkpoints.wait()
        return stall

    return stretch
