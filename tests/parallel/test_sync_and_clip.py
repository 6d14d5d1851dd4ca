import functools
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.testing import assert_close

from raymoe import GradientSync, Layout, MoE, clip_grad_norm
from raymoe.config import ConfigError, TrainingError
from tests.moe.test_dispatch import layout_of
from tests.runs import whole


def clipped(max_norm, poisoned):
    layout = Layout(2)
    layer = MoE(2, 2, 2, 1, group=layout.expert_group)
    for parameter in layer.parameters():
        parameter.grad = torch.zeros_like(parameter)
    layer.router.weight.grad[0, 0] = 12
    layer.experts.w_in.grad[0, 0, 0] = math.inf if poisoned and layout.rank == 1 else 3 + layout.rank % 2
    return clip_grad_norm(layer, max_norm, layout), layer.router.weight.grad[0, 0].item()


@pytest.mark.parametrize("size", [2, 4])
def test_dense_12_and_experts_3_and_4_have_the_global_norm_13(workers, size):
    assert workers(size).run(clipped, 6.5, False) == [(13, 6)] * size
    assert workers(size).run(clipped, 20, False) == [(13, 12)] * size


def test_one_workers_infinity_shows_on_all_and_scales_nothing(workers):
    assert workers(2).run(clipped, 1, True) == [(math.inf, 12)] * 2


def test_the_norm_of_a_large_fp32_gradient_is_accurate():
    model = nn.Linear(4096, 4096, bias=False)
    model.weight.grad = torch.full_like(model.weight, 0.1)
    assert clip_grad_norm(model, None, Layout()) == pytest.approx(409.6, rel=1e-5)


def accumulated(overlap):
    """Parameter 0 is used by all, 1 by one worker, 2 only in an early micro-batch, and 3 by nobody."""
    layout, events = Layout(), []
    model = nn.ParameterList(torch.ones(4, 3).unbind())
    sync = GradientSync(model, layout, bucket_mb=1e-6, overlap=overlap)
    sync.backward(model[0].sum() + 5 * model[2].sum(), last=False)
    sync.backward(model[0].sum() + (7 * model[1].sum() if layout.rank == 0 else 0))
    summed = [parameter.grad[0].item() for parameter in model]

    early = model[0] * 1
    early.register_hook(lambda _: events.append(sync.meter.gradient_bytes))
    sync.meter.take()
    sync.backward((early * model[1] * model[2] * model[3]).sum())
    dist.barrier()
    return summed, events[0]


@pytest.mark.parametrize("overlap", [True, False])
def test_gradients_are_summed_once_and_unused_ones_are_zero(workers, overlap):
    for summed, sent_during_backward in workers(2).run(accumulated, overlap):
        assert summed == [4, 7, 10, 0]
        assert sent_during_backward == (3 * 12 if overlap else 0)


@functools.cache
def meshes():
    """Of 4 workers, as 2 replicas of an expert group of 2."""
    grid = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("replicas", "experts"))
    named = {"grid": grid, "replicas": grid["replicas"], "experts": grid["experts"]}
    return named | {"all": DeviceMesh.from_group(dist.group.WORLD, "cpu"), "three": DeviceMesh("cpu", [0, 1, 2])}


def replicated_one():
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")
    model = nn.ParameterList([DTensor.from_local(torch.ones(1), mesh, [Replicate()])])
    model[0].grad = torch.ones_like(model[0])
    return clip_grad_norm(model, None, layout_of(1))


def test_a_replicated_dtensor_counts_once(workers):
    assert workers(2).run(replicated_one) == [1, 1]


def clipped_on(name, placements):
    """5 rows, so that shards are uneven and the last of 4 is empty."""
    mesh = meshes()[name]
    grad, plain = torch.arange(15.0).view(5, 3).double(), torch.tensor([3.0, 20.0]).double()
    settled = [Replicate() if each.is_partial() else each for each in placements]
    spread = distribute_tensor(grad.clone(), mesh, settled, src_data_rank=None)
    model, local = nn.ParameterList([torch.zeros_like(spread), torch.zeros_like(plain)]), spread.to_local()
    for axis, placement in enumerate(placements):
        if placement.is_partial():  # terms that differ, and come to the same
            local = local * (1 if placement.reduce_op == "avg" else 0.5) + (7, -7)[mesh.get_local_rank(axis)]
    model[0].grad = DTensor.from_local(local, mesh, placements, shape=grad.shape, stride=grad.stride())
    model[1].grad = plain.clone()
    norm = nn.utils.get_total_norm([grad, plain]).item()
    assert clip_grad_norm(model, norm / 4, layout_of(2)) == pytest.approx(norm, rel=1e-12)
    if mesh.get_coordinate() is not None:
        assert_close([whole(each.grad) for each in model], [grad / 4, plain / 4])


