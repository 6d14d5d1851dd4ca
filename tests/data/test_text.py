import random

import pytest

from raymoe.config import ConfigError
from raymoe.data import text
from raymoe.data.text import ByteCounter, Extent
from tests.data import naive, samples

CLEAN = "One,\n  two. \n\n\tThré 語\n\n".encode()


@pytest.mark.parametrize("chunk", [1, 2, 3, 7, 1000])
def test_streaming_gives_the_naive_documents_wherever_chunks_end(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(text, "CHUNK", chunk)
    rng, file = random.Random(chunk), tmp_path / "text.txt"
    for _ in range(150):
        raw = naive.messy_text(rng, rng.randrange(30))
        file.write_bytes(raw)
        assert b"".join(text.read_text(Extent("data.path", file, 0, len(raw)), ByteCounter())) == b"".join(
            naive.documents(raw)
        ), raw


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + CLEAN,
        CLEAN.replace(b"\n", b"\r\n"),
        CLEAN.replace(b"\n", b"\r"),
        b"\n \n" + CLEAN.replace(b"\n\n", b"\n \t\n\n\n") + b"  ",
        CLEAN.rstrip(),
    ],
    ids=["bom", "crlf", "cr", "more blank lines", "no last newline"],
)
def test_how_a_file_was_saved_does_not_change_the_cache(corpus_of, saved):
    corpus = corpus_of(saved, documents="paragraph")
    assert b"".join(map(bytes, samples.cached_documents(corpus))) == CLEAN
    assert corpus.digest == corpus_of(CLEAN, documents="paragraph").digest


@pytest.mark.parametrize("chunk", [1, 3, 1000])
def test_a_file_is_one_document_as_it_was_written(corpus_of, monkeypatch, chunk):
    monkeypatch.setattr(text, "CHUNK", chunk)
    for clean in (b"a\n\n\n\nb\n", "\n \n\t語 \n \n".encode(), b"no last newline"):
        for saved in (clean, b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n")):
            assert samples.cached_documents(corpus_of(saved)) == [list(clean)]


def test_each_line_with_text_may_be_a_document(corpus_of):
    corpus = corpus_of(b"a b\r\n \n\n  c\nd", documents="line")
    assert samples.cached_documents(corpus) == [list(b"a b\n\n"), list(b"  c\n\n"), list(b"d\n\n")]


def test_auto_takes_paragraphs_only_where_rows_need_documents_and_no_eos_ends_them(corpus_of, tokenizer_folders):
    with_eos = {"tokenizer": tokenizer_folders["byte-level"]}
    for keys, expected in [
        ({}, "file"),
        ({"packing": False}, "paragraph"),
        ({"isolate_documents": True}, "paragraph"),
        ({"packing": False, **with_eos}, "file"),
    ]:
        corpus = corpus_of(CLEAN, **keys)
        assert (corpus.documents, corpus.holdout, corpus.too_long) == (expected, "tail", "auto")
        assert len(samples.cached_documents(corpus)) == (1 if expected == "file" else 2)


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (b"fine\r\n" * 40 + "café\n".encode("latin-1"), "line 41 has the stray byte 0xe9"),
        ("a\n語".encode()[:-1], "line 2 has the stray byte 0xe8"),
        (b"a\n\nb\0c", "line 3 has a NUL byte"),
        ("text".encode("utf-16"), "UTF-16"),
    ],
)
def test_a_file_that_is_not_text_is_refused_with_its_line(corpus_of, cache, monkeypatch, raw, cause):
    monkeypatch.setattr(text, "CHUNK", 16)
    with pytest.raises(ConfigError, match=rf"data\.path: .*text\.txt .*{cause}.*Save it as UTF-8"):
        corpus_of(raw)
    assert not cache.parent.exists()


def test_a_file_that_cannot_be_opened_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"data\.path: cannot read .*gone\.txt"):
        list(text.read_text(Extent("data.path", tmp_path / "gone.txt", 0, 1), ByteCounter()))
