#include "partition.h"

// In the cost of a segment, its share of k counts this many times its share of the entries. The
// scan rides on a pass that every rank makes anyway; a chosen position costs time and bytes.
#define QUOTA_COST 3.0

// Parts of a large layer that are fine enough to pack the bins evenly.
#define PARTS_IN_A_BIN 4
#define FEWEST_PARTS 16

// A segment or a bin, with the number that it is ordered by.
typedef struct {
    double score;
    int64_t index;
} scored;

static bool precedes(scored a, scored b) {
    return (a.score < b.score) | ((a.score == b.score) & (a.index < b.index));
}

// Restores a heap, lowest score on top, in which only heap[at] may be too high.
static void sift_down(scored *heap, int64_t count, int64_t at) {
    scored item = heap[at];
    for (int64_t child = 2 * at + 1; child < count; at = child, child = 2 * at + 1) {
        child += child + 1 < count && precedes(heap[child + 1], heap[child]);
        if (!precedes(heap[child], item)) break;
        heap[at] = heap[child];
    }
    heap[at] = item;
}

// Heapsort, because the C library's qsort allocates.
static void sort_falling(scored *items, int64_t count) {
    for (int64_t at = count / 2; at-- > 0;) sift_down(items, count, at);
    while (count > 1) {
        scored lowest = items[0];
        items[0] = items[--count];
        items[count] = lowest;
        sift_down(items, count, 0);
    }
}

static int64_t even_share(int64_t total, int64_t parts, int64_t part) {
    return total / parts + (part < total % parts);
}

static void split_evenly(sg_segment whole, int64_t parts, sg_segment *into) {
    for (int64_t part = 0; part < parts; part++) {
        into[part] = (sg_segment){whole.start, even_share(whole.length, parts, part),
                                  even_share(whole.quota, parts, part), 0};
        whole.start += into[part].length;
    }
}

// One part for each bin, as in the paper, up to a point: among a thousand ranks, that would make
// more segments than there are positions to choose.
static int64_t parts_of_layer(int64_t size, int64_t entries, int64_t bins) {
    int64_t share = entries / bins;
    if (size <= share) return sg_min(size, 1);
    int64_t enough = sg_max(FEWEST_PARTS, PARTS_IN_A_BIN * (size / (share + 1) + 1));
    return sg_min(size, sg_min(bins, enough));
}

// The two-stage partition. Norms are agreed by layer, so its parts share a layer's norm evenly.
static int64_t cut_layers(const sg_deft_input *input, int64_t entries, sg_segment *segments,
                          double *weights) {
    int64_t count = 0, start = 0;
    for (int64_t layer = 0; layer < input->layers; layer++) {
        int64_t size = input->sizes[layer], parts = parts_of_layer(size, entries, input->bins);
        split_evenly((sg_segment){start, size, 0, 0}, parts, segments + count);
        for (int64_t part = 0; part < parts; part++) {
            weights[count++] = input->norms[layer] / sqrt((double)parts);
        }
        start += size;
    }
    return count;
}

// A pseudo-random number in [0, 1). Those of two segments must be unrelated, or one can starve.
static double dither(uint64_t seed, int64_t index) {
    uint64_t bits = seed * 0x9E3779B97F4A7C15U + (uint64_t)index;
    for (int round = 0; round < 3; round++) bits = (bits ^ bits >> 31) * 0xBF58476D1CE4E5B9U;
    return (double)(bits >> 11) * 0x1p-53;
}

// Adds `left` to the quotas, in proportion to the weights, where `room_left` is the room in all.
// `order` has the segments likeliest to fill up first, so that what they cannot take is shared
// among all the others. With a seed, each share is rounded at random, and so is right on average.
static void deal_out(sg_segment *segments, int64_t count, int64_t left, int64_t room_left,
                     const double *weights, const scored *order, double *weights_left,
                     const uint64_t *seed) {
    double sum = 0;  // from the small end, as subtracting from the total would cancel
    for (int64_t i = count; i-- > 0;) weights_left[i] = sum += weights[order[i].index];

    for (int64_t i = 0; i < count; i++) {
        sg_segment *segment = &segments[order[i].index];
        int64_t room = segment->length - segment->quota;
        double share = weights_left[i] > 0 ? weights[order[i].index] / weights_left[i]
                                           : (double)room / (double)sg_max(1, room_left);
        room_left -= room;
        double exact = share * (double)left;
        int64_t extra = seed ? (int64_t)(exact + dither(*seed, order[i].index)) : llround(exact);
        extra = sg_min(sg_max(extra, left - room_left), sg_min(room, left));
        segment->quota += extra;
        left -= extra;
    }
}

// One position for each segment, and the rest in proportion to the weights.
static void share_quotas(sg_segment *segments, int64_t count, int64_t entries, int64_t k,
                         const double *weights, scored *order, double *weights_left) {
    for (int64_t i = 0; i < count; i++) {
        double room = k < count ? 1 : (double)segments[i].length;
        order[i] = (scored){weights[i] / room, i};
    }
    sort_falling(order, count);
    // If there are too few for one each, the largest weights get them.
    for (int64_t i = 0; i < sg_min(k, count); i++) segments[order[i].index].quota = 1;
    if (k < count) return;
    deal_out(segments, count, k - count, entries - count, weights, order, weights_left, NULL);
}

