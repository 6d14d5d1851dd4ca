"""The chaos benchmark, with one kill of each kind. `compare` itself raises unless the weights are equal."""

from collections import Counter

import pytest

from benchmarks.chaos import KINDS, STEPS_AFTER, compare, moments
from raymoe.run.saved import read_run
from tests.launch.commands import read_wandb


@pytest.mark.slow
def test_a_killed_worker_node_and_driver_change_no_bit_and_repeat_no_step(nodes, tmp_path):
    plan = moments(3)
    rows = compare(plan, tmp_path, nodes)
    assert sorted(row["killed"] for row in rows) == sorted(KINDS)
    assert sum(row["during a save"] for row in rows) >= 2

    history = [entry["item"] for entry in read_wandb(tmp_path / "broken")["history"]]
    assert [entry["_step"] for entry in history] == list(range(1, plan[-1].step + STEPS_AFTER + 1))
    assert [entry["loss"] for entry in history] == [each["loss"] for each in read_run(tmp_path / "unbroken").records()]


def test_the_full_plan_has_ten_kills_of_each_kind_and_four_of_them_during_a_save():
    counts = Counter((moment.kind, moment.during_save) for moment in moments(30))
    assert counts == {(kind, saving): 4 if saving else 6 for kind in KINDS for saving in (True, False)}
