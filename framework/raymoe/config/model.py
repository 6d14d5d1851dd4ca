"""The keys that describe a model."""

import math
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, ClassVar

from raymoe.config.errors import ConfigError
from raymoe.config.keys import Role, Section, Unset, auto_key, key, target_key
from raymoe.config.moe import MoEConfig


@dataclass
class DepthConfig(Section):
    prefix: ClassVar[str] = "model.depth."
    role: ClassVar[Role] = Role.WEIGHTS

    skip: float = key(
        0.0, "Share of tokens that a learned gate should send past each MoE. 0 builds no gate.", at_least=0, below=1
    )
    loss_weight: float = key(
        1.0, "Weight of each layer's loss that holds the gate to that share.", at_least=0, role=Role.FIXED
    )


@dataclass
class ModelConfig(Section):
    prefix: ClassVar[str] = "model."
    role: ClassVar[Role] = Role.WEIGHTS

    init_from: str | None = key(
        None,
        "A Hugging Face folder, `ID` or `ID@REVISION` to start from, which sets the shapes: any causal MoE that"
        " `transformers` has, or a dense model, which is upcycled to `moe.experts` copies of each MLP.",
        role=Role.FIXED,
    )
    implementation: str = auto_key(
        "raymoe",
        "Whose code runs `init_from`. `auto` is our decoder where it can hold the source, and else `transformers`.",
        choices=("auto", "raymoe", "transformers"),
    )
    pretrained: bool = key(
        True, "`false` takes only the architecture of `init_from`, and draws the weights.", role=Role.FIXED
    )
    layers: int = key(4, "Blocks, each of attention and then a MoE or a dense MLP.", at_least=1, at_most=1024)
    width: int = key(128, "Width of the residual stream.", at_least=1)
    heads: int = key(4, "Query heads.", at_least=1)
    kv_heads: int | None = key(None, "Key and value heads. `null` is `heads`.", at_least=1)
    head_dim: int | None = key(None, "Width of one head. `null` is `width / heads`.", at_least=2)
    seq_len: int = key(
        Unset(128),
        "Tokens in one sequence. For conversations, the default gives way to a length that fits 99% of them.",
        at_least=1,
        at_most=10**8,
        role=Role.FIXED,
    )
    vocab: int = key(256, "Rows of the embedding. The default gives way to `init_from` or the tokenizer.", at_least=2)
    tie_embeddings: bool = key(False, "Uses the embedding as the output projection.")
    qk_norm: str = key(
        "head",
        "RMSNorm of queries and keys: over each head (Qwen3-MoE), over all heads (OLMoE), or none (Mixtral).",
        choices=("head", "full", "none"),
    )
    rope_theta: float = key(10_000.0, "Base of the rotary position frequencies.", above=0)
    norm_eps: float = key(1e-6, "Epsilon of every RMSNorm.", above=0)
    dropout: float = key(
        0.0, "Dropout on each branch's output. Its masks depend on the layout.", at_least=0, below=1, role=Role.FIXED
    )
    dense_layers: int = key(0, "How many leading blocks have a dense MLP in place of a MoE.", at_least=0)
    dense_hidden: int | None = key(
        None, "Inner width of a dense MLP. `null` is that of a token's experts together.", at_least=1
    )
    stream: str = key("single", "The usual residual, or two invertible streams.", choices=("single", "coupled"))
    memory: str = key(
        "store",
        "Where backward gets activations. Never changes the result. `reversible` needs `stream=coupled`.",
        choices=("store", "recompute", "reversible"),
        role=Role.NEUTRAL,
    )
    recompute: str = key(
        "both", "What `memory=recompute` runs again.", choices=("both", "attention", "experts"), role=Role.NEUTRAL
    )
    keep_delivered: bool = key(
        False,
        "With `memory=recompute`, keeps what the all-to-all delivered, so that it is not sent again.",
        role=Role.NEUTRAL,
    )
    layer_drop: float = key(
        0.0, "Chance that a block is skipped in a training step.", at_least=0, below=1, role=Role.FIXED
    )
    custom: dict[str, Any] | None = target_key(
        "Your own model: `_target_` names what builds it, and further keys are its arguments. It is also given the"
        " `model` keys that its signature names."
    )
    moe: MoEConfig = field(default_factory=MoEConfig)
    depth: DepthConfig = field(default_factory=DepthConfig)

    @property
    def starts_pretrained(self) -> bool:
        return bool(self.init_from and self.pretrained)

    @property
    def is_decoder(self) -> bool:
        """Whether it is our own."""
        return not self.custom and self.implementation != "transformers"

    @property
    def key_value_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.width // self.heads

    @property
    def mlp_hidden(self) -> int:
        return self.dense_hidden or self.moe.active_hidden

    @property
    def moe_layers(self) -> int:
        return self.layers - self.dense_layers

    @property
    def is_random(self) -> bool:
        """Whether a forward in training may draw random numbers."""
        return bool(self.dropout or (self.moe_layers and (self.moe.noise or self.moe.router)))

    @property
    def capacity(self) -> int | None:
        """Slots that an expert has for each sequence. Never from the batch, which would let pads or the future in."""
        if self.moe.capacity_factor is None:
            return None
        factor = Fraction(str(self.moe.capacity_factor))  # in floats, 1.1 * 50 rounds up to 56
        return max(1, math.ceil(factor * self.moe.top_k * self.seq_len / self.moe.experts))

    def check_together(self) -> None:
        if self.custom and self.init_from:
            raise ConfigError("model.init_from and model.custom both say what the model is. Leave one out.")
        if not self.init_from and (self.implementation == "transformers" or not self.pretrained):
            given = "model.implementation=transformers" if self.pretrained else "model.pretrained=false"
            raise ConfigError(f"{given} needs model.init_from, which names the architecture.")
        if self.head_dim is None and self.is_decoder and self.width % self.heads:
            raise ConfigError(
                f"model.width={self.width} does not divide by model.heads={self.heads}."
                " Change either, or set model.head_dim."
            )
        if self.head_width % 2 and self.is_decoder:
            raise ConfigError(
                f"A head is {self.head_width} wide, but rotary positions need an even width."
                " Change model.width, model.heads or model.head_dim."
            )
        if self.heads % self.key_value_heads:
            raise ConfigError(f"model.heads={self.heads} does not divide by model.kv_heads={self.kv_heads}.")
        if self.dense_layers > self.layers:
            raise ConfigError(f"model.dense_layers={self.dense_layers} is above model.layers={self.layers}.")
        if self.memory == "reversible" and self.stream != "coupled":
            raise ConfigError("model.memory=reversible needs model.stream=coupled: a single stream has no inverse.")
        if self.keep_delivered and self.memory != "recompute":
            raise ConfigError(f"model.keep_delivered=true needs model.memory=recompute, not {self.memory}.")
        if self.recompute != "both" and self.memory != "recompute":
            raise ConfigError(f"model.recompute={self.recompute} needs model.memory=recompute, not {self.memory}.")
        if self.depth.skip and not self.moe_layers:
            raise ConfigError(f"model.depth.skip={self.depth.skip} needs a MoE to skip, but every block is dense.")
