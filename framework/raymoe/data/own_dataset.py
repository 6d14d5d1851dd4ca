"""A user's map-style dataset: builds it, checks its rows, and holds a tenth of them out.

Only a worker or an evaluation calls this, so the driver never imports the user's module.
"""

import contextlib
import dataclasses
import hashlib
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from raymoe.config import Config, ConfigError
from raymoe.config.seeds import derive_seed
from raymoe.config.targets import Target
from raymoe.data.corpus import Corpus, Row, Split
from raymoe.data.holdout import HELD_OUT

IDS, LABELS, MASK = "input_ids", "labels", "attention_mask"
IGNORED = -100  # transformers' label for a token that is not learned
PROBES = 8  # rows that are read at the start
A_ROW = f"A row is a sequence or 1-D tensor of ids, or a mapping with {IDS}"


class _BadRowError(Exception):
    """The cause, without the place."""


class OwnDataset:
    """All of a user's rows. A few of them, read at the start, show which fields each row has."""

    def __init__(self, target: Target, seq_len: int, vocab: int) -> None:
        self.target, self._seq_len, self._vocab = target, seq_len, vocab
        with seeded_draws() as seed:
            seed(0)  # not the run's, which a fork may change: a shuffle here must not move the held-out rows
            self._rows = _build(target)
            self._length = len(self._rows)
            probed = np.unique(np.linspace(0, self._length - 1, PROBES).astype(np.int64)).tolist()
            first, again = ([self._probe(index, seed) for index in probed] for _ in range(2))
        self._names, self.has_labels = first[0].keys(), LABELS in first[0]
        self._per_token: set[str] = set()
        self.extras: dict[str, np.ndarray] = {}  # each one's zeros, for one row
        for name in sorted(self._names - {IDS, LABELS, MASK}):
            having = [fields for fields in first if name in fields]
            shape, dtype = having[0][name].shape, np.result_type(*(fields[name] for fields in having))
            if all(fields[name].shape[:1] == fields[IDS].shape for fields in having):
                self._per_token.add(name)
                shape = (seq_len + 1, *shape[1:])
            self.extras[name] = np.zeros(shape, dtype)
        rows, repeats = ([self._row(*each) for each in zip(probed, probes, strict=True)] for probes in (first, again))
        self.fingerprint = {"rows": self._length, "digest": _digest(rows)}
        if _digest(repeats) != _digest(rows):
            raise ConfigError(
                f"{target} gives other ids when a row is read again, so layouts and resumes would disagree. Keep no"
                " state between rows, and draw from the global generators of torch, numpy or random, which are seeded"
                " for each row."
            )
        if self.has_labels and _look_shifted(rows):
            raise ConfigError(
                f"{target}: its {LABELS} are the ids that follow {IDS}, but raymoe shifts them, as transformers does."
                " Give each label at the place of its own id."
            )

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Row:
        return self._row(index, self._fields(index))

    def _probe(self, index: int, seed: Callable[[int], None]) -> dict[str, np.ndarray]:
        seed(index)
        return self._fields(index)

    @contextlib.contextmanager
    def _naming_the_row(self, index: int) -> Iterator[None]:
        try:
            yield
        except (_BadRowError, OSError) as error:
            raise ConfigError(f"{self.target}, row {index}: {error}.") from error
        except Exception as error:
            error.add_note(f"In row {index} of {self.target}.")
            raise

    def _fields(self, index: int) -> dict[str, np.ndarray]:
        with self._naming_the_row(index):
            given = self._rows[index]
            if isinstance(given, Mapping) and IDS not in given:
                raise _BadRowError(f"it has no {IDS}, only {', '.join(map(str, given)) or 'nothing'}. {A_ROW}")
            if isinstance(given, tuple) and any(hasattr(each, "__len__") for each in given):
                raise _BadRowError(f"it is a tuple. {A_ROW}, and raymoe shifts them to make the targets")
            fields = given if isinstance(given, Mapping) else {IDS: given}
            arrays = {str(name): _array(name, value) for name, value in fields.items()}
            for name in arrays.keys() & {IDS, LABELS, MASK}:
                array, kinds = arrays[name], "biuf" if name == MASK else "iu"
                if array.ndim != 1 or (array.size and array.dtype.kind not in kinds):
                    raise _BadRowError(f"its {name} are {_described(array)}, but must be integers in one dimension")
            return arrays

    def _row(self, index: int, fields: dict[str, np.ndarray]) -> Row:
        with self._naming_the_row(index):
            if fields.keys() != self._names:
                raise _BadRowError(f"it has {sorted(fields)}, but row 0 has {sorted(self._names)}. Give all the same")
            length = len(fields[IDS])
            for name in fields.keys() & {LABELS, MASK, *self._per_token}:
                if fields[name].shape[:1] != (length,):
                    raise _BadRowError(f"it has {length} {IDS}, but its {name} are {_described(fields[name])}")
            real = _unmasked(fields[MASK]) if MASK in fields else slice(length)
            ids, labels = (fields.get(name, fields[IDS])[real].astype(np.int64) for name in (IDS, LABELS))
            if len(ids) > self._seq_len + 1:
                raise _BadRowError(
                    f"it has {len(ids)} ids, but a row of model.seq_len={self._seq_len} holds {self._seq_len + 1}."
                    " Cut it, or raise model.seq_len"
                )
            unscored = labels == IGNORED
            labels = np.where(unscored, ids, labels)
            for name, values in (IDS, ids), (LABELS, labels):
                if len(beyond := values[(values < 0) | (values >= self._vocab)]):
                    raise _BadRowError(
                        f"its {name} have {beyond[0]}, but the ids of model.vocab={self._vocab} are 0 to"
                        f" {self._vocab - 1}. Set data.tokenizer or model.vocab, or correct the row"
                    )
            extras = {name: self._extra(name, fields[name], real) for name in self.extras}
            return Row(ids[:-1], labels[1:], unscored[1:], extras=extras)

    def _extra(self, name: str, value: np.ndarray, real: slice) -> np.ndarray:
        zeros = self.extras[name]
        if name in self._per_token:
            value = np.pad(value[real], [(0, len(zeros) - len(value[real]))] + [(0, 0)] * (value.ndim - 1))
        if value.shape != zeros.shape or (value.any() and not np.can_cast(value.dtype, zeros.dtype, "same_kind")):
            raise _BadRowError(
                f"its {name} is {_described(value)}, but other rows' is {_described(zeros)}. A field must have one"
                " type, and either one shape or an entry for each id"
            )
        return value


