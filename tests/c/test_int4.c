/* Packing int4 weights, and thin_linear with them. */
#include "draws.h"
#include "int4_cases.h"
#include "linear_layers.h"

typedef struct {
  test_tensor values, mask, scale;
} stored_tensors;

static stored_tensors blank_stored(const thin_packed *packed) {
  const int64_t rows = packed->rows, columns = packed->columns;
  return (stored_tensors){
      make_matrix(THIN_U8, rows, (columns + 3) / 4, PLAIN),
      make_matrix(THIN_U8, rows, (columns + 7) / 8, PLAIN),
      make_matrix(packed->dtype, rows, scales_in_row(columns, packed->group_size), PLAIN)};
}

static thin_stored view_of(const stored_tensors *s, int64_t columns) {
  return (thin_stored){sizeof(thin_stored), columns, s->values.view, s->mask.view, .scale = s->scale.view};
}

/* Reads the stored form as docs/reference/formats.md describes it. */
static int stored_element(const stored_tensors *s, int64_t row, int64_t column) {
  const unsigned mask = *byte_at(&s->mask, row * s->mask.view.shape[1] + column / 8) >> (column & 4) & 15;
  if (!(mask >> column % 4 & 1)) return 0;
  const bool is_second = mask & ((1U << column % 4) - 1);
  const int bits = *byte_at(&s->values, row * s->values.view.shape[1] + column / 4) >> 4 * is_second & 15;
  return bits < 8 ? bits : bits - 16;
}

PROPERTY_TEST(int4_packing_property, 8) {
  const int64_t rows = draw_size(0, 80), columns = draw_size(0, 300),
                group_size = group_sizes[draw_between(0, 3)];
  const thin_dtype dtype = draw_tested_dtype();
  const test_tensor values = random_int4_values(rows, columns, PLAIN),
                    scale = random_int4_scales(dtype, rows, columns, group_size, PLAIN);
  const thin_packed packed = pack_int4(&values, &scale, group_size);
  CHECK(packed.value_dtype == THIN_I4);

  const stored_tensors s = blank_stored(&packed);
  const thin_stored stored = view_of(&s, columns);
  CHECK_OK(thin_export(context, &packed, &stored, NULL));
  download(&s.values);
  download(&s.mask);
  download(&s.scale);
  for (int64_t at = 0; at < scale.count; at++) CHECK(get(&s.scale, at) == get(&scale, at));

  thin_packed again = int4_descriptor(dtype, group_size);
  CHECK_OK(PACK_WITH(thin_import, &again, &stored));
  const test_tensor dense = make_matrix(dtype, rows, columns, PLAIN),
                    bare = make_matrix(THIN_I8, rows, columns, PLAIN);
  CHECK_OK(thin_unpack(context, &again, &dense.view, NULL));
  CHECK_OK(thin_unpack(context, &again, &bare.view, NULL));
  download(&dense);
  download(&bare);
  for (int64_t at = 0; at < values.count; at++) {
    CHECK(stored_element(&s, at / columns, at % columns) == (int8_t)*byte_at(&values, at));
    CHECK(*byte_at(&bare, at) == *byte_at(&values, at));
    CHECK(get(&dense, at) == rounded_to(dtype, (float)int4_element(&values, &scale, group_size, at)));
  }
}

TEST(int4_takes_three_bits_a_weight_and_its_scales, ANYWHERE) {
  const test_tensor values = random_int4_values(64, 256, PLAIN);
  for (int64_t group_size = 32; group_size <= 128; group_size *= 2) {
    const test_tensor scale = random_int4_scales(THIN_BF16, 64, 256, group_size, PLAIN);
    CHECK(8 * (int64_t)pack_int4(&values, &scale, group_size).bytes == 3 * values.count + 16 * scale.count);
  }
}

