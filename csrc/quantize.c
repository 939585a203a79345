// A value of a few bits is a sign and a rung of a ladder, which a group of values shares. The
// ladder runs from the group's largest magnitude down to its smallest, in even steps of a float's
// bits. That is nearly a logarithmic scale, so one large value does not spoil the small ones beside
// it.
//
// A group has its ladder, then a mask of signs, then a mask for each bit of the rungs' numbers.
#include "quantize.h"

#include "codec.h"

#define GROUP 32
#define TOP_BITS 11  // a float's exponent, and the top of its mantissa
#define TOP_SHIFT (31 - TOP_BITS)
#define STEP_BITS 5
#define INFINITE_KEY 0x7F800000U

// A magnitude that is rounded up too far would leave more behind than was there before.
#define MOST_ROUNDED_UP (1 << 22)  // half an octave

bool sg_can_quantize(int64_t bits) { return (bits >= 2 && bits <= 8) || bits == 16 || bits == 32; }

int64_t sg_values_size(int64_t count, int64_t bits) {
    int64_t ladders = bits < 16 ? (count + GROUP - 1) / GROUP : 0;
    return (count * bits + ladders * (TOP_BITS + STEP_BITS) + 7) / 8;
}

// Fields of up to 32 bits, one after another.

typedef struct {
    uint8_t *next;
    uint64_t waiting;
    int64_t waiting_bits;
} writer;

SG_INLINE void put(writer *to, uint32_t field, int64_t width) {
    to->waiting |= (uint64_t)field << to->waiting_bits;
    to->waiting_bits += width;
    if (to->waiting_bits >= 32) {
        memcpy(to->next, &to->waiting, 4);
        *to = (writer){to->next + 4, to->waiting >> 32, to->waiting_bits - 32};
    }
}

typedef struct {
    const uint8_t *bytes;
    int64_t size, bit;
} reader;

SG_INLINE uint32_t get(reader *from, int64_t width) {
    uint64_t word = sg_load_word(from->bytes, from->bit / 8, from->size) >> from->bit % 8;
    from->bit += width;
    return (uint32_t)(word & ((1ULL << width) - 1));
}

// Ladders.

typedef struct {
    uint32_t top, step;  // as they are sent
} ladder;

// A step is a tiny float, from a sixteenth of an octave to 14 octaves.
static int32_t length_of_step(uint32_t step) { return (int32_t)(4 + step % 4) << (17 + step / 4); }

// The last rung is always the full steps down. The others keep within a few octaves of the top, so
// that a tiny value, such as what an earlier rounding left over, does not spread them out.
SG_INLINE int32_t upper_step(ladder by, int64_t bits) {
    int64_t longest = ((bits + 1) << 23) / sg_max(1, (1 << (bits - 1)) - 2);
    return (int32_t)sg_min(length_of_step(by.step), longest);
}

static ladder ladder_between(int32_t least, int32_t greatest, int64_t rungs) {
    uint32_t top = (uint32_t)sg_min(sg_round_off((sg_key)greatest, TOP_SHIFT),
                                    (INFINITE_KEY - 1) >> TOP_SHIFT);
    // The least magnitude may lie below the last rung, as far as any is rounded up.
    float range = (float)((int32_t)(top << TOP_SHIFT) - least), steps = (float)(rungs - 1);
    float by_half = range / (steps + 0.5F), by_most = (range - MOST_ROUNDED_UP) / steps;
    float length = by_half > by_most ? by_half : by_most, shortest = (float)length_of_step(0);
    uint32_t above = length > shortest ? sg_bits(length) - sg_bits(shortest) : 0;
    return (ladder){top, (uint32_t)sg_min((above + (1U << 21) - 1) >> 21, (1U << STEP_BITS) - 1)};
}

// Groups. Their loops have a fixed length and no branches, so the compiler turns them into vectors.

#define BITS(i) 1U << (i), 2U << (i), 4U << (i), 8U << (i)
static const uint32_t bit_of[GROUP] = {BITS(0),  BITS(4),  BITS(8),  BITS(12),
                                       BITS(16), BITS(20), BITS(24), BITS(28)};

SG_INLINE uint32_t all_if(bool condition) { return -(uint32_t)condition; }

// `codes` have a rung's number above a sign bit.
SG_INLINE void expand(ladder by, int64_t bits, const uint32_t *codes, float *values) {
    const int32_t top = (int32_t)(by.top << TOP_SHIFT), last = (1 << (bits - 1)) - 1;
    const int32_t bottom = (int32_t)sg_max(0, top - (int64_t)last * length_of_step(by.step));
    const float step = (float)upper_step(by, bits);
    for (int i = 0; i < GROUP; i++) {
        int32_t rung = (int32_t)(codes[i] >> 1), key = top - (int32_t)((float)rung * step);
        key = ((rung == last) | (key < bottom)) ? bottom : key;
        values[i] = sg_from_bits((uint32_t)key | codes[i] << 31);
    }
}

