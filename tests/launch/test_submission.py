"""What `launch submit` sends, with the entrypoint run by a real shell."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from raymoe.config import ConfigError
from raymoe_launch import submit
from raymoe_launch.compose import compose
from raymoe_launch.submit import CONFIGS, package

AWKWARD = "a b  'c' \"d\" $(touch ran) `touch ran` $HOME ${seed} ; & | * ~ \\ é\n#"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def desk(tmp_path, monkeypatch):
    (folder := tmp_path / "it's a $(touch ran) desk").mkdir()
    monkeypatch.chdir(folder)
    return folder


def on_the_head(tmp_path, submission):
    """The working folder and the arguments that `raymoe` gets."""
    write(
        tmp_path, {"bin/raymoe": f"#!{sys.executable} -S\nimport json, os, sys\n", "home/.keep": "", "sent/.keep": ""}
    )
    with open(tmp_path / "bin/raymoe", "a") as program:
        program.write("print(json.dumps([os.getcwd(), sys.argv[1:]]))")
    (tmp_path / "bin/raymoe").chmod(0o755)
    env = {"PATH": f"{tmp_path / 'bin'}:{os.defpath}", "HOME": str(tmp_path / "home")}
    return json.loads(subprocess.check_output(submission.entrypoint, shell=True, cwd=tmp_path / "sent", env=env))


def test_any_argument_stays_text_in_the_entrypoints_shell(desk, tmp_path):
    chance = random.Random(0)
    words = [f"wandb.name={AWKWARD}", *("k=" + "".join(chance.choices(AWKWARD, k=12)) for _ in range(200))]
    write(desk, {"my 'own' $x/$(a) b.yaml": "seed: 1"})
    folder, arguments = on_the_head(tmp_path, package(words, None, "my 'own' $x/$(a) b"))
    configs = ["--config-dir", str(tmp_path / "sent" / CONFIGS), "--config-name=$(a) b.yaml"]
    assert (folder, arguments) == (str(desk), ["train", *configs, *words])
    assert not list(tmp_path.rglob("ran"))


def test_a_head_without_the_users_folder_works_in_its_home_and_not_in_rays_scratch(desk, tmp_path):
    submission = package(["seed=1"], None, None)
    desk.rmdir()
    assert on_the_head(tmp_path, submission) == [str(tmp_path / "home"), ["train", "seed=1"]]


def test_settings_are_sent_and_a_path_counts_only_where_the_head_has_it(desk, tmp_path, monkeypatch):
    settings = {"NCCL_IB_TC": "106", "HF_HOME": str(desk), "HF_HUB_CACHE": str(desk / "absent"), "AWS_PROFILE": "mine"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    assert submit.keys().keys() & settings.keys() == {"NCCL_IB_TC"}
    command = package([], None, None).entrypoint.replace("exec raymoe train", "env")
    seen = subprocess.check_output(command, shell=True, env={"PATH": os.defpath}, text=True).splitlines()
    assert [line for line in seen if line.startswith("HF_")] == [f"HF_HOME={desk}"]


def test_only_the_configs_that_can_be_chosen_are_sent_and_they_compose_alike(desk, tmp_path, monkeypatch):
    needed = {
        "big.yaml": "defaults: [raymoe, base, site: lab, _self_, override model: mine]",
        "base.yaml": "seed: 7",
        "site/lab.yaml": "# @package _global_\nwandb:\n  project: ${oc.env:HOME}\n  name: ${oc.env:ABSENT,x}",
        "model/mine.yaml": "layers: 3",
    }
    other = {"passwords.yaml": "a: ${oc.env:PATH}", "runs/a/config.yaml": "seed: 1", "corpus.txt": "", "tool.py": ""}
    write(desk, needed | other)
    monkeypatch.setenv("HOME", "/home/here")
    submission = package(["run.dir=runs/a"], Path(), "big")
    assert sorted(submission.files) == sorted(f"{CONFIGS}/{name}" for name in needed)
    assert list(submission.variables.values()) == ["/home/here"]
    here = compose([], Path(), "big")
    submission.write(tmp_path / "sent")
    for name, value in {"HOME": "/home/there", "ABSENT": "there", **submission.variables}.items():
        monkeypatch.setenv(name, value)
    assert compose([], tmp_path / "sent" / CONFIGS, "big") == here
    assert (here.seed, here.model.layers, here.wandb.project, here.wandb.name) == (7, 3, "/home/here", "x")


def test_a_routers_code_is_sent_only_if_it_is_here(desk):
    write(desk, dict.fromkeys(["mine/routers/a.py", "mine/weights.pt", "beside.py", "runs/a/b.py"], ""))
    assert sorted(package([], None, None, ["mine"]).files) == ["beside.py", "mine/routers/a.py"]
    assert package([], None, None, ["installed"]).files == {}


def test_too_much_to_send_is_refused_by_the_largest_file(desk, monkeypatch):
    write(desk, {"model/huge.yaml": "#" * 2000, "model/slight.yaml": ""})
    monkeypatch.setattr(submit, "MAX_BYTES", 1000)
    with pytest.raises(ConfigError, match=r"model/huge\.yaml"):
        package([], Path(), None)
