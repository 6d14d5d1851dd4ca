"""One training step of a shrunken config, and the three ways to differentiate it."""

import json
import random
import string
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from raymoe.config import Config, ConfigError, DataConfig
from raymoe.config.seeds import derive_seed
from raymoe.data import Corpus, prepare_corpus
from raymoe.moe.layer import MoE
from raymoe.moe.own_router import build_router, named_router
from raymoe.parallel.mesh import Layout
from raymoe.testing.decisions import recording, replaying
from raymoe.testing.findings import DELTA, Coverage, has_pairs
from raymoe.testing.reference import reference_losses
from raymoe.testing.whole import WholeModel
from raymoe.train.trainer import Trainer

STEPS_TRIED = 200


def made_up_corpus(config: Config, folder: Path) -> Corpus:
    """Documents or pairs of random letters. Without packing, most leave pads in their row and some fill it."""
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

    def __init__(self, config: Config, corpus: Corpus, device: torch.device, layout: Layout | None = None) -> None:
        self.config, self.trainer = config, Trainer(config, corpus, device, layout)
        self.layout = self.trainer.layout
        self.whole = WholeModel(self.trainer.model, self.layout)
        self._generator = torch.Generator().manual_seed(derive_seed(config.seed, "gradcheck"))
        self._weights = self.whole.weights()
        # At their initial ones and zeros, a backward that left out a norm's weight or a bias would be right.
        for weight in self.whole.named(self._weights).values():
            if weight.dim() == 1 or not weight.any():
                weight += 0.2 * self.random_like(weight)
        self.whole.set_weights(self._weights)
        self._unbalance_routers()
        self._choose_step()

    def random_like(self, tensor: Tensor) -> Tensor:
        return torch.randn(tensor.shape, generator=self._generator, dtype=tensor.dtype).to(tensor.device)

    def real(self, *, randomness: bool) -> tuple[Tensor, Tensor, Tensor]:
        """The task and auxiliary losses, the gradient and its copies' spread, from the code that trains."""
        self.trainer.model.train(randomness).zero_grad()
        for module in self.trainer.model.modules():
            if isinstance(module, MoE):  # it truncates as in training, while its router draws no noise
                module.training = True
        result = self.trainer.gradients(self._batches, self.coverage.step)
        self.trainer.model.train()
        return self.layout.sum(torch.stack(result.losses).sum(0)) / self._divisors, *self.whole.gradients()

    def slope(self, direction: Tensor) -> float:
        """The loss's derivative along `direction`, by the central difference of fourth order."""
        losses = self._weights.new_zeros(4)
        for place, distance in enumerate((DELTA, -DELTA, 2 * DELTA, -2 * DELTA)):
            self.whole.set_weights(self._weights + distance * direction)
            with replaying(self.trainer.model, self._choices):
                losses[place] = self._forward(self.coverage.step)[0]
        self.whole.set_weights(self._weights)
        near, far = self.layout.sum(losses[0::2] - losses[1::2]).tolist()
        return (8 * near - far) / (12 * DELTA)

    def reference(self) -> tuple[Tensor, Tensor]:
        """The task and auxiliary losses [2] and their gradients [2, parameters], computed by the first worker alone."""
        results = torch.zeros(2, 1 + len(self._weights), dtype=torch.float64)
        if self.layout.rank == 0:
            config, rows, size = self.config, self.trainer.train_rows, self.config.train.global_batch
            batch = rows.take(rows.order(config.seed, (self.coverage.step - 1) * size, size))
            inputs, targets, padding = map(torch.from_numpy, (batch.inputs, batch.targets, batch.padding))
            weights, skipped = self._weights.cpu().clone().requires_grad_(), self.coverage.skipped_layers
            documents, unscored = (
                None if mark is None else torch.from_numpy(mark) for mark in (batch.documents, batch.unscored)
            )
            buffers = {name: buffer.cpu() for name, buffer in self.trainer.model.named_buffers()}
            named, own = self.whole.named(weights) | buffers, self._own_router()
            losses = reference_losses(named, config.model, inputs, targets, padding, skipped, documents, unscored, own)
            for row, loss in zip(results, losses, strict=True):
                row[0] = loss.detach()
                if loss.requires_grad:  # a dense model has no auxiliary loss
                    (row[1:],) = torch.autograd.grad(loss, weights, retain_graph=True)
        results = self.layout.sum(results.to(self._weights.device))
        return results[:, 0], results[:, 1:]

    def _own_router(self) -> nn.Module | None:
        model = self.config.model
        if not (model.moe_layers and model.moe.router):
            return None
        return build_router(named_router(model.moe.router), model.width, model.moe, seed=0).double().eval()

    def _unbalance_routers(self) -> None:
        """A bias of zeros steers nothing, and even shares give the balancing loss no gradient."""
        for name, buffer in self.trainer.model.named_buffers():
            if name.endswith(".balance_bias"):
                buffer.copy_(0.5 / len(buffer) * self.random_like(buffer))
            elif name.endswith(".balance_share"):
                buffer.copy_(self.random_like(buffer).softmax(0))

    def _choose_step(self) -> None:
        """Settles on the first step in which each option that is on really does something."""
        model = self.trainer.model
        for step in range(1, STEPS_TRIED + 1):
            skipped = tuple(layer for layer in range(self.config.model.layers) if not model.runs(layer, step))
            if self.config.model.layer_drop and (len(skipped) != 1 or self._only_dense_block(skipped[0])):
                continue
            self._batches = self.trainer.micro_batches(step)
            tokens, scored = self.layout.sum(self._weights.new_tensor([b.counts for b in self._batches]).sum(0))
            self._divisors = torch.stack([scored, tokens]).clamp(min=1)  # of the task loss, and of the auxiliary
            with recording(model) as self._choices:
                counts = self._forward(step)[1]
            self.coverage = Coverage(step, skipped, *self.layout.sum(counts).tolist())
            if scored and self.coverage.exercises(self.config):
                return
        raise ConfigError(f"None of {STEPS_TRIED} steps exercises every option that is on. Try another seed.")

    def _only_dense_block(self, layer: int) -> bool:
        return layer == 0 and self.config.model.dense_layers == 1

    @torch.no_grad()
    def _forward(self, step: int) -> tuple[Tensor, Tensor]:
        """This worker's part of the loss, and its counts for `Coverage`."""
        self.trainer.seed_randomness(step)
        total, counts = self._weights.new_zeros(()), torch.zeros(6, dtype=torch.int64)
        for batch in self._batches:
            output = self.trainer.forward(batch, step)
            assert output.loss is not None
            total += output.loss / self._divisors[0] + output.aux_loss / self._divisors[1]
            (tokens, scored), layers = batch.counts, output.stats.values()
            routed, dropped = sum(stats.tokens for stats in layers), sum(stats.dropped for stats in layers)
            counts += torch.tensor(
                [tokens, batch.padding.size - tokens, tokens - scored, routed, len(layers) * tokens - routed, dropped]
            )
        return total, counts.to(total.device)
