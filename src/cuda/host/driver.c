#include "cuda/host/driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "core/status.h"

driver_table cuda_driver;

/* The CUDA compiler's, such as 13000, or zero in a build without one. */
const int cuda_build_version = CUDA_BUILD_VERSION;

static driver_result (*get_address)(const char *name, void *entry, int version, uint64_t flags, int *found);
static char load_failure[256];

static bool find_symbol(void *library, const char *name, void *entry) {
  void *address = dlsym(library, name);
  memcpy(entry, &address, sizeof address);
  return address != NULL;
}

bool driver_resolve(const char *name, void *entry) {
  int problem = 0;
  return get_address(name, entry, DRIVER_ABI_VERSION, 0, &problem) == DRIVER_SUCCESS && problem == 0;
}

static const char *describe(driver_result result) {
  const char *text = NULL;
  cuda_driver.cuGetErrorString(result, &text);
  return text ? text : "unknown error";
}

thin_status driver_check_version(int driver, int build, bool compiles_ptx) {
  const int needed = compiles_ptx ? build : build / 1000 * 1000;
  if (driver >= needed) return THIN_OK;
  return FAIL(THIN_UNSUPPORTED,
              "the NVIDIA driver is too old: it supports CUDA %d.%d, and this build needs %d.%d%s",
              driver / 1000, driver % 1000 / 10, needed / 1000, needed % 1000 / 10,
              compiles_ptx ? " on this GPU" : "");
}

static thin_status open_driver(void) {
  void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  driver_result (*get_version)(int *);
  if (!library || !find_symbol(library, "cuDriverGetVersion", &get_version) ||
      get_version(&cuda_driver.version) != DRIVER_SUCCESS) {
    return FAIL(THIN_UNSUPPORTED, "no NVIDIA driver was found (libcuda.so.1)");
  }
  TRY(driver_check_version(cuda_driver.version, cuda_build_version, false));
  if (!find_symbol(library, "cuGetProcAddress_v2", &get_address))
    return FAIL(THIN_UNSUPPORTED, "the NVIDIA driver lacks cuGetProcAddress_v2");
#define ENTRY_PLACE(name, ...) {#name, &cuda_driver.name},
  const struct {
    const char *name;
    void *place;
  } entries[] = {DRIVER_ENTRIES(ENTRY_PLACE)};
  for (size_t at = 0; at < COUNT_OF(entries); at++) {
    if (!driver_resolve(entries[at].name, entries[at].place)) {
      return FAIL(THIN_UNSUPPORTED, "the NVIDIA driver lacks %s", entries[at].name);
    }
  }
  driver_result result = cuda_driver.cuInit(0);
  return result == DRIVER_SUCCESS ? THIN_OK
                                  : FAIL(THIN_UNSUPPORTED, "CUDA did not start: %s", describe(result));
}

static void open_driver_once(void) {
  if (open_driver() != THIN_OK) snprintf(load_failure, sizeof load_failure, "%s", thin_last_error());
}

thin_status driver_load(void) {
  if (cuda_build_version == 0) return FAIL(THIN_UNSUPPORTED, "this build of thinmat has no CUDA kernels");
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, open_driver_once);
  return load_failure[0] ? FAIL(THIN_UNSUPPORTED, "%s", load_failure) : THIN_OK;
}

thin_status driver_check(driver_result result, const char *what) {
  if (result == DRIVER_SUCCESS) return THIN_OK;
  return FAIL(result == DRIVER_OUT_OF_MEMORY ? THIN_OUT_OF_MEMORY : THIN_DEVICE_ERROR,
              "%s failed: %s (CUDA error %d)", what, describe(result), (int)result);
}
