// The simulated GPU's state, which only the simulator's own files see.
#pragma once

#include <algorithm>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "fiber.h"
#include "sim.h"

namespace sim {

// 16-bit and fp32 NaN alike, and no valid 2:4 position.
constexpr uint8_t POISON = 0xFF;

// As on hardware, a shared address has its block's rank on top, and dynamic memory starts after a reserved
// part.
constexpr uint32_t RANK_SHIFT = 24, SHARED_START = 1024;

struct card {
  const char *key, *name;
  int major, minor, sm_count, shared_bytes;
};

struct launch {
  const kernel_info *kernel;
  const void *params;
  int blocks, threads, shared_bytes, cluster;
  bool dependent;
};

// Asynchronous work that a thread commits in groups. It takes effect only when a wait forces it to.
template <class Work>
struct commit_queue {
  std::vector<Work> issued, due;
  std::vector<size_t> group_ends;

  void commit() { group_ends.push_back(issued.size()); }

  // Removes and returns, oldest first, all but the newest `pending` groups.
  std::vector<Work> &take_due(int pending) {
    due.clear();
    if (int(group_ends.size()) <= pending) return due;
    group_ends.erase(group_ends.begin(), group_ends.end() - pending - 1);
    size_t count = group_ends.front();
    group_ends.erase(group_ends.begin());
    for (size_t &end : group_ends) end -= count;
    due.assign(issued.begin(), issued.begin() + count);
    issued.erase(issued.begin(), issued.begin() + count);
    return due;
  }
};

// What a tensor_map holds here.
struct matrix_map {
  uint64_t magic;
  uint8_t *data;
  int64_t rows, row_bytes, pitch;
  int element_bytes, box_rows, box_bytes;
  bool swizzled;
  int64_t stack_sizes[2], stack_pitches[2];  // the outer axes of a map of rank 4
};
constexpr uint64_t MAP_MAGIC = 0x70616D2D6E696874;

struct small_copy {
  shared_address to;
  const void *from;  // null for zeros
};

struct box_copy {
  matrix_map map;
  int row, column;
  shared_address shared;
};

struct sent_piece {
  shared_address to;
  uint8_t bytes[16];
};

struct pending_product {
  wgmma_operands operands;
  uint32_t metadata_at_issue;
  uint32_t a_at_issue[4] = {};
};

struct block;

struct gpu_thread {
  fiber context;
  block *home;
  int index;
  bool finished = false;

  // It sleeps until the counter at `watched` moves on from `seen`.
  const uint64_t *watched = nullptr;
  uint64_t seen = 0;
  const char *waiting_for = "";
  uint32_t waiting_at = 0;

  bool previous_kernel_ended = false;
  bool wgmma_begun = false;
  std::vector<uint32_t> unpublished;  // 16-byte pieces of shared memory
  commit_queue<small_copy> copies;
  commit_queue<box_copy> stores;
  commit_queue<pending_product> products;
};

// Where threads wait for each other.
struct meeting {
  uint64_t held = 0;
  int arrived = 0, expected = 0;
  const char *purpose = nullptr;
  void *arguments[WARPGROUP] = {};
};

struct memory_barrier {
  uint64_t phases = 0;
  int arrivals = 0, missing = 0;
  int64_t bytes = 0;
  std::vector<box_copy> loads;     // issued, and not yet landed
  std::vector<sent_piece> pieces;  // likewise
};

struct block {
  int index, rank, running;
  std::vector<gpu_thread> threads;
  std::vector<uint8_t> shared;
  std::vector<uint8_t> unpublished;  // for each 16-byte piece
  std::vector<meeting> warps, warpgroups, barriers;
  std::map<uint32_t, memory_barrier> memory_barriers;
};

struct machine_state {
  card model;
  std::mt19937 random;
  std::map<const uint8_t *, size_t> allocations;
  launch grid;
  std::vector<block> cluster;
  meeting cluster_barrier;
  gpu_thread *running = nullptr;
};

extern machine_state machine;

inline gpu_thread &self() { return *machine.running; }

// Runs a launch to its end, one cluster at a time. Returns what went wrong, or nothing.
std::string run_launch(const launch &grid);

void sleep_until_changed(const uint64_t &counter, const char *waiting_for, uint32_t waiting_at);

// The threads of a warp, or of a warpgroup, each hand in a pointer. The last to arrive acts for all.
using collective_action = void (*)(void *const *arguments);
void meet_warp(const char *purpose, void *argument, collective_action action);
void meet_warpgroup(const char *purpose, void *argument, collective_action action);

block &block_of(shared_address address);

// Checked bytes in the shared memory of any running block of the cluster.
uint8_t *shared_bytes(shared_address address, int bytes, int alignment);

// The same, for a reader in the asynchronous proxy, which sees only published writes.
const uint8_t *published_bytes(shared_address address, int bytes);

inline shared_address apply_swizzle(shared_address address, int row_bytes) {
  return address ^ (address >> 7 & (row_bytes / 16 - 1)) << 4;
}

// Where a wgmma descriptor, not transposed, has the 16-byte piece of a row.
inline shared_address piece_address(uint64_t descriptor, int row, int piece) {
  auto field = [&](int shift) { return uint32_t(descriptor >> shift & 0x3FFF) << 4; };
  const int swizzle = int(descriptor >> 62), row_bytes = 256 >> swizzle;
  shared_address group = field(0) + row / 8 * field(32);
  return swizzle ? apply_swizzle(group + row % 8 * row_bytes + piece * 16, row_bytes)
                 : group + piece * field(16) + row % 8 * 16;
}

// Products of 8-bit operands (byte_products.cpp). The arrays have an entry for each thread.
void run_byte_mma(void *const *arguments);
void run_byte_wgmma(const wgmma_operands &operands, const uint32_t *metadata, float *const *acc);

// Lands the loads of one barrier that a thread is waiting on. False if there are none.
bool land_awaited_loads();

}  // namespace sim
