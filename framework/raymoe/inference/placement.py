"""Spreads the blocks of a model that one GPU cannot hold over all that the machine has. They run one after another."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from raymoe.model.interface import branches_of
from raymoe.torch_private import pytree

FILLED = 0.8  # of a GPU's free memory. The rest is for activations


def homes(sizes: Sequence[int], others: int, first: torch.device) -> list[torch.device] | None:
    """Each block's device, from their bytes and those of all else, which stays on the `first`. None if too few."""
    if first.type != "cuda":
        return [first] * len(sizes)
    rest = (torch.device("cuda", index) for index in range(torch.cuda.device_count()) if index != (first.index or 0))
    device, room, found = first, FILLED * torch.cuda.mem_get_info(first)[0] - others, []
    for size in sizes:
        while size > room:
            if (device := next(rest, first)) == first:
                return None
            room = FILLED * torch.cuda.mem_get_info(device)[0]
        found.append(device)
        room -= size
    return found


def move_block(block: nn.Module, home: torch.device, first: torch.device) -> None:
    """Its inputs follow it, and its results come back."""

    def moved(nest: Any, device: torch.device) -> Any:
        return pytree.tree_map_only(Tensor, lambda each: each.to(device), nest)

    if home != first:
        for branch in branches_of(block.to(home)):
            branch.register_forward_pre_hook(lambda _, *call: moved(call, home), with_kwargs=True)
            branch.register_forward_hook(lambda _, __, result: moved(result, first))
