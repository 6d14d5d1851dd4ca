"""The private parts of Ray that raymoe uses. These fail if Ray moves one, or changes what it does.

The others are held where their effect shows: `muted_errors` by the killed worker of test_private.py, `draining_nodes`
by the resized run of test_nodes.py, and `local_head` and `dashboard_of` by the forms of address in test_submit.py.
"""

import ast
import re
from pathlib import Path

import pytest
import ray

import raymoe
from raymoe.cluster import Cluster, ray_internals
from raymoe.config import ConfigError
from tests.launch.commands import eventually


def test_no_other_module_names_a_private_part_of_ray():
    def is_private(node):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{each.name}" for each in node.names]
        else:
            names = [ast.unparse(node)] if isinstance(node, ast.Attribute | ast.alias) else []
        return any(re.match(r"ray\.(\w+\.)*(_[a-z]|dashboard|experimental|scripts)", name) for name in names)

    sources = Path(raymoe.__file__).parent.glob("cluster/*.py")
    found = [file.name for file in sources if any(map(is_private, ast.walk(ast.parse(file.read_text()))))]
    assert found == ["ray_internals.py"]


@pytest.mark.slow
def test_one_process_can_change_its_token(ray_cluster, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("RAY_AUTH_TOKEN", "another")
        with pytest.raises(ConfigError, match="token is missing or wrong"), Cluster(ray_cluster.address) as cluster:
            cluster.nodes()
    monkeypatch.delenv("RAY_AUTH_MODE")  # a token alone will do
    with Cluster(ray_cluster.address) as cluster:
        assert [node.name for node in cluster.nodes()] == ["head", "node-1", "node-2"]


@pytest.mark.slow
def test_free_resources_are_counted_for_each_node(ray_cluster):
    with Cluster(ray_cluster.address) as cluster:
        _, first, second = cluster.nodes()
        ray.util.placement_group([{"CPU": 1}], bundle_label_selector=[{"ray.io/node-id": first.id}])

        def free():
            return [ray_internals.free_resources()[node.id].get("CPU", 0) for node in (first, second)]

        assert eventually(lambda: free() == [0, 1]), free()
