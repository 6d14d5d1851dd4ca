"""Which parameters train, which stay in bf16, and which get LoRA's factors: from names and shapes alone."""

import difflib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from raymoe.config.errors import ConfigError
from raymoe.config.lora import KINDS, LoraConfig, factor_names
from raymoe.config.run import Config

Shapes = dict[str, tuple[int, ...]]  # by parameter name


class Matrix(NamedTuple):
    """A block's plain projection, or a stack of the experts' ones. A router is none."""

    kind: str  # one of KINDS
    may_narrow: bool = True  # whether its module computes in the input's type with a weight in bf16
    is_transposed: bool = False


@dataclass(frozen=True)
class Tuning:
    adapted: dict[str, Matrix]
    factors: Shapes
    frozen: set[str]  # of the parameters and the factors
    narrow: set[str]


def tuning_of(config: Config, shapes: Shapes, matrices: Mapping[str, Matrix]) -> Tuning:
    lora, adapted = config.lora, {}
    factors: Shapes = {}
    learning = set(shapes)
    if lora.rank:
        adapted = _targets(lora, matrices, has_experts=any(".experts." in name for name in shapes))
        for name, matrix in adapted.items():
            *stack, rows, columns = shapes[name]
            outputs, inputs = (columns, rows) if matrix.is_transposed else (rows, columns)
            a, b = factor_names(name)
            factors |= {a: (*stack, lora.rank, inputs), b: (*stack, outputs, lora.rank)}
        learning = _matching("lora.unfrozen", lora.unfrozen, shapes) | set(factors)
        learning |= tables(shapes, config.model.vocab) if config.data.new_tokens else set()
    learning -= _matching("train.freeze", config.train.freeze, learning, " that trains" if lora.rank else "")
    if not learning and config.train.freeze:
        raise ConfigError("train.freeze matches every parameter, so there is nothing to train.")
    frozen = {*shapes, *factors} - learning
    may_narrow = {name for name, matrix in matrices.items() if matrix.may_narrow}
    return Tuning(adapted, factors, frozen, frozen & may_narrow if config.train.frozen_precision == "bf16" else set())


def tables(shapes: Shapes, vocab: int) -> set[str]:
    """What lies outside the blocks and has a row for each token."""
    return {name for name, shape in shapes.items() if shape[:1] == (vocab,) and not re.search(r"\.\d+\.", name)}


def _targets(lora: LoraConfig, matrices: Mapping[str, Matrix], has_experts: bool) -> dict[str, Matrix]:
    present = [kind for kind in KINDS if any(matrix.kind == kind for matrix in matrices.values())]
    chosen: set[str] = set()
    for target in lora.targets or [*present, *["experts"] * has_experts] or KINDS:
        found = {
            name
            for name, matrix in matrices.items()
            if (matrix.kind == target if target in KINDS else _ends_with(name, target))
        }
        if not found:
            ends = dict.fromkeys(re.sub(r".*?\.\d+\.|\.weight$", "", name) for name in matrices)
            raise ConfigError(
                f"lora.targets {'has' if lora.targets else 'by default has'} {target}, which matches no matrix that can"
                f" take an update. This model's blocks have {', '.join([*present, *ends]) or 'none'}."
            )
        chosen |= found
    return {name: matrix for name, matrix in matrices.items() if name in chosen}


def _ends_with(name: str, glob: str) -> bool:
    return any(fnmatchcase(f".{each}", f"*.{glob}") for each in (name, name.removesuffix(".weight")))


def _matching(key: str, patterns: list[str] | None, names: Collection[str], which: str = "") -> set[str]:
    found: set[str] = set()
    for pattern in patterns or ():
        if not (matches := {name for name in names if fnmatchcase(name, pattern)}):
            like = [*difflib.get_close_matches(pattern, names, cutoff=0), *names][0]
            raise ConfigError(f"{key} has {pattern}, which matches no parameter{which}. One is named {like}.")
        found |= matches
    return found
