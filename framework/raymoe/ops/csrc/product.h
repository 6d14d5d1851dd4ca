// What the kernels share.

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    float *start;
    int64_t stride;
    const int64_t *index;  // which stored row each row is, or NULL
    bool transposed;       // whether the product uses the stored rows as columns
    bool bf16;             // only a product's B may be, and is widened as it is packed
} Matrix;

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

static inline float *row(Matrix matrix, int64_t r) {
    return matrix.start + (matrix.index ? matrix.index[r] : r) * matrix.stride;
}

enum { LINE = 16, AHEAD = 8 };  // floats in a cache line, and how many rows before their use they are fetched

// The processor's own prefetcher does not follow rows that lie far apart.
static inline void prefetch(const float *from, int64_t floats) {
    for (int64_t j = 0; j < floats; j += LINE) __builtin_prefetch(from + j);
}

// C [M, N] = A [M, K] @ B [K, N], or += with `add`. C's rows must be distinct.
__attribute__((visibility("hidden")))
void product(int64_t M, int64_t N, int64_t K, Matrix a, Matrix b, Matrix c, bool add);

// The same, with the operands rounded to bf16. A processor with no instructions for that rounds only B.
__attribute__((visibility("hidden")))
void rounded_product(int64_t M, int64_t N, int64_t K, Matrix a, Matrix b, Matrix c, bool add);

static inline float dot(const float *a, const float *b, int64_t d) {
    typedef float Eight __attribute__((vector_size(32), aligned(4), may_alias));
    Eight s = {0};  // a compiler's own reduction ends in a chain of additions, which is most of a short row's time
    int64_t j = 0;
    for (; j + 8 <= d; j += 8) s += *(const Eight *)(a + j) * *(const Eight *)(b + j);
    float sum = ((s[0] + s[4]) + (s[1] + s[5])) + ((s[2] + s[6]) + (s[3] + s[7]));
#pragma GCC unroll 1
    for (; j < d; j++) sum += a[j] * b[j];
    return sum;
}

// Within a few units in the last place, in a form that the compiler vectorises. NaN stays NaN. Results below e^-60
// are 0, so that their products are not subnormal, which is slow.
static inline float exponential(float x) {
    float t = x > 87.0f ? 87.0f : x;
    union { float real; uint32_t bits; } shifted = {t * 1.44269504f + 0x1.8p23f}, power;  // rounds to an integer
    float n = shifted.real - 0x1.8p23f, r = t - n * 0.693359375f + n * 2.12194440e-4f;    // t = n ln 2 + r
    power.bits = (shifted.bits + 127) << 23;
    float series = ((r * (1.0f / 5040) + 1.0f / 720) * r + 1.0f / 120) * r + 1.0f / 24;
    series = (((series * r + 1.0f / 6) * r + 0.5f) * r + 1.0f) * r + 1.0f;
    return x < -60.0f ? 0.0f : series * power.real;
}
