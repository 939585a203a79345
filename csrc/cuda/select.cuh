// Exact top-k in many segments at once, in a fixed number of launches and with no word to the host.
//
// As on the CPU, a sample gives a floor, and one pass marks the entries that reach it. A radix
// select among those finds the last magnitude to keep, a byte at a time. If the floor was too high,
// every entry of that segment is a candidate. The job's first runs are the segments; any others are
// the gaps between them, which are only accumulated.
#pragma once

#include "../rank.h"
#include "block.cuh"

constexpr int DIGIT_BITS = SG_CUDA_DIGIT_BITS, MOST_SAMPLES = 8192, SHORTEST_SAMPLED = 4096;

// Shifted up, so that a key is four whole digits.
SG_INLINE uint32_t digits_of(float value) { return sg_key_of(value) << 1; }

// The answer's leading digits, and its rank among the keys that start with them.
struct progress {
    int64_t prefix, rank;
};

// A segment's state. It starts as zeros.
struct search {
    int64_t floor, candidates;
    progress found;
    int64_t histogram[THREADS];
};
static_assert(sizeof(search) == 8 * SG_CUDA_SEARCH_WORDS);

// Adds a key to a block's histogram, which runs from the highest digit down.
SG_INLINE void count_digit(uint32_t key, int64_t prefix, int shift, int *histogram) {
    if ((key ^ prefix) >> shift >> DIGIT_BITS == 0) {
        atomicAdd(&histogram[THREADS - 1 - (key >> shift) % THREADS], 1);
    }
}

// Each thread brings its own bin of the histogram.
SG_INLINE void pick_digit(int64_t count, int shift, progress *found) {
    const int64_t rank = found->rank, above = block_scan(count).before;
    if (above < rank && rank <= above + count) {
        found->prefix |= (int64_t)(THREADS - 1 - threadIdx.x) << shift;
        found->rank = rank - above;
    }
    __syncthreads();
}

SG_INLINE float value_at(const sg_piece *piece, int64_t position) {
    const sg_values source = sg_values_of(piece);
    return sg_load(source.at, source.dtype, position - piece->start);
}

// A block for each segment.
KERNEL estimate_floors(JOB, int64_t accumulate, double factor, search *searches) {
    __shared__ uint32_t sample[MOST_SAMPLES];
    __shared__ int histogram[THREADS];
    __shared__ progress found;
    const run segment = runs[blockIdx.x];
    if (threadIdx.x == 0) searches[blockIdx.x].found.rank = segment.quota;
    const int samples = (int)sg_min(MOST_SAMPLES, segment.length / 8);
    const int64_t rank = sg_floor_rank(samples, segment.quota, segment.length);
    if (segment.length < SHORTEST_SAMPLED || rank >= samples) return;

    // One entry from each stretch, at a pseudo-random place so that no row length lines up with it.
    const int64_t stretch = segment.length / samples;
    for (uint32_t i = threadIdx.x; i < (uint32_t)samples; i += THREADS) {
        int64_t position = segment.start + i * stretch + (i * 2654435761U >> 8) % stretch;
        const sg_piece *piece = THE_JOB.piece_at(position);
        float value = value_at(piece, position);
        if (accumulate) {
            value +=
                (float)factor * sg_load(piece->gradient, piece->dtype, position - piece->start);
        }
        sample[i] = digits_of(value);
    }
    if (threadIdx.x == 0) found = {0, rank};
    for (int shift = 32 - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        histogram[threadIdx.x] = 0;
        __syncthreads();
        for (int i = threadIdx.x; i < samples; i += THREADS) {
            count_digit(sample[i], found.prefix, shift, histogram);
        }
        __syncthreads();
        pick_digit(histogram[threadIdx.x], shift, &found);
    }
    if (threadIdx.x == 0) searches[blockIdx.x].floor = found.prefix;
}

