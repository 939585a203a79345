// Which rank owns each entry. The positions are cut into rows with one entry for each rank, so
// every rank has an equal share of any run of positions. Each row is turned by its own amount, so
// that no column of a matrix keeps to one rank.
#ifndef SG_SHARES_H
#define SG_SHARES_H

#include "flat.h"

#define SG_MOST_RANKS ((int64_t)1 << 24)

// The turns repeat after this many rows. It is prime, so that no tensor's shape lines up with it.
#define SG_TURNS 1021

// The column of `row` that rank 0 owns. The other ranks follow, and wrap around.
SG_INLINE int64_t sg_turn(int64_t row, int64_t ranks) {
    uint32_t fraction = (uint32_t)((uint64_t)row % SG_TURNS) * 2654435769U;  // 2^32 / golden ratio
    return (int64_t)((uint64_t)fraction * (uint64_t)ranks >> 32);
}

SG_INLINE int64_t sg_position_in_row(int64_t row, int64_t owner, int64_t ranks) {
    int64_t column = sg_turn(row, ranks) + owner;
    return row * ranks + column - (column < ranks ? 0 : ranks);
}

// position / ranks, where `inverse` is 1.0 / ranks. It is exact up to SG_MAX_LENGTH.
SG_INLINE int64_t sg_row_of(int64_t position, double inverse) {
    return (int64_t)(((double)position + 0.5) * inverse);
}

SG_INLINE int64_t sg_owner_of(int64_t position, int64_t row, int64_t ranks) {
    int64_t owner = position - row * ranks - sg_turn(row, ranks);
    return owner + (owner < 0 ? ranks : 0);
}

// Sets a bit for each of the first 8 * `size` positions that `owner` owns, and clears the others.
void sg_mark_share(int64_t owner, int64_t ranks, uint8_t *bits, int64_t size);

// For each of `count` edges, how many of the positions below it `owner` owns.
void sg_count_share(int64_t owner, int64_t ranks, const int64_t *edges, int64_t count,
                    int64_t *owned);

#endif
