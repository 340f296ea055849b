/* Memory on a context's device, for the benchmark and the tests. Every call has finished when it returns. */
#pragma once

#include "core/context.h"

thin_status device_allocate(const thin_context *context, size_t bytes, void **data);
void device_free(const thin_context *context, void *data);

/* Either side may be on the host. */
thin_status device_copy(const thin_context *context, void *to, const void *from, size_t bytes);
thin_status device_fill(const thin_context *context, void *data, unsigned char value, size_t bytes);
