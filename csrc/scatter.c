#include "scatter.h"

#include "parallel.h"

sg_error sg_check_positions(const int64_t *positions, int64_t count, int64_t start, int64_t stop) {
    if (count == 0) return NULL;
    if (positions[0] < start || positions[count - 1] >= stop) return "a position is out of range";
    uint64_t signs = 0;  // not comparisons, because SSE2 has none for 64 bits
    for (int64_t i = 1; i < count; i++) {
        uint64_t position = (uint64_t)positions[i];
        signs |= position | (position - (uint64_t)positions[i - 1] - 1);
    }
    return signs >> 63 ? "positions must ascend strictly" : NULL;
}

SG_INLINE void visit(const sg_flat *flat, sg_sparse list, sg_move what, float scale) {
    const sg_piece *next = flat->pieces;
    for (int64_t i = 0; i < list.count;) {
        next = sg_seek(next, list.positions[i]);
        const sg_piece piece = *next;
        for (; i < list.count && list.positions[i] < piece.start + piece.length; i++) {
            int64_t ahead = list.positions[sg_min(i + SG_LOOKAHEAD, list.count - 1)] - piece.start;
            ahead = sg_min(ahead, piece.length);
            __builtin_prefetch(what == SG_DELIVER ? sg_at(piece.gradient, piece.dtype, ahead)
                                                  : piece.residual + ahead);
            sg_move_value(&piece, &list, i, what, scale);
        }
    }
}

typedef struct {
    const sg_flat *flat;
    const sg_sparse *list;
    sg_move what;
    float scale;
} moves;

static void move_run(int64_t first, int64_t stop, void *job) {
    const moves own = *(moves *)job;
    sg_sparse run = {own.list->positions + first, sg_at(own.list->values, own.list->dtype, first),
                     own.list->dtype, stop - first};
    switch (own.what) {  // a constant, so that each gets a loop of its own
        case SG_READ: visit(own.flat, run, SG_READ, own.scale); break;
        case SG_TAKE: visit(own.flat, run, SG_TAKE, own.scale); break;
        case SG_WRITE: visit(own.flat, run, SG_WRITE, own.scale); break;
        case SG_ADD: visit(own.flat, run, SG_ADD, own.scale); break;
        case SG_ADD_AND_READ: visit(own.flat, run, SG_ADD_AND_READ, own.scale); break;
        case SG_DELIVER: visit(own.flat, run, SG_DELIVER, own.scale); break;
    }
}

sg_error sg_move_values(const sg_flat *flat, const sg_sparse *list, sg_move what, float scale) {
    sg_error error = sg_check_positions(list->positions, list->count, 0, flat->length);
    if (error) return error;
    moves job = {flat, list, what, scale};
    sg_share_out(list->count, SG_COST_OF_A_MISS * list->count, move_run, &job);
    return NULL;
}
