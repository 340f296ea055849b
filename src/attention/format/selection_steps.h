/* From scores to a mask, on any device. The steps run in turn, and the items of one step in any order.
 *
 * A team runs an item: a warp on a GPU, and one thread on the CPU. The file that includes this one defines:
 *
 *   TEAM, team_lane()             the team's size, and a member's place in it
 *   team_sum(x), team_max(x)      over the members, all of which must take part
 *   team_read(x, lane)            a member's x, likewise
 *   team_sync()                   after which each sees what the others have written
 *   scratch, get(), put()         SCRATCH_FLOATS floats of the team's own
 *   STEP                          how to declare a function */
#pragma once

#include <math.h>

#include "attention/format/selection.h"
#include "core/dtype.h"

/* A rank is a whole number. Between FORCED and WORST it is 1 - RANK_UNIT * log2(predicted share). */
enum { FORCED = 0, WORST = 65534, HIDDEN = 65535, RANK_UNIT = 1024 };

/* Levels are a third of an octave apart, from 32 times an even share down. The last keeps every block. */
enum { LEVELS_PER_OCTAVE = 3, TOP_OCTAVE = 5 };

/* An error passes if it would with this many standard errors added. A few queries often hold most of it. */
#define MARGIN 2.0F

#define FOR_MY(at, count) for (int at = team_lane(); at < (count); at += TEAM)

STEP float *ranks_of(const selection_problem *s, int plane, int row) {
  return s->ranks + ((int64_t)plane * block_rows(s) + row) * block_columns(s);
}

STEP float *squares_of(const selection_problem *s, int plane, int level) {
  return s->squares + ((int64_t)plane * (LEVELS + 1) + level) * s->probes * slices_of(s);
}

/* The rank at which level 1 starts. */
STEP int top_rank(const selection_problem *s) {
  return (int)(RANK_UNIT * (log2f((float)block_columns(s)) - TOP_OCTAVE));
}

STEP int level_of(float rank, int top) {
  const int level = 1 + ((int)rank - top) * LEVELS_PER_OCTAVE / RANK_UNIT;
  return rank == FORCED ? 0 : level < 1 ? 1 : level < LEVELS ? level : LEVELS - 1;
}

/* ---- FIND_SPANS ---- */

/* So that a short sequence in a padded batch gets all the probes. */
STEP void find_span(const selection_problem *s, int plane) {
  const int queries = s->attention.lengths[BY_ROW], batch = place_of(s, plane).batch;
  float first = INFINITY, last = -1; /* fp32 holds them exactly */
  FOR_MY(query, s->query_mask.data ? queries : 0) {
    if (!is_real_token(&s->query_mask, batch, query)) continue;
    first = fminf(first, (float)query);
    last = (float)query;
  }
  first = -team_max(-first);
  last = team_max(last);
  const query_span span = {last < 0 ? 0 : (int)first, last < 0 ? queries : (int)(last - first) + 1};
  if (team_lane() == 0) s->spans[plane] = span;
}

/* ---- RANK_ROWS ---- */

/* Unique in a row, so that ties cannot overrun a budget. */
STEP uint32_t key_of(const float *ranks, int column) {
  return (uint32_t)ranks[column] << 16 | (uint32_t)column;
}

/* Drops as many of the worst blocks as the budget allows, and forces the rest. */
STEP void apply_row_budget(const selection_problem *s, float *ranks, int seen) {
  const bool by_mass = s->budget == THIN_BY_MASS;
  float visible = 0;
  FOR_MY(column, seen) visible += ranks[column] != HIDDEN;
  visible = team_sum(visible);
  /* The last factor undoes the rounding of a share such as 0.1. */
  const float allowance = by_mass ? 1 - s->amount : visible - ceilf(s->amount * visible * (1 - 0x1p-22F));
  uint32_t last = 0; /* by bisection, the highest key that cannot go with all those after it */
  for (uint32_t bit = 1U << 31; bit; bit >>= 1) {
    float dropped = 0;
    FOR_MY(column, seen) {
      if (ranks[column] != FORCED && ranks[column] != HIDDEN && key_of(ranks, column) >= (last | bit))
        dropped += by_mass ? exp2f((1 - ranks[column]) / RANK_UNIT) : 1;
    }
    if (team_sum(dropped) > allowance) last |= bit;
  }
  FOR_MY(column, seen) {
    if (ranks[column] != FORCED && ranks[column] != HIDDEN)
      ranks[column] = key_of(ranks, column) <= last ? FORCED : WORST;
  }
}

