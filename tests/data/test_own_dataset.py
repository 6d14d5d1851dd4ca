"""A user's map-style dataset: its rows, its split, its draws, and runs on it."""

import itertools
import json
import random
import sqlite3
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from raymoe.config import ConfigError
from raymoe.data import make_sampler, prepare_corpus
from raymoe.inference import load_model
from raymoe.run.folder import open_run
from raymoe.train import train
from raymoe.train.loop import run_worker
from raymoe_launch import eval as launch_eval
from tests.data import samples
from tests.runs import CPU, small
from tests.whole_runs import curve, notices

SUMS = {"_target_": "examples.own_dataset.Sums", "below": 6}
GIVEN = {}


def given(name="rows"):
    return GIVEN[name]


def own(name="rows"):
    return {"_target_": f"{__name__}.given", "name": name}


class Numbered:
    """Each row starts with its index, and ends with a draw from each global generator."""

    def __init__(self, rows, mark=0):
        self.rows, self.mark = rows, mark

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        draws = [random.randrange(256), np.random.randint(256), torch.randint(256, ()).item()]
        return [index, self.mark, *draws, 0]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    GIVEN.clear()


def sampler(rows=None, split="train", **keys):
    """Without other keys, it trains on all of `rows`."""
    GIVEN["rows"] = GIVEN["held"] = rows
    keys = {f"data.{name}": value for name, value in keys.items() if name != "seed"} | {"seed": keys.get("seed", 0)}
    if len(keys) == 1:
        keys["data.validation_dataset"] = own("held")
    config = small({"model.seq_len": 5}, {} if "data.sources" in keys else {"data.dataset": own()}, keys)
    return make_sampler(config, prepare_corpus(config.data, "cache"), split)


def everything(rows):
    return rows.take(np.arange(len(rows)))


def run(folder, *changes):
    events = []
    train(small({"run.dir": str(folder), "train.steps": 1}, *changes), events.append)
    return events


@pytest.mark.parametrize(
    "form",
    [
        list,
        tuple,
        bytes,
        torch.tensor,
        lambda ids: np.array(ids, np.uint16),
        lambda ids: {"input_ids": ids},
        lambda ids: {"input_ids": [*ids, *[999] * 9], "attention_mask": [1] * len(ids) + [0] * 9},
        lambda ids: {"input_ids": torch.tensor([7, *ids]), "attention_mask": torch.arange(len(ids) + 1) > 0},
    ],
)
def test_ids_in_any_form_are_shifted_and_padded(form):
    batch = sampler([form(ids) for ids in ([1, 2, 3, 4, 5, 255], [6, 7, 8], [9], [])]).take([0, 1, 2, 3, -1])
    assert batch.inputs.tolist() == [[1, 2, 3, 4, 5], [6, 7, 0, 0, 0], *[[0] * 5] * 3]
    assert batch.targets.tolist() == [[2, 3, 4, 5, 255], [7, 8, 0, 0, 0], *[[0] * 5] * 3]
    assert (batch.padding == (batch.inputs == 0)).all() and (batch.counts, batch.extras) == ((7, 7), {})


@pytest.mark.slow
def test_labels_are_scored_as_transformers_scores_them():
    from transformers.loss.loss_utils import ForCausalLMLoss

    ids = torch.randint(1, 256, (3, 6))
    labels, logits = torch.where(torch.rand(3, 6) < 0.4, -100, ids.flip(0)), torch.randn(3, 6, 256)
    batch = everything(sampler([{"input_ids": a, "labels": b} for a, b in zip(ids, labels, strict=True)]))
    losses = F.cross_entropy(logits[:, :-1].mT, torch.from_numpy(batch.targets), reduction="none")
    assert batch.unscored.any() and (batch.inputs == ids[:, :-1].numpy()).all()
    assert losses[~batch.unscored].sum() / batch.counts[1] == pytest.approx(ForCausalLMLoss(logits, labels, 256).item())


