import csv
import io
import json
import random
import re

import pytest
from rich.console import Console

from raymoe.config import ConfigError, TrainingError
from raymoe.run.lock import RunLock
from raymoe.storage import StoragePath
from raymoe.train import train
from raymoe_launch.sweep import show_ranking
from raymoe_launch.sweep_folder import SweepFolder, folder_name, read_trials
from tests.runs import small
from tests.whole_runs import snapshot


def opened(folder, fixed=()):
    return SweepFolder(RunLock(StoragePath(folder)), dict(fixed))


def finish(folder, overrides, val_loss, config=None):
    trial = folder.claim(overrides, config)
    trial.status, trial.step, trial.val_loss = "finished", 5, val_loss
    folder.save()
    return trial


def test_any_values_get_folders_that_are_safe_and_distinct_even_where_case_is_ignored():
    chance, pieces = random.Random(0), ["a", "A", "/", "..", " ", "_", ",b=", "é", "\n", "$(x)", "x" * 200]
    values = [["".join(chance.choices(pieces, k=chance.randint(0, 3))) for _ in "ab"] for _ in range(2000)]
    every = {(("a", a), ("b", b)) for a, b in values} | {(("a", f"{a},b={b}"),) for a, b in values}
    names = {folder_name(dict(overrides)).lower() for overrides in every}
    assert len(names) == len(every)
    assert [name for name in names if not re.fullmatch(r"a=[\w.,=+-]{0,130}(?<!\.)", name, re.ASCII)] == []
    assert folder_name({"seed": "1", "optim.lr": "1e-05"}) == "optim.lr=1e-05,seed=1"


@pytest.fixture
def sweep(text, tmp_path):
    """Does what a command does with the folder, and trains in this process."""

    def command(grid, fixed=()):
        def config_of(overrides):
            keys = {"data.path": str(text), "train.steps": 1} | dict(fixed)
            return small(keys, {name: json.loads(value) for name, value in overrides.items()})

        folder, found = opened(tmp_path, fixed), []
        folder.check_finished(grid.__contains__, config_of)
        for overrides in grid:
            trial = finish(folder, overrides, 2.0, config := config_of(overrides))
            config = folder.for_trial(trial, config.with_keys({"run.dir": str(tmp_path / trial.folder)}))
            found.append((trial.folder, train(config, lambda event: None)["lr"] * 2))  # at step 1 of a warm-up of 2
        folder.mark_differences(config_of)
        folder.save()
        return found

    return command


def labels(folder):
    return sorted(trial.label for trial in read_trials(StoragePath(folder)))


def test_a_trial_keeps_its_folder_when_a_fixed_key_joins_the_grid(sweep, tmp_path):
    sweep([{"optim.lr": "0.5"}])
    for steps in (1, 2):
        found = sweep([{"optim.lr": "0.5", "seed": str(seed)} for seed in (1, 0)], {"train.steps": steps})
        assert [folder for folder, _ in found] == ["optim.lr=0.5,seed=1", "optim.lr=0.5"]
    assert labels(tmp_path) == ["optim.lr=0.5 seed=0", "optim.lr=0.5 seed=1"]


def test_a_finished_sweep_refuses_another_rate_and_a_new_trial_takes_its_own(sweep, tmp_path):
    sweep([{"seed": "0"}], {"optim.lr": 0.5})
    before = snapshot(tmp_path)
    with pytest.raises(ConfigError, match=r"optim\.lr from 0\.5 to 0\.25.*run\.fork_from"):
        sweep([{"seed": "1"}, {"seed": "0"}], {"optim.lr": 0.25})
    assert snapshot(tmp_path) == before
    assert sweep([{"seed": "1"}]) == [("seed=1", 0.5)]
    assert labels(tmp_path) == ["seed=0", "seed=1"]


def test_the_table_names_what_else_differs_in_an_earlier_commands_trial(sweep, tmp_path):
    sweep([{"seed": "0"}], {"optim.lr": 0.5})
    assert sweep([{"seed": "1"}], {"optim.lr": 0.25}) == [("seed=1", 0.25)]
    assert labels(tmp_path) == ["seed=0 optim.lr=0.5", "seed=1"]
    assert sweep([{"seed": "0"}], {"optim.lr": 0.5}) == [("seed=0", 0.5)]
    assert labels(tmp_path) == ["seed=0", "seed=1 optim.lr=0.25"]


def test_a_sweep_whose_folder_was_taken_away_writes_nothing_there(tmp_path):
    first = opened(tmp_path)
    first.save()
    (tmp_path / "sweep.json").unlink()
    for _ in range(2):
        with pytest.raises(TrainingError, match="removed, moved or taken over"):
            first.save()
        opened(tmp_path).save()


def test_the_table_is_ranked_and_users_text_stays_text(tmp_path, capsys):
    folder = opened(tmp_path)
    finish(folder, {"name": "[/red] :smile:\x1b[2J"}, 10.0)
    finish(folder, {"name": '=SUM(1,"2")'}, 9.0)
    finish(folder, {"name": "-0.5"}, 0.1).status = "stopped"
    failed = finish(folder, {"name": "-1+cmd"}, 0.0)
    failed.status, failed.error = "failed", "@Worker 0 raised:\n  somewhere\nKeyError: [bold]"
    folder.save_table()
    rows = list(csv.DictReader(io.StringIO((tmp_path / "results.csv").read_text())))
    assert [(row["rank"], row["val_loss"], row["name"]) for row in rows] == [
        ("1", "9.0", '\'=SUM(1,"2")'),
        ("2", "10.0", "[/red] :smile:\x1b[2J"),
        ("", "0.1", "-0.5"),
        ("", "0.0", "'-1+cmd"),
    ]
    assert rows[-1]["error"] == f"'{failed.error}"
    show_ranking(Console(markup=False), folder.ranked())
    shown = capsys.readouterr().out
    assert re.search(r"2 +10.0000 +5 +finished +\[/red\] :smile:\\x1b\[2J", shown)
    assert "name=-1+cmd failed: @Worker 0 raised: ... KeyError: [bold]" in shown


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.json", {}, "not a sweep's folder"),
        ("results.csv", {}, "not a sweep's folder"),
        ("sweep.json", [], "damaged"),
        ("sweep.json", {"format": 3}, "Upgrade it"),
        ("sweep.json", {"format": 1, "trials": [{"folder": "../elsewhere", "overrides": {}}]}, "damaged"),
    ],
)
def test_a_folder_with_something_else_in_it_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_text(json.dumps(content))
    with pytest.raises(ConfigError, match=message):
        opened(tmp_path)
