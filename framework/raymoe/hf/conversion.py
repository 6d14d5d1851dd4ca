"""Between a model's tensors and those on disk, whose names and layouts differ. The rules are `transformers`' own.

It applies them only to a whole model at once, so this calls its converters one by one. These imports are its only
names that we use and that it does not export, and tests/hf/test_families.py fails when they move.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    apply_converters,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from raymoe.config import ConfigError
from raymoe.hf.shards import QUANTISED, Listing

_FLOATS = ("F64", "F32", "F16", "BF16", QUANTISED)
_OURS = ".router.balance_share"
_COMPUTED = ("rotary_emb.inv_freq", ".position_ids")  # old checkpoints store them, and nothing reads them


@dataclass
class Unit:
    """Tensors on disk that together become one of the model's, or a few."""

    target: str  # the first of them
    converter: Any  # None if it is only renamed
    sources: list[tuple[str, str]] = field(default_factory=list)  # the converter's pattern, and the name on disk


class Conversion:
    def __init__(self, model: Any, names: Iterable[str]) -> None:
        """`model` is whole, and may be on the meta device. `names` are those on disk."""
        self.model, self.state = model, whole_state(model)
        rules = get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        self._renamings = renamings
        units: dict[str, Unit] = {}
        self._unplaced: dict[str, str] = {}
        for name in sorted(names, key=dot_natural_key):
            target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, self.state)
            if target not in self.state and name in self.state:
                target, pattern = name, None
            if target in self.state:
                units.setdefault(target, Unit(target, by_pattern.get(pattern or ""))).sources.append(
                    (pattern or "", name)
                )
            elif not name.endswith(_COMPUTED):
                self._unplaced[name] = target
        self.units, self.left_over = list(units.values()), list(self._unplaced)
        taken = [*self.state, *(name for unit in self.units for _, name in unit.sources)]
        self._owners = {name.rpartition(".")[0] for name in taken}
        self._stems = {".".join(re.findall(r"(.*?)\.(\d+)\.|$", name)[0]) for name in self.state}

    def renamed_twice(self) -> dict[str, str]:
        """Each name in the model that the rules would change once more, with the start that it has on disk."""
        found = {}
        for unit in self.units:
            if self._renamed(unit.target) != unit.target:
                renamed = self._renamed(stored := unit.sources[0][1])
                end = next(stored[at:] for at in range(len(stored) + 1) if renamed.endswith(stored[at:]))
                found[unit.target] = stored.removesuffix(end) + unit.target.removeprefix(renamed.removesuffix(end))
        return found

    def _renamed(self, name: str) -> str:
        return rename_source_key(name, self._renamings, [])[0]

    def is_foreign(self, name: str, predicts_ahead: bool) -> bool:
        """Whether a left-over tensor is of a module that the model lacks, or is one that the family ignores."""
        target = self._unplaced[name]
        ignored = self.model._keys_to_ignore_on_load_unexpected or ()
        if any(re.search(pattern, target) for pattern in ignored):
            return True
        if self._owners & {each.rpartition(".")[0] for each in (name, target)}:  # such as a scale
            return False
        # Only layers that predict further tokens may follow the last block.
        blocks, number = re.findall(r"(.*?)\.(\d+)\.|$", target)[0]
        return f"{blocks}.{number}" in self._stems or f"{blocks}.0" not in self._stems or predicts_ahead

    def load(
        self,
        unit: Unit,
        read: Callable[[str, tuple[int, int]], Tensor],
        share: tuple[int, int] = (0, 1),
        model: Any = None,
    ) -> dict[str, Tensor]:
        """With `share`, only that one of so many equal parts of the experts is read. `model` then has that part."""
        if unit.converter is None:
            return {unit.target: read(unit.sources[0][1], share)}
        converter, experts = copy.deepcopy(unit.converter), next(iter(self.state[unit.target].shape), 1)
        for pattern, names in _by_pattern(unit.sources).items():
            if is_list := share[1] > 1 and len(names) % experts == 0:
                names = [name for at, name in enumerate(names) if at % experts * share[1] // experts == share[0]]
            for name in names:
                converter.add_tensor(unit.target, name, pattern, read(name, (0, 1) if is_list else share))
        return _converted(converter, unit.target, model or self.model)

    def store(self, unit: Unit, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The inverse of `load`, under the same names on disk."""
        if unit.converter is None:
            return {unit.sources[0][1]: tensors[unit.target]}
        reverse, first = unit.converter.reverse_transform(), None
        for name in sorted(tensors, key=dot_natural_key):
            renamed, pattern = _matched(name, reverse)
            reverse.add_tensor(first := first or renamed, name, pattern, tensors[name])
        results = _converted(reverse, first or "", self.model)
        made = [(_matched(name, unit.converter)[1], name) for name in sorted(results, key=dot_natural_key)]
        by_pattern = _by_pattern(made)
        return {
            stored: results[name]
            for pattern, names in _by_pattern(unit.sources).items()
            for stored, name in zip(names, by_pattern[pattern], strict=True)
        }

    def targets(self, unit: Unit, listing: Listing) -> dict[str, Tensor]:
        """What `load` would give, on the meta device."""
        try:
            return self.load(unit, lambda name, _: torch.empty(listing[name][1], device="meta"))
        except (RuntimeError, ValueError, IndexError, KeyError) as error:
            raise ConfigError(f"has tensors for {unit.target} that are missing or do not fit: {error}") from None

    def check(self, listing: Listing) -> None:
        """Raises the end of a message, unless the tensors on disk fill the model."""
        filled = set()
        for unit in self.units:
            for name, tensor in self.targets(unit, listing).items():
                wanted, stored = self.state[name], unit.sources[0][1]
                if wanted.is_floating_point() and (
                    odd := [each for _, each in unit.sources if listing[each][0] not in _FLOATS]
                ):
                    raise ConfigError(
                        f"has {odd[0]} as {listing[odd[0]][0]}. Only fp8 and mxfp4, with their scales, are dequantised."
                    )
                if tensor.shape != wanted.shape:
                    what = stored if unit.converter is None else f"tensors such as {stored} that make {name}"
                    raise ConfigError(
                        f"has {what} of shape {list(tensor.shape)}, but its config.json calls for {list(wanted.shape)}."
                    )
                filled.add(self.state[name])
        optional = self.model._keys_to_ignore_on_load_missing or ()
        buffers = set(self.model.buffers())
        for name, tensor in self.state.items():
            if tensor not in filled and not (tensor in buffers and any(re.search(each, name) for each in optional)):
                raise ConfigError(f"lacks the tensor {name}, which its config.json calls for.")

    def stored_twice(self) -> Iterator[tuple[str, str]]:
        """Pairs of names on disk for one tied weight."""
        first: dict[Tensor, str] = {}
        for unit in sorted(self.units, key=lambda unit: unit.target.endswith("head.weight")):
            if (twin := first.setdefault(self.state[unit.target], name := unit.sources[0][1])) != name:
                yield name, twin

    def by_part(self, blocks: Collection[str]) -> dict[str, list[Unit]]:
        """By the name of their block, or "" for the rest."""
        parts = defaultdict(list)
        for unit in self.units:
            parts[next((name for name in blocks if unit.target.startswith(f"{name}.")), "")].append(unit)
        return parts


def whole_state(model: Any) -> dict[str, Tensor]:
    """A tied weight is the same object under each of its names."""
    return {name: each for name, each in model.state_dict(keep_vars=True).items() if not name.endswith(_OURS)}


def first_names(state: Mapping[str, Tensor]) -> dict[str, str]:
    """For each name, the first one of its tensor, under which a checkpoint has it."""
    first: dict[Tensor, str] = {}
    return {name: first.setdefault(tensor, name) for name, tensor in state.items()}


def as_published(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Under the names that the model was loaded from, or else those that the family's checkpoints have."""
    return revert_weight_conversion(model, tensors)


def usual_listing(model: Any, dtype: str) -> Listing:
    """What the family's own checkpoints would hold for a model on the meta device."""
    state = whole_state(model)
    tensors = as_published(model, {name: state[name] for name in first_names(state).values()})
    return {name: (dtype if each.is_floating_point() else "I64", list(each.shape)) for name, each in tensors.items()}


def _matched(name: str, converter: Any) -> tuple[str, str]:
    """The new name and the pattern. A submodel's converter may have been taken for the whole model's equal one."""
    renamed, pattern = apply_converters(name, [converter])
    return renamed, pattern or converter.source_patterns[0]


def _by_pattern(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    grouped = defaultdict(list)
    for pattern, name in pairs:
        grouped[pattern].append(name)
    return grouped


def _converted(converter: Any, name: str, model: Any) -> dict[str, Tensor]:
    results = converter.convert(name, model=model, config=model.config)
    return {name: each[0] if isinstance(each, list) else each for name, each in results.items()}
