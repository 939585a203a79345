#include "merge.h"

#include "simd/kernels.h"

// Columns are summed in blocks, so that the inner loops run along memory and vectorise.
#define BLOCK 256

static int64_t append(const sg_sparse *to, int64_t count, const sg_sparse *from, int64_t next) {
    for (; next < from->count; next++, count++) {
        to->positions[count] = from->positions[next];
        if (to->values) ((float *)to->values)[count] = sg_load(from->values, from->dtype, next);
    }
    return count;
}

// The lists come by value, so that no store can be taken to change them.
SG_INLINE int64_t merge(sg_sparse a, sg_sparse b, bool replace, sg_sparse sum) {
    float *sums = sum.values;
    int64_t i = 0, j = 0, count = 0;
    while (i < a.count && j < b.count) {  // no branch on the positions: it would be random
        int64_t from_a = a.positions[i], from_b = b.positions[j];
        uint32_t has_a = from_a <= from_b, has_b = from_b <= from_a;
        sum.positions[count] = sg_min(from_a, from_b);
        if (sums) {
            uint32_t keeps_a = has_a & ~(has_b & replace);
            sums[count] = sg_from_bits(sg_bits(sg_load(a.values, a.dtype, i)) & -keeps_a) +
                          sg_from_bits(sg_bits(sg_load(b.values, b.dtype, j)) & -has_b);
        }
        i += has_a;
        j += has_b;
        count++;
    }
    return append(&sum, append(&sum, count, &a, i), &b, j);
}

SG_INLINE sg_sparse as_float32(const sg_sparse *list) {
    return (sg_sparse){list->positions, list->values, SG_FLOAT32, list->count};
}

int64_t sg_merge(const sg_sparse *a, const sg_sparse *b, bool replace, const sg_sparse *sum) {
    if (a->dtype != SG_FLOAT32 || b->dtype != SG_FLOAT32) return merge(*a, *b, replace, *sum);
    return merge(as_float32(a), as_float32(b), replace, *sum);  // a loop of its own
}

// Adding a tile's entries in a dense row, and listing its marks, sorts them with no comparisons.
typedef struct {
    float sums[SG_TILE];
    sg_marks marks;
    sg_offsets offsets;
} dense_tile;
_Static_assert(sizeof(dense_tile) <= sizeof(int64_t[SG_SUM_WORDS]), "it must fit the scratch");

// Moves a list's entries below `start + SG_TILE` into the tile. Returns the next one's position.
static int64_t add_to_tile(sg_sparse *list, int64_t start, dense_tile *tile) {
    const sg_sparse own = *list;
    int64_t i = 0;
    for (; i < own.count && own.positions[i] < start + SG_TILE; i++) {
        uint64_t at = (uint64_t)(own.positions[i] - start);
        tile->sums[at] += ((float *)own.values)[i];
        tile->marks.words[at / 64] |= 1ULL << at % 64;
    }
    *list = (sg_sparse){own.positions + i, (float *)own.values + i, SG_FLOAT32, own.count - i};
    return i < own.count ? own.positions[i] : INT64_MAX;
}

void sg_sum_lists(sg_sparse *lists, int64_t count, sg_sparse *sum, void *scratch) {
    dense_tile *tile = memset(scratch, 0, sizeof *tile);
    sum->count = 0;
    for (int64_t start = 0, next = INT64_MAX; start < INT64_MAX; start = next, next = INT64_MAX) {
        for (int64_t i = 0; i < count; i++)
            next = sg_min(next, add_to_tile(&lists[i], start, tile));
        int64_t marked = sg_isa->list(&tile->marks, SG_TILE, &tile->offsets), first = sum->count;
        for (int64_t i = 0; i < marked; i++) {
            uint16_t at = tile->offsets.at[i];
            sum->positions[first + i] = start + at;
            sg_store(sum->values, SG_FLOAT32, first + i, tile->sums[at]);
            tile->sums[at] = 0;
        }
        sum->count += marked;
        memset(&tile->marks, 0, sizeof tile->marks);
    }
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
