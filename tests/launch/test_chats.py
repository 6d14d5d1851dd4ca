"""Conversations, and the length of a run, through the commands."""

import datetime
import json
import math
import re
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

from raymoe.config import ConfigError
from raymoe.inference import generate, load_model
from raymoe.run.lock import locked
from raymoe.run.saved import read_run
from raymoe.storage import StoragePath
from raymoe.train import train
from raymoe_launch.compose import compose
from raymoe_launch.sweep_folder import SweepFolder
from tests.data import chats, samples
from tests.data.chats import END, talk
from tests.hf.published import publish
from tests.inference.trained import launch
from tests.runs import SMALL

TINY = [
    f"{name}={value}" for name, value in SMALL.items() if name not in ("model.seq_len", "train.steps", "optim.warmup")
]
TAUGHT = {"north": "the king rides", "ship": "sails 1066"}


def run(*words, name=None):
    return train(compose([*TINY, *words], name=name), lambda event: None)


@pytest.fixture
def here(tmp_path, monkeypatch):
    """With a tokenizer, conversations and text."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tok").mkdir()
    chats.save_tokenizer(tmp_path / "tok")
    (tmp_path / "chats.jsonl").write_bytes(chats.jsonl(chats.conversations(40, longest=3)))
    (tmp_path / "a.txt").write_text("x" * 1601)
    (tmp_path / "held.txt").write_text("held out")
    return tmp_path


CHATS = ("data.path=chats.jsonl", "data.tokenizer=tok")
TEXT = ("data.path=a.txt", "data.validation=held.txt", "model.seq_len=16")  # 100 rows


@pytest.mark.slow
def test_a_published_model_learns_answers_and_gives_them_here_and_in_transformers(here, capsys):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(
        vocab_size=320, num_hidden_layers=1, num_local_experts=4, eos_token_id=1, **sizes
    )
    transformers.MixtralForCausalLM(config).save_pretrained("tok")
    template = chats.TOOLS.replace("<|turn|>", "<|call|>")
    (here / "mine.jinja").write_bytes(b"\xef\xbb\xbf" + template.replace("\n", "\r\n").encode())
    (here / "chats.jsonl").write_bytes(chats.jsonl([talk(*pair) for pair in TAUGHT.items()] * 10))
    held = [*(talk(*pair) for pair in TAUGHT.items()), talk("a", "b", "c", "d")]
    (here / "other.jsonl").write_bytes(chats.jsonl(held))
    keys = "model.init_from=tok data.path=chats.jsonl data.chat_template=mine.jinja run.dir=run cluster.device=cpu"
    keys += " train.steps=40 train.global_batch=4 optim.lr=2e-2 optim.warmup_share=0.1 train.peak_tflops=1"
    train(compose(keys.split()), lambda event: None)
    (here / "mine.jinja").unlink()
    shutil.rmtree("tok")

    assert launch(capsys, "export", "run.dir=run", "to=out")[0] == 0
    model, tokenizer = (
        each.from_pretrained("out") for each in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    assert tokenizer.chat_template == template
    for question, answer in TAUGHT.items():
        asked = tokenizer.apply_chat_template(talk(question), add_generation_prompt=True, return_tensors="pt")
        assert (
            tokenizer.decode(model.generate(**asked, max_new_tokens=30)[0, asked["input_ids"].shape[1] :])
            == answer + END
        )
        assert launch(capsys, "generate", "run.dir=run", f"chat={question}", "temperature=0")[1] == f"{answer}\n"

    marked, losses = (
        chats.MARKED.replace("<|turn|>", "<|call|>").replace("{{ bos_token }}", "").replace("{{ '\n' }}", ""),
        [],
    )
    for messages in held:  # each alone, where raymoe packs them
        given = tokenizer.apply_chat_template(messages, chat_template=marked, return_assistant_tokens_mask=True)
        ids, mask = torch.tensor(given["input_ids"]), torch.tensor(given["assistant_masks"]).bool()
        losses += F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")[mask[1:]].tolist()
    printed = launch(capsys, "eval", "run.dir=run", "data.path=other.jsonl", "model.seq_len=200")[1].split()
    assert (int(printed[3]), float(printed[5])) == (len(losses), pytest.approx(np.mean(losses), abs=1e-4))


def test_a_row_fits_99_percent_unless_it_is_set_and_a_resume_keeps_its_length_and_day(here, capsys, monkeypatch):
    given = [*(talk("ship " * (number % 9), "b") for number in range(99)), talk("a", "ship " * 100)]
    (here / "chats.jsonl").write_bytes(chats.jsonl(given))
    (here / "dated.jinja").write_text(chats.DATED)
    theirs = transformers.AutoTokenizer.from_pretrained("tok")
    needed = (
        sorted(len(theirs.apply_chat_template(each, chat_template=chats.DATED)["input_ids"]) for each in given)[98] - 1
    )
    keys = (*CHATS, "data.chat_template=dated.jinja", "train.steps=1")
    run(*keys)
    (folder,) = (here / "runs").iterdir()
    config, today = read_run(folder).config, datetime.date.today().isoformat()
    assert needed <= config.model.seq_len < needed + 8 and config.data.isolate_documents
    assert f"1 of 100 conversations are longer than model.seq_len={config.model.seq_len}" in capsys.readouterr().err
    assert f"model.seq_len={config.model.seq_len} fits" in launch(capsys, "plan", *TINY, *keys)[1]
    wide = "cluster.workers=64", "parallel.context=64", "model.heads=64", "model.head_dim=2", "cluster.device=cpu"
    assert f"model.seq_len={64 * -(-needed // 64)} fits" in launch(capsys, "plan", *TINY, *keys, *wide)[1]

    class Later(datetime.date):
        today = classmethod(lambda cls: cls(2040, 1, 1))

    monkeypatch.setattr(datetime, "date", Later)
    monkeypatch.setattr("raymoe.run.fitting.FITS", 50)
    assert run(*keys)["step"] == 1  # it finds its folder
    shutil.rmtree(folder / "tokens")
    assert run(*keys, f"run.dir={folder}", "train.steps=2")["step"] == 2
    (here / "chats.jsonl").unlink()
    (here / "dated.jinja").unlink()
    assert run(*keys, f"run.dir={folder}", "train.steps=3")["step"] == 3
    again = read_run(folder).config
    assert (again.model.seq_len, again.data.chat_date) == (config.model.seq_len, today)
    assert list((here / "runs").iterdir()) == [folder]


def test_a_family_that_cannot_keep_conversations_apart_gives_each_a_row_also_on_a_resume(here):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12, "num_dense_layers": 0}
    publish(here / "tok", "lfm2_moe", vocab_size=320, layer_types=["conv", "full_attention"], **sizes)
    keys = "model.init_from=tok data.path=chats.jsonl run.dir=run cluster.device=cpu train.peak_tflops=1"
    events = []
    for epochs in (0.1, 0.5):
        train(compose([*keys.split(), f"train.epochs={epochs}"]), events.append)
    assert any("cannot keep packed documents apart" in getattr(event, "text", "") for event in events)
    assert read_run("run").reached == 2 and len(load_model("run").held_out()) == 4


def test_epochs_count_the_rows_of_a_dataset_of_ones_own(here):
    (here / "sixteen.py").write_text("def rows(count):\n    return [[1, 2, row] for row in range(count)]\n")
    keys = "data.dataset={_target_:sixteen.rows,count:20}", "data.holdout=tail", "model.vocab=32", "model.seq_len=8"
    assert run(*keys, "train.epochs=1")["step"] == math.ceil(18 / 8)
    assert run(*keys, "train.tokens=32")["step"] == 32 / (8 * 2)


def test_a_length_that_equals_the_default_is_set_all_the_same(here, capsys):
    assert "seq_len: 128\n" in launch(capsys, "train", *CHATS, "model.seq_len=128", "--cfg")[1]
    assert "seq_len: 128\n" not in launch(capsys, "train", *CHATS, "--cfg")[1]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (["model.seq_len=4"], "has nothing to learn. .*leaves 40 with no answer"),
        (["model.seq_len=8", "data.too_long=drop"], "has nothing to learn. 40 of 40 .* dropped"),
        (["data.path=asks.jsonl"], "has nothing to learn. 20 of 20 conversations have no assistant's turn"),
        (["data.too_long=split"], "a conversation is never split"),
        (["data.isolate_documents=false"], "conversations never see each other"),
        (["data.chat_date=today"], "must be a date"),
        (["data.path=a.txt", "data.messages_field=m"], "has no fields, so it has no m"),
        (["train.epochs=1", "train.steps=400"], "both are set"),
        (["train.epochs=1", "train.tokens=9"], "both say how long"),
        (["optim.warmup=30", "optim.warmup_share=0.1"], "both are set"),
        (["data.validation_sets={a b: a.txt}"], "has the name 'a b'"),
        (["data.validation_sets.same=chats.jsonl"], "has no file that is not in data.validation_sets.same"),
    ],
)
def test_a_mistake_is_refused_by_name_and_leaves_no_run(here, capsys, keys, cause):
    (here / "asks.jsonl").write_bytes(chats.jsonl([talk("a")] * 20))
    code, _, error = launch(capsys, "data", *CHATS, *keys)
    assert code == 2 and re.search(cause, error)
    with pytest.raises(ConfigError, match=cause):
        run(*CHATS, *keys)
    assert not list(here.glob("runs/*/run.json"))


def test_launch_data_shows_what_is_learned_and_counts_it(here, capsys):
    (here / "chats.jsonl").write_bytes(chats.jsonl([talk("[red]\x1b]0;a\x07⟦", "é 語")] * 8))
    (here / "held.jsonl").write_bytes(chats.jsonl([talk("a", "b")]))
    theirs = transformers.AutoTokenizer.from_pretrained("tok")
    given = theirs.apply_chat_template(
        talk("[red]\x1b]0;a\x07⟦", "é 語"), chat_template=chats.MARKED, return_assistant_tokens_mask=True
    )
    size, learned, before = len(given["input_ids"]), sum(given["assistant_masks"]), set(here.iterdir())
    keys = "data.validation=held.jsonl", f"model.seq_len={2 * size + 3}", "train.global_batch=2", "train.epochs=3"
    code, out, _ = launch(capsys, "data", *CHATS, *keys, "--rows", "1")
    assert code == 0 and set(here.iterdir()) == before
    assert out.count(f"<s><|turn|>user\n[red]\\x1b]0;a\\x07\\u27e6{END}\n<|turn|>assistant\n⟦é 語{END}⟧\n") == 2
    assert f"8 conversations, {8 * size} tokens" in out and f"median {size}," in out
    assert re.search(rf"training +4 +{8 * size - 4} +{8 * learned} +{4 / (2 * size + 3):.1%}", out)
    assert "6 steps of 2 rows" in out and "3.00 epochs of data.path" in out


def test_epochs_and_tokens_give_the_steps_in_a_run_its_resume_and_its_fork(here):
    def lengths(folder):
        return (config := read_run(folder).config).train.steps, config.optim.warmup

    assert run(*TEXT, "run.dir=a", "train.epochs=0.3", "optim.warmup_share=0.5")["step"] == math.ceil(30 / 8)
    assert read_run("a").records()[0]["lr"] == pytest.approx(3e-3 / 2) and lengths("a") == (4, 2)
    assert run(name="a/config.yaml")["step"] == 4
    assert run("train.epochs=0.48", name="a/config.yaml")["step"] == 6 and lengths("a") == (6, 3)
    fork = (*TEXT, "run.dir=b", "run.fork_from=a")
    assert run(*fork, f"train.tokens={8 * 16}")["step"] == 7
    assert run(*fork, f"train.tokens={8 * 16 + 1}")["step"] == 8
    with pytest.raises(ConfigError, match=r"train\.epochs=1 means train\.steps=13, but that is 400"):
        train(compose([*TINY, *TEXT]).with_keys({"train.steps": 400, "train.epochs": 1}))


def test_a_sweep_finds_its_finished_trial_as_it_was_and_gives_a_new_one_the_same_day(here):
    (here / "dated.jinja").write_text(chats.DATED)
    keys = (*CHATS, "data.chat_template=dated.jinja", "data.validation_sets.a=held.txt", "train.epochs=0.1")

    def config_of(overrides):
        return compose([*TINY, *keys, f"seed={overrides['seed']}"])

    with locked(StoragePath(here / "sweep")) as lock:
        first = SweepFolder(lock, {})
        trial = first.claim({"seed": "0"}, None)
        trial.step = run(*keys, f"run.dir=sweep/{trial.folder}", "data.chat_date=2001-02-03")["step"]
        first.save()
        again = SweepFolder(lock, {})
        again.check_finished(lambda overrides: True, config_of)
        again.mark_differences(config_of)
        assert [each.overrides for each in again.ranked()] == [{"seed": "0"}]
        config = config_of({"seed": "1"})
        assert again.for_trial(again.claim({"seed": "1"}, config), config).data.chat_date == "2001-02-03"


def test_a_presets_length_gives_way(here, capsys):
    out = launch(capsys, "train", "model=shakespeare", *TEXT, "train.global_batch=10", "train.epochs=2", "--cfg")[1]
    assert "  steps: 20\n" in out


def test_each_validation_set_is_logged_and_one_may_be_added_on_a_resume(here, capsys):
    (here / "b.csv").write_text("id,body\n1,the king\n2,rides north\n")
    keys = (*TEXT, "data.tokenizer=tok", "run.dir=run", "data.validation_sets.table={path:b.csv,field:body}")
    assert "val_loss/table" in run(*keys, "train.steps=1")
    (here / "b.jsonl").write_bytes(chats.jsonl([talk("", "b"), talk("", "c")]))
    (here / "short.jinja").write_text(
        "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}{{ '<s>' if add_generation_prompt }}"
    )
    record = run(*keys, "train.steps=2", "data.validation_sets.chats=b.jsonl", "data.chat_template=short.jinja")
    for name, changes in ("table", {"data.path": "b.csv", "data.field": "body"}), ("chats", {"data.path": "b.jsonl"}):
        assert record[f"val_loss/{name}"] == pytest.approx(load_model("run", changes=changes).evaluate().loss, rel=1e-9)
        assert f"loss/{name}  {record[f'val_loss/{name}']:.6f}" in launch(capsys, "eval", "run.dir=run")[1]


@pytest.mark.parametrize("new_tokens", [[], ["data.new_tokens=['<|end|>']"]])
def test_a_model_on_bytes_stops_at_its_end_of_turn_be_it_text_or_a_token(here, new_tokens):
    (here / "chats.jsonl").write_bytes(samples.jsonl([{"instruction": "a", "output": "b<c"}] * 20))
    (here / "short.jinja").write_text("{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|end|>{% endfor %}")
    run(
        "data.path=chats.jsonl",
        "data.chat_template=short.jinja",
        "run.dir=run",
        *new_tokens,
        "train.steps=30",
        "optim.lr=3e-2",
        "optim.warmup=2",
    )
    trained = load_model("run")
    assert "".join(generate(trained, chat=talk("a"), temperature=0)) == "b<c"
    with pytest.raises(ConfigError, match="its message 1 has no role"):
        generate(trained, chat=[{"content": "a"}])


def test_generation_stops_at_any_end_token_of_the_source(here):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    transformers.MixtralForCausalLM(
        transformers.MixtralConfig(vocab_size=320, num_hidden_layers=1, **sizes)
    ).save_pretrained("tok")
    (here / "tok" / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(320))}))
    keys = "model.init_from=tok data.path=chats.jsonl run.dir=run train.steps=1 cluster.device=cpu train.peak_tflops=1"
    train(compose(keys.split()), lambda event: None)
    assert not "".join(generate(load_model("run"), "the"))
