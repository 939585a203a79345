// Whole passes between the buckets and the residual.
#ifndef SG_ACCUMULATE_H
#define SG_ACCUMULATE_H

#include "simd/kernels.h"

// The moments of each piece, which are finite exactly when all its entries are. Changes nothing.
void sg_measure(const sg_model *model, sg_moments *moments);

// residual += factor * gradient, and gradient = 0.
void sg_accumulate(const sg_model *model, float factor);

// gradient = scale * residual. The residual keeps what the gradient's format cannot hold.
void sg_release(const sg_model *model, float scale);

// gradient[at] = scale * value, as nearly as it can. Returns the part of `value` that did not fit.
SG_INLINE float sg_hand_over(const sg_piece *piece, int64_t at, float value, float scale) {
    float wanted = value * scale;
    float held = sg_store(piece->gradient, piece->dtype, at, wanted);
    return held == wanted ? 0 : value - held / scale;
}

#endif
