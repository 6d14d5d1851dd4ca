"""A published model is tuned with its own settings, and the run keeps them for its export."""

import json
import shutil

import pytest
import torch
import transformers
import yaml
from transformers.models.olmoe.modeling_olmoe import load_balancing_loss_func

from raymoe.run.saved import read_run
from raymoe.train import train
from raymoe_launch import cli, export
from raymoe_launch.compose import compose
from tests.hf.published import edit, publish, word_tokenizer
from tests.whole_runs import curve, started_at

BRIEF = "model.seq_len=8 train.global_batch=2 train.peak_tflops=1 eval.sequences=2 cluster.device=cpu train.log_every=1"
TEMPLATES = {"default": "{{ messages[0].content }}", "tool_use": "tools: {{ messages[0].content }}"}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    word_tokenizer(publish(folder, "olmoe", vocab_size=40, router_aux_loss_coef=0.004, eos_token_id=[2, 0]), 37)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(
        folder, pad_token="<unk>", model_max_length=77, padding_side="left", chat_template=TEMPLATES
    )
    tokenizer.save_pretrained(folder)
    edit(folder / "generation_config.json", do_sample=True, temperature=0.6, top_p=0.9, pad_token_id=2)
    return folder


@pytest.fixture
def source(published, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(published, tmp_path / "source")


def tune(text, *more):
    events = []
    train(
        compose([*BRIEF.split(), "model.init_from=source", f"data.path={text}", "train.steps=1", *more]), events.append
    )
    return events


def printed(capsys, *arguments):
    assert cli.main(["train", "--cfg", *arguments]) == 0
    return yaml.safe_load(capsys.readouterr().out)


def test_the_rate_is_that_of_finetune_unless_one_is_chosen(source, text, capsys):
    assert printed(capsys, "model.init_from=source")["optim"] == printed(capsys, "optim=finetune")["optim"]
    assert [printed(capsys)["optim"][name] for name in ("lr", "weight_decay")] == [3e-3, 0.1]
    for more, rate in ([], 5e-5), (["optim.lr=3e-3"], 3e-3):  # and so they get two folders
        assert tune(text, "optim.warmup=1", *more)[-1].record["lr"] == rate


def test_balancing_is_as_strong_as_in_transformers(source, text):
    """With one sequence and routers of zeros, both losses are at their floor, and only their scales differ."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    for layer in model.model.layers:
        torch.nn.init.zeros_(layer.mlp.gate.weight)
    model.save_pretrained(source)
    theirs = 0.004 * load_balancing_loss_func((torch.zeros(8, 6),) * 2, 6, 3).item()
    assert tune(text, "model.moe.z_weight=0")[-1].record["aux_loss"] == pytest.approx(theirs, rel=1e-6)


@pytest.mark.parametrize("named", [[], ["run.dir=run"]])
def test_a_run_resumes_forks_and_exports_with_its_sources_settings_after_that_is_gone(source, text, tmp_path, named):
    tune(text, "train.steps=2", "checkpoint.every=1", *named)
    (folder,) = [*tmp_path.glob("run"), *tmp_path.glob("runs/*")]
    expected, generation = curve(folder), transformers.GenerationConfig.from_pretrained(source)
    shutil.rmtree(source)
    shutil.rmtree(folder / "checkpoints/step-00000002")
    assert started_at(tune(text, "train.steps=2", *named)) == 1 and curve(folder) == expected
    assert started_at(tune(text, "train.steps=3", "run.dir=fork", f"run.fork_from={folder}")) == 2
    assert "model.layers.1.mlp.gate.weight" in read_run(folder).source().record["tensors"]
    shutil.rmtree(folder)

    export.main(["run.dir=fork", "to=out"])
    config, tokenizer = (
        transformers.AutoConfig.from_pretrained("out"),
        transformers.AutoTokenizer.from_pretrained("out"),
    )
    assert (
        transformers.GenerationConfig.from_pretrained("out").to_diff_dict().items() >= generation.to_diff_dict().items()
    )
    assert (generation.temperature, generation.top_p, generation.pad_token_id) == (0.6, 0.9, 2)
    assert (config.eos_token_id, config.router_aux_loss_coef, config.max_position_embeddings) == ([2, 0], 0.004, 4096)
    assert (tokenizer.model_max_length, tokenizer.padding_side, tokenizer.pad_token_id) == (77, "left", 0)
    assert (tokenizer.chat_template, len(tokenizer), tokenizer("the king")["input_ids"]) == (TEMPLATES, 37, [1, 3, 4])


def test_ends_that_only_the_config_names_stop_the_exports_generation(source, text):
    (source / "generation_config.json").unlink()
    tune(text, "run.dir=run")
    export.main(["run.dir=run", "to=out"])
    assert transformers.AutoModelForCausalLM.from_pretrained("out").generation_config.eos_token_id == [2, 0]


def test_the_sources_ids_are_not_passed_on_for_another_tokenizer(source, text, tmp_path):
    tune(text, "run.dir=run", f"data.tokenizer={word_tokenizer(tmp_path / 'other', 20)}")
    export.main(["run.dir=run", "to=out"])
    generation = json.loads((tmp_path / "out/generation_config.json").read_text())
    assert (generation["temperature"], generation["eos_token_id"], "pad_token_id" in generation) == (0.6, 2, False)


def test_nor_for_bytes_where_the_source_has_no_tokenizer(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    publish(tmp_path / "source", "llama", vocab_size=300, eos_token_id=32)
    tune(text, "run.dir=run", "data.tokenizer=bytes", "model=dense")
    export.main(["run.dir=run", "to=out"])
    assert transformers.GenerationConfig.from_pretrained("out").eos_token_id is None

    shutil.rmtree("source")
    (tmp_path / "run/source.json").unlink()  # as in a run that has not kept it
    assert started_at(tune(text, "run.dir=run", "data.tokenizer=bytes", "model=dense", "train.steps=2")) == 1
