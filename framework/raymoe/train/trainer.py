"""One worker's model, and what it does with a batch: a training step, or validation."""

import math
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal, cast

import torch
from torch.profiler import record_function

from raymoe.config import Config, TrainingError
from raymoe.config.seeds import derive_seed
from raymoe.data import Batch, Corpus, make_sampler
from raymoe.model.decoder import Decoder, Output
from raymoe.moe.experts import Experts
from raymoe.moe.layer import MoE
from raymoe.parallel.clip import clip_grad_norm
from raymoe.parallel.mesh import Layout
from raymoe.parallel.sync import GradientSync
from raymoe.train import passes
from raymoe.train.build import build_model
from raymoe.train.metrics import StepResult
from raymoe.train.optimizer import AdamW, learning_rate


@dataclass
class Progress:
    """With the weights, buffers and moments, all of a run's state: batches and random numbers follow from it."""

    step: int = 0
    updates: int = 0  # the steps that were not skipped
    skipped_in_a_row: int = 0
    position: int = 0  # how many rows of the training order have been read


class Diverged(TrainingError):
    """The weights give no finite gradient any more."""


class Trainer:
    def __init__(
        self,
        config: Config,
        corpus: Corpus,
        device: torch.device,
        layout: Layout | None = None,
        pretrained: bool = True,
    ) -> None:
        config = config.resolved()
        self.config, self.device, self.progress = config, device, Progress()
        self.layout = layout or Layout(config.parallel.expert, timeout=timedelta(seconds=config.cluster.timeout_s))
        self.precision = passes.chosen_precision(config.train.precision, device)
        splits: tuple[Literal["train", "validation"], ...] = "train", "validation"
        self.train_rows, self.validation_rows = (make_sampler(config, corpus, split) for split in splits)
        master = torch.float64 if self.precision == "fp64" else torch.float32
        self.model: Decoder = build_model(config, self.layout, device, master, pretrained)
        self.optimizer = AdamW(self.model, config.optim)
        parallel = config.parallel
        self.sync = GradientSync(self.model, self.layout, bucket_mb=parallel.bucket_mb, overlap=parallel.overlap)
        self.meter = self.sync.meter
        for module in self.model.modules():
            if isinstance(module, Experts):
                module.meter = self.meter

    def step(self) -> StepResult:
        config, progress = self.config, self.progress
        progress.step += 1
        progress.position += config.train.global_batch
        result = self.gradients(self.micro_batches(progress.step), progress.step)
        with record_function("raymoe.update"):
            result.grad_norm = clip_grad_norm(self.model, config.optim.clip, self.layout)
            result.lr = learning_rate(config.optim, progress.step, config.train.steps)
            if math.isfinite(result.grad_norm):  # the norm is global, so all workers decide alike
                self.optimizer.update(result.lr, progress.updates)
                self._rebalance(result)
                progress.updates += 1
                progress.skipped_in_a_row = 0
            else:
                progress.skipped_in_a_row += 1
        self.model.zero_grad()
        if progress.skipped_in_a_row >= config.train.max_skipped:
            raise Diverged(
                f"The gradient was not finite in {progress.skipped_in_a_row} steps in a row, up to step"
                f" {progress.step} (train.max_skipped={config.train.max_skipped}). Try a lower optim.lr."
            )
        return result

    def gradients(self, batches: list[Batch], step: int) -> StepResult:
        """Adds the gradient of the global batch's mean loss to each parameter's `.grad`, summed over the workers."""
        counts = torch.tensor([batch.counts for batch in batches], device=self.device).sum(0)
        with self.meter.waiting(self.device):
            result = StepResult(*self.layout.sum(counts).tolist())
        unused = self.model.unused_parameters(step)
        self.seed_randomness(step)
        for index, batch in enumerate(batches, 1):
            with record_function("raymoe.forward"):
                output = self.forward(batch, step)
            with record_function("raymoe.backward"):
                assert output.loss is not None
                loss = output.loss / max(result.scored, 1) + output.aux_loss / max(result.tokens, 1)
                self.sync.backward(loss, last=index == len(batches), unused=unused)
            result.add(output)
        return result

    def _rebalance(self, result: StepResult) -> None:
        """Moves the routers' state by the loads of the global batch. A dropped layer has none, and stays."""
        model = self.config.model
        if not (model.moe_layers and (model.moe.bias_rate or model.moe.balance_over == "batch" or model.moe.router)):
            return
        loads = torch.zeros(model.layers, model.moe.experts, dtype=torch.int64, device=self.device)
        for by_layer in result.stats:
            for layer, stats in by_layer.items():
                loads[layer] += stats.load
        with self.meter.waiting(self.device):
            self.layout.sum(loads)
        for layer in result.stats[0]:
            cast(MoE, self.model.get_submodule(f"blocks.{layer}.mlp.moe")).rebalance(loads[layer])

    def seed_randomness(self, step: int) -> None:
        if self.config.model.is_random:
            torch.manual_seed(derive_seed(self.config.seed, "dropout", step, self.layout.rank))

    def micro_batches(self, step: int) -> list[Batch]:
        """This worker's slice of the step's global batch."""
        size, rows = self.config.train.global_batch, self.train_rows
        share = size // self.layout.workers
        start = self.progress.position + (step - 1 - self.progress.step) * size
        order = rows.order(self.config.seed, start + self.layout.rank * share, share)
        return [rows.take(part) for part in order.reshape(-1, self.config.micro_batch)]

    def forward(self, batch: Batch, step: int | None) -> Output:
        return passes.forward(self.model, batch, step, self.precision, self.device)

    def validate(self) -> float:
        """The mean loss per held-out token."""
        config = self.config
        batches = passes.validation_batches(
            self.validation_rows, config.eval.sequences, config.micro_batch, self.layout
        )
        return passes.evaluate(self.model, batches, self.precision, self.device, self.layout).loss
