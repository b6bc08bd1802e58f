/* Model-written. Residual add and RMS norm in two passes over each row, where eager torch runs nine small ops. */
#include <math.h>
#include <stdint.h>
#include <string.h>

static inline float widen(uint16_t half) {
    uint32_t bits = (uint32_t)half << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* To the nearest bfloat16, ties to even, as torch rounds. */
static inline uint16_t narrow(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

void add_norm(const uint16_t *x, const uint16_t *residual, const uint16_t *weight, uint16_t *restrict normed,
              uint16_t *restrict summed, int64_t rows, int64_t width, float epsilon) {
    for (int64_t at = 0; at < rows * width; at += width) {
        float squares = 0;
#pragma omp simd reduction(+ : squares)
        for (int64_t i = 0; i < width; i++) {
            float sum = widen(x[at + i]) + widen(residual[at + i]);
            summed[at + i] = narrow(sum);
            squares += sum * sum;
        }
        float scale = 1 / sqrtf(squares / width + epsilon);
        for (int64_t i = 0; i < width; i++) {
            float sum = widen(x[at + i]) + widen(residual[at + i]);
            normed[at + i] = narrow(widen(narrow(sum * scale)) * widen(weight[i]));
        }
    }
}
