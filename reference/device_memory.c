#include "reference/device_memory.h"

#include <stdlib.h>
#include <string.h>

#include "core/status.h"
#include "cuda/host/device.h"
#include "cuda/host/driver.h"

/* Leaves the thread's CUDA context as it was, so that the tests notice a library call that relies on one. */
#define RETURN_FROM_GPU(context, name, ...)                            \
  do {                                                                 \
    bool switched;                                                     \
    TRY(cuda_enter((context)->cuda, &switched));                       \
    thin_status status = DRIVER(name, __VA_ARGS__);                    \
    if (status == THIN_OK) status = DRIVER(cuStreamSynchronize, NULL); \
    cuda_leave(switched);                                              \
    return status;                                                     \
  } while (0)

thin_status device_allocate(const thin_context *context, size_t bytes, void **data) {
  *data = NULL;
  if (bytes == 0) return THIN_OK;
  if (context->cuda) RETURN_FROM_GPU(context, cuMemAlloc, data, bytes);
  return posix_memalign(data, 256, bytes) == 0 ? THIN_OK
                                               : FAIL(THIN_OUT_OF_MEMORY, "no memory for %zu bytes", bytes);
}

static thin_status free_on_gpu(const thin_context *context, void *data) {
  RETURN_FROM_GPU(context, cuMemFree, data);
}

void device_free(const thin_context *context, void *data) {
  if (!context->cuda) {
    free(data);
  } else if (data) {
    free_on_gpu(context, data);
  }
}

thin_status device_copy(const thin_context *context, void *to, const void *from, size_t bytes) {
  if (bytes == 0) return THIN_OK;
  if (context->cuda) RETURN_FROM_GPU(context, cuMemcpyAsync, to, from, bytes, NULL);
  memcpy(to, from, bytes);
  return THIN_OK;
}

thin_status device_fill(const thin_context *context, void *data, unsigned char value, size_t bytes) {
  if (bytes == 0) return THIN_OK;
  if (context->cuda) RETURN_FROM_GPU(context, cuMemsetD8Async, data, value, bytes, NULL);
  memset(data, value, bytes);
  return THIN_OK;
}
