"""Holds cores and GPUs for a group of workers, in a placement group. One that is pending is what an autoscaler sees."""

import contextlib
import socket
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group

from raymoe.cluster.placement import Machine, Placement
from raymoe.cluster.ray_internals import draining_nodes, free_resources
from raymoe.config import TrainingError
from raymoe.signals import Signals
from raymoe.train.events import Notice, Report

SETTLE_S = 3.0  # by then, Ray's count of what is free includes what the last group gave back
LOOK_S = 2.0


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
    free, leaving = free_resources(), draining_nodes()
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


@dataclass(frozen=True)
class Request:
    placement: Placement
    together: int  # workers in each bundle, which Ray keeps on one node
    avoid: tuple[str, ...] = ()  # nodes that have ended, though Ray does not know it yet

    @contextlib.contextmanager
    def made(self) -> Iterator[Any]:
        placement, count = self.placement, self.placement.workers // self.together
        bundle = {"CPU": placement.cpus * self.together} | (
            {"GPU": self.together} if placement.device == "cuda" else {}
        )
        selectors: Any = [{"ray.io/node-id": f"!in({','.join(self.avoid)})"}] * count if self.avoid else None
        strategy = "SPREAD" if placement.spread else "PACK"
        group = placement_group([bundle] * count, strategy, bundle_label_selector=selectors)
        try:
            yield group
        finally:
            remove_placement_group(group)


@dataclass(frozen=True)
class Reservation:
    placement: Placement
    group: Any
    bundles: list[int]  # each worker's
    names: dict[str, str]  # of the nodes, by id
    growth: "Growth"


@contextlib.contextmanager
def reserve(choices: Sequence[Placement], signals: Signals, report: Report) -> Iterator[Reservation]:
    """The first of the choices that fits. If none does, waits for the last, and asks again as the cluster changes."""
    began, told, request, least = time.monotonic(), False, None, choices[-1]
    with contextlib.ExitStack() as held:
        while True:
            signals.check()
            nodes, waited = survey(), time.monotonic() - began
            if (best := _best(choices, nodes, busy=waited > SETTLE_S)) != request:
                held.close()
                request, group = best, held.enter_context(best.made())
            if group.wait(1):
                break
            if obstacle := _obstacle(least, nodes, busy=waited > SETTLE_S):
                if waited > least.wait_s:
                    raise TrainingError(f"Gave up after cluster.wait_s={least.wait_s:g} s of waiting {obstacle}")
                if not told:
                    told = True
                    report(Notice(f"Waiting up to cluster.wait_s={least.wait_s:g} s {obstacle}"))
            elif waited > least.wait_s + least.timeout_s:
                raise TrainingError(f"Ray did not place {best.placement} in {waited:.0f} s, though there is room.")
        bundles = [worker // best.together for worker in range(best.placement.workers)]
        names = {node.id: node.name for node in survey()}
        yield Reservation(best.placement, group, bundles, names, Growth(best.placement, choices, held))


@contextlib.contextmanager
def holding_own_node() -> Iterator[None]:
    """A drained node ends as soon as it is idle, and its driver with it. Ray does not count a driver as work."""
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    group = placement_group([{"memory": 1}], bundle_label_selector=[here])
    try:
        yield
    finally:
        remove_placement_group(group)


def _best(choices: Sequence[Placement], nodes: list[Node], busy: bool) -> Request:
    """With `busy`, what others hold is left out."""
    avoid = tuple(sorted(node.id for node in nodes if not node.alive))
    alive = [node for node in nodes if node.alive]
    for placement in choices:
        if together := placement.together([node.free if busy else node.total for node in alive]):
            return Request(placement, together, avoid)
    # A bundle that is larger than any node would never be granted, and the size of those to come is not known.
    return Request(choices[-1], choices[-1].together([node.total for node in alive]) or 1, avoid)


def _obstacle(placement: Placement, nodes: list[Node], busy: bool) -> str | None:
    alive = [node for node in nodes if node.alive]
    room, free = sum(placement.room(node.total) for node in alive), sum(placement.room(node.free) for node in alive)
    if room < placement.workers:
        what = "the autoscaler to add nodes" if any(node.managed for node in alive) else "nodes to join"
        return f"for {what}: the run needs {placement}, and the cluster has room for {room}."
    if busy and free < placement.workers:
        return f"for other jobs to end: the run needs {placement}, and they leave room for {free}."
    return None


class Growth:
    """Watches for room for more workers than `current`, and meanwhile asks an autoscaler for all that are missing."""

    def __init__(self, current: Placement, choices: Sequence[Placement], cleanup: contextlib.ExitStack) -> None:
        self._current, self._looked, self._seen = current, time.monotonic(), 0
        self._missing = [choice.workers - current.workers for choice in choices if choice.workers > current.workers]
        if self._missing:
            self._spare = cleanup.enter_context(Request(replace(current, workers=max(self._missing)), 1).made())

    def possible(self) -> bool:
        """Room for only some must be the same twice running, so that nodes which come together cause one restart."""
        if not self._missing or time.monotonic() - self._looked < LOOK_S:
            return False
        room, before = sum(self._current.room(node.free) for node in living()), self._seen
        self._looked, self._seen = time.monotonic(), room
        return placement_group_table(self._spare)["state"] == "CREATED" or room == before >= min(self._missing)
