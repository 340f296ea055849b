/* Pruning in 4x4 tiles on the CPU, a patch of 32 x 32 elements at a time. Loops over a patch's tiles are
 * innermost, so that the compiler gives each tile a vector lane. */
#include <math.h>

#include "core/kernel.h"
#include "core/view.h"
#include "cpu/cpu.h"
#include "cpu/vector.h"
#include "two_four/format/training.h"

enum { SIDE = BLOCK_COLUMNS, TILES_ACROSS = SIDE / TILE, TILES = TILES_ACROSS * TILES_ACROSS };

typedef struct {
  int64_t top, left;
  int64_t rows, columns; /* those that lie inside the matrix; the rest are zero */
  uint32_t bits[SIDE][SIDE];
  uint32_t masks[TILES];
} patch;

/* A GPU rounds every NaN to the same bits, and masks must not differ from a GPU's. */
ALWAYS_INLINE uint32_t round_to(thin_dtype dtype, float value) {
  if (isnan(value)) return 0x7FFF;
  return dtype == THIN_F16 ? float_to_f16(value) : float_to_bf16(value);
}

ALWAYS_INLINE void read_row(const training_problem *p, int64_t start, int64_t stride, int64_t count,
                            uint32_t *bits) {
  const uint16_t *narrow = p->matrix.data;
  const float *wide = p->matrix.data;
  const thin_dtype dtype = p->dtype;
  if (p->matrix.dtype != THIN_F32) {
    for (int64_t at = 0; at < count; at++) bits[at] = narrow[start + at * stride];
  } else if (dtype == THIN_F32) {
    for (int64_t at = 0; at < count; at++) bits[at] = float_to_bits(wide[start + at * stride]);
  } else {
    for (int64_t at = 0; at < count; at++) bits[at] = round_to(dtype, wide[start + at * stride]);
  }
}

static void read_patch(const training_problem *p, patch *to) {
  const int64_t *strides = p->matrix.strides;
  if (to->rows < SIDE || to->columns < SIDE) memset(to->bits, 0, sizeof to->bits);
  for (int64_t row = 0; row < to->rows; row++) {
    int64_t start = (to->top + row) * strides[0] + to->left * strides[1];
    if (strides[1] == 1 && to->columns == SIDE) {
      read_row(p, start, 1, SIDE, to->bits[row]);
    } else {
      read_row(p, start, strides[1], to->columns, to->bits[row]);
    }
  }
}

/* An fp32 magnitude does not fit in a key, but its rank in the tile does. */
static void replace_by_ranks(uint32_t cells[TILE_CELLS][TILES]) {
  uint32_t ranks[TILE_CELLS][TILES] = {{0}};
  for (int cell = 0; cell < TILE_CELLS; cell++) {
    for (int tile = 0; tile < TILES; tile++) {
      UNROLL for (int other = 0; other < TILE_CELLS; other++) {
        ranks[cell][tile] += cells[other][tile] << 1 < cells[cell][tile] << 1;
      }
    }
  }
  memcpy(cells, ranks, sizeof ranks);
}

ALWAYS_INLINE void choose_masks(thin_dtype dtype, mask_kind kind, patch *in) {
  uint32_t cells[TILE_CELLS][TILES];
  for (int row = 0; row < SIDE; row++) {
    for (int across = 0; across < TILES_ACROSS; across++) {
      UNROLL for (int at = 0; at < TILE; at++) {
        cells[row % TILE * TILE + at][row / TILE * TILES_ACROSS + across] = in->bits[row][TILE * across + at];
      }
    }
  }
  if (dtype == THIN_F32) replace_by_ranks(cells);
  for (int tile = 0; tile < TILES; tile++) {
    uint32_t keys[TILE_CELLS];
    UNROLL for (int cell = 0; cell < TILE_CELLS; cell++) keys[cell] = key_of(cells[cell][tile], cell);
    in->masks[tile] = kind == TRANSPOSABLE ? greedy_mask(keys, 1) : mask_by_lines(keys, kind);
  }
}

static void prune_patch(const training_problem *p, int64_t number, patch *made) {
  int64_t across = blocks_along(p->matrix.shape[1]);
  made->top = number / across * SIDE;
  made->left = number % across * SIDE;
  made->rows = smaller(SIDE, p->matrix.shape[0] - made->top);
  made->columns = smaller(SIDE, p->matrix.shape[1] - made->left);
  read_patch(p, made);
  if (p->kind == TRANSPOSABLE) choose_masks(p->dtype, TRANSPOSABLE, made);
  if (p->kind == BY_ROWS) choose_masks(p->dtype, BY_ROWS, made);
  if (p->kind == BY_COLUMNS) choose_masks(p->dtype, BY_COLUMNS, made);
}

