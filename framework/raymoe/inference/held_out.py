"""The text that a loaded model is measured on: the run's own held-out rows, or all of another text."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from raymoe.config import Config, ConfigError, DataConfig
from raymoe.data import Corpus, prepare_corpus
from raymoe.data.own_dataset import open_datasets
from raymoe.data.token_dataset import fit_notices
from raymoe.output import tell
from raymoe.run.derived_keys import with_index_types
from raymoe.run.saved import SavedRun, tokenizer_of
from raymoe.run.worker_data import check_datasets

PATHS = ("data.path", "data.validation")
_FIELDS = ("data.field", "data.prompt_field", "data.response_field", "data.messages_field")
READING = (*_FIELDS, "data.bin_dtype", "data.splits", "data.max_bad_records")  # of one source
_OF_TRAINING = ("sources", "dataset", "validation_dataset", "validation_sets", "holdout", "chat_template", "new_tokens")
DATASET = "data.dataset._target_"
_TOKENISING = ("data.documents", "data.special_tokens", "data.new_tokens", "data.chat_date")


def other_path(saved: SavedRun, changes: Mapping[str, Any]) -> str | None:
    """The other text that `changes` name. Refuses data keys that could take no effect."""
    stored = saved.config.flat()
    changed = [name for name in changes if changes[name] != stored.get(name)]
    for name in (f"data.{name}" for name in _OF_TRAINING):
        if name in changed:
            raise ConfigError(f"{name} is for training. To measure other text, give its data.path.")
    paths = {changes[name] for name in PATHS if changes.get(name)}
    if len(paths) > 1:
        raise ConfigError("data.path and data.validation both name the text to measure. Give one of them.")
    unused = [name for name in (*PATHS, *READING, "data.documents") if name in changed]
    if unused and not paths:
        raise ConfigError(f"{unused[0]} is for other text than the run's. Give its data.path, or leave it out.")
    return paths.pop() if paths else None


def other_text(saved: SavedRun, config: Config, changes: Mapping[str, Any], path: str, scratch: Path) -> Corpus:
    """All of it held out, and cut by the tokenizer that the run keeps, since the one it names may have changed."""
    as_trained = ("data.packing", "data.isolate_documents", "data.too_long", *_TOKENISING)
    keys = {name: config.flat()[name] for name in as_trained} | dict.fromkeys(PATHS, path)
    data = DataConfig.from_flat(with_index_types(keys | {name: changes[name] for name in READING if name in changes}))
    if not (config.data.lacks_tokenizer and data.bin_dtype):
        tokenizer_of(saved, config.data.tokenizer).save(scratch / "tokenizer")
        data = dataclasses.replace(data, tokenizer=str(scratch / "tokenizer"))
    inherited = [name for name in as_trained if name not in changes]
    try:
        corpus = prepare_corpus(data, scratch / "tokens", vocab=config.model.vocab, inherited=inherited)
    except ConfigError as error:
        raise ConfigError(str(error).replace("data.validation", "data.path")) from None
    for notice in fit_notices(corpus, corpus.parts[0], config.model.seq_len):
        tell(notice)
    # A model that was not trained so may be unable to keep documents apart, so each conversation then has its own row.
    return dataclasses.replace(corpus, isolate_documents=config.data.isolate_documents)


def own_text(saved: SavedRun, config: Config, repeated: str | None) -> Corpus:
    check_repeated(saved, repeated)
    data = config.data
    if data.special_tokens != saved.config.data.special_tokens:
        raise ConfigError("data.special_tokens cannot change the run's own tokens. Give the text's data.path too.")
    corpus = open_datasets(config, dataclasses.replace(saved, config=config).corpus())
    check_datasets(saved.dir, corpus)
    return dataclasses.replace(corpus, isolate_documents=data.isolate_documents, too_long=data.too_long)


def check_repeated(saved: SavedRun, repeated: str | None) -> None:
    """Reading a dataset imports and calls whatever the folder names, so the user has to name it too."""
    targets = saved.config.data.own_code()
    if {target.name for target in targets} == set(repeated.split(",") if repeated else ()):
        return
    if not targets:
        raise ConfigError(f"{DATASET}={repeated}, but run.dir={saved.dir} has no dataset. Leave the key out.")
    raise ConfigError(
        f"run.dir={saved.dir} has a dataset of its own, and loading a run never runs code that it names. If you trust"
        f" {' and '.join(repr(target.entry) for target in targets)}, add {DATASET}= with"
        f" {'that name' if len(targets) == 1 else 'those names, joined by commas'}."
    )
