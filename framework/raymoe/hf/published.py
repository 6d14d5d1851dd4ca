"""What `transformers` makes of a source, as plain data. A process that has no torch asks one of its own."""

import dataclasses
import functools
import importlib
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

from raymoe.config import ConfigError, ModelConfig, RaymoeError, sizes
from raymoe.config.sizes import Architecture, Heads, Part
from raymoe.config.tuning import Matrix
from raymoe.hf.source import KeptSource, Source

INSPECTION = "raymoe.hf.inspection"


@dataclass(frozen=True)
class Published:
    family: str
    dense: bool  # it has no routed experts
    keys: dict[str, dict[str, Any]]  # by `model.implementation`: the keys that the source decides
    obstacles: dict[str, str]  # by implementation, for one that cannot hold it: why, as the end of a message
    mlp_hidden: int | None = None  # of a dense model
    window: int | None = None  # of sliding attention, which changes nothing in sequences up to that long
    positions: int = 0
    balance_weight: float | None = None  # in our scale, where its config names one
    z_weight: float = 0.0
    # The rest is about `transformers`' own code for it.
    parts: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)  # the fields of each `Part`
    attention: tuple[int, int, int] = (1, 1, 0)  # the fields of `Heads`
    windows: tuple[int, ...] = ()  # of the layers whose attention slides
    has_bias: bool = False  # that steers the routing
    is_tuned: bool = False  # whether all of its experts fit our kernels
    isolates: bool = False  # whether documents that share a row can be kept apart
    takes_our_attention: bool = False
    splits_positions: bool = False  # for context parallelism
    splits_blocks: bool = False  # for a pipeline
    heads: int = 1  # a number that divides the query heads of every layer
    reads_weights: bool = True  # of its projections, or their types, so that they cannot be held in another


def describe(source: Source) -> Published:
    if isinstance(source, KeptSource) and "published" in source.record:
        return Published(**source.record["published"])
    try:
        return _describe(json.dumps(source.config()))
    except _UnreadableError as error:
        raise source.refusal(f"cannot be loaded. {error}") from None


def architecture_of(model: ModelConfig, source: Source | None = None) -> Architecture:
    """The shapes of any model but the user's own. `source` stands in for `model.init_from`."""
    if model.implementation != "transformers":
        return sizes.describe(model)
    published = describe(source or Source(model.init_from or ""))
    vocab = published.keys["transformers"]["model.vocab"]
    parts = {name: _part(fields, {} if name else {vocab: model.vocab}) for name, fields in published.parts.items()}
    heads, length, layers = Heads(*published.attention), model.seq_len, published.keys["transformers"]["model.layers"]
    unseen = sum(max(length - window, 0) ** 2 for window in published.windows) / (layers * length)
    flops = round(heads.queries * heads.features * (length - unseen))  # over the causal half of the square
    return Architecture(parts.pop(""), parts, model.moe.experts, model.moe.top_k, flops, heads)


def _part(fields: dict[str, Any], grown: dict[int, int]) -> Part:
    shapes = (
        {name: (*(grown.get(rows, rows) for rows in shape[:1]), *shape[1:]) for name, shape in fields[group].items()}
        for group in ("matrices", "others", "experts")
    )
    return Part(fields["kind"], *shapes, {name: Matrix(*each) for name, each in fields["adaptable"].items()})  # type: ignore[call-arg, arg-type]


def check_weights(model: ModelConfig) -> dict[str, Any]:
    """Refuses a source that a worker could not load, and downloads one from the hub.

    Returns its `tensors` that the model takes, each with its type and shape, the names of the `carried` others, and
    whether the blocks' matrices are all `in_bf16` or quantised.
    """
    source = Source(model.init_from or "")
    try:
        return _ask("check_weights", source.name, model.implementation == "transformers")
    except _UnreadableError as error:
        raise ConfigError(str(error)) from None


class _UnreadableError(Exception):
    pass


@functools.cache
def _describe(config: str) -> Published:
    return Published(**_ask("describe", json.loads(config)))


def _ask(question: str, *arguments: Any) -> Any:
    request = json.dumps([question, *arguments])
    if "torch" in sys.modules:
        reply = importlib.import_module(INSPECTION).answer(request)
    else:
        path = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        command = [sys.executable, "-P", "-m", INSPECTION]
        done = subprocess.run(command, input=request, stdout=subprocess.PIPE, text=True, env=os.environ | path)
        if done.returncode:
            raise RaymoeError(f"The process that reads model.init_from ended with code {done.returncode}.")
        reply = done.stdout
    answer = json.loads(reply)
    if "refusal" in answer:
        raise _UnreadableError(answer["refusal"])
    return answer
