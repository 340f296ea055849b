/* Bindings for moving tokens to their experts and back. */
#include "binding.h"

static thin_tensor take_field(python_call *call, const char *name) {
  const thin_tensor *tensor = take_tensor(call, name);
  return tensor ? *tensor : (thin_tensor){0};
}

OPERATION(sort_tokens) {
  const thin_tensor *x = take_tensor(call, "x"), *x_scale = take_tensor(call, "x_scale"),
                    *ids = take_tensor(call, "expert_ids");
  thin_sorted_tokens sorted = {sizeof sorted, .rows = take_field(call, "rows")};
  sorted.offsets = take_field(call, "offsets");
  sorted.places = take_field(call, "places");
  sorted.scale = take_field(call, "scale");
  RUN(thin_sort_tokens, x, x_scale, ids, &sorted);
  return kernel_of(call);
}

OPERATION(combine_tokens) {
  const thin_tensor *rows = take_tensor(call, "rows"), *places = take_tensor(call, "places"),
                    *weights = take_tensor(call, "routing_weights"), *y = take_tensor(call, "y");
  RUN(thin_combine_tokens, rows, places, weights, y);
  return kernel_of(call);
}

PyMethodDef routing_methods[] = {METHOD(sort_tokens), METHOD(combine_tokens), {0}};
