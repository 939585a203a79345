#include "parallel.h"

#include <fenv.h>

// Less than this is done before another thread would have woken.
#define LEAST_SHARED_COST 65536

static sg_pool host;

void sg_use_pool(sg_pool pool) { host = pool; }

int64_t sg_threads(void) {
    uint32_t threads = 1;
    if (host.size) host.size(&threads);
    return threads;
}

typedef struct {
    sg_task task;
    void *job;
    fenv_t callers;
} shared_job;

// Each thread has its own floating-point settings, such as whether to flush denormals.
static void run_as_caller(int64_t first, int64_t stop, void *job) {
    const shared_job *shared = job;
    fenv_t own;
    fegetenv(&own);
    fesetenv(&shared->callers);
    shared->task(first, stop, shared->job);
    fesetenv(&own);
}

void sg_share_out(int64_t count, int64_t cost, sg_task task, void *job) {
    if (cost < LEAST_SHARED_COST || sg_threads() == 1) {
        task(0, count, job);
        return;
    }
    shared_job shared = {.task = task, .job = job};
    fegetenv(&shared.callers);
    host.run(0, count, 1, run_as_caller, &shared);
}
