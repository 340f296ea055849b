/* The 2:4 linear layer in the plainest C: what the tuned kernels compute. It runs only when forced. */
#include "core/status.h"
#include "core/view.h"
#include "cpu/activation.h"
#include "two_four/format/convert.h"
#include "two_four/two_four.h"

static float element(const void *data, thin_dtype dtype, int64_t at) {
  return DTYPES_8_BIT & DTYPE_BIT(dtype) ? byte_to_float(((const uint8_t *)data)[at], dtype)
                                         : load_float(data, dtype, at);
}

static float dot(const linear_problem *p, int64_t token, int64_t row) {
  conversion weight = {.from = {.form = FORM_PANELS, .data = (void *)p->weight},
                       .columns = p->columns,
                       .element_bytes = dtype_bytes(p->value_dtype)};
  float sum = 0;
  int32_t exact_sum = 0;
  for (int64_t index = 0; index * CHUNK_COLUMNS < p->columns; index++) {
    chunk_place place = place_of(&weight, &weight.from, row, index);
    for (int64_t at = 0; at < CHUNK_VALUES; at++) {
      int64_t column = index * CHUNK_COLUMNS + at / 2 * 4 + (*place.nibbles >> 2 * at & 3);
      if (column >= p->columns) continue;
      float product = element(place.values, p->value_dtype, offset_in(&place, at)) *
                      element(p->x.data, p->x.dtype, matrix_offset(&p->x, token, column));
      sum += product;
      if (p->x.dtype == THIN_I8) exact_sum += (int32_t)product;
    }
  }
  if (p->x.dtype == THIN_I8) sum = (float)exact_sum;
  if (p->quantizes_x) sum *= load_float(p->x_scale.data, THIN_F32, token * p->x_scale.strides[0]);
  return p->scale ? sum * p->scale[row] : sum;
}

static thin_status launch(const kernel_job *job) {
  linear_problem rounded;
  TRY(with_rounded_x(job, &rounded));
  const linear_problem *p = &rounded;
  for (int64_t token = 0; token < p->tokens; token++) {
    for (int64_t row = 0; row < p->rows; row++) {
      float bias = p->bias.data ? load_float(p->bias.data, p->dtype, row * p->bias.strides[0]) : 0;
      store_float(p->y.data, p->dtype, matrix_offset(&p->y, token, row),
                  activate(dot(p, token, row) + bias, p->activation));
    }
  }
  return THIN_OK;
}

const kernel two_four_reference[] = {
    {.name = "reference",
     .target = TARGET_PLAIN,
     .dtypes = DTYPES_FLOAT | DTYPES_8_BIT,
     .cost = reference_cost,
     .workspace = rounded_x_bytes,
     .launch = launch},
    {0},
};
