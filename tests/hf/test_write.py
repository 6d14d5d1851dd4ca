import json
import os
import resource
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch.multiprocessing.reductions import StorageWeakRef

from benchmarks.families import tensors_in
from raymoe import Callback
from raymoe.config import Config, ConfigError, ModelConfig, RaymoeError
from raymoe.hf import decoder_family, write
from raymoe.hf.decoder_family import family_config
from raymoe.hf.write import new_folder
from raymoe.inference import load_model
from raymoe.run import checkpoint
from raymoe.train import train
from raymoe_launch import export
from tests.hf.published import assert_same, our_results, publish, scramble, their_results, theirs

SMALL = {"model.layers": 2, "model.width": 32, "model.moe.experts": 6, "model.moe.hidden": 12}
NO_NORM, FULL_NORM, DENSE = {"model.qk_norm": "none"}, {"model.qk_norm": "full"}, {"model.dense_layers": 2}
ODD = {"model.kv_heads": 2, "model.tie_embeddings": True, "model.rope_theta": 70, "model.norm_eps": 0.01}
IN_TRAINING = {"model.moe.noise": 0.5, "model.moe.balance_over": "batch", "model.dropout": 0.1, "model.layer_drop": 0.1}


class Scrambling(Callback):
    def on_step(self, state):
        scramble(state.model)


@pytest.fixture
def saved(text, tmp_path_factory):
    """The folder of a run of one step, which leaves published weights as they are."""

    def run(keys):
        brief = {"train.steps": 1, "optim.lr": 0, "train.global_batch": 1, "eval.sequences": 1, "train.peak_tflops": 1}
        folder = tmp_path_factory.mktemp("run")
        drawn = (
            {} if "model.init_from" in keys else SMALL | {"train.callbacks": [{"_target_": f"{__name__}.Scrambling"}]}
        )
        train(Config.from_flat(brief | drawn | keys | {"run.dir": folder, "data.path": text}), lambda event: None)
        return folder

    return run


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen3_moe", {}),
        ("qwen3_moe", ODD | {"model.head_dim": 6, "model.dense_layers": 1, "model.moe.renormalize": False}),
        ("qwen3_moe", {"model.moe.top_k": 1}),
        ("qwen3_moe", IN_TRAINING | {"model.moe.groups": 2, "model.moe.top_groups": 2}),
        ("mixtral", NO_NORM),
        ("mixtral", NO_NORM | ODD | {"model.head_dim": 6}),
        ("olmoe", FULL_NORM),
        ("olmoe", FULL_NORM | ODD | {"model.moe.renormalize": False}),
        ("qwen3", DENSE),
        ("qwen3", DENSE | {"model.moe.shared": 1}),
        ("llama", DENSE | NO_NORM | ODD),
        ("mistral", DENSE | NO_NORM | {"model.heads": 3, "model.head_dim": 6}),
    ],
    ids=str,
)
def test_transformers_gives_an_exports_logits_and_gradients(family, keys, saved, tmp_path, monkeypatch):
    monkeypatch.setattr(write, "SHARD_BYTES", 40_000)
    export.main([f"run.dir={(run := saved(keys))}", f"to={tmp_path}"])
    model, loaded = load_model(run).model, theirs(tmp_path)
    assert (loaded.config.model_type, loaded.config.architectures) == (family, [type(loaded).__name__])
    assert_same(our_results(model), their_results(loaded))
    shards = [load_file(file) for file in tmp_path.glob("*.safetensors")]
    assert len(shards) > 1 and all(sum(tensor.nbytes for tensor in shard.values()) <= 40_000 for shard in shards)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "olmoe", "mistral"])
def test_a_round_trip_returns_every_published_tensor_bit_for_bit(family, saved, tmp_path):
    source = publish(tmp_path / "in", family, torch.bfloat16, fused=family == "olmoe", max_position_embeddings=5000)
    run = saved({"model.init_from": source} | (DENSE if family == "mistral" else {}))
    export.main([f"run.dir={run}", f"to={tmp_path / 'out'}"])
    (file,) = (tmp_path / "out").glob("*.safetensors")
    torch.testing.assert_close(load_file(file), load_file(source / "model.safetensors"), rtol=0, atol=0)
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config["model_type"] == family
    assert config["max_position_embeddings"] == (4096 if family == "mistral" else 5000)  # up to its window
    assert file.stat().st_mode == (tmp_path / "out/config.json").stat().st_mode


