"""On a head and two one-core nodes, which have no folder in common with the driver but `nodes.shared`."""
# ruff: noqa: F811

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import ray

from raymoe.cluster import Cluster, Interrupted, supervisor
from raymoe.config import ClusterConfig, ConfigError, TrainingError
from raymoe.run.folder import open_run
from raymoe.run.saved import read_run
from raymoe.storage import StoragePath
from raymoe.train.events import Notice, Started
from raymoe.train.loop import run_worker
from tests.cluster.nodes import Nodes
from tests.launch.commands import PATIENCE_S, Launch, command_of, environment, eventually
from tests.runs import CPU, SMALL, small, write_text
from tests.s3 import s3  # noqa: F401

pytestmark = pytest.mark.slow

MISHAPS = """
import os, pathlib, signal, time, torch
from raymoe import Router

def first_time(name):
    mark = pathlib.Path(__file__).with_name(name)
    return not mark.exists() and mark.write_text(str(os.getpid()))

if first_time("frozen"):
    os.kill(os.getpid(), signal.SIGSTOP)

class Unlucky(Router):
    calls = 0

    def logits(self, tokens):
        self.calls += 1
        while self.calls == 4 and first_time("stuck"):
            time.sleep(600)
        if self.calls == 4 and first_time("faulty"):
            raise torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered")
        if self.calls == 4:
            raise ZeroDivisionError("the user's own")
        return super().logits(tokens)
"""


@pytest.fixture(scope="module", autouse=True)
def _text_on_the_drivers_desk(nodes):
    write_text(nodes.desk / "text")


@pytest.fixture
def cluster(ray_cluster):
    with Cluster(ray_cluster.address) as cluster:
        yield cluster


def watching(report):
    return lambda _: contextlib.nullcontext(report)


def launch(nodes, command, *arguments, env=None):
    return subprocess.run(
        [sys.executable, "-m", "raymoe_launch", command, f"cluster.address={nodes.address}", *arguments],
        cwd=nodes.desk,
        env=environment(nodes.desk) | (nodes.credentials if env is None else env),
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
    )


def drain(nodes, name):
    """As `ray start` does on SIGTERM, and an autoscaler before a preemption."""
    commands = (command_of(each) for each in psutil.Process(nodes.processes[name].pid).children())
    (node,) = {word.partition("=")[2] for words in commands for word in words if word.startswith("--node_id=")}
    options = [f"--address={nodes.address}", f"--node-id={node}", "--reason=DRAIN_NODE_REASON_PREEMPTION"]
    command = [sys.executable, "-m", "ray.scripts.scripts", "drain-node", *options, "--reason-message=test"]
    env = environment(nodes.desk) | nodes.credentials | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    subprocess.run(command, env=env, check=True)


@pytest.fixture(scope="module")
def elastic(nodes, s3):
    """A run in S3 loses a node, grows when it returns, gives it up, and is stopped by Ctrl-C."""
    keys = SMALL | {"data.path": str(nodes.desk / "text"), "train.steps": 10**6, "optim.lr": 1e-4}
    keys |= {"checkpoint.every": 10, "eval.every": 10**6, "wandb.mode": "disabled"}
    run_dir = s3.url()
    layout = ["cluster.workers=2", "cluster.min_workers=1", "parallel.expert=2", f"cluster.address={nodes.address}"]
    arguments = [*(f"{name}={value}" for name, value in keys.items()), *layout, f"run.dir={run_dir}"]
    scratch = {"TMPDIR": str(nodes.desk)}
    with nodes.restoring("node-1"), Launch(nodes.desk, *arguments, env=nodes.credentials | scratch) as command:
        command.read_until(" 15/")
        hosts = [nodes.holding(worker.pid) for worker in nodes.workers()]
        nodes.kill("node-1")
        command.read_until("on 1 cpu worker")
        command.read_until("tokens/s")
        nodes.add("node-1", wait=False)
        command.read_until("on 2 cpu workers")
        command.read_until("tokens/s")
        drain(nodes, "node-1")
        command.read_until("on 1 cpu worker")
        command.read_until("tokens/s")
        command.send(signal.SIGINT)
        command.finish()
    return SimpleNamespace(command=command, keys=keys, saved=read_run(run_dir), hosts=hosts)


