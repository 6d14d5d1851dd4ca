import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from raymoe.config import Config, ConfigError
from raymoe.hf.decoder_family import FAMILIES
from raymoe.hf.published import check_weights, describe
from raymoe.hf.source import Source
from raymoe.run.derived_keys import derive_keys
from raymoe.train.__main__ import parse
from tests.hf.published import configured, edit, publish, word_tokenizer


def described(folder, family, **settings):
    """A folder with a config and nothing else, which is all that deriving the keys needs."""
    (folder / "config.json").write_text(json.dumps({"model_type": family, "vocab_size": 256} | settings))
    return str(folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_absent_keys_are_what_transformers_takes_them_for(family, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    published, config = describe(Source(str(tmp_path))), transformers.AutoConfig.from_pretrained(tmp_path)
    expected = {
        "model.layers": config.num_hidden_layers,
        "model.width": config.hidden_size,
        "model.heads": config.num_attention_heads,
        "model.kv_heads": config.num_key_value_heads,
        "model.head_dim": getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        "model.vocab": config.vocab_size,
        "model.tie_embeddings": config.tie_word_embeddings,
        "model.qk_norm": FAMILIES[family],
        "model.rope_theta": config.rope_parameters["rope_theta"],
        "model.norm_eps": config.rms_norm_eps,
    }
    if moe := hasattr(config, "num_experts_per_tok"):
        expected |= {
            "model.dense_layers": 0,
            "model.moe.experts": config.num_experts,
            "model.moe.top_k": config.num_experts_per_tok,
            "model.moe.hidden": getattr(config, "moe_intermediate_size", config.intermediate_size),
            "model.moe.renormalize": getattr(config, "norm_topk_prob", True),
        }
    assert published.keys["raymoe"] == expected
    assert published.mlp_hidden == (None if moe else config.intermediate_size)
    assert published.window == getattr(config, "sliding_window", None)
    assert published.positions == config.max_position_embeddings


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_theta": 5},
        {"rope_theta": 5, "rope_parameters": {"rope_theta": 7}},
        {"rope_theta": 5, "rope_parameters": {"rope_type": "default"}},
        {"rope_theta": 5, "rope_parameters": {"rope_theta": 7}, "rope_scaling": {"type": "default"}},
    ],
)
def test_the_spellings_of_rope_rank_as_in_transformers(settings, tmp_path):
    folder = described(tmp_path, "mixtral", **settings)
    expected = transformers.AutoConfig.from_pretrained(folder).rope_parameters["rope_theta"]
    assert configured(folder).model.rope_theta == expected


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 8.0}}),
        ("mixtral", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
        ("qwen3_moe", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0}}),
        ("olmoe", {"rope_parameters": {"partial_rotary_factor": 0.5}}),
        ("llama", {"partial_rotary_factor": 0.5}),
        ("llama", {"rope_interleaved": True}),
        ("mixtral", {"sliding_window": 127}),
        ("qwen3_moe", {"sliding_window": 64, "use_sliding_window": True}),
        ("qwen3", {"sliding_window": 64, "use_sliding_window": True}),
        ("qwen3", {"layer_types": ["linear_attention"], "num_hidden_layers": 1}),
        ("qwen3_moe", {"attention_bias": True}),
        ("llama", {"mlp_bias": True}),
        ("olmoe", {"clip_qkv": 8.0}),
        ("olmoe", {"hidden_act": "gelu"}),
        ("olmoe", {"attention_dropout": 0.1}),
        ("mixtral", {"router_jitter_noise": 0.01}),
        ("qwen3_moe", {"decoder_sparse_step": 2}),
        ("qwen3_moe", {"mlp_only_layers": [1]}),
        ("mixtral", {"quantization_config": {"quant_method": "awq"}}),
        ("mixtral", {"num_experts_per_tok": 1}),
        ("olmoe", {"num_experts_per_tok": 1, "norm_topk_prob": True}),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "modeling.Own"}}),
        ("llama", {"model_type": "qwen2"}),
        ("llama", {"model_type": ["llama"]}),
        ("llama", {"num_hidden_layers": 10**12}),
    ],
    ids=str,
)
def test_a_setting_that_our_decoder_lacks_is_refused_by_name(family, settings, tmp_path):
    with pytest.raises(ConfigError, match=rf"^model.init_from=\S+ .*has {next(iter(settings))}="):
        configured(described(tmp_path, family, **settings), {"model.implementation": "raymoe"})


