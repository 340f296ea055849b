#include "gather_cases.h"

#include "planned_call.h"

void set_index(const test_tensor *tensor, int64_t at, int64_t value) {
  store_index(element_at(tensor, at), tensor->view.dtype, 0, value);
}

int64_t get_index(const test_tensor *tensor, int64_t at) {
  return load_index(element_at(tensor, at), tensor->view.dtype, 0);
}

static thin_tensor view_of(const test_tensor *tensor, bool on_host) {
  return on_host ? mirror_of(tensor) : tensor->view;
}

static gather_call operands_of(const gather_case *c, bool on_host) {
  gather_call call = {.operation = c->recipe.operation,
                      .x = view_of(&c->x, on_host),
                      .y = view_of(&c->y, on_host),
                      .indices = view_of(&c->indices, on_host),
                      .count = view_of(&c->count, on_host),
                      .activation = c->recipe.activation,
                      .threshold = c->threshold};
  for (int which = 0; which < WEIGHTS; which++) {
    call.weights[which] = view_of(&c->weights[which], on_host);
    call.biases[which] = view_of(&c->biases[which], on_host);
  }
  return call;
}

gather_call operands_on_device(const gather_case *c) { return operands_of(c, false); }

/* Entries past the count are left as -1. */
static void make_selection(gather_case *c, bool *needed) {
  const gather_recipe *r = &c->recipe;
  c->indices = make_vector(r->wide ? THIN_I64 : THIN_I32, r->length, r->others);
  for (int64_t at = 0; at < (r->count < 0 ? r->length : r->count); at++) {
    int64_t neuron = r->length == r->neurons ? r->neurons - 1 - at : random_below(&seed, r->neurons);
    set_index(&c->indices, at, neuron);
    needed[neuron] = true;
  }
  upload(&c->indices);
  if (r->count < 0) return;
  c->count = make_vector(r->count % 2 ? THIN_I64 : THIN_I32, 1, TIGHT);
  set_index(&c->count, 0, r->count);
  upload(&c->count);
}

static void make_x(gather_case *c, bool *needed) {
  const gather_recipe *r = &c->recipe;
  int64_t columns = has_first_stage(r->operation) ? r->hidden : r->length;
  c->x = make_matrix(r->dtype, r->tokens, columns, r->x);
  for (int64_t at = 0; at < c->x.count; at++) {
    int64_t column = at % columns;
    if (r->operation == GATHER_TRANSPOSED_GEMV && r->count >= 0 && column >= r->count) continue;
    bool sits_on_threshold = r->operation == THRESHOLD_LINEAR && column % 5 == 3;
    set(&c->x, at, sits_on_threshold ? c->threshold : random_normal(&seed));
    if (r->operation == THRESHOLD_LINEAR) needed[column] |= fabsf(get(&c->x, at)) > c->threshold;
  }
  upload(&c->x);
  draw_broadcast(&c->x, 1);
}

/* In a thresholded MLP, every third neuron's activation is zero, and its other rows are never needed. */
static void make_weight(gather_case *c, gather_weight which, const bool *needed) {
  const gather_recipe *r = &c->recipe;
  bool feeds_activation = which == (r->gated ? GATE : UP);
  test_tensor *weight = &c->weights[which], *bias = &c->biases[which];
  *weight = make_matrix(r->dtype, r->neurons, r->hidden, r->weights);
  if (r->biased) {
    *bias = make_vector(r->dtype, which == DOWN ? r->hidden : r->neurons, r->others);
    fill_normal(bias, 0.5F);
  }
  for (int64_t row = 0; row < r->neurons; row++) {
    bool idle = r->operation == THRESHOLD_MLP ? row % 3 == 1 : !needed[row];
    bool zero = idle && r->operation == THRESHOLD_MLP && feeds_activation;
    if (idle && r->biased && which != DOWN) set(bias, row, zero ? 0 : NAN);
    for (int64_t column = 0; column < r->hidden && (zero || !idle); column++) {
      set(weight, row * r->hidden + column, zero ? 0 : random_normal(&seed) / sqrtf((float)r->hidden));
    }
  }
  upload(weight);
  if (r->biased) upload(bias);
}

gather_case make_gather_case(gather_recipe recipe) {
  gather_operation operation = recipe.operation;
  if (has_threshold(operation)) recipe.length = recipe.neurons;
  recipe.gated &= operation == GATHER_MLP || operation == THRESHOLD_MLP;
  gather_case c = {recipe, .threshold = operation == THRESHOLD_LINEAR ? 0.75F : 0.125F};
  bool *needed = host_memory((size_t)recipe.neurons);
  if (!has_threshold(operation)) make_selection(&c, needed);
  make_x(&c, needed);
  if (recipe.gated) make_weight(&c, GATE, needed);
  if (has_first_stage(operation)) make_weight(&c, UP, needed);
  if (operation != GATHER_GEMV) make_weight(&c, DOWN, needed);
  c.y = make_matrix(recipe.dtype, recipe.tokens, operation == GATHER_GEMV ? recipe.length : recipe.hidden,
                    recipe.others);
  return c;
}

thin_status run_gather_case(const gather_case *c, const char *kernel) {
  gather_call operands = operands_on_device(c);
  thin_status status = PLAN_AND_RUN(kernel, gather_call_run, context, &operands);
  if (status == THIN_OK) download(&c->y);
  return status;
}

void check_gather_case(const gather_case *c) {
  gather_call operands = operands_of(c, true);
  gather_oracle oracle;
  thin_status status = gather_oracle_open(&oracle, &operands, NULL);
  double error = status == THIN_OK ? gather_oracle_error(&oracle, &operands) : NAN;
  gather_oracle_close(&oracle);
  if (!(error <= 1)) FAIL_TEST("the worst error is %g of its bound", error);
  /* The oracle accepts NaN where it finds NaN itself, which here would be a fault of the case. */
  for (int64_t at = 0; at < c->y.count; at++) CHECK(isfinite(get(&c->y, at)));
}
