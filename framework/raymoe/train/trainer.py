"""One step: forward and backward over the micro-batches (gradient accumulation), clip, update."""

import math
from collections.abc import Callable, Collection
from datetime import timedelta

import torch
from torch import Tensor
from torch.profiler import record_function

from raymoe.autodiff.recompute import checking_later
from raymoe.config import Config, TrainingError
from raymoe.config.lora import is_factor
from raymoe.config.optim import learning_rate
from raymoe.config.seeds import derive_seed
from raymoe.data import Batch, Corpus, Sampler, make_sampler, set_samplers
from raymoe.hf.source import Source
from raymoe.model.interface import moe_layers, unused_parameters
from raymoe.moe.layer import rebalance_layers
from raymoe.ops.linear import casting_once
from raymoe.parallel.gradients import GradientSync, clip_grad_norm
from raymoe.parallel.mesh import Layout
from raymoe.parallel.pipeline import one_forward_one_backward, stage_of
from raymoe.run.checkpoint import Progress, model_tensors
from raymoe.train.loss import MicroBatch, Sums, build_loss, chosen_precision, evaluate, forward, validation_batches
from raymoe.train.metrics import StepResult
from raymoe.train.optimizer import ShardedOptimizer
from raymoe.train.parallelize import build_model


class Diverged(TrainingError):
    """The weights give no finite gradient any more."""


