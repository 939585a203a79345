// A sample brackets the answer, and the vector kernels pick out the keys in that band. Once few are
// left, a scalar radix select finishes.
#include "rank.h"

#include "simd/kernels.h"

#define RADIX_BITS 11
#define MOST_SAMPLES 1024
#define FEWEST_NARROWED 2048

typedef struct {
    const sg_key *keys;
    int64_t count, rank;
} search;

static int bit_length(uint64_t value) { return value ? 64 - __builtin_clzll(value) : 0; }

static sg_key radix_select(const sg_key *keys, int64_t count, int64_t *rank, sg_key *spare) {
    for (;;) {
        int32_t lowest = INT32_MAX, highest = 0;  // signed, because SSE2 compares only those
        for (int64_t i = 0; i < count; i++) {
            int32_t key = (int32_t)keys[i];
            lowest = key < lowest ? key : lowest;
            highest = key > highest ? key : highest;
        }
        sg_key base = (sg_key)lowest, range = (sg_key)(highest - lowest);
        if (range == 0) return base;

        int64_t bits = sg_min(RADIX_BITS, bit_length((uint64_t)count));
        int64_t shift = sg_max(0, bit_length(range) - bits);
        sg_key bin = range >> shift;
        int64_t histogram[1 << RADIX_BITS];
        memset(histogram, 0, (bin + 1) * sizeof *histogram);
        for (int64_t i = 0; i < count; i++) histogram[(keys[i] - base) >> shift]++;
        // NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): the rank is at most the count
        for (; histogram[bin] < *rank; bin--) *rank -= histogram[bin];

        int64_t kept = 0;
        for (int64_t i = 0; i < count; i++) {
            sg_key key = keys[i];
            if ((key - base) >> shift == bin) spare[kept++] = key;
        }
        keys = spare;
        count = kept;
    }
}

// Two keys between which the answer should lie.
static void bracket(search whole, sg_key *low, sg_key *high) {
    sg_key sample[MOST_SAMPLES], spare[MOST_SAMPLES];
    int64_t samples = sg_min(MOST_SAMPLES, whole.count / 32), stride = whole.count / samples;
    for (int64_t i = 0; i < samples; i++) sample[i] = whole.keys[i * stride];
    double share = (double)whole.rank / (double)whole.count, expected = share * (double)samples;
    int64_t margin = sg_rank_margin(expected * (1 - share));
    int64_t upper = (int64_t)expected - margin + 1, lower = (int64_t)expected + margin;
    *high = upper < 1 ? SG_KEY_MASK : radix_select(sample, samples, &upper, spare);
    *low = lower > samples ? 0 : radix_select(sample, samples, &lower, spare);
}

// The search among the keys from `low` to `high`. They go to `band`, which may be `whole.keys`.
static search narrow(search whole, sg_key low, sg_key high, sg_key *band) {
    search inside = {band, 0, whole.rank};
    sg_marks reach, beyond;
    sg_offsets offsets;
    for (int64_t first = 0; first < whole.count; first += SG_TILE) {
        const sg_key *keys = whole.keys + first;
        int64_t length = sg_min(SG_TILE, whole.count - first);
        sg_isa->mark(keys, SG_FLOAT32, length, low, &reach);
        sg_isa->mark(keys, SG_FLOAT32, length, high + 1, &beyond);
        inside.rank -= sg_isa->count(&beyond, length);
        for (int64_t i = 0; 64 * i < length; i++) reach.words[i] &= ~beyond.words[i];
        int64_t marked = sg_isa->list(&reach, length, &offsets);
        for (int64_t i = 0; i < marked; i++) band[inside.count++] = keys[offsets.at[i]];
    }
    return inside;
}

sg_key sg_ranked_key(const sg_key *keys, int64_t count, int64_t *rank, sg_key *spare) {
    search left = {keys, count, *rank};
    // Ties can fill the band, and then narrowing gets nowhere.
    for (int64_t before = INT64_MAX; left.count >= FEWEST_NARROWED && left.count < before / 2;) {
        sg_key low, high;
        bracket(left, &low, &high);
        before = left.count;
        left = narrow(left, low, high, spare);
        if (left.rank < 1 || left.rank > left.count) return radix_select(keys, count, rank, spare);
    }
    *rank = left.rank;
    return radix_select(left.keys, left.count, rank, spare);
}
