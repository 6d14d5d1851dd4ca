import json
import re
import shutil

import pytest
import torch
import transformers

from raymoe.config import Config, ConfigError
from raymoe.data.tokenizer import load_tokenizer
from raymoe.inference import load_model
from raymoe.train import train
from raymoe_launch import export
from raymoe_launch.compose import compose
from tests.hf.published import edit, publish, sample, theirs, word_tokenizer
from tests.runs import small

BRIEF = {"train.steps": 2, "train.precision": "fp32", "checkpoint.every": 1}


def quietly(config):
    return train(config, lambda event: None)


def trained(folder, text, keys=()):
    return quietly(small(BRIEF, {"run.dir": str(folder / "run"), "data.path": str(text)}, dict(keys)))


def run_export(folder, *arguments, to="out"):
    export.main([f"run.dir={folder / 'run'}", f"to={folder / to}", *arguments])
    return folder / to


@torch.no_grad()
def assert_same_logits(exported, run, **options):
    model = load_model(str(run), **options).model
    inputs, _ = sample(model.config.vocab)
    torch.testing.assert_close(theirs(exported)(inputs).logits, model(inputs).logits, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("preset", "family"), [("tiny", "qwen3_moe"), ("dense", "qwen3")])
def test_the_presets_export_with_a_tokenizer_of_bytes(preset, family, text, tmp_path):
    keys = ["train.steps=1", "train.global_batch=1", "eval.sequences=1", "train.peak_tflops=1", "cluster.device=cpu"]
    quietly(compose([f"model={preset}", f"run.dir={tmp_path / 'run'}", f"data.path={text}", *keys]))
    out = run_export(tmp_path)
    assert_same_logits(out, tmp_path / "run")
    config = transformers.AutoConfig.from_pretrained(out)
    assert (config.model_type, config.eos_token_id, config.pad_token_id) == (family, None, None)
    tokenizer, ids = transformers.AutoTokenizer.from_pretrained(out), list((words := "Né\n à ÿĊ").encode())
    assert tokenizer(words)["input_ids"] == ids and tokenizer.decode(ids, skip_special_tokens=True) == words
    assert (tokenizer.eos_token_id, tokenizer.pad_token_id, len(tokenizer)) == (255, 255, 256)  # for lm-eval
    assert load_tokenizer(str(out)).digest == "bytes"
    # Without the first, version 4 gives `token_type_ids`. Without the second, it warns of a fault in the tokenizer.
    settings, written = (json.loads((out / name).read_text()) for name in ("tokenizer_config.json", "config.json"))
    assert settings["model_input_names"] == ["input_ids", "attention_mask"]
    assert written["transformers_version"] == transformers.__version__


@pytest.mark.slow
def test_a_dense_model_is_upcycled_trained_on_two_workers_and_generates_in_transformers(workers, text, tmp_path):
    source = word_tokenizer(publish(tmp_path / "dense", "llama", vocab_size=40, tie_word_embeddings=True), 37)
    edit(source / "generation_config.json", eos_token_id=[5, 2])
    keys = {"model.init_from": source, "run.dir": tmp_path / "run", "data.path": text, "model.seq_len": 16}
    keys |= BRIEF | {"cluster.workers": 2, "parallel.expert": 2, "cluster.device": "cpu", "train.peak_tflops": 1}
    config = compose(["optim=finetune", *(f"{name}={value}" for name, value in keys.items())])
    workers(2).run(quietly, config)

    out = run_export(tmp_path)
    assert_same_logits(out, tmp_path / "run")
    model, tokenizer = theirs(out), transformers.AutoTokenizer.from_pretrained(out)
    inputs, _ = sample(40)
    moved = (model(inputs).logits - theirs(source)(inputs).logits).abs().max()
    assert 1e-5 < moved < 0.05  # trained a little, from the source's weights
    assert (model.config.model_type, model.config.num_local_experts, model.config.eos_token_id) == ("mixtral", 8, 2)
    assert (tokenizer.eos_token_id, model.generation_config.eos_token_id) == (2, [5, 2])
    prompt = tokenizer("the king", return_tensors="pt")
    assert prompt["input_ids"].tolist() == [[1, 3, 4]]
    ours = load_model(str(tmp_path / "run")).model(prompt["input_ids"]).logits[0, -1].argmax()
    assert model.generate(**prompt, max_new_tokens=3)[0, 3] == ours

    shutil.rmtree(source)
    assert_same_logits(run_export(tmp_path, to="again"), tmp_path / "run")
    assert theirs(tmp_path / "again").generation_config == model.generation_config


