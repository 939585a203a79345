// The kernels of kernels.h, written once. The including file defines:
//
//   SG_KERNELS, SG_ISA_NAME   the table to define, and its name
//   SG_TARGET                 the attribute that switches the instruction set on
//   SG_BYTES_AHEAD            optionally, how far ahead to prefetch
//   supported()               whether this CPU has it
//   vec                       16 float32 lanes
//   vec_load(from, dtype)     unaligned, widened to float32
//   vec_store(to, v)          unaligned
//   vec_splat, vec_add, vec_mul
//   vec_exceeds(v, bound)     bit i is set where the key of lane i is above the int32 `bound`

// Calls `kernel` with its dtype as a constant, so that each format gets a loop of its own.
#define FOR_DTYPE(dtype, kernel, ...)                            \
    ((dtype) == SG_FLOAT32    ? kernel(SG_FLOAT32, __VA_ARGS__)  \
     : (dtype) == SG_BFLOAT16 ? kernel(SG_BFLOAT16, __VA_ARGS__) \
                              : kernel(SG_FLOAT16, __VA_ARGS__))

// Left alone, one run of addresses does not fill a core's memory bandwidth. Reading several side by
// side suits Zen 3, and asking for one run early suits Zen 5.
#ifdef SG_BYTES_AHEAD
#define STREAMS 1
#define READ_AHEAD(address) __builtin_prefetch((const char *)(address) + SG_BYTES_AHEAD)
#else
#define STREAMS 4
#define READ_AHEAD(address)
#endif

// Calls `visit` with the index of each vector among `length` entries, and its number of lanes.
#define FOR_VECTORS(length, visit, ...)                                                 \
    int64_t whole = (length) / SG_LANES, rest = (length) % SG_LANES;                    \
    int64_t stride = whole / STREAMS;                                                   \
    for (int64_t i = 0; i < stride; i++) {                                              \
        for (int64_t stream = 0; stream < STREAMS; stream++) {                          \
            visit(stream * stride + i, SG_LANES, __VA_ARGS__);                          \
        }                                                                               \
    }                                                                                   \
    for (int64_t i = STREAMS * stride; i < whole; i++) visit(i, SG_LANES, __VA_ARGS__); \
    if (rest) visit(whole, rest, __VA_ARGS__)

// A slice's last vector may be short. Padded with zeros, it goes through the same code.
SG_INLINE SG_TARGET vec load_lanes(const void *values, sg_dtype dtype, int64_t at, int64_t lanes) {
    READ_AHEAD(sg_at(values, dtype, at));
    if (lanes == SG_LANES) return vec_load(sg_at(values, dtype, at), dtype);
    union {
        float singles[SG_LANES];
        uint16_t halves[SG_LANES];
    } padded = {{0}};
    memcpy(&padded, sg_at(values, dtype, at), (size_t)(lanes * sg_size_of(dtype)));
    return vec_load(&padded, dtype);
}

SG_INLINE SG_TARGET void store_lanes(float *to, vec v, int64_t lanes) {
    float padded[SG_LANES];
    vec_store(lanes == SG_LANES ? to : padded, v);
    if (lanes < SG_LANES) memcpy(to, padded, (size_t)lanes * sizeof(float));
}

SG_INLINE SG_TARGET double sum_lanes(vec v) {
    float lanes[SG_LANES];
    vec_store(lanes, v);
    double sum = 0;
    for (int i = 0; i < SG_LANES; i++) sum += lanes[i];
    return sum;
}

typedef struct {
    vec rr, rg, gg;
} lane_moments;

SG_INLINE SG_TARGET void measure_lanes(sg_dtype dtype, sg_piece slice, int64_t at, int64_t lanes,
                                       lane_moments *sums) {
    vec g = load_lanes(slice.gradient, dtype, at, lanes);
    sums->gg = vec_add(sums->gg, vec_mul(g, g));
    if (!slice.residual) return;
    vec r = load_lanes(slice.residual, SG_FLOAT32, at, lanes);
    sums->rr = vec_add(sums->rr, vec_mul(r, r));
    sums->rg = vec_add(sums->rg, vec_mul(r, g));
}

SG_INLINE SG_TARGET sg_moments measure_as(sg_dtype dtype, sg_piece slice) {
    lane_moments sums = {vec_splat(0), vec_splat(0), vec_splat(0)};
    int64_t at = 0;
    for (; at + SG_LANES <= slice.length; at += SG_LANES) {
        measure_lanes(dtype, slice, at, SG_LANES, &sums);
    }
    if (at < slice.length) measure_lanes(dtype, slice, at, slice.length - at, &sums);
    return (sg_moments){sum_lanes(sums.rr), sum_lanes(sums.rg), sum_lanes(sums.gg)};
}

static SG_TARGET sg_moments measure(const sg_piece *slice) {
    return FOR_DTYPE(slice->dtype, measure_as, *slice);
}

SG_INLINE SG_TARGET uint16_t mark_lanes(vec v, sg_key floor, int64_t lanes) {
    return (uint16_t)(vec_exceeds(v, (int32_t)(floor - 1)) & ((1U << lanes) - 1));
}

// `list` reads whole words, so the last one must have no stale bits beyond the tile.
SG_INLINE void clear_last_word(sg_marks *marks, int64_t length) {
    if (length % 64) marks->words[length / 64] = 0;
}

