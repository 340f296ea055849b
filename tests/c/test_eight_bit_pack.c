/* Moving 8-bit weights between their forms. */
#include "draws.h"
#include "eight_bit_cases.h"

static void check_unpacks_both_ways(const thin_packed *packed, const test_tensor *values,
                                    const test_tensor *scale) {
  test_tensor raw = make_matrix(packed->value_dtype, packed->rows, packed->columns, ODD);
  test_tensor dense = make_matrix(packed->dtype, packed->rows, packed->columns, TRANSPOSED);
  CHECK_OK(thin_unpack(context, packed, &raw.view, NULL));
  CHECK_OK(thin_unpack(context, packed, &dense.view, NULL));
  download(&raw);
  download(&dense);
  for (int64_t at = 0; at < raw.count; at++) {
    double value = value_of(*byte_at(values, at), packed->value_dtype),
           scaled = value * get(scale, at / packed->columns);
    CHECK(value_of(*byte_at(&raw, at), packed->value_dtype) == value);
    CHECK(fabs(get(&dense, at) - scaled) <= 0.501 * unit_in_last_place(scaled, packed->dtype));
  }
}

/* Packs for operands of the type `first`, and imports for `second` with the other way of taking x. */
static void check_forms(thin_dtype dtype, int64_t rows, int64_t columns, arrangement layout, bool quantizes_x,
                        thin_dtype first, thin_dtype second) {
  test_tensor values = random_values(dtype, rows, columns, layout), scale = random_scales(rows, 0.1F, layout);
  thin_packed packed = pack_quantized(&values, &scale, first, quantizes_x && has_products_of(dtype));
  CHECK(packed.value_dtype == dtype);
  check_unpacks_both_ways(&packed, &values, &scale);

  test_tensor kept = make_matrix(dtype, rows, 2 * divide_up(columns, 4), layout),
              stored_scale = make_vector(THIN_F32, rows, layout);
  test_tensor mask = make_matrix(THIN_U8, rows, divide_up(columns, 8), layout);
  thin_stored stored = {sizeof stored, columns, kept.view, mask.view, .scale = stored_scale.view};
  CHECK_OK(thin_export(context, &packed, &stored, NULL));
  download(&kept);
  download(&mask);
  download(&stored_scale);
  for (int64_t row = 0, next = 0; row < rows; next = ++row * kept.view.shape[1]) {
    CHECK(get(&stored_scale, row) == get(&scale, row));
    for (int64_t column = 0; column < columns; column++) {
      bool is_kept = *byte_at(&mask, row * mask.view.shape[1] + column / 8) >> column % 8 & 1;
      CHECK(value_of(is_kept ? *byte_at(&kept, next++) : 0, dtype) ==
            value_of(*byte_at(&values, row * columns + column), dtype));
    }
  }

  thin_packed again = {.size = sizeof again,
                       .pattern = THIN_2_4,
                       .dtype = second,
                       .quantizes_x = !quantizes_x && has_products_of(dtype)};
  CHECK_OK(PACK_WITH(thin_import, &again, &stored));
  check_unpacks_both_ways(&again, &values, &scale);
}

TEST(eight_bit_weights_survive_every_form, ANYWHERE) {
  const int64_t shapes[][2] = {{70, 264}, {3, 30}, {5, 0}, {0, 8}};
  for (int turn = 0; turn < 4 * (int)COUNT_OF(shapes); turn++) {
    describe_case("turn %d", turn);
    check_forms(value_dtypes[turn % 2], shapes[turn / 4][0], shapes[turn / 4][1],
                (arrangement)(turn % ARRANGEMENTS), turn / 2 % 2, THIN_BF16, THIN_F16);
  }
}

PROPERTY_TEST(eight_bit_pack_and_stored_form_property, 8) {
  const int64_t rows = draw_size(0, 80), columns = draw_size(0, 280);
  const thin_dtype dtype = value_dtypes[one_in(2)], first = draw_tested_dtype(), second = draw_tested_dtype();
  check_forms(dtype, rows, columns, DRAWN, one_in(2), first, second);
}

TEST(an_eight_bit_weight_takes_five_bits_and_its_scales, ANYWHERE) {
  test_tensor values = random_values(THIN_I8, 64, 256, PLAIN), scale = random_scales(64, 1, PLAIN);
  for (int mode = 0; mode < 2; mode++)
    CHECK(pack_quantized(&values, &scale, THIN_F16, mode).bytes == 64 * 256 * 5 / 8 + 64 * 4);
}

static thin_status pack_with(const test_tensor *values, const test_tensor *scale, thin_packed packed) {
  upload(values);
  upload(scale);
  return thin_pack_quantized(context, &values->view, &scale->view, &packed, NULL);
}

TEST(packing_refuses_bad_eight_bit_weights, ANYWHERE) {
  test_tensor values = random_values(THIN_F8_E4M3, 4, 16, PLAIN), scale = random_scales(4, 1, PLAIN);
  const thin_packed good = pack_quantized(&values, &scale, THIN_F16, false);
  thin_packed packed;
#define REFUSED_WITH(change, status, words) \
  (packed = good, (change), CHECK_REFUSED(pack_with(&values, &scale, packed), status, words))
  REFUSED_WITH(packed.dtype = 0, THIN_INVALID, "expected fp32, fp16 or bf16");
  REFUSED_WITH(packed.quantizes_x = 2, THIN_INVALID, "expected 0 or 1");
  REFUSED_WITH(packed.pattern = THIN_BLOCK16, THIN_UNSUPPORTED, "must have the 2:4 pattern");
  if (on_gpu()) REFUSED_WITH(packed.dtype = THIN_F32, THIN_UNSUPPORTED, "fp16 or bf16");
  if (!has_products_of(THIN_F8_E4M3))
    REFUSED_WITH(packed.quantizes_x = 1, THIN_UNSUPPORTED, "need a Hopper GPU");
  REFUSED_WITH(set(&scale, 3, INFINITY), THIN_INVALID, "row 3 has a scale of Inf or NaN");
  REFUSED_WITH(*byte_at(&values, 2 * 16 + 5) = 0xFF, THIN_INVALID, "row 2, columns 4-7 hold a NaN");
  REFUSED_WITH(memset(byte_at(&values, 16), 1, 4), THIN_INVALID, "row 1, columns 0-3 hold 4 non-zeros");
  values.view.dtype = THIN_I8; /* where 0x80 is no zero */
  REFUSED_WITH(memset(byte_at(&values, 0), 0x80, 4), THIN_INVALID, "row 0, columns 0-3 hold 4 non-zeros");
  values.view.shape[1] = 262141;
  REFUSED_WITH(packed.quantizes_x = 1, THIN_UNSUPPORTED, "the limit is 262140");
  REFUSED_WITH(scale.view.shape[0] = 3, THIN_INVALID, "scale is [3]; expected [4]");

  test_tensor wide = make_matrix(THIN_F16, 4, 16, PLAIN);
  packed = (thin_packed){.size = sizeof packed, .pattern = THIN_2_4, .quantizes_x = 1};
  CHECK_REFUSED(thin_pack(context, &wide.view, &packed, NULL), THIN_INVALID,
                "quantizes_x needs an 8-bit weight");
  CHECK_REFUSED(thin_quantize(context, &wide.view, &wide.view, &scale.view, NULL), THIN_INVALID,
                "values is fp16; expected int8 or fp8");
}
