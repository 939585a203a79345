// The CUDA kernels, as one program for NVRTC. sparsegrad/ops/cuda/ launches them.
//
// Every block has THREADS threads, and every argument is a pointer, an int64 or a double. No result
// depends on the order in which blocks or threads run. What happens to a single entry is the CPU's
// own code, from the headers one level up.
#include "codec.cuh"
#include "merge.cuh"
#include "passes.cuh"
#include "scatter.cuh"
#include "select.cuh"
