// A sample of a segment gives a floor that a little more than its quota should reach. One pass
// keeps the entries that do, and those candidates are cut to the quota. A floor that is too low
// rises whenever the candidates fill their room; one that is too high costs a second pass.
//
// The pass goes in batches of tiles: all threads search a batch, then one collects its candidates.
// Two searches each have a copy of every tile, so the second finds its entries still in cache.
#include "select.h"

#include "estimate.h"
#include "parallel.h"
#include "rank.h"
#include "simd/kernels.h"

#define TILES_A_THREAD 8
#define MOST_TILES 64
#define NEGATIVE INT64_MIN  // a candidate's sign rides on its position, as its key has none
#define MOST_GATHERED (SG_TILE / 8)

// Tiles, in the order of their positions.

typedef struct {
    sg_piece slice;
    const sg_segment *segment;  // NULL between the segments, where it is only accumulated
    const float *factor;
    const sg_mask *mask;
    sg_key floor;
    sg_marks marks;
    int64_t count;  // of the marks
    int64_t positions[MOST_GATHERED];
    sg_key keys[MOST_GATHERED];
} tile;

typedef struct {
    const sg_selection *selection;
    int64_t upcoming, length;
    const float *factor;  // if the current run has yet to be accumulated
    sg_sample *drawn;
    sg_walk walk;  // over one segment, or the gap before one
    const sg_segment *segments[SG_MOST_SEARCHES];
    sg_key floors[SG_MOST_SEARCHES];
} tiling;

static bool is_searched(const sg_selection *selection, int64_t row) {
    bool wanted = false;
    for (int64_t i = 0; i < selection->search_count; i++) {
        wanted |= selection->searches[i].segments[row].quota > 0;
    }
    return wanted && selection->searches->segments[row].owner == selection->owner;
}

static bool enter_next_run(tiling *rest) {
    const sg_selection *selection = rest->selection;
    rest->factor = selection->accumulate ? &selection->factor : NULL;
    int64_t row = rest->upcoming;
    while (row < selection->segment_count && !is_searched(selection, row)) row++;
    rest->upcoming = row;
    for (int i = 0; i < SG_MOST_SEARCHES; i++) rest->segments[i] = NULL;
    const sg_segment *next = selection->searches->segments + row;
    int64_t start = row < selection->segment_count ? next->start : rest->length;
    if (rest->factor && rest->walk.stop < start) {
        rest->walk.stop = start;
        return true;
    }
    if (row == selection->segment_count) return false;
    rest->upcoming++;
    rest->walk = (sg_walk){sg_seek(rest->walk.piece, start), start, start + next->length};
    if (rest->factor && next->length <= SG_TILE) {  // now, so that its sample comes from the cache
        sg_walk all = rest->walk;
        for (sg_piece slice; sg_next_slice(&all, SG_TILE, &slice);) {
            sg_isa->accumulate(&slice, *rest->factor, 0, NULL);
        }
        rest->factor = NULL;
    }
    for (int64_t i = 0; i < selection->search_count; i++) {
        const sg_search *search = &selection->searches[i];
        int64_t quota = search->segments[row].quota;
        if (quota == 0) continue;
        rest->segments[i] = search->segments + row;
        sg_key floor =
            sg_estimate_floor(rest->walk, quota, rest->factor, search->mask, rest->drawn);
        rest->floors[i] = search->mask && floor == 0 ? 1 : floor;
    }
    return true;
}

// Fills in a copy for each search.
static bool next_tile(tiling *rest, tile *copies) {
    while (!sg_next_slice(&rest->walk, SG_TILE, &copies->slice)) {
        if (!enter_next_run(rest)) return false;
    }
    for (int64_t i = 0; i < rest->selection->search_count; i++) {
        copies[i].slice = copies->slice;
        copies[i].segment = rest->segments[i];
        copies[i].factor = i == 0 ? rest->factor : NULL;
        copies[i].mask = rest->selection->searches[i].mask;
        copies[i].floor = rest->floors[i];
    }
    return true;
}

