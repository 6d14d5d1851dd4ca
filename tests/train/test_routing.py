"""The routing presets in training: layouts, memory modes, the state that moves, and the gradient check."""

import math
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml
from torch.testing import assert_close

from examples.cosine_router import CosineRouter
from raymoe import Router
from raymoe.config import Config
from raymoe.config.sizes import sizes
from raymoe.model.decoder import Decoder
from raymoe.testing import check_gradients
from raymoe.testing.shrink import shrink
from raymoe.train import train
from raymoe.train.events import Logged
from raymoe.train.metrics import step_metrics
from tests.runs import drawn, join_experts, small
from tests.train.test_trainer import BRANCHING, HARD, REVERSIBLE, curve, modes_that_differ, on, trainer_for
from tests.whole_runs import Crash


def flat(tree, prefix=""):
    if not isinstance(tree, dict):
        return {prefix[:-1]: tree}
    return {name: value for key, inner in tree.items() for name, value in flat(inner, f"{prefix}{key}.").items()}


PRESETS = {
    path.stem: flat(yaml.safe_load(path.read_text()) or {})
    for path in sorted((Path(__file__).parents[2] / "configs" / "router").glob("*.yaml"))
}
COSINE = {"model.moe.router": {"_target_": "examples.cosine_router.CosineRouter", "rank": 5}}
STATEFUL = {"model.moe.bias_rate": 0.02, "model.moe.balance_over": "batch", "model.moe.balance_weight": 0.1}
EVERYTHING = PRESETS["deepseek"] | PRESETS["by_score"] | STATEFUL | HARD | BRANCHING | {"model.moe.experts": 8}


def state_of(trainer):
    return {name: buffer.clone() for name, buffer in trainer.model.named_buffers()}


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_passes_the_gradient_check_and_has_the_counted_size(preset):
    config = Config.from_flat(PRESETS[preset])
    findings = check_gradients(config)
    assert not findings.failed, findings.causes
    assert ("shared experts" in [group.name for group in findings.groups]) == bool(config.model.moe.shared)
    model = Decoder(config.model, seed=0)
    assert sizes(config.model).total == sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize("preset", ["grouped", "deepseek"])
def test_a_presets_group_limit_changes_some_tokens_experts_unless_its_run_stored_null(preset):
    x = torch.randn(1, 200, 128)

    def load(changes):
        model = Decoder(Config.from_flat(PRESETS[preset] | {"model.layers": 2} | changes).model, seed=0)
        return drawn(model, torch.float32).blocks[1].mlp.moe(x)[2].load.tolist()

    assert (
        load({}) != load({"model.moe.groups": 1, "model.moe.top_groups": 1}) == load({"model.moe.group_scores": None})
    )


@pytest.mark.parametrize(
    "changes",
    [
        REVERSIBLE | {"model.moe.noise": 0.3, "parallel.expert": 2},
        COSINE | {"model.memory": "recompute", "parallel.shard": True, "model.depth.skip": 0.0},
    ],
)
@pytest.mark.slow
def test_all_options_together_pass_the_gradient_check_on_two_workers(workers, changes):
    config = small(EVERYTHING, changes, {"cluster.workers": 2, "model.layer_drop": 0.0, "model.dense_layers": 0})
    findings, _ = workers(2).run(check_gradients, config)
    assert not findings.failed, findings.causes


class Rounded(Router):
    """Its picks flip at the smallest move of the weights, unless the check holds them."""

    def select(self, scores):
        return (scores * 1e5).frac().topk(self.config.top_k).indices


def test_the_check_holds_an_own_selection_fixed():
    assert not check_gradients(small({"model.moe.router": {"_target_": f"{__name__}.Rounded"}})).failed


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda logits: logits + 0.1 * logits.detach(), "`logits` may detach"),
        (lambda logits: logits - logits.mean(0), "must treat each token on its own"),
    ],
)
def test_the_check_finds_an_own_routers_faults(fault, cause):
    logits = CosineRouter.logits
    with mock.patch.object(CosineRouter, "logits", lambda *args: fault(logits(*args))):
        findings = check_gradients(small(COSINE))
    assert "router" in findings.failed
    assert cause in " ".join(findings.causes)


@pytest.mark.parametrize("buffer", ["balance_bias", "balance_share"])
def test_the_check_finds_state_that_is_ignored(buffer):
    forward, start = Router.forward, torch.full((4,), 0.25, dtype=torch.float64)

    def forgetful(router, *args):
        with mock.patch.dict(router._buffers, {buffer: start}):
            return forward(router, *args)

    with mock.patch.object(Router, "forward", forgetful):
        assert "router" in check_gradients(small(STATEFUL)).failed


