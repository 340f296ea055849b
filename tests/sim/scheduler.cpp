// Runs a cluster's threads as fibers. Each warpgroup in turn goes as far as it can, in an order that the seed
// decides, so that a missing barrier shows as one running ahead.
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <numeric>

#include "machine.h"

namespace sim {

machine_state machine;

namespace {

constexpr int NAMED_BARRIERS = 16;

char failure[768];

// How a failure leaves the scheduler's own stack. A fiber simply is not resumed.
struct launch_stopped {};

void thread_main() {
  machine.grid.kernel->run(machine.grid.params);
  gpu_thread &thread = self();
  if (!thread.products.issued.empty()) fail("exit with a wgmma that was not waited for");
  if (!thread.stores.issued.empty()) fail("exit while a bulk store may still read shared memory");
  if (--thread.home->running == 0) {
    for (auto &[offset, barrier] : thread.home->memory_barriers) {
      if (!barrier.loads.empty() || !barrier.pieces.empty())
        fail("exit with loads in flight to mbarrier 0x%x", offset);
    }
  }
  thread.finished = true;
  fiber_yield(thread.context);
}

void meet(meeting &place, int expected, const char *purpose, uint32_t number, collective_action action) {
  if (place.arrived++ == 0) {
    place.expected = expected;
    place.purpose = purpose;
  } else if (place.expected != expected ||
             (place.purpose != purpose && strcmp(place.purpose, purpose) != 0)) {
    fail("%s for %d threads met %s for %d", purpose, expected, place.purpose, place.expected);
  }
  if (place.arrived < expected) return sleep_until_changed(place.held, purpose, number);
  if (action) action(place.arguments);
  place.arrived = 0;
  place.held++;
}

void start_cluster(int first_block) {
  const launch &grid = machine.grid;
  machine.cluster.assign(grid.cluster, {});
  machine.cluster_barrier = {};
  for (int rank = 0; rank < grid.cluster; rank++) {
    block &made = machine.cluster[rank];
    made.index = first_block + rank;
    made.rank = rank;
    made.running = grid.threads;
    made.shared.assign(grid.shared_bytes, POISON);
    made.unpublished.resize(divide_up(grid.shared_bytes, 16));
    made.warps.resize(divide_up(grid.threads, WARP));
    made.warpgroups.resize(divide_up(grid.threads, WARPGROUP));
    made.barriers.resize(NAMED_BARRIERS);
    made.threads.resize(grid.threads);
    for (int index = 0; index < grid.threads; index++) {
      gpu_thread &thread = made.threads[index];
      thread.home = &made;
      thread.index = index;
      thread.previous_kernel_ended = !grid.dependent;
      fiber_start(thread.context, size_t(rank) * grid.threads + index, thread_main);
    }
  }
}

// Runs threads `first` up to `end` until none can go on. Says whether any did.
bool run_warp(block &home, int first, int end) {
  bool moved = false;
  for (bool again = true; again; moved |= again) {
    again = false;
    for (int index = first; index < end; index++) {
      gpu_thread &thread = home.threads[index];
      if (thread.finished || (thread.watched && *thread.watched == thread.seen)) continue;
      machine.running = &thread;
      fiber_resume(thread.context);
      machine.running = nullptr;
      if (failure[0]) throw launch_stopped{};
      again = true;
    }
  }
  return moved;
}

bool run_warpgroup(block &home, int warpgroup) {
  bool moved = false;
  for (bool again = true; again; moved |= again) {
    again = false;
    int order = int(machine.random() % 4);
    for (int warp = 0; warp < 4; warp++) {
      int first = warpgroup * WARPGROUP + (warp ^ order) * WARP;
      again |= run_warp(home, first, std::min(first + WARP, machine.grid.threads));
    }
  }
  return moved;
}

std::string who_waits_on_what() {
  std::string report;
  for (const block &home : machine.cluster) {
    for (int first = 0, last = 0; first < machine.grid.threads; first = ++last) {
      const gpu_thread &thread = home.threads[first];
      auto is_alike = [&](const gpu_thread &other) {
        return other.finished == thread.finished && (thread.finished || other.watched == thread.watched);
      };
      while (last + 1 < machine.grid.threads && is_alike(home.threads[last + 1])) last++;
      if (thread.finished) continue;
      char line[160];
      snprintf(line, sizeof line, "\n  block %d, threads %d-%d wait on %s 0x%x", home.index, first, last,
               thread.waiting_for, thread.waiting_at);
      report += line;
    }
  }
  return report;
}

void run_cluster(int first_block) {
  start_cluster(first_block);
  int warpgroups = int(machine.cluster[0].warpgroups.size());
  std::vector<int> order(machine.cluster.size() * warpgroups);
  std::iota(order.begin(), order.end(), 0);
  auto is_running = [](const block &home) { return home.running > 0; };
  while (std::any_of(machine.cluster.begin(), machine.cluster.end(), is_running)) {
    std::shuffle(order.begin(), order.end(), machine.random);
    bool moved = false;
    for (int each : order) moved |= run_warpgroup(machine.cluster[each / warpgroups], each % warpgroups);
    if (!moved && !land_awaited_loads()) fail("deadlock:%s", who_waits_on_what().c_str());
  }
}

}  // namespace

std::string run_launch(const launch &grid) {
  machine.grid = grid;
  failure[0] = '\0';
  std::vector<int> clusters(grid.blocks / grid.cluster);
  std::iota(clusters.begin(), clusters.end(), 0);
  std::shuffle(clusters.begin(), clusters.end(), machine.random);
  try {
    for (int each : clusters) run_cluster(each * grid.cluster);
  } catch (const launch_stopped &) {
    return failure;
  }
  return {};
}

void fail(const char *format, ...) {
  gpu_thread *thread = machine.running;
  int used =
      thread ? snprintf(failure, sizeof failure, "block %d, thread %d: ", thread->home->index, thread->index)
             : 0;
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(failure + used, sizeof failure - used, format, arguments);
  va_end(arguments);
  if (thread) fiber_yield(thread->context);
  throw launch_stopped{};
}

void require_sm90(const char *instruction) {
  if (machine.model.major != 9) fail("%s needs sm_90", instruction);
}

void sleep_until_changed(const uint64_t &counter, const char *waiting_for, uint32_t waiting_at) {
  gpu_thread &thread = self();
  thread.watched = &counter;
  thread.seen = counter;
  thread.waiting_for = waiting_for;
  thread.waiting_at = waiting_at;
  fiber_yield(thread.context);
  thread.watched = nullptr;
}

void meet_warp(const char *purpose, void *argument, collective_action action) {
  meeting &place = self().home->warps[self().index / WARP];
  place.arguments[self().index % WARP] = argument;
  meet(place, WARP, purpose, self().index / WARP, action);
}

void meet_warpgroup(const char *purpose, void *argument, collective_action action) {
  meeting &place = self().home->warpgroups[self().index / WARPGROUP];
  place.arguments[self().index % WARPGROUP] = argument;
  meet(place, WARPGROUP, purpose, self().index / WARPGROUP, action);
}

int thread_index() { return self().index; }
int block_threads() { return machine.grid.threads; }
int block_index() { return self().home->index; }
int grid_blocks() { return machine.grid.blocks; }

void sync_threads(int barrier, int threads) {
  if (barrier < 0 || barrier >= NAMED_BARRIERS || threads % WARP != 0)
    fail("barrier %d for %d threads", barrier, threads);
  meet(self().home->barriers[barrier], threads, "barrier", barrier, nullptr);
}

void sync_cluster() {
  require_sm90("barrier.cluster");
  meet(machine.cluster_barrier, machine.grid.cluster * machine.grid.threads, "the cluster barrier", 0,
       nullptr);
}

uint32_t shuffle(uint32_t value, int from_lane) {
  struct exchange {
    uint32_t offered, received;
    int from_lane;
  } mine = {value, 0, from_lane & (WARP - 1)};
  meet_warp("a shuffle in warp", &mine, [](void *const *lanes) {
    for (int lane = 0; lane < WARP; lane++) {
      auto *each = static_cast<exchange *>(lanes[lane]);
      each->received = static_cast<exchange *>(lanes[each->from_lane])->offered;
    }
  });
  return mine.received;
}

void wait_for_previous_kernel() {
  require_sm90("griddepcontrol");
  self().previous_kernel_ended = true;
}

}  // namespace sim
