// Checks that each of this CPU's instruction sets gives the same bits as portable C, and prints its
// name. It needs no Python, so it also runs under an emulator.
#include <stdio.h>

#include "accumulate.h"
#include "select.h"

enum { LONGEST = 70001, MARGIN = 32, ROOM = LONGEST + MARGIN };
enum { RANDOM, TIES, ZEROS, DENORMALS, ASCENDING, DESCENDING, CONSTANT, SPIKES, KINDS };

static uint32_t random_state;

static uint32_t next_random(void) { return (random_state = random_state * 69069U + 1) >> 8; }

static float sample(int kind, sg_dtype dtype, int64_t i) {
    float uniform = (float)next_random() * 0x1p-23F - 1;
    switch (kind) {
        case RANDOM: return uniform;
        case TIES: return (float)(int)(3 * uniform);
        case ZEROS: return 0 * uniform;
        case DENORMALS: return uniform * (dtype == SG_FLOAT16 ? 0x1p-15F : 0x1p-127F);
        case ASCENDING: return (float)i / 2;
        case DESCENDING: return (float)(i - ROOM) / 2;
        case CONSTANT: return -0.3F;
        default: return next_random() % 97 ? uniform : 1000 * uniform;
    }
}

// FNV-1a.
static uint64_t digest(uint64_t hash, const void *data, int64_t size) {
    for (int64_t i = 0; i < size; i++) hash = (hash ^ ((const uint8_t *)data)[i]) * 0x100000001B3U;
    return hash;
}

// A digest of all that the kernels write or return for one input.
static uint64_t run(int kind, sg_dtype dtype, int64_t length) {
    static float residual[ROOM], gradient[ROOM];
    static int64_t positions[LONGEST], scratch[32 * LONGEST];
    random_state = (uint32_t)length;
    for (int64_t i = 0; i < length + MARGIN; i++) {
        residual[i] = sample(kind, SG_FLOAT32, i);
        sg_store(gradient, dtype, i, sample(kind, dtype, i));
    }
    sg_piece piece = {0, length, residual + length % 17, sg_at(gradient, dtype, length % 13),
                      dtype};
    sg_piece vector = {0, length, NULL, piece.gradient, dtype};
    sg_segment segment = {0, length, length % 2 ? next_random() % length : length / 50, 0};

    sg_moments moments;
    sg_measure(&(sg_flat){&piece, 1, length}, -1, &moments);
    uint64_t hash = digest(1, &moments, sizeof moments);
    for (int accumulate = 0; accumulate < 2; accumulate++) {
        sg_flat flat = {accumulate ? &piece : &vector, 1, length};
        sg_search search = {&segment, NULL, positions, NULL, 0};
        sg_select(&flat, &(sg_selection){&search, 1, 1, 0, accumulate, 0.3F}, scratch);
        hash = digest(hash, positions, 8 * segment.quota);
        int64_t counts[2];
        sg_count_reaching(&flat, (float[]){0, 0.5F}, 2, counts);
        hash = digest(hash, counts, sizeof counts);
    }
    hash = digest(hash, residual, 4 * (length + MARGIN));
    return digest(hash, gradient, sg_size_of(dtype) * (length + MARGIN));
}

static bool agrees(const sg_kernels *isa, int kind, sg_dtype dtype, int64_t length) {
    sg_use_isa("portable");
    uint64_t expected = run(kind, dtype, length);
    sg_use_isa(isa->name);
    if (run(kind, dtype, length) == expected) return true;
    printf("%s differs: input %d, dtype %d, length %d\n", isa->name, kind, dtype, (int)length);
    return false;
}

int main(void) {
    const sg_kernels *isa;
    for (int i = 0; (isa = sg_supported_isa(i)) != &sg_kernels_portable; i++) {
        for (int kind = 0; kind < KINDS; kind++) {
            for (sg_dtype dtype = SG_FLOAT32; dtype <= SG_FLOAT16; dtype++) {
                for (int64_t length = 0; length < 1024; length++) {
                    if (!agrees(isa, kind, dtype, length)) return 1;
                }
                if (!agrees(isa, kind, dtype, LONGEST - 1)) return 1;
                if (!agrees(isa, kind, dtype, LONGEST)) return 1;
            }
        }
        puts(isa->name);
    }
    return 0;
}