@pytest.mark.parametrize("expert", [1, 2, 8, 64])
@pytest.mark.parametrize(
    ("groups", "top_groups", "top_k", "counted"),
    [(8, 4, 8, 32), (4, 1, 8, 1), (256, 3, 3, "auto"), (2, 1, 1, "auto"), (8, 7, 2, None)],
)
def test_shrinking_keeps_a_group_shut_and_a_choice_in_the_others(expert, groups, top_groups, top_k, counted):
    moe = {"experts": 256, "groups": groups, "top_groups": top_groups, "top_k": top_k, "group_scores": counted}
    layout = {"cluster.workers": expert, "parallel.expert": expert, "train.global_batch": 64}
    toy = shrink(Config.from_flat(flat(moe, "model.moe.") | layout))
    moe = toy.model.moe
    assert moe.top_k < moe.top_groups * moe.experts // moe.groups < moe.experts
    assert shrink(toy) == toy


@pytest.mark.parametrize(
    ("changes", "size", "layout"),
    [
        ({}, 1, {"train.micro_batch": 2}),
        (REVERSIBLE, 2, {"parallel.expert": 2, "train.micro_batch": 2}),
        (COSINE, 4, {"parallel.expert": 2, "parallel.shard": True}),
    ],
)
def test_the_layout_does_not_change_the_result(workers, corpus, changes, size, layout):
    expected_grads, expected = curve(corpus, EVERYTHING | changes)
    assert any(record.get("layer1/drop_rate") for record in expected)
    results = on(workers, size, curve, corpus, EVERYTHING | changes | layout)
    joined = join_experts([grads for grads, _ in results], layout.get("parallel.expert", 1))
    assert_close(joined, expected_grads, rtol=1e-9, atol=1e-11)
    for _, records in results:
        assert records == [pytest.approx(record, rel=1e-8) for record in expected]


@pytest.mark.parametrize(("size", "changes"), [(1, COSINE), (2, {"parallel.expert": 2, "train.precision": "bf16"})])
def test_memory_modes_give_identical_gradients_and_counts(workers, corpus, size, changes):
    changes = EVERYTHING | changes | {"model.stream": "coupled", "model.moe.noise": 0.5, "model.layer_drop": 0.0}
    assert on(workers, size, modes_that_differ, corpus, changes) == [[]] * size


@pytest.mark.parametrize("mode", [{}, {"model.memory": "recompute"}, REVERSIBLE])
def test_the_state_moves_once_a_step_by_the_logged_loads_and_not_in_a_dropped_layer(corpus, mode):
    trainer, dropped = trainer_for(corpus, STATEFUL, mode, {"model.layer_drop": 0.4, "train.micro_batch": 2}), 0
    for _ in range(4):
        expected, metrics = state_of(trainer), step_metrics(trainer.step(), trainer.config, trainer.layout)
        for layer in range(2):
            if f"layer{layer}/max_load" not in metrics:
                dropped += 1
                continue
            share = torch.tensor([metrics[f"layer{layer}/load/expert{e}"] for e in range(4)], dtype=torch.float64)
            expected[f"blocks.{layer}.mlp.moe.router.balance_share"] = share
            expected[f"blocks.{layer}.mlp.moe.router.balance_bias"] += 0.02 * (0.25 - share).sign()
        assert_close(state_of(trainer), expected, rtol=0, atol=1e-15)
    assert 0 < dropped < 8


def losses_of(config, fail_at=None):
    records = {}

    def report(event):
        if isinstance(event, Logged):
            records[event.record["step"]] = event.record["loss"], event.record["aux_loss"], event.record["grad_norm"]
            if event.record["step"] == fail_at:
                raise Crash

    train(config, report)
    return records


def test_a_resumed_run_has_the_bits_of_an_unbroken_one(text, tmp_path):
    run = EVERYTHING | COSINE | {"model.moe.noise": 0.5, "data.path": str(text), "checkpoint.every": 3}
    unbroken, broken = (small(run, {"run.dir": str(tmp_path / name)}) for name in ("unbroken", "broken"))
    with pytest.raises(Crash):
        losses_of(broken, fail_at=8)
    resumed = losses_of(broken)
    assert min(resumed) > 3
    assert resumed.items() <= losses_of(unbroken).items()


def test_validation_and_a_skipped_step_leave_the_state(corpus):
    trainer = trainer_for(corpus, STATEFUL, {"model.moe.noise": 1.0})
    trainer.step()
    before = state_of(trainer)
    assert trainer.validate() == trainer.validate()
    trainer.model.norm.weight.register_hook(lambda grad: grad * math.nan)
    assert math.isnan(trainer.step().grad_norm)
    assert_close(state_of(trainer), before, rtol=0, atol=0)


def test_experts_that_get_no_request_are_counted_as_dead(corpus):
    trainer = trainer_for(corpus, STATEFUL)
    trainer.model.blocks[1].mlp.moe.router.balance_bias[0] = -9
    metrics = step_metrics(trainer.step(), trainer.config, trainer.layout)
    assert (metrics["layer0/dead_experts"], metrics["layer1/dead_experts"]) == (0, 1)


def test_the_model_keeps_what_an_own_routers_init_draws():
    blocks = drawn(Decoder(small(COSINE).model, seed=0), torch.float32).blocks
    first, second = (block.mlp.moe.router for block in blocks)
    assert first.log_temperature.item() == pytest.approx(math.log(0.3))
    assert 0.2 < first.project.weight.abs().max() <= 16**-0.5  # nn.Linear's own bound
    assert not torch.equal(first.project.weight, second.project.weight)
