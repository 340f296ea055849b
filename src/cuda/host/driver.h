/* The part of the CUDA driver's ABI that the library uses, so that host code builds without a toolkit and
 * runs without a driver. Numbers and layouts are those of CUDA 12.0, which later drivers keep. */
#pragma once

#include "core/common.h"
#include "cuda/ptx/tensor_map.h"
#include "thinmat.h"

enum { DRIVER_ABI_VERSION = 12000 };

typedef enum {
  DRIVER_SUCCESS = 0,
  DRIVER_INVALID_VALUE = 1,
  DRIVER_OUT_OF_MEMORY = 2,
  DRIVER_INVALID_CONTEXT = 201,
  DRIVER_NOT_FOUND = 500,
} driver_result;

typedef enum {
  ATTRIBUTE_CLOCK_KHZ = 13,
  ATTRIBUTE_SM_COUNT = 16,
  ATTRIBUTE_MEMORY_CLOCK_KHZ = 36,
  ATTRIBUTE_MEMORY_BUS_BITS = 37,
  ATTRIBUTE_L2_BYTES = 38,
  ATTRIBUTE_MAJOR = 75,
  ATTRIBUTE_MINOR = 76,
  ATTRIBUTE_SHARED_BYTES_PER_BLOCK = 97,
} device_attribute;

enum { FUNCTION_MAX_DYNAMIC_SHARED_BYTES = 8 };
enum { LAUNCH_CLUSTER_SIZE = 4, LAUNCH_DEPENDENT = 6 };
enum { MAP_UINT8 = 0, MAP_UINT16 = 1, MAP_UINT32 = 2 };
enum {
  MAP_SWIZZLE_NONE = 0,
  MAP_SWIZZLE_32 = 1,
  MAP_SWIZZLE_64 = 2,
  MAP_SWIZZLE_128 = 3,
  MAP_L2_PROMOTION_256 = 3
};

typedef struct {
  int id, padding;
  unsigned value[16];
} launch_attribute;

typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void *stream;
  launch_attribute *attributes;
  unsigned attribute_count;
} launch_config;

/* Device addresses are declared as pointers, which 64-bit ABIs pass alike. */
#define DRIVER_ENTRIES(ENTRY)                                                                                \
  ENTRY(cuInit, unsigned flags)                                                                              \
  ENTRY(cuGetErrorString, driver_result result, const char **text)                                           \
  ENTRY(cuDeviceGetCount, int *count)                                                                        \
  ENTRY(cuDeviceGet, int *device, int index)                                                                 \
  ENTRY(cuDeviceGetName, char *name, int capacity, int device)                                               \
  ENTRY(cuDeviceGetAttribute, int *value, device_attribute attribute, int device)                            \
  ENTRY(cuDevicePrimaryCtxRetain, void **context, int device)                                                \
  ENTRY(cuDevicePrimaryCtxRelease, int device)                                                               \
  ENTRY(cuCtxGetCurrent, void **context)                                                                     \
  ENTRY(cuCtxPushCurrent, void *context)                                                                     \
  ENTRY(cuCtxPopCurrent, void **context)                                                                     \
  ENTRY(cuLibraryLoadData, void **library, const void *image, void *jit_options, void *jit_values,           \
        unsigned jit_count, void *options, void *values, unsigned count)                                     \
  ENTRY(cuLibraryUnload, void *library)                                                                      \
  ENTRY(cuLibraryGetKernel, void **kernel, void *library, const char *name)                                  \
  ENTRY(cuKernelGetFunction, void **function, void *kernel)                                                  \
  ENTRY(cuFuncSetAttribute, void *function, int attribute, int value)                                        \
  ENTRY(cuOccupancyMaxActiveClusters, int *count, void *function, const launch_config *config)               \
  ENTRY(cuLaunchKernelEx, const launch_config *config, void *function, void **parameters, void **extra)      \
  ENTRY(cuTensorMapEncodeTiled, tensor_map *map, int type, unsigned rank, void *data, const uint64_t *sizes, \
        const uint64_t *strides, const unsigned *box, const unsigned *steps, int interleave, int swizzle,    \
        int promotion, int fill)                                                                             \
  ENTRY(cuMemAlloc, void **data, size_t bytes)                                                               \
  ENTRY(cuMemFree, void *data)                                                                               \
  ENTRY(cuMemsetD8Async, void *data, unsigned char value, size_t bytes, void *stream)                        \
  ENTRY(cuMemcpyAsync, void *to, const void *from, size_t bytes, void *stream)                               \
  ENTRY(cuStreamIsCapturing, void *stream, int *capturing)                                                   \
  ENTRY(cuStreamSynchronize, void *stream)

#define DRIVER_FIELD(name, ...) driver_result (*name)(__VA_ARGS__);

typedef struct {
  int version; /* 13000 for CUDA 13.0 */
  DRIVER_ENTRIES(DRIVER_FIELD)
} driver_table;

/* Valid once driver_load has succeeded. */
extern driver_table cuda_driver;

/* Machine code runs on any driver of the major version that built it. PTX, which a driver compiles for GPUs
 * after Hopper, also needs the minor version. */
extern const int cuda_build_version;
thin_status driver_check_version(int driver, int build, bool compiles_ptx);

/* Opens the driver the first time it is called. */
thin_status driver_load(void);

/* Stores the address of one more entry of the loaded driver in the function pointer at `entry`. */
bool driver_resolve(const char *name, void *entry);

thin_status driver_check(driver_result result, const char *what);

/* Calls an entry of the table, and gives a thin_status. */
#define DRIVER(name, ...) driver_check(cuda_driver.name(__VA_ARGS__), #name)
