"""Muon (Jordan et al., 2024) for the matrices, scaled as in Moonlight so that AdamW's rate and decay carry over."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from raymoe.config import Config
from raymoe.config.hardware import MUON_BATCH
from raymoe.model.interface import blocks_of, moe_layers
from raymoe.moe.experts import RoutedExperts
from raymoe.parallel.mesh import Layout, part_like, sharded_like
from raymoe.parallel.meter import Meter

NEWTON_SCHULZ, ITERATIONS = (3.4445, -4.7750, 2.0315), 5
ADAM_RMS = 0.2  # of a typical AdamW update


class Matrices(NamedTuple):
    """How a parameter holds its matrices."""

    parameter: Any
    views: Callable[[Tensor], list[Tensor]]  # of a tensor of its shape, each [matrices, rows, columns]
    group: ProcessGroup | None  # the workers that have the same ones, and so share the work


def find_matrices(model: nn.Module, config: Config, layout: Layout) -> dict[str, Matrices]:
    """By parameter name. Embeddings, the head, norms, biases and convolutions are none."""
    inside = {each for block in blocks_of(model) for each in block.parameters()}
    stacks = {each: layer.experts for layer in moe_layers(model) for each in layer.experts.parameters()}
    found = {}
    for name, parameter in model.named_parameters():
        path, _, local = name.rpartition(".")
        module, experts = model.get_submodule(path), stacks.get(parameter)
        if experts is not None:
            if parameter.dim() == 3 or (parameter.dim() == 2 and len(parameter) > len(experts.ids)):
                found[name] = Matrices(parameter, functools.partial(_of_experts, experts, local), layout.replica_group)
            continue
        is_table = isinstance(module, nn.Embedding) or (
            parameter not in inside and config.model.vocab in parameter.shape[:1]
        )
        if parameter.dim() == 2 and min(parameter.shape) > 1 and not is_table:
            rows = [len(parameter) // 2] * 2 if name.endswith("gate_up_proj.weight") else [len(parameter)]
            rows = getattr(module, "parts", rows) if local == "weight" else rows
            found[name] = Matrices(parameter, functools.partial(_of_rows, rows), layout.stage_group)
    return found


def _of_rows(rows: list[int], tensor: Tensor) -> list[Tensor]:
    return [part[None] for part in tensor.split(rows)]


def _of_experts(experts: RoutedExperts, name: str, stack: Tensor) -> list[Tensor]:
    stack = stack.view(len(experts.ids), -1, stack.shape[-1])
    if name != experts.projections.get("in") or not getattr(experts, "has_gate", True):
        return [stack]
    stack = stack.mT if experts.is_transposed else stack
    return [*stack.chunk(2, dim=1)] if getattr(experts, "is_concatenated", True) else [stack[:, ::2], stack[:, 1::2]]


def orthogonalized(x: Tensor, least_norm: float) -> Tensor:
    """Brings the singular values of each of [N, rows, columns] near to 1. It has no more rows than columns."""
    a, b, c = NEWTON_SCHULZ
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=least_norm)
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon:
    """`group` has this worker's parts of the `matrices`, which FSDP may have cut. `adam` takes all the rest."""

    def __init__(
        self, group: dict[str, Any], matrices: dict[str, Matrices], adam: Any, config: Config, meter: Meter
    ) -> None:
        self._group, self._adam, self._optim, self._meter = group, adam, config.optim, meter
        self._matrices = {
            part: matrices[name] for name, part in zip(group["param_names"], group["params"], strict=True)
        }
        self._in_bf16 = config.train.precision in ("auto", "bf16")  # on a GPU
        self.param_groups = [group, *adam.param_groups]
        self.state = {part: {"momentum": torch.zeros_like(part)} for part in self._matrices} | adam.state

    @torch.no_grad()
    def step(self) -> None:
        self._adam.step()
        lr, decay = self._group["lr"], self._group["weight_decay"]
        for group, parts in self._batches():
            updates = [self._direction(part) for part in parts]
            by_shape = defaultdict(list)
            for part, update in zip(parts, updates, strict=True):
                for view in self._matrices[part].views(update):
                    wide = view.mT if view.shape[1] > view.shape[2] else view
                    by_shape[wide.shape[1:]].append(wide)
            for views in by_shape.values():
                self._orthogonalize_(views, group)
            for part, update in zip(parts, updates, strict=True):
                part.mul_(1 - lr * decay).add_(part_like(update, self._matrices[part].parameter), alpha=-lr)

    def _batches(self) -> Iterator[tuple[ProcessGroup | None, list[Tensor]]]:
        """Large enough to share out, and small enough that their copies cost little memory."""
        filling: dict[ProcessGroup | None, list[Tensor]] = defaultdict(list)
        for part, matrices in self._matrices.items():
            filling[matrices.group].append(part)
            if sum(self._matrices[each].parameter.numel() for each in filling[matrices.group]) >= MUON_BATCH:
                yield matrices.group, filling.pop(matrices.group)
        yield from filling.items()

    def _direction(self, part: Tensor) -> Tensor:
        """Nesterov's, and whole."""
        assert part.grad is not None
        beta, momentum, like = self._optim.momentum, self.state[part]["momentum"], self._matrices[part].parameter
        torch.add(part.grad, momentum, alpha=beta, out=momentum)
        direction = torch.add(part.grad, momentum, alpha=beta)
        direction = direction.bfloat16() if self._in_bf16 and direction.is_cuda else direction
        return sharded_like(direction, like).full_tensor().contiguous() if hasattr(like, "to_local") else direction

    def _orthogonalize_(self, views: list[Tensor], group: ProcessGroup | None) -> None:
        stack, (workers, rank) = torch.cat(views), (group.size(), group.rank()) if group else (1, 0)
        shares, (_, rows, columns) = stack.tensor_split(workers), stack.shape
        at_once = len(stack) if stack.is_cuda else max(1, 2**17 // (rows * columns))  # what stays in a CPU's cache
        for some in shares[rank].split(at_once):
            torch.mul(orthogonalized(some, self._optim.eps), ADAM_RMS * columns**0.5, out=some)
        if group is not None:
            self._meter.gradient_bytes += shares[rank].nbytes * (workers - 1)
            sent = [(owner, share) for owner, share in enumerate(shares) if len(share)]
            with self._meter.timing("gradient_sync"):
                for work in [dist.broadcast(each, group=group, group_src=at, async_op=True) for at, each in sent]:
                    work.wait()
        for view, result in zip(views, stack.split([len(each) for each in views]), strict=True):
            view.copy_(result)
