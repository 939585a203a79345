// Positions on the wire. A rank's message is the codes of its segments, one after another. Both
// ends know the segments, so a message has no header and its size is known before it is sent.
#ifndef SG_CODEC_H
#define SG_CODEC_H

#include "flat.h"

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

// The shape of one segment's code, and the reading of it, here and on a GPU.

typedef struct {
    int low_bits;
    int64_t low_bytes, high_bytes;
} sg_code;

SG_INLINE sg_code sg_code_of(int64_t length, int64_t quota) {
    sg_code code = {0, 0, 0};
    int64_t skipped = length - quota;
    if (quota == 0 || skipped == 0) return code;  // nothing to choose, nothing to say
    // One more low bit costs `quota` bits, and halves the second field's zeros.
    while ((skipped >> code.low_bits) > 2 * quota) code.low_bits++;
    code.low_bytes = (quota * code.low_bits + 7) / 8;
    code.high_bytes = (quota + (skipped >> code.low_bits) + 7) / 8;
    return code;
}

// One segment's code. It also holds fewer positions than the quota, unless that is the length.
void sg_encode_run(sg_code code, int64_t start, const int64_t *positions, int64_t count,
                   uint8_t *out);

// Returns the number of positions, or -1 if they do not fit the segment.
int64_t sg_decode_run(sg_segment segment, const uint8_t *in, int64_t *positions);

// Eight bytes from `at`, with zeros for any beyond the field's `size`.
SG_INLINE uint64_t sg_load_word(const uint8_t *field, int64_t at, int64_t size) {
    uint64_t word = 0;
    if (at + 8 <= size) {
        memcpy(&word, field + at, 8);
    } else {
        for (int64_t i = at; i < size; i++) word |= (uint64_t)field[i] << 8 * (i - at);
    }
    return word;
}

// The i-th position less the segment's start, if the second field's i-th set bit is bit `one`.
SG_INLINE int64_t sg_decoded_offset(const uint8_t *field, sg_code code, int64_t i, int64_t one) {
    uint64_t bit = (uint64_t)(i * code.low_bits), mask = (1ULL << code.low_bits) - 1;
    uint64_t low = sg_load_word(field, (int64_t)(bit / 8), code.low_bytes) >> bit % 8 & mask;
    return (int64_t)((uint64_t)(one - i) << code.low_bits | low) + i;
}

#endif
