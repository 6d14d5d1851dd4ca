"""Saves a trainer while it trains on, and loads it on any layout. docs/runs.md has the format."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from raymoe.config import ConfigError, TrainingError
from raymoe.model.decoder import Decoder
from raymoe.parallel.mesh import expert_parameters, local_part
from raymoe.run.io_group import IOGroup, in_background
from raymoe.run.saved import SavedRun
from raymoe.run.snapshot import Snapshot
from raymoe.run.store import CheckpointInfo, CheckpointStore, best, to_keep
from raymoe.run.tensor_names import stored_names
from raymoe.run.tensors import Plan, read_tensors
from raymoe.storage import StoragePath, reason
from raymoe.train.events import Notice, Report
from raymoe.train.metrics import StepResult, is_sane, mean_losses
from raymoe.train.trainer import Progress, Trainer

T = TypeVar("T")
GRACE_S = 2.0  # how long a worker that has failed lets a save go on, which may be waiting for a stalled peer


class Checkpoints:
    """Every worker makes the same calls. One save is in flight at most, and leaving the block waits for it."""

    def __init__(
        self,
        trainer: Trainer,
        run_dir: StoragePath | Path,
        group: IOGroup | None = None,
        before_writing: Callable[[], None] = lambda: None,
        may_write: Callable[[], None] = lambda: None,
    ) -> None:
        """`may_write` raises once the folder is no longer this run's."""
        self._trainer, self._store, self._before_writing = trainer, CheckpointStore(run_dir), before_writing
        self._group = group or IOGroup(trainer.config.cluster.timeout_s)
        self._may_write = may_write
        self._names, self._buffers = stored_names(trainer.model), _persistent_buffers(trainer.model)
        self._labels: list[CheckpointInfo] = []
        self.healthy = 0  # as in a CheckpointInfo
        self._warnings: list[str] = []
        self._plan: Plan | None = None
        self._snapshot = Snapshot(trainer.device)
        self._saving: Future[None] | None = None
        self._abandoned = False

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

    def judge(self, result: StepResult) -> None:
        """After each step. One that trains well vouches for the newest checkpoint, so an older one need not stay."""
        if not self._labels or self._labels[-1].step == self.healthy or not 0 < result.grad_norm < math.inf:
            return
        if not is_sane(mean_losses(result, self._trainer.layout)[0], self._trainer.config.model.vocab):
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

    def save(self, val_loss: float | None = None, *, scheduled: bool = True, final: bool = False) -> None:
        """Saves if `scheduled`, or for the lowest loss so far. Training goes on once the tensors are copied."""
        config, progress = self._trainer.config, dataclasses.asdict(self._trainer.progress)
        measured = val_loss is not None and math.isfinite(val_loss)
        step, measures = progress["step"], (val_loss, config.eval.sequences) if measured else (None, None)
        if step == config.train.steps and is_sane(val_loss, config.model.vocab):  # no step will follow to vouch for it
            self.healthy = step
        label = CheckpointInfo(step, scheduled, *measures, self.healthy)
        labels = [*self._labels, label]
        if not scheduled and not (config.checkpoint.keep_best and best(labels) == label):
            return
        self.wait()
        plan = self._plan = self._plan or Plan(self._state(), self._group)
        surplus, tensors = self._keep(labels), self._tensors()
        parts = [local_part(tensors[name].detach()) for name in plan.names]
        if final or not config.checkpoint.background:
            self._write(plan, parts, label, progress, surplus)
        else:
            self._snapshot.take(parts)
            self._saving = in_background(lambda: self._write(plan, self._snapshot, label, progress, surplus))

    def load_newest(self, report: Report) -> None:
        """Loads the newest whole checkpoint, if there is any, and sets aside those that it passed over."""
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
        for fault in damaged.values():
            report(Notice(f"{fault} Going on from step {self._trainer.progress.step}."))
        self._labels = self._on_first_patiently(self._tidy)
        self.healthy = group.on_rank_zero(self._newest_healthy)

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
        try:
            optional = [f"model.{self._names[name]}" for name in self._buffers]  # a fork may add one
            read_tensors(self._store.folder(step), self._state(), optional, self._group.alive)
            self._trainer.progress = Progress(**self._store.manifest(step)["progress"])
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
        self, plan: Plan, parts: Iterable[Tensor], label: CheckpointInfo, progress: dict[str, int], surplus: list[int]
    ) -> None:
        store, group, folder = self._store, self._group, self._store.folder(label.step)

        def commit() -> None:
            if not self._abandoned:
                self._may_write()
                store.commit(label, progress, plan.write_index(folder, shards))
                self._prune(surplus)

        try:
            group.agree(self._before_writing)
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

    def _tensors(self) -> dict[str, Tensor]:
        optimizer = self._trainer.optimizer
        kinds = {"model": optimizer.parameters, "adam1": optimizer.first, "adam2": optimizer.second}
        kinds["model"] = kinds["model"] | {name: self._trainer.model.get_buffer(name) for name in self._buffers}
        return {f"{kind}.{self._names[name]}": each for kind, named in kinds.items() for name, each in named.items()}

    def _state(self) -> dict[str, Tensor]:
        """Views of the live tensors, with each stack of experts as part of the stack of all experts."""
        trainer, layout = self._trainer, self._trainer.layout
        sharded, state = expert_parameters(trainer.model, layout), {}
        experts = {self._names[name] for name, each in trainer.optimizer.parameters.items() if each in sharded}
        if experts:
            ranks = torch.arange(layout.workers).view(layout.replicas, layout.expert)
            mesh = DeviceMesh(trainer.device.type, ranks, _init_backend=False)  # it only says who holds what
        for name, tensor in self._tensors().items():
            tensor = tensor.detach()
            if name.partition(".")[2] in experts:
                across_replicas = Shard(1) if isinstance(tensor, DTensor) else Replicate()
                tensor = DTensor.from_local(local_part(tensor), mesh, [across_replicas, Shard(0)], run_check=False)
            state[name] = tensor
        return state


def load_weights(model: Decoder, saved: SavedRun, step: int) -> None:
    """Fills a whole model, in one process, from a checkpoint of any layout."""
    store, names = CheckpointStore(saved.dir), stored_names(model)
    if fault := store.damage(step):
        others = ", ".join(str(label.step) for label in store.infos() if label.step != step) or "none"
        raise ConfigError(f"{store.folder(step)} is damaged: {fault}. Other steps: {others}.")
    tensors = dict(model.named_parameters()) | {name: model.get_buffer(name) for name in _persistent_buffers(model)}
    try:
        read_tensors(store.folder(step), {f"model.{names[name]}": each.detach() for name, each in tensors.items()})
    except (OSError, ValueError) as error:
        raise ConfigError(f"Could not load {store.folder(step)}: {reason(error)}.") from error


def _persistent_buffers(model: Decoder) -> list[str]:
    """They are equal on all workers."""
    persistent = model.state_dict(keep_vars=True)
    return [name for name, _ in model.named_buffers() if name in persistent]
