"""Scores the experts for each token, picks the best, and prices an uneven choice."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raymoe.autodiff.recompute import once
from raymoe.config import ConfigError, MoEConfig
from raymoe.config.targets import Target
from raymoe.moe.plan import count
from raymoe.ops.linear import linear
from raymoe.parallel.context import ContextSplit


class Decision(nn.Module):
    """A discrete choice. It is a module so that a gradient check can hold its output fixed with a hook."""

    def forward(self, choice: Tensor) -> Tensor:
        return choice


class TopK(Decision):
    def forward(self, logits: Tensor, k: int) -> Tensor:  # type: ignore[override]
        return logits.detach().topk(k, dim=-1).indices


class Routing(NamedTuple):
    expert: Tensor  # [T, K]
    gates: Tensor  # [T, K]
    aux_loss: Tensor  # summed over the tokens
    requests: Tensor  # [B, E] of each sequence, before any are truncated
    entropy: Tensor  # summed over the tokens
    precedence: Tensor | None  # [T * K] the requests in the order that capacity serves them; None is by position
    skips: bool = False  # whether `expert` may hold E, which stands for no route


def precise_linear(x: Tensor, weight: Tensor) -> Tensor:
    """A projection in fp32 or better, whatever autocast says: bf16 would tie scores that differ."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    with torch.autocast(x.device.type, enabled=False):
        return linear(x.to(dtype), weight.to(dtype))


def sequence_counts(own: Tensor, context: ContextSplit | None) -> tuple[Tensor, Tensor | None]:
    """Of [B, ...] counts: those of the whole sequences, and those of the positions that earlier workers have."""
    return (own, None) if context is None else once(lambda: context.counts(own))


