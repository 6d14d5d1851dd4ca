import contextlib
import errno
import hashlib
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from raymoe.config import ConfigError, DataConfig
from raymoe.data import Corpus, Sampler, prepare, prepare_corpus, tokenize_here
from raymoe.data import cache as builder
from tests.data import samples

TEXT = b"first document\n\nsecond\none\n\n"


def folder_of(corpus):
    return corpus.root / corpus.parts[0].folder


def contents(corpus):
    return {file.name: file.read_bytes() for file in folder_of(corpus).iterdir()}


def test_the_cache_has_the_documented_format(corpus_of):
    files = contents(corpus_of(samples.pairs([("ab", "c"), ("d", "ef")]), "a.jsonl", **samples.PAIRS))
    tokens = b"abc\n\ndef\n\n"
    ends, responses = (a.to_bytes(8, "little") + b.to_bytes(8, "little") for a, b in [(5, 10), (2, 6)])
    assert json.loads(files.pop("manifest.json")) == {
        **dict.fromkeys(("skipped", "conversations", "spelling"), 0),
        **dict.fromkeys(("learned_digest", "conversations_digest")),
        "format": 2,
        "dtype": "uint8",
        "tokens": 10,
        "documents": 2,
        "largest_id": ord("f"),
        "tokens_digest": hashlib.sha256(tokens).hexdigest(),
        "ends_digest": hashlib.sha256(ends).hexdigest(),
        "responses_digest": hashlib.sha256(responses).hexdigest(),
        "reader": 2,
    }
    assert files == {"tokens.bin": tokens, "ends.bin": ends, "responses.bin": responses}


def test_a_corpus_opens_from_its_record_and_a_copy_of_its_files(corpus_of, tmp_path):
    (tmp_path / "held.txt").write_text("held out")
    corpus, mirror = corpus_of(TEXT, validation=str(tmp_path / "held.txt")), tmp_path / "mirror"
    assert [name.endswith("manifest.json") for name in corpus.files()] == [False] * 4 + [True] * 2
    for name, raw in samples.cached(corpus).items():
        (mirror / name).parent.mkdir(parents=True, exist_ok=True)
        (mirror / name).write_bytes(raw)
    shutil.rmtree(corpus.root)
    opened = Corpus.from_record(json.loads(json.dumps(corpus.record())), mirror)
    assert opened == pickle.loads(pickle.dumps(corpus)).at(mirror)
    assert Sampler(opened, split="validation", seq_len=4, packing=True).take([0]).inputs.tolist() == [list(b"held")]
    (mirror / corpus.files()[0]).write_bytes(TEXT.upper())
    with pytest.raises(ConfigError, match=r"tokens\.bin was altered"):
        builder.check_unaltered(opened.parts[0], mirror)
    for change in [{"weights": None}, {"parts": [{}]}]:
        with pytest.raises(ConfigError, match="damaged"):
            Corpus.from_record(corpus.record() | change, mirror)


def test_a_whole_cache_is_reused_without_writing_under_any_name(corpus_of, cache):
    first = corpus_of(TEXT)
    for path in (cache, folder_of(first)):
        os.utime(path, (0, 0))
    assert corpus_of(TEXT) == corpus_of(TEXT, "moved.txt") == first
    assert cache.stat().st_mtime == folder_of(first).stat().st_mtime == 0


def test_all_that_decides_the_tokens_is_in_the_key(corpus_of, tokenizer_folders):
    raw = samples.jsonl([{"text": "the ship", "question": "the king", "answer": "sails"}])
    corpora = [corpus_of(raw + b"and\n\n\nmore", documents=each) for each in ("file", "paragraph", "line")]
    corpora.append(corpus_of(raw.replace(b"ship", b"shop"), "a.jsonl"))
    for keys in [{}, {"field": "answer"}, samples.PAIRS, *({"tokenizer": each} for each in tokenizer_folders.values())]:
        corpora.append(corpus_of(raw, "a.jsonl", **keys))
    assert len(set(map(folder_of, corpora))) == len({corpus.digest for corpus in corpora}) == len(corpora)
    assert corpus_of(raw + b"and\n\n\nmore", documents="file", isolate_documents=True).digest != corpora[0].digest


def test_a_large_source_is_read_again_only_when_it_has_changed(corpus_of, tmp_path, cache, monkeypatch):
    monkeypatch.setattr(builder, "LARGE", len(TEXT))
    first, file = corpus_of(TEXT), tmp_path / "text.txt"
    with monkeypatch.context() as patch:
        patch.setattr(hashlib, "file_digest", lambda file, _: pytest.fail(f"{file} was read"))
        patch.setattr(builder.Content, "_read", lambda _: pytest.fail("the source was read"))
        assert prepare_corpus(DataConfig(path=str(file)), cache) == first
    before = file.stat()
    while file.stat().st_ctime_ns == before.st_ctime_ns:  # an edit that keeps the size and the time, as `cp -p` may
        file.write_bytes(TEXT.upper())
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert contents(prepare_corpus(DataConfig(path=str(file)), cache))["tokens.bin"] == TEXT.upper()


