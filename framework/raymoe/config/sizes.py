"""A model's parameter shapes, described without torch, and the sizes that follow from them.

`describe` is held to the real modules by a test. A router of your own counts as the built-in one.
"""

import itertools
import math
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

from raymoe.config.lora import factor_names
from raymoe.config.model import ModelConfig
from raymoe.config.run import Config
from raymoe.config.tuning import Matrix, Shapes, Tuning, tables, tuning_of


@dataclass(frozen=True, eq=False)
class Part:
    """The parameters of one residual branch, or of what lies outside the blocks, by how a token uses them."""

    kind: Literal["attention", "mlp", "moe", "outer"]
    matrices: Shapes  # multiply every token
    others: Shapes  # cost no matmul to speak of: norms, the depth gate and an embedding that is only looked up
    experts: Shapes = field(default_factory=dict)  # stacked along the first axis
    adaptable: dict[str, Matrix] = field(default_factory=dict)

    @cached_property
    def matrix_size(self) -> int:
        return _count(self.matrices)

    @cached_property
    def dense_size(self) -> int:
        return self.matrix_size + _count(self.others)

    @cached_property
    def expert_size(self) -> int:
        return _count(self.experts)


@dataclass(frozen=True)
class Sizes:
    dense: int  # parameters that every worker has, unless they are sharded
    experts: int
    active: int  # parameters that one token uses
    flops_per_token: int  # of the matmuls, forward and backward, with no drop, skip or recomputation

    @property
    def total(self) -> int:
        return self.dense + self.experts


class Counts(NamedTuple):
    dense: int
    experts: int


class Tuned(NamedTuple):
    """What freezing and LoRA make of a model's parameters."""

    held: Counts  # with LoRA's factors
    trained: Counts
    narrow: Counts  # that are held in bf16
    kinds: set[str]  # of the model's own that train: `dense`, `experts`, and the `head`
    flops_per_token: int
    tables: int  # the trained parameters outside the blocks


class Heads(NamedTuple):
    queries: int
    shared: int  # of keys, and of values
    features: int  # of a key and a value together

    def swapped(self, context: int) -> int:
        """A token's queries, keys, values and results. Too few keys for the workers are repeated."""
        return (self.queries + math.lcm(self.shared, context)) * self.features


