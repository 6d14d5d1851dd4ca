import subprocess
import sys

import pytest

import raymoe
from examples.own_trainer import fit


def test_every_public_name_loads_without_ray_hydra_or_wandb():
    code = (
        "import sys, raymoe.run.folder\n"
        "assert 'torch' not in sys.modules\n"
        "from raymoe import *\n"
        "import raymoe.testing, raymoe.train.standalone\n"
        "print(sorted({'ray', 'hydra', 'omegaconf', 'wandb'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=raymoe.__path__[0] + "/..")
    assert done.stdout == "[]\n", done.stderr


def test_the_example_learns_and_gives_one_curve_on_one_worker_and_on_two(workers):
    alone = fit()
    assert alone[-1] < alone[0] / 2
    for curve in workers(2).run(fit, 10):
        assert curve == pytest.approx(alone[:10], rel=1e-4)
