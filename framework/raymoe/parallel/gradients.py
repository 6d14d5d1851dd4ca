"""Sums gradients over the workers that hold the same parameter, and clips by their global norm."""

import math
from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from raymoe.parallel.mesh import Layout, expert_parameters, local_part
from raymoe.parallel.meter import Meter
from raymoe.parallel.pipeline import stage_of, stages_holding


@dataclass
class _Bucket:
    group: ProcessGroup
    parameters: list[Tensor] = field(default_factory=list)
    size: int = 0


class GradientSync:
    """Takes the place of DistributedDataParallel, which would average different experts.

    Dense gradients are summed over all workers of a stage, and an expert's over its replicas. Nothing is averaged, so
    divide each worker's loss by the count of the global batch. Every worker must build it: if their weights differ,
    they take those of the first worker that holds them.
    """

    def __init__(self, model: nn.Module, layout: Layout, *, bucket_mb: float = 25.0, overlap: bool = True) -> None:
        for module in model.modules():  # after a forward with no backward, FSDP may still show its gathered copies
            if hasattr(module, "reshard"):
                module.reshard()  # type: ignore[operator]
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._model, self._overlap = model, overlap
        self.meter = Meter()
        experts = expert_parameters(model, layout)
        _agree(model, experts, layout)
        self._meshes = None
        if any(hasattr(parameter, "to_local") for parameter in self._parameters):
            from raymoe.parallel.dtensors import MeshSync

            self._meshes = MeshSync(model, experts, layout)
        self._parameters = [parameter for parameter in self._parameters if not hasattr(parameter, "to_local")]
        self._buckets: list[_Bucket] = []
        filling: dict[tuple[ProcessGroup, torch.dtype], _Bucket] = {}
        # About the order in which backward finishes them. It may never reach what a stage holds only for the others.
        shared = {each for name, each in model.named_parameters() if stages_holding(model, name) > 1}
        for parameter in sorted(self._parameters, key=lambda each: each not in shared)[::-1]:
            group = layout.replica_group if parameter in experts else layout.stage_group
            if group is None:
                continue
            bucket = filling.setdefault((group, parameter.dtype), _Bucket(group))
            bucket.parameters.append(parameter)
            bucket.size += parameter.nbytes
            if bucket.size >= bucket_mb * 2**20:
                self._buckets.append(filling.pop((group, parameter.dtype)))
        self._buckets += filling.values()

    def backward(self, loss: Tensor, *, last: bool = True, unused: Set[Tensor] = frozenset()) -> None:
        """Runs `loss.backward()`. On a step's `last` micro-batch it also sums the gradients, as they become ready.

        A parameter that the step did not use then has a zero gradient, so that an optimizer treats it alike on
        every layout. Nothing is sent, or waited for, for those that all workers name as `unused` in the whole step.
        """
        if stage_of(self._model) and hasattr(self._model, "unshard"):  # FSDP awaits backward at the model's output
            self._model.unshard()  # type: ignore[operator]
        if not last:
            loss.backward()
            return
        used = [_Bucket(bucket.group, [p for p in bucket.parameters if p not in unused]) for bucket in self._buckets]
        buckets = [bucket for bucket in used if bucket.parameters]
        finished: set[Tensor] = set()
        started: list[dist.Work] = []

        def on_finished(parameter: Tensor) -> None:
            finished.add(parameter)
            for bucket in buckets[len(started) :]:  # in one order on every worker
                if not finished.issuperset(bucket.parameters):
                    break
                started.append(self._start(bucket))

        watched = [parameter for bucket in buckets for parameter in bucket.parameters] if self._overlap else []
        hooks = [parameter.register_post_accumulate_grad_hook(on_finished) for parameter in watched]
        try:
            loss.backward()
        finally:
            for hook in hooks:
                hook.remove()
        for parameter in self._parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        started += [self._start(bucket) for bucket in buckets[len(started) :]]
        with self.meter.timing("gradient_sync"):
            for work in started:
                work.wait()
            if self._meshes:
                self._meshes.finish()
        if stage := stage_of(self._model):
            stage.flush()
            stage.sum_shared_gradients(self._model)

    @torch.no_grad()
    def _start(self, bucket: _Bucket) -> dist.Work:
        parameters = bucket.parameters
        flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).reshape(-1) for p in parameters])
        for parameter, part in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
            parameter.grad = part.view_as(parameter)
        size = bucket.group.size()
        self.meter.gradient_bytes += 2 * flat.nbytes * (size - 1) // size  # what a ring sends
        return dist.all_reduce(flat, group=bucket.group, async_op=True)


@torch.no_grad()
def _agree(model: nn.Module, experts: set[Tensor], layout: Layout) -> None:
    """Workers that were seeded alike, as most are, exchange only the sum of each parameter."""
    plain, state = (
        [each for each in tensors if not (hasattr(each, "to_local") or each.is_meta)]
        for tensors in (model.parameters(), model.buffers())
    )
    for group, parameters, buffers in (
        (layout.stage_group, [each for each in plain if each not in experts], state),
        (layout.replica_group, [each for each in plain if each in experts], []),
    ):
        if group is None or not parameters:
            continue
        sums = torch.stack([each.sum(dtype=torch.promote_types(each.dtype, torch.float32)).real for each in parameters])
        bounds = torch.stack([sums, -sums])
        dist.all_reduce(bounds, dist.ReduceOp.MAX, group)
        if not torch.equal(bounds[0], -bounds[1]):
            for tensor in [*parameters, *buffers]:
                first = tensor.contiguous()
                dist.broadcast(first, group=group, group_src=0)
                if not torch.equal(tensor, first):  # an expanded one cannot be written
                    tensor.copy_(first)


@torch.no_grad()
def clip_grad_norm(model: nn.Module, max_norm: float | None, layout: Layout, *, meter: Meter | None = None) -> float:
    """Scales synced gradients down to `max_norm`, and returns their norm before that, equal on every worker.

    A norm that is not finite leaves the gradients alone: skip the update. `max_norm=None` only measures.
    """
    experts = expert_parameters(model, layout)
    held: list[tuple[Any, int]] = [
        (each.grad, (layout.replicas if each in experts else layout.stage_workers) * stages_holding(model, name))
        for name, each in model.named_parameters()
        if each.grad is not None
    ]
    parts: list[tuple[torch.Tensor, float]] = [each for each in held if not hasattr(each[0], "to_local")]
    if spread := [each for each in held if hasattr(each[0], "to_local")]:
        from raymoe.parallel.dtensors import parts_and_copies

        parts += parts_and_copies(spread, layout)
    squares = torch.zeros((), dtype=torch.float64, device=next(model.parameters()).device)
    for copies in sorted({copies for _, copies in parts}):
        squares += torch.stack([_norm(part) for part, each in parts if each == copies]).square().sum() / copies
    # Here the later stages of a pipeline wait for the first to end its backward.
    with (meter or Meter()).timing("pipeline" if layout.pipeline > 1 else "gradient_sync"):
        layout.sum(squares)
    norm = math.sqrt(squares.item())
    if max_norm is not None and max_norm < norm < math.inf:
        for grad, _ in held:
            local_part(grad).mul_(max_norm / norm)
    return norm


def _norm(grad: torch.Tensor) -> torch.Tensor:
    # Row by row first: one long fp32 sum on a CPU loses percents over 10^8 elements.
    rows = torch.linalg.vector_norm(
        torch.atleast_1d(grad), dim=-1, dtype=torch.promote_types(grad.dtype, torch.float32)
    )
    return torch.linalg.vector_norm(rows, dtype=torch.float64)
