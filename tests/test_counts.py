"""The CUDA branches, on CPU tensors that pretend: their results, their host syncs and their bytes."""

import functools
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from benchmarks import counts
from benchmarks.counts import MODES, NARROW, SEVEN_B
from benchmarks.plan import random_corpus
from benchmarks.pretend_cuda import CUDA, PretendCuda
from benchmarks.team import Team
from benchmarks.tiny_families import publish
from raymoe import Layout
from raymoe.config import Config, DataConfig
from raymoe.config.sizes import describe
from raymoe.data import prepare_corpus
from raymoe.inference import load_model
from raymoe.plan.workload import Workload
from raymoe.run.derived_keys import derive_keys
from raymoe.train.metrics import step_metrics
from raymoe.train.trainer import Trainer
from tests.inference.trained import train_run
from tests.ops.experts.interpreter import start_interpreter
from tests.runs import CPU, small
from tests.workers import Workers

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")]

TWO_PASSES = SEVEN_B | NARROW | {"model.layers": 3, "train.global_batch": 32}
ALONE = {"cluster.workers": 1, "parallel.expert": 1, "train.global_batch": 4}
layout_of = functools.cache(Layout)


@pytest.fixture(scope="module")
def apart():
    """Runs a function in a process that has no process group."""
    with Team() as team:
        yield lambda function, *arguments, **options: team.run(functools.partial(function, **options), *arguments)[0]


@pytest.fixture(scope="module")
def isolated(text, tmp_path_factory):
    data = DataConfig(path=str(text), documents="paragraph", isolate_documents=True)
    return prepare_corpus(data, tmp_path_factory.mktemp("cache"))


def test_the_harness_sees_syncs_bytes_and_mixed_devices():
    with PretendCuda().running() as counted:
        x, host = torch.ones(4, 5, device="cuda"), torch.ones(4, 5)
        assert x.is_cuda and (x + 1).device == CUDA and host.is_cpu and not counted.syncs
        assert counted.moved["add"] == 2 * 80
        x.sum().item(), x.tolist(), x.nonzero(), x[x > 0], x.cpu(), host.to("cuda"), x.new_tensor([1.0])
        host.to("cuda", non_blocking=True), host.tolist()
        assert counted.syncs.total() == 7
        with pytest.raises(RuntimeError, match="on cpu and cuda:0"):
            x + host


@pytest.mark.parametrize("keys", [*MODES.values(), {"data.packing": False}, {"lora.rank": 8}], ids=str)
def test_the_host_waits_once_for_each_split_layer_and_once_for_the_step(keys, apart, corpus):
    assert apart(counts.syncs_in_a_step, TWO_PASSES | keys, corpus).total() == 2 * 3 + 1
    assert apart(counts.syncs_in_a_step, TWO_PASSES | keys | ALONE, corpus).total() == 1


def test_nor_does_it_wait_on_an_a100_or_for_documents(apart, isolated):
    assert apart(counts.syncs_in_a_step, TWO_PASSES, isolated, generation=8).total() == 2 * 3 + 1


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "deepseek_v3"])
def test_nor_for_a_transformers_model(family, apart, isolated, tmp_path):
    keys = {"model.init_from": str(publish(tmp_path, family)), "model.implementation": "transformers"}
    keys |= {"model.seq_len": 16, "model.memory": "recompute", "train.precision": "bf16", "train.micro_batch": 2}
    assert apart(counts.syncs_in_a_step, derive_keys(keys | ALONE), isolated).total() == 1


def test_a_layer_of_7b_moves_under_6_gb_outside_its_matmuls_as_the_plan_says(apart, tmp_path):
    moved = apart(counts.bytes_in_a_layer, SEVEN_B, random_corpus(tmp_path)).total()
    shapes = describe((config := Config.from_flat(SEVEN_B)).model)
    planned = sum(branch.moved for branch in Workload.of(config, 0, shapes, shapes.tuned(config)).branches[:2])
    assert moved < 6e9 and planned == pytest.approx(moved, rel=0.05)


