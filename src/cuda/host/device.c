#include "cuda/host/device.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/kernel.h"
#include "cuda/host/driver.h"

thin_status cuda_enter(const cuda_device *device, bool *switched) {
  void *current = NULL;
  TRY(DRIVER(cuCtxGetCurrent, &current));
  *switched = current != device->primary_context;
  return *switched ? DRIVER(cuCtxPushCurrent, device->primary_context) : THIN_OK;
}

void cuda_leave(bool switched) {
  void *ours;
  if (switched) cuda_driver.cuCtxPopCurrent(&ours);
}

static thin_status launch_on_device(const kernel *row, const kernel_job *job) {
  bool switched;
  TRY(cuda_enter(job->context->cuda, &switched));
  thin_status status = row->launch(job);
  cuda_leave(switched);
  return status;
}

static int compare_names(const void *a, const void *b) {
  return strcmp(((const cuda_function *)a)->name, ((const cuda_function *)b)->name);
}

void *cuda_find_function(const cuda_device *device, const char *name) {
  cuda_function key = {.name = name};
  const cuda_function *found =
      bsearch(&key, device->functions, device->function_count, sizeof key, compare_names);
  return found ? found->handle : NULL;
}

/* Loading a kernel can wait for the GPU, so all are loaded now and none at first use. */
static thin_status load_function(cuda_device *device, void *library, const char *name) {
  void *handle, *function;
  TRY(DRIVER(cuLibraryGetKernel, &handle, library, name));
  TRY(DRIVER(cuKernelGetFunction, &function, handle));
  TRY(DRIVER(cuFuncSetAttribute, function, FUNCTION_MAX_DYNAMIC_SHARED_BYTES, device->shared_bytes));
  cuda_function *grown = realloc(device->functions, (device->function_count + 1) * sizeof *grown);
  if (!grown) return FAIL(THIN_OUT_OF_MEMORY, "no memory for the list of kernels");
  device->functions = grown;
  grown[device->function_count++] = (cuda_function){name, function};
  return THIN_OK;
}

thin_status cuda_load_images(thin_context *context, const cuda_image *const *images) {
  cuda_device *device = context->cuda;
  for (; *images; images++) {
    if (!context_runs(context, (*images)->target)) continue;
    if (device->library_count == MAX_IMAGES) return FAIL(THIN_UNSUPPORTED, "too many CUDA images");
    void *library;
    TRY(DRIVER(cuLibraryLoadData, &library, (*images)->fatbin, NULL, NULL, 0, NULL, NULL, 0));
    device->libraries[device->library_count++] = library;
    for (const char *const *name = (*images)->entries; *name; name++)
      TRY(load_function(device, library, *name));
  }
  qsort(device->functions, device->function_count, sizeof *device->functions, compare_names);
  return THIN_OK;
}

static thin_status read_attributes(cuda_device *device) {
  int clock_khz, memory_khz, bus_bits;
  const struct {
    device_attribute attribute;
    int *value;
  } wanted[] = {
      {ATTRIBUTE_MAJOR, &device->major},         {ATTRIBUTE_MINOR, &device->minor},
      {ATTRIBUTE_SM_COUNT, &device->sm_count},   {ATTRIBUTE_SHARED_BYTES_PER_BLOCK, &device->shared_bytes},
      {ATTRIBUTE_L2_BYTES, &device->l2_bytes},   {ATTRIBUTE_CLOCK_KHZ, &clock_khz},
      {ATTRIBUTE_MEMORY_CLOCK_KHZ, &memory_khz}, {ATTRIBUTE_MEMORY_BUS_BITS, &bus_bits},
  };
  for (size_t at = 0; at < COUNT_OF(wanted); at++) {
    TRY(DRIVER(cuDeviceGetAttribute, wanted[at].value, wanted[at].attribute, device->handle));
  }
  device->cycles_per_us = clock_khz * 1e-3;
  device->bytes_per_us = 2e-3 * memory_khz * bus_bits / 8; /* two transfers a clock */
  return THIN_OK;
}

