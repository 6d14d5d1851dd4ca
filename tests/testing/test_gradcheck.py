import itertools
import subprocess
import sys
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

from raymoe.config import Config
from raymoe.config.sizes import sizes
from raymoe.model.decoder import Decoder
from raymoe.moe.experts import Experts
from raymoe.moe.router import Router
from raymoe.parallel.all_to_all import _Receive
from raymoe.parallel.gradients import GradientSync
from raymoe.testing import check_gradients
from raymoe.testing.decisions import recording, replaying
from raymoe.testing.shrink import changes, shrink
from tests.hf.published import publish
from tests.runs import drawn, outcome

OPTIONS = {
    "store": {},
    "recompute": {"model.memory": "recompute"},
    "reversible": {"model.memory": "reversible", "model.stream": "coupled"},
    "alone": {},
    "replicas": {"cluster.workers": 2},
    "split": {"cluster.workers": 2, "parallel.expert": 2},
    "grid": {"cluster.workers": 4, "parallel.expert": 2},
    "dropless": {},
    "capacity": {"model.moe.capacity_factor": 1.25},
    "packed": {},
    "padded": {"data.packing": False},
    "straight": {},
    "layer_drop": {"model.layer_drop": 0.01},
    "depth": {"model.depth.skip": 0.3},
    "accumulate": {"train.micro_batch": 2},
    "dropout": {"model.dropout": 0.1},
    "dense": {"model.dense_layers": 1},
    "all_dense": {"model.dense_layers": 4},
    "gqa": {"model.kv_heads": 2, "model.qk_norm": "full"},
    "tied": {"model.tie_embeddings": True, "model.qk_norm": "none"},
    "top1": {"model.moe.top_k": 1},
    "coupled": {"model.stream": "coupled"},
    "keep": {"model.keep_delivered": True, "model.recompute": "experts"},
    "serial": {"parallel.overlap": False},
    "shard": {"parallel.shard": True},
}

# Memory mode, layout, capacity, padding and branching, in which every two values meet. Further words are extras.
MATRIX = [
    "store alone dropless packed straight gqa",
    "store replicas capacity padded layer_drop tied",
    "store split capacity packed depth serial",
    "store grid dropless padded straight coupled",
    "recompute alone capacity packed layer_drop dropout",
    "recompute replicas dropless packed depth top1",
    "recompute split capacity padded straight keep accumulate",
    "recompute grid dropless padded layer_drop",
    "reversible alone dropless padded depth dense",
    "reversible replicas capacity packed straight accumulate",
    "reversible split dropless padded layer_drop dropout",
    "reversible grid capacity packed depth",
]
SHARDED = [
    "store replicas shard tied accumulate",
    "reversible split shard capacity padded layer_drop depth dense",
    "recompute grid shard",
]


def configured(words, **keys):
    chosen = {key: value for word in words.split() for key, value in OPTIONS[word].items()}
    return Config.from_flat(chosen | {key.replace("__", "."): value for key, value in keys.items()})


def check_with(fault, config):
    with fault():
        return check_gradients(config)


@pytest.fixture
def check(workers):
    def run(words, fault=nullcontext, **keys):
        config = configured(words, **keys)
        if config.cluster.workers == 1:
            return check_with(fault, config)
        return workers(config.cluster.workers).run(check_with, fault, config)[0]

    return run


def symptoms(findings):
    return {group.name: group.symptom for group in findings.groups if not group.passed}


@pytest.mark.parametrize(
    "words",
    [pytest.param(each, marks=[pytest.mark.slow] * ("grid" in each or "shard" in each)) for each in MATRIX + SHARDED],
)
def test_real_gradients_match_finite_differences_and_the_reference(check, words):
    findings = check(words)
    assert not findings.failed, (symptoms(findings), findings.causes)

    on, coverage = words.split(), findings.coverage
    groups = {"embedding", "attention", "norms", "router", "experts"}
    groups |= {group for group, word in [("depth gate", "depth"), ("dense MLP", "dense")] if word in on}
    assert {group.name for group in findings.groups} == groups | (set() if "tied" in on else {"head"})
    happened = coverage.dropped, coverage.pads, coverage.skipped_layers, coverage.gated_out
    assert list(map(bool, happened)) == [word in on for word in ("capacity", "padded", "layer_drop", "depth")]


