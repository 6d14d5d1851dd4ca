"""The Slurm script under real bash, and what can be checked of the KubeRay and Docker files without their engines."""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

from raymoe.config import Config
from raymoe_launch.compose import compose
from tests.launch.commands import eventually
from tests.launch.test_submission import AWKWARD

ROOT = Path(__file__).parents[2]
# Slurm needs root and its daemons, so each program that the script calls is one that notes how it was called.
STAND_IN = """
import json, os, signal, socket, subprocess, sys, time

name, arguments = os.path.basename(sys.argv[0]), sys.argv[1:]
signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
with open(os.environ["CALLS"], "a") as calls:
    print(json.dumps([name, arguments, os.environ.get("RAY_AUTH_TOKEN")]), file=calls)
if name == "srun":
    task = arguments[arguments.index("bash") :]
    for node in [subprocess.Popen(task, env=os.environ | {"SLURMD_NODENAME": each}) for each in ("first", "second")]:
        node.wait()
    open("nodes ended", "w")
elif arguments[:2] == ["show", "node"]:
    print("NodeName=first\\n   NodeAddr=127.0.0.1 NodeHostName=first")
elif name == "ray" and signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, []):
    open("scancel would end Ray", "w")
if "--head" in arguments:
    port = next(word for word in arguments if word.startswith("--port=")).removeprefix("--port=")
    listener = socket.create_server(("127.0.0.1", int(port)))
    time.sleep(300)
elif name == "raymoe" and "--cfg" not in arguments:
    time.sleep(300)
"""
RAY_MODULE = """
import os
def init(*_, **__): pass
def nodes(): return [{"Alive": True} for line in open(os.environ["CALLS"]) if line.startswith('["ray"')]
"""


def run_slurm_script(folder, arguments, number, restarts):
    """Signals the script once its driver runs. Returns the exit code, the output and the calls."""
    for name in ("srun", "scontrol", "ray", "raymoe"):
        (folder / name).write_text(f"#!{sys.executable} -IS{STAND_IN}")
        (folder / name).chmod(0o755)
    (folder / "python").symlink_to(sys.executable)
    (folder / "ray.py").write_text(RAY_MODULE)
    (calls := folder / "calls").touch()
    env = {"PATH": f"{folder}:{os.defpath}", "CALLS": str(calls), "RAY_AUTH_TOKEN": "stale", "SLURM_JOB_ID": "7"}
    env |= {"SLURM_JOB_NUM_NODES": "2", "SLURM_CPUS_ON_NODE": "4", "SLURMD_NODENAME": "first"}
    with open(folder / "output", "w") as output:
        script = subprocess.Popen(
            ["bash", ROOT / "launch/slurm.sh", *arguments],
            cwd=folder,
            env=env | {"SLURM_RESTART_COUNT": str(restarts)},
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        assert eventually(lambda: "cluster.address=" in calls.read_text()), (folder / "output").read_text()
        script.send_signal(number)
        code = script.wait(60)
        assert (folder / "nodes ended").exists(), "the script left Ray for Slurm to cancel"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(script.pid, signal.SIGTERM)
    return code, (folder / "output").read_text(), [json.loads(line) for line in calls.read_text().splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "restarts", "requeued"),
    [(signal.SIGUSR1, 0, True), (signal.SIGUSR1, 50, False), (signal.SIGTERM, 0, False)],
)
def test_slurm_passes_values_and_signals_to_the_driver_and_requeues_only_for_time(tmp_path, number, restarts, requeued):
    arguments = [f"wandb.name={AWKWARD}", "--config-dir", "my configs", "data.path=*"]
    code, output, calls = run_slurm_script(tmp_path, arguments, number, restarts)
    (*driver, address), token = [call[1:] for call in calls if call[0] == "raymoe"][-1]
    assert (code, driver) == (143, ["train", *arguments])
    assert not (tmp_path / "ran").exists() and not (tmp_path / "scancel would end Ray").exists()
    head, worker = [words for name, words, _ in calls if name == "ray"]
    assert f"--port={address.rpartition(':')[2]}" in head
    assert address.replace("cluster.", "--") in worker
    assert re.fullmatch("[0-9a-f]{64}", token)
    assert {seen for name, _, seen in calls if name == "ray"} == {token}
    assert token not in output + str([words for _, words, _ in calls])
    assert [words for name, words, _ in calls if name == "scontrol"][1:] == [["requeue", "7"]] * requeued


