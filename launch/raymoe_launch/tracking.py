"""Copies a run's metrics.jsonl to one W&B run, from a thread, so that W&B can neither slow nor stop the training."""

import configparser
import contextlib
import dataclasses
import itertools
import logging
import math
import os
import queue
import secrets
import shlex
import shutil
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import psutil

from raymoe.config import WandbConfig
from raymoe.migrations import read_stored, write_stored
from raymoe.run.folder import Run
from raymoe.run.store import CheckpointStore
from raymoe.storage import StoragePath
from raymoe.train.events import Event, Logged, Notice, Report, Started

CONNECT_TIMEOUT_S = 15
UPLOAD_TIMEOUT_S = 30
SERVICE_EXIT_S = 3
RETRY_AFTER_S = 600  # so that a dead server does not cost each trial of a sweep its own timeout
ID_FILE = "wandb.json"  # only in a run whose first W&B run was superseded
FILE_STEPS = 1000  # logged steps in one offline file. A resume writes only those since the last full one again
FULL_FILE = "raymoe.json"  # in the folder of a full one: its last step, with the results
SAVES_BACK = 3  # how far back a repeated step can be compared with the server's. Earlier ones count as different
RESULTS = ("loss", "val_loss", "lr")
SAME = 1e-3  # a step that is repeated on a GPU or on another layout rounds differently, by less than a chart shows
# Where a run goes, and what goes with it. They mean the same on another machine.
PORTABLE: tuple[str, ...] = (
    "mode",
    "base_url",
    "entity",
    "disable_code",
    "disable_git",
    "save_code",
    "ignore_globs",
    "error_reporting",
)
PORTABLE += ("project", "name", "run_group", "tags", "notes", "job_type")
MOST_PRIVATE_FIRST = ("disabled", "offline", "online")


