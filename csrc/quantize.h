// Values on the wire: in a few bits each, or as bfloat16 or float32.
#ifndef SG_QUANTIZE_H
#define SG_QUANTIZE_H

#include "number.h"

// From 2 to 8 bits a value, or 16, or 32.
bool sg_can_quantize(int64_t bits);

// The bytes of `count` values.
int64_t sg_values_size(int64_t count, int64_t bits);

// Writes finite values. Each becomes what its rounding leaves over.
void sg_quantize(float *values, int64_t count, int64_t bits, uint8_t *out);

// Reads them. Any bytes are safe: they give finite values, or false.
bool sg_dequantize(float *values, int64_t count, int64_t bits, const uint8_t *in);

#endif
