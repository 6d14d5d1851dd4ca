"""Context and pipeline parallelism, against one worker."""

import functools
import itertools
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from benchmarks.footprint import tensor_growth
from benchmarks.tiny_families import publish
from raymoe import Layout, parallelize
from raymoe.config import Config, ConfigError
from raymoe.data import Batch
from raymoe.hf.adoption import check_layout
from raymoe.parallel.pipeline import one_forward_one_backward
from raymoe.run.checkpoint import Checkpoints, model_tensors
from raymoe.run.derived_keys import derive_keys
from raymoe.testing import check_gradients
from raymoe.train.metrics import count_parameters, step_metrics
from raymoe.train.trainer import Trainer
from tests.runs import CPU, SMALL, small, whole

layout_of = functools.cache(Layout)
BASE = SMALL | {"model.layers": 4, "model.heads": 4}
MEMORY = [
    {},
    {"model.memory": "recompute"},
    {"model.memory": "recompute", "model.keep_delivered": True},
    {"model.memory": "recompute", "model.recompute": "attention"},
    {"model.stream": "coupled", "model.memory": "reversible"},
]
OPTIONS = [
    {"data.packing": False},
    {"data.isolate_documents": True},
    {"model.moe.capacity_factor": 0.75},
    {"model.kv_heads": 1},
    {"model.qk_norm": "full"},
    {"model.tie_embeddings": True},
    {"model.dense_layers": 2},
    {"model.depth.skip": 0.3},
    {"model.layer_drop": 0.2},
    {"model.moe.bias_rate": 0.01, "model.moe.scores": "sigmoid", "model.moe.shared": 1},
    {"lora.rank": 2},
    {"optim.algorithm": "muon"},
]


def trainer_for(corpus, keys):
    config = Config.from_flat(keys | {"cluster.workers": dist.get_world_size() if dist.is_initialized() else 1})
    axes = config.parallel
    return Trainer(config, corpus, CPU, layout_of(axes.expert, context=axes.context, pipeline=axes.pipeline))


def raw_gradients(trainer):
    """Of the parameters that this worker's stage has, with all experts."""
    found = {name: whole(each.grad) for name, each in trainer.model.named_parameters() if each.requires_grad}
    for name in [name for name in found if ".experts." in name and trainer.layout.expert > 1]:
        parts = [torch.empty_like(found[name]) for _ in range(trainer.layout.expert)]
        dist.all_gather(parts, found[name].contiguous(), trainer.layout.expert_group)
        found[name] = torch.cat(parts)
    return found


def outcome(corpus, keys, steps):
    trainer = trainer_for(corpus, keys)
    records = [step_metrics(trainer.step(), trainer.config, trainer.layout) for _ in range(steps)]
    records.append({"val_loss": trainer.validate(), "parameters": count_parameters(trainer.model, trainer.layout)[0]})
    trainer.gradients(trainer.micro_batches(steps + 1), steps + 1)  # by now, LoRA's factors all have one
    return records, raw_gradients(trainer)


def assert_as_on_one_worker(pool, corpus, keys, layout, steps):
    expected, gradients = outcome(corpus, keys, steps)
    results = pool.run(outcome, corpus, keys | layout, steps)
    assert {name for _, own in results for name in own} == gradients.keys()
    for records, own in results:
        assert records == [pytest.approx(record, rel=1e-8) for record in expected]
        assert_close(own, {name: gradients[name] for name in own}, rtol=1e-8, atol=1e-11)


def drawn_case(seed, workers):
    draw = random.Random(seed)
    while True:
        pipeline, context, expert = (draw.choice([1, 2, 4]) for _ in range(3))
        keys = functools.reduce(
            dict.__or__, [*(each for each in OPTIONS if draw.random() < 0.35), draw.choice(MEMORY)], BASE
        )
        layout = {"parallel.pipeline": pipeline, "parallel.context": context, "parallel.expert": expert}
        layout |= {"parallel.shard": draw.random() < 0.4, "train.micro_batch": draw.choice([None, 1, 2])}
        layout |= {"parallel.stage_layers": draw.choice([None, [1, 3], [3, 1]]) if pipeline == 2 else None}
        try:
            Config.from_flat(keys | layout | {"cluster.workers": workers})
        except ConfigError:
            continue
        if (pipeline if seed % 2 else context) > 1:
            return keys, layout


