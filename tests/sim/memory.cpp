// Global and shared memory as threads see it: bounds, alignment, ldmatrix, stmatrix and cp.async.
#include <cstring>

#include "machine.h"

namespace sim {
namespace {

uint32_t offset_of(shared_address address) { return (address & ((1U << RANK_SHIFT) - 1)) - SHARED_START; }

uint8_t *own_bytes(shared_address address, int bytes, int alignment) {
  if (&block_of(address) != self().home) fail("shared address 0x%x belongs to another block", address);
  return shared_bytes(address, bytes, alignment);
}

void mark_unpublished(shared_address address) {
  uint32_t piece = offset_of(address) / 16;
  self().home->unpublished[piece] = true;
  self().unpublished.push_back(piece);
}

struct matrix_lane {
  shared_address row;
  uint32_t *registers;
};

const matrix_lane &lane_of(void *const *lanes, int lane) { return *static_cast<matrix_lane *>(lanes[lane]); }

}  // namespace

void check_global(const void *address, size_t bytes, size_t alignment, access kind) {
  if (!is_aligned(address, alignment))
    fail("global address %p is not aligned to %zu bytes", address, alignment);
  const auto *first = static_cast<const uint8_t *>(address);
  auto after = machine.allocations.upper_bound(first);
  if (after == machine.allocations.begin() ||
      first + bytes > std::prev(after)->first + std::prev(after)->second) {
    fail("%s of %zu bytes at %p is outside every allocation", kind == access::write ? "write" : "read", bytes,
         address);
  }
  if (kind != access::early_read && machine.running && !self().previous_kernel_ended) {
    fail("global memory touched before wait_for_previous_kernel");
  }
}

shared_address shared_base() { return self().home->rank << RANK_SHIFT | SHARED_START; }

shared_address in_block(shared_address local, int rank) {
  require_sm90("mapa");
  return rank << RANK_SHIFT | (offset_of(local) + SHARED_START);
}

block &block_of(shared_address address) {
  uint32_t rank = address >> RANK_SHIFT;
  if (rank >= machine.cluster.size()) fail("shared address 0x%x names a block outside the cluster", address);
  if (machine.cluster[rank].running == 0) fail("shared address 0x%x is in a block that has exited", address);
  return machine.cluster[rank];
}

uint8_t *shared_bytes(shared_address address, int bytes, int alignment) {
  block &home = block_of(address);
  if (address % alignment != 0) fail("shared address 0x%x is not aligned to %d bytes", address, alignment);
  if (uint64_t(offset_of(address)) + bytes > home.shared.size()) {
    fail("%d bytes at shared address 0x%x lie outside the block's %zu", bytes, address, home.shared.size());
  }
  return &home.shared[offset_of(address)];
}

const uint8_t *published_bytes(shared_address address, int bytes) {
  const uint8_t *data = shared_bytes(address, bytes, 16);
  if (memchr(&block_of(address).unpublished[offset_of(address) / 16], true, bytes / 16)) {
    fail("asynchronous read of shared address 0x%x, whose writer did not call publish_shared_writes",
         address);
  }
  return data;
}

void read_shared(void *to, shared_address from, int bytes) {
  memcpy(to, own_bytes(from, bytes, bytes), bytes);
}

void read_cluster(void *to, shared_address from, int bytes) {
  memcpy(to, shared_bytes(from, bytes, bytes), bytes);
}

void write_shared(shared_address to, const void *from, int bytes) {
  memcpy(own_bytes(to, bytes, bytes), from, bytes);
  mark_unpublished(to);
}

void fence_proxy_async() {
  require_sm90("fence.proxy.async");
  for (uint32_t piece : self().unpublished) self().home->unpublished[piece] = false;
  self().unpublished.clear();
}

void ldmatrix(uint32_t *to, shared_address row) {
  matrix_lane mine = {row, to};
  meet_warp("ldmatrix in warp", &mine, [](void *const *lanes) {
    for (int source = 0; source < WARP; source++) {
      uint32_t words[4];
      read_shared(words, lane_of(lanes, source).row, sizeof words);
      for (int t = 0; t < 4; t++) lane_of(lanes, source % 8 * 4 + t).registers[source / 8] = words[t];
    }
  });
}

void stmatrix_trans(shared_address row, const uint32_t *from) {
  require_sm90("stmatrix");
  matrix_lane mine = {row, const_cast<uint32_t *>(from)};
  meet_warp("stmatrix in warp", &mine, [](void *const *lanes) {
    for (int target = 0; target < WARP; target++) {
      uint16_t elements[8];
      int column = target % 8;
      for (int g = 0; g < 8; g++)
        elements[g] = lane_of(lanes, 4 * g + column / 2).registers[target / 8] >> column % 2 * 16;
      memcpy(own_bytes(lane_of(lanes, target).row, 16, 16), elements, sizeof elements);
    }
  });
  mark_unpublished(row);
}

void cp_async(shared_address to, const void *from, bool real, access kind) {
  if (real) check_global(from, 16, 16, kind);
  memset(own_bytes(to, 16, 16), POISON, 16);  // it may land at once, or at the wait
  self().copies.issued.push_back({to, real ? from : nullptr});
}

void cp_async_commit() { self().copies.commit(); }

void cp_async_wait(int pending) {
  static const uint8_t zeros[16] = {};
  for (small_copy copy : self().copies.take_due(pending))
    write_shared(copy.to, copy.from ? copy.from : zeros, 16);
}

}  // namespace sim
