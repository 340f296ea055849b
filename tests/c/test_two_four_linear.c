/* thin_linear with 2:4 weights of 16 or 32 bits. */
#include <pthread.h>

#include "draws.h"
#include "linear_layers.h"
#include "reference/device_memory.h"
#include "weights.h"

static layer make_layer(linear_case shape, thin_dtype dtype) {
  const test_tensor weight = random_two_four(dtype, shape.rows, shape.columns, PLAIN);
  return layer_of(shape, &weight, THIN_2_4);
}

static bool check_case(linear_case shape, thin_dtype dtype, const char *kernel) {
  return check_layer(make_layer(shape, dtype), kernel);
}

PROPERTY_TEST(linear_property, 12) { check_case(draw_linear_case(), draw_tested_dtype(), NULL); }

static int check_seams(const char *kernel) {
  int64_t rows, tokens;
  tile_of(kernel, &rows, &tokens);
  /* Enough columns to go round the deepest pipeline that fits in shared memory, even when it is split. */
  int64_t deep =
      64 * (1 + larger(splits_of(kernel), 2) * (232448 / (72 * larger(rows, 64) + 128 * tokens))) + 8;
  const linear_case cases[] = {
      {rows, 512, tokens, TIGHT, TIGHT, false, THIN_IDENTITY},
      {1, 30, 1, TIGHT, TIGHT, true, THIN_SILU},
      {rows - 1, 128, tokens - 1, TRANSPOSED, ODD, true, THIN_GELU_TANH},
      {rows + 8, deep, 3, TIGHT, SLICED, true, THIN_RELU},
      {rows + 5, 509, tokens + 1, ODD, TRANSPOSED, true, THIN_GELU},
      {2 * rows + 24, 8, 2, SLICED, BACKWARDS, false, THIN_SQUARED_RELU},
      /* More tiles than a small GPU has blocks, with an odd number of steps. */
      {4 * rows + 8, strstr(kernel, "split") ? 520 : 136, tokens + 9, SLICED, PLAIN, true, THIN_IDENTITY},
  };
  int reached = 0, types = tested_dtypes();
  for (int at = 0; at < (int)COUNT_OF(cases); at++) {
    for (int type = 0; type < types; type++) {
      if (on_simulator() && at > 0 && type != at % types) continue; /* the types share all their logic */
      reached += check_case(cases[at], tested_dtype(type), kernel);
    }
  }
  return reached;
}

TEST(linear_kernels_at_their_seams, ANYWHERE) { for_each_kernel("linear", check_seams); }

static int check_repeats(const char *kernel) {
  const linear_case cases[] = {{.rows = 256, .columns = 128, .tokens = 9},
                               {.rows = 128, .columns = 128, .tokens = 9},
                               {.rows = 64, .columns = 512, .tokens = 5}};
  int reached = 0;
  for (size_t at = 0; at < COUNT_OF(cases); at++) {
    layer l = make_layer(cases[at], THIN_F16);
    if (!run_layer(&l, kernel)) continue;
    check_result(&l);
    const void *first = copy_of_mirror(&l.y);
    reached += run_layer(&l, kernel);
    CHECK(memcmp(first, l.y.host, l.y.bytes) == 0);
  }
  return reached;
}

TEST(linear_kernels_repeat_their_bits, ANYWHERE) { for_each_kernel("linear", check_repeats); }

/* The first two splits' sums are huge and cancel, so adding in another order would lose the rest. */
static int check_order_of_splits(const char *kernel) {
  const int64_t columns = 64 * splits_of(kernel);
  if (splits_of(kernel) < 3) return 1;
  int64_t rows, tokens;
  tile_of(kernel, &rows, &tokens);
  layer l = make_layer((linear_case){rows, columns, tokens, TIGHT, TIGHT, false, THIN_IDENTITY}, THIN_BF16);
  for (int64_t at = 0; at < l.weight.count; at++) {
    if (at % columns / 64 == 1) set(&l.weight, at, get(&l.weight, at - 64));
  }
  for (int64_t at = 0; at < l.x.count; at++)
    set(&l.x, at, at % columns < 64 ? 0x1p24F : at % columns < 128 ? -0x1p24F : 1);
  upload(&l.weight);
  upload(&l.x);
  l.packed = pack(&l.weight, THIN_2_4);
  CHECK(run_layer(&l, kernel));
  for (int64_t at = rows; at < l.y.count; at++) CHECK(get(&l.y, at) == get(&l.y, at - rows));
  free_test_memory();
  return 1;
}

