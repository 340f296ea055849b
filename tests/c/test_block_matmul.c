/* thin_block_matmul, element by element against fp64. */
#include <inttypes.h>

#include "block_layouts.h"
#include "planned_call.h"

enum { FORMS = 12 };

static const thin_dtype dtypes[] = {THIN_F16, THIN_BF16, THIN_F32};

typedef struct {
  test_layout layout;
  thin_block_mode mode;
  thin_block_matmul_options options;
  int64_t m, n, k;
  test_tensor a, b, c;
} product;

static test_tensor make_operand(const product *p, bool is_packed, bool is_transposed, int64_t rows,
                                int64_t columns, thin_dtype dtype, arrangement how) {
  const layout_case *s = &p->layout.shape;
  if (is_packed) return make_packed(&p->layout, dtype, how);
  return make_tensor(
      dtype, 4,
      (int64_t[]){s->batch, s->heads, is_transposed ? columns : rows, is_transposed ? rows : columns}, how);
}

/* `form` numbers the modes and transpositions, and `free` is the size that the layout does not cover. */
static product make_product(test_layout layout, int form, int64_t free, thin_dtype dtype, arrangement in,
                            arrangement out) {
  const bool flip_a = form & 1, flip_b = form & 2;
  product p = {layout, (thin_block_mode)(THIN_SDD + form / 4), {sizeof p.options, flip_a, flip_b}, .k = free};
  const int64_t rows = layout.shape.rows * layout.shape.block,
                columns = layout.shape.columns * layout.shape.block;
  if (p.mode == THIN_SDD) p.m = rows, p.n = columns;
  if (p.mode == THIN_DSD) p.m = flip_a ? columns : rows, p.k = flip_a ? rows : columns, p.n = free;
  if (p.mode == THIN_DDS) p.k = flip_b ? columns : rows, p.n = flip_b ? rows : columns, p.m = free;
  p.a = make_operand(&p, p.mode == THIN_DSD, flip_a, p.m, p.k, dtype, in);
  p.b = make_operand(&p, p.mode == THIN_DDS, flip_b, p.k, p.n, dtype, in);
  p.c = make_operand(&p, p.mode == THIN_SDD, false, p.m, p.n, dtype, out);
  fill_normal(&p.a, 1);
  fill_normal(&p.b, 1);
  draw_broadcast(&p.a, 4);
  draw_broadcast(&p.b, 4);
  return p;
}

static thin_status call_product(const product *p, const thin_call *call) {
  return thin_block_matmul(context, &p->layout.layout, p->mode, &p->a.view, &p->b.view, &p->c.view,
                           &p->options, call);
}

/* False if the kernel refuses the case. */
static bool run_product(const product *p, const char *kernel) {
  describe_case("%s, block %" PRId64 ", mode %d, transposed %d and %d, %" PRId64 " x %" PRId64 " x %" PRId64,
                dtype_name(p->a.view.dtype), p->layout.shape.block, p->mode, p->options.transpose_a,
                p->options.transpose_b, p->m, p->n, p->k);
  if (!was_accepted(kernel, PLAN_AND_RUN(kernel, call_product, p))) return false;
  download(&p->c);
  return true;
}

static const double *dense_values(const product *p, const test_tensor *tensor, bool is_packed,
                                  const int64_t *numbers) {
  if (!is_packed) return as_doubles(tensor);
  double *values = host_memory((size_t)dense_count(&p->layout.shape) * sizeof *values);
  for (int64_t at = 0; at < dense_count(&p->layout.shape); at++)
    values[at] = numbers[at] < 0 ? 0 : get(tensor, numbers[at]);
  return values;
}

