"""Saves a trainer while it trains on, and loads it on any layout. docs/formats.md has the format."""

import dataclasses
import math
import secrets
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

import torch
from torch import Tensor, nn

from raymoe.config import Config, ConfigError, TrainingError
from raymoe.config.lora import is_factor
from raymoe.parallel.mesh import local_part
from raymoe.run.io_group import IOGroup, in_background
from raymoe.run.saved import SavedRun
from raymoe.run.store import CheckpointInfo, CheckpointStore, best, to_keep
from raymoe.run.tensors import Plan, Snapshot, read_tensors
from raymoe.storage import StoragePath, reason

T = TypeVar("T")
GRACE_S = 2.0  # how long a worker that has failed lets a save go on, which may be waiting for a stalled peer


@dataclasses.dataclass
class Progress:
    """With the tensors, all of a run's state: batches and random numbers follow from it."""

    step: int = 0
    updates: int = 0  # the steps that were not skipped
    skipped_in_a_row: int = 0
    position: int = 0  # how many rows of the training order have been read
    stopped: bool = False  # by a callback, at this step
    callbacks: dict[str, Any] = dataclasses.field(default_factory=dict)


class Saveable(Protocol):
    """A trainer, as far as it matters here."""

    config: Config
    device: torch.device
    progress: Progress
    constant: set[str]  # the names of the tensors that no step changes

    def tensors(self) -> dict[str, Tensor]: ...

    def load(self, progress: Progress, read: Callable[[dict[str, Tensor], Collection[str]], None]) -> None: ...


def is_sane(loss: float | None, vocab: int) -> bool:
    """Weights that have blown up may still give a finite loss: a huge one, or a blind guess's if a norm overflows."""
    guess = math.log(vocab)
    return loss is not None and loss < 2 * guess and not math.isclose(loss, guess, rel_tol=1e-6)


