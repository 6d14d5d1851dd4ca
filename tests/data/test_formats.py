"""JSON arrays, Arrow, datasets, nested fields, shards with headers, compression, and skipping bad records."""

import bz2
import gzip
import io
import json
import lzma
import random
import struct

import numpy as np
import pyarrow
import pyarrow.feather
import pytest

from raymoe.config import ConfigError, DataConfig
from raymoe.data import Sampler, prepare_corpus
from raymoe.data.cache import check_unaltered
from raymoe.run.derived_keys import derive_keys
from tests.data import samples

TEXTS = ["One,\n  two]. ", 'Thré "語"🙂\\', "x"]
RECORDS = [{"id": -1.5e10, "text": text, "ok": [True, None]} for text in TEXTS]
LINES, ARRAY = samples.jsonl(RECORDS), json.dumps(RECORDS, indent=2).encode()
IDS = np.arange(300) * 7 % 251


def documents(*texts):
    return [list(f"{text}\n\n".encode()) for text in texts]


def npy(array):
    np.save(sink := io.BytesIO(), array)
    return sink.getvalue()


def feather(records, **options):
    pyarrow.feather.write_feather(pyarrow.Table.from_pylist(records), sink := io.BytesIO(), **options)
    return sink.getvalue()


def zstd_frame(raw, window_log):
    """One raw block under a window of that size, as `zstd --long` declares it for a pipe."""
    return b"\x28\xb5\x2f\xfd\0" + bytes([(window_log - 10) << 3]) + (len(raw) << 3 | 1).to_bytes(3, "little") + raw


def llmc(ids, magic=20240520, version=1, dtype="<u2"):
    return struct.pack("<3i1012x", magic, version, len(ids)) + ids.astype(dtype).tobytes()


FORMS = {
    "a.json": ARRAY,
    "one line.JSON": json.dumps(RECORDS).encode(),
    "windows.json": b"\xef\xbb\xbf\r\n" + ARRAY.replace(b"\n", b"\r\n") + b"\r\n\r\n",
    "misnamed.jsonl": ARRAY,
    "a.json.gz": gzip.compress(ARRAY),
    "a.feather": feather(RECORDS, chunksize=2),
    "long.jsonl.zst": zstd_frame(LINES, 31),
    "pzstd.jsonl.zst": b"\x50\x2a\x4d\x18\4\0\0\0size" + samples.zstd(LINES),
    "padded.jsonl.gz": gzip.compress(LINES) + bytes(512),
    "a.jsonl.xz": lzma.compress(LINES[:20]) + lzma.compress(LINES[20:]),
    "a.jsonl.bz2": bz2.compress(LINES[:20]) + bz2.compress(LINES[20:]),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_the_same_records_gives_the_same_documents(corpus_of, name):
    assert samples.cached_documents(corpus_of(FORMS[name], name)) == documents(*TEXTS)


@pytest.mark.parametrize("name", ["a.jsonl.xz", "a.jsonl.bz2", "a.feather"])
def test_a_file_that_is_cut_short_is_refused(corpus_of, name):
    with pytest.raises(ConfigError, match="is cut short, damaged or not"):
        corpus_of(FORMS[name][:-9], name)


@pytest.mark.parametrize(("name", "pack"), [("a.jsonl.xz", lzma.compress), ("a.jsonl.bz2", bz2.compress)])
@pytest.mark.parametrize("chunk", [1, 1 << 18])
def test_no_stream_after_the_first_is_lost_in_silence(corpus_of, monkeypatch, name, pack, chunk):
    """pbzip2 and `cat` make several, and xz may pad them."""
    monkeypatch.setattr("raymoe.data.text.CHUNK", chunk)
    stream = pack(LINES)
    assert samples.cached_documents(corpus_of((stream + bytes(8)) * 2 + stream, name)) == documents(*TEXTS * 3)
    for at in 0, 40:
        with pytest.raises(ConfigError, match="is cut short, damaged or not"):
            corpus_of(stream + stream[:at] + b"?" + stream[at + 1 :] + stream, name)


def test_a_bad_offset_in_an_arrow_file_does_not_abort_the_process(corpus_of):
    raw = feather([{"text": text} for text in ("ab", "cd", "ef")], compression="uncompressed")
    with pytest.raises(ConfigError, match="is cut short, damaged or not Arrow"):
        corpus_of(raw.replace(struct.pack("<4i", 0, 2, 4, 6), struct.pack("<4i", 0, 5, 4, 6)), "a.feather")


def test_a_parquet_column_whose_name_is_damaged_is_refused(corpus_of):
    raw = samples.parquet({"text": TEXTS}, store_schema=False).replace(b"text", b"te\xf8t")
    with pytest.raises(ConfigError, match="is cut short, damaged or not Parquet"):
        corpus_of(raw, "a.parquet")


def test_a_npy_header_that_numpy_cannot_parse_is_refused(corpus_of):
    with pytest.raises(ConfigError, match=r"a\.npy cannot be read as tokens"):
        corpus_of(npy(IDS).replace(b"), }", b"   }"), "a.npy")


@pytest.mark.parametrize("seed", range(8))
def test_an_array_gives_what_json_loads_however_it_is_read_in_parts(corpus_of, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr("raymoe.data.json_records.CHUNK", rng.randint(1, 40))
    records = [rng.choice(RECORDS) | {"n": rng.random()} for _ in range(30)]
    raw = json.dumps(records, indent=rng.choice([None, 0, 20]), ensure_ascii=seed % 2).encode()
    assert samples.cached_documents(corpus_of(raw, "a.json")) == documents(*(each["text"] for each in records))


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (b'[\n{"text": "a"},\n{"text":\n "b",}\n]', r"line 4: record 2 is not JSON \(Expecting"),
        (b'[{"text": "a"}\n{"text": "b"}]', "line 2: it is not JSON: '{' comes after record 1"),
        (b'[{"text": "a"}', "the end of the file comes after record 1"),
        (b'[{"text": "a', r"record 1 is not JSON \(Unterminated string\)"),
        (b'[{"text": "a"}]\n[]', "line 2: more follows the array"),
        (b'[{"text": "a"},\n"b"]', "line 2, record 2: it is a string"),
        (b'[{"text": "' + b"a" * 300 + b'"}]', "longer than the limit of 100"),
        (b"[]", "is empty"),
    ],
)
def test_a_bad_array_is_reported_with_its_line(corpus_of, monkeypatch, raw, cause):
    monkeypatch.setattr("raymoe.data.json_records.CHUNK", 16)
    monkeypatch.setattr("raymoe.data.record.LARGEST_RECORD", 100)
    with pytest.raises(ConfigError, match=cause):
        corpus_of(raw, "a.json")


