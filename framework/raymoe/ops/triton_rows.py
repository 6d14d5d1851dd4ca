"""The device code of the norm, the rotation and the loss: one pass over each row, with sums in fp32."""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl


@triton.jit
def _mean(tile, HEADS: tl.constexpr, D: tl.constexpr, PER_HEAD: tl.constexpr):
    sums = tl.sum(tile, 1, keep_dims=True)
    return sums / D if PER_HEAD else tl.sum(sums, 0, keep_dims=True) / (HEADS * D)


@triton.jit
def _sine(sin, position, column, D: tl.constexpr):
    """With the sign by which each feature takes its partner."""
    values = tl.load(sin + position * (D // 2) + column % (D // 2)).to(tl.float32)
    return tl.where(column < D // 2, -values, values)


@triton.jit(do_not_specialize=["T", "L"])
def norm_kernel(
    x,  # [T, HEADS, D], with rows STRIDE apart
    weight,  # [D] if PER_HEAD, else [HEADS, D]; or None for no norm
    cos,  # [L, D], or None for no rotation
    sin,  # [L, D / 2]
    out,  # out [T, HEADS, D]
    T,
    L,
    eps,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    PER_HEAD: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    ROWS: tl.constexpr,
):
    head, column = tl.arange(0, DOWN)[:, None], tl.arange(0, ACROSS)[None, :]
    inside, partner = (head < HEADS) & (column < D), (column + D // 2) % D
    of_head = head * (0 if PER_HEAD else D)
    for row in range(tl.program_id(0) * ROWS, tl.minimum((tl.program_id(0) + 1) * ROWS, T)):
        start = x + tl.cast(row, tl.int64) * STRIDE + head * D
        y = tl.load(start + column, inside, 0.0).to(tl.float32)
        if weight is not None:
            scale = tl.rsqrt(_mean(y * y, HEADS, D, PER_HEAD) + eps)
            y *= scale * tl.load(weight + of_head + column, inside, 0.0).to(tl.float32)
        if cos is not None:
            other = tl.load(start + partner, inside, 0.0).to(tl.float32)
            if weight is not None:
                other *= scale * tl.load(weight + of_head + partner, inside, 0.0).to(tl.float32)
            y *= tl.load(cos + row % L * D + column, column < D, 0.0).to(tl.float32)
            y += other * _sine(sin, row % L, column, D)
        tl.store(out + tl.cast(row, tl.int64) * (HEADS * D) + head * D + column, y, inside)


@triton.jit(do_not_specialize=["T", "L"])
def norm_gradient_kernel(
    x,
    weight,
    cos,
    sin,
    d_out,
    d_x,  # out, laid out as x
    d_weight,  # out [programs, HEADS, D], or None
    T,
    L,
    eps,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    PER_HEAD: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    ROWS: tl.constexpr,
):
    head, column = tl.arange(0, DOWN)[:, None], tl.arange(0, ACROSS)[None, :]
    inside, partner = (head < HEADS) & (column < D), (column + D // 2) % D
    total = tl.zeros((DOWN, ACROSS), tl.float32)
    for row in range(tl.program_id(0) * ROWS, tl.minimum((tl.program_id(0) + 1) * ROWS, T)):
        start, at = d_out + tl.cast(row, tl.int64) * (HEADS * D) + head * D, tl.cast(row, tl.int64) * STRIDE
        grad = tl.load(start + column, inside, 0.0).to(tl.float32)
        if cos is not None:
            grad *= tl.load(cos + row % L * D + column, column < D, 0.0).to(tl.float32)
            grad -= tl.load(start + partner, inside, 0.0).to(tl.float32) * _sine(sin, row % L, column, D)
        if weight is not None:
            unit = tl.load(x + at + head * D + column, inside, 0.0).to(tl.float32)
            scale = tl.rsqrt(_mean(unit * unit, HEADS, D, PER_HEAD) + eps)
            unit *= scale
            total += grad * unit
            grad *= tl.load(weight + head * (0 if PER_HEAD else D) + column, inside, 0.0).to(tl.float32)
            grad = (grad - unit * _mean(grad * unit, HEADS, D, PER_HEAD)) * scale
        tl.store(d_x + at + head * D + column, grad, inside)
    if d_weight is not None:
        tl.store(d_weight + tl.program_id(0).to(tl.int64) * (HEADS * D) + head * D + column, total, inside)


@triton.jit
def cross_entropy_kernel(
    logits,  # [T, PADDED], of which the first V count. With TRAIN, it gets their gradient
    targets,  # [T]
    losses,  # out [T]
    V: tl.constexpr,
    PADDED: tl.constexpr,
    TRAIN: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0)
    logits += row.to(tl.int64) * PADDED
    target, lane = tl.load(targets + row), tl.arange(0, BLOCK)
    top, total, chosen = -float("inf"), 0.0, 0.0
    for start in range(0, V, BLOCK):
        values = tl.load(logits + start + lane, start + lane < PADDED, 0.0).to(tl.float32)
        values = tl.where(start + lane < V, values, -float("inf"))
        higher = tl.maximum(top, tl.max(values, 0))
        total = total * tl.exp(top - higher) + tl.sum(tl.exp(values - higher), 0)
        top = higher
        chosen += tl.sum(tl.where(start + lane == target, values, 0.0), 0)
    log_total = top + tl.log(total)
    tl.store(losses + row, log_total - chosen)
    if TRAIN:
        for start in range(0, PADDED, BLOCK):
            values = tl.load(logits + start + lane, start + lane < PADDED, 0.0).to(tl.float32)
            grad = tl.where(start + lane < V, tl.exp(values - log_total), 0.0) - (start + lane == target)
            tl.store(logits + start + lane, grad, start + lane < PADDED)
