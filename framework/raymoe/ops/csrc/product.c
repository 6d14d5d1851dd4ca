// A matmul on one x86 core, whose operands' rows may lie anywhere. It sums in fp32.

#include "product.h"

#include <immintrin.h>
#include <string.h>

#ifndef FLOATS
#ifdef __AVX512F__
#define FLOATS 16
#else
#define FLOATS 8
#endif
#endif

typedef float Vector __attribute__((vector_size(4 * FLOATS), aligned(4), may_alias));

// A tile of the result lives in registers. Its rows of A stay in the L1 cache while a block of B, [DEPTH, BLOCK],
// streams past them from the L2. A transposed A is copied BAND rows at a time, which is whole tiles and cache lines.
enum { TILE_ROWS = FLOATS == 16 ? 8 : 6, TILE_COLUMNS = 2 * FLOATS, DEPTH = 256, BLOCK = 256, BAND = 48 };

typedef uint16_t Halves __attribute__((vector_size(2 * FLOATS), aligned(2), may_alias));
typedef uint32_t Bits __attribute__((vector_size(4 * FLOATS), aligned(4), may_alias));

// One, four or a vector of values from element `at` on. A bf16 is the upper half of its float.
static inline float one(const char *from, int64_t at, bool bf16) {
    union { uint32_t bits; float real; } wide = {bf16 ? (uint32_t)((const uint16_t *)from)[at] << 16 : 0};
    return bf16 ? wide.real : ((const float *)from)[at];
}

static inline __m128 four(const char *from, int64_t at, bool bf16) {
    if (!bf16) return _mm_loadu_ps((const float *)from + at);
    return _mm_castsi128_ps(_mm_unpacklo_epi16(_mm_setzero_si128(), _mm_loadl_epi64((const __m128i *)(from + 2 * at))));
}

static inline Vector vector(const char *from, int64_t at, bool bf16) {
    if (!bf16) return *(const Vector *)((const float *)from + at);
    return (Vector)(__builtin_convertvector(*(const Halves *)(from + 2 * at), Bits) << 16);
}

static inline const char *element(Matrix b, int64_t r, int64_t column, bool bf16) {
    return (const char *)b.start + ((b.index ? b.index[r] : r) * b.stride + column) * (bf16 ? 2 : 4);
}

// Copies [depth, columns] of B, from (k0, n0), into panels of [depth, TILE_COLUMNS] that are read front to back.
static inline __attribute__((always_inline)) void pack_block(float *panels, Matrix b, int64_t k0, int64_t depth,
                                                             int64_t n0, int64_t columns, bool bf16) {
    int64_t whole = columns / TILE_COLUMNS * TILE_COLUMNS;
    float *last = panels + whole * depth;
    if (whole < columns) memset(last, 0, depth * TILE_COLUMNS * sizeof(float));
    if (!b.transposed) {
        for (int64_t k = 0; k < depth; k++) {
            const char *from = element(b, k0 + k, n0, bf16);
            prefetch((const float *)element(b, k0 + least(k + AHEAD, depth - 1), n0, bf16), columns >> bf16);
            for (int64_t n = 0; n < whole; n += TILE_COLUMNS)
                for (int v = 0; v < 2; v++)
                    ((Vector *)(panels + n * depth + k * TILE_COLUMNS))[v] = vector(from, n + v * FLOATS, bf16);
            for (int64_t n = whole; n < columns; n++) last[k * TILE_COLUMNS + n - whole] = one(from, n, bf16);
        }
        return;
    }
    for (int64_t n = 0; n < columns; n += LINE) {  // in squares of one cache line, so that each line is met once
        float *to = panels + n / TILE_COLUMNS * TILE_COLUMNS * depth + n % TILE_COLUMNS;
        int64_t count = least(LINE, columns - n), fours = count / 4 * 4, squares = depth / 4 * 4;
        const char *from[LINE], *next[LINE];
#pragma GCC unroll 1
        for (int j = 0; j < count; j++) {
            from[j] = element(b, n0 + n + j, k0, bf16);
            next[j] = element(b, n0 + least(n + LINE + j, columns - 1), k0, bf16);
        }
        for (int64_t k = 0; k < squares; k += LINE)
#pragma GCC unroll 1
            for (int j = 0; j < fours; j += 4) {
                for (int i = 0; i < 4; i++) __builtin_prefetch(next[j + i] + k * (bf16 ? 2 : 4));
                for (int64_t q = k, end = least(k + LINE, squares); q < end; q += 4) {
                    __m128 square[4];
                    for (int i = 0; i < 4; i++) square[i] = four(from[j + i], q, bf16);
                    _MM_TRANSPOSE4_PS(square[0], square[1], square[2], square[3]);
                    for (int i = 0; i < 4; i++) _mm_storeu_ps(to + (q + i) * TILE_COLUMNS + j, square[i]);
                }
            }
#pragma GCC unroll 1
        for (int j = 0; j < count; j++)
            for (int64_t k = j < fours ? squares : 0; k < depth; k++) to[k * TILE_COLUMNS + j] = one(from[j], k, bf16);
    }
}

