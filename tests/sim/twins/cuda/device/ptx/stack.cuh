#pragma once

#include "cuda/device/ptx/bulk.cuh"

using sim::stack_load;
