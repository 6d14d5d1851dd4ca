"""The terminal and W&B, fed with events by hand."""

import contextlib
import dataclasses
import json
import logging
import os
import random
import signal
import socket
import sys
from unittest import mock

import psutil
import pytest
import wandb
from click.testing import CliRunner
from wandb.cli.cli import cli

from raymoe.config import Config
from raymoe.run.folder import open_run
from raymoe.train.events import Logged, Notice, Started
from raymoe.train.standalone import print_event
from raymoe_launch import submit, tracking
from raymoe_launch.cli import main
from raymoe_launch.compose import compose
from raymoe_launch.train import Terminal, advise
from tests.launch.commands import TEXT, environment, eventually, read_wandb
from tests.launch.wandb_server import WandbServer

STARTED = Started(0, 2_000_000, 500_000, device="cpu", precision="fp32", workers=1, expert=1)


@pytest.fixture
def opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # W&B reads settings there
    (tmp_path / "text").write_text(TEXT)
    with mock.patch.dict(os.environ, environment(tmp_path), clear=True), contextlib.ExitStack() as stack:

        def open_one(name):
            keys = {"data.path": str(tmp_path / "text"), "run.dir": str(tmp_path / name), "wandb.group": "both"}
            return stack.enter_context(open_run(Config.from_flat(keys)))

        yield open_one
        wandb.teardown()


@pytest.fixture
def run(opened):
    return opened("run")


def track(run, *records):
    notices = []
    with tracking.Tracker(run, notices.append) as tracker:
        for event in [STARTED, *map(Logged, records)]:
            tracker.log(event)
    return [notice.text for notice in notices]


def losses(run):
    return [(entry["item"]["_step"], entry["item"].get("loss")) for entry in read_wandb(run.scratch)["history"]]


def test_a_terminal_gets_a_bar_and_users_text_unchanged(run, capsys):
    os.environ.update(FORCE_COLOR="1", TTY_COMPATIBLE="1", TTY_INTERACTIVE="1", TERM="xterm", COLUMNS="100")
    with Terminal(run) as terminal:
        terminal.show(STARTED)
        terminal.show(Logged({"step": 250, "loss": None, "tokens_per_s": 12345.6}))
        terminal.show(Notice("[/bold] :smile:"))
    shown = capsys.readouterr().out
    assert "━" in shown
    assert "step 250/400  loss nan  12,346 tokens/s" in shown
    assert "[/bold] :smile:" in shown


def test_a_restart_shows_the_step_gone_back_to_and_the_workers_that_remain(run, capsys):
    with pytest.raises(KeyboardInterrupt), Terminal(run) as terminal:
        for step, workers in [(0, 4), (0, 4), (20, 2)]:
            terminal.show(dataclasses.replace(STARTED, step=step, workers=workers, expert=2))
        raise KeyboardInterrupt
    assert capsys.readouterr().out.splitlines()[1:-1] == [
        "2.00M parameters, 0.50M active, in fp32 on 4 cpu workers, with the experts split 2 ways.",
        "Starting again from the first step: there is no checkpoint yet.",
        "2.00M parameters, 0.50M active, in fp32 on 2 cpu workers, with the experts split 2 ways.",
        "Going on from the checkpoint of step 20.",
    ]


def test_a_run_that_a_callback_stopped_is_finished_and_its_extra_metrics_change_no_line(run, capsys):
    record = {"step": 30, "loss": 2.0, "val_loss": 2.5, "kl": None, "teacher_loss": 9.0, "tokens_per_s": 10}
    (run.dir / "metrics.jsonl").write_bytes(f"{json.dumps(record)}\n".encode())
    with Terminal(run) as terminal:
        terminal.show(Logged(record))
    _, logged, finished, why, _ = capsys.readouterr().out.splitlines()
    assert logged.startswith("step  30/400  loss 2.0000  val_loss 2.5000  10 tokens/s")
    assert finished == "Finished: step 30  loss 2.0000  val_loss 2.5000"
    assert why == "A callback stopped it before train.steps=400."


