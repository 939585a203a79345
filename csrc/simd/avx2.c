// AVX2: 16 lanes in two registers.
#include "kernels.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>

#define SG_KERNELS sg_kernels_avx2
#define SG_ISA_NAME "avx2"
#define SG_TARGET __attribute__((target("avx2,f16c,bmi,popcnt")))

static bool supported(void) {
    unsigned eax, ebx, ecx, edx;  // Clang before 19 cannot ask for F16C by name
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") &&
           __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}

typedef struct {
    __m256 low, high;
} vec;

SG_INLINE SG_TARGET __m256 load_eight(const void *from, sg_dtype dtype) {
    if (dtype == SG_FLOAT32) return _mm256_loadu_ps(from);
    __m128i halves = _mm_loadu_si128(from);
    if (dtype == SG_FLOAT16) return _mm256_cvtph_ps(halves);
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

SG_INLINE SG_TARGET vec vec_load(const void *from, sg_dtype dtype) {
    return (vec){load_eight(from, dtype), load_eight(sg_at(from, dtype, 8), dtype)};
}

SG_INLINE SG_TARGET void vec_store(float *to, vec v) {
    _mm256_storeu_ps(to, v.low);
    _mm256_storeu_ps(to + 8, v.high);
}

SG_INLINE SG_TARGET vec vec_splat(float value) {
    return (vec){_mm256_set1_ps(value), _mm256_set1_ps(value)};
}

SG_INLINE SG_TARGET vec vec_add(vec a, vec b) {
    return (vec){_mm256_add_ps(a.low, b.low), _mm256_add_ps(a.high, b.high)};
}

SG_INLINE SG_TARGET vec vec_mul(vec a, vec b) {
    return (vec){_mm256_mul_ps(a.low, b.low), _mm256_mul_ps(a.high, b.high)};
}

SG_INLINE SG_TARGET uint32_t eight_exceed(__m256 v, int32_t bound) {
    __m256i keys = _mm256_and_si256(_mm256_castps_si256(v), _mm256_set1_epi32(SG_KEY_MASK));
    __m256i above = _mm256_cmpgt_epi32(keys, _mm256_set1_epi32(bound));
    return (uint32_t)_mm256_movemask_ps(_mm256_castsi256_ps(above));
}

SG_INLINE SG_TARGET uint32_t vec_exceeds(vec v, int32_t bound) {
    return eight_exceed(v.low, bound) | eight_exceed(v.high, bound) << 8;
}

#include "kernels.inc"
#endif