TEST(linear_kernels_give_equal_tokens_equal_bits, ON_GPU) {
  for_each_kernel("linear", check_order_of_splits);
}

/* Enough tiles for several waves on a whole GPU, where races have room to show. */
TEST(linear_kernels_on_a_full_gpu, ON_REAL_GPU) {
  layer l = make_layer((linear_case){4168, 1160, 2100, PLAIN, PLAIN, true, THIN_IDENTITY}, THIN_F16);
  /* Small whole numbers make every sum exact, so all kernels must agree to the bit. */
  for (int64_t at = 0; at < l.weight.count; at++) set(&l.weight, at, roundf(get(&l.weight, at) * 20));
  for (int64_t at = 0; at < l.x.count; at++) set(&l.x, at, roundf(get(&l.x, at)));
  for (int64_t at = 0; at < l.bias.count; at++) set(&l.bias, at, roundf(get(&l.bias, at)));
  upload(&l.weight);
  upload(&l.x);
  upload(&l.bias);
  l.packed = pack(&l.weight, THIN_2_4);
  check_kernels_agree(&l, "linear", "");
}

/* Rows of 1,032 columns straddle cache lines. A copy of x pays once there are two waves of tiles, which the
 * simulator reaches with few SMs. But a call must not depend on having room for it. */
SM90_TEST(linear_kernels_copy_straddling_rows_only_if_given_a_workspace, ON_GPU) {
  const char *kernel = "sm90_wgmma_64x64";
  layer l = make_layer(
      (linear_case){on_real_gpu() ? 16384 : 512, 1032, 128, TIGHT, TIGHT, false, THIN_IDENTITY}, THIN_F16);
  thin_plan plan = {.size = sizeof plan};
  CHECK_OK(call_layer(&l, &(thin_call){sizeof(thin_call), .kernel = kernel, .plan = &plan}));
  CHECK(plan.workspace_bytes > 0);
  CHECK(run_layer(&l, kernel));
  check_result(&l);
  const void *with_copy = copy_of_mirror(&l.y);
  CHECK_OK(device_fill(context, l.y.device, 0xFF, l.y.bytes));
  CHECK_OK(call_layer(&l, &(thin_call){sizeof(thin_call), .kernel = kernel}));
  download(&l.y);
  CHECK(memcmp(with_copy, l.y.host, l.y.bytes) == 0);
}

TEST(linear_sizes_that_broke_other_libraries, ANYWHERE) {
  const int64_t sizes[][3] = {{24, 7392, 1}, {24, 10944, 2}, {24, 6560, 33}, {24, 30, 1},
                              {1, 64, 5},    {50257, 8, 2},  {59136, 8, 1}};
  for (size_t at = 0; at < COUNT_OF(sizes); at++) {
    check_case((linear_case){sizes[at][0], sizes[at][1], sizes[at][2], PLAIN, PLAIN, true, THIN_IDENTITY},
               THIN_F16, NULL);
  }
}

TEST(linear_bias_is_per_output_when_tokens_equal_outputs, ANYWHERE) {
  check_case((linear_case){40, 32, 40, PLAIN, PLAIN, true, THIN_IDENTITY}, THIN_BF16, NULL);
}

TEST(linear_with_an_empty_axis, ANYWHERE) {
  check_case((linear_case){16, 32, 0, PLAIN, PLAIN, true, THIN_RELU}, THIN_F16, NULL);
  check_case((linear_case){0, 32, 4, TIGHT, TIGHT, true, THIN_RELU}, THIN_F16, NULL);
  check_case((linear_case){16, 0, 4, TIGHT, PLAIN, true, THIN_RELU}, THIN_F16, NULL);
  check_case((linear_case){16, 0, 100, TIGHT, PLAIN, false, THIN_RELU}, THIN_F16, NULL);
}

