import pytest
import torch

from benchmarks.footprint import tensor_growth
from benchmarks.plan import BASE, RECOMPUTE, REVERSIBLE, SMALL, SPLIT, TWO, config_of, measure, predicted, random_corpus
from raymoe.config.hardware import LOGITS_PER_CHUNK
from raymoe.train.trainer import Trainer

ALONE = [
    "",
    f"{RECOMPUTE} model.layers=4",
    f"{RECOMPUTE} model.recompute=attention",
    f"{RECOMPUTE} model.recompute=experts",
    f"{REVERSIBLE} model.layers=4",
    "model.dense_layers=1 model.kv_heads=1 train.precision=fp64",
    "model.layers=4 train.precision=fp64",
    "model.moe.kernel=grouped train.precision=bf16 train.global_batch=4",
    "model.moe.shared=4 model.moe.scores=sigmoid",
    "model.moe.hidden=512 train.global_batch=2 train.micro_batch=1",
]
TOGETHER = [
    f"{TWO} model.moe.hidden=256 train.global_batch=4 train.micro_batch=1",
    f"{SPLIT} parallel.overlap=false {REVERSIBLE}",
    f"{SPLIT} {RECOMPUTE} model.keep_delivered=true",
    f"{SPLIT} model.moe.top_k=2 model.moe.capacity_factor=0.5 train.global_batch=32",
    f"{TWO} parallel.shard=true model.moe.hidden=256 train.global_batch=4 train.micro_batch=1",
    f"{SPLIT} model.moe.shared=2 model.moe.groups=4 model.moe.top_groups=2 train.global_batch=32",
    f"{SPLIT} parallel.shard=true {RECOMPUTE} model.vocab=4096",
    f"{SPLIT} parallel.context=2 model.kv_heads=1 {RECOMPUTE}",
    f"{TWO} parallel.pipeline=2 model.layers=4 model.vocab=4096 model.tie_embeddings=true",
    f"{TWO} parallel.pipeline=2 model.layers=4",
    f"{TWO} parallel.shard=true model.moe.hidden=256 optim.algorithm=muon",
    "cluster.workers=4 parallel.pipeline=2 parallel.context=2 parallel.expert=2 train.micro_batch=4",
    "cluster.workers=4 parallel.expert=2 train.precision=bf16",
    "cluster.workers=4 parallel.expert=4 model.moe.top_k=2 train.global_batch=32",
]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return random_corpus(tmp_path_factory.mktemp("text"))


def small(overrides):
    return config_of(f"{BASE} {SMALL} {overrides}")


@pytest.mark.parametrize("case", ALONE)
def test_one_workers_peak_is_within_15_percent(case, corpus):
    assert predicted(small(case))["memory"] == pytest.approx(measure(small(case), corpus)["memory"], rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("case", TOGETHER)
def test_a_layouts_peak_is_within_15_percent_and_its_bytes_within_5(case, corpus, workers):
    config = small(case)
    real, expected = workers(config.cluster.workers).run(measure, config, corpus)[0], predicted(config)
    assert expected.pop("memory") == pytest.approx(real.pop("memory"), rel=0.15)
    assert expected == pytest.approx(real, rel=0.05)
    assert any(real.values())


def test_the_peak_follows_the_chunks_of_the_loss(corpus, monkeypatch):
    config = small("model.vocab=4096")
    whole = predicted(config)["memory"]
    monkeypatch.setitem(LOGITS_PER_CHUNK, "cpu", 2**20)
    assert predicted(config)["memory"] < 0.7 * whole
    assert predicted(config)["memory"] == pytest.approx(measure(config, corpus)["memory"], rel=0.15)


def test_the_measured_peak_is_the_one_that_the_allocator_sees(corpus):
    trainer = Trainer(small(""), corpus, torch.device("cpu"))
    state = 3 * sum(parameter.nbytes for parameter in trainer.model.parameters())
    assert measure(small(""), corpus)["memory"] == pytest.approx(state + tensor_growth(trainer.step), rel=0.05)
