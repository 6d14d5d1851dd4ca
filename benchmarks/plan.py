"""Holds `launch plan`'s memory and traffic against real training steps on the CPU."""

import itertools
import json
import weakref
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.result import MIB, Result, Target
from benchmarks.team import Team
from benchmarks.workloads import Options
from raymoe.config import Config, DataConfig
from raymoe.data import Corpus, prepare_corpus
from raymoe.moe.router import TopK
from raymoe.parallel.mesh import local_part
from raymoe.plan import predict
from raymoe.plan.config import PlanConfig
from raymoe.train.trainer import Trainer

BASE = (
    "cluster.device=cpu model.layers=4 model.width=128 model.seq_len=128 model.moe.experts=16 model.moe.hidden=64"
    " model.moe.top_k=4 train.global_batch=16"
)
SMALL = "model.layers=2 model.width=64 model.seq_len=64 model.moe.experts=8 model.moe.hidden=32"
RECOMPUTE, REVERSIBLE = "model.memory=recompute", "model.stream=coupled model.memory=reversible"
TWO, SPLIT = "cluster.workers=2", "cluster.workers=2 parallel.expert=2"
FOUR = "cluster.workers=4 train.global_batch=32"
HEAVY = "model.moe.hidden=512"  # weights outweigh activations
MUON = "optim.algorithm=muon"
CASES = [
    "",
    RECOMPUTE,
    f"{RECOMPUTE} model.recompute=attention",
    f"{RECOMPUTE} model.recompute=experts",
    "model.stream=coupled",
    REVERSIBLE,
    "train.micro_batch=2",
    "train.precision=fp64",
    "train.precision=bf16",
    f"train.precision=bf16 model.moe.kernel=grouped {RECOMPUTE}",
    "model.vocab=32768",
    "model.vocab=32768 model.tie_embeddings=true train.micro_batch=2",
    "model.dense_layers=2 model.kv_heads=1 model.qk_norm=none",
    f"{HEAVY} train.global_batch=2",
    TWO,
    f"{TWO} {HEAVY} train.micro_batch=1",
    SPLIT,
    f"{SPLIT} parallel.overlap=false {RECOMPUTE}",
    f"{SPLIT} {RECOMPUTE}",
    f"{SPLIT} {RECOMPUTE} model.keep_delivered=true",
    f"{SPLIT} {REVERSIBLE}",
    f"{SPLIT} model.moe.top_k=1",
    f"{SPLIT} model.moe.capacity_factor=0.5",
    f"{SPLIT} model.moe.capacity_factor=1",
    f"{SPLIT} train.precision=bf16 model.moe.kernel=grouped train.micro_batch=4",
    f"{SPLIT} {HEAVY} train.micro_batch=1",
    f"{TWO} parallel.shard=true",
    f"{TWO} parallel.shard=true {HEAVY} train.micro_batch=1",
    f"{TWO} parallel.shard=true {REVERSIBLE}",
    f"{SPLIT} parallel.shard=true {RECOMPUTE} train.micro_batch=4",
    f"{SPLIT} parallel.shard=true model.vocab=32768 train.micro_batch=1",
    f"{FOUR} parallel.expert=4",
    f"{FOUR} parallel.expert=2 {RECOMPUTE}",
    f"{FOUR} parallel.expert=2 parallel.shard=true {HEAVY} train.micro_batch=2 train.precision=bf16",
    f"{FOUR} parallel.shard=true {HEAVY} {RECOMPUTE} train.micro_batch=2",
    f"{TWO} parallel.context=2",
    f"{SPLIT} parallel.context=2 model.kv_heads=1 {RECOMPUTE}",
    f"{TWO} parallel.pipeline=2",
    f"{TWO} parallel.pipeline=2 model.vocab=32768 model.tie_embeddings=true {RECOMPUTE}",
    f"{TWO} {HEAVY} {MUON}",
    f"{SPLIT} parallel.shard=true {HEAVY} {MUON}",
    f"{FOUR} parallel.context=4",
    f"{FOUR} parallel.pipeline=4",
    f"{FOUR} parallel.pipeline=2 parallel.context=2 parallel.expert=2 train.micro_batch=4",
    f"{FOUR} parallel.pipeline=2 parallel.shard=true {HEAVY} {MUON}",
]


