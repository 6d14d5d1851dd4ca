import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from raymoe.cluster import cluster
from raymoe_launch import reference
from raymoe_launch.cli import COMMANDS, main
from raymoe_launch.yaml_files import KEYS


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cluster, "PrivateRay", lambda _: pytest.fail("Ray was started"))
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("trian", "Unknown command trian. Did you mean train"),
        ("test", "Unknown command test. The commands: train, "),
        ("train optim.lrr=1", "Unknown key optim.lrr. Did you mean optim.lr"),
        ("train +top_k=1", "Did you mean model.moe.top_k"),
        ("train model.moe={topk:1}", "Did you mean model.moe.top_k"),
        ("train train.steps=many", "train.steps='many' must be of type int"),
        ("train train.steps=2.5", "train.steps=2.5 must be of type int"),
        ("train train.steps=null", "train.steps=None must be of type int"),
        ("train train.steps 5", "Write KEY=VALUE"),
        ("train --steps=5", "without dashes"),
        ("train seed=(", r"Cannot read the value in seed=\("),
        ("train seed=1,2", "several values.*train -m"),
        ("train model=tiny,dense", "several values.*train -m"),
        ("train model.memory=store,recompute", "several values.*train -m"),
        ("train sweep=optuna", "describes a sweep.*train -m"),
        ("train hydra.sweeper.n_trials=3", "train -m"),
        ("train seed=" + "[" * 99, "nests more than 32"),
        ("train -m seed=1,2 --cfg", "Leave -m out"),
        ("train -m seed=1,2 optim.lrr=1", "Unknown key optim.lrr"),
        ("train -m model=tiny,huge", "Unknown preset model=huge"),
        ("train -m seed=1,2 train.steps=0", "train.steps=0 must be at least 1"),
        ("train -m model.moe.top_k=9,10", "No trial can run. With model.moe.top_k=9: "),
        ("train --multirun seed=1,2 data.path=absent", "absent matches no file"),
        ("train -m seed=1,2 data.path=short", "too short.*model.seq_len=128 needs 129"),
        ("train -m seed=1,2 cluster.workers=8192 train.global_batch=8192 cluster.device=cpu", "more than fit"),
        ("train -m seed=range(40) optim.warmup=range(1e15)", "more than 1,000 trials"),
        ("train -m seed=shuffle(range(1e15))", "more than 1,000 trials"),
        ("train -m seed=float(range(nan))", "Cannot read the value"),
        ("train -m seed=choice(1,float(nan,0.5))", "Cannot read the value"),
        pytest.param("train train.loss" + ".a" * 2000 + "=1", "nests more than 32", id="deep name"),
        ("train -m seed=range(3,1)", "gives no values"),
        ("train -m optim.lr=interval(0,1)", "hydra/sweeper=optuna"),
        ("train -m seed=1,2 run.dir=s${seed}", "depends on the swept key seed"),
        ("train -m seed=1,2 run.dir=short", "short cannot be made a folder"),
        ("train -m seed=1,2 hydra.sweep.dir=out", "no effect.*Files go to run.dir"),
        ("train -m seed=1,2 hydra/launcher=joblib", "no effect"),
        ("train seed=${nothing}", "seed: .*'nothing' not found"),
        ("train model=huge", "Unknown preset model=huge.* tiny"),
        ("train data=text", "data is a section.* data.path"),
        ("train --config-name absent", "absent.yaml does not exist"),
        ("train model.moe.top_k=9", "top_k=9 is above model.moe.experts=8"),
        ("train cluster.workers=3 parallel.expert=3", "experts=8 does not divide by parallel.expert=3"),
        ("train cluster.workers=3", "global_batch=16 does not divide by cluster.workers=3"),
        ("train cluster.workers=8192 train.global_batch=8192 cluster.device=cpu", r"workers=8192 .* has \d+ cores"),
        ("train model=7b model.layers=1024 cluster.device=cpu", r"needs at least [\d,.]+ GiB.* has [\d,.]+ GiB"),
        ("train train.global_batch=1000000000", "must be at most 10000000"),
        ("train train.steps=1e18", "must be at most 1000000000"),
        (
            "train data.path=short cluster.workers=3 parallel.context=3 model.heads=6 model.head_dim=2",
            "128 does not div",
        ),
        ("train data.path=[/bold]absent", r"\[/bold\]absent"),
        ("train data.path=empty", "empty is empty"),
        ("train data.path=short", "too short.*model.seq_len=128 needs 129"),
    ],
)
def test_a_mistake_gets_one_line_before_ray_starts_and_writes_nothing(command, message, tmp_path, capfd):
    (tmp_path / "empty").touch()
    (tmp_path / "short").write_text("Too few bytes.")
    assert main(command.split()) == 2
    out, error = capfd.readouterr()
    assert out == ""
    assert re.fullmatch(f"Error: .*({message}).*\n", error)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["empty", "short"]