def test_other_fields_are_stacked_and_are_zeros_where_a_row_has_none(text):
    def row(ids, weight, pads=0):
        each = {"weight": weight, "pair": torch.tensor([weight, 2.0]).bfloat16(), "at": [[id_, -id_] for id_ in ids]}
        return {"input_ids": ids, "attention_mask": [0] * pads + [1] * (len(ids) - pads), **each}

    rows = [row([1, 2], 3), row([9, 4, 5, 6], 0.5, pads=1)]
    mix = {"sources": [{"dataset": own()}, {"path": str(text)}], "validation": "held.txt", "tokenizer": "bytes"}
    Path(mix["validation"]).write_text("held out")
    mixed = sampler(rows, **mix)
    extras = mixed.take([len(mixed) - 2, len(mixed) - 1, 0, -1]).extras
    assert extras.keys() == {"weight", "pair", "at"}
    assert extras["weight"].tolist() == [3, 0.5, 0, 0]
    assert extras["pair"].tolist() == [[3, 2], [0.5, 2], [0, 0], [0, 0]]
    assert extras["at"][..., 0].tolist() == [[1, 2, 0, 0, 0, 0], [4, 5, 6, 0, 0, 0], [0] * 6, [0] * 6]
    assert sampler(rows, "validation", **mix).take([0]).extras["at"].shape == (1, 6, 2)


FINE = {"input_ids": [1, 2, 3], "labels": [1, 2, 3], "attention_mask": [1, 1, 1], "count": 1, "each": [0, 0, 0]}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (FINE | {"input_ids": [1, 256, 3]}, r"input_ids have 256, but the ids of model\.vocab=256"),
        (FINE | {"input_ids": [1, -100, 3]}, "input_ids have -100"),
        (FINE | {"labels": [1, -1, 3]}, "labels have -1"),
        ({name: [1] * 7 for name in FINE} | {"count": 1}, r"7 ids, but a row of model\.seq_len=5 holds 6"),
        (FINE | {"input_ids": [1.0, 2.0, 3.0]}, "float64 of shape .3., but must be integers"),
        (FINE | {"input_ids": [[1, 2, 3]]}, r"shape \[1, 3\], but must be integers in one dimension"),
        (FINE | {"labels": [1, 2]}, "3 input_ids, but its labels are"),
        (FINE | {"each": [1, 2]}, "3 input_ids, but its each are"),
        (FINE | {"attention_mask": [1, 0, 1]}, "only at its ends"),
        (FINE | {"count": [1, 2]}, r"count is int64 of shape \[2\], but other rows'"),
        (FINE | {"count": 0.5}, "count is float64"),
        (FINE | {"count": "one"}, "count is a str.*Leave it out"),
        (FINE | {"more": 1}, "but row 0 has"),
        ({"text": "a"}, "no input_ids, only text"),
        ("some text", "is a str.*Tokenise it"),
        (None, "is a NoneType"),
        (([1, 2], [2, 3]), "is a tuple.*raymoe shifts"),
    ],
)
def test_a_bad_row_is_refused_by_name_when_it_is_read(row, cause):
    rows = sampler([FINE, row, *[FINE] * 30])
    with pytest.raises(ConfigError, match=rf"data\.dataset\._target_=.*given, row 1: .*{cause}"):
        rows.take([1])


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield [1, 2]

    def __len__(self):
        return 1


class Counting(list):
    def __getitem__(self, index):
        self.append(None)
        return [1, len(self)]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (Stream(), "not a map-style dataset"),
        (iter([]), "not a map-style dataset"),
        ({"train": [], "test": []}, "mapping of train, test. Return one split"),
        ([], "has no rows"),
        ([[1, 2]] * 20 + [[1, 999]], "row 20: its input_ids have 999"),
        (Counting([None]), "other ids when a row is read again"),
        ([{"input_ids": range(6), "labels": range(1, 7)}] * 9, "raymoe shifts them"),
    ],
)
def test_a_bad_dataset_is_refused_at_the_start(rows, cause):
    with pytest.raises(ConfigError, match=cause):
        sampler(rows)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"path": "a.txt"}, r"data\.path and data\.dataset are both set"),
        ({"validation": "a.txt", "validation_dataset": own("held")}, "both set"),
        ({"validation_dataset": own()}, "would measure what was trained on"),
        ({"validation_dataset": own("held"), "holdout": "tail"}, r"data\.holdout=tail has no effect"),
        ({"sources": [{"dataset": own(), "field": "a"}]}, r"sources\[0\]: field is for files"),
        ({"sources": [{"dataset": own(), "path": "a"}]}, r"sources\[0\]: path is for files"),
        ({"sources": [{"dataset": {"name": "a"}}]}, r"sources\[0\]: .*no _target_"),
        ({"sources": [{"dataset": own()}, {"path": __file__}]}, r"a dataset gives ids.*Set data\.tokenizer"),
        ({"dataset": own() | {"nmae": 1}}, "cannot be built.*nmae"),
        ({"holdout": "tail"}, "9 rows, too few to hold out a tenth"),
        *(
            ({name: value}, rf"data\.{name}.* no effect")
            for name, value in [("packing", False), ("isolate_documents", True), ("field", "a"), ("splits", False)]
        ),
        *(({name: value}, "no effect") for name, value in [("documents", "line"), ("too_long", "cut")]),
        ({"bin_dtype": "uint8"}, "no effect"),
        (samples.PAIRS, "no effect"),
    ],
)
def test_keys_that_cannot_take_effect_are_refused(keys, cause):
    with pytest.raises(ConfigError, match=cause):
        sampler(Numbered(9), **keys)


