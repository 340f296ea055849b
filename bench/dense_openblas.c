/* The dense baseline on the CPU. */
#include <stdio.h>
#include <stdlib.h>

#include "bench.h"

enum { ROW_MAJOR = 101, AS_IS = 111, TRANSPOSED = 112 };

static void (*sgemv)(int order, int transpose, int rows, int columns, float alpha, const void *matrix,
                     int pitch, const void *x, int x_step, float beta, void *y, int y_step);
static void (*sgemm)(int order, int transpose_a, int transpose_b, int m, int n, int k, float alpha,
                     const void *a, int a_pitch, const void *b, int b_pitch, float beta, void *c,
                     int c_pitch);

static thin_status multiply(void *product, int64_t copy) {
  const dense_product *p = product;
  const char *weight = p->weights + (size_t)copy * p->copy_bytes;
  int tokens = (int)p->x.shape[0], in = (int)p->x.shape[1], out = (int)p->y.shape[1];
  if (tokens == 1) {
    sgemv(ROW_MAJOR, AS_IS, out, in, 1, weight, in, p->x.data, 1, 0, p->y.data, 1);
  } else {
    sgemm(ROW_MAJOR, AS_IS, TRANSPOSED, tokens, out, in, 1, p->x.data, in, weight, in, 0, p->y.data, out);
  }
  return THIN_OK;
}

thin_status openblas_open(bench *run) {
  if (run->dtype != THIN_F32)
    return FAIL(THIN_UNSUPPORTED, "OpenBLAS is fp32 only; `thinmat bench` compares with PyTorch");
  setenv("OPENBLAS_THREAD_TIMEOUT", "21",
         0); /* its idle threads spin for 2^this cycles, on our turn's cores */
  static const char *const names[] = {"libscipy_openblas.so", "libopenblas.so.0", NULL};
  void *library = open_library("THINMAT_OPENBLAS", names);
  if (!library) return FAIL(THIN_UNSUPPORTED, "OpenBLAS was not found; set THINMAT_OPENBLAS to its path");
  const char *prefix = find_entry(library, "scipy_", "cblas_sgemm", &sgemm) ? "scipy_" : "";
  const char *(*configuration)(void);
  void (*set_threads)(int);
  if (!find_entry(library, prefix, "cblas_sgemm", &sgemm) ||
      !find_entry(library, prefix, "cblas_sgemv", &sgemv) ||
      !find_entry(library, prefix, "openblas_get_config", &configuration) ||
      !find_entry(library, prefix, "openblas_set_num_threads", &set_threads)) {
    return FAIL(THIN_UNSUPPORTED, "the library that was found is not OpenBLAS with 32-bit integers");
  }
  set_threads(run->threads);
  static dense_library openblas = {.multiply = multiply};
  snprintf(openblas.name, sizeof openblas.name, "%s", configuration());
  run->dense = &openblas;
  return THIN_OK;
}
