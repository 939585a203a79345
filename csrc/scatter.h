// Gather and scatter: moving values between a list and the model, at ascending positions.
#ifndef SG_SCATTER_H
#define SG_SCATTER_H

#include "model.h"

// A sparse vector. Positions ascend strictly.
typedef struct {
    int64_t *positions;
    void *values;
    sg_dtype dtype;
    int64_t count;
} sg_sparse;

typedef enum {
    SG_READ,     // values = residual
    SG_TAKE,     // the same, and the residual keeps only what the values' format rounds off
    SG_WRITE,    // residual = values
    SG_ADD,      // residual += values
    SG_DELIVER,  // gradient = scale * values; the residual gains what the gradient cannot hold
} sg_move;

sg_error sg_move_values(const sg_model *model, const sg_sparse *list, sg_move what, float scale);

// Makes the last entry of each piece's gradient -0.0 if it is zero.
void sg_sign_zeros(const sg_model *model);

// Whether positions ascend strictly inside [start, stop), where `start` is not negative.
sg_error sg_check_positions(const int64_t *positions, int64_t count, int64_t start, int64_t stop);

#endif
