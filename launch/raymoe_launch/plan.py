"""`launch plan`."""

import math
import shlex
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path

from raymoe.config import Config, ConfigError
from raymoe.config.overrides import parse_overrides, spelled, split
from raymoe.hf.adoption import check_axes
from raymoe.hf.published import architecture_of
from raymoe.plan import Prediction, predict, rank_layouts
from raymoe.plan.config import PlanConfig
from raymoe.plan.workload import check_can_plan
from raymoe_launch.compose import compose
from raymoe_launch.reference import key_entries

KEYS = dict(PlanConfig.declared_keys())
AXES = ("parallel.pipeline", "parallel.context")
LAYOUT = ("parallel.expert", "parallel.shard", "train.micro_batch", "model.memory")
UNSPLIT = (
    *(f"{axis}=1" for axis in AXES),
    "parallel.stage_layers=null",
    "parallel.expert=1",
    "parallel.shard=false",
    "train.micro_batch=null",
)
MOST_WORKERS = 16_384
GIB = 2**30


def help_text() -> str:
    keys = "\n".join(key_entries(KEYS))
    return f"keys of this command, as in `launch plan model=7b cluster.workers=64 plan.gpu=H200`:\n{keys}\n\n"


def run(overrides: Sequence[str], folder: Path | None, name: str | None) -> None:
    plan, training = _split(overrides)
    asked, workers, refusal = _compose(lambda *more: compose([*training, *more], folder, name))
    check_can_plan(asked)
    asked = _fitted(asked)
    size, trained = (architecture := architecture_of(asked.model)).sizes, ""
    if asked.freezes and not asked.model.own_code():
        from raymoe.run.keys import preview  # it loads numpy

        asked = preview(asked)
        trained = f" {_count(sum(architecture.tuned(asked).trained))} trained,"
    print(f"{_count(size.total)} parameters, {_count(size.active)} active,{trained} with cluster.workers={workers}.")
    if asked.cluster.device == "cpu":
        if refusal:
            raise refusal
        _show({"as given": predict(asked, plan)}, timed=False)
        print("Time and a suggestion are for GPUs. For them, leave cluster.device=cpu out.")
        return

    _say(_hardware(plan))
    if refusal:
        _say(f"As given, this would not start: {refusal}")
    given = None if refusal else predict(asked, plan)
    best = _best(asked, workers, plan)
    if not best.fits:
        print(f"Nothing fits on this many: the smallest layout needs {best.memory.total / GIB:,.1f} GiB.")
        best = _on_more_workers(asked, workers, plan) or best
    columns = {"as given": given} if given else {}
    if not best.fits:
        _show(columns | {"smallest": best})
        print("Doubling the workers found no fit. Use shorter sequences, a smaller model or a larger GPU.")
    elif given and given.fits and given.time.total <= best.time.total:
        _show(columns)
        print("No other layout, micro-batch or memory mode is predicted to be faster.")
    else:
        _show(columns | {"suggested": best})
        options = [*(["--config-dir", str(folder)] if folder else []), *(["--config-name", name] if name else [])]
        _suggest(best.config, asked, [*options, *training])
    print("These are predictions for an even load, which no GPU has checked. docs/plan.md has the assumptions.")


def _fitted(config: Config) -> Config:
    if not (config.data.path or config.data.sources):
        return config
    from raymoe.run.folder import has_open_length, with_data_keys  # only now, as it loads numpy

    if has_open_length(config):
        config = with_data_keys(config)
        print(f"model.seq_len={config.model.seq_len} fits the conversations.")
    return config


def _split(overrides: Sequence[str]) -> tuple[PlanConfig, list[str]]:
    """The `plan.*` keys are no part of a training's config, so that they cannot name or change a run."""
    own = [word for word in overrides if (name := split(word)[0]).lower().startswith("plan.") or f"plan.{name}" in KEYS]
    return PlanConfig.from_flat(parse_overrides(own, KEYS)), [word for word in overrides if word not in own]


def _compose(composed: Callable[..., Config]) -> tuple[Config, int, ConfigError | None]:
    """The config and its workers. If only the layout is wrong, the config is that of one worker, with the reason."""
    try:
        config = composed()
        check_axes(config, None)
    except ConfigError as refusal:
        if "divide" not in str(refusal):
            raise
        alone = composed(*UNSPLIT, "cluster.workers=1")  # raises again if it is the model that does not divide
        return alone, composed(*UNSPLIT, "train.global_batch=${cluster.workers}").cluster.workers, refusal
    return config, config.cluster.workers, None


