"""The reference for a `transformers` model: its own eager code, one document at a time, in fp64 throughout.

Hooks drop what capacity would, and note the routers' results, from which the auxiliary loss is computed naively.
"""

import functools
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raymoe.hf.causal_lm import promoting
from raymoe.hf.initialize import materialize
from raymoe.hf.routing import AdaptedLayer
from raymoe.hf.skeleton import skeleton
from raymoe.train.loss import MicroBatch


def unmodified_model(written: dict[str, Any], values: Mapping[str, Tensor]) -> Any:
    def fill(_: str, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            if name in values:  # a tied weight is there under one name
                tensor.detach().copy_(values[name].view_as(tensor))

    model = skeleton(written, attn_implementation="eager", experts_implementation="eager")
    materialize(model, 0, torch.device("cpu"), torch.float64, fill=fill)
    return model.eval().requires_grad_()


def unmodified_losses(model: Any, adapted: nn.Module, batch: MicroBatch) -> tuple[Tensor, Tensor]:
    """The means of the cross-entropy and of the auxiliary loss. `adapted` only says how each layer is to balance."""
    layers = {name: layer for name, layer in adapted.named_modules() if isinstance(layer, AdaptedLayer)}
    names = {module: name for name, module in adapted.named_modules()}
    loss = aux_loss = torch.zeros((), dtype=torch.float64)
    real = torch.ones_like(batch.scored) if batch.padding is None else ~batch.padding
    documents = torch.zeros_like(batch.inputs) if batch.documents is None else batch.documents
    for row in range(len(batch.inputs)):
        sequences = [_Sequence(layer) for layer in layers.values()]
        for document in documents[row, real[row]].unique():
            places = real[row] & (documents[row] == document)
            with ExitStack() as hooks:
                for each in sequences:
                    each.turn = 0
                    router, experts = (
                        model.get_submodule(names[part]) for part in (each.layer.chooser, each.layer.experts)
                    )
                    hooks.enter_context(router.register_forward_hook(each.after_router))
                    hooks.enter_context(experts.register_forward_pre_hook(each.before_experts))
                logits = promoting(model)(input_ids=batch.inputs[row, places][None], use_cache=False).logits[0]
            losses = F.cross_entropy(logits, batch.targets[row, places], reduction="none")
            loss = loss + losses[batch.scored[row, places]].sum()
        aux_loss = functools.reduce(torch.add, [each.aux_loss() for each in sequences], aux_loss)
    return loss / batch.scored_tokens, aux_loss / batch.tokens


class _Sequence:
    """One row in one layer. A model that loops over its blocks visits the layer in several turns."""

    def __init__(self, layer: AdaptedLayer) -> None:
        self.layer, self.config, self.turn = layer, layer.router.config, 0
        self._logits: dict[int, list[Tensor]] = {}
        self._choices: dict[int, list[set[int]]] = {}

    def after_router(self, _: nn.Module, __: object, result: Any) -> Any:
        results = result if isinstance(result, tuple) else (result,)
        gives_no_ids = len(results) == 2  # each token's gates for all the experts, and the logits
        logits = results[gives_no_ids].reshape(-1, results[gives_no_ids].shape[-1])
        self._logits.setdefault(self.turn, []).append(
            logits.log() if "gives probabilities" in self.layer.router.habits else logits
        )
        if gives_no_ids:
            return self._granted(torch.arange(logits.shape[1]).expand_as(logits), results[0]), logits
        return None

    def before_experts(self, _: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        return (*arguments[:2], self._granted(*arguments[1:])) if len(arguments) == 3 else None

    def _granted(self, ids: Tensor, gates: Tensor) -> Tensor:
        earlier, scores = self._choices.setdefault(self.turn, []), self._scores(self._logits[self.turn][-1])
        choices = [set(each[gate != 0].tolist()) for each, gate in zip(ids, gates, strict=True)]
        kept = torch.ones_like(gates)
        for expert in range(self.config.experts) if self.layer.capacity else ():
            queue = [token for token, chosen in enumerate(choices) if expert in chosen]
            if self.config.truncate == "score":
                queue.sort(key=scores[:, expert].tolist().__getitem__, reverse=True)
            for token in queue[max(0, (self.layer.capacity or 0) - sum(expert in chosen for chosen in earlier)) :]:
                kept[token, ids[token] == expert] = 0
        earlier += choices
        self.turn += 1
        return gates * kept

    def _scores(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if "sigmoid" in self.layer.router.habits else logits.softmax(-1)

    def aux_loss(self) -> Tensor:
        """Summed over the tokens."""
        total, experts = torch.zeros((), dtype=torch.float64), range(self.config.experts)
        for turn, choices in self._choices.items():
            scores = self._scores(logits := torch.cat(self._logits[turn]))
            load = logits.new_tensor([sum(expert in chosen for chosen in choices) for expert in experts])
            share = (
                load / load.sum().clamp(min=1)
                if self.layer.router.balance_share is None
                else self.layer.router.balance_share.cpu()
            )
            balance = len(experts) * (share * (scores / scores.sum(-1, keepdim=True))[:, : len(experts)]).sum()
            total = (
                total
                + self.config.balance_weight * balance
                + self.config.z_weight * logits.logsumexp(-1).square().sum()
            )
        return total