// Copies [rows, depth] of a transposed A, from (m0, k0), as [depth, BAND].
static void pack_band(float *band, Matrix a, int64_t m0, int64_t rows, int64_t k0, int64_t depth) {
    for (int64_t k = 0; k < depth; k++) {
        const float *from = row(a, k0 + k) + m0;
        prefetch(row(a, k0 + least(k + 2 * AHEAD, depth - 1)) + m0, rows);
        if (rows == BAND)
            for (int v = 0; v < BAND / FLOATS; v++) ((Vector *)(band + k * BAND))[v] = ((const Vector *)from)[v];
        else memcpy(band + k * BAND, from, rows * sizeof(float));
    }
}

static inline __attribute__((always_inline)) void tile(const float *const *a, bool banded, const Vector *panel,
                                                       int64_t depth, float *const *out, int64_t n, bool add) {
    Vector sums[TILE_ROWS][2] = {0};
    for (int i = 0; i < TILE_ROWS; i++) prefetch(out[i] + n, TILE_COLUMNS);
#pragma GCC unroll 4
    for (int64_t k = 0; k < depth; k++)
        for (int i = 0; i < TILE_ROWS; i++)
            for (int v = 0; v < 2; v++) sums[i][v] += (banded ? a[0][k * BAND + i] : a[i][k]) * panel[2 * k + v];
    for (int i = 0; i < TILE_ROWS; i++)
        for (int v = 0; v < 2; v++) {
            if (add) ((Vector *)(out[i] + n))[v] += sums[i][v];
            else ((Vector *)(out[i] + n))[v] = sums[i][v];
        }
}

// Never inlined: within a larger function, GCC spills the sums.
static __attribute__((noinline)) void whole_tile(const float *const *a, bool banded, const Vector *panel, int64_t depth,
                                                 float *const *out, int64_t n, bool add) {
    if (banded) tile(a, true, panel, depth, out, n, add);
    else tile(a, false, panel, depth, out, n, add);
}

static void narrow_tile(const float *const *a, bool banded, const Vector *panel, int64_t depth, float *const *out,
                        int64_t n, int64_t columns, bool add) {
    float sums[TILE_ROWS][TILE_COLUMNS], *rows[TILE_ROWS];
    for (int i = 0; i < TILE_ROWS; i++) rows[i] = sums[i];
    whole_tile(a, banded, panel, depth, rows, 0, false);
#pragma GCC unroll 1
    for (int i = 0; i < TILE_ROWS; i++)
        for (int64_t j = 0; j < columns; j++) out[i][n + j] = (add ? out[i][n + j] : 0) + sums[i][j];
}

