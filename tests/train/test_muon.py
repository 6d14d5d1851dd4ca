import pytest
import torch
from torch.testing import assert_close

from benchmarks.tiny_families import publish
from raymoe.config import Config, ConfigError
from raymoe.run.derived_keys import derive_keys
from tests.runs import SMALL, small
from tests.train.test_axes import assert_as_on_one_worker, trainer_for

MUON = {"optim.algorithm": "muon", "optim.lr": 0.01, "optim.weight_decay": 0.1, "optim.warmup": 0, "optim.clip": None}


def by_singular_values(matrix):
    """Newton-Schulz is a polynomial of each singular value."""
    left, values, right = torch.linalg.svd(matrix / matrix.norm().clamp(min=1e-8), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return 0.2 * max(matrix.shape) ** 0.5 * left * values @ right


def ours(name, tensor):
    if name.endswith("qkv.weight"):
        return tensor.split([16, 8, 8])
    if name.endswith(("w_in", "w_out")):
        return [part for expert in tensor for part in expert.chunk(2 if name.endswith("w_in") else 1)]
    is_matrix = tensor.dim() == 2 and name.startswith("blocks.")
    return tensor.chunk(2 if name.endswith("up.weight") else 1) if is_matrix else ()


def of_gpt_oss(name, tensor):
    if name.endswith("gate_up_proj"):
        return [expert[:, first::2] for expert in tensor for first in (0, 1)]
    if name.endswith("down_proj"):
        return list(tensor)
    return [tensor] if tensor.dim() == 2 and ".layers." in name and not name.endswith("_bias") else ()


def assert_steps_as_written(trainer, matrices):
    weights = {name: each.detach().clone() for name, each in trainer.model.named_parameters()}
    momenta = {name: torch.zeros_like(each) for name, each in weights.items()}
    others = {name: each for name, each in weights.items() if not matrices(name, each)}
    decays = {name: each.dim() > 1 and not name.endswith("bias") for name, each in others.items()}
    groups = [{"params": [each], "weight_decay": 0.1 * decays[name]} for name, each in others.items()]
    adam = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.95))
    assert 0 < len(others) < len(weights)
    for step in range(1, 4):
        trainer.gradients(trainer.micro_batches(step), step)
        for name, parameter in trainer.model.named_parameters():
            weights[name].grad = grad = parameter.grad.clone()
            momenta[name] = 0.95 * momenta[name] + grad
            directions = matrices(name, grad + 0.95 * momenta[name])
            for weight, direction in zip(matrices(name, weights[name]), directions, strict=True):
                weight.copy_(weight * (1 - 0.01 * 0.1) - 0.01 * by_singular_values(direction))
        adam.step()
        trainer.optimizer.step(0.01, step - 1)
        trainer.model.zero_grad()
        assert_close(dict(trainer.model.named_parameters()), weights, rtol=1e-7, atol=1e-9)


def test_each_matrix_is_orthogonalised_on_its_own_and_the_rest_is_adamws(corpus):
    shape = {"model.kv_heads": 1, "model.dense_layers": 1, "model.moe.shared": 1}
    assert_steps_as_written(trainer_for(corpus, SMALL | MUON | shape), ours)


@pytest.mark.slow
def test_experts_that_are_transposed_and_interleaved_come_apart_too(corpus, tmp_path):
    publish(tmp_path, "gpt_oss")
    keys = {name: value for name, value in SMALL.items() if not name.startswith("model.")}
    keys = derive_keys(keys | MUON | {"model.init_from": str(tmp_path), "model.seq_len": 16})
    assert_steps_as_written(trainer_for(corpus, keys), of_gpt_oss)


@pytest.mark.parametrize("layout", [{}, {"parallel.expert": 2}, {"parallel.shard": True}], ids=str)
def test_it_is_the_same_on_every_layout(workers, corpus, layout):
    assert_as_on_one_worker(workers(2), corpus, SMALL | MUON | {"model.moe.experts": 6}, layout, steps=10)


def test_the_preset_chooses_it_and_keys_of_another_optimizer_are_refused():
    assert Config.from_flat({"optim": "muon"}).optim.algorithm == "muon"
    with pytest.raises(ConfigError, match=r"optim\.momentum is for optim=muon"):
        small({"optim.momentum": 0.9})
    with pytest.raises(ConfigError, match="both name an optimizer"):
        small({"optim": "muon", "optim.custom": {"_target_": "torch.optim.SGD"}})