class OwnSplit:
    """The rows of one split. With `spread`, an index alone says which it is in, so appended rows move none."""

    def __init__(self, dataset: OwnDataset, holdout: str | None, split: Split) -> None:
        self._dataset, self._holdout, self._trains = dataset, holdout, split == "train"
        tens, rest = divmod(len(dataset), HELD_OUT)
        self._held = tens + (holdout == "spread" and _held_place(tens) < rest) if holdout else 0
        if holdout and not 0 < self._held < len(dataset):
            raise ConfigError(
                f"{dataset.target} has {len(dataset)} rows, too few to hold out a tenth. Add rows, or set"
                " data.validation_dataset."
            )

    def __len__(self) -> int:
        return len(self._dataset) - self._held if self._trains or not self._holdout else self._held

    def __getitem__(self, index: int) -> Row:
        if self._holdout == "spread" and self._trains:
            ten, place = divmod(index, HELD_OUT - 1)
            index = ten * HELD_OUT + place + (place >= _held_place(ten))
        elif self._holdout == "spread":
            index = index * HELD_OUT + _held_place(index)
        elif self._holdout == "tail" and not self._trains:
            index += len(self._dataset) - self._held
        return self._dataset[index]


def open_datasets(config: Config, corpus: Corpus) -> Corpus:
    """Builds those that the config names. The corpus of a stored run names no code."""
    if corpus.opened or not corpus.datasets:
        return corpus
    sources, model = config.data.named_datasets(), config.model
    targets = [Target(part.key, sources[part.key].dataset or {}) for part in corpus.datasets]
    return dataclasses.replace(corpus, opened=tuple(OwnDataset(each, model.seq_len, model.vocab) for each in targets))


