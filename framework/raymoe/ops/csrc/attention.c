// Causal attention of one sequence, from the fused projection to the mixed values: QK-norm, rotary positions, softmax.
// `plain_attend` is the same in PyTorch, whose CPU kernel also computes the masked half of short sequences.
//
// A head stays in the cache throughout. Scores are held as [keys, queries], so a softmax runs down the columns.

#include <math.h>
#include <string.h>

#include "product.h"

enum { QUERIES = 64 };  // in a block, which sees only the keys up to its last query. ops/attention.py has it too

typedef struct {
    int64_t L, d;
    const float *cos, *sin;  // [L, d] and [L, d / 2]
    float eps;
} Head;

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

// out [L, d] = scale * rotate(norm(raw)). Without a `weight` there is no norm.
static void prepare(Head h, Matrix raw, const float *weight, float scale, float *out) {
    int64_t half = h.d / 2;
    for (int64_t t = 0; t < h.L; t++) {
        const float *x = row(raw, t), *c = h.cos + t * h.d, *s = h.sin + t * half;
        prefetch(row(raw, least(t + AHEAD, h.L - 1)), h.d);
        float *y = out + t * h.d, factor = weight ? scale / sqrtf(dot(x, x, h.d) / h.d + h.eps) : scale;
#pragma omp simd
        for (int64_t j = 0; j < half; j++) {
            float a = x[j] * factor, b = x[j + half] * factor;
            if (weight) a *= weight[j], b *= weight[j + half];
            y[j] = a * c[j] - b * s[j], y[j + half] = b * c[j] + a * s[j];
        }
    }
}

// From the gradient of `prepare`'s result, fills that of `raw` and adds to that of `weight`.
static void unprepare(Head h, Matrix raw, const float *weight, float scale, const float *grad, Matrix grad_raw,
                      float *grad_weight) {
    int64_t half = h.d / 2;
    for (int64_t t = 0; t < h.L; t++) {
        const float *x = row(raw, t), *g = grad + t * h.d, *c = h.cos + t * h.d, *s = h.sin + t * half;
        float *out = row(grad_raw, t);
        prefetch(row(grad_raw, least(t + AHEAD, h.L - 1)), h.d);
#pragma omp simd
        for (int64_t j = 0; j < half; j++) {
            float a = g[j] * scale, b = g[j + half] * scale;
            out[j] = a * c[j] + b * s[j], out[j + half] = b * c[j] - a * s[j];
        }
        if (!weight) continue;
        float inverse = 1 / sqrtf(dot(x, x, h.d) / h.d + h.eps);
#pragma omp simd
        for (int64_t j = 0; j < h.d; j++) grad_weight[j] += out[j] * x[j] * inverse, out[j] *= weight[j] * inverse;
        float along = dot(out, x, h.d) * inverse * inverse / h.d;
#pragma omp simd
        for (int64_t j = 0; j < h.d; j++) out[j] -= x[j] * along;
    }
}

// scores [first + m, QUERIES] of the m queries from `first` on, with -infinity for later keys.
static void score(int64_t d, int64_t first, int64_t m, float *q, float *k, float *scores) {
    product(first + m, m, d, (Matrix){k, d}, (Matrix){q + first * d, d, NULL, true}, (Matrix){scores, QUERIES}, false);
    for (int64_t key = 1; key < m; key++)
        for (int64_t i = 0; i < key; i++) scores[(first + key) * QUERIES + i] = -INFINITY;
}

