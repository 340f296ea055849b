/* What the files of the attention family share on the host. */
#pragma once

#include "attention/format/problem.h"
#include "core/kernel.h"

extern const kernel_table attention_table, attention_backward_table, attention_select_table,
    attention_fill_table;

extern const kernel sm90_attention[], sm80_attention[], split_attention[];
