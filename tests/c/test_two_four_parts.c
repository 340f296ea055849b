/* thin_joined_linear and thin_gated_linear, with every kind of 2:4 weight. */
#include <inttypes.h>

#include "cuda/host/device.h"
#include "draws.h"
#include "linear_layers.h"
#include "planned_call.h"
#include "two_four/gpu/hopper/params.h"
#include "weights.h"

typedef struct {
  layer parts[THIN_MAX_PARTS]; /* all have the first one's x */
  size_t count;
  bool is_gated;
  test_tensor y;
} product;

/* The second part has a bias only if the others have none. */
static product make_product(linear_case shape, const int64_t *rows, size_t count, bool is_gated,
                            layer_kind kind) {
  product made = {.count = count, .is_gated = is_gated};
  int64_t outputs = 0;
  for (size_t at = 0; at < count; at++) {
    linear_case own = shape;
    own.rows = rows[at];
    own.has_bias ^= at == 1;
    made.parts[at] = layer_of_kind(own, kind);
    made.parts[at].x = made.parts[0].x;
    made.parts[at].x_scale = made.parts[0].x_scale;
    outputs += rows[at];
  }
  made.y = make_matrix(kind.dtype, shape.tokens, is_gated ? rows[0] : outputs, shape.y_layout);
  return made;
}

static thin_status call_product(const product *p, const thin_call *call) {
  thin_linear_part parts[THIN_MAX_PARTS];
  for (size_t at = 0; at < p->count; at++) {
    const layer *l = &p->parts[at];
    parts[at] = (thin_linear_part){&l->packed, l->shape.has_bias ? &l->bias.view : NULL};
  }
  const layer *first = &p->parts[0];
  const thin_linear_options options = {sizeof options, .activation = first->shape.activation,
                                       .x_scale = first->mode == READY_X ? &first->x_scale.view : NULL};
  return p->is_gated
             ? thin_gated_linear(context, &first->x.view, &parts[0], &parts[1], &p->y.view, &options, call)
             : thin_joined_linear(context, &first->x.view, parts, p->count, &p->y.view, &options, call);
}

static void check_results(const product *p) {
  const int64_t outputs = p->y.view.shape[1];
  const exact_result *up = p->is_gated ? exact_results(&p->parts[1]) : NULL;
  for (int64_t part = 0, first = 0; first < outputs; first += p->parts[part++].shape.rows) {
    const layer *l = &p->parts[part];
    const exact_result *own = exact_results(l);
    for (int64_t at = 0; at < l->y.count; at++) {
      const int64_t token = at / l->shape.rows, column = first + at % l->shape.rows;
      const double got = get(&p->y, token * outputs + column);
      const double share =
          up ? gated_error_share(got, own[at].sum, own[at].magnitude, up[at].sum, up[at].magnitude,
                                 l->shape.activation, l->packed.dtype)
             : error_share(got, own[at].sum, own[at].magnitude, l->shape.activation, l->packed.dtype);
      if (!(share <= 1))
        FAIL_TEST("y[%" PRId64 ", %" PRId64 "] is %.9g, %.3g bounds away", token, column, got, share);
    }
  }
}

static bool check_product(product p, const char *kernel) {
  const layer *first = &p.parts[0];
  describe_case("%zu %s parts of %s in mode %d, the first %" PRId64 " x %" PRId64 ", %" PRId64 " tokens",
                p.count, p.is_gated ? "gated" : "joined", dtype_name(first->weight.view.dtype), first->mode,
                first->shape.rows, first->shape.columns, first->shape.tokens);
  const bool ran = was_accepted(kernel, PLAN_AND_RUN(kernel, call_product, &p));
  if (ran) {
    download(&p.y);
    check_results(&p);
  }
  free_test_memory();
  return ran;
}

PROPERTY_TEST(linear_parts_property, 12) {
  const layer_kind kind = draw_layer_kind();
  linear_case shape = draw_linear_case();
  const bool is_gated = one_in(2);
  const size_t count = is_gated ? 2 : (size_t)draw_between(1, THIN_MAX_PARTS);
  int64_t rows[THIN_MAX_PARTS];
  for (size_t at = 0; at < count; at++)
    rows[at] = is_gated || at + 1 == count ? shape.rows : 64 * draw_between(0, 2);
  shape.tokens = smaller(shape.tokens, 150);
  CHECK(check_product(make_product(shape, rows, count, is_gated, kind), NULL));
}

/* A wave of whole tiles, and then one that is cut into low ones, for each height that those can have. */
static void check_low_tiles(const char *kernel, layer_kind kind, int64_t tile_rows) {
  const int64_t blocks = context->cuda->sm_count;
  const linear_case shape = {0, 72, 2, TIGHT, PLAIN, true, THIN_RELU};
  for (int64_t low = 64; low < tile_rows; low += 64) {
    const int64_t rows = blocks * (tile_rows + low) - 24;
    const bool is_gated = tile_rows == 256 && low == 128;
    const int64_t parts[] = {is_gated ? rows / 2 : 64, is_gated ? rows / 2 : rows - 64};
    CHECK(check_product(make_product(shape, parts, 2, is_gated, kind), kernel));
  }
}

/* Parts end inside a tile, and gate's last tile is short. */
static int check_seams(const char *kernel, layer_kind kind) {
  int64_t rows, tokens;
  tile_of(kernel, &rows, &tokens);
  const int64_t splits = splits_of(kernel), gated_rows = rows / 2 + 8;
  if (strstr(kernel, "sm90") && splits == 1 && SM90_CUTS(rows, tokens)) check_low_tiles(kernel, kind, rows);
  const linear_case shape = {0, 128 * splits - 8, tokens > 64 ? 19 : 3, TIGHT, PLAIN, true, THIN_SILU};
  check_product(make_product(shape, (int64_t[]){gated_rows, gated_rows}, 2, true, kind), kernel);
  return check_product(make_product(shape, (int64_t[]){64, 128, 9}, 3, false, kind), kernel);
}

