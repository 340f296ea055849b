/* thin_attention and its backward pass, element by element against fp64. */
#include <inttypes.h>
#include <stdlib.h>

#include "block_layouts.h"
#include "support/attention_call.h"

enum {
  CAUSAL = 1,
  TOP_LEFT = 2,      /* a diagonal of zero, whatever the lengths */
  PADDED = 4,        /* hides the first block and a half of keys, and some others */
  SHARED_LAYOUT = 8, /* one for all batch entries and heads */
  LSE_GRADIENT = 16,
  STEEP = 32, /* scores that climb along the keys, far past the range of exp */
};

typedef struct {
  int batch, heads, key_heads, size;
  double rows, columns; /* in blocks */
  int percent, options;
  arrangement how;
} attention_case;

typedef struct {
  test_layout layout;
  test_tensor tensors[ATTENTION_TENSORS];
  attention_call call;
} test_call;

static thin_tensor mirror_of(const test_tensor *tensor) {
  thin_tensor mirror = tensor->view;
  mirror.data = element_at(tensor, 0);
  return mirror;
}

static void fill_inputs(test_call *t, const attention_case *c, int block) {
  const test_tensor *k = &t->tensors[K], *padding = &t->tensors[KEY_MASK];
  const int64_t keys = k->view.shape[2];
  for (attention_tensor which = Q; which <= D_LSE; which++) {
    if (which != O && which != LSE && t->tensors[which].host) fill_normal(&t->tensors[which], 1);
  }
  for (int64_t at = 0; c->options & STEEP && at < k->count; at++)
    set(k, at, get(k, at) * (1 + 60 * (float)(at / c->size % keys) / (float)keys));
  upload(k);
  for (int64_t at = 0; at < padding->count; at++)
    *(uint8_t *)element_at(padding, at) = at >= 3 * block / 2 && (at >= keys || random_below(&seed, 4)) ? 3 : 0;
  if (padding->host) upload(padding);
}

static test_call make_call(const attention_case *c, int block, thin_dtype dtype) {
  const int64_t queries = (int64_t)ceil(c->rows * block), keys = (int64_t)ceil(c->columns * block);
  const bool is_shared = c->options & SHARED_LAYOUT;
  test_call t = {.layout = random_layout((layout_case){block, c->batch, c->heads, divide_up(queries, block),
                                                       divide_up(keys, block), is_shared ? 1 : c->batch,
                                                       is_shared ? 1 : c->heads, c->percent, 1})};
  t.call = (attention_call){context,
                            t.layout.layout,
                            .scale = 1.1F / sqrtf((float)c->size),
                            .is_causal = c->options & CAUSAL,
                            .diagonal = c->options & TOP_LEFT ? 0 : keys - queries,
                            .mask = mirror_of(&t.layout.mask)};
  for (attention_tensor which = Q; which < ATTENTION_TENSORS; which++) {
    const bool of_keys = which == K || which == V || which == DK || which == DV;
    const bool is_lse = which == LSE || which == D_LSE;
    const int64_t shape[] = {c->batch, of_keys ? c->key_heads : c->heads, of_keys ? keys : queries, c->size};
    if ((which == D_LSE && !(c->options & LSE_GRADIENT)) || (which == KEY_MASK && !(c->options & PADDED))) continue;
    t.tensors[which] = which == KEY_MASK ? make_matrix(THIN_U8, c->batch, keys, c->how)
                                         : make_tensor(is_lse ? THIN_F32 : dtype, is_lse ? 3 : 4, shape, c->how);
    t.call.tensors[which] = t.tensors[which].view;
    t.call.mirrors[which] = mirror_of(&t.tensors[which]);
  }
  fill_inputs(&t, c, block);
  return t;
}

/* False if the kernel does not take the call. */
static bool run_pass(const test_call *t, bool is_backward, const char *kernel) {
  thin_plan plan = {.size = sizeof plan};
  const thin_status status =
      call_attention(&t->call, is_backward, &(thin_call){.size = sizeof(thin_call), .kernel = kernel, .plan = &plan});
  if (kernel && status == THIN_UNSUPPORTED) return false;
  CHECK_OK(status);
  test_tensor workspace;
  thin_call call = call_for_plan(&plan, &workspace);
  call.kernel = kernel;
  CHECK_OK(call_attention(&t->call, is_backward, &call));
  download(&workspace);
  for (attention_tensor which = is_backward ? DQ : O; which <= (is_backward ? DV : LSE); which++)
    download(&t->tensors[which]);
  return true;
}

static void check_tokens(const test_call *t, attention_tensor which, const char *name,
                         double (*error_of)(const attention_call *, int, int, int)) {
  const int64_t *shape = t->tensors[which].view.shape;
  for (int plane = 0; plane < shape[0] * shape[1]; plane++) {
    for (int token = 0; token < shape[2]; token++) {
      const double error = error_of(&t->call, plane / (int)shape[1], plane % (int)shape[1], token);
      if (!(error <= 1)) FAIL_TEST("%s of plane %d, token %d is %g times too far off", name, plane, token, error);
    }
  }
}

static bool check_case(const attention_case *c, int block, thin_dtype dtype, bool is_backward, const char *kernel) {
  describe_case("%s, %s, block %d, size %d, %g by %g blocks", kernel ? kernel : "any kernel", dtype_name(dtype), block,
                c->size, c->rows, c->columns);
  const test_call t = make_call(c, block, dtype);
  const bool ran = run_pass(&t, false, is_backward ? NULL : kernel) && (!is_backward || run_pass(&t, true, kernel));
  if (ran && !is_backward) check_tokens(&t, O, "o or lse", attention_output_error);
  if (ran && is_backward) {
    check_tokens(&t, DQ, "dq", attention_query_gradient_error);
    check_tokens(&t, DK, "dk or dv", attention_key_gradients_error);
  }
  free_test_memory();
  return ran;
}

static const attention_case cases[] = {
    {1, 1, 1, 128, 3.1, 7.3, 70, 0, TIGHT},
    {2, 4, 2, 64, 1.3, 2.4, 80, CAUSAL | PADDED | LSE_GRADIENT, SLICED},
    {1, 2, 1, 40, 3.9, 2.6, 90, CAUSAL | SHARED_LAYOUT, ODD},
    {1, 1, 1, 128, 2, 3, 100, CAUSAL | TOP_LEFT | STEEP, PLAIN},
    {1, 2, 2, 88, 0.01, 1.5, 100, PADDED, BACKWARDS},
    {1, 1, 1, 200, 1.5, 2.2, 100, CAUSAL, TRANSPOSED},
    {1, 1, 1, 64, 1, 2, 0, 0, PLAIN},
    {1, 2, 1, 128, 5.5, 14.2, 40, CAUSAL, PLAIN},
};

static int check_cases(const char *kernel, bool is_backward) {
  int count = 0;
  for (int block = 16; block <= 128; block *= 2) {
    for (size_t at = 0; at < COUNT_OF(cases) - !getenv("ATT_BIG"); at++)
      count += cases[at].size <= 64 && strlen(kernel) > 14 && !is_backward ? 0 : check_case(&cases[at], block, cases[at].size > 64 ? THIN_BF16 : THIN_F16, is_backward, kernel);
  }
  return count;
}

static int check_forward(const char *kernel) { return check_cases(kernel, false); }
static int check_backward(const char *kernel) { return check_cases(kernel, true); }

TEST(attention_kernels_with_every_option, ANYWHERE) { for_each_kernel("attention", check_forward); }
TEST(attention_backward_kernels_with_every_option, ANYWHERE) { for_each_kernel("attention_backward", check_backward); }