@pytest.mark.parametrize(("length", "implementation"), [(64, "raymoe"), (65, "transformers")])
def test_a_moe_that_our_decoder_cannot_hold_keeps_its_own_code(length, implementation, tmp_path):
    config = configured(described(tmp_path, "mixtral", sliding_window=64), {"model.seq_len": length})
    assert config.resolved().model.implementation == implementation


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_attention_heads": 0}, "cannot build it from its config.json"),
        ({"rms_norm_eps": None}, "rms_norm_eps"),
        ({"norm_topk_prob": "false"}, "norm_topk_prob"),
        ({"num_experts_per_tok": 65}, "top_k=65 is above"),
        ({"router_aux_loss_coef": -1.0}, "router_aux_loss_coef=-1"),
    ],
    ids=str,
)
def test_a_config_that_makes_no_sense_is_refused(settings, cause, tmp_path):
    with pytest.raises(ConfigError, match=cause):
        configured(described(tmp_path, "olmoe", **settings))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mixtral", {"sliding_window": 128}),
        ("qwen3_moe", {"sliding_window": 64}),
        ("qwen3", {"sliding_window": 64, "use_sliding_window": True, "max_window_layers": 32}),
    ],
)
def test_a_window_that_hides_nothing_is_accepted(family, settings, tmp_path):
    assert configured(described(tmp_path, family, **settings)).model.seq_len == 128


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("olmoe", "model.width", 64),
        ("olmoe", "model.moe.experts", 16),
        ("olmoe", "model.moe.renormalize", True),
        ("olmoe", "model.dense_layers", 1),
        ("olmoe", "model.moe.scores", "sigmoid"),
        ("olmoe", "model.moe.groups", 2),
        ("olmoe", "model.moe.router", {"_target_": "own.Router"}),
        ("olmoe", "model.stream", "coupled"),
        ("llama", "model.stream", "coupled"),
        ("llama", "model.depth.skip", 0.5),
        ("llama", "model.moe.top_k", 1),
        ("llama", "model.moe.renormalize", False),
        ("llama", "model.moe.hidden", 64),
        ("llama", "model.qk_norm", "full"),
    ],
)
def test_a_key_set_against_the_source_is_refused_by_name(family, key, value, tmp_path):
    with pytest.raises(ConfigError, match=f"{key}="):
        configured(described(tmp_path, family), {key: value})


def test_defaults_give_way_and_training_choices_stay(tmp_path, monkeypatch):
    described(tmp_path, "olmoe")
    monkeypatch.chdir(tmp_path)
    own = {"model.seq_len": 77, "model.moe.capacity_factor": 2.0, "model.moe.z_weight": 0.5, "model.width": 2048}
    derived = derive_keys(Config().flat() | own | {"model.init_from": "."})
    assert own.items() <= derived.items()
    assert (derived["model.moe.top_k"], derived["model.init_from"]) == (8, str(tmp_path))
    assert derive_keys(derived) == derive_keys(derived, chosen=derived) == derived
    assert derived == configured(".", own).flat()
    with pytest.raises(ConfigError, match=r"needs model.moe.top_k=8, not 2"):
        derive_keys({"model.init_from": ".", "model.moe.top_k": 2}, chosen={"model.moe.top_k"})


def test_the_dense_preset_keeps_every_block_of_a_source_dense(tmp_path):
    values = Config().flat() | {"model.init_from": described(tmp_path, "llama"), "model.dense_layers": 4}
    assert derive_keys(values)["model.dense_layers"] == 32
    assert derive_keys(derive_keys(values, chosen={"model.dense_layers"}))["model.dense_layers"] == 4


def test_the_plain_command_derives_keys_too_and_reads_lists_and_a_router(tmp_path):
    source = f"model.init_from={described(tmp_path, 'llama')}"
    router = ["model.moe.router._target_=own.Router", "model.moe.router.scale=0.5"]
    config = parse([source, 'data.sources=[{"path": "Big.txt", "weight": 0.5}]', *router])
    assert (config.model.width, config.data.sources) == (4096, [{"path": "Big.txt", "weight": 0.5}])
    assert config.model.moe.router == {"_target_": "own.Router", "scale": 0.5}
    with pytest.raises(ConfigError, match=r"needs model.width=4096, not 128"):
        parse([source, "model.width=128"])


def test_a_url_is_refused_without_its_password():
    with pytest.raises(ConfigError, match=r"^model.init_from is a URL, but [^:]*$"):
        configured("https://me:secret@localhost/model")


def test_the_tokenizer_is_the_sources_and_must_fit(tmp_path):
    folder = described(tmp_path, "llama", vocab_size=300)
    with pytest.raises(ConfigError, match=r"has 300 tokens, but no tokenizer. Set data.tokenizer"):
        configured(folder)
    assert configured(folder, {"data.tokenizer": "bytes"}).model.vocab == 300
    word_tokenizer(tmp_path, 290)
    assert (configured(folder).data.tokenizer, configured(folder).model.vocab) == (folder, 300)
    with pytest.raises(ConfigError, match=r"model.vocab=256 is below the 290 ids"):
        configured(described(tmp_path, "llama"))