SG_INLINE void quantize_group(float *values, int64_t length, int64_t bits, writer *to) {
    int32_t least = INT32_MAX, greatest = 0;
    for (int i = 0; i < GROUP; i++) {
        int32_t key = (int32_t)sg_key_of(values[i]);
        least = key < least ? key : least;
        greatest = key > greatest ? key : greatest;
    }
    const ladder by = ladder_between(least, greatest, 1 << (bits - 1));
    put(to, by.top | by.step << TOP_BITS, TOP_BITS + STEP_BITS);

    const int32_t top = (int32_t)(by.top << TOP_SHIFT), step = upper_step(by, bits);
    const float inverse = 1 / (float)step, last = (float)((1 << (bits - 1)) - 1);
    const float bias = 1 - (float)sg_min(step / 2, MOST_ROUNDED_UP) * inverse;
    uint32_t codes[GROUP];
    for (int i = 0; i < GROUP; i++) {
        float rung = (float)(top - (int32_t)sg_key_of(values[i])) * inverse + bias;
        rung = rung > 0 ? rung : 0;
        codes[i] = (uint32_t)(int32_t)(rung < last ? rung : last) << 1 | sg_bits(values[i]) >> 31;
    }
    for (int bit = 0; bit < bits; bit++) {
        uint32_t mask = 0;
        for (int i = 0; i < GROUP; i++) mask |= bit_of[i] & -(codes[i] >> bit & 1);
        put(to, mask & (uint32_t)((1ULL << length) - 1), length);
    }
    float sent[GROUP];
    expand(by, bits, codes, sent);
    for (int i = 0; i < GROUP; i++) values[i] -= sent[i];
}

SG_INLINE bool dequantize_group(float *values, int64_t length, int64_t bits, reader *from) {
    uint32_t both = get(from, TOP_BITS + STEP_BITS), codes[GROUP] = {0};
    const ladder by = {both % (1U << TOP_BITS), both >> TOP_BITS};
    if (by.top << TOP_SHIFT >= INFINITE_KEY) return false;
    for (int bit = 0; bit < bits; bit++) {
        uint32_t mask = get(from, length);
        for (int i = 0; i < GROUP; i++) codes[i] |= 1U << bit & all_if(mask & bit_of[i]);
    }
    expand(by, bits, codes, values);
    return true;
}

// Lists. A short last group goes through `padded`.

void sg_quantize(float *values, int64_t count, int64_t bits, uint8_t *out) {
    writer to = {out, 0, 0};
    for (int64_t i = 0; bits >= 16 && i < count; i++) {
        uint32_t field = bits == 32 ? sg_bits(values[i]) : sg_to_bfloat16(values[i]);
        put(&to, field, bits);
        values[i] -= sg_from_bits(bits == 32 ? field : field << 16);
    }
    for (int64_t first = 0; bits < 16 && first < count; first += GROUP) {
        float padded[GROUP], *own = values + first;
        int64_t length = sg_min(count - first, GROUP);
        for (int i = 0; length < GROUP && i < GROUP; i++) padded[i] = own[i < length ? i : 0];
        quantize_group(length < GROUP ? padded : own, length, bits, &to);
        if (length < GROUP) memcpy(own, padded, (size_t)length * sizeof *own);
    }
    memcpy(to.next, &to.waiting, (size_t)(to.waiting_bits + 7) / 8);
}

bool sg_dequantize(float *values, int64_t count, int64_t bits, const uint8_t *in) {
    reader from = {in, sg_values_size(count, bits), 0};
    if (!sg_can_quantize(bits)) return false;
    bool finite = true;
    for (int64_t i = 0; bits >= 16 && i < count; i++) {
        values[i] = sg_from_bits(get(&from, bits) << (bits == 32 ? 0 : 16));
        finite &= sg_key_of(values[i]) < INFINITE_KEY;
    }
    for (int64_t first = 0; bits < 16 && finite && first < count; first += GROUP) {
        float padded[GROUP];
        int64_t length = sg_min(count - first, GROUP);
        finite = dequantize_group(length < GROUP ? padded : values + first, length, bits, &from);
        if (finite && length < GROUP)
            memcpy(values + first, padded, (size_t)length * sizeof *values);
    }
    return finite;
}
