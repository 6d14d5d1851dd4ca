import os
import shutil
from pathlib import Path

import pytest

from raymoe.config import ConfigError, DataConfig
from raymoe.data import Sampler, prepare_corpus
from raymoe.data.files import find_files
from tests.data import samples


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)


def make_records(*names):
    make(*names)
    for name in names:
        Path(name).write_bytes(samples.jsonl([{"text": name}]))


def texts(**keys):
    corpus = prepare_corpus(DataConfig(**keys), Path("cache"))
    return [bytes(document).decode().strip() for document in samples.cached_documents(corpus)]


def found(path, cache="cache"):
    return [str(file) for file in find_files(path, Path(cache))]


@pytest.mark.parametrize("path", ["my text", "my text/*", "my text/**", "my text/**/*.txt"])
def test_folders_and_globs_give_visible_files_once_in_sorted_order(path):
    make("my text/z.txt", "my text/b/c.txt", "my text/a.txt", "my text/.DS_Store", "my text/.git/notes.txt")
    assert found(path) == ["my text/a.txt", "my text/b/c.txt", "my text/z.txt"]


def test_an_existing_path_is_not_read_as_a_glob():
    make("part[1].txt", "part1.txt")
    assert found("part[1].txt") == ["part[1].txt"]
    assert found("part[12].txt") == ["part1.txt"]


@pytest.mark.parametrize("pattern", ["*.txt", "**/a.txt"])
def test_a_glob_works_from_a_folder_whose_name_looks_like_one(tmp_path, monkeypatch, pattern):
    make("set [v2]/a.txt", "set 2/a.txt")
    monkeypatch.chdir("set [v2]")
    assert found(DataConfig(path=pattern).absolute().path) == [str(tmp_path / "set [v2]/a.txt")]


def test_links_are_followed_but_not_in_circles():
    make("text/a.txt", "elsewhere/b.txt")
    os.symlink("../elsewhere", "text/linked")
    os.symlink(".", "text/self")
    assert found("text") == ["text/a.txt", "text/linked/b.txt"]


@pytest.mark.parametrize("path", [".", "**/*", "**/*.txt"])
def test_caches_and_runs_inside_the_corpus_are_left_out(path):
    make("a.txt", "cache/key/b.txt", "runs/first/run.json", "runs/first/logs/c.txt", "runs/notes.txt")
    make("runs/grid/sweep.json", "runs/grid/tokens/key/tokens.bin")
    assert found(path) == ["a.txt", "runs/notes.txt"]


def test_a_run_is_refused_as_a_corpus_but_a_file_named_inside_it_is_read():
    make("old/run.json", "old/text/a.txt")
    assert find_files("old/text/a.txt", Path("cache")) == [Path("old/text/a.txt")]
    with pytest.raises(ConfigError, match=r"run folder .*old \(it holds run\.json\)"):
        found("old")


def test_the_default_corpus_is_the_standard_library():
    assert Path(os.__file__).resolve() in [file.resolve() for file in find_files(None, Path("cache"))]


def test_the_end_of_a_file_ends_a_document():
    make("text/a", "text/b")
    Path("text/ab").write_text(" \n")
    Path("text/c").touch()
    corpus = prepare_corpus(DataConfig(path="text"), Path("cache"))
    assert samples.cached_documents(corpus) == [list(b"text/a\n\n"), list(b"text/b")]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("absent.txt", r"data\.path=absent\.txt matches no file"),
        ("*.json", r"data\.path=\*\.json matches no file"),
        ("hidden", r"data\.path=hidden holds no files"),
        ("blank.txt", r"data\.path=blank\.txt is empty"),
        ("dangling", r"data\.path: cannot read dangling"),
        ("pipe", r"data\.path: cannot read pipe"),
    ],
)
def test_a_path_without_text_is_refused_and_leaves_nothing(path, message):
    make("hidden/.keep")
    Path("blank.txt").write_bytes(b"\xef\xbb\xbf \r\n\n\t")
    os.symlink("nowhere", "dangling")
    os.mkfifo("pipe")
    with pytest.raises(ConfigError, match=message):
        prepare_corpus(DataConfig(path=path), Path("run/tokens"))
    assert not Path("run").exists()


def test_what_lies_beside_shards_is_left_out_and_named(capsys):
    make("set/README.md", "set/LICENSE", "set/_SUCCESS", "set/dataset_info.json", "set/_temporary/0/part.jsonl")
    make_records("set/data/a.jsonl", "set/data/b.JSON", "set/license-plates.jsonl")
    assert texts(path="set") == ["set/data/a.jsonl", "set/data/b.JSON", "set/license-plates.jsonl"]
    assert "not data: set/LICENSE, set/README.md, set/_SUCCESS and 2 more" in capsys.readouterr().err


