/* thin_attention and its backward pass, element by element against fp64. */
#include "block_layouts.h"
#include "cuda/host/device.h"
#include "planned_call.h"
#include "reference/attention_call.h"

enum {
  CAUSAL = 1,
  TOP_LEFT = 2,      /* a diagonal of zero, whatever the lengths */
  PADDED = 4,        /* hides the first block and a half of keys, and some others */
  SHARED_LAYOUT = 8, /* one for all batch entries and heads */
  LSE_GRADIENT = 16,
  STEEP = 32,   /* scores that climb along the keys, far past the range of exp */
  GROUPED = 64, /* the heads of a key head have one mask, but for a few blocks */
};

typedef struct {
  int batch, heads, key_heads, size;
  double rows, columns; /* in blocks */
  int percent, options;
  arrangement how;
} attention_case;

typedef struct {
  test_layout layout;
  test_tensor tensors[ATTENTION_TENSORS];
  attention_call call;
} test_call;

/* Gives the call its own copy of the GPU's description, for the test to change. */
static cuda_device *pretended_gpu(test_call *t) {
  thin_context *own = host_memory(sizeof *own);
  *own = *context;
  own->cuda = memcpy(host_memory(sizeof *own->cuda), context->cuda, sizeof *own->cuda);
  t->call.context = own;
  return own->cuda;
}

static void fill_inputs(test_call *t, const attention_case *c, int block) {
  const test_tensor *k = &t->tensors[K], *padding = &t->tensors[KEY_MASK];
  const int64_t keys = k->view.shape[2];
  for (attention_tensor which = Q; which <= D_LSE; which++) {
    if (which == O || which == LSE || !t->tensors[which].host) continue;
    fill_normal(&t->tensors[which], 1);
    draw_broadcast(&t->tensors[which], t->tensors[which].view.rank);
  }
  for (int64_t at = 0; c->options & STEEP && at < k->count; at++)
    set(k, at, get(k, at) * (1 + 60 * (float)(at / c->size % keys) / (float)keys));
  upload(k);
  for (int64_t at = 0; at < padding->count; at++)
    *byte_at(padding, at) = at >= 3 * block / 2 && (at >= keys || random_below(&seed, 4)) ? 3 : 0;
  if (padding->host) upload(padding);
}

/* Every third head then swaps two blocks, which keeps its count. */
static void group_masks(const test_layout *l, int group) {
  const int64_t plane = l->shape.rows * l->shape.columns;
  for (int64_t at = 0; at < l->mask.count; at++)
    *byte_at(&l->mask, at) = *byte_at(&l->mask, at - at / plane % group * plane);
  for (int64_t start = 2 * plane; start < l->mask.count; start += 3 * plane) {
    char *one = (char *)byte_at(&l->mask, start + random_below(&seed, plane)),
         *other = (char *)byte_at(&l->mask, start + random_below(&seed, plane));
    const char kept = *one;
    *one = *other, *other = kept;
  }
}

static test_call make_call(const attention_case *c, int block, thin_dtype dtype) {
  const int64_t queries = (int64_t)ceil(c->rows * block), keys = (int64_t)ceil(c->columns * block);
  const bool is_shared = c->options & SHARED_LAYOUT;
  test_call t = {.layout = random_mask((layout_case){block, c->batch, c->heads, divide_up(queries, block),
                                                     divide_up(keys, block), is_shared ? 1 : c->batch,
                                                     is_shared ? 1 : c->heads, c->percent, 1})};
  if (c->options & GROUPED) group_masks(&t.layout, c->heads / c->key_heads);
  CHECK_OK(build_layout(&t.layout));
  t.call = (attention_call){context,
                            t.layout.layout,
                            .scale = 1.1F / sqrtf((float)c->size),
                            .is_causal = c->options & CAUSAL,
                            .diagonal = c->options & TOP_LEFT ? 0 : keys - queries,
                            .mask = mirror_of(&t.layout.mask)};
  for (attention_tensor which = Q; which < ATTENTION_TENSORS; which++) {
    const bool of_keys = which == K || which == V || which == DK || which == DV;
    const bool is_lse = which == LSE || which == D_LSE;
    const int64_t shape[] = {c->batch, of_keys ? c->key_heads : c->heads, of_keys ? keys : queries, c->size};
    if ((which == D_LSE && !(c->options & LSE_GRADIENT)) || (which == KEY_MASK && !(c->options & PADDED)))
      continue;
    t.tensors[which] = which == KEY_MASK
                           ? make_matrix(THIN_U8, c->batch, keys, c->how)
                           : make_tensor(is_lse ? THIN_F32 : dtype, is_lse ? 3 : 4, shape, c->how);
  }
  fill_inputs(&t, c, block);
  for (attention_tensor which = Q; which < ATTENTION_TENSORS; which++) {
    t.call.tensors[which] = t.tensors[which].view;
    t.call.mirrors[which] = mirror_of(&t.tensors[which]);
  }
  return t;
}