static int check_16_bit_seams(const char *kernel) {
  return check_seams(kernel, (layer_kind){0, THIN_BF16, .mode = WIDE_X});
}

static int check_w8_seams(const char *kernel) {
  return check_seams(kernel, (layer_kind){THIN_F8_E4M3, THIN_F16, .mode = WIDE_X});
}

static int check_w8a8_seams(const char *kernel) {
  return check_seams(
      kernel, (layer_kind){is_for_fp8_alone(kernel) ? THIN_F8_E4M3 : THIN_I8, THIN_BF16, .mode = ROUNDED_X});
}

static int check_w4_seams(const char *kernel) {
  return check_seams(kernel, (layer_kind){THIN_I4, THIN_BF16, WIDE_X, 64});
}

TEST(linear_kernels_with_parts, ANYWHERE) {
  for_each_kernel("linear", check_16_bit_seams);
  for_each_kernel("linear_w8", check_w8_seams);
  for_each_kernel("linear_w8a8", check_w8a8_seams);
  for_each_kernel("linear_w4", check_w4_seams);
}

/* Only some tiles can hold gate and up, and one of them must suit any number of tokens. */
TEST(linear_gated_at_many_tokens, ANYWHERE) {
  const int64_t rows = on_real_gpu() ? 1100 : 72;
  const linear_case shape = {0, 64, on_real_gpu() ? 1500 : 210, PLAIN, PLAIN, false, THIN_GELU};
  const layer_kind kinds[] = {{0, THIN_F16, .mode = WIDE_X},
                              {THIN_I8, THIN_F16, .mode = WIDE_X},
                              {THIN_I8, THIN_F16, .mode = READY_X},
                              {THIN_I4, THIN_F16, WIDE_X, 128}};
  for (size_t at = 0; at < COUNT_OF(kinds); at++)
    CHECK(check_product(make_product(shape, (int64_t[]){rows, rows}, 2, true, kinds[at]), NULL));
}

TEST(linear_parts_refuse_bad_arguments_and_write_nothing, ANYWHERE) {
  const linear_case shape = {0, 32, 4, PLAIN, PLAIN, true, THIN_IDENTITY};
  const layer_kind kind = {0, THIN_F16, .mode = WIDE_X};
  const product good = make_product(shape, (int64_t[]){64, 64, 8}, 3, false, kind);
  const test_tensor narrow = random_two_four(THIN_F16, 64, 16, PLAIN),
                    other = random_two_four(THIN_BF16, 64, 32, PLAIN);
  product p;
#define REFUSED_WITH(change, status, words) \
  (p = good, (change), CHECK_REFUSED(call_product(&p, NULL), status, words))
  REFUSED_WITH(p.count = 0, THIN_INVALID, "there are 0 parts");
  REFUSED_WITH(p.count = 2, THIN_INVALID, "y is [4, 136]; expected [4, 128]");
  REFUSED_WITH(p.parts[1] = p.parts[2], THIN_UNSUPPORTED, "weight 1 has 8 rows");
  REFUSED_WITH(p.parts[1].packed = pack(&narrow, THIN_2_4), THIN_INVALID, "weight 1 has 16 columns");
  REFUSED_WITH(p.parts[1].packed = pack(&other, THIN_2_4), THIN_INVALID, "weight 1 differs from the first");
  REFUSED_WITH(p.parts[1].packed = pack(&other, THIN_BLOCK16), THIN_UNSUPPORTED, "weight 1 is not 2:4");
  REFUSED_WITH(p.parts[2].bias = p.parts[0].bias, THIN_INVALID, "bias is [64]; expected [8]");
  REFUSED_WITH(p.parts[2].bias.view.data = p.y.view.data, THIN_INVALID, "y overlaps bias");
  REFUSED_WITH(p.parts[2].packed.data = NULL, THIN_INVALID, "has no data");
  REFUSED_WITH((p.is_gated = true, p.parts[1] = p.parts[2]), THIN_INVALID, "gate has 64 rows, and up has 8");
  const linear_case same = good.parts[0].shape;
  REFUSED_WITH((p.parts[0].packed = int4_layer(same, THIN_F16, 32).packed,
                p.parts[1].packed = int4_layer(same, THIN_F16, 64).packed),
               THIN_INVALID, "weight 1 differs from the first");
  const layer *first = &good.parts[0];
  const thin_linear_part part = {&first->packed, NULL}, empty = {0};
  const thin_tensor *x = &first->x.view, *y = &first->y.view;
  const thin_linear_options with_bias = {sizeof with_bias, .bias = &first->bias.view};
  CHECK_REFUSED(thin_joined_linear(context, x, &part, 1, y, &with_bias, NULL), THIN_INVALID, "its own bias");
  CHECK_REFUSED(thin_joined_linear(context, x, NULL, 1, y, NULL, NULL), THIN_INVALID, "parts is null");
  CHECK_REFUSED(thin_gated_linear(context, x, &part, NULL, y, NULL, NULL), THIN_INVALID, "up is null");
  CHECK_REFUSED(thin_gated_linear(context, x, &part, &empty, y, NULL, NULL), THIN_INVALID, "weight is null");
  check_untouched(&good.y);
  check_untouched(&first->y);
}