def test_among_text_a_readme_is_text():
    make("notes/README.md", "notes/__init__.py", "notes/config.json", "notes/z.txt")
    assert texts(path="notes") == ["notes/README.md", "notes/__init__.py", "notes/z.txt"]


def test_a_shard_with_a_companions_name_is_read_when_it_is_named():
    make_records("set/index.json")
    assert texts(path="set/index.json") == ["set/index.json"]


@pytest.mark.parametrize("other", ["notes.txt", "part-0", "tokens.bin"])
def test_a_folder_of_two_kinds_is_refused(other):
    make("set/a.jsonl", f"set/{other}")
    with pytest.raises(ConfigError, match=rf"holds both JSONL \(set/a\.jsonl\) and \w+ \(set/{other}\)\. Choose"):
        texts(path="set")


def splits(path="set", **keys):
    """The files that are trained on, and those that are validated on whole. Each file holds its own name."""
    corpus = prepare_corpus(DataConfig(path=path, **keys), Path("cache"), training=True)
    return [
        [name[4:] for part in parts for name in Path("cache", part.folder, "tokens.bin").read_text().split()]
        for parts in (corpus.parts, corpus.validation)
    ]


@pytest.mark.parametrize(
    ("train", "validation", "unread"),
    [
        ("train.jsonl", "test.jsonl", ""),
        ("TRAIN.JSONL", "Dev.jsonl", "Test.jsonl"),
        ("data/train-0-of-2-9f3a.jsonl data/train-1-of-2-c0de.jsonl", "data/validation-0-of-1-77ab.jsonl", ""),
        ("train/a.jsonl train/test_cases.jsonl", "test/a.jsonl", ""),
        ("de/c4-train.0.json en/c4-train.0.json", "de/c4-validation.0.json en/c4-validation.0.json", ""),
        ("split=train/part-0.jsonl", "split=eval/part-0.jsonl", ""),
        ("trainSet.jsonl", "test_hard.jsonl", ""),
        ("web.jsonl", "valid.jsonl", "test.jsonl"),
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw README.md prepare.py"),
        ("train_big.txt", "test_small.txt", "README.md"),
        ("stories_train_10M.txt", "stories_valid.txt", ""),
        *((f"train.{suffix}", f"test.{suffix}", "") for suffix in ("md", "tex", "sql", "cs")),
        ("train/a.md", "test/b.md", "prepare.py"),
        ("data/train/a.md", "data/test/b.md", "README.md"),
        ("de/train/a.md en/train/a.md", "de/test/b.md en/test/b.md", ""),
        *(("train.jsonl", f"{name}.jsonl", "") for name in ("held_out", "Hold-Out", "evals", "val_from_train")),
        *(("train.en", name, "") for name in ("devtest.en", "newstest2014.en", "tst2013.en")),
        ("eng.train", "eng.testa eng.testb", ""),
        ("corpus.jsonl", "corpus_test.jsonl", ""),
        ("corpus.md", "corpus.val.md", ""),
        ("a.txt b.txt corpus.txt", "corpus.val.txt", ""),
        ("arxiv/a.jsonl books.jsonl c4/c4-train.0.json wiki/web_dev.jsonl", "c4/c4-validation.0.json", ""),
        ("c4/train.json raw/news.jsonl wiki/all.jsonl", "c4/test.json", ""),
        ("c4-train.0.json wiki.jsonl", "c4-validation.0.json", ""),
        (" ".join(["Software.txt Software_testing.txt Train.txt", *(f"a{n}.txt" for n in range(10, 60))]), "", ""),
        ("books.jsonl dog_training.jsonl news.jsonl web_dev.jsonl", "", ""),
        ("a.go a_test.go", "", ""),
        ("a.md dev/b.md testing.md", "", ""),
        ("train.txt", "test.txt", "download.py prepare.py tokenise.py"),
        ("emma.txt the_night_train.txt", "test.txt", ""),
        ("train/a.py train/test_a.py", "test/b.py", "README.md"),
        ("test_foo.py train.py", "", ""),
        ("model.py test.py train.py", "", ""),
        ("setup.py test/a.py test/a.txt train/b.py", "", ""),
        ("a_test_of_time.txt emma.txt the_night_train.txt", "", ""),
        ("dev_blogs.jsonl latest.jsonl", "", ""),
        ("extra.jsonl train.jsonl", "", ""),
        ("test-0.jsonl test-1.jsonl", "", ""),
    ],
)
def test_a_folder_trains_on_its_training_split_alone(train, validation, unread):
    for name in f"{train} {validation} {unread}".split():
        (make_records if "json" in name.lower() else make)(f"set/{name}")
    assert splits() == splits("set/**") == [train.split(), validation.split()]


