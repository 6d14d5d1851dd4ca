"""Whole steps against the CPU's in fp64, with the host's waits counted, and the dispatcher over NCCL."""

import warnings

import pytest
import torch
import torch.distributed as dist

from raymoe import MoE
from raymoe.config import DataConfig
from raymoe.data import prepare_corpus
from raymoe.train.trainer import Trainer
from tests.runs import CPU, small, write_text

# Every token takes every expert, so that bf16 can change no choice.
BASE = {"model.width": 64, "model.kv_heads": 1, "model.moe.hidden": 32, "model.moe.top_k": 4, "model.vocab": 259}
BASE |= {"train.micro_batch": 2, "train.global_batch": 6}


@pytest.mark.parametrize(
    "keys",
    [
        {"data.isolate_documents": True, "optim.algorithm": "muon"},
        {"data.packing": False, "model.moe.capacity_factor": 0.5, "model.memory": "recompute"},
        {"lora.rank": 4, "model.stream": "coupled", "model.memory": "reversible"},
    ],
    ids=str,
)
def test_a_step_in_bf16_is_near_fp64_and_waits_once(device, keys, tmp_path):
    data = {name[5:]: value for name, value in keys.items() if name.startswith("data.")}
    corpus = prepare_corpus(
        DataConfig(str(write_text(tmp_path / "text")), documents="paragraph", **data), tmp_path / "tokens"
    )
    exact, ours = (
        Trainer(small(BASE, keys), corpus, CPU),
        Trainer(small(BASE, keys, {"train.precision": "bf16"}), corpus, device),
    )
    for trainer in exact, ours:
        trainer.gradients(trainer.micro_batches(1), 1)
    for (name, wanted), got in zip(exact.model.named_parameters(), ours.model.parameters(), strict=True):
        assert wanted.grad is None or (got.grad.cpu() - wanted.grad).norm() <= 2**-4 * wanted.grad.norm(), name
    if device.type == "cuda" and not (
        "lora.rank" in keys and torch.cuda.get_device_capability(device)[0] not in (9, 10)
    ):
        with warnings.catch_warnings(record=True) as waits:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                ours.step()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        assert sum("called a synchronizing" in str(each.message) for each in waits) == 1


def test_the_dispatcher_and_fsdps_bf16_gather_run_over_a_group_of_one(device, half, tmp_path):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    backend, store = "nccl" if device.type == "cuda" else "gloo", dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group(backend, store=store, rank=0, world_size=1)
    try:
        alone, split = (MoE(64, 32, 4, 2, 9, seed=0).to(device) for _ in range(2))
        split.experts.group, split.experts._ordinal, split.experts.spare = dist.group.WORLD, 0, 1
        policy = MixedPrecisionPolicy(half, torch.float32, cast_forward_inputs=False)
        fully_shard(
            split, mesh=dist.init_device_mesh(device.type, (1,)), mp_policy=policy, ignored_params={split.router.weight}
        )
        x, results = torch.randn(2, 20, 64, device=device), []
        for layer in alone, split:
            with torch.autocast(device.type, half):
                y = layer(x)[0]
            y.float().square().sum().backward()
            grad = layer.experts.w_in.grad
            results.append((y.float(), getattr(grad, "full_tensor", grad.detach)()))
        for wanted, got in zip(*results, strict=True):
            assert (got - wanted).abs().max() <= 2**-6 * wanted.abs().max()
    finally:
        dist.destroy_process_group()
