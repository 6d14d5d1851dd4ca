import collections
import functools
import math
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from raymoe import Layout
from raymoe.config import OptimConfig, TrainingError
from raymoe.config.optim import learning_rate
from raymoe.data import Batch
from raymoe.testing.reference import reference_losses
from raymoe.train.metrics import step_metrics
from raymoe.train.trainer import Trainer
from tests.runs import CPU, join_experts, small, whole

HARD = {"model.moe.capacity_factor": 0.75, "data.packing": False}
BRANCHING = {"model.layers": 3, "model.layer_drop": 0.3, "model.depth.skip": 0.3}
REVERSIBLE = {"model.stream": "coupled", "model.memory": "reversible"}
layout_of = functools.cache(Layout)


def trainer_for(corpus, *changes):
    config = small(*changes, {"cluster.workers": dist.get_world_size() if dist.is_initialized() else 1})
    return Trainer(config, corpus, CPU, layout_of(config.parallel.expert))


def on(workers, size, function, *args):
    return workers(size).run(function, *args) if size > 1 else [function(*args)]


def grads_of(trainer):
    return {name: whole(parameter.grad) for name, parameter in trainer.model.named_parameters()}


def curve(corpus, changes):
    trainer = trainer_for(corpus, changes)
    trainer.gradients(trainer.micro_batches(1), 1)
    grads = grads_of(trainer)
    trainer.model.zero_grad()
    records = [step_metrics(trainer.step(), trainer.config, trainer.layout) for _ in range(10)]
    return grads, [*records, {"val_loss": trainer.validate()}]


def reference_for(trainer, batch, step):
    model, tensors = trainer.model, [torch.from_numpy(a) for a in (batch.inputs, batch.targets, batch.padding)]
    skipped = [layer for layer in range(model.config.layers) if not model.runs(layer, step)]
    weights = dict(model.named_parameters())
    loss, aux_loss = reference_losses(weights, model.config, *tensors, skipped)
    grads = torch.autograd.grad(loss + aux_loss, list(weights.values()), materialize_grads=True)
    return loss.item(), dict(zip(weights, grads, strict=True))


@functools.cache
def single(corpus, *changes):
    trainer = trainer_for(corpus, dict(changes))
    return dict(reference_for(trainer, trainer.micro_batches(1)[0], 1)[1]), curve(corpus, dict(changes))[1]


@pytest.mark.parametrize("model", [HARD, HARD | BRANCHING | REVERSIBLE], ids=["plain", "branching and reversible"])
@pytest.mark.parametrize(
    ("size", "expert", "micro_batch", "shard"),
    [
        (1, 1, 2, False),
        (2, 1, 1, False),
        (2, 2, 4, False),
        pytest.param(4, 2, 1, False, marks=pytest.mark.slow),
        pytest.param(4, 4, 2, False, marks=pytest.mark.slow),
        (2, 1, 4, True),
        (2, 2, 2, True),
        pytest.param(4, 2, 2, True, marks=pytest.mark.slow),
    ],
)
def test_the_layout_does_not_change_the_result(workers, corpus, model, size, expert, micro_batch, shard):
    expected_grads, expected = single(corpus, *model.items())
    assert any(record.get("layer0/pad_share", 0) > 0 for record in expected)
    assert any(record.get("layer0/drop_rate", 0) > 0 for record in expected)
    layout = {"parallel.expert": expert, "train.micro_batch": micro_batch, "parallel.shard": shard}
    results = on(workers, size, curve, corpus, model | layout | {"parallel.bucket_mb": 0.01})
    assert_close(join_experts([grads for grads, _ in results], expert), expected_grads, rtol=1e-9, atol=1e-11)
    for _, records in results:
        assert records == [pytest.approx(record, rel=1e-8) for record in expected]


def test_uneven_micro_batches_give_the_mean_over_all_targets(corpus):
    trainer = trainer_for(corpus)
    inputs, targets = np.random.default_rng(0).integers(256, size=(2, 4, 16))
    padding = np.arange(16) >= np.array([[1], [9], [0], [6]])
    loss, grads = reference_for(trainer, Batch(inputs, targets, padding), 1)
    result = trainer.gradients([Batch(inputs[[i]], targets[[i]], padding[[i]]) for i in range(4)], 1)
    assert result.tokens == 16
    assert step_metrics(result, trainer.config, trainer.layout)["loss"] == pytest.approx(loss, rel=1e-12)
    assert_close(grads_of(trainer), dict(grads), rtol=1e-9, atol=1e-12)


def step_on_pads(corpus, changes, padded_ranks):
    trainer = trainer_for(corpus, changes, {"parallel.expert": 2})
    if trainer.layout.rank in padded_ranks:
        trainer.micro_batches = lambda step: [trainer.train_sampler.take(np.full(4, -1))]
    return step_metrics(trainer.step(), trainer.config, trainer.layout)


