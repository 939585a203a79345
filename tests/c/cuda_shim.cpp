// Runs the CUDA kernels' own source on the host, behind the part of libcuda that the package calls.
//
// Blocks run one after another, and a block's threads are coroutines. Each warp runs alone up to
// the next barrier, and blocks and warps are shuffled, so a missing barrier or a reliance on order
// changes the result. Threads that part ways at a barrier fail the launch.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <numeric>
#include <random>
#include <string>
#include <vector>

namespace shim {

constexpr int LANES = 32, MOST_THREADS = 256, STACK_BYTES = 1 << 16;
enum { SUCCESS, INVALID, DIVERGED };
enum class Stop { finished, shuffle, barrier };

struct Thread {
    jmp_buf resume;
    Stop stop;
    int line;  // of the barrier
    unsigned shuffles;
    unsigned long long offered[2];  // in turn, so that a fast lane spoils nothing for a slow one
};

Thread threads[MOST_THREADS], *current;
jmp_buf scheduler;
std::function<void()> kernel;

void yield(Stop stop, int line = 0) {
    current->stop = stop, current->line = line;
    if (!_setjmp(current->resume)) _longjmp(scheduler, 1);
}

template <class T>
T shuffle_up(T value, int distance) {
    Thread *own = current;
    const int turn = own->shuffles++ % 2;
    std::memcpy(&own->offered[turn], &value, sizeof value);
    yield(Stop::shuffle);
    if ((own - threads) % LANES >= distance) {
        std::memcpy(&value, &own[-distance].offered[turn], sizeof value);
    }
    return value;
}

}  // namespace shim

struct {
    unsigned x;
} threadIdx, blockIdx;

#define __global__
#define __device__
#define __launch_bounds__(threads)
#define __shared__ static
#define __syncthreads() shim::yield(shim::Stop::barrier, __LINE__)
#define __shfl_up_sync(mask, value, distance) shim::shuffle_up(value, distance)
#define __popc __builtin_popcount
#define __ffs __builtin_ffs
#define atomicAdd(to, value) __atomic_fetch_add(to, value, __ATOMIC_RELAXED)
#define atomicOr(to, value) __atomic_fetch_or(to, value, __ATOMIC_RELAXED)

#include "cuda/kernels.cu"

namespace shim {

using Function = std::function<void(void **)>;

template <class... Parameters, size_t... I>
void call(void (*function)(Parameters...), void **arguments, std::index_sequence<I...>) {
    static_assert(((sizeof(Parameters) == 8) && ...), "the launcher passes 8 bytes for each");
    function(*static_cast<Parameters *>(arguments[I])...);
}

template <class... Parameters>
Function unpacking(void (*function)(Parameters...)) {
    return [=](void **arguments) {
        call(function, arguments, std::index_sequence_for<Parameters...>());
    };
}

#define ENTRY(name) {#name, unpacking(name)},
std::map<std::string, Function> functions = {ENTRIES};  // the build lists them

void serve() {
    for (;;) {
        yield(Stop::finished);
        kernel();
    }
}

void start_threads() {
    static char stacks[MOST_THREADS][STACK_BYTES];
    for (current = threads; current < threads + MOST_THREADS; current++) {
        ucontext_t context;
        getcontext(&context);
        context.uc_stack = {stacks[current - threads], 0, STACK_BYTES};
        makecontext(&context, serve, 0);
        if (!_setjmp(scheduler)) setcontext(&context);
    }
}

__attribute__((noinline)) void resume(int thread) {
    threadIdx.x = thread, current = &threads[thread];
    if (!_setjmp(scheduler)) _longjmp(current->resume, 1);
}

bool stopped_together(const Thread *first, int count) {
    return std::all_of(first, first + count, [=](const Thread &one) {
        return one.stop == first->stop && one.line == first->line;
    });
}

std::vector<int> shuffled(int count) {
    static std::minstd_rand random;
    std::vector<int> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), random);
    return order;
}

bool run_block(int size) {
    do {
        for (int warp : shuffled(size / LANES)) {
            do {
                for (int lane = 0; lane < LANES; lane++) resume(warp * LANES + lane);
                if (!stopped_together(&threads[warp * LANES], LANES)) return false;
            } while (threads[warp * LANES].stop == Stop::shuffle);
        }
        if (!stopped_together(threads, size)) return false;
    } while (threads[0].stop == Stop::barrier);
    return true;
}

thread_local int contexts_pushed;

}  // namespace shim

#define DRIVER extern "C" __attribute__((visibility("default"))) int

DRIVER cuDeviceGet(int *, int) { return shim::SUCCESS; }
DRIVER cuDevicePrimaryCtxRetain(void **, int) { return shim::SUCCESS; }
DRIVER cuCtxPushCurrent_v2(void *) { return shim::contexts_pushed++ ? shim::INVALID : 0; }
DRIVER cuCtxPopCurrent_v2(void **) { return --shim::contexts_pushed ? shim::INVALID : 0; }
DRIVER cuModuleLoadData(void **, const void *) { return shim::contexts_pushed ? 0 : shim::INVALID; }

DRIVER cuGetErrorString(int status, const char **text) {
    *text = status == shim::DIVERGED ? "threads parted ways at a barrier" : "invalid value";
    return shim::SUCCESS;
}

DRIVER cuModuleGetFunction(shim::Function **function, void *, const char *name) {
    auto found = shim::functions.find(name);
    if (found == shim::functions.end()) return shim::INVALID;
    *function = &found->second;
    return shim::SUCCESS;
}

DRIVER cuLaunchKernel(shim::Function *function, int blocks, int, int, int size, int, int, int,
                      void *, void **arguments, void **) {
    static std::mutex one_launch_at_a_time;
    static bool started;
    std::lock_guard lock(one_launch_at_a_time);
    if (blocks < 1 || size != THREADS || !shim::contexts_pushed) return shim::INVALID;
    if (!started) shim::start_threads();
    started = true;
    shim::kernel = [=] { (*function)(arguments); };
    for (int block : shim::shuffled(blocks)) {
        blockIdx.x = block;
        if (!shim::run_block(size)) return started = false, shim::DIVERGED;
    }
    return shim::SUCCESS;
}
