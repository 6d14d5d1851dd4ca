"""What the trainer asks of any model. docs/extending.md says it from the user's side."""

import re
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from raymoe.config.tuning import Matrix
from raymoe.moe.experts import RoutedExperts
from raymoe.moe.layer import MoELayer
from raymoe.ops.linear import Linear


class ModelOutput(NamedTuple):
    """A model may return `ModelOutput(hidden, head)` in place of logits. A loss gets one, and may read its `logits`.

    With a `head` that is an `nn.Linear` with no bias or an `nn.Embedding`, our loss never holds all logits at once.
    """

    hidden: Tensor  # [B, L, D], or the logits themselves where there is no head
    head: nn.Module | None = None  # the output projection, or the embedding that it is tied to

    @property
    def head_weight(self) -> Tensor | None:
        """[vocab, D], where the logits are nothing but the product with it."""
        plain = type(self.head) in (nn.Linear, nn.Embedding) and getattr(self.head, "bias", None) is None
        return self.head.weight if plain else None  # type: ignore[union-attr, return-value]

    @property
    def logits(self) -> Tensor:
        if isinstance(self.head, nn.Embedding):
            return F.linear(self.hidden, self.head.weight)
        return self.hidden if self.head is None else self.head(self.hidden)


def blocks_of(model: nn.Module) -> list[nn.Module]:
    return list(getattr(model, "blocks", ()))


def branches_of(block: nn.Module) -> list[nn.Module]:
    """What is sharded or recomputed as one: the children that a block names as its `branches`, or else all of it."""
    return [block.get_submodule(name) for name in getattr(block, "branches", [""])]


def unused_parameters(model: nn.Module, step: int) -> set[Tensor]:
    """Those that the model says no worker uses in that step."""
    return getattr(model, "unused_parameters", lambda step: set())(step)


def moe_layers(model: nn.Module) -> dict[MoELayer, int]:
    """Each with its number in the metrics: that of its block, where no block has two, or else its own."""
    layers = [module for module in model.modules() if isinstance(module, MoELayer)]
    homes = {part: index for index, block in enumerate(blocks_of(model)) for part in block.modules()}
    by_block = {layer: homes[layer] for layer in layers if layer in homes}
    return by_block if len({*by_block.values()}) == len(layers) else {layer: at for at, layer in enumerate(layers)}


def adaptable_matrices(model: nn.Module) -> dict[str, Matrix]:
    """By the names of their parameters. A subclass of `nn.Linear` may compute anything, so is left out."""
    inside = {module for block in blocks_of(model) for module in block.modules()}
    inside -= {module for layer in moe_layers(model) for module in layer.chooser.modules()}
    # Mamba's kernels read the later projections' weights, and would miss an update. PEFT loses a convolution's.
    for mixer in [module for module in inside if re.search("Mamba.*Mixer|MambaLayer|Conv", type(module).__name__)]:
        inside -= {child for name, child in mixer.named_children() if name != "in_proj"}
    found: dict[str, Matrix] = {}
    for path, module in model.named_modules():
        if module in inside and isinstance(module, RoutedExperts):
            found |= {
                f"{path}.{name}": Matrix("experts", True, module.is_transposed) for name in module.projections.values()
            }
        elif (
            module in inside
            and (type(module) is nn.Linear or isinstance(module, Linear))
            and min(module.weight.shape) > 1
        ):
            local = re.sub(r".*?\.\d+\.", "", path, count=1)
            is_mlp = re.search(r"mlp|feed_forward|ffn|shared|moe|(up|down)_proj", local) and "att" not in local
            may_narrow = isinstance(module, Linear) and not getattr(model, "reads_weights", False)
            found[f"{path}.weight"] = Matrix("mlp" if is_mlp else "attention", may_narrow)
    return found
