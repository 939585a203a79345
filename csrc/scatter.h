// Gather and scatter: moving values between a list and the model, at ascending positions.
#ifndef SG_SCATTER_H
#define SG_SCATTER_H

#include "flat.h"

// A sparse vector. Positions ascend strictly.
typedef struct {
    int64_t *positions;
    void *values;
    sg_dtype dtype;
    int64_t count;
} sg_sparse;

typedef enum {
    SG_READ,          // values = residual
    SG_TAKE,          // the same, and the residual keeps only what the values' format rounds off
    SG_WRITE,         // residual = values
    SG_ADD,           // residual += values
    SG_ADD_AND_READ,  // the same, and then values = residual
    SG_DELIVER,       // gradient = scale * values; the residual gains what the gradient cannot hold
} sg_move;

sg_error sg_move_values(const sg_flat *flat, const sg_sparse *list, sg_move what, float scale);

// Whether positions ascend strictly inside [start, stop), where `start` is not negative.
sg_error sg_check_positions(const int64_t *positions, int64_t count, int64_t start, int64_t stop);

// What they do to one entry, here and on a GPU.

// gradient[at] = scale * value, as nearly as it can. Returns the part of `value` that did not fit.
SG_INLINE float sg_hand_over(const sg_piece *piece, int64_t at, float value, float scale) {
    float wanted = value * scale;
    float held = sg_store(piece->gradient, piece->dtype, at, wanted);
    return held == wanted ? 0 : value - held / scale;
}

SG_INLINE void sg_move_value(const sg_piece *piece, const sg_sparse *list, int64_t i, sg_move what,
                             float scale) {
    int64_t at = list->positions[i] - piece->start;
    float *owed = piece->residual + at;
    if (what == SG_TAKE) *owed -= sg_store(list->values, list->dtype, i, *owed);
    if (what == SG_WRITE) *owed = sg_load(list->values, list->dtype, i);
    if (what == SG_ADD || what == SG_ADD_AND_READ) *owed += sg_load(list->values, list->dtype, i);
    if (what == SG_READ || what == SG_ADD_AND_READ) sg_store(list->values, list->dtype, i, *owed);
    if (what == SG_DELIVER) {
        float rest = sg_hand_over(piece, at, sg_load(list->values, list->dtype, i), scale);
        if (rest != 0) *owed += rest;  // mostly zero, which spares a second cache miss
    }
}

#endif