TEST(linear_random_shapes_and_layouts, ANYWHERE) {
  for (int round = 0; round < (on_simulator() ? 25 : 200); round++) {
    linear_case shape = {.rows = 1 + random_below(&seed, 300)};
    shape.columns = (1 + random_below(&seed, 80)) * (round % 2 ? 8 : 3);
    shape.tokens = 1 + random_below(&seed, round % 3 ? 20 : 150);
    shape.x_layout = (arrangement)random_below(&seed, ARRANGEMENTS);
    shape.y_layout = (arrangement)random_below(&seed, ARRANGEMENTS);
    shape.has_bias = random_below(&seed, 2);
    shape.activation = (thin_activation)random_below(&seed, THIN_SQUARED_RELU + 1);
    check_case(shape, tested_dtype(round % tested_dtypes()), NULL);
  }
}

TEST(linear_with_one_token_repeated_by_a_zero_stride, ANYWHERE) {
  layer l = make_layer((linear_case){.rows = 24, .columns = 64, .tokens = 20}, THIN_F16);
  l.x.view.strides[0] = 0;
  CHECK(run_layer(&l, NULL));
  check_result(&l);
}

/* The bias carries the value, so that the bound is as tight as it gets. */
TEST(activations_over_their_whole_range, ANYWHERE) {
  const float extremes[] = {NAN, 1e4F, -1e4F, 200, -200, 88.5F, -88.5F, 0, 1e-6F, -1e-6F};
  for (int type = 0; tested_dtype(type); type++) {
    for (thin_activation activation = THIN_IDENTITY; activation <= THIN_SQUARED_RELU; activation++) {
      layer l = make_layer((linear_case){512, 0, 1, PLAIN, PLAIN, true, activation}, tested_dtype(type));
      for (int64_t at = 0; at < l.bias.count; at++) set(&l.bias, at, (float)(at - 256) / 23);
      for (size_t at = 0; at < COUNT_OF(extremes); at++) {
        set(&l.bias, (int64_t)at, activation == THIN_SQUARED_RELU && extremes[at] > 255 ? 255 : extremes[at]);
      }
      upload(&l.bias);
      CHECK(run_layer(&l, NULL));
      check_result(&l);
    }
  }
}

TEST(linear_right_after_packing, ON_REAL_GPU) {
  layer l = make_layer((linear_case){.rows = 2048, .columns = 2048, .tokens = 1}, THIN_F16);
  test_tensor weights[2] = {l.weight, random_two_four(THIN_F16, 2048, 2048, PLAIN)};
  for (int round = 0; round < 8; round++) {
    l.weight = weights[round % 2];
    CHECK_OK(thin_pack(context, &l.weight.view, &l.packed, NULL));
    CHECK_OK(call_layer(&l, NULL));
    download(&l.y);
    check_result(&l);
  }
}

TEST(linear_feeding_linear, ANYWHERE) {
  const int64_t width = on_real_gpu() ? 1024 : 64, token_counts[] = {1, 24, 200};
  for (size_t at = 0; at < COUNT_OF(token_counts); at++) {
    layer chain[4];
    for (size_t link = 0; link < COUNT_OF(chain); link++) {
      chain[link] =
          make_layer((linear_case){width, width, token_counts[at], PLAIN, PLAIN, true, THIN_RELU}, THIN_BF16);
    }
    check_chain(chain, COUNT_OF(chain));
  }
}

typedef struct {
  layer own;
  thin_call call;
  thin_status status;
} caller;

static void *call_repeatedly(void *argument) {
  caller *each = argument;
  for (int round = 0; round < 10 && each->status == THIN_OK; round++)
    each->status = call_layer(&each->own, &each->call);
  return NULL;
}

TEST(linear_from_many_threads_at_once, ANYWHERE) {
  caller callers[4];
  pthread_t threads[COUNT_OF(callers)];
  for (size_t at = 0; at < COUNT_OF(callers); at++) {
    callers[at] = (caller){make_layer((linear_case){256, 256, 16, ODD, PLAIN, true, THIN_IDENTITY}, THIN_F16),
                           call_with_workspace(1 << 20), THIN_OK};
  }
  for (size_t at = 0; at < COUNT_OF(callers); at++)
    CHECK(pthread_create(&threads[at], NULL, call_repeatedly, &callers[at]) == 0);
  for (size_t at = 0; at < COUNT_OF(callers); at++) pthread_join(threads[at], NULL);
  for (size_t at = 0; at < COUNT_OF(callers); at++) {
    CHECK(callers[at].status == THIN_OK);
    download(&callers[at].own.y);
    check_result(&callers[at].own);
  }
}

