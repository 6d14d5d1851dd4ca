import itertools
import struct

import numpy as np
import pytest

from raymoe.config import ConfigError, DataConfig
from raymoe.data import Sampler, bin_files, mapped_arrays, prepare_corpus
from raymoe.run.derived_keys import derive_keys
from tests.data import samples

IDS = np.random.default_rng(0).integers(3, 250, 200)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "int32", "int64"])
def test_shards_are_read_end_to_end_where_they_lie(tmp_path, cache, monkeypatch, dtype):
    monkeypatch.setattr(mapped_arrays, "OPEN_FILES", 2)
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "0.idx").write_bytes(b"\0\0")
    for number, shard in enumerate(np.split(IDS, [50, 50, 52, 53, 120])):
        shard.astype(dtype).tofile(tmp_path / "set" / f"{number}.BIN")
    corpus = prepare_corpus(DataConfig(path=str(tmp_path / "set"), bin_dtype=dtype, holdout="tail"), cache, vocab=250)
    for split, expected in (("train", IDS[1:176]), ("validation", IDS[181:])):
        rows = Sampler(corpus, split=split, seq_len=7, packing=True)
        batch = rows.take(np.arange(len(rows)))
        assert batch.targets[~batch.padding].tolist() == expected.tolist()
    assert sorted(file.name for file in cache.glob("*/*")) == ["ends.bin", "manifest.json"]
    (tmp_path / "set" / "2.BIN").unlink()
    with pytest.raises(ConfigError, match=r"2\.BIN is gone.*every worker must see it"):
        Sampler(corpus, split="train", seq_len=7, packing=True)


@pytest.mark.parametrize("packing", [True, False])
def test_documents_end_at_the_tokenizers_eos(corpus_of, tokenizer_folders, monkeypatch, packing):
    monkeypatch.setattr(bin_files, "TOKENS_AT_ONCE", 7)
    keys = {"tokenizer": tokenizer_folders["byte-level"], "packing": packing, "isolate_documents": packing}
    keys["holdout"] = "tail"
    text = corpus_of(samples.jsonl({"text": text} for text in samples.sentences(30)), "a.jsonl", **keys)
    raw = np.concatenate(samples.cached_documents(text)).astype("<u2").tobytes()
    tokens = corpus_of(raw, "a.bin", bin_dtype="uint16", **keys)
    assert tokens.digest == text.digest
    ours, theirs = (Sampler(each, split="train", seq_len=9, packing=packing).take(range(20)) for each in (tokens, text))
    np.testing.assert_equal(vars(ours), vars(theirs))


def test_ids_are_checked_against_the_vocabulary_also_when_cached(corpus_of):
    raw = np.append(IDS, 300).astype("<u2").tobytes()
    for _ in range(2):
        with pytest.raises(ConfigError, match=r"a\.bin has the token id 300, but model\.vocab=300\. .* at least 301"):
            corpus_of(raw, "a.bin", vocab=300, bin_dtype="uint16")
        corpus_of(raw, "a.bin", vocab=301, bin_dtype="uint16")


@pytest.mark.parametrize(
    ("raw", "keys", "message"),
    [
        (b"ab", {}, r"Set data\.bin_dtype to one of"),
        (b"abc", {"bin_dtype": "uint16"}, "3 bytes, which is no whole number of uint16"),
        (b"", {"bin_dtype": "uint16"}, "is empty"),
        (np.array([5, -100], "<i4").tobytes(), {"bin_dtype": "int32"}, "negative id -100"),
        ((IDS * 600).astype("<u4").tobytes(), {"bin_dtype": "uint16"}, "as wider tokens would"),
        (IDS.astype("<i8").tobytes(), {"bin_dtype": "uint16"}, "as wider tokens would"),
        (IDS.astype("<u2").tobytes(), {"bin_dtype": "uint32"}, r"or check data\.bin_dtype=uint32"),
        (b"PK\x03\x04weights.", {"bin_dtype": "uint16"}, "header of a zip archive"),
        (b"ab", {"bin_dtype": "uint8", "packing": False}, "only an EOS token can say"),
    ],
    ids=range(9),
)
def test_a_file_that_would_be_misread_is_refused(corpus_of, cache, raw, keys, message):
    with pytest.raises(ConfigError, match=message):
        corpus_of(raw, "a.bin", vocab=2**18, **keys)
    assert not cache.parent.exists()