class Checkpoints:
    """Every worker makes the same calls. One save is in flight at most, and leaving the block waits for it."""

    def __init__(
        self,
        trainer: Saveable,
        run_dir: StoragePath | Path,
        group: IOGroup | None = None,
        before_writing: Callable[[], None] = lambda: None,
        may_write: Callable[[], None] = lambda: None,
    ) -> None:
        """`may_write` raises once the folder is no longer this run's."""
        self._trainer, self._store, self._before_writing = trainer, CheckpointStore(run_dir), before_writing
        self._group = group or IOGroup(trainer.config.cluster.timeout_s)
        self._may_write = may_write
        self._labels: list[CheckpointInfo] = []
        self.healthy = 0  # as in a CheckpointInfo
        self._warnings: list[str] = []
        self._plan: Plan | None = None
        self._frozen: dict[str, Any] | None = None  # as in a manifest, once the constant tensors are stored
        self._snapshot = Snapshot(trainer.device)
        self._saving: Future[None] | None = None
        self._abandoned = False
        self._constant: set[str] = set().union(*self._group.all_gather(trainer.constant))  # of all stages

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.wait()
        elif self._saving:
            try:
                wait([self._saving], GRACE_S if self._group.world_size > 1 else None)
            finally:
                self._abandoned = True

    @property
    def failed(self) -> bool:
        """Whether `wait` would raise, as far as this worker knows yet."""
        return self._saving is not None and self._saving.done() and self._saving.exception() is not None

    def wait(self) -> None:
        if self._saving:
            self._saving.result()

    def warnings(self) -> list[str]:
        """Those that have come up since the last call. Only the first worker has any."""
        return [self._warnings.pop(0) for _ in range(len(self._warnings))]

    def judge(self, grad_norm: float, losses: Callable[[], list[float]]) -> None:
        """After each step. One that trains well vouches for the newest checkpoint, so an older one need not stay."""
        if not self._labels or self._labels[-1].step == self.healthy or not 0 < grad_norm < math.inf:
            return
        if not is_sane(losses()[0], self._trainer.config.model.vocab):
            return
        self.healthy = self._labels[-1].step
        surplus = self._keep([*self._labels[:-1], dataclasses.replace(self._labels[-1], healthy=self.healthy)])
        if surplus and self._group.rank == 0:
            saving = self._saving

            def prune() -> None:
                if saving:
                    saving.result()
                self._prune(surplus)

            self._saving = in_background(prune)

    def fall_back(self) -> bool:
        """For a run that has diverged: sets aside all that came after the healthy checkpoint. False if one stays."""
        self.wait()
        doubtful = [label.step for label in self._labels if label.step > self.healthy]

        def move() -> bool:
            if not self.healthy:
                self._may_write()
                self._store.none_healthy.write_bytes(b"")
            return all([*map(self._set_aside, doubtful)])

        return self._on_first_patiently(move)

    def save(self, val_loss: float | None = None, *, scheduled: bool = True, final: bool = False) -> StoragePath | None:
        """Saves if `scheduled`, or for the lowest loss so far, and says where, once the tensors are copied."""
        config, progress = self._trainer.config, dataclasses.asdict(self._trainer.progress)
        measured = val_loss is not None and math.isfinite(val_loss)
        step, measures = progress["step"], (val_loss, config.eval.sequences) if measured else (None, None)
        last = step == config.train.steps or progress["stopped"]
        if last and is_sane(val_loss, config.model.vocab):  # no step will follow to vouch for it
            self.healthy = step
        label = CheckpointInfo(step, scheduled, *measures, self.healthy)
        labels = [*self._labels, label]
        if not scheduled and not (config.checkpoint.keep_best and best(labels) == label):
            return None
        self.wait()
        surplus, tensors = self._keep(labels), self._trainer.tensors()
        constant = {name: tensors.pop(name) for name in sorted(self._trainer.constant)}
        frozen = (Plan(constant, self._group), constant) if self._constant and not self._frozen else None
        # An optimizer may add to its state.
        if self._plan is None or any(self._group.all_gather(self._plan.keys != tensors.keys())):
            self._plan, self._snapshot = Plan(tensors, self._group), Snapshot(self._trainer.device)
        plan = self._plan
        parts = [local_part(tensors[name].detach()) for name in plan.names]
        if final or not config.checkpoint.background:
            self._write(plan, parts, label, progress, surplus, frozen)
        else:
            self._snapshot.take(parts)
            self._saving = in_background(lambda: self._write(plan, self._snapshot, label, progress, surplus, frozen))
        return self._store.folder(step)

    def load_newest(self) -> list[str]:
        """Loads the newest whole checkpoint, if there is any. Sets aside those that it passed over, and says why."""
        store, group, damaged = self._store, self._group, {}
        share = slice(group.rank, None, group.world_size)
        for step in group.on_rank_zero(store.steps):
            own_fault = group.agree_patiently(partial(store.damage, step, share))
            if not (faults := [fault for fault in group.all_gather(own_fault) if fault]):
                group.agree(partial(self._load, step))
                break
            damaged[step] = f"{store.folder(step)} is damaged: {faults[0]}."
        else:
            if damaged and not group.on_rank_zero(lambda: self._is_a_cut_first_save([*damaged])):
                raise TrainingError(
                    f"{damaged[max(damaged)]} No checkpoint is whole. To start again, use another run.dir."
                )
        self._labels = self._on_first_patiently(self._tidy)
        self.healthy = group.on_rank_zero(self._newest_healthy)
        return [f"{fault} Going on from step {self._trainer.progress.step}." for fault in damaged.values()]

    def _newest_healthy(self) -> int:
        steps = [label.step for label in self._labels]
        if known := max((label.healthy for label in self._labels), default=0):
            return min(step for step in steps if step >= known)  # one that is gone was pruned for a later healthy one
        updates = self._trainer.progress.updates  # with no record, a later update shows that weights could train
        return next((step for step in steps[::-1] if self._store.manifest(step)["progress"]["updates"] < updates), 0)

    def _keep(self, labels: list[CheckpointInfo]) -> list[int]:
        """Returns the steps that do not stay."""
        self._labels = to_keep(labels, self._trainer.config.checkpoint)
        return [label.step for label in labels if label not in self._labels]

    def _on_first_patiently(self, action: Callable[[], T]) -> T:
        group = self._group
        return group.all_gather(group.agree_patiently(lambda: action() if group.rank == 0 else None))[0]  # type: ignore[return-value]

    def _load(self, step: int) -> None:
        def read(tensors: dict[str, Tensor], optional: Collection[str]) -> None:
            stored, *frozen = read_tensors(self._store.folders(step), tensors, optional, self._group.alive)
            shared, now = self._store.manifest(step)["frozen"], self._trainer.config.train.frozen_precision
            if frozen and (set(frozen[0]), shared["precision"]) == (self._constant, now):  # a fork's may differ
                self._frozen = shared
            # Another stage's state is none of this worker's, nor is that of what a fork freezes.
            is_fork = bool(self._trainer.config.run.fork_from)
            held = {name.partition(".")[2] for name in tensors if not (is_fork and name.startswith("model."))}
            own = [name for name in stored if {(tail := name.partition(".")[2]), tail.rpartition(".")[0]} & held]
            if lost := {name.partition(".")[0] for name in own} - {name.partition(".")[0] for name in tensors}:
                raise ValueError(f"the optimizer does not make its `{min(lost)}` at its first step")

        try:
            self._trainer.load(Progress(**self._store.manifest(step)["progress"]), read)
        except (OSError, ValueError) as error:
            raise TrainingError(f"Could not load {self._store.folder(step)}: {reason(error)}.") from error

    def _is_a_cut_first_save(self, steps: list[int]) -> bool:
        every = self._trainer.config.checkpoint.every
        return len(steps) == 1 and steps[0] <= every and not self._store.is_committed(steps[0])

    def _tidy(self) -> list[CheckpointInfo]:
        """A bad read is no proof of a bad file, so nothing that might be whole is removed."""
        store, reached = self._store, self._trainer.progress.step
        with suppress(OSError):
            store.none_healthy.remove()
        for step in store.steps():
            if store.is_cut_short(step):
                self._prune([step])
            elif step > reached or not store.is_committed(step):
                self._set_aside(step)
        self._may_write()
        store.remove_unused_frozen()  # or the next save would need room for two sets
        return [label for label in store.infos() if label.step <= reached]

    def _prune(self, steps: list[int]) -> None:
        for step in steps:
            try:
                self._may_write()
                self._store.remove(step)
            except TrainingError:  # the run hears of that at its next write
                return
            except OSError as error:
                self._warnings.append(f"Could not remove {self._store.folder(step)}, so it stays: {reason(error)}.")

    def _set_aside(self, step: int) -> bool:
        folder = self._store.folder(step)
        try:
            self._may_write()
            self._warnings.append(f"{folder} is set aside as {self._store.set_aside(step)}.")
        except OSError as error:
            self._warnings.append(f"Could not set {folder} aside: {reason(error)}.")
            return False
        return True

    def _write(
        self,
        plan: Plan,
        parts: Iterable[Tensor],
        label: CheckpointInfo,
        progress: dict[str, Any],
        surplus: list[int],
        frozen: tuple[Plan, dict[str, Tensor]] | None,
    ) -> None:
        store, group, folder = self._store, self._group, self._store.folder(label.step)

        def commit() -> None:
            if not self._abandoned:
                self._may_write()
                store.commit(label, progress, plan.write_index(folder, shards), self._frozen)
                self._prune(surplus)
                if self._frozen or self._trainer.config.run.fork_from:
                    store.remove_unused_frozen()

        try:
            group.agree(self._before_writing)
            self._frozen = self._write_frozen(*frozen) if frozen else self._frozen
            shards = group.gather(group.agree(lambda: plan.write_shard(folder, parts)))
            group.on_rank_zero(commit)
        except OSError as error:
            with suppress(OSError, TrainingError):
                if group.rank == 0 and not store.is_committed(label.step):
                    self._may_write()
                    store.remove(label.step)
            raise TrainingError(
                f"Could not save step {label.step} in {store.root}: {reason(error)}. Earlier checkpoints are whole."
                " Check that there is room, and that every worker can write there."
            ) from error

    def _write_frozen(self, plan: Plan, tensors: dict[str, Tensor]) -> dict[str, Any]:
        """From the live tensors, which no step changes. A new name, since an older set may still be in use."""
        group = self._group
        folder = self._store.frozen / group.on_rank_zero(lambda: secrets.token_hex(4))
        parts = (local_part(tensors[name].detach()) for name in plan.names)
        shards = group.gather(group.agree(lambda: plan.write_shard(folder, parts)))
        files = group.on_rank_zero(lambda: plan.write_index(folder, shards))
        return {"name": folder.name, "precision": self._trainer.config.train.frozen_precision, "files": files}


