import dataclasses
import gzip
import io
import json
import random

import pyarrow
import pyarrow.csv
import pytest

from raymoe.config import ConfigError, DataConfig
from raymoe.data import prepare_corpus, record, tokenize_here
from raymoe.data.tokenizing import split_extent
from tests.data import naive, samples

TEXTS = ["One,\n  two. ", "\tThré 語\u2028🙂", "x"]
CLEAN = samples.jsonl({"id": number, "text": text} for number, text in enumerate(TEXTS))


def table(delimiter):
    columns, sink = {"id": ['"1"', "2;", "3,"], "text": TEXTS}, io.BytesIO()
    pyarrow.csv.write_csv(pyarrow.table(columns), sink, pyarrow.csv.WriteOptions(delimiter=delimiter))
    return sink.getvalue()


CSV = table(",").replace(b'"text"', b"text")
FORMS = {
    "a.jsonl": CLEAN,
    "A.JSONL": CLEAN,
    "bom.jsonl": b"\xef\xbb\xbf" + CLEAN,
    "joined by cat.jsonl": b"".join(b"\xef\xbb\xbf" + line for line in CLEAN.splitlines(keepends=True)),
    "crlf.jsonl": CLEAN.replace(b"\n", b"\r\n"),
    "cr.jsonl": CLEAN.replace(b"\n", b"\r"),
    "blank lines.ndjson": b"\n" + CLEAN.replace(b"\n", b" \n\t\n\n "),
    "no last newline.jsonl": CLEAN.rstrip(),
    "empty records.jsonl": b'{"text": ""}\n' + CLEAN + b'{"text": " \\n"}\n',
    "escaped.json": "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode(),
    "odd neighbours.jsonl": CLEAN.replace(b'"id": 0', b'"id": %s, "s": "\\ud800", "n": NaN' % (b"9" * 5000)),
    "a.json.GZ": gzip.compress(b"\xef\xbb\xbf" + CLEAN),
    "members.jsonl.gz": gzip.compress(CLEAN[:20]) + gzip.compress(CLEAN[20:]),
    "frames.jsonl.zst": samples.zstd(CLEAN[:20]) + samples.zstd(CLEAN[20:]),
    "a.txt.gz": gzip.compress("".join(f"{text}\n\n" for text in TEXTS).encode()),
    "a.csv": CSV,
    "Excel.CSV": b"\xef\xbb\xbf" + CSV.replace(b"\n", b"\r\n").replace(b"text", b"Text "),
    "semicolons.csv": b"sep=;\n" + table(";"),
    "typed.csv": b"id, text\n" + "".join(f'1, "{text}"\n' for text in TEXTS).encode(),
    "empty rows.csv": b"\n,\n" + CSV + b",\n\n",
    "a.tsv.zst": samples.zstd(table("\t")),
    "a.Parquet": samples.parquet({"id": [[1], [2], []], "text": TEXTS}, row_group_size=2),
    "large.parquet": samples.parquet({"text": pyarrow.array(TEXTS, pyarrow.large_string())}),
    "dictionary.parquet": samples.parquet({"text": pyarrow.array(TEXTS).dictionary_encode()}),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_the_same_records_gives_the_same_documents(corpus_of, name):
    corpus = corpus_of(FORMS[name], name, documents="paragraph" if "txt" in name else "auto")
    assert samples.cached_documents(corpus) == [list(f"{text}\n\n".encode()) for text in TEXTS]


def test_a_record_is_one_document_whatever_it_holds(corpus_of):
    corpus = corpus_of(samples.jsonl([{"body": " a\r\n\n\nb\0"}]), "a.jsonl", field="body")
    assert samples.cached_documents(corpus) == [list(b" a\r\n\n\nb\0\n\n")]


def test_pairs_are_the_same_from_parquet_and_csv(corpus_of):
    table = samples.parquet({"answer": ["b", ""], "question": ["a", "c"]})
    lines = samples.pairs([("a", "b"), ("c", "")])
    forms = {"a.parquet": table, "a.jsonl": lines, "a.csv": b"answer,question\nb,a\n,c"}
    assert len({corpus_of(raw, name, **samples.PAIRS).digest for name, raw in forms.items()}) == 1


def test_a_space_inside_a_columns_name_costs_no_indent(corpus_of):
    corpus = corpus_of(b'"id","text","City, State, Zip"\n1,    def f(),x', "a.csv")
    assert samples.cached_documents(corpus) == [list(b"    def f()\n\n")]


@pytest.mark.parametrize("raw", [b'id\ttext\n1\t"a\n2\tb\n3\tc"\n', b'text\n"a\nb\nc"\n'])
def test_tsv_lines_that_may_be_one_row_or_several_are_refused(corpus_of, raw):
    with pytest.raises(ConfigError, match="line 2: quotes join it to line 4"):
        corpus_of(raw, "a.tsv")
    assert len(samples.cached_documents(corpus_of(raw, "a.csv"))) == 1
    assert samples.cached_documents(corpus_of(b'id\ttext\n1\t"a\nb"', "a.tsv")) == [list(b"a\nb\n\n")]


def test_a_csv_row_is_a_document(corpus_of):
    long = b"x" * 200_000
    corpus = corpus_of(b'id,text\n1,"a, b"\n2,c\n3,' + long, "e.csv")
    assert samples.cached_documents(corpus) == [list(text + b"\n\n") for text in (b"a, b", b"c", long)]


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (b"id,body\n1,a\n", "line 1: it must be the header, but has no column 'text'. Its columns are 'id', 'body'"),
        (b"\ntext,text\na,b\n", "line 2: .*several columns 'text'"),
        (b'id,text\n1,"a\nb"\n2,c, d\n', "line 4: it has 3 values, but the header has 2"),
        (b"id,text\n1,a\n2\n", "line 3: it has 1 values"),
        (b'id,text\n1,"cut\nshort', "line 2: it is not CSV"),
        (b'id,text\n1,"Hi," he said\n', "line 2: it is not CSV"),
        (b"id,text\n1,a\n2,caf\xe9\n", "line 3 has the stray byte"),
    ],
)
def test_a_bad_csv_file_is_reported_with_its_line_and_cause(corpus_of, raw, cause):
    with pytest.raises(ConfigError, match=rf"a\.csv.*{cause}"):
        corpus_of(raw, "a.csv")


