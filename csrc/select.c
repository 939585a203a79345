// A sample of a segment gives a floor that a little more than its quota should reach. One pass
// keeps the entries that do, and those candidates are cut to the quota. A floor that is too low
// rises whenever the candidates fill their room; one that is too high costs a second pass.
//
// The pass goes in batches of tiles: all threads search a batch, then one collects its candidates.
#include "select.h"

#include "estimate.h"
#include "parallel.h"
#include "rank.h"
#include "simd/kernels.h"

#define TILES_A_THREAD 8
#define MOST_TILES 64
#define MOST_GATHERED (SG_TILE / 8)

// Tiles, in the order of their positions.

typedef struct {
    sg_piece slice;
    const sg_segment *segment;  // NULL between the segments, where it is only accumulated
    const float *factor;
    sg_key floor;
    sg_marks marks;
    int64_t count;  // of the marks
    int64_t positions[MOST_GATHERED];
    sg_key keys[MOST_GATHERED];
} tile;

typedef struct {
    const sg_segment *upcoming, *end;
    int64_t owner, length;
    const float *factor;
    sg_sample *drawn;
    sg_walk walk;  // over one segment, or the gap before one
    const sg_segment *segment;
    sg_key floor;
} tiling;

static bool enter_next_run(tiling *rest) {
    const sg_segment *next = rest->upcoming;
    while (next < rest->end && (next->owner != rest->owner || next->quota == 0)) next++;
    rest->upcoming = next;
    rest->segment = NULL;
    int64_t start = next < rest->end ? next->start : rest->length;
    if (rest->factor && rest->walk.stop < start) {
        rest->walk.stop = start;
        return true;
    }
    if (next == rest->end) return false;
    rest->segment = rest->upcoming++;
    rest->walk = (sg_walk){sg_seek(rest->walk.piece, start), start, start + next->length};
    rest->floor = sg_estimate_floor(rest->walk, next->quota, rest->factor, rest->drawn);
    return true;
}

static bool next_tile(tiling *rest, tile *next) {
    while (!sg_next_slice(&rest->walk, SG_TILE, &next->slice)) {
        if (!enter_next_run(rest)) return false;
    }
    next->segment = rest->segment;
    next->factor = rest->factor;
    next->floor = rest->floor;
    return true;
}

static void mark_tile(tile *one) {
    sg_marks *marks = one->segment ? &one->marks : NULL;
    sg_values source = sg_values_of(&one->slice);
    if (one->factor) {
        sg_isa->accumulate(&one->slice, *one->factor, one->floor, marks);
    } else {
        sg_isa->mark(source.at, source.dtype, one->slice.length, one->floor, marks);
    }
    one->count = marks ? sg_isa->count(marks, one->slice.length) : 0;
}

static int64_t gather(const tile *marked, int64_t *positions, sg_key *keys) {
    sg_offsets offsets;
    int64_t count = sg_isa->list(&marked->marks, marked->slice.length, &offsets);
    int64_t start = marked->slice.start;
    sg_values source = sg_values_of(&marked->slice);
    for (int64_t i = 0; i < count; i++) positions[i] = start + offsets.at[i];
    for (int64_t i = 0; i < count; i++) {
        keys[i] = sg_key_of(sg_load(source.at, source.dtype, offsets.at[i]));
    }
    return count;
}

// Each thread gathers its tiles' marked entries while they are in its cache, if there is room.
static void search_tiles(int64_t first, int64_t stop, void *batch) {
    for (tile *one = (tile *)batch + first; first < stop; first++, one++) {
        mark_tile(one);
        if (one->count && one->count <= MOST_GATHERED) gather(one, one->positions, one->keys);
    }
}

// Candidates.

typedef struct {
    int64_t *positions;  // ascending
    sg_key *keys;
    sg_key *spare;  // as long as `keys`
    int64_t count;
    sg_key tied;  // a floor that many entries equal, and how many of those have been taken
    int64_t ties;
} candidates;

