"""The whole model's parameters as one vector, however the workers have shared them out."""

import torch
from torch import Tensor, nn

from raymoe.parallel.mesh import Layout, expert_parameters, local_part, part_like


class WholeModel:
    """Every worker makes the same calls, and gets the same vectors. Only a toy model fits."""

    def __init__(self, model: nn.Module, layout: Layout, all_stages: nn.Module) -> None:
        """`all_stages` is the model itself, or for a pipeline an unsplit one like it."""
        self._layout, self._parameters = layout, dict(model.named_parameters())
        self._shapes: dict[str, torch.Size] = {}
        experts, held, size = expert_parameters(model, layout), {}, 0
        for name, like in all_stages.named_parameters():
            parameter = self._parameters.get(name, like)
            stacks = layout.expert if parameter in experts else 1
            places = size + torch.arange(stacks * parameter.numel(), device=parameter.device)
            places = places.view(-1, *parameter.shape[1:])
            self._shapes[name], size = places.shape, size + places.numel()
            held[name] = part_like(places.chunk(stacks)[layout.rank % stacks], parameter).flatten()
        self._held = torch.cat([held[name] for name in self._parameters])  # this worker's places in the vector
        self._copies = layout.sum(self._held.bincount(minlength=size))

    def named(self, vector: Tensor) -> dict[str, Tensor]:
        """Views of the vector, by the names and in the shapes of a model on one process."""
        parts = vector.split([shape.numel() for shape in self._shapes.values()])
        return {name: part.view(shape) for (name, shape), part in zip(self._shapes.items(), parts, strict=True)}

    def weights(self) -> Tensor:
        return self._summed(self._local(list(self._parameters.values()))) / self._copies

    def gradients(self) -> tuple[Tensor, Tensor]:
        """The mean of the workers' copies of each gradient, and how far the copies are from it."""
        local = self._local([torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters.values()])
        mean = self._summed(local) / self._copies
        return mean, self._summed((local - mean[self._held]).abs())

    @torch.no_grad()
    def set_weights(self, vector: Tensor) -> None:
        parts = [local_part(parameter) for parameter in self._parameters.values()]
        for part, values in zip(parts, vector[self._held].split([part.numel() for part in parts]), strict=True):
            part.copy_(values.view_as(part))

    def _local(self, tensors: list[Tensor]) -> Tensor:
        return torch.cat([local_part(tensor.detach()).flatten() for tensor in tensors])

    def _summed(self, local: Tensor) -> Tensor:
        return self._layout.sum(local.new_zeros(len(self._copies)).index_copy_(0, self._held, local))