@pytest.mark.parametrize("holdout", ["auto", "tail"])
def test_a_tenth_is_held_out_whatever_the_seed_and_none_of_it_was_trained_on_before_rows_were_appended(holdout):
    trained = set()
    for length in range(10, 250, 7):
        train_sampler, held_rows = (
            sampler(Numbered(length), split, holdout=holdout, seed=length) for split in ("train", "validation")
        )
        epoch = train_sampler.take(train_sampler.order(length, 0, len(train_sampler))).inputs[:, 0].tolist()
        held = everything(held_rows).inputs[:, 0].tolist()
        trained |= set(epoch)
        assert sorted(epoch + held) == list(range(length)) and not trained & set(held)
        assert abs(len(held) - length / 10) < 1
    if holdout == "tail":
        assert held == list(range(224, 248))
    else:  # stored runs depend on these
        assert held[:6] == [4, 11, 23, 38, 43, 54] and [index // 10 for index in held] == list(range(len(held)))


def test_datasets_and_files_are_mixed_by_weight(text):
    GIVEN["other"] = Numbered(20, mark=1)
    sources = [{"dataset": own(), "weight": 5}, {"path": str(text), "weight": 2}, {"dataset": own("other")}]
    rows = sampler(Numbered(30), sources=sources, tokenizer="bytes")
    marks = rows.take(rows.order(0, 0, 80)).inputs[:, 1]
    assert [(marks == 0).sum(), (marks > 1).sum(), (marks == 1).sum()] == [50, 20, 10]


def test_a_validation_dataset_stands_in_for_the_tenth_of_files(text):
    keys = {"sources": [{"path": str(text)}], "validation_dataset": own("held"), "tokenizer": "bytes"}
    assert len(sampler(Numbered(7), **keys)) == (text.stat().st_size - 1) // 5
    assert everything(sampler(Numbered(7), "validation", **keys)).inputs[:, 0].tolist() == list(range(7))


def test_draws_follow_the_seed_and_the_position_and_disturb_no_others():
    def draws(rows, start, count):
        return rows.take(rows.order(0, start, count)).inputs[:, 2:]

    rows, reseeded = sampler(Numbered(1)), sampler(Numbered(1), seed=1)
    states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    whole = draws(rows, 0, 40)
    assert states == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    assert all(len(set(column)) > 30 for column in whole.T)
    assert (draws(sampler(Numbered(1)), 17, 5) == whole[17:22]).all() and (draws(reseeded, 0, 40) != whole).mean() > 0.9
    first, second = (everything(sampler(Numbered(9), "validation", seed=seed)).inputs for seed in (0, 1))
    assert (first == second).all()


def test_the_driver_does_not_import_the_dataset():
    with open_run(small({"run.dir": "run", "data.sources": [{"dataset": {"_target_": "absent.Rows"}}]})) as opened:
        assert [str(each) for each in opened.config.own_code()] == ["data.sources[0].dataset._target_=absent.Rows"]


def train_until(opened, last):
    steps = itertools.count(1)
    return run_worker(opened, CPU, lambda event: None, lambda: next(steps) >= last)["step"]


@pytest.mark.slow
def test_the_example_trains_on_two_workers_and_resumes_on_one_as_if_unbroken(workers, tmp_path):
    keys = {"data.dataset": SUMS, "train.steps": 10, "eval.every": 3, "train.micro_batch": 2}
    run("unbroken", keys, {"train.micro_batch": None})
    with open_run(small(keys, {"run.dir": "run", "cluster.workers": 2, "parallel.expert": 2})) as opened:
        assert workers(2).run(train_until, opened, 5) == [5, 5]
    run("run", keys)
    assert len(curve("run")) == 10 and curve("run")[-1]["loss"] < curve("run")[0]["loss"]
    for resumed, unbroken in zip(curve("run"), curve("unbroken"), strict=True):
        assert resumed == pytest.approx(unbroken, rel=1e-8)


def by_rank(fault):
    rank = dist.get_rank()
    if fault == "error" and rank:
        raise KeyError("mine")
    return Numbered(20 + rank) if fault == "length" else Numbered(20, mark=rank)


def refusal(opened):
    with pytest.raises((ConfigError, KeyError)) as caught:
        run_worker(opened, CPU, print)
    return str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"),
    [("length", "worker 1 finds 21 rows, and not 20"), ("ids", "worker 1 finds other ids"), ("error", "'mine'")],
)
def test_workers_that_see_other_datasets_all_stop(workers, fault, cause):
    dataset = {"_target_": f"{__name__}.by_rank", "fault": fault}
    with open_run(small({"run.dir": "run", "cluster.workers": 2, "data.dataset": dataset})) as opened:
        assert [cause in each for each in workers(2).run(refusal, opened)] == [True, True]


