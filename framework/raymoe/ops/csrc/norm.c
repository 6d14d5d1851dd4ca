// RMSNorm of [M, D], in one pass over each row. ops/norm.py has the same in PyTorch.

#include <math.h>

#include "product.h"

void norm_forward(int64_t M, int64_t D, float eps, const float *weight, const float *x, float *y, float *unused) {
    for (; M--; x += D, y += D) {
        float scale = 1 / sqrtf(dot(x, x, D) / D + eps);
#pragma omp simd
        for (int64_t j = 0; j < D; j++) y[j] = x[j] * scale * weight[j];
    }
}

// Adds to grad_weight.
void norm_backward(int64_t M, int64_t D, float eps, const float *weight, const float *x, const float *grad_y,
                   float *grad_x, float *grad_weight) {
    for (; M--; x += D, grad_y += D, grad_x += D) {
        float scale = 1 / sqrtf(dot(x, x, D) / D + eps);
#pragma omp simd
        for (int64_t j = 0; j < D; j++) grad_weight[j] += grad_y[j] * x[j] * scale, grad_x[j] = grad_y[j] * weight[j] * scale;
        float along = dot(grad_x, x, D) * scale * scale / D;
#pragma omp simd
        for (int64_t j = 0; j < D; j++) grad_x[j] -= x[j] * along;
    }
}
