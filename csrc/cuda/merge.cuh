// Combining what several ranks sent.
#pragma once

#include "../merge.h"
#include "block.cuh"

// A thread for each column.
KERNEL average(const void *values, int64_t dtype, int64_t rows, int64_t columns, void *mean,
               float *owed) {
    const int64_t column = thread_number();
    if (column >= columns) return;
    float sum = 0;
    for (int64_t row = 0; row < rows; row++) {
        sum += sg_load(values, (sg_dtype)dtype, row * columns + column);
    }
    owed[column] = sg_store_mean(mean, (sg_dtype)dtype, column, sum, rows);
}

struct place {
    int64_t index;  // where a position is in a list, or would go
    bool is_there;
};

SG_INLINE place place_of(int64_t position, const int64_t *list, int64_t count) {
    int64_t index = bisect(count, [=](int64_t i) { return list[i] >= position; });
    return {index, index < count && list[index] == position};
}

// Which of b's positions a lacks. The flags go one place late, as in `tally`.
KERNEL flag_new(const int64_t *a, int64_t a_count, const int64_t *b, int64_t b_count,
                int64_t *is_new) {
    const int64_t j = thread_number();
    if (j < b_count) is_new[j + 1] = !place_of(b[j], a, a_count).is_there;
}

// A thread for each position of a, and then of b. `sums` is NULL for a union.
KERNEL merge(const int64_t *a, const void *a_values, int64_t a_dtype, int64_t a_count,
             const int64_t *b, const void *b_values, int64_t b_dtype, int64_t b_count,
             const int64_t *new_before, int64_t *positions, float *sums) {
    const int64_t i = thread_number(), j = i - a_count;
    if (i < a_count) {
        const place in_b = place_of(a[i], b, b_count);
        const int64_t to = i + new_before[in_b.index];
        positions[to] = a[i];
        if (!sums) return;
        float other = in_b.is_there ? sg_load(b_values, (sg_dtype)b_dtype, in_b.index) : 0;
        sums[to] = sg_load(a_values, (sg_dtype)a_dtype, i) + other;
    } else if (j < b_count && new_before[j + 1] > new_before[j]) {
        const int64_t to = place_of(b[j], a, a_count).index + new_before[j];
        positions[to] = b[j];
        if (sums) sums[to] = sg_load(b_values, (sg_dtype)b_dtype, j);
    }
}
