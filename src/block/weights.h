/* The calls on sparse weights, for block patterns. */
#pragma once

#include "core/weights.h"

prune_function block_prune_weight;
pack_function block_pack_weight;
unpack_function block_unpack_weight;
export_function block_export_weight;
import_function block_import_weight;
linear_function block_linear_weight;