@pytest.mark.parametrize("changes", [HARD, HARD | BRANCHING | REVERSIBLE, BRANCHING | {"parallel.shard": True}])
def test_a_worker_or_a_batch_of_nothing_but_pads_neither_hangs_nor_gives_nan(workers, corpus, changes):
    half, _ = workers(2).run(step_on_pads, corpus, changes, [0])
    assert all(map(math.isfinite, half.values()))
    assert half["loss"] > 5
    none, _ = workers(2).run(step_on_pads, corpus, changes, [0, 1])
    assert (none["loss"], none["aux_loss"], none["grad_norm"]) == (0, 0, 0)


def validation_loss(corpus, changes):
    return trainer_for(corpus, changes).validate()


def test_validation_counts_each_token_once_when_rows_do_not_divide(workers, corpus):
    changes = {"eval.sequences": None, "model.seq_len": 20}
    trainer = trainer_for(corpus, changes)
    rows = trainer.validation_sampler
    assert len(rows) % 8
    expected, _ = reference_for(trainer, rows.take(np.arange(len(rows))), None)
    results = workers(4).run(validation_loss, corpus, changes | {"parallel.expert": 2})
    assert results == pytest.approx([expected] * 4, rel=1e-12)


MODES = [
    {"model.memory": "recompute"},
    {"model.memory": "recompute", "model.recompute": "attention"},
    {"model.memory": "recompute", "model.recompute": "experts", "model.keep_delivered": True},
    {"model.memory": "reversible"},
]


def modes_that_differ(corpus, changes):
    def outcome(mode):
        trainer = trainer_for(corpus, changes, mode)
        metrics = step_metrics(trainer.gradients(trainer.micro_batches(1), 1), trainer.config, trainer.layout)
        return metrics, torch.cat([grad.flatten() for grad in grads_of(trainer).values()])

    metrics, grads = outcome({})
    assert 0 < grads.norm() < math.inf
    return [mode for mode in MODES if (other := outcome(mode))[0] != metrics or not torch.equal(other[1], grads)]


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.slow
def test_memory_modes_give_identical_gradients_and_counts_at_24_layers(workers, corpus, size, precision):
    changes = HARD | BRANCHING | {"model.layers": 24, "model.layer_drop": 0.1, "model.stream": "coupled"}
    changes |= {"model.dropout": 0.1, "train.precision": precision, "train.micro_batch": 4 // size}
    assert on(workers, size, modes_that_differ, corpus, changes | {"parallel.expert": size}) == [[]] * size


def test_memory_modes_give_identical_gradients_when_sharded(workers, corpus):
    changes = HARD | BRANCHING | {"model.stream": "coupled", "train.precision": "bf16", "parallel.shard": True}
    assert workers(4).run(modes_that_differ, corpus, changes | {"parallel.expert": 2}) == [[]] * 4


def test_recomputing_a_single_stream_gives_identical_gradients(corpus):
    stored, recomputed = (curve(corpus, HARD | {"model.dropout": 0.1} | mode) for mode in ({}, MODES[0]))
    assert_close(recomputed, stored, rtol=0, atol=0)


def traffic(corpus, changes, all_skip=False):
    trainer = trainer_for(corpus, changes)
    for name, parameter in trainer.model.named_parameters():
        if all_skip and name.endswith("gate.bias"):
            parameter.detach().fill_(-100)
    trainer.gradients(trainer.micro_batches(1), 1)
    return trainer.meter.take()[:2]


def test_kept_deliveries_are_not_sent_again_and_gradients_are_reduced_once(workers, corpus):
    stored, kept, resent, reversed_ = (
        workers(2).run(traffic, corpus, {"parallel.expert": 2, "model.stream": "coupled"} | mode)[0]
        for mode in ({}, MODES[2], MODES[0], MODES[3])
    )
    assert kept == stored
    assert resent == reversed_
    assert resent[0] == pytest.approx(1.5 * stored[0], rel=0.03)
    assert resent[1] == stored[1] > 0


@pytest.mark.parametrize("mode", [{}, MODES[0], REVERSIBLE])
def test_nothing_is_sent_when_every_token_or_block_skips(workers, corpus, mode):
    mode = mode | {"parallel.expert": 2}
    assert workers(2).run(traffic, corpus, mode | {"model.depth.skip": 0.5}, True)[0][0] == 0
    outside_blocks = (2 * 256 + 1) * 16 * 8
    assert workers(2).run(traffic, corpus, mode | {"model.layer_drop": 0.999})[0] == (0, outside_blocks)


def fsdp_collectives(corpus, mode):
    """Counts the real calls that FSDP makes in one step, and the share of the model that this worker holds."""
    from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter

    trainer = trainer_for(corpus, mode, {"parallel.shard": True, "parallel.expert": 2, "model.stream": "coupled"})
    counts = collections.Counter()

    def counted(kind):
        real = kind.__call__
        return mock.patch.object(kind, "__call__", lambda *a, **k: counts.update([kind.__name__]) or real(*a, **k))

    with counted(DefaultAllGather), counted(DefaultReduceScatter):
        trainer.step()
    return dict(counts), sum(state["adam1"].numel() for state in trainer.optimizer.inner.state.values())


@pytest.mark.parametrize("mode", [{}, MODES[0], MODES[3]], ids=["store", "recompute", "reversible"])
def test_fsdp_gathers_each_unit_once_each_way_and_reduces_it_once(workers, corpus, mode):
    units = 2 * 3 + 1
    total = sum(parameter.numel() for parameter in trainer_for(corpus).model.parameters())
    for counts, held in workers(4).run(fsdp_collectives, corpus, mode):
        assert counts == {"DefaultAllGather": 2 * units - 1, "DefaultReduceScatter": units}
        assert held == total / 4


def poisoned_steps(corpus):
    trainer = trainer_for(corpus, {"parallel.expert": 2, "train.max_skipped": 2})
    poison = [True, False, True, True]
    if trainer.layout.rank == 1:
        trainer.model.blocks[0].mlp.moe.experts.w_in.register_hook(lambda g: g * math.nan if poison.pop(0) else g)
    moved = []
    for _ in range(3):
        before = trainer.model.norm.weight.clone()
        trainer.step()
        moved.append(not torch.equal(trainer.model.norm.weight, before))
    with pytest.raises(TrainingError, match="not finite in 2 steps in a row, up to step 4"):
        trainer.step()
    return moved, trainer.progress.updates


def test_one_workers_nan_skips_the_update_on_all_and_a_run_of_them_stops(workers, corpus):
    assert workers(2).run(poisoned_steps, corpus) == [([False, True, False], 1)] * 2


def test_an_overflowing_reversible_stream_is_a_skipped_step(corpus):
    trainer = trainer_for(corpus, REVERSIBLE)
    trainer.model.blocks[0].attention.out.weight.detach().mul_(1e12)
    assert math.isnan(trainer.step().grad_norm)
    assert trainer.progress.updates == 0


def test_steps_equal_torchs_adamw_and_clipping_with_no_decay_on_norms(corpus):
    ours, theirs = (trainer_for(corpus, {"optim.clip": 0.1, "optim.weight_decay": 0.5}) for _ in range(2))
    named = dict(theirs.model.named_parameters())
    groups = [{"params": [p for name, p in named.items() if ("norm" in name) == is_norm]} for is_norm in (False, True)]
    groups[1]["weight_decay"] = 0
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0.5)
    for step in range(1, 5):
        result = ours.step()
        theirs.gradients(theirs.micro_batches(step), step)
        norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in named.values()])
        assert result.grad_norm == pytest.approx(norm.item(), rel=1e-10)
        for parameter in named.values():
            parameter.grad *= 0.1 / norm
        for group in optimizer.param_groups:
            group["lr"] = result.lr
        optimizer.step()
        optimizer.zero_grad()
    assert_close(ours.model.state_dict(), theirs.model.state_dict(), rtol=1e-9, atol=1e-12)


