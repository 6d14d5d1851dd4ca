import itertools
import random

import pytest

from raymoe.cluster.placement import Machine, Placement, layouts, place_here, place_on, rank_order
from raymoe.config import ClusterConfig, Config, ConfigError

GIB = 2**30


def here(cores=2, gpus=0, memory=16 * GIB, needed=0, **keys):
    return place_here(ClusterConfig(**keys), Machine(cores, gpus), memory, needed)


@pytest.mark.parametrize(("workers", "threads", "cpus"), [(1, 8, 8), (2, 4, 4), (3, 2, 2), (8, 1, 1), (12, 1, 0.66)])
def test_cores_are_shared_out_evenly(workers, threads, cpus):
    placement = here(cores=8, workers=workers)
    assert (placement.device, placement.threads, placement.cpus) == ("cpu", threads, cpus)


def test_a_core_takes_four_threads_and_no_more():
    assert here(workers=8).cpus == 0.25
    assert here(workers=2, threads=4).cpus == 1
    with pytest.raises(ConfigError, match=r"workers=9 .* 2 cores.* at most 8"):
        here(workers=9)
    with pytest.raises(ConfigError, match=r"workers=2 with cluster.threads=5 .* at most 8"):
        here(workers=2, threads=5)


def test_a_model_beyond_memory_is_refused_unless_gpus_hold_it():
    with pytest.raises(ConfigError, match=r"at least 20.8 GiB.* has 16.0 GiB"):
        here(workers=2, needed=10 * GIB)
    assert here(workers=2, gpus=2, needed=10 * GIB).device == "cuda"


def test_each_worker_needs_a_gpu_of_its_own():
    with pytest.raises(ConfigError, match=r"workers=3 needs one GPU .* has 2"):
        here(gpus=2, workers=3)
    with pytest.raises(ConfigError, match=r"workers=1 needs one GPU .* has 0"):
        here(device="cuda")
    assert here(gpus=2, workers=3, device="cpu").device == "cpu"


def test_a_worker_on_a_cluster_fits_within_one_node():
    nodes = [Machine(0, 0), Machine(8, 0), Machine(4, 0)]
    assert [place_on(ClusterConfig(workers=count), nodes).threads for count in (1, 2, 3, 4, 12)] == [8, 4, 4, 2, 1]
    with pytest.raises(ConfigError, match=r"workers=13 .* 12 cores, with room for 12"):
        place_on(ClusterConfig(workers=13), nodes)
    with pytest.raises(ConfigError, match=r"workers=2 with cluster.threads=5 .* room for 1\."):
        place_on(ClusterConfig(workers=2, threads=5), nodes)


def test_a_gpu_worker_on_a_cluster_leaves_cores_for_the_other_gpus():
    placement = place_on(ClusterConfig(workers=2), [Machine(256, 0), Machine(64, 8)])
    assert (placement.device, placement.cpus) == ("cuda", 8)


def test_a_cluster_that_is_too_small_is_accepted_only_if_nodes_may_come_or_fewer_workers_will_do():
    nodes, keys = [Machine(2, 0)], {"workers": 4, "device": "cpu"}
    with pytest.raises(ConfigError, match=r"workers=4 .* room for 2, and the run needs at least 3\."):
        place_on(ClusterConfig(**keys), nodes, fewest=3)
    with pytest.raises(ConfigError, match=r"workers=4 needs one GPU .* has 2"):
        place_on(ClusterConfig(workers=4), [Machine(8, 2)])
    accepted = [
        place_on(ClusterConfig(**keys), nodes, fewest=2),
        place_on(ClusterConfig(**keys), nodes, autoscaled=True),
        place_on(ClusterConfig(**keys, wait_s=5), []),
    ]
    assert [(each.workers, each.threads, each.wait_s) for each in accepted] == [(4, 1, 600), (4, 1, 600), (4, 1, 5)]


def test_a_head_that_has_no_gpu_yet_does_not_settle_for_cpus():
    head = [Machine(8, 0)]
    with pytest.raises(ConfigError, match=r"cluster.device=auto cannot decide.*cluster.device=cuda"):
        place_on(ClusterConfig(), head, autoscaled=True)
    with pytest.raises(ConfigError, match=r"cluster.device=auto cannot decide"):
        place_on(ClusterConfig(wait_s=60), head)
    assert place_on(ClusterConfig(device="cuda"), head, autoscaled=True).device == "cuda"


@pytest.mark.parametrize(
    ("gpus", "workers", "expert", "together"),
    [
        ([8, 8], 16, 8, 8),
        ([6, 6], 8, 4, 4),
        ([6, 2], 8, 4, 2),
        ([8, 8], 16, 16, 8),
        ([3, 1], 4, 2, 1),
        ([3], 4, 2, None),
    ],
)
def test_as_much_of_an_expert_group_as_fits_is_reserved_on_one_node(gpus, workers, expert, together):
    placement = Placement(workers, "cuda", 1, 1, 1, 1, expert)
    assert placement.together([Machine(64, count) for count in gpus]) == together


def test_ranks_keep_as_many_expert_groups_within_a_node_as_any_order_could():
    rng = random.Random(0)
    for _ in range(40):
        expert = rng.choice([2, 3])
        nodes = rng.choices("abc", k=6)

        def within(order, nodes=nodes, expert=expert):
            return sum(len({nodes[worker] for worker in order[first:][:expert]}) == 1 for first in range(0, 6, expert))

        order = rank_order(nodes, expert)
        assert sorted(order) == list(range(6))
        assert within(order) == max(map(within, itertools.permutations(range(6))))


def test_a_range_of_workers_has_a_layout_for_each_size_that_divides_the_batch():
    keys = {"cluster.workers": 8, "cluster.min_workers": 2, "parallel.expert": 4, "train.global_batch": 48}
    found = layouts(Config.from_flat(keys | {"model.moe.experts": 8, "train.micro_batch": 3}))
    shapes = [(each.cluster.workers, each.parallel.expert, each.micro_batch) for each in found]
    assert shapes == [(8, 4, 3), (6, 2, 2), (4, 4, 3), (3, 1, 2), (2, 2, 3)]
    assert len(layouts(Config.from_flat(keys | {"cluster.min_workers": None}))) == 1
    with pytest.raises(ConfigError, match=r"min_workers=9 is above cluster.workers=8"):
        Config.from_flat(keys | {"cluster.min_workers": 9})
