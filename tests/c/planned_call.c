#include "planned_call.h"

#include "draws.h"

/* Asks the next listed kernel whether it takes the call, and after the last, plans the one that was drawn. */
static void plan_next_candidate(planned_call *run) {
  const char *name;
  do {
    name = thin_kernel_name(context, run->next_candidate++, NULL);
  } while (name && !is_kernel_wanted(name));
  run->is_drawing_kernel = name != NULL;
  run->call.kernel = name ? name : run->kernel;
}

void begin_planned_call(planned_call *run, const char *kernel) {
  *run = (planned_call){.kernel = kernel,
                        .plan = {.size = sizeof run->plan},
                        .call = {.size = sizeof run->call, .kernel = kernel, .plan = &run->plan}};
  if (!kernel && is_drawing() && one_in(2)) plan_next_candidate(run);
}

bool continue_planned_call(planned_call *run, thin_status status) {
  if (run->is_drawing_kernel) {
    if (status == THIN_OK && one_in(++run->candidates)) run->kernel = run->call.kernel;
    plan_next_candidate(run);
    return true;
  }
  run->status = status;
  if (!run->call.plan) {
    CHECK(status != THIN_UNSUPPORTED); /* the plan would have said so */
    if (status == THIN_OK) download(&run->workspace);
    return false;
  }
  if (status != THIN_OK) return false;
  add_to_case("kernel %s", run->plan.kernel);
  run->workspace = make_bytes(run->plan.workspace_bytes, 1);
  run->call.workspace = run->workspace.view.data;
  run->call.workspace_bytes = run->plan.workspace_bytes;
  run->call.plan = NULL;
  return true;
}

bool was_accepted(const char *kernel, thin_status status) {
  if (kernel && status == THIN_UNSUPPORTED) return false;
  CHECK_OK(status);
  return true;
}