class Tracker:
    """Several may work at once, each with its own run."""

    _connecting: ClassVar = threading.Lock()  # wandb.init changes state that the whole process shares
    _failed: ClassVar[dict[str, tuple[float, str]]] = {}  # by server: when, and why

    def __init__(self, run: Run, report: Report) -> None:
        self._run, self._report = run, report
        self._incomplete = run.scratch / "wandb" / "incomplete"  # outlives a driver that is killed after its last save
        self._enabled = run.config.wandb.mode != "disabled" and (not run.finished or self._incomplete.exists())
        self._offline, self._id = True, run.id
        self._settings: dict[str, Any] = {}
        self._shown: dict[int, tuple[float, ...]] = {}  # the results that the server has, if it has the step
        self._events: queue.SimpleQueue[int | Logged | None] = queue.SimpleQueue()  # a number is a step to start from
        self._thread = threading.Thread(target=self._copy_or_warn, daemon=True)
        self._wandb_run: Any = None
        self._services: list[psutil.Process] = []
        self._next_step = self._exit_code = self._in_file = 0

    def __enter__(self) -> Self:
        if self._enabled:
            try:
                self._prepare()
            except Exception as error:
                self._enabled = False
                self._warn(error)
        if self._enabled and self._run.finished:
            self._start_from(self._run.history.last().get("step", 0))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._exit_code = 0 if kind is None else 255 if issubclass(kind, KeyboardInterrupt) else 1  # 255 is "killed"
        self._events.put(None)
        if self._thread.ident:
            self._thread.join(2 * CONNECT_TIMEOUT_S + UPLOAD_TIMEOUT_S)

    def log(self, event: Event) -> None:
        if isinstance(event, Started) and self._enabled:
            self._start_from(event.step)
        elif isinstance(event, Logged) and self._thread.is_alive():
            self._events.put(event)

    def _prepare(self) -> None:
        os.environ["WANDB_SILENT"] = "true"
        logging.raiseExceptions = False  # on a full disk, each line of W&B's debug log would print a traceback
        os.environ.setdefault("WANDB_CACHE_DIR", str(self._run.scratch / "wandb" / "cache"))
        # Now, while Ray boots, and not in the thread, where importing wandb would race Ray's imports.
        self._settings = user_settings()
        mode = most_private(self._run.config.wandb.mode, self._settings.get("mode"))
        self._enabled, self._offline = mode != "disabled", mode != "online"
        if self._offline or "error_reporting" not in self._settings:
            os.environ["WANDB_ERROR_REPORTING"] = "false"
        for name in ("WANDB_RUN_ID", "WANDB_RESUME", "WANDB_SWEEP_ID"):
            if os.environ.pop(name, None):
                self._report(Notice(f"{name} is not used: a run's folder decides which W&B run it goes on with."))
        with contextlib.suppress(FileNotFoundError):
            self._id = read_stored(self._run.dir / ID_FILE, "wandb")["id"]
        if not self._offline:  # before the workers forget the steps after the checkpoint
            saves = CheckpointStore(self._run.dir).steps()[SAVES_BACK - 1 :]
            recent = self._run.history.records(after=saves[0] if saves else 0)
            self._shown = {record["step"]: _results(record) for record in recent}

    def _warn(self, error: Exception) -> None:
        self._report(Notice(f"W&B failed ({_summary(error)}). Training goes on, and metrics.jsonl has every step."))

    def _start_from(self, step: int) -> None:
        if not self._thread.ident:
            self._thread.start()
        self._events.put(step)

    def _copy_or_warn(self) -> None:
        events = iter(self._events.get, None)  # stays at its end, where the queue would wait
        try:
            self._incomplete.parent.mkdir(exist_ok=True)
            self._incomplete.touch()
            try:
                self._follow(events)
            except Exception:
                if not self._replace_lost_service():
                    raise
                self._follow(events)
            self._incomplete.unlink(missing_ok=True)
        except Exception as error:
            self._warn(error)

    def _follow(self, events: Iterable[int | Logged | None]) -> None:
        try:
            for event in events:
                if isinstance(event, int):
                    self._go_back_to(event)
                elif event is not None:
                    self._keep_true(event.record)
                    self._send([event.record])
            self._catch_up()  # a worker that died may have written more than it reported
        finally:
            if self._wandb_run is not None:
                self._wandb_run.finish(self._exit_code)

    def _replace_lost_service(self) -> bool:
        """Ray Jobs and systemd signal every process of a command, which ends W&B's own while the run still saves."""
        import wandb

        if self._wandb_run is None or psutil.wait_procs(self._services, SERVICE_EXIT_S)[1]:
            return False
        with self._connecting:
            if not _services():  # or another run has replaced it
                with contextlib.suppress(Exception, SystemExit):  # it passes on how the process ended
                    wandb.teardown()
        self._wandb_run = None
        self._go_back_to(self._next_step - 1)
        self._catch_up()
        return True

    def _go_back_to(self, step: int) -> None:
        """W&B takes no step back. The last file is written anew, and for a server see `_keep_true`."""
        replaced: list[Path] = []
        if self._wandb_run is not None and self._offline and self._next_step > step + 1:
            outdated, self._wandb_run = self._wandb_run, None
            outdated.finish()
        if self._wandb_run is None:
            replaced = list((self._run.scratch / "wandb").glob(f"offline-run-*-{self._run.id}*"))
            full, written = self._full_files(replaced, step)
            with self._connecting:
                self._wandb_run, self._services = self._connect(continues=bool(full)), _services()
            # The server may hold steps from before a crash. `step` of a resumed run is 0, and does not tell.
            self._next_step = self._wandb_run.summary.get("step", -1) + 1
            if self._offline and full:
                replaced, self._next_step = [each for each in replaced if each not in full], written + 1
        for folder in replaced:  # or a crash would leave two full files with the same steps
            (folder / FULL_FILE).unlink(missing_ok=True)
        self._catch_up(step)
        for folder in replaced:
            shutil.rmtree(folder, ignore_errors=True)

    def _full_files(self, folders: list[Path], step: int) -> tuple[list[Path], int]:
        """The offline ones that end by `step` and still tell the truth, and the last step in them."""
        ends = {}
        for folder in folders:
            with contextlib.suppress(OSError, ValueError):
                if (end := read_stored(StoragePath(folder) / FULL_FILE, "wandb"))["step"] <= step:
                    ends[folder] = end
        last = max(ends.values(), key=lambda end: end["step"], default=None)
        if last and _results(last) == _results(next(self._run.history.records(after=last["step"] - 1), {})):
            return list(ends), last["step"]
        return [], 0

    def _catch_up(self, until: float = math.inf) -> None:
        if self._next_step <= until:
            records = self._run.history.records(after=max(self._next_step - 1, 0))
            self._send(itertools.takewhile(lambda record: record["step"] <= until, records))

    def _keep_true(self, record: dict[str, Any]) -> None:
        """A server keeps the first values of a repeated step. If they are not this run's, a new W&B run takes over."""
        step = record["step"]
        if self._offline or step >= self._next_step:
            return
        pairs = zip(self._shown.get(step, _results({})), _results(record), strict=True)
        if all(math.isclose(shown, true, rel_tol=SAME) for shown, true in pairs):
            return
        self._report(Notice(f"Step {step} is not as W&B has it, so that run is tagged superseded, and a new one made."))
        self._id = f"{self._run.id}-{secrets.token_hex(3)}"
        write_stored(self._run.dir / ID_FILE, "wandb", {"id": self._id})
        outdated, self._wandb_run = self._wandb_run, None
        outdated.tags = (*(outdated.tags or ()), "superseded")
        outdated.finish()
        self._go_back_to(step - 1)

    def _send(self, records: Iterable[dict[str, Any]]) -> None:
        for record in records:
            if record["step"] >= self._next_step:
                self._wandb_run.log(_for_wandb(record), record["step"], commit=True)
                self._next_step, self._in_file = record["step"] + 1, self._in_file + 1
                if not self._offline:
                    self._remember(record)
                elif self._in_file >= FILE_STEPS:
                    self._begin_next_file(record)

    def _remember(self, record: dict[str, Any]) -> None:
        self._shown[record["step"]] = _results(record)
        while (oldest := next(iter(self._shown))) < record["step"] - SAVES_BACK * self._run.config.checkpoint.every:
            del self._shown[oldest]

    def _begin_next_file(self, last: dict[str, Any]) -> None:
        folder = StoragePath(self._wandb_run.settings.sync_dir)
        self._wandb_run.finish()
        write_stored(folder / FULL_FILE, "wandb", {name: last.get(name) for name in ("step", *RESULTS)})
        with self._connecting:
            self._wandb_run = self._open("offline", continues=True)

    def _connect(self, continues: bool) -> Any:
        if not self._offline and (wandb_run := self._try_online()) is not None:
            self._report(Notice(f"W&B: {wandb_run.url}"))
            return wandb_run
        self._offline = True
        wandb_run, folder = self._open("offline", continues), str(self._run.scratch / "wandb")
        self._report(Notice(f"W&B is offline. To upload later: wandb sync {shlex.quote(folder)}"))
        return wandb_run

    def _try_online(self) -> Any:
        import wandb

        server = self._settings.get("base_url", wandb.setup().settings.base_url)
        if server not in self._failed or time.monotonic() > self._failed[server][0] + RETRY_AFTER_S:
            try:
                return self._open("online", continues=True) if has_key(server) else None
            except Exception as error:
                self._failed[server] = (time.monotonic(), _summary(error))
                abandon(self._id)
        self._report(Notice(f"W&B cannot be used online ({self._failed[server][1]})."))
        return None

    def _open(self, mode: Literal["online", "offline"], continues: bool) -> Any:
        import wandb

        config, self._in_file = self._run.config, 0
        own = {name: value for name, value in self._settings.items() if name in ("base_url", "entity")}
        project = config.wandb.project
        if project == WandbConfig.project and not os.environ.get("WANDB_PROJECT"):  # the config has heard of that
            project = self._settings.get("project", project)
        return wandb.init(
            mode=mode,
            id=self._id,
            resume="allow" if continues else None,
            reinit="create_new",
            dir=self._run.scratch,
            project=project,
            entity=config.wandb.entity,
            group=config.wandb.group,
            name=config.wandb.name or self._run.dir.name,
            config=dataclasses.asdict(config),
            allow_val_change=True,
            settings=wandb.Settings(
                console="off",
                init_timeout=CONNECT_TIMEOUT_S,
                finish_timeout=UPLOAD_TIMEOUT_S,
                x_disable_stats=True,  # it would watch the driver, which does none of the work
                **own,
            ),
        )


