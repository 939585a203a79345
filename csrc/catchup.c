#include "catchup.h"

#include "parallel.h"
#include "scatter.h"

SG_INLINE void prefetch(const sg_piece *piece, int64_t at) {
    __builtin_prefetch(sg_at(piece->gradient, piece->dtype, sg_min(at, piece->length)));
}

static void catch_up_run(int64_t i, int64_t stop, void *job) {
    const sg_late late = *(sg_late *)job;
    for (int64_t index = 0; i < stop; index++) {
        const sg_piece weights = late.weights->pieces[index], momenta = late.momenta->pieces[index];
        const sg_piece variances = late.variances ? late.variances->pieces[index] : momenta;
        const float peak = late.variances ? 0 : late.peaks[index];
        for (; i < stop && late.positions[i] < weights.start + weights.length; i++) {
            if (late.rows[i] < 0) continue;
            int64_t ahead = late.positions[sg_min(i + SG_LOOKAHEAD / 2, stop - 1)] - weights.start;
            prefetch(&weights, ahead);
            prefetch(&momenta, ahead);
            prefetch(&variances, ahead);
            sg_catch_up_entry(&weights, &momenta, late.variances ? &variances : NULL, peak,
                              late.positions[i] - weights.start, late.table[late.rows[i]]);
        }
    }
}

static bool is_cut_alike(const sg_model *a, const sg_model *b) {
    bool alike = a->piece_count == b->piece_count;
    for (int64_t i = 0; alike && i < a->piece_count; i++) {
        alike = a->pieces[i].length == b->pieces[i].length;
    }
    return alike;
}

sg_error sg_catch_up(const sg_late *late) {
    if (!is_cut_alike(late->weights, late->momenta) ||
        (late->variances && !is_cut_alike(late->weights, late->variances))) {
        return "an optimizer's tensors must have the lengths of the weights";
    }
    int32_t last_row = -1;
    for (int64_t i = 0; i < late->count; i++)
        last_row = late->rows[i] > last_row ? late->rows[i] : last_row;
    if (last_row >= late->table_rows) return "a row is not in the table";
    sg_error error = sg_check_positions(late->positions, late->count, 0, late->weights->length);
    if (error) return error;
    for (int64_t i = 0; !late->variances && i < late->weights->piece_count; i++) {
        late->peaks[i] = sg_peak(&late->weights->pieces[i]);
    }
    sg_share_out(late->count, 2 * SG_COST_OF_A_MISS * late->count, catch_up_run, (void *)late);
    return NULL;
}