@pytest.mark.slow
def test_two_runs_that_restart_at_random_each_end_as_one_wandb_run_equal_to_their_metrics(opened):
    chance, runs = random.Random(0), [opened("one"), opened("two")]
    kept = [[], []]
    with tracking.Tracker(runs[0], print) as first, tracking.Tracker(runs[1], print) as second:
        for _ in range(3):
            for run, tracker, records in zip(runs, (first, second), kept, strict=True):
                del records[chance.randint(0, len(records)) :]
                events = [dataclasses.replace(STARTED, step=len(records))]
                for _ in range(5):
                    records.append({"step": len(records) + 1, "loss": chance.random()})
                    events.append(Logged(records[-1]))
                (run.dir / "metrics.jsonl").write_bytes("".join(json.dumps(each) + "\n" for each in records).encode())
                for event in events[:-1]:  # the worker dies before it reports its last line
                    tracker.log(event)
    for run, records in zip(runs, kept, strict=True):
        assert losses(run) == [(record["step"], record["loss"]) for record in records]
        named = read_wandb(run.scratch)["run"][0]
        assert (named["run_id"], named["run_group"], named["display_name"]) == (run.id, "both", run.dir.name)


@pytest.mark.slow
def test_an_unreachable_server_gives_a_whole_offline_run_spares_the_others_and_never_writes_the_key(
    opened, monkeypatch, capfd
):
    monkeypatch.setattr(tracking, "CONNECT_TIMEOUT_S", 2)
    key, run, other, opening = "0123456789" * 4, opened("run"), opened("other"), []
    other.config.wandb.mode = "offline"
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        os.environ.update(WANDB_API_KEY=key, WANDB_BASE_URL=f"http://127.0.0.1:{closed.getsockname()[1]}")
        with tracking.Tracker(other, opening.append) as beside:
            beside.log(STARTED)
            assert eventually(lambda: opening)
            notices = track(run, {"step": 1, "loss": 2.0}, {"step": 2, "loss": None}, {"step": 2, "loss": 9.0})
            beside.log(Logged({"step": 1, "loss": 5.0}))
    assert [notice[:16] for notice in notices] == ["W&B cannot be us", "W&B is offline. "]
    assert (losses(run), losses(other)) == ([(1, 2.0), (2, None)], [(1, 5.0)])
    assert [path for path in run.scratch.rglob("*") if path.is_file() and key.encode() in path.read_bytes()] == []
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_runs_are_whole_although_wandbs_own_process_was_ended(opened, ending):
    runs, notices = [opened("one"), opened("two")], []
    records = [{"step": step, "loss": 1 / step} for step in (1, 2, 3)]
    with tracking.Tracker(runs[0], notices.append) as first, tracking.Tracker(runs[1], notices.append) as second:
        first.log(STARTED)
        second.log(STARTED)
        assert eventually(lambda: len(notices) == 2)
        named = (each for each in psutil.process_iter(["ppid", "name"]) if each.info["ppid"] == os.getpid())
        (service,) = (each for each in named if each.info["name"] == "wandb-core")
        service.send_signal(ending)
        for run, tracker in zip(runs, (first, second), strict=True):
            (run.dir / "metrics.jsonl").write_bytes("".join(json.dumps(each) + "\n" for each in records).encode())
            for record in records:
                tracker.log(Logged(record))
    assert [notice.text for notice in notices if "failed" in notice.text] == []
    assert losses(runs[0]) == losses(runs[1]) == [(record["step"], record["loss"]) for record in records]


@pytest.mark.slow
def test_the_same_command_completes_the_wandb_run_of_a_driver_that_was_killed_after_its_last_save(run):
    records = [{"step": step, "loss": 1 / step} for step in (1, 2, 3)]
    track(run, records[0])
    (run.dir / "metrics.jsonl").write_bytes("".join(json.dumps(each) + "\n" for each in records).encode())
    finished = dataclasses.replace(run, finished=True)
    for killed, steps in [(False, 1), (True, 3)]:
        if killed:
            (run.scratch / "wandb" / "incomplete").touch()
        with tracking.Tracker(finished, print):
            pass
        assert losses(run) == [(record["step"], record["loss"]) for record in records[:steps]]
        assert not (run.scratch / "wandb" / "incomplete").exists()


def test_a_wandb_run_is_marked_incomplete_while_it_is_open(run):
    with tracking.Tracker(run, print) as tracker:
        tracker.log(STARTED)
        assert eventually((run.scratch / "wandb" / "incomplete").exists)


