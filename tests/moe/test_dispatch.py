"""The layer with its experts spread over real gloo workers, against the reference on one process."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from raymoe import GradientSync, Layout, MoE, gradients
from raymoe.config import ConfigError, TrainingError
from raymoe.moe.dispatch import ExpertTable
from raymoe.testing.reference import reference_moe

layout_of = functools.cache(Layout)


def case(name, workers, group=None, overlap=True):
    """The layer, and the whole batch with two sequences for each worker."""
    torch.manual_seed(1)
    layer = MoE(6, 5, 8, 1 if name == "one expert" else 3, 4, group=group, overlap=overlap).double()
    x = torch.randn(2 * workers, 9, 6, dtype=torch.float64)
    padding = torch.rand(x.shape[:2]) < 0.3
    if name == "one expert":
        x = x.abs()
        layer.router.weight.detach()[0] = 1
    elif name == "a worker of pads":
        padding[:2] = True
    elif name == "all pads":
        padding[:] = True
    return layer, x, padding


def sharded(name, expert, overlap):
    layout = layout_of(expert)
    layer, x, padding = case(name, layout.workers, layout.expert_group, overlap)
    x, padding = x.chunk(layout.workers)[layout.rank].clone(), padding.chunk(layout.workers)[layout.rank]
    constant = name in ("a constant input", "frozen") and layout.rank == 0
    layer.requires_grad_(name != "frozen")
    y, aux_loss, stats = layer(x.requires_grad_(not constant), padding)
    GradientSync(layer, layout, bucket_mb=1e-4).backward(y.sin().sum() + aux_loss * stats.tokens)
    return y.detach(), x.grad, {key: parameter.grad for key, parameter in layer.named_parameters()}


@pytest.mark.parametrize("name", ["random", "one expert", "a worker of pads", "all pads", "a constant input", "frozen"])
@pytest.mark.parametrize(
    ("size", "expert", "overlap"),
    [(2, 1, True), (2, 2, True), (2, 2, False), (4, 2, True), (4, 4, True), (4, 4, False)],
)
def test_any_layout_gives_the_references_raw_gradients(workers, name, size, expert, overlap):
    if name == "frozen" and expert == 1:
        expert = 2  # a worker whose loss needs no gradient has a backward only when it holds others' experts
    layer, x, padding = case(name, size)
    expected = reference_moe(x.requires_grad_(), padding, dict(layer.named_parameters()), layer.router.config, 4)
    (expected.y.sin().sum() + expected.aux_loss).backward()
    if name == "one expert":
        assert sum(expected.load[1:]) == 0
    for rank, (y, grad_x, grads) in enumerate(workers(size).run(sharded, name, expert, overlap)):
        assert_close(y, expected.y.chunk(size)[rank], rtol=1e-11, atol=1e-13)
        if rank > 0 or name not in ("a constant input", "frozen"):
            assert_close(grad_x, x.grad.chunk(size)[rank], rtol=1e-11, atol=1e-13)
        for key, parameter in layer.named_parameters() if name != "frozen" else []:
            wanted = parameter.grad.chunk(expert)[rank % expert] if "experts" in key else parameter.grad
            assert_close(grads[key], wanted, rtol=1e-11, atol=1e-13)


def second_derivative(expert):
    layout = layout_of(expert) if expert > 1 else None
    layer, x, padding = case("random", 2, layout and layout.expert_group)
    if layout:
        x, padding = x.chunk(2)[layout.rank].clone(), padding.chunk(2)[layout.rank]
    (first,) = gradients([layer(x.requires_grad_(), padding)[0].sin()], [x])
    return gradients([first.square()], [x])[0].detach()


def test_second_derivatives_cross_the_all_to_all(workers):
    assert_close(torch.cat(workers(2).run(second_derivative, 2)), second_derivative(1), rtol=1e-10, atol=1e-13)


def seeded_weights():
    torch.manual_seed(0)
    return dict(MoE(6, 5, 8, 2, group=layout_of(2).expert_group).named_parameters())


def test_one_seed_gives_different_experts_and_equal_replicas(workers):
    first, second, third, fourth = workers(4).run(seeded_weights)
    assert_close((first, second), (third, fourth), rtol=0, atol=0)
    assert torch.equal(first["router.weight"], second["router.weight"])
    assert len(torch.cat([first["experts.w_in"], second["experts.w_in"]]).unique(dim=0)) == 8


def rows_sent(capacity):
    layout = layout_of(2)
    torch.manual_seed(0)
    layer = MoE(64, 4, 16, 8, capacity, group=layout.expert_group)
    x, padding = torch.randn(2, 50, 64), torch.arange(50).expand(2, 50) >= 30
    other = (layer.router.choose(x @ layer.router.weight.T, 8) // 8 != layout.rank) & ~padding[..., None]
    layer(x, padding)
    return layer.experts.meter.token_bytes, int(other.any(-1).sum()), int(other.sum())


def test_a_token_travels_once_to_a_worker_and_pads_and_dropped_routes_never(workers):
    results = workers(2).run(rows_sent, None)
    sent, tokens, routes = (sum(column) for column in zip(*results, strict=True))
    sizes = 2 * 10 * 8
    assert sent == 2 * tokens * 64 * 4 + routes * (4 + 4) + sizes
    assert routes > 3.5 * tokens
    at_most = 2 * 2 * 8  # workers, sequences, and the other worker's experts with one slot each
    assert sum(result[0] for result in workers(2).run(rows_sent, 1)) <= at_most * (2 * 64 * 4 + 8) + sizes


def take_different_branches():
    layers = [MoE(6, 5, 8, 2, group=layout_of(2).expert_group) for _ in range(2)]
    with pytest.raises(TrainingError) as failure:
        layers[dist.get_rank()](torch.randn(1, 3, 6))
    return str(failure.value)


def test_workers_in_different_layers_fail_at_once(workers):
    assert all("cond(..., group=)" in message for message in workers(2).run(take_different_branches))


def mismatched():
    with pytest.raises(ConfigError, match="experts=3 does not divide by the group's 2"):
        MoE(6, 5, 3, 2, group=dist.group.WORLD)
    with pytest.raises(ConfigError) as failure:
        GradientSync(MoE(6, 5, 4, 2, group=dist.group.WORLD), layout_of(1))
    return str(failure.value)


def test_a_group_that_does_not_fit_is_refused(workers):
    assert all("group=layout.expert_group" in message for message in workers(2).run(mismatched))


def foreign_routes():
    """From a router that is not ours: any ids that differ within a token, and any gates."""
    torch.manual_seed(2)
    layer, x = MoE(6, 5, 8, 2).double(), torch.randn(14, 6, dtype=torch.float64)
    return layer.experts, x, torch.rand(14, 8).topk(3).indices, torch.randn(14, 3, dtype=torch.float64)


def through_a_table(ids):
    (experts, *inputs), rank = foreign_routes(), dist.get_rank()
    stacks = [stack.detach()[ids[rank]] for stack in experts.parameters()]
    experts.shard(layout_of(2).expert_group)
    experts.table, experts.w_in.data, experts.w_out.data = ExpertTable(ids), *stacks
    x, expert_ids, gates = (each.chunk(2)[rank].clone() for each in inputs)
    y = experts(x.requires_grad_(), expert_ids, gates.requires_grad_())
    y.sin().sum().backward()
    return y.detach(), x.grad, gates.grad, experts.w_in.grad


@pytest.mark.parametrize("ids", [[[0, 1, 2, 3], [4, 5, 6, 7]], [[6, 1, 4, 3], [0, 7, 5, 2]]])
def test_experts_take_any_routers_choices_wherever_the_table_puts_them(workers, ids):
    experts, x, expert_ids, gates = foreign_routes()
    a, b = torch.einsum("td,tkhd->tkh", x.requires_grad_(), experts.w_in[expert_ids]).chunk(2, dim=-1)
    y = torch.einsum("tk,tkh,tkdh->td", gates.requires_grad_(), a * a.sigmoid() * b, experts.w_out[expert_ids])
    y.sin().sum().backward()
    for rank, found in enumerate(workers(2).run(through_a_table, ids)):
        expected = *(each.detach().chunk(2)[rank] for each in (y, x.grad, gates.grad)), experts.w_in.grad[ids[rank]]
        assert_close(found, expected, rtol=1e-11, atol=1e-13)


def copied_and_changed():
    group = layout_of(2).expert_group
    layer, x = MoE(8, 8, 2, 2, group=group, seed=0), torch.randn(2, 3, 8)
    twin, before = copy.deepcopy(layer), layer(x)[0]
    layer.experts.w_out.detach().zero_()
    assert twin.experts.group is group and torch.equal(twin(x)[0], before) and not layer(x)[0].any()
    return twin.state_dict()["experts.w_out"].full_tensor()


def test_a_deep_copy_of_a_sharded_layer_has_its_own_weights_in_the_same_group(workers):
    assert_close(workers(2).run(copied_and_changed), [MoE(8, 8, 2, 2, seed=0).experts.w_out.detach()] * 2)