@dataclass(frozen=True)
class Architecture:
    outer: Part  # the embedding, the final norm and the head
    branches: dict[str, Part]  # by module name, in the order of forward. Layers that are alike share a part
    experts: int
    top_k: int
    attention_flops: int  # of the mean layer's scores and mixing, for one token in forward
    heads: Heads

    @cached_property
    def blocks(self) -> list[list[str]]:
        """The names of each one's branches."""
        return [[*names] for _, names in itertools.groupby(self.branches, lambda name: re.findall(r"\.\d+", name)[0])]

    def stage(self, own: range, model: ModelConfig) -> "Architecture":
        """What a pipeline's stage holds."""
        if len(own) == len(self.blocks):
            return self
        head, others = self.outer.matrices, self.outer.others
        embedding = head if model.tie_embeddings else {name: others[name] for name in tables(others, model.vocab)}
        others = {name: shape for name, shape in others.items() if name not in embedding}
        outer = Part(
            "outer", head if own.stop == len(self.blocks) else {}, others | (embedding if own.start == 0 else {})
        )
        branches = {name: self.branches[name] for at in own for name in self.blocks[at]}
        return replace(self, outer=outer, branches=branches)

    def shapes(self) -> Shapes:
        """Of every parameter, by its name in the model."""
        parts = {"": self.outer} | {f"{name}.": part for name, part in self.branches.items()}
        return {
            prefix + name: shape
            for prefix, part in parts.items()
            for name, shape in (part.matrices | part.others | part.experts).items()
        }

    @cached_property
    def sizes(self) -> Sizes:
        parts = [self.outer, *self.branches.values()]
        dense, experts = sum(part.dense_size for part in parts), sum(part.expert_size for part in parts)
        chosen = experts * self.top_k // self.experts
        attention = self.attention_flops * sum(part.kind == "attention" for part in parts)
        forward = 2 * (sum(part.matrix_size for part in parts) + chosen) + attention
        return Sizes(dense, experts, dense + chosen, 3 * forward)

    def tuning(self, config: Config) -> Tuning:
        matrices = {f"{name}.{each}": it for name, part in self.branches.items() for each, it in part.adaptable.items()}
        return tuning_of(config, self.shapes(), matrices)

    def tuned(self, config: Config, whole: Tuning | None = None) -> Tuned:
        """A stage needs the tuning of the `whole` model, in which every pattern has its match."""
        tuning, own = whole or self.tuning(config), self.shapes()
        factors = {each: tuning.factors[each] for name in own if name in tuning.adapted for each in factor_names(name)}
        tuning = Tuning(tuning.adapted, factors, tuning.frozen & {*own, *factors}, tuning.narrow & own.keys())
        shapes, parts = own | factors, self.branches.items()
        stacks = {f"{name}.{each}" for name, part in parts for each in part.experts}
        stacks |= {factor for name in stacks for factor in factor_names(name)} & tuning.factors.keys()
        multiplied = {*self.outer.matrices, *(f"{name}.{each}" for name, part in parts for each in part.matrices)}

        def counts(names: set[str]) -> Counts:
            return Counts(*(_count({name: shapes[name] for name in each}) for each in (names - stacks, names & stacks)))

        def flops(names: set[str]) -> int:
            dense, experts = counts(names & (multiplied | stacks | tuning.factors.keys()))
            return 2 * (dense + experts * self.top_k // self.experts)

        learning = shapes.keys() - tuning.frozen
        kinds = {
            "experts" if name in stacks else "head" if name in self.outer.matrices else "dense"
            for name in learning - tuning.factors.keys()
        }
        per_token = self.sizes.flops_per_token + 3 * flops(set(tuning.factors)) - flops(tuning.frozen)
        outside = counts(learning & {*self.outer.matrices, *self.outer.others}).dense
        return Tuned(counts(set(shapes)), counts(learning), counts(tuning.narrow), kinds, per_token, outside)


def sizes(model: ModelConfig) -> Sizes:
    return describe(model).sizes


def describe(model: ModelConfig) -> Architecture:
    """raymoe's own decoder."""
    attention, mlp, moe = _attention(model), _mlp(model), _moe(model)
    branches = {}
    for layer in range(model.layers):
        branches[f"blocks.{layer}.attention"] = attention
        branches[f"blocks.{layer}.mlp"] = mlp if layer < model.dense_layers else moe
    flops = 2 * model.heads * model.head_width * model.seq_len  # two matmuls over the causal half of the square
    heads = Heads(model.heads, model.key_value_heads, 2 * model.head_width)
    return Architecture(_outer(model), branches, model.moe.experts, model.moe.top_k, flops, heads)


def _outer(model: ModelConfig) -> Part:
    table, norm = (model.vocab, model.width), (model.width,)
    if model.tie_embeddings:
        return Part("outer", {"embedding.weight": table}, {"norm.weight": norm})
    return Part("outer", {"head.weight": table}, {"embedding.weight": table, "norm.weight": norm})


def _attention(model: ModelConfig) -> Part:
    queries, keys = model.heads * model.head_width, model.key_value_heads * model.head_width
    norms: Shapes = {"norm.weight": (model.width,)}
    if model.qk_norm != "none":
        norms["q_norm.weight"] = (queries if model.qk_norm == "full" else model.head_width,)
        norms["k_norm.weight"] = (keys if model.qk_norm == "full" else model.head_width,)
    matrices: Shapes = {"qkv.weight": (queries + 2 * keys, model.width), "out.weight": (model.width, queries)}
    return Part("attention", matrices, norms, adaptable=dict.fromkeys(matrices, Matrix("attention")))


def _mlp(model: ModelConfig) -> Part:
    matrices = _swiglu("", model.width, model.mlp_hidden)
    return Part("mlp", matrices, {"norm.weight": (model.width,)}, adaptable=dict.fromkeys(matrices, Matrix("mlp")))


def _moe(model: ModelConfig) -> Part:
    width, moe = model.width, model.moe
    matrices: Shapes = {"moe.router.weight": (moe.experts, width)}
    if moe.shared:
        matrices |= _swiglu("moe.shared.", width, moe.shared * moe.hidden)
    others: Shapes = {"norm.weight": (width,)}
    if model.depth.skip:
        others |= {"gate.weight": (1, width), "gate.bias": (1,)}
    experts: Shapes = {
        "moe.experts.w_in": (moe.experts, 2 * moe.hidden, width),
        "moe.experts.w_out": (moe.experts, width, moe.hidden),
    }
    shared = {name: Matrix("mlp") for name in matrices if ".shared." in name and min(matrices[name]) > 1}
    return Part("moe", matrices, others, experts, dict.fromkeys(experts, Matrix("experts")) | shared)


def _swiglu(prefix: str, width: int, hidden: int) -> Shapes:
    return {f"{prefix}up.weight": (2 * hidden, width), f"{prefix}out.weight": (width, hidden)}


def _count(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))
