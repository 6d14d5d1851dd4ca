"""Orders and mixes the datasets of a split, and reads batches.

The order has no state, so a resumed run or another layout reads the same rows.
"""

import contextlib
import hashlib
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from raymoe.config import Config
from raymoe.config.seeds import derive_seed
from raymoe.data.corpus import Corpus, Part, Row, Split
from raymoe.data.own_dataset import OwnSplit, extra_fields, open_datasets, seeded_draws
from raymoe.data.token_dataset import TokenDataset, locate, set_dataset, token_datasets

ROUNDS = 6
MEASURED = 1024  # rows


@dataclass(frozen=True)
class Batch:
    inputs: np.ndarray  # [rows, seq_len] int64, 0 at pads
    targets: np.ndarray  # [rows, seq_len] int64, the token after each input, 0 at pads
    padding: np.ndarray  # [rows, seq_len] bool, true at pads
    documents: np.ndarray | None = None  # [rows, seq_len] int64: an input attends only to those of its own number
    unscored: np.ndarray | None = None  # [rows, seq_len] bool, true where the target is not learned, as in a prompt
    extras: dict[str, np.ndarray] = field(default_factory=dict)  # [rows, ...] each: a user's dataset's other fields

    @property
    def counts(self) -> tuple[int, int]:
        """The real tokens, and those of them whose target is scored."""
        real = ~self.padding
        return int(real.sum()), int((real if self.unscored is None else real & ~self.unscored).sum())


