/* thin_linear with 8-bit weights. */
#include "draws.h"
#include "eight_bit_cases.h"
#include "linear_layers.h"

static bool check_case(linear_case shape, thin_dtype value_dtype, thin_dtype dtype, x_mode mode,
                       const char *kernel) {
  if (mode != WIDE_X && !has_products_of(value_dtype)) return false;
  return check_layer(eight_bit_layer(shape, value_dtype, dtype, mode), kernel);
}

PROPERTY_TEST(eight_bit_linear_property, 12) {
  const thin_dtype value_dtype = value_dtypes[one_in(2)];
  const x_mode mode = has_products_of(value_dtype) ? (x_mode)draw_between(WIDE_X, READY_X) : WIDE_X;
  CHECK(check_case(draw_linear_case(), value_dtype, draw_tested_dtype(), mode, NULL));
}

static int check_seams(const char *kernel, bool quantizes_x) {
  int64_t rows, tokens, step = quantizes_x ? 128 : 64, splits = strstr(kernel, "split") ? 4 : 1;
  tile_of(kernel, &rows, &tokens);
  /* Enough columns to go round the deepest pipeline. */
  int64_t stages = strstr(kernel, "stream") ? 65 : 232448 / (step * 5 / 8 * larger(rows, 64) + 128 * tokens);
  const linear_case cases[] = {
      {rows, 4 * step, tokens, TIGHT, TIGHT, false, THIN_IDENTITY},
      {1, 30, 1, TIGHT, TIGHT, true, THIN_SILU},
      {rows + 8, step * (2 + splits * stages) + 16, 2, TIGHT, SLICED, true, THIN_RELU},
      {rows + 5, splits * step - 3, tokens + 1, ODD, TRANSPOSED, true, THIN_GELU},
      {2 * rows + 24, 16, 3, SLICED, BACKWARDS, false, THIN_SQUARED_RELU},
      /* More tiles than a small GPU has blocks. */
      {4 * rows + 8, splits * step + 8, tokens + 9, SLICED, PLAIN, true, THIN_IDENTITY},
  };
  int reached = 0, types = tested_dtypes();
  for (int at = 0; at < (int)COUNT_OF(cases); at++) {
    for (int turn = 0; turn < 2 * types; turn++) {
      if (on_simulator() && turn != at % 4) continue; /* the types share nearly all their logic */
      x_mode mode = (at + turn / 2) % 3 == 0 ? READY_X : ROUNDED_X;
      reached += check_case(cases[at], value_dtypes[turn % 2], tested_dtype(turn / 2),
                            quantizes_x ? mode : WIDE_X, kernel);
    }
  }
  return reached;
}

static int check_w8_seams(const char *kernel) { return check_seams(kernel, false); }
static int check_w8a8_seams(const char *kernel) { return check_seams(kernel, true); }

TEST(w8_kernels_at_their_seams, ANYWHERE) { for_each_kernel("linear_w8", check_w8_seams); }
TEST(w8a8_kernels_at_their_seams, ANYWHERE) { for_each_kernel("linear_w8a8", check_w8a8_seams); }

/* Row r holds the byte r alone, so y is that value itself. */
TEST(w8_widens_every_value_exactly, ANYWHERE) {
  for (int turn = 0; tested_dtype(turn / 2); turn++) {
    thin_dtype value_dtype = value_dtypes[turn % 2];
    layer l = eight_bit_layer((linear_case){.rows = 256, .columns = 64, .tokens = 1}, value_dtype,
                              tested_dtype(turn / 2), WIDE_X);
    for (int64_t at = 0; at < l.weight.count; at++) {
      uint8_t bits = (uint8_t)(at / 64);
      *byte_at(&l.weight, at) = at % 64 == bits * 5 % 64 && !isnan(value_of(bits, value_dtype)) ? bits : 0;
      set(&l.scale, at / 64, 1);
      set(&l.x, at % 64, 1);
    }
    upload(&l.weight);
    upload(&l.scale);
    upload(&l.x);
    l.packed = pack_quantized(&l.weight, &l.scale, l.packed.dtype, false);
    CHECK(run_layer(&l, NULL));
    for (int row = 0; row < 256; row++)
      CHECK(get(&l.y, row) == value_of(*byte_at(&l.weight, row * 64 + row * 5 % 64), value_dtype));
  }
}

/* The sum climbs past 2^25 in uneven steps, which fp32 cannot follow, and comes back down to 1. */
static int check_exact_sum(const char *kernel) {
  enum { HALF = 4352 };
  if (is_for_fp8_alone(kernel)) return 1;
  layer l = eight_bit_layer((linear_case){.rows = 1, .columns = 2L * HALF + 16, .tokens = 1}, THIN_I8,
                            THIN_F16, READY_X);
  for (int64_t at = 0; at < l.weight.count; at++) {
    int value = at < HALF ? 127 : -127;
    *byte_at(&l.weight, at) = (uint8_t)(at % 2 == 0 && at < 2L * HALF ? value : 0);
    *byte_at(&l.x, at) = (uint8_t)(121 + at % HALF % 7);
  }
  *byte_at(&l.weight, 2L * HALF) = *byte_at(&l.x, 2L * HALF) = 1;
  set(&l.scale, 0, 1);
  set(&l.x_scale, 0, 1);
  const test_tensor *changed[] = {&l.weight, &l.scale, &l.x, &l.x_scale};
  for (size_t at = 0; at < COUNT_OF(changed); at++) upload(changed[at]);
  l.packed = pack_quantized(&l.weight, &l.scale, THIN_F16, true);
  if (on_simulator() && strstr(kernel, "_pair")) return 1; /* slow there, and it adds as a lone block does */
  CHECK(run_layer(&l, kernel));
  CHECK(get(&l.y, 0) == 1);
  return 1;
}

