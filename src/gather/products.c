/* The gathered and thresholded products and MLPs: check, choose, launch. */
#include <inttypes.h>

#include "core/status.h"
#include "core/tensor.h"
#include "cpu/cpu.h"
#include "gather/gather.h"

DECLARE_VECTOR_KERNELS(gather_products);
extern const kernel gather_gpu_products[];

static const kernel *const files[] = {gather_gpu_products, VECTOR_VARIANTS(gather_products), NULL};

const kernel_table gather_products_table = {"gather", files};

/* Checks an input and copies it to `kept`. */
static thin_status take_matrix(const thin_tensor *input, const char *name, int64_t rows, int64_t columns,
                               const thin_tensor *y, thin_tensor *kept) {
  TRY(check_matrix(input, name, y->dtype, rows, columns));
  *kept = *input;
  return check_apart(y, "y", input, name);
}

static thin_status take_bias(const thin_tensor *bias, const char *name, int64_t length, const thin_tensor *y,
                             thin_tensor *kept) {
  if (!bias) return THIN_OK;
  TRY(check_vector(bias, name, y->dtype, length));
  *kept = *bias;
  return check_apart(y, "y", bias, name);
}

/* Takes the type and the sizes from x and from a weight. */
static thin_status start_problem(const thin_context *context, const thin_tensor *x, const thin_tensor *weight,
                                 const char *name, gather_problem *p) {
  TRY(check_context(context));
  TRY(check_tensor(weight, name, 2, DTYPES_FLOAT));
  TRY(check_tensor(x, "x", 2, DTYPE_BIT(weight->dtype)));
  *p = (gather_problem){.dtype = weight->dtype,
                        .tokens = x->shape[0],
                        .neurons = weight->shape[0],
                        .hidden = weight->shape[1],
                        .list.length = weight->shape[0]};
  return THIN_OK;
}

static thin_status check_output(const gather_problem *p, const thin_tensor *y, int64_t columns) {
  TRY(check_matrix(y, "y", p->dtype, p->tokens, columns));
  TRY(check_writable(y, "y"));
  if (p->list.indices.rank) TRY(check_apart(y, "y", &p->list.indices, "indices"));
  return p->list.count.rank ? check_apart(y, "y", &p->list.count, "count") : THIN_OK;
}

static thin_status check_threshold(float threshold) {
  return threshold >= 0 ? THIN_OK : FAIL(THIN_INVALID, "threshold is %g; expected 0 or more", threshold);
}

static thin_status check_host_list(const neuron_list *list, int64_t neurons) {
  int64_t count = entries_in_use(list);
  if (count < 0 || count > list->length) {
    return FAIL(THIN_INVALID, "count is %" PRId64 "; expected 0 to %" PRId64, count, list->length);
  }
  for (int64_t entry = 0; entry < count; entry++) {
    int64_t neuron = neuron_of(list, entry);
    if (neuron >= 0 && neuron < neurons) continue;
    return FAIL(THIN_INVALID, "indices[%" PRId64 "] is %" PRId64 ", and there are %" PRId64 " neurons", entry,
                neuron, neurons);
  }
  return THIN_OK;
}

static thin_status run(const thin_context *context, const gather_problem *p, const thin_tensor *y,
                       const thin_call *call) {
  thin_call how;
  TRY(READ_STRUCT(&how, call));
  /* A plan may be asked for before the indices have been written. */
  if (!context->cuda && !how.plan && p->list.indices.rank) TRY(check_host_list(&p->list, p->neurons));
  return dispatch(&gather_products_table, context, p->dtype, tensor_is_empty(y) ? NULL : p, call);
}

static thin_status read_options(const thin_gather_options *options, thin_gather_options *settings) {
  TRY_READ_RESERVING(settings, options);
  return check_activation(settings->activation);
}

thin_status thin_gather_gemv(const thin_context *context, const thin_tensor *x, const thin_tensor *weight,
                             const thin_selection *selection, const thin_tensor *y,
                             const thin_gather_options *options, const thin_call *call) {
  gather_problem p;
  thin_gather_options settings;
  TRY(start_problem(context, x, weight, "weight", &p));
  TRY(read_options(options, &settings));
  TRY(gather_read_selection(selection, &p.list));
  TRY(check_output(&p, y, p.list.length));
  p.projects = true;
  p.project = (project_stage){.y = *y, .activation = settings.activation};
  TRY(take_matrix(x, "x", p.tokens, p.hidden, y, &p.project.x));
  TRY(take_matrix(weight, "weight", p.neurons, p.hidden, y, &p.project.weight));
  TRY(take_bias(settings.bias, "bias", p.neurons, y, &p.project.bias));
  return run(context, &p, y, call);
}

static thin_status take_combine_operands(gather_problem *p, const thin_tensor *x, const thin_tensor *weight,
                                         const thin_tensor *y, const thin_gather_options *options) {
  thin_gather_options settings;
  TRY(read_options(options, &settings));
  TRY(check_output(p, y, p->hidden));
  p->combines = true;
  p->combine = (combine_stage){.y = *y, .activation = settings.activation};
  TRY(take_matrix(x, "x", p->tokens, p->list.length, y, &p->combine.x));
  TRY(take_matrix(weight, "weight", p->neurons, p->hidden, y, &p->combine.weight));
  return take_bias(settings.bias, "bias", p->hidden, y, &p->combine.bias);
}