@pytest.mark.parametrize(("suffix", "pack"), [("", bytes), (".gz", gzip.compress), (".zst", samples.zstd)])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "cut', r"line 5: it is not JSON \(Unterminated string starting at column 10\)"),
        (b'{"text": "a"} {"text": "b"}', r"line 5: it is not JSON \(Extra data"),
        (b'[{"text": "a"}]', "line 5: it is a list. Each line must be one whole object"),
        (b"{", "line 5: it is not JSON .* must be in an array"),
        (b'"a"', "line 5: it is a string"),
        (b'{"Text": "a", "id": 1}', r"line 5: it has no field 'text'\. Its fields are 'Text', 'id'\. Choose"),
        (b'{"text": null, "body": "a"}', "line 5: its field 'text' is null, not text. Its text fields are 'body'"),
        (b'{"text": 7}', "line 5: its field 'text' is a number"),
        (b'{"text": ["a"]}', "line 5: its field 'text' is a list"),
        (b'{"text": "a\\ud83d"}', r"line 5: its field 'text' has the lone surrogate \\ud83d"),
        (b'{"text": "caf\xe9"}', "line 5 has the stray byte 0xe9"),
        (b"\0\0\0", "line 5 has a NUL byte"),
        pytest.param(b'{"text": "a", "b": ' + b"[" * 200_000, "line 5: it is nested too deeply", id="deep"),
    ],
)
def test_a_bad_line_is_reported_with_its_file_line_and_cause(corpus_of, cache, suffix, pack, line, cause):
    with pytest.raises(ConfigError, match=rf"^data\.path: .*a\.jsonl{suffix}.*{cause}"):
        corpus_of(pack(CLEAN + b"\r\n" + line + b"\n" + CLEAN), f"a.jsonl{suffix}")
    assert not cache.parent.exists()


def test_a_record_may_reach_the_limits(corpus_of, monkeypatch):
    line = b'{"text": "a", "b": %s}' % (b"[" * 499 + b"]" * 499)
    monkeypatch.setattr(record, "LARGEST_RECORD", len(line))
    assert len(samples.cached_documents(corpus_of(line + b"\r\n" + line, "a.jsonl"))) == 2
    with pytest.raises(ConfigError, match="line 1: it is longer than the limit"):
        corpus_of(line + b" \n", "a.jsonl")