TEST(linear_refuses_bad_arguments_and_writes_nothing, ANYWHERE) {
  const layer good = make_layer((linear_case){24, 30, 4, PLAIN, PLAIN, true, THIN_IDENTITY}, THIN_F16);
  layer l;
#define REFUSED_WITH(change, status, words) \
  (l = good, (change), CHECK_REFUSED(call_layer(&l, NULL), status, words))
  REFUSED_WITH(l.x.view.dtype = THIN_BF16, THIN_INVALID, "x is bf16; expected fp16");
  REFUSED_WITH(l.x.view.dtype = (thin_dtype)77, THIN_INVALID, "x is no known type");
  REFUSED_WITH(l.x.view.shape[1] = 28, THIN_INVALID, "x is [4, 28]; expected [4, 30]");
  REFUSED_WITH(l.x.view.rank = 3, THIN_INVALID, "x has rank 3");
  REFUSED_WITH(l.x.view.data = NULL, THIN_INVALID, "x has no data");
  REFUSED_WITH(l.x.view.data = l.x.device + 1, THIN_INVALID, "x is not aligned");
  REFUSED_WITH(l.x.view.shape[0] = -1, THIN_INVALID, "x has a size of -1");
  REFUSED_WITH(l.x.view.shape[0] = THIN_MAX_SIZE + 1, THIN_UNSUPPORTED, "the limit is 2^30");
  REFUSED_WITH(l.x.view.strides[0] = INT64_MIN, THIN_INVALID, "reaches past any memory");
  REFUSED_WITH(l.y.view.shape[0] = 5, THIN_INVALID, "y is [5, 24]; expected [4, 24]");
  REFUSED_WITH(l.y.view.strides[0] = 23, THIN_INVALID, "y overlaps itself");
  REFUSED_WITH(l.y.view.strides[1] = 0, THIN_INVALID, "y overlaps itself");
  REFUSED_WITH(l.y.view.data = l.x.view.data, THIN_INVALID, "y overlaps x");
  REFUSED_WITH(l.y.view.data = l.packed.data, THIN_INVALID, "y overlaps the packed weight");
  REFUSED_WITH(l.bias.view.data = l.y.view.data, THIN_INVALID, "y overlaps bias");
  REFUSED_WITH(l.bias.view.shape[0] = 4, THIN_INVALID, "bias is [4]; expected [24]");
  REFUSED_WITH(l.shape.activation = (thin_activation)-1, THIN_INVALID, "-1 is not an activation");
  REFUSED_WITH(l.packed.form ^= 3, THIN_INVALID, "another kind of device");
  REFUSED_WITH(l.packed.bytes--, THIN_INVALID, "the packed weight needs");
  REFUSED_WITH(l.packed.dtype = 0, THIN_INVALID, "was not filled in");
  REFUSED_WITH(l.packed.size = 0, THIN_INVALID, "size of the struct");
  CHECK_REFUSED(call_layer(&good, NULL), THIN_INVALID, "needs a workspace of");
  CHECK_REFUSED(call_layer(&good, &(thin_call){.size = sizeof(thin_call), .kernel = "magic"}),
                THIN_UNSUPPORTED, "no kernel 'magic'");
  CHECK_REFUSED(thin_linear(NULL, &good.x.view, &good.packed, &good.y.view, NULL, NULL), THIN_INVALID,
                "context is null");
  CHECK_REFUSED(thin_linear(context, NULL, &good.packed, &good.y.view, NULL, NULL), THIN_INVALID,
                "x is null");
  CHECK_REFUSED(thin_linear(context, &good.x.view, NULL, &good.y.view, NULL, NULL), THIN_INVALID,
                "weight is null");
  check_untouched(&good.y);
}

TEST(linear_between_column_slices_of_one_buffer, ANYWHERE) {
  layer l = make_layer((linear_case){.rows = 16, .columns = 32, .tokens = 5, .x_layout = SLICED}, THIN_F16);
  l.y = l.x;
  l.y.count = l.shape.tokens * l.shape.rows;
  l.y.view.shape[1] = l.shape.rows;
  l.y.start += l.shape.columns;
  l.y.view.data = (uint16_t *)l.x.view.data + l.shape.columns;
  const thin_call call = call_with_workspace(1 << 16);
  CHECK_OK(call_layer(&l, &call));
  CHECK_OK(device_copy(context, l.y.host, l.y.device, l.y.bytes));
  check_result(&l);
}