/* False if the kernel does not take the call. */
static bool run_pass(const test_call *t, bool is_backward, const char *kernel) {
  if (!was_accepted(kernel, PLAN_AND_RUN(kernel, call_attention, &t->call, is_backward))) return false;
  for (attention_tensor which = is_backward ? DQ : O; which <= (is_backward ? DV : LSE); which++)
    download(&t->tensors[which]);
  return true;
}

/* The reference is slow, so without a real GPU the fixed cases of large blocks are checked at an odd stride.
 */
static void check_tokens(const test_call *t, attention_tensor which, const char *name,
                         double (*error_of)(const attention_call *, int, int, int)) {
  const int64_t *shape = t->tensors[which].view.shape;
  const int stride = on_real_gpu() || is_drawing() ? 1 : (int)t->call.layout.block / 32 * 2 + 1;
  for (int64_t at = 0; at < t->tensors[which].count; at += 8) CHECK(isfinite(get(&t->tensors[which], at)));
  for (int plane = 0; plane < shape[0] * shape[1]; plane++) {
    for (int token = (int)shape[2] - 1; token >= 0; token -= stride) {
      const double error = error_of(&t->call, plane / (int)shape[1], plane % (int)shape[1], token);
      if (!(error <= 1))
        FAIL_TEST("%s of plane %d, token %d is %g times too far off", name, plane, token, error);
    }
  }
}

static void check_both_passes(const test_call *t) {
  check_tokens(t, O, "o or lse", attention_output_error);
  check_tokens(t, DQ, "dq", attention_query_gradient_error);
  check_tokens(t, DK, "dk or dv", attention_key_gradients_error);
}

static bool check_case(const attention_case *c, int block, thin_dtype dtype, bool is_backward,
                       const char *kernel) {
  describe_case("%s, block %d, size %d, %g by %g blocks", dtype_name(dtype), block, c->size, c->rows,
                c->columns);
  const test_call t = make_call(c, block, dtype);
  const bool ran = (is_backward ? run_pass(&t, false, NULL) : true) && run_pass(&t, is_backward, kernel);
  if (ran && !is_backward) check_tokens(&t, O, "o or lse", attention_output_error);
  if (ran && is_backward) {
    check_tokens(&t, DQ, "dq", attention_query_gradient_error);
    check_tokens(&t, DK, "dk or dv", attention_key_gradients_error);
  }
  free_test_memory();
  return ran;
}

/* Block row 1 and head 2 of a layout are empty, and NaN lies after every tensor that is not TIGHT. */
static const attention_case cases[] = {
    {1, 1, 1, 128, 2.1, 6.3, 80, 0, TIGHT},
    {2, 4, 2, 64, 1.1, 2.4, 80, CAUSAL | PADDED | LSE_GRADIENT, SLICED},
    {1, 2, 1, 40, 3.6, 2.6, 90, CAUSAL | SHARED_LAYOUT, ODD},
    {1, 1, 1, 128, 2, 3, 100, CAUSAL | TOP_LEFT | STEEP, PLAIN},
    {1, 2, 2, 88, 0.01, 1.7, 100, PADDED, BACKWARDS},
    {1, 1, 1, 200, 0.7, 1.2, 100, CAUSAL, TRANSPOSED},
    {1, 1, 1, 8, 1, 2, 0, 0, PLAIN},
    {1, 1, 1, 256, 2.2, 4.1, 70, STEEP, PLAIN},
};

/* A real GPU runs every case at every block size. Elsewhere the largest blocks take only some. */
static int check_cases(const char *kernel, bool is_backward) {
  const bool needs_large_blocks = strncmp(kernel, "sm90", 4) == 0;
  const int types = tested_dtypes();
  int count = 0;
  for (int shift = 0; shift < 4; shift++) {
    for (int at = 0; at < (int)COUNT_OF(cases); at++) {
      const bool is_due =
          shift == 0 || at % 3 == shift - 1 || (needs_large_blocks && (shift == 2 || !is_backward));
      for (int type = 0; type < types; type++) {
        if (on_real_gpu() || (is_due && type == (at / 3 + at + shift) % types))
          count += check_case(&cases[at], 16 << shift, tested_dtype(type), is_backward, kernel);
      }
    }
  }
  return count;
}

