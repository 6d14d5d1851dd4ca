import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.launch.commands import SMALL, TEXT, Launch, environment

ROOT = Path(__file__).parents[2]
PACKAGES = {"raymoe": "framework/raymoe", "raymoe_launch": "launch/raymoe_launch", "raymoe_configs": "configs"}


def files(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


@pytest.mark.slow
def test_the_wheel_holds_every_file_and_trains_from_outside_the_checkout(tmp_path):
    source, site, elsewhere = tmp_path / "source", tmp_path / "site", tmp_path / "elsewhere"
    for folder in PACKAGES.values():  # a copy, because setuptools leaves build/ behind and reuses what is in it
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *offline, "--target", site, source], check=True)
    for package, folder in PACKAGES.items():
        assert files(site / package) == files(source / folder)

    # Only the installed copy has this preset, so an editable install cannot stand in for it.
    shutil.move(site / "raymoe_configs/model/dense.yaml", site / "raymoe_configs/model/installed.yaml")
    elsewhere.mkdir()
    (elsewhere / "text").write_text(TEXT)
    arguments = ["model=installed", *SMALL, "data.path=text", "train.steps=2", "train.peak_tflops=1"]
    installed = {"PYTHONPATH": str(site)}
    with Launch(elsewhere, "--cfg", *arguments, program=[site / "bin" / "launch"], env=installed) as launch:
        assert launch.finish().code == 0 and "  dense_layers: 2" in launch.lines, launch.output
    command = [sys.executable, "-m", "raymoe.train", *arguments]
    output = subprocess.check_output(command, cwd=elsewhere, env=environment(elsewhere) | installed, text=True)
    assert output.splitlines()[-1].startswith("step 2 ")