def test_a_run_shrinks_when_a_node_is_lost_and_grows_when_it_returns(elastic, nodes):
    told = [
        line for line in elastic.command.lines if not re.match(r"step|\S+ parameters|Run folder|.* is damaged", line)
    ]
    expected = [
        r"Worker \d \(pid \d+ on node-1\) was lost with its node\. Restarting \(1 of 3\)\.",
        r"Training on 1 of 2 workers, with parallel.expert=1 and train.micro_batch=4\.",
        r"Going on from the checkpoint of step \d+0\.",
        r"There is room for more workers\. .*",
        r"Training on 2 of 2 workers, with parallel.expert=2 and train.micro_batch=4\.",
        r"Going on from the checkpoint of step \d+\.",
        r"Worker \d \(pid \d+ on node-1\) is about to lose its node\. Saving, to start again\.",
        r"Training on 1 of 2 workers, .*",
        r"Going on from the checkpoint of step \d+\.",
        r"Stopping at the end of this step\. .*",
        r"Stopped, and saved in s3://.*",
    ]
    assert re.fullmatch("\n".join(expected), "\n".join(told)), told
    assert (elastic.hosts, elastic.command.code) == (["node-1", "node-2"], 130)
    assert eventually(lambda: not nodes.workers())


def test_a_drained_node_costs_no_step(elastic):
    before, _, after = elastic.command.output.partition("is about to lose its node")
    meanwhile, resumed, after = re.split(r"Going on from the checkpoint of step (\d+)", after)
    last, following = re.findall(r"step +(\d+)/", before + meanwhile)[-1], re.findall(r"step +(\d+)/", after)[0]
    assert int(last) == int(resumed) == int(following) - 1


def test_a_driver_whose_idle_node_is_drained_saves_first(text):
    with Nodes(cores=(1,)) as own:
        keys = SMALL | own.keys | {"data.path": text, "wandb.mode": "disabled", "run.dir": own.shared / "run"}
        keys |= dict.fromkeys(["train.steps", "checkpoint.every", "eval.every"], 10**6)
        with Launch(own.desk, *(f"{name}={value}" for name, value in keys.items()), env=own.credentials) as command:
            command.read_until("tokens/s")
            drain(own, "head")
            assert command.finish().code == 143, command.output[-2000:]
        saved = read_run(str(own.shared / "run"))
        assert saved.reached == saved.records()[-1]["step"]


def test_workers_get_the_drivers_settings_but_keep_their_nodes_interface(cluster, nodes, monkeypatch):
    sent = {"NCCL_IB_TC": "106", "HF_HOME": str(nodes.shared), "FI_PROVIDER": "efa", "PYTORCH_ALLOC_CONF": "a:b"}
    kept = {"NCCL_SOCKET_IFNAME": "the-drivers", "MY_PASSWORD": "hunter2"}
    for name, value in (sent | kept).items():
        monkeypatch.setenv(name, value)
    (seen,) = cluster.run(cluster.place(ClusterConfig(device="cpu")), lambda *_: dict(os.environ))
    assert {name: seen.get(name) for name in sent | kept} == sent | {"NCCL_SOCKET_IFNAME": "lo", "MY_PASSWORD": None}


def test_the_resized_run_has_the_curve_of_one_unbroken_process(elastic, tmp_path):
    records = elastic.saved.records()
    steps = iter(range(1, len(records) + 1))
    with open_run(small(elastic.keys, {"run.dir": str(tmp_path), "checkpoint.every": 10**6})) as run:
        run_worker(run, CPU, lambda _: None, stop=lambda: next(steps) == len(records))
        expected = list(run.history.records())
    assert [record["step"] for record in records] == list(range(1, elastic.saved.step("last") + 1))
    for name in ("loss", "grad_norm"):
        assert [each[name] for each in records] == pytest.approx([each[name] for each in expected], abs=1e-8, rel=0)


def test_the_keys_reach_the_workers_and_no_log_or_saved_file(elastic, nodes, s3):
    secrets = [s3.environment["AWS_SECRET_ACCESS_KEY"].encode(), nodes.credentials["RAY_AUTH_TOKEN"].encode()]
    texts = {path: path.read_bytes() for path in nodes.root.rglob("*") if path.is_file()}
    assert any(path.name.startswith("python-core-worker") for path in texts)
    texts |= {name: (elastic.saved.dir / name).read_bytes() for name in ("config.yaml", "run.json")}
    texts["output"] = elastic.command.output.encode()
    assert [name for name, text in texts.items() if any(secret in text for secret in secrets)] == []