def test_the_vocabulary_follows_the_tokenizer_unless_it_is_set(tmp_path):
    keys = {"data.tokenizer": str(word_tokenizer(tmp_path, 290))}
    assert derive_keys(keys)["model.vocab"] == 290
    assert derive_keys(keys | {"model.vocab": 320})["model.vocab"] == 320
    assert derive_keys({}) == {}
    for values in keys | {"model.vocab": 289}, keys | {"model.vocab": 256}, {"model.vocab": 255}:
        with pytest.raises(ConfigError, match=r"model.vocab=\d+ is below"):
            derive_keys(values, chosen=values)


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "has no config.json"), (b"{", "not JSON"), (b"[]", "not a JSON object"), (b"[" * 10**6, "not JSON")],
    ids=["absent", "cut", "list", "deep"],
)
def test_a_bad_config_file_is_named(content, message, tmp_path):
    if content:
        (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        configured(tmp_path)


def test_a_config_saved_on_windows_reads_the_same(tmp_path):
    clean, file = configured(described(tmp_path, "olmoe")), tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()), indent=2), encoding="utf-8-sig", newline="\r\n")
    assert configured(tmp_path) == clean


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return publish(tmp_path_factory.mktemp("sharded"), "olmoe", shard="40KB")


INDEX, DOWN = "model.safetensors.index.json", "model.layers.1.mlp.experts.5.down_proj.weight"


def holder(folder):
    return folder / json.loads((folder / INDEX).read_text())["weight_map"][DOWN]


def restore(folder, changes, index=True):
    """Changes tensors in the file that holds DOWN. None removes one."""
    file, where = holder(folder), json.loads((folder / INDEX).read_text())["weight_map"]
    tensors = {name: tensor.clone() for name, tensor in (load_file(file) | changes).items() if tensor is not None}
    save_file(tensors, file)
    if index:
        others = {name: place for name, place in where.items() if place != file.name}
        edit(folder / INDEX, weight_map=others | dict.fromkeys(tensors, file.name))


def unlist(folder, name):
    where = json.loads((folder / INDEX).read_text())["weight_map"]
    file = folder / where.pop(name)
    save_file({other: each.clone() for other, each in load_file(file).items() if other != name}, file)
    edit(folder / INDEX, weight_map=where)


DAMAGE = {
    "down_proj of shape [5, 32, 20], but": lambda folder: restore(folder, {DOWN: None}),
    "lacks the tensor model.norm.weight, which its config": lambda folder: unlist(folder, "model.norm.weight"),
    f"lacks the tensor {DOWN}, which its index": lambda folder: restore(folder, {DOWN: None}, index=False),
    "layers.1.mlp.experts.down_proj that are missing or do not fit": lambda folder: restore(
        folder, {DOWN: torch.ones(20, 32)}
    ),
    f"{DOWN} as I8": lambda folder: restore(folder, {DOWN: torch.ones(32, 20, dtype=torch.int8)}),
    "the tensor lm_head.bias, for which": lambda folder: restore(folder, {"lm_head.bias": torch.ones(256)}),
    "the tensor unlisted, for which": lambda folder: restore(folder, {"unlisted": torch.ones(1)}, index=False),
    "is cut off": lambda folder: os.truncate(holder(folder), holder(folder).stat().st_size - 1),
    "Git LFS pointer": lambda folder: holder(folder).write_text("version 1\noid sha256:0\nsize 1\n"),
    "Copy or download the model again": lambda folder: holder(folder).unlink(),
    "Pickled weights": lambda folder: (folder / INDEX).rename(folder / "pytorch_model.bin.index.json"),
    "files beside it": lambda folder: edit(folder / INDEX, weight_map={DOWN: "../model.safetensors"}),
    "the tensor model.layers.1.": lambda folder: edit(folder / "config.json", num_hidden_layers=1),
    "lm_head.weight differs from": lambda folder: edit(folder / "config.json", tie_word_embeddings=True),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_faulty_weights_are_refused_with_the_cause(message, sharded, tmp_path):
    folder = shutil.copytree(sharded, tmp_path / "copy")
    DAMAGE[message](folder)
    with pytest.raises(ConfigError, match=re.escape(message)):
        check_weights(configured(folder).model)


@pytest.mark.slow
def test_the_driver_finds_a_hub_id_in_the_cache_and_checks_it_without_torch(sharded, tmp_path):
    repository, commit = tmp_path / "hub/models--someone--tiny", "0" * 40
    shutil.copytree(sharded, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    (repository / "refs/old").write_text("1" * 40)
    edit(shutil.copytree(sharded, repository / "snapshots" / ("1" * 40)) / "config.json", model_type="older")
    code = (
        "import sys\n"
        "from raymoe.config import Config\n"
        "from raymoe.hf.published import check_weights\n"
        "from raymoe.run.derived_keys import derive_keys\n"
        "model = Config.from_flat(derive_keys({'model.init_from': 'someone/tiny'})).model\n"
        "check_weights(model)\n"
        "print(model.init_from, model.moe.experts, 'torch' in sys.modules)\n"
        "from raymoe.hf.source import Source\n"
        "print(Source('someone/tiny@old').config()['model_type'], Source('someone/tiny@old').pinned[-3:])\n"
        "derive_keys({'model.init_from': 'someone/else'})"
    )
    env = os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=env, cwd=tmp_path)
    assert done.stdout == "someone/tiny 6 False\nolder 111\n", done.stderr
    assert "ConfigError: model.init_from=someone/else is not a folder, and" in done.stderr.splitlines()[-1]
