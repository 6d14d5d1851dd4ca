"""Saving and loading sharded experts with torch's own tools, against the same training on one process."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.testing import assert_close

from raymoe import GradientSync, Layout, MoE
from raymoe.config import ConfigError
from raymoe.model.decoder import Decoder
from raymoe.train.parallelize import build_model
from tests.moe.test_dispatch import layout_of
from tests.runs import CPU, drawn, small

EXACT = {"rtol": 1e-9, "atol": 1e-11}
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class Training:
    """A MoE within a parent. `fsdp` is the axis along which FSDP cuts the experts over their replicas."""

    def __init__(self, expert=1, fsdp=None, seed=0):
        self.layout = layout = layout_of(expert) if dist.is_initialized() else Layout()
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(4, 4), MoE(4, 6, 12, 3, group=layout.expert_group)).double()
        if fsdp is not None:
            replicas, world = (DeviceMesh.from_group(g, "cpu") for g in (layout.replica_group, layout.world_group))
            fully_shard(self.model[1].experts, mesh=replicas, shard_placement_fn=lambda _: Shard(fsdp))
            fully_shard(self.model, mesh=world)
        self.sync, self.optimizer = GradientSync(self.model, layout), torch.optim.AdamW(self.model.parameters(), 0.1)

    def step(self, number):
        x = torch.randn(4, 9, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(number))
        self.sync.backward(self.model(x.chunk(self.layout.workers)[self.layout.rank])[0].square().sum())
        self.optimizer.step()
        self.optimizer.zero_grad()
        return self

    def state(self, **options):
        model, optimizer = get_state_dict(self.model, self.optimizer, options=StateDictOptions(**options))
        return {"model": model, "optimizer": optimizer}

    def load(self, state, **options):
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **parts, options=StateDictOptions(**options))
        return self

    def whole(self):
        state = self.state(full_state_dict=True)
        return state["model"], state["optimizer"]["state"]


@pytest.fixture(scope="module")
def two_steps():
    return Training().step(1).step(2).whole()


def bare_layer(folder):
    layer, fresh = (MoE(8, 8, 2, 2, group=dist.group.WORLD, seed=seed) for seed in (0, 1))
    groups = dist.get_pg_count()
    if dist.get_rank() == 0:  # alone, so a collective would hang
        assert copy.deepcopy(layer.state_dict())["experts.w_in"].shape == (2, 16, 8)
    assert dist.get_pg_count() == groups
    dcp.save(layer.state_dict(), checkpoint_id=folder)
    dcp.load(fresh.state_dict(), checkpoint_id=folder)
    assert_close(list(fresh.parameters()), list(layer.parameters()), rtol=0, atol=0)
    with torch.device("meta"):
        empty = MoE(8, 8, 2, 2, group=dist.group.WORLD, seed=0)
    assert empty.state_dict()["experts.w_out"].is_meta
    empty.load_state_dict(layer.state_dict(), assign=True)
    assert_close(list(empty.parameters()), list(layer.parameters()), rtol=0, atol=0)
    return fresh.experts.w_in.detach()


def test_each_worker_gets_its_own_experts_back(workers, tmp_path):
    assert torch.equal(torch.cat(workers(2).run(bare_layer, tmp_path)), MoE(8, 8, 2, 2, seed=0).experts.w_in)


def save_a_step(folder, layout):
    dcp.save(Training(*layout).step(1).state(), checkpoint_id=folder)


def resume(folder, layout):
    training = Training(*layout, seed=1)
    dcp.load(state := training.state(), checkpoint_id=folder)
    return training.load(state).step(2).whole()


@pytest.mark.parametrize(("before", "after"), [((2,), (4,)), ((4,), (2, 1)), ((2, 1), (2, 0)), ((2, 0), (2,))], ids=str)
def test_weights_and_moments_resume_on_another_layout_and_on_one_process(workers, tmp_path, two_steps, before, after):
    workers(4).run(save_a_step, tmp_path, before)
    for found in [*workers(4).run(resume, tmp_path, after), resume(tmp_path, ())]:
        assert_close(found, two_steps, **EXACT)


def save_our_decoder(folder, expert):
    config = small({"cluster.workers": 4, "parallel.expert": expert, "parallel.shard": True, "model.layers": 1})
    dcp.save(build_model(config, layout_of(expert), CPU, torch.float64).state_dict(), checkpoint_id=folder)


@pytest.mark.parametrize("expert", [2, 4])
def test_our_decoder_under_fsdp_saves_whole(workers, tmp_path, expert):
    workers(4).run(save_our_decoder, tmp_path, expert)
    config = small({"model.layers": 1})
    wanted, found = (drawn(Decoder(config.model, seed), torch.float64) for seed in (config.seed, 99))
    dcp.load(found.state_dict(), checkpoint_id=tmp_path)
    assert_close(found.state_dict(), wanted.state_dict(), rtol=0, atol=0)


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def resume_by(way, layout):
    first, second = Training(*layout).step(1), Training(*layout, seed=1)
    if way == "whole tensors":
        return second.load(first.state(full_state_dict=True), full_state_dict=True).step(2).whole()
    weights, moments = first.model.state_dict(), first.optimizer.state_dict()
    if way == "local shards":
        weights = dict(first.model.named_parameters())
        moments["state"] = {number: first.optimizer.state[each] for number, each in enumerate(weights.values())}
    second.model.load_state_dict(through_a_file(weights))
    second.optimizer.load_state_dict(through_a_file(moments))
    return second.step(2).whole()


@pytest.mark.parametrize("layout", [(2,), (2, 1)], ids=["plain", "FSDP"])
@pytest.mark.parametrize("way", ["a file for each worker", "local shards", "whole tensors"])
def test_other_ways_to_resume(workers, two_steps, way, layout):
    for found in workers(4).run(resume_by, way, layout):
        assert_close(found, two_steps, **EXACT)


def load_the_first_workers(file):
    training = Training(2).step(1)
    if dist.get_rank() == 0:
        torch.save([training.model.state_dict(), training.optimizer.state_dict()], file)
    dist.barrier()
    if dist.get_rank() == 1:
        for part, state in zip((training.model, training.optimizer), torch.load(file), strict=True):
            with pytest.raises(ConfigError, match=r"holds part \[0\] of \[2\], but this worker has part \[1\] of"):
                part.load_state_dict(state)


def test_another_workers_file_is_refused(workers, tmp_path):
    workers(2).run(load_the_first_workers, tmp_path / "first.pt")
