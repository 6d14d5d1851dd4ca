"""One running Ray cluster for all the tests of a session: a head, and two nodes of one core each.

    def test_resume(ray_cluster, text, tmp_path):
        keys = ray_cluster.keys | {"data.path": str(text), "run.dir": str(tmp_path)}
        train_on_ray(small(keys, {"cluster.workers": 2, "train.steps": 5}))
        train_on_ray(small(keys, {"cluster.workers": 1}))

A command in another process takes `cluster.address={ray_cluster.address}` and `env=ray_cluster.credentials`. The
workers see `tmp_path`, and import the user's code from the driver's working folder.
"""

import pytest

from tests.cluster.nodes import Nodes


@pytest.fixture(scope="session")
def nodes():
    """For fixtures of a wider scope than a test. Whoever kills a node starts it again."""
    with Nodes() as nodes:
        yield nodes


@pytest.fixture
def ray_cluster(nodes, monkeypatch):
    """`nodes`, with their token in this process's environment."""
    for name, value in nodes.credentials.items():
        monkeypatch.setenv(name, value)
    return nodes
