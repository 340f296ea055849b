#include "attention_call.h"

#include "core/dtype.h"
#include "numbers.h"

enum { MOST_ELEMENTS = 256 };

static const thin_tensor *optional(const attention_call *a, attention_tensor which) {
  return a->tensors[which].rank ? &a->tensors[which] : NULL;
}

thin_status call_attention(const attention_call *a, bool is_backward, const thin_call *call) {
  const thin_tensor *t = a->tensors;
  const thin_attention_options options = {sizeof options, &a->scale, optional(a, KEY_MASK),
                                          a->is_causal,   0,         a->is_causal ? &a->diagonal : NULL};
  if (!is_backward)
    return thin_attention(a->context, &a->layout, &t[Q], &t[K], &t[V], &t[O], optional(a, LSE), &options,
                          call);
  const thin_attention_gradients gradients = {sizeof gradients, &t[D_O],         optional(a, D_LSE),
                                              optional(a, DQ),  optional(a, DK), optional(a, DV)};
  return thin_attention_backward(a->context, &a->layout, &t[Q], &t[K], &t[V], &t[O], &t[LSE], &gradients,
                                 &options, call);
}

typedef struct {
  double at[MOST_ELEMENTS];
} token_values;

static int head_size(const attention_call *a) { return (int)a->mirrors[Q].shape[3]; }
static int group_size(const attention_call *a) {
  return (int)(a->mirrors[Q].shape[1] / a->mirrors[K].shape[1]);
}

/* A token of a tensor of rank 3 is one value. */
static void read_token(token_values *to, const attention_call *a, attention_tensor which, int batch, int head,
                       int token) {
  const thin_tensor *from = &a->mirrors[which];
  const int64_t start = batch * from->strides[0] + head * from->strides[1] + token * from->strides[2];
  to->at[0] = 0;
  for (int at = 0; at < (from->rank == 4 ? from->shape[3] : from->rank == 3); at++)
    to->at[at] = load_float(from->data, from->dtype, start + at * from->strides[3]);
}

static bool sees(const attention_call *a, int batch, int head, int query, int key) {
  const thin_tensor *mask = &a->mask, *padding = &a->mirrors[KEY_MASK];
  const int64_t place[] = {batch % mask->shape[0], head % mask->shape[1], query / a->layout.block,
                           key / a->layout.block};
  int64_t at = 0;
  for (int axis = 0; axis < 4; axis++) at += place[axis] * mask->strides[axis];
  if (!((const uint8_t *)mask->data)[at] || (a->is_causal && key > query + a->diagonal)) return false;
  return !padding->rank ||
         ((const uint8_t *)padding->data)[batch * padding->strides[0] + key * padding->strides[1]];
}

typedef struct {
  double sum, magnitude;
} term_sum;

static term_sum dot(const attention_call *a, const token_values *x, const token_values *y) {
  term_sum total = {0, 0};
  for (int at = 0; at < head_size(a); at++) {
    total.sum += x->at[at] * y->at[at];
    total.magnitude += fabs(x->at[at] * y->at[at]);
  }
  return total;
}

/* An exact sum of weighted tokens, and how far each element may stray. */
typedef struct {
  token_values sum, allowance;
} mixture;

static void mix(const attention_call *a, mixture *into, const token_values *token, double weight,
                double slack) {
  const thin_dtype dtype = a->mirrors[Q].dtype;
  slack +=
      fabs(weight) * (unit_in_last_place(1, dtype) / 2 + 0x1p-18) + (dtype == THIN_F16 ? 0x1p-25 : 0x1p-120);
  for (int at = 0; at < head_size(a); at++) {
    into->sum.at[at] += weight * token->at[at];
    into->allowance.at[at] += slack * fabs(token->at[at]);
  }
}

static double mixture_error(const attention_call *a, const mixture *exact, double factor,
                            attention_tensor which, int batch, int head, int token) {
  token_values got;
  double error = 0;
  read_token(&got, a, which, batch, head, token);
  for (int at = 0; at < head_size(a); at++) {
    const double expected = factor * exact->sum.at[at], allowance = factor * exact->allowance.at[at];
    if (got.at[at] == expected) continue;
    const double rounding = allowance > 0 ? unit_in_last_place(expected, a->mirrors[which].dtype) : 0;
    error = worse(error, fabs(got.at[at] - expected) / (rounding + allowance));
  }
  return error;
}

