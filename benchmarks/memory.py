"""What each memory mode holds, against depth, and what it costs in time and traffic."""

from collections.abc import Callable

import torch

from benchmarks.footprint import resident_growth, tensor_growth
from benchmarks.ours import check_steps_agree, our_step, our_trainer
from benchmarks.result import MIB, Plot, Result, Row, Target, pick
from benchmarks.team import Team
from benchmarks.timing import interleave
from benchmarks.workloads import Keys, Options, describe

MODES = ("store", "recompute", "reversible")
ACTIVATIONS = "activations, MiB"


def run(options: Options) -> Result:
    shape = options.step_shape() | {"model.stream": "coupled"}
    depths = (1, 2, 3) if options.quick else (4, 12, 24, 48)
    shallow, middle, deep = depths[0], depths[-2], depths[-1]

    def keys(mode: str, layers: int) -> Keys:
        return shape | {"model.memory": mode, "model.layers": layers}

    def measure(growth: Callable[..., int], allocator: str, mode: str, layers: int) -> Row:
        with Team(threads=2, allocator=allocator) as team:
            (size,) = team.run(activation_bytes, growth, keys(mode, layers))
        return {"mode": mode, "layers": layers, ACTIVATIONS: size / MIB}

    sizes = [measure(tensor_growth, "tuned", mode, layers) for mode in MODES for layers in depths]
    resident = [measure(resident_growth, "default", "reversible", layers) for layers in (shallow, deep)]

    with Team(threads=2) as team:
        steps = {mode: team.build(our_step, keys(mode, middle)) for mode in MODES}
        for step in steps.values():
            step()
        check_steps_agree({mode: step.results[0] for mode, step in steps.items()})
        timings = interleave(steps, turns=options.turns(5), warmup=0)
    slowdown = {mode: timings["reversible"].median / timings[mode].median for mode in MODES}
    times = [{"mode": mode, "step": timings[mode], "reversible against it": slowdown[mode]} for mode in MODES]

    def size(mode: str, layers: int) -> float:
        return pick(sizes, ACTIVATIONS, mode=mode, layers=layers)

    growth = size("reversible", deep) / size("reversible", shallow)
    saving = size("store", middle) / size("reversible", middle)
    targets = [
        Target(f"Reversible's memory, {deep} layers against {shallow}", growth, "at most", 1.1),
        Target(f"Store's memory against reversible's, {middle} layers", saving, "at least", 10),
        Target("Reversible's step time against store's", slowdown["store"], "at most", 1.4),
        Target("Reversible's step time against recompute's", slowdown["recompute"], "at most", 1.08),
    ]
    title = "Activation memory against depth"
    tables = {
        title: sizes,
        "The same as the rise in resident memory, which also counts autograd's graph": resident,
        f"Whole step at {middle} layers, 2 threads": times,
        f"Recomputation on 2 workers with split experts, {shallow} layers": _deliveries(keys("recompute", shallow)),
    }
    notes = [
        f"{describe(shape)}, but for the depth. Activation memory is the peak of all tensors that forward and backward"
        " allocate, temporaries included. Weights and their gradients exist beforehand, and do not count."
    ]
    return Result(notes, tables, targets, [Plot("lines", title, "layers", ACTIVATIONS, "mode", log=True)])


def _deliveries(keys: Keys) -> list[Row]:
    rows, steps = [], {}
    for keep in (False, True):
        chosen = keys | {"parallel.expert": 2, "model.keep_delivered": keep}
        with Team(2, allocator="default") as team:
            resident = max(team.run(activation_bytes, resident_growth, chosen))
            step = team.build(our_step, chosen)
            step()
        steps[f"keep_delivered={keep}"] = step.results[0]
        sent = sum(stepped.token_bytes for stepped in step.results[0]) / MIB
        rows.append({"keep_delivered": keep, "all-to-all, MiB a step": sent, "a worker's rise, MiB": resident / MIB})
    check_steps_agree(steps)
    full = rows[0]["all-to-all, MiB a step"]
    return [row | {"% of bytes saved": 100 * (1 - row["all-to-all, MiB a step"] / full)} for row in rows]


def activation_bytes(growth: Callable[[Callable[[], object]], int], keys: Keys) -> int:
    trainer = our_trainer(keys)
    # Subtracting the gradients afterwards would be wrong: with `store`, the peak comes before any exists.
    for parameter in trainer.model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    batches = trainer.micro_batches(1)
    return growth(lambda: trainer.gradients(batches, 1))