def test_the_loss_at_a_vocabulary_of_152k_moves_under_22_gb(apart):
    assert apart(counts.bytes_in_the_loss, 8192, 2048, 151_936).total() < 22e9


def test_only_a_vocabulary_that_does_not_align_is_padded(apart):
    padded = ["constant_pad_nd" in apart(counts.bytes_in_the_loss, 8, 8, vocab) for vocab in (50_257, 50_304)]
    assert padded == [True, False]


@pytest.fixture(scope="module")
def interpreting(tmp_path_factory):
    two = Workers(2, tmp_path_factory.mktemp("workers"), "spawn")
    two.run(start_interpreter)
    yield two
    two.close()


def on_both(keys, corpus, triton):
    """The gradients and the metrics on a CPU and by the CUDA branches, and the kernels that those used."""
    config, results = small(keys), []
    for pretending in (False, True):
        trainer = Trainer(config, corpus, CPU, layout_of(config.parallel.expert))
        trainer.model.embedding.weight.detach().add_(0.2)
        trainer.device, harness = CUDA if pretending else CPU, PretendCuda(triton=triton)
        with harness.running() if pretending else torch.enable_grad():
            metrics = step_metrics(trainer.gradients(trainer.micro_batches(1), 1), config, trainer.layout)
        results.append(({name: each.grad for name, each in trainer.model.named_parameters()}, metrics))
    return *results, set(harness.kernels)


@pytest.mark.parametrize(
    "keys",
    [
        {"model.moe.capacity_factor": 1.0, "model.qk_norm": "full", "data.packing": False, "model.vocab": 259},
        {"parallel.expert": 2, "parallel.spare_experts": 1, "parallel.loan_price": 0, "model.moe.capacity_factor": 1.5},
        {"parallel.expert": 2, "model.memory": "recompute", "model.qk_norm": "none", "model.head_dim": 6},
    ],
    ids=str,
)
def test_tritons_kernels_give_the_cpus_gradients_in_fp32(keys, interpreting, corpus):
    keys = keys | {"cluster.workers": 2, "train.precision": "fp32", "model.layers": 1, "model.kv_heads": 1}
    for wanted, got, kernels in interpreting.run(on_both, keys | {"train.global_batch": 2}, corpus, True):
        assert {"up_kernel", "norm_gradient_kernel", "cross_entropy_kernel"} <= kernels
        assert_close(got, wanted, rtol=1e-4, atol=1e-6, check_dtype=False)


def test_without_triton_bf16_takes_the_grouped_and_the_variable_length_kernel(interpreting, isolated):
    keys = {"cluster.workers": 2, "train.precision": "bf16", "model.kv_heads": 1, "model.vocab": 259}
    keys |= {"model.moe.top_k": 4, "model.moe.capacity_factor": 0.5, "train.micro_batch": 1}  # so no choice can differ
    for (wanted, _), (got, _), kernels in interpreting.run(on_both, keys, isolated, False):
        assert kernels == {"varlen_attn"}
        assert all((got[name] - each).norm() <= 2**-5 * each.norm() for name, each in wanted.items())


def evaluated_on_gpus(folder, free):
    with (
        mock.patch.multiple(torch.cuda, device_count=lambda: 3, mem_get_info=lambda device: (free, free)),
        PretendCuda(triton=False).running(),
    ):
        trained = load_model(folder, device=CUDA, compact=True)
        places = [block.attention.qkv.weight.device.index for block in trained.model.blocks]
        return places, trained.model.blocks[0].attention.qkv.weight.numel(), trained.evaluate().loss


def test_a_model_that_one_gpu_cannot_hold_is_spread_or_streamed(apart, text, tmp_path):
    keys = {"model.layers": 4, "model.width": 32, "data.isolate_documents": True}
    wanted = pytest.approx(train_run(tmp_path / "run", text, keys)["val_loss"], rel=1e-10)
    found = [apart(evaluated_on_gpus, str(tmp_path / "run"), free) for free in (10**6, 250_000, 10**4)]
    assert found == [([0, 0, 0, 0], 3072, wanted), ([0, 1, 1, 1], 3072, wanted), ([0, 0, 0, 0], 0, wanted)]