static int64_t room_for(int64_t quota) { return quota + quota / 2 + SG_TILE + SG_TILE; }

// Marks the magnitudes above `last`, and the first `*ties` that equal it, which it counts off.
static void mark_best(sg_values source, int64_t count, sg_key last, int64_t *ties, sg_marks *best) {
    sg_isa->mark(source.at, source.dtype, count, last + 1, best);
    if (*ties == 0) return;
    sg_marks reach;
    sg_isa->mark(source.at, source.dtype, count, last, &reach);
    for (int64_t i = 0; 64 * i < count; i++) {
        for (uint64_t tied = reach.words[i] ^ best->words[i]; tied && *ties; tied &= tied - 1) {
            best->words[i] |= tied & -tied;
            --*ties;
        }
    }
}

// Keeps the best `quota` candidates, with their positions at `best`. Returns the smallest key kept.
static sg_key cut(candidates *found, int64_t quota, int64_t *best) {
    int64_t ties = quota;
    sg_key last = sg_ranked_key(found->keys, found->count, &ties, found->spare);
    sg_marks marks;
    sg_offsets offsets;
    for (int64_t first = 0, kept = 0; kept < quota; first += SG_TILE) {
        int64_t length = sg_min(SG_TILE, found->count - first);
        const int64_t *positions = found->positions + first;
        sg_key *keys = found->keys;
        mark_best((sg_values){keys + first, SG_FLOAT32}, length, last, &ties, &marks);
        int64_t count = sg_isa->list(&marks, length, &offsets);
        for (int64_t i = 0; i < count; i++) best[kept + i] = positions[offsets.at[i]];
        if (best == found->positions) {  // they stay candidates
            for (int64_t i = 0; i < count; i++) keys[kept + i] = keys[first + offsets.at[i]];
        }
        kept += count;
    }
    found->count = quota;
    return last;
}

// Where most entries reach the floor, they probably equal it, as zeros do. Only the segment's first
// `quota` of those can be chosen.
static void unmark_surplus_ties(tile *marked, candidates *found, sg_key *floor) {
    if (found->tied != marked->floor) found->ties = 0;
    found->tied = marked->floor;
    int64_t quota = marked->segment->quota, wanted = quota - found->ties;
    mark_best(sg_values_of(&marked->slice), marked->slice.length, found->tied, &wanted,
              &marked->marks);
    found->ties = quota - wanted;
    if (wanted == 0 && *floor == found->tied) ++*floor;
}

// Adds a tile's marked entries. May raise `floor`, which is for the segment's later tiles.
static void collect(tile *marked, bool gathered, candidates *found, sg_key *floor) {
    int64_t *positions = found->positions + found->count, quota = marked->segment->quota;
    sg_key *keys = found->keys + found->count;
    if (gathered) {
        memcpy(positions, marked->positions, (size_t)marked->count * sizeof *positions);
        memcpy(keys, marked->keys, (size_t)marked->count * sizeof *keys);
        found->count += marked->count;
    } else {
        if (marked->count > marked->slice.length / 2) unmark_surplus_ties(marked, found, floor);
        found->count += gather(marked, positions, keys);
    }
    // Later entries lose ties, so from here on they have to beat the last one kept.
    if (found->count + SG_TILE > room_for(quota)) *floor = cut(found, quota, found->positions) + 1;
}

static void rescan(const sg_flat *flat, const sg_segment *segment, candidates *found) {
    found->count = found->ties = 0;
    sg_walk walk = {flat->pieces, segment->start, segment->start + segment->length};
    for (tile one = {.segment = segment}; sg_next_slice(&walk, SG_TILE, &one.slice);) {
        mark_tile(&one);
        collect(&one, false, found, &one.floor);
    }
}

// The selection.

typedef struct {
    tile batch[MOST_TILES];
    sg_sample drawn;
    int64_t positions[];  // the candidates', and then twice as many keys
} workspace;