class Trainer:
    """Knows the model, the loss, the data and the optimizer only by their seams, which docs/extending.md describes."""

    def __init__(
        self,
        config: Config,
        corpus: Corpus,
        device: torch.device,
        layout: Layout | None = None,
        pretrained: bool = True,
        source: Source | None = None,
    ) -> None:
        config = config.resolved()
        parallel, timeout = config.parallel, timedelta(seconds=config.cluster.timeout_s)
        self.config, self.device, self.progress = config, device, Progress()
        self.layout = layout or Layout(
            parallel.expert,
            context=parallel.context,
            pipeline=parallel.pipeline,
            timeout=timeout,
            device_type=device.type,
        )
        self.precision = chosen_precision(config.train.precision, device)
        master = torch.float64 if self.precision == "fp64" else torch.float32
        self.train_sampler = make_sampler(config, corpus, "train")
        self.validation_sampler = make_sampler(config, corpus, "validation")
        self.set_samplers = set_samplers(config, corpus)
        self.model = build_model(config, self.layout, device, master, pretrained, source)
        self.loss = build_loss(config, device, master)
        self.sync = GradientSync(self.model, self.layout, bucket_mb=parallel.bucket_mb, overlap=parallel.overlap)
        self.meter, self._layers = self.sync.meter, moe_layers(self.model)
        self.optimizer = ShardedOptimizer(self.model, config, self.layout, self.meter)
        context = vars(self.model).get("context") if parallel.context > 1 else None
        for sender in filter(None, [context, stage_of(self.model), *(layer.experts for layer in self._layers)]):
            sender.meter = self.meter
        self._may_draw = config.model.is_random or not config.model.is_decoder or bool(config.own_code())
        frozen = {name: each for name, each in self.model.named_parameters() if not each.requires_grad}
        # Not the vectors, of which one may be a routing bias.
        self.constant = {f"model.{name}" for name, each in frozen.items() if sum(size > 1 for size in each.shape) > 1}
        model_tensors(self.model)  # refuses now what a save would not hold

    def step(self) -> StepResult:
        config, progress = self.config, self.progress
        progress.step += 1
        progress.position += config.train.global_batch
        with self.meter.timing("data"):
            batches = self.micro_batches(progress.step)
        with checking_later() as check_reruns:
            result = self.gradients(batches, progress.step)
        with record_function("raymoe.update"), self.meter.timing("update"):
            result.grad_norm = clip_grad_norm(self.model, config.optim.clip, self.layout, meter=self.meter)
            check_reruns()
            result.lr = learning_rate(config.optim, progress.step, config.train.steps)
            if math.isfinite(result.grad_norm):  # the norm is global, so all workers decide alike
                self.optimizer.step(result.lr, progress.updates)
                loads = [(layer, stats.load) for layer, stats in result.stats]
                rebalance_layers(result.layers, loads, self.device, self._sum_loads)  # not a layer that was dropped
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
        with self.meter.timing("data"):
            micro_batches = [MicroBatch.of(batch, self.device, self.layout) for batch in batches]
            result = self.count(micro_batches)
        unused = unused_parameters(self.model, step)
        result.layers = {
            layer: at for layer, at in self._layers.items() if unused.isdisjoint(layer.experts.parameters())
        }
        self.seed_randomness(step)
        # FSDP's weights are gathered for each pass, and so are not among these.
        with casting_once(each for each in self.model.parameters() if not hasattr(each, "to_local")) as casts:
            awaiting: dict[int, Sums] = {}
            for is_forward, at in one_forward_one_backward(len(batches), self.layout.pipeline - 1 - self.layout.stage):
                if is_forward:
                    with record_function("raymoe.forward"), self.meter.timing("forward"):
                        awaiting[at] = self.forward(micro_batches[at], step)
                    continue
                sums, casts.accumulating = awaiting.pop(at), at < len(batches) - 1
                with record_function("raymoe.backward"), self.meter.timing("backward"):
                    self.sync.backward(torch.add(*result.means(sums)), last=not casts.accumulating, unused=unused)
                result.add(sums)
        return result

    def count(self, batches: list[MicroBatch]) -> StepResult:
        """The divisors, from the global batch."""
        counts = [
            [each.inputs.numel(), each.tokens, each.scored_tokens, float(self.loss.count(each))] for each in batches
        ]
        own = [sum(column) * self.layout.is_last_stage for column in zip(*counts, strict=True)]
        with self.meter.timing("barrier"):
            *whole, count = self.layout.sum_on_host(own)
        positions, tokens, scored = map(int, whole)
        return StepResult(positions, tokens, scored, count)

    def forward(self, batch: MicroBatch, step: int | None) -> Sums:
        return forward(self.model, self.loss, batch, self.precision, step)

    def _sum_loads(self, loads: Tensor) -> None:
        with self.meter.timing("barrier"):
            self.layout.sum_in_stage(loads)

    def seed_randomness(self, step: int) -> None:
        if self._may_draw:
            torch.manual_seed(derive_seed(self.config.seed, "dropout", step, self.layout.rank))

    def micro_batches(self, step: int) -> list[Batch]:
        """This worker's slice of the step's global batch."""
        size, rows = self.config.train.global_batch, self.train_sampler
        share = size // self.layout.data_workers
        start = self.progress.position + (step - 1 - self.progress.step) * size
        order = rows.order(self.config.seed, start + self.layout.data_rank * share, share)
        return [rows.take(part) for part in order.reshape(-1, self.config.micro_batch)]

    def validate(self, rows: Sampler | None = None) -> float:
        """The mean cross-entropy per token of `rows`, or of the held-out ones."""
        config = self.config
        batches = validation_batches(
            rows or self.validation_sampler, config.eval.sequences, config.micro_batch, self.layout
        )
        return evaluate(self.model, batches, self.precision, self.device, self.layout).loss

    def tensors(self) -> dict[str, Tensor]:
        """All that a checkpoint holds, as views of the live tensors."""
        weights = model_tensors(self.model)
        return {f"model.{name}": each for name, each in weights.items()} | self.optimizer.tensors(weights)

    def load(self, progress: Progress, read: Callable[[dict[str, Tensor], Collection[str]], None]) -> None:
        """`read` fills tensors from a checkpoint, which need not have those that it is told of second."""
        settings = self.optimizer.prepare_to_load(progress.updates)
        buffers = [f"model.{name}" for name, _ in self.model.named_buffers()]  # a fork may add one
        tensors = self.tensors() | settings
        # A parent has no moments for what it froze, and may have had no LoRA.
        new = [
            name for name in tensors if self.config.run.fork_from and (is_factor(name) or not name.startswith("model."))
        ]
        read(tensors, [*settings, *buffers, *new])
        self.optimizer.finish_loading(tensors)
        self.progress = progress
