"""A worker's tensors at the fullest moment of a step.

Activations grow through forward and shrink through backward, while gradients grow. So the peak is at the loss, in
one branch's backward, or at the end of backward. Each of these moments is added up, and the largest is taken.
"""

from collections.abc import Iterator
from typing import NamedTuple

from raymoe.config.hardware import LOGITS_PER_CHUNK, MUON_BATCH
from raymoe.config.sizes import Counts
from raymoe.plan.workload import Branch, Workload

INTEGER = 8  # bytes of a value of a coupled stream


class Memory(NamedTuple):
    """Bytes."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    temporaries: float

    @property
    def total(self) -> float:
        return sum(self)


def peak_memory(work: Workload) -> Memory:
    weights, trained = _weights(work), _share(work, work.tuned.trained)
    moments = [
        Memory(
            weights,
            trained if work.micro_batches > 1 else min(gradients, trained),
            2 * trained - _share(work, work.muon),
            activations,
            temporaries + _casts(work),
        )
        for gradients, activations, temporaries in _moments(work)
    ]
    return max(moments, key=sum)


def _moments(work: Workload) -> Iterator[tuple[float, float, float]]:
    """The gradients that this micro-batch has finished, the activations and the temporaries."""
    model, chain = work.config.model, work.branches
    stream = work.tokens * model.width * work.wide
    integers = 2 * work.tokens * model.width * INTEGER if model.stream == "coupled" else 0
    table = model.vocab * model.width * work.wide  # the embedding, or the output projection
    is_first, is_last = work.stage == 0, work.stages_ahead == 0
    tables = table * (is_first or is_last if model.tie_embeddings else is_first + is_last)
    # FSDP keeps the tables gathered all through a micro-batch, and reduces their gradients only at its end.
    gathered = tables if work.is_sharded else 0
    kinds = work.tuned.kinds
    table *= work.tuned.tables * work.wide >= table  # from here on, its gradient
    # The output projection's gradient comes first. It waits for FSDP, or for that of the embedding that it is tied to.
    waits = work.is_sharded or model.tie_embeddings
    gradients, waiting = (0.0, table * is_last) if waits else (float(table * is_last), 0)

    activations = sum(_kept(work, branch) for branch in chain) + (integers if model.memory == "reversible" else 0)
    # Later micro-batches have been through forward, and what was sent of the newest may still be held.
    activations *= min(work.micro_batches, work.stages_ahead + 1)
    gathered += stream * (2 * (not is_last) + (not is_first))
    ends = stream * (2 if model.stream == "single" else 4)  # the last norm's input and output, and a coupled pair
    yield 0, activations, gathered + ends + _loss(work, table) * is_last

    for branch in reversed(chain):
        weights = branch.dense + branch.experts
        scratch = _ahead(work) + branch.scratch + stream * (2 if integers else 1)  # with the streams' gradients
        if model.memory == "reversible":
            scratch += integers + stream  # the streams as they are rewound, and the branch's input
        learning = branch.dense * ("dense" in kinds), branch.experts * ("experts" in kinds)
        new = sum(learning) * work.narrow  # the gradients, before they are widened or added to `.grad`
        fresh = branch.saved if branch.rerun else 0
        whole = weights * work.sent if work.is_sharded and (work.config.replicas > 1 or not branch.experts) else 0
        yield gradients, activations + fresh, gathered + waiting + whole + scratch + new
        if whole:  # FSDP copies what it gathers out of a buffer, and experts once more to put their rows in order
            yield gradients, activations, gathered + waiting + whole * (3 if branch.experts else 2)
        activations -= _kept(work, branch)
        gradients += _held(work, *learning)

    if work.is_sharded:
        yield _weights(work), 0, 2 * tables  # their gradients, beside the gathered weights and then a buffer to reduce
    else:
        embedding = waiting + (
            table * is_first if work.micro_batches > 1 else 0
        )  # its gradients, before they are added
        yield _weights(work), 0, max(embedding, _bucket(work, chain, table * (is_first or is_last)))
    if any(work.muon):  # a batch of whole updates, and again in stacks
        sizes = work.muon.dense, work.muon.experts / work.config.parallel.expert
        largest = max(branch.dense for branch in chain), work.moe.experts * 2 / 3
        batch = max(min(size, max(2 * MUON_BATCH, most)) for size, most in zip(sizes, largest, strict=True))
        yield _weights(work), 0, 2 * batch * (work.sent if work.device == "cuda" else work.wide)


def _casts(work: Workload) -> float:
    """The copies in bf16 that serve a whole step. FSDP's weights, and those that are held in bf16, have none."""
    dense, experts = (held - narrow for held, narrow in zip(work.tuned.held, work.tuned.narrow, strict=True))
    dense -= work.architecture.outer.dense_size - work.architecture.outer.matrix_size
    if work.is_sharded:
        dense, experts = 0, experts * (work.config.replicas == 1)
    return work.cast * (dense + experts / work.config.parallel.expert)


def _ahead(work: Workload) -> float:
    """What FSDP prefetches."""
    sizes = (branch.dense + branch.experts * (work.config.replicas > 1) for branch in work.branches)
    return work.sent * min(sizes) if work.gathers_narrow and work.config.model.memory != "reversible" else 0


def _weights(work: Workload) -> float:
    return _share(work, work.tuned.held) - _share(work, work.tuned.narrow) * (1 - 2 / work.wide)


def _share(work: Workload, counts: Counts) -> float:
    return _held(work, counts.dense, counts.experts / work.config.parallel.expert)


def _held(work: Workload, dense: float, experts: float) -> float:
    """Bytes of these parameters that stay on one worker."""
    if work.is_sharded:
        dense, experts = dense / work.config.stage_workers, experts / work.config.replicas
    return work.wide * (dense + experts)


def _kept(work: Workload, branch: Branch) -> float:
    """Bytes that a branch holds from its forward to its backward."""
    model = work.config.model
    if model.memory == "reversible":
        return 0
    own_input = work.tokens * model.width * work.wide
    if branch.rerun:
        return own_input + (branch.delivered if model.keep_delivered else 0)
    return own_input + branch.saved


def _loss(work: Workload, table: float) -> float:
    model = work.config.model
    rows = min(work.tokens, max(1, LOGITS_PER_CHUNK[work.device] // model.vocab))
    making = work.narrow + work.wide * (2 if work.cast else 1)  # logits, a widened copy, and log-probabilities
    making = work.narrow if work.device == "cuda" and work.wide == 4 else making  # Triton's kernel works in place
    chunk = model.vocab * rows * making
    inputs = work.tokens * model.width * (work.cast + work.narrow)  # a cast, and the gradient
    return (
        inputs + table + max(chunk + table * work.cast / work.wide * work.is_sharded, table)
    )  # backward scales a copy of the gradient


def _bucket(work: Workload, chain: list[Branch], table: float) -> float:
    """The flat copy of gradients that one all-reduce takes. It closes on the first parameter that fills it."""
    config, size = work.config, work.tuned.trained
    limit = config.parallel.bucket_mb * 2**20
    dense = min(work.wide * size.dense, limit + table) if config.stage_workers > 1 else 0
    largest = work.wide * max(branch.experts for branch in chain) * 2 / 3
    experts = min(work.wide * size.experts / config.parallel.expert, limit + largest) if config.replicas > 1 else 0
    return max(dense, experts)
