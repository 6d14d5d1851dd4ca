"""Writes a whole model as sharded safetensors, into a folder that has a config.json only once all else is there."""

import contextlib
import json
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raymoe.config import ConfigError, RaymoeError
from raymoe.pretrained.names import Naming, Piece, all_pieces
from raymoe.pretrained.shards import INDEX
from raymoe.storage import commit, lock_folder

if TYPE_CHECKING:  # a folder is refused before torch is loaded
    import torch

    from raymoe.model.decoder import Decoder

STAGING = ".raymoe-partial"
SHARD_BYTES = 2**30


@contextlib.contextmanager
def new_folder(name: str) -> Iterator[Path]:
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
            commit(staging, folder, marker="config.json", check=lambda: _refuse_if_taken(folder))
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def write_model(
    model: "Decoder", config: dict[str, Any], folder: Path, dtype: "torch.dtype", shard_bytes: int = SHARD_BYTES
) -> None:
    """Beyond the model, it holds one shard at most."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    pieces = list(all_pieces(model.config, Naming.published(config["model_type"])))
    if left := set(model.state_dict()) - {piece.parameter for piece in pieces} - _training_state(model):
        raise ConfigError(f"This run cannot be exported: {config['model_type']} has no place for {min(left)}.")
    shards = _fill(pieces, shard_bytes // dtype.itemsize)
    files = [f"model-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    size = sum(math.prod(piece.shape) for piece in pieces) * dtype.itemsize
    where = {piece.name: file for file, shard in zip(files, shards, strict=True) for piece in shard}
    write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": where})
    for file, shard in zip(files, shards, strict=True):
        try:
            save_file(
                {piece.name: _part(model, piece).to("cpu", dtype) for piece in shard}, folder / file, {"format": "pt"}
            )
        except SafetensorError as error:
            raise RaymoeError(f"Could not write {file}: {error}. The export takes {size / 1e9:.2f} GB.") from error
        shutil.copymode(folder / INDEX, folder / file)  # the library lets only the owner read
    write_json(folder / "config.json", config | {"torch_dtype": str(dtype).removeprefix("torch.")})


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _part(model: "Decoder", piece: Piece) -> "torch.Tensor":
    whole = model.get_parameter(piece.parameter).detach()
    return (whole if piece.expert is None else whole[piece.expert])[piece.rows]


def _training_state(model: "Decoder") -> set[str]:
    return {name for name, _ in model.named_buffers() if name.endswith(".router.balance_share")}


def _fill(pieces: list[Piece], room: int) -> list[list[Piece]]:
    shards: list[list[Piece]] = []
    used = math.inf
    for piece in pieces:
        if (used := used + math.prod(piece.shape)) > room:
            shards.append([])
            used = math.prod(piece.shape)
        shards[-1].append(piece)
    return shards


def _refuse_if_taken(folder: Path) -> None:
    if taken := sorted(entry.name for entry in folder.iterdir() if entry.name != STAGING):
        raise ConfigError(
            f"to={folder} already holds {taken[0]}. Nothing is overwritten, so use a new or empty folder."
        )