static int64_t parts_of_quota(const sg_segment *segment, int64_t most) {
    return segment->quota == segment->length ? 1 : sg_max(1, (segment->quota + most - 1) / most);
}

// A segment with over twice a rank's share of k would make its owner the bottleneck on the wire.
static int64_t cut_heavy_segments(sg_segment *segments, int64_t count, int64_t k, int64_t bins) {
    int64_t most = sg_max(1, (2 * k + bins - 1) / bins), total = 0;
    for (int64_t i = 0; i < count; i++) total += parts_of_quota(&segments[i], most);
    for (int64_t i = count, end = total; end > i;) {  // from the back, until nothing has to move
        int64_t parts = parts_of_quota(&segments[--i], most);
        end -= parts;
        split_evenly(segments[i], parts, segments + end);
    }
    return total;
}

// The costliest segment goes to the least-loaded bin, and so on down.
static void pack_bins(const sg_deft_input *input, int64_t entries, sg_segment *segments,
                      int64_t count, scored *order, scored *bins) {
    for (int64_t i = 0; i < count; i++) {
        double length = (double)segments[i].length, quota = (double)segments[i].quota;
        bool idle = quota == 0 || quota == length;
        double cost = length * (double)input->k + QUOTA_COST * quota * (double)entries;
        order[i] = (scored){idle ? 0 : cost, i};
    }
    sort_falling(order, count);
    for (int64_t bin = 0; bin < input->bins; bin++) bins[bin] = (scored){0, bin};
    for (int64_t i = 0; i < count; i++) {
        segments[order[i].index].owner = input->owners[bins[0].index];
        bins[0].score += order[i].score;
        sift_down(bins, input->bins, 0);
    }
}

// The sum of some counts, or -1 if any is negative or the sum is beyond reason.
static int64_t checked_sum(const int64_t *counts, int64_t length) {
    int64_t sum = 0;
    for (int64_t i = 0; i < length; i++) {
        if (counts[i] < 0 || counts[i] > SG_MAX_LENGTH - sum) return -1;
        sum += counts[i];
    }
    return sum;
}

static int64_t most_segments(const sg_deft_input *input, int64_t entries) {
    int64_t count = input->bins;  // more than cutting the heavy segments can add
    for (int64_t layer = 0; layer < input->layers; layer++) {
        count += parts_of_layer(input->sizes[layer], entries, input->bins);
    }
    return count;
}

sg_error sg_deft_sizes(const sg_deft_input *input, int64_t *segments, int64_t *scratch_words) {
    int64_t entries = checked_sum(input->sizes, input->layers);
    if (entries < 0) return "a layer's size is out of range";
    if (input->bins < 1) return "there must be at least one owner";
    if (input->k < 0 || input->k > entries) return "k must be within the number of entries";
    for (int64_t layer = 0; layer < input->layers; layer++) {
        float norm = input->norms[layer];
        if (!isfinite(norm) || norm < 0) return "norms must be finite and not negative";
    }
    *segments = most_segments(input, entries);
    *scratch_words = 4 * *segments + 2 * input->bins;
    return NULL;
}

int64_t sg_plan_deft(const sg_deft_input *input, sg_segment *segments, void *scratch) {
    int64_t entries = checked_sum(input->sizes, input->layers);
    int64_t most = most_segments(input, entries);
    scored *order = scratch, *bins = order + most;
    double *weights = (double *)(bins + input->bins), *weights_left = weights + most;

    int64_t count = cut_layers(input, entries, segments, weights);
    share_quotas(segments, count, entries, input->k, weights, order, weights_left);
    count = cut_heavy_segments(segments, count, input->k, input->bins);
    pack_bins(input, entries, segments, count, order, bins);
    return count;
}

sg_error sg_apportion(const int64_t *edges, int64_t count, const double *weights,
                      const int64_t *rooms, int64_t total, uint64_t seed, sg_segment *segments,
                      void *scratch) {
    int64_t room = checked_sum(rooms, count);
    if (room < 0 || total < 0) return "a count is out of range";
    scored *order = scratch;
    for (int64_t i = 0; i < count; i++) {
        if (!isfinite(weights[i]) || weights[i] < 0)
            return "weights must be finite and not negative";
        segments[i] = (sg_segment){0, rooms[i], 0, 0};
        order[i] = (scored){rooms[i] ? weights[i] / (double)rooms[i] : INFINITY, i};
    }
    sort_falling(order, count);
    double *weights_left = (double *)(order + count);
    deal_out(segments, count, sg_min(total, room), room, weights, order, weights_left, &seed);
    for (int64_t i = 0; i < count; i++) {
        segments[i].start = edges[i];
        segments[i].length = edges[i + 1] - edges[i];
    }
    return NULL;
}

sg_error sg_balance_blocks(const int64_t *loads, int64_t blocks, int64_t parts, int64_t *edges) {
    int64_t total = checked_sum(loads, blocks);
    if (total < 0) return "a block's load is out of range";
    if (parts < 1) return "there must be at least one part";
    int64_t block = 0, before = 0;
    for (int64_t part = 0; part < parts; part++) {
        // The edge nearest to the quantile: a block stays on the side where its middle lies.
        double quantile = (double)total * (double)part / (double)parts;
        while (block < blocks && (double)before + (double)loads[block] / 2 < quantile) {
            before += loads[block++];
        }
        edges[part] = block;
    }
    edges[parts] = blocks;
    return NULL;
}
