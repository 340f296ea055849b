#pragma once

#include "sim.h"

inline uint32_t byte_permute(uint32_t low, uint32_t high, uint32_t selector) {
  if (selector & 0x8888) sim::fail("prmt selector %#x would replicate a sign", selector);
  uint64_t bytes = uint64_t(high) << 32 | low;
  uint32_t picked = 0;
  for (int at = 0; at < 4; at++) picked |= uint32_t(bytes >> 8 * (selector >> 4 * at & 7) & 0xFF) << 8 * at;
  return picked;
}

template <int PAIR>
uint32_t extend_signs(uint32_t bytes) {
  return uint16_t(int8_t(bytes >> 16 * PAIR)) | uint32_t(uint16_t(int8_t(bytes >> (16 * PAIR + 8)))) << 16;
}

inline int lowest_bit(uint32_t bits) { return __builtin_ctz(bits); }
inline int popcount(uint32_t bits) { return __builtin_popcount(bits); }
