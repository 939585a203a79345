#include "scatter.h"

#include "accumulate.h"

sg_error sg_check_positions(const int64_t *positions, int64_t count, int64_t start, int64_t stop) {
    if (count == 0) return NULL;
    bool ascending = true;
    for (int64_t i = 1; i < count; i++) ascending &= positions[i - 1] < positions[i];
    if (!ascending) return "positions must ascend strictly";
    return positions[0] < start || positions[count - 1] >= stop ? "a position is out of range"
                                                                : NULL;
}

// NOLINTNEXTLINE(readability-function-cognitive-complexity): the tests of `what` fold away
SG_INLINE void visit(const sg_model *model, sg_sparse list, sg_move what, float scale) {
    const sg_piece *next = model->pieces;
    for (int64_t i = 0; i < list.count;) {
        next = sg_seek(next, list.positions[i]);
        const sg_piece piece = *next;
        for (; i < list.count && list.positions[i] < piece.start + piece.length; i++) {
            int64_t at = list.positions[i] - piece.start;
            int64_t ahead = list.positions[sg_min(i + SG_LOOKAHEAD, list.count - 1)] - piece.start;
            ahead = sg_min(ahead, piece.length);
            __builtin_prefetch(what >= SG_DELIVER ? sg_at(piece.gradient, piece.dtype, ahead)
                                                  : piece.residual + ahead);
            float *owed = piece.residual + at;
            if (what == SG_READ) sg_store(list.values, list.dtype, i, *owed);
            if (what == SG_TAKE) *owed -= sg_store(list.values, list.dtype, i, *owed);
            if (what == SG_WRITE) *owed = sg_load(list.values, list.dtype, i);
            if (what == SG_ADD) *owed += sg_load(list.values, list.dtype, i);
            if (what == SG_GATHER) {
                sg_store(list.values, list.dtype, i, sg_load(piece.gradient, piece.dtype, at));
            }
            if (what == SG_SCATTER) {
                sg_store(piece.gradient, piece.dtype, at, sg_load(list.values, list.dtype, i));
            }
            if (what == SG_DELIVER) {
                float rest = sg_hand_over(&piece, at, sg_load(list.values, list.dtype, i), scale);
                if (rest != 0) *owed += rest;  // mostly zero, which spares a second cache miss
            }
        }
    }
}

sg_error sg_move_values(const sg_model *model, const sg_sparse *list, sg_move what, float scale) {
    sg_error error = sg_check_positions(list->positions, list->count, 0, model->length);
    if (error) return error;
    switch (what) {  // a constant, so that each gets a loop of its own
        case SG_READ: visit(model, *list, SG_READ, scale); break;
        case SG_TAKE: visit(model, *list, SG_TAKE, scale); break;
        case SG_WRITE: visit(model, *list, SG_WRITE, scale); break;
        case SG_ADD: visit(model, *list, SG_ADD, scale); break;
        case SG_DELIVER: visit(model, *list, SG_DELIVER, scale); break;
        case SG_GATHER: visit(model, *list, SG_GATHER, scale); break;
        case SG_SCATTER: visit(model, *list, SG_SCATTER, scale); break;
    }
    return NULL;
}
