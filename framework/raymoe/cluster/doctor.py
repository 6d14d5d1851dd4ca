"""Examines each node that could hold a worker, as a training with the same config would use it."""

import contextlib
import dataclasses
import os
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raymoe.cluster import probes
from raymoe.cluster.cluster import Cluster
from raymoe.cluster.environment import forwarded_environment, variables
from raymoe.cluster.placement import counted, layouts
from raymoe.cluster.reservation import Node
from raymoe.cluster.training import least_memory
from raymoe.config import Config, ConfigError, RaymoeError
from raymoe.config.data import HUB
from raymoe.data.files import BIN, find_files, format_of, unreadable
from raymoe.storage import StoragePath, reason
from raymoe.train.events import Report

PATIENCE_S = 60.0
FAILED = "FAIL"
COLUMNS = ("python", *probes.PACKAGES, "devices", "data", "run.dir", "all-to-all", "transport")


@dataclass
class Row:
    """A node, or the driver."""

    name: str
    cells: dict[str, str] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)

    def fail(self, column: str, fault: str, shown: str = "") -> None:
        self.cells[column] = f"{shown} {FAILED}".strip()
        self.faults.append(fault)


@dataclass
class ClusterCheck:
    rows: list[Row]
    faults: list[str]  # of the cluster as a whole
    exchanged: str | None


def check_cluster(cluster: Cluster, config: Config, report: Report) -> ClusterCheck:
    driver = Row("driver", probes.versions() | {"data": "ok", "run.dir": "ok"})
    files = _files_for_workers(config, driver)
    cluster.nodes()  # a cluster that cannot be joined is an error, and not a finding
    results, faults = [], []
    try:  # first, since it may make an autoscaler bring the nodes
        results = _exchange(cluster, config, report)
    except RaymoeError as error:
        faults.append(str(error) if isinstance(error, ConfigError) else f"The all-to-all failed. {error}")
    nodes = [node for node in cluster.nodes() if node.total.cores]
    rows = {node.id: Row(node.name) for node in nodes}
    with contextlib.ExitStack() as cleanup:
        folders = {}
        for key, location in {"run.dir": config.run.dir or "runs", "data.cache": config.data.cache}.items():
            try:
                if location:
                    folders[key] = cleanup.enter_context(_marked(key, StoragePath(location)))
            except (OSError, ConfigError) as error:
                fault = str(error) if isinstance(error, ConfigError) else f"{key}={location}: {reason(error)}."
                driver.fail(_column(key), fault)
        for node, found in zip(nodes, _look_at(nodes, folders, files), strict=True):
            _judge(rows[node.id], node, found, folders)
    note_exchange(rows, results)
    exchanged = f"{counted(len(results), 'worker')} sent {probes.SENT_BYTES >> 20} MiB each" if results else None
    return ClusterCheck([driver, *rows.values()], faults, exchanged)


def note_exchange(rows: dict[str, Row], results: list[dict[str, Any]]) -> None:
    for node, row in rows.items():
        if here := [result for result in results if result["node"] == node]:
            row.cells["all-to-all"] = f"{1000 * max(result['seconds'] for result in here):.1f} ms"
            row.cells["transport"] = ", ".join(dict.fromkeys(word for each in here for word in each["transport"]))
        if senders := {results[rank]["node"] for result in here for rank in result["wrong"]}:
            names = sorted(rows[sender].name if sender in rows else sender for sender in senders)
            row.fail("all-to-all", f"it received wrong numbers from {', '.join(names)}.")


def _files_for_workers(config: Config, driver: Row) -> list[str]:
    """Text is read by the driver alone. Token files and a pretrained model are read where they lie."""
    model = config.model.init_from
    needed = [os.path.abspath(model)] if model and os.path.exists(model) else []
    for key, source in config.data.absolute().named_sources().items():
        if (source.path or "").startswith(HUB):  # finding its files would download them
            continue
        try:
            for file in find_files(source.path, Path(config.data.cache or "runs"), key):
                if not os.access(file, os.R_OK):
                    raise unreadable(key, file, "Permission denied")
                needed += [str(file)] * (format_of(file) == BIN)
        except ConfigError as error:
            driver.fail("data", str(error))
    return needed


