// A sample of a segment gives a floor that a little more than its quota should reach. One pass
// keeps the entries that do, and a radix select cuts those candidates to the quota. A floor that is
// too low rises whenever the candidates fill their room; one that is too high costs a second pass.
#include "select.h"

#include "accumulate.h"

#define MOST_SAMPLES 16384
#define SHORTEST_SAMPLED 512
#define RADIX_BITS 11

typedef struct {
    int64_t *positions;  // ascending
    sg_key *keys;
    sg_key *spare;  // as long as `keys`
    int64_t count, room;
} candidates;

static int64_t room_for(int64_t quota) { return 2 * quota + MOST_SAMPLES + SG_TILE; }

static candidates candidates_in(int64_t *scratch, int64_t quota) {
    int64_t room = room_for(quota);
    sg_key *keys = (sg_key *)(scratch + room);
    return (candidates){scratch, keys, keys + room, 0, room};
}

static int bit_length(uint64_t value) { return value ? 64 - __builtin_clzll(value) : 0; }

// The largest key that `*rank` keys reach. On return, `*rank` counts only those that equal it.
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

// The same for many keys. A sample brackets the answer, and the kernels pick out that band, so
// that the scalar radix select sees an eighth of them.
static sg_key ranked_key(const sg_key *keys, int64_t count, int64_t *rank, sg_key *spare) {
    enum { SAMPLES = 512, MARGIN = 32, FEWEST = 4096 };
    if (count < FEWEST) return radix_select(keys, count, rank, spare);
    sg_key sample[SAMPLES];
    for (int64_t i = 0; i < SAMPLES; i++) sample[i] = keys[i * count / SAMPLES];
    int64_t upper = *rank * SAMPLES / count - MARGIN, lower = upper + MARGIN + MARGIN;
    sg_key high = upper < 1 ? SG_KEY_MASK : radix_select(sample, SAMPLES, &upper, spare);
    sg_key low = lower > SAMPLES ? 0 : radix_select(sample, SAMPLES, &lower, spare);

    sg_marks band, beyond;
    sg_offsets offsets;
    int64_t above = 0, inside = 0;
    for (int64_t first = 0; first < count; first += SG_TILE) {
        int64_t length = sg_min(SG_TILE, count - first);
        sg_isa->mark(keys + first, SG_FLOAT32, length, low, &band);
        sg_isa->mark(keys + first, SG_FLOAT32, length, high + 1, &beyond);
        above += sg_isa->count(&beyond, length);
        for (int64_t i = 0; 64 * i < length; i++) band.words[i] &= ~beyond.words[i];
        int64_t marked = sg_isa->list(&band, length, &offsets);
        for (int64_t i = 0; i < marked; i++) spare[inside++] = keys[first + offsets.at[i]];
    }
    if (*rank <= above || *rank > above + inside) return radix_select(keys, count, rank, spare);
    *rank -= above;
    return radix_select(spare, inside, rank, spare);
}

// Keeps the best `quota` candidates, with their positions at `best`. Returns the smallest key kept.
static sg_key cut(candidates *found, int64_t quota, int64_t *best) {
    int64_t ties = quota;
    sg_key last = ranked_key(found->keys, found->count, &ties, found->spare);
    const int64_t *positions = found->positions;
    sg_key *keys = found->keys;
    sg_marks marks;
    sg_offsets offsets;
    for (int64_t first = 0, kept = 0; kept < quota; first += SG_TILE) {
        int64_t length = sg_min(SG_TILE, found->count - first);
        sg_isa->mark(keys + first, SG_FLOAT32, length, last + (ties <= 0), &marks);
        int64_t marked = sg_isa->list(&marks, length, &offsets);
        for (int64_t i = 0; i < marked; i++) {
            int64_t at = first + offsets.at[i];
            if (keys[at] == last && ties-- <= 0) continue;
            best[kept] = positions[at];
            keys[kept++] = keys[at];
        }
    }
    found->count = quota;
    return last;
}

typedef struct {
    const void *at;
    sg_dtype dtype;
} values;

// What is selected from: the residual, or the values of a plain vector.
SG_INLINE values values_of(const sg_piece *piece) {
    return piece->residual ? (values){piece->residual, SG_FLOAT32}
                           : (values){piece->gradient, piece->dtype};
}

