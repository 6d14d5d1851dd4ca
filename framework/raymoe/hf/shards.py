"""A published model's safetensors files: where each tensor is, and its values, dequantised. Listing needs no torch."""

import json
import socket
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raymoe.config import ConfigError
from raymoe.hf.source import Source
from raymoe.storage import BLOCK, StoragePath

if TYPE_CHECKING:
    from torch import Tensor

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
QUANTISED = "quantised"  # in place of a type
Listing = dict[str, tuple[str, list[int]]]  # the type, as safetensors spells it, and the shape
_FOR_ACTIVATIONS = (".activation_scale", ".input_scale")


def check_quantization(config: dict[str, Any]) -> dict[str, Any]:
    """Returns its settings, if it has any."""
    text = config.get("text_config")
    settings = config.get("quantization_config") or (isinstance(text, dict) and text.get("quantization_config")) or {}
    if settings and (not isinstance(settings, dict) or settings.get("quant_method") not in ("fp8", "mxfp4")):
        method = settings.get("quant_method") if isinstance(settings, dict) else settings
        raise ConfigError(
            f"Its config.json has quantization_config={json.dumps(method)[:200]}, but only fp8 and mxfp4 are"
            " dequantised. Use the model's unquantised release."
        )
    return settings


class Shards:
    """A file is opened, and downloaded, only when one of its tensors is asked for."""

    def __init__(self, source: Source, config: dict[str, Any] | None = None) -> None:
        self.source, self._quantization = source, check_quantization(config or source.config())
        self._files = self._find_files()
        self._stored: dict[str, tuple[str, ...]] = {
            name: (name,) for name in self._files
        }  # by name: the tensor, and then any scales
        if self._quantization:
            self._stored = dict(self._with_scales())

    @property
    def names(self) -> list[str]:
        return list(self._stored)

    def listing(self) -> Listing:
        found = {}
        for file, names in self._by_file(self._files).items():
            with self._open(file, "numpy") as opened:
                if others := set(opened.keys()) - self._files.keys():  # `transformers` would load them
                    raise self.source.refusal(f"has the tensor {min(others)}, for which its index has no place.")
                for name in names:
                    tensor = self._slice(opened, name)
                    found[name] = tensor.get_dtype(), tensor.get_shape()
        listing = {}
        for name, (values, *scales) in self._stored.items():
            dtype, shape = found[values]
            if values != name:  # [E, outputs, groups, bytes] of pairs of values
                shape = [*shape[:-3], 2 * shape[-2] * shape[-1], shape[-3]]
            elif scales and dtype in ("I8", "U8"):
                shape = [*shape[:-1], 2 * shape[-1]]
            is_plain_fp8 = dtype.startswith("F8") and not self._quantization
            listing[name] = QUANTISED if scales or is_plain_fp8 else dtype, shape
        return listing

    def read(self, name: str, share: tuple[int, int] = (0, 1)) -> "Tensor":
        """With `share`, that one of so many equal parts along the first axis."""
        from raymoe.hf.quantized import dequantize, unpack_mxfp4

        values, *scales = self._stored[name]
        if not scales:
            return self._read(values, share)
        by_expert = share if len(self._shape(values)) > 2 else (0, 1)
        tensors = self._read(values, by_expert), self._read(scales[0], by_expert)
        try:
            whole = unpack_mxfp4(*tensors) if values != name else dequantize(*tensors, self._quantization)
        except ValueError as error:
            raise self.source.refusal(f"has {name} with {error}.") from None
        return whole if by_expert == share else whole.chunk(share[1])[share[0]]

    def copy(self, names: Iterable[str], target: StoragePath) -> None:
        """Writes those tensors as one file, byte for byte and a block at a time."""
        header, spans, size = {}, [], 0
        for file, inside in self._by_file(each for name in names for each in self._stored[name]).items():
            with open(self._path(file), "rb") as stream:
                entries, body = json.loads(stream.read(int.from_bytes(stream.read(8), "little"))), stream.tell()
            for name in inside:
                start, end = entries[name]["data_offsets"]
                header[name] = entries[name] | {"data_offsets": [size, size := size + end - start]}
                spans.append((file, body + start, body + end))
        with target.writing() as output:
            text = json.dumps(header).encode()
            text += b" " * (-len(text) % 8)
            output.write(len(text).to_bytes(8, "little") + text)
            for file, start, end in spans:
                with open(self._path(file), "rb") as stream:
                    stream.seek(start)
                    for offset in range(start, end, BLOCK):
                        output.flush()  # S3 would queue blocks without limit
                        output.write(stream.read(min(BLOCK, end - offset)))

    def _with_scales(self) -> Iterable[tuple[str, tuple[str, ...]]]:
        pairs = {}
        for name in self._files:
            spellings = [f"{name}_scale_inv", f"{name}_scale", *([f"{name[:-6]}scale"] * name.endswith(".weight"))]
            spellings += [f"{name[:-6]}scales"] * name.endswith("_blocks")
            pairs[name] = [each for each in spellings if each in self._files][:1]
        scales = {scale for each in pairs.values() for scale in each}
        for name, scale in pairs.items():
            if name not in scales and not name.endswith(_FOR_ACTIVATIONS):
                yield name.removesuffix("_blocks") if scale else name, (name, *scale)

    def _find_files(self) -> dict[str, str]:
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

    def _by_file(self, names: Iterable[str]) -> dict[str, list[str]]:
        by_file = defaultdict(list)
        for name in names:
            by_file[self._files[name]].append(name)
        return by_file

    def _shape(self, name: str) -> list[int]:
        with self._open(self._files[name], "numpy") as opened:
            return self._slice(opened, name).get_shape()

    def _read(self, name: str, share: tuple[int, int]) -> "Tensor":
        with self._open(self._files[name], "pt") as opened:  # anew, since what was mapped counts as memory until then
            tensor = self._slice(opened, name)
            rows, rest = divmod(next(iter(tensor.get_shape()), 1), share[1])
            return tensor[...] if rest or share[1] == 1 else tensor[share[0] * rows : (share[0] + 1) * rows]

    def _slice(self, opened: Any, name: str) -> Any:
        from safetensors import SafetensorError

        try:
            return opened.get_slice(name)
        except SafetensorError:
            raise self.source.refusal(
                f"lacks the tensor {name}, which its index puts in {self._files[name]}."
            ) from None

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
