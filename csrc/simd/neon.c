// NEON: 16 lanes in four registers.
#include "kernels.h"

#ifdef __aarch64__
#include <arm_neon.h>

#define SG_KERNELS sg_kernels_neon
#define SG_ISA_NAME "neon"
#define SG_TARGET

static bool supported(void) { return true; }

typedef struct {
    float32x4_t a, b, c, d;
} vec;

SG_INLINE float32x4_t load_four(const void *from, sg_dtype dtype, int at) {
    if (dtype == SG_FLOAT32) return vld1q_f32((const float *)from + at);
    uint16x4_t halves = vld1_u16((const uint16_t *)from + at);
    if (dtype == SG_FLOAT16) return vcvt_f32_f16(vreinterpret_f16_u16(halves));
    return vreinterpretq_f32_u32(vshll_n_u16(halves, 16));
}

SG_INLINE vec vec_load(const void *from, sg_dtype dtype) {
    return (vec){load_four(from, dtype, 0), load_four(from, dtype, 4), load_four(from, dtype, 8),
                 load_four(from, dtype, 12)};
}

SG_INLINE void vec_store(float *to, vec v) {
    vst1q_f32(to, v.a);
    vst1q_f32(to + 4, v.b);
    vst1q_f32(to + 8, v.c);
    vst1q_f32(to + 12, v.d);
}

SG_INLINE vec vec_splat(float value) {
    float32x4_t four = vdupq_n_f32(value);
    return (vec){four, four, four, four};
}

SG_INLINE vec vec_add(vec x, vec y) {
    return (vec){vaddq_f32(x.a, y.a), vaddq_f32(x.b, y.b), vaddq_f32(x.c, y.c),
                 vaddq_f32(x.d, y.d)};
}

SG_INLINE vec vec_mul(vec x, vec y) {
    return (vec){vmulq_f32(x.a, y.a), vmulq_f32(x.b, y.b), vmulq_f32(x.c, y.c),
                 vmulq_f32(x.d, y.d)};
}

SG_INLINE uint16x4_t four_exceed(float32x4_t v, int32_t bound) {
    int32x4_t keys = vandq_s32(vreinterpretq_s32_f32(v), vdupq_n_s32(SG_KEY_MASK));
    return vmovn_u32(vcgtq_s32(keys, vdupq_n_s32(bound)));
}

// NEON cannot move a comparison to a bit mask, so each lane keeps its own bit and we add them up.
SG_INLINE uint32_t vec_exceeds(vec v, int32_t bound) {
    const uint16x8_t bits = {1, 2, 4, 8, 16, 32, 64, 128};
    uint16x8_t low = vcombine_u16(four_exceed(v.a, bound), four_exceed(v.b, bound));
    uint16x8_t high = vcombine_u16(four_exceed(v.c, bound), four_exceed(v.d, bound));
    return vaddvq_u16(vorrq_u16(vandq_u16(low, bits), vandq_u16(high, vshlq_n_u16(bits, 8))));
}

#include "kernels.inc"
#endif