TEST(w8a8_kernels_add_int8_exactly, ANYWHERE) { for_each_kernel("linear_w8a8", check_exact_sum); }

/* The worst relative error of y, with x positive, and the last row positive over its first `leaning` columns.
 */
static double error_with_leaning_row(int64_t columns, int64_t leaning, const char *kernel,
                                     const char **chosen) {
  layer l = eight_bit_layer((linear_case){.rows = 3, .columns = columns, .tokens = 1}, THIN_F8_E4M3, THIN_F16,
                            READY_X);
  double sum = 0;
  for (int64_t at = 0; at < columns; at++) {
    uint8_t *weight = byte_at(&l.weight, 2 * columns + at), *x = byte_at(&l.x, at);
    *weight =
        at % 2
            ? 0
            : (uint8_t)(0x50 + random_below(&seed, 24) + (at < leaning ? 0 : 0x80 * random_below(&seed, 2)));
    *x = (uint8_t)(0x50 + random_below(&seed, 24));
    sum +=
        value_of(*weight, THIN_F8_E4M3) * value_of(*x, THIN_F8_E4M3) * get(&l.scale, 2) * get(&l.x_scale, 0);
  }
  upload(&l.weight);
  upload(&l.x);
  l.packed = pack_quantized(&l.weight, &l.scale, THIN_F16, true);
  thin_plan plan = {.size = sizeof plan};
  CHECK_OK(call_layer(&l, &(thin_call){sizeof(thin_call), .plan = &plan}));
  *chosen = plan.kernel;
  CHECK(run_layer(&l, kernel));
  return fabs(get(&l.y, 2) / sum - 1);
}

SM90_TEST(w8a8_promotes_the_sums_of_a_weight_that_leans, ON_GPU) {
  const char *chosen;
  for (int64_t columns = 512; columns < 40000; columns = 7 * columns + 8) {
    CHECK(error_with_leaning_row(columns, columns, NULL, &chosen) < 0.003 && strstr(chosen, "promoted"));
  }
  CHECK(error_with_leaning_row(28672, 4096, NULL, &chosen) < 0.003 && strstr(chosen, "promoted"));
  error_with_leaning_row(28672, 0, NULL, &chosen);
  CHECK(!strstr(chosen, "promoted"));
  /* The narrow accumulator, which the simulator must have too. */
  CHECK(error_with_leaning_row(28672, 28672, "sm90_wgmma_64x32", &chosen) > 0.03);
}

/* Enough tiles for several waves, where races have room to show. Small whole numbers make every sum exact,
 * even in fp8, so all kernels must agree to the bit. */
TEST(eight_bit_kernels_on_a_full_gpu, ON_REAL_GPU) {
  for (int turn = 0; turn < 4; turn++) {
    thin_dtype value_dtype = value_dtypes[turn % 2];
    x_mode mode = turn < 2 ? WIDE_X : READY_X;
    if (mode == READY_X && !has_products_of(value_dtype)) continue;
    layer l = eight_bit_layer((linear_case){4168, 1168, 1500, PLAIN, PLAIN, true, THIN_IDENTITY}, value_dtype,
                              THIN_BF16, mode);
    const uint8_t small[2][4] = {{1, 2, 0xFF, 0xFE}, {0x38, 0x40, 0xB8, 0xC0}};
    for (int64_t at = 0; at < l.weight.count; at++) {
      uint8_t *bits = byte_at(&l.weight, at);
      if (*bits & 0x7F || value_dtype == THIN_I8) *bits = *bits ? small[turn % 2][*bits % 4] : 0;
    }
    for (int64_t at = 0; at < l.x.count; at++) {
      uint8_t bits = small[turn % 2][random_below(&seed, 4)];
      mode == READY_X ? (void)(*byte_at(&l.x, at) = bits) : set(&l.x, at, (float)value_of(bits, value_dtype));
    }
    for (int64_t at = 0; at < l.scale.count; at++) set(&l.scale, at, (float)(1 + at % 3));
    for (int64_t at = 0; at < l.x_scale.count; at++) set(&l.x_scale, at, (float)(1 + at % 5));
    for (int64_t at = 0; at < l.bias.count; at++) set(&l.bias, at, roundf(get(&l.bias, at)));
    const test_tensor *changed[] = {&l.weight, &l.scale, &l.x, &l.x_scale, &l.bias};
    for (size_t at = 0; at < COUNT_OF(changed); at++) upload(changed[at]);
    l.packed = pack_quantized(&l.weight, &l.scale, THIN_BF16, mode == READY_X);
    const bool needs_wgmma = mode == READY_X && value_dtype == THIN_F8_E4M3;
    check_kernels_agree(&l, mode == WIDE_X ? "linear_w8" : "linear_w8a8", needs_wgmma ? "wgmma" : "");
    if (needs_wgmma) check_kernels_agree(&l, "linear_w8a8", "promoted");
    free_test_memory();
  }
}

