"""What 1bf46f1 stored opens whole. make_format_1.py says what the archive holds."""

import hashlib
import json
import os
import pickle
import shutil
import tarfile
import zlib
from pathlib import Path

import pytest
import transformers
from safetensors.torch import load_file

from raymoe.config import ConfigError
from raymoe.inference import load_model
from raymoe.train import train
from raymoe_launch import eval as evaluate
from raymoe_launch import export, report
from raymoe_launch.compose import compose
from tests.promises.pages import launch
from tests.whole_runs import assert_same_bits, checkpoint, curve, notices, saved_steps, snapshot, started_at

WRITTEN_IN = "/tmp/raymoe-format-1"
RUNS = ["run", "routed", "pairs", "table", "splits", "fork", "tuned"]


def default_folder(name, hashed):
    """As 1bf46f1 named it."""
    digest = hashlib.sha256(json.dumps(hashed, sort_keys=True).encode()).hexdigest()[:8]
    if name == "sweep":
        digest = f"sweep-{hashlib.sha256(f'basic seed {digest}'.encode()).hexdigest()[:8]}"
    return f"runs/{digest}"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Unpacks the archive as if it had been written here, which changes its paths and so its default folders."""
    with tarfile.open(Path(__file__).with_name("format_1.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    text, moves = Path("expected.json").read_text(), {WRITTEN_IN: str(tmp_path)}
    expected = json.loads(text.replace(WRITTEN_IN, str(tmp_path)))
    for name, each in json.loads(text).items():
        if each["hashed"]:
            assert default_folder(name, each["hashed"]) == each["folder"]
            moves[each["folder"]] = expected[name]["folder"] = default_folder(name, expected[name]["hashed"])
            os.rename(each["folder"], expected[name]["folder"])
        expected[name]["export"] = Path("exports", "seed=1" if name == "sweep" else Path(each["folder"]).name)
    for file in [*tmp_path.rglob("run.json"), *tmp_path.rglob("config.yaml")]:
        for old, new in moves.items():
            file.write_text(file.read_text().replace(old, new))
    return expected


def resume(entry, *more):
    events = []
    train(compose([*entry["command"].split(), *more]), events.append)
    return events


def assert_goes_on(entry, *more):
    before, folders = curve(entry["folder"]), os.listdir("runs")
    assert started_at(resume(entry, *more)) == 4
    assert curve(entry["folder"]) == [pytest.approx(record, rel=1e-8) for record in before]
    assert checkpoint(entry["folder"], 8).exists() and os.listdir("runs") == folders


def reseal(folder, **changes):
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["checksum"]
    for name, values in changes.items():
        manifest[name] |= values
    manifest["checksum"] = zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
    (folder / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("name", RUNS)
def test_the_old_command_finds_its_run_which_evaluates_and_goes_on_along_its_curve(stored, name):
    entry = stored[name]
    assert load_model(entry["folder"]).evaluate().loss == pytest.approx(entry["val_loss"], rel=1e-8)
    assert_goes_on(entry)
    before = snapshot(Path(entry["folder"]))
    assert started_at(resume(entry)) == 8 and snapshot(Path(entry["folder"])) == before


@pytest.mark.parametrize("name", ["run", "fork", "tuned"])
def test_a_command_that_spells_out_the_old_defaults_finds_the_same_folder(stored, name):
    assert_goes_on(stored[name], "optim.lr=3e-3", "optim.weight_decay=0.1", "model.moe.balance_weight=0.01")


def test_a_run_resumes_from_its_own_config_file(stored):
    folder = stored["tuned"]["folder"]
    before = curve(folder)
    train(compose([], name=f"{folder}/config.yaml"), lambda event: None)
    assert curve(folder) == [pytest.approx(record, rel=1e-8) for record in before]


@pytest.mark.parametrize("name", ["run", "fork", "tuned", "sweep"])
def test_an_export_has_the_same_weights_and_reading_changes_nothing(stored, name, capsys):
    entry = stored[name]
    folder = Path(entry["folder"], "seed=1" if name == "sweep" else "")
    before = snapshot(folder)
    export.main([f"run.dir={folder}", "to=again"])
    evaluate.main([f"run.dir={folder}"])
    (weights,) = entry["export"].glob("*.safetensors")
    assert_same_bits(load_file(Path("again", weights.name)), load_file(weights))
    assert f"loss        {entry['val_loss']:.6f}" in capsys.readouterr().out
    assert snapshot(folder) == before
    report.main([f"run.dir={entry['folder']}", "tokens=16"])
    assert Path(entry["folder"], "report.html").exists()


def test_a_tuned_run_resumes_and_exports_after_its_source_is_gone(stored):
    shutil.rmtree("published")
    assert_goes_on(stored["tuned"])
    export.main([f"run.dir={stored['tuned']['folder']}", "to=again"])
    assert transformers.AutoTokenizer.from_pretrained("again")("the king")["input_ids"] == [1, 3, 4]


def test_a_tuned_run_keeps_its_source_once_it_has_resumed(stored):
    assert_goes_on(stored["tuned"])
    shutil.rmtree("published")
    export.main([f"run.dir={stored['tuned']['folder']}", "to=again"])
    generation = transformers.GenerationConfig.from_pretrained("again")
    assert (generation.temperature, generation.eos_token_id) == (0.6, [2, 0])


@pytest.mark.parametrize("name", ["run", "routed"])
def test_a_new_fork_of_an_old_run_follows_its_curve(stored, name):
    entry = stored[name]
    resume(entry, "run.dir=new", f"run.fork_from={entry['folder']}")
    assert curve("new") == [pytest.approx(record, rel=1e-8) for record in curve(entry["folder"])[4:]]


@pytest.mark.slow
def test_the_old_sweep_finds_its_folder_goes_on_and_trains_a_new_trial_like_the_others(stored, without_actors):
    folder = Path(stored["sweep"]["folder"])
    curves, finished = {1: curve(folder / "seed=1"), 2: curve("third")}, snapshot(folder / "seed=0")
    command = ["train", "-m", *stored["sweep"]["command"].split()]
    assert "seed=1: Going on from the checkpoint of step 4.\n" in launch(*command, "seed=0,1,2")
    for seed, expected in curves.items():
        assert curve(folder / f"seed={seed}") == [pytest.approx(record, rel=1e-8) for record in expected]
    assert snapshot(folder / "seed=0") == finished
    assert "optim.lr from 0.003 to 1.0" in launch(*command, "seed=0,1", f"run.dir={folder}", "optim.lr=1", code=2)
    assert (folder / "results.csv").read_text().splitlines()[0] == "rank,val_loss,step,status,seed,folder,error"


def test_a_stored_config_is_not_judged_by_todays_limits(stored):
    file = Path(stored["run"]["folder"], "run.json")
    record = json.loads(file.read_text())
    record["config"] |= {"optim.beta2": 1.5, "train.profile_step": 99}
    file.write_text(json.dumps(record))
    assert load_model(str(file.parent)).evaluate().loss == pytest.approx(stored["run"]["val_loss"], rel=1e-8)
    assert started_at(resume(stored["run"])) == 4


def test_a_run_that_was_left_with_dead_weights_goes_back_to_its_healthy_checkpoint(stored):
    entry = stored["dead"]
    assert saved_steps(entry["folder"]) == [1, 2, 3, 4]
    assert "goes back to step 2" in notices(resume(entry, "optim.lr=1e-4"))
    assert [record["step"] for record in curve(entry["folder"]) if record["grad_norm"]] == list(range(1, 9))


def test_the_pickled_index_runs_no_code(stored, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder, content = checkpoint(stored["run"]["folder"], 4), pickle.dumps(Payload())
    (folder / ".metadata").write_bytes(content)
    reseal(folder, files={".metadata": zlib.crc32(content)})
    with pytest.raises(ConfigError, match=r"asks for posix\.mkdir"):
        load_model(stored["run"]["folder"])
    assert not (tmp_path / "ran").exists()


def test_the_index_opens_whatever_torch_calls_its_classes(stored):
    folder = checkpoint(stored["run"]["folder"], 4)
    content = (folder / ".metadata").read_bytes().replace(b"distributed.checkpoint", b"distributed.gone______")
    (folder / ".metadata").write_bytes(content)
    reseal(folder, files={".metadata": zlib.crc32(content)})
    assert load_model(stored["run"]["folder"]).evaluate().loss == pytest.approx(stored["run"]["val_loss"], rel=1e-8)
