/* The attention suites: `out` queries and `in` keys in each head, with a head size of `tokens`. The dense
 * baselines live in PyTorch, so only `thinmat bench` fills in those columns. */
#include <stdlib.h>
#include <string.h>

#include "reference/attention_call.h"
#include "reference/numbers.h"
#include "report.h"

enum { SAMPLES = 6, MOST_LAYOUTS = 16 };

typedef enum { RANDOM, WINDOW, BIGBIRD, CAUSAL } pattern;

/* The heads that share a key head also share a mask. */
typedef struct {
  bench_operation base;
  int64_t block, heads, key_heads;
  pattern kind;
  bool with_backward;
} attention_operation;

typedef struct {
  attention_call *call;
  bool with_backward;
  thin_call forward; /* of a step, since a forced kernel is for the last pass */
  thin_layout layouts[MOST_LAYOUTS];
} attention_case;

static const attention_operation *operation_of(const bench_case *shape) {
  return (const attention_operation *)shape->operation;
}

/* A row keeps its share of the blocks that it can see. BigBird spends half on a window, and has two global
 * rows and columns. A causal row always has its diagonal. */
static void fill_row(uint8_t *row, pattern kind, int64_t index, int64_t columns, double density,
                     uint64_t *seed) {
  const int64_t visible = kind == CAUSAL ? index + 1 : columns;
  int64_t kept = llround(density * (double)visible);
  const int64_t reach = kind == WINDOW ? kept / 2 : kind == BIGBIRD ? kept / 4 : kind == CAUSAL ? 0 : -1;
  for (int64_t at = 0; at < columns; at++) {
    row[at] = llabs(at - index) <= reach || (kind == BIGBIRD && (at < 2 || index < 2));
    kept -= row[at];
  }
  while (kind != WINDOW && kept > 0) {
    uint8_t *chosen = &row[random_below(seed, visible)];
    kept -= !*chosen;
    *chosen = 1;
  }
}

/* Replaces the call's mask and layout. */
static thin_status make_layout(bench *run, const bench_case *shape, attention_call *a, uint64_t seed) {
  const attention_operation *operation = operation_of(shape);
  const int64_t heads = operation->heads, rows = divide_up(shape->out, operation->block),
                columns = divide_up(shape->in, operation->block), plane = rows * columns;
  uint8_t *kept = a->mask.data ? a->mask.data : malloc((size_t)(heads * plane));
  if (!kept) return FAIL(THIN_OUT_OF_MEMORY, "out of memory");
  a->mask = (thin_tensor){kept, THIN_U8, 4, {1, heads, rows, columns}, {0, plane, columns, 1}};
  a->layout = (thin_layout){.size = sizeof a->layout, .block = operation->block};
  for (int64_t row = 0; row < heads * rows; row++) {
    if (row / rows % (heads / operation->key_heads) == 0) {
      fill_row(kept + row * columns, operation->kind, row % rows, columns, shape->density, &seed);
    } else {
      memcpy(kept + row * columns, kept + row * columns - plane, (size_t)columns);
    }
  }
  for (int64_t at = 0; at < heads * plane; at++) a->layout.capacity += kept[at];
  return case_layout(run, a->mask, &a->layout);
}

static size_t head_bytes(const thin_tensor *tensor) {
  return (size_t)(tensor->strides[1] * dtype_bytes(tensor->dtype));
}

static size_t all_bytes(const thin_tensor *tensor) { return (size_t)tensor->shape[1] * head_bytes(tensor); }

/* Only the last head is checked, so a mirror holds that one alone. */
static thin_status make_tensors(bench *run, const bench_case *shape, attention_call *a,
                                attention_tensor last) {
  for (attention_tensor which = Q; which <= last; which++) {
    const bool of_keys = which == K || which == V || which >= DK;
    const int64_t tokens = of_keys ? shape->in : shape->out;
    const int64_t heads = of_keys ? operation_of(shape)->key_heads : operation_of(shape)->heads;
    const int64_t size = which == LSE ? 1 : shape->tokens;
    if (which == D_LSE) continue;
    thin_tensor *made = &a->tensors[which], values;
    *made = (thin_tensor){NULL,
                          which == LSE ? THIN_F32 : run->dtype,
                          which == LSE ? 3 : 4,
                          {1, heads, tokens, size},
                          {0, tokens * size, size, 1}};
    if (which <= V || which == D_O) {
      TRY(case_random_matrix(run, heads * tokens, size, &values));
      made->data = values.data;
    } else {
      TRY(case_allocate(run, all_bytes(made), &made->data));
    }
    a->mirrors[which] = *made;
    a->mirrors[which].strides[1] = 0;
    if (!(a->mirrors[which].data = malloc(head_bytes(made))))
      return FAIL(THIN_OUT_OF_MEMORY, "out of memory");
  }
  return THIN_OK;
}