static void apply_mask(const sg_mask *mask, const sg_piece *slice, sg_marks *marks) {
    int64_t first = slice->start % mask->period, shift = first % 8;
    const uint8_t *bytes = mask->bytes + first / 8;
    for (int64_t i = 0, words = (slice->length + 63) / 64; i < words; i++) {
        uint64_t low, high;  // they overlap in all but a byte
        memcpy(&low, bytes + 8 * i, 8);
        memcpy(&high, bytes + 8 * i + 1, 8);
        marks->words[i] &= low >> shift | high << (8 - shift);
    }
}

static void mark_tile(tile *one) {
    sg_marks *marks = one->segment ? &one->marks : NULL;
    sg_values source = sg_values_of(&one->slice);
    if (one->factor) {
        sg_isa->accumulate(&one->slice, *one->factor, one->floor, marks);
    } else if (marks) {
        sg_isa->mark(source.at, source.dtype, one->slice.length, one->floor, marks);
    }
    if (marks && one->mask) apply_mask(one->mask, &one->slice, marks);
    one->count = marks ? sg_isa->count(marks, one->slice.length) : 0;
}

static int64_t gather(const tile *marked, int64_t *positions, sg_key *keys) {
    sg_offsets offsets;
    int64_t count = sg_isa->list(&marked->marks, marked->slice.length, &offsets);
    int64_t start = marked->slice.start;
    sg_values source = sg_values_of(&marked->slice);
    const int64_t sign = marked->mask ? NEGATIVE : 0;  // only a masked search gives values
    for (int64_t i = 0; i < count; i++) {
        float value = sg_load(source.at, source.dtype, offsets.at[i]);
        positions[i] = (start + offsets.at[i]) | (sign & -(int64_t)(sg_bits(value) >> 31));
        keys[i] = sg_key_of(value);
    }
    return count;
}

typedef struct {
    tile *tiles;
    int64_t copies;  // of each
} batch;

