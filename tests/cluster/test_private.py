"""One private cluster serves all of these, which also shows that it outlives each kind of failure."""

import contextlib
import ipaddress
import json
import os
import re
import signal
import socket
import sys
import time
from types import SimpleNamespace

import psutil
import pytest
import ray

from raymoe.cluster import Cluster, Interrupted
from raymoe.config import ClusterConfig, ConfigError, TrainingError
from raymoe.train.events import Logged
from tests.launch.commands import Launch, command_of, eventually

pytestmark = pytest.mark.slow

# Each Python process of the cluster notes the hosts that it reaches for, and is kept from any that is not loopback.
WATCHER = """
import gc, json, os, sys

def note(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        host = arguments[0]
    else:
        return
    write(host)
    if host not in {loopback!r}:
        raise OSError("This test allows only loopback.")

def write(host):
    with open({log!r}, "a") as log:
        print(json.dumps([" ".join(sys.orig_argv), host]), file=log)

write(None)
sys.addaudithook(note)
gc.set_threshold(100_000)
"""
LOOPBACK = (None, "127.0.0.1", "::1", "localhost")


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    """With an empty home, and none of the settings that would keep a stock Ray to itself."""
    home, site = tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("site")
    (site / "sitecustomize.py").write_text(WATCHER.format(log=str(site / "hosts"), loopback=LOOPBACK))
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("RAY_", "GLOO_"))]:
            patch.delenv(name)
        patch.setenv("HOME", str(home))
        patch.setattr(sys, "path", [str(site), *sys.path])
        yield SimpleNamespace(home=home, hosts=site / "hosts")


@pytest.fixture(scope="module")
def cluster(user):
    with Cluster() as cluster:
        yield cluster


def run(cluster, function, report=lambda _: None, **keys):
    config = ClusterConfig(**{"workers": 2, "device": "cpu", "threads": 1} | keys)
    return cluster.run(cluster.place(config), function, report)


# The workers' functions are nested, so that they travel by value and the workers need not import pytest.


@pytest.fixture(scope="module")
def healthy(cluster):
    def look_around(device, report, stop):
        import aiohttp  # noqa: F401  # it is hidden from Ray's daemons alone
        import torch
        import torch.distributed as dist

        total = torch.tensor(dist.get_rank() + 1)
        dist.all_reduce(total)
        for step in range(200):
            report(Logged({"step": step, "rank": dist.get_rank()}))
        ours = [each for each in psutil.process_iter() if session_of(each) == os.getsid(0)]
        ports = [port for each in ours for port in sockets_of(each)]
        dist.barrier()
        return {
            "rank": dist.get_rank(),
            "sum": int(total),
            "threads": torch.get_num_threads(),
            "home": os.environ["HOME"],
            "address": ray.get_runtime_context().gcs_address,
            "hosts": {end.ip for port in ports for end in (port.laddr, port.raddr) if end},
        }

    def session_of(process):
        try:
            return os.getsid(process.pid)
        except OSError:
            return None

    def sockets_of(process):
        try:
            return psutil.Process(process.pid).net_connections("inet")
        except psutil.NoSuchProcess:
            return []

    events = []
    return run(cluster, look_around, events.append, threads=2), events


def test_workers_form_a_process_group_and_answer_by_rank(healthy):
    results, _ = healthy
    assert [(each["rank"], each["sum"], each["threads"]) for each in results] == [(0, 3, 2), (1, 3, 2)]


def test_all_of_the_first_workers_events_arrive_in_order(healthy):
    _, events = healthy
    logged = [event.record for event in events if isinstance(event, Logged)]
    assert logged == [{"step": step, "rank": 0} for step in range(200)]


def test_ray_and_gloo_use_only_loopback(healthy):
    hosts = [ipaddress.ip_address(host) for host in healthy[0][0]["hosts"]]
    assert hosts
    assert all((getattr(host, "ipv4_mapped", None) or host).is_loopback for host in hosts), hosts


def test_no_process_reaches_for_another_host(healthy, user):
    noted = [json.loads(line) for line in user.hosts.read_text().splitlines()]
    assert any("dashboard.py" in process for process, _ in noted)  # in a stock Ray, it asks which cloud it is on
    assert any(host for _, host in noted)
    assert [(process, host) for process, host in noted if host not in LOOPBACK] == []


