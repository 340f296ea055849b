/* Pruning, packing, unpacking and the stored form. */
#include <inttypes.h>

#include "draws.h"
#include "weights.h"

static const int64_t shapes[][2] = {{1, 1},   {3, 2},    {5, 7},     {16, 30}, {64, 64},
                                    {65, 68}, {17, 133}, {130, 201}, {0, 8},   {8, 0}};

static void for_each_weight(void (*check)(thin_dtype, int64_t rows, int64_t columns, arrangement)) {
  for (int type = 0; tested_dtype(type); type++) {
    for (size_t at = 0; at < COUNT_OF(shapes); at++) {
      describe_case("%s, %" PRId64 " x %" PRId64, dtype_name(tested_dtype(type)), shapes[at][0],
                    shapes[at][1]);
      check(tested_dtype(type), shapes[at][0], shapes[at][1],
            (arrangement)((at + (size_t)type) % ARRANGEMENTS));
      free_test_memory();
    }
  }
}

static void check_round_trip(thin_dtype dtype, int64_t rows, int64_t columns, arrangement layout) {
  test_tensor weight = random_two_four(dtype, rows, columns, layout);
  thin_packed packed = pack(&weight, THIN_2_4);
  CHECK(packed.dtype == dtype && packed.rows == rows && packed.columns == columns);
  check_unpacks_to(&packed, &weight, (layout + 1) % ARRANGEMENTS);
}

TEST(pack_then_unpack_gives_equal_values, ANYWHERE) { for_each_weight(check_round_trip); }

static void check_pruning(thin_dtype dtype, int64_t rows, int64_t columns, arrangement layout) {
  test_tensor weight = make_matrix(dtype, rows, columns, layout),
              pruned = make_matrix(dtype, rows, columns, ODD);
  for (int64_t at = 0; at < weight.count; at++)
    set(&weight, at, roundf(2 * random_normal(&seed))); /* many ties */
  upload(&weight);
  const double *before = as_doubles(&weight);
  CHECK_OK(thin_prune(context, &weight.view, &pruned.view, NULL, NULL));
  CHECK_OK(thin_prune(context, &weight.view, &weight.view, NULL, NULL));
  download(&pruned);
  download(&weight);
  for (int64_t at = 0; at < weight.count; at++) {
    int64_t first = at - at % columns % 4, end = smaller(first + 4, at - at % columns + columns), ahead = 0;
    for (int64_t other = first; other < end; other++) {
      ahead +=
          fabs(before[other]) > fabs(before[at]) || (fabs(before[other]) == fabs(before[at]) && other < at);
    }
    CHECK(get(&pruned, at) == (ahead < 2 ? before[at] : 0));
    CHECK(get(&weight, at) == get(&pruned, at));
  }
}

static int check_pruning_with(const char *kernel) {
  test_tensor weight = random_two_four(THIN_F16, 4, 8, PLAIN);
  thin_plan plan = {.size = sizeof plan};
  CHECK_OK(thin_prune(context, &weight.view, &weight.view, NULL,
                      &(thin_call){.size = sizeof(thin_call), .plan = &plan}));
  for_each_weight(check_pruning);
  check_pruning(THIN_F32, 9, 22, PLAIN);
  return strcmp(plan.kernel, kernel) == 0;
}

TEST(prune_keeps_the_two_largest_magnitudes, ANYWHERE) { for_each_kernel("convert", check_pruning_with); }

typedef struct {
  test_tensor values, mask;
  thin_stored stored;
} stored_weight;

static stored_weight export_weight(const thin_packed *packed, arrangement layout) {
  stored_weight made = {
      .values = make_matrix(packed->dtype, packed->rows, 2 * divide_up(packed->columns, 4), layout),
      .mask = make_matrix(THIN_U8, packed->rows, divide_up(packed->columns, 8), layout)};
  made.stored = (thin_stored){sizeof made.stored, packed->columns, made.values.view, .mask = made.mask.view};
  CHECK_OK(thin_export(context, packed, &made.stored, NULL));
  download(&made.values);
  download(&made.mask);
  return made;
}