class Watcher(TorchDispatchMode):
    """Sees every operator: the tensors that are alive after it, and what FSDP's collectives send in a ring.

    It misses the buffers that an operator frees before it returns.
    """

    def __init__(self, existing: list[torch.Tensor]) -> None:
        super().__init__()
        self.peak, self.sent = 0, Counter[str]()
        self._storages = weakref.WeakSet(local_part(tensor).untyped_storage() for tensor in existing)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back as operators on the local parts
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.c10d._allgather_base_.default:
            self.sent["gather"] += args[0].nbytes - args[1].nbytes
        elif func is torch.ops._c10d_functional.all_gather_into_tensor.default:
            self.sent["gather"] += result.nbytes - args[0].nbytes
        elif func is torch.ops.c10d._reduce_scatter_base_.default:
            self.sent["reduce_scatter"] += args[1].nbytes - args[0].nbytes
        if not func.is_view:
            self._storages.update(leaf.untyped_storage() for leaf in tree_leaves(result) if torch.is_tensor(leaf))
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self._storages))  # FSDP resizes them
        return result


def config_of(overrides: str) -> Config:
    pairs = (word.split("=") for word in overrides.split())
    return Config.from_flat({name: json.loads(text) if _is_literal(text) else text for name, text in pairs})


def _is_literal(text: str) -> bool:
    return text[0].isdigit() or text in ("true", "false")


def random_corpus(folder: Path) -> Corpus:
    (folder / "text.txt").write_bytes(np.random.default_rng(0).integers(32, 127, 2**16, dtype=np.uint8).tobytes())
    return prepare_corpus(DataConfig(path=str(folder / "text.txt")), folder / "tokens")


def balance(trainer: Trainer) -> None:
    """Each position gets experts drawn at random, and the same ones when its branch runs again."""
    config, generator = trainer.config, torch.Generator().manual_seed(trainer.layout.rank)
    moe, tokens = config.model.moe, config.micro_batch * config.model.seq_len // config.parallel.context
    for module in trainer.model.modules():
        if isinstance(module, TopK):
            scores = torch.rand(tokens, moe.experts, generator=generator)
            if moe.top_groups < moe.groups:
                shut = torch.rand(tokens, moe.groups, generator=generator).argsort() >= moe.top_groups
                scores -= shut.repeat_interleave(moe.experts // moe.groups, dim=1).float()
            chosen = scores.topk(moe.top_k).indices
            module.register_forward_hook(lambda *_, chosen=chosen: chosen.clone())


def measure(config: Config, corpus: Corpus) -> dict[str, float]:
    """Bytes in one step: the fullest worker's peak, and what the mean worker sent. Every worker calls this."""
    trainer = Trainer(config, corpus, torch.device("cpu"))
    balance(trainer)
    with Watcher(list(trainer.tensors().values())) as watcher:
        trainer.step()
    tokens, all_reduce, _ = trainer.meter.take()
    table = torch.zeros(trainer.layout.workers, 5, dtype=torch.float64)
    own = [watcher.peak, tokens, all_reduce, watcher.sent["gather"], watcher.sent["reduce_scatter"]]
    table[trainer.layout.rank] = table.new_tensor(own)
    peaks, *sent = trainer.layout.sum(table).T
    names = "tokens", "all_reduce", "gather", "reduce_scatter"
    return {"memory": peaks.max().item()} | {name: each.mean().item() for name, each in zip(names, sent, strict=True)}


def predicted(config: Config) -> dict[str, float]:
    prediction = predict(config, PlanConfig())
    return {"memory": prediction.memory.total} | prediction.traffic._asdict()


def run(options: Options) -> Result:
    corpus = random_corpus(options.scratch)
    cases = [RECOMPUTE, f"{SPLIT} parallel.shard=true"] if options.quick else CASES
    base = f"{BASE} {SMALL}" if options.quick else BASE
    configs = {case: config_of(f"{base} {case}") for case in cases}
    cases = sorted(cases, key=lambda case: configs[case].cluster.workers)
    rows, errors = [], defaultdict[str, list[float]](list)
    for workers, group in itertools.groupby(cases, lambda case: configs[case].cluster.workers):
        with Team(workers) as team:
            for case in group:
                expected, row = predicted(configs[case]), {"overrides": f"`{case}`" if case else "none"}
                for name, real in team.run(measure, configs[case], corpus)[0].items():
                    row[name] = ""
                    if real or expected[name]:
                        errors[name].append(expected[name] / real - 1)
                        row[name] = f"{real / MIB:.2f} ({errors[name][-1]:+.1%})"
                rows.append(row)
    notes = [
        f"One step of `{base}`, with tokens routed evenly at random. Each cell is the measured MiB, and the"
        " prediction's error. Memory is the fullest worker's peak of tensors. The rest is what the mean worker sent."
    ]
    targets = [
        Target(f"Worst error in {name}", 100 * max(map(abs, found)), "at most", 15 if name == "memory" else 5, "%")
        for name, found in errors.items()
    ]
    return Result(notes, {"Predictions against real steps": rows}, targets)
