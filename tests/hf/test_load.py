import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import safetensors
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from raymoe import Router
from raymoe.config import Config, ConfigError
from raymoe.hf.published import check_weights
from raymoe.parallel.gradients import GradientSync
from raymoe.parallel.mesh import Layout
from raymoe.train.parallelize import build_model
from tests.hf.published import (
    CPU,
    assert_same,
    configured,
    edit,
    our_results,
    ours,
    publish,
    sample,
    their_results,
    theirs,
)
from tests.runs import join_experts, outcome, whole

VARIANTS = {
    "mixtral": ("mixtral", {}),
    "mixtral, fused and sharded": ("mixtral", {"fused": True, "shard": "20KB"}),
    "mixtral, tied, wide heads": ("mixtral", {"tie_word_embeddings": True, "head_dim": 14, "sliding_window": 128}),
    "mixtral in bf16": ("mixtral", {"dtype": torch.bfloat16, "shard": "20KB", "num_key_value_heads": 1}),
    "qwen3": ("qwen3_moe", {"shard": "20KB", "head_dim": 6, "rms_norm_eps": 1e-2}),
    "qwen3, renormalised, fused": ("qwen3_moe", {"norm_topk_prob": True, "fused": True, "rope_theta": 50.0}),
    "qwen3, dense first": ("qwen3_moe", {"mlp_only_layers": [0], "tie_word_embeddings": True}),
    "qwen3, top-1 in fp16": ("qwen3_moe", {"num_experts_per_tok": 1, "dtype": torch.float16}),
    "olmoe": ("olmoe", {"shard": "20KB"}),
    "olmoe, renormalised in fp64": ("olmoe", {"norm_topk_prob": True, "dtype": torch.float64, "fused": True}),
    "olmoe, 50 tokens": ("olmoe", {"vocab_size": 50, "num_key_value_heads": 4}),
}
BINARY = {"data.path": "ids.bin", "data.bin_dtype": "uint8"}  # which needs no tokenizer


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_published_moe_gives_its_logits_and_gradients(variant, tmp_path):
    family, settings = VARIANTS[variant]
    publish(tmp_path, family, **settings)
    stored = {name for file in tmp_path.glob("*.safetensors") for name in load_file(file)}
    assert any("gate_up_proj" in name for name in stored) == settings.get("fused", False)
    check_weights(configured(tmp_path, BINARY).model)
    assert_same(our_results(ours(tmp_path, BINARY)), their_results(theirs(tmp_path)))


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "olmoe"])
def test_a_config_in_the_older_spelling_gives_the_same(family, tmp_path):
    publish(tmp_path, family)
    changes = {"rope_parameters": ..., "rope_theta": 70, "rope_scaling": None, "rms_norm_eps": ..., "head_dim": ...}
    if family != "mixtral":
        changes |= {"num_local_experts": ..., "num_experts": 6}
    edit(tmp_path / "config.json", **changes)
    assert_same(our_results(ours(tmp_path)), their_results(theirs(tmp_path)))


@pytest.mark.parametrize("kept", [("lm_head",), ("lm_head", "model.embed_tokens")])
def test_tied_embeddings_load_under_either_name_or_both(kept, tmp_path):
    expected = their_results(theirs(publish(tmp_path, "olmoe", tie_word_embeddings=True)))
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    embedding = tensors.pop("model.embed_tokens.weight")
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(4)
    save_file(tensors | {f"{name}.weight": embedding.clone() for name in kept}, tmp_path / "model.safetensors")
    check_weights(configured(tmp_path).model)
    assert_same(our_results(ours(tmp_path)), expected)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_unscaled_eight_bit_floats_load_as_their_values(dtype, tmp_path):
    file = publish(tmp_path, "olmoe") / "model.safetensors"
    narrow = {name: tensor.to(dtype) for name, tensor in load_file(file).items()}
    save_file(narrow, file)
    check_weights(configured(tmp_path).model)
    assert torch.equal(ours(tmp_path).head.weight, narrow["lm_head.weight"].float())


def test_new_shared_experts_and_biases_start_by_changing_nothing_and_can_learn(tmp_path):
    publish(tmp_path, "olmoe")
    logits, gradients = our_results(ours(tmp_path, {"model.moe.shared": 1, "model.moe.bias_rate": 0.01}))
    added = {name: gradients.pop(name) for name in list(gradients) if ".shared." in name}
    assert_same((logits, gradients), their_results(theirs(tmp_path)))
    assert added["blocks.0.mlp.moe.shared.out.weight"].any()


class Reversed(Router):
    def logits(self, tokens):
        return -super().logits(tokens)


UPCYCLED = {
    "llama": ("llama", {"tie_word_embeddings": True}, {}),
    "mistral": ("mistral", {"head_dim": 6, "shard": "20KB"}, {"model.moe.experts": 5, "model.moe.top_k": 3}),
    "qwen3": ("qwen3", {"head_dim": 6}, {"model.dense_layers": 1}),
    "sigmoid groups": ("llama", {}, {"model.moe.scores": "sigmoid", "model.moe.groups": 2, "model.moe.shared": 1}),
    "own router": ("llama", {}, {"model.moe.router": {"_target_": f"{__name__}.Reversed"}}),
}


