/* Prunes one layer to 2:4 by SparseGPT on the CPU. BLAS and LAPACK do the dense algebra, and thinmat the
 * sweep.
 *
 *   cc sparsegpt.c -lthinmat -llapacke -lopenblas -lm
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <thinmat.h>

/* Some builds of BLAS put a prefix on its names. */
#ifndef BLAS_PREFIX
#define BLAS_PREFIX
#endif
#define JOIN(prefix, name) prefix##name
#define PREFIXED(prefix, name) JOIN(prefix, name)
#define BLAS(name) PREFIXED(BLAS_PREFIX, name)

/* From cblas.h and lapacke.h. */
enum { ROW_MAJOR = 101, AS_IS = 111, TRANSPOSED = 112 };
void BLAS(cblas_sgemm)(int layout, int a_form, int b_form, int m, int n, int k, float alpha, const float *a,
                       int lda, const float *b, int ldb, float beta, float *c, int ldc);
int BLAS(LAPACKE_spotrf)(int layout, char triangle, int n, float *a, int lda);
int BLAS(LAPACKE_spotri)(int layout, char triangle, int n, float *a, int lda);

enum { OUT = 64, IN = 320, TOKENS = 1024, WIDTH = THIN_MAX_SWEEP_COLUMNS };

static float x[TOKENS][IN], dense[OUT][IN], pruned[OUT][IN], factor[IN][IN], errors[OUT][WIDTH];

static void check(thin_status status) {
  if (status == THIN_OK) return;
  fprintf(stderr, "thinmat: %s\n", thin_last_error());
  exit(1);
}

static float random_number(void) {
  static unsigned state = 1;
  state = state * 1664525U + 1013904223U;
  return (float)(state >> 8) * 0x1p-23F - 1;
}

/* The upper Cholesky factor of the inverse of x.T * x, with 1% of its mean diagonal added. */
static void factor_hessian(void) {
  BLAS(cblas_sgemm)(ROW_MAJOR, TRANSPOSED, AS_IS, IN, IN, TOKENS, 1, x[0], IN, x[0], IN, 0, factor[0], IN);
  float mean = 0;
  for (int i = 0; i < IN; i++) mean += factor[i][i] / IN;
  for (int i = 0; i < IN; i++) factor[i][i] += 0.01F * mean;
  if (BLAS(LAPACKE_spotrf)(ROW_MAJOR, 'U', IN, factor[0], IN) ||
      BLAS(LAPACKE_spotri)(ROW_MAJOR, 'U', IN, factor[0], IN) ||
      BLAS(LAPACKE_spotrf)(ROW_MAJOR, 'U', IN, factor[0], IN)) {
    fprintf(stderr, "the Hessian is singular\n");
    exit(1);
  }
}

static void prune_by_sparsegpt(const thin_context *context) {
  factor_hessian();
  memcpy(pruned, dense, sizeof pruned);
  for (int first = 0; first < IN; first += WIDTH) {
    int width = IN - first < WIDTH ? IN - first : WIDTH, next = first + width;
    thin_tensor columns = {&pruned[0][first], THIN_F32, 2, {OUT, width}, {IN, 1}};
    thin_tensor corner = {&factor[first][first], THIN_F32, 2, {width, width}, {IN, 1}};
    thin_tensor lost = {errors, THIN_F32, 2, {OUT, width}, {WIDTH, 1}};
    check(thin_sparsegpt_sweep(context, &columns, &corner, &lost, NULL, NULL));
    if (next == IN) break;
    /* The columns to the right make up for what these lost. */
    BLAS(cblas_sgemm)
    (ROW_MAJOR, AS_IS, AS_IS, OUT, IN - next, width, -1, errors[0], WIDTH, &factor[first][next], IN, 1,
     &pruned[0][next], IN);
  }
}

/* Of the layer's output, relative to the dense layer's. */
static double output_error(void) {
  double wrong = 0, whole = 0;
  for (int token = 0; token < TOKENS; token++) {
    for (int row = 0; row < OUT; row++) {
      double got = 0, wanted = 0;
      for (int i = 0; i < IN; i++) {
        got += (double)pruned[row][i] * x[token][i];
        wanted += (double)dense[row][i] * x[token][i];
      }
      wrong += (got - wanted) * (got - wanted);
      whole += wanted * wanted;
    }
  }
  return sqrt(wrong / whole);
}

int main(void) {
  for (int i = 0; i < IN; i++) {
    for (int row = 0; row < OUT; row++) dense[row][i] = random_number();
    /* Real channels are correlated, which is what lets one weight stand in for another. */
    for (int token = 0; token < TOKENS; token++)
      x[token][i] = random_number() + (i ? 0.9F * x[token][i - 1] : 0);
  }
  thin_context *context;
  check(thin_context_create(NULL, &context));

  thin_tensor before = thin_matrix(dense, THIN_F32, OUT, IN), after = thin_matrix(pruned, THIN_F32, OUT, IN);
  check(thin_prune(context, &before, &after, NULL, NULL));
  double by_magnitude = output_error();
  prune_by_sparsegpt(context);
  double by_sparsegpt = output_error();
  printf("output error at 2:4: %.3f by magnitude, %.3f by SparseGPT\n", by_magnitude, by_sparsegpt);

  /* Packing proves the pattern. */
  thin_packed packed = {.size = sizeof packed, .pattern = THIN_2_4};
  check(thin_pack(context, &after, &packed, NULL));
  packed.data = malloc(packed.bytes);
  check(thin_pack(context, &after, &packed, NULL));
  free(packed.data);
  thin_context_destroy(context);
  return by_sparsegpt < 0.6 * by_magnitude ? 0 : 1;
}
