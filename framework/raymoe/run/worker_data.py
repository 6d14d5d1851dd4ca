"""What a worker makes sure of before it builds a model: that it reads the run's data, and the same as the others."""

import socket
from concurrent.futures import Future
from contextlib import suppress

from raymoe.config import Config, ConfigError
from raymoe.data import Corpus
from raymoe.data.own_dataset import extra_fields, open_datasets
from raymoe.migrations import read_stored, write_stored
from raymoe.run import token_cache
from raymoe.run.folder import Run
from raymoe.run.io_group import IOGroup, in_background
from raymoe.run.saved import find_run
from raymoe.storage import StoragePath

DATASETS = "datasets.json"


def open_data(run: Run, group: IOGroup) -> Corpus:
    """The corpus as this node reads it, with its datasets open. What they call for is added to `run.notices`."""
    corpus = group.agree_patiently(lambda: _see_tokens(run, group.rank))
    if not corpus.datasets:
        return corpus
    corpus = _open_in_this_thread(run.config, corpus, group)
    for dataset in corpus.opened:
        seen = group.all_gather(dataset.fingerprint)
        if rank := next((rank for rank, each in enumerate(seen) if each != seen[0]), 0):
            raise ConfigError(
                f"{dataset.target} differs between workers: worker {rank} finds {_difference(seen[rank], seen[0])} as"
                " worker 0 does. Give every node the same files, and sort what comes from a set or a folder."
            )
    group.on_rank_zero(lambda: _record_datasets(run, corpus))
    run.notices.extend(_notices(run.config, corpus))
    return corpus


def check_datasets(folder: StoragePath, corpus: Corpus) -> None:
    """Refuses open datasets that are not those which the run in `folder` has trained on."""
    try:
        recorded = read_stored(folder / DATASETS, "datasets")["datasets"]
        pairs = list(zip(corpus.opened, recorded, strict=True))
    except FileNotFoundError:  # a fork that has not begun
        return
    except (ValueError, KeyError, TypeError) as error:
        raise ConfigError(f"{folder / DATASETS} is damaged ({error}). Remove it to go on unchecked.") from error
    for dataset, then in pairs:
        if dataset.fingerprint != then:
            raise ConfigError(
                f"{dataset.target} has changed: it has {_difference(dataset.fingerprint, then)} as before. The run in"
                f" {folder} would order and hold out other rows. Put it back, or use another run.dir, with"
                " run.fork_from to keep the weights."
            )


def _see_tokens(run: Run, rank: int) -> Corpus:
    config, cache = run.config, token_cache.shared_cache(run.config)
    who = f"Worker {rank} on {socket.gethostname()}"
    try:
        run.dir.check_reachable("run.dir", patient=True)
        cache.check_reachable("data.cache", patient=True)
        found = find_run(run.dir)
    except ConfigError as error:
        raise ConfigError(f"{who}: {error}") from error
    if found is None or found.id != run.id:
        raise ConfigError(f"{who} does not see run.dir={run.dir}. Use a disk that all nodes share, or an s3:// URL.")
    run.lock.check()
    try:
        corpus = token_cache.fetch(run.corpus, cache, checked=True)
        token_cache.check_tokens(config, corpus)
    except ConfigError as error:
        advice = "" if cache.remote else " Put data.cache on a disk that all nodes share, or make it an s3:// URL."
        raise ConfigError(f"{who} does not see the data. {error}{advice}") from error
    return corpus


def _open_in_this_thread(config: Config, corpus: Corpus, group: IOGroup) -> Corpus:
    """The one that reads the rows, as SQLite demands. Another shows the other workers that this one lives."""
    opened: Future[Corpus] = Future()
    agreed = in_background(lambda: group.agree_patiently(opened.result))
    try:
        opened.set_result(open_datasets(config, corpus))
    except ConfigError as error:
        opened.set_exception(error)
    except BaseException as error:  # the user's own, which keeps its traceback here
        opened.set_exception(ConfigError(f"Worker {group.rank} could not build its datasets: {error!r}."))
        if isinstance(error, Exception):
            with suppress(ConfigError):
                agreed.result()
        raise
    return agreed.result()


def _record_datasets(run: Run, corpus: Corpus) -> None:
    if (saved := find_run(run.dir)) and saved.reached:
        check_datasets(run.dir, corpus)
    run.lock.check()
    write_stored(run.dir / DATASETS, "datasets", {"datasets": [dataset.fingerprint for dataset in corpus.opened]})


def _difference(found: dict[str, object], expected: dict[str, object]) -> str:
    if found["rows"] != expected["rows"]:
        return f"{found['rows']:,} rows, and not {expected['rows']:,}"
    return "other ids in its rows, and not the same"


def _notices(config: Config, corpus: Corpus) -> list[str]:
    if not (names := extra_fields(corpus).keys()):
        return []
    if not (config.model.custom or config.train.loss):
        return [f"The rows' {', '.join(names)} go unused: only a model or a loss of your own reads other fields."]
    lacking = {part.key: set(names) for part in corpus.all_parts}
    lacking |= {dataset.target.key: names - dataset.extras.keys() for dataset in corpus.opened}
    return [f"The rows of {key} get zeros for {', '.join(sorted(each))}." for key, each in lacking.items() if each]
