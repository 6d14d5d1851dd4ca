// One SwiGLU expert, forward and backward. ops/experts/looped.py has the same in PyTorch.
//
// A library matmul needs the expert's rows gathered first and its results scattered afterwards, and every
// elementwise step is one more pass. Here the matmul reads and adds to rows through an index.

#include <string.h>

#include "product.h"

static inline float sigmoid(float x) { return 1.0f / (1.0f + exponential(-x)); }

// As `sides` in ops/experts/clamp.py, which a limit of 0 turns off. NaN stays NaN.
static inline float left(float a, float limit, float alpha) { return (a > limit ? limit : a) * alpha; }
static inline float right(float b, float limit, float alpha, float offset) {
    return ((b > limit ? limit : b < -limit ? -limit : b) + offset) / alpha;
}

// rows [M, in] @ (w [out, in] + b [out, rank] @ a [rank, in]).T, as `Projection` in ops/experts/stacks.py.
typedef struct {
    int64_t in, out, rank;
    Matrix w;
    float *a, *b;
    typeof(product) *times;
} Projection;

#define PROJECTION(p) float *p##_w, int64_t p##_transposed, int64_t p##_bf16, float *p##_a, float *p##_b, int64_t p##_rank
#define MADE(p, in, out) \
    {in, out, p##_rank, {p##_w, p##_transposed ? out : in, NULL, p##_transposed, p##_bf16}, p##_a, p##_b, \
     rounds ? rounded_product : product}

// up [M, 2H] is filled by forward and read by backward. ops/experts/looped.py sizes the scratch.
#define EXPERT                                                                                                   \
    int64_t M, int64_t D, int64_t H, float limit, float alpha, float offset, int64_t interleaved, int64_t rounds, \
        const int64_t *token, const float *gate, float *x, float *restrict up, const float *bias, PROJECTION(in), \
        PROJECTION(out), float *scratch

static inline Matrix flipped(Matrix matrix) {
    matrix.transposed = !matrix.transposed;
    return matrix;
}

// Each `thin` is scratch of [M, rank].
static void project(int64_t M, Projection p, Matrix rows, Matrix result, bool add, float *thin) {
    p.times(M, p.out, p.in, rows, flipped(p.w), result, add);
    if (!p.rank) return;
    product(M, p.rank, p.in, rows, (Matrix){p.a, p.in, NULL, true}, (Matrix){thin, p.rank}, false);
    product(M, p.out, p.rank, (Matrix){thin, p.rank}, (Matrix){p.b, p.rank, NULL, true}, result, true);
}

// Leaves grad @ b in `thin`, even where no result is wanted.
static void project_back(int64_t M, Projection p, Matrix grad, Matrix result, bool add, float *thin) {
    if (p.rank) product(M, p.rank, p.out, grad, (Matrix){p.b, p.rank}, (Matrix){thin, p.rank}, false);
    if (!result.start) return;
    p.times(M, p.in, p.out, grad, p.w, result, add);
    if (p.rank) product(M, p.in, p.rank, (Matrix){thin, p.rank}, (Matrix){p.a, p.in}, result, true);
}

// After `project_back`.
static void weight_gradients(int64_t M, Projection p, Matrix grad, Matrix rows, float *thin, float *w, float *a,
                             float *b) {
    if (w) p.times(p.out, p.in, M, flipped(grad), rows, (Matrix){w, p.in}, false);
    if (a) product(p.rank, p.in, M, (Matrix){thin, p.rank, NULL, true}, rows, (Matrix){a, p.in}, false);
    if (!b) return;
    product(M, p.rank, p.in, rows, (Matrix){p.a, p.in, NULL, true}, (Matrix){thin, p.rank}, false);
    product(p.out, p.rank, M, flipped(grad), (Matrix){thin, p.rank}, (Matrix){b, p.rank}, false);
}

// A row of `up` has a[j] at `step * j`, and b[j] `apart` from there. They are constants once these are inlined.
static inline __attribute__((always_inline)) void clamped(const float *a, int64_t step, int64_t apart, int64_t H,
                                                          float limit, float alpha, float offset, float weight,
                                                          float *restrict h) {
#pragma omp simd
    for (int64_t j = 0; j < H; j++) {
        float p = left(a[step * j], limit, alpha);
        h[j] = p * sigmoid(p) * right(a[step * j + apart], limit, alpha, offset) * weight;
    }
}

