// The simulator's face: a libcuda.so.1 with the entries that the library uses. docs/internals/simulator.md
// lists its settings.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>

#include "machine.h"

extern "C" {
#include "cuda/host/driver.h"
}

namespace sim {
namespace {

constexpr card CARDS[] = {
    {"h100", "Simulated H100", 9, 0, 132, 232448},
    {"a100", "Simulated A100", 8, 0, 108, 166912},
    {"ada", "Simulated RTX 4090", 8, 9, 128, 101376},
    {"turing", "Simulated T4", 7, 5, 40, 65536},
};
constexpr int DEFAULT_SHARED_LIMIT = 48 << 10, MAX_PORTABLE_CLUSTER = 8, ALLOCATION_ALIGNMENT = 256;

struct function {
  kernel_info kernel;
  int shared_limit;
};

std::map<std::string, function> &functions() {
  static std::map<std::string, function> registered;
  return registered;
}

std::mutex lock;
int primary_context;
thread_local int contexts_pushed;
thread_local std::string last_error;

int setting(const char *name, int otherwise) {
  const char *text = getenv(name);
  return text ? atoi(text) : otherwise;
}

driver_result refuse(const std::string &why, driver_result result = DRIVER_INVALID_VALUE) {
  last_error = why;
  return result;
}

driver_result need_context() {
  return contexts_pushed ? DRIVER_SUCCESS : refuse("no context is current", DRIVER_INVALID_CONTEXT);
}

template <class Value>
driver_result give(Value *to, Value value) {
  *to = value;
  return DRIVER_SUCCESS;
}

unsigned attribute_of(const launch_config *config, int id, unsigned otherwise) {
  for (unsigned at = 0; at < config->attribute_count; at++) {
    if (config->attributes[at].id == id) return config->attributes[at].value[0];
  }
  return otherwise;
}

const char *fault_of(const launch &grid, const function &target, const launch_config *config) {
  if (config->grid[1] * config->grid[2] * config->block[1] * config->block[2] != 1)
    return "only x is modelled";
  if (grid.blocks < 1 || grid.threads < 1) return "the grid is empty";
  if (grid.threads > target.kernel.max_threads) return "the block exceeds the kernel's launch bounds";
  if (grid.shared_bytes > target.shared_limit) return "too much shared memory";
  if ((grid.cluster > 1 || grid.dependent) && machine.model.major < 9)
    return "clusters and dependent launch need sm_90";
  if (grid.cluster > std::min(MAX_PORTABLE_CLUSTER, machine.model.sm_count))
    return "the cluster is too large";
  return grid.blocks % grid.cluster != 0 ? "the cluster does not divide the grid" : nullptr;
}

// ---- The entries ----

driver_result cuInit(unsigned) {
  const char *key = getenv("THIN_SIM_CARD");
  for (const card &each : CARDS) {
    if (strcmp(each.key, key ? key : "h100") != 0) continue;
    machine.model = each;
    machine.model.sm_count = setting("THIN_SIM_SMS", each.sm_count);
    machine.random.seed(setting("THIN_SIM_SEED", 1));
    const char *planted = getenv("THIN_SIM_KERNELS");
    return !planted || dlopen(planted, RTLD_NOW) ? DRIVER_SUCCESS : refuse(dlerror());
  }
  return refuse("THIN_SIM_CARD must be h100, a100, ada or turing");
}

driver_result cuGetErrorString(driver_result, const char **text) { return give(text, last_error.c_str()); }
driver_result cuDeviceGetCount(int *count) { return give(count, 1); }
driver_result cuDeviceGet(int *device, int index) {
  return index == 0 ? give(device, 0) : refuse("no such device");
}

driver_result cuDeviceGetName(char *name, int capacity, int) {
  snprintf(name, capacity, "%s", machine.model.name);
  return DRIVER_SUCCESS;
}

driver_result cuDeviceGetAttribute(int *value, device_attribute attribute, int) {
  switch (attribute) {
    case ATTRIBUTE_MAJOR: return give(value, machine.model.major);
    case ATTRIBUTE_MINOR: return give(value, machine.model.minor);
    case ATTRIBUTE_SM_COUNT: return give(value, machine.model.sm_count);
    case ATTRIBUTE_SHARED_BYTES_PER_BLOCK: return give(value, machine.model.shared_bytes);
    // The rest only feed cost models, and are an H100's.
    case ATTRIBUTE_L2_BYTES: return give(value, 50 << 20);
    case ATTRIBUTE_CLOCK_KHZ: return give(value, 1980000);
    case ATTRIBUTE_MEMORY_CLOCK_KHZ: return give(value, 2619000);
    case ATTRIBUTE_MEMORY_BUS_BITS: return give(value, 5120);
  }
  return refuse("unknown attribute");
}

driver_result cuDevicePrimaryCtxRetain(void **context, int) {
  return give<void *>(context, &primary_context);
}
driver_result cuDevicePrimaryCtxRelease(int) { return DRIVER_SUCCESS; }
driver_result cuCtxGetCurrent(void **context) {
  return give<void *>(context, contexts_pushed ? &primary_context : nullptr);
}
driver_result cuCtxPushCurrent(void *) { return give(&contexts_pushed, contexts_pushed + 1); }
driver_result cuCtxPopCurrent(void **) {
  return contexts_pushed ? give(&contexts_pushed, contexts_pushed - 1) : need_context();
}

// The machine code is ignored: kernels are found by name among those compiled for the host.
driver_result cuLibraryLoadData(void **library, const void *image, void *, void *, unsigned, void *, void *,
                                unsigned) {
  return give(library, const_cast<void *>(image));
}

driver_result cuLibraryUnload(void *) { return DRIVER_SUCCESS; }

driver_result cuLibraryGetKernel(void **kernel, void *, const char *name) {
  auto found = functions().find(name);
  return found == functions().end() ? refuse(name, DRIVER_NOT_FOUND) : give<void *>(kernel, &found->second);
}

driver_result cuKernelGetFunction(void **target, void *kernel) {
  return contexts_pushed ? give(target, kernel) : need_context();
}

driver_result cuFuncSetAttribute(void *target, int attribute, int value) {
  if (attribute != FUNCTION_MAX_DYNAMIC_SHARED_BYTES || value > machine.model.shared_bytes)
    return refuse("bad attribute");
  return give(&static_cast<function *>(target)->shared_limit, value);
}

// SMs come in groups of 16 or 18, and a cluster stays within one.
driver_result cuOccupancyMaxActiveClusters(int *count, void *, const launch_config *config) {
  int size = int(attribute_of(config, LAUNCH_CLUSTER_SIZE, 1)), pairs = machine.model.sm_count / 2;
  int groups = std::max(1, pairs / 8);
  *count = 0;
  for (int group = 0; group < groups; group++) *count += (pairs + group) / groups * 2 / size;
  return DRIVER_SUCCESS;
}

driver_result cuLaunchKernelEx(const launch_config *config, void *target, void **parameters, void **) {
  if (!contexts_pushed) return need_context();
  const function &chosen = *static_cast<function *>(target);
  launch grid = {&chosen.kernel,
                 parameters[0],
                 int(config->grid[0]),
                 int(config->block[0]),
                 int(config->shared_bytes),
                 int(attribute_of(config, LAUNCH_CLUSTER_SIZE, 1)),
                 attribute_of(config, LAUNCH_DEPENDENT, 0) != 0};
  if (const char *fault = fault_of(grid, chosen, config)) return refuse(fault);
  std::lock_guard<std::mutex> one_at_a_time(lock);
  std::string failure = run_launch(grid);
  return failure.empty() ? DRIVER_SUCCESS : refuse(failure);
}

driver_result cuTensorMapEncodeTiled(tensor_map *map, int type, unsigned rank, void *data,
                                     const uint64_t *sizes, const uint64_t *strides, const unsigned *box,
                                     const unsigned *steps, int interleave, int swizzle, int, int fill) {
  if (!contexts_pushed) return need_context();
  if ((rank != 2 && rank != 4) || type > MAP_UINT32 || steps[0] * steps[1] != 1 || interleave || fill ||
      swizzle > MAP_SWIZZLE_128) {
    return refuse("this kind of tensor map is not modelled");
  }
  int element_bytes = 1 << type, box_bytes = int(box[0]) * element_bytes;
  if (!is_aligned(map, 64) || !is_aligned(data, 16)) return refuse("the map or its data is misaligned");
  for (unsigned axis = 0; axis < rank; axis++) {
    if (axis > 0 && (strides[axis - 1] % 16 != 0 || strides[axis - 1] >> 40))
      return refuse("a stride must be a multiple of 16 below 2^40");
    if (axis > 1 && box[axis] != 1) return refuse("a box of several matrices is not modelled");
    if (sizes[axis] == 0 || sizes[axis] > UINT64_C(1) << 32) return refuse("a size must be from 1 to 2^32");
    if (box[axis] == 0 || box[axis] > 256) return refuse("a box's side must be from 1 to 256");
  }
  if (box_bytes % 16 != 0 || (swizzle && box_bytes != 16 << swizzle))
    return refuse("a box's row does not suit its swizzle");
  matrix_map encoded = {MAP_MAGIC,
                        static_cast<uint8_t *>(data),
                        int64_t(sizes[1]),
                        int64_t(sizes[0]) * element_bytes,
                        int64_t(strides[0]),
                        element_bytes,
                        int(box[1]),
                        box_bytes,
                        swizzle != MAP_SWIZZLE_NONE,
                        {},
                        {}};
  for (unsigned axis = 2; axis < rank; axis++) {
    encoded.stack_sizes[axis - 2] = int64_t(sizes[axis]);
    encoded.stack_pitches[axis - 2] = int64_t(strides[axis - 1]);
  }
  memcpy(map, &encoded, sizeof encoded);
  return DRIVER_SUCCESS;
}

driver_result cuMemAlloc(void **data, size_t bytes) {
  if (!contexts_pushed) return need_context();
  if (bytes == 0) return refuse("an allocation of no bytes");
  if (posix_memalign(data, ALLOCATION_ALIGNMENT, bytes) != 0)
    return refuse("out of memory", DRIVER_OUT_OF_MEMORY);
  memset(*data, POISON, bytes);
  std::lock_guard<std::mutex> one_at_a_time(lock);
  machine.allocations[static_cast<uint8_t *>(*data)] = bytes;
  return DRIVER_SUCCESS;
}

driver_result cuMemFree(void *data) {
  std::lock_guard<std::mutex> one_at_a_time(lock);
  if (machine.allocations.erase(static_cast<uint8_t *>(data)) == 0) return refuse("no such allocation");
  free(data);
  return DRIVER_SUCCESS;
}

// Every call has finished when it returns, so streams mean nothing.
driver_result cuMemsetD8Async(void *data, unsigned char value, size_t bytes, void *) {
  memset(data, value, bytes);
  return need_context();
}

driver_result cuMemcpyAsync(void *to, const void *from, size_t bytes, void *) {
  memcpy(to, from, bytes);
  return need_context();
}

driver_result cuStreamIsCapturing(void *, int *capturing) { return give(capturing, 0); }
driver_result cuStreamSynchronize(void *) { return need_context(); }

}  // namespace

bool register_kernel(const kernel_info &info) {
  functions()[info.name] = {info, DEFAULT_SHARED_LIMIT};
  return true;
}

}  // namespace sim

extern "C" driver_result cuDriverGetVersion(int *version) {
  return sim::give(version, sim::setting("THIN_SIM_DRIVER", 13000));
}

extern "C" driver_result cuGetProcAddress_v2(const char *name, void **entry, int, uint64_t, int *problem) {
  // The cast checks each entry against the signature that the library expects.
#define ENTRY(function, ...) \
  {#function, reinterpret_cast<void *>(static_cast<driver_result (*)(__VA_ARGS__)>(sim::function))},
  static const std::map<std::string, void *> entries = {DRIVER_ENTRIES(ENTRY)};
  auto found = entries.find(name);
  *problem = found == entries.end();
  *entry = *problem ? nullptr : found->second;
  return DRIVER_SUCCESS;
}
