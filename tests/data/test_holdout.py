import itertools
import random

import numpy as np
import pytest

from raymoe.config import DataConfig
from raymoe.data import Sampler, holdout, prepare_corpus, token_dataset
from tests.data import naive, samples
from tests.data.test_bin_files import write_megatron
from tests.data.test_token_dataset import assert_marked


@pytest.fixture
def numbered(tmp_path, cache):
    """A corpus of documents of these sizes, in which each id is its position."""

    def prepare(sizes, **keys):
        bounds = list(itertools.accumulate([0, *sizes]))
        write_megatron(tmp_path / "m", [[range(*each)] for each in itertools.pairwise(bounds)], "int32")
        return prepare_corpus(DataConfig(path=str(tmp_path / "m.bin"), **keys), cache)

    return prepare


def steps(corpus, split, seq_len, packing=True):
    """Each input with its target."""
    rows = Sampler(corpus, split=split, seq_len=seq_len, packing=packing)
    batch = rows.take(np.arange(len(rows)))
    return np.column_stack([batch.inputs[~batch.padding], batch.targets[~batch.padding]])


SIZES = {
    "even": [20] * 500,
    "heavy tail": [int(random.Random(each).paretovariate(1.1) * 9) for each in range(300)],
    "one huge": [9] * 40 + [9000] + [9] * 40,
    "two huge": [4000, 5, 5, 3000],
    "one": [5000],
    "two": [30, 30],
    "twelve": [50] * 12,
}


@pytest.mark.parametrize("shape", SIZES)
def test_a_tenth_is_held_out_and_no_rows_train_on_it(numbered, monkeypatch, shape):
    monkeypatch.setattr(holdout, "MOST_RUNS", 16)
    monkeypatch.setattr(token_dataset, "BLOCK", 7)
    corpus, total, starts = numbered(SIZES[shape]), sum(SIZES[shape]), np.cumsum([0, *SIZES[shape]])
    held = np.unique(steps(corpus, "validation", 1))
    assert 0.08 * total <= len(held) <= 0.12 * total
    for seq_len, packing in [(16, True), (37, True), (16, False)]:
        trained, validated = (steps(corpus, split, seq_len, packing) for split in ("train", "validation"))
        assert np.unique(validated).tolist() == held.tolist() and not np.isin(trained, held).any()
        assert len(np.unique(trained)) > total - len(held) - seq_len
        for pairs in (trained, validated):
            assert len(np.unique(pairs[:, 1])) == len(pairs)
            jumps = pairs[pairs[:, 1] != pairs[:, 0] + 1]  # only from a document's end to another's start
            assert np.isin(jumps[:, 0] + 1, starts).all() and np.isin(jumps[:, 1], starts).all()
    shares = np.diff(held.searchsorted(starts)) / SIZES[shape]
    assert all(share in (0, 1) or size > total / 10 for share, size in zip(shares, SIZES[shape], strict=True))


@pytest.mark.parametrize("period", [2, 5, 10])
def test_sorted_and_periodic_records_are_all_validated_on(corpus_of, period):
    for topics in (sorted(list(range(period)) * 100), list(range(period)) * 100):
        corpus = corpus_of(samples.jsonl({"text": chr(65 + topic)} for topic in topics), "a.jsonl")
        assert corpus.resolved_keys()["data.holdout"] == "spread"
        counts = np.bincount(steps(corpus, "validation", 4, packing=False)[:, 0])[65:]
        assert len(counts) == period and counts.sum() == 10 * period and 2 <= counts.min() <= counts.max() <= 20


def test_flat_ids_are_split_alike_whether_or_not_the_rows_need_their_documents(corpus_of, tokenizer_folders):
    ids = np.arange(3, 4003)
    ids[9::10] = 2
    keys = {"bin_dtype": "uint16", "tokenizer": tokenizer_folders["byte-level"], "holdout": "spread"}
    packed, apart = (corpus_of(ids.astype("<u2").tobytes(), "a.bin", packing=each, **keys) for each in (True, False))
    held = np.setdiff1d(steps(packed, "validation", 8), 2)
    assert set(held // 1000) == {0, 1, 2, 3} and not np.isin(steps(apart, "train", 8, packing=False), held).any()


@pytest.mark.parametrize("packing", [True, False])
def test_spread_pairs_give_the_rows_that_each_split_would_alone(corpus_of, monkeypatch, packing):
    monkeypatch.setattr(holdout, "MOST_RUNS", 4)
    rng = random.Random(0)
    texts = [("p" * rng.choice([1, 4, 30]), chr(33 + number) * rng.choice([1, 3, 20])) for number in range(60)]
    corpus = corpus_of(samples.pairs(texts), "a.jsonl", isolate_documents=True, **samples.PAIRS)
    answers = {
        bytes(row).split(b"\n")[0][-1]
        for row in Sampler(corpus, split="validation", seq_len=64, packing=False).take(range(6)).inputs.tolist()
    }
    for split in ("train", "validation"):
        own = [(p.encode(), r.encode() + b"\n\n") for p, r in texts if (ord(r[0]) in answers) == (split != "train")]
        rows = Sampler(corpus, split=split, seq_len=16, packing=packing)
        assert_marked(rows, naive.marked_rows(own, 16, packing, True), packing)


def test_auto_is_resolved_for_each_source(tmp_path, cache):
    for name in ("a.txt", "b.txt", "c.txt"):
        (tmp_path / name).write_text(name * 9)
    config = DataConfig(sources=[{"path": str(tmp_path / name)} for name in ("a.txt", "[bc].txt")])
    corpus = prepare_corpus(config, cache)
    assert [part["holdout"] for part in corpus.record()["parts"]] == ["tail", "spread"]
    assert (corpus.documents, corpus.holdout, corpus.too_long) == ("file", "auto", "auto")


def test_the_spread_is_pinned_because_resumed_runs_depend_on_it(numbered):
    held = np.unique(steps(numbered([3, 5] * 15 + [700]), "validation", 1))
    assert held[np.diff(held, prepend=-9) > 1].tolist() == [3, 51, 112, 321, 765]
    assert len(held) == 83
