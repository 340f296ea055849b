#include "cpu/thread_pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "core/common.h"
#include "core/status.h"

enum {
  PIECES_PER_THREAD = 4, /* so that a slow core does not hold up the rest */
  POLLS = 200,           /* a model's next layer comes sooner than a sleeping thread wakes */
  STACK_BYTES = 1 << 20,
};

struct thread_pool {
  pid_t owner;
  atomic_flag busy;
  pthread_mutex_t lock;
  pthread_cond_t wake;
  atomic_uint round;  /* rises for each job, and to stop */
  atomic_int working; /* workers that have not finished this round */
  thin_task task;     /* null tells the workers to stop */
  void *argument;
  int64_t count, piece;
  _Atomic int64_t next;
  int worker_count;
  pthread_t workers[];
};

static void take_pieces(thread_pool *pool) {
  for (int64_t begin; (begin = atomic_fetch_add(&pool->next, pool->piece)) < pool->count;) {
    pool->task(begin, smaller(begin + pool->piece, pool->count), pool->argument);
  }
}

static void wait_for_round(thread_pool *pool, unsigned round) {
  for (int poll = 0; poll < POLLS; poll++) {
    if (atomic_load(&pool->round) == round) return;
    sched_yield();
  }
  pthread_mutex_lock(&pool->lock);
  while (atomic_load(&pool->round) != round) pthread_cond_wait(&pool->wake, &pool->lock);
  pthread_mutex_unlock(&pool->lock);
}

static void start_round(thread_pool *pool) {
  pthread_mutex_lock(&pool->lock);
  atomic_fetch_add(&pool->round, 1);
  pthread_cond_broadcast(&pool->wake);
  pthread_mutex_unlock(&pool->lock);
}

static void *work(void *argument) {
  thread_pool *pool = argument;
  for (unsigned round = 1;; round++) {
    wait_for_round(pool, round);
    if (!pool->task) return NULL;
    take_pieces(pool);
    atomic_fetch_sub(&pool->working, 1);
  }
}

thin_status thread_pool_create(int threads, thread_pool **pool) {
  thread_pool *made = calloc(1, sizeof *made + (size_t)threads * sizeof(pthread_t));
  if (!made) return FAIL(THIN_OUT_OF_MEMORY, "no memory for a thread pool");
  made->owner = getpid();
  atomic_flag_clear(&made->busy);
  pthread_mutex_init(&made->lock, NULL);
  pthread_cond_init(&made->wake, NULL);
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  while (made->worker_count < threads - 1 &&
         pthread_create(&made->workers[made->worker_count], &attributes, work, made) == 0) {
    made->worker_count++;
  }
  pthread_attr_destroy(&attributes);
  if (made->worker_count < threads - 1) {
    thread_pool_destroy(made);
    return FAIL(THIN_OUT_OF_MEMORY, "could not start %d threads", threads);
  }
  *pool = made;
  return THIN_OK;
}

void thread_pool_destroy(thread_pool *pool) {
  if (pool && pool->owner == getpid()) {
    pool->task = NULL;
    start_round(pool);
    for (int worker = 0; worker < pool->worker_count; worker++) pthread_join(pool->workers[worker], NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->lock);
  }
  free(pool);
}

void thread_pool_run(void *pool, int64_t count, thin_task task, void *argument) {
  thread_pool *self = pool;
  if (self->worker_count == 0 || self->owner != getpid() || atomic_flag_test_and_set(&self->busy)) {
    task(0, count, argument);
    return;
  }
  self->task = task;
  self->argument = argument;
  self->count = count;
  self->piece = divide_up(count, (int64_t)(self->worker_count + 1) * PIECES_PER_THREAD);
  atomic_store(&self->next, 0);
  atomic_store(&self->working, self->worker_count);
  start_round(self);
  take_pieces(self);
  while (atomic_load(&self->working) > 0) sched_yield();
  atomic_flag_clear(&self->busy);
}