/* The error of a score in fp32, which is the relative error of its weight. */
static double score_slack(const attention_call *a, term_sum score) {
  return 0x1p-21 * a->scale * score.magnitude;
}

double attention_output_error(const attention_call *a, int batch, int head, int query) {
  const int keys = (int)a->mirrors[K].shape[2], key_head = head / group_size(a);
  token_values q, other;
  read_token(&q, a, Q, batch, head, query);
  double top = -INFINITY, total = 0, slack = 0;
  mixture exact = {0};
  for (int pass = 0; pass < 2; pass++) {
    for (int key = 0; key < keys; key++) {
      if (!sees(a, batch, head, query, key)) continue;
      read_token(&other, a, K, batch, key_head, key);
      const term_sum score = dot(a, &q, &other);
      if (pass == 0) {
        top = fmax(top, a->scale * score.sum);
        slack = fmax(slack, score_slack(a, score));
        continue;
      }
      const double weight = exp(a->scale * score.sum - top);
      read_token(&other, a, V, batch, key_head, key);
      mix(a, &exact, &other, weight, 2 * slack * weight);
      total += weight;
    }
  }
  const double error = mixture_error(a, &exact, total > 0 ? 1 / total : 0, O, batch, head, query);
  const double lse = top + log(total);
  read_token(&other, a, LSE, batch, head, query);
  if (!a->mirrors[LSE].rank || other.at[0] == lse) return error;
  return worse(error, fabs(other.at[0] - lse) / (slack + 0x1p-18 + 0x1p-21 * fabs(lse)));
}

/* What a query and a key that it sees add to the gradients. */
static void add_pair(const attention_call *a, mixture gradients[3], int batch, int head, int query, int key) {
  token_values t[D_LSE + 1];
  for (attention_tensor which = Q; which <= D_LSE; which++) {
    const bool of_key = which == K || which == V;
    read_token(&t[which], a, which, batch, of_key ? head / group_size(a) : head, of_key ? key : query);
  }
  const term_sum score = dot(a, &t[Q], &t[K]), slope = dot(a, &t[D_O], &t[V]), delta = dot(a, &t[D_O], &t[O]);
  const double weight = exp(a->scale * score.sum - t[LSE].at[0]);
  const double gradient = weight * (slope.sum - delta.sum + t[D_LSE].at[0]);
  const double drift = score_slack(a, score) + 0x1p-21 * fabs(t[LSE].at[0]);
  const double slack = drift * fabs(gradient) + 0x1p-21 * weight * (slope.magnitude + delta.magnitude + 1);
  mix(a, &gradients[0], &t[K], gradient, slack);
  mix(a, &gradients[1], &t[Q], gradient, slack);
  mix(a, &gradients[2], &t[D_O], weight, drift * weight);
}

double attention_query_gradient_error(const attention_call *a, int batch, int head, int query) {
  mixture gradients[3] = {0};
  for (int key = 0; key < a->mirrors[K].shape[2]; key++) {
    if (sees(a, batch, head, query, key)) add_pair(a, gradients, batch, head, query, key);
  }
  return mixture_error(a, &gradients[0], a->scale, DQ, batch, head, query);
}

double attention_key_gradients_error(const attention_call *a, int batch, int key_head, int key) {
  mixture gradients[3] = {0};
  for (int head = key_head * group_size(a); head < (key_head + 1) * group_size(a); head++) {
    for (int query = 0; query < a->mirrors[Q].shape[2]; query++) {
      if (sees(a, batch, head, query, key)) add_pair(a, gradients, batch, head, query, key);
    }
  }
  return worse(mixture_error(a, &gradients[1], a->scale, DK, batch, key_head, key),
               mixture_error(a, &gradients[2], 1, DV, batch, key_head, key));
}
