// The main loop of Hopper's kernel: consumers multiply the stages that the producers fill, with wgmma.sp. It
// is told which tile to compute, and leaves the result in the accumulators.
#pragma once

#include "cuda/parts/pipeline.cuh"
#include "two_four/gpu/hopper/block.cuh"

template <class Block>
struct sm90_mainloop {
  using F = typename Block::format;
  using tile_acc = typename Block::tile_acc;
  static constexpr int TOKENS = Block::TOKENS, OWN_SLABS = Block::OWN_SLABS;
  static constexpr int DEPTH = Block::DEPTH, X_TILES = Block::X_TILES, STRIP_BYTES = Block::STRIP_BYTES,
                       WEIGHT_BYTES = Block::WEIGHT_BYTES;

  static constexpr bool LOOKS_AHEAD = SM90_LOOKS_AHEAD(F::FORM, Block::ROWS, TOKENS);
  using narrow_values = packet<uint32_t, 4>[DEPTH][OWN_SLABS];

  // What a consumer takes from a stage. A wgmma reads its metadata while it runs, and ptxas lets a loop's
  // next turn overwrite that, so even and odd steps each have their own.
  struct step_operands {
    uint64_t a, b;  // descriptors of this warpgroup's first strip, and of x
    typename F::metadata metadata[DEPTH][OWN_SLABS];
    narrow_values narrow;                        // only for W8
    int4_operands int4[OWN_SLABS];               // for W4, in place of the last two
    uint32_t values[2 * X_TILES][OWN_SLABS][4];  // what either is widened to
  };

  const Block &block;
  const linear_params &p = block.params.linear;
  pipeline stages = {block.barriers, block.params.stages};
  const shared_address own_strips = block.weight_stages + block.warpgroup * OWN_SLABS * STRIP_BYTES;
  const uint64_t first_a = core_matrix_descriptor(own_strips, CORE_BYTES, ROW_GROUP_BYTES);
  const uint64_t first_b = swizzled_descriptor(block.x_stages);

  // As advance_descriptor, without the carry that ptxas would work out in every step.
  DEVICE uint64_t in_stage(uint64_t first, int stage_bytes) const {
    return first >> 32 << 32 | uint32_t(uint32_t(first) + stages.stage * (stage_bytes / 16));
  }

  DEVICE shared_address own_slab(int at) const {
    return own_strips + stages.stage * WEIGHT_BYTES + at * F::BYTES;
  }

  // From here on, USED counts the slabs that this consumer has in the tile.
  template <int USED>
  DEVICE void fetch_narrow(narrow_values &narrow) const {
    UNROLL for (int at = 0; at < DEPTH * USED; at++) {
      narrow[at % DEPTH][at / DEPTH] = load_shared<packet<uint32_t, 4>>(own_slab(at) + 16 * block.thread);
    }
  }

  template <int USED>
  DEVICE void fetch(step_operands &step) const {
    step.a = in_stage(first_a, WEIGHT_BYTES);
    step.b = in_stage(first_b, X_TILES * Block::X_BYTES);
    UNROLL for (int at = 0; at < DEPTH * USED; at++) {
      if constexpr (F::IS_INT4) {
        step.int4[at].load(p, own_slab(at) + block.warp % 4 * p.quarter_bytes);
      } else {
        step.metadata[at % DEPTH][at / DEPTH] = load_metadata<F>(own_slab(at), block.thread);
      }
    }
    if constexpr (F::WIDENS && !LOOKS_AHEAD) fetch_narrow<USED>(step.narrow);
  }

  // A wgmma covers half of a tile of x. This issues the step's halves from FIRST up to END.
  template <int USED, int FIRST, int END, bool OVERWRITES>
  static DEVICE void issue(tile_acc &acc, const step_operands &step) {
    constexpr int DEEP = FIRST / 2, HALF = FIRST % 2;
    const uint64_t b = advance_descriptor(step.b, DEEP * Block::X_BYTES + HALF * X_STEP_BYTES / 2);
    UNROLL for (int slab = 0; slab < USED; slab++) {
      const uint32_t &metadata = F::IS_INT4 ? step.int4[slab].metadata.at[DEEP]
                                            : step.metadata[DEEP % DEPTH][slab].at[HALF % F::METADATA_WORDS];
      const uint64_t a =
          advance_descriptor(step.a, slab * STRIP_BYTES + DEEP * F::BYTES + HALF * 2 * CORE_BYTES);
      if constexpr (F::ROUNDS_X) {
        wgmma_sparse_8_bit<OVERWRITES>(acc[slab], a, b, metadata);
      } else if constexpr (F::IS_NARROW) {
        wgmma_sparse_rs<typename F::number, HALF, OVERWRITES>(acc[slab], step.values[FIRST][slab], b,
                                                              metadata);
      } else {
        wgmma_sparse<typename F::number, HALF, OVERWRITES>(acc[slab], a, b, metadata);
      }
    }
    if constexpr (FIRST + 1 < END) issue<USED, FIRST + 1, END, false>(acc, step);
  }

  template <int USED, int FIRST, int END>
  DEVICE void widen(step_operands &step) const {
    if constexpr (F::IS_NARROW) {
      UNROLL for (int half = FIRST; half < END; half++) {
        UNROLL for (int slab = 0; slab < USED; slab++) {
          if constexpr (F::IS_INT4) {
            const int4_operands &own = step.int4[slab];
            own.widen<typename F::number>(p, half, step.values[half][slab]);
          } else {
            const uint32_t *narrow = step.narrow[half / 2][slab].at + half % 2 * 2;
            F::widen_half(p, narrow[0], narrow[1], step.values[half][slab]);
          }
          pin_registers(step.values[half][slab]);
        }
      }
    }
  }

