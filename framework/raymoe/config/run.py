"""The keys that describe a run, and the root of the config."""

import os
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from raymoe.config.cluster import ClusterConfig
from raymoe.config.data import DataConfig
from raymoe.config.errors import ConfigError
from raymoe.config.keys import AUTO, Role, Section, Unset, auto_key, key, target_key
from raymoe.config.lora import LoraConfig, globs
from raymoe.config.model import ModelConfig
from raymoe.config.optim import OptimConfig
from raymoe.config.overrides import spelled
from raymoe.config.parallel import ParallelConfig
from raymoe.config.presets import is_whole, with_presets
from raymoe.config.saving import CheckpointConfig, RunConfig

FINETUNE = {"optim.lr": 5e-5, "optim.weight_decay": 0.0}  # what pretrained weights survive
LORA = {"optim.lr": 2e-4, "optim.weight_decay": 0.0}
MOST_STEPS = 10**9


def launched_workers() -> int:
    """The size of this process's group, or of the one that torchrun has started."""
    dist = sys.modules.get("torch.distributed")
    return dist.get_world_size() if dist and dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


@dataclass
class TrainConfig(Section):
    prefix: ClassVar[str] = "train."

    steps: int = key(Unset(400), "Optimizer steps.", at_least=1, at_most=MOST_STEPS, role=Role.FREE)
    epochs: float | None = key(
        None, "In place of `steps`: passes over the training rows.", above=0, at_most=10**9, role=Role.FREE
    )
    tokens: int | None = key(
        None, "In place of `steps`: tokens to train on, without pads.", at_least=1, at_most=10**18, role=Role.FREE
    )
    global_batch: int = key(16, "Sequences in one step, over all workers.", at_least=1, at_most=10**7, role=Role.FIXED)
    micro_batch: int | None = key(
        None,
        "Sequences in one forward of one worker, for gradient accumulation. `null` is its whole share, or in a"
        " pipeline the most that leaves 4 micro-batches for each stage.",
        at_least=1,
        at_most=10**7,
    )
    precision: str = key(
        "auto",
        "`bf16` keeps fp32 master weights. `auto` is `bf16` on GPUs and `fp32` on CPUs.",
        choices=("auto", "bf16", "fp32", "fp64"),
        role=Role.FREE,
    )
    log_every: int = key(10, "Steps between logged metrics. The last step always logs.", at_least=1)
    max_skipped: int = key(10, "The run stops after this many non-finite gradients in a row.", at_least=1)
    compile: bool = key(False, "Compiles the dense parts with `torch.compile`.")
    profile_step: int | None = key(None, "Writes a profiler trace of this step to `traces/` in the run.", at_least=1)
    peak_tflops: float | None = key(
        None, "One worker's peak rate, for MFU. `null` looks a known GPU up, and otherwise times a matmul.", above=0
    )
    freeze: list[Any] | None = key(
        None,
        "Globs over the names of the parameters that do not train, as in `['*.experts.*', '*embed*']`. They get no"
        " gradient and no moments.",
        role=Role.FIXED,
    )
    frozen_precision: str = auto_key(
        "full",
        "How the blocks' frozen matrices are held. `auto` is `bf16` where the source is, which loses nothing.",
        choices=("auto", "bf16", "full"),
        role=Role.FIXED,
    )
    loss: dict[str, Any] | None = target_key(
        "Your own loss: `_target_` names a subclass of `raymoe.Loss`, and further keys are its arguments.",
        role=Role.FREE,
    )
    callbacks: list[Any] | None = target_key(
        "A list of mappings, in which `_target_` names a subclass of `raymoe.Callback`, and further keys are its"
        " arguments.",
        role=Role.FREE,
    )

    def __post_init__(self) -> None:
        self.freeze = globs("train.freeze", self.freeze)
        super().__post_init__()

    @property
    def awaits_data(self) -> bool:
        """Whether `steps` is still to follow from `epochs` or `tokens`."""
        return isinstance(self.steps, Unset) and bool(self.epochs or self.tokens)

    def check_together(self) -> None:
        if self.epochs and self.tokens:
            raise ConfigError("train.epochs and train.tokens both say how long to train. Leave one out.")


@dataclass
class EvalConfig(Section):
    prefix: ClassVar[str] = "eval."

    every: int = key(100, "Steps between validations. The last step always evaluates.", at_least=1)
    sequences: int | None = key(
        256,
        "At most this many held-out sequences, evenly spread. `null` takes them all.",
        at_least=1,
        role=Role.MEASURE,
    )


