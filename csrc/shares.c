#include "shares.h"

void sg_mark_share(int64_t owner, int64_t ranks, uint8_t *bits, int64_t size) {
    memset(bits, 0, (size_t)size);
    for (int64_t row = 0, at; (at = sg_position_in_row(row, owner, ranks)) < 8 * size; row++) {
        bits[at / 8] |= (uint8_t)(1U << at % 8);
    }
}

void sg_count_share(int64_t owner, int64_t ranks, const int64_t *edges, int64_t count,
                    int64_t *owned) {
    for (int64_t i = 0; i < count; i++) {
        int64_t row = edges[i] / ranks;
        owned[i] = row + (sg_position_in_row(row, owner, ranks) < edges[i]);
    }
}
