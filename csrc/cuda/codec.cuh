// The Elias-Fano code of ../codec.c, with a thread for each position.
#pragma once

#include "../codec.h"
#include "block.cuh"

struct coded_segment {
    int64_t start, length, quota;
    int64_t first_position, first_byte;
};

// This thread's segment, and its number among that segment's positions.
struct coder {
    coded_segment segment;
    sg_code code;
    int64_t i;

    __device__ coder(const coded_segment *segments, int64_t count) {
        segment = *row_of(segments, count, &coded_segment::first_position, thread_number());
        code = sg_code_of(segment.length, segment.quota);
        i = thread_number() - segment.first_position;
    }
};

SG_INLINE void set_bits(unsigned long long *words, int64_t bit, uint64_t bits) {
    if (bits << bit % 64) atomicOr(&words[bit / 64], bits << bit % 64);
    if (bit % 64 && bits >> (64 - bit % 64))
        atomicOr(&words[bit / 64 + 1], bits >> (64 - bit % 64));
}

// `message` starts as zeros.
KERNEL encode(const coded_segment *segments, int64_t segment_count, const int64_t *positions,
              int64_t count, unsigned long long *message, int64_t *fault) {
    if (thread_number() >= count) return;
    const auto [segment, code, i] = coder(segments, segment_count);
    const int64_t *own = positions + thread_number();
    if (*own < segment.start + i || *own > segment.start + segment.length - segment.quota + i ||
        (i && own[0] <= own[-1])) {
        *fault = SG_CUDA_BAD_POSITIONS;
    } else if (code.high_bytes) {
        const int64_t skipped = *own - segment.start - i, first_bit = 8 * segment.first_byte;
        set_bits(message, first_bit + i * code.low_bits, skipped & ((1ULL << code.low_bits) - 1));
        set_bits(message, first_bit + 8 * code.low_bytes + (skipped >> code.low_bits) + i, 1);
    }
}

// A thread for each byte. The counts go one place late, as in `tally`.
KERNEL count_ones(const uint8_t *messages, int64_t size, int64_t *ones) {
    if (thread_number() < size) ones[thread_number() + 1] = __popc(messages[thread_number()]);
}

// The i-th offset of a segment whose high field has the right number of ones.
SG_INLINE int64_t decode_offset(const uint8_t *low, const int64_t *ones, sg_code code, int64_t i) {
    const int64_t wanted = ones[0] + i;
    const int64_t byte = bisect(code.high_bytes, [=](int64_t at) { return ones[at + 1] > wanted; });
    uint32_t bits = low[code.low_bytes + byte];
    for (int64_t passed = ones[byte]; passed < wanted; passed++) bits &= bits - 1;
    return sg_decoded_offset(low, code, i, 8 * byte + __ffs(bits) - 1);
}

// `ones` has the running sums of those counts.
KERNEL decode(const coded_segment *segments, int64_t segment_count, const uint8_t *messages,
              const int64_t *ones, int64_t *positions, int64_t count, int64_t *fault) {
    if (thread_number() >= count) return;
    const auto [segment, code, i] = coder(segments, segment_count);
    int64_t offset = i;
    if (code.high_bytes) {
        const uint8_t *low = messages + segment.first_byte;
        ones += segment.first_byte + code.low_bytes;
        bool sound = ones[code.high_bytes] - ones[0] == segment.quota;
        if (sound) offset = decode_offset(low, ones, code, i);
        sound = sound && offset < segment.length;
        if (!sound || (i && offset <= decode_offset(low, ones, code, i - 1))) {
            *fault = SG_CUDA_DAMAGED_MESSAGE;
            offset = i;
        }
    }
    positions[thread_number()] = segment.start + offset;
}
