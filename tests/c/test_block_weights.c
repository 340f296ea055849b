/* Block weights through prune, pack, the stored form and linear. */
#include "draws.h"
#include "linear_layers.h"
#include "planned_call.h"
#include "weights.h"

static void prune(const test_tensor *from, const test_tensor *to, thin_pattern pattern, double sparsity) {
  const thin_prune_options options = {sizeof options, pattern, .sparsity = sparsity};
  CHECK_OK(PLAN_AND_RUN(NULL, thin_prune, context, &from->view, &to->view, &options));
  download(to);
}

static test_tensor random_blocks(thin_dtype dtype, int64_t rows, int64_t columns, thin_pattern pattern,
                                 arrangement how) {
  test_tensor weight = make_matrix(dtype, rows, columns, how);
  fill_normal(&weight, 2 / sqrtf((float)columns)); /* results near 1, where activations curve */
  prune(&weight, &weight, pattern, 0.3);
  return weight;
}

TEST(block_prune_keeps_the_highest_norms, ANYWHERE) {
  /* The third block of each row is half as wide. NaN is highest, and the earlier of the two 2s wins. */
  static const float values[] = {2, 1, 2.5F, NAN, -2, 9};
  static const int ranks[] = {2, 5, 4, 0, 3, 1};
  for (int kept = 0; kept <= 6; kept++) {
    const thin_dtype dtype = (thin_dtype)(THIN_F32 + kept % 3);
    test_tensor weight = make_matrix(dtype, 32, 40, (arrangement)(kept % ARRANGEMENTS)),
                pruned = make_matrix(dtype, 32, 40, ODD);
    for (int at = 0; at < weight.count; at++) set(&weight, at, values[at / 640 * 3 + at % 40 / 16]);
    upload(&weight);
    prune(&weight, &pruned, THIN_BLOCK16, 1 - kept / 6.0);
    for (int at = 0; at < weight.count; at++) {
      float expected = ranks[at / 640 * 3 + at % 40 / 16] < kept ? get(&weight, at) : 0;
      CHECK(is_same(get(&pruned, at), expected));
    }
  }
}

static void check_stored_form(thin_pattern pattern, thin_dtype dtype, int64_t rows, int64_t columns,
                              arrangement how) {
  const test_tensor weight = random_blocks(dtype, rows, columns, pattern, how);
  const thin_packed packed = pack(&weight, pattern);
  const test_tensor values = make_tensor(dtype, 3, (int64_t[]){packed.blocks, pattern, pattern}, how);
  const test_tensor mask = make_matrix(THIN_U8, divide_up(rows, pattern), divide_up(columns, pattern), how);
  CHECK(packed.blocks == mask.count - llround(0.3 * (double)mask.count));
  thin_stored stored = {sizeof stored, columns, values.view, mask.view, .rows = rows};
  CHECK_OK(thin_export(context, &packed, &stored, NULL));
  download(&values);
  download(&mask);
  for (int64_t number = 0, at = 0; number < mask.count; number++) {
    for (int64_t each = 0; *byte_at(&mask, number) && each < (int64_t)pattern * pattern; each++) {
      int64_t row = number / mask.view.shape[1] * pattern + each / pattern,
              column = number % mask.view.shape[1] * pattern + each % pattern;
      CHECK(get(&values, at++) ==
            (row < rows && column < columns ? get(&weight, row * columns + column) : 0));
    }
  }

  thin_packed again = {.size = sizeof again,
                       .pattern = pattern,
                       .data = descriptor_memory(packed.bytes),
                       .bytes = packed.bytes};
  CHECK_OK(thin_import(context, &stored, &again, NULL));
  stored.values.shape[0]--;
  CHECK_REFUSED(thin_import(context, &stored, &again, NULL), THIN_INVALID, "the mask keeps");
  again.bytes--;
  CHECK_REFUSED(thin_pack(context, &weight.view, &again, NULL), THIN_INVALID, "the packed weight needs");
  again.bytes++;
  check_unpacks_to(&again, &weight, how);
}

TEST(block_weights_survive_the_stored_form, ANYWHERE) {
  for (int turn = 0; turn < ARRANGEMENTS; turn++)
    check_stored_form((thin_pattern)(16 << turn % 3), (thin_dtype)(THIN_F32 + turn / 2), 70, 97,
                      (arrangement)turn);
}

