// Running the momentum of late entries forward. sparsegrad/catchup.py derives the coefficients.
#ifndef SG_CATCHUP_H
#define SG_CATCHUP_H

#include "model.h"

typedef struct {
    float kept, travel, shrink, rate, epsilon;
} sg_coefficients;

// The pieces of these models have an optimizer's tensors where gradients would be.
typedef struct {
    const sg_model *weights, *momenta;
    const sg_model *variances;  // NULL for SGD
    const int64_t *positions;   // ascending
    const int32_t *rows;  // for each position, its coefficients in `table`; negative to skip it
    int64_t count;
    const sg_coefficients *table;
    int64_t table_rows;
} sg_late;

sg_error sg_catch_up(const sg_late *late);

// What it does to one entry, here and on a GPU.
SG_INLINE void sg_catch_up_entry(const sg_piece *weights, const sg_piece *momenta,
                                 const sg_piece *variances, int64_t at, sg_coefficients by) {
    if (variances) {  // the step just taken is redone too, with the corrected variance
        float before = sg_load(variances->gradient, variances->dtype, at),
              after = before * by.shrink;
        sg_store(variances->gradient, variances->dtype, at, after);
        by.travel = (by.travel + by.rate) / (sqrtf(after) + by.epsilon) -
                    by.rate / (sqrtf(before) + by.epsilon);
    }
    float momentum = sg_load(momenta->gradient, momenta->dtype, at);
    float weight = sg_load(weights->gradient, weights->dtype, at);
    sg_store(momenta->gradient, momenta->dtype, at, momentum * by.kept);
    sg_store(weights->gradient, weights->dtype, at, weight - momentum * by.travel);
}

#endif
