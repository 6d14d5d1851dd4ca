"""Cuts one split of a corpus into rows, and reads them as batches."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from raymoe.config import Config, ConfigError
from raymoe.data.corpus import ENDS, POSITION, RESPONSES, Corpus, Part
from raymoe.data.holdout import HELD_OUT, held_out, tail_start
from raymoe.data.layouts import Documents, Pairs, Windows, locate, prompt_kept
from raymoe.data.mapped import JoinedArray, MappedArray, Positions, Stretches, StretchPositions
from raymoe.data.order import mixed_order
from raymoe.data.progress import tell

PAIRS_AT_ONCE = 1 << 16

Split = Literal["train", "validation"]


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


class Sampler:
    """The rows of the training or the validation split, one source after another."""

    def __init__(self, corpus: Corpus, *, split: Split, seq_len: int, packing: bool) -> None:
        self.seq_len, self._isolate = seq_len, corpus.isolate_documents and packing
        parts, self._weights = corpus.parts, corpus.weights
        if split == "validation":
            parts = (*corpus.validation, *(part for part in parts if part.holdout))
            self._weights = (1,) * len(parts)
        self._sources = [_SourceRows(corpus, part, split, seq_len, packing) for part in parts]
        self._first_rows = np.cumsum([0, *(source.layout.rows for source in self._sources)]).tolist()
        for source in self._sources:
            if not source.layout.rows and (split == "train" or not len(self)):
                raise source.too_short(split, seq_len)

    def __len__(self) -> int:
        return int(self._first_rows[-1])

    def order(self, seed: int, start: int, count: int) -> np.ndarray:
        """The rows at positions `start` to `start + count` of training, with the sources mixed by weight."""
        return mixed_order([source.layout.rows for source in self._sources], self._weights, seed, start, count)

    def take(self, indices: np.ndarray) -> Batch:
        """The rows at `indices`. Index -1 is a row of padding, for a worker that has run out of rows."""
        shape = (len(indices), self.seq_len)
        inputs, targets, documents = (np.zeros(shape, np.int64) for _ in range(3))
        padding, unscored = np.ones(shape, bool), np.zeros(shape, bool)
        for slot, index in enumerate(map(int, indices)):
            if index == -1:
                continue
            if not 0 <= index < len(self):
                raise IndexError(f"Row {index} is not among the {len(self)} rows.")
            which, row = locate(self._first_rows, index)
            source = self._sources[which]
            start, stop = source.layout.span(row)
            tokens, real = source.tokens.read(start, stop), np.s_[slot, : stop - start - 1]
            inputs[real], targets[real], padding[real] = tokens[:-1], tokens[1:], False
            if self._isolate or source.part.has_pairs:
                numbers, in_prompt = source.marks(start, stop)
                documents[real], unscored[real] = numbers[:-1], in_prompt[1:]
                if self._isolate:  # nothing that an input sees tells how the next document starts
                    unscored[real] |= numbers[1:] != numbers[:-1]
        marked = self._isolate or any(source.part.has_pairs for source in self._sources)
        return Batch(inputs, targets, padding, documents if self._isolate else None, unscored if marked else None)


def make_sampler(config: Config, corpus: Corpus, split: Split) -> Sampler:
    return Sampler(corpus, split=split, seq_len=config.model.seq_len, packing=config.data.packing)


def tell_of_long_pairs(corpus: Corpus, seq_len: int) -> None:
    """Counts the pairs that `data.too_long` applies to."""
    for part in (part for part in corpus.all_parts if part.has_pairs):
        ends, responses = (MappedArray(corpus.root / part.folder / name, POSITION) for name in (ENDS, RESPONSES))
        last = long = shortened = longest = 0
        for start in range(0, len(ends), PAIRS_AT_ONCE):
            block = ends.read(start, start + PAIRS_AT_ONCE)
            sizes, response = np.diff(block, prepend=last), block - responses.read(start, start + PAIRS_AT_ONCE)
            long += int((sizes > seq_len + 1).sum())
            shortened += int((prompt_kept(sizes - response, response, seq_len) + response > seq_len + 1).sum())
            last, longest = int(block[-1]), max(longest, int(sizes.max()) - 1)
        fate = {
            "cut": f"They are cut to fit, and {shortened:,} lose the end of the response",
            "drop": "They are left out",
            "split": "With data.too_long=split, part of each response is learned without its prompt",
        }[corpus.too_long]
        if long:
            tell(
                f"{part.key}: {long:,} of {len(ends):,} pairs are longer than model.seq_len={seq_len}. {fate}."
                f" All fit in {longest}."
            )


class _SourceRows:
    """One source's share of a split."""

    def __init__(self, corpus: Corpus, part: Part, split: Split, seq_len: int, packing: bool) -> None:
        part.check(corpus.root)  # a worker may be on a machine that does not see the cache
        self.part, self._too_long = part, corpus.too_long
        bounds = self._open(corpus.root, split)
        start, stop = bounds[0], bounds[-1]
        self._size = stop - start
        keeps_all = corpus.too_long == "split"  # even a row that has no scored target
        self.layout: Windows | Documents
        if self._responses is not None and not keeps_all:
            drop = corpus.too_long == "drop"
            self.layout = Pairs(start, stop, seq_len, self._ends, self._responses, share=packing, drop=drop)
        elif packing and not part.has_pairs:
            isolated = self._ends if corpus.isolate_documents and not keeps_all else None
            keep_tail = split == "validation" or len(bounds) > 2
            self.layout = Windows(bounds, seq_len, keep_tail=keep_tail, isolated=isolated)
        else:
            self.layout = Documents(start, stop, seq_len, self._ends, share=packing)

    def _open(self, root: Path, split: Split) -> list[int]:
        """Returns the share's start, the places where text is missing from inside a document, and its end."""
        part, total, folder = self.part, self.part.manifest.tokens, root / self.part.folder
        tokens, ends = JoinedArray(part.token_files(root), part.dtype), MappedArray(folder / ENDS, POSITION)
        responses = MappedArray(folder / RESPONSES, POSITION) if part.has_pairs else None
        self.tokens: JoinedArray | Stretches = tokens
        self._ends: Positions = ends
        self._responses: Positions | None = responses
        if part.holdout is None:
            return [0, total]
        if part.holdout == "tail" and not part.kept:
            cut = tail_start(total, ends, pairs=part.has_pairs)
            return [0, cut] if split == "train" else [cut, total]
        edges, cuts = held_out(part, ends)
        stretches = (np.concatenate([[0], edges, [total]]) if split == "train" else edges).reshape(-1, 2)
        stretches = stretches[stretches[:, 0] < stretches[:, 1]]
        self.tokens, self._ends = Stretches(tokens, stretches), StretchPositions(ends, ends, stretches)
        self._responses = None if responses is None else StretchPositions(responses, ends, stretches)
        bounds, is_cut = self.tokens.bounds, np.isin(stretches, cuts)
        return [0, *(bounds[at + 1] for at in np.flatnonzero(is_cut[:-1, 1] | is_cut[1:, 0])), bounds[-1]]

    def marks(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """For each token, its document, counted from the first here, and whether it is in a prompt."""
        first, positions = self._ends.count_up_to(start), np.arange(start, stop)
        numbers = self._ends.read_inside(first, start, stop).searchsorted(positions, side="right")
        if self._responses is None:
            return numbers, np.zeros(len(positions), bool)
        return numbers, positions < self._responses.read(first, first + int(numbers[-1]) + 1)[numbers]

    def too_short(self, split: Split, seq_len: int) -> ConfigError:
        total = self.part.manifest.tokens
        if self.part.has_pairs and not self._size:
            cause = "its pairs are too few to both train and validate on. Add pairs, or set data.validation"
        elif self.part.has_pairs and self._too_long == "drop":
            cause = (
                f"data.too_long=drop leaves no pair for {'training' if split == 'train' else split}."
                f" Raise model.seq_len={seq_len}, or cut them"
            )
        elif self._size > (seq_len if split == "train" else 1):
            cause = "no document has a token to learn after its first. Add longer ones"
        elif split == "train":
            cause = (
                f"{self._size} of its {total} tokens are for training, but one row of model.seq_len={seq_len} needs"
                f" {seq_len + 1}. Add text, or lower model.seq_len"
            )
        elif self.part.holdout:
            cause = (
                f"the held-out tenth of its {total} tokens is {self._size}, but validation needs 2."
                f" Add text, to at least {2 * HELD_OUT} tokens"
            )
        else:
            cause = "validation needs a document of 2 tokens. Add text"
        return ConfigError(f"{self.part.key} is too short: {cause}.")
