"""A checkpoint's weights as a published model's tensors, one block at a time."""

import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from raymoe.config import ConfigError, sizes
from raymoe.config.lora import factor_names
from raymoe.hf.adapter import as_peft
from raymoe.hf.conversion import Conversion, first_names, usual_listing
from raymoe.hf.export_family import ERNIE, limits_groups
from raymoe.hf.load import Place, decoder_places
from raymoe.hf.published import architecture_of, describe
from raymoe.hf.routing import is_routing_bias
from raymoe.hf.shards import QUANTISED, SINGLE, Listing, Shards
from raymoe.hf.skeleton import find_blocks, skeleton
from raymoe.hf.source import KeptSource, Source
from raymoe.run.checkpoint import WeightReader
from raymoe.run.saved import CARRIED, SavedRun
from raymoe.storage import StoragePath

TYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
TYPES[QUANTISED] = torch.bfloat16  # quantising again would round most of what was learned away


class Export:
    """`config` is the export's config.json, and `precision` is `fp32`, `bf16` or `auto`."""

    def __init__(self, saved: SavedRun, step: int, config: dict[str, Any], precision: str) -> None:
        self._saved, self._source, self._read = saved, saved.source(), WeightReader(saved, step)
        self._chosen = {"fp32": torch.float32, "bf16": torch.bfloat16}.get(precision)
        self._whole, self._family = skeleton(config), config["model_type"]
        self._tuning = architecture_of(saved.config.model, self._source).tuning(saved.config)
        self._listing = self._as_the_source() or usual_listing(self._whole, self._usual_type())
        self.dtype = self._chosen or TYPES[_commonest(self._listing)]

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        conversion = Conversion(self._whole, self._listing)
        places, shapes = self._places(conversion)
        for units in conversion.by_part(find_blocks(self._whole)).values():
            targets = [conversion.targets(unit, self._listing) for unit in units]
            needed = {places[name].parameter for names in targets for name in names}
            held = {name: torch.empty_like(shapes[name], device="cpu") for name in needed & shapes.keys()}
            self._read(held)
            self._merge(held)
            for unit, names in zip(units, targets, strict=True):
                ours = {name: self._as_theirs(name, like, places[name], held) for name, like in names.items()}
                for name, tensor in conversion.store(unit, ours).items():
                    yield name, self._typed(name, tensor, is_routing_bias(unit.target))
            del held, ours, tensor  # before the next block is read
        yield from self._carried()

    def adapter(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """LoRA's factors as PEFT names them, and its adapter_config.json."""
        places, _ = self._places(conversion := Conversion(self._whole, self._listing))
        adapted, pairs = self._tuning.adapted, {}
        factors = self._factors(adapted)
        for name, _ in self._whole.named_parameters():
            if (place := places[name]).parameter in adapted:  # the parts of a fused matrix share its first factor
                a, b = (factors[each].to(self._chosen or torch.float32) for each in factor_names(place.parameter))
                pairs[name] = a, place.of(b)
                owner = self._whole.get_submodule(name.rpartition(".")[0])
                if adapted[place.parameter].is_transposed and not hasattr(owner, "is_transposed"):
                    pairs[name] = b.mT, a.mT  # PEFT knows the order of a stack's axes only by that flag
        return as_peft(pairs, self._saved.config.lora, self._source, conversion.renamed_twice())

    def _as_theirs(self, name: str, like: Tensor, place: Place, held: dict[str, Tensor]) -> Tensor:
        if place.parameter not in held:  # the family always has a bias or shared experts, and the run had none
            return torch.zeros(like.shape)
        model, tensor = self._saved.config.model, place.of(held[place.parameter])
        if not model.is_decoder:
            return tensor
        if is_routing_bias(name):
            # Older `transformers` gives shut groups a score of 0, not -inf. The same shift of all changes no choice.
            return (tensor - tensor.min().clamp(max=0) if limits_groups(model.moe) else tensor).view(like.shape)
        if self._family == ERNIE and name.endswith(("q_proj.weight", "k_proj.weight")):
            # It rotates neighbouring features together, where we pair the two halves of a head.
            return tensor.unflatten(0, (-1, 2, model.head_width // 2)).transpose(1, 2).flatten(0, 2)
        return tensor

    def _factors(self, matrices: Iterable[str]) -> dict[str, Tensor]:
        names = [factor for name in matrices for factor in factor_names(name)]
        factors = {name: torch.zeros(self._tuning.factors[name], dtype=torch.float64) for name in names}
        self._read(factors)
        return factors

    def _merge(self, held: dict[str, Tensor]) -> None:
        adapted = {name: matrix for name, matrix in self._tuning.adapted.items() if name in held}
        factors = self._factors(adapted) if adapted else {}
        for name, matrix in adapted.items():
            weight = held[name].mT if matrix.is_transposed else held[name]
            a, b = (factors[each].to(weight.dtype) for each in factor_names(name))
            (weight.addmm_ if weight.dim() == 2 else weight.baddbmm_)(b, a, alpha=self._saved.config.lora.scale)

    def _places(self, conversion: Conversion) -> tuple[dict[str, Place], dict[str, Tensor]]:
        """Where the checkpoint has each of the model's tensors, and its own tensors on the meta device."""
        model = self._saved.config.model
        dtype = torch.float64 if self._saved.config.train.precision == "fp64" else torch.float32
        if model.implementation == "transformers":
            state = {
                name: each.to(dtype) if each.is_floating_point() else each for name, each in conversion.state.items()
            }
            return {name: Place(first) for name, first in first_names(conversion.state).items()}, state
        places = {
            name: place for at in (None, *range(model.layers)) for name, place in decoder_places(model, at).items()
        }
        shapes = sizes.describe(model).shapes()
        if model.moe.bias_rate:
            biases = (each.parameter for each in places.values() if each.parameter.endswith("balance_bias"))
            shapes |= dict.fromkeys(biases, (model.moe.experts,))
        return places, {name: torch.empty(shape, dtype=dtype, device="meta") for name, shape in shapes.items()}

    def _typed(self, name: str, tensor: Tensor, is_bias: bool) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        dtype = self._chosen or TYPES[self._listing[name][0]]
        if is_bias and (self._chosen or not torch.equal(tensor, tensor.to(dtype))):  # bf16 would change the routes
            dtype = torch.promote_types(dtype, torch.float32)
        if dtype == torch.float16 and tensor.abs().max() > torch.finfo(dtype).max:
            raise ConfigError(f"{name} has grown beyond the source's float16. Add precision=bf16 or precision=fp32.")
        return tensor.to(dtype)

    def _as_the_source(self) -> Listing | None:
        source = self._source
        return source.record.get("tensors") if source and describe(source).family == self._family else None

    def _usual_type(self) -> str:
        if not (self._source and self._saved.config.model.pretrained):
            return "F32"
        if tensors := self._source.record.get("tensors"):
            return _commonest(tensors)
        config = self._source.config()
        return {"bfloat16": "BF16", "float16": "F16"}.get(config.get("dtype") or config.get("torch_dtype", ""), "F32")

    def _carried(self) -> Iterator[tuple[str, Tensor]]:
        """What the source had beside the model, as it was, but dequantised."""
        source: KeptSource | None = self._source
        if not (source and source.record.get("carried")):
            return
        if not (file := self._saved.dir / CARRIED / SINGLE).exists():
            raise ConfigError(f"{file} is missing, so the export would lack {source.record['carried'][0]} and more.")
        with tempfile.TemporaryDirectory() as scratch:
            if file.remote:
                file.copy_to(file := StoragePath(scratch) / SINGLE)
            shards = Shards(Source(str(file.parent)), source.config())
            for name, (dtype, _) in shards.listing().items():
                yield name, shards.read(name).to(self.dtype) if dtype == QUANTISED else shards.read(name)


def _commonest(listing: Listing) -> str:
    return Counter(dtype for dtype, shape in listing.values() if dtype in TYPES and len(shape) > 1).most_common(1)[0][0]
