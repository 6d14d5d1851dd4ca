"""`launch submit`, `status`, `logs` and `stop` against a real head with a token."""

import contextlib
import io
import json
import os
import re
import secrets
import shlex
import signal
import socket
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import ray
import yaml

from raymoe.cluster import jobs
from raymoe_launch.cli import main
from tests.cluster.nodes import Nodes
from tests.launch.commands import TEXT, eventually
from tests.launch.test_manual import DOCS, QUIET, TINY, records, shrunk
from tests.promises.pages import commands

pytestmark = pytest.mark.slow

KEYS = {name: secrets.token_hex(12) for name in ("WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY", "HF_TOKEN")}
RUN_DIR = 'runs/it\'s "a" $(touch ran) `touch ran` $HOME'
PRESET = "layers: 1\nwidth: 32\nseq_len: 16\nmoe: {experts: 4, hidden: 16}\n"
# It proves that a worker has the keys. Its step is slow once, as a large model's is: Ray alone would kill after 3 s.
ROUTER = """
import os, pathlib, time
from raymoe import Router

class Mine(Router):
    def __init__(self, width, config, folder):
        super().__init__(width, config)
        self.folder = pathlib.Path(folder)
        (self.folder / "seen").write_text(os.environ["AWS_SECRET_ACCESS_KEY"][::-1])

    def logits(self, tokens):
        if (self.folder / "slow").exists():
            (self.folder / "slow").unlink()
            time.sleep(5)
        return super().logits(tokens)
"""


def launch(*arguments):
    """In this process, which spares each command the import of Ray."""
    output, handler = io.StringIO(), signal.getsignal(signal.SIGTERM)
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        code = main(arguments)
    signal.signal(signal.SIGTERM, handler)
    return SimpleNamespace(code=code, text=output.getvalue())


@pytest.fixture(scope="module")
def nodes():
    with Nodes(cores=(), head_cores=1, dashboard=True) as nodes, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("WANDB_", "AWS_")) or name.endswith("_ADDRESS")]:
            patch.delenv(name)
        for name, value in (nodes.credentials | KEYS | {"WANDB_MODE": "offline", "EXPERIMENT": "from here"}).items():
            patch.setenv(name, value)
        patch.chdir(nodes.shared)
        yield nodes


@pytest.fixture(scope="module")
def story(nodes):
    """Submits a run, submits it twice, stops it in a slow step, and submits it again to finish."""
    (nodes.shared / "my configs/model").mkdir(parents=True)
    (nodes.shared / "my configs/model/mine.yaml").write_text(PRESET)
    (nodes.shared / "my_router.py").write_text(ROUTER)
    (nodes.shared / "text.txt").write_text(TEXT)
    (marks := nodes.root / "marks").mkdir()
    at, folder = f"cluster.address={nodes.dashboard_url}", nodes.shared / RUN_DIR
    command = ["submit", "--config-dir", "my configs", "model=mine", "data.path=text.txt", f"run.dir={RUN_DIR}"]
    command += ["model.moe.router._target_=my_router.Mine", f"model.moe.router.folder={marks}", "train.global_batch=2"]
    command += ["wandb.name=${oc.env:EXPERIMENT} ${model.width} \\${seed}", "checkpoint.every=100000"]
    command += ["train.log_every=1", "eval.sequences=2"]
    first = launch(*command, "train.steps=100000", at)
    assert first.code == 0, first.text
    job = re.search(r"raymoe-\w+", first.text)[0]
    again = launch(*command, "train.steps=100000", at)
    for _ in range(300):
        time.sleep(1)
        if re.search("loss| failed ", launch("status", job, at).text):
            break
    running, unnamed = launch("status", job, at), launch("stop", at)
    assert " running " in running.text, launch("logs", job, at).text
    (nodes.shared / "my_router.py").rename(marks / "aside")  # the workers have their own copy
    (marks / "slow").touch()
    assert eventually(lambda: not (marks / "slow").exists())
    stopped = launch(*shlex.split(first.text.splitlines()[-1])[1:])
    step = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])["step"]
    (marks / "aside").rename(nodes.shared / "my_router.py")
    second = launch(*command, f"train.steps={step + 2}", f"cluster.address={nodes.address}")
    followed = launch("logs", "-f", at)
    return SimpleNamespace(**locals())