static void check_result(const product *p) {
  const int64_t *numbers = packed_numbers(&p->layout), m = p->m, n = p->n, k = p->k;
  const double *a = dense_values(p, &p->a, p->mode == THIN_DSD, numbers),
               *b = dense_values(p, &p->b, p->mode == THIN_DDS, numbers);
  const bool flip_a = p->options.transpose_a, flip_b = p->options.transpose_b;
  for (int64_t at = 0; at < p->layout.shape.batch * p->layout.shape.heads * m * n; at++) {
    if (p->mode == THIN_SDD && numbers[at] < 0) continue;
    const int64_t plane = at / n / m, row = at / n % m, column = at % n;
    double magnitude, got = get(&p->c, p->mode == THIN_SDD ? numbers[at] : at);
    double sum = exact_dot(a + plane * m * k + row * (flip_a ? 1 : k), flip_a ? m : 1,
                           b + plane * k * n + column * (flip_b ? k : 1), flip_b ? 1 : n, k, &magnitude);
    if (error_share(got, sum, magnitude, THIN_IDENTITY, p->c.view.dtype) <= 1) continue;
    FAIL_TEST("c[%" PRId64 ", %" PRId64 ", %" PRId64 "] is %.9g; expected %.9g", plane, row, column, got,
              sum);
  }
  if (p->mode == THIN_SDD) check_spare_slots(&p->layout, numbers, &p->c);
}

static bool check_case(layout_case shape, int form, int64_t free, thin_dtype dtype, arrangement in,
                       arrangement out, const char *kernel) {
  product p = make_product(random_layout(shape), form, free, dtype, in, out);
  bool ran = run_product(&p, kernel);
  if (ran) check_result(&p);
  free_test_memory();
  return ran;
}

PROPERTY_TEST(block_matmul_property, 12) {
  const layout_case shape = draw_layout_case(1 << 15);
  const int form = (int)random_below(&seed, FORMS);
  const int64_t free = draw_size(0, smaller(300, (1 << 21) / dense_count(&shape)));
  check_case(shape, form, free, draw_float_dtype(), DRAWN, DRAWN, NULL);
}

static thin_dtype dtype_for(const char *kernel, int turn) {
  return strstr(kernel, "fp32") ? THIN_F32 : dtypes[turn % (on_gpu() && !strstr(kernel, "decode") ? 2 : 3)];
}

/* A real card takes every form at every block size. Elsewhere the larger blocks share the forms out. */
static int check_forms(const char *kernel) {
  const bool is_quick = on_real_gpu();
  int accepted = 0;
  for (int size = 0; size < 4; size++) {
    const layout_case shape = {16 << size,          1, 1, size < 2 || is_quick ? 3 : 1, 2, 1, 1,
                               size < 2 ? 70 : 100, 0};
    for (int form = 0; form < FORMS; form++) {
      if (!is_quick && size > 1 && (form + form / 2 + size) % 2 && form != 6 && form != 10) continue;
      accepted += check_case(shape, form, form < 4 ? 16 + 32 * (form % 3) : 24,
                             dtype_for(kernel, size + form / 3), TIGHT, PLAIN, kernel);
    }
  }
  return accepted;
}

TEST(block_matmul_kernels_in_every_form, ANYWHERE) { for_each_kernel("block_matmul", check_forms); }

/* More entries than a pipeline has stages or a warp has lanes, and more of j than a tile. */
static int check_long_lines(const char *kernel) {
  const layout_case wide = {16, 1, 1, 1, 37, 1, 1, 95, 1}, small = {32, 1, 1, 2, 2, 1, 1, 80, 0};
  return check_case(wide, 2, 24, dtype_for(kernel, 0), PLAIN, PLAIN, kernel) +
         check_case(wide, 10, 3, dtype_for(kernel, 1), PLAIN, PLAIN, kernel) +
         check_case(wide, 6, 9, dtype_for(kernel, 2), PLAIN, PLAIN, kernel) +
         check_case(small, 4, 264, dtype_for(kernel, 2), SLICED, SLICED, kernel) +
         check_case(small, 10, 259, dtype_for(kernel, 3), SLICED, SLICED, kernel) +
         check_case(small, 1, 333, dtype_for(kernel, 4), SLICED, PLAIN, kernel);
}

TEST(block_matmul_kernels_on_long_lines, ANYWHERE) { for_each_kernel("block_matmul", check_long_lines); }

