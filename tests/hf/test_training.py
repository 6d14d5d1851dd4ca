"""`launch train` and the commands after it, on `transformers`' code."""

import itertools
import json
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.families import tensors_in
from benchmarks.tiny_families import default_config, publish, unmodified
from raymoe.config import Config, ConfigError
from raymoe.config.hardware import LOGITS_PER_CHUNK
from raymoe.data import prepare_corpus
from raymoe.hf.published import architecture_of
from raymoe.inference import load_model
from raymoe.ops import library
from raymoe.run.derived_keys import derive_keys
from raymoe.run.folder import open_run
from raymoe.run.keys import resolve_auto
from raymoe.run.saved import read_run
from raymoe.testing import check_gradients
from raymoe.train import train
from raymoe.train.loop import run_worker
from raymoe.train.loss import MicroBatch, predict
from raymoe.train.trainer import Trainer
from tests.hf.published import edit, word_tokenizer
from tests.inference.trained import launch
from tests.runs import CPU
from tests.whole_runs import curve, notices, saved_tensors

BRIEF = {"model.seq_len": 16, "train.steps": 6, "train.global_batch": 4, "train.log_every": 1, "eval.sequences": 4}
BRIEF |= {"train.peak_tflops": 1.0, "cluster.device": "cpu", "optim.warmup": 1, "optim.lr": 1e-3}
SPLIT = {"cluster.workers": 2, "parallel.expert": 2}


@pytest.fixture
def keyed(text, tmp_path):
    def config(source, *changes, name="run"):
        keys = BRIEF | {"model.init_from": str(source), "data.path": str(text), "run.dir": str(tmp_path / name)}
        return Config.from_flat(derive_keys(keys | dict(pair for each in changes for pair in each.items())))

    return config


def run(config):
    events = []
    train(config, events.append)
    return events


def trainer_of(config, tmp_path):
    config = resolve_auto(config, None)
    return Trainer(config, prepare_corpus(config.data, tmp_path / "tokens"), CPU)


def exported(capsys, config, *arguments, to="out"):
    folder = read_run(config.run.dir).dir.parent / to
    code, _, told = launch(capsys, "export", f"run.dir={config.run.dir}", f"to={folder}", *arguments)
    assert code == 0, told


def train_until(opened, last):
    steps = itertools.count(1)
    return run_worker(opened, CPU, lambda event: None, lambda: next(steps) >= last)["step"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "keys", "layout"),
    [
        ("deepseek_v3", {"model.moe.bias_rate": 0.01, "model.moe.capacity_factor": 1.0, "data.packing": False}, SPLIT),
        ("ernie4_5_moe", {"model.moe.bias_rate": 0.01}, {"cluster.workers": 2, "parallel.shard": True}),
        ("gpt_oss", {"model.pretrained": False, "model.moe.balance_over": "batch"}, SPLIT | {"parallel.shard": True}),
        ("dbrx", {"model.pretrained": False, "optim.custom": {"_target_": "torch.optim.Adafactor"}}, SPLIT),
        (
            "granitemoe",
            {"train.freeze": ["model.layers.*"]},
            SPLIT | {"parallel.shard": True, "model.memory": "recompute"},
        ),
    ],
)
def test_a_run_changes_its_layout_and_loses_its_source_and_goes_on_along_one_curve(
    family, keys, layout, tiny, keyed, workers, tmp_path
):
    source, keys = shutil.copytree(tiny(family), tmp_path / "source"), keys | {"train.precision": "fp64"}
    run(unbroken := keyed(source, keys, name="unbroken"))
    with open_run(keyed(source, keys, layout, {"train.micro_batch": 1})) as opened:
        assert workers(2).run(train_until, opened, 3) == [3, 3]
    shutil.rmtree(source)
    run(config := keyed(source, keys))
    for got, wanted in zip(curve(config.run.dir), curve(unbroken.run.dir), strict=True):
        assert got == pytest.approx(wanted, rel=1e-8)
    assert_close(saved_tensors(config.run.dir, 6), saved_tensors(unbroken.run.dir, 6), rtol=1e-6, atol=1e-9)


