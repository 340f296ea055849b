/* Moving tokens to their experts and back. */
#pragma once

#include "core/kernel.h"

extern const kernel_table routing_sort_table, routing_combine_table;

/* The files of those tables, for each device. */
extern const kernel routing_cpu_sort[], routing_gpu_sort[], routing_gpu_combine[];
