// Sparse mma and wgmma on 8-bit operands.
//
// fp8 follows Hopper's narrow accumulator. An instruction aligns its 32 products and the running sum to the
// largest exponent among them, cuts each towards zero to 13 bits after the point, and cuts the result
// likewise.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "machine.h"
#include "quantize/eight_bit.h"

namespace sim {
namespace {

constexpr int KEPT = 32, DEPTH = 64, MAX_WIDTH = 256;

// Every sum of 32 products of int8 numbers is exact in fp32.
float b_tile[DEPTH][MAX_WIDTH];

float widen(uint8_t bits, byte_type type) {
  return byte_to_float(bits, type == byte_type::int8 ? THIN_I8 : THIN_F8_E4M3);
}

// The power of two at or below a number's magnitude, but at least `least` for one that is not zero.
float binade_of(float value, float least) {
  const float power = bits_to_float(float_to_bits(value) & 0x7F800000);
  return power < least && power > 0 ? least : power;
}

// Adds the product of one of a warp's 16 rows to the accumulators of the four lanes that hold it.
void multiply_row(const uint8_t (&a)[KEPT], int row, int width, byte_type type, const uint32_t *metadata,
                  float *const *acc) {
  constexpr float E4M3_LEAST = 0x1p-6F, STEPS = 0x1p13F;
  const float *b[KEPT];
  float values[KEPT];
  for (int at = 0; at < KEPT; at++) {
    int group = at / 2;
    uint32_t nibble = metadata[row % 8 * 4 + group / 8 * 2 + row / 8] >> group % 8 * 4 & 15;
    if ((nibble & 3) >= nibble >> 2)
      fail("invalid 2:4 metadata 0x%x in row %d, group %d", nibble, row, group);
    values[at] = widen(a[at], type), b[at] = b_tile[4 * group + (nibble >> at % 2 * 2 & 3)];
  }
  for (int first = 0; first < width; first += 8) {
    float *sums[8], top[8], exact[8] = {};
    int32_t cut[8];
    for (int n = 0; n < 8; n++) sums[n] = &acc[row % 8 * 4 + n / 2][first / 2 + row / 8 * 2 + n % 2];
    for (int at = 0; at < KEPT; at++) {
      for (int n = 0; n < 8; n++) exact[n] += values[at] * b[at][first + n];
    }
    if (type == byte_type::int8) {
      for (int n = 0; n < 8; n++) *reinterpret_cast<uint32_t *>(sums[n]) += int32_t(exact[n]);
      continue;
    }
    for (int n = 0; n < 8; n++) top[n] = std::max(binade_of(*sums[n], 0), E4M3_LEAST * E4M3_LEAST);
    for (int at = 0; at < KEPT; at++) {
      const float power = binade_of(values[at], E4M3_LEAST);
      for (int n = 0; n < 8; n++) top[n] = std::max(top[n], power * binade_of(b[at][first + n], E4M3_LEAST));
    }
    for (int n = 0; n < 8; n++) cut[n] = int32_t(*sums[n] * (top[n] = STEPS / top[n]));
    for (int at = 0; at < KEPT; at++) {
      for (int n = 0; n < 8; n++) cut[n] += int32_t(values[at] * b[at][first + n] * top[n]);
    }
    for (int n = 0; n < 8; n++) {
      const bool is_nan = std::isnan(*sums[n] + exact[n]);
      *sums[n] = is_nan ? NAN : bits_to_float(float_to_bits(float(cut[n]) / top[n]) & ~0x3FFU);
    }
  }
}

// Bytes 16 * piece to 16 * piece + 15 of a row of an operand in shared memory.
const uint8_t *piece_of(uint64_t descriptor, int row, int piece) {
  return published_bytes(self().home->rank << RANK_SHIFT | piece_address(descriptor, row, piece), 16);
}

}  // namespace

void run_byte_mma(void *const *arguments) {
  auto lane = [&](int number) -> const mma_operands & {
    return *static_cast<mma_operands *>(arguments[number]);
  };
  const byte_type type = lane(0).bytes;
  uint32_t metadata[WARP];
  float *acc[WARP];
  for (int each = 0; each < WARP; each++) {
    metadata[each] = *lane(each).metadata;
    acc[each] = lane(each).acc;
    for (int at = 0; at < 16; at++) {
      b_tile[at / 4 * 16 + each % 4 * 4 + at % 4][each / 4] =
          widen(uint8_t(lane(each).b[at / 4] >> at % 4 * 8), type);
    }
  }
  for (int row = 0; row < 16; row++) {
    uint8_t a[KEPT];
    for (int word = 0; word < KEPT / 4; word++)
      memcpy(&a[4L * word], &lane(row % 8 * 4 + word % 4).a[word / 4 * 2 + row / 8], 4);
    multiply_row(a, row, 8, type, metadata, acc);
  }
}

void run_byte_wgmma(const wgmma_operands &operands, const uint32_t *metadata, float *const *acc) {
  for (int n = 0; n < operands.width; n++) {
    for (int piece = 0; piece < DEPTH / 16; piece++) {
      const uint8_t *bytes = piece_of(operands.b, n, piece);
      for (int at = 0; at < 16; at++) b_tile[16 * piece + at][n] = widen(bytes[at], operands.bytes);
    }
  }
  for (int row = 0; row < 64; row++) {
    uint8_t a[KEPT];
    for (int piece = 0; piece < KEPT / 16; piece++)
      memcpy(&a[16L * piece], piece_of(operands.a, row, piece), 16);
    int first_lane = row / 16 * WARP;
    multiply_row(a, row % 16, operands.width, operands.bytes, &metadata[first_lane], &acc[first_lane]);
  }
}

}  // namespace sim