@pytest.mark.parametrize(
    "keys",
    [
        {"data__isolate_documents": True},
        {"data__prompt_field": "q", "data__response_field": "a", "data__packing": False, "train__micro_batch": 2},
    ],
)
def test_the_task_loss_is_divided_by_the_scored_targets_alone(check, keys):
    findings = check("alone", **keys)
    assert not findings.failed, findings.causes
    assert 0 < findings.coverage.unscored < findings.coverage.tokens


@pytest.mark.slow
def test_no_pretrained_weights_or_tokenizer_are_read(check, tmp_path):
    (publish(tmp_path, "mixtral") / "model.safetensors").unlink()
    assert not check("alone", model__init_from=str(tmp_path), data__tokenizer="no/such", model__vocab=50_000).failed


def test_every_two_values_of_the_matrix_meet():
    cases = [words.split()[:5] for words in MATRIX]
    for first, second in itertools.combinations(zip(*cases, strict=True), 2):
        assert set(zip(first, second, strict=True)) == set(itertools.product(first, second))


def test_a_model_without_experts_is_checked_without_an_auxiliary_loss(check):
    findings = check("all_dense capacity")
    assert not findings.failed
    assert [group.name for group in findings.groups] == ["embedding", "norms", "attention", "dense MLP", "head"]


def expert_gradients_times(factor):
    backward = GradientSync.backward

    def faulty(self, loss, *, last, unused):
        backward(self, loss, last=last, unused=unused)
        for parameter in self._parameters:
            if last and parameter.dim() == 3:
                parameter.grad *= factor

    return mock.patch.object(GradientSync, "backward", faulty)


def experts_averaged_over_their_group():
    return expert_gradients_times(0.5)


def expert_outputs_doubled():
    forward = Experts.forward
    return mock.patch.object(Experts, "forward", lambda *args: 2 * forward(*args))


def no_gradient_through_the_all_to_all():
    backward = _Receive.backward
    return mock.patch.object(_Receive, "backward", lambda ctx, *grads: backward(ctx, *map(torch.zeros_like, grads)))


def auxiliary_loss_detached():
    forward = Router.forward

    def faulty(*args):
        routing = forward(*args)
        return routing._replace(aux_loss=routing.aux_loss.detach())

    return mock.patch.object(Router, "forward", faulty)


def routers_left_out_of_the_sync():
    def faulty(model, _layout):
        return {parameter for name, parameter in model.named_parameters() if ".moe." in name}

    return mock.patch("raymoe.parallel.gradients.expert_parameters", faulty)


def test_a_wrong_expert_scale_is_named_with_its_ratio(check):
    findings = check("split", experts_averaged_over_their_group)
    assert findings.failed == ["experts"]
    assert symptoms(findings) == {"experts": "0.5 times the reference"}
    (experts,) = (group for group in findings.groups if group.name == "experts")
    assert not experts.differences.agrees
    assert experts.reference.error == pytest.approx(0.5)


def test_a_scale_that_is_off_by_a_millionth_is_caught_by_both_comparisons(check):
    findings = check("reversible", lambda: expert_gradients_times(1 + 1e-6))
    assert symptoms(findings) == {"experts": "1.000001 times the reference"}
    assert [group.name for group in findings.groups if not group.differences.agrees] == ["experts"]


def test_a_wrong_scale_in_forward_is_caught_by_the_reference_alone(check):
    findings = check("alone", expert_outputs_doubled)
    assert {"task loss", "experts"} <= set(findings.failed)
    assert all(group.differences.agrees for group in findings.groups)
    assert "fault is in forward" in findings.causes[0]


