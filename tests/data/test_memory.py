import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

from raymoe.config import ConfigError, DataConfig
from raymoe.data import Sampler, prepare_corpus, record, text, tokenizing, training_order
from tests.data import samples

MB = 1 << 20


@pytest.mark.parametrize(
    "unit", [b"a\n\n", b"a line\n", b"x", b" ", b"\n"], ids=["documents", "document", "line", "indent", "blank lines"]
)
@pytest.mark.parametrize("documents", ["file", "paragraph"])
def test_building_holds_a_chunk_and_not_the_text(tmp_path, cache, monkeypatch, unit, documents):
    monkeypatch.setattr(text, "CHUNK", 8192)
    raw = unit * (4 * MB // len(unit)) + b"end\n\n"
    (tmp_path / "text.txt").write_bytes(raw)
    tracemalloc.start()
    try:
        corpus = prepare_corpus(DataConfig(path=str(tmp_path / "text.txt"), documents=documents), cache)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert corpus.parts[0].manifest.tokens == len(raw if documents == "file" else raw.lstrip(b"\n"))
    assert peak < MB


def traced_peak(function, *arguments):
    tracemalloc.start()
    try:
        function(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_json_array_is_never_held_whole(tmp_path, cache, monkeypatch):
    monkeypatch.setattr("raymoe.data.json_records.CHUNK", 8192)
    monkeypatch.setattr(tokenizing, "BATCH", 8192)
    (tmp_path / "a.json").write_bytes(b"[%s]" % b",".join([b'{"text": "%s"}' % (b"ship " * 400)] * 2000))
    assert traced_peak(prepare_corpus, DataConfig(path=str(tmp_path / "a.json")), cache) < MB


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "unit"), [("a.txt", b"the ship "), ("a.jsonl", b'{"text": "%s"}\n' % (b"ship " * 50))]
)
def test_a_tokenizer_is_given_a_batch_and_not_the_text(tmp_path, cache, monkeypatch, tokenizer_folders, name, unit):
    monkeypatch.setattr(text, "CHUNK", 8192)
    monkeypatch.setattr(tokenizing, "BATCH", 8192)
    (tmp_path / name).write_bytes(unit * (3 * MB // 2 // len(unit)))
    config = DataConfig(path=str(tmp_path / name), tokenizer=tokenizer_folders["byte-level"])
    assert traced_peak(prepare_corpus, config, cache) < MB


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.zst", "a.parquet"])
def test_a_record_over_the_limit_is_refused_without_being_read_whole(tmp_path, cache, monkeypatch, name):
    monkeypatch.setattr(record, "LARGEST_RECORD", 1000)
    huge = "x" * 8 * MB
    raw = (
        samples.parquet({"text": ["a", huge]}, row_group_size=1)
        if "parquet" in name
        else b'\n{"text": "%s"}' % huge.encode()
    )
    (tmp_path / name).write_bytes(samples.zstd(raw) if "zst" in name else raw)

    def refused():
        with pytest.raises(ConfigError, match=r"(line|row) 2: .*limit of 1,000"):
            prepare_corpus(DataConfig(path=str(tmp_path / name)), cache)

    assert traced_peak(refused) < MB


def resident_kb(folder):
    """For each mapping of a file in `folder`, how much of it is in this process's memory."""
    sizes, inside = [], False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        inside = inside or str(folder) in line
        if inside and line.startswith("Rss:"):
            sizes.append(int(line.split()[1]))
            inside = False
    return sizes


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("packing", "holdout"), [(True, "tail"), (False, "tail"), (False, "spread")])
def test_reading_keeps_neither_pages_nor_an_index(corpus_of, packing, holdout):
    corpus = corpus_of(b"some words\n\n" * 500_000, isolate_documents=True, holdout=holdout)
    tracemalloc.start()
    try:
        rows = Sampler(corpus, split="train", seq_len=8, packing=packing)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    rows.take(training_order(len(rows), 0, 0, 500))
    assert peak < corpus.parts[0].manifest.documents / 2
    assert max(resident_kb(corpus.root)) < 256


def test_text_needs_numpy_alone(tmp_path):
    script = """if True:
        import sys
        from raymoe.config import DataConfig
        from raymoe.data import Sampler, prepare_corpus
        from raymoe.data.tokenizer import load_tokenizer
        Sampler(prepare_corpus(DataConfig(path="text.txt"), "cache"), split="train", seq_len=4, packing=True).take([0])
        load_tokenizer(None).save("saved")
        load_tokenizer("saved")
        sys.exit(", ".join({"torch", "pyarrow", "tokenizers", "huggingface_hub"} & set(sys.modules)) or 0)"""
    (tmp_path / "text.txt").write_text("some words")
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
