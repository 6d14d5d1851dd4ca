// Causal attention of one sequence, with any QK-norm and rotary positions.
// `plain_mix` is the same in PyTorch, whose CPU kernel also computes the masked half of short sequences.
//
// A head stays in the cache throughout. Scores are held as [keys, queries], so a softmax runs down the columns.

#include <math.h>
#include <string.h>

#include "product.h"

enum { QUERIES = 64 };  // in a block, which sees only the keys up to its last query. ops/mixing.py has it too

typedef struct {
    int64_t L, d;
    const float *cos, *sin;  // [L, d] and [L, d / 2], or NULL for no rotation and no norm
    float eps;
} Head;

// out [L, d] = scale * rotate(norm(raw)). Without a `weight` there is no norm.
static void prepare(Head h, Matrix raw, const float *weight, float scale, float *out) {
    int64_t half = h.d / 2;
    for (int64_t t = 0; t < h.L; t++) {
        const float *x = row(raw, t);
        prefetch(row(raw, least(t + AHEAD, h.L - 1)), h.d);
        float *y = out + t * h.d, factor = weight ? scale / sqrtf(dot(x, x, h.d) / h.d + h.eps) : scale;
        if (!h.cos) {
            for (int64_t j = 0; j < h.d; j++) y[j] = x[j] * scale;
            continue;
        }
        const float *c = h.cos + t * h.d, *s = h.sin + t * half;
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
        const float *x = row(raw, t), *g = grad + t * h.d;
        float *out = row(grad_raw, t);
        prefetch(row(grad_raw, least(t + AHEAD, h.L - 1)), h.d);
        if (!h.cos) {
            for (int64_t j = 0; j < h.d; j++) out[j] = g[j] * scale;
            continue;
        }
        const float *c = h.cos + t * h.d, *s = h.sin + t * half;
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

// scores [keys, QUERIES] of the m queries from `first` on, against the keys from `low` to the last of those queries.
// A query sees none after it, and none before its `earliest`.
static void score(int64_t d, int64_t low, int64_t first, int64_t m, const int64_t *earliest, float *q, float *k,
                  float *scores) {
    Matrix queries = {q + first * d, d, NULL, true};
    product(first + m - low, m, d, (Matrix){k + low * d, d}, queries, (Matrix){scores, QUERIES}, false);
    for (int64_t key = 1; key < m; key++)
        for (int64_t i = 0; i < key; i++) scores[(first - low + key) * QUERIES + i] = -INFINITY;
    for (int64_t key = low, i = 0; earliest && key < earliest[first + m - 1]; key++) {
        while (earliest[first + i] <= key) i++;
        for (int64_t j = i; j < m; j++) scores[(key - low) * QUERIES + j] = -INFINITY;
    }
}

// [L, heads, d], by the strides of its first two axes.
#define HEADS(name) float *name, int64_t name##_token, int64_t name##_head
#define OF(name, head, from) (Matrix){name + (head) * name##_head + (from) * name##_token, name##_token}

// `earliest` [L] never falls, or is NULL. out is [L, heads, d], log_total [heads, L], scratch L * (4d + 2 QUERIES).
#define SEQUENCE                                                                                                      \
    int64_t L, int64_t heads, int64_t shared, int64_t d, float scale, float eps, const float *cos, const float *sin, \
        const float *q_weight, const float *k_weight, const int64_t *earliest, HEADS(raw_q), HEADS(raw_k), HEADS(v),  \
        float *out, float *log_total, float *scratch

void attention_forward(SEQUENCE) {
    Head h = {L, d, cos, sin, eps};
    int64_t group = heads / shared;
    float *q = scratch, *k = q + L * d, *p = k + L * d;
    for (int64_t head = 0; head < heads; head++) {
        if (head % group == 0) prepare(h, OF(raw_k, head / group, 0), k_weight, 1, k);
        prepare(h, OF(raw_q, head, 0), q_weight, scale, q);
        for (int64_t first = 0; first < L; first += QUERIES) {
            int64_t m = least(QUERIES, L - first), low = earliest ? earliest[first] : 0, n = first + m - low;
            float top[QUERIES], total[QUERIES] = {0};  // of a last, short block's columns, only m are read
            score(d, low, first, m, earliest, q, k, p);
            memcpy(top, p, sizeof top);
            for (float *s = p; s < p + n * QUERIES; s += QUERIES)
#pragma omp simd
                for (int i = 0; i < QUERIES; i++) top[i] = s[i] > top[i] ? s[i] : top[i];
            for (float *s = p; s < p + n * QUERIES; s += QUERIES)
#pragma omp simd
                for (int i = 0; i < QUERIES; i++) total[i] += s[i] = exponential(s[i] - top[i]);
            Matrix mixed = {out + (first * heads + head) * d, heads * d};
            product(m, d, n, (Matrix){p, QUERIES, NULL, true}, OF(v, head / group, low), mixed, false);
            for (int64_t i = 0; i < m; i++) {
                float *y = row(mixed, i), inverse = 1 / total[i];
                for (int64_t j = 0; j < d; j++) y[j] *= inverse;
                log_total[head * L + first + i] = top[i] + logf(total[i]);
            }
        }
    }
}

// Fills the three gradients, and adds to grad_weights [2, d].
void attention_backward(SEQUENCE, float *grad_out, HEADS(to_q), HEADS(to_k), HEADS(to_v), float *grad_weights) {
    Head h = {L, d, cos, sin, eps};
    int64_t group = heads / shared;
    float *q = scratch, *k = q + L * d, *grad_q = k + L * d, *grad_k = grad_q + L * d;
    float *p = grad_k + L * d, *grad_s = p + L * QUERIES;
    for (int64_t head = 0; head < heads; head++) {
        int64_t pair = head / group;
        if (head % group == 0) {
            prepare(h, OF(raw_k, pair, 0), k_weight, 1, k);
            memset(grad_k, 0, L * d * sizeof(float));
            for (int64_t t = 0; t < L; t++) memset(row(OF(to_v, pair, 0), t), 0, d * sizeof(float));
        }
        prepare(h, OF(raw_q, head, 0), q_weight, scale, q);
        for (int64_t first = 0; first < L; first += QUERIES) {
            int64_t m = least(QUERIES, L - first), low = earliest ? earliest[first] : 0, n = first + m - low;
            int64_t at = (first * heads + head) * d;
            Matrix grad_mixed = {grad_out + at, heads * d}, grad_scores = {grad_s, QUERIES};
            float shift[QUERIES] = {0}, mean[QUERIES] = {0};
            for (int64_t i = 0; i < m; i++) {
                shift[i] = log_total[head * L + first + i];
                mean[i] = dot(row(grad_mixed, i), out + at + i * heads * d, d);
            }
            score(d, low, first, m, earliest, q, k, p);
            product(n, m, d, OF(v, pair, low), (Matrix){grad_out + at, heads * d, NULL, true}, grad_scores, false);
            for (float *s = p, *g = grad_s; s < p + n * QUERIES; s += QUERIES, g += QUERIES)
#pragma omp simd
                for (int i = 0; i < QUERIES; i++) s[i] = exponential(s[i] - shift[i]), g[i] = s[i] * (g[i] - mean[i]);
            product(n, d, m, (Matrix){p, QUERIES}, grad_mixed, OF(to_v, pair, low), true);
            product(n, d, m, grad_scores, (Matrix){q + first * d, d}, (Matrix){grad_k + low * d, d}, true);
            Matrix keys = {k + low * d, d};
            product(m, d, n, (Matrix){grad_s, QUERIES, NULL, true}, keys, (Matrix){grad_q + first * d, d}, false);
        }
        unprepare(h, OF(raw_q, head, 0), q_weight, scale, grad_q, OF(to_q, head, 0), grad_weights);
        if (head % group == group - 1)
            unprepare(h, OF(raw_k, pair, 0), k_weight, 1, grad_k, OF(to_k, pair, 0), grad_weights + d);
    }
}