@pytest.mark.parametrize("name", ["tokens.bin", "ends.bin", "manifest.json"])
@pytest.mark.parametrize("damage", ["removed", "cut", "altered"])
@pytest.mark.parametrize("large", [1, 1 << 20])
def test_a_damaged_cache_is_rebuilt(corpus_of, cache, tmp_path, monkeypatch, name, damage, large):
    monkeypatch.setattr(builder, "LARGE", large)
    corpus = corpus_of(TEXT)
    whole, file = contents(corpus), folder_of(corpus) / name
    time.sleep(0.005)  # a file's times come from a coarse clock
    if damage == "removed":
        file.unlink()
    else:
        file.write_bytes(whole[name][:-5] if damage == "cut" else b"?" + whole[name][1:])
    assert contents(prepare_corpus(DataConfig(path=str(tmp_path / "text.txt")), cache)) == whole


@pytest.mark.parametrize(
    "change", [{"responses_digest": None}, {"learned_digest": "a"}, {"largest_id": "7"}, {"skipped": -1}]
)
def test_a_cache_whose_manifest_is_json_and_wrong_is_rebuilt(corpus_of, change):
    raw = samples.pairs([("a", "b"), ("c", "d")])
    corpus = corpus_of(raw, "a.jsonl", vocab=256, **samples.PAIRS)
    manifest = folder_of(corpus) / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    assert corpus_of(raw, "a.jsonl", vocab=256, **samples.PAIRS) == corpus


def test_a_newer_format_is_refused_and_kept(corpus_of):
    manifest = folder_of(corpus_of(TEXT)) / "manifest.json"
    manifest.write_text('{"format": 3}')
    with pytest.raises(ConfigError, match=r"format 3, but this raymoe reads up to 2\. Upgrade"):
        corpus_of(TEXT)
    assert manifest.read_text() == '{"format": 3}'


@pytest.mark.parametrize("moves", [0, 1, 2])
def test_a_build_that_is_cut_off_leaves_nothing_that_looks_whole(corpus_of, cache, monkeypatch, moves):
    allowed = [os.replace] * moves

    def replace(source, target):
        if not allowed:
            raise OSError(errno.ENOSPC, "No space left on device")
        allowed.pop()(source, target)

    with monkeypatch.context() as patch, pytest.raises(ConfigError, match=r"data\.cache: .*No space left"):
        patch.setattr(os, "replace", replace)
        corpus_of(TEXT)
    assert not list(cache.rglob("manifest.json"))
    assert contents(corpus_of(TEXT))["tokens.bin"] == TEXT


def test_a_killed_builders_files_never_look_whole_and_are_removed_but_a_live_ones_are_kept(corpus_of, tmp_path, cache):
    script = """if True:
        import os, sys
        from raymoe.config import DataConfig
        from raymoe.data import prepare_corpus, tokenize_here
        def until_killed(job):
            yield next(tokenize_here(job))
            os.kill(os.getpid(), 9)
        prepare_corpus(DataConfig(path="text.txt"), sys.argv[1], tokenize=until_killed)"""
    (tmp_path / "text.txt").write_bytes(TEXT)
    assert subprocess.run([sys.executable, "-c", script, cache], cwd=tmp_path).returncode == -signal.SIGKILL
    (killed,), live = list(tmp_path.glob(f"{builder.STAGING}*")), cache / f"{builder.STAGING}live"
    assert not list(tmp_path.rglob("manifest.json"))
    live.mkdir(parents=True)
    os.utime(killed, (0, 0))
    assert contents(corpus_of(TEXT))["tokens.bin"] == TEXT
    assert (killed.exists(), live.exists()) == (False, True)


def test_builders_that_race_get_the_same_whole_cache(tmp_path, cache, monkeypatch):
    (tmp_path / "text.txt").write_bytes(TEXT)
    barrier, replace = threading.Barrier(3, timeout=30), os.replace

    def replace_in_step(source, target):
        barrier.wait()
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_in_step)
    monkeypatch.setattr(prepare, "_ONE_AT_A_TIME", contextlib.nullcontext())  # as in separate processes
    with ThreadPoolExecutor(3) as pool:
        (corpus,) = set(pool.map(prepare_corpus, [DataConfig(path=str(tmp_path / "text.txt"))] * 3, [cache] * 3))
    assert list(cache.iterdir()) == [folder_of(corpus)]
    assert contents(corpus)["tokens.bin"] == TEXT


def test_a_corpus_that_changes_during_the_build_is_refused(tmp_path, cache):
    def while_it_grows(job):
        yield from tokenize_here(job)
        (tmp_path / "text.txt").write_bytes(TEXT + b"more")

    (tmp_path / "text.txt").write_bytes(TEXT)
    with pytest.raises(ConfigError, match="changed while it was read"):
        prepare_corpus(DataConfig(path=str(tmp_path / "text.txt")), cache, tokenize=while_it_grows)
    assert not cache.exists()


def test_a_bad_source_does_not_cost_the_work_on_those_before_it(tmp_path, cache):
    (tmp_path / "a.txt").write_bytes(TEXT)
    (tmp_path / "b.jsonl").write_text("{")
    with pytest.raises(ConfigError, match=r"data\.sources\[1\]: .*line 1"):
        prepare_corpus(DataConfig(sources=[{"path": str(tmp_path / name)} for name in ("a.txt", "b.jsonl")]), cache)
    prepare_corpus(DataConfig(path=str(tmp_path / "a.txt")), cache, tokenize=lambda job: pytest.fail("built again"))


def test_a_cache_folder_that_cannot_be_made_is_named(corpus_of, cache):
    cache.parent.write_text("a file")
    with pytest.raises(ConfigError, match=r"data\.cache: cannot write the tokens to .*run/tokens"):
        corpus_of(TEXT)