static inline __attribute__((always_inline)) float clamped_back(const float *a, int64_t step, int64_t apart, int64_t H,
                                                                float limit, float alpha, float offset, float weight,
                                                                float *restrict h, float *restrict grad_a) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t j = 0; j < H; j++) {
        float u = a[step * j], v = a[step * j + apart], p = left(u, limit, alpha), q = right(v, limit, alpha, offset);
        float s = sigmoid(p), silu = p * s, grad = h[j] * weight;
        sum += h[j] * silu * q;
        grad_a[step * j] = u > limit ? 0 : grad * q * (s + silu * (1 - s)) * alpha;
        grad_a[step * j + apart] = v > limit || v < -limit ? 0 : grad * silu / alpha;
        h[j] = silu * q * weight;
    }
    return sum;
}

// Adds the expert's gated outputs to y's rows `token`.
void expert_forward(EXPERT, float *y) {
    if (!M) return;
    float *restrict hidden = scratch, *thin = scratch + M * H;
    for (int64_t r = 0; bias && r < M; r++) memcpy(up + r * 2 * H, bias, 2 * H * sizeof(float));
    project(M, (Projection)MADE(in, D, 2 * H), (Matrix){x, D, token}, (Matrix){up, 2 * H}, bias, thin);
    for (int64_t r = 0; r < M; r++) {
        const float *a = up + r * 2 * H, *b = a + H, weight = gate[r];
        if (interleaved) clamped(a, 2, 1, H, limit, alpha, offset, weight, hidden + r * H);
        else if (limit) clamped(a, 1, H, H, limit, alpha, offset, weight, hidden + r * H);
        else
#pragma omp simd
            for (int64_t j = 0; j < H; j++) hidden[r * H + j] = a[j] * sigmoid(a[j]) * b[j] * weight;
    }
    project(M, (Projection)MADE(out, H, D), (Matrix){hidden, H}, (Matrix){y, D, token}, true, thin);
}

// Adds to grad_x's rows `token`, and fills the other gradients. Those that are NULL are not wanted.
void expert_backward(EXPERT, float *grad_y, float *grad_gate, float *grad_x, float *grad_bias, float *grad_in_w,
                     float *grad_in_a, float *grad_in_b, float *grad_out_w, float *grad_out_a, float *grad_out_b) {
    Projection in = MADE(in, D, 2 * H), out = MADE(out, H, D);
    float *restrict hidden = scratch, *restrict grad_up = scratch + M * H, *thin = scratch + 3 * M * H;
    project_back(M, out, (Matrix){grad_y, D, token}, (Matrix){hidden, H}, false, thin);
    for (int64_t r = 0; r < M; r++) {
        const float *a = up + r * 2 * H, *b = a + H, weight = gate[r];
        float *grad_a = grad_up + r * 2 * H, *grad_b = grad_a + H, *h = hidden + r * H, sum = 0;
        if (interleaved) sum = clamped_back(a, 2, 1, H, limit, alpha, offset, weight, h, grad_a);
        else if (limit) sum = clamped_back(a, 1, H, H, limit, alpha, offset, weight, h, grad_a);
        else
#pragma omp simd reduction(+ : sum)
            for (int64_t j = 0; j < H; j++) {  // h holds the hidden row's gradient, and then the gated row itself
                float s = sigmoid(a[j]), silu = a[j] * s, grad = h[j] * weight;
                sum += h[j] * silu * b[j];
                grad_a[j] = grad * b[j] * (s + silu * (1 - s));
                grad_b[j] = grad * silu;
                h[j] = silu * b[j] * weight;
            }
        grad_gate[r] = sum;
    }
    weight_gradients(M, out, (Matrix){grad_y, D, token}, (Matrix){hidden, H}, thin, grad_out_w, grad_out_a, grad_out_b);
    project_back(M, in, (Matrix){grad_up, 2 * H}, (Matrix){grad_x, D, token}, true, thin);
    weight_gradients(M, in, (Matrix){grad_up, 2 * H}, (Matrix){x, D, token}, thin, grad_in_w, grad_in_a, grad_in_b);
    if (!grad_bias) return;
    memset(grad_bias, 0, 2 * H * sizeof(float));
    for (int64_t r = 0; r < M; r++)
        for (int64_t j = 0; j < 2 * H; j++) grad_bias[j] += grad_up[r * 2 * H + j];
}
