/* The operands of the 8-bit product probes, as bytes of their input. b is PROBE_WIDTH swizzled rows, a is 64
 * rows of two core matrices, and then each thread has a word of metadata. */
#pragma once

#include "core/common.h"
#include "probes.h"

enum { A_AT = PROBE_WIDTH * 128, METADATA_AT = A_AT + 2048, OPERAND_BYTES = METADATA_AT + 512 };

/* With a product added, it needs all the 14 bits that fp8 sums are said to keep. */
enum { FIRST_SUM = 12289 };

HOST_DEVICE int a_byte(int row, int byte) {
  return A_AT + row / 8 * 256 + byte / 16 * 128 + row % 8 * 16 + byte % 16;
}
HOST_DEVICE int b_byte(int row, int byte) { return row * 128 + (byte / 16 ^ row % 8) * 16 + byte % 16; }