def test_the_first_loss_is_that_of_transformers_and_a_bias_moves_as_its_rate_says(tiny, keyed, tmp_path):
    trainer = trainer_of(keyed(tiny("deepseek_v3"), {"model.moe.bias_rate": 1e-4, "train.precision": "bf16"}), tmp_path)
    theirs, (batch,) = unmodified(tiny("deepseek_v3")), trainer.micro_batches(1)
    logits = theirs(input_ids=torch.from_numpy(batch.inputs)).logits
    result, name = trainer.step(), next(name for name in theirs.state_dict() if name.endswith("correction_bias"))
    expected = F.cross_entropy(logits.flatten(0, 1), torch.from_numpy(batch.targets).flatten(), reduction="sum")
    assert float(result.losses[0][0]) == pytest.approx(expected.item(), rel=0.01)
    load, bias = result.stats[0][1].load, trainer.model.get_buffer(name)
    assert bias.dtype == torch.float32 and int(load.sum()) == 2 * batch.inputs.size
    assert_close(bias - theirs.get_buffer(name), 1e-4 * (load.float().mean() - load).sign(), rtol=0, atol=1e-7)


@pytest.mark.parametrize("implementation", ["auto", "transformers"])
def test_both_implementations_balance_alike_and_as_the_source_says(implementation, tiny, keyed):
    source = tiny("qwen3_moe", router_aux_loss_coef=0.02)
    config = keyed(source, {"model.implementation": implementation, "train.precision": "fp64", "data.packing": False})
    run(config)
    run(
        ours := keyed(
            source, {"model.implementation": "raymoe", "train.precision": "fp64", "data.packing": False}, name="ours"
        )
    )
    model = read_run(config.run.dir).config.model
    assert (model.implementation, model.moe.z_weight) == (implementation.replace("auto", "raymoe"), 0)
    assert model.moe.balance_weight == pytest.approx(0.02 * 2 / 2)
    for got, wanted in zip(curve(config.run.dir), curve(ours.run.dir), strict=True):
        assert got == pytest.approx(wanted, rel=1e-5) and got["aux_loss"] > 0.039


@pytest.mark.parametrize(
    ("settings", "keys", "weights"),
    [
        ({}, {}, (0, 0, 5e-5)),
        ({"aux_loss_alpha": 1e-4}, {}, (1e-4, 0, 5e-5)),
        ({}, {"model.pretrained": False}, (0.01, 0.001, 3e-3)),
    ],
)
def test_a_family_with_no_balancing_loss_gets_one_only_from_scratch(settings, keys, weights, tiny):
    config = Config.from_flat(derive_keys({"model.init_from": str(tiny("deepseek_v3", **settings))} | keys))
    config = resolve_auto(config, None)
    assert (config.model.moe.balance_weight, config.model.moe.z_weight, config.optim.lr) == weights


