"""Mirrors a run's metrics.jsonl to one W&B run, from a thread, so that W&B can neither slow nor stop the training."""

import contextlib
import dataclasses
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

from raymoe.migrations import read_stored, write_stored
from raymoe.run.folder import Run
from raymoe.train.events import Event, Logged, Notice, Report, Started
from raymoe_launch.wandb_settings import most_private, user_settings

CONNECT_TIMEOUT_S = 15
UPLOAD_TIMEOUT_S = 30
SERVICE_EXIT_S = 3
RETRY_AFTER_S = 600  # so that a dead server does not cost each trial of a sweep its own timeout
ID_FILE = "wandb.json"  # only in a run whose first W&B run was superseded
RESULTS = ("loss", "val_loss", "lr")
SAME = 1e-3  # a step that is repeated on a GPU or on another layout rounds differently, by less than a chart shows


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
        self._thread = threading.Thread(target=self._mirror_or_warn, daemon=True)
        self._mirror: Any = None
        self._services: list[psutil.Process] = []
        self._next_step = self._exit_code = 0

    def __enter__(self) -> Self:
        if self._enabled:
            try:
                self._prepare()
            except Exception as error:
                self._enabled = False
                self._warn(error)
        if self._enabled and self._run.finished:
            self._start_from(max((record["step"] for record in self._run.records()), default=0))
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
        os.environ.setdefault("WANDB_CACHE_DIR", str(self._run.scratch / "wandb" / "cache"))
        # Now, while Ray boots, and not in the thread, where importing wandb would race Ray's imports.
        self._settings = user_settings()
        mode = most_private(self._run.config.wandb.mode, self._settings.get("mode"))
        self._enabled, self._offline = mode != "disabled", mode != "online"
        if self._offline or "error_reporting" not in self._settings:
            os.environ["WANDB_ERROR_REPORTING"] = "false"
        with contextlib.suppress(FileNotFoundError):
            self._id = read_stored(self._run.dir / ID_FILE, "wandb")["id"]
        if not self._offline:  # before the workers forget the steps after the checkpoint
            self._shown = {record["step"]: _results(record) for record in self._run.records()}

    def _warn(self, error: Exception) -> None:
        self._report(Notice(f"W&B failed ({_summary(error)}). Training goes on, and metrics.jsonl has every step."))

    def _start_from(self, step: int) -> None:
        if not self._thread.ident:
            self._thread.start()
        self._events.put(step)

    def _mirror_or_warn(self) -> None:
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
            self._send(self._run.records())  # a worker that died may have written more than it reported
        finally:
            if self._mirror is not None:
                self._mirror.finish(self._exit_code)

    def _replace_lost_service(self) -> bool:
        """Ray Jobs and systemd signal every process of a command, which ends W&B's own while the run still saves."""
        import wandb

        if self._mirror is None or psutil.wait_procs(self._services, SERVICE_EXIT_S)[1]:
            return False
        with self._connecting:
            if not _services():  # or another run has replaced it
                with contextlib.suppress(Exception, SystemExit):  # it passes on how the process ended
                    wandb.teardown()
        self._mirror = None
        self._go_back_to(self._next_step - 1)
        self._send(self._run.records())
        return True

    def _go_back_to(self, step: int) -> None:
        """W&B takes no step back. A file is written anew, and for a server see `_keep_true`."""
        replaced: list[Path] = []
        if self._mirror is not None and self._offline and self._next_step > step + 1:
            outdated, self._mirror = self._mirror, None
            outdated.finish()
        if self._mirror is None:
            replaced = list((self._run.scratch / "wandb").glob(f"offline-run-*-{self._run.id}*"))
            with self._connecting:
                self._mirror, self._services = self._connect(), _services()
            # The server may hold steps from before a crash. `step` of a resumed run is 0, and does not tell.
            self._next_step = self._mirror.summary.get("step", -1) + 1
        self._send(record for record in self._run.records() if record["step"] <= step)
        for folder in replaced:
            shutil.rmtree(folder, ignore_errors=True)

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
        outdated, self._mirror = self._mirror, None
        outdated.tags = (*(outdated.tags or ()), "superseded")
        outdated.finish()
        self._go_back_to(step - 1)

    def _send(self, records: Iterable[dict[str, Any]]) -> None:
        for record in records:
            if record["step"] >= self._next_step:
                finite = {name: value for name, value in record.items() if value is not None}
                self._mirror.log(finite, record["step"], commit=True)
                self._next_step = record["step"] + 1
                if not self._offline:
                    self._shown[record["step"]] = _results(record)

    def _connect(self) -> Any:
        if not self._offline and (mirror := self._try_online()) is not None:
            self._report(Notice(f"W&B: {mirror.url}"))
            return mirror
        self._offline = True
        mirror = self._open("offline")
        self._report(Notice(f"W&B is offline. To upload later: wandb sync {shlex.quote(mirror.settings.sync_dir)}"))
        return mirror

    def _try_online(self) -> Any:
        import wandb
        from wandb.sdk.lib import wbauth

        server = self._settings.get("base_url", wandb.setup().settings.base_url)
        if server not in self._failed or time.monotonic() > self._failed[server][0] + RETRY_AFTER_S:
            try:
                # `wandb.init` would prompt for a missing key, and `wandb.login` rewrites the user's settings.
                has_key = wbauth.authenticate_session(host=server, source="raymoe", prompt=False)
                return self._open("online") if has_key else None
            except Exception as error:
                self._failed[server] = (time.monotonic(), _summary(error))
                # The attempt would go on retrying under this id. `wandb.teardown` would end the other runs too.
                wandb.setup().assert_service().inform_finish(self._id)
        self._report(Notice(f"W&B cannot be used online ({self._failed[server][1]})."))
        return None

    def _open(self, mode: Literal["online", "offline"]) -> Any:
        import wandb

        config = self._run.config
        own = {name: value for name, value in self._settings.items() if name in ("base_url", "entity")}
        return wandb.init(
            mode=mode,
            id=self._id,
            resume="allow" if mode == "online" else None,
            reinit="create_new",
            dir=self._run.scratch,
            project=config.wandb.project,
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


def _results(record: dict[str, Any]) -> tuple[float, ...]:
    return tuple(math.inf if record.get(name) is None else record[name] for name in RESULTS)


def _services() -> list[psutil.Process]:
    named = psutil.process_iter(["ppid", "name"])
    return [each for each in named if each.info == {"ppid": os.getpid(), "name": "wandb-core"}]


def _summary(error: Exception) -> str:
    text = f"{type(error).__name__}: {error}".partition("\n")[0]
    key = os.environ.get("WANDB_API_KEY")
    return text.replace(key, "***") if key else text