def _for_wandb(record: dict[str, Any]) -> dict[str, Any]:
    """A layer's list of loads becomes a histogram."""
    import wandb

    return {
        name: wandb.Histogram(value, num_bins=32) if isinstance(value, list) else value
        for name, value in record.items()
        if value is not None
    }


def _results(record: dict[str, Any]) -> tuple[float, ...]:
    return tuple(math.inf if record.get(name) is None else record[name] for name in RESULTS)


def _services() -> list[psutil.Process]:
    named = psutil.process_iter(["ppid", "name"])
    return [each for each in named if each.info == {"ppid": os.getpid(), "name": "wandb-core"}]


def _summary(error: Exception) -> str:
    text = f"{type(error).__name__}: {error}".partition("\n")[0]
    key = os.environ.get("WANDB_API_KEY")
    return text.replace(key, "***") if key else text


def user_settings() -> dict[str, str]:
    """By W&B's names. As in W&B, a variable wins over a folder's file, and that over the global one."""
    import wandb

    system = os.path.expanduser(Path(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb", "settings"))
    # `wandb offline` writes to WANDB_DIR, where `wandb.init` does not look. And that drops a file with one stale key.
    folders = [os.getcwd(), *filter(None, [os.environ.get("WANDB_DIR")])]
    workspaces = [wandb.Settings(root_dir=each).settings_workspace for each in folders]
    files = [_read_settings(system) | _read_settings(workspace) for workspace in workspaces]
    settings = {name: file[name] for file in files for name in PORTABLE if file.get(name)}
    if "mode" in settings:
        settings["mode"] = most_private(*(file.get("mode") for file in files))
    settings |= {name: value for name in PORTABLE if (value := os.environ.get(f"WANDB_{name.upper()}"))}
    if os.environ.get("WANDB_DISABLED", "").lower() not in ("", "0", "false", "no", "off"):
        settings["mode"] = "disabled"
    return settings


def most_private(*modes: str | None) -> str:
    """Only a mode that is known to upload does so: `dryrun` and a misspelt one are offline."""
    meanings = {"disabled": "disabled", "online": "online", "run": "online", "shared": "online"}
    meant = [meanings.get(mode.strip().lower(), "offline") for mode in modes if mode]
    return min(meant, key=MOST_PRIVATE_FIRST.index, default="online")


def _read_settings(file: str) -> dict[str, str]:
    """As in W&B, a file that cannot be read counts as empty."""
    parser = configparser.ConfigParser()
    try:
        parser.read(file)
        return dict(parser.items("default"))
    except configparser.Error:
        return {}


# The two calls below are W&B's private ones. tests/launch/test_watching.py fails if either moves.


def has_key(server: str) -> bool:
    """`wandb.init` would prompt for a missing key, and `wandb.login` rewrites the user's settings."""
    from wandb.sdk.lib import wbauth

    return wbauth.authenticate_session(host=server, source="raymoe", prompt=False) is not None


def abandon(run_id: str) -> None:
    """A `wandb.init` that timed out goes on retrying under this id. `wandb.teardown` would end the other runs too."""
    import wandb

    wandb.setup().assert_service().inform_finish(run_id)
