#include "accumulate.h"

#include "parallel.h"
#include "scatter.h"

// Short enough that float32 lanes lose no accuracy that matters to a norm.
#define LONGEST_MEASURED 16384
#define SLICES_AT_ONCE 256

// Selection keeps a residual free of outliers, so a sample tells its norm well.
#define SHORTEST_SAMPLED (1 << 18)
#define SAMPLE_OF_A_SLICE 1024

// Squares of finite entries can overflow float32, and never float64.
static sg_moments measure_in_double(const sg_piece *slice) {
    sg_moments sums = {0, 0, 0};
    for (int64_t i = 0; i < slice->length && isfinite(sums.gg); i++) {
        double r = slice->residual ? slice->residual[i] : 0,
               g = sg_load(slice->gradient, slice->dtype, i);
        sums.rr += r * r;
        sums.rg += r * g;
        sums.gg += g * g;
    }
    return sums;
}

static sg_moments measure(const sg_piece *slice) {
    sg_moments sums = sg_isa->measure(slice);
    return isfinite(sums.rr + sums.rg + sums.gg) ? sums : measure_in_double(slice);
}

static sg_moments measure_roughly(sg_piece slice, int64_t turn) {
    int64_t length = sg_min(slice.length, SAMPLE_OF_A_SLICE);
    int64_t from = (turn + slice.start / LONGEST_MEASURED * 7) % (slice.length / length) * length;
    sg_piece sample = sg_slice(&slice, from, length);
    double rr = measure(&sample).rr * (double)slice.length / (double)length;
    slice.residual = NULL;
    return (sg_moments){rr, 0, measure(&slice).gg};
}

typedef struct {
    sg_piece slice;
    int64_t turn;  // of its sample, or negative
    sg_moments sums;
    sg_moments *total;  // of the slice's piece
} measured;

static void measure_slices(int64_t first, int64_t stop, void *batch) {
    for (measured *one = (measured *)batch + first; first < stop; first++, one++) {
        one->sums = one->turn >= 0 ? measure_roughly(one->slice, one->turn) : measure(&one->slice);
    }
}

// Threads measure the slices, and one adds them up in order, so the bits never depend on how many.
void sg_measure(const sg_flat *flat, int64_t turn, sg_moments *moments) {
    for (int64_t i = 0; i < flat->piece_count; i++) moments[i] = (sg_moments){0, 0, 0};
    measured batch[SLICES_AT_ONCE];
    for (sg_walk walk = {flat->pieces, 0, flat->length}; walk.next < walk.stop;) {
        int64_t start = walk.next, count = 0;
        while (count < SLICES_AT_ONCE &&
               sg_next_slice(&walk, LONGEST_MEASURED, &batch[count].slice)) {
            batch[count].turn = walk.piece->length >= SHORTEST_SAMPLED ? turn : -1;
            batch[count++].total = &moments[walk.piece - flat->pieces];
        }
        sg_share_out(count, walk.next - start, measure_slices, batch);
        for (const measured *one = batch; one < batch + count; one++) {
            one->total->rr += one->sums.rr;
            one->total->rg += one->sums.rg;
            one->total->gg += one->sums.gg;
        }
    }
}

typedef struct {
    const sg_piece *pieces;
    float factor;
} pass;

static void accumulate_run(int64_t first, int64_t stop, void *job) {
    const pass *own = job;
    sg_walk walk = {own->pieces, first, stop};
    for (sg_piece tile; sg_next_slice(&walk, SG_TILE, &tile);) {
        sg_isa->accumulate(&tile, own->factor, 0, NULL);
    }
}

void sg_accumulate(const sg_flat *flat, float factor) {
    sg_share_out(flat->length, flat->length, accumulate_run, &(pass){flat->pieces, factor});
}

static void release_run(int64_t first, int64_t stop, void *job) {
    const pass own = *(pass *)job;
    sg_walk walk = {own.pieces, first, stop};
    for (sg_piece tile; sg_next_slice(&walk, SG_TILE, &tile);) {
        for (int64_t i = 0; i < tile.length; i++) {
            // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): only a plain vector has none
            tile.residual[i] = sg_hand_over(&tile, i, tile.residual[i], own.factor);
        }
    }
}

void sg_release(const sg_flat *flat, float scale) {
    sg_share_out(flat->length, flat->length, release_run, &(pass){flat->pieces, scale});
}
