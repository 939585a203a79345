// The three floating-point formats of gradients, one value at a time.
#ifndef SG_NUMBER_H
#define SG_NUMBER_H

// SG_INLINE is for helpers whose constant arguments must fold away in the caller's loop. The CUDA
// kernels share those, so they are C++ too.
#ifdef __CUDACC_RTC__  // NVRTC has no standard headers
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned uint32_t;
typedef long long int64_t;
typedef unsigned long long uint64_t;
#define SG_INLINE static __forceinline__
#else
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#define SG_INLINE static inline __attribute__((always_inline))
#endif

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "sparsegrad's bit masks and wire format assume a little-endian CPU"
#endif

typedef enum { SG_FLOAT32, SG_BFLOAT16, SG_FLOAT16 } sg_dtype;

// A magnitude as an integer: a float32 without its sign bit. Keys order as magnitudes do, with NaN
// above infinity, whatever the CPU is set to do with denormals.
typedef uint32_t sg_key;
#define SG_KEY_MASK 0x7FFFFFFFU

SG_INLINE int64_t sg_min(int64_t a, int64_t b) { return a < b ? a : b; }
SG_INLINE int64_t sg_max(int64_t a, int64_t b) { return a > b ? a : b; }

SG_INLINE uint32_t sg_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

SG_INLINE float sg_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

SG_INLINE sg_key sg_key_of(float value) { return sg_bits(value) & SG_KEY_MASK; }

SG_INLINE int64_t sg_size_of(sg_dtype dtype) { return dtype == SG_FLOAT32 ? 4 : 2; }

SG_INLINE void *sg_at(const void *values, sg_dtype dtype, int64_t index) {
    return (char *)values + index * sg_size_of(dtype);
}

SG_INLINE float sg_from_float16(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000U) << 16;
    uint32_t rest = half & 0x7FFFU;
    if (rest < 0x0400U) return sg_from_bits(sign | sg_bits((float)rest * 0x1p-24F));  // denormal
    uint32_t rebias = rest >= 0x7C00U ? 255 - 31 : 127 - 15;  // infinity and NaN stay what they are
    return sg_from_bits(sign | ((rest << 13) + (rebias << 23)));
}

// Drops the low `count` bits, rounding to nearest and ties to even.
SG_INLINE uint32_t sg_round_off(uint32_t bits, int count) {
    return (bits + (1U << (count - 1)) - 1 + ((bits >> count) & 1U)) >> count;
}

// Both narrowings saturate: what a format cannot hold stays owed instead of becoming infinite.
SG_INLINE uint16_t sg_to_bfloat16(float value) {
    uint32_t rest = (uint32_t)sg_min(sg_round_off(sg_key_of(value), 16), 0x7F7F);
    return (uint16_t)(((sg_bits(value) >> 16) & 0x8000U) | rest);
}

SG_INLINE uint16_t sg_to_float16(float value) {
    sg_key key = sg_key_of(value);
    // Floats just above 0.5 are 2^-24 apart, as float16's denormals are, so the sum rounds for us.
    uint32_t rest = key < sg_bits(0x1p-14F)
                        ? sg_bits(sg_from_bits(key) + 0.5F) - sg_bits(0.5F)
                        : (uint32_t)sg_min(sg_round_off(key - ((127U - 15) << 23), 13), 0x7BFF);
    return (uint16_t)(((sg_bits(value) >> 16) & 0x8000U) | rest);
}

SG_INLINE float sg_load(const void *values, sg_dtype dtype, int64_t index) {
    typedef float __attribute__((may_alias)) float_or_key;
    if (dtype == SG_FLOAT32) return ((const float_or_key *)values)[index];
    uint16_t half = ((const uint16_t *)values)[index];
    return dtype == SG_BFLOAT16 ? sg_from_bits((uint32_t)half << 16) : sg_from_float16(half);
}

// Stores the nearest finite value that the format has, and returns it.
SG_INLINE float sg_store(void *values, sg_dtype dtype, int64_t index, float value) {
    if (dtype == SG_FLOAT32) {
        ((float *)values)[index] = isinf(value) ? copysignf(0x1.FFFFFEp127F, value) : value;
    } else {
        ((uint16_t *)values)[index] =
            dtype == SG_BFLOAT16 ? sg_to_bfloat16(value) : sg_to_float16(value);
    }
    return sg_load(values, dtype, index);
}

#endif