static int check_forward(const char *kernel) { return check_cases(kernel, false); }
static int check_backward(const char *kernel) { return check_cases(kernel, true); }

TEST(attention_kernels_with_every_option, ANYWHERE) { for_each_kernel("attention", check_forward); }

TEST(attention_backward_kernels_with_every_option, ANYWHERE) {
  for_each_kernel("attention_backward", check_backward);
}

PROPERTY_TEST(attention_and_backward_property, 6) {
  const int block = (int)draw_block_pattern();
  attention_case c = {
      .percent = (int)draw_between(60, 110), .options = (int)random_below(&seed, STEEP), .how = DRAWN};
  int64_t queries, keys;
  do {
    c.batch = (int)draw_between(1, 2);
    c.key_heads = (int)draw_between(1, 2);
    c.heads = c.key_heads * (int)draw_between(1, 3);
    c.size = one_in(3) ? 64 << one_in(2) : 8 * (int)draw_between(1, 32);
    queries = one_in(4) ? draw_between(1, 17) : draw_size(1, 270);
    keys = draw_size(1, 270);
  } while (c.batch * c.heads * (queries + 8) * (keys + 8) * (c.size + 8) > 1 << 19);
  if (one_in(2) && !(c.options & SHARED_LAYOUT)) c.options |= GROUPED;
  c.rows = (double)queries / block;
  c.columns = (double)keys / block;
  if (keys < 2 * block && c.batch == 1) c.options &= ~PADDED; /* it would hide nearly every key */
  test_call t = make_call(&c, block, draw_tested_dtype());
  if (one_in(3)) t.call.diagonal = draw_between(-queries / 2, keys);
  describe_case("block %d, options %d, diagonal %ld", block, c.options, t.call.diagonal);
  CHECK(run_pass(&t, false, NULL) && run_pass(&t, true, NULL));
  check_both_passes(&t);
}

/* Rows that just fill a task or start another, and more splits than the merge adds at once. */
static void check_few_queries(const char *kernel) {
  static const struct {
    int block, queries;
    attention_case c;
  } few[] = {
      {64, 1, {1, 8, 2, 128, 0, 9.3, 50, GROUPED, PLAIN}},
      {16, 1, {1, 17, 1, 8, 0, 30.1, 60, GROUPED | STEEP, TIGHT}},
      {32, 5, {2, 4, 1, 72, 0, 5.1, 70, GROUPED | CAUSAL | PADDED, SLICED}},
      {128, 16, {1, 2, 1, 256, 0, 1.05, 100, CAUSAL | SHARED_LAYOUT, ODD}},
      {16, 9, {1, 3, 1, 64, 0, 3, 90, CAUSAL | TOP_LEFT, PLAIN}},
      {128, 1, {1, 1, 1, 8, 0, 19.9, 100, STEEP, PLAIN}},
      {64, 2, {1, 1, 1, 8, 0, 2, 0, 0, PLAIN}},
  };
  for (int at = 0; at < (int)COUNT_OF(few); at++) {
    attention_case c = few[at].c;
    c.rows = (double)few[at].queries / few[at].block;
    describe_case("case %d", at);
    test_call t = make_call(&c, few[at].block, tested_dtype(at % tested_dtypes()));
    if (on_simulator()) pretended_gpu(&t)->sm_count = 12;
    CHECK(run_pass(&t, false, kernel));
    check_tokens(&t, O, "o or lse", attention_output_error);
  }
}

TEST(attention_with_few_queries, ON_GPU) { check_few_queries("sm80_split_attention"); }
SM90_TEST(attention_with_few_queries_on_hopper, ON_GPU) { check_few_queries("sm90_split_attention"); }

TEST(attention_never_reads_a_block_that_only_another_head_keeps, ANYWHERE) {
  for (int queries = 1; queries <= 65; queries += 64) {
    test_call t = make_call(&(attention_case){1, 2, 1, 8, queries / 64.0, 3, 100, 0, PLAIN}, 64, THIN_BF16);
    for (int64_t at = t.layout.mask.count / 2; at < t.layout.mask.count; at += 3)
      *byte_at(&t.layout.mask, at) = 0;
    CHECK_OK(build_layout(&t.layout));
    t.call.layout = t.layout.layout;
    set(&t.tensors[V], 0, NAN);
    upload(&t.tensors[V]);
    CHECK(run_pass(&t, false, NULL) && isnan(get(&t.tensors[O], 0)));
    CHECK(attention_output_error(&t.call, 0, 1, 0) <= 1);
  }
}