static __attribute__((noinline)) void pack(float *panels, Matrix b, int64_t k0, int64_t depth, int64_t n0,
                                           int64_t columns) {
    if (b.bf16) pack_block(panels, b, k0, depth, n0, columns, true);
    else pack_block(panels, b, k0, depth, n0, columns, false);
}

// To the nearest bf16, which is left in the upper half. Ties go to the even one, and NaN stays NaN.
static inline Bits rounded(Vector x) {
    Bits bits = (Bits)x, is_number = (Bits)(x == x);
    return (((bits + 0x7fff + (bits >> 16 & 1)) & is_number) | (~is_number & 0x7fc00000)) & 0xffff0000;
}

static inline int64_t whole(int64_t size, int64_t unit) { return (size + unit - 1) / unit * unit; }

static void blocked(int64_t M, int64_t N, int64_t K, Matrix a, Matrix b, Matrix c, bool add, bool round) {
    static _Thread_local struct {
        float panels[DEPTH * BLOCK], band[DEPTH * BAND], spare[BLOCK];  // `spare` takes the rows past the last
    } __attribute__((aligned(64))) own;
    float *panels = own.panels, *band = own.band, *spare = own.spare;
    for (int64_t n0 = 0; n0 < N; n0 += BLOCK)
        for (int64_t k0 = 0; k0 < K || k0 == 0; k0 += DEPTH) {  // once even for K = 0, which gives zeros
            int64_t columns = least(BLOCK, N - n0), depth = least(DEPTH, K - k0);
            pack(panels, b, k0, depth, n0, columns);
            for (int64_t i = 0; round && !b.bf16 && i < depth * whole(columns, TILE_COLUMNS) / FLOATS; i++)
                ((Vector *)panels)[i] = (Vector)rounded(((Vector *)panels)[i]);
            for (int64_t m0 = 0; m0 < M; m0 += TILE_ROWS) {
                const float *in[TILE_ROWS];
                float *out[TILE_ROWS];
                if (a.transposed && m0 % BAND == 0) pack_band(band, a, m0, least(BAND, M - m0), k0, depth);
                for (int i = 0; i < TILE_ROWS; i++) {
                    in[i] = a.transposed ? band + m0 % BAND : row(a, least(m0 + i, M - 1)) + k0;
                    out[i] = m0 + i < M ? row(c, m0 + i) + n0 : spare;
                }
                for (int64_t n = 0; n < columns; n += TILE_COLUMNS) {
                    const Vector *panel = (const Vector *)(panels + n * depth);
                    if (n + TILE_COLUMNS <= columns) whole_tile(in, a.transposed, panel, depth, out, n, add || k0);
                    else narrow_tile(in, a.transposed, panel, depth, out, n, columns - n, add || k0);
                    if (!a.transposed && n / TILE_COLUMNS < TILE_ROWS)  // one of the next rows after each tile
                        prefetch(row(a, least(m0 + TILE_ROWS + n / TILE_COLUMNS, M - 1)) + k0, depth);
                }
            }
        }
}

void product(int64_t M, int64_t N, int64_t K, Matrix a, Matrix b, Matrix c, bool add) {
    blocked(M, N, K, a, b, c, add, false);
}

#include "pairs.h"

void rounded_product(int64_t M, int64_t N, int64_t K, Matrix a, Matrix b, Matrix c, bool add) {
    if (multiply_pairs && K) paired(M, N, K, a, b, c, add);
    else blocked(M, N, K, a, b, c, add, true);
}

// For ops/linear.py.
void matmul(int64_t M, int64_t N, int64_t K, float *a, int64_t a_stride, int64_t a_transposed, float *b,
            int64_t b_stride, int64_t b_transposed, int64_t b_bf16, float *c, int64_t add, int64_t in_bf16) {
    Matrix left = {a, a_stride, NULL, a_transposed}, right = {b, b_stride, NULL, b_transposed, b_bf16};
    (in_bf16 ? rounded_product : product)(M, N, K, left, right, (Matrix){c, N}, add);
}

int is_intel(void) { return __builtin_cpu_is("intel") != 0; }