static thin_status import_weight(const stored_weight *from, thin_packed *packed) {
  *packed = (thin_packed){.size = sizeof *packed, .pattern = THIN_2_4};
  return PACK_WITH(thin_import, packed, &from->stored);
}

/* Decodes the stored form as docs/reference/formats.md describes it. */
static void check_stored_form(thin_dtype dtype, int64_t rows, int64_t columns, arrangement layout) {
  test_tensor weight = random_two_four(dtype, rows, columns, PLAIN);
  thin_packed packed = pack(&weight, THIN_2_4), imported;
  stored_weight stored = export_weight(&packed, layout);
  int64_t next_value = 0, mask_bytes = divide_up(columns, 8);
  for (int64_t row = 0; row < rows; row++) {
    for (int64_t column = 0; column < 8 * mask_bytes; column++) {
      bool is_kept = *byte_at(&stored.mask, row * mask_bytes + column / 8) >> column % 8 & 1;
      float value = is_kept ? get(&stored.values, next_value++) : 0;
      CHECK(value == (column < columns ? get(&weight, row * columns + column) : 0));
      if (column % 4 == 3)
        CHECK(next_value == row * stored.values.view.shape[1] + 2 * divide_up(smaller(column, columns), 4));
    }
  }
  CHECK_OK(import_weight(&stored, &imported));
  check_unpacks_to(&imported, &weight, PLAIN);
}

TEST(stored_form_is_as_documented, ANYWHERE) { for_each_weight(check_stored_form); }

PROPERTY_TEST(pack_and_stored_form_property, 8) {
  const thin_dtype dtype = draw_tested_dtype();
  const int64_t rows = draw_size(0, 140), columns = draw_size(0, 280);
  check_stored_form(dtype, rows, columns, DRAWN);
}

TEST(import_names_what_is_wrong, ANYWHERE) {
  test_tensor weight = random_two_four(THIN_F16, 6, 18, PLAIN);
  thin_packed packed = pack(&weight, THIN_2_4), imported;
  const struct {
    int byte;
    uint8_t mask;
    const char *words;
  } faults[] = {{3 * 3 + 1, 0x73, "row 3, columns 12-15 hold 3 mask bits"},
                {0, 0x31, "row 0, columns 0-3 hold 1 mask bits"},
                {5 * 3 + 2, 0x33, "row 5 has mask bits past its 18 columns"},
                {2 * 3 + 2, 0x09, "row 2 has a non-zero value past its 18 columns"}};
  for (size_t at = 0; at < COUNT_OF(faults); at++) {
    stored_weight stored = export_weight(&packed, PLAIN);
    *byte_at(&stored.mask, faults[at].byte) = faults[at].mask;
    set(&stored.values, 2 * 10 + 9, 1);
    upload(&stored.mask);
    upload(&stored.values);
    CHECK_REFUSED(import_weight(&stored, &imported), THIN_INVALID, faults[at].words);
  }
  stored_weight stored = export_weight(&packed, PLAIN);
  stored.stored.columns = 21;
  CHECK_REFUSED(thin_import(context, &stored.stored, &imported, NULL), THIN_INVALID,
                "values is [6, 10]; expected [6, 12]");
  CHECK_REFUSED(thin_export(context, &packed, &stored.stored, NULL), THIN_INVALID, "the weight has 18");
}

