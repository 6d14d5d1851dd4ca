import dataclasses

import pytest
import yaml
from omegaconf import OmegaConf

from raymoe.config import Config, ConfigError
from raymoe.config.yaml import to_yaml


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model.moe.top_k": 9}, "top_k=9 is above model.moe.experts=8"),
        ({"model.moe.top_k": 1, "model.moe.renormalize": True}, "could not learn"),
        ({"cluster.workers": 3, "parallel.expert": 3}, "experts=8 does not divide by parallel.expert=3"),
        ({"parallel.expert": 2}, "workers=1 does not divide by parallel.expert=2"),
        ({"cluster.workers": 3}, "global_batch=16 does not divide by cluster.workers=3"),
        ({"train.micro_batch": 5}, "micro_batch=5"),
        ({"model.heads": 3}, "width=128 does not divide by model.heads=3"),
        ({"model.heads": 128}, "even width"),
        ({"model.kv_heads": 3}, "kv_heads=3"),
        ({"model.memory": "reversible"}, "needs model.stream=coupled"),
        ({"model.keep_delivered": True}, "needs model.memory=recompute"),
        ({"model.dense_layers": 4, "model.depth.skip": 0.5}, "every block is dense"),
        ({"optim.lr": float("nan")}, "finite"),
        ({"train.steps": 0}, "at least 1"),
        ({"train.steps": 1.5}, "of type int"),
        ({"train.steps": True}, "of type int"),
        ({"train.precision": "fp16"}, "one of auto, bf16, fp32, fp64"),
        ({"model.moe.kernel": "native", "train.precision": "fp64"}, "native has no train.precision=fp64"),
        ({"run.dir": ""}, "run.dir is empty"),
    ],
)
def test_a_bad_value_is_refused_by_name(values, message):
    with pytest.raises(ConfigError, match=message):
        Config.from_flat(values)


@pytest.mark.parametrize(
    ("factor", "seq_len", "slots"), [(None, 128, None), (1.0, 128, 32), (1.25, 10, 4), (1e-9, 128, 1), (1.1, 200, 55)]
)
def test_capacity_rounds_up_to_at_least_one_slot(factor, seq_len, slots):
    assert Config.from_flat({"model.moe.capacity_factor": factor, "model.seq_len": seq_len}).model.capacity == slots


@pytest.mark.parametrize("name", ['a "b": #c', "null", "1e3", "é\n😀\\", "${oc.env:HOME}", "\\${x}"])
def test_saved_yaml_reads_back_as_the_same_config(name):
    config = Config.from_flat({"wandb.name": name})
    assert OmegaConf.to_container(OmegaConf.create(to_yaml(config)), resolve=True) == dataclasses.asdict(config)
    assert yaml.safe_load(to_yaml(config))["optim"]["eps"] == 1e-8


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("model.layer", "model.layers"),
        ("model.n_layers", "model.layers"),
        ("model.top_k", "model.moe.top_k"),
        ("Optim.LR", "optim.lr"),
        ("optim.lz", "optim.lr"),
        ("sede", "seed"),
        ("trian.steps", "train.steps"),
        ("train_steps", "train.steps"),
        ("optim.warmup_steps", "optim.warmup"),
        *(
            (typed, None)
            for typed in ("banana", "x", "train.foo", "checkpoint.path_x", "model.moe.loss_x", "wandb.tags")
        ),
        ("parallel.tensor", None),
    ],
)
def test_an_unknown_key_is_offered_only_a_near_miss(typed, meant):
    with pytest.raises(ConfigError) as refusal:
        Config.from_flat({typed: 1})
    assert str(refusal.value) == f"Unknown key {typed}. " + (
        f"Did you mean {meant}?" if meant else "`--help` lists the keys."
    )