@pytest.mark.parametrize("variant", UPCYCLED)
def test_an_upcycled_model_starts_as_the_dense_one(variant, tmp_path):
    family, settings, keys = UPCYCLED[variant]
    publish(tmp_path, family, **settings)
    check_weights(configured(tmp_path, keys).model)
    model = ours(tmp_path, keys)
    logits, gradients = our_results(model)
    as_dense = {}
    for name, gradient in gradients.items():
        if ".experts." in name:  # the copies share out the MLP's gradient, and so part ways
            assert not torch.equal(gradient[0], gradient[1])
            as_dense[name.replace("moe.experts.w_in", "up.weight").replace("moe.experts.w_out", "out.weight")] = (
                gradient.sum(0)
            )
        elif ".moe." not in name:
            as_dense[name] = gradient
    assert_same((logits, as_dense), their_results(theirs(tmp_path)))
    assert (outcome(model, sample(256)[0]).stats[1].load > 0).sum() > model.config.moe.top_k


def test_a_dense_model_can_stay_dense(tmp_path):
    publish(tmp_path, "llama")
    assert_same(our_results(ours(tmp_path, {"model.dense_layers": 2})), their_results(theirs(tmp_path)))


def on_workers(config):
    layout = Layout(config.parallel.expert)
    model = build_model(config, layout, CPU, torch.float32)
    inputs, targets = (ids.chunk(layout.workers)[layout.rank] for ids in sample(config.model.vocab))
    with torch.no_grad():
        logits = model(inputs).logits
    sync = GradientSync(model, layout)
    sync.backward(outcome(model, inputs, targets=targets).loss / (targets.numel() * layout.workers))
    return logits, {name: whole(weight.grad) for name, weight in model.named_parameters()}


@pytest.mark.parametrize(
    ("family", "fused", "expert", "shard"),
    [("mixtral", False, 2, False), ("qwen3_moe", True, 2, True), ("olmoe", False, 1, True)],
)
def test_two_workers_give_the_published_logits_and_gradients(family, fused, expert, shard, workers, tmp_path):
    publish(tmp_path, family, fused=fused, shard="20KB")
    config = configured(tmp_path, {"cluster.workers": 2, "parallel.expert": expert, "parallel.shard": shard})
    logits, gradients = zip(*workers(2).run(on_workers, config), strict=True)
    assert_same((torch.cat(logits), join_experts(gradients, expert)), their_results(theirs(tmp_path)))


def from_own_copy(configs):
    return on_workers(configs[dist.get_rank()])


def test_a_worker_needs_no_file_of_anothers_experts(workers, tmp_path):
    folder = publish(tmp_path / "all", "mixtral")
    expected, tensors = their_results(theirs(folder)), load_file(folder / "model.safetensors")
    files = {name: f"{name}.safetensors" for name in tensors}
    for name, tensor in tensors.items():
        save_file({name: tensor}, folder / files[name])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "model.safetensors").unlink()
    configs = []
    for rank, others in enumerate(["345", "012"]):
        copy = shutil.copytree(folder, tmp_path / str(rank))
        gone = [file for name, file in files.items() if any(f".experts.{expert}." in name for expert in others)]
        assert len(set(gone)) == 2 * 3 * 3
        for file in gone:
            Path(copy, file).unlink()
        configs.append(configured(copy, {"cluster.workers": 2, "parallel.expert": 2}))
    logits, gradients = zip(*workers(2).run(from_own_copy, configs), strict=True)
    assert_same((torch.cat(logits), join_experts(gradients, 2)), expected)


def values_read(config):
    """How many values the library handed over, and how many the worker holds."""
    counts, really_open = [], safetensors.safe_open

    class Counted:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def __enter__(self):
            return self

        def __exit__(self, *error):
            return self.inner.__exit__(*error)

        def get_slice(self, name):
            return Counted(self.inner.get_slice(name))

        def __getitem__(self, index):
            counts.append((values := self.inner[index]).numel())
            return values

    with mock.patch("safetensors.safe_open", lambda *arguments: Counted(really_open(*arguments))):
        model = build_model(config, Layout(2), CPU, torch.float32)
    return sum(counts), sum(weight.numel() for weight in model.parameters())


def test_a_worker_reads_only_its_rows_of_fused_experts(workers, tmp_path):
    publish(tmp_path, "olmoe", fused=True)
    stored = sum(tensor.numel() for tensor in load_file(tmp_path / "model.safetensors").values())
    for read, held in workers(2).run(values_read, configured(tmp_path, {"cluster.workers": 2, "parallel.expert": 2})):
        assert read == held == stored - 2 * 3 * (3 * 20 * 32)


def test_a_node_without_the_folder_says_so_unless_it_is_resuming(tmp_path):
    config = configured(publish(tmp_path / "model", "olmoe"))
    shutil.rmtree(tmp_path / "model")
    with pytest.raises(ConfigError, match=r"is not a folder on \S+\. Give a folder that every node sees"):
        build_model(config, Layout(), CPU, torch.float32)
    build_model(config, Layout(), CPU, torch.float32, pretrained=False)


def test_a_worker_refuses_a_config_that_is_not_the_sources(tmp_path):
    values = configured(publish(tmp_path, "mixtral")).flat() | {"model.rope_theta": 10_000.0}
    with pytest.raises(ConfigError, match=r"model.rope_theta=1000000.0 here"):
        build_model(Config.from_flat(values), Layout(), CPU, torch.float32)
