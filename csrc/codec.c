// Elias-Fano coding. The i-th position of a segment is coded by the number of entries skipped
// before it, position - start - i, which never falls. The low bits of that number are packed side
// by side; its high part h sets bit h + i of a second field. Both fields are padded to whole bytes.
// With no low bits the second field is a plain bitmap, so a dense selection costs a bit an entry.
#include "codec.h"

#include "scatter.h"

static const char bad_segment[] = "a segment is out of range, or its quota exceeds its length";
static const char damaged[] = "damaged message: its positions do not fit their segment";

static int64_t coded_size(const sg_segment *segment) {
    sg_code code = sg_code_of(segment->length, segment->quota);
    return code.low_bytes + code.high_bytes;
}

void sg_encode_run(sg_code code, int64_t start, const int64_t *positions, int64_t count,
                   uint8_t *out) {
    if (code.high_bytes == 0) return;
    uint8_t *high = out + code.low_bytes;
    memset(high, 0, (size_t)code.high_bytes);
    uint64_t mask = (1ULL << code.low_bits) - 1, waiting = 0;
    int waiting_bits = 0;
    for (int64_t i = 0; i < count; i++) {
        uint64_t skipped = (uint64_t)(positions[i] - start - i);
        uint64_t bit = (skipped >> code.low_bits) + (uint64_t)i;
        high[bit / 8] |= (uint8_t)(1U << bit % 8);

        uint64_t low = skipped & mask;
        waiting |= low << waiting_bits;
        waiting_bits += code.low_bits;
        if (waiting_bits >= 64) {
            memcpy(out, &waiting, 8);
            out += 8;
            waiting_bits -= 64;
            waiting = low >> (code.low_bits - waiting_bits);
        }
    }
    memcpy(out, &waiting, (size_t)(waiting_bits + 7) / 8);
}

int64_t sg_decode_run(sg_segment segment, const uint8_t *in, int64_t *positions) {
    sg_code code = sg_code_of(segment.length, segment.quota);
    if (code.high_bytes == 0) {
        for (int64_t i = 0; i < segment.quota; i++) positions[i] = segment.start + i;
        return segment.quota;
    }
    int64_t count = 0;
    for (int64_t at = 0; at < code.high_bytes; at += 8) {
        uint64_t word = sg_load_word(in + code.low_bytes, at, code.high_bytes);
        for (; word; word &= word - 1, count++) {
            if (count == segment.quota) return -1;
            int64_t one = 8 * at + __builtin_ctzll(word);
            positions[count] = segment.start + sg_decoded_offset(in, code, count, one);
        }
    }
    int64_t stop = segment.start + segment.length;
    return sg_check_positions(positions, count, segment.start, stop) ? -1 : count;
}

sg_error sg_coded_sizes(const sg_plan *plan, int64_t *sizes, int64_t *positions) {
    for (int64_t rank = 0; rank < plan->ranks; rank++) sizes[rank] = 0;
    *positions = 0;
    for (int64_t i = 0; i < plan->segment_count; i++) {
        const sg_segment *segment = &plan->segments[i];
        if (!sg_segment_fits(segment, SG_MAX_LENGTH)) return bad_segment;
        if (segment->owner < 0 || segment->owner >= plan->ranks) {
            return "a segment's owner is not a rank";
        }
        sizes[segment->owner] += coded_size(segment);
        *positions += segment->quota;
        if (*positions > SG_MAX_LENGTH) return "the segments ask for too many positions";
    }
    return NULL;
}

void sg_count_by_owner(const sg_plan *plan, int64_t *counts) {
    for (int64_t rank = 0; rank < plan->ranks; rank++) counts[rank] = 0;
    for (int64_t i = 0; i < plan->segment_count; i++) {
        counts[plan->segments[i].owner] += plan->segments[i].quota;
    }
}

sg_error sg_encode(const sg_segment *segments, int64_t segment_count, int64_t owner,
                   const int64_t *positions, int64_t position_count, uint8_t *message,
                   int64_t message_size) {
    for (int64_t i = 0; i < segment_count; i++) {
        const sg_segment segment = segments[i];
        if (segment.owner != owner) continue;
        if (!sg_segment_fits(&segment, SG_MAX_LENGTH)) return bad_segment;
        int64_t size = coded_size(&segment);
        if (segment.quota > position_count) return "fewer positions than the quotas ask for";
        if (size > message_size) return "the message has the wrong length";
        sg_error error = sg_check_positions(positions, segment.quota, segment.start,
                                            segment.start + segment.length);
        if (error) return error;
        sg_code code = sg_code_of(segment.length, segment.quota);
        sg_encode_run(code, segment.start, positions, segment.quota, message);
        positions += segment.quota;
        position_count -= segment.quota;
        message += size;
        message_size -= size;
    }
    if (position_count) return "more positions than the quotas ask for";
    return message_size ? "the message has the wrong length" : NULL;
}

sg_error sg_decode(const sg_plan *plan, const uint8_t *messages, int64_t size, int64_t *positions,
                   int64_t position_count, int64_t *cursors) {
    int64_t expected_positions, expected_size = 0;
    sg_error error = sg_coded_sizes(plan, cursors, &expected_positions);
    if (error) return error;
    for (int64_t rank = 0; rank < plan->ranks; rank++) {
        int64_t message_size = cursors[rank];
        cursors[rank] = expected_size;
        expected_size += message_size;
    }
    if (size != expected_size) return "damaged message: it has the wrong length";
    if (position_count != expected_positions) return "the positions do not match the quotas";

    for (int64_t i = 0; i < plan->segment_count && !error; i++) {
        const sg_segment segment = plan->segments[i];
        int64_t count = sg_decode_run(segment, messages + cursors[segment.owner], positions);
        error = count == segment.quota ? NULL : damaged;
        cursors[segment.owner] += coded_size(&segment);
        positions += segment.quota;
    }
    return error;
}