TEST(pack_names_the_first_bad_group_and_keeps_the_old_weight, ANYWHERE) {
  test_tensor weight = random_two_four(THIN_BF16, 300, 255, PLAIN),
              bad = random_two_four(THIN_BF16, 300, 255, TRANSPOSED);
  thin_packed packed = pack(&weight, THIN_2_4);
  const float with_nan[] = {1, NAN, -0.0F, 1e-39F};
  for (int at = 0; at < 3; at++) set(&bad, 299 * 255 + 252 + at, 1);
  upload(&bad);
  CHECK_REFUSED(thin_pack(context, &bad.view, &packed, NULL), THIN_INVALID,
                "row 299, columns 252-254 hold 3 non-zeros");
  for (int at = 0; at < 4; at++) set(&bad, 7 * 255 + 12 + at, with_nan[at]);
  upload(&bad);
  CHECK_REFUSED(thin_pack(context, &bad.view, &packed, NULL), THIN_INVALID,
                "weight is not 2:4: row 7, columns 12-15 hold 3 non-zeros");
  fill_normal(&bad, 1);
  CHECK_REFUSED(thin_pack(context, &bad.view, &packed, NULL), THIN_INVALID,
                "row 0, columns 0-3 hold 4 non-zeros");
  check_unpacks_to(&packed, &weight, PLAIN);
}

TEST(pack_keeps_nan_and_infinity, ANYWHERE) {
  test_tensor weight = make_matrix(THIN_F16, 1, 8, PLAIN);
  const float values[] = {1, NAN, -INFINITY, 2, -0.0F, 0, 0, 6e-8F};
  for (int at = 0; at < 8; at++) set(&weight, at, values[at]);
  upload(&weight);
  CHECK_OK(thin_prune(context, &weight.view, &weight.view, NULL, NULL));
  download(&weight);
  CHECK(get(&weight, 0) == 0 && isnan(get(&weight, 1)) && get(&weight, 2) == -INFINITY &&
        get(&weight, 7) > 0);
  thin_packed packed = pack(&weight, THIN_2_4);
  check_unpacks_to(&packed, &weight, PLAIN);
}

TEST(packed_size_is_nine_sixteenths_of_dense, ANYWHERE) {
  /* Asking for the size reads no data, so the shape can be past 2^31 elements. */
  thin_tensor weight = thin_matrix(device_memory(16), THIN_F16, 1 << 17, 1 << 16);
  thin_packed packed = {.size = sizeof packed, .pattern = THIN_2_4};
  CHECK_OK(thin_pack(context, &weight, &packed, NULL));
  CHECK(packed.bytes == (UINT64_C(2) << 33) / 16 * 9);
}

TEST(pack_refuses_bad_arguments, ANYWHERE) {
  test_tensor weight = random_two_four(THIN_F16, 8, 16, PLAIN);
  const thin_packed good = pack(&weight, THIN_2_4);
  thin_packed packed;
#define REFUSED_WITH(change, words) \
  (packed = good, (change),         \
   CHECK_REFUSED(thin_pack(context, &weight.view, &packed, NULL), THIN_INVALID, words))
  REFUSED_WITH(packed.pattern = 0, "0 is not a pattern");
  REFUSED_WITH(packed.bytes = 8, "and has 8");
  REFUSED_WITH(packed.data = (char *)good.data + 8, "not aligned to 16 bytes");
  REFUSED_WITH(packed.data = weight.view.data, "weight overlaps the packed weight");
  thin_tensor shifted = weight.view;
  shifted.data = (uint16_t *)shifted.data + 1;
  CHECK_REFUSED(thin_prune(context, &weight.view, &shifted, NULL, NULL), THIN_INVALID,
                "pruned overlaps weight");
  shifted.dtype = THIN_U8;
  CHECK_REFUSED(thin_pack(context, &shifted, &packed, NULL), THIN_INVALID,
                "weight is uint8; expected fp32 or fp16 or bf16");
}

TEST(pack_refuses_fp32_on_a_gpu, ON_GPU) {
  test_tensor weight = random_two_four(THIN_F32, 8, 16, PLAIN);
  thin_packed packed = {.size = sizeof packed, .pattern = THIN_2_4};
  CHECK_REFUSED(thin_pack(context, &weight.view, &packed, NULL), THIN_UNSUPPORTED, "fp16 or bf16");
}