@pytest.mark.parametrize("override", ["run.dir=", "data.cache=a,", "seed=", "", "unknown="])
def test_a_key_in_a_url_is_never_repeated(override, capfd):
    assert main(["train", "-m", f"{override}s3://ACCESS_ID:SEC/RET@bucket/folder"]) == 2
    shown = "".join(capfd.readouterr())
    assert "is a URL with keys" in shown and not re.search("SEC/|RET@|ACCESS_ID", shown)


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_its_own_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    shown = capsys.readouterr().out
    assert shown.startswith(f"usage: launch {command} ")
    assert ("--multirun" in shown) == (command in ("train", "submit"))


def test_help_lists_every_key_and_preset(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["train", "--help"])
    shown = capsys.readouterr().out
    assert [name for name in [*(f"{key}=" for key in KEYS), "model=7b", "optim=wsd"] if f"  {name}" not in shown] == []


@pytest.mark.parametrize("option", [["--cfg"], ["--cfg", "job"]])
def test_cfg_prints_the_resolved_config_and_does_not_train(option, tmp_path, capsys):
    assert main(["train", "model=dense", *option, "model.layers=3"]) == 0
    assert "  dense_layers: 3\n" in capsys.readouterr().out
    assert list(tmp_path.iterdir()) == []


def test_the_driver_does_not_load_torch():
    code = "import sys, raymoe_launch.cli, raymoe_launch.train, raymoe_launch.sweep"
    code += ", raymoe.cluster.supervisor, raymoe.cluster.connection"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], check=True)


def test_the_reference_of_keys_matches_the_schemas():
    page = Path(__file__).parents[2] / "docs" / "config.md"
    assert page.read_text() == reference.markdown() + "\n", "run: python -m raymoe_launch.reference > docs/config.md"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("model.moe.router._target_=examples.cosine_router.Cosine", "no attribute 'Cosine'"),
        ("train.loss._target_=examples.distilation.Distillation", "No module named 'examples.distilation'"),
        ("train.callbacks.0._target_=torch.nn.Identity", "not a subclass of raymoe.Callback"),
        ("optim.custom._target_=torch.optim.SGD optim.custom.momentom=0.9", "'momentom'"),
        ("data.dataset._target_=examples.own_dataset.Sums data.dataset.above=1", "'above'"),
        ("model.custom._target_=examples.own_model.ConvMoE model.heads=2", "model.heads=2 would have no effect"),
    ],
)
def test_a_mistake_in_naming_own_code_is_refused_before_ray_starts(keys, message, tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    assert main(["train", *keys.split()]) == 2
    assert message in capfd.readouterr().err and list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_driver_without_torch_refuses_it_too(tmp_path):
    (tmp_path / "mine.py").write_text("print('Loading')")
    code = "import sys; from raymoe_launch.cli import main; print(main(sys.argv[1:]), 'torch' in sys.modules)"
    command = [sys.executable, "-c", code, "train", "train.loss._target_=mine.Loss", "data.path=absent"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.stdout == "2 False\n"
    assert ended.stderr.startswith("Error: train.loss._target_=mine.Loss cannot be imported")
