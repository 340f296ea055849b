/* Running an operation as a user would: plan it, give it the workspace that it asks for, and call it. */
#pragma once

#include "tensors.h"

typedef struct {
  const char *kernel;
  thin_plan plan;
  thin_call call;
  test_tensor workspace;
  size_t next_candidate; /* of a property test's draw */
  int64_t candidates;
  bool is_drawing_kernel;
  thin_status status;
} planned_call;

void begin_planned_call(planned_call *run, const char *kernel);

/* Takes the status of `run->call`, and says whether there is another to make. */
bool continue_planned_call(planned_call *run, thin_status status);

/* Gives the status of function(..., call). The workspace is at an odd address, full of NaN, and guarded.
 * A null kernel means the automatic choice, or in half of a property test's cases any that takes the call. */
#define PLAN_AND_RUN(kernel, function, ...)                                           \
  ({                                                                                  \
    planned_call run_;                                                                \
    begin_planned_call(&run_, kernel);                                                \
    while (continue_planned_call(&run_, function(__VA_ARGS__, &run_.call))) continue; \
    run_.status;                                                                      \
  })

/* False if a forced kernel refused the call. Any other failure ends the test. */
bool was_accepted(const char *kernel, thin_status status);
