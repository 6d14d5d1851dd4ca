"""One split of a source's cached tokens, as a dataset of rows. No token is a target in two rows."""

import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from raymoe.config import ConfigError
from raymoe.data.corpus import CONVERSATIONS, ENDS, LEARNED, POSITION, RESPONSES, Corpus, Part, Row, Split
from raymoe.data.holdout import HELD_OUT, held_out, tail_start
from raymoe.data.mapped_arrays import JoinedArray, MappedArray, Positions, Stretches, StretchPositions
from raymoe.data.packing import Conversations, chat_notices, sizes_of


class TokenDataset:
    """One source's share of a split."""

    def __init__(self, corpus: Corpus, part: Part, split: Split, seq_len: int, packing: bool) -> None:
        part.check(corpus.root)  # a worker may be on a machine that does not see the cache
        self.part, self._root, self._too_long = part, corpus.root, corpus.too_long
        self._isolate = corpus.isolate_documents and packing
        bounds = self._open(corpus.root, split)
        start, stop = bounds[0], bounds[-1]
        self._size = stop - start
        keeps_all = corpus.too_long == "split"  # even a row that has no scored target
        drop = corpus.too_long == "drop"
        self._layout: Windows | Documents | Conversations
        if self._responses is not None and part.has_chats:  # they share a row only where they cannot see each other
            self._layout = Conversations(
                start, stop, seq_len, self._ends, self._responses, share=self._isolate, drop=drop
            )
        elif self._responses is not None and not keeps_all:
            self._layout = Pairs(start, stop, seq_len, self._ends, self._responses, share=packing, drop=drop)
        elif packing and not part.has_pairs:
            isolated = self._ends if corpus.isolate_documents and not keeps_all else None
            keep_tail = split == "validation" or len(bounds) > 2
            self._layout = Windows(bounds, seq_len, keep_tail=keep_tail, isolated=isolated)
        else:
            self._layout = Documents(start, stop, seq_len, self._ends, share=packing)

    def __len__(self) -> int:
        return self._layout.rows

    @property
    def has_full_rows(self) -> bool:
        """But for the few at which a stretch of text ends."""
        return isinstance(self._layout, Windows)

    def __getitem__(self, index: int) -> Row:
        if isinstance(self._layout, Conversations):
            return self._joined(self._layout.pieces(index))
        start, stop = self._layout.bounds(index)
        tokens = self._tokens.read(start, stop)
        if not (self._isolate or self.part.has_pairs):
            return Row(tokens[:-1], tokens[1:], np.zeros(len(tokens) - 1, bool))
        numbers, in_prompt = self._marks(start, stop)
        unscored = in_prompt[1:]
        if self._isolate:  # nothing that an input sees tells how the next document starts
            unscored |= numbers[1:] != numbers[:-1]
        return Row(tokens[:-1], tokens[1:], unscored, numbers[:-1])

    def _joined(self, pieces: list[list[int]]) -> Row:
        """A conversation's first token is never learned, so neither is the step into it."""
        tokens, learned = (np.concatenate([each.read(*at) for at in pieces]) for each in (self._tokens, self._learned))
        numbers = np.repeat(np.arange(len(pieces)), [stop - start for start, stop in pieces])
        return Row(tokens[:-1], tokens[1:], learned[1:] == 0, numbers[:-1])

    def _open(self, root: Path, split: Split) -> list[int]:
        """Returns the share's start, the places where text is missing from inside a document, and its end."""
        part, total, folder = self.part, self.part.manifest.tokens, root / self.part.folder
        tokens, ends = JoinedArray(part.token_files(root), part.dtype), MappedArray(folder / ENDS, POSITION)
        responses = MappedArray(folder / RESPONSES, POSITION) if part.has_pairs else None
        self._tokens: JoinedArray | Stretches = tokens
        learned = JoinedArray([(folder / LEARNED, total, 0)], bool) if part.has_chats else tokens
        self._learned: JoinedArray | Stretches = learned
        wholes = MappedArray(folder / CONVERSATIONS, POSITION) if part.has_chats else ends  # its samples stay together
        self._ends: Positions = ends
        self._responses: Positions | None = responses
        if part.holdout is None:
            return [0, total]
        if part.holdout == "tail" and not part.kept:
            cut = tail_start(total, wholes, pairs=part.has_pairs)
            return [0, cut] if split == "train" else [cut, total]
        edges, cuts = held_out(part, wholes)
        stretches = (np.concatenate([[0], edges, [total]]) if split == "train" else edges).reshape(-1, 2)
        stretches = stretches[stretches[:, 0] < stretches[:, 1]]
        self._tokens, self._ends = Stretches(tokens, stretches), StretchPositions(ends, ends, stretches)
        self._learned = Stretches(learned, stretches)
        self._responses = None if responses is None else StretchPositions(responses, ends, stretches)
        bounds, is_cut = self._tokens.bounds, np.isin(stretches, cuts)
        return [0, *(bounds[at + 1] for at in np.flatnonzero(is_cut[:-1, 1] | is_cut[1:, 0])), bounds[-1]]

    def _marks(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """For each token, its document, counted from the first here, and whether it is in a prompt."""
        first, positions = self._ends.count_up_to(start), np.arange(start, stop)
        numbers = self._ends.read_inside(first, start, stop).searchsorted(positions, side="right")
        if self._responses is None:
            return numbers, np.zeros(len(positions), bool)
        return numbers, positions < self._responses.read(first, first + int(numbers[-1]) + 1)[numbers]

    def too_short(self, split: Split, seq_len: int) -> ConfigError:
        total = self.part.manifest.tokens
        if self.part.has_pairs and not self._size:
            what = "conversations" if self.part.has_chats else "pairs"
            cause = f"its {what} are too few to both train and validate on. Add {what}, or set data.validation"
        elif self.part.has_chats:
            why = " ".join(chat_notices(self.part, self._root, seq_len, self._too_long)).replace(
                f"{self.part.key}: ", ""
            )
            return ConfigError(
                f"{self.part.key} has nothing to {'learn' if split == 'train' else 'validate on'}. {why}"
            )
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


def token_datasets(corpus: Corpus, split: Split, seq_len: int, packing: bool) -> list[TokenDataset]:
    """Each source's. Refuses one that has no row to train on, and a corpus that has none to validate on."""
    parts = corpus.parts if split == "train" else (*corpus.validation, *(part for part in corpus.parts if part.holdout))
    datasets = [TokenDataset(corpus, part, split, seq_len, packing) for part in parts]
    validates = any(map(len, datasets)) or any(each.validates or each.holdout for each in corpus.datasets)
    for dataset in datasets:
        if not len(dataset) and (split == "train" or not validates):
            raise dataset.too_short(split, seq_len)
    return datasets


def set_dataset(corpus: Corpus, part: Part, seq_len: int, packing: bool) -> TokenDataset:
    """Of one of the validation sets."""
    if not len(dataset := TokenDataset(corpus, part, "validation", seq_len, packing)):
        raise dataset.too_short("validation", seq_len)
    return dataset


def fit_notices(corpus: Corpus, part: Part, seq_len: int) -> Iterator[str]:
    """Counts the conversations and pairs that `data.too_long` applies to."""
    if part.has_chats:
        yield from chat_notices(part, corpus.root, seq_len, corpus.too_long)
    elif part.has_pairs:
        long = shortened = longest = 0
        for sizes, prompts in sizes_of(part, corpus.root):
            long, responses = long + int((sizes > seq_len + 1).sum()), sizes - prompts
            shortened += int((prompt_kept(prompts, responses, seq_len) + responses > seq_len + 1).sum())
            longest = max(longest, int(sizes.max()) - 1)
        fate = {
            "drop": "They are left out",
            "split": "With data.too_long=split, part of each response is learned without its prompt",
        }.get(corpus.too_long, f"They are cut to fit, and {shortened:,} lose the end of the response")
        if long:
            yield (
                f"{part.key}: {long:,} of {part.manifest.documents:,} pairs are longer than model.seq_len={seq_len}."
                f" {fate}. All fit in {longest}."
            )


BLOCK = 1024  # documents that share one entry in memory
RECENT_BLOCKS = 128  # kept at 16 KiB each, since a block of a small source lies in many stretches


class Windows:
    """Consecutive windows, which start afresh at each of `bounds`. A row's last target is the next row's first input.

    With the `isolated` documents' ends, there is no row whose every target starts a document, as none would be scored.
    """

    def __init__(self, bounds: Sequence[int], seq_len: int, *, keep_tail: bool, isolated: Positions | None) -> None:
        self._bounds, self._seq_len = bounds, seq_len
        self._first_rows = [0]
        unscored: list[int] = []
        for start, stop in itertools.pairwise(bounds):
            full, tail = divmod(max(stop - start - 1, 0), seq_len)
            first, rows = self._first_rows[-1], full + (keep_tail and tail > 0)
            if isolated is not None:
                unscored += (first + row for row in _only_starts(isolated, start, stop, seq_len) if row < rows)
            self._first_rows.append(first + rows)
        self._skips = [row - before for before, row in enumerate(unscored)]
        self.rows = self._first_rows[-1] - len(unscored)

    def bounds(self, row: int) -> tuple[int, int]:
        part, row = locate(self._first_rows, row + bisect.bisect_right(self._skips, row))
        first = self._bounds[part] + row * self._seq_len
        return first, min(first + self._seq_len + 1, self._bounds[part + 1])


def _only_starts(ends: Positions, start: int, stop: int, seq_len: int) -> list[int]:
    """The windows of `start` to `stop` in which each target starts a document."""
    rows, step = [], max(4 * BLOCK, seq_len)
    for at in range(ends.count_up_to(start), ends.count_up_to(stop - 1), step):
        starts = ends.read(at, at + step + seq_len)
        first = np.flatnonzero(((starts[:step] - start - 1) % seq_len == 0) & (starts[:step] < stop))
        more = np.minimum(seq_len, stop - starts[first]) - 1
        full = starts[np.minimum(first + more, len(starts) - 1)] == starts[first] + more
        rows += np.unique((starts[first[full]] - start - 1) // seq_len).tolist()
    return rows


class Documents:
    """Each document starts a row, and takes as many as it needs. With `share`, one that fits joins the row before.

    Where a row lies depends on `seq_len`, so the cache cannot say. Memory holds the first row of each block of
    documents, and a look-up counts through that one block.
    """

    def __init__(self, start: int, stop: int, seq_len: int, ends: Positions, *, share: bool) -> None:
        self._start, self._stop, self._seq_len, self._ends, self._share = start, stop, seq_len, ends, share
        self._blocks = range(ends.count_up_to(start) // BLOCK, ends.count_up_to(stop - 1) // BLOCK + 1)
        self._block_rows = np.cumsum([0, *(self._groups(block, first=True)[1][-1] for block in self._blocks)])
        self.rows = int(self._block_rows[-1])
        self._recent_groups = functools.lru_cache(RECENT_BLOCKS)(self._groups)

    def bounds(self, row: int) -> tuple[int, int]:
        block, row = locate(self._block_rows, row)
        bounds, group_rows = self._recent_groups(self._blocks[block])
        group, row = locate(group_rows, row)
        return self._window(int(bounds[group]), int(bounds[group + 1]), row)

    def _window(self, start: int, stop: int, row: int) -> tuple[int, int]:
        first = start + row * self._seq_len
        return first, min(first + self._seq_len + 1, stop)

    def _groups(self, block: int, first: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """The first token and the first row of each document in the block that starts a row, and of the one after."""
        documents = self._ends.read(max(block * BLOCK - 1, 0), (block + 1) * BLOCK)
        if block == 0:
            documents = np.append(0, documents)
        if block in (self._blocks[0], self._blocks[-1]):
            documents = documents.clip(self._start, self._stop)  # documents of the other split become empty
        bounds = documents
        if self._share:
            reach = (bounds.searchsorted(bounds + self._seq_len + 1, side="right") - 1).tolist()
            starts = [0]
            while starts[-1] < len(bounds) - 1:
                starts.append(max(reach[starts[-1]], starts[-1] + 1))
            bounds = bounds[starts]
        first_rows = np.zeros(len(bounds), np.int64)
        self._rows_of(block, documents, bounds, first).cumsum(out=first_rows[1:])
        return bounds, first_rows

    def _rows_of(self, block: int, documents: np.ndarray, groups: np.ndarray, first: bool) -> np.ndarray:
        return (np.maximum(groups[1:] - groups[:-1], 1) + (self._seq_len - 2)) // self._seq_len


class Pairs(Documents):
    """A pair never takes a second row, which would not see its prompt: a long one is cut, or is dropped."""

    def __init__(
        self, start: int, stop: int, seq_len: int, ends: Positions, responses: Positions, *, share: bool, drop: bool
    ) -> None:
        self._responses, self._drop = responses, drop
        self._sparse: set[int] = set()  # the rare blocks in which some group has targets, yet none to score
        super().__init__(start, stop, seq_len, ends, share=share)

    def _window(self, start: int, stop: int, row: int) -> tuple[int, int]:
        width = self._seq_len + 1
        if stop - start <= width:
            return start, stop
        pair = self._ends.count_up_to(start)
        response = int(self._responses.read(pair, pair + 1)[0])
        first = response - int(prompt_kept(response - start, stop - response, self._seq_len))
        return first, first + width

    def _rows_of(self, block: int, documents: np.ndarray, groups: np.ndarray, first: bool) -> np.ndarray:
        sizes = groups[1:] - groups[:-1]
        has_row = (sizes > 1) & (sizes <= self._seq_len + 1) if self._drop else sizes > 1
        if first or block in self._sparse:
            responses = self._responses.read(block * BLOCK, (block + 1) * BLOCK)
            scored_ends = documents[1:][documents[1:] > np.maximum(responses, documents[:-1] + 1)]
            scored = np.diff(scored_ends.searchsorted(groups, side="right")) > 0
            if (has_row & ~scored).any():
                self._sparse.add(block)
            has_row &= scored
        return has_row


def prompt_kept(prompt: np.ndarray | int, response: np.ndarray | int, seq_len: int) -> np.ndarray:
    """How many of a long pair's last prompt tokens stay: all that the response leaves room for, or half of the row."""
    return np.minimum(prompt, np.maximum(seq_len + 1 - response, (seq_len + 1) // 2))


def locate(first_rows: np.ndarray | list[int], row: int) -> tuple[int, int]:
    """Which part holds `row`, and its position in that part."""
    part = bisect.bisect_right(first_rows, row) - 1
    return part, row - int(first_rows[part])
