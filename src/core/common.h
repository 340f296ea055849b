/* Small things that host code and device code both use. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __CUDACC__
#define HOST_DEVICE static inline __host__ __device__
#define UNROLL _Pragma("unroll")
#elif defined(__cplusplus)
#define HOST_DEVICE static inline
#define UNROLL /* the simulator compiles faster without */
#else
#define HOST_DEVICE static inline
#define UNROLL _Pragma("GCC unroll 16")
#endif

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

HOST_DEVICE int64_t divide_up(int64_t value, int64_t unit) { return (value + unit - 1) / unit; }
HOST_DEVICE int64_t round_up(int64_t value, int64_t unit) { return divide_up(value, unit) * unit; }
HOST_DEVICE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
HOST_DEVICE int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
HOST_DEVICE bool is_aligned(const void *address, size_t bytes) { return (uintptr_t)address % bytes == 0; }
