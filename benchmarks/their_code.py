"""The step of `transformers`' own Qwen3-MoE under raymoe, beside its own expert parallelism and DDP."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
import torch.distributed as dist

from benchmarks.ours import Stepped, check_steps_agree, load, our_step
from benchmarks.result import Plot, Result, Target
from benchmarks.step import COMPILED, SHARDED, Entry
from benchmarks.step_peers import adamw, batches_of, qwen, qwen_losses, transformers_step
from benchmarks.team import ALLOCATORS, Team
from benchmarks.timing import interleave
from benchmarks.workloads import Keys, Options, describe, tokens_per_step
from raymoe.parallel.mesh import local_part
from raymoe.run.derived_keys import derive_keys

SHAPES = ("model.layers", "model.width", "model.heads", "model.moe.experts", "model.moe.hidden", "model.moe.top_k")


def run(options: Options) -> Result:
    shape, folder = options.step_shape(), str(options.scratch / "qwen")
    qwen(load(shape)[0], "grouped_mm").save_pretrained(folder)
    adapted, ddp = partial(adapted_step, folder=folder), partial(transformers_step, setting="grouped_mm")
    ours = Entry("their code under raymoe, split experts", adapted, SHARDED)
    copied = [Entry("transformers, DDP", ddp, allocator=allocator) for allocator in ALLOCATORS]
    copied += [] if options.quick else [Entry("transformers, DDP, compiled", ddp, COMPILED)]
    split = [
        Entry(
            f"transformers, its expert parallelism with {name}",
            partial(own_parallelism_step, folder=folder, **sizes),
            allocator=allocator,
        )
        for name, sizes in (("FSDP", {"fsdp_size": 2}), ("one shared batch", {"tp_size": 2, "tp_plan": {}}))
        for allocator in ALLOCATORS
    ]
    entries = [
        ours,
        Entry("their code under raymoe, copied experts", adapted),
        Entry("our decoder, split experts", our_step, SHARDED),
    ]
    entries += copied + split
    with ExitStack() as stack:
        teams = {allocator: stack.enter_context(Team(2, allocator=allocator)) for allocator in ALLOCATORS}
        steps = {entry.id: teams[entry.allocator].build(entry.build, shape | entry.keys) for entry in entries}
        for _ in range(2):  # the second step checks the first one's update
            for step in steps.values():
                step()
            check_steps_agree({name: step.results[-1] for name, step in steps.items()}, grad_tolerance=0.02)
        timings = interleave(steps, turns=options.turns(11), warmup=0)

    def lead(rivals: list[Entry]) -> float:
        return min(timings[entry.id].median for entry in rivals) / timings[ours.id].median

    rows = [
        {
            "trainer": each.name,
            "set-up": each.setup,
            "step": timings[each.id],
            "tokens/s": tokens_per_step(shape) / timings[each.id].median,
        }
        for each in entries
    ]
    targets = [
        Target("Against its own expert parallelism", lead(split), "at least", 1.8),
        Target("Against its best DDP setting", lead(copied), "at least", 1.15),
    ]
    notes = [f"As the part `step`, from the same weights and batches: {describe(shape)}."]
    return Result(notes, {"Their code": rows}, targets, [Plot("bars", "Their code", "trainer", "tokens/s", "set-up")])


def adapted_step(keys: Keys, folder: str) -> Callable[[], Stepped]:
    keys = {name: value for name, value in keys.items() if name not in SHAPES}
    keys |= {"model.init_from": folder, "model.implementation": "transformers", "optim.weight_decay": 0.1}
    return our_step(derive_keys(keys), balanced=False)  # those weights are balanced already


def own_parallelism_step(keys: Keys, folder: str, **sizes: object) -> Callable[[], Stepped]:
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    config, corpus = load(keys)
    layout, shared = DistributedConfig(ep_size=2, **sizes), "tp_size" in sizes
    model = AutoModelForCausalLM.from_pretrained(folder, distributed_config=layout, experts_implementation="grouped_mm")
    batches, parameters = batches_of(config, corpus, whole=shared), list(model.train().parameters())
    views = [torch.nn.Parameter(local_part(each.detach())) for each in parameters]  # the fused kernel takes no mixture
    optimizer = adamw(views, config.optim)

    def step() -> Stepped:
        loss, balance_loss = qwen_losses(model, *next(batches), config)
        (loss + balance_loss).backward()
        squares = torch.zeros(())
        for view, parameter in zip(views, parameters, strict=True):
            view.grad = local_part(parameter.grad)
            squares += view.grad.norm().square() / (2 if view.shape == parameter.shape else 1)
        dist.all_reduce(squares)
        torch.nn.utils.clip_grads_with_norm_(views, config.optim.clip or math.inf, squares.sqrt(), foreach=True)
        optimizer.step()
        model.zero_grad()
        return Stepped(loss.item() / 2, squares.sqrt().item())

    return step