static uint32_t mask_around(const patch *from, int row, int column) {
  return from->masks[row / TILE * TILES_ACROSS + column / TILE];
}

/* Writes the block of a panel whose rows are the patch's rows, or columns, from `first` on. */
ALWAYS_INLINE void write_block(const patch *from, bool transpose, int first, int element_bytes, char *block) {
  uint32_t metadata[PANEL_ROWS] = {0}, values[BLOCK_SLOTS][PANEL_ROWS];
  for (int group = 0; group < TILES_ACROSS; group++) {
    UNROLL for (int row = 0; row < PANEL_ROWS; row++) {
      int along = TILE * group, line = first + row;
      uint32_t kept = transpose ? column_of_mask(mask_around(from, along, line), row % TILE)
                                : row_of_mask(mask_around(from, line, along), row % TILE);
      uint32_t nibble = nibble_of_line(kept);
      metadata[row] |= nibble << along;
      UNROLL for (int slot = 0; slot < 2; slot++) {
        int at = (int)(nibble >> 2 * slot & 3);
        uint32_t bits = transpose ? from->bits[along + at][line] : from->bits[line][along + at];
        values[2 * group + slot][row] = bits & -(kept >> at & 1);
      }
    }
  }
  memcpy(block, metadata, sizeof metadata);
  if (element_bytes == 4) {
    memcpy(block + sizeof metadata, values, sizeof values);
    return;
  }
  uint16_t *narrow = (uint16_t *)(block + sizeof metadata);
  for (int slot = 0; slot < BLOCK_SLOTS; slot++) {
    for (int row = 0; row < PANEL_ROWS; row++) narrow[slot * PANEL_ROWS + row] = (uint16_t)values[slot][row];
  }
}

ALWAYS_INLINE void write_blocks(const training_problem *p, const patch *from, bool transpose, char *packed) {
  int64_t top = transpose ? from->left : from->top, left = transpose ? from->top : from->left;
  int element_bytes = dtype_bytes(p->dtype);
  for (int first = 0; first < (transpose ? from->columns : from->rows); first += PANEL_ROWS) {
    int64_t number = (top + first) / PANEL_ROWS * blocks_along(p->matrix.shape[!transpose]) + left / SIDE;
    write_block(from, transpose, first, element_bytes, packed + number * block_bytes(element_bytes));
  }
}

static void pack_patches(int64_t begin, int64_t end, void *argument) {
  const training_problem *p = argument;
  for (int64_t number = begin; number < end; number++) {
    patch pruned;
    prune_patch(p, number, &pruned);
    if (p->packed) write_blocks(p, &pruned, false, p->packed);
    if (p->transposed) write_blocks(p, &pruned, true, p->transposed);
  }
}

static void decay_patches(int64_t begin, int64_t end, void *argument) {
  const training_problem *p = argument;
  const thin_tensor matrix = p->matrix, gradient = p->gradient;
  for (int64_t number = begin; number < end; number++) {
    patch pruned;
    prune_patch(p, number, &pruned);
    for (int row = 0; row < pruned.rows; row++) {
      uint64_t dropped = 0;
      for (int column = 0; column < SIDE; column += TILE) {
        dropped |= row_of_mask(~mask_around(&pruned, row, column), row % TILE) << column;
      }
      for (dropped &= (UINT64_C(1) << pruned.columns) - 1; dropped; dropped &= dropped - 1) {
        int64_t column = pruned.left + __builtin_ctzll(dropped);
        int64_t to = matrix_offset(&gradient, pruned.top + row, column);
        float value = load_float(matrix.data, matrix.dtype, matrix_offset(&matrix, pruned.top + row, column));
        store_float(gradient.data, matrix.dtype, to,
                    fmaf(p->strength, value, load_float(gradient.data, matrix.dtype, to)));
      }
    }
  }
}

static thin_status launch(const kernel_job *job) {
  enum { OPERATIONS_PER_PATCH = 8 * SIDE * SIDE };
  training_problem p = *(const training_problem *)job->problem;
  int64_t patches = blocks_along(p.matrix.shape[0]) * blocks_along(p.matrix.shape[1]);
  cpu_parallel_for(job->context, patches, (double)patches * OPERATIONS_PER_PATCH,
                   p.gradient.data ? decay_patches : pack_patches, &p);
  return THIN_OK;
}

const kernel VECTOR_NAME(two_four_prune_and_pack)[] = {
    {VECTOR_LABEL "_prune_and_pack", VECTOR_TARGET, DTYPES_FLOAT, .launch = launch},
    {0},
};

const kernel VECTOR_NAME(two_four_decay)[] = {
    {VECTOR_LABEL "_decay_pruned", VECTOR_TARGET, DTYPES_FLOAT, .launch = launch},
    {0},
};