static int64_t largest_quota(const sg_selection *selection) {
    int64_t largest = 0;
    for (int64_t i = 0; i < selection->segment_count; i++) {
        const sg_segment *segment = &selection->segments[i];
        if (segment->owner == selection->owner) largest = sg_max(largest, segment->quota);
    }
    return largest;
}

sg_error sg_select_sizes(int64_t length, const sg_selection *selection, int64_t *positions,
                         int64_t *scratch_words) {
    int64_t stop = 0;
    *positions = 0;
    for (int64_t i = 0; i < selection->segment_count; i++) {
        const sg_segment *segment = &selection->segments[i];
        if (!sg_segment_fits(segment, length)) {
            return "a segment lies outside the model, or its quota is not within its length";
        }
        if (segment->owner != selection->owner) continue;
        if (segment->start < stop) return "the segments of one owner must ascend without overlap";
        stop = segment->start + segment->length;
        *positions += segment->quota;
    }
    *scratch_words = (int64_t)sizeof(workspace) / 8 + 2 * room_for(largest_quota(selection));
    return NULL;
}

void sg_select(const sg_flat *flat, const sg_selection *selection, int64_t *positions,
               void *scratch) {
    workspace *space = scratch;
    int64_t room = room_for(largest_quota(selection)), threads = sg_threads();
    sg_key *keys = (sg_key *)(space->positions + room);
    candidates found = {.positions = space->positions, .keys = keys, .spare = keys + room};
    tiling rest = {.upcoming = selection->segments,
                   .end = selection->segments + selection->segment_count,
                   .owner = selection->owner,
                   .length = flat->length,
                   .factor = selection->accumulate ? &selection->factor : NULL,
                   .drawn = &space->drawn,
                   .walk = {flat->pieces, 0, 0}};

    // A lone thread collects each tile at once, while it is still in cache.
    int64_t most = threads == 1 ? 1 : sg_min(MOST_TILES, TILES_A_THREAD * threads);
    for (int64_t count = most; count == most;) {
        int64_t entries = 0;
        for (count = 0; count < most && next_tile(&rest, &space->batch[count]); count++) {
            entries += space->batch[count].slice.length;
        }
        if (count == 1) {
            mark_tile(space->batch);
        } else {
            sg_share_out(count, entries, search_tiles, space->batch);
        }
        for (tile *one = space->batch; one < space->batch + count; one++) {
            const sg_segment *segment = one->segment;
            if (!segment) continue;
            bool gathered = count > 1 && one->count <= MOST_GATHERED;
            collect(one, gathered, &found, segment == rest.segment ? &rest.floor : &one->floor);
            if (one->slice.start + one->slice.length < segment->start + segment->length) continue;
            if (found.count < segment->quota) rescan(flat, segment, &found);
            cut(&found, segment->quota, positions);
            positions += segment->quota;
            found.count = found.ties = 0;
        }
    }
}

// Counting.

typedef struct {
    const sg_piece *pieces;
    const float *thresholds;
    int64_t threshold_count;
    int64_t *counts;
} census;

static void count_run(int64_t first, int64_t stop, void *job) {
    const census *own = job;
    sg_marks marks;
    sg_walk walk = {own->pieces, first, stop};
    for (sg_piece slice; sg_next_slice(&walk, SG_TILE, &slice);) {
        sg_values source = sg_values_of(&slice);
        for (int64_t i = 0; i < own->threshold_count; i++) {
            sg_key floor = sg_key_of(own->thresholds[i]);
            sg_isa->mark(source.at, source.dtype, slice.length, floor, &marks);
            int64_t reaching = sg_isa->count(&marks, slice.length);
            __atomic_fetch_add(&own->counts[i], reaching, __ATOMIC_RELAXED);
        }
    }
}

void sg_count_reaching(const sg_flat *flat, const float *thresholds, int64_t threshold_count,
                       int64_t *counts) {
    for (int64_t i = 0; i < threshold_count; i++) counts[i] = 0;
    census job = {flat->pieces, thresholds, threshold_count, counts};
    sg_share_out(flat->length, flat->length * threshold_count, count_run, &job);
}
