// What the threads of a block do together, and how they find their part of a model.
#pragma once

#include "../flat.h"
#include "constants.h"

constexpr int WARP = 32, THREADS = SG_CUDA_THREADS, TILE = SG_CUDA_TILE;

#define KERNEL extern "C" __global__ __launch_bounds__(THREADS) void

SG_INLINE int64_t thread_number() { return (int64_t)blockIdx.x * THREADS + threadIdx.x; }

SG_INLINE void add_to(int64_t *counter, int64_t count) {
    if (count) atomicAdd((unsigned long long *)counter, (unsigned long long)count);
}

template <class T>
struct scanned {
    T before, total;  // over the lower threads, and over all
};

// Every thread of the block must call it. It is a barrier too.
template <class T>
SG_INLINE scanned<T> block_scan(T own) {
    __shared__ T warp_totals[THREADS / WARP];
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    T so_far = own;
    for (int distance = 1; distance < WARP; distance *= 2) {
        T lower = __shfl_up_sync(~0U, so_far, distance);
        if (lane >= distance) so_far += lower;
    }
    if (lane == WARP - 1) warp_totals[warp] = so_far;
    __syncthreads();
    scanned<T> sums = {so_far - own, 0};
    for (int other = 0; other < THREADS / WARP; other++) {
        if (other < warp) sums.before += warp_totals[other];
        sums.total += warp_totals[other];
    }
    __syncthreads();
    return sums;
}

// The first index in [0, count) at which `is_past` holds, or `count`.
template <class Test>
SG_INLINE int64_t bisect(int64_t count, Test is_past) {
    int64_t low = 0;
    while (low < count) {
        int64_t middle = (low + count) / 2;
        if (is_past(middle)) {
            count = middle;
        } else {
            low = middle + 1;
        }
    }
    return low;
}

// The last row that starts at or before `number`, which passes over any that are empty.
template <class Row>
SG_INLINE const Row *row_of(const Row *rows, int64_t count, int64_t Row::*start, int64_t number) {
    return rows + bisect(count, [=](int64_t i) { return rows[i].*start > number; }) - 1;
}

// Positions [start, start + length) of a model, cut into tiles that are numbered from `first_tile`.
struct run {
    int64_t start, length, first_tile;
    int64_t quota, first_chosen;  // if it is a segment to select from
};

// Several runs of one model. It is in the GPU's memory, with its tables.
struct job {
    const sg_piece *pieces;
    int64_t piece_count;
    const run *runs;
    int64_t run_count;

    __device__ const sg_piece *piece_at(int64_t position) const {
        return row_of(pieces, piece_count, &sg_piece::start, position);
    }
};

#define JOB const sg_piece *pieces, int64_t piece_count, const run *runs, int64_t run_count
#define THE_JOB (job{pieces, piece_count, runs, run_count})

// This block's part of a job.
struct tile {
    const run *whole;
    sg_walk walk;

    __device__ explicit tile(job work) {
        whole = row_of(work.runs, work.run_count, &run::first_tile, (int64_t)blockIdx.x);
        int64_t start = whole->start + (blockIdx.x - whole->first_tile) * TILE;
        walk = {work.piece_at(start), start, sg_min(start + TILE, whole->start + whole->length)};
    }

    template <class Visit>
    __device__ void for_slices(Visit visit) const {
        sg_walk rest = walk;
        for (sg_piece slice; sg_next_slice(&rest, TILE, &slice);) visit(slice);
    }
};

template <sg_dtype DTYPE>
struct known_dtype {
    __device__ constexpr operator sg_dtype() const { return DTYPE; }
};

// Calls `visit` with the dtype as a constant, so that each format gets a loop of its own.
template <class Visit>
SG_INLINE void with_dtype(sg_dtype dtype, Visit visit) {
    if (dtype == SG_FLOAT32) visit(known_dtype<SG_FLOAT32>());
    if (dtype == SG_BFLOAT16) visit(known_dtype<SG_BFLOAT16>());
    if (dtype == SG_FLOAT16) visit(known_dtype<SG_FLOAT16>());
}

struct pair {
    float residual, gradient;
};

// Shares out a slice's entries. A thread has several loads under way before it uses the first,
// or the memory would idle.
template <class Load, class Use>
SG_INLINE void for_entries(int length, Load load, Use use) {
    constexpr int AT_ONCE = 4;
    for (int first = threadIdx.x; first < length; first += AT_ONCE * THREADS) {
        decltype(load(0)) loaded[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            loaded[i] = load(first + i * THREADS < length ? first + i * THREADS : first);
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            if (first + i * THREADS < length) use(first + i * THREADS, loaded[i]);
        }
    }
}

// Calls `use` with the offset in the slice, the entry's residual and gradient, and their dtype.
template <class Use>
SG_INLINE void for_pairs(const sg_piece &slice, Use use) {
    with_dtype(slice.dtype, [&](auto dtype) {
        for_entries(
            (int)slice.length,
            [&](int at) { return pair{slice.residual[at], sg_load(slice.gradient, dtype, at)}; },
            [&](int at, pair entry) { use(at, entry, dtype); });
    });
}

// The same for what is selected from: the residual, or the values of a plain vector.
template <class Use>
SG_INLINE void for_values(const sg_piece &slice, Use use) {
    const sg_values source = sg_values_of(&slice);
    with_dtype(source.dtype, [&](auto dtype) {
        for_entries((int)slice.length, [&](int at) { return sg_load(source.at, dtype, at); }, use);
    });
}
