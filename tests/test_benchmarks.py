import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_a_quick_benchmark_writes_its_figures_beside_their_targets(tmp_path):
    command = [sys.executable, "-m", "benchmarks", "sharding", "--quick", "--out", str(tmp_path)]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True, timeout=300)

    record = json.loads((tmp_path / "sharding.json").read_text())
    report = (tmp_path / "report.md").read_text()
    assert record["quick"] and record["targets"]
    for target in record["targets"]:
        (line,) = (line for line in report.splitlines() if target["figure"] in line)
        assert ("missed" not in line) == target["met"] == (target["measured"] < target["bound"])
