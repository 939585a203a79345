#include "norms.h"

void sg_norms(const sg_moments *moments, int64_t count, double factor, double limit, float *norms) {
    for (int64_t i = 0; i < count; i++) {
        sg_moments sums = moments[i];
        double norm = sqrt(fabs(sums.rr + sums.rg * (2 * factor) + sums.gg * (factor * factor)));
        norms[i] = norm < limit ? (float)norm : INFINITY;
    }
}

void sg_pool_norms(const float *norms, int64_t rows, int64_t columns, double divisor,
                   float *pooled) {
    for (int64_t column = 0; column < columns; column++) {
        double squares = 0;
        bool used = false;
        for (int64_t row = 0; row < rows; row++) {
            double norm = norms[row * columns + column];
            squares += norm * norm;
            used |= !signbit(norm);
        }
        pooled[column] = copysignf((float)sqrt(squares / divisor), used ? 1.0F : -1.0F);
    }
}
