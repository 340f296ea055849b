/* What the files of the 2:4 family share on the host. */
#pragma once

#include "core/kernel.h"

extern const kernel_table two_four_convert, two_four_linear, two_four_prune_and_pack, two_four_decay;

/* The descriptor of a weight on this device, without its data. */
thin_packed two_four_describe(const thin_context *context, thin_dtype dtype, int64_t rows, int64_t columns);

/* Gives `made` the caller's memory, if there is any yet. */
thin_status two_four_adopt_storage(const thin_packed *packed, thin_packed *made);

/* That a descriptor is one that packing made for this device. Copies it to `weight`. */
thin_status two_four_check_packed(const thin_context *context, const thin_packed *packed,
                                  thin_packed *weight);

/* That a checked output lies outside the packed bytes. */
thin_status two_four_check_apart(const thin_tensor *output, const char *name, const thin_packed *weight);

typedef struct {
  thin_tensor x, y;
  thin_tensor bias; /* its data is null when there is none */
  thin_activation activation;
  thin_dtype dtype;
  const char *weight;
  int64_t tokens, rows, columns;
} linear_problem;
