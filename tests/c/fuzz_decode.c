// A libFuzzer target for the position decoder. An input is a plan, then either the bytes of its
// messages, or positions to encode and the damage to do to their code. Every buffer has its exact
// size, so that AddressSanitizer sees an access one byte too far.
#include "codec.h"
#include "fuzzing.h"

enum { MOST_RANKS = 5, MOST_SEGMENTS = 7, MOST_POSITIONS = 1024 };

static sg_segment take_segment(input *in, int64_t ranks) {
    uint64_t shape = take(in, 1);
    sg_segment segment;
    segment.length = take_extent(in, SG_MAX_LENGTH);
    segment.start = take_extent(in, SG_MAX_LENGTH - segment.length);
    segment.quota = take_extent(in, sg_min(segment.length, shape & 1 ? MOST_POSITIONS : 40));
    segment.owner = take_up_to(in, sg_max(0, ranks - 1));
    if (shape >= 240) {  // one field is any number, or is nudged over its limit
        int64_t *fields[] = {&segment.start, &segment.length, &segment.quota, &segment.owner};
        int64_t *field = fields[shape / 2 % 4];
        *field = shape & 8 ? (int64_t)take(in, 8) : *field + (int8_t)take(in, 1);
    }
    return segment;
}

static bool is_valid(const sg_plan *plan) {
    __int128 positions = 0;
    for (int64_t i = 0; i < plan->segment_count; i++) {
        sg_segment segment = plan->segments[i];
        if (segment.start < 0 || (__int128)segment.start + segment.length > SG_MAX_LENGTH ||
            segment.quota < 0 || segment.quota > segment.length || segment.owner < 0 ||
            segment.owner >= plan->ranks) {
            return false;
        }
        positions += segment.quota;
    }
    return positions <= SG_MAX_LENGTH;
}

// A valid plan, with the sizes that it implies.
typedef struct {
    sg_plan plan;
    int64_t sizes[MOST_RANKS], size, count;
} sized_plan;

static void take_positions(input *in, const sg_plan *plan, int64_t *positions) {
    for (int64_t i = 0; i < plan->segment_count; i++) {
        sg_segment segment = plan->segments[i];
        int64_t next = segment.start, skippable = segment.length - segment.quota;
        for (int64_t j = 0; j < segment.quota; j++) {
            int64_t gap = take_extent(in, skippable);
            *positions++ = next + gap;
            next += gap + 1;
            skippable -= gap;
        }
    }
}

// The messages of all ranks, end to end, for positions in the plan's order.
static void encode(const sized_plan *sized, const int64_t *positions, uint8_t *messages) {
    const sg_plan *plan = &sized->plan;
    for (int64_t rank = 0; rank < plan->ranks; rank++) {
        int64_t count = 0, size = sized->sizes[rank];
        for (int64_t i = 0; i < plan->segment_count; i++) {
            if (plan->segments[i].owner == rank) count += plan->segments[i].quota;
        }
        int64_t *own = allocate(8 * count);
        for (int64_t i = 0, from = 0, to = 0; i < plan->segment_count; i++) {
            sg_segment segment = plan->segments[i];
            if (segment.owner == rank) {
                memcpy(own + to, positions + from, (size_t)(8 * segment.quota));
                to += segment.quota;
            }
            from += segment.quota;
        }
        uint8_t *message = allocate(size);
        CHECK(!sg_encode(plan->segments, plan->segment_count, rank, own, count, message, size));
        memcpy(messages, message, (size_t)size);
        messages += size;
        release(message, size);
        release(own, 8 * count);
    }
}

static bool decodes(const sg_plan *plan, const uint8_t *messages, int64_t size, int64_t *positions,
                    int64_t count) {
    int64_t *cursors = allocate(8 * plan->ranks);
    sg_error error = sg_decode(plan, messages, size, positions, count, cursors);
    release(cursors, 8 * plan->ranks);
    return !error;
}

