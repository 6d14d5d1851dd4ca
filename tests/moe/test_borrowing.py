"""Borrowed experts even the load, and change no result."""

import functools

import numpy as np
import pytest
from torch.testing import assert_close

from raymoe import Layout
from raymoe.config import ConfigError
from raymoe.moe.borrowing import plan_loans, with_loans
from raymoe.parallel.mesh import local_part
from raymoe.run.folder import open_run
from raymoe.train.trainer import Trainer
from tests.runs import CPU, small

layout_of = functools.cache(Layout)


@pytest.mark.parametrize("seed", range(30))
def test_loans_keep_every_route_and_never_cost_more_than_they_save(seed):
    draw = np.random.default_rng(seed)
    workers, held, spare, price = (
        draw.choice([2, 4, 8, 32]),
        draw.integers(1, 5),
        draw.integers(1, 4),
        draw.choice([0, 128]),
    )
    counts = draw.multinomial(4096, draw.dirichlet(np.ones(workers * held)), workers)
    loans = plan_loans(counts, spare, price)
    table, before = with_loans(counts, loans, spare), counts.sum(0).reshape(workers, -1).sum(1)
    trips = np.bincount([each for loan in loans for each in (loan.borrower, loan.expert // held)], minlength=workers)
    assert table.min() >= 0 and (table.sum((1, 2)) == 4096).all()
    assert (table.sum((0, 2)) + price * trips).max() <= before.max() - bool(loans)
    assert not plan_loans(draw.integers(500, 520, (2, 8)), spare, 128)


def gradients_and_routes(keys, corpus):
    config = small(keys)
    trainer = Trainer(config, corpus, CPU, layout_of(config.parallel.expert))
    for name, each in trainer.model.named_parameters():
        if name.endswith("embedding.weight"):  # so that most tokens choose alike
            local_part(each.detach()).add_(0.5)
        elif name.endswith("router.weight") and not config.parallel.shard:
            each.detach()[:2].add_(0.1)
        elif name.endswith("lora_b"):
            local_part(each.detach()).add_(0.1)
    trainer.gradients(trainer.micro_batches(1), 1)
    grads = {name: local_part(each.grad) for name, each in trainer.model.named_parameters() if each.requires_grad}
    return grads, trainer.meter.take()[2]


@pytest.mark.parametrize(
    ("size", "keys"),
    [
        (2, {}),
        (
            2,
            {"parallel.overlap": False, "model.moe.shared": 1, "data.packing": False, "model.moe.capacity_factor": 2.0},
        ),
        (2, {"model.memory": "recompute", "model.keep_delivered": True, "lora.rank": 2}),
        (4, {"model.memory": "reversible", "model.stream": "coupled"}),
        (4, {"model.memory": "recompute", "parallel.expert": 2, "parallel.shard": True, "train.micro_batch": 1}),
    ],
)
def test_the_gradients_stay_and_the_load_evens_out(size, keys, workers, corpus):
    keys = {"cluster.workers": size, "parallel.expert": size, "model.layers": 1, "model.moe.experts": 8} | keys
    keys |= {"model.moe.top_k": 3 if size == 2 else 1, "model.seq_len": 64}
    borrowing = keys | {"parallel.spare_experts": 2, "parallel.loan_price": 0}
    (plain, before), (lent, after) = (
        zip(*workers(size).run(gradients_and_routes, each, corpus), strict=True) for each in (keys, borrowing)
    )
    assert_close(lent, plain, rtol=1e-10, atol=1e-14)
    assert sum(after) == sum(before) and max(before) > 1.2 * np.mean(before) and max(after) <= 1.05 * np.mean(after)


def test_spare_experts_with_no_split_are_refused(text, tmp_path):
    keys = {"parallel.spare_experts": 1, "run.dir": str(tmp_path), "data.path": str(text)}
    with pytest.raises(ConfigError, match="spare_experts has no effect"), open_run(small(keys)):
        pass
