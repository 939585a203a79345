#include "accumulate.h"

// Short enough that float32 lanes lose no accuracy that matters to a norm.
#define MEASURED_AT_ONCE 16384

// Squares of finite entries can overflow float32, and never float64.
static sg_moments measure_in_double(const sg_piece *slice) {
    sg_moments sums = {0, 0, 0};
    for (int64_t i = 0; i < slice->length; i++) {
        double r = slice->residual[i], g = sg_load(slice->gradient, slice->dtype, i);
        sums.rr += r * r;
        sums.rg += r * g;
        sums.gg += g * g;
    }
    return sums;
}

static sg_moments measure_piece(const sg_piece *piece) {
    sg_moments total = {0, 0, 0};
    sg_walk walk = {piece, piece->start, piece->start + piece->length};
    for (sg_piece slice; isfinite(total.gg) && sg_next_slice(&walk, MEASURED_AT_ONCE, &slice);) {
        sg_moments sums = sg_isa->measure(&slice);
        if (!isfinite(sums.rr + sums.rg + sums.gg)) sums = measure_in_double(&slice);
        total.rr += sums.rr;
        total.rg += sums.rg;
        total.gg += sums.gg;
    }
    return total;
}

void sg_measure(const sg_model *model, sg_moments *moments) {
    for (int64_t i = 0; i < model->piece_count; i++) moments[i] = measure_piece(&model->pieces[i]);
}

void sg_accumulate(sg_walk *walk, float factor) {
    sg_marks unused;
    for (sg_piece tile; sg_next_slice(walk, SG_TILE, &tile);) {
        sg_isa->accumulate(&tile, factor, 0, &unused);
    }
}

void sg_release(const sg_model *model, float scale) {
    for (int64_t p = 0; p < model->piece_count; p++) {
        const sg_piece piece = model->pieces[p];
        for (int64_t i = 0; i < piece.length; i++) {
            piece.residual[i] = sg_hand_over(&piece, i, piece.residual[i], scale);
        }
    }
}
