"""The device code of the fused experts. All but the weights are contiguous, and every element has one writer.

Sizes of the model are compile-time constants, and nothing is specialised on the number of tokens or routes, so a
model compiles once. Programs that are neighbours in the grid share an expert, and find its weights in the L2 cache.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton reads a parameter's annotation as its device type, so pointers, which come in several types, have none.

import triton
import triton.language as tl

# These may be slices that start anywhere, and a change of alignment would compile the kernel again.
ROUTE_VECTORS = ["token", "gates"]


@triton.jit
def _row_tile(bounds, slot, E: tl.constexpr, ROWS: tl.constexpr):
    """The expert of a slot in the grid, the slot's first route, and the end of the expert's routes.

    Expert e's slots start at `bounds[e] // ROWS + e`. That leaves room for each ragged last tile within
    `R // ROWS + E` slots, which the host knows without the counts. A spare slot begins at or after the end.
    """
    expert = slot * 0
    for bit in tl.static_range((E - 1).bit_length() - 1, -1, -1):
        probe = tl.minimum(expert + (1 << bit), E - 1)
        expert = tl.where(tl.load(bounds + probe) // ROWS + probe <= slot, probe, expert)
    start = tl.load(bounds + expert)
    return expert.to(tl.int64), start + (slot - start // ROWS - expert) * ROWS, tl.load(bounds + expert + 1)


@triton.jit
def _inside(index, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """`index < SIZE`, in a form that compiles to nothing when the blocks fit exactly."""
    return (index < SIZE) | (SIZE % BLOCK == 0)


@triton.jit
def _dot(a, b, total):
    return tl.dot(a, b, total, input_precision="ieee")  # or fp32 would be rounded to tf32


@triton.jit
def _halves(tile):
    """The left and right halves. A thread holds matching columns of both, so no data moves."""
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _in_turns(tile):
    """The even and the odd columns."""
    return tile.reshape(tile.shape[0], tile.shape[1] // 2, 2).split()


@triton.jit
def _sides(a, b, LIMIT: tl.constexpr, ALPHA: tl.constexpr, OFFSET: tl.constexpr):
    """As `sides` in clamp.py. A limit of 0 is no clamp, and compiles to nothing. NaN stays NaN."""
    if LIMIT > 0:
        a = tl.where(a > LIMIT, LIMIT, a) * ALPHA
        b = (tl.where(b > LIMIT, LIMIT, tl.where(b < -LIMIT, -LIMIT, b)) + OFFSET) / ALPHA
    return a, b


@triton.jit(do_not_specialize_on_alignment=ROUTE_VECTORS)
def up_kernel(
    x,  # [T, D]
    w_in,  # [E, 2H, D], by the strides given
    bias,  # [E, 2H] or None
    gates,  # [R]
    token,  # [R]
    bounds,  # [E + 1]
    up,  # out [R, 2H]: a, b = x[token] @ w_in[e].T
    hidden,  # out [R, H]: gates * silu(a) * b
    E: tl.constexpr,
    D: tl.constexpr,
    H: tl.constexpr,
    STRIDE_H: tl.constexpr,
    STRIDE_D: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    OFFSET: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    HALF: tl.constexpr = COLUMNS // 2
    ACROSS: tl.constexpr = (H + HALF - 1) // HALF
    expert, begin, end = _row_tile(bounds, tl.program_id(0) // ACROSS, E, ROWS)
    if begin >= end:
        return
    left = tl.program_id(0) % ACROSS * HALF
    route = begin + tl.arange(0, ROWS)
    source = tl.minimum(route, end - 1)  # rows past the end repeat the last, which spares the loop a mask

    # One wide product makes matching columns of a and b, and reads x from shared memory once for both.
    both = tl.arange(0, COLUMNS)
    w_row = 2 * left + both if INTERLEAVED else both // HALF * H + left + both % HALF
    real = (_inside(w_row, 2 * H, COLUMNS) if INTERLEAVED else _inside(left + both % HALF, H, HALF))[None, :]
    inner = tl.arange(0, DEPTH)
    x_tile = x + tl.load(token + source)[:, None] * D + inner[None, :]
    w_tile = w_in + expert * 2 * H * D + (w_row[None, :] * STRIDE_H + inner[:, None] * STRIDE_D)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(0, D, DEPTH):
        deep = _inside(k + inner, D, DEPTH)
        w = tl.load(w_tile + k * STRIDE_D, deep[:, None] & real, 0.0)
        total = _dot(tl.load(x_tile + k, deep[None, :], 0.0), w, total)
    if bias is not None:
        total += tl.load(bias + expert * 2 * H + w_row[None, :], real, 0.0).to(tl.float32)

    if INTERLEAVED:
        a, b = _in_turns(total)
    else:
        a, b = _halves(total)
    column = left + tl.arange(0, HALF)[None, :]
    mask = (route < end)[:, None] & _inside(column, H, HALF)
    row = route.to(tl.int64)[:, None]
    p, q = _sides(a, b, LIMIT, ALPHA, OFFSET)
    gated = (p * tl.sigmoid(p) * q * tl.load(gates + source)[:, None]).to(hidden.dtype.element_ty)
    a, b = a.to(up.dtype.element_ty), b.to(up.dtype.element_ty)  # narrowed first, which frees registers
    if INTERLEAVED:
        tl.store(up + row * 2 * H + w_row[None, :], tl.interleave(a, b), (route < end)[:, None] & real)
    else:
        tl.store(up + row * 2 * H + column, a, mask)
        tl.store(up + row * 2 * H + H + column, b, mask)
    tl.store(hidden + row * H + column, gated, mask)


@triton.jit
def project_kernel(
    rows,  # [R, K]
    weight,  # [E, K, N], by the strides given
    bounds,  # [E + 1]
    out,  # out [R, N]: rows @ weight[e]
    E: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    STRIDE_K: tl.constexpr,
    STRIDE_N: tl.constexpr,
    SWEEP: tl.constexpr,  # divides the number of tiles across N
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    ACROSS: tl.constexpr = (N + COLUMNS - 1) // COLUMNS // SWEEP
    expert, begin, end = _row_tile(bounds, tl.program_id(0) // ACROSS, E, ROWS)
    if begin >= end:
        return
    row = tl.arange(0, ROWS)[:, None]
    inner = tl.arange(0, DEPTH)
    rows += begin.to(tl.int64) * K
    out += begin.to(tl.int64) * N
    weight += expert * K * N
    row_tile = rows + tl.minimum(row, end - begin - 1) * K + inner[None, :]

    # K is short for fine experts. As one flat loop, the next tile's loads travel while this tile is stored.
    STEPS: tl.constexpr = (K + DEPTH - 1) // DEPTH
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(SWEEP * STEPS):
        k = step % STEPS * DEPTH
        column = (tl.program_id(0) % ACROSS * SWEEP + step // STEPS) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        deep, wide = _inside(k + inner, K, DEPTH), _inside(column, N, COLUMNS)
        w_tile = weight + ((k + inner)[:, None] * STRIDE_K + column * STRIDE_N)
        total = _dot(tl.load(row_tile + k, deep[None, :], 0.0), tl.load(w_tile, deep[:, None] & wide, 0.0), total)
        if step % STEPS == STEPS - 1:
            tl.store(out + (row * N + column), total, (row < end - begin) & wide)
            total = tl.zeros((ROWS, COLUMNS), tl.float32)


@triton.jit(do_not_specialize=["T"])
def combine_kernel(
    routes,  # [R, D]
    order,  # [R]
    token_bounds,  # [T + 1]
    out,  # out [T, D]: the sum of each token's routes
    T,
    D: tl.constexpr,
    FAN_OUT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    ACROSS: tl.constexpr = (D + COLUMNS - 1) // COLUMNS
    token = tl.program_id(0) // ACROSS * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    wide = _inside(column, D, COLUMNS)
    begin, end = tl.load(token_bounds + token, token < T, 0), tl.load(token_bounds + token + 1, token < T, 0)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for i in tl.range(FAN_OUT, loop_unroll_factor=DEPTH):  # unrolled, so that the loads travel together
        route = tl.load(order + begin + i, begin + i < end, 0)
        total += tl.load(routes + route * D + column, (begin + i < end) & wide, 0.0).to(tl.float32)
    tl.store(out + token.to(tl.int64) * D + column, total, (token < T) & wide)


@triton.jit(do_not_specialize_on_alignment=ROUTE_VECTORS)
def up_gradient_kernel(
    d_y,  # [T, D]
    w_out,  # [E, D, H], by the strides given
    up,  # [R, 2H]
    gates,  # [R]
    token,  # [R]
    bounds,  # [E + 1]
    d_up,  # out [R, 2H]
    d_gates,  # out [R, tiles across H]: each tile's part of the gate's gradient
    hidden,  # out [R, H]: made again, for the gradient of w_out
    E: tl.constexpr,
    D: tl.constexpr,
    H: tl.constexpr,
    STRIDE_D: tl.constexpr,
    STRIDE_H: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    OFFSET: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    ACROSS: tl.constexpr = (H + COLUMNS - 1) // COLUMNS
    expert, begin, end = _row_tile(bounds, tl.program_id(0) // ACROSS, E, ROWS)
    if begin >= end:
        return
    across = tl.program_id(0) % ACROSS
    source = tl.minimum(begin + tl.arange(0, ROWS), end - 1)
    column = across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    wide = _inside(column, H, COLUMNS)

    inner = tl.arange(0, DEPTH)
    d_y_tile = d_y + tl.load(token + source)[:, None] * D + inner[None, :]
    w_tile = w_out + expert * D * H + (inner[:, None] * STRIDE_D + column * STRIDE_H)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(0, D, DEPTH):
        deep = _inside(k + inner, D, DEPTH)
        w = tl.load(w_tile + k * STRIDE_D, deep[:, None] & wide, 0.0)
        total = _dot(tl.load(d_y_tile + k, deep[None, :], 0.0), w, total)

    # A quarter of the columns at a time: all at once would spill registers.
    halves = _halves(total.to(up.dtype.element_ty))
    quarters = _halves(halves[0]) + _halves(halves[1])
    up += begin.to(tl.int64) * 2 * H
    d_up += begin.to(tl.int64) * 2 * H
    hidden += begin.to(tl.int64) * H
    row = tl.arange(0, ROWS)[:, None]
    gate = tl.load(gates + source)[:, None]
    d_gate = tl.zeros((ROWS,), tl.float32)
    for i in tl.static_range(4):
        part = across * COLUMNS + i * (COLUMNS // 4) + tl.arange(0, COLUMNS // 4)[None, :]
        mask = (row < end - begin) & _inside(part, H, COLUMNS)
        pair = 2 * (across * COLUMNS + i * (COLUMNS // 4)) + tl.arange(0, COLUMNS // 2)[None, :]
        paired = (row < end - begin) & _inside(pair, 2 * H, 2 * COLUMNS)
        if INTERLEAVED:
            a, b = _in_turns(tl.load(up + (row * 2 * H + pair), paired, 0.0).to(tl.float32))
        else:
            a = tl.load(up + (row * 2 * H + part), mask, 0.0).to(tl.float32)
            b = tl.load(up + (row * 2 * H + H + part), mask, 0.0).to(tl.float32)
        d_hidden = quarters[i].to(tl.float32)
        for_a, for_b = d_hidden, d_hidden
        if LIMIT > 0:
            for_a = tl.where(a > LIMIT, 0.0, d_hidden * ALPHA)
            for_b = tl.where(tl.abs(b) > LIMIT, 0.0, d_hidden / ALPHA)
        a, b = _sides(a, b, LIMIT, ALPHA, OFFSET)
        sigmoid = tl.sigmoid(a)
        silu = a * sigmoid
        d_gate += tl.sum(silu * b * d_hidden, 1)
        tl.store(hidden + (row * H + part), silu * b * gate, mask)
        d_a, d_b = (sigmoid + silu * (1 - sigmoid)) * b * (gate * for_a), silu * (gate * for_b)
        if INTERLEAVED:
            tl.store(d_up + (row * 2 * H + pair), tl.interleave(d_a, d_b), paired)
        else:
            tl.store(d_up + (row * 2 * H + part), d_a, mask)
            tl.store(d_up + (row * 2 * H + H + part), d_b, mask)
    tl.store(d_gates + begin.to(tl.int64) * ACROSS + across + row * ACROSS, d_gate[:, None], row < end - begin)


@triton.jit(do_not_specialize_on_alignment=ROUTE_VECTORS)
def weight_gradient_kernel(
    d_outputs,  # [T, M] if GATHER_OUTPUTS, else [R, M]
    inputs,  # [R, N] if GATHER_OUTPUTS, else [T, N]
    token,  # [R]
    bounds,  # [E + 1]
    out,  # out [E, M, N]: d_outputs.T @ inputs, over each expert's routes
    M: tl.constexpr,
    N: tl.constexpr,
    GATHER_OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    DOWN: tl.constexpr = (M + ROWS - 1) // ROWS
    ACROSS: tl.constexpr = (N + COLUMNS - 1) // COLUMNS
    expert = tl.program_id(0) // (DOWN * ACROSS)
    row = tl.program_id(0) // ACROSS % DOWN * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tall, wide = _inside(row, M, ROWS), _inside(column, N, COLUMNS)
    begin, end = tl.load(bounds + expert), tl.load(bounds + expert + 1)

    # One program sums all of an expert's routes, in order. An empty expert stores the zeros that it starts with.
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(begin, end, DEPTH):
        route = k + tl.arange(0, DEPTH)
        real = route < end
        by_token, by_route = tl.load(token + route, real, 0), route.to(tl.int64)
        a = d_outputs + (by_token if GATHER_OUTPUTS else by_route)[None, :] * M + row
        b = inputs + (by_route if GATHER_OUTPUTS else by_token)[:, None] * N + column
        total = _dot(tl.load(a, tall & real[None, :], 0.0), tl.load(b, real[:, None] & wide, 0.0), total)
    tl.store(out + expert.to(tl.int64) * M * N + (row * N + column), total, tall & wide)
