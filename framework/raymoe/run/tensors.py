"""The files of `torch.distributed.checkpoint`: its planners say who writes or reads what, and a StoragePath stores it.

The library's own `async_save` compares or makes plans in Python at every save, has each worker copy even what another
will write, and ends with a rename.
"""

import dataclasses
import io
import pickle
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, BinaryIO

import torch
from torch import Tensor
from torch.distributed.checkpoint import (
    ChunkStorageMetadata,
    DefaultLoadPlanner,
    DefaultSavePlanner,
    Metadata,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.metadata import TensorProperties

from raymoe.migrations import encode_stored, read_index
from raymoe.run.io_group import IOGroup
from raymoe.run.store import INDEX, TORCH_INDEX
from raymoe.storage import BLOCK, StoragePath
from raymoe.torch_private import place_in_file


@dataclasses.dataclass(frozen=True)
class Shard:
    """One worker's file, once written."""

    name: str
    checksum: int
    ends: list[int]  # the offset after each tensor


class Plan:
    """Which worker writes which tensors. It holds for as long as the layout does. Replicated ones are shared out."""

    def __init__(self, state: dict[str, Tensor], group: IOGroup) -> None:
        planner = DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner(state, is_coordinator=group.rank == 0)
        self._plans = group.gather(planner.create_local_plan())
        if group.rank == 0:
            self._plans, self._metadata = planner.create_global_plan(self._plans)
        self.names: list[str] = group.scatter([[item.index.fqn for item in plan.items] for plan in self._plans])
        self._file, self._alive = f"__{group.rank}_0.distcp", group.alive
        self.keys = set(state)
        self._indexed: list[list[int]] = []
        self._indexes: dict[str, bytes] = {}

    def write_shard(self, folder: StoragePath, tensors: Iterable[Tensor]) -> Shard:
        """`tensors` are this worker's parts, in the order of `names`."""
        ends = []
        with (folder / self._file).writing() as stream:
            summed = _SummingStream(stream)
            for tensor in tensors:
                tensor = tensor.cpu()
                # A view would be saved with all of its storage.
                torch.save(tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone(), summed)  # type: ignore[arg-type]
                if summed.failure:
                    raise summed.failure
                ends.append(summed.length)
                self._alive()
        return Shard(self._file, summed.checksum, ends)

    def write_index(self, folder: StoragePath, shards: list[Shard]) -> dict[str, int]:
        """On the first worker. Returns the checksums of all the files."""
        if self._indexed != (ends := [shard.ends for shard in shards]):
            self._indexed, self._indexes = ends, self._index_files(shards)
        for name, content in self._indexes.items():
            (folder / name).write_bytes(content)
        checksums = {name: zlib.crc32(content) for name, content in self._indexes.items()}
        return {shard.name: shard.checksum for shard in shards} | checksums

    def _index_files(self, shards: list[Shard]) -> dict[str, bytes]:
        tensors: dict[str, Any] = {}
        places = {}
        for plan, shard in zip(self._plans, shards, strict=True):
            for item, start, end in zip(plan.items, [0, *shard.ends], shard.ends, strict=False):
                whole = item.tensor_data
                assert whole is not None
                tensors.setdefault(item.index.fqn, {"shape": whole.size, "chunks": []})["chunks"].append(
                    {"start": whole.chunk.offsets, "shape": whole.chunk.sizes}
                    | {"file": shard.name, "offset": start, "bytes": end - start}
                )
                places[item.index] = place_in_file(shard.name, start, end - start)
        return {
            INDEX: encode_stored("index", {"tensors": tensors}),
            TORCH_INDEX: pickle.dumps(dataclasses.replace(self._metadata, storage_data=places)),
        }


class Snapshot:
    """A copy in host memory, which a thread can write while training goes on. Its memory is used again."""

    def __init__(self, device: torch.device) -> None:
        self._copied = torch.cuda.Event(blocking=True) if device.type == "cuda" else None
        self._copies: list[Tensor] = []

    def take(self, tensors: list[Tensor]) -> None:
        """From a GPU, this only queues the copies: on the training's stream, so ahead of the next update."""
        pinned = self._copied is not None
        self._copies = self._copies or [
            torch.empty(each.shape, dtype=each.dtype, pin_memory=pinned) for each in tensors
        ]
        for copy, tensor in zip(self._copies, tensors, strict=True):
            copy.copy_(tensor, non_blocking=True)
        if self._copied is not None:
            self._copied.record()

    def __iter__(self) -> Iterator[Tensor]:
        if self._copied is not None:
            self._copied.synchronize()
        return iter(self._copies)


class _SummingStream:
    """Checksums what passes. It keeps a failure for later, since `torch.save` would replace it with one of its own."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self.checksum, self.length = stream, 0, 0
        self.failure: OSError | None = None

    def write(self, content: bytes) -> int:
        before, self.length = self.length, self.length + len(content)
        self.checksum = zlib.crc32(content, self.checksum)
        try:
            if before // BLOCK < self.length // BLOCK:
                self._stream.flush()  # S3 would queue blocks without limit
            self._stream.write(content)
        except OSError as error:
            self.failure = self.failure or error
        return len(content)

    def flush(self) -> None:
        pass


def read_tensors(
    folders: list[StoragePath],
    state: Mapping[str, Tensor],
    optional: Iterable[str] = (),
    alive: Callable[[], object] = lambda: None,
) -> list[list[str]]:
    """Fills this worker's parts of `state`, from any layout, and returns the names of each folder's tensors.

    Raises ValueError if the files do not describe those parts.
    """
    try:
        indexes = [read_index(folder / INDEX)["tensors"] for folder in folders]
        index = {name: each for listed in indexes for name, each in listed.items()}
        homes = {name: folder for folder, listed in zip(folders, indexes, strict=True) for name in listed}
        absent = set(optional) - index.keys()
        wanted = {name: tensor for name, tensor in state.items() if name not in absent}
        planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner(wanted, Metadata({name: _described(each) for name, each in index.items()}))
        chunks = {(name, tuple(chunk["start"])): chunk for name, each in index.items() for chunk in each["chunks"]}
        by_file: dict[StoragePath, list[Any]] = {}
        for item in planner.create_local_plan().items:
            chunk = chunks[item.storage_index.fqn, tuple(item.storage_index.offset or ())]
            if "/" in chunk["file"]:
                raise ValueError("its index names a file outside its folder")
            by_file.setdefault(homes[item.storage_index.fqn] / chunk["file"], []).append((item, chunk))
        for file, items in by_file.items():
            with file.reading() as stream:
                for item, chunk in items:
                    stream.seek(chunk["offset"])
                    tensor = torch.load(io.BytesIO(stream.read(chunk["bytes"])), map_location="cpu", weights_only=True)
                    for dim, (start, length) in enumerate(zip(item.storage_offsets, item.lengths, strict=True)):
                        tensor = tensor.narrow(dim, start, length)
                    planner.resolve_tensor(item).detach().copy_(tensor)
                    alive()
    except (pickle.UnpicklingError, RuntimeError, KeyError, TypeError) as error:
        raise ValueError(str(error)) from error
    return [list(listed) for listed in indexes]


def _described(tensor: dict[str, Any]) -> TensorStorageMetadata:
    chunks = [ChunkStorageMetadata(torch.Size(each["start"]), torch.Size(each["shape"])) for each in tensor["chunks"]]
    return TensorStorageMetadata(TensorProperties(), torch.Size(tensor["shape"]), chunks)