@pytest.mark.parametrize(
    ("size", "seed"),
    [*((2, seed) for seed in range(8)), *(pytest.param(4, seed, marks=pytest.mark.slow) for seed in range(8, 24))],
)
def test_any_layout_gives_one_workers_raw_gradients(workers, corpus, size, seed):
    assert_as_on_one_worker(workers(size), corpus, *drawn_case(seed, size), steps=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        {"parallel.pipeline": 2, "parallel.context": 2, "parallel.expert": 2, "parallel.shard": True},
        {"parallel.pipeline": 4},
        {"parallel.context": 4, "parallel.expert": 2},
    ],
)
def test_ten_steps_keep_to_the_curve(workers, corpus, layout):
    keys = BASE | {"model.kv_heads": 2, "model.tie_embeddings": True, "model.moe.capacity_factor": 0.75}
    assert_as_on_one_worker(workers(4), corpus, keys | {"data.packing": False}, layout, steps=10)


def test_a_stage_that_is_frozen_whole_still_takes_part(workers, corpus):
    keys = BASE | {"train.freeze": ["embedding.*", "blocks.[01].*", "norm.*"]}
    assert_as_on_one_worker(workers(2), corpus, keys, {"parallel.pipeline": 2}, steps=2)


def on_scattered_pads(corpus, keys):
    trainer, draw = trainer_for(corpus, keys), np.random.default_rng(0)
    inputs, targets = draw.integers(256, size=(2, 8, 16))
    documents = np.arange(16)[None].repeat(8, 0) // 6
    trainer.gradients([Batch(inputs, targets, draw.random((8, 16)) < 0.3, documents, draw.random((8, 16)) < 0.3)], 1)
    return raw_gradients(trainer)


def test_pads_may_lie_anywhere_in_a_split_sequence(workers, corpus):
    keys = BASE | {"model.moe.capacity_factor": 0.5}
    for found in workers(2).run(on_scattered_pads, corpus, keys | {"parallel.context": 2}):
        assert_close(found, on_scattered_pads(corpus, keys), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(("micro_batches", "stages"), [*itertools.product([1, 2, 5, 9], [1, 2, 4])])
def test_the_schedule_takes_the_time_of_its_theory_and_bounds_what_waits(micro_batches, stages):
    passes = [list(one_forward_one_backward(micro_batches, stages - 1 - stage)) for stage in range(stages)]

    @functools.cache
    def end(stage, is_forward, at):
        place, neighbour = passes[stage].index((is_forward, at)), stage - 1 if is_forward else stage + 1
        before = [end(stage, *passes[stage][place - 1])] if place else [0]
        return max(before + [end(neighbour, is_forward, at) for _ in range(0 <= neighbour < stages)]) + 2 - is_forward

    assert end(0, False, micro_batches - 1) == 3 * (micro_batches + stages - 1)
    for stage, own in enumerate(passes):
        waiting = itertools.accumulate(1 if is_forward else -1 for is_forward, _ in own)
        assert max(waiting) == min(micro_batches, stages - stage)


def activation_bytes(corpus, keys):
    trainer = trainer_for(corpus, keys)
    for parameter in trainer.model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    batches = trainer.micro_batches(1)
    return tensor_growth(lambda: trainer.gradients(batches, 1))


def test_a_stages_activations_do_not_grow_with_the_micro_batches(workers, corpus):
    keys = BASE | {"parallel.pipeline": 2, "train.micro_batch": 2, "model.seq_len": 64, "model.width": 64}
    few, many = (workers(2).run(activation_bytes, corpus, keys | {"train.global_batch": rows}) for rows in (8, 24))
    assert many == pytest.approx(few, rel=0.1)


def stored_or_resumed(corpus, keys, folder):
    trainer = trainer_for(corpus, keys)
    with Checkpoints(trainer, folder) as checkpoints:
        checkpoints.load_newest()
        losses = [step_metrics(trainer.step(), trainer.config, trainer.layout)["loss"] for _ in range(2)]
        checkpoints.save(final=True)
    return losses, set(model_tensors(trainer.model))


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"model.tie_embeddings": True, "optim.algorithm": "muon"},
        {"lora.rank": 2, "train.freeze": ["blocks.[01].*lora*"], "model.dense_layers": 2},
    ],
    ids=["tied, with Muon", "a frozen stage"],
)
def test_a_checkpoint_resumes_on_any_other_axes(workers, corpus, tmp_path, keys):
    keys = BASE | keys
    expected = [record["loss"] for record in outcome(corpus, keys, 8)[0][:8]]
    layouts = [
        {"parallel.pipeline": 2, "parallel.context": 2, "parallel.shard": True},
        {"parallel.pipeline": 4},
        {"parallel.pipeline": 2, "parallel.stage_layers": [1, 3], "parallel.expert": 2},
    ]
    found = [workers(4).run(stored_or_resumed, corpus, keys | layout, tmp_path) for layout in layouts]
    losses = [loss for each in found for loss in each[0][0]] + stored_or_resumed(corpus, keys, tmp_path)[0]
    assert losses == pytest.approx(expected, rel=1e-8)
    first, middle, _, last = (names for _, names in found[1])
    assert "embedding.weight" in first and not any("embedding" in name or "head" in name for name in middle)
    assert {name.split(".")[1] for name in last if name.startswith("blocks.")} == {"3"}
    assert len(list(tmp_path.glob("**/frozen/*"))) == ("lora.rank" in keys)


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    @functools.cache
    def keys(name):
        folder = tmp_path_factory.mktemp(name)
        publish(folder, name)
        own = {name: value for name, value in SMALL.items() if not name.startswith("model.")}
        own |= {"model.init_from": str(folder), "model.seq_len": 16, "model.implementation": "transformers"}
        return derive_keys(own | {"model.moe.balance_weight": 0.1, "optim.lr": 1e-3})

    return keys


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "keys", "shard"),
    [
        ("gpt_oss", {"data.isolate_documents": True, "optim.algorithm": "muon"}, False),
        ("deepseek_v3", {"model.memory": "recompute", "model.moe.capacity_factor": 0.75, "data.packing": False}, True),
        ("qwen3_moe", {"lora.rank": 2, "model.pretrained": False}, False),
    ],
)
def test_transformers_code_is_cut_both_ways(workers, corpus, family, name, keys, shard):
    layout = {"parallel.pipeline": 2, "parallel.context": 2, "parallel.expert": 2, "parallel.shard": shard}
    assert_as_on_one_worker(workers(4), corpus, family(name) | keys, layout, steps=2)