/* More lines than a sweep's cluster takes, and, where there is time, enough of everything to fill a card. */
static int check_many_lines(const char *kernel) {
  int accepted = check_case((layout_case){16, 1, 1, 19, 5, 1, 1, 25, 0}, 10, 5, dtype_for(kernel, 0), PLAIN,
                            PLAIN, kernel) +
                 check_case((layout_case){32, 1, 1, 3, 9, 1, 1, 30, 0}, 5, 8, dtype_for(kernel, 1), PLAIN,
                            PLAIN, kernel);
  accepted += check_case((layout_case){16, 1, 1, 34, 18, 1, 1, 3, 1}, 2, 8, dtype_for(kernel, 2), PLAIN,
                         PLAIN, kernel);
  for (int size = 0; size < 4 && on_real_gpu(); size++) {
    const layout_case shape = {16 << size, 2, 2, 24 >> size, 24 >> size, 2, 2, 40, 0};
    accepted += check_case(shape, size, 136, dtype_for(kernel, size), PLAIN, PLAIN, kernel);
    accepted += check_case(shape, size % 2 ? 10 : 5, size < 2 ? 88 : 328, dtype_for(kernel, size), PLAIN,
                           PLAIN, kernel);
  }
  return accepted;
}

TEST(block_matmul_kernels_on_many_lines, ANYWHERE) { for_each_kernel("block_matmul", check_many_lines); }

/* A sweep leaves out the steps where none of a cluster's lines has a block of 64: all of them, or some. */
static int check_skipped_steps(const char *kernel) {
  if (!strstr(kernel, "sweep")) return 1;
  return check_case((layout_case){64, 1, 1, 5, 2, 1, 1, 0, 1}, 4, 8, THIN_F16, PLAIN, PLAIN, kernel) &&
         check_case((layout_case){64, 1, 1, 9, 7, 1, 1, 15, 0}, 10, 5, THIN_BF16, PLAIN, PLAIN, kernel) &&
         check_case((layout_case){64, 1, 1, 2, 50, 1, 1, 75, 0}, 4, 8, THIN_F16, PLAIN, PLAIN, kernel);
}

TEST(block_matmul_kernels_skip_empty_steps, ANYWHERE) {
  for_each_kernel("block_matmul", check_skipped_steps);
}

/* Its values are never read or written. */
static thin_tensor planning_operand(int64_t planes, int64_t rows, int64_t columns) {
  const int64_t count = planes * rows * columns;
  void *data = device_memory(2 * (size_t)count);
  return (thin_tensor){data, THIN_F16, 4, {1, planes, rows, columns}, {count, rows * columns, columns, 1}};
}

/* On an H100 the other kernel takes about a fifth longer in each case. */
SM90_TEST(block_matmul_sweeps_blocks_of_64_unless_few_are_kept, ON_SIMULATOR) {
  const int percents[] = {5, 10, 50};
  for (size_t at = 0; at < COUNT_OF(percents); at++) {
    product p = {random_layout((layout_case){64, 1, 1, 128, 128, 1, 1, percents[at], 0}), THIN_DSD,
                 .options = {.size = sizeof p.options}};
    p.a.view = planning_operand(p.layout.slots, 64, 64);
    p.b.view = planning_operand(1, 8192, 4096);
    p.c.view = planning_operand(1, 8192, 4096);
    thin_plan plan = {.size = sizeof plan};
    CHECK_OK(call_product(&p, &(thin_call){.size = sizeof(thin_call), .plan = &plan}));
    describe_case("%d%% kept: %s", percents[at], plan.kernel);
    CHECK(strstr(plan.kernel, percents[at] < 20 ? "lines" : "sweep"));
    free_test_memory();
  }
}

static int check_arrangements(const char *kernel) {
  int accepted = 0;
  for (int turn = 0; turn < 2 * ARRANGEMENTS; turn++) {
    const layout_case shape = {16, 2, 2, 1, 2, 1 + turn % 2, 1 + turn / 2 % 2, 70, turn % 3};
    accepted += check_case(shape, (turn * 5 + 10) % FORMS, turn % 2 ? 19 : 8, dtype_for(kernel, turn),
                           (arrangement)(turn / 2), (arrangement)((turn + 2) % ARRANGEMENTS), kernel);
  }
  return accepted;
}

