"""The whole training step, against `transformers` under DDP and DeepSpeed's two kinds of expert parallelism."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec

from benchmarks.ours import Stepped, check_steps_agree, our_step
from benchmarks.result import Plot, Result, Row, Target
from benchmarks.step_peers import deepspeed_autoep_step, deepspeed_moe_step, transformers_step
from benchmarks.team import ALLOCATORS, Contender, Team
from benchmarks.timing import Timing, best_cpu_rate, interleave
from benchmarks.workloads import Keys, Options, describe, tokens_per_step
from raymoe.config import Config
from raymoe.config.sizes import sizes
from raymoe.ops import library

SHARDED, COMPILED, DROPPING = {"parallel.expert": 2}, {"train.compile": True}, {"model.moe.capacity_factor": 1.0}
APART = "The machine's ceiling: 2 workers with half of the batch and experts each, which never communicate"


@dataclass
class Entry:
    name: str
    build: Callable[[Keys], Callable[[], Stepped]]
    keys: Keys = field(default_factory=dict)
    workers: int = 2
    allocator: str = "tuned"
    same_work: bool = True  # as our default: the same batches, and no route dropped

    @property
    def setup(self) -> str:
        return f"{self.workers} worker{'s' * (self.workers > 1)}, {self.allocator} allocator"

    @property
    def id(self) -> str:
        return f"{self.name}, {self.setup}"

    @property
    def compiled(self) -> bool:
        return COMPILED.items() <= self.keys.items()


_grouped = partial(transformers_step, setting="grouped_mm")
DEFAULT, ALONE = Entry("raymoe", our_step, SHARDED), Entry("raymoe", our_step, workers=1)
NARROW = Entry("raymoe, bf16", our_step, SHARDED | {"train.precision": "bf16"}, same_work=False)
NARROW_PEER = Entry("transformers grouped_mm, bf16", _grouped, {"train.precision": "bf16"}, same_work=False)
OURS = [
    DEFAULT,
    ALONE,
    Entry("raymoe, no overlap", our_step, SHARDED | {"parallel.overlap": False}),
    Entry("raymoe, compiled", our_step, SHARDED | COMPILED),
    NARROW,
    Entry("raymoe, unbalanced", partial(our_step, balanced=False), SHARDED | {"data.path": None}, same_work=False),
]
TRANSFORMERS = [
    *(Entry("transformers grouped_mm", _grouped, allocator=allocator) for allocator in ALLOCATORS),
    Entry("transformers grouped_mm", _grouped, workers=1),
    Entry("transformers grouped_mm, compiled", _grouped, COMPILED),
    Entry("transformers eager", partial(transformers_step, setting="eager")),
]
DEEPSPEED = [
    replace(entry, allocator=allocator)
    for entry in (
        Entry("DeepSpeed AutoEP", deepspeed_autoep_step),
        Entry("DeepSpeed MoE, dropless", deepspeed_moe_step),
        Entry("DeepSpeed MoE, capacity factor 1", deepspeed_moe_step, DROPPING, same_work=False),
    )
    for allocator in ALLOCATORS
]


def run(options: Options) -> Result:
    shape = options.step_shape()
    notes = [
        "Forward, backward, gradient sync, clipping and fused AdamW, with one thread for each worker:"
        f" {describe(shape)}. All start from the same weights. Their first two losses agree within 1e-4, and their"
        " gradient norms within 2%, since each library has its own balancing loss.",
        "On 2 workers raymoe and DeepSpeed split the experts, and `transformers` copies them under DDP. Random text"
        " and an enlarged embedding balance the load. The unbalanced row is an untrained model on real text. It and"
        " the rows that drop routes count towards no target.",
    ]
    entries = [*OURS, *TRANSFORMERS, *([NARROW_PEER] if library.has_bf16() else [])]  # or it would take minutes
    if find_spec("deepspeed"):
        entries += DEEPSPEED
    else:
        notes.append("DeepSpeed is left out: install the `bench` extra.")
    entries = [entry for entry in entries if not (options.quick and entry.compiled)]  # it takes a minute at any size

    with ExitStack() as stack:
        setups = {(entry.workers, entry.allocator) for entry in entries}
        teams = {setup: stack.enter_context(Team(setup[0], allocator=setup[1])) for setup in setups}
        steps = {e.id: teams[e.workers, e.allocator].build(e.build, shape | e.keys) for e in entries}
        for _ in range(2):  # the second step checks the first one's update
            for step in steps.values():
                step()
            check_steps_agree({e.id: steps[e.id].results[-1] for e in entries if e.same_work}, grad_tolerance=0.02)
        halves = {key: shape[key] // 2 for key in ("model.moe.experts", "train.global_batch")}
        apart = stack.enter_context(Team(2, linked=False)).build(our_step, shape | halves)
        apart()
        timings = interleave(steps | {APART: apart}, turns=options.turns(11), warmup=0)
        best = sum(teams[2, "tuned"].run(best_cpu_rate, False, options.quick))

    rows = [_row(entry, steps[entry.id], timings[entry.id], tokens_per_step(shape)) for entry in entries]
    ceiling = {"step": timings[APART], "against 1 worker": timings[ALONE.id].median / timings[APART].median}
    flops = sizes(Config.from_flat(shape).model).flops_per_token * tokens_per_step(shape)
    share = 100 * flops / timings[DEFAULT.id].median / best
    targets = [
        *_targets(entries, timings),
        Target(f"Share of {best / 1e9:.0f} GFLOP/s, the best matmul rate", share, "at least", 60, "%"),
    ]
    plot = Plot("bars", "Whole step", "trainer", "tokens/s", "set-up")
    return Result(notes, {"Whole step": rows, APART: [ceiling]}, targets, [plot])


def _row(entry: Entry, step: Contender, timing: Timing, tokens: int) -> Row:
    by_rank: list[tuple[Stepped, ...]] = list(zip(*step.results, strict=True))
    routes = [sum(stepped.routes for stepped in steps) for steps in by_rank]
    drop_rates = [stepped.drop_rate for steps in by_rank for stepped in steps]
    return {
        "trainer": entry.name,
        "set-up": entry.setup,
        "step": timing,
        "tokens/s": tokens / timing.median,
        "% of routes on each worker": [100 * share / sum(routes) for share in routes] if any(routes) else None,
        "% of routes dropped": 100 * sum(drop_rates) / len(drop_rates),
    }


def _targets(entries: list[Entry], timings: dict[str, Timing]) -> list[Target]:
    def seconds(entry: Entry) -> float:
        return timings[entry.id].median

    def lead(figure: str, ours: Entry, rivals: list[Entry], bound: float) -> Target:
        best = min(rivals, key=seconds)
        return Target(f"{figure} ({ours.name}; {best.id})", seconds(best) / seconds(ours), "at least", bound)

    like = [entry for entry in entries if entry.same_work and entry.workers == 2]
    peers = [entry for entry in like if entry not in OURS]
    fastest = min((entry for entry in like if entry in OURS), key=seconds)
    return [
        lead("Our defaults against the best uncompiled peer", DEFAULT, [p for p in peers if not p.compiled], 1.4),
        lead("Our fastest setting against the best peer", fastest, peers, 1.4),
        Target("2 workers against 1", seconds(ALONE) / seconds(DEFAULT), "at least", 1.75),
        lead("bf16 against our fp32", NARROW, [DEFAULT], 1.0 if NARROW_PEER in entries else 1 / 1.15),
        *([lead("bf16 against the peer's", NARROW, [NARROW_PEER], 1.5)] if NARROW_PEER in entries else []),
    ]
