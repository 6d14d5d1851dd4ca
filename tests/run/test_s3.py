"""Runs, tokens and forks in a real S3 server."""

import contextlib
import hashlib
import hmac
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from unittest import mock

import pytest

from raymoe import storage
from raymoe.config import ConfigError, TrainingError
from raymoe.run import lock
from raymoe.run.folder import open_run
from raymoe.run.lock import LEASE, locked
from raymoe.run.saved import read_run
from raymoe.storage import StoragePath
from raymoe.train import train
from raymoe.train.events import Logged
from raymoe.train.loop import run_worker
from tests.runs import CPU, small
from tests.s3 import free_ports, proxy, s3  # noqa: F401
from tests.test_storage import check_every_operation
from tests.whole_runs import Crash, assert_same_bits, curve, notices, run, saved_steps, saved_tensors, started_at

# ruff: noqa: F811
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _own_scratch_and_a_quick_lease(tmp_path, monkeypatch):
    (tmp_path / "driver").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "driver"))
    monkeypatch.setattr(lock, "CONTEST_S", 0.01)
    monkeypatch.setattr(lock, "RENEW_S", 0.1)


@pytest.fixture(scope="module")
def local(text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("local")
    run(text, folder)
    return folder


def test_a_path_behaves_as_on_a_disk(s3):
    check_every_operation(StoragePath(s3.url()))


def test_a_broken_run_resumes_on_a_new_driver_bit_for_bit(s3, text, local, tmp_path, monkeypatch):
    url = s3.url()
    with pytest.raises(Crash):
        run(text, url, crash_at=9)
    (StoragePath(url) / "checkpoints/step-00000008/__0_0.distcp").write_bytes(b"damaged")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with mock.patch("raymoe.data.prepare.write_chunks", side_effect=AssertionError("it tokenised again")):
        events = run(text, url.upper()[:2] + url[2:] + "/")
    assert (started_at(events), "step-00000008 is damaged" in notices(events)) == (5, True)
    assert curve(url) == curve(local)
    assert saved_steps(url) == saved_steps(local)
    for file in (StoragePath(url) / "checkpoints/step-00000010").children():
        file.copy_to(StoragePath(tmp_path) / "checkpoints/step-00000010" / file.name)
    assert_same_bits(saved_tensors(tmp_path, 10), saved_tensors(local, 10))
    assert read_run(url).finished and not (StoragePath(url) / LEASE).exists()


def work_on_another_node(opened, environment, scratch):
    with mock.patch.dict(os.environ, environment), mock.patch.object(tempfile, "tempdir", str(scratch)):
        run_worker(opened, CPU, lambda event: None)


def test_workers_need_neither_the_drivers_disk_nor_the_parents(s3, workers, text, local, tmp_path):
    url, cache = s3.url(), s3.url()
    keys = read_run(local).config.flat() | {"run.dir": url, "data.cache": cache, "train.profile_step": 9}
    keys |= {"run.fork_from": str(local / "checkpoints/step-4"), "cluster.workers": 2, "parallel.expert": 2}
    with open_run(small(keys)) as opened:
        (tmp_path / "driver").rename(tmp_path / "out of sight")
        workers(2).run(work_on_another_node, opened, s3.environment, tmp_path)
    assert curve(url) == [pytest.approx(record, rel=1e-8) for record in curve(local)[4:]]
    assert len(list(tmp_path.glob("raymoe-*/tokens/*/tokens.bin"))) == 1
    assert not (StoragePath(url) / "tokens").exists()
    assert [
        json.loads(trace.read_bytes())["traceEvents"] != [] for trace in (StoragePath(url) / "traces").children()
    ] == [True] * 2

    (tmp_path / "driver").mkdir()
    run(text, tmp_path / "back", {"run.fork_from": f"{url}/checkpoints/step-8"})
    assert curve(tmp_path / "back") == [pytest.approx(record, rel=1e-8) for record in curve(local)[8:]]


def test_a_new_run_on_another_machine_finds_its_tokens_in_a_shared_cache(s3, text, tmp_path, monkeypatch):
    keys = {"data.path": str(text), "data.cache": s3.url()}
    with open_run(small(keys, {"run.dir": str(tmp_path / "first")})) as first:
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with (
        mock.patch("raymoe.data.prepare.write_chunks", side_effect=AssertionError("it tokenised again")),
        open_run(small(keys, {"run.dir": str(tmp_path / "second")})) as second,
    ):
        assert second.corpus.digest == first.corpus.digest and second.corpus.root != first.corpus.root


def test_damaged_tokens_are_not_trained_on(s3, text, tmp_path, monkeypatch):
    with open_run(small({"data.path": str(text), "run.dir": s3.url()})) as opened:
        tokens = opened.dir / "tokens" / opened.corpus.files()[0]
        tokens.write_bytes(tokens.read_bytes()[::-1])
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
        for _ in range(2):
            with pytest.raises(ConfigError, match=r"tokens in s3://.* are damaged"):
                run_worker(opened, CPU, print)


def test_a_run_in_use_is_refused_until_its_driver_is_killed(s3, text, monkeypatch):
    url = s3.url()
    script = (
        "import sys; from raymoe.storage import StoragePath; from raymoe.run import lock; lock.RENEW_S = 0.1\n"
        "with lock.locked(StoragePath(sys.argv[1])): print('held', flush=True); sys.stdin.read()"
    )
    monkeypatch.setattr(lock, "EXPIRE_S", 10_000)
    with subprocess.Popen([sys.executable, "-c", script, url], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"held\n"
        with pytest.raises(ConfigError, match=rf"in use by another run \(pid {holder.pid} on "):
            run(text, url)
        holder.kill()
    assert [each.name for each in StoragePath(url).children()] == [LEASE]
    with locked(StoragePath(url)) as held:
        held.check()


def test_a_silent_lease_of_another_machine_expires(s3, monkeypatch):
    folder = StoragePath(s3.url())
    (folder / LEASE).write_bytes(json.dumps({"format": 1, "token": "x", "host": "other", "pid": os.getpid()}).encode())
    monkeypatch.setattr(lock, "EXPIRE_S", 0.3)
    with locked(folder) as held:
        assert json.loads((folder / LEASE).read_bytes())["token"] == held.owner


def test_a_run_that_has_lost_its_lease_saves_nothing_more(s3, text, monkeypatch):
    folder, usurper = StoragePath(s3.url()), json.dumps({"format": 1, "token": "another"}).encode()
    monkeypatch.setattr(lock, "RENEW_S", 1000)

    def usurp(event):
        if isinstance(event, Logged) and event.record["step"] == 3:
            (folder / LEASE).write_bytes(usurper)

    keys = {"data.path": str(text), "run.dir": str(folder), "checkpoint.every": 2, "checkpoint.background": False}
    with pytest.raises(TrainingError, match="taken over"):
        train(small(keys), usurp)
    assert saved_steps(folder) == [2]
    assert (folder / LEASE).read_bytes() == usurper


@pytest.mark.parametrize("key", ["run.dir", "data.cache", "run.fork_from"])
@pytest.mark.parametrize("fault", ["bucket", "wrong key", "no keys"])
def test_a_store_that_refuses_is_a_clear_error(s3, text, tmp_path, monkeypatch, key, fault):
    url, message = ("s3://absent/a", "no bucket absent") if fault == "bucket" else (s3.url(), "AWS_SECRET_ACCESS_KEY")
    if fault == "wrong key":
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    elif fault == "no keys":
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(ConfigError, match=f"{key}={url}.*{message}") as refusal:
        run(text, tmp_path / "run", {key: url})
    assert "hunter2" not in str(refusal.value)
    assert not (tmp_path / "run").exists()


def test_a_dead_endpoint_is_a_clear_error(s3, text, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{free_ports(1)[0]}")
    with pytest.raises(ConfigError, match="Check AWS_ENDPOINT_URL"):
        run(text, s3.url())


def without_token(request, secret):
    """Signed again, for a store that has given out no session token."""
    if b"x-amz-security-token:" not in request:
        return request
    head, _, body = request.partition(b"\r\n\r\n")
    first, *lines = re.sub(r";x-amz-security-token|\r\nx-amz-security-token:[^\r]*", "", head.decode()).split("\r\n")
    headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    scope, names, old = re.search(r"=\w+/(.*), SignedHeaders=(.*), Signature=(.*)", headers["authorization"]).groups()
    method, target, _ = first.split()
    path, _, query = target.partition("?")
    query = "&".join(sorted(each + "=" * ("=" not in each) for each in query.split("&") if each))
    signed = "".join(f"{name}:{headers[name]}\n" for name in names.split(";"))
    digest = hashlib.sha256("\n".join([method, path, query, signed, names, headers["x-amz-content-sha256"]]).encode())
    key = f"AWS4{secret}".encode()
    for text in (*scope.split("/"), f"AWS4-HMAC-SHA256\n{headers['x-amz-date']}\n{scope}\n{digest.hexdigest()}"):
        key = hmac.digest(key, text.encode(), "sha256")
    return "\r\n".join([first, *lines, "", ""]).replace(old, key.hex()).encode() + body


def test_a_file_too_large_for_one_object_is_stored_in_parts(s3, text, local, monkeypatch):
    monkeypatch.setattr(storage, "LARGEST_OBJECT", 20_000)
    folder = StoragePath(s3.url())
    for size in (50_000, 40_000, 20_000, 19_999):
        (file := folder / f"file-{size}").write_bytes(content := os.urandom(size))
        assert (file.size(), file.read_bytes(), folder.children()) == (size, content, [file])
        assert file.part_starts() == list(range(0, size + 1, 20_000))
        file.remove()
        assert folder.children() == []
    with pytest.raises(Crash):
        run(text, folder, {"checkpoint.background": False}, crash_at=9)
    assert len((folder / "checkpoints/step-00000008/__0_0.distcp").part_starts()) > 2
    assert started_at(run(text, folder)) == 8 and curve(folder) == curve(local)


@pytest.mark.parametrize("where", ["variable", "profile"])
def test_a_store_that_takes_only_virtual_hosted_addresses(s3, tmp_path, monkeypatch, where):
    folder = StoragePath(s3.url())
    with proxy(s3, lambda request: b"runs.localhost" not in request and b"PathStyleRequestNotAllowed") as port:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://localhost:{port}")
        with pytest.raises(ConfigError, match="AWS_S3_ADDRESSING_STYLE=virtual"):
            folder.check_reachable("run.dir")
        if where == "variable":
            monkeypatch.setenv("AWS_S3_ADDRESSING_STYLE", "virtual")
        else:
            monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
            (tmp_path / "config").write_text("[default]\ns3 =\n    addressing_style = virtual\n")
        folder.check_reachable("run.dir")
        (folder / "file").write_bytes(b"there")
        assert [each.read_bytes() for each in folder.children()] == [b"there"]
        monkeypatch.setenv("AWS_S3_ADDRESSING_STYLE", "virtaul")
        with pytest.raises(ConfigError, match="Use path or virtual"):
            folder.exists()


def test_a_run_outlasts_keys_in_the_environment_and_then_in_a_file(s3, text, local, tmp_path, monkeypatch, capfd):
    folder, expired, events = StoragePath(s3.url()), set(), []
    keys = [f"{name.lower()} = {s3.environment[name]}" for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")]

    def renew(token):
        (tmp_path / "new").write_text("\n".join(["[default]", *keys, f"aws_session_token = {token}", ""]))
        (tmp_path / "new").replace(tmp_path / "credentials")

    def expire(event):
        events.append(event)
        if isinstance(event, Logged) and event.record["step"] == 3:
            expired.add(b"first-token")
        elif isinstance(event, Logged) and event.record["step"] == 7:
            renew("third-token")
            expired.add(b"second-token")

    renew("second-token")
    with proxy(
        s3,
        lambda request: any(each in request for each in expired) and b"ExpiredToken",
        lambda content: without_token(content, s3.environment["AWS_SECRET_ACCESS_KEY"]),
    ) as port:
        settings = {"AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "credentials"), "AWS_SESSION_TOKEN": "first-token"}
        with mock.patch.dict(os.environ, settings, AWS_ENDPOINT_URL_S3=f"http://127.0.0.1:{port}"):
            train(
                small(read_run(local).config.flat(), {"run.dir": str(folder), "checkpoint.background": False}), expire
            )
    assert curve(folder) == curve(local) and "AWS_SESSION_TOKEN cannot be renewed" in notices(events)
    assert capfd.readouterr().err.count("AWS_SESSION_TOKEN has expired") == 1


def test_a_store_that_refuses_to_delete_costs_a_warning_and_no_step(s3, text, local):
    url = s3.url()
    with behind_a_proxy(s3, lambda request: re.match(rb"DELETE |POST \S*\?delete", request) and b"AccessDenied"):
        events = run(text, url, {"checkpoint.keep": 1})
    assert f"Could not remove {url}/checkpoints/step-00000004, so it stays" in notices(events)
    assert curve(url) == curve(local) and saved_steps(url) == [4, 5, 8, 10]


@contextlib.contextmanager
def behind_a_proxy(s3, fate_of):
    with proxy(s3, fate_of) as port, mock.patch.dict(os.environ, AWS_ENDPOINT_URL_S3=f"http://127.0.0.1:{port}"):
        yield


def test_lost_requests_are_tried_again_however_many_were_lost_before(s3):
    """Two at a time, since curl repeats the first by itself. The library's standard strategy ends at 100 retries."""
    file = StoragePath(s3.url()) / "file"
    fates = itertools.chain([None, None, "half an answer"], itertools.cycle(["request", "answer", None]))
    with behind_a_proxy(s3, lambda request: next(fates)):
        file.write_bytes(b"whole")
        assert [file.read_bytes() for _ in range(60)] == [b"whole"] * 60


def test_a_worker_that_starts_outlasts_as_many_lost_requests_as_one_that_trains(s3, text):
    fates = iter(["request"] * 4)
    with open_run(small({"data.path": str(text), "run.dir": s3.url(), "train.steps": 1})) as opened:  # noqa: SIM117
        with behind_a_proxy(s3, lambda request: b"prefix=" in request and next(fates, None)):
            assert run_worker(opened, CPU, lambda event: None)["step"] == 1
    assert not [*fates]


@pytest.mark.parametrize("first_refused", [rb"HEAD \S*turn", rb"prefix=\S*checkpoints", rb"HEAD \S*none-healthy"])
def test_a_store_that_goes_down_as_a_worker_starts_is_an_error_with_no_traceback(s3, text, monkeypatch, first_refused):
    monkeypatch.setattr(lock, "RENEW_S", 1000)
    down = []

    def refuse(request):
        down.extend(re.findall(first_refused, request))
        return down and b"Down"

    with (
        open_run(small({"data.path": str(text), "run.dir": s3.url()})) as opened,
        behind_a_proxy(s3, refuse),
        pytest.raises(TrainingError, match=r"^Could not use the run's files: .*HTTP status 400"),
    ):
        run_worker(opened, CPU, print)


def test_a_damaged_checkpoint_is_set_aside_in_s3_too(s3, text):
    url, keys = s3.url(), {"train.steps": 2, "checkpoint.every": 1}
    run(text, url, keys)
    (StoragePath(url) / "checkpoints/step-00000002/__0_0.distcp").write_bytes(b"misread")
    assert started_at(run(text, url, keys)) == 1
    assert (StoragePath(url) / "set-aside/step-00000002/__0_0.distcp").read_bytes() == b"misread"