TEST(block_matmul_kernels_with_any_strides, ANYWHERE) { for_each_kernel("block_matmul", check_arrangements); }

TEST(block_matmul_on_deepspeeds_case, ON_CPU | ON_REAL_GPU) {
  for (int form = 0; form < FORMS; form += on_gpu() ? 1 : 5) {
    const int64_t block = 16 << form % 3, sizes[][3] = {{128, 256, 192}, {128, 192, 256}, {192, 256, 128}},
                  *own = sizes[form / 4];
    check_case((layout_case){block, 3, 2, own[0] / block, own[1] / block, 1, 2, 50, 0}, form, own[2],
               dtypes[form / 2 % 3], PLAIN, PLAIN, NULL);
  }
}

TEST(block_matmul_of_nothing_gives_zeros, ANYWHERE) {
  for (int form = 0; form < FORMS; form += 3) {
    check_case((layout_case){16, 1, 3, 3, 2, 1, 3, 90, 0}, form, 8, THIN_F16, PLAIN, PLAIN, NULL);
    check_case((layout_case){16, 1, 2, 2, 1, 1, 1, 0, form % 2}, form, 8, THIN_BF16, PLAIN, PLAIN, NULL);
    check_case((layout_case){16, 1, 1, 2, 1, 1, 1, 100, 0}, form, 0, THIN_F16, PLAIN, PLAIN, NULL);
  }
}

TEST(block_matmul_broadcasts_by_zero_strides, ANYWHERE) {
  product p =
      make_product(random_layout((layout_case){32, 2, 2, 2, 2, 1, 2, 70, 0}), 8, 16, THIN_F16, PLAIN, PLAIN);
  p.a.view.strides[1] = p.b.view.strides[0] = 0;
  run_product(&p, NULL);
  check_result(&p);
}

TEST(block_layout_past_its_capacity_is_never_silent, ANYWHERE) {
  test_layout l = random_mask((layout_case){16, 1, 1, 2, 2, 1, 1, 100, -1});
  if (!on_gpu()) {
    CHECK_REFUSED(build_layout(&l), THIN_INVALID, "has 4 blocks, and the capacity is 3");
    return;
  }
  CHECK_OK(build_layout(&l));
  for (int form = 2; form < FORMS; form += 4) {
    product p = make_product(l, form, 16, THIN_F16, PLAIN, PLAIN);
    fill_normal(&p.c, 1);
    run_product(&p, NULL);
    for (int64_t at = 0; at < p.c.count; at++) CHECK(isnan(get(&p.c, at)));
  }
}

TEST(block_matmul_refuses_bad_calls, ANYWHERE) {
  const product good =
      make_product(random_layout((layout_case){16, 1, 2, 2, 3, 1, 2, 100, 0}), 4, 8, THIN_F16, PLAIN, PLAIN);
  product p;
#define REFUSES(change, words) \
  (p = good, (change), CHECK_REFUSED(call_product(&p, NULL), THIN_INVALID, words))
  REFUSES(p.layout.layout.block = 12, "expected 16, 32, 64 or 128");
  REFUSES(p.layout.layout.bytes--, "the layout needs");
  REFUSES(p.mode = 0, "not a mode");
  REFUSES(p.a.view.shape[1]--, "a is [1, 11, 16, 16]; expected [1, 12, 16, 16]");
  REFUSES(p.b.view.shape[2]--, "b is [1, 2, 47, 8]; expected [1, 2, 48, 8]");
  REFUSES(p.b.view.shape[1]--, "1 heads, and the layout is for 2");
  REFUSES(p.b.view.dtype = THIN_BF16, "b is bf16; expected fp16");
  REFUSES(p.c.view.strides[2] = 0, "overlaps itself");
  REFUSES(p.c.view.data = p.b.view.data, "c overlaps");
  check_untouched(&good.c);
}