  template <int USED, int FIRST, int END, bool OVERWRITES>
  static DEVICE void start_batch(tile_acc &acc, const step_operands &step) {
    wgmma_fence();
    issue<USED, FIRST, END, OVERWRITES>(acc, step);
    wgmma_commit();
  }

  // Starts a step's products and waits for the previous step's, whose stage is then free.
  template <int USED, bool IS_FIRST, int HALVES = 2 * X_TILES>
  DEVICE void multiply_step(tile_acc &acc, step_operands &step) {
    const int previous = stages.stage;
    if constexpr (!IS_FIRST) stages.advance();
    stages.wait_until_full();
    fetch<USED>(step);
    widen<USED, 0, HALVES>(step);
    start_batch<USED, 0, HALVES, IS_FIRST>(acc, step);
    if constexpr (!IS_FIRST) {
      wgmma_wait<1>();
      stages.release_by_all(previous, block.peers);
    }
  }

  // As multiply_step, for a step whose values are fetched already. It leaves the pipeline at the next stage,
  // and the one to release then in `previous`.
  template <bool IS_FIRST>
  DEVICE void multiply_ahead(tile_acc &acc, step_operands &step, narrow_values &next, int &previous,
                             bool has_next) {
    const int current = stages.stage;
    fetch<1>(step);
    widen<1, 0, 2 * X_TILES>(step);
    if (has_next) {
      stages.advance();
      stages.wait_until_full();
    }
    fetch_narrow<1>(next);
    start_batch<1, 0, 2 * X_TILES, IS_FIRST>(acc, step);
    if constexpr (!IS_FIRST) {
      wgmma_wait<1>();
      stages.release_by_all(previous, block.peers);
    }
    previous = current;
  }

  // These tiles leave registers for only one step's widened values, so its two ends take turns instead.
  static constexpr bool IS_CRAMPED =
      F::IS_NARROW && (OWN_SLABS > 1 || (X_TILES > 1 && Block::CONSUMERS == 3 && TOKENS >= 64));

  template <int USED, bool IS_FIRST>
  DEVICE void multiply_halves(tile_acc &acc, step_operands &first, step_operands &second) {
    multiply_step<USED, IS_FIRST, X_TILES>(acc, first);
    fetch<USED>(second);
    widen<USED, X_TILES, 2 * X_TILES>(second);
    start_batch<USED, X_TILES, 2 * X_TILES, false>(acc, second);
    wgmma_wait<1>();
  }

  DEVICE void end_products(tile_acc &acc) {
    wgmma_wait<0>();
    stages.release_by_all(stages.stage, block.peers);
    stages.advance();
    UNROLL for (auto &slab : acc) pin_registers(slab);
  }

  // Each step starts from zero, and is then added in fp32. One consumer adds while the other multiplies.
  DEVICE void multiply_promoting(tile_acc &acc, const work_tile &tile) {
    KEEP_ROLLED for (int left = tile.steps; left > 0; left--) {
      tile_acc part;
      step_operands step;
      multiply_step<OWN_SLABS, true>(part, step);
      end_products(part);
      UNROLL for (int slab = 0; slab < OWN_SLABS; slab++) {
        UNROLL for (int at = 0; at < TOKENS / 2; at++) acc[slab][at] += part[slab][at];
      }
    }
  }

  template <int USED>
  DEVICE void multiply_slabs(tile_acc &acc, const work_tile &tile) {
    step_operands even, odd;
    if constexpr (IS_CRAMPED) {
      multiply_halves<USED, true>(acc, even, odd);
      KEEP_ROLLED for (int left = tile.steps - 1; left > 0; left--)
          multiply_halves<USED, false>(acc, even, odd);
    } else if constexpr (LOOKS_AHEAD) {
      int previous;
      stages.wait_until_full();
      fetch_narrow<1>(even.narrow);
      multiply_ahead<true>(acc, even, odd.narrow, previous, tile.steps > 1);
      KEEP_ROLLED for (int left = tile.steps - 1; left > 0; left -= 2) {
        multiply_ahead<false>(acc, odd, even.narrow, previous, left > 1);
        if (left == 1) break;
        multiply_ahead<false>(acc, even, odd.narrow, previous, left > 2);
      }
    } else {
      multiply_step<USED, true>(acc, even);
      KEEP_ROLLED for (int left = tile.steps - 1; left > 0; left -= 2) {
        multiply_step<USED, false>(acc, odd);
        if (left == 1) break;
        multiply_step<USED, false>(acc, even);
      }
    }
    end_products(acc);
  }

  DEVICE void multiply(tile_acc &acc, const work_tile &tile) {
    if constexpr (F::PROMOTES) return multiply_promoting(acc, tile);
    if constexpr (Block::CUTS && OWN_SLABS > 1) {
      if (!block.has_own_slab(tile, 1)) return multiply_slabs<1>(acc, tile);
    }
    multiply_slabs<OWN_SLABS>(acc, tile);
  }

  // A consumer with no slab must still release the stages.
  DEVICE void sit_out(const work_tile &tile) {
    KEEP_ROLLED for (int left = tile.steps; left > 0; left--, stages.advance()) {
      stages.wait_until_full();
      stages.release_by_all(stages.stage, block.peers);
    }
  }
};
