/* The compiled .cu files. The build generates the definitions (cmake/embed_image.cmake). */
#pragma once

#include "core/context.h"

typedef struct {
  kernel_target target;
  const void *fatbin;
  const char *const *entries; /* the kernels' names, null-terminated */
} cuda_image;

/* Null-terminated. */
extern const cuda_image *const cuda_images[];
