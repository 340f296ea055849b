/* The descriptor that TMA reads. Kernels receive it inside their parameter struct. */
#pragma once

#include <stdint.h>

typedef struct __attribute__((aligned(64))) {
  uint64_t opaque[16];
} tensor_map;