static thin_status call_forward(void *state, int64_t copy) {
  const attention_case *c = state;
  c->call->layout = c->layouts[copy];
  return call_attention(c->call, 0, &c->forward);
}

static thin_status call_once(void *state, int64_t copy) {
  const sparse_call *last = state;
  attention_case *c = (attention_case *)last->operands;
  c->call->layout = c->layouts[copy];
  if (c->with_backward && !last->call.plan) TRY(call_forward(c, copy));
  return call_attention(c->call, c->with_backward, &last->call);
}

static thin_status check_samples(const attention_case *c, sparse_call *timed, double *error) {
  const attention_call *a = c->call;
  for (attention_tensor which = O; which <= DV; which++) {
    const thin_tensor *output = &a->tensors[which];
    if (which != D_O && output->data) TRY(device_fill(a->context, output->data, 0xFF, all_bytes(output)));
  }
  TRY(call_once(timed, 0));
  for (attention_tensor which = Q; which <= DV; which++) {
    const thin_tensor *from = &a->tensors[which];
    if (!from->data) continue;
    TRY(device_copy(a->context, a->mirrors[which].data,
                    (char *)from->data + all_bytes(from) - head_bytes(from), head_bytes(from)));
  }
  const int head = (int)a->tensors[Q].shape[1] - 1;
  uint64_t seed = 4;
  *error = 0;
  for (int sample = 0; sample < SAMPLES; sample++) {
    const int query = (int)random_below(&seed, a->tensors[Q].shape[2]),
              key = (int)random_below(&seed, a->tensors[K].shape[2]);
    *error = worse(*error, attention_output_error(a, 0, head, query));
    if (!c->with_backward || sample % 3 != 0) continue;
    *error = worse(*error, attention_query_gradient_error(a, 0, head, query));
    *error = worse(*error, attention_key_gradients_error(a, 0, head, key));
  }
  return THIN_OK;
}

/* The operands outgrow the cache, so they need no copies. But one query reads only the kept keys, so there
 * several layouts take turns. */
static thin_status measure_attention(bench *run, const bench_case *shape, attention_call *a) {
  const bool with_backward = operation_of(shape)->with_backward;
  TRY(make_tensors(run, shape, a, with_backward ? DV : LSE));
  const double key_bytes = (shape->out == 1 ? shape->density : 1) * (double)all_bytes(&a->tensors[K]);
  const double bytes = (with_backward ? 4 : 2) * ((double)all_bytes(&a->tensors[Q]) + key_bytes);
  const int64_t copies = shape->out == 1 ? smaller(cold_copies(run, (size_t)bytes), MOST_LAYOUTS) : 1;
  attention_case c = {a, .with_backward = with_backward};
  for (int64_t copy = copies - 1; copy >= 0; copy--) {
    TRY(make_layout(run, shape, a, 3 + (uint64_t)copy));
    c.layouts[copy] = a->layout;
  }
  kernel_choice ours;
  TRY(plan_call(run, &(contender){call_forward, .state = &c}, NULL, &c.forward));
  TRY(choose_kernels(run, with_backward ? "attention_backward" : "attention",
                     (contender){call_once, &c, .copies = copies}, &ours));
  for (size_t at = 0; at < ours.count; at++) TRY(check_samples(&c, &ours.calls[at], &ours.errors[at]));
  TRY(time_contenders(run, ours.contenders, ours.count));
  /* By convention the backward pass counts as five products, however many it does. */
  const double products = with_backward ? 7 : 2,
               scores = (double)(a->layout.capacity * a->layout.block * smaller(a->layout.block, shape->out));
  report_kernels(
      run, &ours,
      (measurement){shape, .bytes = bytes, .multiply_adds = products * scores * (double)shape->tokens});
  return THIN_OK;
}

