"""What a worker makes sure of before it builds anything: that its node sees the run and its tokens."""

import socket

from raymoe.config import ConfigError
from raymoe.data import Corpus, make_sampler
from raymoe.run import token_cache
from raymoe.run.folder import Run
from raymoe.run.saved import find_run


def open_data(run: Run, rank: int) -> Corpus:
    """Returns the corpus as this node reads it."""
    config, cache = run.config, token_cache.shared_cache(run.config)
    who = f"Worker {rank} on {socket.gethostname()}"
    try:
        run.dir.check_reachable("run.dir")
        cache.check_reachable("data.cache")
        found = find_run(run.dir)
    except ConfigError as error:
        raise ConfigError(f"{who}: {error}") from error
    if found is None or found.id != run.id:
        raise ConfigError(f"{who} does not see run.dir={run.dir}. Use a disk that all nodes share, or an s3:// URL.")
    run.lock.check()
    try:
        corpus = token_cache.fetch(run.corpus, cache, checked=True)
        for split in ("train", "validation"):  # which opens the `.bin` sources too
            make_sampler(config, corpus, split)
    except ConfigError as error:
        advice = "" if cache.remote else " Put data.cache on a disk that all nodes share, or make it an s3:// URL."
        raise ConfigError(f"{who} does not see the data. {error}{advice}") from error
    return corpus