def test_nested_fields_are_reached_by_dots_and_indices(corpus_of):
    records = [{"a": {"b": [{"c": "first"}, {"c": "last"}]}, "x.y": "dotted"}]
    forms = {"a.jsonl": samples.jsonl(records), "a.arrow": feather(records)}
    forms["a.parquet"] = samples.parquet(pyarrow.Table.from_pylist(records))
    for name, raw in forms.items():
        for field, text in {"a.b.0.c": "first", "a.b[-1].c": "last", "x.y": "dotted"}.items():
            assert samples.cached_documents(corpus_of(raw, name, field=field)) == documents(text)
        for field, cause in {"a.b.2.c": "'a.b' is a list of 2", "a.d": "The fields of 'a' are 'b'"}.items():
            with pytest.raises(ConfigError, match=cause):
                corpus_of(raw, name, field=field)


def texts_of(corpus):
    """Of what trains, and of what validates."""
    return [(corpus.root / part.folder / "tokens.bin").read_text().split() for part in corpus.all_parts]


@pytest.mark.slow
def test_what_datasets_saves_and_loads_is_read_by_its_splits(tmp_path, cache, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf")
    splits = {"train": ["a", "b", "c"], "test": ["d", "e"]}
    saved = datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": each}) for name, each in splits.items()})
    saved.save_to_disk(tmp_path / "saved", num_shards={"train": 2, "test": 1})
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"text": "mapped"})  # leaves its result in the folder
    assert list(tmp_path.glob("saved/train/cache-*.arrow"))
    assert texts_of(prepare_corpus(DataConfig(path=str(tmp_path / "saved")), cache)) == [*splits.values()]

    (tmp_path / "repo").mkdir()
    for name, text in {"one": "a", "two": "b", "three": "c"}.items():
        (tmp_path / "repo" / f"{name}.jsonl").write_bytes(samples.jsonl([{"text": text}]))
    (tmp_path / "repo" / "README.md").write_text(
        "---\nconfigs:\n- {config_name: small, data_files: [{split: train_sft, path: one.jsonl},"
        " {split: test_sft, path: two.jsonl}]}\n- {config_name: large, data_files: three.jsonl}\n---\n"
    )
    monkeypatch.chdir(tmp_path)
    assert texts_of(prepare_corpus(DataConfig(path="hf:./repo:small#train_sft").absolute(), cache)) == [["a"], ["b"]]
    for path, cause in {"./repo:small": "one of train_sft, test_sft", "./repo": "large", "a/b": "no revision"}.items():
        with pytest.raises(ConfigError, match=cause):
            prepare_corpus(DataConfig(path=f"hf:{path}"), cache)

    asked, load = [], datasets.load_dataset
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *a, **k: asked.append((*a, k["revision"])) or load("repo", a[1])
    )
    assert texts_of(prepare_corpus(DataConfig(path="hf:owner/name:large@1a2b"), cache)) == [["c"]]
    assert asked == [("owner/name", "large", "1a2b")]


