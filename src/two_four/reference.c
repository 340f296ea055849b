/* The 2:4 linear layer in the plainest C: what the tuned kernels compute. It runs only when forced. */
#include <math.h>

#include "core/dtype.h"
#include "two_four/convert.h"
#include "two_four/two_four.h"

static float activate(float x, thin_activation activation) {
  switch (activation) {
    case THIN_IDENTITY: break;
    case THIN_RELU: return x < 0 ? 0 : x;
    case THIN_GELU: return 0.5F * x * erfcf(-x * (float)M_SQRT1_2);
    case THIN_GELU_TANH: return 0.5F * x * (1 + tanhf(sqrtf((float)M_2_PI) * (x + 0.044715F * x * x * x)));
    case THIN_SILU: return x / (1 + expf(-x));
    case THIN_SQUARED_RELU: return x < 0 ? 0 : x * x;
  }
  return x;
}

static float dot(const linear_problem *p, int64_t token, int64_t row) {
  conversion weight = {.from = {.layout = LAYOUT_PANELS, .data = (void *)p->weight},
                       .columns = p->columns,
                       .element_bytes = dtype_bytes(p->dtype)};
  float sum = 0;
  for (int64_t index = 0; index * CHUNK_COLUMNS < p->columns; index++) {
    chunk_place place = place_of(&weight, &weight.from, row, index);
    for (int64_t at = 0; at < CHUNK_VALUES; at++) {
      int64_t column = index * CHUNK_COLUMNS + at / 2 * 4 + (*place.nibbles >> 2 * at & 3);
      if (column >= p->columns) continue;
      sum += load_float(place.values, p->dtype, at * place.value_stride) *
             load_float(p->x.data, p->dtype, token * p->x.strides[0] + column * p->x.strides[1]);
    }
  }
  return sum;
}

static thin_status launch(const kernel_job *job) {
  const linear_problem *p = job->problem;
  for (int64_t token = 0; token < p->tokens; token++) {
    for (int64_t row = 0; row < p->rows; row++) {
      float bias = p->bias.data ? load_float(p->bias.data, p->dtype, row * p->bias.strides[0]) : 0;
      store_float(p->y.data, p->dtype, token * p->y.strides[0] + row * p->y.strides[1],
                  activate(dot(p, token, row) + bias, p->activation));
    }
  }
  return THIN_OK;
}

static double cost(const kernel_job *job) {
  (void)job;
  return INFINITY;
}

const kernel two_four_reference[] = {
    {.name = "reference", .target = TARGET_PLAIN, .dtypes = DTYPES_FLOAT, .cost = cost, .launch = launch},
    {0},
};
