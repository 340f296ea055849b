/* Stacks of experts and thin_grouped_linear, with every kind of 2:4 weight. */
#include <inttypes.h>

#include "draws.h"
#include "linear_layers.h"
#include "planned_call.h"
#include "weights.h"

typedef struct {
  layer all; /* as if the experts were one weight */
  int64_t experts, rows;
  bool is_gated;
  thin_packed stack;
  test_tensor offsets, y;
} product;

static thin_status pack_stack(const thin_context *on, const layer *all, thin_packed *stack,
                              const thin_call *call) {
  if (!all->packed.value_dtype) return thin_pack(on, &all->weight.view, stack, call);
  return thin_pack_quantized(on, &all->weight.view, &all->scale.view, stack, call);
}

static thin_packed blank_stack(const layer *all, int64_t experts) {
  const thin_packed *like = &all->packed;
  return (thin_packed){sizeof *like,
                       THIN_2_4,
                       like->dtype,
                       .quantizes_x = like->quantizes_x,
                       .group_size = like->group_size,
                       .experts = experts};
}

/* The shape's rows are those of one expert. */
static product make_product(linear_case shape, layer_kind kind, bool is_gated, const int32_t *offsets,
                            int64_t experts) {
  product made = {.experts = experts, .rows = shape.rows, .is_gated = is_gated};
  shape.rows *= experts;
  made.all = layer_of_kind(shape, kind);
  made.stack = blank_stack(&made.all, experts);
  CHECK_OK(PACK_WITH(pack_stack, &made.stack, &made.all));
  made.offsets = make_vector(THIN_I32, experts, PLAIN);
  for (int64_t at = 0; at < experts; at++) *(int32_t *)element_at(&made.offsets, at) = offsets[at];
  upload(&made.offsets);
  made.y = make_matrix(kind.dtype, shape.tokens, made.rows >> is_gated, shape.y_layout);
  return made;
}

static thin_status call_product(const product *p, const thin_call *call) {
  const layer *all = &p->all;
  thin_tensor bias = thin_matrix(all->bias.view.data, all->bias.view.dtype, p->experts, p->rows);
  bias.strides[1] = all->bias.view.strides[0];
  bias.strides[0] = p->rows * bias.strides[1];
  const thin_grouped_options options = {sizeof options, all->shape.has_bias ? &bias : NULL,
                                        all->shape.activation, p->is_gated,
                                        all->mode == READY_X ? &all->x_scale.view : NULL};
  return thin_grouped_linear(context, &all->x.view, &p->stack, &p->offsets.view, &p->y.view, &options, call);
}

/* Only the mirror follows. */
static void keep_rows(test_tensor *tensor, int64_t first, int64_t count) {
  if (!tensor->view.rank) return;
  tensor->start += first * tensor->view.strides[0];
  tensor->view.shape[0] = count;
  tensor->count = count * (tensor->view.rank == 2 ? tensor->view.shape[1] : 1);
}

static void check_expert(const product *p, int64_t expert, int64_t begin, int64_t end) {
  layer own = p->all;
  own.shape.rows = p->rows;
  own.shape.tokens = end - begin;
  own.y.count = own.shape.tokens * p->rows;
  keep_rows(&own.weight, expert * p->rows, p->rows);
  keep_rows(&own.scale, expert * p->rows, p->rows);
  keep_rows(&own.bias, expert * p->rows, p->rows);
  keep_rows(&own.x, begin, end - begin);
  keep_rows(&own.x_scale, begin, end - begin);
  const exact_result *exact = exact_results(&own);
  const int64_t outputs = p->y.view.shape[1];
  for (int64_t at = begin * outputs; at < end * outputs; at++) {
    const exact_result *first = &exact[(at / outputs - begin) * p->rows + at % outputs],
                       *up = first + outputs;
    const double got = get(&p->y, at);
    const double share =
        p->is_gated ? gated_error_share(got, first->sum, first->magnitude, up->sum, up->magnitude,
                                        own.shape.activation, own.packed.dtype)
                    : error_share(got, first->sum, first->magnitude, own.shape.activation, own.packed.dtype);
    if (!(share <= 1)) {
      FAIL_TEST("y[%" PRId64 ", %" PRId64 "], of expert %" PRId64 ", is %.9g, %.3g bounds away", at / outputs,
                at % outputs, expert, got, share);
    }
  }
}

