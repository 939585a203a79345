// Exact top-k by magnitude, in one pass over the entries.
#ifndef SG_SELECT_H
#define SG_SELECT_H

#include "simd/kernels.h"

// A mask's bytes go on for this many bits after its period, so that a tile's never wrap around.
#define SG_MASK_OVERRUN (SG_TILE + 128)

// What to choose, and where the result goes.
typedef struct {
    const sg_segment *segments;  // those of the owner must ascend without overlap
    const sg_mask *mask;         // if not NULL, only its entries are chosen, and none that is zero
    int64_t *positions;
    float *values;  // only with a mask
    int64_t count;  // of the positions
} sg_search;

// Searches that share one pass. Their segments may differ only in their quotas.
#define SG_MOST_SEARCHES 2
typedef struct {
    sg_search *searches;
    int64_t search_count, segment_count, owner;
    bool accumulate;  // also do sg_accumulate's work on the whole model, in the same pass
    float factor;
} sg_selection;

// Checks a selection from `length` entries, and sets each search's count to the most that it can
// choose. Gives the number of scratch words that it needs.
sg_error sg_select_sizes(int64_t length, const sg_selection *selection, int64_t *scratch_words);

// For a checked selection: the positions of the `quota` largest magnitudes in each of the owner's
// segments, ascending. Ties go to the lower position.
void sg_select(const sg_flat *flat, const sg_selection *selection, void *scratch);

// counts[i] = the number of entries whose magnitude reaches that of thresholds[i].
void sg_count_reaching(const sg_flat *flat, const float *thresholds, int64_t threshold_count,
                       int64_t *counts);

#endif