def model_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Views of the parameters and the persistent buffers, each once. Those that are sharded are DTensors.

    The names are a stored format, so a module of ours that moves needs a step in migrations.py.
    """
    state = model.state_dict()
    named = dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])
    if others := state.keys() - named.keys():
        raise ConfigError(f"The model's state_dict() has {min(others)}, but only parameters and buffers can be saved.")
    return {name: state[name] for name, _ in (*model.named_parameters(), *model.named_buffers()) if name in state}


class WeightReader:
    """Fills whole tensors, by their names in the model, from a checkpoint of any layout."""

    def __init__(self, saved: SavedRun, step: int) -> None:
        store = CheckpointStore(saved.dir)
        self._folder = store.folder(step)
        if fault := store.damage(step):
            others = ", ".join(str(label.step) for label in store.infos() if label.step != step) or "none"
            raise ConfigError(f"{self._folder} is damaged: {fault}. Other steps: {others}.")
        self._folders, self._is_fork = store.folders(step), bool(saved.config.run.fork_from)

    def __call__(self, tensors: dict[str, Tensor]) -> None:
        named = {f"model.{name}": each for name, each in tensors.items()}
        try:  # a fork's first checkpoint is its parent's, which may have had no LoRA
            read_tensors(self._folders, named, [name for name in named if self._is_fork and is_factor(name)])
        except (OSError, ValueError) as error:
            raise ConfigError(f"Could not load {self._folder}: {reason(error)}.") from error
