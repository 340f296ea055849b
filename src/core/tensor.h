/* Tensor views on the host, and checks on them. `name` is what the message calls the argument. */
#pragma once

#include "core/common.h"
#include "thinmat.h"

/* That the view is well formed, and has this rank and a type in the set `dtypes`. */
thin_status check_tensor(const thin_tensor *tensor, const char *name, int rank, unsigned dtypes);

/* As check_tensor, for exactly this type and shape. */
thin_status check_vector(const thin_tensor *tensor, const char *name, thin_dtype dtype, int64_t length);
thin_status check_matrix(const thin_tensor *tensor, const char *name, thin_dtype dtype, int64_t rows,
                         int64_t columns);

/* That no two elements of a checked view share an address. */
thin_status check_writable(const thin_tensor *output, const char *name);

/* That two checked views share no memory. */
thin_status check_apart(const thin_tensor *output, const char *output_name, const thin_tensor *other,
                        const char *other_name);

thin_status check_activation(thin_activation activation);

bool tensor_is_empty(const thin_tensor *tensor);
bool tensors_are_the_same(const thin_tensor *a, const thin_tensor *b);

/* Some rows of a matrix, or elements of a vector. A view without data stays without. */
thin_tensor rows_of(const thin_tensor *tensor, int64_t first, int64_t count);

/* Whether a matrix's rows are contiguous, in rising order, and each start on a multiple of `bytes`. */
bool rows_are_aligned(const thin_tensor *matrix, int bytes);