def test_bf16_keeps_fp32_weights_and_moments_and_stays_near_fp32(corpus):
    low, full = (trainer_for(corpus, {"train.precision": precision}) for precision in ("bf16", "fp32"))
    norms = [trainer.step().grad_norm for trainer in (low, full)]
    assert norms[0] != norms[1]
    assert norms[0] == pytest.approx(norms[1], rel=0.02)
    assert {t.dtype for t in low.tensors().values()} == {torch.float32}


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("cosine", {1: 0.1, 10: 1, 60: 0.55, 110: 0.1}), ("wsd", {5: 0.5, 60: 1, 88: 1, 99: 0.55, 110: 0.1})],
)
def test_schedules_pass_through_their_corners(schedule, rates):
    config = OptimConfig(lr=1.0, warmup=10, schedule=schedule)
    assert {step: learning_rate(config, step, 110) for step in rates} == pytest.approx(rates)


@pytest.mark.parametrize("skip", [0.25, 0.6])
@pytest.mark.slow
def test_the_depth_gate_learns_to_skip_its_share(corpus, skip):
    changes = {"model.depth.skip": skip, "train.steps": 150, "optim.lr": 0.01, "train.precision": "fp32"}
    trainer = trainer_for(corpus, changes)
    records = [step_metrics(trainer.step(), trainer.config, trainer.layout) for _ in range(150)]
    for layer in range(2):
        assert np.mean([r[f"layer{layer}/skip_share"] for r in records[-30:]]) == pytest.approx(skip, abs=0.05)


@pytest.mark.slow
def test_compiled_parts_give_the_same_gradients_and_never_compile_again(corpus):
    changes = HARD | REVERSIBLE | {"train.precision": "fp32", "model.dense_layers": 1}
    compiled, eager = (trainer_for(corpus, changes, {"train.compile": on_}) for on_ in (True, False))
    for trainer in (compiled, eager):
        trainer.gradients(trainer.micro_batches(1), 1)
    assert_close(grads_of(compiled), grads_of(eager), rtol=1e-4, atol=1e-6)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] >= 2
    with torch.compiler.set_stance("fail_on_recompile"):
        assert all(math.isfinite(compiled.step().grad_norm) for _ in range(3))