def test_the_keys_are_in_none_of_the_tables_that_the_dashboard_shows(elastic, cluster, s3):
    cluster.nodes()
    tables = ray._private.state.state._connect_and_get_accessor()
    entries = [*tables.get_actor_table(None, None), *tables.get_job_table(), *tables.get_worker_table()]
    assert any(b"Worker" in entry for entry in entries)
    assert not any(s3.environment["AWS_SECRET_ACCESS_KEY"].encode() in entry for entry in entries)


def test_a_lone_worker_that_hangs_is_named_and_replaced_and_the_users_error_is_not_retried(cluster, nodes, monkeypatch):
    (nodes.shared / "mishaps.py").write_text(MISHAPS)
    monkeypatch.chdir(nodes.shared)
    keys = {"run.dir": "hanging", "data.path": str(nodes.desk / "text"), "checkpoint.every": 2}
    keys |= {"cluster.timeout_s": 3, "cluster.max_restarts": 9, "model.moe.router": {"_target_": "mishaps.Unlucky"}}
    events = []
    with pytest.raises(TrainingError, match=r"(?s)^Worker 0 .* failed:.*ZeroDivisionError: the user's own$"):
        cluster.train(small(keys), watching(events.append))
    told = "\n".join(event.text for event in events if isinstance(event, Notice))
    frozen, stuck = ((nodes.shared / name).read_text() for name in ("frozen", "stuck"))
    assert re.search(rf"Worker 0 \(pid {frozen} on node-\d\) hung: it does not answer\. Restarting", told), told
    assert re.search(rf"Worker 0 \(pid {stuck} on node-\d\) hung: it is in logits at .*mishaps.py:\d+\. Rest", told)
    assert re.search(r"Worker 0 .* had a fault on GPU.*: uncorrectable ECC error encountered\. Restarting", told)
    assert "ZeroDivisionError" not in told
    assert [event.step for event in events if isinstance(event, Started)][-3:-1] == [0, 2]
    assert eventually(lambda: not nodes.workers())


def test_a_driver_on_a_running_cluster_starts_no_process(nodes, text, tmp_path):
    keys = SMALL | nodes.keys | {"data.path": text, "wandb.mode": "disabled"}
    with Launch(tmp_path, *(f"{name}={value}" for name, value in keys.items()), env=nodes.credentials) as command:
        command.read_until("parameters")
        assert (command.finish().code, command.descendants) == (0, set()), command.output
    (run_dir,) = (tmp_path / "runs").iterdir()
    assert json.loads((run_dir / "metrics.jsonl").read_text().splitlines()[-1])["step"] == 10
    assert not (run_dir / "wandb").exists()


def test_a_start_has_a_time_limit_too(cluster, monkeypatch):
    monkeypatch.setattr(supervisor, "LEAST_START_S", 0)
    monkeypatch.setattr(supervisor, "TICK_S", 0.01)
    with pytest.raises(TrainingError, match=r"^Worker 0 \(on node-\d\) hung: it does not answer while it starts"):
        cluster.run(cluster.place(ClusterConfig(timeout_s=0.001)), print)


def test_a_node_that_cannot_see_the_data_says_so_once(cluster, nodes):
    if not nodes.isolated:
        pytest.skip("hiding a folder from a node needs mount namespaces")
    keys = {"run.dir": str(nodes.shared / "blind"), "data.path": str(nodes.desk / "text")}
    events = []
    with pytest.raises(ConfigError, match=r"^Worker 0 on \S+ does not see the data.* all nodes share"):
        cluster.train(small(keys, {"data.cache": str(nodes.desk / "tokens")}), watching(events.append))
    assert events == []


def test_a_cluster_that_is_too_small_is_refused_or_awaited_for_a_set_time(cluster):
    with pytest.raises(ConfigError, match=r"workers=3 is more than fit: the cluster has 2 cores, with room for 2"):
        cluster.place(ClusterConfig(workers=3))
    assert cluster.fits(small()) == 2
    events, wanted = [], "for nodes to join: the run needs 3 workers with 1 core each, and the cluster has room for 2."
    with pytest.raises(TrainingError) as caught:
        cluster.run(cluster.place(ClusterConfig(workers=3, device="cpu", wait_s=0.5)), print, events.append)
    assert events == [Notice(f"Waiting up to cluster.wait_s=0.5 s {wanted}")]
    assert str(caught.value) == f"Gave up after cluster.wait_s=0.5 s of waiting {wanted}"
    assert {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}


