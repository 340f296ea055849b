/* One vocabulary of fp32 vectors for AVX-512, AVX2 and plain C. Arithmetic and comparisons use the compiler's
 * vector operators; only what those cannot say is written for each instruction set. */
#pragma once

#include "core/context.h"
#include "core/dtype.h"

#if defined(VECTOR_AVX512)
#include <immintrin.h>
#define VECTOR_NAME(name) name##_avx512
#define VECTOR_LABEL "avx512"
#define VECTOR_TARGET TARGET_AVX512
enum { LANES = 16, VECTOR_REGISTERS = 32 };
#elif defined(VECTOR_AVX2)
#include <immintrin.h>
#define VECTOR_NAME(name) name##_avx2
#define VECTOR_LABEL "avx2"
#define VECTOR_TARGET TARGET_AVX2
enum { LANES = 8, VECTOR_REGISTERS = 16 };
#else
#define VECTOR_NAME(name) name##_plain
#define VECTOR_LABEL "plain"
#define VECTOR_TARGET TARGET_PLAIN
enum { LANES = 4, VECTOR_REGISTERS = 16 };
#endif

/* For functions whose constant arguments must fold away. */
#define ALWAYS_INLINE static inline __attribute__((always_inline))

typedef float vec __attribute__((vector_size(LANES * 4)));
typedef int32_t ivec __attribute__((vector_size(LANES * 4)));
typedef uint32_t uvec __attribute__((vector_size(LANES * 4)));

ALWAYS_INLINE vec vec_splat(float value) { return value - (vec){0}; }

/* Loads and stores need no alignment. */
ALWAYS_INLINE vec vec_load(const void *from) {
  vec value;
  memcpy(&value, from, sizeof value);
  return value;
}

ALWAYS_INLINE void vec_store(void *to, vec value) { memcpy(to, &value, sizeof value); }

/* `mask` is the result of a comparison. */
ALWAYS_INLINE vec vec_select(ivec mask, vec yes, vec no) {
  return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

/* For each instruction set:
 *   vec_fma(a, b, c)        a * b + c
 *   vec_load_f16, _bf16     LANES 16-bit numbers, widened
 *   vec_load_i8             LANES int8 numbers, widened
 *   vec_load_e4m3           LANES finite fp8 numbers, widened and divided by 256
 *   vec_load_four(from)     four floats, repeated across the vector
 *   vec_pick(four, index)   for each lane, the one of those four that the low two bits of its index name */
#if defined(VECTOR_AVX512)
ALWAYS_INLINE vec vec_fma(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
ALWAYS_INLINE vec vec_load_f16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
ALWAYS_INLINE vec vec_load_bf16(const void *from) {
  return (vec)((uvec)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)) << 16);
}
ALWAYS_INLINE vec vec_load_i8(const void *from) {
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from)));
}
ALWAYS_INLINE vec vec_load_e4m3(const void *from) {
  return _mm512_cvtph_ps(_mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128(from)), 7) &
                         _mm256_set1_epi16(~0x4000));
}
ALWAYS_INLINE vec vec_load_four(const float *from) { return _mm512_broadcast_f32x4(_mm_loadu_ps(from)); }
ALWAYS_INLINE vec vec_pick(vec four, uvec index) { return _mm512_permutevar_ps(four, (__m512i)index); }
#elif defined(VECTOR_AVX2)
ALWAYS_INLINE vec vec_fma(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
ALWAYS_INLINE vec vec_load_f16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
ALWAYS_INLINE vec vec_load_bf16(const void *from) {
  return (vec)((uvec)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)) << 16);
}
ALWAYS_INLINE vec vec_load_i8(const void *from) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)));
}
ALWAYS_INLINE vec vec_load_e4m3(const void *from) {
  return _mm256_cvtph_ps(_mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64(from)), 7) &
                         _mm_set1_epi16(~0x4000));
}
ALWAYS_INLINE vec vec_load_four(const float *from) { return _mm256_broadcast_ps((const __m128 *)from); }
ALWAYS_INLINE vec vec_pick(vec four, uvec index) { return _mm256_permutevar_ps(four, (__m256i)index); }
#else
ALWAYS_INLINE vec vec_fma(vec a, vec b, vec c) { return a * b + c; }
/* Inlined into unrolled loops, this takes the compiler minutes. */
static __attribute__((noinline, unused)) vec vec_load_f16(const void *from) {
  const uint16_t *bits = from;
  return (vec){f16_to_float(bits[0]), f16_to_float(bits[1]), f16_to_float(bits[2]), f16_to_float(bits[3])};
}
ALWAYS_INLINE vec vec_load_bf16(const void *from) {
  const uint16_t *bits = from;
  return (vec)((uvec){bits[0], bits[1], bits[2], bits[3]} << 16);
}
ALWAYS_INLINE vec vec_load_i8(const void *from) {
  const int8_t *values = from;
  return (vec){values[0], values[1], values[2], values[3]};
}
ALWAYS_INLINE vec vec_load_e4m3(const void *from) {
  const int8_t *bytes = from;
  uint16_t bits[LANES];
  for (int lane = 0; lane < LANES; lane++) bits[lane] = (uint16_t)(bytes[lane] * 128 & ~0x4000);
  return vec_load_f16(bits);
}
ALWAYS_INLINE vec vec_load_four(const float *from) { return vec_load(from); }
ALWAYS_INLINE vec vec_pick(vec four, uvec index) {
  return (vec){four[index[0] & 3], four[index[1] & 3], four[index[2] & 3], four[index[3] & 3]};
}
#endif

