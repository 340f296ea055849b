/* The dense baseline on the GPU: the fastest of the algorithms that cuBLASLt proposes. */
#include <stdio.h>

#include "bench.h"

enum { TYPE_F32 = 0, TYPE_F16 = 2, TYPE_BF16 = 14, TYPE_E4M3 = 28, COMPUTE_F32 = 68 };
enum { ATTRIBUTE_TRANSPOSE_A = 3, ATTRIBUTE_FAST_SUMS = 25, PREFERENCE_WORKSPACE = 1 };
enum { PROPOSALS = 8, WORKSPACE_BYTES = 32 << 20, SEARCH_MILLISECONDS = 10 };
enum { OPERATION, WEIGHT_LAYOUT, X_LAYOUT, Y_LAYOUT }; /* dense_product.handles */

typedef struct {
  uint64_t algorithm[8];
  size_t workspace_bytes;
  int status, others[5];
} proposal;

#define CUBLAS_ENTRIES(ENTRY)                                                                           \
  ENTRY(Create, void **handle)                                                                          \
  ENTRY(MatmulDescCreate, void **operation, int compute, int scale_type)                                \
  ENTRY(MatmulDescSetAttribute, void *operation, int attribute, const void *value, size_t bytes)        \
  ENTRY(MatmulDescDestroy, void *operation)                                                             \
  ENTRY(MatrixLayoutCreate, void **layout, int type, int64_t rows, int64_t columns, int64_t pitch)      \
  ENTRY(MatrixLayoutDestroy, void *layout)                                                              \
  ENTRY(MatmulPreferenceCreate, void **preference)                                                      \
  ENTRY(MatmulPreferenceSetAttribute, void *preference, int attribute, const void *value, size_t bytes) \
  ENTRY(MatmulAlgoGetHeuristic, void *handle, void *operation, void *a, void *b, void *c, void *d,      \
        void *preference, int wanted, proposal *proposals, int *count)                                  \
  ENTRY(Matmul, void *handle, void *operation, const float *alpha, const void *a, void *a_layout,       \
        const void *b, void *b_layout, const float *beta, const void *c, void *c_layout, void *d,       \
        void *d_layout, const void *algorithm, void *workspace, size_t workspace_bytes, void *stream)

#define FIELD(name, ...) int (*name)(__VA_ARGS__);
static struct { CUBLAS_ENTRIES(FIELD) } cublas;
static void *handle, *preference, *workspace;

static thin_status check(int status, const char *name) {
  return status == 0 ? THIN_OK : FAIL(THIN_DEVICE_ERROR, "cublasLt%s failed with status %d", name, status);
}

#define CUBLAS(name, ...) check(cublas.name(__VA_ARGS__), #name)

static thin_status multiply(void *product, int64_t copy) {
  const dense_product *p = product;
  void *const *h = p->handles;
  const float one = 1, zero = 0;
  return CUBLAS(Matmul, handle, h[OPERATION], &one, p->weights + (size_t)copy * p->copy_bytes,
                h[WEIGHT_LAYOUT], p->x.data, h[X_LAYOUT], &zero, p->y.data, h[Y_LAYOUT], p->y.data,
                h[Y_LAYOUT], p->algorithm, workspace, WORKSPACE_BYTES, p->library->run->stream);
}

static thin_status search(dense_product *p, int64_t copies) {
  proposal proposals[PROPOSALS];
  int count = 0;
  void *const *h = p->handles;
  TRY(CUBLAS(MatmulAlgoGetHeuristic, handle, h[OPERATION], h[WEIGHT_LAYOUT], h[X_LAYOUT], h[Y_LAYOUT],
             h[Y_LAYOUT], preference, PROPOSALS, proposals, &count));
  if (count == 0) return FAIL(THIN_UNSUPPORTED, "cuBLASLt has no algorithm for this shape");
  dense_product candidates[PROPOSALS];
  contender contenders[PROPOSALS];
  for (int at = 0; at < count; at++) {
    candidates[at] = *p;
    memcpy(candidates[at].algorithm, proposals[at].algorithm, sizeof p->algorithm);
    contenders[at] = (contender){.call = multiply, .state = &candidates[at], .copies = copies};
  }
  bench briefly = *p->library->run;
  briefly.milliseconds = SEARCH_MILLISECONDS;
  TRY(time_contenders(&briefly, contenders, (size_t)count));
  int best = 0;
  for (int at = 1; at < count; at++) best = contenders[at].median_us < contenders[best].median_us ? at : best;
  *p = candidates[best];
  return THIN_OK;
}