def _exchange(cluster: Cluster, config: Config, report: Report) -> list[dict[str, Any]]:
    """Among as many workers as the run would have, and on every node, since a restart may go to any."""
    least = layouts(config)[-1]
    keys = dataclasses.replace(least.cluster, timeout_s=min(config.cluster.timeout_s, PATIENCE_S))
    placement = cluster.place(dataclasses.replace(keys, threads=keys.threads or 1), least_memory(least))
    rooms = [placement.room(node.free) for node in cluster.nodes()]
    workers = max(placement.workers, min(config.cluster.workers, sum(rooms)), sum(room > 0 for room in rooms))
    log = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": f"/tmp/{probes.NCCL_LOG}-{secrets.token_hex(6)}-%p"}
    with variables(log | {"NCCL_DEBUG_SUBSYS": "INIT,P2P,SHM,NET"}):
        return cluster.run(dataclasses.replace(placement, workers=workers, spread=True), probes.exchange, report)


@contextlib.contextmanager
def _marked(key: str, place: StoragePath) -> Iterator[StoragePath]:
    """A new folder within `place`. Afterwards it is gone, and so are the folders that were made for it."""
    place.check_reachable(key)
    made, outer = [], place
    while not outer.exists() and outer != outer.parent:
        made.append(outer)
        outer = outer.parent
    folder = place / f".doctor-{secrets.token_hex(6)}"
    try:
        (folder / probes.MARK).write_bytes(b"")
        yield folder
    finally:
        with contextlib.suppress(OSError):
            folder.remove()
            for outer in made:
                if not outer.children():
                    outer.remove()


def _look_at(nodes: list[Node], folders: dict[str, StoragePath], files: list[str]) -> Iterator[dict[str, Any]]:
    ray.cloudpickle.register_pickle_by_value(probes)
    look: Any = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(probes.look)
    locations = {key: str(folder) for key, folder in folders.items()}
    calls = [
        look.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False)).remote(
            forwarded_environment(), locations, files, node.id
        )
        for node in nodes
    ]
    ray.wait(calls, num_returns=len(calls), timeout=2 * PATIENCE_S)
    for call in calls:
        try:
            yield ray.get(call, timeout=0)
        except ray.exceptions.GetTimeoutError:
            ray.cancel(call, force=True)
            yield {"broken": f"did not answer in {2 * PATIENCE_S:g} s"}
        except ray.exceptions.RayError as error:
            yield {"broken": f"could not run the check ({str(error).strip().splitlines()[-1]})"}


def _judge(row: Row, node: Node, found: dict[str, Any], folders: dict[str, StoragePath]) -> None:
    ours = probes.versions()
    for name, version in found.get("versions", {}).items():
        row.cells[name] = version
        if version.partition("+")[0] != ours[name].partition("+")[0]:  # a CPU head may lead CUDA nodes
            row.fail(name, f"it has {name} {version}, and the driver has {ours[name]}.", version)
    row.cells["devices"] = devices = f"{counted(node.total.cores, 'core')}, {counted(node.total.gpus, 'GPU')}"
    if "broken" in found:
        row.fail("raymoe", f"it {found['broken']}.")
        return
    if found["gpus"] < node.total.gpus:
        row.fail("devices", f"it offers {counted(node.total.gpus, 'GPU')}, and torch can use {found['gpus']}.", devices)
    row.cells |= {"data": "ok"} | {_column(key): "ok" for key in folders}
    if unseen := found["unseen"]:
        row.fail("data", f"it cannot read {unseen[0]}{f' and {len(unseen) - 1} more files' * (len(unseen) > 1)}.")
    for key, folder in folders.items():
        if key in found["folders"]:
            verb, reason = found["folders"][key]
            advice = f": {reason}." if reason else ". Use a folder that all nodes share, or an s3:// URL."
            row.fail(_column(key), f"it cannot {verb} {key}={folder.parent}{advice}")
        elif not (folder / node.id).exists():
            row.fail(_column(key), f"what it writes to {key}={folder.parent} does not reach the driver.")
    if "data.cache" not in folders and row.cells.get("run.dir") != "ok" and not unseen:
        row.cells["data"] = "-"  # the tokens lie in the run's folder


def _column(key: str) -> str:
    return "data" if key == "data.cache" else key