def test_faulty_weights_are_refused_before_the_run_begins(text, tmp_path):
    source = publish(tmp_path / "source", "olmoe")
    edit(source / "config.json", intermediate_size=21)
    keys = {"model.init_from": str(source), "run.dir": str(tmp_path / "run"), "data.path": str(text)}
    with pytest.raises(ConfigError, match=r"of shape \[6, 32, 20\]"):
        quietly(Config.from_flat(keys))
    assert not (tmp_path / "run").exists()


def test_any_kept_step_exports_and_in_bf16_too(text, tmp_path):
    trained(tmp_path, text, {"eval.every": 1, "train.precision": "fp64"})
    first, best = (
        theirs(run_export(tmp_path, "step=1", to="first")),
        theirs(run_export(tmp_path, "step=best", to="best")),
    )
    for model, step in (first, 1), (best, "best"):
        assert torch.equal(model.lm_head.weight, load_model(str(tmp_path / "run"), step).model.head.weight.float())
    assert not torch.equal(first.lm_head.weight, best.lm_head.weight)
    half = transformers.AutoModelForCausalLM.from_pretrained(run_export(tmp_path, "step=1", "precision=bf16"))
    assert half.dtype == torch.bfloat16 and torch.equal(half.lm_head.weight, first.lm_head.weight.bfloat16())
    for arguments, to, message in (["step=7"], "new", "7"), ([], "out", "already holds"), ([], "run", "already holds"):
        with pytest.raises(ConfigError, match=message):
            run_export(tmp_path, *arguments, to=to)
    assert not (tmp_path / "new").exists()


def test_a_run_with_capacity_exports_only_when_asked_and_shows_both_losses(text, tmp_path, capsys):
    record = trained(tmp_path, text, {"model.moe.capacity_factor": 0.25, "eval.sequences": None})
    with pytest.raises(ConfigError, match=r"Add model.moe.capacity_factor=null"):
        run_export(tmp_path)
    assert not (tmp_path / "out").exists()
    out = run_export(tmp_path, "model.moe.capacity_factor=null")
    as_trained, dropless = map(float, re.findall(r"Validation loss .*: (\S+)", capsys.readouterr().out))
    assert as_trained == pytest.approx(record["val_loss"], abs=1e-4)

    run = load_model(str(tmp_path / "run"))
    rows = run.held_out(run.saved.corpus())
    batch = rows.take(torch.arange(len(rows)).numpy())
    inputs, targets, real = (torch.from_numpy(array) for array in (batch.inputs, batch.targets, ~batch.padding))
    expected = torch.nn.functional.cross_entropy(theirs(out)(inputs).logits[real], targets[real]).item()
    assert dropless == pytest.approx(expected, abs=1e-4) and abs(dropless - as_trained) > 1e-3


def test_a_run_with_no_equivalent_writes_nothing(text, tmp_path):
    trained(tmp_path, text, {"model.stream": "coupled"})
    with pytest.raises(ConfigError, match=r"model.stream=coupled"):
        run_export(tmp_path)
    assert not (tmp_path / "out").exists()


def test_ids_of_an_unnamed_tokenizer_are_not_exported_as_bytes(tmp_path, capsys):
    (tmp_path / "ids.bin").write_bytes(bytes(range(50)) * 20)
    trained(tmp_path, tmp_path / "ids.bin", {"data.bin_dtype": "uint8", "model.vocab": 50})
    out = run_export(tmp_path)
    assert json.loads((out / "config.json").read_text())["vocab_size"] == 50
    assert not (out / "tokenizer.json").exists() and "has no tokenizer" in capsys.readouterr().err
    named = run_export(tmp_path, f"data.tokenizer={word_tokenizer(tmp_path / 'words', 50)}", to="named")
    assert transformers.AutoTokenizer.from_pretrained(named)("the king")["input_ids"] == [1, 3, 4]
