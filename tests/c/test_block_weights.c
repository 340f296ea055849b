/* Block weights through prune, pack, the stored form and linear. */
#include <inttypes.h>

#include "support/device_memory.h"
#include "tensors.h"

static void prune(const test_tensor *from, const test_tensor *to, thin_pattern pattern, double sparsity) {
  const thin_prune_options options = {sizeof options, pattern, .sparsity = sparsity};
  thin_plan plan = {.size = sizeof plan};
  CHECK_OK(
      thin_prune(context, &from->view, &to->view, &options, &(thin_call){sizeof(thin_call), .plan = &plan}));
  test_tensor workspace;
  const thin_call call = call_for_plan(&plan, &workspace);
  CHECK_OK(thin_prune(context, &from->view, &to->view, &options, &call));
  download(&workspace);
  download(to);
}

static test_tensor random_blocks(thin_dtype dtype, int64_t rows, int64_t columns, thin_pattern pattern,
                                 arrangement how) {
  test_tensor weight = make_matrix(dtype, rows, columns, how);
  fill_normal(&weight, 1);
  prune(&weight, &weight, pattern, 0.3);
  return weight;
}

static thin_packed pack_blocks(const test_tensor *weight, thin_pattern pattern) {
  thin_packed packed = {.size = sizeof packed, .pattern = pattern};
  CHECK_OK(thin_pack(context, &weight->view, &packed, NULL));
  packed.data = device_memory(packed.bytes);
  CHECK_OK(device_fill(context, packed.data, 0xFF, packed.bytes));
  CHECK_OK(thin_pack(context, &weight->view, &packed, NULL));
  return packed;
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
      CHECK(get(&pruned, at) == expected || (isnan(expected) && isnan(get(&pruned, at))));
    }
  }
}

TEST(block_weights_survive_the_stored_form, ANYWHERE) {
  for (int turn = 0; turn < ARRANGEMENTS; turn++) {
    const thin_pattern pattern = (thin_pattern)(16 << turn % 3);
    const thin_dtype dtype = (thin_dtype)(THIN_F32 + turn / 2);
    const int64_t rows = 70, columns = 97;
    const test_tensor weight = random_blocks(dtype, rows, columns, pattern, (arrangement)turn);
    const thin_packed packed = pack_blocks(&weight, pattern);
    const test_tensor values =
        make_tensor(dtype, 3, (int64_t[]){packed.blocks, pattern, pattern}, (arrangement)turn);
    const test_tensor mask =
        make_matrix(THIN_U8, divide_up(rows, pattern), divide_up(columns, pattern), (arrangement)turn);
    CHECK(packed.blocks == mask.count - llround(0.3 * (double)mask.count));
    thin_stored stored = {sizeof stored, columns, values.view, mask.view, .rows = rows};
    CHECK_OK(thin_export(context, &packed, &stored, NULL));
    download(&values);
    download(&mask);
    for (int64_t number = 0, at = 0; number < mask.count; number++) {
      for (int64_t each = 0; *(uint8_t *)element_at(&mask, number) && each < (int64_t)pattern * pattern;
           each++) {
        int64_t row = number / mask.view.shape[1] * pattern + each / pattern,
                column = number % mask.view.shape[1] * pattern + each % pattern;
        CHECK(get(&values, at++) ==
              (row < rows && column < columns ? get(&weight, row * columns + column) : 0));
      }
    }

    thin_packed again = {
        .size = sizeof again, .pattern = pattern, .data = device_memory(packed.bytes), .bytes = packed.bytes};
    const test_tensor unpacked = make_matrix(dtype, rows, columns, (arrangement)turn);
    CHECK_OK(thin_import(context, &stored, &again, NULL));
    stored.values.shape[0]--;
    CHECK_REFUSED(thin_import(context, &stored, &again, NULL), THIN_INVALID, "the mask keeps");
    again.bytes--;
    CHECK_REFUSED(thin_pack(context, &weight.view, &again, NULL), THIN_INVALID, "the packed weight needs");
    again.bytes++;
    CHECK_OK(thin_unpack(context, &again, &unpacked.view, NULL));
    download(&unpacked);
    for (int64_t at = 0; at < weight.count; at++) CHECK(get(&unpacked, at) == get(&weight, at));
  }
}

