// Running the momentum of delayed entries forward. optimizers/catchup.py derives the coefficients.
#ifndef SG_CATCHUP_H
#define SG_CATCHUP_H

#include "flat.h"

typedef struct {
    float kept, travel, rate;
    float reach, spared;    // for SGD
    float shrink, epsilon;  // for Adam
} sg_coefficients;

// The pieces of these views have an optimizer's tensors where gradients would be.
typedef struct {
    const sg_flat *weights, *momenta;
    const sg_flat *variances;  // NULL for SGD
    float *peaks;              // room for a number for each piece
    const int64_t *positions;  // ascending
    const int32_t *rows;  // for each position, its coefficients in `table`; negative to skip it
    int64_t count;
    const sg_coefficients *table;
    int64_t table_rows;
} sg_delayed;

sg_error sg_catch_up(const sg_delayed *delayed);

// What it does to one piece or entry, here and on a GPU.

// The stride is prime, so that the sample keeps to no row or column, and has all of a short piece.
#define SG_PEAK_SAMPLES 64
#define SG_PEAK_STRIDE 2654435761

// Weights that start at zero say nothing of their scale. So no layer counts as smaller than one of
// equal entries with this L2 norm, which is about that of a freshly drawn matrix.
#define SG_LEAST_NORM 4

// The largest magnitude in a fixed sample, which unlike a mean is the same in any order.
SG_INLINE float sg_peak(const sg_piece *piece) {
    int64_t peak = sg_key_of(SG_LEAST_NORM / sqrtf((float)piece->length));
    for (int64_t i = 0; i < sg_min(SG_PEAK_SAMPLES, piece->length); i++) {
        int64_t at = i * SG_PEAK_STRIDE % piece->length;
        peak = sg_max(peak, sg_key_of(sg_load(piece->gradient, piece->dtype, at)));
    }
    return sg_from_bits((sg_key)peak);
}

// The step just taken is redone too: with Adam's corrected variance, or SGD's clipped momentum.
SG_INLINE void sg_catch_up_entry(const sg_piece *weights, const sg_piece *momenta,
                                 const sg_piece *variances, float peak, int64_t at,
                                 sg_coefficients by) {
    float momentum = sg_load(momenta->gradient, momenta->dtype, at);
    float weight = sg_load(weights->gradient, weights->dtype, at);
    if (variances) {
        float before = sg_load(variances->gradient, variances->dtype, at),
              after = before * by.shrink;
        sg_store(variances->gradient, variances->dtype, at, after);
        by.travel = (by.travel + by.rate) / (sqrtf(after) + by.epsilon) -
                    by.rate / (sqrtf(before) + by.epsilon);
    } else {
        float size = fabsf(momentum), spared = size * by.spared, most = peak * by.reach;
        most = most > spared ? most : spared;
        float clipped = copysignf(most < size ? most : size, momentum);
        weight += (momentum - clipped) * by.rate;
        momentum = clipped;
    }
    sg_store(momenta->gradient, momenta->dtype, at, momentum * by.kept);
    sg_store(weights->gradient, weights->dtype, at, weight - momentum * by.travel);
}

#endif