class InSqlite(Numbered):
    def __init__(self):
        self.rows, self.connection = 20, sqlite3.connect(":memory:")

    def __getitem__(self, index):
        return {"input_ids": self.connection.execute("select ?, 1, 2", [index]).fetchone(), "loss_mask": [0, 1, 1]}


def test_a_dataset_is_built_in_the_thread_that_reads_it_and_unused_fields_get_a_notice():
    assert "loss_mask go unused" in notices(run("run", {"data.dataset": {"_target_": f"{__name__}.InSqlite"}}))


def test_a_changed_dataset_does_not_resume_but_forks():
    def position(folder, step):
        return json.loads(Path(folder, f"checkpoints/step-{step:08}/manifest.json").read_text())["progress"]["position"]

    GIVEN["rows"] = GIVEN["other"] = Numbered(30)
    run("run", {"data.dataset": own(), "data.holdout": "tail"})
    more = {"data.dataset": own(), "train.steps": 2}
    with pytest.raises(ConfigError, match="a dataset with other arguments"):
        run("run", more, {"data.dataset": own("other")})
    for GIVEN["rows"], cause in [(Numbered(30, mark=1), "other ids"), (Numbered(40), "40 rows, and not 30")]:
        with pytest.raises(ConfigError, match=rf"has changed: it has {cause}.*run\.fork_from"):
            run("run", more)
    fork = more | {"run.fork_from": "run"}
    with pytest.raises(ConfigError, match=r"trained on rows that data\.holdout=spread would hold out"):
        run("leaky", fork, {"data.holdout": "spread"})
    run("grown", fork)
    run("other", fork, {"data.dataset": own("other")})
    assert [load_model(each).config.data.holdout for each in ("grown", "other")] == ["tail", "spread"]
    assert (position("grown", 2), position("other", 2)) == (16, 8)


def test_a_loaded_run_reads_its_dataset_only_if_it_is_named_again(capsys, text, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    GIVEN["held"] = Numbered(5)
    run("run", {"data.dataset": SUMS, "data.validation_dataset": own("held"), "data.tokenizer": "bytes"})
    del GIVEN["held"]  # to build it would now fail
    assert load_model("run", changes={"data.path": str(text), "eval.sequences": 2}).evaluate().tokens == 32
    for changes in ({}, {"data.dataset._target_": SUMS["_target_"]}):
        with pytest.raises(ConfigError, match=r"never runs code that it names.*data\.dataset\._target_="):
            load_model("run", changes=changes).evaluate()
    arguments = ["run.dir=run", f"data.dataset._target_={SUMS['_target_']},{__name__}.given"]
    GIVEN["held"] = Numbered(5)
    launch_eval.main(arguments)
    assert f"loss        {curve('run')[-1]['val_loss']:.6f}" in capsys.readouterr().out
    GIVEN["held"] = Numbered(6)
    with pytest.raises(ConfigError, match="has changed: it has 6 rows"):
        launch_eval.main(arguments)