@dataclass
class WandbConfig(Section):
    prefix: ClassVar[str] = "wandb."

    mode: str = key(
        "online",
        "The more private of this and your W&B settings (`wandb offline`, `WANDB_MODE`) holds. Never prompts: `online`"
        " is offline where there is no key.",
        choices=("online", "offline", "disabled"),
    )
    project: str = key("raymoe", "The W&B project. The default gives way to `WANDB_PROJECT`, or to your W&B settings.")
    entity: str | None = key(None, "The W&B team or user. `null` is that of your W&B settings, or of the key.")
    name: str | None = key(None, "The run's name in W&B. `null` is `WANDB_NAME`, or its folder's.")
    group: str | None = key(None, "The run's group in W&B. `null` is `WANDB_RUN_GROUP`, or a sweep's folder.")


@dataclass
class Config(Section):
    seed: int = key(
        0,
        "Decides the initial weights, the order of batches, dropout, noise and dropped layers.",
        at_least=0,
        role=Role.FIXED,
    )
    run: RunConfig = field(default_factory=RunConfig)
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)

    @property
    def micro_batch(self) -> int:
        share, stages = self.train.global_batch // self.data_workers, self.parallel.pipeline
        most = share if stages == 1 else max(1, share // (4 * stages))  # a pipeline then idles for under a fifth
        return self.train.micro_batch or next((size for size in range(most, 0, -1) if share % size == 0), 1)

    @property
    def micro_batches(self) -> int:
        """Of one worker, in a step."""
        return self.train.global_batch // (self.data_workers * self.micro_batch)

    @property
    def stage_workers(self) -> int:
        return self.cluster.workers // self.parallel.pipeline

    @property
    def data_workers(self) -> int:
        """How many parts the global batch is read in."""
        return self.stage_workers // self.parallel.context

    @property
    def replicas(self) -> int:
        """How many workers hold each expert."""
        return self.stage_workers // self.parallel.expert

    @property
    def freezes(self) -> bool:
        return bool(self.lora.rank or self.train.freeze)

    @classmethod
    def from_flat(cls, values: Mapping[str, Any]) -> Self:
        """As on the command line, `model`, `router` and `optim` choose presets, and `train.loss.x` is an argument."""
        keys = dict(cls.declared_keys())
        flat = with_presets(values, keys)
        if any(flat.get(f"parallel.{axis}", 1) != 1 for axis in ("expert", "context", "pipeline")):
            flat.setdefault("cluster.workers", launched_workers())
        config = super().from_flat(flat)
        if not is_whole(values, keys):
            config.refuse_idle(values)
        return config

    def refuse_idle(self, chosen: Collection[str], varying: Collection[str] = ()) -> None:
        """Refuses a `chosen` key that has no effect, unless what it needs is `varying` among the trials of a sweep."""
        for name, (cause, text) in self._idle().items():
            if name in chosen and cause and cause not in varying:
                raise ConfigError(f"{text} Leave it out, or change {cause}.")

    def idle_notices(self) -> list[str]:
        """On those that are not refused: a preset's, a stored run's, or one that serves other trials or layouts."""
        return [text for _, text in self._idle().values()]

    def _idle(self) -> dict[str, tuple[str | None, str]]:
        """Each key that is set and has no effect, with the key that is the cause, and a sentence.

        No cause is named for those that one command is meant to keep: on any layout, and for its dense baseline.
        """
        model, values = self.model, self.flat()
        usual = {name: each.default for name, each in self.declared_keys()} | self.defaults_here()
        has_specials = self.data.tokenizer not in (None, "bytes") or self.data.new_tokens or model.init_from
        needs = {
            "optim.decay_share": ("optim.schedule", self.optim.schedule == "wsd"),
            "data.special_tokens": ("data.tokenizer", has_specials),
            "model.moe.truncate": ("model.moe.capacity_factor", model.capacity or model.custom),
            "model.moe.balance_over": ("model.moe.balance_weight", model.moe.balance_weight or model.own_code()),
            "model.depth.loss_weight": ("model.depth.skip", model.depth.skip or model.custom),
            "model.dense_hidden": ("model.dense_layers", model.dense_layers or model.custom or model.init_from),
        }
        idle: dict[str, tuple[str | None, str]] = {
            name: (cause, f"while {cause}={spelled(values[cause])}") for name, (cause, met) in needs.items() if not met
        }
        if self.cluster.workers == 1:
            idle |= {f"parallel.{name}": (None, "on one worker") for name in ("shard", "overlap", "bucket_mb")}
        if not (model.moe_layers or model.custom or model.init_from):
            sizes = () if model.dense_hidden else ("model.moe.hidden", "model.moe.top_k", "model.moe.shared")
            idle |= {name: (None, "while every block is dense") for name in model.moe.flat() if name not in sizes}
        return {
            name: (cause, f"{name}={spelled(values[name])} has no effect {when}.")
            for name, (cause, when) in idle.items()
            if values[name] not in (usual[name], AUTO)
        }

    def defaults_here(self) -> dict[str, Any]:
        return super().defaults_here() | (LORA if self.lora.rank else FINETUNE if self.model.starts_pretrained else {})

    def check_together(self) -> None:
        expert, moe = self.parallel.expert, self.model.moe
        ours = self.model.moe_layers and not self.model.custom  # the user's own is checked as it is built
        if ours and moe.experts % expert:
            raise ConfigError(
                f"model.moe.experts={moe.experts} does not divide by parallel.expert={expert}."
                " Each worker holds the same number of experts."
            )
        if self.parallel.loan_price is not None and not self.parallel.spare_experts:
            raise ConfigError("parallel.loan_price has no effect while parallel.spare_experts=0.")
        self._check_workers()
        self._check_axes()
        cut_evenly = self.model.width % self.replicas == 0 and 2 * moe.hidden % self.replicas == 0
        if self.parallel.shard and ours and not cut_evenly:
            raise ConfigError(
                f"parallel.shard=true cuts each expert into {self.replicas} parts, one for each replica, so"
                f" model.width={self.model.width} and twice model.moe.hidden={moe.hidden} must divide by that."
            )
        precisions = {"native": ("fp32", "bf16"), "grouped": ("fp32", "bf16"), "triton": ("fp32", "bf16")}.get(
            moe.kernel
        )
        if precisions and self.train.precision not in ("auto", *precisions):
            raise ConfigError(f"model.moe.kernel={moe.kernel} has no train.precision={self.train.precision}. Use auto.")
        if self.train.frozen_precision == "bf16" and not self.freezes:
            raise ConfigError("train.frozen_precision=bf16 has no effect without lora.rank or train.freeze.")
        if self.lora.rank and moe.kernel == "triton":
            raise ConfigError("model.moe.kernel=triton has no LoRA. Use model.moe.kernel=auto.")
        if (self.train.profile_step or 0) > self.train.steps and not self.train.awaits_data:
            raise ConfigError(f"train.profile_step={self.train.profile_step} is after train.steps={self.train.steps}.")

    def _check_workers(self) -> None:
        parallel, workers, batch = self.parallel, self.cluster.workers, self.train.global_batch
        for name, size in ("expert", parallel.expert), ("context", parallel.context):
            if workers % (whole := parallel.pipeline * size):
                sizes = {"pipeline": parallel.pipeline, name: size}
                by = " times ".join(f"parallel.{axis}={each}" for axis, each in sizes.items() if each > 1)
                raise ConfigError(
                    f"cluster.workers={workers} does not divide by {by}. Use a multiple of {whole} workers."
                )
        readers = self.data_workers
        by = f"cluster.workers={workers}"
        by = by if readers == workers else f"{readers} ({by} over parallel.pipeline and parallel.context)"
        if batch % readers:
            raise ConfigError(f"train.global_batch={batch} does not divide by {by}. Use a multiple of {readers}.")
        if batch % (readers * self.micro_batch):
            raise ConfigError(
                f"train.global_batch={batch} does not divide by {by} times"
                f" train.micro_batch={self.micro_batch}. Use a multiple of {readers * self.micro_batch}."
            )

    def _check_axes(self) -> None:
        """Refuses what cannot be cut by position or into stages. A source is checked further once it is read."""
        model, parallel = self.model, self.parallel
        obstacles: dict[str, dict[str, Any]] = {
            "context": {
                "model.custom": model.custom and "raymoe cannot find its attention",
                "train.loss": self.train.loss and "it would see only a part of each sequence",
                "train.compile=true": self.train.compile and "attention then waits for other workers",
                "model.moe.truncate=score": model.moe.truncate == "score"
                and model.capacity
                and "it ranks all requests of a sequence",
            },
            "pipeline": {
                "model.custom": model.custom and "raymoe cannot know what passes between its blocks",
                "model.stream=coupled": model.stream == "coupled" and "its two streams do not cross stages",
                "model.layer_drop": model.layer_drop and "a stage could be left with no block to run",
            },
        }
        for axis, reasons in obstacles.items():
            for name, reason in reasons.items():
                if reason and (size := getattr(parallel, axis)) > 1:
                    raise ConfigError(f"parallel.{axis}={size} cannot be used with {name}: {reason}. Leave one out.")
        if not (isinstance(model.seq_len, Unset) and (self.data.path or self.data.sources)):  # conversations fit it
            self.check_length()
        if not (model.init_from or model.custom):
            self.check_cuts(model.layers, model.heads)

    def check_length(self) -> None:
        if (length := self.model.seq_len) % (context := self.parallel.context):
            raise ConfigError(f"model.seq_len={length} does not divide by parallel.context={context}.")

    def check_cuts(self, layers: int, heads: int) -> None:
        self.parallel.stages(layers)
        if heads % self.parallel.context:
            raise ConfigError(f"The model's {heads} heads do not divide by parallel.context={self.parallel.context}.")
