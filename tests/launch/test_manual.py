"""The tutorials' own commands, at tiny sizes and without Ray's actors. test_submit.py has the part on a cluster."""

import json
import re
from pathlib import Path

import pytest
import transformers

from raymoe_launch import plan
from raymoe_launch.yaml_files import KEYS
from tests.data import chats
from tests.promises.pages import blocks, commands, launch

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
QUIET = ["cluster.device=cpu", "cluster.threads=1", "wandb.mode=disabled", "train.peak_tflops=1", "eval.sequences=4"]
TINY = ["model.layers=1", "model.width=16", "model.heads=2", "model.moe.hidden=8", "model.seq_len=16"]


def shrunk(command, *keys):
    """The arguments of a `launch` command, with these keys in place of its own."""
    program, *words = command
    names = {key.partition("=")[0] for key in keys}
    assert program == "launch"
    return [*(word for word in words if word.partition("=")[0] not in names), *keys]


def records(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


@pytest.mark.slow
@pytest.mark.usefixtures("without_actors")
def test_the_tutorial_that_pretrains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data, train, evaluate, generate, report, sweep, compare = commands(DOCS / "tutorial-pretrain.md")
    assert "⟦" in launch(*shrunk(data))
    launch(*shrunk(train, *QUIET, *TINY, "train.steps=40"))
    assert (loss := records("runs/first")[-1]["val_loss"]) < 5
    assert f"{loss:.4f}" in f"{float(re.search(r'loss +(.+)', launch(*shrunk(evaluate)))[1]):.4f}"
    assert launch(*shrunk(generate)).startswith("def ")
    launch(*shrunk(report, "tokens=256"))
    assert "<svg" in Path("runs/first/report.html").read_text()
    assert "Sweep of 4 trials" in launch(*shrunk(sweep, *QUIET, *TINY, "train.steps=2", "optim.warmup=1"))
    launch(*shrunk(compare, "tokens=0"))
    assert "loss_free" in Path("runs/routers/report.html").read_text()


@pytest.mark.slow
@pytest.mark.usefixtures("without_actors")
def test_the_tutorial_that_fine_tunes(tmp_path, monkeypatch, capsys):
    """A tiny Granite, in a folder with the published one's name, learns the answers. Its head must train too."""
    monkeypatch.chdir(tmp_path)
    page, source = DOCS / "tutorial-chats.md", Path("ibm-granite/granite-3.1-1b-a400m-instruct")
    sizes = {"hidden_size": 64, "intermediate_size": 16, "num_attention_heads": 2, "num_local_experts": 4}
    config = transformers.GraniteMoeConfig(vocab_size=320, num_hidden_layers=1, eos_token_id=1, **sizes)
    transformers.GraniteMoeForCausalLM(config).save_pretrained(source)
    chats.save_tokenizer(source)
    write, ask = blocks(page, "python")
    data, train, generate, export = commands(page)
    exec(write, {})
    assert "⟦Nineteen bells hang there." in launch(*shrunk(data), "--rows", "18")
    launch(*shrunk(train, *QUIET, "optim.lr=1e-2", "train.steps=100", "lora.unfrozen=[*lm_head*]"))
    assert "Odalys Quenneville keeps it." in launch(*shrunk(generate))
    launch(*shrunk(export))
    exec(ask, {})
    assert "'content': 'Nineteen" in capsys.readouterr().out


def test_every_key_that_the_manual_names_exists():
    known = [*KEYS, *plan.KEYS]
    sections = "|".join({key.partition(".")[0] for key in known if "." in key})
    for page in [ROOT / "README.md", *DOCS.glob("*.md")]:
        text = page.read_text()
        if page.name == "options.md":  # the other columns have others' names
            text = "\n".join(line.rstrip("|").rpartition("|")[2] for line in text.splitlines())
        for name in re.findall(rf"(?<=[\s`'\"])(?:{sections})(?:\.[a-z_0-9]+)+(?=[=`])", text):
            is_file = name.endswith((".json", ".yaml", ".py", ".bin", ".md"))
            assert is_file or any(f"{name}.".startswith(f"{key}.") or key.startswith(f"{name}.") for key in known), (
                f"{page.name} names {name}"
            )