static bool check_product(product p, const char *kernel) {
  const linear_case *shape = &p.all.shape;
  describe_case("%" PRId64 " %s experts of %s in mode %d, %" PRId64 " x %" PRId64 ", %" PRId64 " tokens",
                p.experts, p.is_gated ? "gated" : "plain", dtype_name(p.all.weight.view.dtype), p.all.mode,
                p.rows, shape->columns, shape->tokens);
  const bool ran = was_accepted(kernel, PLAN_AND_RUN(kernel, call_product, &p));
  if (ran) {
    download(&p.y);
    int64_t begin = 0;
    for (int64_t expert = 0; expert < p.experts; expert++) {
      const int64_t end = smaller(*(int32_t *)element_at(&p.offsets, expert), shape->tokens);
      if (end > begin) check_expert(&p, expert, begin, end);
      begin = larger(begin, end);
    }
    for (int64_t at = begin * p.y.view.shape[1]; at < p.y.count; at++) CHECK(get(&p.y, at) == 0);
  }
  free_test_memory();
  return ran;
}

/* Runs of any length, which may end before or after the last token. Some offsets are nonsense. */
static const int32_t *draw_offsets(int64_t experts, int64_t tokens) {
  static const int32_t nonsense[] = {-1, 0, INT32_MIN, INT32_MAX, 1 << 30};
  int32_t *offsets = host_memory((size_t)experts * sizeof *offsets);
  for (int64_t at = 0, end = 0; at < experts; at++) {
    if (!one_in(3)) end += draw_between(0, 1 + 3 * tokens / experts);
    offsets[at] =
        draw_oddity() && one_in(experts) ? nonsense[random_below(&seed, COUNT_OF(nonsense))] : (int32_t)end;
  }
  return offsets;
}

PROPERTY_TEST(grouped_linear_property, 12) {
  const layer_kind kind = draw_layer_kind();
  const bool is_gated = one_in(3);
  linear_case shape = draw_linear_case();
  const int64_t experts = draw_between(1, 6);
  if (is_gated) shape.rows = 128 * draw_between(0, 2);
  shape.columns = smaller(shape.columns, 300);
  CHECK(
      check_product(make_product(shape, kind, is_gated, draw_offsets(experts, shape.tokens), experts), NULL));
}

/* Runs end at and beside a tile and take each of its widths, and the last tokens have no expert. */
static int check_seams(const char *kernel, layer_kind kind) {
  int64_t rows, tokens;
  tile_of(kernel, &rows, &tokens);
  const int32_t tile = (int32_t)tokens, half = tile / 2;
  const int32_t many[] = {tile + 1, tile + 1, 2 * tile + 1, 3 * tile - 15, 3 * tile - 12},
                few[] = {0, 1, half + 3};
  const linear_case wide = {rows + 8, 72, many[4] + 2, TIGHT, PLAIN, true, THIN_IDENTITY},
                    gated = {128, 264, few[2], TIGHT, PLAIN, true, THIN_SILU};
  check_product(make_product(gated, kind, true, few, COUNT_OF(few)), kernel);
  return check_product(make_product(wide, kind, false, many, COUNT_OF(many)), kernel);
}

static int check_16_bit_seams(const char *kernel) {
  return check_seams(kernel, (layer_kind){0, THIN_BF16, .mode = WIDE_X});
}

static int check_w8_seams(const char *kernel) {
  return check_seams(kernel, (layer_kind){THIN_I8, THIN_F16, .mode = WIDE_X});
}

static int check_w8a8_seams(const char *kernel) {
  return check_seams(
      kernel, (layer_kind){is_for_fp8_alone(kernel) ? THIN_F8_E4M3 : THIN_I8, THIN_BF16, .mode = READY_X});
}

static int check_w4_seams(const char *kernel) {
  return check_seams(kernel, (layer_kind){THIN_I4, THIN_F16, WIDE_X, 32});
}

TEST(grouped_kernels_at_their_seams, ANYWHERE) {
  for_each_kernel("grouped_linear", check_16_bit_seams);
  for_each_kernel("grouped_linear_w8", check_w8_seams);
  for_each_kernel("grouped_linear_w8a8", check_w8a8_seams);
  for_each_kernel("grouped_linear_w4", check_w4_seams);
}

/* More experts than a scheduler reads at once, and on a card with few SMs more tiles than it lists. */
TEST(grouped_linear_with_many_experts, ANYWHERE) {
  enum { EXPERTS = 300 };
  int32_t offsets[EXPERTS];
  for (int at = 0; at < EXPERTS; at++) offsets[at] = at == 130 ? -5 : (at + 7) / 15;
  const linear_case shape = {8, 8, on_gpu() ? 40000 : 30, PLAIN, PLAIN, true, THIN_RELU};
  CHECK(check_product(make_product(shape, (layer_kind){0, THIN_F16, .mode = WIDE_X}, false, offsets, EXPERTS),
                      NULL));
}

