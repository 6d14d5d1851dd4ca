import random
import shutil

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from raymoe.config import ConfigError, DataConfig
from raymoe.data import Sampler, prepare_corpus, text, token_dataset, training_order
from raymoe.data.token_dataset import fit_notices
from tests.data import naive, samples


@pytest.mark.parametrize("packing", [True, False])
@pytest.mark.parametrize("split", ["train", "validation"])
def test_rows_are_the_naive_rows(corpus_of, monkeypatch, split, packing):
    rng = random.Random(0)
    for _ in range(30):
        monkeypatch.setattr(text, "CHUNK", rng.choice([1, 5, 1000]))
        monkeypatch.setattr(token_dataset, "BLOCK", rng.choice([1, 2, 5, 1024]))
        raw, seq_len = naive.messy_text(rng, rng.randrange(50, 150)), rng.choice([1, 2, 5, 16])
        expected = naive.rows(naive.documents(raw), split, seq_len, packing)
        rows = Sampler(corpus_of(raw, documents="paragraph"), split=split, seq_len=seq_len, packing=packing)
        assert len(rows) == len(expected)
        assert rows.order(3, 5, 40).tolist() == training_order(len(rows), 3, 5, 40).tolist()
        order = rng.sample(range(len(rows)), len(rows))
        batch = rows.take(np.array(order))
        for slot, row in enumerate(expected[index] for index in order):
            pads = seq_len - len(row)
            assert list(zip(batch.inputs[slot], batch.targets[slot], strict=True)) == row + [(0, 0)] * pads
            assert batch.padding[slot].tolist() == [False] * len(row) + [True] * pads


@pytest.mark.parametrize(
    ("packing", "split", "targets"),
    [
        (True, "train", ["b\n\ncdefg", "hijklm\n\n", "nopqrstu"]),
        (True, "validation", ["\n\n"]),
        (False, "train", ["b\n\n", "defghijk", "lm\n\n", "opqrstuv", "w"]),
        (False, "validation", ["\n\n"]),
    ],
)
def test_a_small_corpus_gives_these_targets(corpus_of, packing, split, targets):
    corpus = corpus_of(b"ab\n\ncdefghijklm\n\nnopqrstuvwx", documents="paragraph")
    rows = Sampler(corpus, split=split, seq_len=8, packing=packing)
    batch = rows.take(np.arange(len(rows)))
    assert ["".join(map(chr, row[~pads])) for row, pads in zip(batch.targets, batch.padding, strict=True)] == targets


@pytest.mark.parametrize("packing", [True, False])
def test_minus_one_is_a_row_of_padding_and_other_strays_are_errors(corpus_of, packing):
    rows = Sampler(corpus_of(b"x" * 50), split="train", seq_len=4, packing=packing)
    batch = rows.take(np.array([-1, 0]))
    assert batch.inputs.tolist() == batch.targets.tolist() == [[0] * 4, [ord("x")] * 4]
    assert batch.padding.tolist() == [[True] * 4, [False] * 4]
    assert (batch.inputs.dtype, batch.targets.dtype, batch.padding.dtype) == (np.int64, np.int64, bool)
    assert rows.take(np.array([], np.int64)).inputs.shape == (0, 4)
    for stray in (-2, len(rows)):
        with pytest.raises(IndexError):
            rows.take(np.array([stray]))


def test_packed_training_needs_one_full_row(corpus_of):
    corpus = corpus_of(b"x" * 100)
    assert len(Sampler(corpus, split="train", seq_len=89, packing=True)) == 1
    assert len(Sampler(corpus, split="train", seq_len=90, packing=False)) == 1
    with pytest.raises(ConfigError, match=r"90 of its 100 tokens .* model\.seq_len=90 needs 91"):
        Sampler(corpus, split="train", seq_len=90, packing=True)


@pytest.mark.parametrize("packing", [True, False])
def test_validation_needs_one_target(corpus_of, packing):
    assert len(Sampler(corpus_of(b"x" * 20), split="validation", seq_len=8, packing=packing)) == 1
    for tokens in (3, 19):
        with pytest.raises(ConfigError, match=f"its {tokens} tokens .* at least 20"):
            Sampler(corpus_of(b"x" * tokens), split="validation", seq_len=8, packing=packing)


