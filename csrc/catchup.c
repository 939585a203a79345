#include "catchup.h"

#include "parallel.h"
#include "scatter.h"

SG_INLINE void prefetch(const sg_piece *piece, int64_t at) {
    __builtin_prefetch(sg_at(piece->gradient, piece->dtype, sg_min(at, piece->length)));
}

static void catch_up_run(int64_t i, int64_t stop, void *job) {
    const sg_delayed delayed = *(sg_delayed *)job;
    for (int64_t index = 0; i < stop; index++) {
        const sg_piece weights = delayed.weights->pieces[index],
                       momenta = delayed.momenta->pieces[index];
        const sg_piece variances = delayed.variances ? delayed.variances->pieces[index] : momenta;
        const float peak = delayed.variances ? 0 : delayed.peaks[index];
        for (; i < stop && delayed.positions[i] < weights.start + weights.length; i++) {
            if (delayed.rows[i] < 0) continue;
            int64_t ahead =
                delayed.positions[sg_min(i + SG_LOOKAHEAD / 2, stop - 1)] - weights.start;
            prefetch(&weights, ahead);
            prefetch(&momenta, ahead);
            prefetch(&variances, ahead);
            sg_catch_up_entry(&weights, &momenta, delayed.variances ? &variances : NULL, peak,
                              delayed.positions[i] - weights.start, delayed.table[delayed.rows[i]]);
        }
    }
}

static bool is_cut_alike(const sg_flat *a, const sg_flat *b) {
    bool alike = a->piece_count == b->piece_count;
    for (int64_t i = 0; alike && i < a->piece_count; i++) {
        alike = a->pieces[i].length == b->pieces[i].length;
    }
    return alike;
}

sg_error sg_catch_up(const sg_delayed *delayed) {
    if (!is_cut_alike(delayed->weights, delayed->momenta) ||
        (delayed->variances && !is_cut_alike(delayed->weights, delayed->variances))) {
        return "an optimizer's tensors must have the lengths of the weights";
    }
    int32_t last_row = -1;
    for (int64_t i = 0; i < delayed->count; i++)
        last_row = delayed->rows[i] > last_row ? delayed->rows[i] : last_row;
    if (last_row >= delayed->table_rows) return "a row is not in the table";
    sg_error error =
        sg_check_positions(delayed->positions, delayed->count, 0, delayed->weights->length);
    if (error) return error;
    for (int64_t i = 0; !delayed->variances && i < delayed->weights->piece_count; i++) {
        delayed->peaks[i] = sg_peak(&delayed->weights->pieces[i]);
    }
    sg_share_out(delayed->count, 2 * SG_COST_OF_A_MISS * delayed->count, catch_up_run,
                 (void *)delayed);
    return NULL;
}
