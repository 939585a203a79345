// Sharing work among the host program's threads. No result depends on how it is shared.
#ifndef SG_PARALLEL_H
#define SG_PARALLEL_H

#include <stdint.h>

// Does the items [first, stop) of some job.
typedef void (*sg_task)(int64_t first, int64_t stop, void *job);

// The signatures of PyTorch's torch_parallel_for and torch_get_num_threads.
typedef struct {
    int32_t (*run)(int64_t first, int64_t stop, int64_t grain, sg_task task, void *job);
    int32_t (*size)(uint32_t *threads);
} sg_pool;

// Until this is called, the calling thread does everything.
void sg_use_pool(sg_pool pool);

int64_t sg_threads(void);

// A cache miss takes about as long as reading this many entries in a row.
#define SG_COST_OF_A_MISS ((int64_t)16)

// Does all `count` items. `cost` is their work, in entries read one after another.
void sg_share_out(int64_t count, int64_t cost, sg_task task, void *job);

#endif
