"""One training step of a shrunken config, and the three ways to differentiate it."""

import json
import random
import re
import string
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from raymoe.config import Config, ConfigError, DataConfig
from raymoe.config.lora import factor_names, is_factor
from raymoe.config.seeds import derive_seed
from raymoe.data import Batch, Corpus, prepare_corpus
from raymoe.data.own_dataset import open_datasets
from raymoe.hf.source import Source
from raymoe.model.decoder import Decoder
from raymoe.model.interface import adaptable_matrices, moe_layers, unused_parameters
from raymoe.moe.router import build_router, named_router
from raymoe.parallel.mesh import Layout
from raymoe.parallel.pipeline import stage_of
from raymoe.testing.decisions import recording, replaying
from raymoe.testing.diagnosis import SUSPECTS
from raymoe.testing.findings import Coverage, has_pairs
from raymoe.testing.reference import reference_losses
from raymoe.testing.shrink import reads_datasets
from raymoe.testing.whole import WholeModel
from raymoe.train.loss import Loss, MicroBatch, forward
from raymoe.train.metrics import mean_losses
from raymoe.train.parallelize import build_model
from raymoe.train.trainer import Trainer

STEPS_TRIED = 200


def trial_corpus(config: Config, folder: Path) -> Corpus:
    """Documents or pairs of random letters. Without packing, most leave pads in their row and some fill it."""
    if reads_datasets(config):
        own = [{"dataset": source.dataset} for source in config.data.named_datasets().values()]
        config = replace(config, data=DataConfig(sources=own))
        return open_datasets(config, prepare_corpus(config.data, folder / "tokens"))
    draw = random.Random(derive_seed(config.seed, "gradcheck text"))
    lengths = [draw.randint(1, config.model.seq_len) for _ in range(500)]
    texts = ["".join(draw.choices(string.ascii_letters, k=n)) for n in lengths]
    if has_pairs(config):
        path, data = folder / "pairs.jsonl", DataConfig(prompt_field="prompt", response_field="response")
        pairs = [{"prompt": text[: len(text) // 2], "response": text[len(text) // 2 :]} for text in texts]
        path.write_text("\n".join(map(json.dumps, pairs)))
    else:
        path, data = folder / "text.txt", DataConfig()
        path.write_text("\n\n".join(texts))
    data = replace(data, path=str(path), packing=config.data.packing, isolate_documents=config.data.isolate_documents)
    return prepare_corpus(data, folder / "tokens")


class Trial:
    """Every worker makes the same calls, and gets the same results. Vectors are those of `WholeModel`."""

    def __init__(
        self,
        config: Config,
        corpus: Corpus,
        device: torch.device,
        layout: Layout | None = None,
        source: Source | None = None,
    ) -> None:
        """`source` is the shrunken one of a `transformers` model, which is checked without its random draws."""
        self.config, self.source, self.trainer = config, source, Trainer(config, corpus, device, layout, source=source)
        _set_mode(self.trainer.model, not source)
        self.layout = self.trainer.layout
        self.all_stages = self.trainer.model
        if self.layout.pipeline > 1:
            self.all_stages = _set_mode(
                build_model(config.resolved(), None, device, torch.float64, source=source), False
            )
        self.whole = WholeModel(self.trainer.model, self.layout, self.all_stages)
        self._generator = torch.Generator().manual_seed(derive_seed(config.seed, "gradcheck"))
        self._weights = self.whole.weights()
        # At their initial ones and zeros, a backward that left out a norm's weight or a bias would be right.
        for weight in self.whole.named(self._weights).values():
            if weight.dim() == 1 or not weight.any():
                weight += 0.2 * self.random_like(weight)
        self.whole.set_weights(self._weights)
        self._unbalance_routers()
        if self.layout.pipeline > 1:  # the reference asks its routers for their habits
            with torch.no_grad():
                forward(self.all_stages, Loss(), MicroBatch.of(self.trainer.micro_batches(1)[0], device), "fp64")
        self._choose_step()

    def random_like(self, tensor: Tensor) -> Tensor:
        return torch.randn(tensor.shape, generator=self._generator, dtype=tensor.dtype).to(tensor.device)

    def real(self, *, randomness: bool) -> tuple[Tensor, Tensor, Tensor]:
        """The task and auxiliary losses, the gradient and its copies' spread, from the code that trains."""
        _set_mode(self.trainer.model, randomness and not self.source).zero_grad()
        result = self.trainer.gradients(self._batches, self.coverage.step)
        _set_mode(self.trainer.model, not self.source)
        _, aux_loss, loss = mean_losses(result, self.layout)
        return self._weights.new_tensor([loss, aux_loss]), *self.whole.gradients()

    def slope(self, direction: Tensor, delta: float) -> float:
        """The loss's derivative along `direction`, by the central difference of fourth order."""
        losses = self._weights.new_zeros(4)
        for place, distance in enumerate((delta, -delta, 2 * delta, -2 * delta)):
            self.whole.set_weights(self._weights + distance * direction)
            with replaying(self.trainer.model, self._choices):
                losses[place] = self._forward(self.coverage.step)[0]
        self.whole.set_weights(self._weights)
        near, far = self.layout.sum(losses[0::2] - losses[1::2]).tolist()
        return (8 * near - far) / (12 * delta)

    def reference(self) -> tuple[Tensor, Tensor]:
        """The task and auxiliary losses [2] and their gradients [2, parameters], computed by the first worker alone."""
        results = torch.zeros(2, 1 + len(self._weights), dtype=torch.float64)
        if self.layout.rank == 0:
            rows, size = self.trainer.train_sampler, self.config.train.global_batch
            order = rows.order(self.config.seed, (self.coverage.step - 1) * size, size)
            own = self.config.model.custom or self.config.train.loss
            # Cut in another way than in training, so that a loss which does not add up over rows shows.
            batches = [
                rows.take(part) for part in order.reshape(-1, 1 if own and self.config.micro_batch > 1 else size)
            ]
            losses, weights = (
                self._unsharded(batches) if own else (self._unmodified if self.source else self._plain)(*batches)
            )
            for row, loss in zip(results, losses, strict=True):
                row[0] = loss.detach()
                if loss.requires_grad:  # a dense model has no auxiliary loss
                    grads = torch.autograd.grad(loss, weights, retain_graph=True, materialize_grads=True)
                    row[1:] = torch.cat([grad.flatten() for grad in grads])
        results = self.layout.sum(results.to(self._weights.device))
        return results[:, 0], results[:, 1:]

    def _plain(self, batch: Batch) -> tuple[Sequence[Tensor], list[Tensor]]:
        """The two losses of the reference model, and its weights."""
        inputs, targets, padding = map(torch.from_numpy, (batch.inputs, batch.targets, batch.padding))
        documents, unscored = (
            None if each is None else torch.from_numpy(each) for each in (batch.documents, batch.unscored)
        )
        weights, skipped = self._weights.cpu().clone().requires_grad_(), self.coverage.skipped_layers
        named = self._merged(self.whole.named(weights)) | {
            name: each.cpu() for name, each in self.all_stages.named_buffers()
        }
        losses = reference_losses(
            named, self.config.model, inputs, targets, padding, skipped, documents, unscored, self._own_router()
        )
        return losses, [weights]

    def _unmodified(self, batch: Batch) -> tuple[Sequence[Tensor], list[Tensor]]:
        from raymoe.testing.unmodified import unmodified_losses, unmodified_model

        assert self.source is not None
        weights = self._weights.cpu().clone().requires_grad_()
        named = self._merged(self.whole.named(weights))
        model = unmodified_model(self.source.config(), named | dict(self.all_stages.named_buffers()))
        losses = unmodified_losses(model, self.all_stages, MicroBatch.of(batch, torch.device("cpu")))
        # Each gradient goes on to the weights that were merged.
        own, values = [model.get_parameter(name) for name in named], list(named.values())

        def chained(loss: Tensor) -> Tensor:
            if not loss.requires_grad:
                return loss
            grads = torch.autograd.grad(loss, own, retain_graph=True, materialize_grads=True)
            return loss.detach() + sum(((v - v.detach()) * grad).sum() for v, grad in zip(values, grads, strict=True))

        return [chained(loss) for loss in losses], [weights]

    def _merged(self, named: dict[str, Tensor]) -> dict[str, Tensor]:
        """The references know no LoRA: they get the sum that training never builds."""
        merged = {name: each for name, each in named.items() if not is_factor(name)}
        for name, matrix in adaptable_matrices(self.all_stages).items():
            if (factors := factor_names(name))[0] in named:
                update = self.config.lora.scale * named[factors[1]] @ named[factors[0]]
                merged[name] = merged[name] + (update.mT if matrix.is_transposed else update)
        return merged

    def _unsharded(self, batches: list[Batch]) -> tuple[Sequence[Tensor], list[Tensor]]:
        """The same for the user's own model or loss, which has no reference but itself, whole and stored."""
        trainer = self.trainer
        config = self.config.with_keys(SUSPECTS["model.memory"].off)
        model = _set_mode(
            build_model(config, None, trainer.device, torch.float64, source=self.source), False
        ).requires_grad_()
        values = self.whole.named(self._weights) | dict(self.all_stages.named_buffers())
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            tensor.detach().copy_(values[name].view_as(tensor))
        parts = [MicroBatch.of(batch, trainer.device) for batch in batches]
        sums = [forward(model, trainer.loss, part, "fp64", self.coverage.step) for part in parts]
        loss = torch.stack([each.loss for each in sums]).sum() / sum(float(trainer.loss.count(part)) for part in parts)
        aux_loss = torch.stack([each.aux_loss for each in sums]).sum() / sum(part.tokens for part in parts)
        return (loss, aux_loss), list(model.parameters())

    def _own_router(self) -> nn.Module | None:
        model = self.config.model
        if not (model.moe_layers and model.moe.router):
            return None
        return build_router(named_router(model.moe.router), model.width, model.moe, seed=0).double().eval()

    def _unbalance_routers(self) -> None:
        """A bias of zeros steers nothing, and even shares give the balancing loss no gradient."""
        own = dict(self.trainer.model.named_buffers())
        for name, buffer in self.all_stages.named_buffers():
            if re.search(r"\.(balance|\w*correction|expert|balancing)_bias", name):
                buffer.add_(0.5 / len(buffer) * self.random_like(buffer))
            elif name.endswith(".balance_share"):
                buffer.copy_(self.random_like(buffer).softmax(0))
            if own.get(name, buffer) is not buffer:
                own[name].copy_(buffer)

    def _choose_step(self) -> None:
        """Takes the first step in which each option that is on really does something."""
        model = self.trainer.model
        layers = range(self.config.model.layers if isinstance(model, Decoder) else 0)
        for step in range(1, STEPS_TRIED + 1):
            skipped = tuple(layer for layer in layers if not model.runs(layer, step))  # type: ignore[operator]
            if layers and self.config.model.layer_drop and (len(skipped) != 1 or self._only_dense_block(skipped[0])):
                continue
            self._batches = self.trainer.micro_batches(step)
            self._on_device = [MicroBatch.of(batch, self.trainer.device, self.layout) for batch in self._batches]
            self._divisors = self.trainer.count(self._on_device)
            with recording(model) as self._choices:
                counts = self._forward(step)[1]
            self.coverage = Coverage(step, skipped, *self.layout.sum(counts).tolist())
            if self._divisors.count and self.coverage.exercises(self.config):
                return
        raise ConfigError(f"None of {STEPS_TRIED} steps exercises every option that is on. Try another seed.")

    def _only_dense_block(self, layer: int) -> bool:
        return layer == 0 and self.config.model.dense_layers == 1

    @torch.no_grad()
    def _forward(self, step: int) -> tuple[Tensor, Tensor]:
        """This worker's part of the loss, and its counts for `Coverage`."""
        self.trainer.seed_randomness(step)
        total, counts = self._weights.new_zeros(()), torch.zeros(6, dtype=torch.int64)
        unused = unused_parameters(self.trainer.model, step)
        layers = sum(unused.isdisjoint(layer.experts.parameters()) for layer in moe_layers(self.trainer.model))
        for batch in self._on_device:
            sums, tokens = self.trainer.forward(batch, step), batch.tokens
            total += sum(self._divisors.means(sums))
            routed, dropped = (sum(getattr(each, name) for _, each in sums.stats) for name in ("tokens", "dropped"))
            pads = batch.inputs.numel() - tokens
            gated_out = layers * tokens - routed if self.config.model.depth.skip else 0
            of_rows = [each * self.layout.is_last_stage for each in (tokens, pads, tokens - batch.scored_tokens)]
            counts += torch.tensor([*of_rows, routed, gated_out, dropped])
        if stage := stage_of(self.trainer.model):
            stage.flush()
        return total, counts.to(total.device)


def _set_mode(model: nn.Module, randomness: bool) -> nn.Module:
    for layer in moe_layers(model.train(randomness)):  # it truncates as in training, while its router draws no noise
        layer.training = True
    return model
