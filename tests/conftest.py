import os
import runpy
import signal
from pathlib import Path

import pytest
import torch

from raymoe.config import DataConfig
from raymoe.data import prepare_corpus
from raymoe.ops import library
from tests.runs import write_text
from tests.workers import Workers

pytest_plugins = ["tests.ray_cluster", "tests.without_actors"]

TESTS = Path(__file__).parent
SLOWEST_FIRST = ("cluster", "launch", "promises", "run", "train", "test_benchmarks.py", "ops", "moe", "testing")
MOST_THREADS = 120
_pools = {}


def pytest_configure():
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, the commands that tests stop would ignore it too
    runpy.run_path(str(TESTS / "startup/sitecustomize.py"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(TESTS / "startup"), os.environ.get("PYTHONPATH")]))
    if hasattr(os, "SCHED_BATCH"):  # gloo's polling thread would preempt the one whose lock it then spins on
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # numpy's idle threads spin at each start


def pytest_collection_modifyitems(items):
    """With the short files last, xdist's workers end together."""
    places = {name: place for place, name in enumerate(SLOWEST_FIRST)}
    items.sort(key=lambda item: places.get(item.path.relative_to(TESTS).parts[0], len(places)))


@pytest.fixture(scope="session")
def workers(tmp_path_factory):
    """`workers(n).run(function, *args)` runs on n processes that already form the default process group."""

    def pool(size):
        if size not in _pools or not _pools[size].processes:
            _pools[size] = Workers(size, tmp_path_factory.mktemp("workers"))
        return _pools[size]

    return pool


@pytest.fixture(scope="module", autouse=True)
def _workers_end_with_the_file():
    yield
    while _pools:
        _pools.popitem()[1].close()


@pytest.fixture(autouse=True)
def _workers_end_with_too_many_groups():
    """Each process group that a test made has a thread, which wakes a hundred times a second."""
    yield
    for pool in _pools.values():
        if pool.threads > MOST_THREADS:
            pool.close()


@pytest.fixture(autouse=True)
def _seeded_and_single_threaded():
    torch.manual_seed(0)
    torch.set_num_threads(1)  # test tensors are tiny, and idle threads would spin against the workers


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    return write_text(tmp_path_factory.mktemp("text") / "words.txt")


@pytest.fixture(scope="session")
def corpus(text, tmp_path_factory):
    return prepare_corpus(DataConfig(path=str(text), documents="paragraph"), tmp_path_factory.mktemp("cache"))


@pytest.fixture
def compiler():
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("the C kernel is for x86")
    if isinstance(obstacle := library.build(), str) and "No such file" in obstacle:
        pytest.skip("there is no C compiler")