/* cuBLAS is column-major, so it sees each of our matrices transposed. */
static thin_status prepare(dense_product *p, int64_t copies) {
  static const int types[] = {
      [THIN_F32] = TYPE_F32, [THIN_F16] = TYPE_F16, [THIN_BF16] = TYPE_BF16, [THIN_F8_E4M3] = TYPE_E4M3};
  int type = types[p->x.dtype], transposed = 1;
  int64_t tokens = p->x.shape[0], in = p->x.shape[1], out = p->y.shape[1];
  TRY(CUBLAS(MatmulDescCreate, &p->handles[OPERATION], COMPUTE_F32, TYPE_F32));
  TRY(CUBLAS(MatmulDescSetAttribute, p->handles[OPERATION], ATTRIBUTE_TRANSPOSE_A, &transposed,
             sizeof transposed));
  if (type == TYPE_E4M3) { /* the sums stay in the tensor cores, as ours do */
    TRY(CUBLAS(MatmulDescSetAttribute, p->handles[OPERATION], ATTRIBUTE_FAST_SUMS, &(int8_t){1},
               sizeof(int8_t)));
  }
  TRY(CUBLAS(MatrixLayoutCreate, &p->handles[WEIGHT_LAYOUT], type, in, out, in));
  TRY(CUBLAS(MatrixLayoutCreate, &p->handles[X_LAYOUT], type, in, tokens, in));
  TRY(CUBLAS(MatrixLayoutCreate, &p->handles[Y_LAYOUT], types[p->y.dtype], out, tokens, out));
  return search(p, copies);
}

static void release(dense_product *p) {
  if (p->handles[OPERATION]) cublas.MatmulDescDestroy(p->handles[OPERATION]);
  for (int at = WEIGHT_LAYOUT; at <= Y_LAYOUT; at++) {
    if (p->handles[at]) cublas.MatrixLayoutDestroy(p->handles[at]);
  }
}

thin_status cublas_open(bench *run) {
  static const char *const names[] = {"libcublasLt.so.13", "libcublasLt.so.12",
                                      "/usr/local/cuda/lib64/libcublasLt.so", NULL};
  void *library = open_library("THINMAT_CUBLASLT", names);
  if (!library) return FAIL(THIN_UNSUPPORTED, "cuBLASLt was not found; set THINMAT_CUBLASLT to its path");
  size_t (*version)(void);
#define RESOLVE(name, ...) &&find_entry(library, "cublasLt", #name, &cublas.name)
  if (!(find_entry(library, "cublasLt", "GetVersion", &version) CUBLAS_ENTRIES(RESOLVE))) {
    return FAIL(THIN_UNSUPPORTED, "the library that was found is not cuBLASLt");
  }
  size_t workspace_bytes = WORKSPACE_BYTES;
  TRY(CUBLAS(Create, &handle));
  TRY(CUBLAS(MatmulPreferenceCreate, &preference));
  TRY(CUBLAS(MatmulPreferenceSetAttribute, preference, PREFERENCE_WORKSPACE, &workspace_bytes,
             sizeof workspace_bytes));
  TRY(device_allocate(run->context, WORKSPACE_BYTES, &workspace));
  static dense_library found = {.prepare = prepare, .multiply = multiply, .release = release};
  snprintf(found.name, sizeof found.name, "cuBLASLt %zu.%zu.%zu", version() / 10000, version() / 100 % 100,
           version() % 100);
  found.run = run;
  run->dense = &found;
  return THIN_OK;
}
