// AVX-512: 16 lanes in one register.
#include "kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#define SG_KERNELS sg_kernels_avx512
#define SG_ISA_NAME "avx512"
#define SG_TARGET __attribute__((target("avx512f,bmi,popcnt")))
#define SG_BYTES_AHEAD 3072

static bool supported(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("bmi");
}

typedef __m512 vec;

SG_INLINE SG_TARGET vec vec_load(const void *from, sg_dtype dtype) {
    if (dtype == SG_FLOAT32) return _mm512_loadu_ps(from);
    __m256i halves = _mm256_loadu_si256(from);
    if (dtype == SG_FLOAT16) return _mm512_cvtph_ps(halves);
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16));
}

SG_INLINE SG_TARGET void vec_store(float *to, vec v) { _mm512_storeu_ps(to, v); }
SG_INLINE SG_TARGET vec vec_splat(float value) { return _mm512_set1_ps(value); }
SG_INLINE SG_TARGET vec vec_add(vec a, vec b) { return _mm512_add_ps(a, b); }
SG_INLINE SG_TARGET vec vec_mul(vec a, vec b) { return _mm512_mul_ps(a, b); }

SG_INLINE SG_TARGET uint32_t vec_exceeds(vec v, int32_t bound) {
    __m512i keys = _mm512_and_si512(_mm512_castps_si512(v), _mm512_set1_epi32(SG_KEY_MASK));
    return _mm512_cmpgt_epi32_mask(keys, _mm512_set1_epi32(bound));
}

#include "kernels.inc"
#endif
