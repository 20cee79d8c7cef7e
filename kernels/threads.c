// The caller works too, and takes whatever the helpers have not. So a helper that is asleep, or that the system has
// set aside, holds nothing up unless it is within a task.
#include "threads.h"

#include <immintrin.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

// A step's kernels follow each other within microseconds, and waking a thread takes tens of them.
enum { SPINS_BEFORE_SLEEP = 4000 };

static struct {
    pthread_mutex_t caller, sleep;
    pthread_cond_t wake;
    int helpers;
    const Step *step;
    Task *task;
    const void *job;
    int count;
    // The threads that may take part, above the tasks that are left. They are in one word so that one exchange checks
    // both, and the fields above are read only after a task is won.
    _Alignas(64) _Atomic uint64_t offer;
    _Alignas(64) atomic_int unfinished;
} pool = {.caller = PTHREAD_MUTEX_INITIALIZER, .sleep = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};

static int is_open_to(uint64_t offer, size_t thread) { return (uint32_t)offer && thread < offer >> 32; }

static void take_tasks(size_t thread) {
    for (uint64_t offer = pool.offer; is_open_to(offer, thread);)
        if (atomic_compare_exchange_weak(&pool.offer, &offer, offer - 1)) {
            pool.task(pool.job, pool.count - (uint32_t)offer, pool.step->scratch + thread * pool.step->scratch_bytes);
            pool.unfinished--;
            offer = pool.offer;
        }
}

static void *help(void *number) {
    for (size_t thread = (size_t)number;; take_tasks(thread)) {
        for (int spin = 0; spin < SPINS_BEFORE_SLEEP && !is_open_to(pool.offer, thread); spin++) _mm_pause();
        if (is_open_to(pool.offer, thread)) continue;
        pthread_mutex_lock(&pool.sleep);
        if (!is_open_to(pool.offer, thread)) pthread_cond_wait(&pool.wake, &pool.sleep);
        pthread_mutex_unlock(&pool.sleep);
    }
    return NULL;
}

void run_tasks(const Step *step, Task *task, const void *job, int count) {
    if (step->threads == 1 || count == 1) {
        for (int index = 0; index < count; index++) task(job, index, step->scratch);
        return;
    }
    pthread_mutex_lock(&pool.caller);
    pthread_t helper;
    while (pool.helpers + 1 < step->threads && !pthread_create(&helper, NULL, help, (void *)(size_t)(pool.helpers + 1)))
        pool.helpers++;
    pool.step = step, pool.task = task, pool.job = job, pool.count = count, pool.unfinished = count;
    pool.offer = (uint64_t)step->threads << 32 | count;
    pthread_mutex_lock(&pool.sleep);
    pthread_cond_broadcast(&pool.wake);
    pthread_mutex_unlock(&pool.sleep);
    take_tasks(0);
    for (unsigned spin = 0; pool.unfinished; spin++)
        if (spin < SPINS_BEFORE_SLEEP) _mm_pause();
        else sched_yield();
    pthread_mutex_unlock(&pool.caller);
}
