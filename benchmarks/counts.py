"""What a step of `model=7b` on 8 H100s would make the host wait for, and the bytes that move outside its matmuls."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import _disable_current_modes

from benchmarks.plan import random_corpus
from benchmarks.pretend_cuda import CUDA, PretendCuda
from benchmarks.result import Result, Target
from benchmarks.team import Team
from benchmarks.timing import CPU
from benchmarks.workloads import Keys, Options
from raymoe.config import Config
from raymoe.data import Corpus
from raymoe.ops.loss import summed_cross_entropy
from raymoe.train.trainer import Trainer

GB = 1e9
SEVEN_B = {"model": "7b", "cluster.workers": 8, "parallel.expert": 8, "train.precision": "bf16"}
NARROW = {"model.width": 64, "model.heads": 2, "model.seq_len": 32, "model.vocab": 256, "model.moe.hidden": 16}
MODES = {
    "store": {},
    "recompute": {"model.memory": "recompute"},
    "reversible": {"model.memory": "reversible", "model.stream": "coupled"},
    "capacity": {"model.moe.capacity_factor": 1.0},
    "muon": {"optim.algorithm": "muon"},
    "spare experts": {"parallel.spare_experts": 2, "parallel.loan_price": 0},
}


def run(options: Options) -> Result:
    corpus, batch = random_corpus(options.scratch), {"train.global_batch": 32 if options.quick else 1024}
    with Team() as team:
        syncs = {
            mode: team.run(syncs_in_a_step, SEVEN_B | NARROW | batch | keys, corpus)[0] for mode, keys in MODES.items()
        }
        layer, unfused = (team.run(bytes_in_a_layer, SEVEN_B, corpus, triton)[0] for triton in (True, False))
        (loss,) = team.run(bytes_in_the_loss, 8192, 2048, 151_936)
    passes = 16 * batch["train.global_batch"] // 16
    tables = {
        "Host syncs in a step": [
            {"mode": mode, "syncs": each.total(), "where": dict(each)} for mode, each in syncs.items()
        ],
        "A layer, in a micro-batch": [{"operator": name, "GB": size / GB} for name, size in layer.most_common(16)],
        "Totals": [
            {"layer, GB": layer.total() / GB, "without Triton": unfused.total() / GB, "loss": loss.total() / GB}
        ],
    }
    targets = [
        Target("Most syncs in a step", max(each.total() for each in syncs.values()), "at most", passes + 1, ""),
        Target("Bytes outside a layer's matmuls", layer.total() / GB, "below", 6, " GB"),
        Target("Bytes outside the loss's matmuls, at a vocabulary of 152k", loss.total() / GB, "at most", 22, " GB"),
    ]
    return Result([__doc__], tables, targets)


@contextlib.contextmanager
def among_mirrors(workers: int) -> Iterator[None]:
    """The first of so many workers, of which each other one sends back as much as it is sent."""

    def all_to_all(into: Tensor, rows: Tensor, *splits: list[int], **_: object) -> Any:
        with _disable_current_modes():  # a transfer is counted apart
            if not splits:  # the sizes
                into.copy_(rows)
            elif not into.is_floating_point():
                into.zero_()
        return SimpleNamespace(wait=lambda: None)

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=workers)
    try:
        with mock.patch.object(dist, "all_to_all_single", all_to_all):
            yield
    finally:
        dist.destroy_process_group()


def on_a_gpu(config: Config, corpus: Corpus, **options: Any) -> Trainer:
    trainer = Trainer(config, corpus, CPU, **options)
    trainer.device = CUDA
    trainer.meter.start_clock(CUDA)
    return trainer


def syncs_in_a_step(keys: Keys, corpus: Corpus, **options: Any) -> Counter[str]:
    config = Config.from_flat(keys)
    with among_mirrors(config.cluster.workers), mock.patch("raymoe.autodiff.recompute._differs", lambda _: Mirrored):
        trainer = on_a_gpu(config, corpus)
        for _ in range(1 if config.model.is_decoder else 2):  # a family's head is probed in the first
            with PretendCuda(hollow=True, **options).running() as counted, contextlib.suppress(Mirrored):
                trainer.step()
    return counted.syncs


class Mirrored(Exception):
    """Kernels that do not run give a rerun other values."""


def bytes_in_a_layer(keys: Keys, corpus: Corpus, triton: bool = True) -> Counter[str]:
    """In a micro-batch that is neither a step's first nor its last."""
    one, two = (
        _bytes_in_a_pass(keys | {"model.layers": layers, "model.vocab": 256}, corpus, triton) for layers in (1, 2)
    )
    return two - one


def _bytes_in_a_pass(keys: Keys, corpus: Corpus, triton: bool) -> Counter[str]:
    config = Config.from_flat(keys)
    config = config.with_keys({"train.global_batch": 3 * config.cluster.workers * config.micro_batch})
    with among_mirrors(config.cluster.workers):
        with mock.patch("raymoe.moe.experts.draw_"):
            trainer, marks = on_a_gpu(config, corpus), []
        trainer.model.register_forward_pre_hook(lambda *_: marks.append(counted.moved.copy()))
        with PretendCuda(hollow=True, triton=triton).running() as counted:
            trainer.gradients(trainer.micro_batches(1), 1)
    return marks[2] - marks[1]


def bytes_in_the_loss(tokens: int, width: int, vocab: int) -> Counter[str]:
    """With the weight's cast, and the sum of its gradient with an earlier one."""
    hidden, weight = (torch.empty(rows, width, requires_grad=True) for rows in (tokens, vocab))
    weight.grad, targets = torch.empty_like(weight), torch.randint(vocab, (tokens,))
    with PretendCuda(hollow=True).running() as counted:
        with torch.autocast("cuda", torch.bfloat16):
            loss = summed_cross_entropy(hidden, weight, targets)
        loss.backward()
    return counted.moved
