// The loops that touch every entry, compiled once for each instruction set.
#ifndef SG_KERNELS_H
#define SG_KERNELS_H

#include "../flat.h"

// Every instruction set works on 16 lanes, in however many registers that takes, and none fuses
// multiply with add. So all of them give the same bits, sums included.
#define SG_LANES 16

// The longest slice that a kernel marks at once: it is still in cache when the marked entries are
// read.
#define SG_TILE 16384

// One bit for each entry of a tile.
typedef union {
    uint8_t bytes[SG_TILE / 8];
    uint16_t vectors[SG_TILE / SG_LANES];
    uint64_t words[SG_TILE / 64];
} sg_marks;

// The offsets of a tile's marked entries, with room for `list` to write past the last.
typedef struct {
    uint16_t at[SG_TILE + 8];
} sg_offsets;

// For each byte, the numbers of its set bits, from the lowest.
typedef uint16_t sg_eight __attribute__((vector_size(16)));
extern sg_eight sg_bits_of_byte[256];

// Sums of products of residual r and gradient g. They give the norm of r + c g for any c.
typedef struct {
    double rr, rg, gg;
} sg_moments;

typedef struct {
    const char *name;
    bool (*supported)(void);
    // Sums in float32, so a slice with huge entries comes out infinite. It may have no residual.
    sg_moments (*measure)(const sg_piece *slice);
    // residual += factor * gradient, and gradient = 0. Marks the sums that reach `floor`, unless
    // `marks` is NULL.
    void (*accumulate)(const sg_piece *tile, float factor, sg_key floor, sg_marks *marks);
    // Marks the values that reach `floor`.
    void (*mark)(const void *values, sg_dtype dtype, int64_t length, sg_key floor, sg_marks *marks);
    // Both return the number of marks among `length` entries.
    int64_t (*count)(const sg_marks *marks, int64_t length);
    int64_t (*list)(const sg_marks *marks, int64_t length, sg_offsets *offsets);
} sg_kernels;

extern const sg_kernels sg_kernels_avx512, sg_kernels_avx2, sg_kernels_neon, sg_kernels_portable;

// The kernels in use: portable C until sg_use_isa is called.
extern const sg_kernels *sg_isa;

// This CPU's instruction sets, fastest first; NULL past the last.
const sg_kernels *sg_supported_isa(int index);

// False if this CPU has no instruction set of that name.
bool sg_use_isa(const char *name);

#endif
