"""The names of tensors in a checkpoint. They are a format: a module that moves or is renamed keeps its name here."""

from torch import nn

from raymoe.model.block import Block
from raymoe.model.decoder import Decoder
from raymoe.model.feed_forward import DenseBranch


def stored_names(model: Decoder) -> dict[str, str]:
    """For each parameter and buffer, by its name in the model. One that is not ours is stored under its own."""
    parts: dict[str, nn.Module | None] = {"embedding": model.embedding, "norm": model.norm, "head": model.head}
    for layer, block in enumerate(model.blocks):
        assert isinstance(block, Block)
        parts |= {f"blocks.{layer}.{name}": part for name, part in _block_parts(block).items()}
    stored = {
        id(tensor): f"{prefix}.{name}"
        for prefix, part in parts.items()
        if part is not None
        for name, tensor in (*part.named_parameters(), *part.named_buffers())
    }
    return {name: stored.get(id(tensor), name) for name, tensor in (*model.named_parameters(), *model.named_buffers())}


def _block_parts(block: Block) -> dict[str, nn.Module | None]:
    attention, mlp = block.attention, block.mlp
    parts: dict[str, nn.Module | None] = {
        "attention.norm": attention.norm,
        "attention.qkv": attention.qkv,
        "attention.out": attention.out,
        "mlp.norm": mlp.norm,
    }
    if attention.qk_norm != "none":
        parts |= {"attention.q_norm": attention.q_norm, "attention.k_norm": attention.k_norm}
    if isinstance(mlp, DenseBranch):
        return parts | {"mlp.up": mlp.up, "mlp.out": mlp.out}
    moe = mlp.moe
    return parts | {
        "mlp.gate": mlp.gate,
        "mlp.moe.router": moe.router,
        "mlp.moe.experts": moe.experts,
        "mlp.moe.shared": moe.shared,
    }
