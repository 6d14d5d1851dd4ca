import contextlib
import threading
from types import SimpleNamespace

import pytest
import torch

from raymoe.cluster import Cluster


def work(function):
    events = []
    return function(torch.device("cpu"), events.append, lambda: False), events


@pytest.fixture
def without_actors(workers, monkeypatch):
    """Each of Ray's actors would import torch, so this process or the tests' workers do their work."""
    one_at_a_time = threading.Lock()  # trials would share torch's generator

    @contextlib.contextmanager
    def group(_cluster, choices, report):
        def run_on_all(function, paced=False):
            with one_at_a_time:
                size = choices[0].workers
                outcomes = [work(function)] if size == 1 else workers(size).run(work, function)
            for event in outcomes[0][1]:
                report(event)
            return [result for result, _ in outcomes]

        yield SimpleNamespace(placement=choices[0], run=run_on_all)

    monkeypatch.setattr(Cluster, "start", lambda _: None)
    monkeypatch.setattr(Cluster, "_group", group)