def _best(config: Config, workers: int, plan: PlanConfig) -> Prediction:
    """The batch is rounded up to a multiple of the workers only if no layout that fits can share it as it is."""
    found = rank_layouts(config, plan, workers=workers)
    if not (found and found[0].fits) and config.train.global_batch % workers:
        batch = workers * math.ceil(config.train.global_batch / workers)
        found += rank_layouts(config, plan, workers=workers, batch=batch)
    return next((each for each in found if each.fits), None) or min(found, key=lambda each: each.memory.total)


def _on_more_workers(config: Config, workers: int, plan: PlanConfig) -> Prediction | None:
    powers = (2**power for power in range(workers.bit_length(), MOST_WORKERS.bit_length()))
    return next((best for more in powers if (best := _best(config, more, plan)).fits), None)


def _hardware(plan: PlanConfig) -> str:
    return (
        f"Each is one {plan.gpu} with {plan.usable_bytes / GIB:,.1f} GiB for tensors, {plan.node_gpus} to a node."
        f" It sends {plan.node_bytes_per_s / 1e9:g} GB/s within its node and {plan.network_bytes_per_s / 1e9:g} GB/s to"
        f" others. Assumed: {plan.efficiency:.0%} of its peak rate,"
        f" and {plan.bandwidth_efficiency:.0%} of each bandwidth."
    )


def _show(columns: dict[str, Prediction], timed: bool = True) -> None:
    cells = [_cells(prediction, timed) for prediction in columns.values()]
    print(f"\n{'':<30}" + "".join(f"{title:>12}" for title in columns))
    for row in zip(*cells, strict=True):
        print(f"{row[0][0]:<30}" + "".join(f"{text:>12}" for _, text in row))
    print()


def _cells(prediction: Prediction, timed: bool) -> list[tuple[str, str]]:
    flat, memory, traffic, time = prediction.config.flat(), prediction.memory, prediction.traffic, prediction.time
    rows = [
        (key, spelled(flat[key]))
        for key in ("cluster.workers", *AXES, *LAYOUT, "model.recompute", "model.keep_delivered")
    ]
    rows.append((f"Peak of a worker, in {prediction.precision}", _bytes(memory.total)))
    rows += [(f"  {part}", _bytes(amount)) for part, amount in memory._asdict().items()]
    if timed:
        rows.append(("  fits", "yes" if prediction.fits else "NO"))
    rows.append(("Sent by a worker in a step", _bytes(sum(traffic))))
    rows += [(f"  {part.replace('_', '-')}", _bytes(amount)) for part, amount in traffic._asdict().items()]
    if timed:
        rows.append(("Step", _seconds(time.total)))
        parts = (
            "matmuls",
            "other passes, and the update",
            "waiting for tokens",
            "waiting for all-reduce, FSDP",
            "filling the pipeline",
        )
        rows += [(f"  {part}", _seconds(seconds)) for part, seconds in zip(parts, time, strict=True)]
        rows += [("Tokens/s", f"{prediction.tokens_per_s:,.0f}"), ("MFU", f"{prediction.mfu:.0%}")]
    return rows


def _suggest(best: Config, asked: Config, arguments: list[str]) -> None:
    before, after = asked.flat(), best.flat()
    chosen = [key for key in after if key in LAYOUT or after[key] != before[key]]
    kept = [word for word in arguments if word.lstrip("+").partition("=")[0] not in chosen]
    command = shlex.join(["launch", "train", *kept, *(f"{key}={spelled(after[key])}" for key in chosen)])
    print(f"The fastest that fits:\n\n  {command}\n")
    if "train.global_batch" in chosen:
        print(f"The workers need a larger batch than {asked.train.global_batch}, and that does change the training.")


def _bytes(amount: float) -> str:
    if not amount:
        return "0"
    return f"{amount / GIB:,.1f} GiB" if amount >= GIB else f"{amount / 2**20:,.1f} MiB"


def _seconds(seconds: float) -> str:
    return "0" if not seconds else f"{seconds:,.2f} s" if seconds >= 1 else f"{1000 * seconds:.1f} ms"


def _count(parameters: int) -> str:
    return f"{parameters / 1e9:.2f}B" if parameters >= 1e9 else f"{parameters / 1e6:.2f}M"


def _say(text: str) -> None:
    print(textwrap.fill(text, 100, break_on_hyphens=False))