def extra_fields(corpus: Corpus) -> dict[str, np.ndarray]:
    """The zeros of every dataset's extras. All batches of both splits have them all, whichever rows they draw."""
    found: dict[str, np.ndarray] = {}
    for dataset in corpus.opened:
        for name, zeros in dataset.extras.items():
            other = found.setdefault(name, zeros)
            if other.shape != zeros.shape:
                raise ConfigError(
                    f"{dataset.target}: its {name} is {_described(zeros)}, but another dataset's is"
                    f" {_described(other)}. Give them one shape, or two names."
                )
            found[name] = zeros.astype(np.result_type(zeros, other))
    return found


@contextlib.contextmanager
def seeded_draws() -> Iterator[Callable[[int], None]]:
    """Gives a function that seeds the global generators, and puts their states back at the end."""
    import torch

    def seed(value: int) -> None:
        random.seed(value)
        np.random.seed([value >> 32, value & 0xFFFFFFFF])
        torch.default_generator.manual_seed(value)

    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield seed
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def _build(target: Target) -> Any:
    from torch.utils.data import IterableDataset

    try:
        rows = target.bind()()
    except OSError as error:
        raise ConfigError(f"{target} cannot be built: {error}.") from error
    if isinstance(rows, IterableDataset) or not (hasattr(rows, "__len__") and hasattr(rows, "__getitem__")):
        raise ConfigError(
            f"{target} gives a {type(rows).__name__}, which is not a map-style dataset. It needs __len__ and"
            " __getitem__, so that any worker can read any row."
        )
    if isinstance(rows, Mapping) and 0 not in rows:
        raise ConfigError(
            f"{target} gives a mapping of {', '.join(map(str, list(rows)[:5]))}. Return one split's rows."
        )
    if not len(rows):
        raise ConfigError(f"{target} has no rows.")
    return rows


def _array(name: str, value: Any) -> np.ndarray:
    """A copy, since a dataset may write the next row into the same buffer."""
    import torch

    if isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    with contextlib.suppress(ValueError):  # lists of uneven lengths
        if (array := np.array(memoryview(value) if isinstance(value, bytes) else value)).dtype.kind in "biuf":
            return array
    way_out = f"Tokenise it. {A_ROW}" if name == IDS else "Leave it out of the row"
    raise _BadRowError(f"its {name} is a {type(value).__name__}, and not an array of numbers. {way_out}")


def _unmasked(mask: np.ndarray) -> slice:
    """Pads on the left go too, so that a row is the same however it was padded."""
    real = np.flatnonzero(mask)
    start, stop = (real[0], real[-1] + 1) if len(real) else (0, 0)
    if (mask[start:stop] != 1).any():
        raise _BadRowError(f"its {MASK} must be 1 at the ids and 0 at the pads, which lie only at its ends")
    return slice(start, stop)


def _look_shifted(rows: list[Row]) -> bool:
    """Whether each target is the input two places on, and not always the next one."""
    on = np.concatenate([(row.targets[:-2] == row.inputs[2:])[~row.unscored[:-2]] for row in rows])
    usual = np.concatenate([(row.targets[:-1] == row.inputs[1:])[~row.unscored[:-1]] for row in rows])
    return bool(len(on) >= PROBES and on.all() and not usual.all())


def _held_place(ten: int) -> int:
    """Not a fixed one, which would meet only one kind of row in a dataset that takes turns. Runs depend on it."""
    return derive_seed(0, "held-out row", ten) % HELD_OUT


def _digest(rows: list[Row]) -> str:
    listed = [(row.inputs.tolist(), row.targets.tolist(), row.unscored.tolist()) for row in rows]
    return hashlib.sha256(repr(listed).encode()).hexdigest()


def _described(array: np.ndarray) -> str:
    return f"{array.dtype} of shape {list(array.shape)}"