/* Hopper's scheduler takes 1,024 tiles at a time. Some rows rest in one such window, and go on in the next.
 */
TEST(attention_with_long_lines, ON_GPU) {
  static const int kept[][2] = {{0, 0},    {0, 31},   {0, 32},   {0, 1023}, {0, 1024}, {1, 32},
                                {1, 1024}, {1, 1030}, {2, 1023}, {2, 2060}, {3, 1030}, {3, 2060}};
  for (int block = 64; block <= (on_simulator() ? 64 : 128); block *= 2) {
    test_call t = make_call(&(attention_case){1, 1, 1, 8, 3.1, 2060.5, 0, 0, PLAIN}, block, THIN_F16);
    for (size_t at = 0; at < COUNT_OF(kept); at++)
      *byte_at(&t.layout.mask, kept[at][0] * 2061 + kept[at][1]) = 1;
    CHECK_OK(build_layout(&t.layout));
    t.call.layout = t.layout.layout;
    CHECK(run_pass(&t, false, NULL) && (on_simulator() || run_pass(&t, true, NULL)));
    for (int query = 1; query < 4 * block; query += block) {
      CHECK(attention_output_error(&t.call, 0, 0, query) <= 1);
      CHECK(on_simulator() || attention_query_gradient_error(&t.call, 0, 0, query) <= 1);
    }
  }
}

static void spoil(const test_tensor *tensor) {
  memset(tensor->host, 0xFF, tensor->bytes);
  upload(tensor);
}

/* Many more tasks than SMs, in whatever order they are taken. */
TEST(attention_repeats_its_bits, ON_CPU | ON_REAL_GPU) {
  const attention_case c = {
      1, on_gpu() ? 48 : 2, on_gpu() ? 24 : 1, on_gpu() ? 128 : 16, 9.5, 17.2, 40, CAUSAL, PLAIN};
  for (int block = 16; block <= (on_gpu() ? 128 : 16); block *= 2) {
    test_call t = make_call(&c, block, THIN_BF16);
    CHECK(run_pass(&t, false, NULL) && run_pass(&t, true, NULL));
    const int last_head = c.heads - 1, query = 9 * block;
    CHECK(attention_output_error(&t.call, 0, last_head, query) <= 1);
    CHECK(attention_query_gradient_error(&t.call, 0, last_head, query) <= 1);
    CHECK(attention_key_gradients_error(&t.call, 0, c.key_heads - 1, 5) <= 1);
    static const attention_tensor outputs[] = {O, DQ, DK, DV};
    char *first[COUNT_OF(outputs)];
    for (size_t at = 0; at < COUNT_OF(outputs); at++) {
      first[at] = copy_of_mirror(&t.tensors[outputs[at]]);
      spoil(&t.tensors[outputs[at]]);
    }
    CHECK(run_pass(&t, false, NULL) && run_pass(&t, true, NULL));
    for (size_t at = 0; at < COUNT_OF(outputs); at++)
      CHECK(memcmp(first[at], t.tensors[outputs[at]].host, t.tensors[outputs[at]].bytes) == 0);
    free_test_memory();
  }
}

TEST(attention_with_split_keys_repeats_its_bits, ON_REAL_GPU) {
  const test_call t =
      make_call(&(attention_case){1, 8, 2, 128, 0.01, 200, 50, GROUPED, PLAIN}, 64, THIN_BF16);
  CHECK(run_pass(&t, false, NULL));
  check_tokens(&t, O, "o or lse", attention_output_error);
  const char *first = copy_of_mirror(&t.tensors[O]);
  for (int repeat = 0; repeat < 5; repeat++) {
    spoil(&t.tensors[O]);
    CHECK(run_pass(&t, false, NULL) && memcmp(first, t.tensors[O].host, t.tensors[O].bytes) == 0);
  }
}

