// Positions on the wire. A rank's message is the codes of its segments, one after another. Both
// ends know the segments, so a message has no header and its size is known before it is sent.
#ifndef SG_CODEC_H
#define SG_CODEC_H

#include "model.h"

typedef struct {
    const sg_segment *segments;
    int64_t segment_count, ranks;
} sg_plan;

// Checks a plan. Gives the bytes of each rank's message, and the number of positions in them all.
sg_error sg_coded_sizes(const sg_plan *plan, int64_t *sizes, int64_t *positions);

// For a checked plan, the positions in each rank's message.
void sg_count_by_owner(const sg_plan *plan, int64_t *counts);

// Codes the positions of one owner's segments, in their order.
sg_error sg_encode(const sg_segment *segments, int64_t segment_count, int64_t owner,
                   const int64_t *positions, int64_t position_count, uint8_t *message,
                   int64_t message_size);

// Decodes the messages of all ranks, laid end to end, to positions in the plan's order. Any bytes
// are safe: they give positions that ascend inside their segments, or an error.
// `cursors` is scratch, a word for each rank.
sg_error sg_decode(const sg_plan *plan, const uint8_t *messages, int64_t size, int64_t *positions,
                   int64_t position_count, int64_t *cursors);

#endif
