"""Our AdamW, and what lets any optimizer step on a sharded model and resume on another layout."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from raymoe.config import Config, ConfigError, OptimConfig
from raymoe.config.targets import Target
from raymoe.model.interface import moe_layers
from raymoe.parallel.mesh import Layout, local_part, sharded_like
from raymoe.parallel.meter import Meter
from raymoe.train.muon import Muon, find_matrices

Groups = list[dict[str, Any]]
_PLAIN = Tensor | int | float


class AdamW:
    """The fused kernel of `torch.optim.AdamW`, whose class takes seconds to import and counts steps for each tensor."""

    def __init__(self, groups: Groups, config: OptimConfig) -> None:
        self.param_groups, self._config = groups, config
        parameters = [each for group in groups for each in group["params"]]
        self.state = {each: {"adam1": torch.zeros_like(each), "adam2": torch.zeros_like(each)} for each in parameters}

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            parameters = group["params"]
            counts = torch.full((len(parameters),), group["updates"], dtype=torch.float32, device=parameters[0].device)
            adamw(
                parameters,
                [each.grad for each in parameters],
                [self.state[each]["adam1"] for each in parameters],
                [self.state[each]["adam2"] for each in parameters],
                [],
                list(counts.unbind()),
                fused=True,
                amsgrad=False,
                beta1=self._config.beta1,
                beta2=self._config.beta2,
                lr=group["lr"],
                weight_decay=group["weight_decay"],
                eps=self._config.eps,
                maximize=False,
            )


class _Part(NamedTuple):
    """What the optimizer takes for a parameter: this worker's share of one, or one expert's matrix."""

    parameter: Tensor
    held: int = 0  # how many experts it stacks
    slot: int | None = None  # among them

    def of(self, tensor: Tensor) -> Tensor:
        local = local_part(tensor.detach())
        return local if self.slot is None else local.unflatten(0, (self.held, -1))[self.slot].squeeze(0)

    @property
    def axes(self) -> int:
        """Of one expert's part, for a stack."""
        return self.parameter.dim() - (self.held > 0 and len(self.parameter) == self.held)


