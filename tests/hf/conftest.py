import functools

import pytest
import transformers

from benchmarks.tiny_families import publish


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(family)` is the folder of a random model, which no test may change."""
    transformers.logging.disable_progress_bar()
    return functools.cache(lambda family, **settings: publish(tmp_path_factory.mktemp(family), family, **settings))
