"""Sizes that cannot work, and workers that run out of memory."""

import json
import re
import resource
import subprocess
import sys
from unittest import mock

import pytest

from raymoe.cluster import Cluster, train_on_ray
from raymoe.cluster.failures import WorkerInfo, describe, diagnose
from raymoe.config import Config, ConfigError, TrainingError
from raymoe.config.keys import value_types
from raymoe.config.memory import least_need
from raymoe.config.sizes import describe as shapes_of

WHOLE_NUMBERS = {name: field for name, field in Config.declared_keys() if int in value_types(field)}
# They count steps or are limits, so a huge one means "never" or "all".
HARMLESS = {"seed", "train.log_every", "train.max_skipped", "optim.warmup", "eval.every", "eval.sequences"}
HARMLESS |= {"checkpoint.every", "checkpoint.keep", "cluster.max_restarts", "parallel.loan_price"}
BESIDE = {  # so that the size itself is the fault
    "model.heads": {"model.head_dim": 2},
    "model.dense_hidden": {"model.dense_layers": 1},
    "model.seq_len": {"data.packing": False},
    "model.moe.group_scores": {"model.moe.groups": 2},
    "parallel.loan_price": {"parallel.spare_experts": 1, "parallel.expert": 2, "cluster.workers": 2},
}
HUGE = (10**14, 10**30)


def refusals():
    """Run as a program, which loads no torch and so fits under the cap."""
    resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
    found = {}
    for name, field in WHOLE_NUMBERS.items():
        for value in filter(None, (*HUGE, field.metadata["bounds"].get("at_most"))):
            keys = {"data.path": "text", "cluster.device": "cpu", **BESIDE.get(name, {}), name: value}
            try:
                with mock.patch.object(Cluster, "start", side_effect=ConfigError("accepted")):
                    train_on_ray(Config.from_flat(keys))
            except ConfigError as error:
                found[f"{name}={value}"] = str(error)
    return found


@pytest.mark.slow
def test_every_size_that_cannot_work_is_refused_by_its_number_under_a_cap_on_memory(tmp_path):
    (tmp_path / "text").write_text("The king rides north.\n\n" * 200)
    ended = subprocess.run([sys.executable, __file__], cwd=tmp_path, stdout=subprocess.PIPE, check=True, timeout=300)
    found = json.loads(ended.stdout)
    for name, value in ((name, value) for name in WHOLE_NUMBERS for value in HUGE):
        message, setting = found[f"{name}={value}"], f"{name}={value}"
        if name == "seed" or (name in HARMLESS and value < 2**63):
            assert message == "accepted"
        else:
            assert setting in message or f"{name} below {value}" in message


@pytest.mark.parametrize(
    ("keys", "way_out"),
    [
        ({"model.width": 10**6}, "Weights.* a model smaller than .*model.width=1000000"),
        (
            {"train.global_batch": 10**7, "model.seq_len": 4096},
            "Activations take [^T]* Try a train.micro_batch below 10000000",
        ),
        ({"train.global_batch": 10**7, "train.micro_batch": 1, "model.seq_len": 10**6}, "Lower train.global_batch"),
    ],
)
def test_a_worker_refuses_what_its_own_machine_cannot_hold_before_it_builds_anything(keys, way_out, text, tmp_path):
    from raymoe.train import train

    keys |= {"data.path": text, "data.packing": False, "run.dir": tmp_path, "cluster.device": "cpu"}
    with pytest.raises(ConfigError, match=rf"needs at least [\d,.]+ GiB .* its machine has [\d,.]+ GiB.*{way_out}"):
        train(Config.from_flat(keys))


@pytest.mark.parametrize("preset", ["tiny", "dense", "medium", "7b"])
@pytest.mark.parametrize(
    "keys",
    [
        {"cluster.device": "cpu"},
        {"model.memory": "recompute"},
        {"model.stream": "coupled", "model.memory": "reversible"},
        {"lora.rank": 4, "train.frozen_precision": "bf16"},
        {"cluster.workers": 8, "parallel.expert": 2, "parallel.context": 2, "parallel.pipeline": 2},
        {"cluster.workers": 8, "parallel.shard": True, "optim": "muon"},
    ],
    ids=str,
)
def test_the_least_need_is_below_the_planners_and_not_far(preset, keys):
    from raymoe.plan import PlanConfig, predict

    config = Config.from_flat({"model": preset} | keys)
    assert 0.25 < least_need(config, shapes_of(config.model)).total / predict(config, PlanConfig()).memory.total < 1


def failure_of(cause):
    """As the supervisor gets it."""
    import ray
    import torch

    from raymoe.cluster.supervisor import _outcome

    deaths = {"monitor": ray.exceptions.OutOfMemoryError("95% used"), "kernel": ray.exceptions.ActorDiedError()}
    if cause in deaths:
        with mock.patch("ray.get", side_effect=deaths[cause]):
            return _outcome(None)
    with pytest.raises((RuntimeError, MemoryError)) as raised:
        if cause == "cuda":
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        {"cpu": torch.empty, "python": bytearray, "other": lambda _: torch.empty(-1)}[cause](2**60)
    return describe(raised.value)


@pytest.mark.parametrize("cause", ["cpu", "python", "cuda", "monitor", "kernel", "other"])
def test_a_worker_that_runs_out_of_memory_names_the_keys_that_would_help(cause, text, tmp_path, monkeypatch):
    def fail(*_):
        raise diagnose({0: failure_of(cause)}, {}, [WorkerInfo("a")], {"a"}, 1)

    monkeypatch.setattr(Cluster, "start", lambda _: None)
    monkeypatch.setattr(Cluster, "_group", fail)
    with pytest.raises(TrainingError) as ended:
        train_on_ray(Config.from_flat({"data.path": text, "run.dir": tmp_path}))
    advice = r"train.micro_batch below 16, or model.memory=recompute.*\n.*parallel.expert.*parallel.shard=true"
    assert bool(re.search(advice, str(ended.value))) == (cause != "other")


def test_without_ray_the_error_keeps_its_type_and_names_only_what_is_left_to_try(text, tmp_path, monkeypatch):
    import torch

    from raymoe.train import train
    from tests.runs import small

    monkeypatch.setattr("raymoe.train.trainer.Trainer.step", lambda _: torch.empty(2**60))
    keys = {"data.path": text, "run.dir": tmp_path, "train.micro_batch": 1, "model.memory": "recompute"}
    with pytest.raises(RuntimeError, match=r"\nActivations: Try a model.seq_len below 16, or more workers"):
        train(small(keys))


def test_an_evaluation_is_held_to_memory_too(text, tmp_path, capsys, monkeypatch):
    from raymoe.train import train
    from raymoe_launch.cli import main
    from tests.runs import small

    train(small({"data.path": text, "run.dir": tmp_path, "train.steps": 1, "data.packing": False}))
    assert main(["eval", f"run.dir={tmp_path}", "train.micro_batch=1e7", "model.seq_len=1e7"]) == 2
    assert "GiB. Lower train.micro_batch=10000000 or model.seq_len=10000000." in capsys.readouterr().err
    monkeypatch.setattr("raymoe.data.Sampler.take", lambda *_: bytearray(2**60))
    assert main(["eval", f"run.dir={tmp_path}"]) == 1
    assert capsys.readouterr().err.startswith("Error: Out of memory")


if __name__ == "__main__":
    print(json.dumps(refusals()))
