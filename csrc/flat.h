// How the core sees a model: one run of positions, backed by pieces of other people's buffers.
#ifndef SG_FLAT_H
#define SG_FLAT_H

#include "number.h"

// NULL, or a message that names the cause. A call that fails its checks has changed no state.
typedef const char *sg_error;

// Positions [start, start + length), whose entries lie side by side in the residual and in a
// bucket. A plain vector is one piece, with its values in `gradient` and no residual.
typedef struct {
    int64_t start, length;
    float *residual;
    void *gradient;
    sg_dtype dtype;  // of the gradient
} sg_piece;

// The pieces follow each other without gaps from position 0. Some may be empty.
typedef struct {
    const sg_piece *pieces;
    int64_t piece_count, length;
} sg_flat;

// Rank `owner` chooses `quota` of the positions [start, start + length).
typedef struct {
    int64_t start, length, quota, owner;
} sg_segment;

// A bit for each position, repeating every `period`.
typedef struct {
    const uint8_t *bytes;
    int64_t period;
} sg_mask;

// Keeps every count of bits far from overflow, and lets the codec move a position in one word.
#define SG_MAX_LENGTH ((int64_t)1 << 48)

// Scattered positions nearly all miss the cache, so loops ask for each this many turns early.
#define SG_LOOKAHEAD 96

SG_INLINE bool sg_segment_fits(const sg_segment *segment, int64_t length) {
    return segment->start >= 0 && segment->start <= length && segment->quota >= 0 &&
           segment->quota <= segment->length && segment->length <= length - segment->start;
}

// The piece that holds `position`, looking forward from `piece`.
SG_INLINE const sg_piece *sg_seek(const sg_piece *piece, int64_t position) {
    while (position >= piece->start + piece->length) piece++;
    return piece;
}

// Entries [from, from + length) of a piece, as a piece.
SG_INLINE sg_piece sg_slice(const sg_piece *piece, int64_t from, int64_t length) {
    sg_piece slice = {piece->start + from, length, piece->residual ? piece->residual + from : NULL,
                      sg_at(piece->gradient, piece->dtype, from), piece->dtype};
    return slice;
}

typedef struct {
    const void *at;
    sg_dtype dtype;
} sg_values;

// What is selected from: the residual, or the values of a plain vector.
SG_INLINE sg_values sg_values_of(const sg_piece *piece) {
    sg_values residual = {piece->residual, SG_FLOAT32}, vector = {piece->gradient, piece->dtype};
    return piece->residual ? residual : vector;
}

// A walk over the positions [next, stop), in slices that never cross from one piece to another.
typedef struct {
    const sg_piece *piece;
    int64_t next, stop;
} sg_walk;

SG_INLINE bool sg_next_slice(sg_walk *walk, int64_t longest, sg_piece *slice) {
    if (walk->next >= walk->stop) return false;
    const sg_piece *piece = walk->piece = sg_seek(walk->piece, walk->next);
    int64_t stop = sg_min(sg_min(walk->stop, piece->start + piece->length), walk->next + longest);
    *slice = sg_slice(piece, walk->next - piece->start, stop - walk->next);
    walk->next = stop;
    return true;
}

#endif