@pytest.mark.parametrize(
    "names",
    [
        "all.jsonl test.jsonl train.jsonl",
        "plays.txt train.txt val.txt",
        "notes.txt test/a.md train/a.md",
        "all.jsonl test.jsonl",
        "c4.jsonl c4/test.jsonl c4/train.jsonl",
        "raw/a.jsonl test/a.jsonl train/a.jsonl",
        "train_val.jsonl train.jsonl val.jsonl",
    ],
)
def test_a_file_that_may_hold_the_held_out_text_is_refused_unless_names_mean_nothing(names):
    for name in names.split():
        (make_records if "json" in name else make)(f"set/{name}")
    with pytest.raises(ConfigError, match=rf": set/{names.split()[0]} is in no split.*data\.splits=false"):
        splits()
    trained, validated = splits(splits=False)
    assert (sorted(trained), validated) == (sorted(names.split()), [])


def test_a_validation_split_is_all_that_is_held_out_of_its_source(tmp_path):
    Path("ids").mkdir()
    for name, content in {"train.bin": b"t" * 41, "val.bin": b"vvv", "meta.pkl": b"", "input.txt": b"tv"}.items():
        Path("ids", name).write_bytes(content)
    Path("b.txt").write_text("b" * 40)
    sources = [{"path": "ids", "bin_dtype": "uint8"}, {"path": "b.txt"}]
    corpus = prepare_corpus(DataConfig(sources=sources, tokenizer="bytes"), Path("cache"), training=True)
    for split, expected in (("train", b"t" * 40 + b"b" * 35), ("validation", b"vvbbb")):
        rows = Sampler(corpus, split=split, seq_len=5, packing=True)
        batch = rows.take(range(len(rows)))
        assert bytes(batch.targets[~batch.padding].tolist()) == expected


def test_what_the_user_names_is_read_but_never_as_both_splits():
    make_records("set/train.jsonl", "set/val.jsonl", "set/test.jsonl")
    assert splits("set/test.jsonl") == [["test.jsonl"], []]
    assert splits(validation="./set/test*") == [["train.jsonl"], ["test.jsonl"]]
    assert splits(validation="set") == splits("set/train.jsonl", validation="set") == [["train.jsonl"], ["val.jsonl"]]
    shutil.copy("set/val.jsonl", "copy.jsonl")
    make_records("more.jsonl")
    assert splits("[cm]o*.jsonl", validation="set/val.jsonl") == [[".jsonl"], ["val.jsonl"]]
    Path("crlf.jsonl").write_bytes(Path("copy.jsonl").read_bytes().replace(b"\n", b"\r\n"))
    pair = {"prompt_field": "q", "response_field": "text"}
    for path, keys, message in [
        ("set/val.jsonl", {"validation": "set/val.jsonl"}, r"has no file that is not in data\.validation"),
        ("set/val.jsonl", {"validation": "set"}, r"has no file that is not in data\.validation"),
        ("copy.jsonl", {"validation": "set"}, "has only copies of held-out files"),
        ("crlf.jsonl", {"validation": "set"}, r"has the same tokens as data\.validation"),
        (None, {"sources": [{"path": "more.jsonl"}, {"path": "more.jsonl", **pair}]}, r"more\.jsonl is in both"),
        ("set/[vt][ae]*", {}, "has only held-out splits"),
        (None, {"sources": [{"path": "set"}, {"path": "set/val.jsonl"}]}, r"val\.jsonl is in both .* holds out"),
        (None, {"sources": [{"path": "*.jsonl"}, {"path": "copy.jsonl"}]}, r"copy\.jsonl is in both"),
    ]:
        with pytest.raises(ConfigError, match=message):
            splits(path, **keys)


