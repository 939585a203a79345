// The layers' norms, from one rank's moments to those that all ranks plan with.
#ifndef SG_NORMS_H
#define SG_NORMS_H

#include "simd/kernels.h"

// The norm of residual + factor * gradient for each piece. From `limit` up it is infinite.
void sg_norms(const sg_moments *moments, int64_t count, double factor, double limit, float *norms);

// sqrt(sum of squares / divisor) of each column. A negative sign says "unused on these ranks", and
// the result keeps it only where every row has it.
void sg_pool_norms(const float *norms, int64_t rows, int64_t columns, double divisor,
                   float *pooled);

#endif
