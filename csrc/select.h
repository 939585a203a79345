// Exact top-k by magnitude, in one pass over the entries.
#ifndef SG_SELECT_H
#define SG_SELECT_H

#include "flat.h"

typedef struct {
    const sg_segment *segments;  // those of `owner` must ascend without overlap
    int64_t segment_count, owner;
    bool accumulate;  // also do sg_accumulate's work on the whole model, in the same pass
    float factor;
} sg_selection;

// Checks a selection from `length` entries. Gives the number of positions that it yields, and of
// scratch words that it needs.
sg_error sg_select_sizes(int64_t length, const sg_selection *selection, int64_t *positions,
                         int64_t *scratch_words);

// For a checked selection: the positions of the `quota` largest magnitudes in each of the owner's
// segments, ascending. Ties go to the lower position.
void sg_select(const sg_flat *flat, const sg_selection *selection, int64_t *positions,
               void *scratch);

// counts[i] = the number of entries whose magnitude reaches that of thresholds[i].
void sg_count_reaching(const sg_flat *flat, const float *thresholds, int64_t threshold_count,
                       int64_t *counts);

#endif
