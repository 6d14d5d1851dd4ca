import json
import os
import resource
import signal
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import load_file
from torch.multiprocessing.reductions import StorageWeakRef

from benchmarks.families import tensors_in
from benchmarks.tiny_families import default_config
from raymoe import Callback
from raymoe.config import Config, ConfigError, ModelConfig, RaymoeError
from raymoe.config.presets import presets_folder
from raymoe.hf import decoder_family, write
from raymoe.hf.export_family import family_config
from raymoe.hf.settings import as_exported
from raymoe.hf.skeleton import read_config
from raymoe.hf.write import new_folder
from raymoe.inference import load_model
from raymoe.run import checkpoint
from raymoe.train import train
from raymoe_launch import export
from tests.hf.published import assert_same, our_results, publish, sample, scramble, their_results, theirs

SMALL = {"model.layers": 2, "model.width": 32, "model.moe.experts": 6, "model.moe.hidden": 12}
NO_NORM, FULL_NORM, DENSE = {"model.qk_norm": "none"}, {"model.qk_norm": "full"}, {"model.dense_layers": 2}
ODD = {"model.kv_heads": 2, "model.tie_embeddings": True, "model.rope_theta": 70, "model.norm_eps": 0.01}
SCRAMBLED = {"train.callbacks": [{"_target_": f"{__name__}.Scrambling"}]}
SIGMOID, EIGHT = {"model.moe.scores": "sigmoid"}, {"model.moe.experts": 8}
IN_TRAINING = {"model.moe.noise": 0.5, "model.moe.balance_over": "batch", "model.dropout": 0.1, "model.layer_drop": 0.1}


class Scrambling(Callback):
    def on_step(self, state):
        scramble(state.model)
        for name, bias in state.model.named_buffers():
            if name.endswith("balance_bias"):
                bias.copy_(0.1 * torch.randn(bias.shape) - 1)


@pytest.fixture
def saved(text, tmp_path_factory):
    """The folder of a run of one step, which leaves published weights as they are."""

    def run(keys):
        brief = {"train.steps": 1, "optim.lr": 0, "train.global_batch": 1, "eval.sequences": 1, "train.peak_tflops": 1}
        folder = tmp_path_factory.mktemp("run")
        drawn = {} if "model.init_from" in keys else SMALL | SCRAMBLED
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


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("glm4_moe", {"router": "deepseek"} | EIGHT),
        ("glm4_moe", {"router": "deepseek", "model.moe.group_scores": None} | EIGHT),  # groups that shut nothing out
        ("glm4_moe", {"router": "loss_free", "model.head_dim": 6} | NO_NORM | ODD),
        ("glm4_moe", {"router": "sigmoid", "model.moe.top_k": 1, "model.moe.shared": 2}),
        ("minimax_m2", {"router": "loss_free", "model.head_dim": 6} | FULL_NORM | ODD),
        ("lara_mini", {"router": "shared", "model.head_dim": 6, "model.moe.renormalize": False} | ODD),
        ("ernie4_5_moe", {"router": "dense_first"} | NO_NORM),
        ("ernie4_5_moe", {"router": "shared", "model.moe.bias_rate": 0.1, "model.head_dim": 6} | NO_NORM | ODD),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("error:Initializing zero-element")
def test_other_routing_exports_as_a_family_that_has_it(family, keys, saved, tmp_path):
    export.main([f"run.dir={(run := saved(keys))}", f"to={tmp_path}"])
    loaded, (inputs, _) = theirs(tmp_path), sample(256)
    assert (loaded.config.model_type, loaded.config.architectures) == (family, [type(loaded).__name__])
    torch.testing.assert_close(loaded(inputs).logits, load_model(run).model(inputs).logits, rtol=0, atol=1e-5)
    if getattr(loaded.config, "n_group", 1) > 1:  # 4.57 would pick from a shut group before a score below 0
        assert loaded.model.layers[1].mlp.gate.e_score_correction_bias.min() == 0


def test_an_upcycled_run_with_lora_exports_merged_and_loads_back_with_its_loss(saved, tmp_path):
    keys = {"model.init_from": publish(tmp_path / "in", "llama"), "router": "deepseek", "lora.rank": 2}
    run = saved(keys | SCRAMBLED)
    export.main([f"run.dir={run}", f"to={tmp_path / 'out'}"])
    again = load_model(saved({"model.init_from": tmp_path / "out"}))
    assert again.evaluate().loss == pytest.approx(load_model(run).evaluate().loss, abs=1e-5)


def test_a_moe_that_gained_shared_experts_leaves_its_family_and_so_has_no_adapter(saved, tmp_path):
    keys = {"model.init_from": publish(tmp_path / "in", "mixtral"), "router": "shared", "lora.rank": 2}
    run = saved(keys | {"optim.lr": 0.05, "optim.warmup": 1})
    with pytest.raises(ConfigError, match="is no longer a mixtral"):
        export.main([f"run.dir={run}", f"to={tmp_path / 'out'}", "merge=false"])
    export.main([f"run.dir={run}", f"to={tmp_path / 'out'}"])
    inputs, _ = sample(256)
    expected = load_model(run).model(inputs).logits
    torch.testing.assert_close(theirs(tmp_path / "out")(inputs).logits, expected, rtol=0, atol=1e-5)


def test_of_the_presets_only_groups_under_a_softmax_are_refused():
    for preset in (presets_folder() / "router").glob("*.yaml"):
        with pytest.raises(ConfigError, match="limit on groups") if preset.stem == "grouped" else nullcontext():
            family_config(Config.from_flat({"router": preset.stem}).model)


@pytest.mark.parametrize(
    ("family", "older"),
    [
        ("qwen3_moe", {"rope_theta": 70.0, "num_experts": 128}),
        ("glm4_moe", {"rope_theta": 70.0, "partial_rotary_factor": 0.5}),
        ("gpt_oss", {"rope_theta": 70.0, "rope_scaling": {"rope_type": "yarn", "factor": 32.0}}),
    ],
)
def test_a_config_that_version_5_saved_gains_the_names_that_version_4_reads(family, older):
    written = default_config(family)
    written["rope_parameters"]["rope_theta"] = 70.0
    written = {name: value for name, value in written.items() if name not in older}
    whole = as_exported({"text_config": written}, {})["text_config"]
    assert whole == as_exported(written, {}) and whole.keys() - written.keys() == older.keys()
    for name, value in older.items():
        assert whole[name].items() >= value.items() if isinstance(value, dict) else whole[name] == value
    assert read_config(whole).rope_parameters == read_config(written).rope_parameters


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
        {"model.moe.bias_rate": 0.001},
        {"model.moe.groups": 2},
        {"model.moe.group_scores": 3, "model.moe.groups": 2} | SIGMOID,
        {"model.moe.group_scores": 1, "model.moe.groups": 2} | SIGMOID,
        {"model.moe.experts": 1, "model.moe.top_k": 1} | SIGMOID,
        {"model.moe.shared": 1, "model.dense_layers": 1},
        {"model.moe.shared": 1} | SIGMOID | FULL_NORM,
        {"model.moe.router": {"_target_": "never.Imported"}},
        {"model.dense_layers": 1} | FULL_NORM,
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
