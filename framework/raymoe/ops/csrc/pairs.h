// The part of product.c for AMX and AVX-512 BF16, which multiply pairs of bf16 that are neighbours along K.

enum { SIDE = 32 };  // a square of the result, and a step along K

// sums [SIDE, SIDE] = a [steps, SIDE rows, SIDE / 2 pairs] @ b [steps * SIDE / 2 pairs, SIDE columns].
typedef void MultiplyPairs(const uint32_t *a, const uint32_t *b, int64_t steps, float *sums);
static MultiplyPairs *multiply_pairs;

#if FLOATS == 16 && defined(__AMX_BF16__) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#define HAS_AMX

static void by_amx(const uint32_t *a, const uint32_t *b, int64_t steps, float *sums) {
    __asm__ volatile("" ::: "memory");  // GCC's tile instructions do not declare what they read
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (; steps--; a += SIDE * 16, b += SIDE * 16) {
        _tile_loadd(4, a, 64);
        _tile_loadd(6, b, 128);
        _tile_dpbf16ps(0, 4, 6);
        _tile_loadd(7, b + 16, 128);
        _tile_dpbf16ps(1, 4, 7);
        _tile_loadd(5, a + 16 * 16, 64);
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
    }
    _tile_stored(0, sums, 128);
    _tile_stored(1, sums + 16, 128);
    _tile_stored(2, sums + 16 * SIDE, 128);
    _tile_stored(3, sums + 16 * SIDE + 16, 128);
    __asm__ volatile("" ::: "memory");
}

// Eight tiles of 16 rows of 64 bytes. For each product, since oneDNN sets others on the same thread.
static void configure_tiles(void) {
    static const struct {
        uint8_t palette, start_row, reserved[14];
        uint16_t bytes[16];
        uint8_t rows[16];
    } __attribute__((aligned(64))) shapes = {1, 0, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    __asm__ volatile("ldtilecfg %0" ::"m"(shapes));
}
#endif

#if FLOATS == 16 && (defined(__AVX512BF16__) || defined(PAIRS_IN_C))
#define HAS_VECTORS

static inline Vector add_pairs(Vector sum, Bits a, Bits b) {
#ifdef PAIRS_IN_C  // for the tests, on any processor
    return sum + (Vector)(a << 16) * (Vector)(b << 16) + (Vector)(a & 0xffff0000) * (Vector)(b & 0xffff0000);
#else
    return (Vector)_mm512_dpbf16_ps((__m512)sum, (__m512bh)a, (__m512bh)b);
#endif
}

static void by_vectors(const uint32_t *a, const uint32_t *b, int64_t steps, float *sums) {
    for (int first = 0; first < SIDE; first += 8) {
        Vector tile[8][2] = {0};
        for (int64_t step = 0; step < steps; step++)
            for (int pair = 0; pair < 16; pair++) {
                const Bits *columns = (const Bits *)(b + (step * 16 + pair) * SIDE);
                for (int i = 0; i < 8; i++) {
                    Bits left = (Bits){0} + a[(step * SIDE + first + i) * 16 + pair];
                    for (int v = 0; v < 2; v++) tile[i][v] = add_pairs(tile[i][v], left, columns[v]);
                }
            }
        for (int i = 0; i < 8; i++)
            for (int v = 0; v < 2; v++) ((Vector *)(sums + (first + i) * SIDE))[v] = tile[i][v];
    }
}
#endif

// Each operand is packed in fp32, as for `blocked`, and narrowed while it is in the cache.
static void paired(int64_t M, int64_t N, int64_t K, Matrix a, Matrix b, Matrix c, bool add) {
#ifdef HAS_VECTORS
    static _Thread_local struct {
        float wide[DEPTH * SIDE], sums[SIDE * SIDE];
        uint32_t a[DEPTH / 2 * SIDE], b[DEPTH / 2 * 4 * BLOCK];
    } __attribute__((aligned(64))) own;
    Vector *wide = (Vector *)own.wide;
#ifdef HAS_AMX
    if (multiply_pairs == by_amx) configure_tiles();
#endif
    for (int64_t n0 = 0; n0 < N; n0 += 4 * BLOCK)
        for (int64_t k0 = 0; k0 < K; k0 += DEPTH) {
            int64_t columns = least(4 * BLOCK, N - n0), depth = least(DEPTH, K - k0), steps = whole(depth, SIDE) / SIDE;
            for (int64_t n = 0; n < columns; n += SIDE) {
                pack(own.wide, b, k0, depth, n0 + n, least(SIDE, columns - n));
                memset(own.wide + depth * SIDE, 0, (steps * SIDE - depth) * SIDE * sizeof(float));
                Bits *to = (Bits *)(own.b + n * steps * 16);
                for (int64_t i = 0; i < steps * SIDE; i++)
                    to[i] = rounded(wide[i / 2 * 4 + i % 2]) >> 16 | rounded(wide[i / 2 * 4 + i % 2 + 2]);
            }
            for (int64_t m0 = 0; m0 < M; m0 += SIDE) {
                int64_t rows = least(SIDE, M - m0);
                pack(own.wide, a, m0, rows, k0, depth);  // as [steps, rows, SIDE]. Later rows are never used
                for (int64_t step = 0; step < steps; step++)
                    for (int64_t i = 0; i < 2 * rows; i++)
                        ((Halves *)own.a)[step * 2 * SIDE + i] =
                            __builtin_convertvector(rounded(wide[step * 2 * rows + i]) >> 16, Halves);
                for (int64_t n = 0; n < columns; n += SIDE) {
                    multiply_pairs(own.a, own.b + n * steps * 16, steps, own.sums);
                    for (int64_t i = 0, count = least(SIDE, columns - n); i < rows; i++) {
                        float *restrict out = row(c, m0 + i) + n0 + n, *restrict sums = own.sums + i * SIDE;
                        if (count < SIDE)
                            for (int64_t j = 0; j < count; j++) out[j] = (add || k0 ? out[j] : 0) + sums[j];
                        else
                            for (int v = 0; v < 2; v++)
                                ((Vector *)out)[v] = (add || k0 ? ((Vector *)out)[v] : (Vector){0}) + ((Vector *)sums)[v];
                    }
                }
            }
        }
#endif
}

// Takes the best instructions that give the exact product of small integers. Returns 2 for AMX, 1 for AVX-512 BF16,
// 0 for neither, and -1 if one gave a wrong result.
int choose_bf16(void) {
    MultiplyPairs *kinds[3] = {0};
#ifdef HAS_VECTORS
    kinds[1] = by_vectors;
#endif
#ifdef HAS_AMX
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    if (!syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA)) kinds[2] = by_amx;
#endif
    int kind = kinds[2] ? 2 : kinds[1] ? 1 : 0;
    if (!(multiply_pairs = kinds[kind])) return 0;
    enum { S = 70 };
    float a[S * S], got[S * S], wanted[S * S];
    for (int i = 0; i < S * S; i++) a[i] = i * 37 % 101 - 50;
    product(S, S, S, (Matrix){a, S}, (Matrix){a, S}, (Matrix){wanted, S}, false);
    paired(S, S, S, (Matrix){a, S}, (Matrix){a, S}, (Matrix){got, S}, false);
    for (int i = 0; i < S * S; i++)
        if (got[i] != wanted[i]) return multiply_pairs = NULL, -1;
    return kind;
}