// `factor` is that of a gradient still to be added, or NULL.
static sg_key estimate_floor(sg_walk walk, int64_t quota, const float *factor, candidates *found) {
    int64_t length = walk.stop - walk.next;
    if (length < SHORTEST_SAMPLED) return 0;
    // A sample costs cache misses and saves candidates; about 4 sqrt(n) balances the two.
    int64_t samples = sg_min(MOST_SAMPLES, (int64_t)(4 * sqrt((double)length)));
    double expected = (double)samples * (double)quota / (double)length;
    int64_t rank = (int64_t)(expected + 3 * sqrt(expected)) + 3;  // too high once in about 1,000
    if (rank >= samples) return 0;

    // One entry from each stretch, at a pseudo-random place so that no row length lines up with it.
    double stretch = (double)length / (double)samples;
    uint32_t random = 1;
    for (int64_t i = 0; i < samples; i++) {
        random = random * 1664525U + 1013904223U;
        int64_t offset = (int64_t)(((double)i + (double)(random >> 8) * 0x1p-24) * stretch);
        found->positions[i] = walk.next + sg_min(offset, length - 1);
    }
    for (int64_t i = 0; i < samples; i++) {
        const sg_piece *piece = walk.piece = sg_seek(walk.piece, found->positions[i]);
        int64_t at = found->positions[i] - piece->start;
        int64_t ahead = found->positions[sg_min(i + SG_LOOKAHEAD, samples - 1)] - piece->start;
        values source = values_of(piece);
        __builtin_prefetch(sg_at(source.at, source.dtype, sg_min(ahead, piece->length)));
        float value = sg_load(source.at, source.dtype, at);
        if (factor) {
            __builtin_prefetch(sg_at(piece->gradient, piece->dtype, sg_min(ahead, piece->length)));
            value += *factor * sg_load(piece->gradient, piece->dtype, at);
        }
        found->keys[i] = sg_key_of(value);
    }
    return ranked_key(found->keys, samples, &rank, found->spare);
}

static void scan(sg_walk walk, int64_t quota, const float *factor, sg_key floor,
                 candidates *found) {
    sg_marks marks;
    sg_offsets offsets;
    found->count = 0;
    for (sg_piece tile; sg_next_slice(&walk, SG_TILE, &tile);) {
        // Later entries lose ties, so from here on they have to beat the last one kept.
        if (found->count + tile.length > found->room) {
            floor = cut(found, quota, found->positions) + 1;
        }
        values source = values_of(&tile);
        if (factor) {
            sg_isa->accumulate(&tile, *factor, floor, &marks);
        } else {
            sg_isa->mark(source.at, source.dtype, tile.length, floor, &marks);
        }
        int64_t marked = sg_isa->list(&marks, tile.length, &offsets);
        int64_t *positions = found->positions + found->count;
        sg_key *keys = found->keys + found->count;
        for (int64_t i = 0; i < marked; i++) {
            positions[i] = tile.start + offsets.at[i];
            keys[i] = sg_key_of(sg_load(source.at, source.dtype, offsets.at[i]));
        }
        found->count += marked;
    }
}

static void select_segment(sg_walk walk, int64_t quota, const float *factor, int64_t *best,
                           int64_t *scratch) {
    candidates found = candidates_in(scratch, quota);
    scan(walk, quota, factor, estimate_floor(walk, quota, factor, &found), &found);
    if (found.count < quota) scan(walk, quota, NULL, 0, &found);
    cut(&found, quota, best);
}

sg_error sg_select_sizes(const sg_model *model, const sg_selection *selection, int64_t *positions,
                         int64_t *scratch_words) {
    int64_t stop = 0, largest = 0;
    *positions = 0;
    for (int64_t i = 0; i < selection->segment_count; i++) {
        const sg_segment *segment = &selection->segments[i];
        if (!sg_segment_fits(segment, model->length)) {
            return "a segment lies outside the model, or its quota is not within its length";
        }
        if (segment->owner != selection->owner) continue;
        if (segment->start < stop) return "the segments of one owner must ascend without overlap";
        stop = segment->start + segment->length;
        *positions += segment->quota;
        largest = sg_max(largest, segment->quota);
    }
    *scratch_words = 2 * room_for(largest);  // a word for a position, and one for two keys
    return NULL;
}

void sg_select(const sg_model *model, const sg_selection *selection, int64_t *positions,
               int64_t *scratch) {
    const float *factor = selection->accumulate ? &selection->factor : NULL;
    sg_walk between = {model->pieces, 0, 0};  // over all that no scan accumulates
    for (int64_t i = 0; i < selection->segment_count; i++) {
        const sg_segment segment = selection->segments[i];
        if (segment.owner != selection->owner || segment.quota == 0) continue;
        if (segment.quota == segment.length) {
            for (int64_t j = 0; j < segment.length; j++) positions[j] = segment.start + j;
        } else {
            between.stop = segment.start;
            if (factor) sg_accumulate(&between, *factor);
            between.piece = sg_seek(between.piece, segment.start);
            between.next = segment.start + segment.length;
            sg_walk walk = {between.piece, segment.start, between.next};
            select_segment(walk, segment.quota, factor, positions, scratch);
        }
        positions += segment.quota;
    }
    between.stop = model->length;
    if (factor) sg_accumulate(&between, *factor);
}

void sg_count_reaching(const sg_model *model, const float *thresholds, int64_t threshold_count,
                       int64_t *counts) {
    for (int64_t i = 0; i < threshold_count; i++) counts[i] = 0;
    sg_marks marks;
    sg_walk walk = {model->pieces, 0, model->length};
    for (sg_piece tile; sg_next_slice(&walk, SG_TILE, &tile);) {
        values source = values_of(&tile);
        for (int64_t i = 0; i < threshold_count; i++) {
            sg_isa->mark(source.at, source.dtype, tile.length, sg_key_of(thresholds[i]), &marks);
            counts[i] += sg_isa->count(&marks, tile.length);
        }
    }
}