/* Through the stored form and back, the values stay as they were. */
PROPERTY_TEST(grouped_pack_property, 4) {
  const int64_t experts = draw_between(1, 4), rows = experts * draw_size(0, 70), columns = draw_size(0, 140);
  const layer all = layer_of_kind((linear_case){rows, columns, .tokens = 0}, draw_layer_kind());
  thin_packed stack = blank_stack(&all, experts), again = stack;
  CHECK_OK(PACK_WITH(pack_stack, &stack, &all));
  const thin_dtype dtype = all.weight.view.dtype;
  const int64_t groups = divide_up(columns, 4);
  const test_tensor values = stack.group_size ? make_matrix(THIN_U8, rows, groups, PLAIN)
                                              : make_matrix(dtype, rows, 2 * groups, PLAIN),
                    mask = make_matrix(THIN_U8, rows, divide_up(columns, 8), PLAIN),
                    back = make_matrix(dtype, rows, columns, PLAIN);
  const thin_tensor *given = &all.scale.view;
  const test_tensor scale =
      given->rank ? make_tensor(given->dtype, given->rank, given->shape, PLAIN) : all.scale;
  const thin_stored stored = {sizeof stored, columns, values.view, mask.view, .scale = scale.view};
  CHECK_OK(thin_export(context, &stack, &stored, NULL));
  CHECK_OK(PACK_WITH(thin_import, &again, &stored));
  CHECK_OK(thin_unpack(context, &again, &back.view, NULL));
  download(&back);
  for (int64_t at = 0; at < back.count; at++) {
    CHECK(stack.value_dtype
              ? !((*byte_at(&back, at) ^ *byte_at(&all.weight, at)) & (*byte_at(&back, at) ? 0xFF : 0x7F))
              : get(&back, at) == get(&all.weight, at));
  }
  if (given->rank) download(&scale);
  for (int64_t at = 0; at < scale.count; at++) CHECK(get(&scale, at) == get(&all.scale, at));
}

TEST(grouped_calls_refuse_bad_arguments_and_write_nothing, ANYWHERE) {
  const linear_case shape = {72, 32, 4, PLAIN, PLAIN, true, THIN_IDENTITY};
  const product good =
      make_product(shape, (layer_kind){0, THIN_F16, .mode = WIDE_X}, false, (int32_t[]){1, 2, 4}, 3);
  product p;
#define REFUSED_WITH(change, status, words) \
  (p = good, (change), CHECK_REFUSED(call_product(&p, NULL), status, words))
  REFUSED_WITH(p.stack = p.all.packed, THIN_INVALID, "expected a stack");
  REFUSED_WITH(p.stack.experts = 5, THIN_INVALID, "was not filled in");
  REFUSED_WITH(p.stack.bytes--, THIN_INVALID, "needs");
  REFUSED_WITH(p.offsets.view.shape[0] = 2, THIN_INVALID, "offsets is [2]; expected [3]");
  REFUSED_WITH(p.offsets.view.dtype = THIN_F32, THIN_INVALID, "offsets is fp32");
  REFUSED_WITH(p.offsets.view.data = p.y.view.data, THIN_INVALID, "y overlaps offsets");
  REFUSED_WITH(p.experts = 2, THIN_INVALID, "bias is [2, 72]; expected [3, 72]");
  REFUSED_WITH(p.is_gated = true, THIN_UNSUPPORTED, "each need a multiple of 64");
  CHECK_REFUSED(thin_linear(context, &good.all.x.view, &good.stack, &good.all.y.view, NULL, NULL),
                THIN_INVALID, "is a stack");
  check_untouched(&good.y);
  check_untouched(&good.all.y);

  const test_tensor *weight = &good.all.weight, memory = make_bytes(good.stack.bytes, 0);
  thin_packed stack = blank_stack(&good.all, 5);
  CHECK_REFUSED(thin_pack(context, &weight->view, &stack, NULL), THIN_INVALID,
                "216 rows cannot be shared by 5");
  stack.experts = 4097;
  CHECK_REFUSED(thin_pack(context, &weight->view, &stack, NULL), THIN_UNSUPPORTED, "expected 1 to 4096");
  stack = (thin_packed){sizeof stack, THIN_BLOCK16, .experts = 3};
  CHECK_REFUSED(thin_pack(context, &weight->view, &stack, NULL), THIN_UNSUPPORTED,
                "must have the 2:4 pattern");
  for (int at = 0; at < 3; at++) set(weight, (2 * 72 + 5) * 32 + 8 + at, 1);
  upload(weight);
  stack = good.stack;
  stack.data = memory.view.data;
  CHECK_REFUSED(thin_pack(context, &weight->view, &stack, NULL), THIN_INVALID,
                "expert 2: weight is not 2:4: row 5, columns 8-11");
  check_untouched(&memory);
}