/* vec_pick(four, index >> 2). AVX-512 rearranges `four` instead, which several indices can share. */
ALWAYS_INLINE vec vec_pick_second(vec four, uvec index) {
#if defined(VECTOR_AVX512)
  return _mm512_permutexvar_ps((__m512i)index,
                               vec_pick(four, (uvec){0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3}));
#else
  return vec_pick(four, index >> 2);
#endif
}

/* The lanes of a and b in turn, from their low halves or their high ones. */
ALWAYS_INLINE vec vec_interleave(vec a, vec b, bool is_high) {
#if defined(VECTOR_AVX512)
  const ivec low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  return _mm512_permutex2var_ps(a, (__m512i)(is_high ? low + 8 : low), b);
#elif defined(VECTOR_AVX2)
  const vec first = _mm256_unpacklo_ps(a, b), second = _mm256_unpackhi_ps(a, b);
  return is_high ? _mm256_permute2f128_ps(first, second, 0x31) : _mm256_permute2f128_ps(first, second, 0x20);
#else
  return is_high ? (vec){a[2], b[2], a[3], b[3]} : (vec){a[0], b[0], a[1], b[1]};
#endif
}

/* Each round moves one bit of an element's row number to its column number, and one back. */
ALWAYS_INLINE void vec_transpose(vec rows[LANES]) {
  UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++) {
    vec mixed[LANES];
    UNROLL for (int at = 0; at < LANES; at++) mixed[at] =
        vec_interleave(rows[at / 2], rows[(at + LANES) / 2], at % 2);
    UNROLL for (int at = 0; at < LANES; at++) rows[at] = mixed[at];
  }
}

/* Sets the upper half of each lane. Four nibbles share a blend, whereas GCC would repeat an OR for each. */
ALWAYS_INLINE uvec under_ones(uvec words) {
#if defined(VECTOR_AVX2)
  return (uvec)_mm256_blend_epi16((__m256i)words, _mm256_set1_epi32(-1), 0xAA);
#else
  return words | 0xFFFF0000;
#endif
}

/* Nibble 0 to 7 of each lane, less 8. */
ALWAYS_INLINE vec vec_from_nibble(uvec words, int nibble) {
#if defined(VECTOR_AVX512)
  const vec values = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
  return _mm512_permutexvar_ps((__m512i)(words >> 4 * nibble), values);
#else
  /* It stays where it is in its half of the word, in a float in which its last bit counts one. */
  const int place = nibble % 4 * 4;
  const float power = (float)(1 << (23 - place));
  const uvec half = under_ones(words >> nibble / 4 * 16); /* so that one mask also cuts out the exponent */
  return (vec)(half & (float_to_bits(power) | 15U << place)) - (power + 8);
#endif
}

/* LANES adjacent elements, from element `at` of an array of one of DTYPES_FLOAT. */
ALWAYS_INLINE vec vec_load_as(const void *data, thin_dtype dtype, int64_t at) {
  if (dtype == THIN_F32) return vec_load((const float *)data + at);
  const uint16_t *bits = (const uint16_t *)data + at;
  return dtype == THIN_F16 ? vec_load_f16(bits) : vec_load_bf16(bits);
}

/* Up to LANES elements, `stride` apart. The other lanes are zero. */
static inline vec vec_load_strided(const void *data, thin_dtype dtype, int64_t at, int64_t stride,
                                   int64_t count) {
  if (stride == 1 && count >= LANES) return vec_load_as(data, dtype, at);
  vec value = {0};
  for (int lane = 0; lane < LANES && lane < count; lane++)
    value[lane] = load_float(data, dtype, at + lane * stride);
  return value;
}

static inline void vec_store_strided(void *data, thin_dtype dtype, int64_t at, int64_t stride, int64_t count,
                                     vec value) {
  if (dtype == THIN_F32 && stride == 1 && count >= LANES) {
    vec_store((float *)data + at, value);
    return;
  }
  for (int lane = 0; lane < LANES && lane < count; lane++)
    store_float(data, dtype, at + lane * stride, value[lane]);
}
