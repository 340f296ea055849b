/* Feeds damaged stored weights and layouts to the library, through the public API alone. Whatever it accepts
 * must then work. Every buffer has its exact size, so that ASan sees a stray access.
 *
 * `make fuzz` runs this under libFuzzer. The C tests run it on seeded bytes. */
#include "validators.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/dtype.h"

enum { MAX_BUFFERS = 16, WORKSPACE_BYTES = 1 << 20 };

typedef struct {
  const thin_context *context;
  const uint8_t *next, *end;
  void *buffers[MAX_BUFFERS];
  int buffer_count;
  thin_call call;
} trial;

#define REQUIRE(condition) \
  ((condition) ? (void)0 : (fprintf(stderr, "not so: %s (%s)\n", #condition, thin_last_error()), abort()))

static int draw(trial *t) { return t->next < t->end ? *t->next++ : 0; }

/* Mostly `right`, so that the later checks are reached too. */
static int64_t perhaps_wrong(trial *t, int64_t right) {
  const int64_t wrong[] = {0, -1, right + 1, right - 1, 2 * right, INT64_MAX, INT64_MIN, THIN_MAX_SIZE};
  int choice = draw(t) - 248;
  return choice < 0 ? right : wrong[choice];
}

static void *allocate(trial *t, size_t bytes) {
  REQUIRE(t->buffer_count < MAX_BUFFERS);
  return t->buffers[t->buffer_count++] = calloc(bytes + !bytes, 1);
}

static int64_t count_of(const thin_tensor *tensor) { return tensor->shape[0] * tensor->strides[0]; }
static size_t bytes_of(const thin_tensor *tensor) {
  return (size_t)count_of(tensor) * dtype_bytes(tensor->dtype);
}

static thin_tensor zeros(trial *t, thin_dtype dtype, int rank, const int64_t *shape) {
  thin_tensor made = {.dtype = dtype, .rank = rank};
  for (int64_t axis = rank - 1, stride = 1; axis >= 0; stride *= shape[axis--]) {
    made.shape[axis] = shape[axis];
    made.strides[axis] = stride;
  }
  made.data = allocate(t, bytes_of(&made));
  return made;
}
#define ZEROS(dtype, ...) zeros(t, dtype, COUNT_OF(((int64_t[]){__VA_ARGS__})), (int64_t[]){__VA_ARGS__})

/* A size that is a little off, with the memory to match. */
static int64_t perhaps_off(trial *t, int64_t right) {
  int choice = draw(t);
  return larger(0, right + (choice == 255) - (choice == 254));
}

static void damage(trial *t, const thin_tensor *tensor) {
  for (int left = draw(t) - 220; left > 0 && bytes_of(tensor) > 0; left -= 12) {
    size_t place = (size_t)draw(t) << 8;
    place |= (size_t)draw(t);
    ((uint8_t *)tensor->data)[place % bytes_of(tensor)] = (uint8_t)draw(t);
  }
}

/* ---- Stored weights ---- */

static void fill_two_four(trial *t, thin_stored *stored, thin_dtype dtype, int64_t rows, int64_t columns,
                          int64_t group_size) {
  static const uint8_t pairs[] = {3, 5, 6, 9, 10, 12};
  const int64_t groups = divide_up(columns, 4), kept = perhaps_off(t, group_size ? groups : 2 * groups);
  stored->values = ZEROS(dtype, rows, kept);
  const int64_t mask_rows = perhaps_off(t, rows), mask_columns = perhaps_off(t, divide_up(groups, 2));
  stored->mask = ZEROS(THIN_U8, mask_rows, mask_columns);
  for (int64_t at = 0; at < 2 * count_of(&stored->mask); at++) {
    if (at % (2 * mask_columns) < groups)
      ((uint8_t *)stored->mask.data)[at / 2] |= pairs[draw(t) % 6] << at % 2 * 4;
  }
  if (dtype_bytes(dtype) > 1) return;
  const int64_t scales = perhaps_off(t, rows);
  const int64_t in_row = perhaps_off(t, group_size > 0 ? divide_up(columns, group_size) : 1);
  stored->scale = group_size ? ZEROS(THIN_F32, scales, in_row) : ZEROS(THIN_F32, scales);
  damage(t, &stored->scale);
}

static void fill_blocks(trial *t, thin_stored *stored, thin_dtype dtype, int64_t rows, int64_t columns,
                        int block) {
  const int64_t down = perhaps_off(t, divide_up(rows, block)),
                across = perhaps_off(t, divide_up(columns, block));
  stored->mask = ZEROS(THIN_U8, down, across);
  int64_t kept = 0;
  for (int64_t at = 0; at < down * across; at++) kept += ((uint8_t *)stored->mask.data)[at] = draw(t) % 2;
  kept = perhaps_off(t, kept);
  stored->values = ZEROS(dtype, kept, block, block);
  stored->rows = perhaps_wrong(t, rows);
}

static void use_weight(trial *t, const thin_packed *packed, const thin_stored *stored) {
  thin_tensor dense = ZEROS(packed->dtype, packed->rows, packed->columns);
  REQUIRE(thin_unpack(t->context, packed, &dense, NULL) == THIN_OK);
  thin_tensor x = ZEROS(packed->dtype, 2, packed->columns), y = ZEROS(packed->dtype, 2, packed->rows);
  REQUIRE(thin_linear(t->context, &x, packed, &y, NULL, &t->call) == THIN_OK);

  thin_stored again = *stored;
  again.values.data = allocate(t, bytes_of(&stored->values));
  again.mask.data = allocate(t, bytes_of(&stored->mask));
  if (stored->scale.rank) again.scale.data = allocate(t, bytes_of(&stored->scale));
  REQUIRE(thin_export(t->context, packed, &again, NULL) == THIN_OK);
  if (packed->group_size) {
    REQUIRE(memcmp(again.values.data, stored->values.data, bytes_of(&stored->values)) == 0);
    REQUIRE(memcmp(again.scale.data, stored->scale.data, bytes_of(&stored->scale)) == 0);
  }
  for (size_t at = 0; at < bytes_of(&stored->mask); at++) {
    const uint8_t given = ((uint8_t *)stored->mask.data)[at];
    REQUIRE(((uint8_t *)again.mask.data)[at] == (packed->pattern == THIN_2_4 ? given : given != 0));
  }
}

static bool try_weight(trial *t) {
  static const thin_dtype dtypes[] = {THIN_F16,     THIN_BF16, THIN_F32, THIN_I8,
                                      THIN_F8_E4M3, THIN_I32,  THIN_U8,  THIN_U8};
  const int block = (int[]){0, 0, 16, 32}[draw(t) % 4];
  const thin_dtype dtype = dtypes[draw(t) % COUNT_OF(dtypes)];
  const int64_t rows = draw(t) % 70, columns = draw(t) % 70;
  const int64_t group_size = dtype == THIN_U8 ? (int64_t[]){32, 64, 128, THIN_WHOLE_ROW}[draw(t) % 4] : 0;
  thin_stored stored = {.size = sizeof stored, .columns = perhaps_wrong(t, columns)};
  block ? fill_blocks(t, &stored, dtype, rows, columns, block)
        : fill_two_four(t, &stored, dtype, rows, columns, group_size);
  damage(t, &stored.mask);
  damage(t, &stored.values);
  thin_packed packed = {.size = sizeof packed, .dtype = THIN_F32, .quantizes_x = stored.scale.rank & draw(t)};
  packed.group_size = perhaps_wrong(t, group_size);
  packed.pattern = (thin_pattern)perhaps_wrong(t, block ? block : THIN_2_4);
  if (thin_import(t->context, &stored, &packed, NULL) != THIN_OK) return false;
  packed.data = allocate(t, packed.bytes);
  if (thin_import(t->context, &stored, &packed, NULL) != THIN_OK) return false;
  use_weight(t, &packed, &stored);
  return true;
}

/* ---- Layouts ---- */

static bool try_layout(trial *t) {
  int64_t shape[4];
  for (int axis = 0; axis < 4; axis++) shape[axis] = draw(t) % (axis < 2 ? 3 : 5);
  thin_tensor mask = zeros(t, THIN_U8, 4, shape);
  for (int64_t at = 0; at < count_of(&mask); at++) ((uint8_t *)mask.data)[at] = (uint8_t)(draw(t) & 0x80);
  thin_layout layout = {.size = sizeof layout, .block = perhaps_wrong(t, 16)};
  layout.capacity = perhaps_wrong(t, draw(t) % 24);
  if (thin_layout_build(t->context, &mask, &layout, NULL) != THIN_OK || layout.capacity > 64) return false;
  layout.data = allocate(t, layout.bytes);
  if (thin_layout_build(t->context, &mask, &layout, NULL) != THIN_OK) return false;

  /* The softmax of zeros is uniform, so each row that has a block adds up to one. */
  thin_tensor x = ZEROS(THIN_F32, shape[0], layout.capacity, layout.block, layout.block);
  REQUIRE(thin_block_softmax(t->context, &layout, &x, &x, NULL, &t->call) == THIN_OK);
  double total = 0;
  for (int64_t at = 0; at < count_of(&x); at++) total += ((float *)x.data)[at];
  for (int64_t at = 0; at < count_of(&mask); at += shape[3]) {
    total -= memchr((uint8_t *)mask.data + at, 0x80, (size_t)shape[3]) ? (double)layout.block : 0;
  }
  REQUIRE(fabs(total) < 1e-2);
  return true;
}

bool validators_accept(const thin_context *context, const uint8_t *bytes, size_t count) {
  static char workspace[WORKSPACE_BYTES];
  trial t = {context, bytes, bytes + count,
             .call = {.size = sizeof t.call, .workspace = workspace, .workspace_bytes = sizeof workspace}};
  bool accepted = draw(&t) % 4 ? try_weight(&t) : try_layout(&t);
  while (t.buffer_count > 0) free(t.buffers[--t.buffer_count]);
  return accepted;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t count) {
  static thin_context *context;
  thin_context_options options = {.size = sizeof options, .threads = 1};
  if (!context) REQUIRE(thin_context_create(&options, &context) == THIN_OK);
  validators_accept(context, bytes, count);
  return 0;
}