TEST(block_weights_refuse_the_fields_of_8_bit_ones, ANYWHERE) {
  const test_tensor weight = random_blocks(THIN_F16, 16, 16, THIN_BLOCK16, PLAIN);
  const test_tensor values = make_tensor(THIN_F16, 3, (int64_t[]){1, 16, 16}, PLAIN);
  const test_tensor mask = make_matrix(THIN_U8, 1, 1, PLAIN), scale = make_vector(THIN_F32, 16, PLAIN);
  const thin_stored stored = {sizeof stored, 16, values.view, mask.view, 16, scale.view};
  thin_packed packed = pack(&weight, THIN_BLOCK16);
  CHECK_REFUSED(thin_import(context, &stored, &packed, NULL), THIN_INVALID, "a scale goes with 8-bit");
  CHECK_REFUSED(thin_export(context, &packed, &stored, NULL), THIN_INVALID, "a scale goes with 8-bit");
  packed.quantizes_x = 1;
  CHECK_REFUSED(thin_pack(context, &weight.view, &packed, NULL), THIN_INVALID, "needs an 8-bit weight");
  check_untouched(&values);
}

TEST(block_weights_of_a_gpu_are_refused_by_the_cpu, ON_GPU) {
  const test_tensor weight = random_blocks(THIN_F16, 16, 16, THIN_BLOCK16, PLAIN);
  const thin_packed packed = pack(&weight, THIN_BLOCK16);
  const thin_tensor on_host = thin_matrix(host_memory(sizeof(uint16_t[16][16])), THIN_F16, 16, 16);
  thin_context *cpu;
  CHECK_OK(thin_context_create(&(thin_context_options){sizeof(thin_context_options), .threads = 1}, &cpu));
  const thin_status status = thin_unpack(cpu, &packed, &on_host, NULL);
  thin_context_destroy(cpu);
  CHECK_REFUSED(status, THIN_INVALID, "another kind of device");
}

PROPERTY_TEST(block_pack_and_stored_form_property, 6) {
  const thin_pattern pattern = draw_block_pattern();
  const int64_t rows = draw_size(1, 150), columns = draw_size(1, 150);
  check_stored_form(pattern, draw_float_dtype(), rows, columns, DRAWN);
}

static bool check_case(linear_case shape, thin_pattern pattern, thin_dtype dtype, const char *kernel) {
  const test_tensor weight = random_blocks(dtype, shape.rows, shape.columns, pattern, PLAIN);
  return check_layer(layer_of(shape, &weight, pattern), kernel);
}

static int check_layers(const char *kernel) {
  if (strstr(kernel, "patches")) return 1; /* its output is packed */
  static const linear_case cases[] = {
      {50, 88, 1, SLICED, SLICED, true, THIN_IDENTITY}, {70, 72, 17, SLICED, TRANSPOSED, true, THIN_RELU},
      {72, 136, 16, SLICED, SLICED, true, THIN_GELU},   {130, 136, 3, SLICED, SLICED, true, THIN_GELU_TANH},
      {1, 30, 33, SLICED, SLICED, true, THIN_SILU},     {40, 99, 0, SLICED, SLICED, true, THIN_SQUARED_RELU}};
  int accepted = 0;
  for (int at = 0; at < (int)COUNT_OF(cases); at++) {
    const thin_dtype dtype = strstr(kernel, "fp32") ? THIN_F32 : tested_dtype(at % tested_dtypes());
    accepted += check_case(cases[at], (thin_pattern)(16 << at % 4), dtype, kernel);
  }
  return accepted;
}

TEST(block_linear_kernels_on_ragged_weights, ANYWHERE) { for_each_kernel("block_matmul", check_layers); }

PROPERTY_TEST(block_linear_property, 8) {
  linear_case shape = draw_linear_case();
  shape.rows = larger(shape.rows, 1); /* a block weight cannot be empty */
  shape.columns = larger(shape.columns, 1);
  const thin_pattern pattern = draw_block_pattern();
  check_case(shape, pattern, draw_float_dtype(), NULL);
}
