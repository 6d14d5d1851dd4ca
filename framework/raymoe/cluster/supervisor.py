"""Starts a group of actors, runs a function on all of them, and watches until they end or one fails."""

import math
import signal
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raymoe.cluster.failures import Failure, WorkerInfo, diagnose
from raymoe.cluster.placement import rank_order
from raymoe.cluster.ray_internals import draining_nodes
from raymoe.cluster.reservation import Reservation, living
from raymoe.cluster.worker import Ended, Worker
from raymoe.config import RaymoeError
from raymoe.signals import Signals
from raymoe.train.events import GuardedReport, Notice, Report

TICK_S = 1.0  # how soon a signal is noticed; results and events wake the driver at once
GRACE_S = 3.0  # how long the cause has to show itself, after a failure that may be only its effect
# Starting means importing, building, loading and compiling. It may take so many timeouts, and at least so long.
START_TIMEOUTS, LEAST_START_S = 4, 120.0
SILENT = "does not answer"


class Supervisor:
    """One life of one group. Starting again means a new supervisor."""

    def __init__(self, reservation: Reservation, environment: dict[str, str], signals: Signals, report: Report) -> None:
        self._reservation, self._environment, self._signals = reservation, environment, signals
        self._report = GuardedReport(report)
        self.placement, self._timeout_s = reservation.placement, reservation.placement.timeout_s
        self._start_s = max(START_TIMEOUTS * self._timeout_s, LEAST_START_S)
        self._actors: list[Any] = []
        self._workers: list[WorkerInfo] = []
        self._heeds_stop = self._stopping = False
        # Seconds of watching. It stands still while the driver is suspended or busy, which is no worker's fault.
        self._clock = self._looked = 0.0

    def run(self, function: Callable[..., Any], paced: bool = False) -> list[Any]:
        """A `paced` function has hung if it shows no progress. Its `stop()` is true after a signal, or to move."""
        try:
            self._start_actors()
            gpus = [[other.gpu for other in self._workers if other.node == worker.node] for worker in self._workers]
            # As an argument, the environment stays out of the dashboard and the logs, which show a runtime_env.
            self._gather([each.prepare.remote(self._environment, gpus[rank]) for rank, each in enumerate(self._actors)])
            one_node = len({worker.node for worker in self._workers}) == 1
            [point] = self._gather([self._actors[0].open_rendezvous.remote(one_node)])
            self._gather([each.begin.remote(function, rank, point, paced) for rank, each in enumerate(self._actors)])
            results = self._watch(paced)
        finally:
            for actor in self._actors:  # removing their group would let them linger, and write beside the next group
                ray.kill(actor)
            self._report.check()
        self._signals.check(orderly=True)
        return results

    def _start_actors(self) -> None:
        placement, reservation = self.placement, self._reservation
        actor_class: Any = ray.remote(Worker)
        self._actors = [
            actor_class.options(
                num_cpus=placement.cpus,
                num_gpus=int(placement.device == "cuda"),
                scheduling_strategy=PlacementGroupSchedulingStrategy(reservation.group, bundle),
            ).remote(placement)
            for bundle in reservation.bundles
        ]
        nodes = ray.util.placement_group_table(reservation.group)["bundles_to_node_id"]
        order = rank_order([nodes[bundle] for bundle in reservation.bundles], placement.expert)
        self._actors = [self._actors[worker] for worker in order]
        homes = [nodes[reservation.bundles[worker]] for worker in order]
        self._workers = [WorkerInfo(node, reservation.names.get(node)) for node in homes]
        workers = self._gather([actor.info.remote() for actor in self._actors])
        self._workers = [replace(worker, node_name=reservation.names.get(worker.node)) for worker in workers]

    def _gather(self, calls: list[Any]) -> list[Any]:
        """One step of the start, by rank. No collective is under way, so the first failure is the cause."""
        pending, results, began = {call: rank for rank, call in enumerate(calls)}, {}, self._clock
        while pending:
            ready = self._wait(list(pending))
            for call in ready:
                rank = pending.pop(call)
                results[rank] = result = _outcome(call)
                if isinstance(result, Failure):
                    raise self._diagnose({rank: result}, {})
            if not ready:  # an actor that is not yet made would wait for its node to come back
                alive = {node.id for node in living()}
                if self._clock - began > self._start_s or any(worker.node not in alive for worker in self._workers):
                    raise self._diagnose({}, dict.fromkeys(pending.values(), f"{SILENT} while it starts"))
        return [results[rank] for rank in range(len(calls))]

    def _watch(self, paced: bool) -> list[Any]:
        """Passes the events on, and returns the results by rank. Raises the cause if any worker fails."""
        polls = {actor.poll.remote(False): rank for rank, actor in enumerate(self._actors)}
        heard = dict.fromkeys(polls.values(), self._clock)
        outcomes: dict[int, Any] = {}
        failures: dict[int, Failure] = {}
        places: dict[int, str] = {}
        progressed, failed = self._clock, math.inf
        while polls:
            if paced:
                self._heed_leaving_nodes()
            for poll in self._wait(list(polls)):
                rank, status = polls.pop(poll), _outcome(poll)
                heard[rank] = self._clock
                if isinstance(status, Failure):
                    outcomes[rank] = status
                else:
                    places[rank] = f"is in {status.place}"
                    self._heeds_stop |= status.heeds_stop
                    progressed = self._clock if status.progressed else progressed
                    if status.signalled and not self._stopping and self._signals.number is None:
                        name = signal.Signals(status.signalled).name
                        self._stop(f"{self._workers[rank].name(rank)} got {name}. Saving, to start again.")
                    for news in status.news:
                        if isinstance(news, Ended):
                            outcomes[rank] = news.outcome
                        else:
                            self._report(news)
                if rank not in outcomes:
                    polls[self._actors[rank].poll.remote(self._stopping)] = rank
                elif isinstance(outcomes[rank], Failure):
                    failed, idle = min(failed, self._clock), self._clock - progressed
                    # NCCL does not raise in a worker that has waited too long: it kills it.
                    if outcomes[rank].kind == "died" and self._workers[rank].gpu and paced and idle > self._timeout_s:
                        outcomes[rank] = replace(outcomes[rank], kind="collective")
                    failures[rank] = outcomes[rank]

            quiet = {rank: self._clock - heard[rank] for rank in sorted(polls.values())}
            all_answered = all(heard[rank] > failed for rank in quiet)
            known = any(each.kind == "died" or (each.is_own and all_answered) for each in failures.values())
            # Of several workers, those that only wait give up first, and so point to the one that hangs.
            limit = self._timeout_s * min(len(self._actors), 2) if self._heeds_stop else self._start_s
            stalled = paced and self._clock - progressed > limit + GRACE_S
            if silent := [rank for rank in quiet if quiet[rank] > self._timeout_s + TICK_S]:
                raise self._diagnose(failures, dict.fromkeys(silent, SILENT))
            if known or (failures and not polls) or (polls and (stalled or self._clock - failed > GRACE_S)):
                doing = {rank: places.get(rank, SILENT) if quiet[rank] < GRACE_S else SILENT for rank in quiet}
                raise self._diagnose(failures, doing)
        return [outcomes[rank] for rank in range(len(self._actors))]

    def _diagnose(self, failures: dict[int, Failure], stuck: dict[int, str]) -> RaymoeError:
        return diagnose(failures, stuck, self._workers, {node.id for node in living()}, self._timeout_s)

    def _heed_leaving_nodes(self) -> None:
        """Ray holds a node that is about to end for as long as it has work, up to a limit."""
        if self._stopping or not self._heeds_stop or self._clock - self._looked < TICK_S:
            return
        self._looked, leaving = self._clock, draining_nodes()
        if ray.get_runtime_context().get_node_id() in leaving:
            self._signals.note(signal.SIGTERM)
        elif ranks := [rank for rank, worker in enumerate(self._workers) if worker.node in leaving]:
            self._stop(f"{self._workers[ranks[0]].name(ranks[0])} is about to lose its node. Saving, to start again.")

    def _wait(self, calls: list[Any]) -> list[Any]:
        if not self._heeds_stop or self._signals.out_of_patience(self._timeout_s):
            self._signals.check()
        if self._heeds_stop and not self._stopping:
            if self._signals.number is not None:
                self._stop("Stopping at the end of this step. Press Ctrl-C again to end at once.")
            elif self._report.error is not None:
                self._stopping = True
            elif self._reservation.growth.possible():
                self._stop("There is room for more workers. Saving, to start again with them.")
        began = time.monotonic()
        ray.wait(calls, timeout=TICK_S)
        ready = ray.wait(calls, num_returns=len(calls), timeout=0)[0]
        self._clock += min(time.monotonic() - began, 2 * TICK_S)
        return ready

    def _stop(self, reason: str) -> None:
        self._stopping = True
        self._report(Notice(reason))


def _outcome(call: Any) -> Any:
    try:
        return ray.get(call)
    except ray.exceptions.RayTaskError as error:  # before the function ran: it did not unpickle, for example
        return Failure("raised", str(error))
    except ray.exceptions.OutOfMemoryError:
        return Failure("died", "Ray killed it, because its node ran out of memory.")
    except ray.exceptions.RuntimeEnvSetupError as error:
        return Failure("raised", str(error))
    except ray.exceptions.RayError as error:
        if getattr(error, "actor_init_failed", False):
            return Failure("raised", str(error))
        return Failure("died", "it crashed, or was killed (for lack of memory, perhaps).")