/* A cluster must fit in one group of SMs, and the groups' sizes differ from card to card. */
static thin_status count_cluster_slots(thin_context *context) {
  cuda_device *device = context->cuda;
  device->cluster_slots[1] = device->sm_count;
  for (unsigned size = 2; context_runs(context, TARGET_SM90) && size <= MAX_CLUSTER; size++) {
    launch_attribute cluster = {.id = LAUNCH_CLUSTER_SIZE, .value = {size, 1, 1}};
    launch_config config = {{size, 1, 1}, {128, 1, 1}, (unsigned)device->shared_bytes, NULL, &cluster, 1};
    TRY(DRIVER(cuOccupancyMaxActiveClusters, &device->cluster_slots[size],
               cuda_find_function(device, "sm80_fence"), &config));
  }
  return THIN_OK;
}

static thin_status prepare(thin_context *context) {
  TRY(cuda_load_images(context, cuda_images));
  TRY(count_cluster_slots(context));
  return DRIVER(cuMemAlloc, &context->cuda->first_fault, sizeof(uint64_t));
}

static thin_status identify(thin_context *context, int index) {
  cuda_device *device = context->cuda;
  int count;
  TRY(DRIVER(cuDeviceGetCount, &count));
  if (index >= count) return FAIL(THIN_UNSUPPORTED, "there is no GPU %d: the driver sees %d", index, count);
  char name[128];
  TRY(DRIVER(cuDeviceGet, &device->handle, index));
  TRY(DRIVER(cuDeviceGetName, name, sizeof name, device->handle));
  TRY(read_attributes(device));
  if (device->major < 8) {
    return FAIL(THIN_UNSUPPORTED,
                "%s is sm_%d%d, which has no sparse tensor cores; thinmat needs sm_80 or later", name,
                device->major, device->minor);
  }
  TRY(driver_check_version(cuda_driver.version, cuda_build_version, device->major > 9));
  /* sm_90a code runs on exactly that architecture, and on no later one. */
  context->targets = 1U << TARGET_SM80 | (unsigned)(device->major == 9 && device->minor == 0) << TARGET_SM90;
  snprintf(context->description, sizeof context->description, "%s (sm_%d%d, %d SMs, CUDA driver %d.%d)", name,
           device->major, device->minor, device->sm_count, cuda_driver.version / 1000,
           cuda_driver.version % 1000 / 10);
  return THIN_OK;
}

thin_status cuda_open(thin_context *context, int index) {
  if (index < 0) return FAIL(THIN_INVALID, "the GPU's index is %d", index);
  TRY(driver_load());
  cuda_device *device = context->cuda = calloc(1, sizeof *device);
  if (!device) return FAIL(THIN_OUT_OF_MEMORY, "no memory for a context");
  pthread_mutex_init(&device->fault_lock, NULL);
  context->launch = launch_on_device;
  TRY(identify(context, index));
  TRY(DRIVER(cuDevicePrimaryCtxRetain, &device->primary_context, device->handle));
  bool switched;
  TRY(cuda_enter(device, &switched));
  thin_status status = prepare(context);
  cuda_leave(switched);
  return status;
}

void cuda_close(thin_context *context) {
  cuda_device *device = context->cuda;
  if (!device) return;
  if (device->primary_context && cuda_driver.cuCtxPushCurrent(device->primary_context) == DRIVER_SUCCESS) {
    if (device->first_fault) cuda_driver.cuMemFree(device->first_fault);
    for (int at = 0; at < device->library_count; at++) cuda_driver.cuLibraryUnload(device->libraries[at]);
    cuda_leave(true);
    cuda_driver.cuDevicePrimaryCtxRelease(device->handle);
  }
  pthread_mutex_destroy(&device->fault_lock);
  free(device->functions);
  free(device);
}