typedef struct {
  const thin_context *context;
  thin_tensor mask;
  thin_layout layout;
} layout_case;

static thin_status build_once(void *state, int64_t copy) {
  (void)copy;
  const sparse_call *each = state;
  layout_case c = *(const layout_case *)each->operands;
  return thin_layout_build(c.context, &c.mask, &c.layout, &each->call);
}

/* The CPU must build the same bytes. */
static thin_status check_layout_bytes(const bench *run, const attention_call *a, sparse_call *timed,
                                      double *error) {
  const size_t bytes = a->layout.bytes;
  TRY(device_fill(run->context, a->layout.data, 0, bytes));
  TRY(build_once(timed, 0));
  thin_layout expected = a->layout;
  char *both = expected.data = calloc(2, bytes);
  if (!both) return FAIL(THIN_OUT_OF_MEMORY, "out of memory");
  thin_status status = thin_layout_build(run->host, &a->mask, &expected, NULL);
  if (status == THIN_OK) status = device_copy(run->context, both + bytes, a->layout.data, bytes);
  *error = memcmp(both, both + bytes, bytes) == 0 ? 0 : INFINITY;
  free(both);
  return status;
}

/* A model has just made its mask, so that is left in the cache. */
static thin_status measure_layout(bench *run, const bench_case *shape, attention_call *a) {
  TRY(make_layout(run, shape, a, 3));
  layout_case c = {run->context, a->mask, a->layout};
  TRY(case_allocate(run, all_bytes(&a->mask), &c.mask.data));
  TRY(device_copy(run->context, c.mask.data, a->mask.data, all_bytes(&a->mask)));
  kernel_choice ours;
  TRY(choose_kernels(run, "block_layout", (contender){build_once, &c, .copies = 1}, &ours));
  for (size_t at = 0; at < ours.count; at++)
    TRY(check_layout_bytes(run, a, &ours.calls[at], &ours.errors[at]));
  TRY(time_contenders(run, ours.contenders, ours.count));
  report_kernels(run, &ours, (measurement){shape, .bytes = (double)(all_bytes(&a->mask) + a->layout.bytes)});
  return THIN_OK;
}

static thin_status run_case(bench *run, const bench_case *shape,
                            thin_status (*measure)(bench *, const bench_case *, attention_call *)) {
  attention_call a = {run->context, .scale = 1 / sqrtf((float)shape->tokens),
                      .is_causal = operation_of(shape)->kind == CAUSAL};
  const thin_status status = measure(run, shape, &a);
  for (attention_tensor which = Q; which < ATTENTION_TENSORS; which++) free(a.mirrors[which].data);
  free(a.mask.data);
  return status;
}

static thin_status run_attention(bench *run, const bench_case *shape) {
  return run_case(run, shape, measure_attention);
}

static thin_status run_layout(bench *run, const bench_case *shape) {
  return run_case(run, shape, measure_layout);
}

#define ONE(block, name, kind, pass, with_backward) \
  { {"attention" #block "_" name "_" pass, run_attention}, block, 16, 16, kind, with_backward }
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

/* The shapes of Wan2.1-1.3B's video, of models with small and large heads, and of Llama-3-8B's decoding. */
void add_attention_models_suite(case_list *list) {
  static const attention_operation
      video[] = {{{"attention128_video_forward", run_attention}, 128, 12, 12, RANDOM, false},
                 {{"attention64_video_forward", run_attention}, 64, 12, 12, RANDOM, false},
                 {{"attention64_video_layout", run_layout}, 64, 12, 12, RANDOM, false}},
      causal = ONE(128, "causal", CAUSAL, "forward", false),
      decode = {{"attention64_decode_forward", run_attention}, 64, 32, 8, RANDOM, false};
  for (size_t at = 0; at < COUNT_OF(video); at++) add(list, &video[at], 32760, 0.2);
  for (int size = BLOCK_128; size <= BLOCK_64; size++)
    add_case(list, (bench_case){NULL, &operations[size][RANDOM][0].base, 16384, 16384, 64, 0.2});
  add_case(list, (bench_case){NULL, &causal.base, 16384, 16384, 256, 0.2});
  add_case(list, (bench_case){NULL, &decode.base, 1, 131072, 128, 0.1});
}