def test_a_finished_run_names_the_changes_that_it_ignores(run):
    notices = []
    advise(dataclasses.replace(run, finished=True, changes=["eval.every from 1 to 2"]), notices.append)
    assert notices == [Notice("It is not trained again, though this command changes eval.every from 1 to 2.")]


def test_wandbs_debug_log_on_a_full_disk_prints_no_traceback(run, capsys, monkeypatch):
    monkeypatch.setattr(logging, "raiseExceptions", True)
    with contextlib.suppress(OSError), open("/dev/full", "w") as full, tracking.Tracker(run, print):
        logging.StreamHandler(full).emit(logging.makeLogRecord({"msg": "run started"}))
    assert "Traceback" not in capsys.readouterr().err


def test_a_wandb_failure_is_one_notice(run):
    run.config.wandb.project = "not/allowed"
    (notice,) = track(run, {"step": 1, "loss": 2.0})
    assert notice.startswith("W&B failed (")
    assert "not/allowed" in notice


@pytest.fixture
def server(opened):
    with WandbServer() as server:
        os.environ.update(WANDB_API_KEY="0123456789" * 4, WANDB_BASE_URL=server.url)
        yield server
        wandb.teardown()


def test_wandbs_private_calls_are_still_there(server):
    """`abandon` has its effect in the test of an unreachable server."""
    key = os.environ.pop("WANDB_API_KEY")
    assert not tracking.has_key(server.url)
    os.environ["WANDB_API_KEY"] = key
    assert tracking.has_key(server.url)
    tracking.abandon("absent")


def tell_wandb(command):
    assert CliRunner().invoke(cli, [command]).exit_code == 0
    wandb.teardown()  # as if in another process


def write_settings(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"[default]\n{text}\n")


@pytest.mark.parametrize(
    ("where", "mode"),
    [
        ("here", "offline"),
        ("here", "disabled"),
        ("WANDB_DIR", "offline"),
        ("global", "offline"),
        ("WANDB_MODE", "dryrun"),
        ("WANDB_DISABLED", "disabled"),
    ],
)
def test_nothing_is_sent_against_the_users_wandb_settings_here_or_by_a_job(run, server, tmp_path, where, mode):
    """`test_a_run_goes_to_the_server_and_entity...` shows that this server would be hit."""
    if where == "global":  # with a key that an earlier wandb wrote, and for which this one drops the whole file
        write_settings(tmp_path / "home/.config/wandb/settings", f"disabled = true\nmode = {mode}")
    else:
        values = {"WANDB_DIR": str(tmp_path / "elsewhere"), "WANDB_MODE": mode, "WANDB_DISABLED": "true"}
        os.environ.update({where: values[where]} if where in values else {})
        if where in ("here", "WANDB_DIR"):
            tell_wandb(mode)
    assert run.config.wandb.mode == "online"  # as every config.yaml says
    assert submit.keys()["WANDB_MODE"] == mode
    os.environ["WANDB_ERROR_REPORTING"] = "true"
    notices = track(run, {"step": 1, "loss": 2.0})
    services = [each.cmdline() for each in psutil.Process().children() if each.name() == "wandb-core"]
    wandb.teardown()
    assert server.connections == 0
    if mode == "disabled":
        assert (notices, services, (run.scratch / "wandb").exists()) == ([], [], False)
    else:
        assert [notice[:15] for notice in notices] == ["W&B is offline."]
        assert ["--no-observability" in words for words in services] == [True]


def test_a_run_goes_to_the_server_and_entity_of_the_users_settings_and_never_shows_abandoned_steps(
    run, server, tmp_path
):
    os.environ["WANDB_DIR"] = str(tmp_path / "elsewhere")
    write_settings(tmp_path / "elsewhere/wandb/settings", f"base_url = {os.environ.pop('WANDB_BASE_URL')}\nentity = us")
    with socket.socket() as closed:  # so that a fault cannot reach W&B's own server
        closed.bind(("127.0.0.1", 0))
        write_settings(tmp_path / "wandb/settings", f"base_url = http://127.0.0.1:{closed.getsockname()[1]}")
        assert {("WANDB_BASE_URL", server.url), ("WANDB_ENTITY", "us")} <= submit.keys().items()

        def resume(step, *losses):
            records = [{"step": step, "loss": loss} for step, loss in enumerate(losses, 1)]
            with tracking.Tracker(run, print) as tracker:
                lines = "".join(json.dumps(each) + "\n" for each in records)
                (run.dir / "metrics.jsonl").write_bytes(lines.encode())
                for event in [dataclasses.replace(STARTED, step=step), *map(Logged, records[step:])]:
                    tracker.log(event)

        resume(0, 5.0, 4.0)
        resume(1, 5.0, 4.0, 3.0)
        resume(1, 5.0, 4.0)
        assert list(server.runs) == [run.id]
        resume(2, 5.0, 4.0, 3.5)  # of the server's step 3, metrics.jsonl knows nothing
        resume(3, 5.0, 4.0, 3.5, 2.0)
        resume(3, 5.0, 4.0, 3.5, 2.5)
    curves = [[5, 4, 3], [5, 4, 3.5, 2], [5, 4, 3.5, 2.5]]
    assert [server.losses(name) for name in server.runs] == [list(enumerate(curve, 1)) for curve in curves]
    assert [each["tags"] for each in server.runs.values()] == [["superseded"], ["superseded"], []]
    assert {each["entity"] for each in server.runs.values()} == {"us"}