@pytest.mark.parametrize("token", [{}, {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "not-the-token"}])
def test_a_missing_or_wrong_token_is_one_clear_line(nodes, token):
    done = launch(nodes, "train", env=token)
    assert (done.returncode, done.stdout) == (2, "")
    assert re.fullmatch(r"Error: Cannot join the Ray cluster .*RAY_AUTH_TOKEN.*\n", done.stderr)
    assert "not-the-token" not in done.stderr


def test_auto_passes_over_a_dashboard_in_ray_address_and_names_a_malformed_one(nodes):
    env = nodes.credentials | {"RAY_TMPDIR": str(nodes.desk)}
    (nodes.desk / "ray").mkdir(exist_ok=True)
    (nodes.desk / "ray/ray_current_cluster").write_text(nodes.address)  # or Ray might find another test's cluster
    too_many = ["cluster.address=auto", "cluster.workers=4"]
    done = launch(nodes, "train", *too_many, env=env | {"RAY_ADDRESS": "http://127.0.0.1:1"})
    assert re.fullmatch(r"Error: cluster.workers=4 is more than fit: the cluster has 2 cores.*\n", done.stderr)
    assert (done.returncode, (nodes.desk / "runs").exists()) == (2, False)
    done = launch(nodes, "doctor", "cluster.address=auto", env=env | {"RAY_ADDRESS": "127.0.0.1:port"})
    assert re.fullmatch(r"Error: .*RAY_ADDRESS is not a head's host:port.*\n", done.stderr)


def test_the_doctor_passes_a_sound_cluster_and_leaves_nothing(nodes, s3):
    folder = s3.url()
    done = launch(nodes, "doctor", "data.path=text", f"run.dir={folder}/a/b", f"data.cache={nodes.shared}/new/cache")
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.findall(r"^(node-\d) .* 1 core, 0 GPUs +ok +ok +[\d.]+ ms +gloo on lo$", done.stdout, re.M) == [
        "node-1",
        "node-2",
    ]
    assert not StoragePath(folder).exists()
    assert not (nodes.shared / "new").exists()


@pytest.fixture(scope="class")
def odd_node(nodes):
    """It claims another torch, a GPU that it does not have, and to come from an autoscaler."""
    (nodes.shared / "site/torch-1.2.3.dist-info").mkdir(parents=True)
    (nodes.shared / "site/torch-1.2.3.dist-info/METADATA").write_text("Name: torch\nVersion: 1.2.3\n")
    path = os.pathsep.join([str(nodes.shared / "site"), *sys.path])
    env = {"PYTHONPATH": path, "RAY_NODE_TYPE_NAME": "large", "CUDA_VISIBLE_DEVICES": "99"}
    yield nodes.add("node-3", gpus=1, env=env)
    nodes.kill("node-3")


@pytest.mark.usefixtures("odd_node")
class TestWithAnOddNode:
    def test_the_doctor_names_the_node_at_fault(self, nodes):
        done = launch(nodes, "doctor", "cluster.device=cpu", "data.path=absent", "run.dir=mine")
        assert done.returncode == 1
        expected = [
            "driver: data.path=.*absent matches no file",
            *(f"node-{number}: it cannot see run.dir=.*/desk/mine" for number in (1, 2) if nodes.isolated),
            "node-3: it has torch 1.2.3, and the driver has 2",
            "node-3: it offers 1 GPU, and torch can use 0",
            *["node-3: it cannot see run.dir"] * nodes.isolated,
        ]
        assert re.fullmatch("Error: .*\n" + "".join(f"  {fault}.*\n" for fault in expected), done.stderr), done.stderr
        assert not (nodes.desk / "mine").exists()

    def test_an_autoscaler_is_asked_and_awaited_until_a_signal_comes(self, cluster):
        seen = []

        def look_and_signal(event):
            groups = ray.util.placement_group_table().values()
            seen.extend([event.text, *(group["bundles"] for group in groups if group["state"] == "PENDING")])
            signal.raise_signal(signal.SIGTERM)

        with pytest.raises(Interrupted):
            cluster.run(cluster.place(ClusterConfig(workers=2)), print, look_and_signal)
        assert seen == [
            "Waiting up to cluster.wait_s=600 s for the autoscaler to add nodes: the run needs 2 workers with 1 core"
            " and 1 GPU each, and the cluster has room for 1.",
            {bundle: {"CPU": 1, "GPU": 1} for bundle in (0, 1)},
        ]
