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
    const int32_t *rows;        // for each position, its coefficients in `table`
    int64_t count;
    const sg_coefficients *table;
    int64_t table_rows;
} sg_late;

sg_error sg_catch_up(const sg_late *late);

#endif