@pytest.mark.slow
def test_a_long_offline_run_keeps_its_full_files_at_a_resume_and_syncs_as_one(run, server, monkeypatch):
    monkeypatch.setattr(tracking, "FILE_STEPS", 3)
    run.config.wandb.mode, records = "offline", []

    def resume(step, until):
        records[step:] = [{"step": at + 1, "loss": until / (at + 1)} for at in range(step, until)]
        (run.dir / "metrics.jsonl").write_bytes("".join(json.dumps(each) + "\n" for each in records).encode())
        with tracking.Tracker(run, print) as tracker:
            for event in [dataclasses.replace(STARTED, step=step), *map(Logged, records[step:])]:
                tracker.log(event)
        return {file: file.stat().st_mtime_ns for file in run.scratch.glob("wandb/offline-*/*.wandb")}

    before, after = resume(0, 7), resume(5, 8)
    assert (len(before), len(after), len(before.items() & after.items())) == (3, 3, 1)
    synced = CliRunner().invoke(cli, ["sync", "--yes", str(run.scratch / "wandb")])
    assert synced.exit_code == 0, synced.output
    assert server.losses(run.id) == [(record["step"], record["loss"]) for record in records]


def test_a_layers_list_of_loads_is_a_histogram(run):
    track(run, {"step": 1, "layer0/load": [0, 100, 100, 200]})
    (entry,) = read_wandb(run.scratch)["history"]
    histogram = {name.removeprefix("layer0/load."): value for name, value in entry["item"].items()}
    assert (histogram["_type"], histogram["bins"][::32]) == ("histogram", [0, 200])
    assert [count for count in histogram["values"] if count] == [1, 2, 1]


@pytest.mark.slow
def test_wandbs_variables_name_the_run_unless_a_key_does(opened, tmp_path):
    given = {"PROJECT": "mine", "ENTITY": "us", "NAME": "${x}", "RUN_GROUP": "g", "TAGS": "a,b", "NOTES": "n"}
    given = {f"WANDB_{name}": value for name, value in given.items()}
    os.environ.update(given, WANDB_MODE="offline", WANDB_RUN_ID="other")
    assert given.items() <= submit.keys().items()
    keys = compose(["wandb.project=raymoe", "wandb.name=own"]).wandb
    assert (keys.project, keys.name, keys.group) == ("raymoe", "own", "g")
    with open_run(compose(["data.path=text", "run.dir=run"])) as run:
        assert track(run, {"step": 1, "loss": 2.0})[0].startswith("WANDB_RUN_ID is not used")
    named = read_wandb(run.scratch)["run"][0]
    found = [named[name] for name in ("project", "entity", "display_name", "run_group", "tags", "notes", "run_id")]
    assert found == ["mine", "us", "${x}", "g", ["a", "b"], "n", run.id]


def test_a_terminal_never_obeys_a_folders_name_or_a_notice(opened, capsys, monkeypatch):
    title = "\x1b]0;TITLE\x07"
    with Terminal(opened(title)) as terminal:
        terminal.show(Notice(title))
    print_event(Notice(title))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setattr("raymoe_launch.report.main", lambda words: print(*words))
    assert main(["report", title]) == 0
    shown = capsys.readouterr().out
    assert shown.count(r"\x1b]0;TITLE\x07") == 5 and "\x1b" not in shown
