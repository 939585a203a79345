// The kernels of kernels.h, written once. The including file defines:
//
//   SG_KERNELS, SG_ISA_NAME   the table to define, and its name
//   SG_TARGET                 the attribute that switches the instruction set on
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

// A slice's last vector may be short. Padded with zeros, it goes through the same code.
SG_INLINE SG_TARGET vec load_lanes(const void *values, sg_dtype dtype, int64_t at, int64_t lanes) {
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
    vec r = load_lanes(slice.residual, SG_FLOAT32, at, lanes);
    vec g = load_lanes(slice.gradient, dtype, at, lanes);
    sums->rr = vec_add(sums->rr, vec_mul(r, r));
    sums->rg = vec_add(sums->rg, vec_mul(r, g));
    sums->gg = vec_add(sums->gg, vec_mul(g, g));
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

SG_INLINE SG_TARGET vec accumulate_lanes(sg_dtype dtype, sg_piece tile, vec factor, int64_t at,
                                         int64_t lanes) {
    vec sum = vec_add(load_lanes(tile.residual, SG_FLOAT32, at, lanes),
                      vec_mul(factor, load_lanes(tile.gradient, dtype, at, lanes)));
    store_lanes(tile.residual + at, sum, lanes);
    memset(sg_at(tile.gradient, dtype, at), 0, (size_t)(lanes * sg_size_of(dtype)));
    return sum;
}

SG_INLINE SG_TARGET void accumulate_as(sg_dtype dtype, sg_piece tile, vec factor, sg_key floor,
                                       sg_marks *marks) {
    int64_t whole = tile.length / SG_LANES, rest = tile.length % SG_LANES;
    for (int64_t i = 0; i < whole; i++) {
        vec sum = accumulate_lanes(dtype, tile, factor, i * SG_LANES, SG_LANES);
        marks->vectors[i] = mark_lanes(sum, floor, SG_LANES);
    }
    if (rest) {
        vec sum = accumulate_lanes(dtype, tile, factor, whole * SG_LANES, rest);
        marks->vectors[whole] = mark_lanes(sum, floor, rest);
    }
}

static SG_TARGET void accumulate(const sg_piece *tile, float factor, sg_key floor,
                                 sg_marks *marks) {
    clear_last_word(marks, tile->length);
    FOR_DTYPE(tile->dtype, accumulate_as, *tile, vec_splat(factor), floor, marks);
}

SG_INLINE SG_TARGET void mark_vector(sg_dtype dtype, const void *values, int64_t i, int64_t lanes,
                                     sg_key floor, sg_marks *marks) {
    marks->vectors[i] = mark_lanes(load_lanes(values, dtype, i * SG_LANES, lanes), floor, lanes);
}

// One run of addresses does not fill a core's memory bandwidth, so we read several side by side.
#define STREAMS 4

SG_INLINE SG_TARGET void mark_as(sg_dtype dtype, const void *values, int64_t length, sg_key floor,
                                 sg_marks *marks) {
    int64_t whole = length / SG_LANES, rest = length % SG_LANES;
    int64_t stride = whole / STREAMS;
    for (int64_t i = 0; i < stride; i++) {
        for (int64_t stream = 0; stream < STREAMS; stream++) {
            mark_vector(dtype, values, stream * stride + i, SG_LANES, floor, marks);
        }
    }
    for (int64_t i = STREAMS * stride; i < whole; i++) {
        mark_vector(dtype, values, i, SG_LANES, floor, marks);
    }
    if (rest) mark_vector(dtype, values, whole, rest, floor, marks);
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
static SG_TARGET int64_t list(const sg_marks *marks, int64_t length, sg_offsets *offsets) {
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

const sg_kernels SG_KERNELS = {SG_ISA_NAME, supported, measure, accumulate, mark, count, list};
