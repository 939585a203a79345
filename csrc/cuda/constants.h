// What the kernels and their launchers must agree on. Python reads it from sparsegrad._core.
#pragma once

enum {
    SG_CUDA_DIGIT_BITS = 8,                     // of the radix select
    SG_CUDA_THREADS = 1 << SG_CUDA_DIGIT_BITS,  // in a block: one for each digit
    SG_CUDA_TILE = 32 *
        SG_CUDA_THREADS,  // a block's entries: one bit each in a word for each thread
    SG_CUDA_SEARCH_WORDS = 4 + SG_CUDA_THREADS,  // of a segment's state
};

// A kernel cannot raise. It leaves one of these for the host's next wait, and stays in bounds.
enum { SG_CUDA_DAMAGED_MESSAGE = 1, SG_CUDA_BAD_POSITIONS = 2 };
