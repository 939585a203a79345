// What the libFuzzer targets share.
#pragma once

#include <stdio.h>
#include <stdlib.h>

#include "number.h"

#define CHECK(condition) ((condition) ? (void)0 : fail(#condition, __LINE__))

static void fail(const char *condition, int line) {
    fprintf(stderr, "line %d failed: %s\n", line, condition);
    abort();
}

typedef struct {
    const uint8_t *next;
    size_t left;
} input;

// Zeros once the input is used up.
static uint64_t take(input *in, int bytes) {
    uint64_t value = 0;
    for (int i = 0; i < bytes && in->left; i++, in->left--) value |= (uint64_t)*in->next++ << 8 * i;
    return value;
}

static int64_t take_up_to(input *in, int64_t most) {
    int bytes = 0;
    while (most >> 8 * bytes) bytes++;
    return (int64_t)(take(in, bytes) % (uint64_t)(most + 1));
}

// Every order of magnitude is as likely, and so are both ends of the range.
static int64_t take_extent(input *in, int64_t most) {
    uint64_t shape = take(in, 1);
    int64_t extent = take_up_to(in, sg_min(most, (int64_t)1 << shape % 64 % 49));
    return shape >= 192 ? most - extent : extent;
}

// AddressSanitizer rounds an empty allocation up to a byte, so an empty buffer starts after one.
static void *allocate(int64_t size) {
    uint8_t *block = malloc((size_t)(size ? size : 8));
    CHECK(block);
    return size ? block : block + 8;
}

static void release(void *buffer, int64_t size) { free(size ? buffer : (uint8_t *)buffer - 8); }

// Flips a bit, or swaps two: a swap keeps the count of ones, which the decoder checks first.
static void damage(input *in, uint8_t *messages, int64_t size) {
    int64_t a = take_up_to(in, 8 * size - 1), b = take_up_to(in, 8 * size - 1);
    int flip = a == b || ((messages[a / 8] >> a % 8 ^ messages[b / 8] >> b % 8) & 1);
    messages[a / 8] ^= (uint8_t)(flip << a % 8);
    if (a != b) messages[b / 8] ^= (uint8_t)(flip << b % 8);
}
