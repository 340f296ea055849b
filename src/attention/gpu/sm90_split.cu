#include "attention/gpu/split.cuh"

FOR_16_BIT(SPLIT_KERNELS, 90)
