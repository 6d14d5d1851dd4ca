import re
import signal
import subprocess
import sys
from unittest import mock

import pytest
import torch

from raymoe.cluster import Cluster
from raymoe.moe.router import Router
from raymoe_launch.cli import main
from tests.launch.commands import PATIENCE_S, environment


@pytest.fixture
def without_ray(monkeypatch):
    """One worker's function runs in this process, where a test can patch it."""
    monkeypatch.setattr(Cluster, "run", lambda _self, _placement, work: [work(torch.device("cpu"), None, None)])
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


def verdicts(output):
    return dict(re.findall(r"^([a-zA-Z ]+?) {2,}\d.* (ok|FAIL)$", output, re.MULTILINE))


@pytest.mark.slow
def test_two_workers_with_split_experts_pass_and_write_nothing(tmp_path):
    command = [sys.executable, "-m", "raymoe_launch", "gradcheck", "cluster.workers=2", "parallel.expert=2"]
    done = subprocess.run(
        command, cwd=tmp_path, env=environment(tmp_path), capture_output=True, text=True, timeout=PATIENCE_S
    )
    assert done.returncode == 0, done.stdout + done.stderr
    rows = "embedding", "norms", "attention", "router", "experts", "head", "task loss", "auxiliary loss"
    assert verdicts(done.stdout) == dict.fromkeys(rows, "ok")
    assert "56 tokens" in " ".join(done.stdout.split())  # two sequences from each worker
    assert [path.name for path in tmp_path.rglob("*")] == ["home"]


def test_the_7b_preset_is_checked_on_one_cpu_and_told_how_it_shrank(without_ray, capsys):
    assert main(["gradcheck", "model=7b", "cluster.device=cpu", "model.moe.kernel=grouped"]) == 0
    output = " ".join(capsys.readouterr().out.split())
    assert "model.width=16 (from 2048)" in output
    assert "model.moe.kernel=auto (from grouped)" in output


def test_a_mismatch_exits_with_an_error_that_names_the_group_and_the_cause(without_ray, capsys):
    forward = Router.forward

    def without_auxiliary_gradient(*args):
        routing = forward(*args)
        return routing._replace(aux_loss=routing.aux_loss.detach())

    with mock.patch.object(Router, "forward", without_auxiliary_gradient):
        assert main(["gradcheck", "cluster.device=cpu"]) == 1
    output, errors = capsys.readouterr()
    assert (verdicts(output)["router"], verdicts(output)["head"]) == ("FAIL", "ok")
    assert re.search(r"router: .*auxiliary loss's is missing", errors)
    assert "fault is in backward" in errors
