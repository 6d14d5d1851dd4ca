"""A published model's safetensors files: where each tensor is, and whether they are what its config describes."""

import hashlib
import json
import socket
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from raymoe.config import ModelConfig
from raymoe.pretrained.families import read_config
from raymoe.pretrained.names import EMBEDDING, HEAD, Naming, Piece, all_pieces
from raymoe.pretrained.source import Source

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
FLOATS = ("F64", "F32", "F16", "BF16", "F8_E4M3", "F8_E5M2")


def check_weights(model: ModelConfig) -> list[str]:
    """Refuses a source that a worker could not load, and downloads one from the hub. Returns its tensors' names."""
    if model.init_from is None:
        return []
    shards = Shards(Source(model.init_from), model)
    shards.check()
    return list(shards.files)


class Shards:
    """A file is opened, and downloaded, only when one of its tensors is asked for."""

    def __init__(self, source: Source, model: ModelConfig) -> None:
        self.source, self.model = source, model
        self.files = self._files()
        dense = read_config(source).mlp_hidden is not None
        self.naming = Naming.found_in(self.files, dense=dense, tied=model.tie_embeddings)

    def slices(self, pieces: Iterable[Piece], framework: str) -> Iterator[tuple[Piece, Any]]:
        """Each piece's tensor, checked but not read. One file is open at a time."""
        by_file = defaultdict(list)
        for piece in pieces:
            by_file[self._file_of(piece.name)].append(piece)
        for file, inside in by_file.items():
            with self._open(file, framework) as opened:
                names = set(opened.keys())
                for piece in inside:
                    if piece.name not in names:
                        raise self.source.refusal(f"lacks the tensor {piece.name}, which its index puts in {file}.")
                    yield piece, self._checked(piece, opened.get_slice(piece.name))

    def check(self) -> None:
        pieces = {}
        for piece in all_pieces(self.model, self.naming):
            self._file_of(piece.name)  # names first, since they need no download
            pieces[piece.name] = piece
        tied_twice = self.model.tie_embeddings and HEAD in self.files and HEAD not in pieces
        if tied_twice:
            pieces[HEAD] = pieces[EMBEDDING]._replace(name=HEAD)
        self._refuse_others(self.files, pieces)
        for _ in self.slices(pieces.values(), "numpy"):
            pass
        for file in {self.files[name] for name in pieces}:  # `transformers` also loads what the index leaves out
            with self._open(file, "numpy") as opened:
                self._refuse_others(opened.keys(), pieces)
        if tied_twice and self._digest(HEAD) != self._digest(EMBEDDING):
            raise self.source.refusal(
                f"has tie_word_embeddings=true, but its {HEAD} differs from its {EMBEDDING}."
                " To use both, set it to false in config.json."
            )

    def _files(self) -> dict[str, str]:
        if self.source.file(SINGLE):
            with self._open(SINGLE, "numpy") as opened:
                return dict.fromkeys(opened.keys(), SINGLE)
        if (index := self.source.read_json(INDEX)) is None:
            raise self.source.refusal(
                f"has no {SINGLE} or {INDEX} that {socket.gethostname()} can reach. Pickled weights (.bin, .pt) can"
                " run code, so are never loaded: convert them with `save_pretrained`."
            )
        files = index.get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(f, str) and Path(f).name == f for f in files.values()):
            raise self.source.refusal(f"has a {INDEX} whose weight_map does not name files beside it.")
        return files

    def _file_of(self, name: str) -> str:
        if name not in self.files:
            raise self.source.refusal(f"lacks the tensor {name}, which its config.json calls for.")
        return self.files[name]

    def _path(self, file: str) -> Path:
        if (path := self.source.file(file)) is None:
            raise self.source.refusal(f"lacks {file} on {socket.gethostname()}. Copy or download the model again.")
        return path

    def _open(self, file: str, framework: str) -> Any:
        from safetensors import SafetensorError, safe_open

        path = self._path(file)
        try:
            return safe_open(path, framework)
        except (SafetensorError, OSError) as error:
            raise self.source.refusal(
                f"has a {file} that is cut off, damaged or only a Git LFS pointer ({error}). Download it again."
            ) from error

    def _checked(self, piece: Piece, tensor: Any) -> Any:
        if tensor.get_dtype() not in FLOATS:
            raise self.source.refusal(f"has {piece.name} as {tensor.get_dtype()}. Quantised weights do not load.")
        if tuple(tensor.get_shape()) != piece.shape:
            raise self.source.refusal(
                f"has {piece.name} of shape {tensor.get_shape()}, but its config.json calls for {list(piece.shape)}."
            )
        return tensor

    def _refuse_others(self, names: Iterable[str], expected: dict[str, Piece]) -> None:
        # Old checkpoints store the rotary frequencies, which `transformers` ignores too.
        if others := [name for name in names if name not in expected and not name.endswith("rotary_emb.inv_freq")]:
            more = f" and {len(others) - 1} more" if len(others) > 1 else ""
            raise self.source.refusal(f"has the tensor {others[0]}{more}, for which its config.json has no place.")

    def _digest(self, name: str) -> bytes:
        """Of the stored bytes, since numpy has no bf16 to compare."""
        with open(self._path(self.files[name]), "rb") as stream:
            entry = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))[name]
            start, end = entry["data_offsets"]
            stream.seek(start, 1)
            digest = hashlib.sha256(entry["dtype"].encode())
            for offset in range(start, end, 2**24):
                digest.update(stream.read(min(2**24, end - offset)))
            return digest.digest()
