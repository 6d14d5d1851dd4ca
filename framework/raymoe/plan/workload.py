"""What one worker does for one micro-batch, when every row is full, every block runs and the load is even.

A branch's terms list the tensors that the model's code makes. Shapes are written with T tokens, D width, Q and K the
widths of all queries and all keys, E experts and H hidden.
"""

import functools
import math
from dataclasses import dataclass, replace
from statistics import NormalDist, fmean

from raymoe.config import Config, ConfigError
from raymoe.config.sizes import Architecture, Counts, Part, Tuned

INDEX = 8  # bytes


@dataclass(frozen=True)
class Branch:
    dense: int  # parameters, leaving out the norms' few
    experts: int  # parameters of this worker's experts, before any sharding over their replicas
    flops: float  # of forward. Backward has twice as many
    saved: float  # bytes that forward leaves for backward, besides the input
    scratch: float  # bytes that backward needs for a moment, besides the weights' gradients
    rerun: bool  # whether forward runs again in backward, in place of saving
    delivered: float = 0  # bytes that the all-to-alls bring in one forward
    moved: float = 0  # bytes that all but the matmuls read and write, both ways, as benchmarks/counts.py counts


@dataclass(frozen=True)
class Workload:
    config: Config
    stage: int
    architecture: Architecture  # these two are the stage's
    tuned: Tuned
    device: str
    precision: str
    kernel: str
    wide: int  # bytes of a weight, a gradient, a moment or a value of the residual stream
    narrow: int  # bytes of a matmul's operand
    sent: int  # bytes of a value that travels
    micro_batches: int  # in one step, whose gradients accumulate
    tokens: int
    routes: float  # that this worker's tokens take, and so also that its experts compute
    rows: float  # tokens that it sends to other workers, and so also that it receives

    @classmethod
    def of(cls, config: Config, stage: int, architecture: Architecture, tuned: Tuned) -> "Workload":
        model, moe = config.model, config.model.moe
        device = "cpu" if config.cluster.device == "cpu" else "cuda"
        precision, kernel = config.train.precision, moe.kernel
        if precision == "auto":
            precision = "bf16" if device == "cuda" else "fp32"
        if kernel == "auto":
            on_gpu = "grouped" if config.lora.rank else "triton"
            kernel = "looped" if precision == "fp64" else "native" if device == "cpu" else on_gpu
        wide, sent = {"bf16": (4, 2), "fp32": (4, 4), "fp64": (8, 8)}[precision]
        narrow = wide if kernel == "native" else sent  # the C kernels round within their products
        tokens = config.micro_batch * model.seq_len // config.parallel.context
        routes, rows = _per_token(
            moe.experts, moe.top_k, moe.groups, moe.top_groups, config.parallel.expert, model.capacity, model.seq_len
        )
        counts = config.micro_batches, tokens, tokens * routes, tokens * rows
        return cls(config, stage, architecture, tuned, device, precision, kernel, wide, narrow, sent, *counts)

    @property
    def stages_ahead(self) -> int:
        return self.config.parallel.pipeline - 1 - self.stage

    @property
    def moe_layers(self) -> int:
        return sum(branch.experts > 0 for branch in self.branches)

    @property
    def is_sharded(self) -> bool:
        return self.config.parallel.shard and self.config.stage_workers > 1

    @property
    def muon(self) -> Counts:
        """The parameters that it updates, with those of all of the stage's experts."""
        dense, experts = self.tuned.trained
        return Counts(dense - self.tuned.tables, experts) if self.config.optim.algorithm == "muon" else Counts(0, 0)

    @property
    def cast(self) -> int:
        """Bytes of the second copy that mixed precision makes of a value."""
        return self.narrow if self.narrow < self.wide else 0

    @property
    def remote_routes(self) -> float:
        return self.routes * (1 - 1 / self.config.parallel.expert)

    @property
    def gathers_narrow(self) -> bool:
        return self.sent < self.wide and self.is_sharded

    @property
    def moe(self) -> Branch:
        return max(self.branches, key=lambda branch: branch.experts)

    @functools.cached_property
    def branches(self) -> list[Branch]:
        """In the order of forward."""
        parts, cost_of = self.architecture.branches.values(), {"attention": _attention, "mlp": _mlp, "moe": _moe}
        costs = {part: cost_of[part.kind](self, part) for part in set(parts)}
        return [costs[part] for part in parts]


def check_can_plan(config: Config) -> None:
    for key, entry, known in (
        ("model", config.model.custom, "its decoder"),
        ("optim", config.optim.custom, "its optimizers"),
    ):
        if entry is not None:
            raise ConfigError(
                f"{key}.custom cannot be planned: raymoe knows the memory and time only of {known}."
                f" Leave {key}.custom out to plan with that."
            )


