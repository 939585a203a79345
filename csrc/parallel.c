#include "parallel.h"

// Less than this is done before another thread would have woken.
#define LEAST_SHARED_COST 65536

static sg_pool host;

void sg_use_pool(sg_pool pool) { host = pool; }

int64_t sg_threads(void) {
    uint32_t threads = 1;
    if (host.size) host.size(&threads);
    return threads;
}

void sg_share_out(int64_t count, int64_t cost, sg_task task, void *job) {
    if (cost >= LEAST_SHARED_COST && host.run) {
        host.run(0, count, 1, task, job);
    } else {
        task(0, count, job);
    }
}
