/* The attention suites: `out` queries and `in` keys in each of 16 heads, with a head size of `tokens`. The
 * dense baselines live in PyTorch, so only `thinmat bench` fills in those columns. */
#include <stdlib.h>

#include "reference/attention_call.h"
#include "reference/numbers.h"
#include "report.h"

enum { HEADS = 16, SAMPLES = 6 };

typedef enum { RANDOM, WINDOW, BIGBIRD } pattern;

typedef struct {
  bench_operation base;
  int64_t block;
  pattern kind;
  bool with_backward;
} attention_operation;

typedef struct {
  const attention_call *call;
  bool with_backward;
  thin_call forward; /* of a step, since a forced kernel is for the last pass */
} attention_case;

/* Every row keeps about `kept` blocks. BigBird spends half on a window, and has two global rows and columns.
 */
static void fill_row(uint8_t *row, pattern kind, int64_t index, int64_t columns, int64_t kept,
                     uint64_t *seed) {
  const int64_t reach = kind == WINDOW ? kept / 2 : kind == BIGBIRD ? kept / 4 : -1;
  for (int64_t at = 0; at < columns; at++) {
    row[at] = llabs(at - index) <= reach || (kind == BIGBIRD && (at < 2 || index < 2));
    kept -= row[at];
  }
  while (kind != WINDOW && kept > 0) {
    uint8_t *chosen = &row[random_below(seed, columns)];
    kept -= !*chosen;
    *chosen = 1;
  }
}

static thin_status make_layout(bench *run, const bench_case *shape, attention_call *a) {
  const attention_operation *operation = (const attention_operation *)shape->operation;
  const int64_t rows = shape->out / operation->block, columns = shape->in / operation->block;
  const size_t bytes = (size_t)(HEADS * rows * columns);
  uint8_t *kept = malloc(bytes);
  if (!kept) return FAIL(THIN_OUT_OF_MEMORY, "out of memory");
  a->mask = (thin_tensor){kept, THIN_U8, 4, {1, HEADS, rows, columns}, {0, rows * columns, columns, 1}};
  a->layout = (thin_layout){.size = sizeof a->layout, .block = operation->block};
  uint64_t seed = 3;
  for (int64_t row = 0; row < HEADS * rows; row++)
    fill_row(kept + row * columns, operation->kind, row % rows, columns,
             llround(shape->density * (double)columns), &seed);
  for (size_t at = 0; at < bytes; at++) a->layout.capacity += kept[at];
  return case_layout(run, a->mask, &a->layout);
}

static size_t head_bytes(const thin_tensor *tensor) {
  return (size_t)(tensor->strides[1] * dtype_bytes(tensor->dtype));
}

/* Only the last head is checked, so a mirror holds that one alone. */
static thin_status make_tensors(bench *run, const bench_case *shape, attention_call *a,
                                attention_tensor last) {
  for (attention_tensor which = Q; which <= last; which++) {
    const int64_t tokens = which == K || which == V || which >= DK ? shape->in : shape->out;
    const int64_t size = which == LSE ? 1 : shape->tokens;
    if (which == D_LSE) continue;
    thin_tensor *made = &a->tensors[which], values;
    *made = (thin_tensor){NULL,
                          which == LSE ? THIN_F32 : run->dtype,
                          which == LSE ? 3 : 4,
                          {1, HEADS, tokens, size},
                          {0, tokens * size, size, 1}};
    if (which <= V || which == D_O) {
      TRY(case_random_matrix(run, HEADS * tokens, size, &values));
      made->data = values.data;
    } else {
      TRY(case_allocate(run, HEADS * head_bytes(made), &made->data));
    }
    a->mirrors[which] = *made;
    a->mirrors[which].strides[1] = 0;
    if (!(a->mirrors[which].data = malloc(head_bytes(made))))
      return FAIL(THIN_OUT_OF_MEMORY, "out of memory");
  }
  return THIN_OK;
}

static thin_status call_forward(void *state, int64_t copy) {
  (void)copy;
  const attention_case *c = state;
  return call_attention(c->call, 0, &c->forward);
}

static thin_status call_once(void *state, int64_t copy) {
  const sparse_call *last = state;
  attention_case *c = (attention_case *)last->operands;
  if (c->with_backward && !last->call.plan) TRY(call_forward(c, copy));
  return call_attention(c->call, c->with_backward, &last->call);
}