TEST(attention_backward_leaves_out_what_is_not_wanted, ANYWHERE) {
  for (int block = 16; block <= 64; block *= 4) {
    const test_call t =
        make_call(&(attention_case){1, 1, 1, 16, 1.2, 1.2, 100, LSE_GRADIENT, PLAIN}, block, THIN_F16);
    test_call only_q = t, only_keys = t;
    only_q.call.tensors[DK].rank = only_q.call.tensors[DV].rank = only_keys.call.tensors[DQ].rank = 0;
    CHECK(run_pass(&t, false, NULL) && run_pass(&only_keys, true, NULL));
    check_untouched(&t.tensors[DQ]);
    check_tokens(&t, DK, "dk or dv", attention_key_gradients_error);
    spoil(&t.tensors[DK]);
    CHECK(run_pass(&only_q, true, NULL));
    check_untouched(&t.tensors[DK]);
    check_tokens(&t, DQ, "dq", attention_query_gradient_error);
  }
}

/* With so little L2, every head is a section of its own, and long lines run out of turn. */
TEST(attention_with_global_rows_and_columns, ON_GPU) {
  for (int block = 16; block <= (on_simulator() ? 64 : 128); block *= on_simulator() ? 4 : 2) {
    test_call t = make_call(&(attention_case){1, 2, 2, 8, 6.5, 6.5, 100, 0, PLAIN}, block, THIN_BF16);
    for (int at = 0; at < 2 * 49; at++)
      *byte_at(&t.layout.mask, at) = at % 7 == at / 7 % 7 || (at >= 49 && (at % 7 == 3 || at / 7 == 10));
    CHECK_OK(build_layout(&t.layout));
    t.call.layout = t.layout.layout;
    pretended_gpu(&t)->l2_bytes = 1;
    CHECK(run_pass(&t, false, NULL) && run_pass(&t, true, NULL));
    check_both_passes(&t);
  }
}

/* Column n is kept by the rows whose bits are set in n, so each team of Hopper's consumers has a tile. One
 * key of each is far larger, in its first or its second half, so that references move at many steps. */
TEST(attention_with_every_overlap_of_four_rows, ON_GPU) {
  static const int shapes[][2] = {{64, 8}, {64, 72}, {128, 8}};
  for (int each = 0; each < (int)COUNT_OF(shapes); each++) {
    const int block = shapes[each][0], size = shapes[each][1], rows = 256 / block, columns = 1 << rows;
    test_call t = make_call(&(attention_case){1, 1, 1, size, rows, columns, 0, 0, PLAIN}, block,
                            each % 2 ? THIN_BF16 : THIN_F16);
    for (int at = 0; at < rows * columns; at++)
      *byte_at(&t.layout.mask, at) = at % columns >> at / columns & 1;
    for (int at = 0; at < columns * size; at++) {
      const int column = at / size,
                place = (column * block + (column % 2 ? block - 9 : 9)) * size + at % size;
      set(&t.tensors[K], place, get(&t.tensors[K], place) * 8);
    }
    upload(&t.tensors[K]);
    CHECK_OK(build_layout(&t.layout));
    t.call.layout = t.layout.layout;
    CHECK(run_pass(&t, false, NULL));
    check_tokens(&t, O, "o or lse", attention_output_error);
  }
}

/* On Hopper, the consumer with the short line reaches its next task while the stages go round for the other.
 */
TEST(attention_with_one_line_far_longer_than_the_others, ON_GPU) {
  test_call t = make_call(&(attention_case){1, 1, 1, 72, 3.1, 11.1, 0, 0, PLAIN}, 64, THIN_BF16);
  for (int at = 0; at < 4 * 12; at++) *byte_at(&t.layout.mask, at) = at < 12 || at % 12 == at / 12;
  CHECK_OK(build_layout(&t.layout));
  t.call.layout = t.layout.layout;
  pretended_gpu(&t)->sm_count = 1;
  CHECK(run_pass(&t, false, NULL) && run_pass(&t, true, NULL));
  check_both_passes(&t);
}

TEST(attention_is_nan_when_the_layout_overflowed, ON_GPU) {
  for (int block = 16; block <= 64; block *= 4) {
    test_call t = make_call(&(attention_case){1, 1, 1, 8, 0.1, 1.1, 100, 0, PLAIN}, block, THIN_F16);
    t.call.layout.capacity = 1;
    CHECK_OK(thin_layout_build(context, &t.layout.mask.view, &t.call.layout, NULL));
    static const attention_tensor outputs[] = {O, LSE, DQ, DK, DV};
    for (size_t at = 0; at < COUNT_OF(outputs); at++) fill_normal(&t.tensors[outputs[at]], 1);
    CHECK(run_pass(&t, false, NULL) && run_pass(&t, true, NULL));
    for (size_t at = 0; at < COUNT_OF(outputs); at++) {
      for (int64_t each = 0; each < t.tensors[outputs[at]].count; each++)
        CHECK(isnan(get(&t.tensors[outputs[at]], each)));
    }
  }
}

