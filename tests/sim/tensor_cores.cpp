// mma and wgmma, dense and sparse. A wgmma reads its operands and writes its accumulators only when it is
// waited for.
#include <cstring>

#include "core/dtype.h"
#include "machine.h"

namespace sim {
namespace {

constexpr int KEPT = 16, MAX_DEPTH = 32, MAX_WIDTH = 256;

// One row of the first operand: 16 values, and the k at which each stands.
struct a_row {
  float values[KEPT];
  int depth[KEPT];
};

float widen(uint32_t bits, bool is_bf16) {
  return is_bf16 ? bf16_to_float(uint16_t(bits)) : f16_to_float(uint16_t(bits));
}

// `words` has each lane's metadata for one warp, or is null for a dense operand.
void find_depths(a_row &a, int row, const uint32_t *words, int selector) {
  for (int at = 0; at < KEPT; at++) a.depth[at] = at;
  for (int group = 0; words && group < KEPT / 2; group++) {
    uint32_t nibble = words[row % 8 * 4 + 2 * selector + group / 4] >> (row / 8 * 16 + group % 4 * 4) & 15;
    int first = int(nibble & 3), second = int(nibble >> 2);
    if (first >= second) fail("invalid 2:4 metadata 0x%x in row %d, group %d", nibble, row, group);
    a.depth[2L * group] = 4 * group + first;
    a.depth[2L * group + 1] = 4 * group + second;
  }
}

// Adds one row of a product to the accumulators of the four lanes that hold it. It touches only checked
// memory, and is where the simulator spends its time.
__attribute__((no_sanitize("address", "undefined"))) void multiply_row(const a_row &a,
                                                                       const float (*b)[MAX_WIDTH], int width,
                                                                       float *const *quad, int half) {
  for (int first = 0; first < width; first += 8) {
    float products[8] = {};
    for (int at = 0; at < KEPT; at++) {
      for (int n = 0; n < 8; n++) products[n] += a.values[at] * b[a.depth[at]][first + n];
    }
    for (int n = 0; n < 8; n++) quad[n / 2][first / 2 + 2 * half + n % 2] += products[n];
  }
}

float b_tile[MAX_DEPTH][MAX_WIDTH];

void run_mma(void *const *arguments) {
  auto lane = [&](int number) -> const mma_operands & {
    return *static_cast<mma_operands *>(arguments[number]);
  };
  const mma_operands &first = lane(0);
  uint32_t metadata[WARP];
  float *acc[WARP];
  for (int each = 0; each < WARP; each++) {
    metadata[each] = first.metadata ? *lane(each).metadata : 0;
    acc[each] = lane(each).acc;
    for (int at = 0; at < (first.metadata ? 8 : 4); at++) {
      b_tile[at / 2 * 8 + each % 4 * 2 + at % 2][each / 4] =
          widen(lane(each).b[at / 2] >> at % 2 * 16, first.is_bf16);
    }
  }
  for (int row = 0; row < 16; row++) {
    a_row a;
    for (int at = 0; at < KEPT; at++) {
      a.values[at] =
          widen(lane(row % 8 * 4 + at / 2 % 4).a[at / 8 * 2 + row / 8] >> at % 2 * 16, first.is_bf16);
    }
    find_depths(a, row, first.metadata ? metadata : nullptr, first.selector);
    multiply_row(a, b_tile, 8, &acc[row % 8 * 4L], row / 8);
  }
}

// Elements 8 * piece to 8 * piece + 7 of a row of an operand in shared memory.
void read_piece(float *to, ptrdiff_t stride, uint64_t descriptor, int row, int piece, bool is_bf16,
                bool transposed) {
  auto field = [&](int shift) { return uint32_t(descriptor >> shift & 0x3FFF) << 4; };
  auto read = [](shared_address from, int bytes) {
    return published_bytes(self().home->rank << RANK_SHIFT | (from & ~15U), 16) + (from & (16 - bytes));
  };
  const int swizzle = int(descriptor >> 62), row_bytes = 256 >> swizzle;
  uint16_t bits[8];
  if (transposed) {
    if (!swizzle) fail("a transposed operand without a swizzle is not modelled");
    shared_address first =
        field(0) + 2 * row / row_bytes * field(16) + 2 * row % row_bytes + piece * field(32);
    for (int k = 0; k < 8; k++) memcpy(&bits[k], read(apply_swizzle(first + k * row_bytes, row_bytes), 2), 2);
  } else {
    memcpy(bits, read(piece_address(descriptor, row, piece), sizeof bits), sizeof bits);
  }
  for (int at = 0; at < 8; at++) to[at * stride] = widen(bits[at], is_bf16);
}

using due_products = std::vector<pending_product>;

void run_wgmma(void *const *threads, size_t number) {
  const wgmma_operands &first = (*static_cast<due_products *>(threads[0]))[number].operands;
  uint32_t metadata[WARPGROUP];
  float *acc[WARPGROUP];
  for (int each = 0; each < WARPGROUP; each++) {
    const pending_product &product = (*static_cast<due_products *>(threads[each]))[number];
    const wgmma_operands &own = product.operands;
    if (own.a != first.a || own.b != first.b) fail("a warpgroup's threads gave wgmma different descriptors");
    if (own.metadata && *own.metadata != product.metadata_at_issue)
      fail("metadata changed under a running wgmma");
    metadata[each] = product.metadata_at_issue;
    acc[each] = own.acc;
    if (own.a_registers && memcmp(own.a_registers, product.a_at_issue, sizeof product.a_at_issue) != 0)
      fail("an operand's registers changed under a running wgmma");
    if (own.overwrites) std::fill_n(own.acc, own.width / 2, 0.0F);
  }
  if (first.bytes != byte_type::none) return run_byte_wgmma(first, metadata, acc);
  for (int n = 0; n < first.width; n++) {
    for (int piece = 0; piece < (first.metadata ? 4 : 2); piece++) {
      read_piece(&b_tile[8L * piece][n], MAX_WIDTH, first.b, n, piece, first.is_bf16, first.b_transposed);
    }
  }
  for (int row = 0; row < 64; row++) {
    a_row a;
    int first_lane = row / 16 * WARP;
    for (int piece = 0; !first.a_registers && piece < 2; piece++)
      read_piece(&a.values[8L * piece], 1, first.a, row, piece, first.is_bf16, first.a_transposed);
    for (int at = 0; first.a_registers && at < KEPT; at++) {
      const auto &holder = *static_cast<due_products *>(threads[first_lane + row % 8 * 4 + at / 2 % 4]);
      a.values[at] = widen(holder[number].a_at_issue[at / 8 * 2 + row / 8 % 2] >> at % 2 * 16, first.is_bf16);
    }
    find_depths(a, row % 16, first.metadata ? &metadata[first_lane] : nullptr, first.selector);
    multiply_row(a, b_tile, first.width, &acc[first_lane + row % 8 * 4], row / 8 % 2);
  }
}

}  // namespace

void mma(mma_operands operands) {
  meet_warp("mma in warp", &operands, operands.bytes == byte_type::none ? run_mma : run_byte_mma);
}

void wgmma_fence() {
  require_sm90("wgmma");
  self().wgmma_begun = true;
}

void wgmma(const wgmma_operands &operands) {
  if (!self().wgmma_begun) fail("wgmma without wgmma_begin");
  self().products.issued.push_back({operands, operands.metadata ? *operands.metadata : 0});
  if (operands.a_registers) std::copy_n(operands.a_registers, 4, self().products.issued.back().a_at_issue);
}

void wgmma_commit() {
  self().products.commit();
  self().wgmma_begun = false;
}

void wgmma_wait(int pending) {
  due_products &due = self().products.take_due(pending);
  if (due.empty()) return;  // so one warp may wait once more than the others
  meet_warpgroup("a wgmma wait in warpgroup", &due, [](void *const *threads) {
    size_t count = static_cast<due_products *>(threads[0])->size();
    for (int each = 0; each < WARPGROUP; each++) {
      if (static_cast<due_products *>(threads[each])->size() != count)
        fail("a warpgroup's threads issued different wgmmas");
    }
    for (size_t number = 0; number < count; number++) run_wgmma(threads, number);
  });
}

}  // namespace sim