// Each thread gathers its tiles' marked entries while they are in its cache, if there is room.
static void search_tiles(int64_t first, int64_t stop, void *job) {
    const batch *own = job;
    for (tile *one = own->tiles + first * own->copies; one < own->tiles + stop * own->copies;
         one++) {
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

// Keeps the best `quota` candidates, with their positions at `best` and any keys at `best_keys`.
// Returns the smallest key kept.
static sg_key cut(candidates *found, int64_t quota, int64_t *best, sg_key *best_keys) {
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
        for (int64_t i = 0; best_keys && i < count; i++)
            best_keys[kept + i] = keys[first + offsets.at[i]];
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
        bool crowded = !marked->mask && marked->count > marked->slice.length / 2;
        if (crowded) unmark_surplus_ties(marked, found, floor);
        found->count += gather(marked, positions, keys);
    }
    // Later entries lose ties, so from here on they have to beat the last one kept.
    if (found->count + SG_TILE > room_for(quota))
        *floor = cut(found, quota, found->positions, found->keys) + 1;
}

static void rescan(const sg_flat *flat, const sg_segment *segment, const sg_mask *mask,
                   candidates *found) {
    found->count = found->ties = 0;
    sg_walk walk = {flat->pieces, segment->start, segment->start + segment->length};
    tile one;  // not zeroed, because it is large
    one.segment = segment, one.factor = NULL, one.mask = mask, one.floor = mask != NULL;
    while (sg_next_slice(&walk, SG_TILE, &one.slice)) {
        mark_tile(&one);
        collect(&one, false, found, &one.floor);
    }
}

// Adds a segment's best candidates to a search's result.
static void conclude(const sg_flat *flat, const sg_segment *segment, candidates *found,
                     sg_search *search) {
    if (found->count < segment->quota) rescan(flat, segment, search->mask, found);
    int64_t count = sg_min(segment->quota, found->count), first = search->count;
    int64_t *positions = search->positions + first;
    if (count) cut(found, count, positions, search->mask ? found->keys : NULL);
    for (int64_t i = 0; search->mask && i < count; i++) {
        uint32_t sign = (uint32_t)((uint64_t)positions[i] >> 63 << 31);
        search->values[first + i] = sg_from_bits(found->keys[i] | sign);
        positions[i] &= ~NEGATIVE;
    }
    search->count += count;
    found->count = found->ties = 0;
}

// The selection.

typedef struct {
    tile tiles[MOST_TILES];
    sg_sample drawn;
    int64_t words[];  // for each search, its candidates' positions and then twice as many keys
} workspace;

static int64_t room_of(const sg_selection *selection, const sg_search *search) {
    int64_t largest = 0;
    for (int64_t i = 0; i < selection->segment_count; i++) {
        const sg_segment *segment = &search->segments[i];
        if (segment->owner == selection->owner) largest = sg_max(largest, segment->quota);
    }
    return room_for(largest);
}

static sg_error check(int64_t length, const sg_selection *selection, sg_search *search) {
    search->count = 0;
    for (int64_t i = 0, stop = 0; i < selection->segment_count; i++) {
        const sg_segment *segment = &search->segments[i],
                         *first = &selection->searches->segments[i];
        if (!sg_segment_fits(segment, length)) {
            return "a segment lies outside the model, or its quota is not within its length";
        }
        if (segment->start != first->start || segment->length != first->length ||
            segment->owner != first->owner) {
            return "searches that share a pass may differ only in their quotas";
        }
        if (segment->owner != selection->owner) continue;
        if (segment->start < stop) return "the segments of one owner must ascend without overlap";
        stop = segment->start + segment->length;
        search->count += segment->quota;
    }
    return NULL;
}

sg_error sg_select_sizes(int64_t length, const sg_selection *selection, int64_t *scratch_words) {
    *scratch_words = (int64_t)sizeof(workspace) / 8;
    for (int64_t i = 0; i < selection->search_count; i++) {
        sg_error error = check(length, selection, &selection->searches[i]);
        if (error) return error;
        *scratch_words += 2 * room_of(selection, &selection->searches[i]);
    }
    return NULL;
}

void sg_select(const sg_flat *flat, const sg_selection *selection, void *scratch) {
    workspace *space = scratch;
    const int64_t copies = sg_max(1, selection->search_count), threads = sg_threads();
    candidates found[SG_MOST_SEARCHES] = {{0}};
    int64_t *words = space->words;
    for (int64_t i = 0; i < copies; i++) {
        int64_t room = room_of(selection, &selection->searches[i]);
        sg_key *keys = (sg_key *)(words + room);
        found[i] = (candidates){.positions = words, .keys = keys, .spare = keys + room};
        words += 2 * room;
        selection->searches[i].count = 0;
    }
    tiling rest = {.selection = selection,
                   .length = flat->length,
                   .drawn = &space->drawn,
                   .walk = {flat->pieces, 0, 0}};

    // A lone thread collects each tile at once, while it is still in cache.
    int64_t most = threads == 1 ? 1 : sg_min(MOST_TILES / copies, TILES_A_THREAD * threads);
    for (int64_t count = most; count == most;) {
        int64_t entries = 0;
        for (count = 0; count < most && next_tile(&rest, &space->tiles[count * copies]); count++) {
            entries += space->tiles[count * copies].slice.length;
        }
        if (count > 1) sg_share_out(count, entries, search_tiles, &(batch){space->tiles, copies});
        for (int64_t at = 0; at < count * copies; at++) {
            tile *one = &space->tiles[at];
            if (count == 1) mark_tile(one);
            const sg_segment *segment = one->segment;
            if (!segment) continue;
            int64_t i = at % copies;
            bool gathered = count > 1 && one->count <= MOST_GATHERED;
            collect(one, gathered, &found[i],
                    segment == rest.segments[i] ? &rest.floors[i] : &one->floor);
            if (one->slice.start + one->slice.length == segment->start + segment->length) {
                conclude(flat, segment, &found[i], &selection->searches[i]);
            }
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
