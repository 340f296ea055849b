// What the twins of the PTX wrappers ask of the simulator. Every call acts for the GPU thread that is
// running.
#pragma once

#include <cstdint>

#include "cuda/ptx/tensor_map.h"
#include "cuda/ptx/types.cuh"

namespace sim {

// ---- Kernels ----

struct kernel_info {
  const char *name;
  void (*run)(const void *params);
  int max_threads;
};

// A later kernel replaces an earlier one of the same name, which is how faults are planted.
bool register_kernel(const kernel_info &info);

// Stops the launch, which then fails with this message.
[[noreturn]] void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

void require_sm90(const char *instruction);

// ---- Threads (scheduler.cpp) ----

int thread_index();
int block_threads();
int block_index();
int grid_blocks();
void sync_threads(int barrier, int threads);
void sync_cluster();
uint32_t shuffle(uint32_t value, int from_lane);
void wait_for_previous_kernel();

// ---- Memory (memory.cpp) ----

enum class access { read, early_read, write };

// Checks that the bytes lie in one allocation, and that a dependent launch may touch them yet.
void check_global(const void *address, size_t bytes, size_t alignment, access kind);

shared_address shared_base();
shared_address in_block(shared_address local, int rank);
void read_shared(void *to, shared_address from, int bytes);
void read_cluster(void *to, shared_address from, int bytes);
void write_shared(shared_address to, const void *from, int bytes);
void fence_proxy_async();
void ldmatrix(uint32_t *to, shared_address row);
void stmatrix_trans(shared_address row, const uint32_t *from);
void cp_async(shared_address to, const void *from, bool real, access kind = access::read);
void cp_async_commit();
void cp_async_wait(int pending);

// ---- TMA (tma.cpp). A zero `blocks` means no multicast. ----

void mbarrier_init(shared_address barrier, int arrivals);
void mbarrier_arrive(shared_address barrier, int expected_bytes);
void mbarrier_wait(shared_address barrier, int parity);
void store_async(shared_address to, const void *piece, shared_address barrier);
void tma_load_bytes(shared_address to, const void *from, int bytes, shared_address barrier);
void tma_load(shared_address to, const tensor_map *map, int row, int column, shared_address barrier,
              unsigned blocks);
tensor_map matrix_of_stack(const tensor_map *map, int batch, int plane);
void tma_store(const tensor_map *map, int row, int column, shared_address from);
void tma_store_wait(int pending);

// ---- Tensor cores (tensor_cores.cpp). A null `metadata` means a dense product. ----

// With int8, the accumulators are really int32_t.
enum class byte_type { none, int8, e4m3 };

struct mma_operands {
  float *acc;
  const uint32_t *a, *b, *metadata;
  int selector;
  bool is_bf16;
  byte_type bytes = byte_type::none;
};

struct wgmma_operands {
  float *acc;
  int width;
  uint64_t a, b;
  const uint32_t *metadata;
  int selector;
  bool is_bf16;
  bool a_transposed = false, b_transposed = false;
  const uint32_t *a_registers = nullptr;  // in place of `a`
  bool overwrites = false;
  byte_type bytes = byte_type::none;
};

void mma(mma_operands operands);
void wgmma_fence();
void wgmma(const wgmma_operands &operands);
void wgmma_commit();
void wgmma_wait(int pending);

}  // namespace sim
