"""A run in Google Cloud Storage, against an emulator on loopback."""

import socket
import subprocess
import sys

import pytest

from raymoe.config import ConfigError
from raymoe.storage import StoragePath
from tests.launch.commands import eventually
from tests.s3 import free_ports
from tests.test_storage import check_every_operation
from tests.whole_runs import Crash, curve, run, started_at

pytestmark = pytest.mark.slow

# With its one thread, the emulator would answer nothing while a download is open.
SERVER = """
import http.server, runpy
http.server.HTTPServer = http.server.ThreadingHTTPServer
runpy.run_module("gcp_storage_emulator", run_name="__main__")
"""


@pytest.fixture
def gcs(tmp_path, monkeypatch):
    pytest.importorskip("gcp_storage_emulator")
    (port,) = free_ports(1)
    monkeypatch.setenv("CLOUD_STORAGE_EMULATOR_ENDPOINT", f"http://127.0.0.1:{port}")
    options = ["start", "--host=127.0.0.1", f"--port={port}", "--in-memory", "--default-bucket=runs", "--quiet"]

    def answers():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([sys.executable, "-c", SERVER, *options], cwd=tmp_path) as server:
        try:
            assert eventually(answers)
            yield StoragePath("gs://runs")
        finally:
            server.kill()


def test_paths_and_a_broken_run_behave_as_on_a_disk(gcs, text, tmp_path):
    check_every_operation(gcs / "files")
    with pytest.raises(Crash):
        run(text, gcs / "run", crash_at=9)
    run(text, tmp_path / "run")
    assert started_at(run(text, gcs / "run")) == 8 and curve(gcs / "run") == curve(tmp_path / "run")
    with pytest.raises(ConfigError, match="no bucket absent"):
        run(text, "gs://absent/run")
