import gzip

import pytest

from raymoe.cluster import tokenizing
from raymoe.cluster.connection import connect
from raymoe.config import ConfigError, DataConfig
from raymoe.data import prepare_corpus
from tests.data import samples

pytestmark = pytest.mark.slow

TEXTS = samples.sentences(300)


@pytest.fixture(scope="module", autouse=True)
def _connected(nodes):
    with connect(nodes.address, nodes.credentials):
        yield


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    return {"tokenizer": samples.save_tokenizer("prefixed", tmp_path_factory.mktemp("tokenizer")), **samples.PAIRS}


@pytest.fixture(autouse=True)
def _small_shares(monkeypatch):
    monkeypatch.setattr(tokenizing, "WORTH_SPREADING", 0)
    monkeypatch.setattr(tokenizing, "SHARE", 4000)


def write_shards(folder):
    folder.mkdir()
    lines = samples.pairs((text, "</s>" + text[:9]) for text in TEXTS)
    (folder / "a.jsonl").write_bytes(lines)
    (folder / "b.jsonl.gz").write_bytes(gzip.compress(lines))
    (folder / "c.parquet").write_bytes(samples.parquet({"question": TEXTS, "answer": TEXTS[::-1]}, row_group_size=50))
    return str(folder)


def test_the_cluster_makes_the_cache_that_one_machine_does(nodes, keys, tmp_path, monkeypatch, capfd):
    config = DataConfig(path=write_shards(nodes.shared / "set"), **keys)
    expected = samples.cached(prepare_corpus(config, tmp_path / "here"))
    with monkeypatch.context() as patch:
        patch.setattr(tokenizing, "tokenize_here", lambda job: pytest.fail("the driver tokenised"))
        assert samples.cached(prepare_corpus(config, tmp_path / "ray", tokenize=tokenizing.tokenize_on_ray)) == expected
    output = capfd.readouterr()
    assert not [line for line in (output.out + output.err).splitlines() if not line.startswith("Tokenising")]


def test_the_first_bad_record_is_reported_with_its_line(nodes, keys, tmp_path):
    (nodes.shared / "bad.jsonl").write_bytes((samples.pairs(zip(TEXTS, TEXTS, strict=True)) + b"{}\n") * 2)
    config = DataConfig(path=str(nodes.shared / "bad.jsonl"), **keys)
    with pytest.raises(ConfigError, match=r"^data\.path: .*bad\.jsonl, line 301: it has no field 'question'"):
        prepare_corpus(config, tmp_path / "tokens", tokenize=tokenizing.tokenize_on_ray)
    assert not list(tmp_path.iterdir())


def test_files_that_the_nodes_do_not_see_are_tokenised_by_the_driver(nodes, keys, tmp_path, capsys):
    if not nodes.isolated:
        pytest.skip("needs mount namespaces")
    config = DataConfig(path=write_shards(nodes.desk / "set"), **keys)
    corpus = prepare_corpus(config, tmp_path / "ray", tokenize=tokenizing.tokenize_on_ray)
    assert samples.cached(corpus) == samples.cached(prepare_corpus(config, tmp_path / "here"))
    assert capsys.readouterr().err.count("a node does not see") == 1
