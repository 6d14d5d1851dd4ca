"""Cuts a model down to one pipeline stage, from outside. Its forward and its parameters' names stay as they are.

The other stages' blocks become hollow: they hold nothing and pass the stream on. The one before the stage's own
receives it, and the one after sends it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from raymoe.model.interface import blocks_of
from raymoe.parallel.mesh import Layout
from raymoe.parallel.pipeline import Stage, stage_of


def cut(model: Any, layout: Layout, own: range) -> None:
    """While the model is on the meta device. `model.ends` are its embedding and its head, which may be one."""
    stage, blocks, (embedding, head) = Stage(layout), blocks_of(model), model.ends
    stand_ins = relay(len(blocks), own, stage.receive, stage.send)
    for at, forward in stand_ins.items():
        _unregister(blocks[at])
        vars(blocks[at]).update(forward=forward, branches=())
    tied, tables = embedding.weight is head.weight, {embedding.weight, head.weight}
    held = {embedding.weight} if own.start == 0 else {head.weight} if own.stop == len(blocks) else set()
    for module in model.modules():
        if getattr(module, "weight", None) in tables - held:
            _unregister(module, "weight")
    if own.stop < len(blocks):
        head.forward = lambda x: x.new_zeros(*x.shape[:-1], len(head.weight))
    inside = tables | {each for block in blocks for each in block.parameters()}
    # The rest is small, such as the last norm. Any stage may read it.
    groups = {name: layout.pipeline_group for name, each in model.named_parameters() if each not in inside}
    groups |= {name: layout.ends_group for name, each in model.named_parameters() if tied and each in tables}
    stage.shared = {name: group for name, group in groups.items() if group is not None}
    vars(model)["pipeline_stage"] = stage


def relay(
    blocks: int, own: range, receive: Callable[[Tensor], Tensor], send: Callable[[Tensor], None]
) -> dict[int, Callable[..., Tensor]]:
    """The forward of each block that is not among the `own`."""

    def hollow(at: int, stream: Tensor, *_: object, **__: object) -> Tensor:
        if at == own.start - 1:
            return receive(stream)
        if at == own.stop:
            send(stream)
        return stream.detach()

    return {at: functools.partial(hollow, at) for at in range(blocks) if at not in own}


def absent_tables(model: nn.Module) -> dict[str, nn.Module]:
    """The embedding or the head, by the name of its weight, where only another stage has that."""
    return (
        {f"{path}.weight": each for path, each in model.named_modules() if "weight" in vars(each)}
        if stage_of(model)
        else {}
    )


def zero_absent_tables(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Once the rest has its values. They take no memory, and what is looked up in them is never read."""
    for module in absent_tables(model).values():
        vars(module)["weight"] = torch.zeros((), device=device, dtype=dtype).expand(vars(module)["weight"].shape)


def is_hollow(block: nn.Module) -> bool:
    return vars(block).get("branches") == ()


def _unregister(module: nn.Module, *names: str) -> None:
    """The model's code still finds them as attributes, but they are no longer part of it."""
    parts = *module.named_children(), *module.named_parameters(recurse=False), *module.named_buffers(recurse=False)
    for name in names or [name for name, _ in parts]:
        part = getattr(module, name)
        delattr(module, name)
        vars(module)[name] = part