// The one pass over the entries. With `accumulate`: residual += factor * gradient, gradient = 0.
KERNEL mark_candidates(JOB, int64_t accumulate, double factor, search *searches, uint32_t *marks) {
    __shared__ uint32_t words[THREADS];
    const tile own(THE_JOB);
    const bool is_gap = own.whole->quota == 0;
    const uint32_t floor = is_gap ? ~0U : (uint32_t)searches[own.whole - runs].floor;
    words[threadIdx.x] = 0;
    __syncthreads();
    own.for_slices([&](const sg_piece &slice) {
        const int skipped = (int)(slice.start - own.walk.next);
        auto mark = [&](int at, float value) {
            at += skipped;
            if (digits_of(value) >= floor) atomicOr(&words[at / 32], 1U << at % 32);
        };
        if (!accumulate) return for_values(slice, mark);
        for_pairs(slice, [&](int at, pair entry, sg_dtype dtype) {
            float sum = slice.residual[at] = entry.residual + (float)factor * entry.gradient;
            sg_store(slice.gradient, dtype, at, 0);
            mark(at, sum);
        });
    });
    if (is_gap) return;
    __syncthreads();
    marks[thread_number()] = words[threadIdx.x];
    const int count = block_scan(__popc(words[threadIdx.x])).total;
    if (threadIdx.x == 0) add_to(&searches[own.whole - runs].candidates, count);
}

// Calls `visit` with the bit and the key of each candidate among this thread's 32 entries.
template <class Visit>
SG_INLINE void for_candidates(const tile &own, const search &state, const uint32_t *marks,
                              Visit visit) {
    const int64_t first = own.walk.next + 32 * threadIdx.x;
    const int entries = (int)sg_max(0, sg_min(32, own.walk.stop - first));
    uint32_t word = marks[thread_number()];
    if (state.candidates < own.whole->quota) word = (uint32_t)((1ULL << entries) - 1);
    for (const sg_piece *piece = own.walk.piece; word; word &= word - 1) {
        const int bit = __ffs(word) - 1;
        piece = sg_seek(piece, first + bit);
        visit(bit, digits_of(value_at(piece, first + bit)));
    }
}

KERNEL count_digits(JOB, search *searches, const uint32_t *marks, int64_t shift) {
    __shared__ int histogram[THREADS];
    const tile own(THE_JOB);
    search &state = searches[own.whole - runs];
    const int64_t prefix = state.found.prefix;
    histogram[threadIdx.x] = 0;
    __syncthreads();
    for_candidates(own, state, marks,
                   [&](int, uint32_t key) { count_digit(key, prefix, (int)shift, histogram); });
    __syncthreads();
    add_to(&state.histogram[threadIdx.x], histogram[threadIdx.x]);
}

// A block for each segment.
KERNEL pick_digits(search *searches, int64_t shift) {
    search &state = searches[blockIdx.x];
    pick_digit(state.histogram[threadIdx.x], (int)shift, &state.found);
    state.histogram[threadIdx.x] = 0;
}

// Which of a thread's entries beat the last magnitude to keep, and which equal it.
struct verdict {
    uint32_t above = 0, tied = 0;
    scanned<int> counts;  // of both, in 16 bits each

    __device__ verdict(const tile &own, const search &state, const uint32_t *marks) {
        const int64_t last = state.found.prefix;
        for_candidates(own, state, marks, [&](int bit, uint32_t key) {
            above |= (uint32_t)(key > last) << bit;
            tied |= (uint32_t)(key == last) << bit;
        });
        counts = block_scan(__popc(above) | __popc(tied) << 16);
    }
};

// Each tile's two counts. They go one place late, so that their running sums leave the tile out.
KERNEL tally(JOB, const search *searches, const uint32_t *marks, int64_t *above, int64_t *tied) {
    const tile own(THE_JOB);
    const int counts = verdict(own, searches[own.whole - runs], marks).counts.total;
    if (threadIdx.x == 0)
        above[blockIdx.x + 1] = counts & 0xFFFF, tied[blockIdx.x + 1] = counts >> 16;
}

// `above` and `tied` are those running sums. Ties go to the lower position.
KERNEL write_chosen(JOB, const search *searches, const uint32_t *marks, const int64_t *above,
                    const int64_t *tied, int64_t *positions) {
    const tile own(THE_JOB);
    const search &state = searches[own.whole - runs];
    const verdict mine(own, state, marks);
    const int64_t first_tile = own.whole->first_tile, allowed = state.found.rank;
    int64_t ties = tied[blockIdx.x] - tied[first_tile] + (mine.counts.before >> 16);
    positions += own.whole->first_chosen + sg_min(ties, allowed);
    positions += above[blockIdx.x] - above[first_tile] + (mine.counts.before & 0xFFFF);
    for (uint32_t word = mine.above | mine.tied; word; word &= word - 1) {
        const int bit = __ffs(word) - 1;
        if (mine.above >> bit & 1 || ties++ < allowed) {
            *positions++ = own.walk.next + 32 * threadIdx.x + bit;
        }
    }
}