class ShardedOptimizer:
    """Gives an optimizer plain tensors that share their memory with this worker's parts of the parameters."""

    def __init__(self, model: nn.Module, config: Config, layout: Layout, meter: Meter | None = None) -> None:
        trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        if not trained and layout.pipeline == 1:  # a stage may be frozen whole
            raise ConfigError("Every parameter of the model is frozen, so there is nothing to train.")
        ids = {stack: layer.experts.ids for layer in moe_layers(model) for stack in layer.experts.parameters()}
        self._parts = {name: _Part(each, len(ids.get(each, ()))) for name, each in trained.items()}
        make: Callable[[Groups], Any] = functools.partial(AdamW, config=config.optim)
        for target in Target.all_of("optim.custom", config.optim.custom if trained else None):
            make = target.bind("parameter_groups")
            by_expert = _by_expert(trained, ids)
            if not _is_elementwise(target, make, by_expert, config, layout):
                self._parts = by_expert
        self._views = {name: nn.Parameter(part.of(part.parameter)) for name, part in self._parts.items()}
        grouped = functools.partial(
            _groups, parts=self._parts, lr=config.optim.lr, weight_decay=config.optim.weight_decay
        )
        matrices = find_matrices(model, config, layout) if config.optim.algorithm == "muon" else {}
        self.inner = make(grouped({name: view for name, view in self._views.items() if name not in matrices}))
        for group in grouped({name: view for name, view in self._views.items() if name in matrices}):
            self.inner = Muon(group, matrices, self.inner, config, meter or Meter())
        self._as_built = [{key: _copy(value) for key, value in group.items()} for group in self.inner.param_groups]
        self._peak = config.optim.lr

    def step(self, lr: float, updates: int) -> None:
        """`updates` have been made before. A group that was built with a multiple of the peak rate keeps it."""
        for name, view in self._views.items():
            part = self._parts[name]
            view.data = part.of(part.parameter)  # FSDP may have moved it
            view.grad = torch.zeros_like(view) if part.parameter.grad is None else part.of(part.parameter.grad)
        for group, built in zip(self.inner.param_groups, self._as_built, strict=True):
            group.update(lr=lr * (built["lr"] / self._peak) if self._peak else lr, updates=updates)
        self.inner.step()
        for view in self._views.values():
            view.grad = None

    def tensors(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """The state by its stored names. What has a parameter's shape is sharded as that is in `weights`."""
        state = {}
        for name, view in self._views.items():
            for key, value in self.inner.state.get(view, {}).items():
                if value is not None:
                    value = _as_tensor(value)
                    state[f"{key}.{name}"] = sharded_like(value, weights.get(name)) if value.dim() else value
        for name, group, built, key in self._group_entries():
            if key not in built or not torch.equal(_as_tensor(group[key]), _as_tensor(built[key])):
                state[name] = _as_tensor(group[key])
        return state

    def prepare_to_load(self, updates: int) -> dict[str, Tensor]:
        """Makes the state, which most optimizers do at their first step. That may spoil the weights.

        Returns the groups' numbers, of which a checkpoint has only those that the optimizer has changed.
        """
        if updates and not self.inner.state:
            self.step(0.0, 0)
            for group, built in zip(self.inner.param_groups, self._as_built, strict=True):
                group.update({key: _copy(value) for key, value in built.items() if isinstance(value, _PLAIN)})
        return {name: _as_tensor(group[key]) for name, group, _, key in self._group_entries()}

    def finish_loading(self, loaded: dict[str, Tensor]) -> None:
        """Tensors were loaded in place, and Python's numbers as copies."""
        places = [(name, group, key) for name, group, _, key in self._group_entries()]
        for name, view in self._views.items():
            places += [(f"{key}.{name}", state, key) for state in [self.inner.state.get(view, {})] for key in state]
        for name, holder, key in places:
            if isinstance(holder[key], int | float):
                number = loaded[name].item()
                holder[key] = type(holder[key])(number) if number % 1 == 0 else number

    def _group_entries(self) -> Iterator[tuple[str, dict[str, Any], dict[str, Any], str]]:
        for index, (group, built) in enumerate(zip(self.inner.param_groups, self._as_built, strict=True)):
            for key in [key for key in group if key not in ("lr", "updates") and isinstance(group[key], _PLAIN)]:
                yield f"group{index}.{key}", group, built, key


def _groups(parameters: dict[str, nn.Parameter], parts: dict[str, _Part], lr: float, weight_decay: float) -> Groups:
    """The matrices, and then the norms and biases, which do not decay."""
    groups = []
    for is_matrix, decay in (True, weight_decay), (False, 0.0):
        if named := {name: each for name, each in parameters.items() if (parts[name].axes > 1) == is_matrix}:
            groups.append({"params": [*named.values()], "param_names": [*named], "lr": lr, "weight_decay": decay})
    return groups


def _by_expert(trained: dict[str, nn.Parameter], ids: dict[nn.Parameter, range]) -> dict[str, _Part]:
    """An expert's matrix is whole on its worker in every layout, which a stack of experts is not."""
    parts: dict[str, _Part] = {}
    for name, parameter in trained.items():
        held = ids.get(parameter, ())
        experts = {f"{name}.{expert}": _Part(parameter, len(held), slot) for slot, expert in enumerate(held)}
        parts |= experts or {name: _Part(parameter)}
    return parts


def _is_elementwise(
    target: Target, make: Callable[[Groups], Any], parts: dict[str, _Part], config: Config, layout: Layout
) -> bool:
    """Tries the optimizer on tiny tensors, and refuses one whose result would depend on this layout."""
    like = next(iter(parts.values())).parameter

    def trial(rows: int = 4, louder: str | None = None) -> tuple[dict[str, Tensor], Any]:
        generator = torch.Generator().manual_seed(0)

        def drawn(part: _Part) -> Tensor:
            whole = torch.randn([4] * part.axes, generator=generator)
            return (whole[:rows] if whole.dim() else whole).to(like.device, like.dtype)

        tiny = {name: nn.Parameter(drawn(part)) for name, part in parts.items()}
        try:
            optimizer = make(_groups(tiny, parts, 0.1, config.optim.weight_decay))
            for step in range(1, 4):
                for name, each in tiny.items():
                    each.grad = drawn(parts[name]) * (1000**step if name == louder else 1)
                optimizer.step()
        except (AttributeError, TypeError, ValueError, RuntimeError) as error:
            raise ConfigError(f"{target} cannot step on this model's parameter groups: {error}") from error
        return {name: each.detach()[:2] if each.dim() else each.detach() for name, each in tiny.items()}, optimizer

    def agree(other: dict[str, Tensor], but: str | None = None) -> bool:
        return all(torch.allclose(other[name], each, rtol=0, atol=1e-5) for name, each in usual.items() if name != but)

    (usual, optimizer), first = trial(), next(iter(parts))
    state = [(key, value, each) for each, named in optimizer.state.items() for key, value in named.items()]
    if odd := [key for key, value, _ in state if not isinstance(value, _PLAIN | None)]:
        raise ConfigError(f"{target} keeps `{odd[0]}` in its state, but only tensors and numbers can be saved.")
    if config.optim.weight_decay and "weight_decay" not in getattr(optimizer, "defaults", ["weight_decay"]):
        raise ConfigError(f"optim.weight_decay={config.optim.weight_decay} would have no effect: {target} has none.")
    if agree(trial(rows=2)[0]) and all(getattr(value, "shape", ()) in ((), each.shape) for _, value, each in state):
        return True
    if config.parallel.shard and layout.stage_workers > 1:
        raise ConfigError(f"{target} needs whole matrices, which parallel.shard=true cuts. Leave that key out.")
    apart = f"parallel.pipeline={layout.pipeline}" if layout.pipeline > 1 else f"parallel.expert={layout.expert}"
    if layout.expert * layout.pipeline > 1 and not agree(trial(louder=first)[0], but=first):
        raise ConfigError(
            f"{target} lets one parameter's gradient change another's update, and with {apart}"
            " no worker has them all. Leave that key out."
        )
    return False


def _as_tensor(value: Tensor | float) -> Tensor:
    return value.detach() if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value
