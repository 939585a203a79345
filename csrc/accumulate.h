// Whole passes between the buckets and the residual.
#ifndef SG_ACCUMULATE_H
#define SG_ACCUMULATE_H

#include "simd/kernels.h"

// The moments of each piece, which are finite exactly when all its entries are. Changes nothing.
// Unless `turn` is negative, it reads only a sample of a large piece's residual, which moves on
// with each turn, and takes that to be unrelated to the gradient.
void sg_measure(const sg_flat *flat, int64_t turn, sg_moments *moments);

// residual += factor * gradient, and gradient = 0.
void sg_accumulate(const sg_flat *flat, float factor);

// gradient = scale * residual. The residual keeps what the gradient's format cannot hold.
void sg_release(const sg_flat *flat, float scale);

#endif
