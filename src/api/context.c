/* Opening and closing a context, on whichever back end it names. */
#include <stdlib.h>

#include "cpu/cpu.h"
#include "cuda/host/device.h"

static thin_status open_device(thin_context *context, const thin_context_options *options) {
  switch (options->device) {
    case THIN_CPU: return cpu_open(context, options);
    case THIN_CUDA: return cuda_open(context, options->index);
  }
  return FAIL(THIN_INVALID, "%d is not a device", (int)options->device);
}

thin_status thin_context_create(const thin_context_options *options, thin_context **context) {
  if (!context) return FAIL(THIN_INVALID, "context is null");
  *context = NULL;
  thin_context_options settings;
  TRY(READ_STRUCT(&settings, options));
  thin_context *made = calloc(1, sizeof *made);
  if (!made) return FAIL(THIN_OUT_OF_MEMORY, "no memory for a context");
  thin_status status = open_device(made, &settings);
  if (status == THIN_OK) {
    *context = made;
  } else {
    thin_context_destroy(made);
  }
  return status;
}

void thin_context_destroy(thin_context *context) {
  if (!context) return;
  cpu_close(context);
  cuda_close(context);
  free(context);
}

const char *thin_context_describe(const thin_context *context) { return context ? context->description : ""; }
