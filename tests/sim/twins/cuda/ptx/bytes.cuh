#pragma once

#include "sim.h"

inline uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  if (selector & 0x8888) sim::fail("prmt selector %#x would replicate a sign", selector);
  uint64_t bytes = uint64_t(high) << 32 | low;
  uint32_t picked = 0;
  for (int at = 0; at < 4; at++) picked |= uint32_t(bytes >> 8 * (selector >> 4 * at & 7) & 0xFF) << 8 * at;
  return picked;
}