SHARDS = {
    "a.npy": lambda ids: npy(ids.astype(np.uint16)),
    "wide.NPY": lambda ids: npy(ids),
    "gpt2.bin": llmc,
    "llama.bin": lambda ids: llmc(ids, 20240801, 7, "<u4"),
}


@pytest.mark.parametrize("name", SHARDS)
def test_shards_with_headers_are_read_in_place_with_no_key(tmp_path, cache, name):
    for part, ids in {"train_0": IDS[:100], "train_1": IDS[:0], "train_2": IDS[100:], "val_0": IDS[:9]}.items():
        (tmp_path / f"{part}_{name}").write_bytes(SHARDS[name](ids))
    corpus = prepare_corpus(DataConfig(path=str(tmp_path / f"*{name}")), cache, vocab=256)
    for split, ids in ("train", IDS), ("validation", IDS[:9]):
        batch = Sampler(corpus, split=split, seq_len=len(ids) - 1, packing=True).take(np.array([0]))
        assert [*batch.inputs[0], batch.targets[0, -1]] == ids.tolist()
    check_unaltered(corpus.parts[0], cache, shards=True)
    assert derive_keys({"data.path": str(tmp_path / f"*{name}")})["data.bin_dtype"] == corpus.parts[0].dtype.name


@pytest.mark.parametrize(
    ("raw", "keys", "cause"),
    [
        (llmc(IDS)[:-2], {}, "lists 300 ids, and 299 follow"),
        (llmc(IDS, version=2), {}, "llm.c's version 2"),
        (llmc(IDS), {"bin_dtype": "uint32"}, "its ids are uint16, not uint32"),
        (npy(IDS.astype(float)), {}, "its type is float64"),
        (npy(IDS.astype(object)), {}, "its type is object"),
        (npy(IDS.astype(">u2")), {}, "little-endian"),
        (npy(IDS.reshape(3, -1)), {}, r"its shape is \(3, 100\)"),
        (npy(IDS)[:40], {}, "cannot be read as tokens"),
        (IDS.tobytes(), {}, r"Set data\.bin_dtype"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_shard_that_would_be_misread_is_refused(corpus_of, raw, keys, cause):
    with pytest.raises(ConfigError, match=cause):
        corpus_of(raw, "a.npy", **keys)


BAD = {
    "a.jsonl": (b'{"text": "a"}\n{"text\n{"text": "\xe9"}\n{"text": "b"}', ["line 2", "line 3"]),
    "a.json": (b'[{"text": "a"},\n7,\n{},\n{"text": "b"}]', ["line 2", "line 3"]),
    "a.csv": (b"id,text\n1,a\n2,x,y\n3,\xe9\n4,b", ["line 3", "line 4"]),
    "a.parquet": (samples.parquet({"text": [None, "a", "b", None]}), ["row 1", "row 4"]),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_records_are_skipped_up_to_the_limit_and_each_is_reported_at_each_start(corpus_of, capsys, name):
    raw, places = BAD[name]
    for _ in ("built", "cached"):
        with pytest.raises(ConfigError, match=rf"{places[1]}\b.*one bad record more than data\.max_bad_records=1"):
            corpus_of(raw, name, max_bad_records=1)
        capsys.readouterr()
        assert samples.cached_documents(corpus_of(raw, name, max_bad_records=2)) == documents("a", "b")
        assert [line.split(", ")[1].split(":")[0] for line in capsys.readouterr().err.splitlines()] == places
    with pytest.raises(ConfigError, match=places[0]):
        corpus_of(raw, name)


def test_the_limit_is_for_all_sources_together(tmp_path, cache):
    for name in ("a.jsonl", "a.csv"):
        (tmp_path / name).write_bytes(BAD[name][0])
    sources = [{"path": str(tmp_path / name)} for name in ("a.jsonl", "a.csv")]
    with pytest.raises(ConfigError, match=r"a\.csv, line 4"):
        prepare_corpus(DataConfig(sources=sources, max_bad_records=3), cache)