def _reruns(work: Workload, name: str) -> bool:
    model = work.config.model
    return model.memory == "reversible" or (model.memory == "recompute" and model.recompute in ("both", name))


def _attention(work: Workload, part: Part) -> Branch:
    model, weights = work.config.model, part.matrix_size
    if not model.is_decoder:
        return _any_block(work, part)
    T, (D, Q) = work.tokens, part.matrices["out.weight"]
    context = work.config.parallel.context
    K = work.architecture.heads.swapped(context) // 2 - Q
    saved: float = T * work.narrow * (D + (Q + 2 * K) + (Q + K) + Q)  # normed input; q, k, v; rotated q, k; mixed
    if work.device == "cpu" and work.precision != "fp64" and model.qk_norm != "full":
        saved -= T * work.narrow * (Q + K)  # the C kernel rotates them again
    saved += _normalised(work, D + (Q + K) * (model.qk_norm != "none"))
    scratch = T * work.narrow * (2 * Q + 2 * K)  # gradients of the mixed values, and of q, k, v
    flops = T * (2 * weights + work.architecture.attention_flops)
    moved = _around(work, weights) + T * work.narrow * (5 * Q + 7 * K)  # queries and keys normed and rotated, and back
    return _with_swaps(work, Branch(weights, 0, flops, saved, scratch, _reruns(work, "attention"), moved=moved))


def _normalised(work: Workload, width: float) -> float:
    """A CPU has no fused norm for fp64, and the plain one also keeps its input once that is scaled."""
    return work.tokens * work.wide * width if work.device == "cpu" and work.precision == "fp64" else 0


def _with_swaps(work: Workload, attention: Branch) -> Branch:
    """Under context parallelism, the mixed values are kept by head and by position."""
    context, heads = work.config.parallel.context, work.architecture.heads
    if context == 1:
        return attention
    swapped, mixed = (
        work.tokens * work.narrow * each for each in (heads.swapped(context), heads.queries * heads.features / 2)
    )
    more = {"saved": mixed, "scratch": swapped - mixed, "delivered": swapped, "moved": 8 * swapped}
    return replace(attention, **{name: getattr(attention, name) + each for name, each in more.items()})


def _around(work: Workload, weights: float) -> float:
    """What any branch moves: in its norm, in the residual's sums, and in adding up its weights' gradients."""
    learning = weights * sum(work.tuned.trained) / sum(work.tuned.held)
    return work.tokens * work.config.model.width * (9 * work.wide + 4 * work.narrow) + learning * (
        2 * work.wide + work.narrow
    )


def _any_block(work: Workload, part: Part) -> Branch:
    """All of a `transformers` block but its MoE, from the sizes of its matrices alone."""
    T, weights = work.tokens, part.matrix_size
    outputs = sum(shape[0] for shape in part.matrices.values())
    normed = sum(shape[0] for name, shape in part.others.items() if "norm" in name)
    saved = T * (2 * work.narrow * outputs + 3 * work.wide * normed)  # a product, and what is made of it
    flops = T * (2 * weights + work.architecture.attention_flops)
    moved = _around(work, weights) + 10 * T * work.wide * outputs  # its own rotation takes a dozen passes
    scratch = T * work.narrow * outputs
    return _with_swaps(work, Branch(weights, 0, flops, saved, scratch, _reruns(work, "attention"), moved=moved))


def _mlp(work: Workload, part: Part) -> Branch:
    T, (D, H), weights = work.tokens, part.matrices["out.weight"], part.matrix_size
    saved = T * work.narrow * (D + 4 * H) + _normalised(work, D)  # normed input; a, b, silu(a) and their product
    scratch, moved = T * work.narrow * 2 * H, _around(work, weights) + T * work.narrow * 18 * H
    return Branch(weights, 0, 2 * T * weights, saved, scratch, _reruns(work, "experts"), moved=moved)


