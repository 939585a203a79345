// Combining what several ranks sent. The order of every sum is fixed, so that ranks that repeat
// one get the same bits on any CPU.
#ifndef SG_MERGE_H
#define SG_MERGE_H

#include "scatter.h"

// The float32 sum of two sparse vectors, or just the union of their positions if `sum` has no
// values. With `replace`, b's values replace a's. `sum` needs room for both. Returns its count.
int64_t sg_merge(const sg_sparse *a, const sg_sparse *b, bool replace, const sg_sparse *sum);

// The sum of any number of float32 lists, which it uses up. `sum` needs room for all, and gets its
// count. A sum too large for float32 saturates.
#define SG_SUM_WORDS 16384  // of scratch
void sg_sum_lists(sg_sparse *lists, int64_t count, sg_sparse *sum, void *scratch);

// The mean of `rows` rows of `columns` values, in their format. `owed` gets what that rounding
// takes from the sum.
void sg_average(const void *values, sg_dtype dtype, int64_t rows, int64_t columns, void *mean,
                float *owed);

// For one column's sum, here and on a GPU. Returns what is owed.
SG_INLINE float sg_store_mean(void *mean, sg_dtype dtype, int64_t column, float sum, int64_t rows) {
    float exact = sum / (float)rows;
    return (exact - sg_store(mean, dtype, column, exact)) * (float)rows;
}

#endif
