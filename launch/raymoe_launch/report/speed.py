"""Where a step's time goes, and how evenly the workers share it."""

import functools
import itertools
import math

import numpy as np

from raymoe.config import Config
from raymoe_launch.report.charts import COLOURS, Line, Markup, bar, chart, duration, percent, section, share, table, tag
from raymoe_launch.report.metrics import Curve, Metrics

WORK, WAIT, PAUSE = COLOURS[:3]
PARTS = {
    "step_s/data": ("Data", WORK),
    "step_s/forward": ("Forward", WORK),
    "step_s/backward": ("Backward", WORK),
    "step_s/update": ("Update", WORK),
    "step_s/other": ("Other", WORK),
    "step_s/all_to_all": ("Waiting for all-to-all", WAIT),
    "step_s/gradient_sync": ("Waiting for gradient sync", WAIT),
    "step_s/pipeline": ("Waiting for other stages", WAIT),
    "step_s/barrier": ("Waiting at barriers", WAIT),
    "pause_s/validation": ("Validation", PAUSE),
    "pause_s/saving": ("Saving", PAUSE),
    "pause_s/logging": ("Logging and callbacks", PAUSE),
}
LISTED_WORKERS = 16


class Speed:
    """Means are over the steps on the newest number of workers. The first record of these is left out, as warm-up."""

    def __init__(self, metrics: Metrics, config: Config) -> None:
        self._metrics, self._config, start = metrics, config, metrics.start(config)
        self._chart = functools.partial(chart, start=start, zero=True)
        samples = [sample for sample in metrics.samples if sample.get("step_s")]
        self._workers = _workers_of(samples[-1]) if samples else 0
        self._samples = [*itertools.takewhile(lambda each: _workers_of(each) == self._workers, samples[::-1])][::-1]
        logged = metrics.curves["step_s"].steps
        self._edges = np.append(start, logged)  # a record has the means since the one before
        self._since = self._samples[0]["step"] if len(self._samples) > 1 else self._edges[-2:][0]

    def time(self) -> Markup:
        if not self._samples:
            return Markup()
        curves, last = self._metrics.curves, self._samples[-1]
        charts = [
            self._chart("Time of a step", [Line("", curves["step_s"])], label=duration),
            self._chart("Tokens a second", [Line("", curves["tokens_per_s"])]),
        ]
        if "step_s/forward" not in last:
            about = "This run's release did not log the parts of a step."
            return section("Where a step's time goes", about, tag("div.charts", *charts))
        since = max(self._since, self._edges[curves["step_s"].steps.searchsorted(curves["step_s/forward"].steps[0])])
        means = {name: self._mean(curves[name], since) for name in PARTS if name in last}
        total, longest = sum(means.values()), max(means.values())
        rows: list[tuple[str, ...]] = [
            (PARTS[name][0], duration(mean), percent(mean / total), bar(mean / longest, PARTS[name][1]))
            for name, mean in means.items()
            if mean
        ]
        rows.append((tag("b", "In all"), tag("b", duration(total)), "", ""))
        about = f"Means over steps {since + 1:,} to {last['step']:,}"
        about += f" and {self._workers:,} workers. " if self._workers > 1 else ". "
        about += "Validation, saving and logging lie between the steps, and the charts leave them out."
        about += " FSDP2's transfers count as forward and backward." * self._config.parallel.shard
        parts = table(("Part", "For a step", "Share", ""), rows, numeric=("For a step", "Share"))
        return section("Where a step's time goes", about, tag("div.charts.wide", parts, tag("div.stack", *charts)))

    def balance(self) -> Markup:
        if self._workers < 2:
            return Markup()
        steps, ranks = np.array([each["step"] for each in self._samples]), range(self._workers)
        step_s = np.array([each["step_s"] for each in self._samples])
        routes, waits = (
            np.array([[each[f"worker{rank}/{name}"] for each in self._samples] for rank in ranks], np.float64)
            for name in ("token_share", "wait_s")
        )
        mean_step, *means = (self._mean(Curve(steps, each), self._since) for each in (step_s, *waits))
        listed = sorted(ranks, key=means.__getitem__)
        listed = sorted({*listed[: LISTED_WORKERS // 2], *listed[-LISTED_WORKERS // 2 :]})
        stages = self._config.parallel.pipeline
        columns = {
            "Worker": [str(rank) for rank in listed],
            "Stage": [str(rank * stages // self._workers) for rank in listed if stages > 1],
            "Routes": [percent(self._mean(Curve(steps, routes[rank]), self._since)) for rank in listed if routes.any()],
            "Waiting": [duration(means[rank]) for rank in listed],
            "Of a step": [percent(means[rank] / mean_step) for rank in listed],
            "": [bar(means[rank] / mean_step, WAIT) for rank in listed],
        }
        columns = {head: cells for head, cells in columns.items() if cells}
        rows = table(list(columns), zip(*columns.values(), strict=True), numeric=("Routes", "Waiting", "Of a step"))
        shown = {"Share of the routes": routes, "Waiting, as a share of a step": waits / step_s}
        charts = [self._chart(title, _lines(steps, each), label=share) for title, each in shown.items() if each.any()]
        about = "The worker that waits least holds the others up."
        if routes.any():
            about += (
                f" A route is a token sent to an expert, and an even share of them is {percent(1 / self._workers)}."
            )
        if len(listed) < self._workers:
            about += f" Of {self._workers:,} workers, those are listed that wait least and most."
        return section("Workers' balance", about, tag("div.charts", rows, *charts))

    def _mean(self, curve: Curve, since: int) -> float:
        """Each record counts for the steps that it covers."""
        covered = curve.steps - self._edges[(self._edges.searchsorted(curve.steps) - 1).clip(0)]
        weights = covered * (curve.steps > since)
        return float(np.average(curve.values, weights=weights)) if weights.any() else math.nan


def _workers_of(record: dict[str, object]) -> int:
    return next(rank for rank in itertools.count(1) if f"worker{rank}/wait_s" not in record)


def _lines(steps: np.ndarray, by_worker: np.ndarray) -> list[Line]:
    named = {f"worker {rank}": values for rank, values in enumerate(by_worker)}
    if len(named) > len(COLOURS):
        named = {"most": by_worker.max(0), "median": np.median(by_worker, axis=0), "least": by_worker.min(0)}
    return [Line(name, Curve(steps, named[name]), colour) for name, colour in zip(named, COLOURS, strict=False)]