STEP void rank_row(const selection_problem *s, int plane, int row) {
  const int block = s->attention.layout.block, last_query = last_query_of_row(s, row);
  const int seen = columns_seen(s, last_query);
  float *ranks = ranks_of(s, plane, row);
  float top = -INFINITY, first = INFINITY, total = 0;
  FOR_MY(column, seen) {
    top = fmaxf(top, ranks[column]);
    if (ranks[column] != -INFINITY) first = fminf(first, (float)column);
  }
  top = team_max(top);
  first = -team_max(-first);
  FOR_MY(column, seen) total += exp2f(ranks[column] - top);
  const float lse = top + log2f(team_sum(total));

  const plane_place place = place_of(s, plane);
  const int64_t near_first = (int64_t)(row - 1) * block + s->offset,
                near_last = (int64_t)last_query + block + s->offset;
  FOR_MY(column, seen) {
    const bool is_forced = (float)column == first ||
                           ((int64_t)(column + 1) * block > near_first && column * block <= near_last) ||
                           (s->always.data && *mask_at(&s->always, place, row, column));
    const float rank = 1 + floorf(fminf(fmaxf((lse - ranks[column]) * RANK_UNIT, 0), WORST - 1)); /* NaN: 1 */
    ranks[column] = ranks[column] == -INFINITY ? (float)HIDDEN : is_forced ? (float)FORCED : rank;
  }
  if (s->budget != THIN_BY_ERROR) apply_row_budget(s, ranks, seen);
}

/* ---- MEASURE_PROBES ---- */

enum { MY_COLUMNS = SLICE / TEAM };

/* A member's columns of one slice, in bf16. */
typedef struct {
  uint32_t pairs[MY_COLUMNS / 2];
} slice_part;

/* Zeros after `count` pairs. */
STEP slice_part load_part(const uint32_t *pairs, int64_t start, int count) {
  slice_part part;
  for (int at = 0; at < MY_COLUMNS / 2; at++) part.pairs[at] = at < count ? pairs[start + at] : 0;
  return part;
}

STEP float element_of(const slice_part *part, int at) {
  return bf16_to_float((uint16_t)(part->pairs[at / 2] >> at % 2 * 16));
}

/* Where the scratch holds a level's sums. */
STEP int result_slot(int level, int at) { return level * SLICE + at * TEAM + team_lane(); }
STEP int weight_slot(int level) { return LEVELS * SLICE + level; }

/* The squared error of one slice of a probe's result, at each level. The result starts with every block
 * dropped, and each level then replaces some stand-ins by their blocks. A stand-in never outweighs its block,
 * so no sum cancels. */
STEP void measure_probe(const selection_problem *s, int plane, int probe, int slice, scratch gains) {
  const plane_place place = place_of(s, plane);
  const int query = query_of_probe(s, plane, probe), top = top_rank(s);
  const int seen = is_real_token(&s->query_mask, place.batch, query) ? columns_seen(s, query) : 0;
  const float *ranks = ranks_of(s, plane, query / s->attention.layout.block);
  const block_weight *weights = s->weights + ((int64_t)plane * s->probes + probe) * block_columns(s);
  const int pitch = s->attention.size / 2, pair = (slice * SLICE + team_lane() * MY_COLUMNS) / 2;
  const int64_t partials = token_offset(&s->partials, plane, 0, probe) / 2 + pair,
                means = token_offset(&s->mean_v, place.batch, place.head / s->attention.group, 0) / 2 + pair;
  float peak = -3e38F;
  FOR_MY(column, seen) peak = fmaxf(peak, weights[column].exact);
  peak = team_max(peak);
  FOR_MY(at, SCRATCH_FLOATS) put(gains, at, 0);
  team_sync();

  float exact[MY_COLUMNS] = {0}, sparse[MY_COLUMNS] = {0}, exact_total = 0, sparse_total = 0;
  for (int first = 0; first < seen; first += TEAM) {
    slice_part partial[TEAM], mean[TEAM];
    UNROLL for (int step = 0; step < TEAM; step++) {
      const int count = first + step < seen ? pitch - pair : 0;
      partial[step] = load_part((const uint32_t *)s->partials.data, partials + (first + step) * pitch, count);
      mean[step] = load_part((const uint32_t *)s->mean_v.data, means + (first + step) * pitch,
                             s->is_filled ? count : 0);
    }
    /* Each member weighs one of these blocks. */
    const int mine = first + team_lane();
    const bool is_seen = mine < seen && weights[mine].exact != -INFINITY;
    const int my_level = is_seen ? level_of(ranks[mine], top) : 0;
    const float my_full = is_seen ? exp2f(weights[mine].exact - peak) : 0;
    const float my_fill = s->is_filled && my_level > 0 ? exp2f(weights[mine].stand_in - peak) : 0;
    exact_total += my_full;
    sparse_total += my_fill;
    UNROLL for (int step = 0; step < TEAM; step++) {
      const int level = (int)team_read((float)my_level, step);
      const float full = team_read(my_full, step), fill = team_read(my_fill, step);
      float sums[MY_COLUMNS];
      const float weight = team_lane() == 0 ? get(gains, weight_slot(level)) : 0;
      for (int at = 0; at < MY_COLUMNS; at++) sums[at] = get(gains, result_slot(level, at));
      for (int at = 0; at < MY_COLUMNS; at++) {
        const float block = full * element_of(&partial[step], at),
                    stand_in = fill * element_of(&mean[step], at);
        exact[at] += block;
        sparse[at] += stand_in;
        put(gains, result_slot(level, at), sums[at] + (block - stand_in));
      }
      if (team_lane() == 0) put(gains, weight_slot(level), weight + (full - fill));
    }
  }
  exact_total = team_sum(exact_total);
  sparse_total = team_sum(sparse_total);
  team_sync();

  float square = 0;
  for (int at = 0; at < MY_COLUMNS; at++) {
    exact[at] = exact_total == 0 ? 0 : exact[at] / exact_total;
    square += exact[at] * exact[at];
  }
  const int item = probe * slices_of(s) + slice;
  square = team_sum(square);
  if (team_lane() == 0) squares_of(s, plane, LEVELS)[item] = square;
  UNROLL for (int level = 0; level < LEVELS; level++) {
    sparse_total += get(gains, weight_slot(level));
    const float factor = sparse_total < 1e-30F ? 0 : 1 / sparse_total;
    square = 0;
    for (int at = 0; at < MY_COLUMNS; at++) {
      sparse[at] += get(gains, result_slot(level, at));
      square += (sparse[at] * factor - exact[at]) * (sparse[at] * factor - exact[at]);
    }
    square = team_sum(square);
    if (team_lane() == 0) squares_of(s, plane, level)[item] = square;
  }
}

