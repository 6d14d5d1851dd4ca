// One SwiGLU expert, forward and backward. ops/experts/looped.py has the same in PyTorch.
//
// A library matmul needs the expert's rows gathered first and its results scattered afterwards, and every
// elementwise step is one more pass. Here the matmul reads and adds to rows through an index.

#include "product.h"

static inline float sigmoid(float x) { return 1.0f / (1.0f + exponential(-x)); }

// As `sides` in ops/experts/clamp.py, which a limit of 0 turns off. NaN stays NaN.
static inline float left(float a, float limit, float alpha) { return (a > limit ? limit : a) * alpha; }
static inline float right(float b, float limit, float alpha, float offset) {
    return ((b > limit ? limit : b < -limit ? -limit : b) + offset) / alpha;
}

// Adds the expert's gated outputs to y's rows `token`, and fills up [M, 2H]. `hidden` [M, H] is scratch.
void expert_forward(int64_t M, int64_t D, int64_t H, float limit, float alpha, float offset, const int64_t *token,
                    const float *gate, float *x, float *w_in, float *w_out, float *restrict up,
                    float *restrict hidden, float *y) {
    if (!M) return;
    product(M, 2 * H, D, (Matrix){x, D, token}, (Matrix){w_in, D, NULL, true}, (Matrix){up, 2 * H}, false);
    for (int64_t r = 0; r < M; r++) {
        const float *a = up + r * 2 * H, *b = a + H, weight = gate[r];
        if (limit) {
#pragma omp simd
            for (int64_t j = 0; j < H; j++) {
                float p = left(a[j], limit, alpha);
                hidden[r * H + j] = p * sigmoid(p) * right(b[j], limit, alpha, offset) * weight;
            }
            continue;
        }
#pragma omp simd
        for (int64_t j = 0; j < H; j++) hidden[r * H + j] = a[j] * sigmoid(a[j]) * b[j] * weight;
    }
    product(M, D, H, (Matrix){hidden, H}, (Matrix){w_out, H, NULL, true}, (Matrix){y, D, token}, true);
}

// Adds to grad_x's rows `token`, and fills the other gradients. Those that are NULL are not wanted.
void expert_backward(int64_t M, int64_t D, int64_t H, float limit, float alpha, float offset, const int64_t *token,
                     const float *gate, float *x, float *w_in, float *w_out, const float *restrict up,
                     float *restrict hidden, float *restrict grad_up, float *grad_y, float *grad_gate, float *grad_x,
                     float *grad_in, float *grad_out) {
    product(M, H, D, (Matrix){grad_y, D, token}, (Matrix){w_out, H}, (Matrix){hidden, H}, false);
    for (int64_t r = 0; r < M; r++) {
        const float *a = up + r * 2 * H, *b = a + H, weight = gate[r];
        float *grad_a = grad_up + r * 2 * H, *grad_b = grad_a + H, *h = hidden + r * H, sum = 0;
        if (limit) {
#pragma omp simd reduction(+ : sum)
            for (int64_t j = 0; j < H; j++) {
                float p = left(a[j], limit, alpha), q = right(b[j], limit, alpha, offset);
                float s = sigmoid(p), silu = p * s, grad = h[j] * weight;
                sum += h[j] * silu * q;
                grad_a[j] = a[j] > limit ? 0 : grad * q * (s + silu * (1 - s)) * alpha;
                grad_b[j] = b[j] > limit || b[j] < -limit ? 0 : grad * silu / alpha;
                h[j] = silu * q * weight;
            }
            grad_gate[r] = sum;
            continue;
        }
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
    if (grad_out) product(D, H, M, (Matrix){grad_y, D, token, true}, (Matrix){hidden, H}, (Matrix){grad_out, H}, false);
    if (grad_in)
        product(2 * H, D, M, (Matrix){grad_up, 2 * H, NULL, true}, (Matrix){x, D, token}, (Matrix){grad_in, D}, false);
    if (grad_x) product(M, D, 2 * H, (Matrix){grad_up, 2 * H}, (Matrix){w_in, D}, (Matrix){grad_x, D, token}, true);
}