def test_submit_detaches_and_says_what_it_sent_and_how_to_follow(story):
    assert "Files sent: my_router.py, model/mine.yaml." in story.first.text
    assert "WANDB_API_KEY" in story.first.text
    assert f"launch logs {story.job} {story.at} --follow" in story.first.text
    assert "loss" in story.running.text


def test_the_same_submit_finds_the_running_job(story):
    assert story.again.code == 0
    assert re.search(f"already (pending|running), as {story.job}", story.again.text)


def test_stop_waits_for_the_save_and_the_next_submit_resumes(story):
    assert story.stopped.code == 0
    assert "Stopped, and saved" in story.stopped.text
    assert not re.search("Traceback|W&B failed", story.stopped.text)
    assert story.followed.code == 0, story.followed.text
    assert f"checkpoint of step {story.step}." in story.followed.text
    steps = [json.loads(line)["step"] for line in (story.folder / "metrics.jsonl").read_text().splitlines()]
    assert steps == list(range(1, story.step + 3))


def test_stop_never_guesses_the_job(story):
    assert story.unnamed.code == 2
    assert story.job in story.unnamed.text
    assert "already stopped" in launch("stop", story.job, story.at).text


def test_values_stay_text_and_are_resolved_once(story, nodes):
    assert json.loads((story.folder / "run.json").read_text())["config"]["wandb.name"] == "from here 32 ${seed}"
    assert yaml.safe_load((story.folder / "config.yaml").read_text())["data"]["path"] == str(nodes.shared / "text.txt")
    assert not list(nodes.root.rglob("ran"))


def test_keys_reach_the_workers_and_no_file_or_output(story, nodes):
    assert (story.marks / "seen").read_text()[::-1] == KEYS["AWS_SECRET_ACCESS_KEY"]
    files = [file for file in nodes.root.rglob("*") if file.is_file()]
    assert {"raylet.out", "gcs_server.out", "runtime_env_agent.log", "config.yaml"} <= {file.name for file in files}
    outputs = [told.text for told in vars(story).values() if hasattr(told, "text")] + [launch("status", story.at).text]
    hidden = re.compile("|".join([*KEYS.values(), nodes.credentials["RAY_AUTH_TOKEN"]]).encode())
    assert [file for file in files if hidden.search(file.read_bytes())] == []
    assert not hidden.search("".join(outputs).encode())


def test_each_form_of_address_finds_the_same_jobs_and_the_key_overrules_the_environment(story, nodes, monkeypatch):
    listed = launch("status", story.at).text
    assert re.search(f"{story.job} +stopped .* train --config-dir 'my configs'.*\n.* succeeded ", listed)
    for address in (nodes.dashboard_url + "/", nodes.dashboard_url.removeprefix("http://"), nodes.address):
        monkeypatch.setenv("RAY_ADDRESS", address)
        assert launch("status").text == listed
    assert launch("status", "cluster.address=auto").text == listed
    monkeypatch.setenv("RAY_ADDRESS", "nonsense")
    assert launch("status", story.at).text == listed