def test_a_worker_that_cannot_see_the_cache_says_so(corpus_of, cache):
    corpus = corpus_of(b"x" * 50)
    shutil.rmtree(cache)
    with pytest.raises(ConfigError, match=r"data\.cache: .*every worker can read"):
        Sampler(corpus, split="train", seq_len=4, packing=True)


def assert_marked(rows, expected, isolate):
    assert len(rows) == len(expected)
    batch = rows.take(np.arange(len(rows)))
    assert (batch.documents is not None) == isolate
    for slot, row in enumerate(expected):
        inputs, targets, documents, scored = map(list, zip(*row, strict=True))
        real = ~batch.padding[slot]
        assert (batch.inputs[slot, real].tolist(), batch.targets[slot, real].tolist()) == (inputs, targets)
        assert (~batch.unscored[slot, real]).tolist() == scored
        assert not isolate or (batch.documents[slot, real] + documents[0]).tolist() == documents


@pytest.mark.parametrize("too_long", ["cut", "drop", "split"])
@pytest.mark.parametrize(("packing", "isolate"), [(True, True), (True, False), (False, True)])
def test_pairs_stay_whole_where_they_fit_and_only_responses_are_scored(corpus_of, tmp_path, packing, isolate, too_long):
    rng = random.Random(0)
    for _ in range(10):
        texts = [("p" * rng.choice([0, 1, 3, 20]), rng.choice(["r", "rst", "r" * 19])) for _ in range(30)]
        keys = {"validation": str(tmp_path / "a.jsonl"), "isolate_documents": isolate, "too_long": too_long}
        corpus, seq_len = (
            corpus_of(samples.pairs(texts), "a.jsonl", **keys, **samples.PAIRS),
            rng.choice([1, 5, 16, 64]),
        )
        seq_len += 4 * (too_long == "drop")
        documents = [(prompt.encode(), response.encode() + b"\n\n") for prompt, response in texts]
        for split in ("train", "validation"):
            rows = Sampler(corpus, split=split, seq_len=seq_len, packing=packing)
            assert_marked(rows, naive.marked_rows(documents, seq_len, packing, isolate, too_long), isolate and packing)


def test_a_long_pair_keeps_the_end_of_its_prompt(corpus_of):
    prompt = "".join(map(str, range(10, 60)))
    corpus = corpus_of(samples.pairs([(prompt, "y")] * 2), "a.jsonl", **samples.PAIRS)
    for split in ("train", "validation"):
        rows = Sampler(corpus, split=split, seq_len=8, packing=True)
        batch = rows.take(np.arange(len(rows)))
        assert batch.inputs.tolist() == [list(b"575859y\n")]
        assert batch.targets[~batch.unscored].tolist() == list(b"y\n\n")
    dropped = corpus_of(samples.pairs([(prompt, "y")] * 2), "a.jsonl", too_long="drop", **samples.PAIRS)
    with pytest.raises(ConfigError, match=r"data\.too_long=drop leaves no pair for training"):
        Sampler(dropped, split="train", seq_len=8, packing=True)


@pytest.mark.parametrize("packing", [True, False])
def test_a_pair_whose_response_has_no_token_has_no_row(corpus_of, tmp_path, packing):
    words = Tokenizer(models.WordLevel({"a": 0, "0": 1, "b": 2}, "0"))  # it has no EOS, and no token for a blank line
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.save(str(tmp_path / "tokenizer.json"))
    keys = {"tokenizer": str(tmp_path), "validation": str(tmp_path / "a.jsonl"), **samples.PAIRS}
    corpus = corpus_of(samples.pairs([("a a a", ""), ("a a", " b"), ("a " * 9, " "), ("", "b")]), "a.jsonl", **keys)
    rows = Sampler(corpus, split="train", seq_len=3, packing=packing)
    assert len(rows) == 1 and rows.take([0]).counts == (2, 1)


@pytest.mark.parametrize("seq_len", [1, 2, 5])
def test_isolated_documents_of_one_token_leave_no_row_unscored(
    corpus_of, tmp_path, tokenizer_folders, monkeypatch, seq_len
):
    monkeypatch.setattr(token_dataset, "BLOCK", 1)
    documents = random.Random(seq_len).choices([[2], [2], [2], [7, 2], [7, 8, 9, 2]], k=200) + [[2]] * 3
    keys = {"tokenizer": tokenizer_folders["byte-level"], "validation": str(tmp_path / "a.bin"), "bin_dtype": "uint8"}
    corpus = corpus_of(b"".join(map(bytes, documents)), "a.bin", isolate_documents=True, **keys)
    expected = naive.marked_rows([(None, document) for document in documents], seq_len, True, True)
    assert_marked(Sampler(corpus, split="validation", seq_len=seq_len, packing=True), expected, True)