class Dataset(Protocol):
    """What the token cache and a user's dataset both come to."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Row: ...


class Sampler:
    """The rows of one split, numbered one dataset after another, or those of `only` one of the validation sets."""

    def __init__(
        self, corpus: Corpus, *, split: Split, seq_len: int, packing: bool, seed: int = 0, only: Part | None = None
    ) -> None:
        trains = split == "train"
        tokens = (
            [set_dataset(corpus, only, seq_len, packing)] if only else token_datasets(corpus, split, seq_len, packing)
        )
        own = [
            OwnSplit(dataset, part.holdout, split)
            for part, dataset in zip(corpus.datasets, corpus.opened, strict=True)
            if not only and (part.holdout or part.validates != trains)
        ]
        self.seq_len, self._isolate = seq_len, corpus.isolate_documents and packing
        self._datasets: list[Dataset] = [*tokens, *own]
        self._weights = corpus.weights if trains else (1,) * len(self._datasets)
        self._first_rows = np.cumsum([0, *map(len, self._datasets)]).tolist()
        self._extras = extra_fields(corpus)
        has_prompts = any(each.part.has_pairs for each in tokens) or any(each.has_labels for each in corpus.opened)
        self._marks_unscored = self._isolate or has_prompts
        # A user's dataset may draw at random. Validation draws the same in every run, so that runs compare.
        self._draws = derive_seed(seed if trains else 0, split, "rows") if own else None

    def __len__(self) -> int:
        return int(self._first_rows[-1])

    @property
    def shares(self) -> list[tuple[int, float]]:
        """Each dataset's rows, and its share of the rows that training draws."""
        total = sum(self._weights)
        return [(len(each), weight / total) for each, weight in zip(self._datasets, self._weights, strict=True)]

    def tokens_per_row(self) -> float:
        """Without pads, as training draws the rows. Where they differ, the mean of up to MEASURED of each dataset."""
        means: list[float] = []
        for dataset, first in zip(self._datasets, self._first_rows, strict=False):
            is_full = isinstance(dataset, TokenDataset) and dataset.has_full_rows
            rows = first + validation_order(len(dataset), MEASURED)
            means.append(self.seq_len if is_full else statistics.fmean(self.take(at).counts[0] for at in rows[:, None]))
        return round(statistics.fmean(means, self._weights), 9)  # so that full rows give a whole number

    def order(self, seed: int, start: int, count: int) -> np.ndarray:
        """What to `take` at positions `start` to `start + count` of training, with the datasets mixed by weight.

        Where rows may be drawn at random, an index holds its position too, in multiples of `len`.
        """
        rows = mixed_order([len(dataset) for dataset in self._datasets], self._weights, seed, start, count)
        if self._draws is None:
            return rows
        return rows + np.arange(start, start + count) % (2**62 // len(self)) * len(self)

    def take(self, indices: np.ndarray) -> Batch:
        """The rows at `indices`. Index -1 is a row of padding, for a worker that has run out of rows."""
        shape = (len(indices), self.seq_len)
        inputs, targets, documents = (np.zeros(shape, np.int64) for _ in range(3))
        padding, unscored = np.ones(shape, bool), np.zeros(shape, bool)
        extras = {name: np.zeros((len(indices), *each.shape), each.dtype) for name, each in self._extras.items()}
        with contextlib.nullcontext() if self._draws is None else seeded_draws() as seed:
            for slot, index in enumerate(map(int, indices)):
                if index == -1:
                    continue
                if seed and self._draws is not None:
                    seed(derive_seed(self._draws, index))
                    index %= len(self)
                if not 0 <= index < len(self):
                    raise IndexError(f"Row {index} is not among the {len(self)} rows.")
                which, place = locate(self._first_rows, index)
                row = self._datasets[which][place]
                real = np.s_[slot, : len(row.inputs)]
                inputs[real], targets[real], padding[real] = row.inputs, row.targets, False
                documents[real], unscored[real] = row.documents, row.unscored
                for name, value in row.extras.items():
                    extras[name][slot] = value
        marks = documents if self._isolate else None, unscored if self._marks_unscored else None
        return Batch(inputs, targets, padding, *marks, extras)


def make_sampler(config: Config, corpus: Corpus, split: Split, only: Part | None = None) -> Sampler:
    """It imports and builds the config's own datasets, unless `corpus` has them open."""
    seq_len, packing = config.model.seq_len, config.data.packing
    return Sampler(
        open_datasets(config, corpus), split=split, seq_len=seq_len, packing=packing, seed=config.seed, only=only
    )


def set_samplers(config: Config, corpus: Corpus) -> dict[str, Sampler]:
    """Of `data.validation_sets`, by name."""
    return {str(part.set_name): make_sampler(config, corpus, "validation", part) for part in corpus.sets}


def training_order(rows: int, seed: int, start: int, count: int) -> np.ndarray:
    """Positions `start` to `start + count` of an endless stream of epochs, each its own permutation of the rows."""
    epochs, order = np.divmod(np.arange(start, start + count, dtype=np.uint64), np.uint64(rows))
    # numpy's generators may change between versions, which would change the data of a resumed run.
    seed_keys = np.frombuffer(hashlib.shake_128(f"{seed:x}".encode()).digest(8 * ROUNDS), "<u8")
    keys = _mix(seed_keys[:, None] + epochs)  # [ROUNDS, count]

    # Cycle walking (Black and Rogaway, 2002): permute a grid a little larger than the rows, until back among them.
    width = math.isqrt(rows - 1) + 1
    height = -(-rows // width)
    pending = np.arange(count)
    while len(pending):
        order[pending] = _permute_grid(order[pending], keys[:, pending], np.uint64(height), np.uint64(width))
        pending = pending[order[pending] >= rows]
    return order.astype(np.int64)


def mixed_order(rows: Sequence[int], weights: Sequence[int], seed: int, start: int, count: int) -> np.ndarray:
    """As `training_order`, for sources whose rows are numbered one source after another.

    Each source has its own stream of epochs, and takes positions in proportion to its weight, evenly spaced.
    """
    if len(rows) == 1:
        return training_order(rows[0], seed, start, count)
    half = len(rows) // 2
    share, total = sum(weights[:half]), sum(weights)
    # Bresenham's line: how many of the positions before each one went to the first half of the sources.
    phase = derive_seed(seed, "mix") % total
    taken = [(position * share + phase) // total for position in range(start, start + count + 1)]
    to_first = np.diff(taken) > 0
    order = np.empty(count, np.int64)
    halves = (to_first, slice(half), taken[0], 0), (~to_first, slice(half, None), start - taken[0], sum(rows[:half]))
    for side, (chosen, part, before, offset) in enumerate(halves):
        if size := int(chosen.sum()):
            order[chosen] = offset + mixed_order(rows[part], weights[part], derive_seed(seed, side), before, size)
    return order


def validation_order(rows: int, limit: int | None) -> np.ndarray:
    """At most `limit` distinct rows: the middles of equal stretches."""
    if limit is None or limit >= rows:
        return np.arange(rows, dtype=np.int64)
    return (2 * np.arange(limit, dtype=np.int64) + 1) * rows // (2 * limit)


def _permute_grid(cells: np.ndarray, keys: np.ndarray, height: np.uint64, width: np.uint64) -> np.ndarray:
    """A Feistel network: each round shifts one coordinate by a hash of the other, which can be undone."""
    y, x = np.divmod(cells, width)
    for y_key, x_key in zip(keys[0::2], keys[1::2], strict=True):
        y = (y + _mix(x + y_key) % height) % height
        x = (x + _mix(y + x_key) % width) % width
    return y * width + x


def _mix(bits: np.ndarray) -> np.ndarray:
    """SplitMix64's output function, in wrapping uint64."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