def test_a_failure_on_the_cluster_shows_in_the_log_and_the_exit_code(story):
    sent = launch("submit", "-m", "optim.lr=1e-3,2e-3", "data.path=absent.txt", "wandb.mode=disabled", story.at)
    followed = launch("logs", re.search(r"raymoe-\w+", sent.text)[0], "--follow", story.at)
    assert followed.code == 1
    assert "/absent.txt" in followed.text
    assert "Traceback" not in followed.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["submit", "train.stepz=1", "{at}"], "Did you mean train.steps"),
        (["submit", "model.moe.top_k=99", "{at}"], "top_k=99"),
        (["submit", "optim.lr=1,2", "{at}"], "-m"),
        (["submit", "-m", "optim.lz=1,2", "{at}"], "Did you mean optim.lr"),
        (["submit", "-m", "seed=0,1", "model.moe.top_k=99", "{at}"], "No trial can run"),
        (["submit", "-m", "seed=0,1", "hydra.sweeper.max_batch_size=0", "{at}"], "must be at least 1"),
        (["submit", "cluster.timeout_s=1e15", "{at}"], "must be at most"),
        (["submit"], "RAY_ADDRESS"),
        (["status", "cluster.address=ray://127.0.0.1:1"], "must be the dashboard's URL"),
        (["status", "cluster.address=http://me:hidden@127.0.0.1:1"], "URL with keys"),
        (["status", "cluster.address=http://{closed}"], "Connection refused"),
        (["submit", "cluster.address={closed}"], "Connection refused"),
        (["logs", "../version", "{at}"], "has no job ../version"),
        (["stop", "a", "b", "{at}"], "takes one job"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_sent(nodes, arguments, message):
    at = f"cluster.address={nodes.dashboard_url}"
    before = launch("status", at).text.count("raymoe-")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        told = launch(*(word.format(at=at, closed=f"127.0.0.1:{closed.getsockname()[1]}") for word in arguments))
    assert (told.code, told.text.count("\n")) == (2, 1), told.text
    assert message in told.text
    assert "hidden" not in told.text
    assert launch("status", at).text.count("raymoe-") == before


def test_a_server_that_never_answers_is_given_up(monkeypatch):
    monkeypatch.setattr(jobs, "CONNECT_TIMEOUT_S", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        told = launch("status", f"cluster.address=http://127.0.0.1:{silent.getsockname()[1]}")
    assert (told.code, "silent for 0.2 s" in told.text) == (2, True), told.text


def test_a_password_in_the_environments_address_is_refused_and_not_shown(monkeypatch):
    monkeypatch.setenv("RAY_API_SERVER_ADDRESS", "http://me:hidden@127.0.0.1:1")
    told = launch("status")
    assert (told.code, "holds a user or a password" in told.text, "hidden" in told.text) == (2, True, False)


def test_keys_are_not_sent_to_a_ray_that_would_log_them(nodes, monkeypatch):
    monkeypatch.setattr(jobs, "REDACTING_RAY", (2, int(ray.__version__.split(".")[1]) + 1))
    told = launch("submit", f"cluster.address={nodes.dashboard_url}")
    assert told.code == 2 and all(name in told.text and value not in told.text for name, value in KEYS.items())


def test_a_key_that_ray_would_alter_is_refused_by_name(nodes, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hidden${PART}")
    told = launch("submit", f"cluster.address={nodes.dashboard_url}")
    assert (told.code, "HF_TOKEN" in told.text, "hidden" in told.text) == (2, True, False)


@pytest.mark.parametrize(("address", "token"), [("dashboard_url", ""), ("address", "wrong")])
def test_a_missing_or_wrong_token_is_named(nodes, tmp_path, address, token):
    command = [sys.executable, "-m", "raymoe_launch", "status", f"cluster.address={getattr(nodes, address)}"]
    env = os.environ | {"RAY_AUTH_TOKEN": token, "HOME": str(tmp_path)}
    told = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (told.returncode, "Traceback" in told.stderr) == (2, False), told.stderr
    assert "needs its token" in told.stderr.splitlines()[-1]


@pytest.mark.usefixtures("without_actors")
def test_the_tutorial_that_goes_to_a_cluster(nodes, monkeypatch):
    """These nodes stand for its `ray start`, which would ask for a cloud's metadata and take fixed ports."""
    gradcheck, train, plan, _, _, doctor, submit, logs = commands(DOCS / "tutorial-cluster.md")
    at = f"cluster.address={nodes.dashboard_url}"
    for local in shrunk(gradcheck, *QUIET[:2]), shrunk(train, *QUIET, *TINY), shrunk(plan):
        assert (result := launch(*local)).code == 0, result.text
    monkeypatch.undo()  # from here on, with Ray's actors
    nodes.add("node-1")
    assert "is ready" in launch(*shrunk(doctor, f"cluster.address={nodes.address}")).text
    assert launch(*shrunk(submit, *QUIET, *TINY, "train.steps=30", at)).code == 0
    followed = launch(*shrunk(logs, at))
    assert followed.code == 0 and "checkpoint of step 20." in followed.text, followed.text
    assert [("worker1/token_share" in each) for each in records("runs/moved")] == [False, False, True]
