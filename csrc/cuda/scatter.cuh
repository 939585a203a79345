// Changes at listed positions, with a thread for each.
#pragma once

#include "../catchup.h"
#include "../scatter.h"
#include "block.cuh"

// The piece of this thread's position. NULL if it has none, or a bad one.
SG_INLINE const sg_piece *own_piece(const sg_piece *pieces, int64_t piece_count,
                                    const int64_t *positions, int64_t count, int64_t *fault) {
    const int64_t i = thread_number();
    if (i >= count) return nullptr;
    const int64_t position = positions[i];
    if (piece_count && position >= 0 && (i == 0 || position > positions[i - 1])) {
        const sg_piece *piece = row_of(pieces, piece_count, &sg_piece::start, position);
        if (position < piece->start + piece->length) return piece;
    }
    if (!*fault) *fault = SG_CUDA_BAD_POSITIONS;  // a damaged message would be their cause
    return nullptr;
}

KERNEL move_values(const sg_piece *pieces, int64_t piece_count, int64_t *positions, void *values,
                   int64_t dtype, int64_t count, int64_t what, double scale, int64_t *fault) {
    const sg_sparse list = {positions, values, (sg_dtype)dtype, count};
    if (const sg_piece *piece = own_piece(pieces, piece_count, positions, count, fault)) {
        sg_move_value(piece, &list, thread_number(), (sg_move)what, (float)scale);
    }
}

// A thread for each piece.
KERNEL find_peaks(const sg_piece *pieces, int64_t piece_count, float *peaks) {
    if (thread_number() < piece_count) peaks[thread_number()] = sg_peak(&pieces[thread_number()]);
}

// `variances` is NULL for SGD, and `peaks` for Adam.
KERNEL catch_up(const sg_piece *weights, const sg_piece *momenta, const sg_piece *variances,
                int64_t piece_count, const float *peaks, const int64_t *positions,
                const int32_t *rows, int64_t count, const sg_coefficients *table,
                int64_t table_rows, int64_t *fault) {
    const sg_piece *piece = own_piece(weights, piece_count, positions, count, fault);
    if (!piece) return;
    const int64_t row = rows[thread_number()], index = piece - weights;
    if (row < 0 || row >= table_rows) return;
    sg_catch_up_entry(piece, momenta + index, variances ? variances + index : nullptr,
                      peaks ? peaks[index] : 0, positions[thread_number()] - piece->start,
                      table[row]);
}