class Router(nn.Module):
    """Subclass it, and override `logits`, `select` or `rebalance`. docs/routing.md has the rules.

    `__init__` runs on the CPU, under a seed that is the same on every worker, and what it draws is kept.
    """

    balance_bias: Tensor | None
    balance_share: Tensor | None
    context: ContextSplit | None = None

    def __init__(self, width: int, config: MoEConfig) -> None:
        super().__init__()
        self.config, experts = config.resolved(), config.experts
        drawn = torch.randn(experts, width, dtype=torch.float32) * (3 * width) ** -0.5
        self.weight = nn.Parameter(drawn.to(torch.get_default_dtype()))
        even = torch.full((experts,), 1 / experts, dtype=torch.promote_types(self.weight.dtype, torch.float32))
        self.register_buffer("balance_bias", torch.zeros_like(even) if config.bias_rate else None)
        self.register_buffer("balance_share", even if config.balance_over == "batch" else None)
        self.choose, self._hold = TopK(), Decision()

    @property
    def has_state(self) -> bool:
        """Whether `rebalance` may do anything."""
        return type(self) is not Router or self.balance_bias is not None or self.balance_share is not None

    def logits(self, tokens: Tensor) -> Tensor:
        """[T, D] tokens to [T, E] logits."""
        return precise_linear(tokens, self.weight)

    def select(self, scores: Tensor) -> Tensor:
        """[T, K] different experts for each token. The [T, E] scores have the bias in, and -inf in shut groups."""
        return self.choose(scores, self.config.top_k)

    @torch.no_grad()
    def rebalance(self, load: Tensor) -> None:
        """Moves the state, once a step, by the [E] requests of the global batch. With no requests it stays."""
        if self.balance_bias is not None:  # in integers, so that every layout sees the same side of the mean
            self.balance_bias.add_((load.sum() - len(load) * load).sign(), alpha=self.config.bias_rate)
        self.note_shares(load)

    def note_shares(self, load: Tensor) -> None:
        """For the next step's balancing loss."""
        if (share := self.balance_share) is not None:
            total = load.sum()
            share.copy_(torch.where(total > 0, load.to(share.dtype) / total, share))

    def forward(self, tokens: Tensor, row: Tensor, rows: int) -> Routing:
        """Routes [T, D] tokens, of which token t is in sequence `row[t]`."""
        config, own = self.config, type(self) is not Router
        logits = self._own_logits(tokens) if own else self.logits(tokens)
        if config.noise and self.training:
            logits = logits + config.noise * torch.randn_like(logits)
        log_total = logits.logsumexp(-1, keepdim=True)
        softmax = config.scores == "softmax"
        log_scores = logits if softmax else F.logsigmoid(logits)  # up to a constant for each token
        chances = log_scores.softmax(-1)
        scores = chances if softmax else logits.sigmoid()

        if own or self.balance_bias is not None or config.top_groups < config.groups:
            steered = self._steered(scores.detach())
            expert = self._own_selection(steered) if own else self.select(steered)
        else:
            expert = self.select(logits)  # the scores' order, without the ties that rounding makes
        if config.renormalize or (config.renormalize is None and config.top_k > 1):
            gates = log_scores.gather(1, expert).softmax(-1)  # no 0 / 0 where the chosen scores all underflow
        else:
            gates = scores.gather(1, expert)
        precedence = None
        if config.truncate == "score":
            precedence = self._hold(scores.detach().gather(1, expert).flatten().argsort(descending=True, stable=True))

        requests = count((row[:, None] * config.experts + expert).flatten(), rows * config.experts)
        requests = requests.view(rows, config.experts)
        balance = self._balance(chances, requests, row)
        aux_loss = config.balance_weight * balance + config.z_weight * log_total.square().sum()  # ST-MoE's z-loss
        with torch.no_grad():
            entropy = (chances * ((log_total if softmax else log_scores.logsumexp(-1, True)) - log_scores)).sum()
        return Routing(expert, gates, aux_loss, requests, entropy, precedence)

    def _steered(self, scores: Tensor) -> Tensor:
        """What experts are picked by. As in DeepSeek-V3, the bias and the groups never reach the gates."""
        config = self.config
        if self.balance_bias is not None:
            scores = scores + self.balance_bias
        if config.top_groups == config.groups:
            return scores
        grouped = scores.unflatten(1, (config.groups, config.experts // config.groups))
        merit = grouped.topk(config.group_scores or max(config.top_k // config.top_groups, 1)).values.sum(-1)
        shut = torch.ones_like(merit, dtype=torch.bool).scatter_(1, merit.topk(config.top_groups).indices, False)
        return grouped.masked_fill(shut[..., None], -torch.inf).flatten(1)

    def _balance(self, chances: Tensor, requests: Tensor, row: Tensor) -> Tensor:
        """Switch Transformer's loss, E * sum(share of requests * score), summed over the tokens.

        The shares are the token's own sequence's, or the last step's. Neither depends on how this batch is cut.
        """
        share = self.balance_share
        if share is None:
            requests = sequence_counts(requests, self.context)[0] if self.config.balance_weight else requests
            share = (requests.to(chances.dtype) / requests.sum(1, keepdim=True).clamp(min=1)).index_select(0, row)
        return self.config.experts * (chances * share).sum()

    def _own_logits(self, tokens: Tensor) -> Tensor:
        with torch.autocast(tokens.device.type, enabled=False):
            logits = self.logits(tokens.to(next(self.parameters(), tokens).dtype))
        shape = len(tokens), self.config.experts
        if not isinstance(logits, Tensor) or logits.shape != shape or not logits.is_floating_point():
            raise self._misuse("logits", f"floats of shape [tokens, experts] = {shape}, not {_described(logits)}")
        dtype = torch.promote_types(logits.dtype, torch.float32)
        return logits.to(dtype).clamp(min=torch.finfo(dtype).min)  # a mask of -inf would make the entropy NaN

    def _own_selection(self, scores: Tensor) -> Tensor:
        if type(self).select is Router.select:  # the checks would make a GPU wait
            return self.select(scores)
        with torch.autocast(scores.device.type, enabled=False):
            expert = self.select(scores)
        shape = len(scores), self.config.top_k
        if not isinstance(expert, Tensor) or expert.shape != shape or expert.dtype != torch.int64:
            raise self._misuse("select", f"int64 ids of shape [tokens, top_k] = {shape}, not {_described(expert)}")
        wrong = ((expert < 0) | (expert >= self.config.experts)).any(1) | (expert.sort().values.diff() == 0).any(1)
        if wrong.any():
            wanted = f"different ids from 0 to {self.config.experts - 1} for a token"
            raise self._misuse("select", f"{wanted}, not {expert[wrong][0].tolist()}")
        return self._hold(expert)

    def _misuse(self, method: str, wanted: str) -> ConfigError:
        return ConfigError(f"{type(self).__module__}.{type(self).__qualname__}.{method} must return {wanted}.")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keeps the state in fp32 through `.bfloat16()`, in which a step of the bias would round to nothing."""
        state = {
            name: value for name in ("balance_bias", "balance_share") if (value := getattr(self, name)) is not None
        }
        super()._apply(fn, recurse)
        for name, before in state.items():
            if (after := self.get_buffer(name)).itemsize < 4:
                setattr(self, name, before.to(after.device))
        return self


def _described(value: object) -> str:
    return f"{value.dtype} of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__


MakeRouter = Callable[[int, MoEConfig], Router]


def named_router(named: dict[str, Any] | None) -> MakeRouter:
    """Imports what `model.moe.router` names. Nothing but a subclass of `Router` is ever called."""
    return Target(f"{MoEConfig.prefix}router", named).bind("width", "config", base=Router) if named else Router


def build_router(make: MakeRouter, width: int, config: MoEConfig, seed: int) -> Router:
    """On the CPU and from `seed` alone, so that its weights are the same on any device and layout."""
    if isinstance(make, torch.nn.Module) or not callable(make):
        raise ConfigError("router must be a subclass of raymoe.Router or a partial of one, not an instance or a name.")
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        router = make(width, config.resolved())
    if not isinstance(router, Router):
        raise ConfigError(f"router={make!r} must give a raymoe.Router, not {type(router).__name__}.")
    if "balance_bias" not in getattr(router, "_buffers", ()):
        raise ConfigError(f"{type(router).__qualname__}.__init__ must call super().__init__(width, config).")
    return router
