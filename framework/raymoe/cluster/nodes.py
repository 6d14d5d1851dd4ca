"""The nodes of the cluster that this process is connected to."""

import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import ray

from raymoe.cluster.machine import Machine


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    total: Machine
    free: Machine  # as last reported, which may be a second ago
    managed: bool  # started by Ray's cluster launcher or by KubeRay, either of which may bring more
    alive: bool


def survey() -> list[Node]:
    """Those that Ray holds to be alive. It takes 15 s to miss a node that has ended, so each is asked directly too.

    One that is about to end counts as having ended.
    """
    entries = [entry for entry in ray.nodes() if entry["Alive"]]
    free, leaving = ray._private.state.available_resources_per_node(), draining()
    with ThreadPoolExecutor(32) as pool:
        refusals = list(pool.map(_refuses, entries))
    return [
        Node(
            entry["NodeID"],
            _name(entry),
            _machine(entry["Resources"]),
            _machine(free.get(entry["NodeID"], {})),
            "ray.io/node-group" in entry["Labels"],
            not refused and entry["NodeID"] not in leaving,
        )
        for entry, refused in zip(entries, refusals, strict=True)
    ]


def living() -> list[Node]:
    return sorted((node for node in survey() if node.alive), key=lambda node: node.name)


def draining() -> set[str]:
    """The ids of those that are about to end: `ray start` got SIGTERM, or an autoscaler was told of a preemption."""
    return set(ray._private.state.state.get_draining_nodes())


def _name(entry: dict[str, Any]) -> str:
    name, address = entry["NodeName"], entry["NodeManagerAddress"]
    return name if name != address else f"{entry['NodeManagerHostname']} at {address}"


def _machine(resources: dict[str, float]) -> Machine:
    return Machine(int(resources.get("CPU", 0)), int(resources.get("GPU", 0)))


def _refuses(entry: dict[str, Any]) -> bool:
    try:
        socket.create_connection((entry["NodeManagerAddress"], entry["NodeManagerPort"]), timeout=1).close()
    except OSError as error:  # silence may be no more than a busy network, so it is left to Ray to judge
        return isinstance(error, ConnectionRefusedError)
    return False