static void check_decodes_to(const sized_plan *sized, const uint8_t *messages,
                             const int64_t *expected) {
    int64_t *positions = allocate(8 * sized->count);
    CHECK(decodes(&sized->plan, messages, sized->size, positions, sized->count));
    CHECK(memcmp(positions, expected, (size_t)(8 * sized->count)) == 0);
    release(positions, 8 * sized->count);
}

static void check_ascend_inside_segments(const sg_plan *plan, const int64_t *positions) {
    for (int64_t i = 0; i < plan->segment_count; i++) {
        sg_segment segment = plan->segments[i];
        for (int64_t j = 0, lowest = segment.start; j < segment.quota; j++) {
            CHECK(*positions >= lowest && *positions < segment.start + segment.length);
            lowest = *positions++ + 1;
        }
    }
}

static void check_any_bytes(const sized_plan *sized, const uint8_t *messages) {
    int64_t *positions = allocate(8 * sized->count);
    if (decodes(&sized->plan, messages, sized->size, positions, sized->count)) {
        check_ascend_inside_segments(&sized->plan, positions);
        uint8_t *again = allocate(sized->size);
        encode(sized, positions, again);
        check_decodes_to(sized, again, positions);
        // The decoder may ignore only the padding of a segment's low bits, which is coded as zeros.
        int64_t differing = 0;
        for (int64_t i = 0; i < sized->size; i++) {
            CHECK((again[i] & ~messages[i]) == 0);
            differing += again[i] != messages[i];
        }
        CHECK(differing <= sized->plan.segment_count);
        release(again, sized->size);
    }
    release(positions, 8 * sized->count);
}

static void check_refused(const sg_plan *plan, int64_t size, int64_t count) {
    uint8_t *messages = allocate(size);
    int64_t *positions = allocate(8 * count);
    memset(messages, 0x55, (size_t)size);
    CHECK(!decodes(plan, messages, size, positions, count));
    release(positions, 8 * count);
    release(messages, size);
}

static void fuzz_messages(input *in, const sized_plan *sized) {
    uint64_t shape = take(in, 1);
    int64_t size = sized->size, count = sized->count;
    if (shape >= 240) {
        int64_t wrong_size = sg_max(0, size + (int8_t)take(in, 1));
        int64_t wrong_count = sg_max(0, count + (int8_t)take(in, 1));
        if (wrong_size != size) check_refused(&sized->plan, wrong_size, count);
        if (wrong_count != count) check_refused(&sized->plan, size, wrong_count);
        return;
    }
    uint8_t *messages = allocate(size);
    if (shape >= 160) {
        for (int64_t i = 0; i < size; i++) messages[i] = (uint8_t)take(in, 1);
        check_any_bytes(sized, messages);
    } else {
        input wounds = *in;  // read twice, as the positions often use up all of the input
        int64_t *positions = allocate(8 * count);
        take_positions(in, &sized->plan, positions);
        encode(sized, positions, messages);
        check_decodes_to(sized, messages, positions);
        release(positions, 8 * count);
        for (uint64_t i = 0; size && i <= shape % 4; i++) {
            damage(in->left ? in : &wounds, messages, size);
            check_any_bytes(sized, messages);
        }
    }
    release(messages, size);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    input in = {data, size};
    int64_t ranks = take_up_to(&in, MOST_RANKS), segment_count = take_up_to(&in, MOST_SEGMENTS);
    int64_t table_size = segment_count * (int64_t)sizeof(sg_segment);
    sg_segment *segments = allocate(table_size);
    for (int64_t i = 0; i < segment_count; i++) segments[i] = take_segment(&in, ranks);

    sized_plan sized = {.plan = {segments, segment_count, ranks}};
    bool valid = !sg_coded_sizes(&sized.plan, sized.sizes, &sized.count);
    CHECK(valid == is_valid(&sized.plan));
    if (valid && sized.count <= MOST_POSITIONS) {
        for (int64_t rank = 0; rank < ranks; rank++) sized.size += sized.sizes[rank];
        fuzz_messages(&in, &sized);
    } else {
        int64_t any_size = take_up_to(&in, 255);
        check_refused(&sized.plan, any_size, take_up_to(&in, MOST_POSITIONS));
    }
    release(segments, table_size);
    return 0;
}