/* ---- SUM_LEVELS ---- */

STEP void sum_level(const selection_problem *s, int plane, int level) {
  const float *errors = squares_of(s, plane, level), *results = squares_of(s, plane, LEVELS);
  const int slices = slices_of(s);
  float norm = 0, sum = 0, squares = 0;
  FOR_MY(item, s->probes * slices) norm += results[item];
  norm = team_sum(norm);
  FOR_MY(probe, s->probes) {
    float error = 0;
    for (int slice = 0; slice < slices; slice++) error += errors[probe * slices + slice] / norm;
    sum += error;
    squares += error * error;
  }
  sum = team_sum(sum);
  const float probes = (float)s->probes, unsampled = fmaxf(1 - probes / (float)s->spans[plane].count, 0);
  const float variance = fmaxf(team_sum(squares) - sum * sum / probes, 0) * unsampled;
  const level_estimate estimate = {sqrtf(sum), sqrtf(sum + MARGIN * sqrtf(variance))};
  if (team_lane() == 0) s->estimates[(int64_t)plane * LEVELS + level] = estimate;
}

/* ---- MARK_ROWS and REPORT_HEADS ---- */

/* The lowest from which all levels pass. NaN never does, so a head that cannot be measured keeps all. */
STEP int chosen_level(const selection_problem *s, int plane) {
  if (s->budget != THIN_BY_ERROR) return 0;
  float chosen = 0;
  FOR_MY(level, LEVELS - 1) {
    if (!(s->estimates[(int64_t)plane * LEVELS + level].bound < s->amount)) chosen = (float)level + 1;
  }
  return (int)team_max(chosen);
}

STEP void mark_row(const selection_problem *s, int plane, int row) {
  const int seen = columns_seen(s, last_query_of_row(s, row)), level = chosen_level(s, plane),
            top = top_rank(s);
  const float *ranks = ranks_of(s, plane, row);
  const plane_place place = place_of(s, plane);
  float kept = 0, visible = 0;
  FOR_MY(column, block_columns(s)) {
    const bool is_visible = column < seen && ranks[column] != HIDDEN;
    const bool is_kept = is_visible && level_of(ranks[column], top) <= level;
    *mask_at(&s->mask, place, row, column) = is_kept;
    kept += is_kept;
    visible += is_visible;
  }
  const row_count count = {(int)team_sum(kept), (int)team_sum(visible)};
  if (team_lane() == 0) s->counts[(int64_t)plane * block_rows(s) + row] = count;
}

STEP void write_result(const thin_tensor *to, plane_place place, float value) {
  if (to->data && team_lane() == 0)
    ((float *)to->data)[place.batch * to->strides[0] + place.head * to->strides[1]] = value;
}

STEP void report_head(const selection_problem *s, int plane) {
  const row_count *counts = s->counts + (int64_t)plane * block_rows(s);
  float dropped = 0, visible = 0;
  FOR_MY(row, block_rows(s)) {
    dropped += (float)(counts[row].visible - counts[row].kept);
    visible += (float)counts[row].visible;
  }
  dropped = team_sum(dropped);
  visible = team_sum(visible);
  const int level = chosen_level(s, plane);
  write_result(&s->kept, place_of(s, plane), dropped == 0 ? 1 : 1 - dropped / visible);
  if (s->probes)
    write_result(&s->error, place_of(s, plane),
                 dropped == 0 ? 0 : s->estimates[(int64_t)plane * LEVELS + level].error);
}

STEP void run_selection_step(const selection_problem *s, int64_t item, scratch own) {
  const int each = (int)(count_items(s) / s->planes), plane = (int)(item / each), number = (int)(item % each);
  if (s->step == FIND_SPANS) find_span(s, plane);
  if (s->step == RANK_ROWS) rank_row(s, plane, number);
  if (s->step == MEASURE_PROBES) measure_probe(s, plane, number / slices_of(s), number % slices_of(s), own);
  if (s->step == SUM_LEVELS) sum_level(s, plane, number);
  if (s->step == MARK_ROWS) mark_row(s, plane, number);
  if (s->step == REPORT_HEADS) report_head(s, plane);
}
