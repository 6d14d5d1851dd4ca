"""LoRA on a published MoE, beside `transformers` with PEFT on the same two cores."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import peft
import torch
import torch.nn.functional as F
import transformers

from benchmarks.footprint import peak_resident
from benchmarks.ours import Stepped, check_steps_agree, load, our_trainer, stepping
from benchmarks.published import SOURCE
from benchmarks.result import MIB, Result, Row, Target, pick
from benchmarks.step_peers import adamw, batches_of
from benchmarks.team import Team
from benchmarks.timing import interleave
from benchmarks.tiny_families import publish
from benchmarks.workloads import Keys, Options
from raymoe.run.derived_keys import derive_keys

OURS, ALONE, PEER = "raymoe, 2 workers with split experts", "raymoe, 1 worker", "transformers with PEFT"
LENGTH, MICRO_BATCH = 256, 4  # the peer runs out of 23 GiB at twice as many rows


def run(options: Options) -> Result:
    source = str(publish(options.scratch / "tiny", "granitemoe", torch.bfloat16)) if options.quick else SOURCE
    keys = {"model.init_from": source, "data.path": str(options.data), "data.cache": str(options.scratch / "tokens")}
    keys = derive_keys(keys | {"model.seq_len": LENGTH, "lora.rank": 8, "train.frozen_precision": "bf16"})
    small = _measure(keys | {"train.global_batch": 2}, options.turns(3), together=True)
    large = _measure(keys | {"train.global_batch": 16, "train.micro_batch": MICRO_BATCH}, 2, together=False)
    with Team(threads=2) as team:
        (per_parameter,) = team.run(_bytes_per_parameter, keys)

    def ratio(rows: list[Row], column: str) -> float:
        return pick(rows, column, trainer=OURS) / pick(rows, column, trainer=PEER)

    targets = [
        Target("Tokens/s at 512 tokens a step", ratio(small, "tokens/s"), "at least", 2.5),
        Target("Peak memory at 512 tokens a step", ratio(small, "peak MiB"), "at most", 0.6),
        Target("Tokens/s at 4,096 tokens a step", ratio(large, "tokens/s"), "at least", 1.0),
        Target("Bytes for a parameter of the base", per_parameter, "below", 3, ""),
    ]
    notes = [
        f"{source}, with rank 8 on attention and experts, computing in fp32 on rows of {LENGTH} tokens. The first"
        " losses agree within 1e-4. Memory is the peak resident size in the steps, summed over the workers."
    ]
    return Result(notes, {"512 tokens a step": small, "4,096 tokens a step": large}, targets)


def _measure(keys: Keys, turns: int, together: bool) -> list[Row]:
    """Contenders take turns only if they fit in memory `together`."""
    split = keys | {"parallel.expert": 2}
    entries = {OURS: (partial(Team, 2), _our_step, split), PEER: (partial(Team, threads=2), _peft_step, keys)}
    rounds = [entries, {ALONE: (partial(Team, threads=2), _our_step, keys)}] if together else []
    rows, firsts = [], {}
    for some in rounds or [{name: entry} for name, entry in entries.items()]:
        with ExitStack() as stack:
            steps = {name: stack.enter_context(team()).build(make, own) for name, (team, make, own) in some.items()}
            for step in steps.values():
                step.team.run(Path("/proc/self/clear_refs").write_text, "5")  # the peak of loading does not count
            for name, timing in interleave(steps, turns=turns, warmup=int(together)).items():
                rate, peak = keys["train.global_batch"] * LENGTH / timing.median, steps[name].team.run(peak_resident)
                rows.append({"trainer": name, "step": timing, "tokens/s": rate, "peak MiB": sum(peak) / MIB})
                firsts[name] = [each._replace(grad_norm=1) for each in steps[name].results[0]]  # each draws its factors
    check_steps_agree(firsts)
    return rows


def _our_step(keys: Keys) -> Callable[[], Stepped]:
    return stepping(our_trainer(keys))


def _bytes_per_parameter(keys: Keys) -> float:
    """Of all that a checkpoint holds, moments included."""
    trainer = our_trainer(keys)
    base = sum(each.numel() for each in trainer.model.parameters() if not each.requires_grad)
    return sum(each.nbytes for each in trainer.tensors().values()) / base


def _peft_step(keys: Keys) -> Callable[[], Stepped]:
    config, corpus = load(keys)
    model = transformers.AutoModelForCausalLM.from_pretrained(config.model.init_from, dtype=torch.float32)
    targets = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}
    targets["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, **targets)).train()
    learning, batches = (
        [each for each in model.parameters() if each.requires_grad],
        batches_of(config, corpus, whole=True),
    )
    optimizer = adamw(learning, config.optim)

    def step() -> Stepped:
        (inputs, targets), total = next(batches), 0.0
        for rows, wanted in zip(inputs.split(MICRO_BATCH), targets.split(MICRO_BATCH * LENGTH), strict=True):
            logits = model(input_ids=rows, use_cache=False).logits.flatten(0, 1)
            (loss := F.cross_entropy(logits, wanted, reduction="sum") / len(targets)).backward()
            total += loss.item()
        norm = torch.nn.utils.clip_grad_norm_(learning, config.optim.clip, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return Stepped(total, norm.item())

    return step
