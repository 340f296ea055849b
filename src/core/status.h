/* Reporting failures, and reading the public structs that start with their size. */
#pragma once

#include "thinmat.h"

/* Returns from the calling function unless the expression gives THIN_OK. */
#define TRY(expression)                             \
  do {                                              \
    thin_status try_status_ = (expression);         \
    if (try_status_ != THIN_OK) return try_status_; \
  } while (0)

/* Sets this thread's message, and evaluates to `status`. */
#define FAIL(status, ...) (set_error_message(__VA_ARGS__), (status))

void set_error_message(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Copies a caller's struct into ours, whichever release it was compiled against. Null gives the defaults. */
#define READ_STRUCT(ours, theirs) read_sized_struct((ours), sizeof *(ours), (theirs), #theirs)

/* Returns from the calling function unless it can read a struct whose `reserved` field is zero. That keeps
 * the field free for a later release. */
#define TRY_READ_RESERVING(ours, theirs)                                               \
  do {                                                                                 \
    TRY(READ_STRUCT(ours, theirs));                                                    \
    if ((ours)->reserved) return FAIL(THIN_INVALID, #theirs "->reserved is not zero"); \
  } while (0)

/* Copies ours back, as far as the caller's struct reaches. READ_STRUCT must have accepted it. */
#define WRITE_STRUCT(theirs, ours) write_sized_struct((theirs), (ours), sizeof *(ours))

thin_status read_sized_struct(void *ours, size_t our_size, const void *theirs, const char *name);
void write_sized_struct(void *theirs, const void *ours, size_t our_size);
