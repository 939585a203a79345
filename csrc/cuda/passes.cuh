// Whole passes over a model, apart from the one that selects. The job has a run for each piece.
#pragma once

#include "../scatter.h"
#include "block.cuh"

// In float64, where no square overflows. `sums` gets r*r, r*g and g*g for each tile.
KERNEL measure_tiles(JOB, double *sums) {
    double rr = 0, rg = 0, gg = 0;
    tile(THE_JOB).for_slices([&](const sg_piece &slice) {
        for_pairs(slice, [&](int, pair entry, sg_dtype) {
            double r = entry.residual, g = entry.gradient;
            rr = fma(r, r, rr), rg = fma(r, g, rg), gg = fma(g, g, gg);
        });
    });
    rr = block_scan(rr).total, rg = block_scan(rg).total, gg = block_scan(gg).total;
    double *own = sums + 3 * (int64_t)blockIdx.x;
    if (threadIdx.x == 0) own[0] = rr, own[1] = rg, own[2] = gg;
}

// A block for each of the three sums of each piece.
KERNEL sum_tiles(const run *runs, const double *sums, double *moments) {
    const run piece = runs[blockIdx.x / 3];
    double sum = 0;
    for (int64_t i = threadIdx.x; i * TILE < piece.length; i += THREADS) {
        sum += sums[3 * (piece.first_tile + i) + blockIdx.x % 3];
    }
    sum = block_scan(sum).total;
    if (threadIdx.x == 0) moments[blockIdx.x] = sum;
}

KERNEL release(JOB, double scale) {
    tile(THE_JOB).for_slices([&](const sg_piece &slice) {
        for (int at = threadIdx.x; at < slice.length; at += THREADS) {
            slice.residual[at] = sg_hand_over(&slice, at, slice.residual[at], (float)scale);
        }
    });
}

KERNEL count_reaching(JOB, const float *thresholds, int64_t threshold_count, int64_t *counts) {
    const tile own(THE_JOB);
    for (int64_t i = 0; i < threshold_count; i++) {
        const sg_key floor = sg_key_of(thresholds[i]);
        int reaching = 0;
        own.for_slices([&](const sg_piece &slice) {
            for_values(slice, [&](int, float value) { reaching += sg_key_of(value) >= floor; });
        });
        reaching = block_scan(reaching).total;
        if (threadIdx.x == 0) add_to(&counts[i], reaching);
    }
}
