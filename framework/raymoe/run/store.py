"""The checkpoint store: a run's checkpoints as folders, which it names, commits, checks and prunes.

S3 has no rename, so the manifest is the commit marker: it is written last, and removed first. This needs no torch.
"""

import dataclasses
import itertools
import re
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from raymoe.config import CheckpointConfig, ConfigError
from raymoe.migrations import read_stored, write_stored
from raymoe.storage import BLOCK, StoragePath, reason

MANIFEST, INDEX = "manifest.json", "index.json"
TORCH_INDEX = ".metadata"  # for `dcp.load`. It is a pickle of torch's private classes, which may change


@dataclasses.dataclass(frozen=True)
class CheckpointInfo:
    """What decides whether a checkpoint stays. The manifest holds it as `label`."""

    step: int
    scheduled: bool = True  # false if it was saved only for being the best so far
    val_loss: float | None = None
    val_sequences: int | None = None  # eval.sequences
    healthy: int = 0  # the newest checkpoint whose weights are known to train. A run that diverges goes back to it


def best(infos: Iterable[CheckpointInfo]) -> CheckpointInfo | None:
    """The first with the lowest loss, of those that were measured on the same rows as the newest."""
    measured = sorted((info for info in infos if info.val_loss is not None), key=lambda info: info.step)
    rivals = [info for info in measured if info.val_sequences == measured[-1].val_sequences]
    return min(rivals, key=lambda info: info.val_loss or 0.0, default=None)


def to_keep(infos: list[CheckpointInfo], config: CheckpointConfig) -> list[CheckpointInfo]:
    """The retention policy: the newest `keep`, the best and the healthy one. `infos` are oldest first."""
    scheduled = [info for info in infos if info.scheduled]
    kept = {*scheduled[-(config.resolved().keep or 0) :], infos[-1]}
    if config.keep_best:
        measures = {info.val_sequences for info in infos}
        kept.update(filter(None, (best(each for each in infos if each.val_sequences == rows) for rows in measures)))
    return [info for info in infos if info in kept or info.step == infos[-1].healthy]


def checksum(file: StoragePath) -> int:
    crc = 0
    with file.reading() as stream:
        while block := stream.read(BLOCK if file.remote else 2**22):
            crc = zlib.crc32(block, crc)
    return crc


class CheckpointStore:
    """`checkpoints/`, `frozen/` and `set-aside/` in a run's folder. It knows files, and not their tensors."""

    def __init__(self, run_dir: StoragePath | Path) -> None:
        self.root = StoragePath(run_dir) / "checkpoints"
        self.aside = StoragePath(run_dir) / "set-aside"
        self.frozen = StoragePath(run_dir) / "frozen"  # a folder for each set of tensors that checkpoints share
        self.none_healthy = self.aside / "none-healthy"  # marks a run that has set all aside, until it starts again

    def folder(self, step: int) -> StoragePath:
        return self.root / f"step-{step:08d}"

    def steps(self) -> list[int]:
        """Of all the folders, committed or not. Newest first."""
        names = (re.fullmatch(r"step-([0-9]{8,})", folder.name) for folder in self.root.children())
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def is_committed(self, step: int) -> bool:
        return (self.folder(step) / MANIFEST).exists()

    def manifest(self, step: int) -> dict[str, Any]:
        manifest = read_stored(self.folder(step) / MANIFEST, "checkpoint")
        if manifest["progress"]["step"] != step:
            raise ValueError(f"{MANIFEST} is of another step")
        names = [*manifest["files"], *([frozen["name"], *frozen["files"]] if (frozen := manifest["frozen"]) else [])]
        if not all(re.fullmatch(r"\.?\w[\w.]*", name) for name in names):
            raise ValueError(f"{MANIFEST} names a file outside its folder")
        return manifest

    def infos(self) -> list[CheckpointInfo]:
        """Of the checkpoints whose manifest is whole, oldest first. Refuses a newer format."""
        infos = []
        for step in reversed(self.steps()):
            if self.damage(step, slice(0)) is None:
                with suppress(FileNotFoundError):  # a live run has just pruned it
                    infos.append(CheckpointInfo(step, **self.manifest(step)["label"]))
        return infos

    def damage(self, step: int, share: slice = slice(None)) -> str | None:
        """What is wrong with a checkpoint, if anything. Workers can each check a `share` of its files."""
        name = MANIFEST
        try:
            manifest = self.manifest(step)
            files = {name: (self.folder(step) / name, each) for name, each in manifest["files"].items()}
            if frozen := manifest["frozen"]:
                folder = self.frozen / frozen["name"]
                files |= {str(folder / name): (folder / name, each) for name, each in frozen["files"].items()}
            for name, (file, expected) in sorted(files.items())[share]:
                if checksum(file) != expected:
                    return f"{name} was cut or altered"
        except ConfigError:
            raise
        except FileNotFoundError:
            return f"{name} is missing" + (", as when a save is cut short" if name == MANIFEST else "")
        except (ValueError, KeyError) as error:
            return f"its manifest cannot be used: {error}"
        except OSError as error:  # which says nothing of the checkpoint, so it is no reason to go back to an older one
            raise ConfigError(f"Cannot read the checkpoint {self.folder(step)}: {reason(error)}.") from error
        return None

    def folders(self, step: int) -> list[StoragePath]:
        """Those that hold a checkpoint's tensors."""
        frozen = self.manifest(step)["frozen"]
        return [self.folder(step), *([self.frozen / frozen["name"]] if frozen else [])]

    def commit(
        self,
        info: CheckpointInfo,
        progress: dict[str, int],
        files: dict[str, int],
        frozen: dict[str, Any] | None = None,
    ) -> None:
        """Makes a checkpoint of the files in its folder, given with their checksums, and of a set of frozen ones."""
        folder = self.folder(info.step)
        if missing := files.keys() - {file.name for file in folder.children()}:
            raise FileNotFoundError(f"{min(missing)} went to a disk that the first worker does not see")
        described = {name: value for name, value in vars(info).items() if name != "step"}
        manifest = {"progress": progress, "label": described, "files": files, "frozen": frozen}
        write_stored(folder / MANIFEST, "checkpoint", manifest)

    def remove_unused_frozen(self) -> None:
        """Of a save that was cut short, or of a fork's parent. While any manifest is in doubt, all stay."""
        with suppress(OSError, ValueError, KeyError):
            if sets := self.frozen.children():
                folders = [
                    each for each in (*self.root.children(), *self.aside.children()) if each != self.none_healthy
                ]
                used = [read_stored(each / MANIFEST, "checkpoint")["frozen"] for each in folders]
                for folder in sets:
                    if folder.name not in [each["name"] for each in used if each]:
                        folder.remove()

    def remove(self, step: int) -> None:
        for name in MANIFEST, INDEX, TORCH_INDEX:
            (self.folder(step) / name).remove()
        self.folder(step).remove()

    def is_cut_short(self, step: int) -> bool:
        """Whether it never held all of its tensors. The indexes are written after them, and the manifest last."""
        return not {file.name for file in self.folder(step).children()} & {MANIFEST, INDEX, TORCH_INDEX}

    def set_aside(self, step: int) -> StoragePath:
        """Moves it to where nothing loads or removes it."""
        name = self.folder(step).name
        names = itertools.chain([name], (f"{name}-{again}" for again in itertools.count(2)))
        target = next(self.aside / name for name in names if not (self.aside / name).exists())
        self.folder(step).move_to(target)
        return target
