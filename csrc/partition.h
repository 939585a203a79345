// Who selects where. Every rank works this out alone, so it uses only arithmetic that gives the
// same bits on every CPU, and breaks each tie by position.
#ifndef SG_PARTITION_H
#define SG_PARTITION_H

#include "flat.h"

typedef struct {
    const int64_t *sizes;  // of each layer
    const float *norms;
    int64_t layers;
    const int64_t *owners;  // the rank that takes each bin
    int64_t bins;
    int64_t k;
} sg_deft_input;

// Checks the input. Gives the most segments that the plan can have, and the scratch words it needs.
sg_error sg_deft_sizes(const sg_deft_input *input, int64_t *segments, int64_t *scratch_words);

// DEFT's plan for a checked input: segments that cover the layers in order, with quotas that sum to
// k, and their owners. Returns their number.
int64_t sg_plan_deft(const sg_deft_input *input, sg_segment *segments, void *scratch);

// The segments between the edges, with quotas that sum to `total`, or to all the room if that is
// less. They follow the weights, up to each segment's room, on average over successive seeds.
#define SG_APPORTION_WORDS 3  // of scratch, for each segment
sg_error sg_apportion(const int64_t *edges, int64_t count, const double *weights,
                      const int64_t *rooms, int64_t total, uint64_t seed, sg_segment *segments,
                      void *scratch);

// ExDyna's: cuts a row of blocks into `parts` runs of near-equal load. Run i is the blocks
// [edges[i], edges[i + 1]), and may be empty.
sg_error sg_balance_blocks(const int64_t *loads, int64_t blocks, int64_t parts, int64_t *edges);

#endif