// By their bits, so -0.0 is not. Dense gradients are told by the first word alone.
SG_INLINE bool are_zeros(const void *values, sg_dtype dtype) {
    uint64_t words[SG_LANES / 2], any = 0;
    memcpy(words, values, sizeof *words);
    if (words[0]) return false;
    memcpy(words, values, (size_t)(SG_LANES * sg_size_of(dtype)));
    for (int64_t i = 0; i < SG_LANES * sg_size_of(dtype) / 8; i++) any |= words[i];
    return !any;
}

// Most rows of an embedding have no gradient. Leaving them be spares the writes to memory.
SG_INLINE SG_TARGET void accumulate_vector(int64_t i, int64_t lanes, sg_dtype dtype, sg_piece tile,
                                           vec factor, sg_key floor, sg_marks *marks) {
    int64_t at = i * SG_LANES;
    void *gradient = sg_at(tile.gradient, dtype, at);
    bool idle = lanes == SG_LANES && are_zeros(gradient, dtype);
    if (idle && !marks) return;
    vec sum = load_lanes(tile.residual, SG_FLOAT32, at, lanes);
    if (!idle) {
        sum = vec_add(sum, vec_mul(factor, load_lanes(gradient, dtype, 0, lanes)));
        store_lanes(tile.residual + at, sum, lanes);
        memset(gradient, 0, (size_t)(lanes * sg_size_of(dtype)));
    }
    if (marks) marks->vectors[i] = mark_lanes(sum, floor, lanes);
}

SG_INLINE SG_TARGET void accumulate_as(sg_dtype dtype, sg_piece tile, vec factor, sg_key floor,
                                       sg_marks *marks) {
    FOR_VECTORS(tile.length, accumulate_vector, dtype, tile, factor, floor, marks);
}

static SG_TARGET void accumulate(const sg_piece *tile, float factor, sg_key floor,
                                 sg_marks *marks) {
    if (marks) clear_last_word(marks, tile->length);
    FOR_DTYPE(tile->dtype, accumulate_as, *tile, vec_splat(factor), floor, marks);
}

SG_INLINE SG_TARGET void mark_vector(int64_t i, int64_t lanes, sg_dtype dtype, const void *values,
                                     sg_key floor, sg_marks *marks) {
    marks->vectors[i] = mark_lanes(load_lanes(values, dtype, i * SG_LANES, lanes), floor, lanes);
}

SG_INLINE SG_TARGET void mark_as(sg_dtype dtype, const void *values, int64_t length, sg_key floor,
                                 sg_marks *marks) {
    FOR_VECTORS(length, mark_vector, dtype, values, floor, marks);
}

static SG_TARGET void mark(const void *values, sg_dtype dtype, int64_t length, sg_key floor,
                           sg_marks *marks) {
    clear_last_word(marks, length);
    FOR_DTYPE(dtype, mark_as, values, length, floor, marks);
}

static SG_TARGET int64_t count(const sg_marks *marks, int64_t length) {
    int64_t marked = 0;
    for (int64_t i = 0; 64 * i < length; i++) marked += __builtin_popcountll(marks->words[i]);
    return marked;
}

// Writes two offsets at a time, whether they exist or not.
SG_INLINE SG_TARGET void list_word(uint64_t word, int64_t first, uint16_t *offsets) {
    do {
#pragma GCC unroll 2
        for (int i = 0; i < 2; i++) {
            *offsets++ = (uint16_t)(first + __builtin_ctzll(word | 1ULL << 63));
            word &= word - 1;
        }
    } while (word);
}

// No branch predictor can tell which words have marks, or how many, so few branches here ask.
SG_INLINE SG_TARGET int64_t list_few(const sg_marks *marks, int64_t length, sg_offsets *offsets) {
    int64_t words = (length + 63) / 64, marked = 0;
    for (int64_t group = 0; group < words; group += 64) {
        uint64_t busy = 0;
        for (int64_t i = sg_min(words, group + 64); i-- > group;) {
            busy = 2 * busy + (marks->words[i] != 0);
        }
        for (; busy; busy &= busy - 1) {
            int64_t i = group + __builtin_ctzll(busy);
            list_word(marks->words[i], 64 * i, offsets->at + marked);
            marked += __builtin_popcountll(marks->words[i]);
        }
    }
    return marked;
}

// Writes eight offsets for each byte, and keeps as many as it has marks.
SG_INLINE SG_TARGET int64_t list_many(const sg_marks *marks, int64_t length, sg_offsets *offsets) {
    uint16_t *next = offsets->at;
    sg_eight first = {0};
    for (int64_t i = 0; 64 * i < length; i++) {
#pragma GCC unroll 8
        for (int64_t j = 8 * i; j < 8 * i + 8; j++, first += 8) {
            uint8_t byte = marks->bytes[j];
            sg_eight listed = first + sg_bits_of_byte[byte];
            memcpy(next, &listed, sizeof listed);
            next += __builtin_popcount(byte);
        }
    }
    return next - offsets->at;
}

static SG_TARGET int64_t list(const sg_marks *marks, int64_t length, sg_offsets *offsets) {
    bool many = count(marks, length) > length / 40;
    return many ? list_many(marks, length, offsets) : list_few(marks, length, offsets);
}

const sg_kernels SG_KERNELS = {SG_ISA_NAME, supported, measure, accumulate, mark, count, list};
