// Guessing, from a sample, a floor that a little more than a segment's quota will reach.
#ifndef SG_ESTIMATE_H
#define SG_ESTIMATE_H

#include "flat.h"

#define SG_MOST_SAMPLES 16384

typedef struct {
    int64_t positions[SG_MOST_SAMPLES];
    sg_key keys[SG_MOST_SAMPLES], spare[SG_MOST_SAMPLES];
} sg_sample;

// `factor` is that of a gradient still to be added, or NULL. Entries outside a `mask` count as
// zeros. `drawn` is scratch.
sg_key sg_estimate_floor(sg_walk walk, int64_t quota, const float *factor, const sg_mask *mask,
                         sg_sample *drawn);

#endif
