import json
import random
from collections import Counter

import pytest
import torch

from raymoe.data.tokenizer import load_tokenizer
from raymoe.inference import generate, load_model
from raymoe.inference.generation import sample, stream_text
from tests.inference.trained import launch, train_run, write_tokenizer

VERSE = "the king said: 日本, é😀 north"
LEARN = {"train.steps": 60, "optim.lr": 0.03, "train.precision": "fp32", "train.log_every": 100, "model.seq_len": 24}


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("pieces") / "tokenizer", ["the", "king", "said:", "north"])


@pytest.fixture(scope="module")
def by_heart(pieces, tmp_path_factory):
    """A model that knows one document."""
    folder = tmp_path_factory.mktemp("by_heart")
    (folder / "verse.jsonl").write_text(f"{json.dumps({'text': VERSE})}\n" * 100)
    train_run(folder / "run", folder / "verse.jsonl", LEARN, {"data.tokenizer": str(pieces), "data.packing": False})
    return folder / "run"


@pytest.fixture(scope="module")
def untrained(text, tmp_path_factory):
    """It draws any byte, and most rows of its embedding are for no token."""
    folder = tmp_path_factory.mktemp("untrained")
    train_run(folder, text, {"train.steps": 1, "model.vocab": 2048, "model.moe.capacity_factor": 0.5})
    return folder


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [
        (1, 1, [0.15, 0.5, 0.05, 0.3]),
        (1, 0.75, [0, 0.625, 0, 0.375]),
        (1, 0.81, [3 / 19, 10 / 19, 0, 6 / 19]),
        (0.5, 1, [9 / 146, 100 / 146, 1 / 146, 36 / 146]),
        (1, 1e-9, [0, 1, 0, 0]),
        (1e-320, 1, [0, 1, 0, 0]),
        (0, 1, [0, 1, 0, 0]),
    ],
)
def test_draws_follow_the_temperature_and_top_p(temperature, top_p, expected):
    logits, generator = torch.tensor([0.15, 0.5, 0.05, 0.3]).log(), torch.Generator().manual_seed(0)
    draws = Counter(sample(logits, temperature, top_p, generator) for _ in range(2000))
    assert [draws[token] / 2000 for token in range(4)] == pytest.approx(expected, abs=0.035)
    assert set(draws) == {token for token in range(4) if expected[token]}


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_streamed_pieces_join_to_the_text(kind, pieces):
    tokenizer, rng = load_tokenizer(str(pieces) if kind == "pieces" else None), random.Random(0)
    for _ in range(100):
        text = "".join(rng.choices([" the", " king", "é", "日", "😀", " ", "\n", "x"], k=12))
        before, ids = tokenizer.encode("the"), tokenizer.encode("the " + text)
        streamed = list(stream_text(tokenizer, before, ids[len(before) :]))
        assert "".join(streamed) == " " + text and len(streamed) >= 12


def test_a_bad_byte_is_replaced_and_an_unfinished_character_left_out():
    assert "".join(stream_text(load_tokenizer(None), [65], b"a\xffb\xe6\x97")) == "a\N{REPLACEMENT CHARACTER}b"


@pytest.mark.parametrize("prompt", ["the king", ""])
def test_it_prints_only_the_text_and_stops_at_its_end(by_heart, prompt, capsys):
    result = launch(capsys, "generate", f"run.dir={by_heart}", f"prompt={prompt}", "temperature=0")
    assert result == (0, (VERSE if prompt else " " + VERSE) + "\n", "")


@pytest.mark.parametrize(
    "prompt",
    ["a, b: [c]", '"quoted"', "'it'", "two\nlines ", "${oc.env:HOME}", "é日本", "null", "007", "a=b", "\\n", ""],
)
def test_the_prompt_stays_text(untrained, prompt, capsys):
    expected = "".join(generate(load_model(str(untrained)), prompt, tokens=5))
    assert launch(capsys, "generate", f"run.dir={untrained}", f"prompt={prompt}", "tokens=5")[:2] == (
        0,
        f"{prompt}{expected}\n",
    )


def test_greedy_text_is_that_of_whole_passes(untrained):
    trained, ids = load_model(str(untrained)), list(b"the")
    trained.model.head.weight.data[128:256] = 0  # so that each token is a character
    for _ in range(14):
        ids.append(int(trained.model(torch.tensor([ids])).logits[0, -1, :256].argmax()))
    assert "the" + "".join(generate(trained, "the", tokens=14, temperature=0)) == bytes(ids).decode()


def test_the_seed_decides_a_text_far_longer_than_the_context(untrained):
    trained = load_model(str(untrained))
    first, again, other = ("".join(generate(trained, tokens=60, top_p=1, seed=seed)) for seed in (1, 1, 2**70))
    assert first == again != other
    assert 50 <= len(first) <= 60  # a spare row would give no text, and they are 7 in 8


def test_matrices_that_are_held_in_bf16_give_the_same_text(untrained):
    trained = load_model(str(untrained), changes={"train.precision": "bf16"})
    before = list(generate(trained, tokens=20))
    trained = load_model(str(untrained), changes={"train.precision": "bf16"}, compact=True)
    assert trained.model.blocks[0].mlp.moe.experts.w_in.dtype == torch.bfloat16
    assert list(generate(trained, tokens=20)) == before


@pytest.mark.parametrize("keys", [{}, {"data.packing": False}, {"data.isolate_documents": True}])
def test_a_run_that_never_learned_to_start_a_document_asks_for_a_prompt(tmp_path, text, keys, capsys):
    train_run(tmp_path / "run", text, keys)
    assert ("Give a prompt" in launch(capsys, "generate", f"run.dir={tmp_path / 'run'}", "tokens=1")[2]) == bool(keys)


def test_a_prompt_has_special_tokens_if_training_had(tmp_path, text, pieces):
    train_run(tmp_path / "run", text, {"data.tokenizer": str(pieces), "data.special_tokens": True})
    assert load_model(str(tmp_path / "run")).tokenizer().encode("<s></s>") == [0, 1]


def test_notes_go_to_stderr(untrained, capsys):
    code, out, err = launch(capsys, "generate", f"run.dir={untrained}", "prompt=" + "x" * 40, "tokens=0")
    assert (code, out) == (0, "x" * 40 + "\n") and "40 tokens" in err and "model.seq_len=16" in err


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("temperature=-1", "temperature=-1.0 must be at least 0"),
        ("top_p=0", "top_p=0.0 must be above 0"),
        ("tokens=1.5", "tokens=1.5 must be of type int"),
        (f"tokens={10**20}", "must be at most"),
        ("top-p=0.5", "Did you mean top_p?"),
        ("step=newest", "step=newest must be last, best or"),
        ("prompt=\udcff", "prompt is not valid UTF-8"),
        ("run.dir=", "run.dir is required"),
    ],
)
def test_a_mistake_is_named(untrained, argument, message, capsys):
    code, out, err = launch(capsys, "generate", f"run.dir={untrained}", argument)
    assert (code, out) == (2, "") and message in err
