// The choice of instruction set, made at run time so that one build serves every CPU.
#include "kernels.h"

static const sg_kernels *const fastest_first[] = {
#ifdef __x86_64__
    &sg_kernels_avx512,   &sg_kernels_avx2,
#endif
#ifdef __aarch64__
    &sg_kernels_neon,
#endif
    &sg_kernels_portable, NULL,
};

const sg_kernels *sg_isa = &sg_kernels_portable;

sg_eight sg_bits_of_byte[256];

__attribute__((constructor)) static void list_the_bits_of_each_byte(void) {
    for (int byte = 0; byte < 256; byte++) {
        for (int bit = 0, found = 0; bit < 8; bit++) {
            if (byte >> bit & 1) sg_bits_of_byte[byte][found++] = (uint16_t)bit;
        }
    }
}

const sg_kernels *sg_supported_isa(int index) {
    for (const sg_kernels *const *isa = fastest_first; *isa; isa++) {
        if ((*isa)->supported() && index-- == 0) return *isa;
    }
    return NULL;
}

bool sg_use_isa(const char *name) {
    for (const sg_kernels *const *isa = fastest_first; *isa; isa++) {
        if (strcmp((*isa)->name, name) == 0 && (*isa)->supported()) {
            sg_isa = *isa;
            return true;
        }
    }
    return false;
}
