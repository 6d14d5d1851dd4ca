"""The chaos benchmark, with one kill of each kind. `compare` itself raises unless the weights and W&B agree."""

import shutil
from collections import Counter

import pytest

from benchmarks.chaos import FAULTS, PATHS, check_equal, compare, draw
from benchmarks.faults import Fault, Losses
from raymoe.run.saved import read_run
from raymoe.storage import StoragePath
from tests.whole_runs import checkpoint, run, saved_tensors


@pytest.mark.slow
def test_a_killed_worker_node_and_driver_change_no_bit_and_repeat_no_step(nodes, tmp_path):
    plan = [Fault("kill_driver", "save", 9, 0), Fault("kill_node", "step", 20, 0), Fault("kill_worker", "save", 30, 0)]
    keys = PATHS["muon-borrowing"] | {"cluster.timeout_s": 300}
    nodes.add("spare")
    try:
        rows = compare(keys, {StoragePath(tmp_path / "broken"): plan}, tmp_path, nodes, Losses())
    finally:
        nodes.kill("spare")
    assert [row["restarts"] for row in rows] == [0, 1, 1]


def test_the_full_plan_has_200_faults_and_every_path_meets_every_one():
    drawn = [(path, fault) for path in PATHS for store in ("disk", "bucket") for fault in draw(path, store)]
    assert len(drawn) == 200
    assert len({(path, fault.name) for path, fault in drawn}) == len(PATHS) * len(FAULTS)
    assert min(Counter(FAULTS[fault.name].kind for _, fault in drawn).values()) >= 20


@pytest.mark.parametrize("damage", ["model.norm.weight", "adam2.norm.weight", "metrics.jsonl"])
def test_the_comparison_finds_one_bit_of_a_weight_or_a_moment_and_a_repeated_step(text, tmp_path, damage):
    run(text, whole := tmp_path / "whole", {"train.steps": 2})
    check_equal(read_run(whole), read_run(shutil.copytree(whole, broken := tmp_path / "broken")))
    if damage == "metrics.jsonl":
        file = broken / damage
        old = file.read_bytes().splitlines(keepends=True)[0]
        new = 2 * old
    else:
        file, old = checkpoint(broken, 2) / "__0_0.distcp", saved_tensors(broken, 2)[damage].numpy().tobytes()
        new = bytes([old[0] ^ 1]) + old[1:]
    file.write_bytes(file.read_bytes().replace(old, new))
    with pytest.raises(AssertionError, match=damage):
        check_equal(read_run(whole), read_run(broken))