@pytest.mark.parametrize("path", ["table", "table/data", "table/**/*.parquet"])
@pytest.mark.parametrize(
    ("kind", "log"),
    [("Delta", "_delta_log/0.json"), ("Hudi", ".hoodie/hoodie.properties"), ("Iceberg", "metadata/v1.metadata.json")],
)
def test_a_table_whose_log_says_which_files_are_live_is_refused(path, kind, log):
    make(f"table/{log}", "table/data/a.parquet")
    Path("table/data/a.parquet").write_bytes(samples.parquet({"text": ["row"]}))
    with pytest.raises(ConfigError, match=f"table is a table in {kind} format"):
        texts(path=path)
    assert texts(path="table/data/a.parquet") == ["row"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.HTML", "<p>hi</p>", "is markup"),
        ("part-00000", '{"text": "hi"}\n{"text": "ho"}', r"holds JSON records, but is not named \.jsonl"),
        ("b.txt", '{"content": "hi"}', "holds JSON records"),
        ("a.pdf", "%PDF-1.4", r"is a \.pdf file.*Extract its text"),
        ("a.txt", "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9", "pointer of Git LFS"),
    ],
)
def test_what_only_looks_like_text_is_refused(name, content, message):
    Path(name).write_text(content)
    with pytest.raises(ConfigError, match=message):
        texts(path=name)
    assert name in ("a.pdf", "a.txt") or texts(path=name, documents="file") == [content]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"path": "a.txt", "field": "body"}, r"a\.txt has no fields, so it has no body"),
        ({"path": "a.txt", **samples.PAIRS}, r"a\.txt has no fields, so it has no question and answer"),
        ({"path": "a.jsonl", "documents": "line"}, r"data\.documents=line has no effect"),
        ({"path": "a.txt", "validation": "a.jsonl", "holdout": "tail"}, "holdout=tail has no"),
        ({"path": "a.jsonl", "too_long": "drop"}, r"data\.too_long=drop has no effect"),
        ({"path": "a.parquet.gz"}, "compressed as a whole"),
        ({"path": "a.jsonl.LZ4"}, r"is a \.lz4 file, which raymoe does not read\. Unpack"),
        ({"path": "a.tar.gz"}, r"is a \.tar file"),
        ({"path": "*.avro"}, r"a\.avro is a \.avro file.*Parquet"),
        ({"path": "s3://me:secret@bucket/a.jsonl"}, r"^data\.path is a URL(?!.*secret)"),
        ({"validation": "https://host/a.txt"}, r"data\.validation is a URL"),
        ({"prompt_field": "question"}, r"data\.prompt_field and response_field go together"),
        ({"prompt_field": "a", "response_field": "a"}, "are both a"),
        ({"field": "body", **samples.PAIRS}, r"data\.field=body is not read"),
        ({"path": "a.txt", "sources": [{"path": "a.txt"}]}, "both set"),
        ({"sources": []}, "no entry with a weight"),
        ({"sources": [{"path": "a.txt", "weight": 0}]}, "no entry with a weight"),
        ({"sources": [{"path": "a.txt"}] * 1001}, "more than 1000 entries"),
        ({"sources": ["a.txt"]}, r"data\.sources\[0\] must be a mapping with a path"),
        ({"sources": [{"path": "a.txt", "wieght": 2}]}, r"sources\[0\]: Unknown key wieght\. Did you mean weight"),
        ({"sources": [{"path": "a.txt", "weight": -1}]}, r"sources\[0\]: weight=-1 must be at least 0"),
        ({"sources": [{"path": "a.txt"}, {"path": "gone"}]}, r"data\.sources\[1\]=gone matches no file"),
    ],
)
def test_keys_that_cannot_be_meant_are_refused_before_anything_is_read(keys, message):
    make("a.txt", "a.jsonl", "a.parquet.gz", "a.jsonl.LZ4", "a.tar.gz", "a.avro")
    with pytest.raises(ConfigError, match=message):
        texts(**keys)
    assert not Path("cache").exists()


def test_every_path_is_made_absolute_but_not_a_hub_id(tmp_path):
    make("words/tokenizer.json")
    config = DataConfig(sources=[{"path": "a", "weight": 2}], validation="b", tokenizer="words").absolute()
    assert config.sources == [{"path": str(tmp_path / "a"), "weight": 2}]
    assert (config.validation, config.tokenizer) == (str(tmp_path / "b"), str(tmp_path / "words"))
    assert DataConfig(tokenizer="owner/model").absolute() == DataConfig(tokenizer="owner/model")


def test_text_is_not_refused_for_what_lies_beside_it():
    make("set/texts/404.html", "set/texts/a.md", "set/texts/sitemap.xml", "set/metadata/1.metadata.json")
    assert texts(path="set/texts") == ["set/texts/404.html", "set/texts/a.md", "set/texts/sitemap.xml"]
    os.rename("set/texts/a.md", "set/texts/README.md")
    with pytest.raises(ConfigError, match="is markup"):
        texts(path="set/texts")
