// Plain C: the reference for the other instruction sets, and the path for any other CPU.
#include "kernels.h"

#define SG_KERNELS sg_kernels_portable
#define SG_ISA_NAME "portable"
#define SG_TARGET

static bool supported(void) { return true; }

typedef struct {
    float lanes[SG_LANES];
} vec;

SG_INLINE vec vec_load(const void *from, sg_dtype dtype) {
    vec v;
    for (int i = 0; i < SG_LANES; i++) v.lanes[i] = sg_load(from, dtype, i);
    return v;
}

SG_INLINE void vec_store(float *to, vec v) { memcpy(to, v.lanes, sizeof v.lanes); }

SG_INLINE vec vec_splat(float value) {
    vec v;
    for (int i = 0; i < SG_LANES; i++) v.lanes[i] = value;
    return v;
}

SG_INLINE vec vec_add(vec a, vec b) {
    for (int i = 0; i < SG_LANES; i++) a.lanes[i] += b.lanes[i];
    return a;
}

SG_INLINE vec vec_mul(vec a, vec b) {
    for (int i = 0; i < SG_LANES; i++) a.lanes[i] *= b.lanes[i];
    return a;
}

SG_INLINE uint32_t vec_exceeds(vec v, int32_t bound) {
    uint32_t mask = 0;
    for (int i = 0; i < SG_LANES; i++) {
        mask |= (uint32_t)((int32_t)sg_key_of(v.lanes[i]) > bound) << i;
    }
    return mask;
}

#include "kernels.inc"
