/* Loops that do nothing but read, or nothing but multiply, to find the CPU's limits. */
#include "cpu/vector.h"
#include "peak.h"

enum { CHAINS = 12, STREAMS = 8 };

static void keep(const vec *values, int count) {
  vec total = {0};
  for (int at = 0; at < count; at++) total += values[at];
  __asm__ volatile("" ::"m"(total));
}

static void read_pieces(int64_t begin, int64_t end, void *data) {
  /* Several streams keep more cache misses in flight than one. */
  const char *first = (const char *)data + begin * PEAK_PIECE_BYTES;
  int64_t stream_bytes = (end - begin) * PEAK_PIECE_BYTES / STREAMS;
  vec sums[STREAMS] = {{0}};
  for (int64_t at = 0; at < stream_bytes; at += sizeof(vec)) {
    UNROLL for (int stream = 0; stream < STREAMS; stream++) sums[stream] +=
        vec_load(first + stream * stream_bytes + at);
  }
  keep(sums, STREAMS);
}

static void multiply_pieces(int64_t begin, int64_t end, void *unused) {
  (void)unused;
  vec sums[CHAINS];
  UNROLL for (int chain = 0; chain < CHAINS; chain++) sums[chain] = vec_splat((float)(begin + chain + 3));
  for (int64_t at = 0; at < (end - begin) * PEAK_PIECE_MULTIPLY_ADDS / CHAINS / LANES; at++) {
    UNROLL for (int chain = 0; chain < CHAINS; chain++) sums[chain] =
        vec_fma(sums[chain], vec_splat(0.5F), vec_splat(1));
  }
  keep(sums, CHAINS);
}

const peak_loops VECTOR_NAME(peak)[] = {{VECTOR_TARGET, read_pieces, multiply_pieces}};