#define CHECK_CHANGE_REFUSED(change, is_backward, status, words)         \
  do {                                                                   \
    attention_call a = t.call;                                           \
    change;                                                              \
    CHECK_REFUSED(call_attention(&a, is_backward, NULL), status, words); \
  } while (0)

TEST(attention_refuses_bad_calls, ANYWHERE) {
  const test_call t = make_call(&(attention_case){2, 4, 2, 16, 1.5, 2, 100, PADDED, PLAIN}, 16, THIN_F16);
  CHECK_CHANGE_REFUSED(a.tensors[Q].shape[2] = 16, false, THIN_INVALID,
                       "q has 16 tokens, and the layout is for 17 to 32");
  CHECK_CHANGE_REFUSED(a.tensors[K].shape[2] = a.tensors[V].shape[2] = 33, false, THIN_INVALID,
                       "k has 33 tokens, and the layout");
  CHECK_CHANGE_REFUSED(a.tensors[V].shape[2] = 31, false, THIN_INVALID, "v has 31 tokens; expected 32");
  CHECK_CHANGE_REFUSED(a.tensors[Q].shape[1] = 3, false, THIN_INVALID,
                       "q has 3 heads, which is no multiple of the 2");
  CHECK_CHANGE_REFUSED(a.tensors[Q].shape[1] = 2, false, THIN_INVALID,
                       "there are 2 heads, and the layout is for 4");
  CHECK_CHANGE_REFUSED(a.tensors[Q].shape[3] = a.tensors[K].shape[3] = a.tensors[V].shape[3] = 12, false,
                       THIN_UNSUPPORTED, "the head size is 12");
  CHECK_CHANGE_REFUSED(a.tensors[K].dtype = THIN_BF16, false, THIN_INVALID, "k is bf16; expected fp16");
  CHECK_CHANGE_REFUSED(a.tensors[KEY_MASK].shape[1] = 8, false, THIN_INVALID,
                       "key_padding_mask has 8 tokens");
  CHECK_CHANGE_REFUSED(a.scale = 0, false, THIN_INVALID, "the scale is 0");
  CHECK_CHANGE_REFUSED(a.scale = NAN, false, THIN_INVALID, "expected a positive, finite number");
  CHECK_CHANGE_REFUSED(a.tensors[O] = a.tensors[Q], false, THIN_INVALID, "o overlaps q");
  CHECK_CHANGE_REFUSED(a.tensors[DV] = a.tensors[DK], true, THIN_INVALID,
                       "the gradient of v overlaps the gradient of k");
  CHECK_CHANGE_REFUSED(a.tensors[DV].rank = 0, true, THIN_INVALID, "the gradient of v is null");
  CHECK_CHANGE_REFUSED((void)a, true, THIN_INVALID, "attention_backward needs a workspace");
  check_untouched(&t.tensors[O]);
  check_untouched(&t.tensors[DQ]);
}

TEST(attention_with_too_many_tiles_is_refused_by_its_plan, ON_GPU) {
  const test_tensor mask = make_tensor(THIN_U8, 4, (int64_t[]){1, 1, 1, 1}, PLAIN);
  thin_layout layout = {sizeof layout, 16, .capacity = 1};
  CHECK_OK(thin_layout_build(context, &mask.view, &layout, NULL));
  layout.data = device_memory(layout.bytes);
  CHECK_OK(thin_layout_build(context, &mask.view, &layout, NULL));
  const thin_tensor q = {device_memory(16), THIN_F16, 4, {1 << 15, 1 << 15, 1, 8}, {0, 0, 0, 1}};
  const thin_tensor o = {
      (void *)(UINT64_C(1) << 60), THIN_F16, 4, {1 << 15, 1 << 15, 1, 8}, {1 << 18, 8, 8, 1}};
  const thin_call call = {sizeof call, .plan = &(thin_plan){.size = sizeof(thin_plan)}};
  CHECK_REFUSED(thin_attention(context, &layout, &q, &q, &q, &o, NULL, NULL, &call), THIN_UNSUPPORTED,
                "too many tiles");
}