static thin_status check_samples(const attention_case *c, sparse_call *timed, double *error) {
  const attention_call *a = c->call;
  for (attention_tensor which = O; which <= DV; which++) {
    const thin_tensor *output = &a->tensors[which];
    if (which != D_O && output->data)
      TRY(device_fill(a->context, output->data, 0xFF, HEADS * head_bytes(output)));
  }
  TRY(call_once(timed, 0));
  for (attention_tensor which = Q; which <= DV; which++) {
    const thin_tensor *from = &a->tensors[which];
    if (!from->data) continue;
    TRY(device_copy(a->context, a->mirrors[which].data, (char *)from->data + (HEADS - 1) * head_bytes(from),
                    head_bytes(from)));
  }
  uint64_t seed = 4;
  *error = 0;
  for (int sample = 0; sample < SAMPLES; sample++) {
    const int query = (int)random_below(&seed, a->tensors[Q].shape[2]),
              key = (int)random_below(&seed, a->tensors[K].shape[2]);
    *error = worse(*error, attention_output_error(a, 0, HEADS - 1, query));
    if (!c->with_backward || sample % 3 != 0) continue;
    *error = worse(*error, attention_query_gradient_error(a, 0, HEADS - 1, query));
    *error = worse(*error, attention_key_gradients_error(a, 0, HEADS - 1, key));
  }
  return THIN_OK;
}

/* The operands outgrow the cache, so they need no copies. */
static thin_status measure(bench *run, const bench_case *shape, attention_call *a) {
  const bool with_backward = ((const attention_operation *)shape->operation)->with_backward;
  TRY(make_layout(run, shape, a));
  TRY(make_tensors(run, shape, a, with_backward ? DV : LSE));
  attention_case c = {a, .with_backward = with_backward};
  kernel_choice ours;
  TRY(plan_call(run, &(contender){call_forward, .state = &c}, NULL, &c.forward));
  TRY(choose_kernels(run, with_backward ? "attention_backward" : "attention",
                     (contender){call_once, &c, .copies = 1}, &ours));
  for (size_t at = 0; at < ours.count; at++) TRY(check_samples(&c, &ours.calls[at], &ours.errors[at]));
  TRY(time_contenders(run, ours.contenders, ours.count));
  /* By convention the backward pass counts as five products, however many it does. */
  const double products = with_backward ? 7 : 2,
               scores = (double)(a->layout.capacity * a->layout.block * a->layout.block);
  const size_t bytes =
      (with_backward ? 4 : 2) * HEADS * (head_bytes(&a->tensors[Q]) + head_bytes(&a->tensors[K]));
  report_kernels(run, &ours,
                 (measurement){shape, .bytes = (double)bytes,
                               .multiply_adds = products * scores * (double)shape->tokens});
  return THIN_OK;
}

static thin_status run_case(bench *run, const bench_case *shape) {
  attention_call a = {run->context, .scale = 1 / sqrtf((float)shape->tokens)};
  const thin_status status = measure(run, shape, &a);
  for (attention_tensor which = Q; which < ATTENTION_TENSORS; which++) free(a.mirrors[which].data);
  free(a.mask.data);
  return status;
}

#define ONE(block, name, kind, pass, with_backward) \
  { {"attention" #block "_" name "_" pass, run_case}, block, kind, with_backward }
#define PASSES(block, name, kind) \
  { ONE(block, name, kind, "forward", false), ONE(block, name, kind, "step", true) }
#define PATTERNS(block) \
  { PASSES(block, "random", RANDOM), PASSES(block, "window", WINDOW), PASSES(block, "bigbird", BIGBIRD) }

enum { BLOCK_128, BLOCK_64, BLOCK_32, BLOCK_16 };

static const attention_operation operations[4][3][2] = {PATTERNS(128), PATTERNS(64), PATTERNS(32),
                                                        PATTERNS(16)};

static void add(case_list *list, const attention_operation *operation, int64_t tokens, double density) {
  add_case(list, (bench_case){NULL, &operation->base, tokens, tokens, 128, density});
}

void add_attention_suite(case_list *list) {
  for (int pass = 0; pass < 2; pass++) {
    for (int size = BLOCK_128; size <= BLOCK_16; size++) {
      if (size <= BLOCK_64) add(list, &operations[size][RANDOM][pass], 16384, 0.5);
      add(list, &operations[size][RANDOM][pass], 16384, size <= BLOCK_64 ? 0.1 : 0.05);
    }
  }
  for (int pass = 0; pass < 2; pass++) {
    for (int size = BLOCK_128; size <= BLOCK_64; size++) {
      for (pattern kind = WINDOW; kind <= BIGBIRD; kind++)
        add(list, &operations[size][kind][pass], 16384, 0.1);
    }
  }
}

void add_attention_cpu_suite(case_list *list) { add(list, &operations[BLOCK_64][RANDOM][0], 4096, 0.1); }