thin_status thin_gather_transposed_gemv(const thin_context *context, const thin_tensor *x,
                                        const thin_tensor *weight, const thin_selection *selection,
                                        const thin_tensor *y, const thin_gather_options *options,
                                        const thin_call *call) {
  gather_problem p;
  TRY(start_problem(context, x, weight, "weight", &p));
  TRY(gather_read_selection(selection, &p.list));
  TRY(take_combine_operands(&p, x, weight, y, options));
  return run(context, &p, y, call);
}

thin_status thin_threshold_linear(const thin_context *context, const thin_tensor *x,
                                  const thin_tensor *weight, float threshold, const thin_tensor *y,
                                  const thin_gather_options *options, const thin_call *call) {
  TRY(check_tensor(weight, "weight", 2, DTYPES_FLOAT));
  TRY(check_threshold(threshold));
  const thin_tensor columns = transposed(*weight);
  gather_problem p;
  TRY(start_problem(context, x, &columns, "weight", &p));
  TRY(take_combine_operands(&p, x, &columns, y, options));
  p.combine.masks_x = true;
  p.combine.threshold = threshold;
  return run(context, &p, y, call);
}

/* The usual mistake is a down projection as PyTorch stores it, so the message spells the layout out. */
static thin_status take_mlp_weight(const gather_problem *p, const thin_tensor *weight, const char *name,
                                   const thin_tensor *y, thin_tensor *kept) {
  TRY(check_tensor(weight, name, 2, DTYPE_BIT(p->dtype)));
  if (weight->shape[0] == p->neurons && weight->shape[1] == p->hidden) {
    return take_matrix(weight, name, p->neurons, p->hidden, y, kept);
  }
  return FAIL(THIN_INVALID,
              "%s is [%" PRId64 ", %" PRId64 "]; expected [neurons, hidden] = [%" PRId64 ", %" PRId64 "]",
              name, weight->shape[0], weight->shape[1], p->neurons, p->hidden);
}

static thin_status take_first_stage(gather_problem *p, const thin_tensor *x, const thin_mlp *mlp,
                                    const thin_tensor *y) {
  project_stage *stage = &p->project;
  if (mlp->gate_bias && !mlp->gate) return FAIL(THIN_INVALID, "there is a gate_bias and no gate");
  TRY(check_activation(mlp->activation));
  stage->activation = mlp->activation;
  TRY(take_matrix(x, "x", p->tokens, p->hidden, y, &stage->x));
  TRY(take_mlp_weight(p, mlp->up, "up", y, mlp->gate ? &stage->up : &stage->weight));
  TRY(take_bias(mlp->up_bias, "up_bias", p->neurons, y, mlp->gate ? &stage->up_bias : &stage->bias));
  if (!mlp->gate) return THIN_OK;
  TRY(take_mlp_weight(p, mlp->gate, "gate", y, &stage->weight));
  return take_bias(mlp->gate_bias, "gate_bias", p->neurons, y, &stage->bias);
}

/* A null list means every neuron. */
static thin_status describe_mlp(const thin_context *context, const thin_tensor *x, const thin_mlp *mlp,
                                const neuron_list *list, const thin_tensor *y, gather_problem *p) {
  thin_mlp parts;
  if (!mlp) return FAIL(THIN_INVALID, "mlp is null");
  TRY_READ_RESERVING(&parts, mlp);
  TRY(start_problem(context, x, parts.up, "up", p));
  if (x->shape[1] != p->hidden) {
    return FAIL(THIN_INVALID,
                "up is [%" PRId64 ", %" PRId64 "]; expected [neurons, hidden], and x has hidden = %" PRId64,
                p->neurons, p->hidden, x->shape[1]);
  }
  if (list) p->list = *list;
  p->projects = p->combines = true;
  TRY(check_output(p, y, p->hidden));
  TRY(take_first_stage(p, x, &parts, y));
  p->combine.y = *y;
  TRY(take_mlp_weight(p, parts.down_t, "down_t", y, &p->combine.weight));
  return take_bias(parts.down_bias, "down_bias", p->hidden, y, &p->combine.bias);
}

thin_status thin_gather_mlp(const thin_context *context, const thin_tensor *x, const thin_mlp *mlp,
                            const thin_selection *selection, const thin_tensor *y, const thin_call *call) {
  gather_problem p;
  neuron_list list;
  TRY(gather_read_selection(selection, &list));
  TRY(describe_mlp(context, x, mlp, &list, y, &p));
  return run(context, &p, y, call);
}

thin_status thin_threshold_mlp(const thin_context *context, const thin_tensor *x, const thin_mlp *mlp,
                               float threshold, const thin_tensor *y, const thin_call *call) {
  gather_problem p;
  TRY(check_threshold(threshold));
  TRY(describe_mlp(context, x, mlp, NULL, y, &p));
  /* A gate leaves exact zeros for the second stage to skip. Without one, that stage applies the threshold. */
  p.project.gate_first = p.project.up.rank != 0;
  p.project.threshold = threshold;
  p.combine.masks_x = true;
  p.combine.threshold = p.project.gate_first ? 0 : threshold;
  return run(context, &p, y, call);
}
