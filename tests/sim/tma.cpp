// mbarriers, and what reports to them: bulk and tensor copies, and st.async.
//
// A load spoils its destination when it is issued, and lands only when nothing else can run and some thread
// waits on its barrier. A store reads shared memory only when it is waited for. So both ends of the window
// are tested.
#include <cstring>

#include "machine.h"

namespace sim {
namespace {

constexpr int64_t MAX_BARRIER_COUNT = (1 << 20) - 1;

uint32_t local_part(shared_address address) { return address & ((1U << RANK_SHIFT) - 1); }

memory_barrier &barrier_at(shared_address address) {
  require_sm90("mbarrier");
  auto &barriers = block_of(address).memory_barriers;
  auto found = barriers.find(local_part(address));
  if (found == barriers.end()) fail("mbarrier 0x%x is used before it is initialised", address);
  return found->second;
}

void end_phase_if_complete(memory_barrier &barrier) {
  if (barrier.missing != 0 || barrier.bytes != 0) return;
  barrier.phases++;
  barrier.missing = barrier.arrivals;
}

int box_size(const matrix_map &map) { return map.box_rows * map.box_bytes; }

// Calls move(shared address, global address, bytes inside the matrix) for each 16-byte piece of the box.
template <class Move>
void for_each_piece(const box_copy &copy, Move move) {
  const matrix_map &map = copy.map;
  for (int at = 0; at < box_size(map); at += 16) {
    int64_t row = int64_t(copy.row) + at / map.box_bytes;
    int64_t byte = int64_t(copy.column) * map.element_bytes + at % map.box_bytes;
    bool outside = row < 0 || row >= map.rows || byte < 0 || byte >= map.row_bytes;
    move(map.swizzled ? apply_swizzle(copy.shared + at, map.box_bytes) : copy.shared + at,
         outside ? nullptr : map.data + row * map.pitch + byte,
         outside ? 0 : smaller(16, map.row_bytes - byte));
  }
}

box_copy checked_box(const tensor_map *map, int row, int column, shared_address shared, access kind) {
  require_sm90("cp.async.bulk.tensor");
  box_copy copy = {{}, row, column, shared};
  memcpy(&copy.map, map, sizeof copy.map);
  if (!is_aligned(map, 64) || copy.map.magic != MAP_MAGIC)
    fail("the tensor map is misaligned, or was never encoded");
  if (copy.map.stack_sizes[0]) fail("a map of rank 4 is used with two coordinates");
  if (column * copy.map.element_bytes % 16 != 0)
    fail("a box starts at column %d, which is not 16-byte aligned", column);
  check_global(copy.map.data, (copy.map.rows - 1) * copy.map.pitch + copy.map.row_bytes, 16, kind);
  shared_bytes(shared, box_size(copy.map), 128);
  return copy;
}

void issue_load(const box_copy &copy, shared_address barrier, unsigned blocks) {
  if (blocks == 0) blocks = 1U << self().home->rank;
  for (int rank = 0; blocks >> rank; rank++) {
    if (!(blocks >> rank & 1)) continue;
    box_copy one = copy;
    one.shared = in_block(copy.shared, rank);
    memset(shared_bytes(one.shared, box_size(one.map), 16), POISON, box_size(one.map));
    barrier_at(in_block(barrier, rank)).loads.push_back(one);
  }
}

void land(memory_barrier &barrier) {
  // One at a time, so that a barrier which expects too few bytes opens on a half-filled stage.
  uint64_t phase = barrier.phases;
  for (; !barrier.pieces.empty() && barrier.phases == phase; barrier.pieces.pop_back()) {
    memcpy(shared_bytes(barrier.pieces.back().to, 16, 16), barrier.pieces.back().bytes, 16);
    barrier.bytes -= 16;
    end_phase_if_complete(barrier);
  }
  while (!barrier.loads.empty() && barrier.phases == phase) {
    box_copy copy = barrier.loads.front();
    barrier.loads.erase(barrier.loads.begin());
    uint8_t *box = shared_bytes(copy.shared, box_size(copy.map), 16);
    for_each_piece(copy, [&](shared_address to, const uint8_t *from, int64_t inside) {
      uint8_t *piece = box + int(to - copy.shared);
      memset(piece, 0, 16);
      if (inside) memcpy(piece, from, inside);
    });
    barrier.bytes -= box_size(copy.map);
    end_phase_if_complete(barrier);
  }
}

}  // namespace

void mbarrier_init(shared_address barrier, int arrivals) {
  require_sm90("mbarrier");
  if (arrivals < 1 || arrivals > MAX_BARRIER_COUNT) fail("an mbarrier cannot count %d arrivals", arrivals);
  memset(shared_bytes(barrier, 8, 8), 0, 8);
  self().home->memory_barriers[local_part(barrier)] = {0, arrivals, arrivals, 0, {}, {}};
}

void mbarrier_arrive(shared_address barrier, int expected_bytes) {
  memory_barrier &state = barrier_at(barrier);
  if (memcmp(shared_bytes(barrier, 8, 8), "\0\0\0\0\0\0\0", 8) != 0)
    fail("mbarrier 0x%x was overwritten", barrier);
  if (state.missing == 0) fail("mbarrier 0x%x has more arrivals than it counts", barrier);
  state.missing--;
  state.bytes += expected_bytes;
  if (state.bytes > MAX_BARRIER_COUNT) fail("mbarrier 0x%x expects too many bytes", barrier);
  end_phase_if_complete(state);
}

void mbarrier_wait(shared_address barrier, int parity) {
  memory_barrier &state = barrier_at(barrier);
  while (int(state.phases & 1) == parity) sleep_until_changed(state.phases, "mbarrier", local_part(barrier));
}

void store_async(shared_address to, const void *piece, shared_address barrier) {
  if (&block_of(to) != &block_of(barrier))
    fail("st.async reports to mbarrier 0x%x, in another block", barrier);
  memset(shared_bytes(to, 16, 16), POISON, 16);
  memcpy(barrier_at(barrier).pieces.emplace_back(sent_piece{to, {}}).bytes, piece, 16);
}

void tma_load_bytes(shared_address to, const void *from, int bytes, shared_address barrier) {
  require_sm90("cp.async.bulk");
  if (bytes <= 0 || bytes % 16 != 0) fail("a bulk copy of %d bytes is not a multiple of 16", bytes);
  check_global(from, bytes, 16, access::early_read);
  matrix_map one_row = {MAP_MAGIC, const_cast<uint8_t *>(static_cast<const uint8_t *>(from)),
                        1,         bytes,
                        bytes,     1,
                        1,         bytes,
                        false,     {},
                        {}};
  issue_load({one_row, 0, 0, to}, barrier, 0);
}

void tma_load(shared_address to, const tensor_map *map, int row, int column, shared_address barrier,
              unsigned blocks) {
  issue_load(checked_box(map, row, column, to, access::read), barrier, blocks);
}

tensor_map matrix_of_stack(const tensor_map *map, int batch, int plane) {
  matrix_map one;
  memcpy(&one, map, sizeof one);
  if (!is_aligned(map, 64) || plane < 0 || plane >= one.stack_sizes[0] || batch < 0 ||
      batch >= one.stack_sizes[1])
    fail("the tensor map is misaligned, or has no matrix (%d, %d)", batch, plane);
  one.data += plane * one.stack_pitches[0] + batch * one.stack_pitches[1];
  one.stack_sizes[0] = 0;
  tensor_map flat;
  memcpy(&flat, &one, sizeof one);
  return flat;
}

void tma_store(const tensor_map *map, int row, int column, shared_address from) {
  box_copy copy = checked_box(map, row, column, from, access::write);
  published_bytes(from, box_size(copy.map));
  self().stores.issued.push_back(copy);
  self().stores.commit();
}

void tma_store_wait(int pending) {
  for (const box_copy &copy : self().stores.take_due(pending)) {
    for_each_piece(copy, [](shared_address from, uint8_t *to, int64_t inside) {
      if (inside) memcpy(to, shared_bytes(from, 16, 16), inside);
    });
  }
}

bool land_awaited_loads() {
  std::vector<memory_barrier *> awaited;
  for (block &home : machine.cluster) {
    for (const gpu_thread &thread : home.threads) {
      auto found = thread.watched ? home.memory_barriers.find(thread.waiting_at) : home.memory_barriers.end();
      if (found == home.memory_barriers.end() || thread.watched != &found->second.phases) continue;
      if (!found->second.loads.empty() || !found->second.pieces.empty()) awaited.push_back(&found->second);
    }
  }
  if (awaited.empty()) return false;
  land(*awaited[machine.random() % awaited.size()]);
  return true;
}

}  // namespace sim