@pytest.mark.parametrize("block", [1, 3, 1024])
@pytest.mark.parametrize("packing", [True, False])
def test_held_out_pairs_are_whole_and_each_response_is_scored_once(corpus_of, monkeypatch, packing, block):
    monkeypatch.setattr(token_dataset, "BLOCK", block)
    corpus = corpus_of(
        samples.pairs(("why?", f"{number:02}") for number in range(25)), "a.jsonl", holdout="tail", **samples.PAIRS
    )
    for split, numbers in (("train", range(22)), ("validation", range(22, 25))):
        rows = Sampler(corpus, split=split, seq_len=20, packing=packing)
        batch = rows.take(np.arange(len(rows)))
        scored = batch.targets[~batch.padding & ~batch.unscored]
        assert "".join(map(chr, scored)) == "".join(f"{number:02}\n\n" for number in numbers)
        assert set(batch.inputs[:, 0]) == {ord("w")}


@pytest.mark.parametrize("seq_len", [1, 4, 50])
def test_isolated_documents_are_numbered_and_the_step_between_them_is_unscored(corpus_of, tmp_path, seq_len):
    raw = naive.messy_text(random.Random(seq_len), 400)
    corpus = corpus_of(raw, validation=str(tmp_path / "text.txt"), isolate_documents=True)
    expected = naive.marked_rows([(None, document) for document in naive.documents(raw)], seq_len, True, True)
    assert_marked(Sampler(corpus, split="validation", seq_len=seq_len, packing=True), expected, True)


def test_with_a_validation_set_nothing_else_is_held_out(corpus_of, tmp_path):
    (tmp_path / "held.jsonl").write_bytes(samples.jsonl([{"body": "xyz"}]))
    corpus = corpus_of(b"a" * 101, validation=str(tmp_path / "held.jsonl"), field="body")
    for split, expected in (("train", b"a" * 100), ("validation", b"yz\n\n")):
        rows = Sampler(corpus, split=split, seq_len=10, packing=True)
        batch = rows.take(np.arange(len(rows)))
        assert bytes(batch.targets[~batch.padding].tolist()) == expected


def test_sources_are_read_by_their_own_fields_and_mixed_by_weight(tmp_path, cache):
    (tmp_path / "a.txt").write_text("aaa\n\n" * 500)
    (tmp_path / "b.jsonl").write_bytes(samples.jsonl([{"body": "bbb", "text": "no"}] * 20))
    (tmp_path / "c.jsonl").write_bytes(samples.pairs([("cc", "d")] * 20))

    def mixed(*weights):
        entries = [{"path": "a.txt"}, {"path": "b.jsonl"}, {"path": "c.jsonl", **samples.PAIRS}, {"path": "unread"}]
        sources = [e | {"path": str(tmp_path / e["path"]), "weight": w} for e, w in zip(entries, weights, strict=True)]
        return prepare_corpus(DataConfig(sources=sources, field="body", packing=False), cache)

    assert mixed(0.1, 0.6, 0.3, 0).digest == mixed(2, 12, 6, 0).digest != mixed(1, 6, 4, 0).digest
    rows = Sampler(mixed(0.1, 0.6, 0.3, 0), split="train", seq_len=4, packing=False)
    batch = rows.take(rows.order(0, 0, 100))
    assert [int((batch.inputs[:, 0] == ord(letter)).sum()) for letter in "abc"] == [10, 60, 30]
    assert batch.counts == (400, 370)


def test_pairs_that_do_not_fit_in_a_row_are_counted_in_a_notice(corpus_of, monkeypatch):
    monkeypatch.setattr("raymoe.data.packing.AT_ONCE", 2)
    corpus = corpus_of(
        samples.pairs([*(("q", "a" * size) for size in (9, 1, 6, 7)), ("q" * 7, "a")]), "a.jsonl", **samples.PAIRS
    )
    assert not list(fit_notices(corpus, *corpus.parts, seq_len=11))
    (notice,) = fit_notices(corpus, *corpus.parts, seq_len=8)
    assert "data.path: 3 of 5 pairs are longer than model.seq_len=8" in notice
    assert "2 lose the end of the response. All fit in 11." in notice
