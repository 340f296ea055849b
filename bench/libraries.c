/* Loading the dense libraries at run time, so that the benchmark builds and runs without them. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "bench.h"

void *open_library(const char *variable, const char *const *names) {
  const char *path = getenv(variable);
  if (path && *path) return dlopen(path, RTLD_NOW | RTLD_LOCAL);
  void *library = NULL;
  for (; *names && !library; names++) library = dlopen(*names, RTLD_NOW | RTLD_LOCAL);
  return library;
}

bool find_entry(void *library, const char *prefix, const char *name, void *entry) {
  char symbol[128];
  snprintf(symbol, sizeof symbol, "%s%s", prefix, name);
  void *address = dlsym(library, symbol);
  memcpy(entry, &address, sizeof address);
  return address != NULL;
}
