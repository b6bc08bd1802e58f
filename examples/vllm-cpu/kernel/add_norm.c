/* Model-written. Residual add and RMS norm in two passes over each row, where eager torch runs a chain of small ops. */
#include <math.h>
#include <stdint.h>

void add_norm(const float *x, const float *residual, const float *weight, float *restrict normed,
              float *restrict summed, int64_t rows, int64_t width, float epsilon) {
    for (int64_t at = 0; at < rows * width; at += width) {
        float squares = 0;
#pragma omp simd reduction(+ : squares)
        for (int64_t i = 0; i < width; i++) {
            summed[at + i] = x[at + i] + residual[at + i];
            squares += summed[at + i] * summed[at + i];
        }
        float scale = 1 / sqrtf(squares / width + epsilon);
        for (int64_t i = 0; i < width; i++) normed[at + i] = summed[at + i] * scale * weight[i];
    }
}
