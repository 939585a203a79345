#include "estimate.h"

#include "rank.h"

#define SHORTEST_SAMPLED 512

static bool has(const sg_mask *mask, int64_t position) {
    uint64_t bit = (uint64_t)position % (uint64_t)mask->period;
    return mask->bytes[bit / 8] >> bit % 8 & 1;
}

sg_key sg_estimate_floor(sg_walk walk, int64_t quota, const float *factor, const sg_mask *mask,
                         sg_sample *drawn) {
    int64_t length = walk.stop - walk.next;
    if (length < SHORTEST_SAMPLED) return 0;
    // A sample costs cache misses and saves candidates; this size balances the two.
    double balanced = sqrt((double)length) * (1 + sqrt(sqrt((double)quota)) / 10);
    int64_t samples = sg_min(SG_MOST_SAMPLES, (int64_t)balanced);
    int64_t rank = sg_floor_rank(samples, quota, length);
    if (rank >= samples) return 0;

    // One entry from each stretch, at a pseudo-random place so that no row length lines up with it.
    double stretch = (double)length / (double)samples;
    uint32_t random = 1;
    int64_t kept = 0;
    for (int64_t i = 0; i < samples; i++) {
        random = random * 1664525U + 1013904223U;
        int64_t offset = (int64_t)(((double)i + (double)(random >> 8) * 0x1p-24) * stretch);
        int64_t position = drawn->positions[kept] = walk.next + sg_min(offset, length - 1);
        kept += !mask || has(mask, position);
    }
    samples = kept;
    if (rank >= samples) return 0;
    for (int64_t i = 0; i < samples; i++) {
        const sg_piece *piece = walk.piece = sg_seek(walk.piece, drawn->positions[i]);
        int64_t at = drawn->positions[i] - piece->start;
        int64_t ahead = drawn->positions[sg_min(i + SG_LOOKAHEAD, samples - 1)] - piece->start;
        sg_values source = sg_values_of(piece);
        __builtin_prefetch(sg_at(source.at, source.dtype, sg_min(ahead, piece->length)));
        float value = sg_load(source.at, source.dtype, at);
        if (factor) {
            __builtin_prefetch(sg_at(piece->gradient, piece->dtype, sg_min(ahead, piece->length)));
            value += *factor * sg_load(piece->gradient, piece->dtype, at);
        }
        drawn->keys[i] = sg_key_of(value);
    }
    return sg_ranked_key(drawn->keys, samples, &rank, drawn->spare);
}
