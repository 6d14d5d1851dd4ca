"""The families that differ the most, against their unmodified code. `python -m benchmarks families` takes them all."""

import pytest
import torch

from benchmarks.families import THEIR_CODE, lora_round_trip, prove
from benchmarks.tiny_families import publish
from raymoe.config import Config
from raymoe.model.interface import moe_layers
from raymoe.testing import check_gradients
from raymoe.testing.trial import Trial

pytestmark = pytest.mark.slow

# By what is special: whether our kernels compute it, it has a routing bias, and it keeps packed documents apart.
FAMILIES = {
    "granitemoe": (True, False, True),  # scaled logits and a tied head
    "gpt_oss": (True, False, True),  # biases, a clamp, and transposed and interleaved stacks
    "deepseek_v3": (True, True, True),  # groups, shared experts and dense blocks
    "deepseek_v4": (True, True, False),  # routes from a table, several streams and a sparse indexer
    "qwen3_5_moe": (True, False, False),  # linear attention, within a multimodal model
    "nemotron_h": (False, True, False),  # Mamba, and experts with no gate
    "gemma4_text": (False, False, True),  # a router that gives probabilities, and a soft cap
    "llama4_text": (True, False, False),  # a gate on the expert's input
    "dbrx": (True, False, True),  # flat stacks
    "longcat_flash": (True, True, True),  # routes to no expert
    "ergo": (False, True, True),  # a norm after each expert
    "ernie4_5_moe": (True, True, True),  # a bias that is a parameter
}


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_on_two_workers_the_round_trip_and_generation(family, workers, tmp_path):
    row = prove(family, tmp_path, workers(2))
    assert (row["tuned"], row["bias"], row["packs"]) == FAMILIES[family] and row["lora"] <= 1e-5


@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_ocr2", "inkling2_text"])
def test_lora_where_an_indexer_reads_its_weights_type_and_where_peft_renames(family, tmp_path):
    assert lora_round_trip(publish(tmp_path / "source", family, torch.bfloat16), tmp_path, THEIR_CODE) <= 1e-5


def failures(config):
    findings = check_gradients(config)
    return findings.failed, [group.name for group in findings.groups], findings.coverage.dropped > 0


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("gpt_oss", {"parallel.shard": True, "data.isolate_documents": True}),
        ("deepseek_v3", {"model.memory": "recompute", "model.moe.truncate": "score", "data.packing": False}),
        ("longcat_flash", {"data.packing": False, "model.moe.balance_over": "batch"}),
        ("llama4_text", {"train.micro_batch": 1}),
    ],
)
def test_the_gradient_check_holds_a_layout_to_differences_and_to_the_unmodified_model(family, keys, tiny, workers):
    keys = keys | {"model.moe.capacity_factor": 1.0, "model.moe.balance_weight": 0.1, "model.moe.z_weight": 0.01}
    config = Config.from_flat(keys | {"model.init_from": tiny(family), "cluster.workers": 2, "parallel.expert": 2})
    failed, groups, dropped = workers(2).run(failures, config)[0]
    assert (failed, dropped) == ([], True) and {"experts", "router", "attention"} <= {*groups}


def test_the_gradient_check_finds_a_wrong_kernel(tiny, monkeypatch):
    monkeypatch.setattr("raymoe.ops.experts.looped.swiglu_backward", lambda grad, up, *_: torch.zeros_like(up))
    assert "experts" in check_gradients(Config.from_flat({"model.init_from": tiny("gpt_oss")})).failed


@pytest.mark.parametrize(
    ("family", "habits"),
    [("gpt_oss", set()), ("deepseek_v3", {"sigmoid"}), ("gemma4_text", {"gives probabilities"})],
)
def test_a_routers_scores_are_told_from_its_operators(family, habits, tiny, monkeypatch):
    """The reference of the gradient check takes these on trust."""
    seen = []
    monkeypatch.setattr(Trial, "reference", lambda trial: seen.extend(moe_layers(trial.trainer.model)) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        check_gradients(Config.from_flat({"model.init_from": tiny(family)}))
    assert seen and all(layer.router.habits == {"ran", "topk", *habits} for layer in seen)