// qkv is [L, heads + 2 * shared, d], out [L, heads, d] and log_total [heads, L].
// `scratch` has L * (4d + 2 QUERIES) floats.
void attention_forward(int64_t L, int64_t heads, int64_t shared, int64_t d, float eps, const float *cos,
                       const float *sin, const float *q_weight, const float *k_weight, float *qkv, float *out,
                       float *log_total, float *scratch) {
    Head h = {L, d, cos, sin, eps};
    int64_t stride = (heads + 2 * shared) * d, group = heads / shared;
    float *q = scratch, *k = q + L * d, *p = k + L * d;
    for (int64_t head = 0; head < heads; head++) {
        float *raw_k = qkv + (heads + head / group) * d;
        if (head % group == 0) prepare(h, (Matrix){raw_k, stride}, k_weight, 1, k);
        prepare(h, (Matrix){qkv + head * d, stride}, q_weight, 1 / sqrtf(d), q);
        for (int64_t first = 0; first < L; first += QUERIES) {
            int64_t m = least(QUERIES, L - first), n = first + m;
            float top[QUERIES], total[QUERIES] = {0};  // of a last, short block's columns, only m are read
            score(d, first, m, q, k, p);
            memcpy(top, p, sizeof top);
            for (float *s = p; s < p + n * QUERIES; s += QUERIES)
#pragma omp simd
                for (int i = 0; i < QUERIES; i++) top[i] = s[i] > top[i] ? s[i] : top[i];
            for (float *s = p; s < p + n * QUERIES; s += QUERIES)
#pragma omp simd
                for (int i = 0; i < QUERIES; i++) total[i] += s[i] = exponential(s[i] - top[i]);
            Matrix mixed = {out + (first * heads + head) * d, heads * d};
            product(m, d, n, (Matrix){p, QUERIES, NULL, true}, (Matrix){raw_k + shared * d, stride}, mixed, false);
            for (int64_t i = 0; i < m; i++) {
                float *y = row(mixed, i), inverse = 1 / total[i];
                for (int64_t j = 0; j < d; j++) y[j] *= inverse;
                log_total[head * L + first + i] = top[i] + logf(total[i]);
            }
        }
    }
}

// Fills grad_qkv, and adds to grad_weights [2, d].
void attention_backward(int64_t L, int64_t heads, int64_t shared, int64_t d, float eps, const float *cos,
                        const float *sin, const float *q_weight, const float *k_weight, float *qkv, float *out,
                        float *log_total, float *scratch, float *grad_out, float *grad_qkv, float *grad_weights) {
    Head h = {L, d, cos, sin, eps};
    int64_t stride = (heads + 2 * shared) * d, group = heads / shared;
    float *q = scratch, *k = q + L * d, *grad_q = k + L * d, *grad_k = grad_q + L * d;
    float *p = grad_k + L * d, *grad_s = p + L * QUERIES;
    for (int64_t head = 0; head < heads; head++) {
        int64_t k_at = (heads + head / group) * d, v_at = k_at + shared * d;
        Matrix raw_q = {qkv + head * d, stride}, raw_k = {qkv + k_at, stride}, grad_v = {grad_qkv + v_at, stride};
        if (head % group == 0) {
            prepare(h, raw_k, k_weight, 1, k);
            memset(grad_k, 0, L * d * sizeof(float));
            for (int64_t t = 0; t < L; t++) memset(row(grad_v, t), 0, d * sizeof(float));
        }
        prepare(h, raw_q, q_weight, 1 / sqrtf(d), q);
        for (int64_t first = 0; first < L; first += QUERIES) {
            int64_t m = least(QUERIES, L - first), n = first + m, at = (first * heads + head) * d;
            Matrix grad_mixed = {grad_out + at, heads * d}, grad_scores = {grad_s, QUERIES};
            float shift[QUERIES] = {0}, mean[QUERIES] = {0};
            for (int64_t i = 0; i < m; i++) {
                shift[i] = log_total[head * L + first + i];
                mean[i] = dot(row(grad_mixed, i), out + at + i * heads * d, d);
            }
            score(d, first, m, q, k, p);
            product(n, m, d, (Matrix){qkv + v_at, stride}, (Matrix){grad_out + at, heads * d, NULL, true}, grad_scores,
                    false);
            for (float *s = p, *g = grad_s; s < p + n * QUERIES; s += QUERIES, g += QUERIES)
#pragma omp simd
                for (int i = 0; i < QUERIES; i++) s[i] = exponential(s[i] - shift[i]), g[i] = s[i] * (g[i] - mean[i]);
            product(n, d, m, (Matrix){p, QUERIES}, grad_mixed, grad_v, true);
            product(n, d, m, grad_scores, (Matrix){q + first * d, d}, (Matrix){grad_k, d}, true);
            product(m, d, n, (Matrix){grad_s, QUERIES, NULL, true}, (Matrix){k, d}, (Matrix){grad_q + first * d, d},
                    false);
        }
        unprepare(h, raw_q, q_weight, 1 / sqrtf(d), grad_q, (Matrix){grad_qkv + head * d, stride}, grad_weights);
        if (head % group == group - 1)
            unprepare(h, raw_k, k_weight, 1, grad_k, (Matrix){grad_qkv + k_at, stride}, grad_weights + d);
    }
}
