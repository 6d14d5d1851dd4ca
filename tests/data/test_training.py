"""Isolated documents, pairs and mixes, from the files to the gradients."""

import functools
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing import assert_close

from raymoe import Layout
from raymoe.data import prepare_corpus
from raymoe.testing.reference import reference_losses
from raymoe.train.metrics import step_metrics
from raymoe.train.trainer import Trainer
from tests.data import samples
from tests.runs import CPU, join_experts, small, whole

layout_of = functools.cache(Layout)
SHORT_PAIRS = [("who?", "me"), ("and why", "so"), ("?", "north")]


@pytest.fixture(scope="module")
def mix(tmp_path_factory, text):
    """Short pairs, pairs whose prompt fills more than a row, and text."""
    folder, rng = tmp_path_factory.mktemp("mix"), random.Random(0)
    (folder / "a.jsonl").write_bytes(samples.pairs(rng.choices([*SHORT_PAIRS, ("long " * 12, "yes")], k=200)))
    sources = [{"path": str(folder / "a.jsonl"), "weight": 3, **samples.PAIRS}, {"path": str(text)}]
    return {"data.sources": sources, "data.isolate_documents": True, "data.cache": str(folder / "tokens")}


def trainer_for(*changes):
    config = small(*changes, {"cluster.workers": dist.get_world_size() if dist.is_initialized() else 1})
    return Trainer(config, prepare_corpus(config.data, config.data.cache), CPU, layout_of(config.parallel.expert))


def first_steps(*changes):
    trainer = trainer_for(*changes)
    trainer.gradients(trainer.micro_batches(1), 1)
    grads = {name: whole(parameter.grad) for name, parameter in trainer.model.named_parameters()}
    trainer.model.zero_grad()
    losses = [step_metrics(trainer.step(), trainer.config, trainer.layout)["loss"] for _ in range(3)]
    return grads, [*losses, trainer.validate()]


def test_a_packed_document_has_the_logits_that_it_has_alone(mix):
    trainer = trainer_for(mix)
    (batch,) = trainer.micro_batches(1)
    inputs, padding, documents = map(torch.from_numpy, (batch.inputs, batch.padding, batch.documents))
    assert documents.max() > 0
    packed = trainer.model(inputs, padding, documents=documents).logits
    assert not torch.allclose(packed, trainer.model(inputs, padding).logits)
    for row in range(len(inputs)):
        for number in documents[row].unique():
            own = (documents[row] == number) & ~padding[row]
            assert_close(packed[row, own], trainer.model(inputs[row, own][None]).logits[0], rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("packing", [True, False])
def test_the_loss_is_that_of_each_response_after_its_own_prompt(mix, tmp_path, packing):
    (tmp_path / "held.jsonl").write_bytes(samples.pairs(SHORT_PAIRS))
    keys = {f"data.{name}": field for name, field in samples.PAIRS.items()} | {"data.packing": packing}
    keys |= {"data.sources": mix["data.sources"][:1], "data.validation": str(tmp_path / "held.jsonl")}
    trainer = trainer_for(mix, keys, {"model.seq_len": 32})
    assert len(trainer.validation_sampler) == (1 if packing else 3)
    losses = []
    for prompt, response in SHORT_PAIRS:
        ids = torch.tensor(list(f"{prompt}{response}\n\n".encode()))
        logits = trainer.model(ids[None, :-1]).logits[0]
        losses += F.cross_entropy(logits, ids[1:], reduction="none")[len(prompt) - 1 :].tolist()
    assert trainer.validate() == pytest.approx(np.mean(losses), rel=1e-10)


@pytest.mark.parametrize(
    ("size", "expert", "micro_batch"),
    [(1, 1, 1), *(pytest.param(*each, marks=pytest.mark.slow) for each in [(2, 1, 2), (2, 2, 1)])],
)
def test_any_layout_gives_the_references_gradients_and_the_same_losses(workers, mix, size, expert, micro_batch):
    keys = mix | {"model.moe.capacity_factor": 0.75}
    trainer = trainer_for(keys)
    (batch,) = trainer.micro_batches(1)
    assert not (batch.unscored | batch.padding).all(1).any() and batch.documents.any() and batch.padding.any()
    arrays = batch.inputs, batch.targets, batch.padding, batch.documents, batch.unscored
    inputs, targets, padding, *marks = map(torch.from_numpy, arrays)
    weights = dict(trainer.model.named_parameters())
    loss, aux_loss = reference_losses(weights, trainer.config.model, inputs, targets, padding, (), *marks)
    expected = dict(torch.autograd.grad(loss + aux_loss, weights, materialize_grads=True))
    _, losses = first_steps(keys)
    assert losses[0] == pytest.approx(loss.item(), rel=1e-10)

    layout = {"parallel.expert": expert, "train.micro_batch": micro_batch}
    results = workers(size).run(first_steps, keys, layout) if size > 1 else [first_steps(keys, layout)]
    assert_close(join_experts([grads for grads, _ in results], expert), expected, rtol=1e-9, atol=1e-11)
    for _, theirs in results:
        assert theirs == pytest.approx(losses, rel=1e-8)
