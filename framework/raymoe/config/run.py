"""The keys that describe a run, and the root of the config."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from raymoe.config.cluster import ClusterConfig
from raymoe.config.data import DataConfig
from raymoe.config.errors import ConfigError
from raymoe.config.keys import Role, Section, Unset, auto_key, key, target_key
from raymoe.config.lora import LoraConfig, globs
from raymoe.config.model import ModelConfig
from raymoe.config.presets import with_presets
from raymoe.config.saving import CheckpointConfig, RunConfig
from raymoe.config.targets import TARGET

FINETUNE = {"optim.lr": 5e-5, "optim.weight_decay": 0.0}  # what pretrained weights survive
LORA = {"optim.lr": 2e-4, "optim.weight_decay": 0.0}


@dataclass
class ParallelConfig(Section):
    prefix: ClassVar[str] = "parallel."

    expert: int = key(1, "How many workers share one copy of the experts.", at_least=1)
    shard: bool = key(
        False,
        "Shards weights, gradients and optimizer state by FSDP2: dense ones over all workers, experts' over"
        " their replicas.",
    )
    spare_experts: int = key(
        0,
        "How many hot experts a worker may borrow in one layer's pass, to take a share of their tokens.",
        at_least=0,
        at_most=1024,
    )
    loan_price: int | None = key(
        None,
        "The routes that a loan must save, to pay for moving the weights. `null` is 128 on CPUs and 1,024 on GPUs.",
        at_least=0,
    )
    overlap: bool = key(True, "Computes while tokens and gradients travel.")
    bucket_mb: float = key(25.0, "Size of one gradient all-reduce, in MiB.", above=0)


@dataclass
class TrainConfig(Section):
    prefix: ClassVar[str] = "train."

    steps: int = key(Unset(400), "Optimizer steps.", at_least=1, role=Role.FREE)
    epochs: float | None = key(
        None, "In place of `steps`: passes over the training rows.", above=0, at_most=10**9, role=Role.FREE
    )
    tokens: int | None = key(
        None, "In place of `steps`: tokens to train on, without pads.", at_least=1, at_most=10**18, role=Role.FREE
    )
    global_batch: int = key(16, "Sequences in one step, over all workers.", at_least=1, role=Role.FIXED)
    micro_batch: int | None = key(
        None,
        "Sequences in one forward of one worker, for gradient accumulation. `null` is its whole share.",
        at_least=1,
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
class OptimConfig(Section):
    prefix: ClassVar[str] = "optim."
    role: ClassVar[Role] = Role.FREE

    lr: float = auto_key(
        3e-3, "The peak learning rate. `auto` is 3e-3, or 5e-5 for pretrained weights, or 2e-4 for LoRA.", at_least=0
    )
    beta1: float = key(0.9, "Decay of the first moment.", at_least=0, below=1)
    beta2: float = key(0.95, "Decay of the second moment.", at_least=0, below=1)
    eps: float = key(1e-8, "AdamW's epsilon.", above=0)
    weight_decay: float = auto_key(
        0.1,
        "Decay of matrices. Norms and biases have none. `auto` is 0.1, or 0 for pretrained weights, LoRA or an"
        " `optim.custom` that is not an AdamW.",
        at_least=0,
    )
    clip: float | None = key(1.0, "Largest global gradient norm. `null` never clips.", above=0)
    schedule: str = key("cosine", "After warm-up: cosine, or stable and then linear decay.", choices=("cosine", "wsd"))
    warmup: int = key(Unset(30), "Steps of linear warm-up.", at_least=0)
    warmup_share: float | None = key(None, "In place of `warmup`: its share of the steps.", at_least=0, below=1)
    decay_share: float = key(0.2, "Share of the steps over which `wsd` decays.", above=0, at_most=1)
    final_lr_ratio: float = key(0.1, "The last step's rate, as a share of `lr`.", at_least=0, at_most=1)
    custom: dict[str, Any] | None = target_key(
        "Another optimizer, such as `torch.optim.SGD`: `_target_` is called with the parameter groups and the further"
        " keys. It follows `lr`, the schedule and `weight_decay`.",
        role=Role.WEIGHTS,
    )

    def defaults_here(self) -> dict[str, Any]:
        may_couple = self.custom and not self.custom[TARGET].endswith("AdamW")  # 0.1 is ruinous as an L2 penalty
        return super().defaults_here() | ({"optim.weight_decay": 0.0} if may_couple else {})

    def check_together(self) -> None:
        if self.custom is None:
            return
        for name in "lr", "weight_decay":
            if name in self.custom:
                raise ConfigError(f"optim.custom.{name} would be overridden. Set optim.{name} in its place.")
        for name in "beta1", "beta2", "eps":
            if getattr(self, name) != getattr(OptimConfig, name):
                raise ConfigError(f"optim.{name} is for the built-in AdamW. Give optim.custom its own arguments.")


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
    project: str = key("raymoe", "The W&B project.")
    entity: str | None = key(None, "The W&B team or user. `null` is that of your W&B settings, or of the key.")
    name: str | None = key(None, "The run's name in W&B. `null` is the name of its folder.")
    group: str | None = key(None, "The run's group in W&B. In a sweep, `null` is the name of the sweep's folder.")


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
        return self.train.micro_batch or self.train.global_batch // self.cluster.workers

    @property
    def replicas(self) -> int:
        """How many workers hold each expert."""
        return self.cluster.workers // self.parallel.expert

    @property
    def freezes(self) -> bool:
        return bool(self.lora.rank or self.train.freeze)

    @classmethod
    def from_flat(cls, values: Mapping[str, Any]) -> Self:
        """As on the command line, `model`, `router` and `optim` choose presets, and `train.loss.x` is an argument."""
        return super().from_flat(with_presets(values, dict(cls.declared_keys())))

    def defaults_here(self) -> dict[str, Any]:
        return super().defaults_here() | (LORA if self.lora.rank else FINETUNE if self.model.starts_pretrained else {})

    def check_together(self) -> None:
        workers, expert, moe, batch = (
            self.cluster.workers,
            self.parallel.expert,
            self.model.moe,
            self.train.global_batch,
        )
        ours = self.model.moe_layers and not self.model.custom  # the user's own is checked as it is built
        if ours and moe.experts % expert:
            raise ConfigError(
                f"model.moe.experts={moe.experts} does not divide by parallel.expert={expert}."
                " Each worker holds the same number of experts."
            )
        if self.parallel.loan_price is not None and not self.parallel.spare_experts:
            raise ConfigError("parallel.loan_price has no effect while parallel.spare_experts=0.")
        if workers % expert:
            raise ConfigError(
                f"cluster.workers={workers} does not divide by parallel.expert={expert}."
                f" Use a multiple of {expert} workers."
            )
        if batch % workers:
            raise ConfigError(
                f"train.global_batch={batch} does not divide by cluster.workers={workers}. Use a multiple of {workers}."
            )
        if batch % (workers * self.micro_batch):
            raise ConfigError(
                f"train.global_batch={batch} does not divide by cluster.workers={workers} times"
                f" train.micro_batch={self.micro_batch}. Use a multiple of {workers * self.micro_batch}."
            )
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
