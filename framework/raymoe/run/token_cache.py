"""A token cache in S3 is read through a copy on each node, since batches come from mapped files."""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from raymoe.config import Config, ConfigError
from raymoe.data import Corpus, Stored, Tokenize, prepare_corpus
from raymoe.data.cache import check_unaltered
from raymoe.data.corpus import MANIFEST
from raymoe.data.token_dataset import fit_notices, set_dataset, token_datasets
from raymoe.data.tokenizer import Tokenizer
from raymoe.output import tell
from raymoe.storage import StoragePath, commit, lock_folder, node_scratch, reason


def shared_cache(config: Config) -> StoragePath:
    """Where every node finds a run's tokens."""
    return StoragePath(config.data.cache) if config.data.cache else StoragePath(config.run.dir or "") / "tokens"


def local_cache(cache: StoragePath) -> Path:
    """Files are named by their content, so all of a node's runs share one folder of copies."""
    return node_scratch() / "tokens" if cache.remote else Path(cache)


def prepare(
    config: Config,
    tokenize: Tokenize | None,
    stored: Stored | None = None,
    tokenizer: Tokenizer | None = None,
    inherited: Collection[str] = (),
    parent: Stored | None = None,
    fit: Callable[[Corpus], Config] | None = None,
) -> Corpus:
    """The corpus as the driver reads it. What another machine has tokenised into the cache is not tokenised again.

    `fit` gives the config with the keys that a corpus decides. The other arguments are those of `prepare_corpus`.
    """
    cache = shared_cache(config)
    root = StoragePath(local_cache(cache))

    def fetch_part(name: str) -> None:
        with _one_copier(cache):
            if not (root / name / MANIFEST).exists() and (cache / name / MANIFEST).exists():
                commit(cache / name, root / name, marker=MANIFEST)

    def check(corpus: Corpus) -> None:
        check_tokens(fit(corpus) if fit else config, corpus)

    fetch = fetch_part if cache.remote else lambda name: None
    corpus = prepare_corpus(
        config.data,
        Path(root),
        check,
        vocab=config.model.vocab,
        tokenize=tokenize,
        fetch=fetch,
        stored=stored,
        parent=parent,
        tokenizer=tokenizer,
        inherited=inherited,
        training=True,
    )
    seq_len = (fit(corpus) if fit else config).model.seq_len
    for notice in (notice for part in corpus.all_parts for notice in fit_notices(corpus, part, seq_len)):
        tell(notice)
    return corpus


def check_tokens(config: Config, corpus: Corpus) -> None:
    """That both splits have rows. It opens the `.bin` sources too, but no dataset."""
    for split in ("train", "validation"):
        token_datasets(corpus, split, config.model.seq_len, config.data.packing)
    for part in corpus.sets:
        set_dataset(corpus, part, config.model.seq_len, config.data.packing)


def publish(corpus: Corpus, cache: StoragePath) -> None:
    if cache.remote:
        try:
            _copy_missing(corpus, StoragePath(corpus.root), cache)
        except OSError as error:
            raise ConfigError(f"Cannot write the tokens to {cache}: {reason(error)}. Set data.cache.") from error


def fetch(corpus: Corpus, cache: StoragePath, *, checked: bool = False) -> Corpus:
    """The corpus as this node reads it. Of a node's workers, the first copies it while the others wait.

    `checked` says that the driver has just looked for damage in `cache`, so only a fresh copy is read through.
    """
    corpus = corpus.at(local_cache(cache))
    if cache.remote:
        with _one_copier(cache):
            if _copy_missing(corpus, cache, StoragePath(corpus.root)) or not checked:
                _verify(corpus, cache)
    elif missing := [name for name in corpus.files() if not os.access(corpus.root / name, os.R_OK)]:
        raise ConfigError(f"Cannot read the tokens in {cache}: {missing[0]} is missing, or is not readable.")
    elif not checked:
        _check(corpus)
    return corpus


@contextmanager
def _one_copier(cache: StoragePath) -> Iterator[None]:
    try:
        with lock_folder(node_scratch(), "TMPDIR"):
            yield
    except OSError as error:
        raise ConfigError(f"Cannot copy the tokens in {cache} to this node: {reason(error)}.") from error


def _copy_missing(corpus: Corpus, source: StoragePath, target: StoragePath) -> bool:
    names = [
        name for name in corpus.files() if (size := (target / name).size()) is None or size != (source / name).size()
    ]
    for name in names:
        (source / name).copy_to(target / name)
    return bool(names)


def _check(corpus: Corpus) -> None:
    for part in corpus.all_parts:
        check_unaltered(part, corpus.root)


def _verify(corpus: Corpus, cache: StoragePath) -> None:
    try:
        _check(corpus)
    except ConfigError as error:
        for name in reversed(corpus.files()):
            StoragePath(corpus.root / name).remove()
        raise ConfigError(
            f"The tokens in {cache} are damaged. Remove them, and train again to rebuild them."
        ) from error