@pytest.mark.parametrize(
    ("mesh", "placements"),
    [
        ("all", [Shard(0)]),
        ("grid", [Replicate(), Shard(0)]),
        ("grid", [Shard(1), Shard(0)]),
        ("grid", [Partial(), Shard(0)]),
        ("grid", [Partial("avg"), Replicate()]),
        ("experts", [Shard(0)]),
        ("replicas", [Replicate()]),
        ("replicas", [Partial()]),
        ("three", [Shard(0)]),
        ("three", [Replicate()]),
    ],
    ids=str,
)
def test_a_dtensor_of_any_placement_is_clipped_as_on_one_process(workers, mesh, placements):
    workers(4).run(clipped_on, mesh, placements)


def synced_on(name, by_fsdp):
    torch.manual_seed(0)
    mesh, rank, model, x = meshes()[name], dist.get_rank(), nn.Linear(3, 5, bias=False), torch.randn(4, 2, 3)
    (wanted,) = torch.autograd.grad(model(x if by_fsdp else x[:3]).square().sum(), model.weight)
    if by_fsdp:
        sync = GradientSync(fully_shard(model, mesh=mesh), layout_of(2))
        sync.backward(model(x[rank, 0]).square().sum(), last=False)
        sync.backward(model(x[rank, 1]).square().sum())
    else:  # the last worker does not use it
        model.weight = nn.Parameter(distribute_tensor(model.weight.detach(), mesh))
        weight = model.weight.to_local(grad_placements=[Partial()] * mesh.ndim)
        loss = (x[rank] @ weight.T).square().sum() if rank < 3 else torch.zeros((), requires_grad=True)
        GradientSync(model, layout_of(2)).backward(loss)
    assert model.weight.grad.placements == model.weight.placements
    assert_close(whole(model.weight.grad), wanted)


@pytest.mark.parametrize("by_fsdp", [True, False], ids=["FSDP", "replicated"])
@pytest.mark.parametrize("mesh", ["all", "grid", "experts", "replicas"])
def test_a_dtensors_gradient_is_summed_over_all_workers(workers, mesh, by_fsdp):
    workers(4).run(synced_on, mesh, by_fsdp)


def unsummable():
    layout, mesh = layout_of(2), meshes()["all"]
    model = nn.ParameterList([distribute_tensor(torch.ones(2), mesh)])
    GradientSync(model, layout).backward(model[0].square().sum())
    assert model[0].grad.to_local().tolist() == [2, 2]
    with pytest.raises(TrainingError, match=r"differs between workers.*grad_placements"):
        GradientSync(model, layout).backward(model[0].to_local().sum() * layout.rank)
    with pytest.raises(ConfigError, match=r"0 is a DTensor on ranks \[0, 1, 2\]"):
        GradientSync(nn.ParameterList([distribute_tensor(torch.ones(2), meshes()["three"])]), layout)
    layer = fully_shard(MoE(4, 4, 8, 2, group=layout.expert_group), mesh=mesh)
    for use in (lambda: GradientSync(layer, layout), layer.state_dict):
        with pytest.raises(ConfigError, match="which hold different experts"):
            use()


def test_a_true_replica_stays_and_what_cannot_be_summed_is_refused(workers):
    workers(4).run(unsummable)


def seeded_apart():
    layout = layout_of(2)
    layer = MoE(4, 4, 4, 2, bias_rate=0.1, group=layout.expert_group, seed=layout.rank)
    layer.router.balance_bias.fill_(layout.rank)
    layer.register_buffer("positions", torch.arange(3).expand(2, 3))
    GradientSync(layer, layout)
    assert not layer.router.balance_bias.any()
    assert torch.equal(layer.router.weight, MoE(4, 4, 4, 2, seed=0).router.weight)
    assert torch.equal(layer.experts.w_in, MoE(4, 4, 4, 2, seed=layout.rank % 2).experts.w_in[layer.experts.ids])


def test_workers_that_were_seeded_apart_take_the_first_ones_weights(workers):
    workers(4).run(seeded_apart)