def test_workers_have_the_users_home_and_nothing_is_written_there(healthy, user):
    assert healthy[0][0]["home"] == str(user.home)
    assert list(user.home.iterdir()) == []


def test_a_driver_without_the_token_is_turned_away(healthy, tmp_path):
    with Launch(tmp_path, f"cluster.address={healthy[0][0]['address']}") as launch:
        assert launch.finish().code == 2
    assert re.fullmatch(r"Error: Cannot join the Ray cluster .*token.*", launch.output)


def test_a_worker_that_raises_is_shown_with_its_own_error_and_its_peer_is_ended(cluster):
    def fail_on_one(device, report, stop):
        import torch.distributed as dist

        if dist.get_rank() == 1:
            time.sleep(0.5)
            raise ZeroDivisionError("only here")
        report(Logged({"pid": os.getpid()}))
        dist.barrier()

    events = []
    with pytest.raises(TrainingError, match=r"(?s)^Worker 1 .*fail_on_one.*ZeroDivisionError: only here$") as caught:
        run(cluster, fail_on_one, events.append)
    assert "gloo" not in str(caught.value)
    with contextlib.suppress(psutil.NoSuchProcess):
        psutil.Process(events[-1].record["pid"]).wait(timeout=60)


def test_an_explained_error_wins_over_the_earlier_error_of_a_peer(cluster):
    def refuse_on_one(device, report, stop):
        import torch.distributed as dist

        if dist.get_rank() == 0:
            raise dist.DistNetworkError("Connection closed by peer")
        time.sleep(0.5)
        raise ConfigError("data.path=x is missing.")

    with pytest.raises(ConfigError, match=r"^data\.path=x is missing\.$"):
        run(cluster, refuse_on_one)


def test_a_stalled_worker_is_named_with_the_place(cluster):
    def stall_on_one(device, report, stop):
        import torch.distributed as dist

        if dist.get_rank() == 1:
            time.sleep(600)
        dist.barrier()

    with pytest.raises(TrainingError, match=r"^Worker 1 .* hung: it is in stall_on_one at .*\n.*timeout_s=2\."):
        run(cluster, stall_on_one, timeout_s=2)


def test_a_killed_worker_is_named_with_the_end_of_its_stderr(cluster, capfd):
    def die_on_one(device, report, stop):
        import torch.distributed as dist

        dist.barrier()
        if dist.get_rank() == 1:
            os.write(2, b"about to go\n")
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()

    with pytest.raises(TrainingError, match=r"(?s)^Worker 1 [^\n]* died: .*about to go$"):
        run(cluster, die_on_one)
    assert capfd.readouterr() == ("", "")


def test_a_second_signal_ends_workers_that_are_slow_to_stop(cluster):
    def linger(device, report, stop):
        stop()
        report(Logged({"stopping": False}))
        while not stop():
            time.sleep(0.05)
        time.sleep(0.5)
        report(Logged({"stopping": True}))
        time.sleep(5)
        report(Logged({"stopping": "outlived the signal"}))

    seen = []

    def signal_on(event):
        if isinstance(event, Logged):
            seen.append(event.record["stopping"])
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(Interrupted) as caught:
        run(cluster, linger, signal_on, workers=1)
    assert (caught.value.number, caught.value.orderly, seen) == (signal.SIGTERM, False, [False, True])


def test_a_private_cluster_whose_node_has_died_is_not_waited_for(cluster):
    """The last to use the cluster."""
    (node,) = cluster.nodes()
    (raylet,) = (each for each in psutil.Process().children(True) if f"--node_id={node.id}" in command_of(each))
    raylet.kill()
    assert eventually(lambda: not cluster.nodes())
    with pytest.raises(TrainingError, match="The private Ray cluster has died"):
        run(cluster, print)


def test_an_address_that_is_malformed_or_closed_is_refused():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        closed = f"127.0.0.1:{unused.getsockname()[1]}"
        for address, message in [(closed, "No Ray cluster answers"), ("ray://127.0.0.1:1", "host:port"), ("x", "port")]:
            with pytest.raises(ConfigError, match=message), Cluster(address) as other:
                other.place(ClusterConfig())
