#include "core/status.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* No struct will grow this large, so a larger `size` was never initialised. */
enum { MAX_STRUCT_SIZE = 4096 };

static _Thread_local char message[512];

const char *thin_version(void) { return THIN_VERSION; }

const char *thin_last_error(void) { return message; }

void set_error_message(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
}

thin_status read_sized_struct(void *ours, size_t our_size, const void *theirs, const char *name) {
  memset(ours, 0, our_size);
  if (!theirs) return THIN_OK;
  size_t size = *(const size_t *)theirs;
  if (size < sizeof size || size > MAX_STRUCT_SIZE || size % sizeof size != 0) {
    return FAIL(THIN_INVALID, "%s->size is %zu; set it to the size of the struct", name, size);
  }
  for (size_t at = our_size; at < size; at++) {
    if (((const char *)theirs)[at] != 0) {
      return FAIL(THIN_UNSUPPORTED, "%s sets a field that thinmat %s does not have", name, THIN_VERSION);
    }
  }
  memcpy(ours, theirs, size < our_size ? size : our_size);
  *(size_t *)ours = our_size;
  return THIN_OK;
}

void write_sized_struct(void *theirs, const void *ours, size_t our_size) {
  size_t size = *(size_t *)theirs;
  memcpy(theirs, ours, size < our_size ? size : our_size);
  *(size_t *)theirs = size;
}
