"""The driver's handle on Ray: checks that a group of workers fits, and runs functions and trainings on one."""

import contextlib
import dataclasses
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

from raymoe.cluster.environment import forwarded_environment
from raymoe.cluster.placement import Placement, host_bytes, layouts, place_here, place_on, this_machine
from raymoe.cluster.private import PrivateRay
from raymoe.cluster.tokenizing import tokenize_on_ray
from raymoe.cluster.training import Watch, least_memory, train_to_the_end, unwatched
from raymoe.config import ClusterConfig, Config, ConfigError, TrainingError
from raymoe.config.memory import Need, advising_on_memory, memory_bytes
from raymoe.run.derived_keys import derive_keys
from raymoe.run.folder import open_run
from raymoe.signals import Signals
from raymoe.train.events import Notice, Report
from raymoe.train.own_code import check_from_the_driver

if TYPE_CHECKING:
    import torch

    from raymoe.cluster.reservation import Node
    from raymoe.cluster.supervisor import Supervisor

Result = TypeVar("Result")


class Cluster:
    """A running cluster at `address`, or a private one that starts when it is first needed and ends with the block.

    Entered in the main thread, it owns the signals that would end the process: after one, all work on it stops and
    raises Interrupted. Several threads may use it at once. Ray is imported late throughout, so that mistakes are
    refused, and the head boots, without waiting for it.
    """

    def __init__(self, address: str | None = None) -> None:
        self._address = address
        self._private: PrivateRay | None = None
        self._connected = False
        self._signals, self._lock, self._cleanup = Signals(), threading.RLock(), contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._cleanup.enter_context(self._signals)
        return self

    def __exit__(self, *_: object) -> None:
        self._private, self._connected = None, False
        self._cleanup.close()

    @property
    def stopping(self) -> int | None:
        """The signal's number, once one has come."""
        return self._signals.number

    def nodes(self) -> list["Node"]:
        """Those that are alive now. A private cluster starts for this."""
        self._connect()
        from raymoe.cluster.reservation import living

        return living()

    def place(self, config: ClusterConfig, need: Need | None = None) -> Placement:
        """Raises ConfigError unless the workers fit, each with the memory of that `need`. Starts nothing."""
        if self._address is None:
            return place_here(
                config, this_machine(), memory_bytes(), need.total if need else 0, need.advice if need else ""
            )
        return self._place_on_nodes(config, config.workers)

    def fits(self, config: Config) -> int:
        """How many such trainings fit at once, where `cluster.threads=null` counts as one thread."""
        config = dataclasses.replace(config, cluster=_with_threads(config.cluster))
        placement = self._choices(config)[0]
        if self._address is not None:
            return max(1, sum(placement.room(node.total) for node in self.nodes()) // placement.workers)
        by_memory = memory_bytes() // host_bytes(placement.workers, placement.device, least_memory(config).total)
        return max(1, min(placement.room(this_machine()) // placement.workers, by_memory))

    def start(self) -> None:
        """Lets a private cluster boot while the caller does something else. `run` does not need it."""
        with self._lock:
            if self._address is None and self._private is None:
                self._private = PrivateRay(this_machine())
                self._cleanup.callback(self._private.close)

    def run(
        self,
        placement: Placement,
        function: Callable[["torch.device", Report, Callable[[], bool]], Result],
        report: Report = lambda _: None,
    ) -> list[Result]:
        """Calls `function(device, report, stop)` on fresh workers that form torch's default process group.

        Returns the results by rank, and passes rank 0's events to `report`. Raises a RaymoeError with the cause if a
        worker fails; the workers are then gone, and the cluster still serves.
        """
        self._warn_of_crowding(placement, report)
        with self._group([placement], report) as supervisor:
            return supervisor.run(function)

    def train(self, config: Config, watch: Watch = unwatched) -> dict[str, Any]:
        """Trains, or goes on from the run's newest checkpoint, and returns the last logged record.

        `watch(run)` is entered once the config is accepted and the folder is locked, and gives what receives the
        events. Workers that are lost or hang are replaced, and `Started` is then reported again.
        """
        in_main = threading.current_thread() is threading.main_thread()  # where a signal may cut tokenising short
        with contextlib.nullcontext() if in_main else self._signals.deferred():
            self._signals.check()
            choices = self._choices(derived := Config.from_flat(derive_keys(config.flat())))
            if self._address is None:
                check_from_the_driver(derived)
            with open_run(config, None if self._address is None else tokenize_on_ray) as run:
                if not run.finished:
                    self.start()
                with watch(run) as report:
                    if run.finished:
                        return run.history.last()
                    self._warn_of_crowding(choices[0], report)
                    if self._address and config.cluster.device == "auto" and choices[0].device == "cpu":
                        report(
                            Notice("The cluster has no GPU, so this runs on CPUs. cluster.device=cuda forbids that.")
                        )
                    with self._holding_own_node(), advising_on_memory(run.config):
                        return train_to_the_end(run, partial(self._group, choices), self._signals, report)

    def _holding_own_node(self) -> contextlib.AbstractContextManager[object]:
        if self._address is None:
            return contextlib.nullcontext()
        from raymoe.cluster.reservation import holding_own_node

        return holding_own_node()

    def _choices(self, config: Config) -> list[Placement]:
        """The sizes that a training may have, largest first. They all have the same device and threads."""
        options = layouts(config)
        if self._address is not None:
            full = self._place_on_nodes(config.cluster, options[-1].cluster.workers)
            sizes = [(each.cluster.workers, math.lcm(each.parallel.expert, each.parallel.context)) for each in options]
            return [dataclasses.replace(full, workers=workers, expert=neighbours) for workers, neighbours in sizes]
        refusals = []
        for option in options:  # a single machine neither shrinks nor grows
            try:
                return [self.place(option.cluster, least_memory(option))]
            except ConfigError as refusal:
                refusals.append(refusal)
        raise refusals[-1]

    def _place_on_nodes(self, config: ClusterConfig, fewest: int) -> Placement:
        nodes = self.nodes()
        return place_on(config, [node.total for node in nodes], any(node.managed for node in nodes), fewest)

    def _warn_of_crowding(self, placement: Placement, report: Report) -> None:
        if placement.cpus < placement.threads:
            threads, cores = placement.workers * placement.threads, this_machine().cores
            report(Notice(f"{threads} threads share {cores} cores, so this will be slow."))

    @contextlib.contextmanager
    def _group(self, choices: Sequence[Placement], report: Report) -> Iterator["Supervisor"]:
        self._connect()
        from raymoe.cluster.reservation import reserve
        from raymoe.cluster.supervisor import Supervisor

        environment = forwarded_environment()
        if self._private:
            if not self.nodes():  # and none will ever join
                raise TrainingError("The private Ray cluster has died. The same command starts a new one, and goes on.")
            environment["HOME"] = os.path.expanduser("~")
        with self._signals.deferred(), reserve(choices, self._signals, report) as reservation:
            if self._private:
                reservation.names.clear()
            yield Supervisor(reservation, environment, self._signals, report)

    def _connect(self) -> None:
        self.start()
        from raymoe.cluster.connection import connect

        with self._lock:
            if not self._connected:
                private = self._private
                address, credentials = (private.address, private.credentials) if private else (str(self._address), {})
                self._cleanup.enter_context(connect(address, credentials))
                self._connected = True


def train_on_ray(config: Config, watch: Watch = unwatched) -> dict[str, Any]:
    """`Cluster.train` on the config's own cluster."""
    with Cluster(config.cluster.address) as cluster:
        return cluster.train(config, watch)


def _with_threads(config: ClusterConfig) -> ClusterConfig:
    return dataclasses.replace(config, threads=config.threads or 1)
