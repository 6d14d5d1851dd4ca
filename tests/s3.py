"""A real S3 server, SeaweedFS, on loopback. Test modules that import the `s3` fixture share one.

`proxy` stands before it, to refuse or lose requests.
"""

import json
import os
import re
import secrets
import select
import shutil
import socket
import socketserver
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import pytest

BUCKET = "runs"
PARTS = ("master", "volume", "filer", "s3")
START_TIMEOUT_S = 120
LOSSES = ("request", "answer", "half an answer")  # with the last two, the store has done what it was asked
_SERVER = pytest.StashKey()


@dataclass
class S3:
    environment: dict[str, str]  # all that a client needs

    def url(self):
        """A folder that no other test uses."""
        return f"s3://{BUCKET}/{secrets.token_hex(4)}"

    @contextmanager
    def in_use(self):
        """Points this process's environment at the server."""
        with pytest.MonkeyPatch.context() as patch:
            for name in [name for name in os.environ if name.startswith("AWS_")]:
                patch.delenv(name)
            for name, value in self.environment.items():
                patch.setenv(name, value)
            yield self


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def s3_server(folder):
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS's `weed` is not on PATH (conda-forge has it as seaweedfs)")
    access, secret = secrets.token_hex(8), secrets.token_hex(16)
    user = {"name": "test", "credentials": [{"accessKey": access, "secretKey": secret}], "actions": ["Admin"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    names = [f"{part}.port{kind}" for part in PARTS for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    with tempfile.TemporaryDirectory() as sockets, open(folder / "log", "w") as log:  # a socket's path must be short
        options = ports | {
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 4096,
            "master.raftHashicorp": "true",  # it elects itself sooner
            "master.electionTimeout": "500ms",
            "master.heartbeatInterval": "100ms",
            "volume.max": 32,
            "volume.minFreeSpace": "100MiB",
            "filer.localSocket": f"{sockets}/filer",
            "s3": "true",
            "s3.config": folder / "users.json",
            "s3.localSocket": f"{sockets}/s3",
            "s3.port.iceberg": 0,
            "s3.domainName": "localhost",  # for addresses such as runs.localhost, which curl takes for loopback
        }
        command = ["weed", "server", *(f"-{name}={value}" for name, value in options.items())]
        # One volume is enough, where it would make seven.
        settings = {"PATH": os.environ["PATH"], "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
        server = subprocess.Popen(command, cwd=folder, env=settings, stdout=log, stderr=log)
        try:
            environment = {
                "AWS_ENDPOINT_URL": endpoint,
                "AWS_ENDPOINT_URL_S3": endpoint,
                "AWS_ACCESS_KEY_ID": access,
                "AWS_SECRET_ACCESS_KEY": secret,
                "AWS_SESSION_TOKEN": "",
                "AWS_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
                "AWS_CONFIG_FILE": os.devnull,
                "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            }
            with S3(environment).in_use():
                _make_bucket(server, endpoint, folder / "log")
            yield S3(environment)
        finally:
            server.kill()
            server.wait()
            for part in PARTS:  # it has no option to put these elsewhere
                Path(f"/tmp/seaweedfs-{part}-grpc-{ports[f'{part}.port.grpc']}.sock").unlink(missing_ok=True)


def _make_bucket(server, endpoint, log):
    from pyarrow.fs import AwsStandardS3RetryStrategy, S3FileSystem

    once = AwsStandardS3RetryStrategy(1)
    client = S3FileSystem(endpoint_override=endpoint, allow_bucket_creation=True, retry_strategy=once)
    deadline = time.monotonic() + START_TIMEOUT_S
    while True:
        try:
            client.create_dir(BUCKET)
            for _ in range(2):  # after the first write, the master holds all others until it is 15 s old
                with client.open_output_stream(f"{BUCKET}/ready") as stream:
                    stream.write(b"ready")
            return
        except OSError as error:
            assert server.poll() is None and time.monotonic() < deadline, f"{error}\n{log.read_text()[-3000:]}"
            time.sleep(0.1)


@contextmanager
def proxy(s3, fate_of, rewrite=lambda content: content):
    """Its port. `fate_of(request)` gives one of LOSSES, or the code of an error as bytes, or else nothing."""
    store = urlsplit(s3.environment["AWS_ENDPOINT_URL"])

    class Proxy(socketserver.BaseRequestHandler):
        def handle(self):
            client, fate = self.request, None
            with suppress(ConnectionError), socket.create_connection((store.hostname, store.port)) as server:
                for each in client, server:
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                while content := (sender := select.select([client, server], [], [])[0][0]).recv(2**16):
                    if sender is client and re.match(rb"[A-Z]+ /\S* HTTP", content):
                        fate = fate_of(content)
                    if fate and (fate not in LOSSES[1:] or (sender is server and b"HTTP/1.1 100" not in content)):
                        return client.sendall(_last_words(fate, content))
                    server.sendall(rewrite(content)) if sender is client else client.sendall(content)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Proxy) as listener:
        listener.daemon_threads = True
        threading.Thread(target=listener.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield listener.server_address[1]
        finally:
            listener.shutdown()


def _last_words(fate, content):
    if isinstance(fate, bytes):
        body = b"" if content.startswith(b"HEAD") else b"<Error><Code>%s</Code></Error>" % fate
        return b"HTTP/1.1 400 Bad Request\r\nContent-Length: %d\r\nConnection: close\r\n\r\n" % len(body) + body
    body = content.partition(b"\r\n\r\n")[2]
    return content[: -len(body) // 2] if fate == "half an answer" else b""


@pytest.fixture(scope="module")
def s3(pytestconfig, tmp_path_factory):
    if _SERVER not in pytestconfig.stash:
        session = ExitStack()
        pytestconfig.add_cleanup(session.close)
        pytestconfig.stash[_SERVER] = session.enter_context(s3_server(tmp_path_factory.mktemp("s3")))
    with pytestconfig.stash[_SERVER].in_use() as server:
        yield server