@pytest.mark.parametrize(("family", "packs"), [("gpt_oss", True), ("qwen3_5_moe", False), ("deepseek_v4", False)])
def test_no_isolated_document_sees_another(family, packs, tiny, keyed, tmp_path):
    trainer = trainer_of(config := keyed(tiny(family), {"data.isolate_documents": True, "train.steps": 1}), tmp_path)
    batch, theirs = MicroBatch.of(trainer.micro_batches(1)[0], CPU), unmodified(tiny(family))
    assert config.data.packing == packs
    logits = predict(trainer.model.eval(), batch).logits
    real = torch.ones_like(batch.scored) if batch.padding is None else ~batch.padding
    documents = batch.documents if packs else torch.zeros_like(batch.inputs)
    pieces = [(row, real[row] & (documents[row] == each)) for row in range(4) for each in documents[row].unique()]
    assert (len(pieces) > 4) == packs
    for row, places in pieces:
        assert_close(
            logits[row, places], theirs(input_ids=batch.inputs[row, places][None]).logits[0], rtol=0, atol=1e-4
        )
    assert ("its own row" in notices(run(Config.from_flat(config.flat() | {"data.packing": True})))) != packs


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.shape[-1:] == (256,):
            self.size = max(self.size, result.numel() // 256)
        return result


@pytest.mark.parametrize("family", ["granitemoe", "gemma4_text"])
def test_the_loss_never_holds_all_logits_whatever_follows_the_head(family, tiny, keyed, tmp_path, monkeypatch):
    trainers = [trainer_of(keyed(tiny(family), {"train.global_batch": 8}), tmp_path) for _ in range(2)]
    trainers[0].gradients(trainers[0].micro_batches(1), 1)
    monkeypatch.setitem(LOGITS_PER_CHUNK, "cpu", 40 * 256)
    with Largest() as largest:
        trainers[1].gradients(trainers[1].micro_batches(1), 1)
    assert largest.size == 40
    assert_close(*([each.grad for each in trainer.model.parameters()] for trainer in trainers))


@pytest.mark.usefixtures("compiler")
def test_gpt_oss_runs_on_the_c_kernel(tiny, keyed, tmp_path, monkeypatch):
    called, call = set(), library.call
    monkeypatch.setattr(library, "call", lambda name, *more: called.add(name) or call(name, *more))
    trainer_of(keyed(tiny("gpt_oss")), tmp_path).step()
    assert {"expert_forward", "expert_backward"} <= called


def test_frozen_weights_stay_have_no_moments_and_can_thaw_in_a_fork(tiny, keyed):
    source = tiny("granitemoe")
    run(config := keyed(source, {"train.freeze": ["*.experts.*", "*embed*"], "train.steps": 2, "checkpoint.every": 1}))
    saved, before = saved_tensors(config.run.dir, 1), dict(unmodified(source).named_parameters())
    model = load_model(config.run.dir, 1).model
    for name, weight in before.items():
        frozen = ".experts." in name or "embed" in name
        assert (torch.equal(model.get_parameter(name), weight), f"adam1.{name}" not in saved) == (frozen, frozen)
    run(fork := keyed(source, {"run.fork_from": config.run.dir, "train.steps": 3}, name="fork"))
    assert not any(torch.equal(saved_tensors(fork.run.dir, 3)[f"model.{name}"], each) for name, each in before.items())


def test_expert_biases_do_not_decay(tiny, keyed, tmp_path):
    trainer = trainer_of(keyed(tiny("gpt_oss"), {"optim.weight_decay": 0.1}), tmp_path)
    decayed = trainer.optimizer.inner.param_groups[0]["param_names"]
    assert any(name.endswith("down_proj") for name in decayed) and not any(name.endswith("bias") for name in decayed)


@pytest.mark.parametrize(
    ("family", "keys", "cause"),
    [
        ("gpt_oss", {"model.implementation": "raymoe"}, "cannot be run with model.implementation=raymoe"),
        ("gpt_oss", {"model.moe.bias_rate": 0.01}, "bias_rate=0.01 cannot take effect.* no routing bias"),
        ("gpt_oss", {"model.stream": "coupled", "model.memory": "reversible"}, "model.stream=coupled cannot take"),
        ("gpt_oss", {"model.memory": "recompute", "model.recompute": "experts"}, "model.recompute=experts cannot take"),
        ("gpt_oss", {"model.memory": "recompute", "train.compile": True}, "train.compile=true cannot take"),
        ("gpt_oss", {"model.dropout": 0.1}, "model.dropout=0.1 cannot take"),
        ("gpt_oss", {"model.moe.shared": 1}, "model.moe.shared=1 cannot take"),
        ("gpt_oss", {"model.moe.top_k": 1}, "needs model.moe.top_k=2, not 1"),
        ("gpt_oss", {"cluster.workers": 3, "parallel.expert": 3, "train.global_batch": 3}, "does not divide"),
        ("gpt_oss", {"train.freeze": ["*.expert.*"]}, r"\*.expert.\*, which matches no parameter"),
        ("gpt_oss", {"train.freeze": ["*"]}, "nothing to train"),
        ("nemotron_h", {"model.moe.kernel": "native"}, "kernel=native cannot take effect"),
    ],
)
def test_what_a_family_cannot_do_is_refused_before_the_folder_is_made(family, keys, cause, tiny, keyed, tmp_path):
    with pytest.raises(ConfigError, match=cause), open_run(keyed(tiny(family), keys)):
        pass
    assert not (tmp_path / "run").exists()


def test_packing_that_is_asked_for_is_not_dropped_in_silence(tiny):
    keys = {"model.init_from": str(tiny("nemotron_h")), "data.isolate_documents": True, "data.packing": True}
    with pytest.raises(ConfigError, match=r"data.packing=true cannot take effect"):
        derive_keys(keys, chosen=keys)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        (
            "gpt_oss",
            {"model_type": "unheard_of", "architectures": ["Own"], "auto_map": {"AutoConfig": "evil.Config"}},
            "is never run",
        ),
        ("gpt_oss", {"quantization_config": {"quant_method": "gptq"}}, "only fp8 and mxfp4"),
        ("gpt_oss", {"is_causal": False}, "sees later tokens"),
        ("gpt_oss", {"num_local_experts": 10**9}, "at most 65,536"),
        ("llama4_text", {"num_experts_per_tok": 2}, "one expert for each token"),
    ],
)
def test_a_source_that_cannot_train_is_refused(family, changes, cause, tiny, keyed, tmp_path):
    edit(shutil.copytree(tiny(family), tmp_path / "source") / "config.json", **changes)
    with pytest.raises(ConfigError, match=cause):
        keyed(tmp_path / "source")