def test_text_beside_ids_needs_a_named_tokenizer(tmp_path, cache):
    ids, text = str(tmp_path / "a.bin"), tmp_path / "held.txt"
    IDS.astype("<u2").tofile(ids)
    text.write_text("the king")
    for keys in (
        {"path": ids, "validation": str(text), "bin_dtype": "uint16"},
        {"sources": [{"path": ids, "bin_dtype": "uint16"}, {"path": str(text)}]},
    ):
        with pytest.raises(ConfigError, match=r"held\.txt is text.*Set data\.tokenizer"):
            prepare_corpus(DataConfig(**keys), cache)
        assert prepare_corpus(DataConfig(**keys, tokenizer="bytes"), cache).parts[0].manifest.tokens == len(IDS)


def write_megatron(prefix, documents, dtype):
    """Each document is a list of sequences, and each of those a list of ids."""
    sequences = [sequence for document in documents for sequence in document]
    sizes, code = [len(each) for each in sequences], {"uint16": 8, "int32": 4, "float32": 7}[dtype]
    offsets = [np.dtype(dtype).itemsize * before for before in itertools.accumulate([0, *sizes])][:-1]
    firsts = list(itertools.accumulate([0, *map(len, documents)]))
    layout = f"<QBQQ{len(sizes)}i{len(sizes)}q{len(firsts)}q"
    index = struct.pack(layout, 1, code, len(sizes), len(firsts), *sizes, *offsets, *firsts)
    prefix.with_suffix(".idx").write_bytes(b"MMIDIDX\0\0" + index)
    np.array([id_ for sequence in sequences for id_ in sequence], dtype).tofile(prefix.with_suffix(".bin"))


def ends_of(corpus):
    return np.fromfile(corpus.root / corpus.parts[0].folder / "ends.bin", "<i8").tolist()


@pytest.mark.parametrize("path", ["set", "set/m.bin", "set/m.idx", "set/m.*"])
@pytest.mark.parametrize("dtype", ["uint16", "int32"])
def test_megatrons_index_gives_the_type_and_the_ends(tmp_path, cache, capsys, dtype, path):
    (tmp_path / "set").mkdir()
    write_megatron(tmp_path / "set" / "m", [[IDS[:30]], [IDS[30:60]]], dtype)
    corpus = prepare_corpus(DataConfig(path=str(tmp_path / path), packing=False, holdout="tail"), cache)
    assert (corpus.parts[0].manifest.dtype, ends_of(corpus), capsys.readouterr().err) == (dtype, [30, 60], "")
    batch = Sampler(corpus, split="train", seq_len=29, packing=False).take([0, 1])
    assert batch.targets[~batch.padding].tolist() == [*IDS[1:30], *IDS[31:54]]
    for keys in ({"data.path": str(tmp_path / path)}, {"data.sources": [{"path": str(tmp_path / path)}]}):
        settled = derive_keys(keys)
        assert DataConfig.from_flat(settled).lacks_tokenizer and derive_keys(settled) == settled


@pytest.mark.parametrize("at_once", [1, 2, 100])
def test_megatrons_documents_may_have_many_sequences_or_none_and_lie_in_shards(tmp_path, cache, monkeypatch, at_once):
    monkeypatch.setattr(bin_files, "SEQUENCES_AT_ONCE", at_once)
    write_megatron(tmp_path / "a", [[], [IDS[:3], IDS[:4]], [[]], [IDS[:5]], [], [IDS[:1]], [[]]], "uint16")
    write_megatron(tmp_path / "b", [[IDS[:2]], [IDS[:2], IDS[:2]]], "uint16")
    config = DataConfig(path=str(tmp_path / "*.bin"))
    assert ends_of(prepare_corpus(config, cache)) == [7, 12, 13, 15, 19]
    write_megatron(tmp_path / "b", [[IDS[:2], IDS[:2]], [IDS[:2]]], "uint16")
    assert ends_of(prepare_corpus(config, cache)) == [7, 12, 13, 17, 19]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("type", r"data\.bin_dtype=uint16, but .*m\.idx says that its ids are int32"),
        ("cut m.bin", "it lists 30 ids, and the .bin has 29"),
        ("cut m.idx", r"m\.idx is cut short"),
        ("floats", "not an index of integer ids"),
        ("no index", r"n\.bin has no index"),
        ("two types", "holds ids of int32 and uint16"),
    ],
)
def test_an_index_that_is_contradicted_is_refused(tmp_path, cache, change, message):
    write_megatron(tmp_path / "m", [[IDS[:15]], [IDS[15:30]]], "float32" if change == "floats" else "int32")
    if change.startswith("cut"):
        (file := tmp_path / change.split()[1]).write_bytes(file.read_bytes()[:-4])
    if change in ("no index", "two types"):
        write_megatron(tmp_path / "n", [[IDS]], "uint16")
    if change == "no index":
        (tmp_path / "n.idx").unlink()
    with pytest.raises(ConfigError, match=message):
        prepare_corpus(DataConfig(path=str(tmp_path), bin_dtype="uint16" if change == "type" else None), cache)