@pytest.mark.parametrize(("name", "pack"), [("a.jsonl.gz", gzip.compress), ("a.txt.zst", samples.zstd)])
@pytest.mark.parametrize("damage", ["halved", "no last byte", "not packed"])
def test_a_damaged_archive_is_refused(corpus_of, name, pack, damage):
    raw = samples.jsonl({"text": text} for text in samples.sentences(2000))
    damaged = {"halved": pack(raw)[: len(pack(raw)) // 2], "no last byte": pack(raw)[:-1], "not packed": raw}[damage]
    with pytest.raises(ConfigError, match=rf"{name} is cut short, damaged or not \w+, at or after line \d+"):
        corpus_of(damaged, name)


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (samples.parquet({"text": ["a", "b", "c", None]}, row_group_size=2), "row 4: its column 'text' is null"),
        (samples.parquet({"body": ["a"], "id": [1]}), "no column 'text'. Its columns are 'body', 'id'"),
        (samples.parquet({"text": [1], "body": ["a"]}), "'text' is int64, not text. Its text columns are 'body'"),
        (samples.parquet({"text": pyarrow.array([b"a", b"\xe9"]).view(pyarrow.string())}), "row 2: .* byte 0xe9"),
        (samples.parquet({"text": ["a", "b" * 101]}), "row 2: .*over the limit of 100 characters"),
        (samples.parquet({"text": ["a"]})[:-9], "is cut short, damaged or not Parquet"),
        (samples.parquet({"text": pyarrow.array([], pyarrow.string())}), "is empty"),
    ],
    ids=["null", "missing", "number", "not UTF-8", "long", "cut", "empty"],
)
def test_a_bad_parquet_file_is_reported_with_its_row_and_cause(corpus_of, monkeypatch, raw, cause):
    monkeypatch.setattr(record, "LARGEST_RECORD", 100)
    with pytest.raises(ConfigError, match=rf"a\.parquet.*{cause}"):
        corpus_of(raw, "a.parquet")


def in_extents_of(size):
    def spread(job):
        extents = [part for extent in job.extents for part in split_extent(extent, size, job.documents, job.tokenizer)]
        assert len(extents) > 1
        for extent in extents:
            yield from tokenize_here(dataclasses.replace(job, extents=(extent,)))

    return spread


@pytest.mark.parametrize("size", [20, 200])
@pytest.mark.parametrize("name", ["file.txt", "paragraph.txt", "line.txt", "a.jsonl", "a.parquet"])
def test_a_file_gives_the_same_cache_however_it_is_split(
    corpus_of, tmp_path, tokenizer_folders, monkeypatch, name, size
):
    monkeypatch.setattr("raymoe.data.tokenizing.SEARCHED_AT_ONCE", 199)
    texts, tokenizer = samples.sentences(40), tokenizer_folders["prefixed"]
    raw = {
        "txt": naive.messy_text(random.Random(size), 600) + "\n\n\ufeffa mark that is text".encode(),
        "jsonl": samples.jsonl({"text": text} for text in texts).replace(b"}\n", b"}\r\n\n"),
        "parquet": samples.parquet({"text": texts}, row_group_size=7),
    }[name.split(".")[1]]
    if name == "file.txt":  # a cut needs a gap between words
        raw = "\n\n\n".join(texts).replace("\n", "\r\n").encode()
    keys = {"tokenizer": tokenizer, "documents": name.removesuffix(".txt") if "txt" in name else "auto"}
    whole, config = corpus_of(raw, name, **keys), DataConfig(path=str(tmp_path / name), **keys)
    assert samples.cached(prepare_corpus(config, tmp_path / "split", tokenize=in_extents_of(size))) == samples.cached(
        whole
    )


@pytest.mark.parametrize("bad", [b"{", b"\xe9"])
def test_a_later_span_reports_the_line_in_the_file(tmp_path, cache, bad):
    (tmp_path / "a.jsonl").write_bytes(CLEAN.replace(b"\n", b"\r\n") * 10 + bad)
    with pytest.raises(ConfigError, match=r"line 31\b"):
        prepare_corpus(DataConfig(path=str(tmp_path / "a.jsonl")), cache, tokenize=in_extents_of(100))
