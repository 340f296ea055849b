/* A GPU as a device: what it is, and the kernels loaded on it. */
#pragma once

#include <pthread.h>

#include "core/context.h"
#include "cuda/host/images.h"

enum { MAX_CLUSTER = 8, MAX_IMAGES = 64 };
enum { RESERVED_SHARED_BYTES = 1024 }; /* the driver takes this much for each block */

typedef struct {
  const char *name;
  void *handle;
} cuda_function;

typedef struct cuda_device {
  int handle;
  void *primary_context;
  int major, minor;
  int sm_count;
  int shared_bytes;                   /* the most that one block can have */
  int cluster_slots[MAX_CLUSTER + 1]; /* how many clusters of each size run at once, a block to an SM */
  int l2_bytes;
  double bytes_per_us;  /* peak memory bandwidth */
  double cycles_per_us; /* peak SM clock */

  void *libraries[MAX_IMAGES];
  int library_count;
  cuda_function *functions; /* sorted by name */
  size_t function_count;

  /* Where a validating kernel reports to a set-up call. */
  pthread_mutex_t fault_lock;
  void *first_fault;
} cuda_device;

/* The shared memory that each block can have, if an SM is to hold this many. */
static inline int cuda_shared_bytes_each(const cuda_device *device, int blocks) {
  return (device->shared_bytes + RESERVED_SHARED_BYTES) / blocks - RESERVED_SHARED_BYTES;
}

thin_status cuda_open(thin_context *context, int index);
void cuda_close(thin_context *context);

/* Makes the device current on this thread, if it is not. Pass `switched` to cuda_leave. */
thin_status cuda_enter(const cuda_device *device, bool *switched);
void cuda_leave(bool switched);

/* Loads those of a null-terminated list of images that the device runs. The device must be current. */
thin_status cuda_load_images(thin_context *context, const cuda_image *const *images);

/* Null if no such kernel is loaded. */
void *cuda_find_function(const cuda_device *device, const char *name);