def _moe(work: Workload, part: Part) -> Branch:
    model, parallel = work.config.model, work.config.parallel
    T, E, D, H = work.tokens, model.moe.experts, model.width, model.moe.hidden
    shared_hidden = max(part.matrix_size - E * D, 0) // (3 * D)
    held, one_expert = E // parallel.expert, part.expert_size // E
    weights, arrived = held * one_expert, work.rows * D * work.narrow

    widened = work.narrow > work.sent  # the C kernel keeps a copy in fp32 for each of its calls
    saved: float = T * (work.wide + work.cast) * D  # the router's input, and its cast
    saved += widened * T * D * work.wide * (2 if parallel.expert > 1 and parallel.overlap else 1)
    saved += T * work.wide * 3 * E  # logits, scores and the balancing loss's shares
    saved += work.routes * (2 * H * work.narrow + 3 * INDEX + 2 * work.wide)  # up-projections, indices and gates
    saved += arrived + _normalised(work, D)
    if model.moe.scores == "sigmoid":
        saved += T * work.wide * 2 * E  # the scores, and what the logarithm of a sigmoid keeps
    if shared_hidden:  # as a dense MLP
        saved += T * (work.cast * D + work.narrow * 4 * shared_hidden)
    if work.device == "cpu":
        saved += arrived * work.sent / work.narrow  # `index_add_` keeps the results that came back
    if model.depth.skip:
        saved += T * (work.wide + work.narrow) * D  # the gate's input, and the output that it scales

    split = parallel.expert > 1 and parallel.overlap  # then a call of the kernel has the arrived routes at most
    routes, rows = (work.remote_routes, work.rows) if split else (work.routes, T + work.rows)
    scratch = {
        "looped": routes / held * work.narrow * (2 * D + 6 * H) + rows * work.wide * D,  # one expert at a time
        "native": routes / held * work.narrow * 3 * H + rows * work.wide * D,
        "grouped": routes * work.narrow * (D + 4 * H),
        "triton": routes * work.narrow * (D + 3 * H),
    }[work.kernel]
    scratch += arrived  # the results' gradients
    if split:
        scratch += (
            work.narrow * weights * ("experts" in work.tuned.kinds)
        )  # the arrived and the local routes' gradients
    elif parallel.expert > 1:  # the arrived tokens are joined to the local ones, and so are their gradients
        saved += T * D * (work.narrow - work.cast)
        scratch += T * D * work.narrow

    scratch = max(scratch, T * work.narrow * 2 * shared_hidden)

    flops = 2 * (T * part.matrix_size + work.routes * one_expert)
    moved = _around(work, part.matrix_size + weights) + T * (7 * work.wide * D + 40 * work.wide * E)  # and the router
    moved += work.narrow * (work.routes * (2 * D + 4 * H) + 2 * (T + work.rows) * D + 18 * T * shared_hidden)
    if work.kernel != "triton":  # gathers, and each step of SwiGLU, are passes of their own
        moved += work.narrow * work.routes * (3 * D + 30 * H)
    if parallel.expert > 1:  # rows are gathered and summed, each way, and two gradients of the weights are added
        moved += work.narrow * ((4 * work.rows + 10 * T) * D + 3 * weights * ("experts" in work.tuned.kinds))
    delivered = 2 * work.rows * D * work.sent
    return Branch(part.matrix_size, weights, flops, saved, scratch, _reruns(work, "experts"), delivered, moved)


@functools.cache
def _per_token(
    experts: int, top_k: int, groups: int, top_groups: int, workers: int, capacity: int | None, length: int
) -> tuple[float, float]:
    """The mean routes that a token keeps, and the other workers that it goes to, if it picks its experts at random."""
    # The chance that n of its experts are on one given worker. It goes there once, unless all n routes are dropped.
    size = experts // groups
    touched = max(1, round(groups / workers))  # groups on that worker. Exact if one count divides the other
    part = min(size, experts // workers)  # the experts that it holds of each
    chances = [0.0] * (top_k + 1)
    for opened, chance in enumerate(_hits(groups, touched, top_groups)):
        for n, given in enumerate(_hits(top_groups * size, opened * part, top_k)):
            chances[n] += chance * given
    positions = range(length // 512, length, max(1, length // 256))
    kept = [1.0] if capacity is None else [_has_room(top_k / experts, capacity, before) for before in positions]
    reached = fmean(1 - sum(chance * (1 - room) ** n for n, chance in enumerate(chances)) for room in kept)
    return top_k * fmean(kept), (workers - 1) * reached


def _hits(things: int, marked: int, draws: int) -> list[float]:
    """The chance that n of the draws, without replacement, are marked ones."""
    ways = [math.comb(marked, n) * math.comb(things - marked, draws - n) for n in range(min(draws, marked) + 1)]
    return [way / math.comb(things, draws) for way in ways]


def _has_room(share: float, capacity: int, before: int) -> float:
    """The chance that fewer than `capacity` earlier tokens chose an expert: a binomial, taken as normal."""
    if before < capacity or share == 1:
        return float(before < capacity)
    return NormalDist(before * share, math.sqrt(before * share * (1 - share))).cdf(capacity - 0.5)
