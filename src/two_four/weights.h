/* The calls on sparse weights, for 2:4. */
#pragma once

#include "core/weights.h"

prune_function two_four_prune_weight;
pack_function two_four_pack_weight;
unpack_function two_four_unpack_weight;
export_function two_four_export_weight;
import_function two_four_import_weight;
linear_function two_four_linear_weight;
