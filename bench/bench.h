/* What the parts of thinmat-bench share. A kernel family adds a bench_operation and its suites. */
#pragma once

#include "core/context.h"
#include "core/dtype.h"
#include "core/status.h"
#include "reference/device_memory.h"

typedef struct bench bench;
typedef struct bench_case bench_case;

typedef struct {
  const char *name;
  thin_status (*run)(bench *, const bench_case *); /* checks, times and reports one case */
} bench_operation;

struct bench_case {
  const char *suite;
  const bench_operation *operation;
  int64_t out, in, tokens;
  double density; /* the share of the dense weights that counts */
};

struct bench {
  const thin_context *context;
  const thin_context *host; /* its threads compute references */
  thin_dtype dtype;
  int threads;
  const char *kernel_pattern; /* null for the automatic choice */
  double milliseconds;        /* spent timing each contender */
  void *stream;

  size_t cache_bytes;
  double bytes_per_us, multiply_adds_per_us; /* the hardware's limits */

  struct dense_library *dense; /* null if none was found */
  struct report *report;

  void **owned; /* device memory that lasts until the case ends */
  size_t owned_count;
};

/* ---- Suites (suites.c) ---- */

typedef struct {
  bench_case *cases;
  size_t count;
} case_list;

bench_case random_case(uint64_t *seed, int64_t multiple); /* a 2:4 layer whose sides are such multiples */
void add_case(case_list *list, bench_case one);
thin_status add_suite(case_list *list, const char *name);
const char *suite_name(size_t index); /* null past the last */

extern const bench_operation linear_operation, inputs_operation, inputs_fp8_operation,
    inputs_fp8_promoted_operation;
extern const bench_operation prune_and_pack_operation, training_forward_operation, training_step_operation,
    activation_step_operation;

/* ---- Linear layers (linear.c) ---- */

thin_status run_linear_case(bench *run, const bench_case *shape, thin_pattern pattern);

/* ---- Activation sparsity (gather_suites.c) ---- */

void gather_suite(case_list *list);
void threshold_suite(case_list *list);
void gather_cpu_suite(case_list *list);

/* ---- Block sparsity (block.c) ---- */

void add_block_suite(case_list *list);
void add_block_80_suite(case_list *list);
void add_block_random_suite(case_list *list);
void add_block_tensor_suite(case_list *list);
void add_block_cpu_suite(case_list *list);

/* ---- Experts (grouped.c) ---- */

void add_experts_suite(case_list *list);
void add_experts_fp8_suite(case_list *list);
void add_experts_fp8_fp8_suite(case_list *list);
void add_experts_int4_suite(case_list *list);
void add_experts_cpu_suite(case_list *list);

/* ---- Attention (attention.c) ---- */

void add_attention_suite(case_list *list);
void add_attention_models_suite(case_list *list);
void add_attention_cpu_suite(case_list *list);

/* ---- Operands (operands.c) ---- */

enum { COPY_ALIGNMENT = 256 };

thin_status case_allocate(bench *run, size_t bytes, void **data);
void case_release(bench *run);

/* Allocates a contiguous `matrix`, and fills it with `count` elements from the host, again and again. */
thin_status case_repeating_matrix(bench *run, const void *elements, int64_t count, thin_tensor *matrix);

/* Standard normal values. */
thin_status case_random_matrix(bench *run, int64_t rows, int64_t columns, thin_tensor *matrix);

/* Copies of `matrix` that are `copy_bytes` apart, and enough for cold_copies. */
thin_status case_copies(bench *run, const thin_tensor *matrix, void **data, size_t *copy_bytes,
                        int64_t *copies);

/* Builds `layout`, whose block and capacity are set, from a contiguous mask in host memory. */
thin_status case_layout(bench *run, thin_tensor mask, thin_layout *layout);

/* How many copies of an operand must take turns, so that none is still in the cache. */
int64_t cold_copies(const bench *run, size_t bytes);

/* ---- Timing (timing.c, limits.c) ---- */

typedef struct {
  thin_status (*call)(void *state, int64_t copy); /* on the benchmark's stream */
  void *state;
  int64_t copies;
  double median_us, spread; /* results; the spread is the interquartile range over the median */
} contender;

thin_status timing_open(bench *run);
thin_status time_contenders(const bench *run, contender *contenders, size_t count);
double clock_us(void);

thin_status find_limits(bench *run);

typedef struct {
  const bench_case *shape;
  const char *kernel;
  double error;
  const contender *sparse, *dense; /* `dense` may be null */
  double bytes, multiply_adds;     /* the least that the case needs */
  const contender *dense_fp8;      /* optional, for 8-bit cases */
} measurement;

/* ---- Kernels (kernel_choice.c) ---- */

/* The state of a contender of ours. */
typedef struct {
  const void *operands;
  thin_call call;
} sparse_call;

/* Calls `each` for its plan, which `call` must govern, and then gives `call` that kernel and its workspace. A
 * null kernel means the automatic choice. */
thin_status plan_call(bench *run, const contender *each, const char *kernel, thin_call *call);

enum { MAX_KERNELS = 256 };

typedef struct {
  size_t count;
  sparse_call calls[MAX_KERNELS];
  contender contenders[MAX_KERNELS + 2]; /* with room for the dense ones */
  double errors[MAX_KERNELS];
} kernel_choice;

/* Plans the automatic choice, or else each of the operation's kernels that matches --kernel and takes the
 * case. Each contender is like `model`, whose state is the operands. */
thin_status choose_kernels(bench *run, const char *operation, contender model, kernel_choice *chosen);

/* Reports a row like `model` for each. */
void report_kernels(bench *run, const kernel_choice *chosen, measurement model);

/* ---- The dense baseline (dense_cublas.c, dense_openblas.c) ---- */

typedef struct {
  struct dense_library *library;
  thin_tensor x, y;
  const char *weights; /* [out, in], in copies that are `copy_bytes` apart */
  size_t copy_bytes;
  uint64_t algorithm[8];
  void *handles[4];
} dense_product;

typedef struct dense_library {
  char name[160];
  bench *run;
  thin_status (*prepare)(dense_product *, int64_t copies);
  thin_status (*multiply)(void *product, int64_t copy);
  void (*release)(dense_product *);
} dense_library;

/* On failure, the message says what is missing. */
thin_status cublas_open(bench *run);
thin_status openblas_open(bench *run);

/* Opens the library that an environment variable names, or else the first of a null-terminated list. */
void *open_library(const char *variable, const char *const *names);
bool find_entry(void *library, const char *prefix, const char *name, void *entry);