def test_code_that_comes_with_a_model_never_runs_and_is_not_named_by_the_export(tiny, keyed, tmp_path, capsys):
    source = shutil.copytree(tiny("deepseek_v3"), tmp_path / "source")
    (source / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    named = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit(
        source / "config.json", auto_map=named, attn_implementation="someone/kernel", _attn_implementation="some/kernel"
    )
    edit(source / "config.json", model_type="kimi_k2")  # its `architectures` still name a class of transformers
    run(config := keyed(source, {"train.steps": 1}))
    exported(capsys, config)
    assert unmodified(tmp_path / "out").config.model_type == "deepseek_v3"
    assert not (tmp_path / "ran").exists() and "auto_map" not in (tmp_path / "out/config.json").read_text()


def test_an_export_has_the_sources_types_and_all_that_was_not_trained(keyed, tmp_path, capsys):
    source = publish(tmp_path / "source", "qwen3_5_moe", torch.bfloat16)
    stored = {name: each.clone() for name, each in tensors_in(source).items()} | {"mtp.fc.weight": torch.randn(3, 5)}
    odd = next(name for name in stored if name.endswith("A_log"))
    save_file(stored := stored | {odd: stored[odd].float()}, source / "model.safetensors")
    (source / "preprocessor_config.json").write_text('{"patch_size": 7}')
    config = keyed(source, {"train.steps": 1, "optim.lr": 0.1})
    assert "Exports get them unchanged" in notices(run(config))
    run(fork := keyed(source, {"run.fork_from": config.run.dir, "train.steps": 2}, name="fork"))
    for folder in source, config.run.dir:
        shutil.rmtree(folder)
    exported(capsys, fork)
    written = tensors_in(tmp_path / "out")
    assert {name: each.dtype for name, each in written.items()} == {name: each.dtype for name, each in stored.items()}
    for name in stored:
        assert torch.equal(written[name], stored[name]) == ("visual" in name or "mtp" in name) or "experts" in name
    assert json.loads((tmp_path / "out/preprocessor_config.json").read_text()) == {"patch_size": 7}
    exported(capsys, fork, "precision=fp32", to="wide")
    ids = torch.arange(10)[None]
    with torch.no_grad():
        theirs = unmodified(tmp_path / "wide").float()(input_ids=ids).logits
        assert_close(theirs, load_model(fork.run.dir).model(input_ids=ids).logits, rtol=0, atol=1e-4)


def test_a_model_from_scratch_exports_under_its_familys_names(tiny, keyed, tmp_path, capsys):
    (tmp_path / "source").mkdir()
    shutil.copy(tiny("deepseek_v4") / "config.json", tmp_path / "source")
    events = run(config := keyed(tmp_path / "source", {"model.pretrained": False, "train.steps": 1}))
    exported(capsys, config)
    assert tensors_in(tmp_path / "out").keys() == tensors_in(tiny("deepseek_v4")).keys()
    assert events[-1].record["layer0/dead_experts"] < 4  # its table of routes is drawn too
    ids = torch.arange(10)[None]
    assert_close(
        unmodified(tmp_path / "out")(ids).logits, load_model(config.run.dir).model(ids).logits, rtol=0, atol=1e-4
    )


def test_eval_generate_and_report_read_the_run_and_capacity_is_compared_at_export(tiny, keyed, tmp_path, capsys):
    record = run(config := keyed(tiny("longcat_flash"), {"model.moe.capacity_factor": 0.5, "train.steps": 2}))[
        -1
    ].record
    folder, loss = f"run.dir={config.run.dir}", record["val_loss"]
    assert record["layer0/drop_rate"] > 0 and sum(
        record[f"layer0/load/expert{at}"] for at in range(8)
    ) == pytest.approx(1)
    assert f"{loss:.6f}" in launch(capsys, "eval", folder)[1]
    assert launch(capsys, "generate", folder, "prompt=the", "tokens=3")[0] == 0
    assert launch(capsys, "report", folder, "tokens=64")[0] == 0
    assert "top 2 of 8 experts" in (tmp_path / "run/report.html").read_text()
    told = launch(capsys, "export", folder, f"to={tmp_path / 'out'}", "model.moe.capacity_factor=null")[1]
    assert f"as trained: {loss:.4f}" in told


@pytest.mark.slow
def test_the_plan_has_the_models_shapes_and_loads_no_torch(tiny):
    source = tiny("qwen3_5_moe_text")
    shapes = architecture_of(Config.from_flat(derive_keys({"model.init_from": str(source)})).model).shapes()
    assert shapes == {name: each.shape for name, each in unmodified(source).named_parameters()}
    code = (
        "import sys; from raymoe_launch.cli import main\n"
        f"assert main(['plan', 'model.init_from={source}', 'cluster.workers=2', 'train.freeze=*.experts.*']) == 0\n"
        "print({'torch', 'transformers'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.endswith("set()\n") and "as given" in done.stdout, done.stderr


def quantised_copy(source, folder, quantise, settings):
    """Also gives the tensors that it stands for."""
    stored, meant = {}, {}
    for name, tensor in load_file(source / "model.safetensors").items():
        written, meant[name] = quantise(name, tensor) or ({name: tensor}, tensor)
        stored |= written
    shutil.copytree(source, folder)
    save_file({name: each.contiguous() for name, each in stored.items()}, folder / "model.safetensors")
    edit(folder / "config.json", quantization_config=settings)
    return meant


def in_fp8_blocks(name, tensor):
    """Of 8 by 16, so that the last of the 12 or 20 rows and columns is partial."""
    if tensor.dim() != 2 or "proj" not in name:
        return None
    values, scales = (
        (4 * tensor).to(torch.float8_e4m3fn),
        2.0 ** -torch.randint(4, (-(-len(tensor) // 8), -(-tensor.shape[1] // 16))),
    )
    meant = [
        [value * scales[row // 8, column // 16] for column, value in enumerate(each)]
        for row, each in enumerate(values.tolist())
    ]
    return {name: values, f"{name}_scale_inv": scales}, torch.tensor(meant)


def in_mxfp4(name, tensor):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    if tensor.dim() != 3:
        return None
    shape = len(tensor), tensor.shape[2], tensor.shape[1] // 32
    blocks, scales = (
        torch.randint(256, (*shape, 16), dtype=torch.uint8),
        torch.randint(120, 124, shape, dtype=torch.uint8),
    )
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, convert_moe_packed_tensors(blocks, scales).float()


def weights_at_the_start(opened):
    return run_worker(opened, CPU, lambda event: None)["step"]


@pytest.mark.parametrize(
    ("family", "quantise", "settings"),
    [
        ("deepseek_v3", in_fp8_blocks, {"quant_method": "fp8", "weight_block_size": [8, 16]}),
        ("qwen3_moe", in_fp8_blocks, {"quant_method": "fp8", "weight_block_size": [8, 16]}),
        ("gpt_oss", in_mxfp4, {"quant_method": "mxfp4"}),
    ],
)
def test_quantised_weights_load_exactly_and_export_in_bf16(
    family, quantise, settings, tiny, keyed, workers, tmp_path, capsys
):
    source = tiny(family)
    if family == "gpt_oss":  # whose blocks are 32 wide
        config = transformers.AutoConfig.from_pretrained(source, intermediate_size=64)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(source := tmp_path / "wide")
    meant = quantised_copy(source, tmp_path / "source", quantise, settings)
    with open_run(config := keyed(tmp_path / "source", SPLIT, {"optim.lr": 0, "train.steps": 1})) as opened:
        assert workers(2).run(weights_at_the_start, opened) == [1, 1]
    exported(capsys, config)
    written = tensors_in(tmp_path / "out")
    assert_close({name: each.float() for name, each in written.items()}, meant, rtol=0, atol=0)
    assert all(
        each.dtype == torch.bfloat16 for name, each in written.items() if ".experts." in name and "bias" not in name
    )
    assert "quantization_config" not in (tmp_path / "out/config.json").read_text()


@pytest.mark.parametrize(
    ("scale", "declared", "loads"), [("_scale", True, True), ("_scale", False, False), (None, True, False)]
)
def test_fp8_experts_load_with_their_scales_or_not_at_all(scale, declared, loads, tiny, keyed, tmp_path):
    source = shutil.copytree(tiny("qwen2_moe"), tmp_path / "source")
    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        tensors |= {name: (64 * tensors[name]).to(torch.float8_e4m3fn)}
        tensors |= {name + scale: torch.tensor(1 / 64)} if scale else {}
    save_file(tensors, source / "model.safetensors")
    edit(source / "config.json", quantization_config={"quant_method": "fp8"} if declared else ...)
    if loads:
        name, model = "model.layers.0.mlp.experts.down_proj", trainer_of(keyed(source), tmp_path).model
        assert_close(model.get_parameter(name), unmodified(tiny("qwen2_moe")).get_parameter(name), rtol=0.07, atol=1e-3)
    else:
        with pytest.raises(ConfigError, match="scale"), open_run(keyed(source)):
            pass


def test_layers_beyond_the_last_are_carried_only_if_they_predict_further_tokens(tiny, keyed, tmp_path):
    source = shutil.copytree(tiny("granitemoe"), tmp_path / "source")
    edit(source / "config.json", num_hidden_layers=1)
    with pytest.raises(ConfigError, match=r"layers\.1\..*has no place"), open_run(keyed(source)):
        pass
    edit(source / "config.json", num_nextn_predict_layers=1)
    with open_run(keyed(source)) as opened:
        assert "Exports get them unchanged" in " ".join(opened.notices)


@pytest.mark.slow
def test_the_gradient_check_passes_a_recurrence_and_long_rope(tiny, keyed, tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 64}
    rope |= {"short_factor": [1.0] * 64, "long_factor": [2.0] * 64, "short_mscale": 1.2, "long_mscale": 1.2}
    (tmp_path / "config.json").write_text(json.dumps(default_config("phimoe", rope_parameters=rope)))
    for source in tiny("qwen3_next"), tmp_path:
        assert not check_gradients(keyed(source, {"data.tokenizer": "bytes"})).failed


def test_an_export_pads_as_its_sources_class_of_tokenizer_did(tiny, keyed, tmp_path, capsys):
    source = word_tokenizer(shutil.copytree(tiny("afmoe"), tmp_path / "source"), 256)
    edit(source / "tokenizer_config.json", tokenizer_class="LlamaTokenizer")
    run(config := keyed(source, {"train.steps": 1}))
    exported(capsys, config)
    before, after = (transformers.AutoTokenizer.from_pretrained(each) for each in (source, tmp_path / "out"))
    assert (after.padding_side, after.unk_token) == (before.padding_side, before.unk_token) == ("left", "<unk>")