@pytest.mark.parametrize(
    "keys",
    [
        {"model.stream": "coupled"},
        {"model.depth.skip": 0.5},
        {"model.moe.scores": "sigmoid"},
        {"model.moe.bias_rate": 0.001},
        {"model.moe.groups": 2},
        {"model.moe.shared": 1},
        {"model.moe.router": {"_target_": "never.Imported"}},
        {"model.dense_layers": 1} | NO_NORM,
        {"model.dense_layers": 2} | FULL_NORM,
        {"model.moe.top_k": 1} | NO_NORM,
        {"model.head_dim": 6} | FULL_NORM,
    ],
    ids=str,
)
def test_what_no_family_has_is_refused_by_name(keys):
    with pytest.raises(ConfigError, match=f"cannot be exported.*{next(iter(keys)).rpartition('.')[2]}="):
        family_config(ModelConfig.from_flat(SMALL | keys))


def test_a_key_that_is_added_later_is_refused_until_it_is_listed(monkeypatch):
    assert {*decoder_family.SHAPES, *decoder_family.TRAINING} < decoder_family.DEFAULTS.keys()
    monkeypatch.setitem(decoder_family.DEFAULTS, "model.later", 0)
    assert decoder_family.departure({"model.later": 0}, ()) is None
    assert decoder_family.departure({"model.later": 1}, ()).startswith("model.later=1")


def test_an_export_and_its_comparison_of_losses_hold_one_block_at_a_time(saved, tmp_path, monkeypatch):
    run, read, seen = saved({"model.layers": 3, "model.moe.capacity_factor": 1.0}), checkpoint.read_tensors, []

    def noting(folder, state, optional):
        alive = [name for name, storage in seen if not storage.expired() and ".blocks." in name]
        assert not alive and len({name.split(".")[2] for name in state if ".blocks." in name}) <= 1
        seen.extend((name, StorageWeakRef(each.untyped_storage())) for name, each in state.items())
        return read(folder, state, optional)

    monkeypatch.setattr(checkpoint, "read_tensors", noting)
    export.main([f"run.dir={run}", f"to={tmp_path}", "model.moe.capacity_factor=null"])
    assert sum(name.endswith("w_in") for name, _ in seen) == 3 * 3 and "lm_head.weight" in tensors_in(tmp_path)


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / ".notes").write_text("mine")
    for target, message in (tmp_path, "already holds .notes"), (tmp_path / ".notes", "cannot be made a folder"):
        with pytest.raises(ConfigError, match=message), new_folder(str(target)):
            pass
    with pytest.raises(ConfigError, match="already holds config"), new_folder(str(tmp_path / "new")) as folder:
        with pytest.raises(ConfigError, match="being written"), new_folder(str(tmp_path / "new")):
            pass
        (folder / "config.json").write_text("ours")
        (tmp_path / "new/config.json").write_text("mine")
    assert [file.read_text() for file in tmp_path.rglob("*") if file.is_file()] == ["mine", "mine"]


def test_a_full_disk_leaves_nothing(saved, tmp_path):
    run, limits = saved({}), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(RaymoeError, match="Could not write the weights"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
        try:
            export.main([f"run.dir={run}", f"to={tmp_path / 'a/b'}"])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not os.listdir(tmp_path)


def test_a_killed_export_is_no_model_and_does_not_block_the_next(tmp_path):
    code = (
        "import os, sys\n"
        "from raymoe.hf.write import new_folder\n"
        "with new_folder(sys.argv[1]) as folder:\n"
        "    (folder / 'config.json').touch()\n"
        "    os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", code, tmp_path]).returncode == -signal.SIGKILL
    assert not (tmp_path / "config.json").exists()
    with new_folder(str(tmp_path)) as folder:
        (folder / "second").touch()
    assert os.listdir(tmp_path) == ["second"]
