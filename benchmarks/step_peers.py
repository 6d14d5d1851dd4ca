"""Other libraries' training steps, on Qwen3-MoE with raymoe's initial weights, batches and optimizer settings.

Each adds its own library's balancing loss. None has a router z-loss.
"""

import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.ours import Stepped, balance_, load
from benchmarks.timing import CPU
from benchmarks.workloads import Keys
from raymoe.config import Config, OptimConfig
from raymoe.data import Corpus, make_sampler, training_order
from raymoe.model.decoder import Decoder
from raymoe.model.initialize import materialize


def transformers_step(keys: Keys, setting: str) -> Callable[[], Stepped]:
    """Under DDP on several workers. `train.compile` compiles attention and the norms."""
    config, corpus = load(keys)
    model, batches, workers = qwen(config, setting), batches_of(config, corpus), config.cluster.workers
    optimizer = adamw(model.parameters(), config.optim)
    if config.train.compile:
        for layer in model.model.layers:
            for part in (layer.input_layernorm, layer.self_attn, layer.post_attention_layernorm):
                part.compile(dynamic=False)
    if workers > 1:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)

    def step() -> Stepped:
        with torch.autocast("cpu", torch.bfloat16, config.train.precision == "bf16"):
            loss, balance_loss = qwen_losses(model, *next(batches), config)
        (loss + balance_loss).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), config.optim.clip or math.inf, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return Stepped(loss.item() / workers, norm.item())

    return step


def deepspeed_moe_step(keys: Keys) -> Callable[[], Stepped]:
    """DeepSpeed's `MoE` layer, which pads each expert to the capacity, or when dropless to the largest load."""
    config, corpus = load(keys)
    _import_deepspeed()
    model, batches = qwen(config, "eager"), batches_of(config, corpus)
    for layer in model.model.layers:
        layer.mlp = _DeepSpeedMoE(layer.mlp, config)
    moes, engine = [layer.mlp for layer in model.model.layers], _Engine(model, config)

    def step() -> Stepped:
        inputs, targets = next(batches)
        loss = F.cross_entropy(engine.model(inputs).logits.flatten(0, 1), targets)
        stepped = engine.update(loss, config.model.moe.balance_weight * sum(moe.aux_loss for moe in moes))
        return stepped._replace(drop_rate=sum(moe.drop_rate() for moe in moes) / len(moes))

    return step


def deepspeed_autoep_step(keys: Keys) -> Callable[[], Stepped]:
    """DeepSpeed's AutoEP, which puts its own dropless, split experts into a `transformers` model."""
    config, corpus = load(keys)
    parallel = {"enabled": True, "autoep_size": config.cluster.workers, "preset_model": "qwen3_moe"}
    parallel["gate_up_impl"] = "fused"  # faster than separate matmuls, or a loop over the experts
    engine, batches = _Engine(qwen(config, "eager"), config, expert_parallel=parallel), batches_of(config, corpus)
    return lambda: engine.update(*qwen_losses(engine.model, *next(batches), config))


class _Engine:
    def __init__(self, model: nn.Module, config: Config, **settings: object) -> None:
        self.config, self.deepspeed = config, _import_deepspeed()
        self.model, *_ = self.deepspeed.initialize(
            model=model,
            optimizer=partial(adamw, optim=config.optim),
            config={"train_micro_batch_size_per_gpu": config.micro_batch, "gradient_clipping": 0.0, **settings},
        )

    def update(self, loss: Tensor, balance_loss: Tensor) -> Stepped:
        self.model.backward(loss + balance_loss)
        # What the engine's `gradient_clipping` calls, but it would keep the norm to itself.
        norm = self.deepspeed.runtime.utils.clip_grad_norm_(self.model.parameters(), self.config.optim.clip)
        self.model.step()
        return Stepped(loss.item() / self.config.cluster.workers, float(norm))


def _import_deepspeed() -> Any:
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(dist.get_rank()))
    import deepspeed

    deepspeed.utils.logger.setLevel(logging.ERROR)
    # It would spend a minute compiling a shared-memory all-reduce that only its inference uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


class _SwiGLU(nn.Module):
    def __init__(self, w_in: Tensor, w_out: Tensor) -> None:
        super().__init__()
        self.w_in, self.w_out = nn.Parameter(w_in.detach().clone()), nn.Parameter(w_out.detach().clone())

    def forward(self, x: Tensor) -> Tensor:
        a, b = F.linear(x, self.w_in).chunk(2, dim=-1)
        return F.linear(F.silu(a) * b, self.w_out)