TEST(eight_bit_linear_on_random_shapes_and_layouts, ANYWHERE) {
  for (int round = 0; round < (on_simulator() ? 12 : 120); round++) {
    linear_case shape = {.rows = 1 + random_below(&seed, 200)};
    shape.columns = (1 + random_below(&seed, 40)) * (random_below(&seed, 2) ? 16 : 3);
    shape.tokens = 1 + random_below(&seed, round % 4 ? 20 : 150);
    shape.x_layout = (arrangement)random_below(&seed, ARRANGEMENTS);
    shape.y_layout = (arrangement)random_below(&seed, ARRANGEMENTS);
    shape.has_bias = random_below(&seed, 2);
    shape.activation = (thin_activation)random_below(&seed, THIN_SQUARED_RELU + 1);
    check_case(shape, value_dtypes[round % 2], tested_dtype(round / 6 % tested_dtypes()), (x_mode)(round % 3),
               NULL);
  }
}

TEST(eight_bit_linear_with_an_empty_axis, ANYWHERE) {
  for (x_mode mode = WIDE_X; mode <= READY_X; mode++) {
    CHECK(check_case((linear_case){16, 32, 0, PLAIN, PLAIN, true, THIN_RELU}, THIN_I8, THIN_F16, mode, NULL));
    CHECK(check_case((linear_case){0, 32, 4, TIGHT, TIGHT, true, THIN_RELU}, THIN_I8, THIN_F16, mode, NULL));
    CHECK(check_case((linear_case){16, 0, 4, TIGHT, PLAIN, true, THIN_RELU}, THIN_I8, THIN_F16, mode, NULL));
  }
}

TEST(a_token_that_is_not_finite_spoils_only_its_own_results, ANYWHERE) {
  for (int type = 0; type < 2 && has_products_of(value_dtypes[type]); type++) {
    layer l = eight_bit_layer((linear_case){.rows = 24, .columns = 64, .tokens = 5}, value_dtypes[type],
                              THIN_F16, ROUNDED_X);
    set(&l.x, 64 + 7, INFINITY);
    set(&l.x, 3 * 64 + 9, NAN);
    upload(&l.x);
    CHECK(run_layer(&l, NULL));
    for (int64_t at = 0; at < l.y.count; at++) CHECK(!isnan(get(&l.y, at)) == (at / 24 % 2 == 0));
  }
}

TEST(rounding_linear_feeding_rounding_linear, ANYWHERE) {
  const int64_t width = on_real_gpu() ? 1024 : 64, token_counts[] = {1, 24, 130};
  for (size_t at = 0; at < COUNT_OF(token_counts); at++) {
    layer chain[3];
    for (size_t link = 0; link < COUNT_OF(chain); link++) {
      chain[link] =
          eight_bit_layer((linear_case){width, width, token_counts[at], PLAIN, PLAIN, true, THIN_RELU},
                          THIN_I8, THIN_BF16, ROUNDED_X);
    }
    check_chain(chain, COUNT_OF(chain));
  }
}

TEST(eight_bit_linear_refuses_bad_arguments_and_writes_nothing, ANYWHERE) {
  const linear_case shape = {24, 32, 4, PLAIN, PLAIN, true, THIN_IDENTITY};
  const layer wide = eight_bit_layer(shape, THIN_I8, THIN_F16, WIDE_X),
              ready = eight_bit_layer(shape, THIN_I8, THIN_F16, READY_X);
  layer l;
#define REFUSED_WITH(base, change, words) \
  (l = (base), (change), CHECK_REFUSED(call_layer(&l, NULL), THIN_INVALID, words))
  REFUSED_WITH(ready, l.packed = wide.packed, "x is int8; expected fp16");
  REFUSED_WITH(ready, l.x.view.dtype = THIN_F8_E4M3, "x is fp8; expected fp16 or int8");
  REFUSED_WITH(ready, l.mode = ROUNDED_X, "x_scale is null");
  REFUSED_WITH(ready, l.x = wide.x, "x_scale goes with an 8-bit x");
  REFUSED_WITH(ready, l.x_scale.view.shape[0] = 3, "x_scale is [3]; expected [4]");
  REFUSED_WITH(ready, l.x_scale.view.data = l.y.view.data, "y overlaps x_scale");
  REFUSED_WITH(ready, l.packed.value_dtype = THIN_U8, "was not filled in");
  REFUSED_WITH(ready, l.packed.value_dtype = 0, "was not filled in");
  REFUSED_WITH(wide, l.packed.bytes--, "the packed weight needs");
  REFUSED_WITH(wide, l.packed = ready.packed, "needs a workspace");
  check_untouched(&wide.y);
  check_untouched(&ready.y);
}
