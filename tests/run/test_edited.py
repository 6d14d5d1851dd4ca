"""Stored files that have no checksum, and that were edited or damaged yet are still JSON."""

import json

import pytest

from raymoe.config import ConfigError
from raymoe.run import lock
from raymoe.run.history import History
from raymoe.run.saved import read_run
from raymoe.storage import StoragePath
from raymoe_launch.report.metrics import read_metrics
from raymoe_launch.sweep_folder import read_trials
from tests.whole_runs import run

DEEP = "[" * 10**5


@pytest.fixture(scope="module")
def record(text, tmp_path_factory):
    run(text, folder := tmp_path_factory.mktemp("run"), {"train.steps": 1})
    return (folder / "run.json").read_text()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"holdout": "tail"', '"holdout": "tahl"', "holdout cannot be 'tahl'"),
        ('"kept": []', '"kept": [[1]]', r"kept cannot be \[1\]"),
        ('"reader": 2', '"reader": true', "reader cannot be True"),
        ('"indexed"', '"indexes"', "parts: .*'indexes'"),
        ('"earlier": []', '"earlier": [{"step": "2", "keys": {}}]', "step cannot be '2'"),
        ('"forked_at": 0', '"forked_at": Infinity', "forked_at cannot be inf"),
        pytest.param('"earlier": []', f'"earlier": {DEEP}', "nested too deeply", id="deep"),
    ],
)
def test_what_does_not_fit_in_a_runs_record_is_named(record, tmp_path, old, new, cause):
    (tmp_path / "run.json").write_text(record.replace(old, new))
    with pytest.raises(ConfigError, match=f"is damaged.*{cause}"):
        read_run(tmp_path).corpus_handle()


@pytest.mark.parametrize("change", [{"val_loss": "1.5"}, {"step": "2"}, {"status": []}, {"differs": True}])
def test_what_does_not_fit_in_a_sweeps_record_is_named(tmp_path, change):
    trials = [{"folder": "a", "overrides": {}} | change]
    (tmp_path / "sweep.json").write_text(json.dumps({"format": 2, "token": None, "auto": {}, "trials": trials}))
    with pytest.raises(ConfigError, match=rf"sweep\.json is damaged.*{next(iter(change))} cannot be"):
        read_trials(StoragePath(tmp_path))


@pytest.mark.parametrize("pid", ["7", None, 10**30])
def test_a_lease_with_no_possible_pid_expires_as_any_other(tmp_path, monkeypatch, pid):
    monkeypatch.setattr(lock, "EXPIRE_S", 0)
    monkeypatch.setattr(lock, "CONTEST_S", 0)
    file = tmp_path / "lease.json"
    with lock._leased(StoragePath(tmp_path)):
        lease = json.loads(file.read_text())
    file.write_text(json.dumps(lease | {"pid": pid}))
    with lock._leased(StoragePath(tmp_path)) as held:
        assert json.loads(file.read_text())["token"] == held.owner


def test_a_report_leaves_out_values_that_are_no_numbers(tmp_path):
    whole = {"layer0/drop_rate": 0.5, "layer0/load/expert0": 0.25, "layer0/load/expert1": 0.75}
    edited = whole | {"layer0/drop_rate": "x", "layer0/load/expert1": {}, "layer1/load": 3}
    records = [{"step": 1} | edited, {"step": 2} | whole]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    metrics = read_metrics(History(tmp_path))
    assert metrics.of_layer(0, "drop_rate").steps.tolist() == [2]
    assert (metrics.experts(), metrics.loads(0, 2).values.tolist()) == ({0: 2}, [[0.5, 1.5]])


def test_lines_of_the_metrics_and_of_their_index_that_make_no_sense_are_passed_over(tmp_path):
    (tmp_path / "metrics.jsonl").write_text(f'{{"step": 1}}\n{DEEP}\n{{"step": {10**30}}}\n{{"step": 2}}\n')
    (tmp_path / "metrics-index.jsonl").write_text('{"format": 1, "step": 1, "start": 0}\n')
    history = History(tmp_path)
    assert [each.record for each in history.summaries(history.path.parts())] == [{"step": 1}, {"step": 2}]
