#include "merge.h"

// Columns are summed in blocks, so that the inner loops run along memory and vectorise.
#define BLOCK 256

static int64_t append(const sg_sparse *to, int64_t count, const sg_sparse *from, int64_t next) {
    for (; next < from->count; next++, count++) {
        to->positions[count] = from->positions[next];
        if (to->values) ((float *)to->values)[count] = sg_load(from->values, from->dtype, next);
    }
    return count;
}

int64_t sg_merge(const sg_sparse *a, const sg_sparse *b, const sg_sparse *sum) {
    float *sums = sum->values;
    int64_t i = 0, j = 0, count = 0;
    while (i < a->count && j < b->count) {  // no branch on the positions: it would be random
        int64_t from_a = a->positions[i], from_b = b->positions[j];
        uint32_t has_a = from_a <= from_b, has_b = from_b <= from_a;
        sum->positions[count] = sg_min(from_a, from_b);
        if (sums) {
            sums[count] = sg_from_bits(sg_bits(sg_load(a->values, a->dtype, i)) & -has_a) +
                          sg_from_bits(sg_bits(sg_load(b->values, b->dtype, j)) & -has_b);
        }
        i += has_a;
        j += has_b;
        count++;
    }
    return append(sum, append(sum, count, a, i), b, j);
}

SG_INLINE void average_as(sg_dtype dtype, const void *values, int64_t rows, int64_t columns,
                          void *mean, float *owed) {
    for (int64_t first = 0; first < columns; first += BLOCK) {
        int64_t width = sg_min(BLOCK, columns - first);
        float *sums = owed + first;
        for (int64_t i = 0; i < width; i++) sums[i] = 0;
        for (int64_t row = 0; row < rows; row++) {
            const void *block = sg_at(values, dtype, row * columns + first);
            for (int64_t i = 0; i < width; i++) sums[i] += sg_load(block, dtype, i);
        }
        for (int64_t i = 0; i < width; i++) {
            sums[i] = sg_store_mean(mean, dtype, first + i, sums[i], rows);
        }
    }
}

void sg_average(const void *values, sg_dtype dtype, int64_t rows, int64_t columns, void *mean,
                float *owed) {
    if (dtype == SG_BFLOAT16) {  // the default on the wire gets a loop of its own
        average_as(SG_BFLOAT16, values, rows, columns, mean, owed);
    } else {
        average_as(dtype, values, rows, columns, mean, owed);
    }
}
