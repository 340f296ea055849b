/* The default parallel-for. The calling thread works too. */
#pragma once

#include "thinmat.h"

typedef struct thread_pool thread_pool;

thin_status thread_pool_create(int threads, thread_pool **pool);
void thread_pool_destroy(thread_pool *pool);

/* A thin_parallel_for. While the pool serves another caller, and in a forked child, which has none of its
 * threads, the work runs on the calling thread alone. */
void thread_pool_run(void *pool, int64_t count, thin_task task, void *argument);
