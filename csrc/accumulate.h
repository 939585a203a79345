// Whole passes between the buckets and the residual.
#ifndef SG_ACCUMULATE_H
#define SG_ACCUMULATE_H

#include "simd/kernels.h"

// The moments of each piece, which are finite exactly when all its entries are. Changes nothing.
// `roughly` reads only a sample of a large piece's residual, and takes it to be unrelated to the
// gradient.
void sg_measure(const sg_flat *flat, bool roughly, sg_moments *moments);

// residual += factor * gradient, and gradient = 0.
void sg_accumulate(const sg_flat *flat, float factor);

// gradient = scale * residual. The residual keeps what the gradient's format cannot hold.
void sg_release(const sg_flat *flat, float scale);

#endif