TEST(block_weights_refuse_the_fields_of_8_bit_ones, ANYWHERE) {
  const test_tensor weight = random_blocks(THIN_F16, 16, 16, THIN_BLOCK16, PLAIN);
  const test_tensor values = make_tensor(THIN_F16, 3, (int64_t[]){1, 16, 16}, PLAIN);
  const test_tensor mask = make_matrix(THIN_U8, 1, 1, PLAIN), scale = make_vector(THIN_F32, 16, PLAIN);
  const thin_stored stored = {sizeof stored, 16, values.view, mask.view, 16, scale.view};
  thin_packed packed = pack_blocks(&weight, THIN_BLOCK16);
  CHECK_REFUSED(thin_import(context, &stored, &packed, NULL), THIN_INVALID, "a scale goes with 8-bit");
  CHECK_REFUSED(thin_export(context, &packed, &stored, NULL), THIN_INVALID, "a scale goes with 8-bit");
  packed.quantizes_x = 1;
  CHECK_REFUSED(thin_pack(context, &weight.view, &packed, NULL), THIN_INVALID, "needs an 8-bit weight");
  check_untouched(&values);
}

TEST(block_weights_of_a_gpu_are_refused_by_the_cpu, ON_GPU) {
  const test_tensor weight = random_blocks(THIN_F16, 16, 16, THIN_BLOCK16, PLAIN);
  const thin_packed packed = pack_blocks(&weight, THIN_BLOCK16);
  const thin_tensor on_host = thin_matrix(host_memory(sizeof(uint16_t[16][16])), THIN_F16, 16, 16);
  thin_context *cpu;
  CHECK_OK(thin_context_create(&(thin_context_options){sizeof(thin_context_options), .threads = 1}, &cpu));
  const thin_status status = thin_unpack(cpu, &packed, &on_host, NULL);
  thin_context_destroy(cpu);
  CHECK_REFUSED(status, THIN_INVALID, "another kind of device");
}

static bool check_layer(const char *kernel, int turn, int64_t rows, int64_t columns, int64_t tokens) {
  const thin_pattern pattern = (thin_pattern)(16 << turn % 4);
  const thin_dtype dtype = strstr(kernel, "fp32") ? THIN_F32 : tested_dtype(turn % (on_gpu() ? 2 : 3));
  describe_case("%s, %s, block %d, %" PRId64 " tokens", kernel, dtype_name(dtype), pattern, tokens);
  const test_tensor weight = random_blocks(dtype, rows, columns, pattern, PLAIN),
                    x = make_matrix(dtype, tokens, columns, SLICED);
  const test_tensor bias = make_vector(dtype, rows, ODD),
                    y = make_matrix(dtype, tokens, rows, turn == 1 ? TRANSPOSED : SLICED);
  fill_normal(&x, 1);
  fill_normal(&bias, 1);
  const thin_packed packed = pack_blocks(&weight, pattern);
  const thin_linear_options options = {sizeof options, &bias.view, .activation = (thin_activation)turn};
  thin_plan plan = {.size = sizeof plan};
  thin_call call = {sizeof call, .kernel = kernel, .plan = &plan};
  if (thin_linear(context, &x.view, &packed, &y.view, &options, &call) == THIN_UNSUPPORTED) return false;
  test_tensor workspace;
  call = call_for_plan(&plan, &workspace);
  call.kernel = kernel;
  CHECK_OK(thin_linear(context, &x.view, &packed, &y.view, &options, &call));
  download(&y);
  const double *w = as_doubles(&weight), *inputs = as_doubles(&x);
  for (int64_t at = 0; at < y.count; at++) {
    double sum = get(&bias, at % rows), magnitude = fabs(sum);
    for (int64_t k = 0; k < columns; k++) {
      double term = w[at % rows * columns + k] * inputs[at / rows * columns + k];
      sum += term, magnitude += fabs(term);
    }
    CHECK(error_share(get(&y, at), sum, magnitude, options.activation, dtype) <= 1);
  }
  return true;
}

static int check_layers(const char *kernel) {
  if (strstr(kernel, "patches")) return 1; /* its output is packed */
  return check_layer(kernel, 0, 50, 88, 1) + check_layer(kernel, 1, 70, 72, 17) +
         check_layer(kernel, 2, 72, 136, 16) + check_layer(kernel, 3, 130, 136, 3) +
         check_layer(kernel, 4, 1, 30, 33) + check_layer(kernel, 5, 40, 99, 0);
}

TEST(block_linear_kernels_on_ragged_weights, ANYWHERE) { for_each_kernel("block_matmul", check_layers); }
