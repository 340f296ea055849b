/* What the GPU's attention kernels receive, and the sizes that they agree on with the host.
 *
 * A kernel owns tokens of one side, and streams those of the other past them. The forward pass and the
 * gradient of q own queries (BY_ROW); the gradients of k and v own keys (BY_COLUMN). */
#pragma once

#include "attention/format/problem.h"
#include "cuda/ptx/tensor_map.h"

typedef struct {
  attention_problem problem; /* the rows of its 16-bit tensors are contiguous and 16-byte aligned */

  /* For the backward pass: [batch][heads][padded_queries / 2], each the base-2 lse of two queries and then
   * their deltas, sum(o * d_o) - d_lse. The lse is +infinity where there is nothing to attend to. */
  float *statistics;
  int32_t padded_queries;

  /* The order of work. A plane is one head of one batch entry, and a section is as many planes as keep their
   * streamed operands in L2. Sections run one after another, each with its longest tasks first. That alone
   * would start the last head's global rows too late. So each plane's `candidates` longest tasks also have a
   * work id before all sections, which they use if they are far longer than the plane's median.
   */
  int32_t planes, section_planes, tasks_per_plane, candidates;
} attention_params;

/* The head size of the kernel instance that serves a call. */
HOST_DEVICE int padded_head_size(const attention_problem *p) {
  return p->size <= 64 ? 64 : p->size <= 128 ? 128 : MAX_HEAD_SIZE;
}

typedef struct {
  int32_t batch, head;
  int32_t number; /* in the plane's order of work; past the last for a work id that is not used */
} attention_task;

HOST_DEVICE int count_work_ids(const attention_params *params) {
  return params->planes * (params->candidates + params->tasks_per_plane);
}

/* For a kernel that owns `tokens` at a time. */
HOST_DEVICE attention_task find_task(const attention_params *params, int side, int tokens, int work_id) {
  const attention_problem *p = &params->problem;
  const bool is_early = work_id < params->planes * params->candidates;
  if (!is_early) work_id -= params->planes * params->candidates;
  const int section = is_early ? params->planes : params->section_planes;
  const int section_tasks = section * params->tasks_per_plane, first = work_id / section_tasks * section;
  const int planes = params->planes - first < section ? params->planes - first : section;
  const int plane = first + work_id % section_tasks % planes,
            heads = side == BY_ROW ? p->heads : p->key_heads;
  attention_task task = {plane / heads, plane % heads, work_id % section_tasks / planes};
  if (task.number < params->candidates) {
    const int head = side == BY_ROW ? task.head : task.head * p->group;
    const layout_line *queue = p->layout.queues[side] + layout_line_at(&p->layout, side, task.batch, head, 0);
    const bool is_long = queue[task.number * tokens / p->layout.block].count >
                         2 * queue[p->layout.lengths[side] / 2].count + 2;
    if (is_long != is_early) task.number = params->tasks_per_plane;
  }
  return task;
}

/* `query` is even. */
HOST_DEVICE float *statistics_at(const attention_params *params, int batch, int head, int query) {
  return params->statistics +
         2 * (((int64_t)batch * params->problem.heads + head) * params->padded_queries + query);
}

typedef struct {
  thin_tensor from, to;
} stack_copy_params;

/* ---- Hopper ---- */

typedef struct {
  tensor_map own[3], streamed[2]; /* in the order of attention_operand */
  attention_params common;
  int *work_counter; /* counts the tasks that blocks have taken after their first */
} sm90_attention_params;

enum { SM90_SHARED_BYTES = 227 * 1024, SM90_OWN_TOKENS = 64 };

/* A tile is the tokens that one step streams. There are as many consumers as have room in the registers. */
enum { SM90_BACKWARD_TILE = 64, SM90_BACKWARD_CONSUMERS = 2 };
#define SM90_FORWARD_CONSUMERS(tile, size) ((size) == 256 ? 2 : 2 + ((size) == 64) + ((tile) == 64))
#define SM90_THREADS(consumers) (128 * (consumers) + 128)

/* ---- Any GPU ---- */

/* A step streams this many slices of 16 tokens, of two operands, into one of two stages. */
#define SM80_SLICES(size) ((size) > 128 ? 1 : 2)
#define SM80_STREAMED_BYTES(size) (2 * 2 * SM80_SLICES(size) * 32 * (size))

enum { SM80_STATISTICS_BYTES = 2 * 32 * 8 };

/* The gradients of k and v take this many columns at a time. */
enum { SM80_KEY_COLUMNS = 128 };

/* ---- A few queries, with the keys split among warps ---- */

typedef struct {
  attention_problem problem;
  int32_t heads_each, tasks_per_group; /* how the heads that share a key head are cut into tasks */
  int32_t splits;

  /* Each split's softmax, before its division: [batch][heads][queries][splits], and then the padded head size
   * or {reference, total}. */
  float *sums, *weights;
} split_attention_params;

enum { SPLIT_ROWS = 16, SPLIT_STAGES = 3, MERGE_COLUMNS = 16, MERGE_WARPS = 4 };

#define SPLIT_SHARED_BYTES(size) ((1 + 2 * SPLIT_STAGES) * 32 * (size))