def test_the_rayjobs_config_composes_and_fits_its_pods(tmp_path):
    files, job = yaml.safe_load_all((ROOT / "launch/rayjob.yaml").read_text())
    (tmp_path / "run.yaml").write_text(files["data"]["run.yaml"])
    config, cluster = compose([], None, str(tmp_path / "run.yaml")), job["spec"]["rayClusterSpec"]
    (group,) = cluster["workerGroupSpecs"]
    pods = [cluster["headGroupSpec"]["template"]["spec"], group["template"]["spec"]]
    gpus = int(pods[1]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"])
    assert (config.cluster.workers, config.parallel.expert) == (group["replicas"] * gpus, gpus)
    head, worker = (
        {mount["name"]: mount["mountPath"] for mount in pod["containers"][0]["volumeMounts"]} for pod in pods
    )
    assert Path(config.run.dir).is_relative_to(head["shared"]) and head["shared"] == worker["shared"]
    words = shlex.split(job["spec"]["entrypoint"])
    assert words[-1] == f"{head['run']}/run.yaml"
    assert shlex.join(words) == job["spec"]["entrypoint"]  # nothing that a shell would change
    assert cluster["authOptions"] == {"mode": "token"}


def test_a_rayjob_has_time_to_save_and_every_pod_has_the_secrets():
    _, job = yaml.safe_load_all((ROOT / "launch/rayjob.yaml").read_text())
    cluster, variables = job["spec"]["rayClusterSpec"], yaml.safe_load(job["spec"]["runtimeEnvYAML"])["env_vars"]
    pods = [group["template"]["spec"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])]
    for pod in pods:
        (drain,) = (each["value"] for each in pod["containers"][0]["env"] if "DRAIN" in each["name"])
        waits = int(variables["RAY_JOB_STOP_WAIT_TIME_S"]), int(drain), pod["terminationGracePeriodSeconds"]
        assert Config().cluster.timeout_s <= waits[0] <= waits[1] < waits[2]
    pods.append(job["spec"]["submitterPodTemplate"]["spec"])
    secrets = [
        (pod["imagePullSecrets"], pod["containers"][0]["envFrom"], pod["containers"][0]["image"]) for pod in pods
    ]
    assert secrets == secrets[:1] * 3


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_an_image_is_pinned_is_not_root_and_copies_every_package(kind):
    lines = (ROOT / f"docker/{kind}.Dockerfile").read_text().splitlines()
    (base,), (user,) = ([line for line in lines if line.startswith(word)] for word in ("FROM", "USER"))
    assert re.fullmatch(r"FROM \S+:\S+@sha256:[0-9a-f]{64}", base)
    assert user == "USER 1000:1000"
    (install,) = (line.split() for line in lines if "apt-get install" in line)
    assert {"g++", *["libibverbs1", "ibverbs-providers"] * (kind == "cuda")} <= set(install)
    assert ('NVIDIA_REQUIRE_CUDA="cuda>=13.0"' in "".join(lines)) == (kind == "cuda")  # which means driver 580
    copied = {source for line in lines if line.startswith("COPY") for source in line.split()[1:-1]}
    assert copied == {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for needed in (project["project"]["readme"], *project["tool"]["setuptools"]["package-dir"].values()):
        assert any(Path(needed).is_relative_to(source) for source in copied)
    assert set(re.findall(r"/src\[(\w+)\]", "".join(lines))) <= set(project["project"]["optional-dependencies"])


def test_compose_demands_a_token_and_publishes_only_on_localhost():
    services = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"]
    assert [port for service in services.values() for port in service.get("ports", [])] == ["127.0.0.1:8265:8265"]
    assert services["worker"]["deploy"]["replicas"] == 2
    for service in services.values():
        assert service["environment"]["RAY_AUTH_MODE"] == "token"
        assert service["environment"]["RAY_AUTH_TOKEN"].startswith("${RAY_AUTH_TOKEN:?")