TEST(int4_packing_refuses_bad_weights, ANYWHERE) {
  const test_tensor values = random_int4_values(5, 70, PLAIN),
                    scale = random_int4_scales(THIN_F16, 5, 70, 32, PLAIN);
  const thin_packed good = pack_int4(&values, &scale, 32);
  thin_packed packed;
#define REFUSED_WITH(change, words)                                                                    \
  (packed = good, (change), upload(&values), upload(&scale),                                           \
   CHECK_REFUSED(thin_pack_quantized(context, &values.view, &scale.view, &packed, NULL), THIN_INVALID, \
                 words))
  REFUSED_WITH(packed.group_size = 48, "group_size is 48");
  REFUSED_WITH(packed.group_size = 64, "scale is [5, 3]; expected [5, 2]");
  REFUSED_WITH(packed.dtype = THIN_BF16, "scale is fp16; expected bf16");
  REFUSED_WITH(packed.quantizes_x = 1, "quantizes_x needs an 8-bit weight");
  REFUSED_WITH(set(&scale, 4 * 3 + 2, NAN), "row 4, column 64, eight times the scale");
  REFUSED_WITH(set(&scale, 3 * 3 + 1, -8192), "row 3, column 32, eight times the scale");
  REFUSED_WITH(*byte_at(&values, 2 * 70 + 69) = 8, "-8 to 7: row 2, columns 68-69");
  REFUSED_WITH(*byte_at(&values, 70 + 5) = (uint8_t)-9, "-8 to 7: row 1, columns 4-7");
  REFUSED_WITH(memset(byte_at(&values, 0), 1, 4), "row 0, columns 0-3 hold 4 non-zeros");
  packed = int4_descriptor(THIN_F16, 32);
  CHECK_REFUSED(thin_pack(context, &scale.view, &packed, NULL), THIN_INVALID, "group_size needs an int4");
}

PROPERTY_TEST(int4_linear_property, 10) {
  const linear_case shape = draw_linear_case();
  const thin_dtype dtype = draw_tested_dtype();
  CHECK(check_layer(int4_layer(shape, dtype, group_sizes[draw_between(0, 3)]), NULL));
}

static int check_seams(const char *kernel) {
  int64_t rows, tokens, splits = strstr(kernel, "split") ? 4 : 1;
  tile_of(kernel, &rows, &tokens);
  /* Enough columns to go round the deepest pipeline. */
  const int64_t stages = strstr(kernel, "stream") ? 33 : 232448 / (56 * larger(rows, 64) + 256 * tokens);
  const linear_case cases[] = {
      {rows, 512, tokens, TIGHT, TIGHT, false, THIN_IDENTITY},
      {1, 30, 1, TIGHT, TIGHT, true, THIN_SILU},
      {rows + 8, 128 * (2 + splits * stages) + 16, 2, TIGHT, SLICED, true, THIN_RELU},
      {rows + 5, splits * 128 - 3, tokens + 1, ODD, TRANSPOSED, true, THIN_GELU},
      {2 * rows + 24, 0, 3, SLICED, BACKWARDS, true, THIN_SQUARED_RELU},
      /* More tiles than a small GPU has blocks. */
      {4 * rows + 8, splits * 128 + 8, tokens + 9, SLICED, PLAIN, true, THIN_IDENTITY},
  };
  int reached = 0;
  for (int at = 0; at < (int)COUNT_OF(cases); at++) {
    for (int turn = 0; turn < (on_simulator() ? 1 : 4); turn++) {
      const thin_dtype dtype = tested_dtype((at + turn) % tested_dtypes());
      reached += check_layer(int4_layer(cases[at], dtype, group_sizes[(at + turn) % 4]), kernel);
    }
  }
  return reached;
}

TEST(int4_kernels_at_their_seams, ANYWHERE) { for_each_kernel("linear_w4", check_seams); }

/* Enough tiles for several waves, where races have room to show. Whole numbers make every sum exact. */
TEST(int4_kernels_on_a_full_gpu, ON_REAL_GPU) {
  for (int turn = 0; turn < 2; turn++) {
    const int64_t group_size = turn ? 128 : 32;
    layer l = int4_layer((linear_case){4168, 1168, 1500, PLAIN, PLAIN, false, THIN_IDENTITY},
                         tested_dtype(turn), group_size);
    for (int64_t at = 0; at < l.x.count; at++) set(&l.x, at, (float)random_below(&seed, 5) - 2);
    for (int64_t at = 0; at < l.scale.count; at++) set(&l.scale, at, (float)(1 + at % 3));
    upload(&l.x);
    upload(&l.scale);
    l.packed = pack_int4(&l.weight, &l.scale, group_size);
    check_kernels_agree(&l, "linear_w4", "");
    free_test_memory();
  }
}
