"""Writes sharded safetensors as they come, into a folder that has a config.json only once all else is there."""

import contextlib
import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raymoe.config import ConfigError, RaymoeError
from raymoe.hf.shards import INDEX
from raymoe.hf.source import CONFIG
from raymoe.storage import commit, lock_folder

if TYPE_CHECKING:  # a folder is refused before torch is loaded
    from torch import Tensor

STAGING, ADAPTER_CONFIG = ".raymoe-partial", "adapter_config.json"
SHARD_BYTES = 2**27  # a file is closed at the first tensor that would take it past this


@contextlib.contextmanager
def new_folder(name: str, marker: str = CONFIG) -> Iterator[Path]:
    """A place to write, whose files move into the folder when the block ends. It is inside, as that may be a mount."""
    if "://" in name:
        raise ConfigError("to is a URL, but must be a folder on this machine. Export there, and then upload it.")
    folder = Path(name).expanduser().absolute()
    busy = f"to={folder} is being written by another command. Use another folder."
    with lock_folder(folder, "to", refusal=busy):
        _refuse_if_taken(folder)
        staging = folder / STAGING
        shutil.rmtree(staging, ignore_errors=True)  # of an export that was killed
        staging.mkdir()
        try:
            yield staging
            commit(staging, folder, marker=marker, check=lambda: _refuse_if_taken(folder))
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def write_tensors(tensors: Iterable[tuple[str, "Tensor"]], folder: Path) -> None:
    """It holds one shard at most."""
    import torch
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    shard: dict[str, Tensor] = {}
    written: list[list[str]] = []
    held = total = 0

    def close() -> None:
        try:
            save_file(shard, folder / f"{len(written)}.safetensors", {"format": "pt"})
        except SafetensorError as error:
            raise RaymoeError(f"Could not write the weights, after {total / 1e9:.2f} GB: {error}.") from error
        written.append(list(shard))
        shard.clear()

    for name, tensor in tensors:
        if shard and held + tensor.nbytes > SHARD_BYTES:
            close()
            held = 0
        shard[name] = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)  # a view holds more
        held, total = held + tensor.nbytes, total + tensor.nbytes
        del tensor
    close()
    files = [f"model-{number:05}-of-{len(written):05}.safetensors" for number in range(1, len(written) + 1)]
    where = {name: file for file, names in zip(files, written, strict=True) for name in names}
    write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": where})
    for number, file in enumerate(files):
        (folder / f"{number}.safetensors").rename(folder / file)
        shutil.copymode(folder / INDEX, folder / file)  # the library lets only the owner read


def write_adapter(tensors: dict[str, "Tensor"], config: dict[str, Any], folder: Path) -> None:
    from safetensors.torch import save

    (folder / "adapter_model.safetensors").write_bytes(save(tensors, {"format": "pt"}))
    write_json(folder / ADAPTER_CONFIG, config)


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _refuse_if_taken(folder: Path) -> None:
    if taken := sorted(entry.name for entry in folder.iterdir() if entry.name != STAGING):
        raise ConfigError(
            f"to={folder} already holds {taken[0]}. Nothing is overwritten, so use a new or empty folder."
        )
