"""What a page needs of metrics.jsonl, which can have gigabytes: every step's curves, and a few whole records."""

import functools
import re
from array import array
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from raymoe.config import Config
from raymoe.run.history import History, parse

CURVES = ("loss", "val_loss", "aux_loss", "grad_norm", "lr", "tokens_per_s", "step_s")
NO_CURVE = re.compile(r"step|mfu|(layer\d+|worker\d+|traffic)/.*")
TIME = re.compile(r"(step|pause)_s/")
LOAD = re.compile(r"layer(\d+)/load(?:/expert(\d+))?")
SAMPLES = 512  # at most this many records have their layers read
STARVED = 0.1  # of an even share. A dead expert gets nothing at all
RECENT = 0.1  # of the steps so far


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray  # NaN where the value was not finite


@dataclass(frozen=True)
class Metrics:
    curves: dict[str, Curve]  # of every logged step: CURVES, the parts of a step, and what a loss or a callback adds
    samples: list[dict[str, Any]]  # whole records, evenly spread, with the first and the last. See `_sample`

    @property
    def step(self) -> int:
        return self.samples[-1]["step"] if self.samples else 0

    def start(self, config: Config) -> int:
        """Where the axis of steps begins. A fork's steps count on from its parent's."""
        return max(self.samples[0]["step"] - config.train.log_every, 0) if self.samples else 0

    def experts(self) -> dict[int, int]:
        """How many each MoE layer has. Only the metrics know that of a user's own model."""
        return dict(sorted({at: len(load) for each in self.samples for at, load in each["loads"].items()}.items()))

    def of_layer(self, layer: int, name: str) -> Curve:
        """A block that layer drop skipped has no point at that step."""
        key = f"layer{layer}/{name}"
        return _curve([(record["step"], record[key]) for record in self.samples if key in record])

    def loads(self, layer: int, experts: int) -> Curve:
        """[steps, experts], where 1 is an even share."""
        found = [record for record in self.samples if len(record["loads"].get(layer, ())) == experts]
        steps = np.array([record["step"] for record in found], dtype=np.int64)
        shares = np.array([record["loads"][layer] for record in found], dtype=np.float64).reshape(-1, experts)
        routed = shares.sum(1) > 0  # not where the depth gate let no token in
        return Curve(steps[routed], shares[routed] * experts)


def read_metrics(history: History, samples: int = SAMPLES) -> Metrics:
    file, places = history.path.parts(), array("q")
    points = defaultdict(lambda: array("d"), {name: array("d") for name in CURVES})
    is_curve = functools.cache(lambda name: not NO_CURVE.fullmatch(name))
    for start, end, record in history.summaries(file):
        places.extend((start, end))
        for name, value in record.items():
            if is_curve(name) and isinstance(value, int | float | None):
                points[name].extend((record["step"], np.nan if value is None else value))
    spans = np.array(places).reshape(-1, 2)
    spans = spans[np.linspace(0, len(spans) - 1, min(len(spans), samples)).round().astype(int)]
    with ThreadPoolExecutor(16 if history.path.remote else 1) as pool:
        whole = list(pool.map(lambda span: _sample(parse(file.read(*span))), spans.tolist()))
    curves = {name: _curve(each) for name, each in points.items()}
    return Metrics(curves, [sample for sample in whole if "step" in sample])  # a restart may have cut the file


def _sample(record: dict[str, Any]) -> dict[str, Any]:
    """Gathers the experts' shares, in either of their forms, as an array for each layer under `loads`."""
    sample, loads = {}, {}
    named: dict[int, dict[int, float]] = defaultdict(dict)
    for name, value in record.items():
        place = _place_of_load(name)
        numbers = value if place and place[1] is None else [value]
        if not (isinstance(numbers, list) and all(isinstance(each, int | float | None) for each in numbers)):
            continue  # the line was edited
        if not place:
            sample[name] = value
        elif place[1] is None:
            loads[place[0]] = np.array(value, np.float64) / (100 * len(value))
        else:
            named[place[0]][place[1]] = value
    for layer, shares in named.items():
        loads[layer] = np.array([shares.get(expert) for expert in range(max(shares) + 1)], np.float64)
    return sample | {"loads": loads}


@functools.lru_cache(maxsize=2**16)
def _place_of_load(name: str) -> tuple[int, int | None] | None:
    match = LOAD.fullmatch(name)
    return (int(match[1]), int(match[2]) if match[2] else None) if match else None


def recent_means(curve: Curve) -> Curve:
    """At each step, the mean over the last tenth of the steps so far. One batch alone says little of an expert."""
    firsts = np.searchsorted(curve.steps, curve.steps * (1 - RECENT))
    means = [curve.values[first : last + 1].mean(0) for last, first in enumerate(firsts)]
    return Curve(curve.steps, np.array(means).reshape(curve.values.shape))


def _curve(points: Any) -> Curve:
    """Of pairs of a step and a value, flat or not."""
    steps, values = np.array(points, dtype=np.float64).reshape(-1, 2).T  # null becomes NaN
    return Curve(steps.astype(np.int64), np.where(np.isinf(values), np.nan, values))
