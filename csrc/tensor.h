// Checked access to a caller's tensors, which arrive described by DLPack.
#ifndef SG_TENSOR_H
#define SG_TENSOR_H

#include "flat.h"

// What a function accepts.
typedef enum {
    SG_ANY_FLOAT,
    SG_ONLY_FLOAT32,
    SG_ONLY_FLOAT64,
    SG_ONLY_INT32,
    SG_ONLY_INT64,
    SG_ONLY_UINT8
} sg_kind;

// A contiguous tensor of any shape in the CPU's memory.
typedef struct {
    void *data;
    int64_t length;
    sg_dtype dtype;  // for the first two kinds
} sg_tensor;

// `dlpack` points to a DLTensor.
sg_error sg_view(const void *dlpack, sg_kind kind, sg_tensor *view);

// Where a piece lies in the residual and in which bucket.
typedef struct {
    int64_t length, residual_offset, bucket, bucket_offset;
} sg_place;

// Appends a piece to a view whose array of pieces is `pieces`.
sg_error sg_add_piece(sg_flat *flat, sg_piece *pieces, const sg_place *place,
                      const sg_tensor *residual, const sg_tensor *bucket);

#endif