def verdict(keys):
    return check_gradients(Config.from_flat(keys | {"cluster.workers": dist.get_world_size()})).failed


@pytest.mark.slow
def test_gradcheck_covers_both_axes(workers, family):
    layout = {"parallel.pipeline": 2, "parallel.context": 2}
    for keys in {"model.moe.bias_rate": 0.01, "model.tie_embeddings": True}, family("gpt_oss"):
        assert not any(workers(4).run(verdict, keys | layout))


@pytest.mark.slow
def test_a_family_whose_blocks_forbid_an_axis_is_refused_by_name(family):
    with pytest.raises(ConfigError, match=r"parallel.context=2 cannot take effect.*qwen3_next"):
        check_layout(Config.from_flat(family("qwen3_next") | {"cluster.workers": 2, "parallel.context": 2}), None)
    with pytest.raises(ConfigError, match=r"parallel.pipeline=2 cannot take effect.*glm_moe_dsa"):
        check_layout(Config.from_flat(family("glm_moe_dsa") | {"cluster.workers": 2, "parallel.pipeline": 2}), None)
    with pytest.raises(ConfigError, match=r"4 heads do not divide by parallel.context=8"):
        check_layout(Config.from_flat(family("gpt_oss") | {"cluster.workers": 8, "parallel.context": 8}), None)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"parallel.context": 4}, "2 heads do not divide by parallel.context=4"),
        ({"parallel.context": 2, "model.seq_len": 15}, "model.seq_len=15 does not divide"),
        ({"parallel.context": 2, "train.compile": True}, "train.compile"),
        ({"parallel.context": 2, "model.moe.truncate": "score", "model.moe.capacity_factor": 1.0}, "truncate=score"),
        ({"parallel.context": 2, "train.loss": {"_target_": "a.B"}}, "train.loss"),
        ({"parallel.pipeline": 2, "model.custom": {"_target_": "a.B"}}, "model.custom"),
        ({"parallel.pipeline": 2, "model.stream": "coupled"}, "model.stream=coupled"),
        ({"parallel.pipeline": 2, "model.layer_drop": 0.1}, "model.layer_drop"),
        ({"parallel.pipeline": 4}, "2 blocks do not divide into parallel.pipeline=4"),
        ({"parallel.pipeline": 2, "parallel.stage_layers": [1, 2]}, "must add up to the model's 2 blocks"),
        ({"parallel.pipeline": 2, "parallel.stage_layers": [2, 0]}, "from 1 up"),
        ({"parallel.stage_layers": [1, 1]}, "each of the parallel.pipeline=1 stages"),
        ({"parallel.pipeline": 2, "parallel.expert": 4}, "parallel.pipeline=2 times parallel.expert=4"),
        ({"parallel.pipeline": 2, "train.global_batch": 3}, "train.global_batch=3 does not divide by 2"),
    ],
)
def test_what_cannot_be_cut_is_refused_by_name(keys, message):
    with pytest.raises(ConfigError, match=message):
        small({"cluster.workers": 4}, keys)


def in_an_own_loop():
    with pytest.raises(ConfigError, match="need raymoe's trainer"):
        parallelize(torch.nn.Linear(2, 2), layout_of(1, context=2, pipeline=1))


def test_an_own_loop_is_told_that_it_has_no_such_axis(workers):
    assert workers(2).run(in_an_own_loop) == [None, None]
