// The k-th largest of a list of keys.
#ifndef SG_RANK_H
#define SG_RANK_H

#include "number.h"

// The largest key that `*rank` keys reach. On return, `*rank` counts only those that equal it.
// `spare` is scratch, as long as `keys`.
sg_key sg_ranked_key(const sg_key *keys, int64_t count, int64_t *rank, sg_key *spare);

// A key's rank within a sample exceeds its mean by this much about once in 1,000 times.
SG_INLINE int64_t sg_rank_margin(double variance) { return (int64_t)(3 * sqrt(variance)) + 3; }

// The rank, among `samples` of `length` entries, of a floor that `quota` of them should reach.
SG_INLINE int64_t sg_floor_rank(int64_t samples, int64_t quota, int64_t length) {
    double expected = (double)samples * (double)quota / (double)length;
    return (int64_t)(expected + 0.5) + sg_rank_margin(expected);
}

#endif