def test_a_missing_all_to_all_backward_is_traced_to_expert_parallelism(check):
    findings = check("split recompute", no_gradient_through_the_all_to_all)
    assert set(findings.failed) == {"embedding", "norms", "attention", "router", "experts"}
    where, why = findings.causes
    assert "fault is in backward" in where
    assert "blocks.1.mlp.moe.experts" in where
    assert "goes away with parallel.expert=1: look at the all-to-all" in why


def test_a_lost_auxiliary_gradient_is_told_from_the_task_gradient(check):
    findings = check("split reversible", auxiliary_loss_detached)
    assert symptoms(findings)["router"] == "the task loss's part is right, and the auxiliary loss's is missing"
    assert "head" not in findings.failed
    (where,) = findings.causes
    assert "blocks.1.mlp.moe.router" in where


def test_copies_that_disagree_are_named(check):
    findings = check("split", routers_left_out_of_the_sync)
    assert symptoms(findings) == {"router": "differs between workers that hold the same weights"}


@pytest.mark.parametrize(("factor", "symptom"), [(torch.nan, "NaN or infinite"), (0.0, "all zero")])
def test_a_gradient_of_nans_or_zeros_fails(check, factor, symptom):
    assert symptoms(check("alone", lambda: expert_gradients_times(factor))) == {"experts": symptom}


def test_a_group_that_the_loss_does_not_depend_on_does_not_pass(check):
    findings = check("top1", model__moe__experts=1, model__moe__z_weight=0.0)
    assert symptoms(findings) == {"router": "zero or too small to check, in the reference too"}
    assert "cannot learn" in findings.causes[0]


def test_a_backward_that_ignores_dropout_is_caught_by_finite_differences_alone(check):
    dropout = torch.nn.functional.dropout
    findings = check(
        "dropout",
        lambda: mock.patch("torch.nn.functional.dropout", lambda x, *args: x + (dropout(x, *args) - x).detach()),
    )
    assert "attention" in findings.failed
    assert all(group.reference.agrees for group in findings.groups)
    assert "masks" in findings.causes[0]


def test_replayed_routes_and_gates_stay_as_they_were_under_other_weights():
    config = shrink(configured("capacity depth")).model
    model = drawn(Decoder(config, seed=0), torch.float64)
    inputs = torch.randint(256, (2, config.seq_len))

    def routing():
        return [(stats.tokens, stats.dropped, stats.load.tolist()) for stats in outcome(model, inputs).stats.values()]

    with recording(model) as choices:
        recorded = routing()
    torch.nn.init.normal_(model.embedding.weight)
    with replaying(model, choices):
        assert routing() == recorded
    assert routing() != recorded


def test_a_large_config_shrinks_to_a_toy_of_the_same_structure():
    large = configured(
        "reversible shard serial capacity padded depth dropout tied",
        cluster__workers=48,
        parallel__expert=8,
        train__global_batch=1152,
        train__micro_batch=4,
        model__layers=16,
        model__dense_layers=3,
        model__width=3072,
        model__heads=24,
        model__kv_heads=8,
        model__seq_len=4096,
        model__moe__experts=64,
        model__moe__hidden=1536,
        model__moe__top_k=8,
        model__moe__kernel="triton",
    )
    small = shrink(large)
    model = small.model
    assert sizes(model).total < 300_000
    assert 0 < model.dense_layers < model.layers
    assert 1 < model.key_value_heads < model.heads
    assert 1 < model.moe.top_k < model.moe.experts
    assert small.train.global_batch == 2 * small.cluster.workers * small.micro_batch
    changed = changes(large, small)
    assert changed["model.moe.kernel"] == ("triton", "auto")
    assert changed["train.precision"] == ("auto", "fp64")
    kept = "cluster.workers parallel.expert parallel.shard parallel.overlap data.packing model.memory model.stream"
    assert not changed.keys() & {*kept.split(), "model.dropout", "model.depth.skip", "model.tie_embeddings"}
    assert shrink(small) == small


def test_a_driver_can_shrink_and_read_findings_without_torch():
    code = "import sys, raymoe.testing.shrink, raymoe.testing.findings; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
