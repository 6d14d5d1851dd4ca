"""What a page needs of metrics.jsonl, read in one pass. The file can be gigabytes, nearly all of it experts' loads."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from raymoe.config import Config

CURVES = ("loss", "val_loss", "aux_loss", "grad_norm", "lr", "tokens_per_s")
NO_CURVE = re.compile(r"step|step_s|mfu|(layer\d+|worker\d+|traffic)/.*")
LOAD = re.compile(r"layer(\d+)/load/expert(\d+)")
_OTHER_KEY = re.compile(rb', "(?!layer\d+/)')
SAMPLES = 512  # at most this many records have their layers read
STARVED = 0.1  # of an even share. A dead expert gets nothing at all
RECENT = 0.1  # of the steps so far


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray  # NaN where the value was not finite


@dataclass(frozen=True)
class Metrics:
    curves: dict[str, Curve]  # of every logged step: CURVES, and what a loss or a callback adds
    samples: list[dict[str, Any]]  # whole records, evenly spread, and the last

    @property
    def step(self) -> int:
        return self.samples[-1]["step"] if self.samples else 0

    def start(self, config: Config) -> int:
        """Where the axis of steps begins. A fork's steps count on from its parent's."""
        return max(self.samples[0]["step"] - config.train.log_every, 0) if self.samples else 0

    def experts(self) -> dict[int, int]:
        """How many each MoE layer has. Only the metrics know that of a user's own model."""
        counts: dict[int, int] = {}
        for match in filter(None, map(LOAD.fullmatch, set().union(*self.samples))):
            counts[int(match[1])] = max(counts.get(int(match[1]), 0), int(match[2]) + 1)
        return dict(sorted(counts.items()))

    def of_layer(self, layer: int, name: str) -> Curve:
        """A block that layer drop skipped has no point at that step."""
        key = f"layer{layer}/{name}"
        return _curve([(record["step"], record[key]) for record in self.samples if key in record])

    def loads(self, layer: int, experts: int) -> Curve:
        """[steps, experts], where 1 is an even share."""
        keys = [f"layer{layer}/load/expert{expert}" for expert in range(experts)]
        steps, shares = _curve([(r["step"], [r.get(key) for key in keys]) for r in self.samples if keys[0] in r])
        shares = shares.reshape(-1, experts)
        routed = shares.sum(1) > 0  # not where the depth gate let no token in
        return Curve(steps[routed], shares[routed] * experts)


def read_metrics(lines: Iterable[bytes]) -> Metrics:
    points: dict[str, list[tuple[int, Any]]] = {name: [] for name in CURVES}
    kept, last, stride, count = [], b"", 1, 0
    for line in lines:
        if not (record := _record(_without_layers(line))):
            continue
        for name, value in record.items():
            if isinstance(value, int | float | None) and not NO_CURVE.fullmatch(name):
                points.setdefault(name, []).append((record["step"], value))
        if count % stride == 0:
            kept.append(line)
            if len(kept) == SAMPLES:
                kept, stride = kept[::2], 2 * stride
        last, count = line, count + 1
    if kept and kept[-1] is not last:
        kept.append(last)
    return Metrics({name: _curve(each) for name, each in points.items()}, list(filter(None, map(_record, kept))))


def recent_means(curve: Curve) -> Curve:
    """At each step, the mean over the last tenth of the steps so far. One batch alone says little of an expert."""
    firsts = np.searchsorted(curve.steps, curve.steps * (1 - RECENT))
    means = [curve.values[first : last + 1].mean(0) for last, first in enumerate(firsts)]
    return Curve(curve.steps, np.array(means).reshape(curve.values.shape))


def _without_layers(line: bytes) -> bytes:
    """The `layerN/` keys are cut out unparsed, if they stand together: a loss or a callback may add a like name."""
    first = line.find(b', "layer')
    if first < 0:
        return line
    after = line.find(b",", line.rfind(b'"layer'))
    cut, rest = (line[first:after], line[after:]) if after > 0 else (line[first:], line.rstrip()[-1:])
    return line if _OTHER_KEY.search(cut) else line[:first] + rest


def _record(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except ValueError:  # blank, or still being written
        return None
    return record if isinstance(record, dict) and isinstance(record.get("step"), int) else None


def _curve(points: list[tuple[int, Any]]) -> Curve:
    values = np.array([value for _, value in points], dtype=np.float64)  # null becomes NaN
    return Curve(np.array([step for step, _ in points], dtype=np.int64), np.where(np.isinf(values), np.nan, values))