class _DeepSpeedMoE(nn.Module):
    """Stands in for a Qwen3-MoE layer, and takes its weights."""

    def __init__(self, replaced: Any, config: Config) -> None:
        from deepspeed.moe.layer import MoE

        super().__init__()
        moe, w_in, w_out = config.model.moe, replaced.experts.gate_up_proj, replaced.experts.down_proj
        self.factor = moe.capacity_factor
        self.moe = MoE(
            config.model.width,
            _SwiGLU(w_in[0], w_out[0]),
            moe.experts,
            ep_size=config.cluster.workers,
            k=moe.top_k,
            capacity_factor=self.factor or 1.0,
            drop_tokens=self.factor is not None,
        )
        self.moe.deepspeed_moe.gate.wg.weight = replaced.gate.weight
        held = self.moe.deepspeed_moe.experts.deepspeed_experts
        for number, expert in enumerate(held, dist.get_rank() * len(held)):
            expert.load_state_dict({"w_in": w_in[number], "w_out": w_out[number]})

    def forward(self, x: Tensor) -> Tensor:
        y, self.aux_loss, self.load = self.moe(x)
        return y

    def drop_rate(self) -> float:
        if self.factor is None:
            return 0.0
        capacity = math.ceil(self.factor * int(self.load.sum()) / len(self.load))
        return float((self.load - capacity).clamp(min=0).sum() / self.load.sum())


def qwen(config: Config, setting: str) -> Any:
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    model = config.model
    theirs = Qwen3MoeForCausalLM(
        Qwen3MoeConfig(
            vocab_size=model.vocab,
            hidden_size=model.width,
            num_hidden_layers=model.layers,
            num_attention_heads=model.heads,
            num_key_value_heads=model.key_value_heads,
            num_experts=model.moe.experts,
            moe_intermediate_size=model.moe.hidden,
            num_experts_per_tok=model.moe.top_k,
            norm_topk_prob=True,
            rms_norm_eps=model.norm_eps,
            rope_parameters={"rope_type": "default", "rope_theta": model.rope_theta},
            use_cache=False,
            attn_implementation="sdpa",
            experts_implementation=setting,
        )
    )
    ours = Decoder(model, config.seed)
    materialize(ours, config.seed, CPU, torch.float32)
    balance_(ours)
    theirs.load_state_dict(_qwen_weights(ours))
    return theirs.train()


def qwen_losses(model: nn.Module, inputs: Tensor, targets: Tensor, config: Config) -> tuple[Tensor, Tensor]:
    output, moe = model(inputs, output_router_logits=True), config.model.moe
    # Its balancing loss is one mean over all layers, and counts each of a token's routes as a whole token.
    weight = moe.balance_weight * config.model.layers / moe.top_k
    return F.cross_entropy(output.logits.flatten(0, 1), targets), weight * output.aux_loss


def _qwen_weights(ours: Any) -> dict[str, Tensor]:
    weights = {
        "model.embed_tokens.weight": ours.embedding.weight,
        "model.norm.weight": ours.norm.weight,
        "lm_head.weight": ours.head.weight,
    }
    for layer, block in enumerate(ours.blocks):
        attention, moe = block.attention, block.mlp.moe
        queries, shared, width, _ = attention.heads
        q, k, v = attention.qkv.weight.split([queries * width, shared * width, shared * width])
        named = {
            "input_layernorm.weight": attention.norm.weight,
            "self_attn.q_proj.weight": q,
            "self_attn.k_proj.weight": k,
            "self_attn.v_proj.weight": v,
            "self_attn.q_norm.weight": attention.q_norm.weight,
            "self_attn.k_norm.weight": attention.k_norm.weight,
            "self_attn.o_proj.weight": attention.out.weight,
            "post_attention_layernorm.weight": block.mlp.norm.weight,
            "mlp.gate.weight": moe.router.weight,
            "mlp.experts.gate_up_proj": moe.experts.w_in,
            "mlp.experts.down_proj": moe.experts.w_out,
        }
        weights |= {f"model.layers.{layer}.{name}": weight for name, weight in named.items()}
    return weights


def adamw(parameters: Iterable[Tensor], optim: OptimConfig) -> torch.optim.AdamW:
    parameters = list(parameters)
    groups = [
        {"params": [p for p in parameters if p.dim() > 1], "weight_decay": optim.weight_decay},
        {"params": [p for p in parameters if p.dim() == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, optim.lr, (optim.beta1, optim.beta2), optim.eps, fused=True)


def batches_of(config: Config, corpus: Corpus, whole: bool = False) -> Iterator[tuple[Tensor, Tensor]]:
    """This worker's [B, L] inputs and [B * L] targets, or the `whole` global batch's."""
    rows = make_sampler(config, corpus, "train")
    rank = dist.get_rank() if dist.is_initialized() and not whole else 0
    size = config.train.global_batch if whole else config.micro_batch
    for start in count(rank * size, config.train.global_batch):
        batch = rows.take(training_order(len(rows), config.seed, start, size))
        yield torch.from_numpy(batch.inputs), torch.from_numpy(batch.targets).flatten()
