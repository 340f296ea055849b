/* The activation-sparsity operations. A case's `out` and `in` are an MLP's neurons and hidden size, and for a
 * single product what they are for the dense layer that it replaces. */
#pragma once

#include "bench.h"
#include "reference/gather_call.h"

extern const bench_operation gather_operations[GATHER_OPERATIONS];
